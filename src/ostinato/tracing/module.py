"""The module that `trace` and `load` give."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ostinato._torch.tracing import TABLE_NAMES, in_a_trace, tables, tensors_at, unsaved_buffers
from ostinato.export import structure
from ostinato.export.conditions import Situation
from ostinato.export.contents import Contents, method_of
from ostinato.export.errors import TraceError
from ostinato.export.files import Target
from ostinato.export.frozen import holding
from ostinato.export.interpreter import PythonCall
from ostinato.export.source import source_of
from ostinato.export.traced_graph import TracedGraph
from ostinato.ir.graph import Graph
from ostinato.ir.weights import mark_frozen
from ostinato.record.guarded_recorder import GuardedRecorder
from ostinato.replay.cache import Cache
from ostinato.replay.philox import Philox, stream_for
from ostinato.replay.recording_lock import enclosing_recorder
from ostinato.tracing.frontend import runners_for
from ostinato.tracing.notes import current_notes
from ostinato.tracing.runner import Runner
from ostinato.wrappers.function import Arguments, Inspectable

#: No condition is about a seed or an offset, so these only keep the other inputs' indices.
_NO_STREAM: Any = (torch.empty(0, device="meta"),) * 2
_REPORTS = ("stats", "explain", "profile")
#: The questions whose answers `jit` guards for a trace that it calls.
_GUARDED = frozenset(
    "training autocast grad inference anomaly deterministic default_dtype default_device "
    "requires_grad is_leaf is_inference is_parameter same hooked is_conj".split()
)


class Part(nn.Module):
    """A submodule of a traced module: it has the parameters and buffers, but not the code."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise TraceError("a submodule of a trace cannot be called; trace it on its own")

    def __getitem__(self, key: int | str) -> Any:
        """Return an item of what was a `Sequential`, a `ModuleList` or a `ModuleDict`."""
        _reveal(self)
        for table in tables(self):
            if str(key) in table:
                return table[str(key)]
        items = list(tables(self)[2].values())
        if isinstance(key, int):
            return items[key]
        raise KeyError(key)


class TracedModule(Part):
    """A fixed program with its parameters. It refuses the inputs that it is not valid for."""

    def __init__(
        self, contents: Contents, trusted: bool = True, example: list[Tensor] | None = None
    ) -> None:
        """`example` has the tensors that `forward` was traced with, for checking an export."""
        super().__init__()
        for path, training in contents.modules.items():
            _part(self, path).training = training
        weights = {name: mark_frozen(tensor) for name, tensor in contents.weights.items()}
        for path, (role, tensor) in contents.tensors.items():
            if path in weights:
                continue
            owner, _, name = path.rpartition(".")
            part = _part(self, owner)
            tables(part)[role != "parameter"][name] = tensor
            if role == "constant":
                unsaved_buffers(part).add(name)
        graphs, variants = contents.traced_graphs, {}
        runners: dict[str, Runner] = {}
        for method in dict.fromkeys(map(method_of, graphs)):
            names = [name for name in graphs if method_of(name) == method]
            title = contents.name if method == "forward" else method
            variants[method] = runners_for(
                [holding(graphs[name], weights) for name in names], title, trusted
            )
            runners |= dict(zip(names, variants[method]))
        cases = (case for traced in contents.traced_graphs.values() for case in traced.cases)
        read = {str(c.operands[0]) for case in cases for c in case if c.question == "training"}
        # The module itself is left out, so that it is in no cycle and dies with its last reference.
        readers = {name: _part(self, name) for name in read - contents.outsiders.keys() if name}
        # These go past `__setattr__`, which refuses a name that a submodule has too.
        vars(self).update(_runners=runners, _variants=variants, _name=contents.name)
        vars(self).update(_readers=readers | contents.outsiders, _outsiders=contents.outsiders)
        vars(self).update(_reads_own_mode="" in read, _graphs=graphs, _weights=weights)
        vars(self).update(_rng=contents.rng, _stream=stream_for(contents.rng), _example=example)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call("forward", args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_runners", ()):
            return TracedMethod(self, name)
        _reveal(self)
        # These are no properties, so that a tensor or a submodule of the same name comes first.
        if name in _REPORTS and not any(name in table for table in tables(self)):
            if "forward" in self._runners:
                return getattr(TracedMethod(self, "forward"), name)
        return super().__getattr__(name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *(_REPORTS if "forward" in self._runners else ())})

    @property
    def original_name(self) -> str:
        return str(self._name)

    @property
    def rng(self) -> Philox | str | None:
        """The source of its random numbers. A loaded `Philox` goes on from where it was saved."""
        return self._rng

    @property
    def graph(self) -> Graph:
        """The graph of `forward`. Its inputs are the tensor arguments, then the parameters."""
        return TracedMethod(self, "forward").graph

    @property
    def code(self) -> str:
        """Python that defines `forward(self, ...)`, to be called with this module as `self`."""
        return TracedMethod(self, "forward").code

    def save(
        self,
        f: Target,
        _extra_files: Mapping[str, str | bytes] | None = None,
        *,
        source: bool = False,
    ) -> None:
        """Write an archive for `ostinato.load`. A path keeps its old file until all is written.

        The archive names files and lines. With `source` it also holds the text of those lines.
        """
        from ostinato.export.archive import write_archive

        write_archive(self._contents(), f, _extra_files or {}, source)

    def export_onnx(
        self, f: Target, *, opset_version: int | None = None, check_inputs: Any = None
    ) -> None:
        """Write an ONNX model that agrees with the trace in ONNX Runtime, or raise `TraceError`.

        They are compared on the example, on made-up inputs of several sizes, and on `check_inputs`:
        a list of tuples of arguments, or of dicts of keywords.
        """
        from ostinato.export.onnx import export_onnx

        self._require_modes("forward")
        traced, state = self._graph("forward"), self._whole_state("forward")
        examples = [] if self._example is None else [self._example]
        for inputs in check_inputs or ():
            args = inputs if isinstance(inputs, tuple | list) else (inputs,)
            call = ((), inputs) if isinstance(inputs, Mapping) else (args, {})
            traced.bind([*(tensors := traced.gather(*call)), *state])
            examples.append(tensors)
        export_onnx(traced, state, f, opset_version, examples)

    def python_call(self, number: int) -> PythonCall:
        """Return the `autograd.Function` that `code` refers to by this number."""
        ops = (n.op for runner in self._runners.values() for n in runner.traced.graph.nodes)
        return next(op for op in ops if isinstance(op, PythonCall) and op.number == number)

    def extra_repr(self) -> str:
        return f"original_name={self._name}"

    def __deepcopy__(self, memo: dict[int, Any]) -> "TracedModule":
        twin = memo[id(self)] = object.__new__(type(self))
        for shared in (*self._outsiders.values(), self._graphs, self._weights):
            memo.setdefault(id(shared), shared)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce__(self) -> Any:
        raise TraceError("a trace cannot be pickled; use its save() and ostinato.load()")

    def _caches(self) -> list[Cache]:
        return [runners[0].cache for runners in self._variants.values()]

    def _runner(self, method: str) -> Runner:
        if method not in self._runners:
            methods = list(dict.fromkeys(map(method_of, self._runners)))
            raise TraceError(f"`{method}` was not traced; the methods are {methods}")
        return self._runners[method]

    def _graph(self, method: str) -> TracedGraph:
        """Return a method's graph with any frozen weights as inputs. Its runner's holds them."""
        self._runner(method)
        return self._graphs[method]

    def _call(self, method: str, args: Any, kwargs: Any) -> Any:
        """Run a traced method: choose its graph, and give the tensors to that graph's `Runner`."""
        if torch.compiler.is_dynamo_compiling():  # It has been compiled already.
            return torch.compiler.disable(self._call)(method, args, kwargs)
        if recorder := enclosing_recorder():
            self._reveal_to(recorder)
        runner, tensors = self._choose(method, args, kwargs, recorder)
        traced = runner.traced
        for at in traced.marked:
            tensors[at - 2 * traced.philox].requires_grad_()
        if not traced.philox:
            outputs, bindings = runner.run(tensors)
            return structure.build(traced.result, iter(outputs), bindings)

        def draw(seed: Tensor, offset: Tensor) -> tuple[Any, Tensor]:
            outputs, bindings = runner.run([seed, offset, *tensors])
            return structure.build(traced.result, iter(outputs), bindings), outputs[-1]

        return self._stream.run(draw)

    def _choose(
        self, method: str, args: Any, kwargs: Any, recorder: GuardedRecorder | None
    ) -> tuple[Runner, list[Tensor]]:
        """Return the runner whose graph serves this call, and the tensors to give it."""
        refused, readers = None, self._all_readers()
        for runner in self._variants.get(method) or [self._runner(method)]:
            traced = runner.traced
            tensors = traced.gather(args, kwargs) + self._state(traced)
            inputs = [*_NO_STREAM, *tensors] if traced.philox else tensors
            if recorder or in_a_trace():
                _pass_on(traced, inputs, recorder)
            if traced.serves(inputs, readers):
                return runner, tensors
            refused = refused or (traced, inputs)
        assert refused is not None
        raise refused[0].refusal(Situation(refused[1], readers))

    def _all_readers(self) -> dict[str, nn.Module]:
        """Return by name the modules whose modes the graphs depend on."""
        return {"": self, **self._readers} if self._reads_own_mode else self._readers

    def _require_modes(self, method: str) -> None:
        """Raise unless the modules' modes are ones that the method's first graph serves."""
        traced = self._runner(method).traced
        cases = tuple(tuple(c for c in case if c.question == "training") for case in traced.cases)
        traced, situation = replace(traced, cases=cases), Situation((), self._all_readers())
        if not traced.serves(*situation):
            raise traced.refusal(situation)

    def _reveal_to(self, recorder: GuardedRecorder) -> None:
        """Tell a recording `jit` what this call reads, since it does not watch our code."""
        if isinstance(self._rng, Philox):
            recorder.tape.refuse("it calls a trace that has a Philox state of its own")
        _reveal(self, "_runners", "_readers")
        for reader in self._all_readers().values():
            _reveal(reader, "training")
        pending: list[nn.Module] = [self]
        while pending:
            _reveal(part := pending.pop())
            pending += tables(part)[2].values()

    def _state(self, traced: TracedGraph) -> list[Tensor]:
        """Return the graph's parameters and buffers as they are now, after any assignment."""
        try:
            return tensors_at(self, traced.places)
        except KeyError as error:
            raise TraceError(f"the trace needs {error}, which its module no longer has") from None

    def _whole_state(self, method: str) -> list[Tensor]:
        """Return the state of a method's `_graph`, which includes any frozen weights."""
        held = self._runner(method).traced
        named = self._weights | dict(zip(held.state, self._state(held)))
        return [named[name] for name in self._graph(method).state]

    def _contents(self) -> Contents:
        tensors, modules = describe_module(self)
        tensors |= {name: ("frozen", tensor) for name, tensor in self._weights.items()}
        return Contents(self._name, self._graphs, tensors, modules, self._rng, self._outsiders)


class TracedMethod(Inspectable):
    """One traced method of a module."""

    def __init__(self, module: TracedModule, name: str) -> None:
        self.module, self.name = module, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _reveal(self, "module", "name")
        return self.module._call(self.name, args, kwargs)

    @property
    def graph(self) -> Graph:
        return self.module._graph(self.name).graph

    @property
    def code(self) -> str:
        shadowed = {*dir(TracedModule), *vars(self.module)}
        return source_of(self.module._graph(self.name), self.name, shadowed, self.module._weights)

    @property
    def _cache(self) -> Cache:  # type: ignore[override]
        return self.module._runner(self.name).cache

    def _as_cached(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        runner, tensors = self.module._choose(self.name, args, kwargs, None)
        stream = self.module._stream.example() if runner.traced.philox else ()
        return runner.arguments([*stream, *tensors]), {}


def describe_module(module: nn.Module) -> tuple[dict[str, tuple[str, Tensor]], dict[str, bool]]:
    """Return a module's tensors with their roles, and the mode of each submodule."""
    parts = dict(module.named_modules(remove_duplicate=False))
    tensors: dict[str, tuple[str, Tensor]] = {}
    for path, part in parts.items():
        prefix = f"{path}." if path else ""
        parameters, buffers, _ = tables(part)
        for name, tensor in (*parameters.items(), *buffers.items()):
            if tensor is not None:
                role = "constant" if name in unsaved_buffers(part) else "buffer"
                tensors[prefix + name] = "parameter" if name in parameters else role, tensor
    # `torch.jit.freeze` removes the mode.
    return tensors, {path: getattr(part, "training", False) for path, part in parts.items()}


def _pass_on(traced: TracedGraph, inputs: list[Tensor], recorder: GuardedRecorder | None) -> None:
    """Make what `traced` assumes an assumption of the recording that is calling it."""
    notes = current_notes()
    for each in dict.fromkeys(condition for case in traced.cases for condition in case):
        if notes and each.question != "training":  # The outer trace sees those reads itself.
            operands = [inputs[x] if isinstance(x, int) else x for x in each.operands]
            notes.ask(each.question, *operands, in_python=each.source is not None)
        elif recorder and each.question not in _GUARDED:
            if each.question != "feeds" or not all(t.is_leaf for t in inputs):
                recorder.tape.refuse(
                    f"it calls a trace that assumes {each.show(traced.input_names)}"
                )


def _reveal(owner: Any, *names: str) -> None:
    if recorder := enclosing_recorder():
        with recorder.tape.working():
            for name in names or TABLE_NAMES:
                recorder.code_profile.looks_up(owner, name)


def _part(root: nn.Module, path: str) -> nn.Module:
    for name in path.split(".") if path else ():
        children = tables(root)[2]
        if name not in children:
            children[name] = Part()
        root = children[name]
    return root

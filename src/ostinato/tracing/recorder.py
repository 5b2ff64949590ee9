"""Records one call for a trace, and leaves its tensors and generators as it found them."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ostinato._torch import recording as private
from ostinato._torch.ops import OpOverload
from ostinato._torch.tracing import as_a_tracer, has_backward_hooks
from ostinato.diagnostics import Refusal, Source, Unsupported
from ostinato.export import structure
from ostinato.export.aliases import Aliases
from ostinato.export.conditions import Case
from ostinato.export.errors import TraceError
from ostinato.export.structure import Tree
from ostinato.ir.graph import Graph, Node, Type, Value, leaves
from ostinato.record.aliases import Memory
from ostinato.record.operators import Operators
from ostinato.record.recorder import Recorder
from ostinato.record.sources import user_line
from ostinato.record.state.settings import Settings
from ostinato.record.state.undo import Undo
from ostinato.record.tape import Tape
from ostinato.tracing import scripted
from ostinato.tracing.answers import Answers
from ostinato.tracing.composite_ops import CompositeOps
from ostinato.tracing.effects import Snapshot
from ostinato.tracing.encoders import unfused_transformers
from ostinato.tracing.function_mode import TraceOptions, Watcher
from ostinato.tracing.functions import Functions
from ostinato.tracing.gradients import Gradients
from ostinato.tracing.hooks import Observer
from ostinato.tracing.notes import Finding, Notes
from ostinato.tracing.quantised import QuantisedLayers
from ostinato.tracing.state import named_tensors, twin
from ostinato.tracing.subject import Call

aten = torch.ops.aten


class TracedCall:
    """The user's call as a function from tensors to tensors. Runs after the first are symbolic.

    Numbers among its results come out as 0-dim tensors, so that those which are sizes are traced.
    """

    def __init__(self, call: Call, options: TraceOptions) -> None:
        self.call, self.options = call, options
        self.notes, self.composite_ops = Notes(), CompositeOps()
        self.functions, self._quantised = Functions(self.notes, None), QuantisedLayers()
        self.arguments = call.arguments
        self.result: Tree | None = None
        #: Which of the outputs stand for numbers.
        self.numbers: list[int] = []
        #: What watched the real run.
        self.gradients: Gradients
        self.observer: Observer

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        is_real = self.result is None
        notes = self.notes if is_real else Notes()
        functions = self.functions if is_real else Functions(notes, self.functions)
        composite_ops = self.composite_ops if is_real else CompositeOps()
        tensors = self.options.tie(tensors)
        containers: list[Any] = []
        values = self.call.values(tensors, containers)
        observer = Observer(notes, tensors, containers, is_real)
        attributes = [set(getattr(each, "__dict__", ())) for each in containers]
        gradients = Gradients(notes, tensors, observer.paused)
        # Philox must see the dropout inside a recurrent layer.
        keeps_whole = self.options.dynamic is not False and self.call.subject.stream is None
        real = None if is_real else self.notes
        whole = composite_ops if keeps_whole else None
        watcher = Watcher(gradients, self.options, real, whole, self._quantised)
        torch.clear_autocast_cache()
        tracer = as_a_tracer(functions.apply, notes.read_mode, notes.modes_set.add, scripted.call)
        with tracer, notes.current(), gradients:
            with unfused_transformers(), watcher:
                returned, offset = observer.run(self.call.run, (tensors, values), {})
            observer.close()
            gradients.notice_seeding()
            gradients.notice_python_draws()
        if observer.blindness and not is_real:
            raise TraceError(observer.blindness)
        found: list[Any] = []
        result = structure.describe(returned, "result", found, _is_output)
        if is_real:
            self.result, self.arguments = result, self.call.as_used(values, notes.kinds_seen)
            self.numbers = [at for at, leaf in enumerate(found) if not isinstance(leaf, Tensor)]
            self.gradients, self.observer = gradients, observer
            self._note_changed_containers(tensors, values)
            for each, before in zip(containers, attributes):
                for name in set(getattr(each, "__dict__", ())) - before - {"gone_through"}:
                    notes.freeze(f"the program sets `{name}` on an argument; the trace will not")
            self._note_results(tensors, [leaf for leaf in found if isinstance(leaf, Tensor)])
        with private.unseen_by_function_modes():
            return [*(gradients.operand(_as_tensor(leaf)) for leaf in found), *offset]

    def resolve(self, node: Node) -> Node:
        """Return `node`, with the real call in place of an operator that stood for one."""
        return self.composite_ops.resolve(self.functions.resolve(node))

    def _note_results(self, given: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        with private.unseen():
            for result in results:
                self.gradients.notice_history(result)
            for tensor in (*given, *filter(self.gradients.has_made, results)):
                for name in (name for name in vars(tensor) if not name.startswith("_")):
                    self.notes.freeze(f"the program sets `{name}` on a tensor; the trace will not")

    def _note_changed_containers(self, tensors: Sequence[Tensor], values: Sequence[Any]) -> None:
        for (name, tree), value, first in zip(self.arguments, values, self.call.values(tensors)):
            now: list[Any] = []
            before: list[Any] = []
            structure.describe(first, name, before, structure.is_tensor)
            with contextlib.suppress(TraceError):
                is_same = structure.describe(value, name, now, structure.is_tensor) == tree
                if is_same and all(a is b for a, b in zip(now, before)):
                    continue
            self.notes.freeze(f"the program changes the container `{name}`; the trace will not")


@dataclass(frozen=True, eq=False)
class TraceRun:
    """One recorded run of a program, from which a traced graph is built."""

    call: Call
    traced_call: TracedCall
    graph: Graph
    #: Twins of the call's tensors, then the other tensors that the program used.
    inputs: list[Tensor]
    answers: Sequence[Any]
    #: The module's tensors as they were bound before the call.
    state: dict[str, Tensor]
    generators: list[torch.Generator]
    #: The user's line for each check, and for each call whose result's size depends on values.
    lines: dict[Any, Source | None]
    #: The indices of the inputs whose layout the program depends on.
    exact: frozenset[int]
    #: The run's other conditions, and by name the modules whose mode is among them.
    case: Case
    readers: dict[str, nn.Module]
    #: The indices of the arguments that the program makes require grad.
    marked: tuple[int, ...]
    #: The run's lost effects and impure calls, if it was `audited`.
    lost: list[Finding]

    @property
    def faults(self) -> list[Finding]:
        """The findings that a trace of this run would neither check nor repeat."""
        frozen = self.traced_call.notes.frozen
        return [*(each for each, fails in frozen.items() if fails), *self.lost]

    @property
    def given(self) -> int:
        """How many of the inputs are the call's arguments."""
        return len(self.call.tensors)

    @property
    def written(self) -> list[Tensor]:
        """The tensors that the program changes, apart from its arguments."""
        roots = self.graph.written_roots()
        pairs = list(zip(self.graph.inputs, self.inputs))[self.given :]
        return [tensor for value, tensor in pairs if value in roots]

    @property
    def names(self) -> list[str]:
        """The name of each input. A tensor that is not the module's gets a new one."""
        known = {id(tensor): name for name, tensor in reversed(self.state.items())}
        found, count = self.call.names, 0
        for tensor in self.inputs[self.given :]:
            count += id(tensor) not in known
            found.append(known.get(id(tensor), f"captured{count - 1}"))
        return found


def record(call: Call, options: TraceOptions, audited: bool = False) -> TraceRun:
    """Record one run of `call`. Raise `TraceError` if no trace can hold it, or its own error.

    An `audited` run also looks for lost effects. A first call fills caches and loads modules, so
    only a later one is worth auditing.
    """
    traced_call, module = TracedCall(call, options), call.subject.module
    notes, state = traced_call.notes, named_tensors(module)
    if any(nn.parameter.is_lazy(tensor) for tensor in state.values()):
        raise TraceError("the module has lazy parameters; call it once before tracing it")
    tape, twins = _Tape(), [twin(tensor) for tensor in call.tensors]
    memory = _Memory(tape, notes)
    before = Snapshot(call.subject.fn) if audited else None
    with ordinary_tensors(), Undo() as undo:
        settings = Settings()
        recorder = Recorder(twins, operators=_Operators(memory, undo))
        recorded = recorder.record(traced_call, *twins)
        try:
            settings.require_restored()
        except Unsupported as error:
            notes.freeze(f"the trace will not do what the program does: {error}")
    if isinstance(recorded, Refusal):
        lines = [f"`{call.subject.name}` cannot be traced: {recorded.reason}."]
        lines += [f"  {recorded.source}"] if recorded.source else []
        raise TraceError("\n".join([*lines, recorded.advice]).strip())
    if any(memory.storages[root].storage in notes.picks for root in memory.written):
        return record(call, replace(options, may_copy=False), audited)  # A write would miss it.
    for name, value, tensor in zip(call.names, memory.inputs, twins):
        if Type.of(tensor) != value.type or memory.value_of(tensor).root is not value:
            notes.freeze(f"the program gives `{name}` another shape or memory; the trace will not")
    _note_module(notes, module, state)
    answers, readers = Answers(memory, traced_call.gradients, call.tensors), _readers(notes, module)
    with ordinary_tensors():
        case = answers.case(options.tied, readers)
    if tied := _tied(case, call):
        return record(call, replace(options, tied=(*options.tied, *tied)), audited)
    graph = recorder.graph(recorded.outputs)  # `Answers` may have added inputs.
    lost: list[Finding] = []
    if before:
        lost += notes.calls
        lost += before.changes(answers.varies, traced_call.observer.stores)
        lost += before.arrays_among(notes.arrays)
    exact = frozenset({*answers.exact, *_laid_out(graph, recorder, notes)})
    marked = tuple(at for at, tensor in enumerate(twins) if id(tensor) in notes.marked)
    inputs, rest = list(memory.inputs.values()), (exact, case, readers, marked, lost)
    return TraceRun(
        call, traced_call, graph, inputs, tape.answers, state, undo.generators, tape.lines, *rest
    )


def _laid_out(graph: Graph, recorder: Recorder, notes: Notes) -> Iterator[int]:
    """Yield the inputs for which a copy with other strides cannot stand."""
    memory, viewed = recorder.memory, Aliases(graph).viewed
    for at, value in enumerate(graph.inputs):
        if stored := memory.storages.get(value):
            storage, is_written = stored.storage, value in memory.written
            if (
                storage in notes.layouts_seen
                or value in recorder.operators.placed
                or (is_written and (storage in notes.maybe_shared or at in viewed))
                or (at in viewed and storage in notes.made_contiguous)
            ):
                yield at


def _tied(case: Case, call: Call) -> list[tuple[int, int]]:
    """Return the pairs of arguments that the program told apart, though they are one tensor."""
    pairs = [each.operands for each in case if each.question == "same" and not each.answer]
    return [
        (at, other)
        for other, tensor in enumerate(call.tensors)
        for at in range(other)
        if call.tensors[at] is tensor and ((at, other) in pairs or (other, at) in pairs)
    ]


def _readers(notes: Notes, module: nn.Module | None) -> dict[str, nn.Module]:
    """Name the modules whose mode was read. TorchScript reads its modules' modes unseen."""
    paths = {} if module is None else {part: path for path, part in module.named_modules()}
    for part in paths:
        if isinstance(part, torch.jit.ScriptModule) and hasattr(part, "training"):
            notes.read_mode(part, part.training)
    return {paths.get(part, f"<{type(part).__name__} {id(part):#x}>"): part for part in notes.modes}


@contextlib.contextmanager
def ordinary_tensors() -> Iterator[None]:
    """Turn inference mode into `no_grad`, since a trace may later be trained."""
    grad = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(grad):
        yield


def _note_module(notes: Notes, module: nn.Module | None, before: dict[str, Tensor]) -> None:
    if module is None or isinstance(module, torch.jit.ScriptModule):
        return
    after = named_tensors(module)
    for name in before:
        if after.get(name) is not before[name]:
            notes.freeze(
                f"the program assigns another tensor to `{name}`, which the trace will not do. "
                "Change the tensor in place, with copy_()."
            )
    if any(map(has_backward_hooks, module.modules())):
        notes.freeze("the trace will not call the module's backward hooks")


class _Tape(Tape):
    """Also keeps the user's line for each check, and for each size that depends on values."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[Any, Source | None] = {}

    def call(self, op: Any, *args: Any, **kwargs: Any) -> None:
        super().call(op, *args, **kwargs)
        if torch.Tag.dynamic_output_shape in getattr(op, "tags", ()):
            self.lines[self.nodes[-1]] = user_line()

    def check(self, condition: Value, what: str) -> None:
        super().check(condition, what)
        self.lines[self.nodes[-1]] = user_line()


class _Memory(Memory):
    """Also notes each NumPy array that becomes a constant."""

    def __init__(self, tape: Tape, notes: Notes) -> None:
        super().__init__(tape)
        self._notes = notes

    def literal(self, tensor: Tensor) -> Value:
        with private.unseen():
            is_array, address = not tensor.untyped_storage().resizable(), tensor.data_ptr()
        if is_array:
            self._notes.arrays[address] = user_line()
            self._notes.freeze(
                "a NumPy array becomes a constant of the trace, whatever it holds at later calls. "
                "If it may change, pass it as a tensor.",
                fails=False,
            )
        return super().literal(tensor)


class _Operators(Operators):
    """Keeps the contents of each tensor that outlives the call, just before they first change."""

    def __init__(self, memory: Memory, undo: Undo) -> None:
        super().__init__(memory)
        self._undo = undo

    def dispatch(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        memory = self.memory
        if not self.tape.busy:
            with self.tape.working(), private.unseen_by_function_modes():
                for tensor in leaves(private.written_arguments(func, args, kwargs)):
                    root = None if tensor is None else memory.value_of(tensor).root
                    if root in memory.inputs:
                        self._undo.keep(memory.inputs[root])
                for arg in (*args, *kwargs.values()):
                    if isinstance(arg, torch.Generator):
                        self._undo.keep_generator(arg)
        return super().dispatch(func, args, kwargs)


def _is_output(thing: Any) -> bool:
    if type(thing) in (int, float, bool):
        return isinstance(thing, float) or abs(thing) < 2**62
    return isinstance(thing, Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)


def _as_tensor(leaf: Any) -> Tensor:
    if isinstance(leaf, Tensor):
        return leaf
    if isinstance(leaf, torch.SymBool):
        leaf = bool(leaf)
    plain = {torch.SymInt: 0, torch.SymFloat: 0.0}.get(type(leaf), leaf)
    return aten.scalar_tensor.default(leaf, dtype=Type.of(plain).dtype, device=torch.device("cpu"))

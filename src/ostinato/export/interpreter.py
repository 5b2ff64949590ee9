"""Runs a trace operator by operator, so that autograd, transforms and recorders see each one."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from ostinato._torch.autograd import extend_tracebacks, next_sequence_number
from ostinato._torch.ops import UNSAFE_VIEW, without_autocast
from ostinato._torch.recording import transforms_are_active
from ostinato._torch.schemas import returns_one_tensor
from ostinato._torch.tracing import PACKING
from ostinato.export.errors import ArchiveError, TraceInputError
from ostinato.export.layouts import with_strides
from ostinato.export.traced_graph import TracedGraph
from ostinato.ir import prims
from ostinato.ir.code import NUMBER_CLASSES, NUMBER_PRIMS, is_placed
from ostinato.ir.graph import Node, Type, Value, leaves
from ostinato.ir.printer import show_type
from ostinato.ir.ranges import Change, changes_among
from ostinato.ir.sizes import evaluate, is_symbol, is_symbolic, symbols_of
from ostinato.ir.specialise import Unfit, holds, map_type
from ostinato.ir.weights import is_frozen
from ostinato.ir.wording import in_words
from ostinato.passes import forward_mode
from ostinato.record.sources import INTERPRETERS

aten = torch.ops.aten

_AS_STRIDED = aten.as_strided.default
_VIEWS = (aten.view.default, UNSAFE_VIEW)


@dataclass(frozen=True, eq=False, repr=False)
class PythonCall:
    """An `autograd.Function`, which keeps its own backward by staying a call into Python.

    `arguments` has the function's arguments, with `Tensor` in the place of each tensor.
    """

    function: Any
    arguments: tuple[Any, ...]
    number: int = field(default_factory=itertools.count().__next__)

    def __repr__(self) -> str:
        return f"python({self.function.__name__})"

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        supply = iter(tensors)
        returned = self.function.apply(
            *(next(supply) if a is Tensor else a for a in self.arguments)
        )
        return [leaf for leaf in leaves(returned) if isinstance(leaf, Tensor)]

    def python(self, tensors: Sequence[str]) -> str:
        return f"self.python_call({self.number})({', '.join(tensors)})"


class TraceInterpreter:
    """Runs a traced graph as ATen calls, and frees each value after its last use."""

    def __init__(self, traced: TracedGraph) -> None:
        self.traced = traced
        graph = traced.graph
        last = {v: at for at, node in enumerate(graph.nodes) for v in _mentioned(node)}
        self._dead: list[list[Value]] = [[] for _ in graph.nodes]
        for value in last.keys() - set(graph.outputs):
            self._dead[last[value]].append(value)
        self._changes = changes_among([node.source for node in graph.nodes])
        # Another device, release or transform may lay a result out in another way. That matters
        # only to memory that is written or addressed; elsewhere a view may become a copy.
        self._fixed_layout = graph.written_roots()
        self._fixed_layout |= {node.args[0].root for node in graph.nodes if node.op is _AS_STRIDED}
        self._plain = [_plain_call(node, self._fixed_layout) for node in graph.nodes]

    def with_viewed(self, fitted: Sequence[Tensor], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return `fitted`, but with each input itself where an output would view a copy of it."""
        values = self.traced.graph.inputs
        viewed = (at for at in self.traced.aliases.viewed if values[at] not in self._fixed_layout)
        copied = {at for at in viewed if fitted[at] is not inputs[at]}
        if not copied:
            return fitted
        return [inputs[at] if at in copied else tensor for at, tensor in enumerate(fitted)]

    def run(
        self,
        inputs: Sequence[Tensor],
        bindings: dict[str, Any],
        suspicious: bool = False,
        shows_ranges: bool = False,
        has_passed: bool = False,
    ) -> list[Tensor]:
        """Run the graph, change the inputs that it writes, and return its outputs.

        Sizes that depend on values are added to `bindings`. If `suspicious`, each result must have
        exactly the type and the address that the graph says. If it `shows_ranges`, it enters the
        `record_function` blocks that the traced code did. If a run with inputs of these very types
        `has_passed`, and nothing watches this one, results that depend only on those go untested.
        """
        graph = self.traced.graph
        run = _Run(self.traced, dict(zip(graph.inputs, inputs)), bindings, self._fixed_layout)
        outer = now = torch.is_grad_enabled()
        changes, blocks = self._changes if shows_ranges else {}, _Blocks()
        call = run.call_with_traceback if torch.is_anomaly_enabled() else run.call
        is_quick = has_passed and not torch.is_anomaly_enabled()
        values, resolve = run.values, run.resolve
        try:
            with without_autocast():
                for at, (node, dead, plain) in enumerate(zip(graph.nodes, self._dead, self._plain)):
                    if at in changes:
                        blocks.change(changes[at])
                    if is_quick and plain and (node.grad == now or not outer):
                        function, args, holes = plain[0], plain[1][:], plain[2]
                        for place, arg in holes:
                            args[place] = values[arg] if type(arg) is Value else resolve(arg)
                        values[node.result] = function(*args)
                    elif isinstance(node.op, prims.Prim):
                        run.primitive(node)
                    else:
                        if outer and node.grad != now:
                            torch.set_grad_enabled(now := node.grad)
                        call(node)
                    if suspicious:
                        run.confirm(node)
                    for value in dead:
                        del values[value]
            blocks.change(changes.get(len(graph.nodes), ()))
        finally:
            while blocks:
                blocks.leave()
            if now != outer:
                torch.set_grad_enabled(outer)
        return [values[value] for value in graph.outputs]


def _plain_call(node: Node, fixed_layout: set[Value]) -> tuple[Any, list[Any], list[Any]] | None:
    """Return a node's function, its arguments, and those of them that each run must fill in.

    Return None unless it needs only a call, which gives one tensor.
    """
    if isinstance(node.op, prims.Prim) or not (node.results and node.results[0]):
        return None
    if _may_vary(node) or is_placed(node) or not returns_one_tensor(node.op):
        return None
    if node.results[0] in fixed_layout or _varies(tuple(node.kwargs.values())):
        return None
    copies = node.op in _VIEWS and node.args[0].root not in fixed_layout
    function = Tensor.reshape if copies else node.op
    holes = [(place, arg) for place, arg in enumerate(node.args) if _varies(arg)]
    return partial(function, **node.kwargs) if node.kwargs else function, list(node.args), holes


def _varies(arg: Any) -> bool:
    return any(isinstance(leaf, Value) or is_symbolic(leaf) for leaf in leaves(arg))


class _Blocks(list[record_function]):
    """The `record_function` blocks that a run is in, the innermost last."""

    def change(self, changes: Sequence[Change]) -> None:
        for _, name in changes:
            if name is None:
                self.leave()
            else:
                self.append(record_function(name).__enter__())

    def leave(self) -> None:
        self.pop().__exit__(None, None, None)


@dataclass
class _Run:
    """The values and bound symbols of one run of a `TraceInterpreter`."""

    traced: TracedGraph
    values: dict[Value, Any]
    bindings: dict[str, Any]
    fixed_layout: set[Value]

    def __post_init__(self) -> None:
        self.forward = transforms_are_active()
        # At sizes of 0 and 1 an operator such as `squeeze` may give another type than in general.
        self.is_degenerate = any(type(n) is int and n < 2 for n in self.bindings.values())

    def primitive(self, node: Node) -> None:
        args = self.resolve(node.args)
        if node.op is prims.check:
            if not args[0]:
                raise _invalid(node, f"Python sees what it saw when it was traced ({args[1]})")
        elif (
            node.op is prims.constant
            and is_frozen(args[0])
            and node.result not in self.traced.returned
        ):
            self.values[node.result] = aten.lift_fresh(args[0])
        elif node.op is prims.constant:
            self.values[node.result] = aten.lift_fresh_copy(args[0]).to(node.result.type.device)
        elif node.op is prims.convert:
            number = args[0].item() if isinstance(args[0], Tensor) else args[0]
            self.values[node.result] = NUMBER_CLASSES[node.result.type.dtype](number)
        else:
            self.values[node.result] = NUMBER_PRIMS[node.op][1](*args)

    def call(self, node: Node) -> None:
        args = self.resolve(node.args)
        kwargs = {name: self.resolve(arg) for name, arg in node.kwargs.items()}
        if is_placed(node):
            start = self.values[node.result.root].storage_offset()
            args[3] = start + evaluate(node.result.offset, self.bindings)
        if node.op in _VIEWS and node.args[0].root not in self.fixed_layout:
            returned = args[0].reshape(args[1])
        elif self.forward and not isinstance(node.op, PythonCall):
            returned = forward_mode.call(node.op, args, kwargs)
        else:
            returned = node.op(*args, **kwargs)
        found = list(leaves(returned)) if node.results else []
        if len(found) != len(node.results):
            raise _invalid(node, f"{node.op} gives {len(node.results)} results, not {len(found)}")
        for value, result in zip(node.results, found):
            if value:
                if isinstance(result, Tensor) and (self.is_degenerate or _may_vary(node)):
                    self._check_result(node, value.type, result)
                if value in self.fixed_layout:
                    result = with_strides(result, self.resolve(value.type.strides))
                self.values[value] = result

    def call_with_traceback(self, node: Node) -> None:
        """Call, and add the line that was traced to the tracebacks of anomaly detection."""
        since = next_sequence_number()
        self.call(node)
        if node.source:
            results = (self.values[value] for value in node.results if value)
            extend_tracebacks(results, since, f"  In the trace, at {node.source}\n")

    def confirm(self, node: Node) -> None:
        for value in filter(None, node.results):
            found, wanted = self.values[value], map_type(value.type, self.resolve)
            if not _has_type(found, wanted) or (
                value.base
                and not _lies_at(found, self.values[value.base], self.resolve(value.offset))
            ):
                raise ArchiveError(
                    f"the archive is damaged: {node.op} does not give what its graph says"
                )
            if isinstance(found, Tensor) and not (value.base or value.type.opaque):
                # With another layout, a later `view` of it would be a copy, and pass for a lie.
                self.values[value] = with_strides(found, wanted.strides)

    def _check_result(self, node: Node, type_: Type, result: Tensor) -> None:
        """Bind the result's new symbols, and raise unless it has the recorded dtype and sizes."""
        if type_.opaque:
            return
        for size, actual in zip(type_.sizes, result.shape):
            if is_symbol(size) and str(size) not in self.bindings:
                self._bind(str(size), actual)
        if (result.dtype, list(result.shape)) != (type_.dtype, self.resolve(type_.sizes)):
            found = show_type(Type.of(result))
            raise _invalid(node, f"{node.op} gives {show_type(type_)}, not {found}")

    def _bind(self, name: str, size: int) -> None:
        self.bindings[name] = size
        self.is_degenerate |= type(size) is int and size < 2
        for assumption in self.traced.graph.assumptions:
            used = symbols_of(assumption.condition)
            if name in used and used <= self.bindings.keys():
                if not holds(assumption, self.bindings):
                    reason = f"it assumes {in_words(assumption.condition)}, but {name} = {size}"
                    raise TraceInputError(self.traced.complaint(Unfit(reason, assumption)))

    def resolve(self, arg: Any) -> Any:
        if isinstance(arg, Value):
            return self.values[arg]
        if isinstance(arg, list | tuple):
            return [self.resolve(item) for item in arg]
        return evaluate(arg, self.bindings) if is_symbolic(arg) else arg


INTERPRETERS.update((id(f.__code__), f.__code__) for f in (_Run.primitive, _Run.call))


def _has_type(found: Any, wanted: Type) -> bool:
    if not isinstance(found, Tensor | int | float):  # Some workspaces exist only under grad.
        return found is None
    actual = Type.of(found)
    return replace(actual, strides=()) == replace(wanted, strides=())


def _lies_at(view: Tensor, root: Tensor, offset: int) -> bool:
    if Type.of(view).opaque or Type.of(root).opaque or not view.numel():
        return True
    return view.data_ptr() == root.data_ptr() + offset * view.element_size()


def may_be_data_dependent(node: Node) -> bool:
    """Return whether the sizes of a node's results may depend on what its operands hold."""
    if isinstance(node.op, prims.Prim):
        return False
    if isinstance(node.op, PythonCall) or node.op.namespace != "aten":
        return True
    return torch.Tag.dynamic_output_shape in node.op.tags or node.op in PACKING


def _may_vary(node: Node) -> bool:
    """Return whether a result's type needs a check. A factory takes the current default dtype."""
    return may_be_data_dependent(node) or not node.operands


def _mentioned(node: Node) -> list[Value]:
    results = [value for value in node.results if value]
    return node.operands + results + [value.root for value in results]


def _invalid(node: Node, assumed: str) -> TraceInputError:
    reason = f"the trace is not valid for these inputs: it assumes that {assumed}"
    return TraceInputError(f"{reason}\n  {node.source}" if node.source else reason)

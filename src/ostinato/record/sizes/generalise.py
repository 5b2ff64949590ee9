"""From the graph of a real call to one with symbolic sizes, by rehearsing that call.

Importing this takes seconds, so only a program whose sizes change does.
"""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ostinato._torch import fake
from ostinato._torch.recording import unseen
from ostinato.diagnostics import Refusal, Unsupported
from ostinato.interrupts import reraise_interrupt
from ostinato.ir import prims
from ostinato.ir.expressions import apply
from ostinato.ir.graph import Graph, Type, Value
from ostinato.ir.sizes import Assumption, dimension_name, innermost_first, symbol
from ostinato.record.functions import fused_paths_allowed
from ostinato.record.recorder import Recorder
from ostinato.record.scalars.symbolic import SYMBOLS
from ostinato.record.sizes.assumptions import Assumptions, SymbolicRunFailed
from ostinato.record.sizes.symbolic_result import SymbolicResult
from ostinato.record.sizes.symbolic_run import SymbolicRun, blank
from ostinato.record.state.restore import restoring

aten = torch.ops.aten

#: For each dimension that may vary, by its name, the size that it pretends to have.
Pretended = dict[str, int]


def generalise(
    graph: Graph,
    inputs: Sequence[Tensor],
    fn: Callable[..., Any],
    dynamic: Sequence[Collection[int] | None],
    answers: Sequence[Any] = (),
) -> Graph:
    """`graph`, which `fn(*inputs[:len(dynamic)])` recorded, with symbols for the `dynamic` sizes.

    None stands for every dimension of an input, and `answers` are the real tape's. `fn` runs again
    with no kernel running, and the state that it changes is put back. Raises `Unsupported` if it
    does not record the same program.
    """
    require_generalisable(graph)
    examples = {
        dimension_name(index, dim): size
        for index, (value, dims) in enumerate(zip(graph.inputs, dynamic))
        for dim, size in enumerate(value.type.sizes)
        if dims is None or dim in dims
    }
    # Torch treats sizes of 0 and 1 in special ways, so they pretend to be larger.
    unusual = _unusual_size(graph)
    pretended = {name: size if size > 1 else unusual for name, size in examples.items()}
    fixed: list[Assumption] = []
    while pretended:
        small = {name for name in pretended if examples[name] < 2}
        try:
            general = _either_way(graph, inputs, fn, len(dynamic), answers, pretended)
            return replace(general, assumptions=(*fixed, *general.assumptions))
        except SymbolicRunFailed as failure:
            if not small:
                raise failure.error from failure
            inner = {name for name in small if not name.endswith("_dim0")}
            for name in sorted(small & failure.symbols or inner or small):
                condition = apply("eq", symbol(name), examples[name])
                fixed.append(Assumption(condition, failure.error.refusal.source, failure.why))
                del pretended[name]
    return replace(graph, assumptions=tuple(fixed))


def require_generalisable(graph: Graph) -> None:
    constants = {node.result for node in graph.nodes if node.op is prims.constant}
    for node in graph.nodes:
        is_read = node.op is aten.equal.default and node.args[1] in constants
        if is_read and node.args[0].root not in {*graph.inputs, *constants}:
            raise Unsupported("Python reads the elements of a tensor that it computes", node.source)


def _either_way(
    graph: Graph,
    inputs: Sequence[Tensor],
    fn: Callable[..., Any],
    count: int,
    answers: Sequence[Any],
    pretended: Pretended,
) -> Graph:
    def attempt(in_python: bool, exact: bool) -> Graph:
        assumptions = Assumptions(exact)
        assumptions.found = {}
        given = [stand_in(t, i, pretended, assumptions) for i, t in enumerate(inputs[:count])]
        symbolic_run = SymbolicRun(assumptions, graph, answers)
        with fake.python_composites() if in_python else contextlib.nullcontext():
            rehearsed = _rehearse(symbolic_run, fn, given, inputs[count:])
        if not exact and writes_around_a_copy(rehearsed):  # At a size of 1, the real call viewed.
            return attempt(in_python, exact=True)
        return _conclude(graph, rehearsed, assumptions, not (in_python or assumptions.pretends))

    exact = writes_around_a_copy(graph)
    try:
        return attempt(in_python=False, exact=exact)
    except SymbolicRunFailed as failure:
        if not fake.lacks_symbols(failure.__cause__):
            raise
    return attempt(in_python=True, exact=exact)


def _rehearse(
    symbolic_run: SymbolicRun, fn: Callable[..., Any], given: list[Tensor], others: Sequence[Tensor]
) -> Graph:
    recorder = Recorder([*given, *others])
    recorder.tape.is_symbolic, symbolic_run.assumptions.tape = True, recorder.tape
    with restoring(fn) as reached, abandoning_on_errors():
        tensors = [*others, *(thing for thing in reached if issubclass(type(thing), Tensor))]
        with (
            symbolic_run.keeping(tensors),
            symbolic_run.substituting(),
            fused_paths_allowed(),
            symbolic_run,
        ):
            recorded = recorder.record(fn, *given)
    symbolic_run.assumptions.tape = None
    if isinstance(recorded, Refusal):
        raise SymbolicRunFailed(recorded.reason, recorded.source)
    return recorded


@contextlib.contextmanager
def abandoning_on_errors() -> Iterator[None]:
    """The real call has already given its warnings, and raised nothing."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        reraise_interrupt(error)
        raise SymbolicRunFailed.by(error) from error


def stand_in(tensor: Tensor, index: int, pretended: Pretended, assumptions: Assumptions) -> Tensor:
    """A tensor like input `index`, with a symbol for each of its `pretended` sizes."""
    type_ = Type.of(tensor)
    if type_.opaque:
        return tensor
    sizes: list[Any] = list(type_.sizes)
    for dim, size in enumerate(type_.sizes):
        if (name := dimension_name(index, dim)) in pretended:
            sizes[dim] = assumptions.new(name, size, pretended[name])
    if any(isinstance(size, SYMBOLS) for size in sizes):
        with fake.in_mode_of(tensor):
            made = blank(replace(type_, sizes=tuple(sizes), strides=_strides(type_, sizes)))
    else:
        made = fake.over(tensor, type_.dtype, type_.sizes, type_.strides, tensor.storage_offset())
    with fake.in_mode_of(tensor), unseen():
        made.requires_grad_(tensor.requires_grad)
        made = made if tensor.is_leaf else fake.with_history(made)
    return made


def _strides(type_: Type, sizes: list[Any]) -> tuple[Any, ...]:
    """A stride that spans the dimensions inside it goes on doing so; any other stays as it is."""
    strides: list[Any] = list(type_.strides)
    span, general_span = 1, 1
    for dim in innermost_first(type_.strides):
        size, stride = type_.sizes[dim], type_.strides[dim]
        if stride == span or size <= 1:
            strides[dim] = general_span
        if size <= 1:
            general_span = general_span * sizes[dim]
        elif stride:
            span, general_span = stride * size, strides[dim] * sizes[dim]
    return tuple(strides)


def _conclude(real: Graph, rehearsed: Graph, assumptions: Assumptions, strict: bool) -> Graph:
    symbolic_result = SymbolicResult(assumptions, [value.type for value in rehearsed.inputs])
    general = symbolic_result.graph(rehearsed)
    symbolic_result.require_agreement(real, general, strict)
    return replace(general, assumptions=symbolic_result.signature([general]).assumptions)


def writes_around_a_copy(graph: Graph) -> bool:
    """Whether it matters if `contiguous` or `reshape` copies, as they do only at some sizes."""
    sources: dict[Value, Value] = {}
    stale: set[Value] = set()
    for node in graph.nodes:
        written = {value.root for value in node.writes}
        if written & sources.keys() or any(value.root in stale for value in node.operands):
            return True
        if written:
            stale.update(copy for copy, source in sources.items() if source in written)
        if node.op is aten.clone.default and node.kwargs.get("memory_format") not in _KEEPS_FORMAT:
            sources[node.result] = node.args[0].root
    return any(value.root in stale for value in graph.outputs)


_KEEPS_FORMAT = (None, torch.preserve_format)


def _unusual_size(graph: Graph) -> int:
    """A size that equals none of the graph's by chance."""
    values = (*graph.inputs, *(r for node in graph.nodes for r in node.results if r))
    taken = {size for value in values for size in value.type.sizes}
    return next(size for size in itertools.count(3, 2) if size not in taken)

"""Gives the graph of a real call symbolic sizes, by a symbolic run of that call."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ostinato._torch import fake
from ostinato._torch.recording import unseen
from ostinato.diagnostics import Unsupported
from ostinato.ir import prims
from ostinato.ir.expressions import apply
from ostinato.ir.graph import Graph, Type, Value
from ostinato.ir.sizes import Assumption, dimension_name, innermost_first, symbol
from ostinato.record.functions import fused_paths_allowed
from ostinato.record.recorder import Recorder
from ostinato.record.scalars.symbolic import SYMBOLS
from ostinato.record.sizes.arithmetic import torch_rules, with_torch_rules_on_demand
from ostinato.record.sizes.assumptions import Assumptions, SymbolicRunFailed
from ostinato.record.sizes.layouts import blank
from ostinato.record.sizes.symbolic_result import SymbolicResult
from ostinato.record.sizes.symbolic_run import SymbolicRun
from ostinato.record.state.undo import Undo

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
    """Return `graph` with symbols for the `dynamic` dimensions of its inputs.

    `graph` was recorded from `fn(*inputs[:len(dynamic)])`. None stands for every dimension of an
    input, and `answers` are the real tape's. `fn` runs again with no kernel running, and the state
    that it changes is put back. Raises `Unsupported` if it does not record the same operators.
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
            found = with_torch_rules_on_demand(
                functools.partial(
                    _symbolic_graph, graph, inputs, fn, len(dynamic), answers, pretended
                )
            )
            return replace(found, assumptions=(*fixed, *found.assumptions))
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
    """Refuse a call that reads a computed tensor whole, since a symbolic run has no contents."""
    constants = {node.result for node in graph.nodes if node.op is prims.constant}
    for node in graph.nodes:
        is_read = node.op is aten.equal.default and node.args[1] in constants
        if is_read and node.args[0].root not in {*graph.inputs, *constants}:
            raise Unsupported("Python reads the elements of a tensor that it computes", node.source)


def _symbolic_graph(
    graph: Graph,
    inputs: Sequence[Tensor],
    fn: Callable[..., Any],
    count: int,
    answers: Sequence[Any],
    pretended: Pretended,
) -> Graph:
    """Run with torch's C++ composites, or with its Python ones if the first refuse symbols."""

    def attempt(in_python: bool, exact: bool) -> Graph | None:
        assumptions = Assumptions(exact)
        assumptions.found = {}
        given = [with_symbols(t, i, pretended, assumptions) for i, t in enumerate(inputs[:count])]
        recorder = Recorder([*given, *others])
        run = SymbolicRun(assumptions, recorder.tape, graph, answers)
        composites = torch_rules().python_composites() if in_python else contextlib.nullcontext()
        with composites, Undo() as undo, run.attempt():
            reached = undo.keep_reachable(fn)
            older = [*others, *(thing for thing in reached if issubclass(type(thing), Tensor))]
            with run.keeping(older), fused_paths_allowed(), run.active():
                recorded = recorder.record(fn, *given)
        assert isinstance(recorded, Graph)
        if not exact and writes_around_a_copy(recorded):  # At a size of 1, the real call viewed.
            return None
        result = SymbolicResult(assumptions, [value.type for value in recorded.inputs], recorded)
        result.require_agreement(graph, strict=not (in_python or assumptions.pretends))
        return replace(result.graph, assumptions=result.signature(result.graph).assumptions)

    def graph_by(in_python: bool) -> Graph:
        found = attempt(in_python, writes_around_a_copy(graph)) or attempt(in_python, exact=True)
        assert found
        return found

    others = inputs[count:]
    try:
        return graph_by(in_python=False)
    except SymbolicRunFailed as failure:
        if not fake.lacks_symbols(failure.__cause__):
            raise
    return graph_by(in_python=True)


def with_symbols(
    tensor: Tensor, index: int, pretended: Pretended, assumptions: Assumptions
) -> Tensor:
    """Return a tensor like input `index`, with a symbol for each of its `pretended` sizes."""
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
    """Return strides for `sizes`. Only a stride that spans the dimensions inside it changes."""
    strides: list[Any] = list(type_.strides)
    span, symbolic_span = 1, 1
    for dim in innermost_first(type_.strides):
        size, stride = type_.sizes[dim], type_.strides[dim]
        if stride == span or size <= 1:
            strides[dim] = symbolic_span
        if size <= 1:
            symbolic_span = symbolic_span * sizes[dim]
        elif stride:
            span, symbolic_span = stride * size, strides[dim] * sizes[dim]
    return tuple(strides)


def writes_around_a_copy(graph: Graph) -> bool:
    """Return whether it matters if `contiguous` or `reshape` copies, which depends on sizes."""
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
    """Return a size that equals none of the graph's by chance."""
    values = (*graph.inputs, *(r for node in graph.nodes for r in node.results if r))
    taken = {size for value in values for size in value.type.sizes}
    return next(size for size in itertools.count(3, 2) if size not in taken)

"""Gives a trace's inputs the strides that its graph was recorded with, by copying if necessary."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ostinato.export.errors import TraceInputError
from ostinato.export.traced_graph import TracedGraph
from ostinato.ir.evaluator import apart
from ostinato.ir.graph import Type
from ostinato.ir.sizes import evaluate


def run_in_layout(
    traced: TracedGraph,
    inputs: Sequence[Tensor],
    bindings: dict[str, Any],
    run: Callable[[Sequence[Tensor]], list[Tensor]],
    have_addresses: bool = True,
) -> list[Tensor]:
    """Call `run` on inputs with the recorded strides, and copy what it writes back to them."""
    fitted = fit(traced, inputs, bindings)
    copied = [at for at in traced.written if fitted[at] is not inputs[at]]
    if have_addresses and any(new is not old for new, old in zip(fitted, inputs)):
        _require_apart(traced, inputs)
    outputs = run(fitted)
    for at in copied:
        inputs[at].copy_(fitted[at])
    return with_originals(outputs, fitted, inputs)


def with_originals(
    outputs: Sequence[Tensor], fitted: Sequence[Tensor], inputs: Sequence[Tensor]
) -> list[Tensor]:
    """Return the outputs, with the caller's own input for each that is one of `fitted`."""
    originals = {id(new): old for new, old in zip(fitted, inputs)}
    return [originals.get(id(output), output) for output in outputs]


def fit(traced: TracedGraph, inputs: Sequence[Tensor], bindings: dict[str, Any]) -> list[Tensor]:
    """Return the inputs, with a copy in place of each that has other strides than the graph's."""
    return [_fitted(traced, at, tensor, bindings) for at, tensor in enumerate(inputs)]


def _fitted(traced: TracedGraph, at: int, tensor: Tensor, bindings: dict[str, Any]) -> Tensor:
    wanted = traced.graph.inputs[at].type
    if wanted.opaque:
        return tensor
    name, strides = traced.input_names[at], [evaluate(step, bindings) for step in wanted.strides]
    if tensor.is_conj() != wanted.conj or tensor.is_neg() != wanted.neg:
        tensor = tensor.resolve_conj().resolve_neg()
    is_placed = at not in traced.exact or at not in traced.placed or not tensor.storage_offset()
    if is_placed and _has_strides(tensor, strides):
        return tensor
    if at in traced.exact:
        raise TraceInputError(
            f"`{name}` has strides {tensor.stride()} and offset {tensor.storage_offset()}, but the "
            f"program depends on its layout, so the trace assumes strides {tuple(strides)}. "
            "Pass a clone() with that layout, or trace again with such a tensor."
        )
    copy = with_strides(tensor, strides)
    if not _has_strides(copy, strides):
        raise TraceInputError(f"`{name}` has strides {tensor.stride()}, not {tuple(strides)}")
    return copy


def with_exact_strides(
    traced: TracedGraph, fitted: Sequence[Tensor], bindings: dict[str, Any]
) -> list[Tensor]:
    """Also match the meaningless strides of dimensions of size 1, which native code compares."""
    found = list(fitted)
    for at, (value, tensor) in enumerate(zip(traced.graph.inputs, fitted)):
        strides = tuple([evaluate(step, bindings) for step in value.type.strides])
        if not value.type.opaque and tensor.stride() != strides:
            found[at] = tensor.as_strided(tensor.shape, strides)
    return found


def with_strides(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """Return `tensor` if it has `strides`, else a dense copy with its dimensions in that order."""
    if _has_strides(tensor, strides):
        return tensor
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    return tensor.permute(order).contiguous().permute([order.index(d) for d in range(len(order))])


def _has_strides(tensor: Tensor, strides: Sequence[int]) -> bool:
    pairs = zip(tensor.shape, tensor.stride(), strides)
    return all(found == wanted or size <= 1 for size, found, wanted in pairs) or not tensor.numel()


def overlaps(traced: TracedGraph, inputs: Sequence[Tensor]) -> bool:
    """Return whether an input that the graph writes may share memory with another."""
    if not traced.written:
        return False
    written = [inputs[at] for at in traced.written]
    rest = [t for at, t in enumerate(inputs) if at not in traced.written and not Type.of(t).opaque]
    return not apart(written, rest)


def _require_apart(traced: TracedGraph, inputs: Sequence[Tensor]) -> None:
    if overlaps(traced, inputs):
        raise TraceInputError(
            "the trace changes an input that may share memory with another, which it can do only "
            "if all have the strides that they were traced with"
        )

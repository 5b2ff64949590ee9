"""Runs a trace in torch, and compares a model's results with it: as a whole, or call by call."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ostinato._torch.onnx import as_onnx_has_it, named_arguments
from ostinato._torch.schemas import aten_name
from ostinato._torch.tracing import UNINITIALISED
from ostinato.export import structure
from ostinato.export.interpreter import TraceInterpreter
from ostinato.export.layouts import run_in_layout
from ostinato.export.onnx.model import Model, varying_results
from ostinato.export.traced_graph import TracedGraph
from ostinato.ir import prims
from ostinato.ir.graph import NUMBER_DTYPES, Node, Value
from ostinato.ir.sizes import evaluate, is_symbolic

_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
# Torch's kernels take an empty batch. Those of these operators, and of views and pointwise ones,
# take any empty tensor. Others may divide by its size, which ends the process.
_TAKE_EMPTY = frozenset(
    "cat stack clone copy_ _to_copy fill_ zero_ flip repeat tril triu constant_pad_nd mm bmm addmm "
    "sum mean any all amax amin cumsum _softmax _log_softmax _safe_softmax native_layer_norm index "
    "index_put index_put_ index_select embedding gather scatter nonzero zeros_like ones_like "
    "full_like empty_like new_zeros new_ones new_full new_empty".split()
)


class Empty(Exception):
    """These values have no elements, and the model must not be trusted then."""

    def __init__(self, values: Collection[Value]) -> None:
        self.values = frozenset(values)


class Differs(Exception):
    """A call gives another result in ONNX Runtime than in torch."""

    def __init__(self, node: Node, gap: str, operands: Mapping[Value, Any]) -> None:
        self.node, self.gap, self.operands = node, gap, operands


def run_whole(traced: TracedGraph, inputs: Sequence[Tensor]) -> tuple[list[Tensor], bool]:
    """Return what the model should give, and whether any tensor had no elements.

    Raise what the trace raises, or `Empty`.
    """
    outputs, bindings = _run(traced, inputs, {})
    supply = iter(outputs)
    results = [
        _as_tensor(evaluate(part.value, bindings))
        if isinstance(part, structure.Fixed)
        else next(supply)
        for _, part in varying_results(traced)
    ]
    graph = traced.graph
    values = (*graph.inputs, *(value for node in graph.nodes for value in node.results if value))
    sizes = {size for value in values for size in value.type.sizes if is_symbolic(size)}
    return results, any(evaluate(size, bindings) == 0 for size in sizes)


def compare_steps(
    traced: TracedGraph,
    inputs: Sequence[Tensor],
    model: Model,
    found: Sequence[Tensor],
    only_exact: bool,
) -> None:
    """Raise `Differs` for the first call whose result is not what was `found` for its step.

    The graph's checks are left out. With `only_exact`, floats may differ.
    """
    observers: dict[Node, list[Node]] = {}
    for (node, value), result in zip(model.steps, found, strict=True):
        observer = _Observer(node, value, result, node in model.draws, only_exact)
        observers.setdefault(node, []).append(Node(observer, (value, *node.operands), ()))
    calls = tuple(node for node in traced.graph.nodes if node.op is not prims.check)
    _run(replace(traced, graph=replace(traced.graph, nodes=calls)), inputs, observers)


def _run(
    traced: TracedGraph, inputs: Sequence[Tensor], followers: Mapping[Node, list[Node]]
) -> tuple[list[Tensor], dict[str, Any]]:
    nodes = []
    for node in traced.graph.nodes:
        if not _takes_empty(node):
            nodes.append(Node(functools.partial(_reject_empty, node), tuple(node.operands), ()))
        nodes += [node, *followers.get(node, ())]
    traced = replace(traced, graph=replace(traced.graph, nodes=tuple(nodes)))
    bindings = traced.bind(inputs)
    run = functools.partial(TraceInterpreter(traced).run, bindings=bindings)
    return run_in_layout(traced, inputs, bindings, run), bindings


def _takes_empty(node: Node) -> bool:
    is_view = any(value and value.base for value in node.results) and not node.writes
    is_pointwise = torch.Tag.pointwise in getattr(node.op, "tags", ())
    return is_view or is_pointwise or aten_name(node.op) in _TAKE_EMPTY


def _reject_empty(node: Node, *operands: Any) -> None:
    """Raise `Empty` for an operand that is empty in a dimension other than its first."""
    for value, tensor in zip(node.operands, operands):
        later = enumerate(value.type.sizes[1:], 1)
        if any(is_symbolic(size) and not tensor.shape[dim] for dim, size in later):
            raise Empty([value])


@dataclass(frozen=True, eq=False)
class _Observer:
    """Compares one result of a call with ONNX Runtime's, then overwrites it with that."""

    node: Node
    value: Value
    found: Tensor
    is_drawn: bool
    only_exact: bool

    def __call__(self, result: Any, *operands: Any) -> None:
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        expected = _as_tensor(result)
        if gap := difference(self.found, self._reference(expected, tensors), tensors):
            raise Differs(self.node, gap, dict(zip(self.node.operands, operands)))
        is_own = self.node.writes or not (self.value.base or self.value.type.number)
        if is_own and 0 not in result.stride():
            found = torch.view_as_complex(self.found) if expected.is_complex() else self.found
            result.copy_(found)

    def _reference(self, expected: Tensor, operands: Sequence[Tensor]) -> Tensor:
        """Return `expected`, or ONNX's own result where torch promises no particular values."""
        if self.found.shape != as_onnx_has_it(expected).shape:
            return expected
        name = aten_name(self.node.op)
        if self.is_drawn or f"aten::{name}" in UNINITIALISED:
            return self.found
        if self.only_exact and self.found.is_floating_point():
            return self.found
        if name in ("topk", "sort") and self.value is self.node.results[1] and operands[0].dim():
            named = named_arguments(self.node.op, self.node.args, self.node.kwargs)
            ours, theirs = (
                operands[0].cpu().gather(named["dim"], x.cpu()) for x in (self.found, expected)
            )
            if not named.get("stable") and not difference(ours, theirs):  # Ties go either way.
                return self.found
        return expected


def _as_tensor(thing: Any) -> Tensor:
    if isinstance(thing, Tensor):
        return thing
    return torch.tensor(thing, dtype=NUMBER_DTYPES[type(thing)], device="cpu")


def difference(found: Tensor, expected: Tensor, operands: Iterable[Tensor] = ()) -> str:
    """Return how ONNX's result differs from torch's beyond rounding, or "" if it does not.

    What cancels to nothing keeps the rounding of its `operands`, so their scale counts too.
    """
    expected = as_onnx_has_it(expected)
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return (
            f"{found.dtype}{list(found.shape)} in place of {expected.dtype}{list(expected.shape)}"
        )
    if expected.is_floating_point():
        relative = _TOLERANCES.get(expected.dtype, 0.25)
        share = 0.1 if expected.itemsize > 2 else 1
        scale = max([_scale(expected), *(_scale(as_onnx_has_it(x)) / 10 for x in operands)])
        wide = torch.float64 if expected.itemsize > 4 else torch.float32
        floor = max(relative * share * scale, torch.finfo(expected.dtype).tiny)
        found, expected = found.to(wide), expected.to(wide)
        agrees = torch.isclose(found, expected, relative, floor, equal_nan=True)
    else:
        agrees = found == expected
    if agrees.all():
        return ""
    at = int((~agrees).flatten().byte().argmax())
    return f"{found.flatten()[at].item()!r} in place of {expected.flatten()[at].item()!r}"


def _scale(tensor: Tensor) -> float:
    """Return the size of a typical element. Zeros, and the huge numbers of a mask, do not count."""
    if not tensor.is_floating_point():
        return 0.0
    sample = tensor.flatten()[:: tensor.numel() // 4096 | 1].double().abs()
    sample = sample[(sample > 0) & (sample < min(1e9, torch.finfo(tensor.dtype).max / 2))]
    return float(sample.quantile(0.75, interpolation="lower")) if len(sample) else 0.0

"""Checks that a graph keeps the rules of its form, and that each primitive is used as defined."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ostinato.ir import prims
from ostinato.ir.graph import HALF_DTYPES, NATIVE_DTYPES, NUMBER_DTYPES, Graph, Node, Type, Value
from ostinato.ir.polynomial import VARYING
from ostinato.ir.prims import Kind, Prim
from ostinato.ir.printer import Printer
from ostinato.ir.sizes import Size, extent

_MOVES = (prims.convert, prims.gather, prims.scatter, prims.cat)


class InvalidGraph(Exception):
    """A graph is malformed, which is a fault of whatever made it."""


def verify(graph: Graph, functional: bool) -> None:
    """Raise `InvalidGraph` unless `graph` is well formed, as a functional or a recorded graph."""
    defined = set(graph.inputs)
    _need(len(defined) == len(graph.inputs), "an input is repeated")
    _need(all(value.base is None for value in graph.inputs), "an input is a view")
    for index, node in enumerate(graph.nodes):
        try:
            _verify_definitions(node, defined)
            if functional:
                _verify_functional(node)
        except InvalidGraph as error:
            raise InvalidGraph(f"{error}, in node {index}: {Printer().node(node)}") from None
    _need(defined.issuperset(graph.outputs), "an output is not defined")
    _need(not any(value.shifts for value in graph.outputs), "an output has shifts")
    _need(functional or not graph.writes, "a recorded graph has final writes")
    targets = {target for target, _ in graph.writes}
    _need(len(targets) == len(graph.writes), "an input is written twice")
    _need(targets.issubset(graph.inputs), "what is written is not an input")
    for target, contents in graph.writes:
        _need(contents in defined, "what is stored is not defined")
        old, new = target.type, contents.type
        _need((old.dtype, old.sizes) == (new.dtype, new.sizes), "a write changes an input's type")


def _need(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidGraph(problem)


def _verify_definitions(node: Node, defined: set[Value]) -> None:
    operands = set(node.operands)
    _need(defined.issuperset(operands), "an operand is not yet defined")
    _need(operands.issuperset(node.writes), "what is written is not an operand")
    for value in filter(None, node.results):
        _need(value not in defined, "a value is defined twice")
        _need(len(value.type.sizes) == len(value.type.strides), "sizes and strides differ in rank")
        if value.base:
            _need(value.base in defined and not value.base.base, "a base is undefined or a view")
            _need(all(shift.index in defined for shift in value.shifts), "a shift is undefined")
        else:
            _need(value.offset == 0 and not value.shifts, "a value without a base is displaced")
        defined.add(value)


def _verify_functional(node: Node) -> None:
    _need(not node.writes, "a node writes")
    for value in filter(None, node.results):
        _need((value.base is not None) == (node.op is prims.view), "only `view` shares memory")
        _need(not (value.shifts or value.type.conj or value.type.neg), "a view is not resolved")
    if not isinstance(node.op, Prim):
        return
    _need(not node.kwargs, "a primitive has keywords")
    if node.op is prims.check:
        _need(not node.results and node.args[0].type.dtype == torch.bool, "a check is malformed")
        return
    if node.op not in (prims.view, prims.constant, prims.as_pairs, prims.as_complex):
        for type_ in (value.type for value in (node.result, *node.operands)):
            _need(type_.dtype in NATIVE_DTYPES and not type_.opaque, "a type is not native")
            _need(node.op in _MOVES or type_.dtype not in HALF_DTYPES, "it computes in 16 bits")
    if node.op in _RULES:
        _RULES[node.op](node.result, *node.args)
    elif node.op.kind is Kind.POINTWISE:
        _verify_pointwise(node.op, node.result.type, node.args)
    elif node.op.kind is Kind.REDUCTION:
        _verify_reduction(node.op, node.result.type, *node.args)
    else:
        type_ = node.result.type
        _need(type_.dtype.is_floating_point, "a draw is not of floats")
        takes_floats = all(operand.type == Type.of(0.0) for operand in node.operands)
        _need(type_.is_dense and takes_floats, "a draw is malformed")


def _broadcasts(sizes: Sequence[Size], to: Sequence[Size]) -> bool:
    return len(sizes) <= len(to) and all(a in (1, b) for a, b in zip(sizes[::-1], to[::-1]))


def _verify_pointwise(op: Prim, result: Type, args: Sequence[Any]) -> None:
    for arg in args:
        if isinstance(arg, Value):
            _need(_broadcasts(arg.type.sizes, result.sizes), "an operand does not broadcast")
        else:
            is_number = type(arg) in NUMBER_DTYPES or type(arg) in VARYING
            _need(is_number, "an argument is neither a value nor a number")
    if op is prims.convert:
        return
    if op is prims.where:
        _need(args[0].type.dtype == torch.bool, "a condition is not bool")
        args = args[1:]
    dtypes = {arg.type.dtype for arg in args if isinstance(arg, Value)}
    if op in (prims.philox, prims.philox_normal):
        _need(dtypes == {torch.int64} and result.dtype != torch.bool, "a Philox draw is malformed")
    elif op in (prims.eq, prims.ne, prims.lt, prims.le):
        _need(len(dtypes) == 1 and result.dtype == torch.bool, "a comparison mixes dtypes")
    else:
        _need(dtypes <= {result.dtype}, "operands and result differ in dtype")
    if op in (prims.div, prims.power):
        _need(result.dtype.is_floating_point, "the operands are not floats")


def _verify_reduction(op: Prim, result: Type, x: Value, dims: Sequence[int]) -> None:
    _need(dims and all(0 <= dim < len(x.type.sizes) for dim in dims), "dimensions are malformed")
    kept = tuple(1 if dim in dims else size for dim, size in enumerate(x.type.sizes))
    _need(result.sizes == kept, "the result has other sizes")
    if op in (prims.argmax, prims.argmin):
        _need(len(dims) == 1 and result.dtype == torch.int64, "a search is malformed")
    else:
        _need(result.dtype == x.type.dtype, "a reduction changes the dtype")
        _need(op is not prims.total or result.dtype != torch.bool, "a sum is of bools")


def _verify_addresses(
    base: Value, moved: Type, strides: Sequence[Size], offset: Size, terms: Sequence[Any] = ()
) -> None:
    _need(base.base is None and not base.type.number, "a base is a view or a number")
    _need(moved.dtype == base.type.dtype, "the dtype is not the base's")
    _need(len(strides) == len(moved.sizes), "sizes and strides differ in rank")
    for index, _, _ in terms:
        _need(index.type.dtype == torch.int64, "an index is not int64")
        _need(_broadcasts(index.type.sizes, moved.sizes), "an index does not broadcast")
    room = base.type.extent - offset - extent(moved.sizes, strides)
    if isinstance(room, int) and not terms and moved.numel != 0:
        _need(room >= 0 and offset >= 0, "the addresses leave the base")


def _verify_view(result: Value, base: Value, offset: Size) -> None:
    _need(result.base is base and result.offset == offset, "a view disagrees with its result")
    _verify_addresses(base, result.type, result.type.strides, offset)


def _verify_gather(result: Value, base: Value, *place: Any) -> None:
    _verify_addresses(base, result.type, *place)


def _verify_scatter(result: Value, base: Value, source: Value, *rest: Any) -> None:
    _need(result.type == base.type, "a scatter changes its base's type")
    _verify_addresses(base, source.type, *rest[:-1])


def _verify_constant(result: Value, literal: torch.Tensor) -> None:
    type_ = result.type
    _need(
        (literal.dtype, literal.shape) == (type_.dtype, type_.sizes), "a literal has another type"
    )


def _verify_pairs(pairs: Value, z: Value) -> None:
    _need(z.type.dtype.is_complex and pairs.type == z.type.pairs, "pairs have another layout")


def _verify_iota(result: Value, dim: int) -> None:
    _need(result.type.dtype == torch.int64, "an iota is not int64")
    _need(0 <= dim < len(result.type.sizes), "there is no such dimension")


def _verify_cat(result: Value, pieces: Sequence[Value], dim: int) -> None:
    sizes = result.type.sizes
    _need(sum(piece.type.sizes[dim] for piece in pieces) == sizes[dim], "pieces do not add up")
    for piece in pieces:
        own = piece.type.sizes
        _need((*own[:dim], sizes[dim], *own[dim + 1 :]) == sizes, "pieces differ in their sizes")
        _need(piece.type.dtype == result.type.dtype, "pieces differ in dtype")


def _verify_matmul(result: Value, a: Value, b: Value) -> None:
    _need(len(result.type.sizes) >= 2 and a.type.sizes, "a factor is no matrix")
    *batch, m, n = result.type.sizes
    k = a.type.sizes[-1]
    _need((a.type.sizes, b.type.sizes) == ((*batch, m, k), (*batch, k, n)), "factors do not fit")
    _need(a.type.dtype == b.type.dtype == result.type.dtype, "factors differ in dtype")
    _need(result.type.dtype.is_floating_point, "the factors are not floats")


_RULES: dict[Prim, Callable[..., None]] = {
    prims.view: _verify_view,
    prims.gather: _verify_gather,
    prims.scatter: _verify_scatter,
    prims.constant: _verify_constant,
    prims.iota: _verify_iota,
    prims.as_pairs: _verify_pairs,
    prims.as_complex: lambda result, pairs: _verify_pairs(pairs, result),
    prims.cat: _verify_cat,
    prims.matmul: _verify_matmul,
}

"""Merges work that an unrolled loop repeats at each step into one node for all the steps.

- A sum of products, such as a weight's gradient, becomes one product with a longer inner size.
- A sum of reductions, such as a bias's gradient, becomes one reduction.
- A sum of scatters into zeros, the gradient of slicing, accumulates into one tensor.
- Products of one matrix with slices of one tensor, or whose results are joined, become one product.

Only the order of floating-point sums changes.
"""

import functools
import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ostinato.ir import prims
from ostinato.ir.graph import Graph, Node, Type, Value
from ostinato.ir.polynomial import typical
from ostinato.passes.expr import Expr, concatenate, emit, filled
from ostinato.passes.layout import covers_root, is_contiguous, overlaps_itself
from ostinato.passes.rewriting import Rename, Rewrite, Rewrites, rewritten
from ostinato.passes.rules.products import matmul

_FEWEST_STEPS = 3
# Starting a kernel costs about as much as copying this many elements.
_LAUNCH = 2048


@dataclass(frozen=True, slots=True)
class _Term:
    """A `value` with a single use: the result of `node`, or a view of the whole of that result."""

    value: Value
    node: Node


class _Uses:
    """How the values of a graph are defined and used."""

    def __init__(self, graph: Graph) -> None:
        self.definitions = {r: node for node in graph.nodes for r in node.results if r}
        self.places = {value: place for place, value in enumerate(self.definitions)}
        self.counts = Counter(operand for node in graph.nodes for operand in node.operands)
        self.counts.update([*graph.outputs, *(contents for _, contents in graph.writes)])

    def single_use(self, value: Value) -> _Term | None:
        node = self.definitions.get(value.root)
        alone = self.counts[value] == self.counts[value.root] == 1
        if node and isinstance(node.op, prims.Prim) and alone and covers_root(value):
            return _Term(value, node)
        return None

    def is_zeros(self, value: Value) -> bool:
        node = self.definitions.get(value)
        return node is not None and node.op is prims.convert and node.args[0] == 0


Merge = tuple[Callable[[Sequence[Node], Rename], Expr], Sequence[_Term]]


def merge_steps(graph: Graph) -> Graph:
    uses = _Uses(graph)
    rewrites: Rewrites = {}
    _merge_sums(graph, uses, rewrites)
    _merge_joined_products(graph, uses, rewrites)
    _merge_sliced_products(graph, rewrites)
    return rewritten(graph, rewrites)


# Sums


def _is_plain_add(node: Node) -> bool:
    if node.op is not prims.add or not node.result.type.dtype.is_floating_point:
        return False
    sizes = node.result.type.sizes
    return bool(sizes) and all(isinstance(x, Value) and x.type.sizes == sizes for x in node.args)


def _merge_sums(graph: Graph, uses: _Uses, rewrites: Rewrites) -> None:
    adds = {node.result: node for node in graph.nodes if _is_plain_add(node)}
    seen: set[Value] = set()
    for total in reversed(adds):
        if total in seen:
            continue
        tree, groups = [total], defaultdict(list)
        for partial in tree:
            for operand in adds[partial].args:
                if operand in adds and uses.counts[operand] == 1:
                    tree.append(operand)
                elif (term := uses.single_use(operand)) and (kind := _merge_key(term, uses)):
                    groups[kind].append(term)
        seen.update(tree)
        merged = [
            (kind[0], _in_step_order(group, uses))
            for kind, group in groups.items()
            if len(group) >= _FEWEST_STEPS
        ]
        if merged:
            _rewrite_sum([adds[value] for value in reversed(tree)], merged, rewrites)


def _merge_key(term: _Term, uses: _Uses) -> tuple[Any, ...] | None:
    """Return the function that merges `term`, and what the other terms must match; or None."""
    node, type_ = term.node, term.node.result.type
    if _is_product(node):
        *_, rows, columns = map(typical, type_.sizes)
        copied = typical(node.args[0].type.sizes[-1]) * (rows + columns)
        small = copied <= 2 * rows * columns + _LAUNCH
        return (_merged_products, term.value.type, type_) if small else None
    if node.op is prims.total:
        summed = node.args[0].type
        small = typical(summed.numel) <= 16 * typical(type_.numel) + _LAUNCH
        key = _merged_reductions, term.value.type, type_, summed.sizes, node.args[1]
        return key if small else None
    if node.op is prims.scatter and uses.is_zeros(node.args[0]):
        _, source, strides, _, terms, combine = node.args
        distinct = not terms and not overlaps_itself(Type(type_.dtype, source.type.sizes, strides))
        adds = combine == "add" or (distinct and not combine)
        return (_merged_scatters, term.value.type, type_) if adds else None
    return None


def _is_product(node: Node) -> bool:
    """Return whether `node` is a matrix product, or an outer product that stands for one."""
    if node.op is not prims.mul or len(node.result.type.sizes) != 2:
        return node.op is prims.matmul
    rows, columns = node.result.type.sizes
    factors = [arg.type.sizes for arg in node.args if isinstance(arg, Value)]
    return rows != 1 and columns != 1 and factors == [(rows, 1), (1, columns)]


def _rewrite_sum(adds: Sequence[Node], merges: Sequence[Merge], rewrites: Rewrites) -> None:
    """Rewrite a sum with its merged terms last. Others keep their place, so as to die early."""
    gone = {
        value for _, group in merges for term in group for value in (term.value, term.node.result)
    }
    *partials, total = adds
    for add in partials:
        left = [operand for operand in add.args if operand not in gone]
        if not left:
            gone.add(add.result)
        elif len(left) == 1:
            rewrites[add.result] = functools.partial(_summed, left, [])
    rewrites.update(dict.fromkeys(gone))
    left = [operand for operand in total.args if operand not in gone]
    rewrites[total.result] = functools.partial(_summed, left, merges)


def _in_step_order(group: Sequence[_Term], uses: _Uses) -> list[_Term]:
    """Sort terms so that slices of one tensor join up again, and equal joins are made once."""
    for side in range(1 + _is_product(group[0].node)):
        if len({term.node.args[side].root for term in group}) == 1:
            return sorted(group, key=lambda term: term.node.args[side].offset)
    return sorted(
        group, key=lambda term: -max(uses.places.get(x.root, -1) for x in term.node.operands)
    )


def _summed(values: Sequence[Value], merges: Sequence[Merge], new: Rename) -> Expr:
    terms = [new(value) for value in values]
    for merge, group in merges:
        whole, view = group[0].node.result.type, group[0].value.type
        found = merge([term.node for term in group], new).laid_out(whole)
        terms.append(found.view(view.sizes, view.strides))
    return functools.reduce(operator.add, terms)


def _concatenated(pieces: Sequence[Expr], dim: int) -> Expr:
    """Concatenate, joining columns as rows if they lie so, to share the copy with other uses."""
    first = pieces[0]
    if dim == first.rank - 1 and (first.strides[-2] < first.strides[-1] or first.sizes[-1] == 1):
        return concatenate([piece.transposed for piece in pieces], dim - 1).transposed
    return concatenate(pieces, dim)


def _merged_products(nodes: Sequence[Node], new: Rename) -> Expr:
    last = len(nodes[0].result.type.sizes) - 1
    left, right = ([new(node.args[side]) for node in nodes] for side in (0, 1))
    return matmul(_concatenated(left, last), _concatenated(right, last - 1))


def _merged_reductions(nodes: Sequence[Node], new: Rename) -> Expr:
    dims = nodes[0].args[1]
    return concatenate([new(node.args[0]) for node in nodes], dims[0]).sum(dims)


def _merged_scatters(nodes: Sequence[Node], new: Rename) -> Expr:
    total = filled(nodes[0].result.type, 0)
    for node in nodes:
        _, source, strides, offset, terms, _ = node.args
        terms = tuple((new(index).value, step, limit) for index, step, limit in terms)
        args = (total.value, new(source).value, strides, offset, terms, "add")
        total = emit(prims.scatter, args, node.result.type)
    return total


# Products with a shared right factor


def _is_short(node: Node) -> bool:
    """Return whether a product has so few rows that reading its right factor dominates."""
    if node.op is not prims.matmul:
        return False
    sizes = [typical(size) for size in node.result.type.sizes]
    return len(sizes) == 2 and sizes[0] <= max(sizes[1], 16) and is_contiguous(node.result.type)


def _merge_joined_products(graph: Graph, uses: _Uses, rewrites: Rewrites) -> None:
    for node in graph.nodes:
        if node.op is not prims.cat or node.args[1] != 0 or len(node.args[0]) < _FEWEST_STEPS:
            continue
        terms = [uses.single_use(piece) for piece in node.args[0]]
        products = [
            t.node for t in terms if t and is_contiguous(t.value.type) and _is_short(t.node)
        ]
        if len(products) == len(terms) and len({product.args[1] for product in products}) == 1:
            rewrites.update(dict.fromkeys([*node.args[0], *(p.result for p in products)]))
            rewrites[node.result] = functools.partial(_stacked, products, node.result.type)


def _stacked(products: Sequence[Node], type_: Type, new: Rename) -> Expr:
    rows = concatenate([new(product.args[0]) for product in products], 0)
    return matmul(rows, new(products[0].args[1])).reshape(type_.sizes)


def _merge_sliced_products(graph: Graph, rewrites: Rewrites) -> None:
    groups = defaultdict(list)
    for node in graph.nodes:
        if _is_short(node) and node.result not in rewrites:
            rows, shared = node.args
            groups[rows.root, rows.type, shared].append(node)
    for group in groups.values():
        group.sort(key=lambda node: node.args[0].offset)
        gaps = {b.args[0].offset - a.args[0].offset for a, b in itertools.pairwise(group)}
        if len(group) >= _FEWEST_STEPS and len(gaps) == 1:
            whole = functools.partial(_all_slices, group[0], len(group), *gaps)
            for step, node in enumerate(group):
                rewrites[node.result] = functools.partial(_one_slice, whole, step, node)


def _all_slices(first: Node, steps: int, gap: int, new: Rename) -> Expr:
    """Return the product for all slices. The first step emits it, and later steps reuse it."""
    rows, shared = first.args
    (count, width), start = rows.type.sizes, rows.offset
    slices = new(rows.root).view((steps, count, width), (gap, *rows.type.strides), start)
    return matmul(slices.reshape((steps * count, width)), new(shared))


def _one_slice(whole: Rewrite, step: int, node: Node, new: Rename) -> Expr:
    count = node.result.type.sizes[0]
    return whole(new).narrow(0, step * count, count)

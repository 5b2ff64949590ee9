"""Trades some primitives for cheaper ones that agree to rounding.

- A reduction of a few elements, such as coordinates, becomes arithmetic that fuses with anything.
- A small whole or half power becomes products and a root.
- A matrix that many products read across its rows is transposed once for all of them.
"""

import functools
import itertools
import math
import operator
from collections import defaultdict

from ostinato.ir import prims
from ostinato.ir.graph import Graph, Node, Value
from ostinato.ir.polynomial import typical
from ostinato.passes.expr import Expr, maximum, minimum, sqrt, where
from ostinato.passes.rewriting import Rename, Rewrites, rewritten
from ostinato.passes.rules.products import matmul

_FEW_ELEMENTS = 4
_COMBINE = {prims.total: operator.add, prims.amax: maximum, prims.amin: minimum}
# Each factor can add half a unit in the last place.
_LARGEST_EXPONENT = 14
# A transposed copy pays if enough products share it, and if it is wide and stays in the cache.
_MANY_PRODUCTS, _MIN_COLUMNS, _MAX_ELEMENTS = 6, 16, 1 << 16


def strength_reduce(graph: Graph) -> Graph:
    rewrites: Rewrites = {}
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if not isinstance(node.op, prims.Prim):
            continue
        if node.op in _COMBINE and 0 < typical(_count(node)) <= _FEW_ELEMENTS:
            rewrites[node.result] = functools.partial(_unrolled, node)
        elif node.op is prims.power and _has_small_exponent(node):
            rewrites[node.result] = functools.partial(_multiplied_out, node)
        elif node.op is prims.matmul and _is_read_across(node.args[1]):
            readers[node.args[1]].append(node)
    for nodes in readers.values():
        if len(nodes) >= _MANY_PRODUCTS:
            rewrites.update((node.result, functools.partial(_by_rows, node)) for node in nodes)
    return rewritten(graph, rewrites)


def _count(reduction: Node) -> int:
    x, dims = reduction.args
    return math.prod(x.type.sizes[dim] for dim in dims) if x.type.numel else 0


def _unrolled(node: Node, new: Rename) -> Expr:
    x, dims = new(node.args[0]), node.args[1]
    steps = ([at * x.strides[dim] for at in range(x.sizes[dim])] for dim in dims)
    offsets = map(sum, itertools.product(*steps))
    found = functools.reduce(
        _COMBINE[node.op], [x.view(node.result.type.sizes, x.strides, at) for at in offsets]
    )
    # A sum starts from zero, and so is never -0.0.
    return found + 0 if node.op is prims.total else found


def _has_small_exponent(node: Node) -> bool:
    base, exponent = node.args
    if node.result.type.number or not isinstance(base, Value) or isinstance(exponent, Value):
        return False
    return 0 < abs(exponent) <= _LARGEST_EXPONENT and 2 * exponent % 1 == 0


def _multiplied_out(node: Node, new: Rename) -> Expr:
    x, exponent = new(node.args[0]), node.args[1]
    whole, half = divmod(abs(exponent), 1)
    factors = []
    if half:  # Such a power of -0.0 or -inf is that of its size; of other negatives it is NaN.
        x = where(x == -math.inf, math.inf, x + 0)
        factors.append(sqrt(x))
    for bit in reversed(f"{int(whole):b}"):
        if bit == "1":
            factors.append(x)
        x = x * x
    found = functools.reduce(operator.mul, factors)
    return found if exponent > 0 else 1 / found


def _is_read_across(right: Value) -> bool:
    sizes, strides = right.type.sizes, right.type.strides
    fits = len(sizes) == 2 and typical(right.type.numel) <= _MAX_ELEMENTS
    return fits and typical(sizes[1]) >= _MIN_COLUMNS and typical(strides[1]) > 1


def _by_rows(node: Node, new: Rename) -> Expr:
    left, right = map(new, node.args)
    return matmul(left, right.contiguous())

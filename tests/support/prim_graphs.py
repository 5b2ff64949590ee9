"""Functional graphs of primitives, written by hand or drawn at random."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ostinato.ir import prims
from ostinato.ir.graph import Graph, Node, Type, Value
from ostinato.ir.prims import Prim

_COMPARISONS = (prims.eq, prims.ne, prims.lt, prims.le)


class Sketch:
    """Builds a graph. Results are contiguous unless given another type."""

    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.examples: list[Any] = []
        self.nodes: list[Node] = []

    def input(self, example: Any) -> Value:
        self.inputs.append(Value(Type.of(example)))
        self.examples.append(example)
        return self.inputs[-1]

    def randn(self, *sizes: int, dtype: torch.dtype = torch.float32) -> Value:
        return self.input(torch.randn(sizes, dtype=dtype))

    def emit(self, op: Any, type_: Type, *args: Any) -> Value:
        self.nodes.append(Node(op, args, (Value(type_),)))
        return self.nodes[-1].result

    def map(self, op: Prim, *args: Any, dtype: torch.dtype | None = None) -> Value:
        values = [arg for arg in args if isinstance(arg, Value)]
        dtype = dtype or (torch.bool if op in _COMPARISONS else values[-1].type.dtype)
        if all(value.type.number for value in values):
            return self.emit(op, Type(dtype, number=True), *args)
        empties = (torch.empty(value.type.sizes, device="meta") for value in values)
        sizes = torch.broadcast_tensors(*empties)[0].shape
        return self.emit(op, Type.contiguous(dtype, sizes), *args)

    def reduce(self, op: Prim, x: Value, *dims: int) -> Value:
        sizes = [1 if dim in dims else size for dim, size in enumerate(x.type.sizes)]
        dtype = torch.int64 if op in (prims.argmax, prims.argmin) else x.type.dtype
        return self.emit(op, Type.contiguous(dtype, sizes), x, list(dims))

    def view(self, x: Value, how: Callable[[torch.Tensor], torch.Tensor]) -> Value:
        """The view that `how` takes of a tensor like `x`."""
        memory = torch.empty(x.root.type.extent, dtype=x.type.dtype)
        seen = how(memory.as_strided(x.type.sizes, x.type.strides, x.offset))
        result = Value(Type.of(seen), x.root, seen.storage_offset())
        self.nodes.append(Node(prims.view, (x.root, result.offset), (result,)))
        return result

    def matmul(self, a: Value, b: Value) -> Value:
        sizes = (*a.type.sizes[:-1], b.type.sizes[-1])
        return self.emit(prims.matmul, Type.contiguous(a.type.dtype, sizes), a, b)

    def cat(self, pieces: Sequence[Value], dim: int) -> Value:
        sizes = list(pieces[0].type.sizes)
        sizes[dim] = sum(piece.type.sizes[dim] for piece in pieces)
        return self.emit(prims.cat, Type.contiguous(pieces[0].type.dtype, sizes), list(pieces), dim)

    def select(self, x: Value, dim: int, index: Value) -> Value:
        """`x` along `dim` at `index`, which has the rank of `x`, as `torch.gather` broadcast."""
        sizes = [index.type.sizes[d] if d == dim else n for d, n in enumerate(x.type.sizes)]
        strides, terms = _indexing(x, dim, index)
        type_ = Type.contiguous(x.type.dtype, sizes)
        return self.emit(prims.gather, type_, x.root, strides, x.offset, terms)

    def put(self, x: Value, dim: int, index: Value, source: Value, add: bool = False) -> Value:
        strides, terms = _indexing(x, dim, index)
        return self.emit(
            prims.scatter, x.type, x, source, strides, 0, terms, "add" if add else None
        )

    def assign(self, view: Value, source: Value, add: bool = False) -> Value:
        """The root of `view`, after `view[...] = source`."""
        args = (view.root, source, view.type.strides, view.offset, [], "add" if add else None)
        return self.emit(prims.scatter, view.root.type, *args)

    def check(self, condition: Value) -> None:
        self.nodes.append(Node(prims.check, (condition, "it holds"), ()))

    def graph(self, *outputs: Value, writes: Sequence[tuple[Value, Value]] = ()) -> Graph:
        return Graph(tuple(self.inputs), tuple(self.nodes), outputs, tuple(writes))


def _indexing(x: Value, dim: int, index: Value) -> tuple[list[int], list[Any]]:
    strides = [0 if d == dim else stride for d, stride in enumerate(x.type.strides)]
    return strides, [(index, x.type.strides[dim], x.type.sizes[dim])]


class RandomSketch(Sketch):
    """Programs over small whole numbers, so that no order of summation changes a result."""

    SIZES = (1, 2, 3, 4, 5, 6, 8, 9, 12, 16, 17, 35, 64, 70)
    LIMIT = 8
    MOST_ELEMENTS = 20_000

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype = self.random.choice([torch.float32, torch.float32, torch.float64, torch.int64])
        sizes = self.random.choices(self.SIZES, k=self.random.randint(1, 3))
        sizes = sizes if math.prod(sizes) <= self.MOST_ELEMENTS else sizes[1:]
        self.pool = [self.fresh(sizes)]

    def draw(self, length: int) -> Graph:
        moves = [self.unary, self.binary, self.binary, self.binary, self.reduction, self.reduction]
        moves += [self.viewed, self.viewed, self.product, self.joined, self.gathered]
        moves += [self.scattered, self.assigned, self.masked, self.called, self.checked]
        moves += [self.pairwise]
        for _ in range(length):
            value = self.random.choice(moves)(self.pick())
            if value and 0 < value.type.numel <= self.MOST_ELEMENTS:
                self.pool.append(value)
        writes = []
        for old in self.inputs:
            alike = [v for v in self.pool if v is not old and _shape(v) == _shape(old)]
            if alike and self.random.random() < 0.5:
                writes.append((old, self.random.choice(alike[-3:])))
        return self.graph(self.pool[-1], *self.random.sample(self.pool, 1), writes=writes)

    def pick(self) -> Value:
        return self.random.choice(self.pool[-3:] if self.random.random() < 0.8 else self.pool)

    def dim(self, x: Value) -> int:
        return self.random.randrange(len(x.type.sizes))

    def fresh(self, sizes: Sequence[int]) -> Value:
        example = torch.randint(-3, 4, tuple(sizes), generator=self.generator).to(self.dtype)
        if sizes and self.random.random() < 0.15:  # with gaps between its elements
            example = torch.stack([example, example], -1)[..., 0]
        return self.input(example)

    def partner(self, sizes: Sequence[int]) -> Value:
        """A value that broadcasts to `sizes`."""
        fits = [
            value
            for value in self.pool
            if len(value.type.sizes) == len(sizes)
            and all(n in (1, m) for n, m in zip(value.type.sizes, sizes))
        ]
        if fits and self.random.random() < 0.8:
            return self.random.choice(fits[-4:])
        return self.fresh([self.random.choice((1, size, size)) for size in sizes])

    def sized(self, sizes: Sequence[int]) -> Value:
        return self.view(self.partner(sizes), lambda t: t.expand(sizes))

    def small(self, x: Value) -> Value:
        return self.map(prims.minimum, self.map(prims.maximum, x, -self.LIMIT), self.LIMIT)

    def index(self, sizes: Sequence[int], dim: int, limit: int) -> Value:
        shape = [n if d == dim or self.random.random() < 0.5 else 1 for d, n in enumerate(sizes)]
        beyond = self.random.random() < 0.05
        return self.input(torch.randint(limit + beyond, shape, generator=self.generator))

    def unary(self, x: Value) -> Value:
        if self.dtype.is_floating_point and self.random.random() < 0.4:
            # Costly, and yet exact.
            return self.map(prims.absolute, self.map(prims.sqrt, self.map(prims.mul, x, x)))
        if x.base is None and self.random.random() < 0.3:
            return self.emit(prims.neg, x.type, x)
        order = self.random.sample(range(len(x.type.sizes)), len(x.type.sizes))
        layout = torch.empty_permuted(x.type.sizes, order, dtype=self.dtype)
        return self.emit(self.random.choice([prims.neg, prims.convert]), Type.of(layout), x)

    def binary(self, x: Value) -> Value:
        op = self.random.choice([prims.add, prims.sub, prims.mul, prims.maximum])
        found = self.map(op, x, self.partner(x.type.sizes))
        return self.small(found) if op is prims.mul else found

    def pairwise(self, x: Value) -> Value | None:
        """Each row of `x` against each of some others, at a cost that is worth storing."""
        if not 0 < len(x.type.sizes) < 4 or x.type.numel > 600:
            return None
        others = self.fresh([self.random.choice(self.SIZES), *x.type.sizes[1:]])
        return self.small(self.small(self.map(prims.sub, self.view(x, _across), others)))

    def masked(self, x: Value) -> Value:
        iota = self.emit(prims.iota, Type.contiguous(torch.int64, x.type.sizes), self.dim(x))
        mask = self.map(prims.lt, self.map(prims.convert, iota, dtype=self.dtype), x)
        if self.random.random() < 0.3:
            mask = self.reduce(self.random.choice([prims.amax, prims.amin]), mask, self.dim(x))
        return self.map(prims.where, mask, 1, x)

    def reduction(self, x: Value) -> Value:
        op = self.random.choice([prims.total, prims.total, prims.amax, prims.amin, prims.argmax])
        dims = {self.dim(x)} if op is prims.argmax else {self.dim(x), self.dim(x)}
        found = self.map(prims.convert, self.reduce(op, x, *sorted(dims)), dtype=self.dtype)
        self.pool.append(self.small(found))
        return (
            self.map(prims.sub, x, self.pool[-1]) if self.random.random() < 0.6 else self.pool[-1]
        )

    def viewed(self, x: Value) -> Value | None:
        dim, other, numel = self.dim(x), self.dim(x), x.type.numel
        size = x.type.sizes[dim]
        start, step = self.random.randrange(size), self.random.choice((1, 1, 2, 5))
        factor = math.gcd(numel, self.random.choice(self.SIZES))
        views = [
            lambda t: t.transpose(dim, other),
            lambda t: t[(slice(None),) * dim + (slice(start, None, step),)],
            lambda t: t.view(factor, -1),
            lambda t: t.view(-1, factor),
            lambda t: t.unflatten(dim, (-1, math.gcd(size, factor))),
            lambda t: t.unsqueeze(dim).expand(*t.shape[:dim], 3, *t.shape[dim:]),
            lambda t: t.unfold(dim, min(size, 2), 1),
            lambda t: t.diagonal(),
        ]
        try:
            return self.view(x, self.random.choice(views))
        except (RuntimeError, IndexError):
            return None

    def product(self, x: Value) -> Value | None:
        if len(x.type.sizes) < 2 or not self.dtype.is_floating_point:
            return None
        *batch, _, k = x.type.sizes
        return self.small(self.matmul(x, self.sized([*batch, k, self.random.choice(self.SIZES)])))

    def joined(self, x: Value) -> Value:
        return self.cat([x, self.sized(x.type.sizes), x][: self.random.randint(2, 3)], self.dim(x))

    def gathered(self, x: Value) -> Value:
        dim, sizes = self.dim(x), list(x.type.sizes)
        limit, sizes[dim] = sizes[dim], self.random.choice(self.SIZES)
        return self.select(x, dim, self.index(sizes, dim, limit))

    def scattered(self, x: Value) -> Value:
        x = x.root if x.root.type.dtype == self.dtype and x.root.type.sizes else x
        dim, sizes = self.dim(x), list(x.type.sizes)
        limit, sizes[dim] = sizes[dim], self.random.choice(self.SIZES)
        index = self.index(sizes, dim, limit)
        return self.put(x, dim, index, self.sized(sizes), add=self.random.random() < 0.5)

    def assigned(self, x: Value) -> Value | None:
        view = self.viewed(x)
        return view and self.assign(view, self.sized(view.type.sizes), self.random.random() < 0.5)

    def called(self, x: Value) -> Value:
        type_ = Type.contiguous(self.dtype, x.type.sizes)
        return self.emit(torch.ops.aten.flip.default, type_, x, [self.dim(x)])

    def checked(self, x: Value) -> None:
        self.check(self.map(prims.lt, x, 3 if self.random.random() < 0.15 else 1_000_000))


def _across(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.unsqueeze(1)


def _shape(value: Value) -> tuple[Any, ...]:
    return value.type.dtype, value.type.sizes

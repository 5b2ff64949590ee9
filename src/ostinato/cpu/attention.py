"""Scaled dot-product attention and its gradient, a block of queries at a time.

Scores are held transposed, with a row for each key and a lane for each query. So keys and values
are read where they lie, and the softmax needs no sums across lanes. Any size but the width
may be a parameter.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ostinato.cpu import vmath
from ostinato.cpu.builder import DTYPES, Module, Value
from ostinato.cpu.loops.abi import KernelInfo
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.matmul import costs, packing
from ostinato.cpu.matmul.frame import Frame, offset
from ostinato.cpu.matmul.routine import (
    Blocks,
    Extent,
    Int,
    SymbolicBlocks,
    ceil_div,
    each,
    smaller,
    unravel,
)
from ostinato.cpu.matmul.tiles import Panels, Sums
from ostinato.cpu.symbolic.frame import kernel_for
from ostinato.cpu.symbolic.parameters import at_typical
from ostinato.plan.forms import MAX_KEYS, Attention, AttentionGradient

# Up to this many queries, narrow blocks skip more above the diagonal than they cost.
_SHORT = 256
_STRETCH = 64
_LEAST_LOGIT = {32: -87.0, 64: -708.0}


class _Matrix(NamedTuple):
    """One head of an operand, or a table in scratch memory."""

    start: Value
    row: int
    column: int = 1

    def from_row(self, row: Int) -> "_Matrix":
        return self._replace(start=self.start + row * self.row)

    def load(self, row: Int, column: Int, lanes: int | None = None) -> Value:
        start = self.from_row(row).start
        return start.load(column, lanes or start.b.target.lanes(start.pointee))

    def store(self, vector: Value, row: Int, column: Int) -> None:
        self.from_row(row).start.store(vector, column)

    @property
    def transposed(self) -> "_Matrix":
        return _Matrix(self.start, self.column, self.row)


class _Block:
    """A block of queries, and the keys that any of them attends to."""

    def __init__(self, frame: Frame, form: Attention, blocks: Blocks, index: Int) -> None:
        self.frame, self.b, self.form = frame, frame.b, form
        self.first, self.queries = blocks.start(index), blocks.extent(index)
        self.pitch = blocks.size
        #: How many keys its tables have room for.
        self.room = form.keys if type(form.keys) is int else MAX_KEYS
        reach = smaller(self.first + self.queries.length, form.keys) if form.causal else form.keys
        self.width, self.keys = Extent.of(form.width), Extent.up_to(reach, self.room)
        if form.causal and type(form.queries) is type(form.keys) is int:
            ends = [*range(blocks.size, form.queries, blocks.size), form.queries]
            self.keys = Extent(reach, frozenset(min(end, form.keys) for end in ends))

    def by_lane(self, matrix: _Matrix, columns: Int) -> _Matrix:
        """Return a table whose lanes are the block's rows of `matrix`."""
        table = self._table(columns if type(columns) is int else self.room)
        source, target = Panels(*matrix.from_row(self.first), 0), Panels(*table.transposed, 0)
        packing.transpose_any(self.b, self.queries.length, columns, source, target)
        return table

    def bias(self, mask: _Matrix) -> Callable[[Value, Value], Value]:
        """Return a function that loads the mask at a key and a lane."""
        if not mask.row:  # All queries share it, as they do a mask of padding.
            return lambda key, _: mask.start[key * mask.column]
        return self.by_lane(mask, self.form.keys).load

    def scores(self, keys: _Matrix, queries: _Matrix) -> _Matrix:
        """Return the table of each key's products with `queries`, which is a table by lane."""
        table, lanes = self._table(self.room), self.queries.padded(self.frame.lanes)
        self._multiply(self.keys, lanes, self.width, keys, queries, table)
        return table

    def few_scores(self, keys: _Matrix, queries: _Matrix) -> _Matrix:
        """Return `scores` as inner products, for a few queries. The other lanes hold zeros."""
        table = self._table(self.room)
        self.frame.zero(table.start, self.form.keys * self.pitch)
        tiling = costs.fringe_tiling(self.frame.element, self.form.queries)
        left = Panels(*keys, tiling.rows * keys.row)
        right = Panels(*queries, tiling.columns * queries.row)
        sums = Sums(table.start, table.row)
        tiling.multiply_in_strips(
            self.b, (self.keys, self.queries), self.form.width, left, right, sums
        )
        return table

    def mix(self, weights: _Matrix, values: _Matrix) -> _Matrix:
        """Return, for each query, the sum of `values` by its `weights`."""
        out = _Matrix(self.frame.allocate(self.pitch * self.form.width), self.form.width)
        # A stretch of values stays in the first cache for all the tiles that read it.
        stretch = min(_STRETCH, self.room)
        count = ceil_div(self.keys.length, stretch) if stretch < self.room else 1
        with each(self.b, count) as n:
            first = n * stretch
            depth = Extent(smaller(self.keys.length - first, stretch), frozenset([stretch]))
            operands = weights.from_row(first).transposed, values.from_row(first)
            self._multiply(self.queries, self.width, depth, *operands, out, add=n != 0)
        return out

    def spread(self, weights: _Matrix, values: _Matrix, totals: _Matrix) -> None:
        """Add to each key's total the block's rows of `values`, by its `weights`."""
        rows = values.from_row(self.first)
        self._multiply(self.keys, self.width, self.queries, weights, rows, totals, add=True)

    def logits(self, scores: _Matrix, bias: Any, key: Value, lane: Value) -> Value:
        b, lanes = self.b, self.frame.lanes
        found = scores.load(key, lane) * self.form.scale
        if self.form.causal:
            integer = self.frame.element.integer
            hidden = b.iota(lanes, integer) < (key - (self.first + lane)).to(integer)
            found = b.select(hidden, -math.inf, found)
        return found + bias(key, lane) if bias else found

    def _table(self, rows: int) -> _Matrix:
        return _Matrix(self.frame.allocate(rows * self.pitch), self.pitch)

    def _multiply(
        self,
        rows: Extent,
        columns: Extent,
        depth: Extent,
        left: _Matrix,
        right: _Matrix,
        out: _Matrix,
        add: Int = False,
    ) -> None:
        sizes = (max(extent.choices) for extent in (rows, columns, depth))
        _, tiling = costs.outer_tiling(self.b.target, self.frame.element, *sizes)
        operands = Panels(*left, tiling.rows * left.row), Panels(*right.transposed, tiling.columns)
        sums = Sums(out.start, out.row, add)
        tiling.multiply_in_strips(self.b, (rows, columns), depth.length, *operands, sums)


def attention(module: Module, form: Attention, epilogue: Epilogue) -> KernelInfo:
    tuned, element = at_typical(form), DTYPES[form.dtype]
    with kernel_for(module, "attention", element, form, epilogue) as (frame, form, epilogue):
        b, finish = frame.b, epilogue.bind(frame.b)
        blocks = _query_blocks(tuned, form.queries, frame.lanes)
        vector, sizes = frame.element.vector(frame.lanes), [*form.batch, blocks.count]
        with frame.units(math.prod(sizes), _is_large(tuned)) as unit:
            *batch, index = unravel(unit, sizes)
            q, k, v, *masks, logarithms = _heads(frame, form.strides, batch)
            block = _Block(frame, form, blocks, index)
            bias = block.bias(masks[0]) if masks else None
            if type(form.queries) is int and 4 * form.queries <= frame.lanes <= form.width:
                weights = block.few_scores(k, q)
            else:
                weights = block.scores(k, block.by_lane(q, form.width))
            factors, shifts = frame.allocate(block.pitch), frame.allocate(block.pitch)
            with b.loop(0, block.queries.length, frame.lanes) as lane:
                peak, total = b.variable(-math.inf, vector), b.variable(0, vector)
                with b.loop(block.keys.length) as key:
                    logits = block.logits(weights, bias, key, lane)
                    weights.store(logits, key, lane)
                    peak.value = b.max(logits, peak.value)
                # A query that may attend to nothing gets zeros, as in ATen.
                shift = b.select(peak.value == -math.inf, 0, peak.value)
                with b.loop(block.keys.length) as key:
                    weight = _weight(weights.load(key, lane) - shift)
                    weights.store(weight, key, lane)
                    total.value += weight
                divisor = b.select(total.value == 0, 1, total.value)
                factors.store(1 / divisor, lane)
                shifts.store(shift + vmath.log(divisor), lane)
            mixed = block.mix(weights, v)
            with b.loop(block.queries.length) as row:
                query, factor = block.first + row, factors[row]
                logarithms.start[query * logarithms.row] = shifts[row]
                with frame.vectors(block.width) as (at, lanes):
                    finish([*batch, query, at], len(batch) + 1, mixed.load(row, at, lanes) * factor)
    return frame.info


def attention_gradient(module: Module, form: AttentionGradient, epilogue: Epilogue) -> KernelInfo:
    tuned, element = at_typical(form.forward), DTYPES[form.forward.dtype]
    with kernel_for(module, "attention_gradient", element, form, epilogue) as opened:
        frame, form, epilogue = opened
        b, forward, finish = frame.b, form.forward, epilogue.bind(frame.b)
        blocks = _query_blocks(tuned, forward.queries, frame.lanes)
        with frame.units(math.prod(forward.batch), _is_large(tuned)) as unit:
            batch = unravel(unit, list(forward.batch))
            operands = _heads(frame, forward.strides + form.strides, batch)
            q, k, v, *masks, logarithms, output, gradient, of_keys, of_values = operands
            with (
                b.loop(forward.keys) as key,
                frame.vectors(Extent.of(forward.width)) as (at, lanes),
            ):
                for totals in (of_keys, of_values):
                    totals.store(b.value(0, frame.element.vector(lanes)), key, at)
            with each(b, blocks.count) as index:
                block = _Block(frame, forward, blocks, index)
                bias = block.bias(masks[0]) if masks else None
                of_outputs = block.by_lane(gradient, forward.width)
                weights = block.scores(k, block.by_lane(q, forward.width))
                of_scores = block.scores(v, of_outputs)
                outputs, shifts = block.by_lane(output, forward.width), block.by_lane(logarithms, 1)
                with b.loop(0, block.queries.length, frame.lanes) as lane:
                    mean = _dot(of_outputs, outputs, forward.width, lane)
                    shift = shifts.load(0, lane)
                    with b.loop(block.keys.length) as key:
                        weight = _weight(block.logits(weights, bias, key, lane) - shift)
                        weights.store(weight, key, lane)
                        of_score = weight * (of_scores.load(key, lane) - mean)
                        of_scores.store(of_score * forward.scale, key, lane)
                block.spread(weights, gradient, of_values)
                block.spread(of_scores, q, of_keys)
                mixed = block.mix(of_scores, k)
                with b.loop(block.queries.length) as row, frame.vectors(block.width) as (at, lanes):
                    position = [*batch, block.first + row, at]
                    finish(position, len(batch) + 1, mixed.load(row, at, lanes))
    return frame.info


def _query_blocks(tuned: Attention, queries: Int, lanes: int) -> Blocks:
    vectors = 2 if tuned.causal and tuned.queries <= _SHORT else 4
    cut: Any = Blocks.even if isinstance(queries, int) else SymbolicBlocks.level
    return cut(queries, vectors * lanes, lanes)


def _heads(frame: Frame, strides: tuple[tuple[int, ...], ...], batch: list[Int]) -> list[_Matrix]:
    return [
        _Matrix(frame.operand(number) + offset(batch, steps), *steps[len(batch) :])
        for number, steps in enumerate(strides)
    ]


def _is_large(form: Attention) -> bool:
    # Sharing pays sooner than for a product, as the heads lie in the caches of several cores.
    return math.prod(form.batch) * form.queries * form.keys * (form.width + 16) / 3 > costs.PARALLEL


def _weight(logit: Value) -> Value:
    """Return `exp`, with zero in place of denormals, on which some processors are very slow."""
    b = logit.b
    negligible = logit < _LEAST_LOGIT[logit.type.bits]
    return b.select(negligible, 0, vmath.exp(b.select(negligible, 0, logit)))


def _dot(left: _Matrix, right: _Matrix, rows: int, lane: Value) -> Value:
    b, first = lane.b, left.load(0, lane) * right.load(0, lane)
    total = b.variable(first)
    with b.loop(1, rows) as row:
        total.value = b.fma(left.load(row, lane), right.load(row, lane), total.value)
    return total.value

"""The recurrent layers that a trace keeps whole, as products around `ostinato::recur`."""

import functools
from collections.abc import Sequence

import torch

from ostinato.ir.cells import CELLS
from ostinato.ir.graph import Type
from ostinato.ir.polynomial import typical
from ostinato.ir.recurrence import ALL, is_worth_a_kernel, recur
from ostinato.passes.expr import Expr, call, concatenate, full, require, worthwhile
from ostinato.passes.rules.products import matmul
from ostinato.passes.rules.table import aten, decomposes


def layers(
    name: str,
    x: Expr,
    first: Expr | Sequence[Expr],
    weights: Sequence[Expr],
    has_biases: bool,
    count: int,
    dropout: float,
    is_training: bool,
    both_ways: bool,
    batch_first: bool,
) -> list[Expr]:
    states, cell = [first] if isinstance(first, Expr) else first, CELLS[name]
    ways, width = 1 + both_ways, states[0].sizes[2]
    require(x.dtype in (torch.float32, torch.float64) and type(width) is int)
    require(not (is_training and dropout and count > 1))
    require(len(weights) == count * ways * (2 + 2 * has_biases))  # A projection adds one.
    require(all(each.dtype == x.dtype for each in (*states, *weights)))
    x = x.permute((1, 0, 2)) if batch_first else x
    steps, batch, taken = x.sizes
    fits = [taken == weights[0].sizes[1]]
    fits += [n == m for state in states for n, m in zip(state.sizes, (count * ways, batch, width))]
    require(all(fits))
    worthwhile(is_worth_a_kernel(weights[1].numel * x.dtype.itemsize, typical(batch)))

    rows, counts = x.reshape((steps * batch, taken)), full((steps,), ALL, torch.int64)
    sizes = [(steps * batch, width), (cell.states, batch, width)]
    sizes.append((steps * batch, cell.states + cell.kept, width))
    types = [Type.contiguous(x.dtype, each) for each in sizes]
    supply, lasts = iter(weights), []
    for layer in range(count):
        outputs = []
        for way in range(ways):
            inputs, weight = matmul(rows, next(supply).transposed), next(supply)
            inputs = inputs + next(supply) if has_biases else inputs
            bias = next(supply) if has_biases else full(weight.sizes[:1], 0, x.dtype)
            start = concatenate([state.narrow(0, layer * ways + way, 1) for state in states], 0)
            given = name, bool(way), inputs, weight, bias, start, counts
            output, last, _ = call(recur, given, types)
            outputs.append(output)
            lasts.append(last)
        rows = concatenate(outputs, 1)
    y = rows.reshape((steps, batch, ways * width))
    ends = [concatenate([last.narrow(0, at, 1) for last in lasts], 0) for at in range(cell.states)]
    return [y.permute((1, 0, 2)) if batch_first else y, *ends]


for _name in CELLS:
    decomposes(getattr(aten, _name).input)(functools.partial(layers, _name))

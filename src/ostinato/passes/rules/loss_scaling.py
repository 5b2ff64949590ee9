"""The two operators of `GradScaler`."""

import math
from collections.abc import Sequence

import torch

from ostinato.passes.expr import Expr, Operand, require, where
from ostinato.passes.rules.reductions import any_true
from ostinato.passes.rules.table import aten, decomposes


@decomposes(aten._amp_foreach_non_finite_check_and_unscale_.default)
def unscale(grads: Sequence[Expr], found: Expr, factor: Expr) -> list[Expr]:
    """Scale each gradient, and set `found` to 1 if any was not finite."""
    require(len({grad.value for grad in grads}) == len(grads))
    require(all(grad.dtype == torch.float32 for grad in grads))
    for grad in grads:
        found = where(any_true(~(abs(grad) < math.inf)), 1, found)
    return [*(grad * factor.reshape(()) for grad in grads), found]


@decomposes(aten._amp_update_scale_.default)
def update_scale(
    scale: Expr, successes: Expr, found: Expr, growth: Operand, backoff: Operand, interval: Operand
) -> list[Expr]:
    """Return the new scale, and the new count of steps in a row whose gradients were finite."""
    failed, successes = found.reshape(()) != 0, successes.reshape(()) + 1
    grown, shrunk = ((scale.to(torch.float64) * by).to(scale.dtype) for by in (growth, backoff))
    is_due = successes.to(torch.int64) == interval
    scale = where(failed, shrunk, where(is_due & (abs(grown) < math.inf), grown, scale))
    return [scale, where(failed | is_due, 0, successes)]

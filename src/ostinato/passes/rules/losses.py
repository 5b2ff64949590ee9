"""Loss functions, each beside its derivative."""

import torch

from ostinato.passes.expr import Expr, check, exp, full, iota, log, log1p, maximum, require, where
from ostinato.passes.rules.activations import log_sigmoid
from ostinato.passes.rules.arithmetic import clamp
from ostinato.passes.rules.indexing import gather, take
from ostinato.passes.rules.table import aten, decomposes, promoted

NONE, MEAN, SUM = range(3)


def _reduced(losses: Expr, reduction: int) -> Expr:
    if reduction == NONE:
        return losses
    return losses.mean(keepdim=False) if reduction == MEAN else losses.sum(keepdim=False)


def _share(x: Expr, reduction: int) -> float:
    """Return the weight of each element in the reduced loss."""
    return 1 / x.numel if reduction == MEAN else 1


def _weighted(x: Expr, weight: Expr | None) -> Expr:
    return x if weight is None else x * weight


def _error(x: Expr, target: Expr) -> Expr:
    x, target = promoted(x, target, floats=True)
    return x - target


@decomposes(aten.mse_loss)
def mse_loss(x: Expr, target: Expr, reduction: int = MEAN) -> Expr:
    error = _error(x, target)
    return _reduced(error * error, reduction)


@decomposes(aten.mse_loss_backward)
def mse_loss_backward(grad: Expr, x: Expr, target: Expr, reduction: int) -> Expr:
    return 2 * _share(x, reduction) * _error(x, target) * grad


@decomposes(aten.huber_loss)
def huber_loss(x: Expr, target: Expr, reduction: int = MEAN, delta: float = 1.0) -> Expr:
    size, delta = abs(_error(x, target)), float(delta)
    return _reduced(where(size < delta, 0.5 * size * size, delta * (size - delta / 2)), reduction)


@decomposes(aten.huber_loss_backward)
def huber_loss_backward(grad: Expr, x: Expr, target: Expr, reduction: int, delta: float) -> Expr:
    return _share(x, reduction) * clamp(_error(x, target), -delta, delta) * grad


@decomposes(aten.smooth_l1_loss)
def smooth_l1_loss(x: Expr, target: Expr, reduction: int = MEAN, beta: float = 1.0) -> Expr:
    require(beta > 0)
    size = abs(_error(x, target))
    return _reduced(where(size < beta, 0.5 * size * size / beta, size - beta / 2), reduction)


@decomposes(aten.smooth_l1_loss_backward)
def smooth_l1_loss_backward(grad: Expr, x: Expr, target: Expr, reduction: int, beta: float) -> Expr:
    require(beta > 0)
    return _share(x, reduction) * clamp(_error(x, target) / beta, -1, 1) * grad


@decomposes(aten.binary_cross_entropy)
def binary_cross_entropy(
    x: Expr, target: Expr, weight: Expr | None = None, reduction: int = MEAN
) -> Expr:
    require(x.sizes == target.sizes)
    check((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1), "a probability is not in [0, 1]")
    losses = (target - 1) * maximum(log1p(-x), -100) - target * maximum(log(x), -100)
    return _reduced(_weighted(losses, weight), reduction)


@decomposes(aten.binary_cross_entropy_backward)
def binary_cross_entropy_backward(
    grad: Expr, x: Expr, target: Expr, weight: Expr | None = None, reduction: int = MEAN
) -> Expr:
    require(x.sizes == target.sizes)
    slopes = grad * (x - target) / maximum((1 - x) * x, 1e-12)
    return _weighted(slopes, weight) * _share(x, reduction)


@decomposes(aten.binary_cross_entropy_with_logits)
def binary_cross_entropy_with_logits(
    x: Expr,
    target: Expr,
    weight: Expr | None = None,
    pos_weight: Expr | None = None,
    reduction: int = MEAN,
) -> Expr:
    require(x.dtype == target.dtype)
    stress = None if pos_weight is None else (pos_weight - 1) * target + 1
    losses = (1 - target) * x - _weighted(log_sigmoid(x), stress)
    return _reduced(_weighted(losses, weight), reduction)


def _labels(x: Expr, target: Expr, weight: Expr | None, ignored: int) -> tuple[Expr, Expr, Expr]:
    """Return which labels count, their classes and their weights, to broadcast against `x`."""
    dim = min(1, x.rank - 1)
    target = target.to(torch.int64).reshape((*x.sizes[:dim], 1, *x.sizes[dim + 1 :]))
    counts = target != ignored
    classes = where(counts, target, 0)
    weights = full((), 1, x.dtype) if weight is None else take(weight, classes)
    return counts, classes, weights


@decomposes(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(
    x: Expr, target: Expr, weight: Expr | None, reduction: int, ignored: int
) -> tuple[Expr, Expr]:
    counts, classes, weights = _labels(x, target, weight, ignored)
    losses = where(counts, -gather(x, min(1, x.rank - 1), classes) * weights, 0)
    if reduction == NONE and x.rank > 1:
        return losses.reshape(target.sizes), full((), 0, x.dtype)
    total_weight = where(counts, weights, 0).sum(keepdim=False)
    total = losses.sum(keepdim=False)
    return total / total_weight if reduction == MEAN else total, total_weight


@decomposes(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(
    grad: Expr,
    x: Expr,
    target: Expr,
    weight: Expr | None,
    reduction: int,
    ignored: int,
    total_weight: Expr,
) -> Expr:
    """Compare the label with each class, which fuses into the gradient of `log_softmax`."""
    dim = min(1, x.rank - 1)
    counts, classes, weights = _labels(x, target, weight, ignored)
    check((classes >= 0) & (classes < x.sizes[dim]), "a label is out of range")
    grad = grad.reshape(classes.sizes if grad.numel != 1 else ())
    slopes = -(grad / total_weight if reduction == MEAN else grad) * weights
    return where(iota(x.sizes[dim], dim, x.rank) == classes, where(counts, slopes, 0), 0)


@decomposes(aten.soft_margin_loss)
def soft_margin_loss(x: Expr, target: Expr, reduction: int = MEAN) -> Expr:
    require(x.dtype == target.dtype and x.sizes == target.sizes)
    return _reduced(log1p(exp(-x * target)), reduction)


@decomposes(aten.soft_margin_loss_backward)
def soft_margin_loss_backward(grad: Expr, x: Expr, target: Expr, reduction: int) -> Expr:
    require(x.dtype == target.dtype and x.sizes == target.sizes)
    odds = exp(-target * x)
    return target * odds * -_share(x, reduction) / (odds + 1) * grad

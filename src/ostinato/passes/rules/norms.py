"""Layer, batch and group normalisation."""

from collections.abc import Sequence
from typing import Any

from ostinato.passes.expr import Expr, Operand, full, require, result, sqrt
from ostinato.passes.rules.table import aten, decomposes

Maybe = Expr | None


def _moments(x: Expr, dims: Sequence[int]) -> tuple[Expr, Expr]:
    mean = x.centre(dims)
    return mean, ((x - mean) * (x - mean)).mean(dims)


def _affine(x: Expr, weight: Maybe, bias: Maybe) -> Expr:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _or_zeros(bias: Maybe, like: Expr) -> Expr:
    """Return what eager adds: zeros in place of a bias, which leave no result -0.0."""
    return full(like.sizes, 0, like.dtype) if bias is None else bias


def _through_statistics(grad: Expr, normal: Expr, rstd: Expr, dims: Sequence[int]) -> Expr:
    """Return the gradient of `x`, from that of `normal = (x - mean) * rstd`."""
    return (grad - grad.mean(dims) - normal * (grad * normal).mean(dims)) * rstd


@decomposes(aten.native_layer_norm)
def layer_norm(
    x: Expr, shape: Sequence[int], weight: Maybe, bias: Maybe, eps: Operand
) -> tuple[Expr, ...]:
    mean, variance = _moments(x, range(x.rank - len(shape), x.rank))
    rstd = 1 / sqrt(variance + eps)
    return _affine((x - mean) * rstd, weight, bias), mean, rstd


@decomposes(aten.native_layer_norm_backward)
def layer_norm_backward(
    grad: Expr,
    x: Expr,
    shape: Sequence[int],
    mean: Expr,
    rstd: Expr,
    weight: Maybe,
    bias: Maybe,
    wanted: Sequence[bool],
) -> tuple[Expr, ...]:
    def over_rows(y: Expr) -> Expr:
        return y.sum(range(outer), keepdim=False) if outer else y

    outer = x.rank - len(shape)
    kept = (*x.sizes[:outer], *[1] * len(shape))
    mean, rstd = mean.reshape(kept), rstd.reshape(kept)
    normal = (x - mean) * rstd
    grad_x = _through_statistics(_affine(grad, weight, None), normal, rstd, range(outer, x.rank))
    return grad_x, over_rows(grad * normal), over_rows(grad)


@decomposes(aten.native_batch_norm, aten._native_batch_norm_legit.default)
def batch_norm(
    x: Expr,
    weight: Maybe,
    bias: Maybe,
    running_mean: Maybe,
    running_var: Maybe,
    training: bool,
    momentum: Operand,
    eps: Operand,
) -> list[Maybe]:
    """Return the operator's three results, and then the new running statistics."""
    dims = [0, *range(2, x.rank)]
    running = [running_mean, running_var]
    require((running_mean is None) == (running_var is None))
    if training:
        mean, variance = (moment.reshape(x.sizes[1:2]) for moment in _moments(x, dims))
        if running_mean is not None and running_var is not None:
            count = x.count(dims)
            require(count > 1)
            unbiased = variance * (count / (count - 1))
            running[0] = running_mean * (1 - momentum) + mean * momentum
            running[1] = running_var * (1 - momentum) + unbiased * momentum
    else:
        assert running_mean is not None and running_var is not None
        mean, variance = running_mean, running_var
    rstd = 1 / sqrt(variance + eps)
    scale = _affine(rstd, weight, None)
    shift = _or_zeros(bias, scale)
    if training:  # Centred first, so that a constant channel gives exactly its bias.
        x -= mean.along(1, x.rank)
    else:
        shift -= mean * scale
    return [x * scale.along(1, x.rank) + shift.along(1, x.rank), mean, rstd, *running]


@decomposes(aten._native_batch_norm_legit.no_stats)
def batch_norm_no_stats(x: Expr, weight: Maybe, bias: Maybe, *options: Any) -> list[Maybe]:
    return batch_norm(x, weight, bias, None, None, *options)


@decomposes(aten._native_batch_norm_legit_no_training)
def batch_norm_no_training(
    x: Expr, weight: Maybe, bias: Maybe, mean: Expr, variance: Expr, *factors: Operand
) -> list[Maybe]:
    return batch_norm(x, weight, bias, mean, variance, False, *factors)


@decomposes(aten.native_batch_norm_backward, takes_empty=True)
def batch_norm_backward(
    grad: Expr,
    x: Expr,
    weight: Maybe,
    running_mean: Expr,
    running_var: Expr,
    mean: Expr,
    rstd: Expr,
    training: bool,
    eps: Operand,
    wanted: Sequence[bool],
) -> tuple[Expr, ...]:
    require(x.numel != 0 and (weight is None or weight.numel != 0))
    dims = [0, *range(2, x.rank)]
    if not training:
        mean, rstd = running_mean, 1 / sqrt(running_var + eps)
    normal = (x - mean.along(1, x.rank)) * rstd.along(1, x.rank)
    scale = _affine(rstd, weight, None).along(1, x.rank)
    grad_x = _through_statistics(grad, normal, scale, dims) if training else grad * scale
    return grad_x, (grad * normal).sum(dims, keepdim=False), grad.sum(dims, keepdim=False)


def _grouped(x: Maybe, groups: int) -> Maybe:
    return None if x is None else x.reshape((groups, x.numel // groups, 1))


@decomposes(aten.native_group_norm)
def group_norm(
    x: Expr,
    weight: Maybe,
    bias: Maybe,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: Operand,
) -> tuple[Expr, ...]:
    split = x.reshape((batch, groups, channels // groups, pixels))
    mean, variance = _moments(split, (2, 3))
    rstd = 1 / sqrt(variance + eps)
    y = _affine((split - mean) * rstd, _grouped(weight, groups), None)
    if weight is not None or bias is not None:
        y += _or_zeros(_grouped(bias, groups), mean)
    return y.reshape(x.sizes), mean.reshape(result(1).sizes), rstd.reshape(result(2).sizes)


@decomposes(aten.native_group_norm_backward)
def group_norm_backward(
    grad: Expr,
    x: Expr,
    mean: Expr,
    rstd: Expr,
    weight: Maybe,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Expr, ...]:
    split = (batch, groups, channels // groups, pixels)
    mean, rstd = mean.reshape((batch, groups, 1, 1)), rstd.reshape((batch, groups, 1, 1))
    grad, normal = grad.reshape(split), (x.reshape(split) - mean) * rstd
    weighted = _affine(grad, _grouped(weight, groups), None)
    return (
        _through_statistics(weighted, normal, rstd, (2, 3)).reshape(x.sizes),
        (grad * normal).sum((0, 3)).reshape((channels,)),
        grad.sum((0, 3)).reshape((channels,)),
    )


def _other_dims(v: Expr, dim: int) -> list[int]:
    require(v.rank > 1)
    return [other for other in range(v.rank) if other != v.axis(dim)]


@decomposes(aten._weight_norm_interface)
def weight_norm(v: Expr, gain: Expr, dim: int = 0) -> tuple[Expr, Expr]:
    norm = sqrt((v * v).sum(_other_dims(v, dim)))
    return v * (gain.reshape(norm.sizes) / norm), norm.reshape(gain.sizes)


@decomposes(aten._weight_norm_interface_backward)
def weight_norm_backward(
    grad: Expr, v: Expr, gain: Expr, norm: Expr, dim: int
) -> tuple[Expr, Expr]:
    along = (grad * v).sum(_other_dims(v, dim))
    gain, norm = gain.reshape(along.sizes), norm.reshape(along.sizes)
    grad_v = gain / norm * grad - gain / norm * along / (norm * norm) * v
    return grad_v, (along / norm).reshape(result(1).sizes)

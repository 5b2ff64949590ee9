"""Rules for the sizes that layers of networks and losses give, and for their gradients."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ostinato.ir.cells import CELLS
from ostinato.record.sizes.rules.table import (
    Shape,
    broadcast,
    covers,
    expands_to,
    replaced,
    require,
    same,
    sizes_of,
)

_UNREDUCED = 0


def _shapes(*tensors: Tensor | None) -> list[Shape]:
    return [x.shape for x in tensors if x is not None]


def _each(setting: Any, count: int) -> Sequence[Any]:
    """Return a setting for each of `count` dimensions, where one may stand for them all."""
    return setting if len(setting) == count else [*setting] * count


def _places(size: Any, window: Any, stride: Any, padding: Any, dilation: Any) -> Any:
    """Return at how many places a window fits."""
    spare = size + 2 * padding - dilation * (window - 1) - 1
    require(spare >= 0)
    return spare // stride + 1


@sizes_of("convolution")
def _convolution(x: Tensor, weight: Tensor, bias: Any, *settings: Any) -> Shape:
    stride, padding, dilation, transposed, extra, groups = settings
    covers(x.dim() == weight.dim())
    given = (_each(setting, x.dim() - 2) for setting in (stride, padding, dilation))
    dims = list(zip(x.shape[2:], weight.shape[2:], *given))
    if not transposed:
        return (x.shape[0], weight.shape[0], *(_places(*dim) for dim in dims))
    sizes = [
        (size - 1) * step - 2 * pad + gap * (window - 1) + more + 1
        for (size, window, step, pad, gap), more in zip(dims, _each(extra, len(dims)))
    ]
    require(*(size >= 1 for size in sizes))
    return (x.shape[0], weight.shape[1] * groups, *sizes)


@sizes_of("convolution_backward")
def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> list[Shape]:
    same(grad.shape, _convolution(x, weight, *rest[:-1]))
    return [x.shape, weight.shape, (grad.shape[1],)]


def _pooled(x: Tensor, window: Any, stride: Any, padding: Any, dilation: Any, up: bool) -> Shape:
    settings = [_each(each, 2) for each in (window, stride or window, padding, dilation)]
    covers(not up, all(type(number) is int for each in settings for number in each))
    return (*x.shape[:-2], *map(_places, x.shape[-2:], *settings))


@sizes_of("max_pool2d_with_indices")
def _max_pool(
    x: Tensor,
    window: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    rounds_up: bool = False,
) -> list[Shape]:
    return [_pooled(x, window, stride, padding, dilation, rounds_up)] * 2


@sizes_of("avg_pool2d")
def _mean_pool(
    x: Tensor, window: Any, stride: Any = (), padding: Any = (0,), rounds_up: bool = False, *_: Any
) -> Shape:
    return _pooled(x, window, stride, padding, (1,), rounds_up)


@sizes_of("max_pool2d_with_indices_backward")
def _max_pool_backward(grad: Tensor, x: Tensor, *rest: Any) -> Shape:
    same(grad.shape, rest[-1].shape, _max_pool(x, *rest[:-1])[0])
    return x.shape


@sizes_of("avg_pool2d_backward")
def _mean_pool_backward(grad: Tensor, x: Tensor, *settings: Any) -> Shape:
    same(grad.shape, _mean_pool(x, *settings))
    return x.shape


@sizes_of("""_adaptive_avg_pool2d upsample_nearest1d upsample_nearest2d upsample_linear1d
    upsample_bilinear2d upsample_bicubic2d""")
def _resampled(x: Tensor, sizes: Sequence[Any], *_: Any) -> Shape:
    require(*(size >= 1 for size in sizes))
    return (*x.shape[: -len(sizes)], *sizes)


@sizes_of("_adaptive_avg_pool2d_backward")
def _adaptive_pool_backward(grad: Tensor, x: Tensor) -> Shape:
    same(grad.shape[:-2], x.shape[:-2])
    return x.shape


@sizes_of("""upsample_nearest1d_backward upsample_nearest2d_backward upsample_linear1d_backward
    upsample_bilinear2d_backward upsample_bicubic2d_backward""")
def _resampled_backward(grad: Tensor, sizes: Sequence[Any], before: Any, *_: Any) -> Shape:
    same(grad.shape, (*before[:2], *sizes))
    return tuple(before)


@sizes_of("native_layer_norm")
def _layer_norm(x: Tensor, sizes: Sequence[Any], weight: Any, bias: Any, eps: Any) -> list[Shape]:
    outer = x.dim() - len(sizes)
    same(x.shape[outer:], sizes, *_shapes(weight, bias))
    statistics = (*x.shape[:outer], *[1] * len(sizes))
    return [x.shape, statistics, statistics]


@sizes_of("native_layer_norm_backward")
def _layer_norm_backward(grad: Tensor, x: Tensor, sizes: Sequence[Any], *_: Any) -> list[Shape]:
    return [same(x.shape, grad.shape), tuple(sizes), tuple(sizes)]


@sizes_of("native_batch_norm")
def _batch_norm(x: Tensor, *rest: Any) -> list[Shape]:
    is_training = rest[4]
    # Otherwise the CPU's kernel keeps no statistics.
    statistics = (x.shape[1] if is_training or not x.is_cpu else 0,)
    return [x.shape, statistics, statistics]


@sizes_of("native_batch_norm_backward")
def _batch_norm_backward(grad: Tensor, x: Tensor, *_: Any) -> list[Shape]:
    return [same(x.shape, grad.shape), (x.shape[1],), (x.shape[1],)]


@sizes_of("native_group_norm")
def _group_norm(x: Tensor, weight: Any, bias: Any, *rest: Any) -> list[Shape]:
    batch, channels, area, groups, _ = rest
    same((*x.shape[:2], math.prod(x.shape[2:])), (batch, channels, area))
    same((channels,), *_shapes(weight, bias))
    require(channels % groups == 0)
    return [x.shape, (batch, groups), (batch, groups)]


@sizes_of("native_group_norm_backward")
def _group_norm_backward(grad: Tensor, x: Tensor, *_: Any) -> list[Shape]:
    return _batch_norm_backward(grad, x)


@sizes_of("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    query: Tensor, key: Tensor, value: Tensor, *_: Any, attn_mask: Tensor | None = None, **__: Any
) -> list[Shape]:
    batch, heads, length, width = query.shape
    same(key.shape, value.shape, (batch, *key.shape[1:3], width))
    require(heads % key.shape[1] == 0)
    if attn_mask is not None:
        expands_to(attn_mask.shape, (batch, heads, length, key.shape[2]))
    return [query.shape, (batch, heads, length)]


@sizes_of("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(grad: Tensor, *rest: Any, **_: Any) -> list[Shape]:
    same(grad.shape, rest[0].shape)
    return _shapes(*rest[:3])


@sizes_of("_transformer_encoder_layer_fwd")
def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Shape:
    require(x.shape[2] == width)
    _require_mask(x, heads, *rest[15:])
    return x.shape


@sizes_of("_native_multi_head_attention")
def _multi_head_attention(x: Tensor, key: Tensor, value: Tensor, *rest: Any) -> list[Shape]:
    width, heads, *_ = rest
    defaults: tuple[Any, ...] = (None, True, True, None)
    mask, gives_weights, is_averaged, kind = rest[6:] + defaults[len(rest) - 6 :]
    batch, length, _ = same(x.shape, key.shape, value.shape, (*x.shape[:2], width))
    _require_mask(x, heads, mask, kind)
    require(not gives_weights or batch * length > 0)  # An empty input gives no weights.
    return [x.shape, (batch, *(() if is_averaged else (heads,)), length, length)]


def _require_mask(x: Tensor, heads: int, mask: Tensor | None = None, kind: Any = None) -> None:
    """Assume that a fused layer's mask is for positions (0), for padding (1) or for both (2)."""
    batch, length, _ = x.shape
    if mask is not None:
        covers(kind in (0, 1, 2))
        same(mask.shape, [(length, length), (batch, length), (batch, heads, length, length)][kind])


@sizes_of("ostinato::linear_dynamic")
def _linear_dynamic(x: Tensor, weight: Tensor, *_: Any) -> Shape:
    same(x.shape[-1:], weight.shape[1:])
    return (*x.shape[:-1], weight.shape[0])


@sizes_of("ostinato::recur")
def _recur(name: str, reverse: bool, x: Tensor, weight: Tensor, *rest: Tensor) -> list[Shape]:
    cell, first, (rows, projected), width = CELLS[name], rest[1], x.shape, weight.shape[1]
    same((*first.shape[::2], projected), (cell.states, width, weight.shape[0]))
    return [(rows, width), first.shape, (rows, cell.states + cell.kept, width)]


@sizes_of("ostinato::recur_backward")
def _recur_backward(name: str, reverse: bool, x: Tensor, *rest: Tensor) -> list[Shape]:
    *_, of_outputs, of_last = rest
    return _shapes(x, x, of_last, of_outputs)


@sizes_of("nll_loss_forward nll_loss2d_forward")
def _nll_loss(x: Tensor, labels: Tensor, weight: Any, reduction: int, *_: Any) -> list[Shape]:
    covers(labels.dim() == x.dim() - 1)
    return [labels.shape if reduction == _UNREDUCED else (), ()]


@sizes_of("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(grad: Tensor, x: Tensor, labels: Tensor, *_: Any) -> Shape:
    same(
        labels.shape, replaced(x.shape, min(1, x.dim() - 1)), *([grad.shape] if grad.dim() else ())
    )
    return x.shape


@sizes_of("mse_loss smooth_l1_loss huber_loss")
def _loss(x: Tensor, target: Tensor, reduction: int = 1, *_: Any) -> Shape:
    sizes = broadcast(x.shape, target.shape)
    return sizes if reduction == _UNREDUCED else ()


@sizes_of("mse_loss_backward smooth_l1_loss_backward huber_loss_backward")
def _loss_backward(grad: Tensor, x: Tensor, target: Tensor, *_: Any) -> Shape:
    return same(x.shape, broadcast(x.shape, target.shape, grad.shape))


@sizes_of("binary_cross_entropy binary_cross_entropy_with_logits")
def _binary_loss(x: Tensor, target: Tensor, *rest: Any) -> Shape:
    sizes = same(x.shape, target.shape)
    for weight in rest:
        if isinstance(weight, Tensor):
            expands_to(weight.shape, sizes)
    return sizes if any(type(arg) is int and arg == _UNREDUCED for arg in rest) else ()


@sizes_of("binary_cross_entropy_backward")
def _binary_loss_backward(grad: Tensor, x: Tensor, target: Tensor, *_: Any) -> Shape:
    return expands_to(grad.shape, same(x.shape, target.shape))

"""Functions whose float options may keep changing, written with operators that take proxies.

C++ reads such an option as a `double`, computes with it and saves it for backward, so it would have
to be pinned. Each formula takes its function's arguments. It draws what the function draws, and
gives the same result to rounding, or else returns None having done nothing.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ostinato._torch import ambient
from ostinato._torch.autograd import WithoutGrad
from ostinato._torch.ops import attends_by_steps, attention_by_steps
from ostinato.ir import prims
from ostinato.ir.graph import leaves, substitute
from ostinato.record.scalars import numbers
from ostinato.record.scalars.constructors import tried
from ostinato.record.tape import Tape

Maybe = Tensor | None
NONE, MEAN, SUM = range(3)

_SELU_LIMIT = 1.7580993408473766  # the size of the value at which SELU saturates
# Beyond these, the square of a loss's threshold leaves the range of float32.
_LEAST_THRESHOLD, _MOST_THRESHOLD = 1e-18, 1e18
_aten = torch.ops.aten


def dropout(
    input: Tensor,
    p: Any,
    train: bool,
    *,
    by_feature: bool = False,
    keeps_moments: bool = False,
    in_place: bool = False,
) -> Maybe:
    if not (p >= 0 and p <= 1):
        return None
    if not train or p == 0:
        return input
    if not input.is_cpu or p == 1 or input.numel() == 0 or (by_feature and input.dim() < 2):
        return None  # A GPU has one operator for all of it.
    if by_feature:
        noise = input.new_empty((*input.shape[:2], *[1] * (input.dim() - 2)))
    else:
        noise = torch.empty_like(input)
    noise.bernoulli_(1 - p)
    if not keeps_moments:
        noise.div_(1 - p)
        return input.mul_(noise) if in_place else input.mul(noise)
    variance = (_SELU_LIMIT * _SELU_LIMIT * p + 1) * (1 - p)
    scale = 1 / numbers.real_function(math.sqrt, prims.sqrt, variance)
    shift = noise.add(-1).mul_(_SELU_LIMIT * scale).add_(_SELU_LIMIT * scale * p)
    noise.mul_(scale)
    return (input.mul_(noise) if in_place else input.mul(noise)).add_(shift)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Maybe = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Maybe:
    if not (query.is_cpu and dropout_p >= 0 and dropout_p < 1 and attends_by_steps()):
        return None
    if numbers.is_number(scale):
        if not scale > 0:  # The fused kernel scales the infinities of a causal mask too.
            return None
        query, scale = query.mul(scale), 1.0
    options = {"scale": scale, "enable_gqa": enable_gqa}
    if dropout_p == 0:
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(query, key, value, attn_mask, 0.0, is_causal, **options)
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), query.new_full((), -math.inf))
    _, weights = attention_by_steps(query, key, value, attn_mask, 0.0, is_causal, **options)
    if enable_gqa and query.shape[-3] != value.shape[-3]:
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    return torch.dropout(weights, dropout_p, True).matmul(value)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Maybe = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    label_smoothing: Any = 0.0,
) -> Maybe:
    if not (label_smoothing >= 0 and label_smoothing <= 1):
        return None
    if label_smoothing == 0:
        return _aten.cross_entropy_loss.default(input, target, weight, reduction, ignore_index)
    dim = min(1, input.dim() - 1)
    share = label_smoothing / input.shape[dim]
    if target.is_floating_point():
        target = target.mul(1 - label_smoothing).add(share)
        return _aten.cross_entropy_loss.default(input, target, weight, reduction, ignore_index)
    if target.dtype is not torch.int64 or target.dim() != input.dim() - 1:
        return None
    scores = input.log_softmax(dim)
    labelled = _aten.nll_loss_nd.default(scores, target, weight, reduction, ignore_index)
    if weight is not None:
        scores = scores.mul(weight.view(-1, *[1] * (input.dim() - dim - 1)))
    ignored = target.eq(ignore_index)
    spread = scores.sum(dim).neg().masked_fill_(ignored, 0.0)
    if reduction != NONE:
        spread = spread.sum()
    if reduction == MEAN and weight is None:
        spread = spread.div(ignored.bitwise_not().sum())
    elif reduction == MEAN and weight is not None:
        weights = weight.gather(0, target.masked_fill(ignored, 0).flatten())
        spread = spread.div(weights.masked_fill(ignored.flatten(), 0).sum())
    return labelled.mul(1 - label_smoothing).add(spread.mul(share))


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


def _huber(input: Tensor, target: Tensor, reduction: int, delta: Any, scaled: bool) -> Maybe:
    if not (delta > _LEAST_THRESHOLD and delta < _MOST_THRESHOLD):
        return None
    error = input.sub(target)
    clipped = error.clamp(-delta, delta)
    slope = clipped.div(delta) if scaled else clipped
    return _reduced(slope.mul(error.sub(clipped.mul(0.5))), reduction)


def huber_loss(input: Tensor, target: Tensor, reduction: int = MEAN, delta: Any = 1.0) -> Maybe:
    return _huber(input, target, reduction, delta, scaled=False)


def smooth_l1_loss(input: Tensor, target: Tensor, reduction: int = MEAN, beta: Any = 1.0) -> Maybe:
    return _huber(input, target, reduction, beta, scaled=True)


def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: Any = 0.0, reduction: int = MEAN
) -> Tensor:
    return _reduced(target.neg().mul(input1.sub(input2)).add(margin).clamp_min(0), reduction)


def hinge_embedding_loss(
    input: Tensor, target: Tensor, margin: Any = 1.0, reduction: int = MEAN
) -> Tensor:
    apart = torch.where(target.ne(1), input.neg().add(margin).clamp_min(0), 0)
    return _reduced(apart.add(torch.where(target.ne(-1), input, 0)), reduction)


def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: Any = 1.0,
    p: Any = 2.0,
    eps: Any = 1e-6,
    swap: bool = False,
    reduction: int = MEAN,
) -> Tensor:
    near, far = (torch.pairwise_distance(anchor, other, p, eps) for other in (positive, negative))
    if swap:
        far = far.minimum(torch.pairwise_distance(positive, negative, p, eps))
    return _reduced(near.add(margin).sub(far).clamp_min(0), reduction)


def power(input: Any, exponent: Any) -> Maybe:
    """Give the exponent as a tensor, since the derivative for a number branches on it in C++."""
    if not (isinstance(input, Tensor) and input.requires_grad and torch.is_grad_enabled()):
        return None
    if exponent == 0.5 or exponent == -0.5:  # A root differs from a power at -0.0 and -inf.
        return None
    if exponent == 0:  # The second derivative at zero would be NaN.
        return None
    # Autograd saves the result of this power, and the caller is free to change that of its own.
    return input.pow(input.new_zeros(()).fill_(exponent)).clone()


#: These validate their own arguments, and save for backward just what their functions do.
_DROPOUTS: dict[str, Callable[..., Maybe]] = {
    f"{'feature_' * by_feature}{'alpha_' * keeps_moments}dropout{'_' * in_place}": partial(
        dropout, by_feature=by_feature, keeps_moments=keeps_moments, in_place=in_place
    )
    for by_feature in (False, True)
    for keeps_moments in (False, True)
    for in_place in (False, True)
}
#: By the name of a function that is written in C, its formula.
FORMULAS: dict[str, Callable[..., Maybe]] = _DROPOUTS | {
    "scaled_dot_product_attention": attention,
    "cross_entropy_loss": cross_entropy,
    "huber_loss": huber_loss,
    "smooth_l1_loss": smooth_l1_loss,
    "margin_ranking_loss": margin_ranking_loss,
    "hinge_embedding_loss": hinge_embedding_loss,
    "triplet_margin_loss": triplet_margin_loss,
    "pow": power,
}


def applies(tape: Tape, func: Any, name: str, args: Any, kwargs: Any) -> bool:
    """Return whether a call is valid, and plain enough for its formula."""
    given = [*leaves((args, tuple(kwargs.values())))]
    tensors = [each for each in given if isinstance(each, Tensor)]
    if "out" in kwargs or any(type(each) is numbers.Int for each in given):
        return False
    if any(each.layout is not torch.strided or each.is_nested for each in tensors):
        return False
    if name in _DROPOUTS:
        return len(tensors) == 1 and tensors[0].is_floating_point()
    # A checkpoint may recompute unrecorded, and must then save the same tensors.
    if ambient.saved_tensor_hooks() is not None or ambient.any_autocast():
        return False
    dtypes = {each.dtype for each in tensors if each.is_floating_point() or each.is_complex()}
    if dtypes not in ({torch.float32}, {torch.float64}) or not tensors[0].is_floating_point():
        return False
    if tape.is_symbolic or name == "pow":  # The real call has passed, or none could fail.
        return True
    args, kwargs = substitute((args, kwargs), numbers.real, numbers.ScalarProxy)
    if name == "scaled_dot_product_attention":  # A trial must not draw.
        args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
        kwargs |= {} if len(args) > 4 else {"dropout_p": 0.0}
    with WithoutGrad():
        return all(each.numel() for each in tensors) and tried(func, *args, **kwargs) is not None

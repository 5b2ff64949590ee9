"""Rules that rewrite random operators as `philox_rand` and plain ATen calls.

A rule runs for real, so its calls are those that round alike in eager and in a fused kernel. It
gives None, before it has drawn, for what it leaves to eager: above all, what eager rejects.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato._torch.ops import assert_true
from ostinato.ir.philox import philox_rand

aten = torch.ops.aten

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
#: Nearer than this to 0 or 1, the 24 bits of a float32 would distort a probability.
COARSEST_PROBABILITY = 2.0**-12
# Up to this many outcomes, the 53 bits of a float64 favour none by more than one part in 2^21.
_MOST_SCALED = 2**32


class Stream:
    """The seed and the present offset from which the rules draw."""

    def __init__(self, seed: Tensor, offset: Tensor) -> None:
        # Not a dataclass's: the recorder would take that generated code for the user's.
        self.seed, self.offset = seed, offset

    def take(self, like: Tensor, distribution: str, dtype: torch.dtype) -> Tensor:
        """Return the next values, in the sizes and on the device of `like`."""
        values, self.offset = philox_rand(
            like.shape, self.seed, self.offset, distribution, dtype, like.device
        )
        return values


def _can_draw_for(tensor: Tensor) -> bool:
    # A subclass with its own dispatch, such as a sharded tensor, has its own idea of a draw.
    ordinary = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    strided = tensor.layout == torch.strided and not tensor.is_nested
    return ordinary and strided and not tensor.is_meta


Rule = Callable[..., Any]
#: By overload. A rule takes a `Stream`, then the operator's arguments but for `generator`.
RULES: dict[Any, Rule] = {}


def _rule(*ops: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _fills(*ops: Any, dtypes: Sequence[torch.dtype]) -> Callable[[Rule], Rule]:
    """Register a rule for an in-place operator, from a function that gives the values to store."""

    def register(values_for: Rule) -> Rule:
        def fill(stream: Stream, x: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
            if x.dtype not in dtypes or not _can_draw_for(x):
                return None
            values = values_for(stream, x, *args, **kwargs)
            return None if values is None else x.copy_(values)

        return _rule(*ops)(fill)

    return register


def _working(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def _scaled(values: Tensor, scale: Any, shift: Any) -> Tensor:
    values = values if scale == 1 else values * scale
    return values if shift == 0 else values + shift


def _require(condition: Tensor, message: str) -> None:
    """Raise eager's error. No value reaches Python, so nothing is frozen into a trace."""
    assert_true(condition.all(), message)


# In place


@_fills(aten.uniform_.default, dtypes=_FLOATS)
def uniform(stream: Stream, x: Tensor, low: float = 0, high: float = 1) -> Tensor | None:
    most = torch.finfo(x.dtype).max
    if not (-most <= low <= high <= most and high - low <= most):
        return None
    units = stream.take(x, "uniform", _working(x.dtype))
    values = _scaled(units, high - low, low).to(x.dtype)
    # Rounding may reach the upper bound, which is excluded.
    return values if values is units else values.masked_fill(values >= high, low)


@_fills(aten.normal_.default, dtypes=_FLOATS)
def normal(stream: Stream, x: Tensor, mean: float = 0, std: float = 1) -> Tensor | None:
    return _scaled(stream.take(x, "normal", _working(x.dtype)), std, mean) if std >= 0 else None


@_fills(aten.bernoulli_.float, aten.bernoulli_.Tensor, dtypes=(*_FLOATS, *_INTEGERS, torch.bool))
def bernoulli(stream: Stream, x: Tensor, p: float | Tensor = 0.5) -> Tensor | None:
    if isinstance(p, Tensor):
        if p.dtype not in _FLOATS or not _can_draw_for(p):
            return None
        _require((p >= 0) & (p <= 1), "Expected p_in >= 0 && p_in <= 1 to be true, but got false")
        chances = p.to(x.device).expand(x.shape)
        return stream.take(x, "uniform", _working(p.dtype)) < chances
    if not 0 <= p <= 1:
        return None
    fine = 0 < min(p, 1 - p) < COARSEST_PROBABILITY
    return stream.take(x, "uniform", torch.float64 if fine else torch.float32) < p


@_fills(
    aten.random_.default,
    aten.random_.to,
    getattr(aten.random_, "from"),
    dtypes=(*_FLOATS, *_INTEGERS, torch.bool),
)
def integers(stream: Stream, x: Tensor, *bounds: Any) -> Tensor | None:
    """Draw integers. The bounds are nothing, `high`, or `low` and a `high` that may be None."""
    least, most = _whole_numbers(x.dtype)
    low, high = bounds if len(bounds) == 2 else (0, bounds[0] if bounds else None)
    high = most + 1 if high is None else high
    if not least <= low < high <= most + 1:
        return None
    outcomes = high - low
    if outcomes <= _MOST_SCALED:
        scaled = stream.take(x, "uniform", torch.float64) * outcomes
        return _scaled(scaled.to(torch.int64), 1, low)
    bits = stream.take(x, "uniform", torch.int64)
    if outcomes < 2**63:
        return _scaled(bits % outcomes, 1, low)
    # Half of all int64 or more: those outside are moved inside, by a sum that wraps round.
    step = (2**63 - outcomes) % 2**64 - 2**63
    return torch.where((bits >= low) & (bits <= high - 1), bits, bits + step)


def _whole_numbers(dtype: torch.dtype) -> tuple[int, int]:
    """Return the least and the greatest of the unbroken run of integers that `dtype` holds."""
    if dtype.is_floating_point:
        most = round(2 / torch.finfo(dtype).eps)
        return -most, most
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


# Into new tensors, or those given as `out`


def _blank(size: Sequence[int], out: Tensor | None = None, **options: Any) -> Tensor:
    if out is None:
        return aten.empty.memory_format(size, **options)
    return out if tuple(out.shape) == tuple(size) else out.resize_(size)


def _blank_like(x: Tensor, out: Tensor | None = None, **options: Any) -> Tensor:
    return aten.empty_like.default(x, **options) if out is None else _blank(x.shape, out)


def _overloads(packet: Any) -> list[Any]:
    return [getattr(packet, name) for name in packet.overloads() if "names" not in name]


@_rule(*_overloads(aten.rand))
def rand(stream: Stream, size: Sequence[int], **options: Any) -> Tensor | None:
    return uniform(stream, _blank(size, **options))


@_rule(*_overloads(aten.rand_like))
def rand_like(stream: Stream, x: Tensor, **options: Any) -> Tensor | None:
    return uniform(stream, _blank_like(x, **options))


@_rule(*_overloads(aten.randn))
def randn(stream: Stream, size: Sequence[int], **options: Any) -> Tensor | None:
    return normal(stream, _blank(size, **options))


@_rule(*_overloads(aten.randn_like))
def randn_like(stream: Stream, x: Tensor, **options: Any) -> Tensor | None:
    return normal(stream, _blank_like(x, **options))


@_rule(*_overloads(aten.randint))
def randint(stream: Stream, *bounds_and_size: Any, **options: Any) -> Tensor | None:
    *bounds, size = bounds_and_size
    options = options if "out" in options else {"dtype": torch.int64, **options}
    return integers(stream, _blank(size, **options), *bounds)


@_rule(*_overloads(aten.randint_like))
def randint_like(stream: Stream, x: Tensor, *bounds: Any, **options: Any) -> Tensor | None:
    if isinstance(bounds[0], Tensor):
        if bounds[0].dim() or not bounds[0].is_cpu:
            return None
        bounds = (int(bounds[0]),)
    return integers(stream, _blank_like(x, **options), *bounds)


@_rule(aten.normal.float_float, aten.normal.float_float_out)
def normal_sized(
    stream: Stream, mean: float, std: float, size: Sequence[int], **options: Any
) -> Tensor | None:
    return normal(stream, _blank(size, **options), mean, std)


@_rule(
    *(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor),
    *(aten.normal.Tensor_float_out, aten.normal.float_Tensor_out, aten.normal.Tensor_Tensor_out),
)
def normal_around(
    stream: Stream, mean: float | Tensor, std: float | Tensor = 1, out: Tensor | None = None
) -> Tensor | None:
    tensors = [operand for operand in (mean, std) if isinstance(operand, Tensor)]
    if not all(x.dtype in _FLOATS and _can_draw_for(x) for x in tensors):
        return None
    if isinstance(std, Tensor):
        _require(std >= 0, "normal expects all elements of std >= 0.0")
    elif not std >= 0:
        return None
    size = torch.broadcast_tensors(*tensors)[0].shape
    x = _blank(size, out, dtype=tensors[0].dtype, device=tensors[0].device)
    if x.dtype not in _FLOATS:
        return None
    return x.copy_(stream.take(x, "normal", _working(x.dtype)) * std + mean)


@_rule(aten.bernoulli.default, aten.bernoulli.out)
def bernoulli_of(stream: Stream, p: Tensor, out: Tensor | None = None) -> Tensor | None:
    return bernoulli(stream, _blank_like(p, out, memory_format=torch.contiguous_format), p)


@_rule(aten.bernoulli.p)
def bernoulli_like(stream: Stream, x: Tensor, p: float) -> Tensor | None:
    return bernoulli(stream, _blank_like(x, memory_format=torch.contiguous_format), p)


@_rule(aten.native_dropout.default)
def dropout(
    stream: Stream, x: Tensor, p: float, train: bool | None
) -> tuple[Tensor, Tensor] | None:
    if train is False or x.dtype not in _FLOATS:
        return None
    kept = bernoulli(stream, _blank_like(x, dtype=torch.bool), 1 - p)
    return None if kept is None else (x * kept * (0 if p == 1 else 1 / (1 - p)), kept)

"""Our decompositions of operators that onnxscript translates wrongly, or for fixed sizes only.

Each takes every argument of its operator by position, and runs on tensors with symbolic sizes. A
branch on a size becomes a check in the model, so they compute with sizes and do not compare them.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ostinato.export.onnx.errors import Untranslatable
from ostinato.export.onnx.windows import per_axis
from ostinato.ir.graph import Node

F = TypeVar("F", bound=Callable[..., Any])


class Decomposition(NamedTuple):
    """A decomposition, and the test of whether it applies to a call."""

    function: Callable[..., Any]
    when: Callable[[Node], bool]


DECOMPOSITIONS: dict[str, Decomposition] = {}


def decomposition(names: str, when: Callable[[Node], bool] = lambda _: True) -> Callable[[F], F]:
    """Register a decomposition for every overload of the operators with these names."""

    def register(function: F) -> F:
        DECOMPOSITIONS.update(dict.fromkeys(names.split(), Decomposition(function, when)))
        return function

    return register


@decomposition("var")
def _variance(x: Tensor, dims: Any, correction: Any, keep: bool) -> Any:
    return _variance_and_mean(x, dims, correction, keep)[0]


@decomposition("var_mean")
def _variance_and_mean(x: Tensor, dims: Any, correction: Any, keep: bool) -> Any:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = wide.mean(dims, keepdim=True)
    squares = (wide - mean).abs().square().sum(dims, keep)
    count = math.prod(x.shape[dim] for dim in dims) if dims and x.dim() else x.numel()
    freedom = squares.new_full((), count) - (1 if correction is None else correction)
    return squares / freedom.clamp_min(0), mean.view(squares.shape)


@decomposition("std")
def _deviation(x: Tensor, dims: Any, correction: Any, keep: bool) -> Any:
    return _variance(x, dims, correction, keep).sqrt()


@decomposition("std_mean")
def _deviation_and_mean(x: Tensor, dims: Any, correction: Any, keep: bool) -> Any:
    variance, mean = _variance_and_mean(x, dims, correction, keep)
    return variance.sqrt(), mean


def _adaptive_windows(size: Any, count: Any) -> tuple[Tensor, Tensor]:
    """Return for each of `count` windows the positions from its start on, and its end."""
    numbers = torch.arange(count).unsqueeze(1)
    width = size // count + (1 if statically_known_true(size % count == 0) else 2)
    starts, ends = numbers * size // count, ((numbers + 1) * size + count - 1) // count
    return starts + torch.arange(width), ends


@decomposition("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_mean(x: Tensor, counts: list[Any]) -> Tensor:
    for axis, count in enumerate(counts, x.dim() - len(counts)):
        places, ends = _adaptive_windows(x.shape[axis], count)
        windows = x.movedim(axis, -1)[..., places.minimum(ends - 1)]
        totals = windows.masked_fill(places >= ends, 0).sum(-1)
        x = (totals / (ends - places[:, :1]).squeeze(1)).movedim(-1, axis)
    return x


@decomposition("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max(x: Tensor, counts: list[Any]) -> tuple[Tensor, Tensor]:
    windows = map(_adaptive_windows, x.shape[-len(counts) :], counts)
    return _largest_in(x, [places.minimum(ends - 1) for places, ends in windows])


def _needs_windows(node: Node) -> bool:
    """Return whether ONNX's own pool will not do: it gives other indices, and takes no int64."""
    return node.results[1] is not None or node.args[0].type.dtype == torch.int64


@decomposition("max_pool2d_with_indices", when=_needs_windows)
def _max_pool(
    x: Tensor, window: Any, stride: Any, padding: Any, dilation: Any, ceil: bool, rank: int = 2
) -> tuple[Tensor, Tensor]:
    """Pool by gathering each window. A tap in the padding repeats a real one."""
    options = (per_axis(each, rank) for each in (window, stride or window, padding, dilation))
    windows = []
    for size, width, step, pad, gap in zip(x.shape[-rank:], *options):
        room = size + 2 * pad - gap * (width - 1) - 1
        room = torch.sym_min(room + step - 1, size + pad - 1) if ceil else room
        starts = (torch.arange((room + step) // step) * step - pad).unsqueeze(1)
        taps = torch.arange(width).maximum(-(starts // gap)).minimum((size - 1 - starts) // gap)
        windows.append(starts + taps * gap)
    return _largest_in(x, windows)


decomposition("max_pool3d_with_indices", when=_needs_windows)(functools.partial(_max_pool, rank=3))


def _largest_in(x: Tensor, windows: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return each window's first largest element, or its last NaN, and its index in the plane.

    `windows` has for each axis a matrix with the places of one window in each row.
    """
    rank, places = len(windows), torch.zeros((), dtype=torch.int64)
    for axis, (size, rows) in enumerate(zip(x.shape[-rank:], windows)):
        shape = [1] * (2 * rank)
        shape[axis], shape[rank + axis] = rows.shape
        places = places * size + rows.view(shape)
    places = places.flatten(rank)
    elements = x.flatten(-rank)[..., places]
    last_nan = torch.where(elements.isnan(), torch.arange(places.shape[-1]), -1).amax(-1, True)
    chosen = torch.where(last_nan < 0, elements.argmax(-1, keepdim=True), last_nan)
    found = elements.gather(-1, chosen), places.expand(elements.shape).gather(-1, chosen)
    return found[0].squeeze(-1), found[1].squeeze(-1)


def _plus_product(
    multiply: Callable[..., Tensor], bias: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any
) -> Tensor:
    """Return `alpha * multiply(a, b) + beta * bias`. With a zero `beta` the bias may hold NaN."""

    def times(x: Tensor, factor: Any) -> Tensor:
        return x if type(factor) in (int, float) and factor == 1 else x * x.new_full((), factor)

    product = times(multiply(a, b), alpha)
    return product if type(beta) in (int, float, bool) and not beta else product + times(bias, beta)


_PRODUCTS: dict[str, Callable[..., Tensor]] = {
    "addmv": Tensor.mv,
    "baddbmm": Tensor.bmm,
    "addbmm": lambda a, b: a.bmm(b).sum(0, dtype=a.dtype),
    "addr": lambda a, b: a.unsqueeze(1) * b,
}
for _name, _multiply in _PRODUCTS.items():
    decomposition(_name)(functools.partial(_plus_product, _multiply))


@decomposition(
    "addmm", when=lambda node: bool(node.kwargs) or not node.result.type.dtype.is_floating_point
)
def _addmm(*args: Any) -> Tensor:
    return _plus_product(Tensor.mm, *args)


@decomposition("fmax")
def _fmax(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a > b) | b.isnan(), a, b)


@decomposition("fmin")
def _fmin(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a < b) | b.isnan(), a, b)


@decomposition("masked_select")
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


@decomposition("isin")
def _isin(x: Any, among: Any, _: bool, invert: bool) -> Tensor:
    x, among = (n if isinstance(n, Tensor) else torch.full((), n) for n in (x, among))
    found = (x.unsqueeze(-1) == among.reshape(-1)).any(-1)
    return ~found if invert else found


@decomposition("diagonal_scatter")
def _diagonal_scatter(x: Tensor, source: Tensor, offset: Any, first: int, second: int) -> Tensor:
    found = x.clone()
    found.diagonal(offset, first, second).copy_(source)
    return found


@decomposition("linalg_vector_norm")
def _norm(x: Tensor, order: Any, dims: Any, keep: bool, dtype: Any) -> Tensor:
    x = x.to(dtype or x.dtype)
    sizes = x.to(torch.promote_types(x.dtype, torch.float32)).abs()
    if abs(order) == math.inf:
        return (sizes.amax if order > 0 else sizes.amin)(dims or (), keep)
    if order == 0:
        return (sizes != 0).sum(dims, keep)
    return sizes.sum(dims, keep) if order == 1 else sizes.pow(order).sum(dims, keep).pow(1 / order)


@decomposition("randint")
def _randint(*args: Any) -> Tensor:
    at = next(at for at, arg in enumerate(args) if isinstance(arg, list))
    return _integers(args[at], *args[:at])


@decomposition("randint_like")
def _randint_like(x: Tensor, *rest: Any) -> Tensor:
    return _integers(x.shape, *(n for n in rest[:2] if type(n) in (int, torch.SymInt, Tensor)))


def _integers(shape: Any, *bounds: Any) -> Tensor:
    """Draw integers from three floats each, since ONNX Runtime's floats have only 24 bits.

    The three come from one node, since the streams of three nodes are linearly related.
    """
    low, high = bounds if len(bounds) == 2 else (0, *bounds)
    first, second, third = (torch.rand([3, *shape]) * 2**20).long().unbind()
    if high - low > 2**48:
        raise Untranslatable("ONNX cannot draw from so wide a range")
    return ((first * 2**20 + second) * 2**20 + third) % (high - low) + low


@decomposition("multinomial")
def _multinomial(weights: Tensor, count: Any, replaces: bool, _: Any) -> Tensor:
    """Sample the winners of a race in which each class takes an exponential time."""
    weights = weights.unsqueeze(-2).expand(*weights.shape[:-1], count, -1) if replaces else weights
    speeds = weights.double() / -(torch.rand(weights.shape).double() * (1 - 2**-25) + 2**-26).log()
    return speeds.argmax(-1) if replaces else speeds.topk(count).indices


@decomposition("normal")
def _normal(mean: Any, deviation: Any, *rest: Any) -> Tensor:
    shapes = [x.shape for x in (mean, deviation) if isinstance(x, Tensor)]
    return torch.randn(torch.broadcast_shapes(*shapes) if shapes else rest[0]) * deviation + mean


@decomposition("native_dropout")
def _dropout(x: Tensor, p: float, trains: bool | None) -> Any:
    if trains is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.rand(x.shape) >= p
    return x * kept * (0 if p == 1 else 1 / (1 - p)), kept


@decomposition("uniform")
def _uniform(x: Tensor, low: float, high: float, _: Any) -> Tensor:
    return torch.rand_like(x) * (high - low) + low


@decomposition("normal_functional")
def _normal_like(x: Tensor, mean: float, deviation: float, _: Any) -> Tensor:
    return torch.randn_like(x) * deviation + mean


@decomposition("bernoulli")
def _bernoulli(x: Tensor, p: Any = None, _: Any = None) -> Tensor:
    chance = p if isinstance(p, Tensor | float | int) else x
    return (torch.rand(x.shape) < chance).to(x.dtype)

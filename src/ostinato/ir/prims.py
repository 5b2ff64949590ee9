"""The primitives that rules produce and devices implement, each with its meaning in ATen.

Arguments are positional. The result's `Type` gives its dtype, sizes and layout. Primitives work on
`NATIVE_DTYPES`; all but `view` give new memory. Those that compute take no `HALF_DTYPES`, which are
only converted, moved, and added up by `scatter`.
"""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ostinato.diagnostics import Source
from ostinato.ir import philox_words
from ostinato.ir.graph import Type

#: In the text of a check on which Python branched, this comes before what Python found.
OUTCOME = ", which was "


class Exit(Exception):
    """A check failed, so this graph does not describe this call. Nothing has been changed."""

    #: The share of the run that was thrown away, and the lines of the step that failed, if known.
    progress = 1.0
    sources: tuple[Source, ...] = ()
    #: Whether that step was a factorisation or a solve, where a call of LAPACK might have gone on.
    needs_lapack = False


class Kind(enum.Enum):
    """The families of primitives that passes and the planner treat alike."""

    POINTWISE = enum.auto()
    REDUCTION = enum.auto()
    DRAW = enum.auto()
    OTHER = enum.auto()


@dataclass(frozen=True, eq=False, repr=False)
class Prim:
    """A primitive. `reference(result_type, *args)` computes its result, in any layout."""

    name: str
    kind: Kind
    reference: Callable[..., Any]

    @property
    def tags(self) -> tuple[torch.Tag, ...]:
        return (torch.Tag.nondeterministic_seeded,) if self.kind is Kind.DRAW else ()

    def __repr__(self) -> str:
        return self.name


PRIMS: dict[str, Prim] = {}


def _define(name: str, kind: Kind, reference: Callable[..., Any]) -> Prim:
    PRIMS[name] = Prim(name, kind, reference)
    return PRIMS[name]


def _prim(kind: Kind = Kind.OTHER) -> Callable[[Callable[..., Any]], Prim]:
    return lambda reference: _define(reference.__name__, kind, reference)


def _pointwise(name: str, function: Callable[..., Tensor]) -> Prim:
    """Define a primitive whose operands broadcast and share a dtype, which constants also take."""

    def reference(result: Type, *args: Any) -> Tensor:
        dtype = next((a.dtype for a in args if isinstance(a, Tensor)), result.dtype)
        return function(*(_as_tensor(a, dtype, result.device) for a in args))

    return _define(name, Kind.POINTWISE, reference)


def _as_tensor(arg: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return arg if isinstance(arg, Tensor) else torch.tensor(arg, dtype=dtype, device=device)


neg = _pointwise("neg", torch.neg)
absolute = _pointwise("abs", torch.abs)
sqrt = _pointwise("sqrt", torch.sqrt)
exp = _pointwise("exp", torch.exp)
expm1 = _pointwise("expm1", torch.expm1)
log = _pointwise("log", torch.log)
log1p = _pointwise("log1p", torch.log1p)
tanh = _pointwise("tanh", torch.tanh)
sigmoid = _pointwise("sigmoid", torch.sigmoid)
erf = _pointwise("erf", torch.erf)
sin = _pointwise("sin", torch.sin)
cos = _pointwise("cos", torch.cos)
floor = _pointwise("floor", torch.floor)
ceil = _pointwise("ceil", torch.ceil)
trunc = _pointwise("trunc", torch.trunc)
nearest = _pointwise("round", torch.round)  # ties to even
invert = _pointwise("not", torch.bitwise_not)

add = _pointwise("add", torch.add)
sub = _pointwise("sub", torch.sub)
mul = _pointwise("mul", torch.mul)
div = _pointwise("div", torch.div)  # floats only
power = _pointwise("pow", torch.pow)  # floats only
atan2 = _pointwise("atan2", torch.atan2)
maximum = _pointwise("maximum", torch.maximum)  # NaN wins
minimum = _pointwise("minimum", torch.minimum)
both = _pointwise("and", torch.bitwise_and)
either = _pointwise("or", torch.bitwise_or)
differ = _pointwise("xor", torch.bitwise_xor)
# A count that is negative, or the width or more, shifts every bit out.
shift_left = _pointwise("shl", torch.bitwise_left_shift)
shift_right = _pointwise("shr", torch.bitwise_right_shift)
eq = _pointwise("eq", torch.eq)
ne = _pointwise("ne", torch.ne)
lt = _pointwise("lt", torch.lt)
le = _pointwise("le", torch.le)

# Python's `//` and `%` on integers. They never trap: a zero divisor counts as 1, and whoever emits
# one also emits the `check` that eager's error needs.
floordiv = _pointwise("floordiv", lambda a, b: torch.floor_divide(a, b + (b == 0)))
mod = _pointwise("mod", lambda a, b: torch.remainder(a, b + (b == 0)))


@_prim(Kind.POINTWISE)
def where(result: Type, condition: Tensor, yes: Any, no: Any) -> Tensor:
    yes, no = (_as_tensor(a, result.dtype, result.device) for a in (yes, no))
    return torch.where(condition, yes, no)


@_prim(Kind.POINTWISE)
def convert(result: Type, x: Any) -> Tensor:
    """Return `x` in the result's dtype, sizes and layout. This is cast, copy, fill and item."""
    return _as_tensor(x, result.dtype, result.device).to(result.dtype)


@_prim(Kind.POINTWISE)
def iota(result: Type, dim: int) -> Tensor:
    """Return each element's int64 index along `dim`."""
    line = torch.arange(result.sizes[dim], device=result.device)
    return line.view([-1 if d == dim else 1 for d in range(len(result.sizes))])


# `(seed, offset, index)`, all int64: the element at `offset + index` in the stream of `seed`.
philox = _define("philox", Kind.POINTWISE, philox_words.uniform)  # floats in [0, 1), or any int64
philox_normal = _define("philox_normal", Kind.POINTWISE, philox_words.normal)


def _reduction(name: str, function: Callable[..., Tensor]) -> Prim:
    """Define a primitive `(x, dims)` that reduces one or more dimensions to size 1."""
    return _define(name, Kind.REDUCTION, lambda _, x, dims: function(x, dims, keepdim=True))


total = _reduction("sum", torch.sum)  # in the operand's dtype, which is not bool
amax = _reduction("amax", torch.amax)  # NaN wins; on bool this is `any`
amin = _reduction("amin", torch.amin)
# Over one dimension: the first NaN, else the first extreme.
argmax = _reduction("argmax", lambda x, dims, keepdim: torch.argmax(x, dims[0], keepdim))
argmin = _reduction("argmin", lambda x, dims, keepdim: torch.argmin(x, dims[0], keepdim))


@_prim()
def view(result: Type, base: Tensor, offset: int) -> Tensor:
    """View `base`, which is no view itself, from `offset`. It keeps the dtype, native or not."""
    return base.as_strided(result.sizes, result.strides, base.storage_offset() + offset)


@_prim()
def constant(result: Type, literal: Tensor) -> Tensor:
    """Return a tensor that the graph holds, of any dtype. Each run sees it as recorded."""
    return literal


@_prim()
def as_pairs(result: Type, z: Tensor) -> Tensor:
    """Return a complex tensor as real pairs. It and `as_complex` alone take complex dtypes."""
    return torch.view_as_real(z)


@_prim()
def as_complex(result: Type, pairs: Tensor) -> Tensor:
    return torch.complex(*pairs.unbind(-1))


@_prim()
def cat(result: Type, pieces: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat(list(pieces), dim)


@_prim()
def matmul(result: Type, a: Tensor, b: Tensor) -> Tensor:
    """Multiply `[*batch, m, k]` by `[*batch, k, n]`: floats with any strides, zero included."""
    return torch.matmul(a, b)


Terms = Sequence[tuple[Tensor, int, int]]


def _addresses(sizes: Sequence[int], strides: Sequence[int], offset: int, terms: Terms) -> Tensor:
    found = torch.full(tuple(sizes), offset)
    for dim, (size, stride) in enumerate(zip(sizes, strides)):
        found += (torch.arange(size) * stride).view(size, *[1] * (len(sizes) - dim - 1))
    for index, step, limit in terms:
        if found.numel() and not ((index >= 0) & (index < limit)).all():
            raise Exit("an index is out of range")
        found += index * step
    return found


@_prim()
def gather(result: Type, base: Tensor, strides: Sequence[int], offset: int, terms: Terms) -> Tensor:
    """Read `base`'s memory at strided addresses that have run-time terms added.

    Element `p` of the result lies at `offset + p . strides + sum(index[p] * step)`, over each
    `(index, step, limit)` of `terms`. Indices are int64 and broadcast to the result. The run exits
    unless `0 <= index < limit`. `base` is no view.
    """
    memory = base.as_strided((Type.of(base).extent,), (1,))
    return memory[_addresses(result.sizes, strides, offset, terms)]


@_prim()
def scatter(
    result: Type,
    base: Tensor,
    source: Tensor,
    strides: Sequence[int],
    offset: int,
    terms: Terms,
    combine: str | None,
) -> Tensor:
    """Return a copy of `base` with each element of `source` stored at its address.

    Addresses are as in `gather`, over the sizes of `source`. Where several elements are stored at
    one address, the last in row-major order stays. With no terms this is a write through a view.
    If `combine` names a primitive, that takes in each element, with what the address holds.
    """
    memory = base.as_strided((result.extent,), (1,)).clone()
    addresses = _addresses(source.shape, strides, offset, terms).flatten()
    if combine == "add":
        memory.index_add_(0, addresses, source.flatten())
    elif combine:
        reduce = {"mul": "prod", "maximum": "amax", "minimum": "amin"}[combine]
        memory.scatter_reduce_(0, addresses, source.flatten(), reduce)
    else:
        memory.scatter_(0, addresses, source.flatten())
    return memory.as_strided(result.sizes, result.strides)


@_prim()
def check(result: None, condition: Tensor, what: str) -> None:
    """Exit unless every element of `condition` is true. No pass drops a check."""
    if not condition.all():
        raise Exit(what)


# Draws fill a dense float result from the default generator, exactly as eager's kernels do.


@_prim(Kind.DRAW)
def uniform(result: Type, low: float, high: float) -> Tensor:
    return result.empty().uniform_(low, high)


@_prim(Kind.DRAW)
def normal(result: Type, mean: float, std: float) -> Tensor:
    return result.empty().normal_(mean, std)


@_prim(Kind.DRAW)
def bernoulli(result: Type, p: float) -> Tensor:
    return result.empty().bernoulli_(p)


POINTWISE = frozenset(prim for prim in PRIMS.values() if prim.kind is Kind.POINTWISE)
DRAWS = frozenset(prim for prim in PRIMS.values() if prim.kind is Kind.DRAW)

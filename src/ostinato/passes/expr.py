"""`Expr` and its functions, with which a rule reads like its mathematics."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import torch

from ostinato._torch.ambient import default_dtype
from ostinato.ir import prims
from ostinato.ir.graph import (
    CPU,
    HALF_DTYPES,
    INTEGER_DTYPES,
    NATIVE_DTYPES,
    NUMBER_DTYPES,
    Node,
    Type,
    Value,
    shared_type,
)
from ostinato.ir.polynomial import VARYING
from ostinato.ir.prims import Prim
from ostinato.ir.sizes import Size, contiguous_strides
from ostinato.ir.windows import summed_first
from ostinato.passes.layout import broadcast, covers_root, is_contiguous, type_like, unexpanded
from ostinato.passes.simplify import Constant, Simplifier, as_constant, fits

Operand: TypeAlias = "Expr | Constant"
Dims: TypeAlias = int | Sequence[int] | None

_SCALARS = NUMBER_DTYPES | VARYING
_COMPARISONS = frozenset({prims.eq, prims.ne, prims.lt, prims.le})
# These give one of their operands, or its negation, and so a float32 that needs no rounding.
_SELECTIONS = frozenset({prims.maximum, prims.minimum, prims.neg, prims.absolute})
# Eager wraps a number that these cannot hold, or makes it infinite, or raises, by the operator.
_NARROW = (INTEGER_DTYPES - {torch.int64}) | {torch.float16}
_ON_BOOLS = {
    prims.add: prims.either,
    prims.maximum: prims.either,
    prims.mul: prims.both,
    prims.minimum: prims.both,
}


class Decline(Exception):
    """Raised by a rule that does not cover a call, which therefore stays an ATen call."""


@dataclass(slots=True)
class Site:
    """Where rules emit, and the recorded types of the results that the current rule must give.

    With `at_any_cost`, rules apply even where ATen's kernel would be faster.
    """

    builder: Simplifier
    at_any_cost: bool
    results: Sequence[Type | None] = ()


SITE: ContextVar[Site] = ContextVar("site")


def require(condition: object) -> None:
    """Decline unless `condition` holds."""
    if not condition:
        raise Decline


def worthwhile(condition: object) -> None:
    """Decline where the rule would be right, but slower than ATen's kernel."""
    require(SITE.get().at_any_cost or condition)


def is_at_most(size: Size, most: int) -> bool:
    """Return whether a size is fixed and at most `most`. A symbolic one may grow without bound."""
    return type(size) is int and size <= most


def result(index: int = 0) -> Type:
    """Return the recorded type of a result of the call that is being decomposed."""
    found = SITE.get().results[index]
    assert found is not None
    return found


def emit(op: Prim, args: tuple[Any, ...], type_: Type) -> "Expr":
    """Add a primitive to the current graph, with no promotion or broadcasting."""
    return Expr(SITE.get().builder.emit(op, args, type_))


def call(op: Any, args: Sequence[Any], types: Sequence[Type]) -> list["Expr"]:
    """Emit a call, for the planner to take whole or for ATen to run."""
    builder, operands = SITE.get().builder, [x.value if isinstance(x, Expr) else x for x in args]
    node = Node(op, tuple(operands), tuple(map(Value, types)), source=builder.source)
    return [Expr(value) for value in builder.call(node) if value]


def _function(op: Prim) -> Callable[..., "Expr"]:
    return lambda *operands: apply(op, *operands)


def _reflected(op: Prim) -> Callable[["Expr", Operand], "Expr"]:
    return lambda a, b: apply(op, b, a)


class Expr:
    """A tensor or a run-time number, with Python's operators. Branching on one declines.

    On 16-bit floats, each operation computes in float32 and rounds its result.
    """

    __slots__ = ("dtype", "sizes", "value")

    def __init__(self, value: Value) -> None:
        self.value = value
        self.dtype = value.type.dtype
        self.sizes: tuple[Size, ...] = value.type.sizes

    __add__, __radd__ = _function(prims.add), _reflected(prims.add)
    __sub__, __rsub__ = _function(prims.sub), _reflected(prims.sub)
    __mul__, __rmul__ = _function(prims.mul), _reflected(prims.mul)
    __truediv__, __rtruediv__ = _function(prims.div), _reflected(prims.div)
    __and__, __rand__ = _function(prims.both), _reflected(prims.both)
    __or__, __ror__ = _function(prims.either), _reflected(prims.either)
    __xor__ = _function(prims.differ)
    __lt__, __gt__ = _function(prims.lt), _reflected(prims.lt)
    __le__, __ge__ = _function(prims.le), _reflected(prims.le)
    __eq__, __ne__ = _function(prims.eq), _function(prims.ne)  # type: ignore[assignment]
    __neg__, __abs__ = _function(prims.neg), _function(prims.absolute)
    __invert__ = _function(prims.invert)

    def _unknown(self, *_: object) -> NoReturn:
        raise Decline

    __bool__ = __index__ = __float__ = __hash__ = __mod__ = _unknown

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def strides(self) -> tuple[Size, ...]:
        return self.value.type.strides

    @property
    def numel(self) -> Size:
        return math.prod(self.sizes)

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    def to(self, dtype: torch.dtype) -> "Expr":
        """Convert to a tensor of `dtype`, even if this is a number."""
        if dtype == self.dtype and not self.value.type.number:
            return self
        require(dtype in NATIVE_DTYPES)
        return self.laid_out(type_like(dtype, self.sizes, self.strides))

    def widened(self) -> "Expr":
        """Return 16-bit floats in float32. A tensor's transposes and expansions share one copy."""
        if self.dtype not in HALF_DTYPES:
            return self
        distinct, whole = unexpanded(self.value.type), self.value.root.type
        if not (
            whole.is_dense and covers_root(Value(distinct, self.value.root, self.value.offset))
        ):
            return self.view(distinct.sizes, distinct.strides).to(torch.float32).expand(self.sizes)
        copy = Expr(self.value.root).laid_out(Type(torch.float32, whole.sizes, whole.strides))
        return copy.view(self.sizes, self.strides)

    def laid_out(self, type_: Type) -> "Expr":
        """Convert to exactly this type, with a copy only if one is needed."""
        return Expr(SITE.get().builder.conform(self.value, type_))

    def contiguous(self) -> "Expr":
        return self.laid_out(Type.contiguous(self.dtype, self.sizes))

    def axis(self, dim: int) -> int:
        """Return `dim` counted from the front. A scalar has one dimension, as in ATen."""
        return dim % max(self.rank, 1)

    def axes(self, dims: Dims) -> tuple[int, ...]:
        """Return the dimensions that a reduction names. Naming none means all."""
        named = dims if isinstance(dims, Sequence) else () if dims is None else (dims,)
        if not named or not self.rank:
            return tuple(range(self.rank))
        return tuple(sorted(self.axis(dim) for dim in named))

    def count(self, dims: Dims) -> Size:
        """Return how many elements a reduction over `dims` combines."""
        return math.prod(self.sizes[dim] for dim in self.axes(dims))

    def view(self, sizes: Iterable[Size], strides: Iterable[Size], offset: Size = 0) -> "Expr":
        sizes = tuple(sizes)
        require(Expr not in map(type, (*sizes, offset)))
        type_ = shared_type(self.dtype, sizes, tuple(strides), CPU)
        return Expr(SITE.get().builder.view(self.value, type_, offset))

    def permute(self, order: Sequence[int]) -> "Expr":
        return self.view([self.sizes[d] for d in order], [self.strides[d] for d in order])

    @property
    def transposed(self) -> "Expr":
        return self.permute([*range(self.rank - 2), -1, -2])

    def expand(self, sizes: Sequence[Size]) -> "Expr":
        kept = [0 if size == 1 else stride for size, stride in zip(self.sizes, self.strides)]
        same = tuple(sizes) == self.sizes
        return self if same else self.view(sizes, [0] * (len(sizes) - self.rank) + kept)

    def unsqueeze(self, dim: int) -> "Expr":
        dim %= self.rank + 1
        return self.reshape((*self.sizes[:dim], 1, *self.sizes[dim:]))

    def squeeze(self, dims: Sequence[int]) -> "Expr":
        return self.permute([dim for dim in range(self.rank) if dim not in dims])

    def narrow(self, dim: int, start: Size, length: Size) -> "Expr":
        sizes = replaced(self.sizes, dim, length)
        return self.view(sizes, self.strides, start * self.strides[dim])

    def reshape(self, sizes: Sequence[Size]) -> "Expr":
        """Reshape as a view if this is contiguous or only sizes of 1 change, else as a copy."""
        if tuple(sizes) == self.sizes:
            return self
        strides = contiguous_strides(sizes)
        long = [dim for dim, size in enumerate(self.sizes) if size != 1]
        old, new = [self.sizes[dim] for dim in long], [size for size in sizes if size != 1]
        if is_contiguous(self.value.type) or old != new:
            return self.contiguous().view(sizes, strides)
        kept = (self.strides[dim] for dim in long)
        return self.view(sizes, [1 if size == 1 else next(kept) for size in sizes])

    def along(self, dim: int, rank: int) -> "Expr":
        """Reshape a vector to broadcast along dimension `dim` of a tensor of this rank."""
        return self.reshape((self.numel, *[1] * (rank - dim - 1)))

    def reduce(self, op: Prim, dims: Dims = None, keepdim: bool = True) -> "Expr":
        if self.dtype in HALF_DTYPES:
            return _rounded(self.widened().reduce(op, dims, keepdim), self.dtype)
        axes = self.axes(dims)
        dtype = torch.int64 if op in (prims.argmax, prims.argmin) else self.dtype
        sizes = tuple(1 if dim in axes else size for dim, size in enumerate(self.sizes))
        long = tuple(dim for dim in axes if self.sizes[dim] != 1)
        if long:
            type_ = type_like(dtype, sizes, self.strides)
            found = emit(op, (self.value, long), type_)
        else:
            found = full(sizes, 0, dtype) if op in (prims.argmax, prims.argmin) else self
        return found if keepdim else found.squeeze(axes)

    def sum(self, dims: Dims = None, keepdim: bool = True) -> "Expr":
        summable = self if self.is_float else self.to(torch.int64)
        if self.is_float and self.count(dims) == 1:
            summable += 0  # A sum starts from zero, and so is never -0.0.
        first = summed_first(summable.value.type, self.axes(dims))
        if first and self.dtype not in HALF_DTYPES:  # which would round twice
            summable = summable.reduce(prims.total, first, True)
        return summable.reduce(prims.total, dims, keepdim)

    def mean(self, dims: Dims = None, keepdim: bool = True) -> "Expr":
        found = self.widened().sum(dims, keepdim) / self.count(dims)
        return found.to(self.dtype) if self.dtype in HALF_DTYPES else found

    def centre(self, dims: Dims = None) -> "Expr":
        """Return the mean, for subtracting: for equal elements it is exactly their value."""
        if self.dtype == torch.float32:
            return self.to(torch.float64).mean(dims).to(self.dtype)
        share = 1 / self.count(dims)
        rough = (self * share).sum(dims)
        error = (self - rough).mean(dims)
        return where(abs(error) < math.inf, rough + error, rough)

    def amax(self, dims: Dims = None, keepdim: bool = True) -> "Expr":
        return self.reduce(prims.amax, dims, keepdim)

    def amin(self, dims: Dims = None, keepdim: bool = True) -> "Expr":
        return self.reduce(prims.amin, dims, keepdim)


def replaced(items: Sequence[Size], index: int, item: Size) -> tuple[Size, ...]:
    return (*items[:index], item, *items[index + 1 :])


def default_float() -> torch.dtype:
    """Return the dtype that integers take in floating-point arithmetic."""
    recorded = result().dtype
    return recorded if recorded.is_floating_point else default_dtype()


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def common_dtype(operands: Sequence[Operand]) -> torch.dtype:
    """Promote as eager does: 0-dim tensors, then numbers, count only if of a higher category."""
    return _only_float(operands) or _promoted(operands)


def _only_float(operands: Sequence[Operand]) -> torch.dtype | None:
    """Return the dtype of the tensors among the operands, if all have the same one of floats."""
    found = None
    for operand in operands:
        if not isinstance(operand, Expr):
            if type(operand) not in _SCALARS:
                return None
        elif not operand.value.type.number:
            if found is not None and found is not operand.dtype:
                return None
            found = operand.dtype
    return found if found is torch.float32 or found is torch.float64 else None


def _promoted(operands: Sequence[Operand]) -> torch.dtype:
    ranked = []
    for operand in operands:
        if isinstance(operand, Expr):
            dtype = operand.dtype
            weight = 2 if operand.sizes else int(not operand.value.type.number)
        else:
            require(type(operand) in _SCALARS)
            dtype, weight = _SCALARS[type(operand)], 0
        ranked.append(((_category(dtype), weight), dtype))
    highest = max(rank for rank, _ in ranked)
    dtype = functools.reduce(torch.promote_types, [d for rank, d in ranked if rank == highest])
    return default_float() if highest[1] == 0 and dtype.is_floating_point else dtype


def cast(operand: Operand, dtype: torch.dtype) -> Operand:
    """Convert an operand. A number that a narrow dtype cannot hold leaves the call to eager."""
    if dtype in _NARROW and type(operand) in VARYING:
        return stored(full((), operand, VARYING[type(operand)]), dtype)
    if isinstance(operand, Expr):
        if dtype in _NARROW and operand.value.type.number:
            _check_fits(operand, dtype)
        return operand.to(dtype)
    require(type(operand) in _SCALARS)
    require(dtype not in INTEGER_DTYPES or type(operand) in VARYING or fits(operand, dtype))
    return as_constant(operand, dtype)


def stored(scalar: Operand, dtype: torch.dtype) -> Operand:
    """Cast a scalar to an element of `dtype`. Exit where eager raises because it does not fit."""
    if isinstance(scalar, Expr) and dtype not in (scalar.dtype, torch.bool):
        if scalar.is_float or dtype in _NARROW:
            _check_fits(scalar, dtype)
    return cast(scalar, dtype)


def _check_fits(scalar: Expr, dtype: torch.dtype) -> None:
    x = scalar.to(torch.float64)
    if dtype.is_floating_point:
        holds = ~(abs(x) > torch.finfo(dtype).max) | (abs(x) == math.inf)
    else:
        holds = (x >= torch.iinfo(dtype).min) & (x <= min(torch.iinfo(dtype).max, 2**63 - 1024))
    check(holds, f"a number does not fit in {dtype}")


def _argument(operand: Operand, dtype: torch.dtype) -> Value | Constant:
    if isinstance(operand, Expr) and operand.dtype is dtype and not operand.value.type.number:
        return operand.value
    found = cast(operand, dtype)
    return found.value if isinstance(found, Expr) else found


def _in_float32(operands: Sequence[Operand], dtype: torch.dtype) -> list[Expr]:
    """Return the operands rounded to a dtype of 16-bit floats, and then widened."""
    rounded = (cast(operand, dtype) for operand in operands)
    return [(x if isinstance(x, Expr) else full((), x, dtype)).widened() for x in rounded]


def _rounded(wide: Expr, dtype: torch.dtype, is_exact: bool = False) -> Expr:
    """Return a result in a dtype of 16-bit floats, unless it is of indices or bools."""
    found = wide.to(dtype) if wide.is_float else wide
    if is_exact:
        SITE.get().builder.widenings[found.value] = wide.value
    return found


def _pointwise_type(dtype: torch.dtype, operands: Iterable[Operand]) -> Type:
    """Return a type that is laid out like the first operand of full size, as in eager."""
    types = [operand.value.type for operand in operands if isinstance(operand, Expr)]
    is_uniform = types and len(types) < 3 and types[0].sizes == types[-1].sizes
    sizes = types[0].sizes if is_uniform else broadcast([type_.sizes for type_ in types])
    for type_ in types:
        if type_.sizes == sizes and 0 not in type_.strides:
            return type_like(dtype, sizes, type_.strides)
    return Type.contiguous(dtype, sizes)


def apply(op: Prim, *operands: Operand) -> Expr:
    """Apply a pointwise primitive, with eager's promotion and broadcasting."""
    dtype = common_dtype(operands)
    if dtype in HALF_DTYPES:
        return _rounded(apply(op, *_in_float32(operands, dtype)), dtype, op in _SELECTIONS)
    if dtype == torch.bool:
        op = _ON_BOOLS.get(op, op)
        dtype = torch.int64 if op in (prims.lt, prims.le) else dtype
    require(dtype in NATIVE_DTYPES and (dtype.is_floating_point or op is not prims.div))
    if Expr not in map(type, operands):
        operands = (full((), operands[0], dtype), *operands[1:])
    args = tuple([_argument(operand, dtype) for operand in operands])
    type_ = _pointwise_type(torch.bool if op in _COMPARISONS else dtype, operands)
    return Expr(SITE.get().builder.emit(op, args, type_))


def where(condition: "Expr | bool", yes: Operand, no: Operand) -> Expr:
    dtype = common_dtype((yes, no))
    if dtype in HALF_DTYPES:
        return _rounded(where(condition, *_in_float32((yes, no), dtype)), dtype, is_exact=True)
    require(dtype in NATIVE_DTYPES)
    args = (_argument(condition, torch.bool), _argument(yes, dtype), _argument(no, dtype))
    return emit(prims.where, args, _pointwise_type(dtype, (condition, yes, no)))


def full(sizes: Sequence[Size], fill: Operand, dtype: torch.dtype) -> Expr:
    return filled(Type.contiguous(dtype, sizes), fill)


def filled(type_: Type, fill: Operand) -> Expr:
    """Return a tensor of this type that holds `fill`, cast and broadcast."""
    if isinstance(fill, Expr):
        return fill.laid_out(type_)
    require(type(fill) in _SCALARS)
    return emit(prims.convert, (fill,), type_)


def concatenate(pieces: Sequence[Expr], dim: int) -> Expr:
    """Concatenate `pieces` along `dim`, into a tensor that is laid out like the first."""
    first = pieces[0]
    sizes = replaced(first.sizes, dim, sum(piece.sizes[dim] for piece in pieces))
    type_ = type_like(first.dtype, sizes, first.strides)
    return emit(prims.cat, (tuple(piece.value for piece in pieces), dim), type_)


def iota(size: Size, dim: int = 0, rank: int = 1) -> Expr:
    """Return 0, 1, 2... along dimension `dim` of a tensor of this rank."""
    if size == 1:
        return full((1,) * (rank - dim), 0, torch.int64)
    return emit(prims.iota, (0,), Type.contiguous(torch.int64, (size, *[1] * (rank - dim - 1))))


def check(condition: "Expr | bool", what: str) -> None:
    """Exit at run time unless `condition` holds, or decline now if it is already false."""
    if isinstance(condition, Expr):
        SITE.get().builder.check(condition.value, what)
    else:
        require(condition)


sqrt, exp, expm1 = _function(prims.sqrt), _function(prims.exp), _function(prims.expm1)
log, log1p, erf = _function(prims.log), _function(prims.log1p), _function(prims.erf)
tanh, sigmoid = _function(prims.tanh), _function(prims.sigmoid)
sin, cos, power = _function(prims.sin), _function(prims.cos), _function(prims.power)
floor, trunc = _function(prims.floor), _function(prims.trunc)
maximum, minimum = _function(prims.maximum), _function(prims.minimum)
floordiv, mod = _function(prims.floordiv), _function(prims.mod)

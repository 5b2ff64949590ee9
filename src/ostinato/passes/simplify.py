"""Rewrites each primitive as it is emitted, using only identities that hold bit for bit."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ostinato.ir import prims
from ostinato.ir.graph import HALF_DTYPES, INTEGER_DTYPES, NATIVE_DTYPES, NUMBER_DTYPES, Type, Value
from ostinato.ir.polynomial import VARYING
from ostinato.ir.prims import Prim
from ostinato.passes.builder import Builder
from ostinato.passes.calls import Routine
from ostinato.passes.layout import broadcast, covers_root, same_places, strides_like, unexpanded

Constant = float | int | bool


def _is_zero(constant: Constant, sign: float) -> bool:
    """Return whether `constant` is zero, and of this sign if it is a float."""
    return constant == 0 and (type(constant) is not float or math.copysign(1, constant) == sign)


# `op(x, constant)` is `x`. Adding a positive zero is not: it changes a negative zero.
_NEUTRAL: dict[Prim, Callable[[Constant], bool]] = {
    prims.add: lambda c: _is_zero(c, -1),
    prims.sub: lambda c: _is_zero(c, 1),
    prims.mul: lambda c: c == 1,
    prims.div: lambda c: c == 1,
    prims.floordiv: lambda c: c == 1,
    prims.both: lambda c: c is True,
    prims.either: lambda c: c == 0,
}
_COMMUTATIVE = frozenset({prims.add, prims.mul, prims.both, prims.either})
_VARYING = frozenset(VARYING)
_INVOLUTIONS = frozenset({prims.neg, prims.invert})


def as_constant(constant: Constant, dtype: torch.dtype) -> Constant:
    """Convert `constant` to the kind of Python number that elements of `dtype` are."""
    if type(constant) in VARYING:
        return constant
    if dtype in HALF_DTYPES:
        return torch.tensor(float(constant), dtype=dtype, device="cpu").item()
    if dtype.is_floating_point:
        return float(constant)
    return bool(constant) if dtype == torch.bool else int(constant)


def fits(constant: Constant, dtype: torch.dtype) -> bool:
    """Return whether `constant` lies in the range of a dtype of integers."""
    limits = torch.iinfo(dtype)
    return limits.min <= constant <= limits.max


class Simplifier(Builder):
    """A builder that folds constants and sees through copies.

    A splat, whose elements are all one constant, is a `convert` of that constant. Pointwise nodes
    take the constant itself, so a splat has memory only if something else reads it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.splats: dict[Value, Constant] = {}
        #: For 16-bit floats that were made without rounding, the float32 that they came from.
        self.widenings: dict[Value, Value] = {}
        self._originals: dict[Value, Value] = {}

    def splat(self, constant: Constant, type_: Type) -> Value:
        constant = as_constant(constant, type_.dtype)
        value = super().emit(prims.convert, (constant,), type_)
        self.splats[value] = constant
        return value

    def emit(self, op: Prim | Routine, args: tuple[Any, ...], type_: Type) -> Value:
        if op in prims.POINTWISE:
            if not _VARYING.isdisjoint(map(type, args)):
                args = self._with_numbers(op, args, type_)
            if op is prims.convert:
                return self._convert(args[0], type_)
            if op is not prims.iota:
                return self._pointwise(op, args, type_)
        if op is prims.cat:
            return self._cat(args[0], args[1], type_)
        if op is prims.constant and type_.numel == 1 and type_.dtype in NATIVE_DTYPES:
            if type_.device.type == "cpu":
                return self.splat(args[0].item(), type_)
        if op in (prims.amax, prims.amin) and args[0].root in self.splats:
            return self.splat(self.splats[args[0].root], type_)
        return super().emit(op, args, type_)

    def check(self, condition: Value, what: str) -> None:
        while simpler := self._simpler_condition(condition):
            condition = simpler
        if self.splats.get(condition.root) is not True:
            super().check(condition, what)

    def _simpler_condition(self, condition: Value) -> Value | None:
        """Return a simpler value that is all true exactly when `condition` is, if there is one."""
        node = self.definitions.get(condition)
        if node is None:
            return None
        if node.op is prims.view:
            return node.args[0] if covers_root(condition) else None
        is_true = node.op is prims.eq and node.args[1] is True
        if is_true and node.args[0].type.dtype == torch.bool:
            return node.args[0]
        return node.args[0] if node.op is prims.amin else self._originals.get(condition)

    def own(self, value: Value) -> Value:
        if value.base is None or value.base in self.splats:
            return super().own(value)
        return super().emit(prims.convert, (value,), value.type)

    def _with_numbers(self, op: Any, args: tuple[Any, ...], type_: Type) -> tuple[Any, ...]:
        """Replace each symbolic number by a read from the table that every call is given."""
        operands = args[1:] if op is prims.where else args
        dtype = next((arg.type.dtype for arg in operands if isinstance(arg, Value)), type_.dtype)

        def number(size: Any) -> Value:
            own = VARYING[type(size)]
            table, place = size.domain.number(size, own)
            return self._convert(self.view(table, Type(own), place), Type(dtype))

        return tuple([number(arg) if type(arg) in VARYING else arg for arg in args])

    def _cat(self, pieces: Sequence[Value], dim: int, type_: Type) -> Value:
        """Concatenate, as a view if the pieces already lie side by side."""
        first = pieces[0]
        if len(pieces) == 1:
            return self.conform(first, type_)
        step, rest = divmod(pieces[1].offset - first.offset, first.type.sizes[dim])
        strides = (*first.type.strides[:dim], step, *first.type.strides[dim + 1 :])
        offset = first.offset
        for piece in pieces:
            place = Type(type_.dtype, piece.type.sizes, strides)
            in_line = piece.offset == offset and same_places(piece.type, place)
            if rest or step < 0 or piece.root is not first.root or not in_line:
                return super().emit(prims.cat, (pieces, dim), type_)
            offset += step * piece.type.sizes[dim]
        return self.conform(self.view(first, Type(type_.dtype, type_.sizes, strides)), type_)

    def _convert(self, operand: Value | Constant, type_: Type) -> Value:
        if not isinstance(operand, Value):
            if type_.dtype in INTEGER_DTYPES and not fits(operand, type_.dtype):  # as C casts it
                return self._fold(prims.convert, (operand,), NUMBER_DTYPES[type(operand)], type_)
            return self.splat(operand, type_)
        own = operand.type
        if operand.root in self.splats:
            constant = self.splats[operand.root]
            if own.dtype == type_.dtype:
                return self.splat(constant, type_)
            return self._fold(prims.convert, (constant,), own.dtype, type_)
        operand = self._originals.get(operand, operand)
        if type_.dtype == torch.float32 and operand in self.widenings:
            return self._convert(self.widenings[operand], type_)
        if operand.type == type_ and operand.base is None:
            return operand
        value = super().emit(prims.convert, (operand,), type_)
        if own.dtype == type_.dtype:
            self._originals[value] = operand
        return value

    def _pointwise(self, op: Any, args: tuple[Any, ...], type_: Type) -> Value:
        operands, constants = [], []
        for arg in args:
            if type(arg) is not Value:
                constants.append(arg)
            elif (arg.base or arg) in self.splats:
                constants.append(arg := self.splats[arg.base or arg])
            else:  # See through a copy, and leave broadcasting to the node.
                arg = self._originals.get(arg, arg)
                if 0 in arg.type.strides:
                    arg = self.view(arg, unexpanded(arg.type))
            operands.append(arg)
        if op is prims.where:
            condition, yes, no = operands
            if not isinstance(condition, Value):
                return self._same(yes if condition else no, type_)
            return self._compute(op, operands, type_)
        if len(constants) == len(operands):
            dtype = next((arg.type.dtype for arg in args if isinstance(arg, Value)), type_.dtype)
            return self._fold(op, tuple(operands), dtype, type_)
        if constants and op in _COMMUTATIVE and not isinstance(operands[0], Value):
            operands.reverse()
        if constants and op in _NEUTRAL and isinstance(operands[0], Value):
            constant = as_constant(constants[0], type_.dtype)
            if _NEUTRAL[op](constant):
                return self._same(operands[0], type_)
            if op is prims.div and _has_exact_reciprocal(constant):
                return self._compute(prims.mul, [operands[0], 1 / constant], type_)
        if op in _INVOLUTIONS:
            inner = self.definitions.get(operands[0])
            if inner and inner.op is op:
                return self._same(inner.args[0], type_)
        return self._compute(op, operands, type_)

    def _compute(self, op: Prim, operands: list[Any], type_: Type) -> Value:
        """Emit a pointwise node that computes each distinct element once, before any broadcast."""
        for x in operands:
            if type(x) is Value and x.type.sizes == type_.sizes:
                return Builder.emit(self, op, tuple(operands), type_)
        sizes = broadcast([x.type.sizes for x in operands if type(x) is Value])
        if sizes == type_.sizes or math.prod(sizes) == type_.numel:
            return super().emit(op, tuple(operands), type_)
        strides = strides_like(sizes, type_.strides[len(type_.sizes) - len(sizes) :])
        small = super().emit(op, tuple(operands), Type(type_.dtype, sizes, strides))
        return self._convert(small, type_)

    def _same(self, operand: Value | Constant, type_: Type) -> Value:
        if isinstance(operand, Value):
            return self.conform(operand, type_)
        return self.splat(operand, type_)

    def _fold(
        self, op: Prim, constants: tuple[Constant, ...], dtype: torch.dtype, type_: Type
    ) -> Value:
        key = (op, repr(constants), dtype, type_.dtype)
        if key not in self._known:
            operands = [torch.tensor(c, dtype=dtype, device="cpu") for c in constants]
            self._known[key] = op.reference(Type(type_.dtype), *operands).item()
        return self.splat(self._known[key], type_)


def _has_exact_reciprocal(constant: Constant) -> bool:
    fraction, exponent = math.frexp(constant)
    return abs(fraction) == 0.5 and abs(exponent) < 100

"""`Complex`, which is a complex tensor as two real ones, and the table of rules that take it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ostinato.passes.expr import Expr, common_dtype, default_float, full, require, where
from ostinato.passes.rules.table import Table

#: A rule here gets a `Complex` for each complex tensor, and `result()` is the type of one part.
COMPLEX: Table = {}


@dataclass(frozen=True, eq=False, slots=True)
class Complex:
    """The parts of a complex tensor. Its operators use the formulas of eager's kernels."""

    re: Expr
    im: Expr

    def each(self, change: Callable[[Expr], Expr]) -> "Complex":
        return Complex(change(self.re), change(self.im))

    def conj(self) -> "Complex":
        return Complex(self.re, -self.im)

    def __neg__(self) -> "Complex":
        return Complex(-self.re, -self.im)

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.re + other.re, self.im + other.im)

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.re - other.re, self.im - other.im)

    def __mul__(self, other: "Complex") -> "Complex":
        return self.times(other, Expr.__mul__)

    def times(self, other: "Complex", product: Callable[[Expr, Expr], Expr]) -> "Complex":
        """Return any product that is linear in each factor, given that of real tensors."""
        a, b, c, d = self.re, self.im, other.re, other.im
        return Complex(product(a, c) - product(b, d), product(a, d) + product(b, c))

    def __truediv__(self, other: "Complex") -> "Complex":
        """Divide by Smith's method, which squares neither part of the divisor."""
        a, b, c, d = self.re, self.im, other.re, other.im
        is_wide, is_zero = abs(c) >= abs(d), (c == 0) & (d == 0)
        large, small = where(is_wide, c, d), where(is_wide, d, c)
        ratio = where(is_zero, 0, small / large)
        scale = 1 / where(is_zero, 0, large + small * ratio)
        re = where(is_wide, a + b * ratio, a * ratio + b)
        im = where(is_wide, b - a * ratio, b * ratio - a)
        return Complex(where(is_zero, a, re) * scale, where(is_zero, b, im) * scale)


def lifted(x: Any, dtype: torch.dtype) -> Complex:
    """Return a tensor or a number, complex or not, as a `Complex` whose parts have `dtype`."""
    if isinstance(x, Complex):
        return x.each(lambda part: part.to(dtype))
    if isinstance(x, Expr):
        return Complex(x.to(dtype), full(x.sizes, 0, dtype))
    re, im = (x.real, x.imag) if type(x) is complex else (x, 0)
    return Complex(full((), re, dtype), full((), im, dtype))


def promoted(*operands: Any) -> list[Complex]:
    """Lift the operands to their common dtype."""
    reals = [x.re if type(x) is Complex else x.real if type(x) is complex else x for x in operands]
    dtype = common_dtype(reals)
    dtype = dtype if dtype.is_floating_point else default_float()
    require(dtype in (torch.float32, torch.float64))
    return [lifted(x, dtype) for x in operands]

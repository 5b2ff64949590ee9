"""Finds the range of an integer expression, and so which conditions on sizes must hold."""

import itertools
import math
from typing import Any

from ostinato.ir.expressions import kind_of
from ostinato.ir.operations import COMPARISONS
from ostinato.ir.terms import Monomial, Term, monomials_of, polynomial

#: The least and the most that something can be. Each is an integer or is infinite.
Range = tuple[Any, Any]

_ANY: Range = (-math.inf, math.inf)
# Multiplying out takes time that doubles with each atom.
_MAX_SHIFTED = 6


class Bounds:
    """What is known of the ranges of sizes. At first, that is a least value for every symbol."""

    def __init__(self, least: int) -> None:
        self._least = least
        self._given: dict[Term, Range] = {}
        self._found: dict[Term, Range] = {}

    def implies(self, condition: Any) -> bool:
        """Return whether a condition evidently holds wherever these bounds do."""
        if type(condition) is not Term:
            return bool(condition)
        if condition.name in ("and", "or"):
            return (all if condition.name == "and" else any)(map(self.implies, condition.operands))
        if (margin := _margin(condition)) is None:
            return False
        least, most = self.of(margin)
        if condition.name == "ne":
            return bool(least > 0 or most < 0)
        return bool(least == most == 0 if condition.name == "eq" else least >= 0)

    def narrow(self, condition: Term) -> None:
        """Take it that a comparison holds."""
        if condition.name != "ne" and type(margin := _margin(condition)) is Term:
            base, scale, constant = _normalised(margin)
            least, most = self._given.get(base, _ANY)
            if scale > 0 or condition.name == "eq":
                least = max(least, -(constant // scale))
            if scale < 0 or condition.name == "eq":
                most = min(most, -constant // scale)
            self._given[base] = least, most
            self._found.clear()

    def of(self, size: Any) -> Range:
        """Return the range of an integer or an integer term."""
        if type(size) is not Term:
            return size, size
        if size not in self._found:
            base, scale, constant = _normalised(size)
            ranges = self._given.get(base, _ANY), *self._derived(base)
            tightest = max(least for least, _ in ranges), min(most for _, most in ranges)
            least, most = _times(tightest, (scale, scale))
            self._found[size] = least + constant, most + constant
        return self._found[size]

    def _derived(self, size: Term) -> list[Range]:
        if not size.monomials:
            return [self._of_atom(size)]
        least = most = 0
        for atoms, coefficient in size.monomials.items():
            product = coefficient, coefficient
            for atom in atoms:
                product = _times(product, self.of(atom))
            least, most = least + product[0], most + product[1]
        return [(least, most), self._by_shifting(size)]

    def _by_shifting(self, size: Term) -> Range:
        """Write each atom as its least value plus a rest. If the rests only add, that is least."""
        shifted: dict[Monomial, int] = {}
        for atoms, coefficient in monomials_of(size).items():
            starts = [self.of(atom)[0] for atom in atoms]
            if len(atoms) > _MAX_SHIFTED or -math.inf in starts:
                return _ANY
            for are_rests in itertools.product((False, True), repeat=len(atoms)):
                rests = tuple(itertools.compress(atoms, are_rests))
                factor = math.prod(1 if is_rest else n for n, is_rest in zip(starts, are_rests))
                shifted[rests] = shifted.get(rests, 0) + coefficient * factor
        start = shifted.pop((), 0)
        rises, falls = min(shifted.values()) >= 0, max(shifted.values()) <= 0
        return start if rises else -math.inf, start if falls else math.inf

    def _of_atom(self, atom: Term) -> Range:
        if not atom.name:
            return self._least, math.inf
        if atom.name in ("abs", "bit_length"):
            return 0, math.inf
        if any(kind_of(operand) is not int for operand in atom.operands):
            return _ANY
        (least, most), (low, high) = self.of(atom.operands[0]), self.of(atom.operands[-1])
        match atom.name:
            case "max":
                return max(least, low), max(most, high)
            case "min":
                return min(least, low), min(most, high)
            case "mul":
                return _times((least, most), (low, high))
            case "mod" if low >= 0:
                return 0, high - 1
            case "floordiv" if low == high > 0:
                return _floor(least, low), _floor(most, low)
            case "floordiv" | "pow" if least >= 0 and low >= 0:
                return 0, math.inf
        return _ANY


def always(condition: Any) -> bool:
    """Return whether a condition evidently holds at all sizes."""
    return Bounds(least=0).implies(condition)


def _margin(condition: Term) -> Any:
    """Return what an order of integers says is at least 0, or what an equality compares with 0."""
    name, sides = condition.name, condition.operands
    if name not in COMPARISONS or any(kind_of(side) is not int for side in sides):
        return None
    difference = sides[1] - sides[0] if name in ("lt", "le") else sides[0] - sides[1]
    return difference - 1 if name in ("lt", "gt") else difference


def _normalised(size: Term) -> tuple[Term, int, int]:
    """Return the simplest `base`, and a `scale` and `constant`, for `scale * base + constant`."""
    if not size.monomials:
        return size, 1, 0
    varying = {atoms: coefficient for atoms, coefficient in size.monomials.items() if atoms}
    scale = math.gcd(*varying.values()) * (1 if next(iter(varying.values())) > 0 else -1)
    base = polynomial({atoms: coefficient // scale for atoms, coefficient in varying.items()})
    return base, scale, size.monomials.get((), 0)


def _times(left: Range, right: Range) -> Range:
    corners = [a * b if a and b else 0 for a in left for b in right]
    return min(corners), max(corners)


def _floor(bound: Any, divisor: int) -> Any:
    return bound // divisor if type(bound) is int else bound

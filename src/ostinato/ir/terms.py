"""The data of an expression over sizes, and the algebra of its integer sums and products.

Those are multiplied out and sorted, so two that are equal at all sizes are usually equal terms.
Their factors are *atoms*: symbols, and operations that nothing rewrites.
"""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

#: A product of more atoms than this becomes an atom itself.
MAX_DEGREE = 16
# So does a product of sums that would have more parts, or a short text could ask for much memory.
_MAX_EXPANDED = 1024

#: Atoms that are multiplied, in the order of their keys. The constant's has none.
Monomial = tuple["Term", ...]


class Term:
    """An operation on terms and numbers, or a symbol, whose one operand is its name."""

    __slots__ = ("key", "kind", "length", "monomials", "name", "operands", "symbols")

    def __init__(
        self,
        name: str,
        kind: type,
        operands: tuple[Any, ...],
        monomials: Mapping[Monomial, int] | None = None,
    ) -> None:
        self.name, self.kind, self.operands = name, kind, operands
        #: The coefficient of each monomial, unless this is an atom.
        self.monomials = monomials
        #: Text that only equal terms share.
        self.key: str = f"{name}({','.join(map(_key, operands))})" if name else operands[0]
        inner = [operand for operand in operands if type(operand) is Term]
        #: The names of its symbols, and how many operations, symbols and numbers it has in all.
        self.symbols: frozenset[str] = frozenset(() if name else operands).union(
            *(each.symbols for each in inner)
        )
        self.length: int = 1 + sum(map(_length, operands)) if name else 1

    def __eq__(self, other: object) -> bool:
        return type(other) is Term and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        from ostinato.ir.notation import show

        return show(self) if self.name else self.key

    def __add__(self, other: Any) -> Any:
        return _sum(self, other) if _are_integers(self, other) else NotImplemented

    def __mul__(self, other: Any) -> Any:
        return _product(self, other) if _are_integers(self, other) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __pow__(self, exponent: int) -> Any:
        if type(exponent) is not int or not 0 <= exponent <= MAX_DEGREE:
            return NotImplemented
        found: Any = 1
        for _ in range(exponent):
            if not _expands(found, self):
                return Term("pow", int, (self, exponent))
            found = found * self
        return found


def monomials_of(size: Any) -> Mapping[Monomial, int]:
    """Return the coefficient of each monomial in an integer or an integer term."""
    if type(size) is not Term:
        return {(): size} if size else {}
    return size.monomials or {(size,): 1}


def polynomial(monomials: Mapping[Monomial, int]) -> Any:
    """Return the sum of monomials with these coefficients. A constant is an `int`."""
    kept = {atoms: monomials[atoms] for atoms in sorted(monomials, key=_rank) if monomials[atoms]}
    summands = list(itertools.starmap(_summand, kept.items()))
    if len(summands) > 1:
        return Term("add", int, tuple(summands), kept)
    return summands[0] if summands else 0


def _summand(atoms: Monomial, coefficient: int) -> Any:
    factors: list[Any] = [coefficient] if coefficient != 1 or not atoms else []
    for atom, repeats in itertools.groupby(atoms):
        same = tuple(repeats)
        factors.append(Term("pow", int, (atom, len(same)), {same: 1}) if same[1:] else atom)
    return Term("mul", int, tuple(factors), {atoms: coefficient}) if factors[1:] else factors[0]


@functools.lru_cache(maxsize=4096)
def _sum(left: Term, right: Any) -> Any:
    total = dict(monomials_of(left))
    for atoms, coefficient in monomials_of(right).items():
        total[atoms] = total.get(atoms, 0) + coefficient
    return polynomial(total)


@functools.lru_cache(maxsize=4096)
def _product(left: Term, right: Any) -> Any:
    if not _expands(left, right):
        return Term("mul", int, tuple(sorted((left, right), key=_key)))
    total: dict[Monomial, int] = {}
    for ours, coefficient in monomials_of(left).items():
        for theirs, other in monomials_of(right).items():
            atoms = tuple(sorted(ours + theirs, key=_place))
            total[atoms] = total.get(atoms, 0) + coefficient * other
    return polynomial(total)


def _expands(left: Any, right: Any) -> bool:
    if type(left) is not Term or type(right) is not Term:
        return True
    ours, theirs = monomials_of(left), monomials_of(right)
    length = len(theirs) * left.length + len(ours) * right.length
    return length <= _MAX_EXPANDED and max(map(len, ours)) + max(map(len, theirs)) <= MAX_DEGREE


def _place(atom: Term) -> tuple[int, str]:
    """Sort symbols before other atoms."""
    return bool(atom.name), atom.key


def _rank(atoms: Monomial) -> list[tuple[int, str]]:
    """Sort monomials as words are sorted, except that each comes before its own beginning."""
    return [*map(_place, atoms), (2, "")]


def _are_integers(left: Term, right: Any) -> bool:
    return left.kind is int and (right.kind if type(right) is Term else type(right)) is int


def _key(operand: Any) -> str:
    return operand.key if type(operand) is Term else repr(operand)


def _length(operand: Any) -> int:
    return operand.length if type(operand) is Term else 1

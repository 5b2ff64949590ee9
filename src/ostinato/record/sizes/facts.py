"""What a symbolic run has assumed about its sizes, and the simplest form of a size given that."""

import functools
import math
from collections import Counter
from typing import Any

from ostinato.ir.bounds import Bounds
from ostinato.ir.expressions import apply, is_symbol, kind_of, symbol
from ostinato.ir.operations import COMPARISONS, MIRRORED, OPERATIONS, OPPOSITES
from ostinato.ir.terms import Monomial, Term, monomials_of, polynomial

# Torch writes an open end of a slice as the largest int64.
_UNBOUNDED = 2**62
# Long division of polynomials ends after a step for each term of the quotient.
_MAX_STEPS = 16


class Facts:
    """Conditions that hold, with each symbol taken to be at least 2. Equations are solved."""

    def __init__(self) -> None:
        self.bounds = Bounds(least=2)
        #: How many symbols have been solved for.
        self.solutions = 0
        self._symbols: list[Term] = []
        self._dependent: set[Term] = set()
        self._meanings: dict[Term, Any] = {}
        self._known: set[Term] = set()
        self._solved: dict[Term, Any] = {}

    def new(self, name: str, is_given: bool) -> Term:
        """Return a new symbol. Unless it `is_given` by an input, no other is defined by it."""
        self._symbols.append(made := symbol(name))
        if not is_given:
            self._dependent.add(made)
        return made

    def follows(self, condition: Any) -> bool:
        """Return whether a condition evidently follows from the facts."""
        return condition in self._known or self.bounds.implies(condition)

    def add(self, condition: Term) -> None:
        """Take it that a condition holds, which must be in its `solved` form."""
        if condition.name == "and":
            for part in map(self.solved, condition.operands):
                if type(part) is Term:
                    self.add(part)
            return
        self._known.add(condition)
        self.bounds.narrow(condition)
        if condition.name == "eq" and all(kind_of(side) is int for side in condition.operands):
            self._solve(condition.operands[0] - condition.operands[1])
            self._solved.clear()

    def solved(self, term: Any) -> Any:
        """Return `term` over just those symbols that no equation has fixed or tied to others."""
        if type(term) is not Term:
            return term
        if (found := self._solved.get(term)) is None:
            found = self._solved[term] = self._rewritten(term)
        return found

    def _rewritten(self, term: Term) -> Any:
        if not term.name:
            return self.solved(self._meanings[term]) if term in self._meanings else term
        operands = list(map(self.solved, term.operands))
        if term.name == "mul" and term.monomials and type(operands[0]) is int:
            operands = self._without_exact_quotients(operands)
        if tuple(operands) == term.operands:
            return term
        step = functools.partial(simplified, term.name)
        return step(*operands) if len(operands) == 1 else functools.reduce(step, operands)

    def _without_exact_quotients(self, factors: list[Any]) -> list[Any]:
        """Turn `2 * (n // 2)` into `n`, if `n` is known to be even."""
        for at, factor in enumerate(factors):
            if type(factor) is Term and factor.name == "floordiv":
                top, bottom = factor.operands
                if type(bottom) is int and factors[0] % bottom == 0:
                    if self.bounds.of(simplified("mod", top, bottom)) == (0, 0):
                        factors[0], factors[at] = factors[0] // bottom, top
        return factors

    def _solve(self, zero: Any) -> None:
        """Define one symbol by the others, if `zero` is linear in it."""
        if type(zero) is not Term:
            return
        common = _common_factor(zero)
        # A symbol that divides the whole is not the one at fault, as none is 0.
        zero = _exact_quotient(zero, polynomial({tuple(filter(is_symbol, common[0])): common[1]}))
        monomials, options = monomials_of(zero), []
        if not all(is_symbol(atom) for atoms in monomials for atom in atoms):
            return
        for each in reversed(self._symbols):
            if abs(sign := monomials.get((each,), 0)) == 1:
                meaning = each - sign * zero
                names = meaning.symbols if type(meaning) is Term else ()
                if each.key not in names:
                    subtracts = any(factor < 0 for factor in monomials_of(meaning).values())
                    options.append(((each not in self._dependent, subtracts), each, meaning))
        if options:
            _, each, meaning = min(options, key=lambda option: option[0])
            least, most = self.bounds.of(each)
            self._meanings[each] = meaning
            self.solutions += 1
            for name, bound in (("ge", least), ("le", most)) if type(meaning) is Term else ():
                if type(bound) is int:
                    self.bounds.narrow(apply(name, meaning, bound))


def is_open_ended(thing: Any) -> bool:
    """Return whether an expression holds a number that no size reaches."""
    if type(thing) is not Term:
        return type(thing) is int and abs(thing) > _UNBOUNDED
    return any(map(is_open_ended, thing.operands))


def negated(condition: Term) -> Any:
    """Return the opposite of a condition, with no `not` where it can do without."""
    name, operands = condition.name, condition.operands
    if name == "not":
        return operands[0]
    if name in ("and", "or"):
        return apply("or" if name == "and" else "and", *map(negated, operands))
    if name in OPPOSITES:
        return apply(OPPOSITES[name], *operands)
    return apply("not", condition)


def simplified(name: str, *operands: Any) -> Any:
    """Return `apply(name, *operands)`, or a simpler expression that has its value everywhere."""
    first, last = operands[0], operands[-1]
    if Term not in map(type, operands):
        return apply(name, *operands)
    if name == "not":
        return negated(first)
    if name in COMPARISONS and type(first) is not Term:
        name, operands = MIRRORED.get(name, name), (last, first)
    if kind_of(first) is int and kind_of(last) is int:
        if name in COMPARISONS and type(difference := first - last) is int:
            return OPERATIONS[name].function(difference, 0)
        if name in ("max", "min") and type(difference := first - last) is int:
            return first if (difference > 0) == (name == "max") else last
        if name == "floordiv" and last != 0:
            return _quotient(first, last)
        if name == "mod" and last != 0:
            return _remainder(first, last)
    return apply(name, *operands)


def _quotient(top: Any, bottom: Any) -> Any:
    if (exact := _exact_quotient(top, bottom)) is not None:
        return exact
    if type(top) is Term:
        common = polynomial(dict([_common_factor(top, bottom)]))
        top, bottom = _exact_quotient(top, common), _exact_quotient(bottom, common)
    if type(top) is not Term or type(bottom) is not int:
        return apply("floordiv", top, bottom)
    if bottom < 0:
        top, bottom = -top, -bottom
    rest = _reduced(top, bottom)
    whole = _exact_quotient(top - rest, bottom)
    if type(rest) is int:
        return whole
    varying = rest - (constant := monomials_of(rest).get((), 0))
    if varying.name == "floordiv" and type(inner := varying.operands[1]) is int and inner > 0:
        return whole + _quotient(varying.operands[0] + constant * inner, inner * bottom)
    return whole + apply("floordiv", rest, bottom)


def _remainder(top: Any, bottom: Any) -> Any:
    if _exact_quotient(top, bottom) is not None:
        return 0
    return apply("mod", _reduced(top, abs(bottom)) if type(bottom) is int else top, bottom)


def _reduced(size: Any, step: int) -> Any:
    """Return `size` without its evident multiples of `step`."""
    monomials = monomials_of(size).items()
    return polynomial({atoms: n if atoms else n % step for atoms, n in monomials if n % step})


def _common_factor(*sizes: Any) -> tuple[Monomial, int]:
    """Return the atoms and the number that divide every monomial of these sizes."""
    monomials = [pair for size in sizes for pair in monomials_of(size).items()]
    shared = functools.reduce(Counter.__and__, (Counter(atoms) for atoms, _ in monomials))
    return tuple(shared.elements()), math.gcd(*(coefficient for _, coefficient in monomials))


def _exact_quotient(top: Any, bottom: Any) -> Any:
    """Return the polynomial whose product with `bottom` is `top`, or None."""
    divisors = monomials_of(bottom)
    (lead, leading), quotient = next(iter(divisors.items())), 0
    for _ in range(len(monomials_of(top)) + _MAX_STEPS):
        if top == 0:
            return quotient
        atoms, coefficient = next(iter(monomials_of(top).items()))
        if coefficient % leading or Counter(lead) - Counter(atoms):
            break
        part = polynomial(
            {tuple((Counter(atoms) - Counter(lead)).elements()): coefficient // leading}
        )
        quotient, top = quotient + part, top - part * bottom
    return None

"""Symbolic sizes that act like integers, so that the passes and the planner run on them unchanged.

Each size is a polynomial in a `Domain`'s variables. Each comparison becomes an assumption of the
domain, so a plan holds for just those sizes at which all comparisons come out the same. Two sizes
are equal only if they always are, so a pass's code for unequal sizes must be right for equal ones.
"""

import operator
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch

#: The numbers of the variables that are multiplied, in order.
Monomial = tuple[int, ...]
Terms = dict[Monomial, int]
IntLike = Any  # an `int` or a `Polynomial`
#: A function of the values of a domain's variables.
Evaluator = Callable[[list[int]], list[int]]


class Unknown(Exception):
    """Raised where code needs the value of a symbolic size."""


def typical(size: IntLike) -> int:
    """Return a size's typical value. Unlike the size, it can be compared with no assumption.

    Use it only for a choice that affects speed, and is correct either way at every size.
    """
    return size.values[-1] if type(size) is Polynomial else size


def lower_bound(size: IntLike) -> int:
    """Return a number that a positive size never falls below, as every symbol is at least 2."""
    if type(size) is not Polynomial:
        return size
    count = len(size.domain.names)
    # Only a sum of products of symbols is sure to be least where the symbols are.
    grows = all(not names or (by > 0 and max(names) < count) for names, by in size.terms.items())
    return value_of(size.terms, [2] * count) if grows else 1


class Domain:
    """The variables and assumptions of one symbolic compile.

    The variables are the symbols, then integers computed from them, such as quotients. Comparisons
    come out as at the first of the `samples`. The other samples tell an identity from a
    coincidence, and the last is the `typical` one.
    """

    def __init__(self, samples: Sequence[Mapping[str, int]]) -> None:
        self.names = sorted(samples[0])
        #: The thread that is compiling with this domain, if one still is.
        self.thread: int | None = threading.get_ident()
        #: By their ids, the polynomials that must be at least 0.
        self.assumptions: dict[int, Polynomial] = {}
        #: Graph inputs that hold, for each dtype, the `numbers` that primitives compute with.
        self.tables: dict[Any, Any] = {}
        self.numbers: dict[Any, list[Any]] = {}
        self._samples = [[sample[name] for name in self.names] for sample in samples]
        self._derived: dict[tuple[Any, ...], Polynomial] = {}
        self._interned: dict[frozenset[tuple[Monomial, int]], Polynomial] = {}
        #: Functions that give all the variables, by their count; and the assumptions, by their ids.
        self._compiled: dict[Any, Evaluator] = {}
        self._latest: list[int] = []  # A new size is asked for twice: to find its plan, and to run.

    def symbol(self, name: str) -> "Polynomial":
        return self.make({(self.names.index(name),): 1})

    def make(self, terms: Terms) -> IntLike:
        """Return the one `Polynomial` with these terms, or an `int` if they are constant."""
        terms = {monomial: factor for monomial, factor in terms.items() if factor}
        if not any(terms):
            return terms.get((), 0)
        key = frozenset(terms.items())
        if key not in self._interned:
            values = tuple(value_of(terms, sample) for sample in self._samples)
            self._interned[key] = Polynomial(self, terms, values)
        return self._interned[key]

    def variable(self, function: Callable[..., int], *operands: IntLike) -> "Polynomial":
        """Return the variable that stands for `function(*operands)`, adding it if it is new."""
        key = _identity(function, *operands)
        if key not in self._derived:
            values = list(map(function, *map(self.values, operands)))
            for sample, value in zip(self._samples, values):
                sample.append(value)
            self._derived[key] = self.make({(len(self._samples[0]) - 1,): 1})
            self._derived[key].definition = function, *operands
        return self._derived[key]

    def values(self, size: IntLike) -> tuple[int, ...]:
        """Return the value of a size at each sample."""
        return size.values if type(size) is Polynomial else (size,) * len(self._samples)

    def require(self, *sizes: IntLike) -> None:
        """Assume from now on that each of `sizes` is at least 0."""
        for size in sizes:
            if type(size) is Polynomial:
                self.assumptions[id(size)] = size

    def number(self, size: Any, dtype: torch.dtype) -> tuple[Any, int]:
        """Return the table that will hold a `Polynomial` or a `Derived`, and its index there."""
        table, numbers = self.tables[dtype], self.numbers[dtype]
        place = next((at for at, other in enumerate(numbers) if other is size), len(numbers))
        if place >= table.type.numel:
            raise Unknown
        numbers[place : place + 1] = [size]
        return table, place

    @property
    def definitions(self) -> list[Any]:
        """The function and the operands of each variable that is no symbol, in order."""
        return [each.definition for each in self._derived.values()]

    def at(self, bindings: Mapping[str, int]) -> "Point":
        count, symbols = len(self._derived), [bindings[name] for name in self.names]
        variables = self._latest
        if len(variables) != len(symbols) + count or variables[: len(symbols)] != symbols:
            if count not in self._compiled:
                self._compiled[count] = _deriving(self.definitions)
            variables = self._latest = self._compiled[count](symbols)
        return Point(self, variables)

    def holds_at(self, variables: list[int]) -> bool:
        """Return whether all the assumptions hold at these values of the variables."""
        if (ids := tuple(self.assumptions)) not in self._compiled:
            self._compiled[ids] = evaluator(self.assumptions.values())
        return min(self._compiled[ids](variables), default=0) >= 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the samples first, since each polynomial is evaluated at them as it is made."""
        variables = list(zip(self._derived.values(), self.definitions))
        state = variables, list(self.assumptions.values()), self.tables, self.numbers
        return domain_of, (self.names, self._samples), state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        variables, assumptions, self.tables, self.numbers = state
        for variable, definition in variables:
            variable.definition = definition
            self._derived[_identity(*definition)] = variable
        self.require(*assumptions)


def domain_of(names: list[str], samples: list[list[int]]) -> Domain:
    """Return a domain whose `samples` have the value of every variable."""
    domain = Domain([dict.fromkeys(names, 0)])
    domain._samples = samples
    return domain


def _identity(function: Callable[..., int], *operands: IntLike) -> tuple[Any, ...]:
    return function, *(id(x) if type(x) is Polynomial else (x,) for x in operands)


class Point:
    """A domain at given sizes. Calling it evaluates a `Polynomial`, a `Derived` or a constant."""

    def __init__(self, domain: Domain, variables: list[int]) -> None:
        self._domain, self.variables = domain, variables

    def __call__(self, size: Any) -> Any:
        if type(size) is Polynomial:
            return value_of(size.terms, self.variables)
        return float(size.function(*map(self, size.operands))) if type(size) is Derived else size

    @property
    def is_inside(self) -> bool:
        """Whether all of the domain's assumptions hold at these sizes."""
        return self._domain.holds_at(self.variables)


def evaluator(sizes: Iterable[IntLike]) -> Evaluator:
    """Return a function that gives all these sizes. It is compiled, as each new size calls it."""
    return eval(f"lambda v: [{', '.join(map(_source, sizes))}]", {})


def _deriving(definitions: Sequence[Any]) -> Evaluator:
    """Return a function that appends, to the symbols' values, those of the other variables."""
    lines, scope = ["def derive(v):"], {}
    for number, (function, *operands) in enumerate(definitions):
        scope[f"f{number}"] = function
        lines.append(f" v.append(f{number}({', '.join(map(_source, operands))}))")
    exec("\n".join([*lines, " return v"]), scope)
    return scope["derive"]


def _source(size: IntLike) -> str:
    terms = _terms(size).items()
    return "+".join(f"{by:d}" + "".join(f"*v[{n:d}]" for n in names) for names, by in terms)


def value_of(terms: Terms, variables: Sequence[int]) -> int:
    total = 0
    for monomial, factor in terms.items():
        for variable in monomial:
            factor *= variables[variable]
        total += factor
    return total


def floor_or_zero(a: int, b: int) -> int:
    return a // b if b else 0


def _terms(size: IntLike) -> Terms:
    return size.terms if type(size) is Polynomial else {(): size}


def _unknown(*_: object) -> NoReturn:
    raise Unknown


def _inexact(function: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def method(self: Any, other: Any) -> Any:
        if type(other) not in (int, float, Polynomial, Derived):
            return NotImplemented
        return Derived(self.domain, function, (other, self) if reflected else (self, other))

    return method


class Derived:
    """A float that is computed from sizes. It equals nothing else, and cannot be ordered."""

    __slots__ = ("domain", "function", "operands")

    def __init__(self, domain: Domain, function: Callable[..., Any], operands: Any) -> None:
        self.domain, self.function, self.operands = domain, function, operands

    __add__, __radd__ = _inexact(operator.add), _inexact(operator.add, True)
    __sub__, __rsub__ = _inexact(operator.sub), _inexact(operator.sub, True)
    __mul__, __rmul__ = _inexact(operator.mul), _inexact(operator.mul, True)
    __truediv__, __rtruediv__ = _inexact(operator.truediv), _inexact(operator.truediv, True)
    __bool__ = __float__ = __int__ = __abs__ = __lt__ = __le__ = __gt__ = __ge__ = _unknown

    def __neg__(self) -> Any:
        return self * -1.0


def _order(sign: int, strict: bool) -> Any:
    def method(self: "Polynomial", other: Any) -> Any:
        if type(other) is float:
            raise Unknown
        if not self._takes(other):
            return NotImplemented
        margin = (self - other if sign > 0 else other - self) - strict
        if type(margin) is int:
            return margin >= 0
        holds = margin.values[0] >= 0
        self.domain.require(margin if holds else -1 - margin)
        return holds

    return method


class Polynomial:
    """A symbolic integer. A domain makes each one once, and a constant is an `int` instead."""

    __slots__ = ("_products", "_sums", "definition", "domain", "terms", "values")
    definition: tuple[Callable[..., int], *tuple[IntLike, ...]]

    def __init__(self, domain: Domain, terms: Terms, values: tuple[int, ...]) -> None:
        self.domain, self.terms, self.values = domain, terms, values
        #: Results so far, by the other operand. The domain keeps each polynomial alive.
        self._sums: dict[Any, IntLike] = {}
        self._products: dict[Any, IntLike] = {}

    def _takes(self, other: Any) -> bool:
        return isinstance(other, int) or (type(other) is Polynomial and other.domain is self.domain)

    def __add__(self, other: Any) -> Any:
        if not self._takes(other):
            return Derived.__add__(self, other)
        key = (id(other),) if type(other) is Polynomial else other
        if key not in self._sums:
            self._sums[key] = self._plus(other)
        return self._sums[key]

    def _plus(self, other: IntLike) -> IntLike:
        terms = dict(self.terms)
        for monomial, factor in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return self.domain.make(terms)

    def __mul__(self, other: Any) -> Any:
        if not self._takes(other):
            return Derived.__mul__(self, other)
        key = (id(other),) if type(other) is Polynomial else other
        if key not in self._products:
            self._products[key] = self._times(other)
        return self._products[key]

    def _times(self, other: IntLike) -> IntLike:
        terms: Terms = {}
        for ours, factor in self.terms.items():
            for theirs, by in _terms(other).items():
                monomial = tuple(sorted(ours + theirs)) if theirs else ours
                terms[monomial] = terms.get(monomial, 0) + factor * by
        return self.domain.make(terms)

    __radd__, __rmul__ = __add__, __mul__
    __truediv__, __rtruediv__ = Derived.__truediv__, Derived.__rtruediv__
    __ge__, __gt__, __le__, __lt__ = (
        _order(s, strict) for s in (1, -1) for strict in (False, True)
    )
    __index__ = __float__ = _unknown

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other if self._takes(other) else Derived.__sub__(self, other)

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __pow__(self, exponent: Any) -> Any:
        if type(exponent) is not int or exponent < 0:
            raise Unknown
        return self * self ** (exponent - 1) if exponent else 1

    def __floordiv__(self, other: Any) -> Any:
        return _quotient(self.domain, self, other) if self._takes(other) else _unknown()

    def __rfloordiv__(self, other: Any) -> Any:
        return _quotient(self.domain, other, self) if self._takes(other) else _unknown()

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __eq__(self, other: object) -> bool:
        if self is other or not self._takes(other):
            return self is other
        if self.values[0] != (other.values[0] if type(other) is Polynomial else other):
            return False
        if self.values[:-1] != self.domain.values(other)[:-1]:
            return False
        if self.domain.thread != threading.get_ident():  # A stale key in some cache.
            return False
        self.domain.require(self - other, other - self)
        return True

    def __hash__(self) -> int:
        return hash(self.values[-2])

    def __bool__(self) -> bool:
        return self != 0

    def __repr__(self) -> str:
        names = self.domain.names

        def factors(monomial: Monomial, factor: int) -> list[str]:
            variables = [names[v] if v < len(names) else f"q{v - len(names)}" for v in monomial]
            return variables if factor == 1 and variables else [str(factor), *variables]

        terms = sorted(self.terms.items(), reverse=True)
        return " + ".join("*".join(factors(*term)) for term in terms).replace("+ -", "- ")


#: The dtype of each sort of number that varies with sizes.
VARYING: dict[type, torch.dtype] = {Polynomial: torch.int64, Derived: torch.float64}


def _quotient(domain: Domain, top: IntLike, bottom: IntLike) -> IntLike:
    """Return `top // bottom` by long division. The rest's quotient may be a new variable."""
    lead, leading = max(_terms(bottom).items(), key=_degree)
    whole, rest = 0, top
    while found := _divisible(rest, lead, leading):
        part = domain.make(found)
        whole, rest = whole + part, rest - part * bottom
    if type(rest) is int and (type(bottom) is int or rest == 0):
        return whole + (rest and rest // bottom)
    domain.require(bottom - 1)
    floors = set(map(floor_or_zero, domain.values(rest)[:-1], domain.values(bottom)))
    if len(floors) > 1 or type(bottom) is int:
        return whole + domain.variable(floor_or_zero, rest, bottom)
    (floor,) = floors
    domain.require(rest - floor * bottom, (floor + 1) * bottom - 1 - rest)
    return whole + floor


def _degree(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
    return len(term[0]), term[0]


def _divisible(size: IntLike, lead: Monomial, leading: int) -> Terms | None:
    """Return the highest term of `size` that `leading * lead` divides, divided by that."""
    for monomial, factor in sorted(_terms(size).items(), key=_degree, reverse=True):
        is_multiple = all(monomial.count(variable) >= lead.count(variable) for variable in lead)
        if factor and is_multiple and factor % leading == 0:
            left = list(monomial)
            for variable in lead:
                left.remove(variable)
            return {tuple(left): factor // leading}
    return None

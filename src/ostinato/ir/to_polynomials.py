"""The one conversion from the expressions of a graph to the polynomials of the planner."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

from ostinato.ir.expressions import Bindings, apply, kind_of, parts, symbol
from ostinato.ir.operations import OPERATIONS
from ostinato.ir.polynomial import Derived, Domain, Polynomial, Unknown, floor_or_zero, value_of
from ostinato.ir.sizes import is_symbolic, show, symbols_of
from ostinato.ir.specialise import Unfit, map_sizes, value_at
from ostinato.ir.terms import MAX_DEGREE

T = TypeVar("T")

_ARITHMETIC = {name: getattr(operator, name) for name in ("add", "mul", "pow", "mod", "floordiv")}
_TRIED = (*range(2, 34), *(2**power + 1 for power in range(6, 21)))


def to_polynomials(graph: T, domain: Domain) -> T:
    """Replace each expression in a graph, or in data made of graphs, by its value in `domain`.

    An integer becomes a `Polynomial` and a float a `Derived`. A bool raises `Unknown`.
    """

    @functools.cache
    def polynomial(expr: Any) -> Any:
        if not is_symbolic(expr):
            return expr
        name, operands = parts(expr)
        if not name:
            return domain.symbol(*operands)
        if name in ("max", "min"):
            return domain.variable(max if name == "max" else min, *map(polynomial, operands))
        if name in _ARITHMETIC and (name != "pow" or _is_small(operands[1])):
            return functools.reduce(_ARITHMETIC[name], map(polynomial, operands))
        names = sorted(symbols_of(expr))
        return domain.variable(functools.partial(_or_zero, expr, names), *map(domain.symbol, names))

    def convert(thing: Any) -> Any:
        if not is_symbolic(thing):
            return thing
        if kind_of(thing) is bool:
            raise Unknown
        if kind_of(thing) is int:
            return polynomial(thing)
        names = sorted(symbols_of(thing))
        function = functools.partial(_value, thing, names)
        return Derived(domain, function, tuple(map(domain.symbol, names)))

    return map_sizes(graph, convert)


def conditions_of(domain: Domain, example: Bindings) -> list[Any]:
    """Return as expressions the assumptions of a domain that rule out some sizes near `example`."""
    variables: list[Any] = list(map(symbol, domain.names))

    def expression(size: Any) -> Any:
        return value_of(size.terms, variables) if type(size) is Polynomial else size

    for function, *operands in domain.definitions:
        if type(function) is functools.partial:
            variables.append(function.args[0])
        elif (name := "floordiv" if function is floor_or_zero else function.__name__) in OPERATIONS:
            variables.append(apply(name, *map(expression, operands)))
        else:  # One of the planner's own, which can only be named.
            variables.append(symbol(f"{name}({', '.join(show(expression(x)) for x in operands)})"))
    bases = example, dict.fromkeys(domain.names, 2)
    points = [
        domain.at({**base, name: size}) for base in bases for name in bases[1] for size in _TRIED
    ]
    binding = (each for each in domain.assumptions.values() if any(at(each) < 0 for at in points))
    at_least_two = [apply("ge", each, 2) for each in variables[: len(domain.names)]]
    return at_least_two + [apply("ge", expression(each), 0) for each in binding]


def _is_small(exponent: Any) -> bool:
    return type(exponent) is int and 0 <= exponent <= MAX_DEGREE


def _or_zero(expr: Any, names: Sequence[str], *sizes: int) -> int:
    """Return the value of `expr`, or 0 where it has none, since the graph cannot run there."""
    try:
        return _value(expr, names, *sizes)
    except Unfit:
        return 0


def _value(expr: Any, names: Sequence[str], *sizes: int) -> Any:
    return value_at(expr, dict(zip(names, sizes)))

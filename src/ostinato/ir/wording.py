"""Puts conditions on sizes as a person would write them: `x.shape[0] >= 1`, not `-s0 <= -1`."""

import collections
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ostinato.diagnostics import Source
from ostinato.ir.expressions import apply, is_symbol, is_symbolic, kind_of
from ostinato.ir.graph import Node, Type
from ostinato.ir.notation import show
from ostinato.ir.operations import COMPARISONS, MIRRORED, OPPOSITES
from ostinato.ir.sizes import Assumption, dimension_name
from ostinato.ir.terms import monomials_of, polynomial

_SYMBOL = re.compile(r"\b(?:s\d+|in\d+_dim\d+)\b")
_INPUT_OR_SYMBOL = re.compile(rf"\binput (\d+)|{_SYMBOL.pattern}")
#: The direction in which each end of a range moves as the range narrows.
_INWARDS = {"least": 1, "most": -1, "holds": 0}


def size_names(
    types: Iterable[Type], names: Iterable[str], nodes: Iterable[Node] = ()
) -> dict[str, str]:
    """Return `x.shape[0]` and the like for each symbol, given the inputs' types and names.

    A size that only one of the `nodes` finds, as a mask's selection does, goes by that line.
    """
    found: dict[str, str] = {}
    for at, (name, type_) in enumerate(zip(names, types)):
        for dim, size in enumerate(type_.sizes):
            found[dimension_name(at, dim)] = f"{name}.shape[{dim}]"
            if is_symbol(size):
                found.setdefault(str(size), f"{name}.shape[{dim}]")
    times: collections.Counter[Source] = collections.Counter()
    for node in nodes:
        for size in (size for result in node.results if result for size in result.type.sizes):
            if is_symbol(size) and str(size) not in found and (source := node.source):
                times[source] += 1
                which = f"size {times[source]}" if times[source] > 1 else "the size"
                found[str(size)] = f"<{which} found in line {source.line}>"
    return found


def spelled_out(text: str, names: Sequence[str], sizes: Mapping[str, str]) -> str:
    """Return `text` with inputs and symbols called by their names. `sizes` has `size_names`.

    The text must hold nothing of the user's, such as a line of source.
    """
    return _INPUT_OR_SYMBOL.sub(
        lambda found: f"`{names[int(found[1])]}`" if found[1] else named(found[0], sizes), text
    )


def first_input(text: str, names: Sequence[str], sizes: Mapping[str, str]) -> str | None:
    """Return the name of the first input that `spelled_out` would put into `text`."""
    every = (
        names[int(found[1])] if found[1] else named(found[0], sizes).rpartition(".shape[")[0]
        for found in _INPUT_OR_SYMBOL.finditer(text)
    )
    return next(filter(None, every), None)


def in_words(condition: Any) -> str:
    """Return Python for a condition, with nothing negated."""
    return show(plainly(condition))


def conditions(
    assumptions: Iterable[Assumption], names: Mapping[str, str]
) -> list[tuple[str, Source | None]]:
    """Return the assumptions in words, each with its line. Bounds on one size become a range."""
    found: dict[Any, dict[str, tuple[Any, Source | None]]] = {}
    for assumption in assumptions:
        for condition in conjuncts(plainly(assumption.condition)):
            subject, ends = _as_range(condition)
            known = found.setdefault(subject, {})
            for end, limit in ends.items():
                is_tighter = end not in known or (limit - known[end][0]) * _INWARDS[end] > 0
                if is_tighter or (limit == known[end][0] and not known[end][1]):
                    known[end] = limit, assumption.source
    return [_range(named(show(subject), names), ends) for subject, ends in found.items()]


def _as_range(condition: Any) -> tuple[Any, dict[str, int]]:
    """Return what a condition bounds and its ends, or else the condition as a whole."""
    if is_symbolic(condition) and condition.name in ("lt", "le", "gt", "ge", "eq"):
        subject, limit = condition.operands
        if kind_of(subject) is int and type(limit) is int:
            least = {"least": limit + (condition.name == "gt")} if condition.name[0] != "l" else {}
            most = {"most": limit - (condition.name == "lt")} if condition.name[0] != "g" else {}
            return subject, least | most
    return condition, {"holds": 0}


def _range(subject: str, ends: dict[str, tuple[Any, Source | None]]) -> tuple[str, Source | None]:
    least, most = (ends[end][0] if end in ends else None for end in ("least", "most"))
    source = next(filter(None, (ends[end][1] for end in sorted(ends, reverse=True))), None)
    if least is None:
        return subject if most is None else f"{subject} <= {most}", source
    if most is None:
        return f"{subject} >= {least}", source
    return f"{subject} == {least}" if least == most else f"{least} <= {subject} <= {most}", source


def conjuncts(condition: Any) -> list[Any]:
    """Return the conditions that `and` joins into this one."""
    if is_symbolic(condition) and condition.name == "and":
        return [part for each in condition.operands for part in conjuncts(each)]
    return [condition]


def plainly(condition: Any, holds: bool = True) -> Any:
    """Return an equivalent condition, or else its opposite, with sizes on the left and no minus."""
    if not is_symbolic(condition):
        return bool(condition) is holds
    name, operands = condition.name, condition.operands
    if name == "not":
        return plainly(operands[0], not holds)
    if name in ("and", "or") and kind_of(condition) is bool:
        joined = name if holds else "or" if name == "and" else "and"
        return apply(joined, *(plainly(each, holds) for each in operands))
    if name in COMPARISONS and all(kind_of(side) is int for side in operands):
        return _comparison(name if holds else OPPOSITES[name], operands[0] - operands[1])
    return condition if holds else apply("not", condition)


def _comparison(name: str, difference: Any) -> Any:
    """Return the comparison of `difference` with 0, with each term on the side where it adds."""
    terms = dict(monomials_of(difference))
    constant = terms.pop((), 0)
    if terms and max(terms.values()) < 0:
        return _comparison(MIRRORED.get(name, name), -difference)
    scale = math.gcd(*terms.values()) or 1
    if constant % scale and name in ("eq", "ne"):
        scale = 1
    limit = -(constant // scale) if name in ("lt", "ge") else -constant // scale
    left = polynomial({atoms: by // scale for atoms, by in terms.items() if by > 0})
    right = polynomial({atoms: -by // scale for atoms, by in terms.items() if by < 0})
    if limit < 0 and is_symbolic(right):
        return apply(name, left - limit, right)
    return apply(name, left, right + limit)


def named(text: str, names: Mapping[str, str]) -> str:
    """Return `text` with each symbol that `names` has called by its name."""
    return _SYMBOL.sub(lambda found: names.get(found[0], found[0]), text)

"""The table of rules for sizes, and what they are written with.

A rule takes an operator's arguments as the dispatcher gives them, and returns the sizes of its
result, or a list with those of each result. It also serves the operator's in-place variant.

Every comparison that a rule makes becomes an assumption. So it must `require` whatever the kernel
checks about sizes, and use `equal` to look for a special case that the general one also covers.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ostinato._torch.fake import example_of

Shape = tuple[Any, ...]
F = TypeVar("F", bound=Callable[..., Any])

#: The rules, by the names of overloads, such as "mm", "sum.dim_IntList" and "ostinato::recur".
RULES: dict[str, Callable[..., Any]] = {}


class NoRule(Exception):
    """No rule covers this call."""


class Misfit(NoRule):
    """The operands' sizes are not what the rule requires."""


def sizes_of(names: str) -> Callable[[F], F]:
    """Register a function as the rule for these overloads, which spaces separate."""

    def register(function: F) -> F:
        for name in names.split():
            assert name not in RULES, f"{name} has two rules"
            RULES[name] = function
        return function

    return register


def covers(*conditions: bool) -> None:
    """Leave the call to torch's rule unless these hold, which must not depend on symbols."""
    if not all(conditions):
        raise NoRule


def require(*conditions: Any) -> None:
    """Assume these conditions on sizes. Raise `Misfit` if one does not hold now."""
    if not (all(map(example_of, conditions)) and all(conditions)):
        raise Misfit


def equal(left: Any, right: Any) -> bool:
    """Return whether two sizes are equal now. Only if they are is that assumed."""
    return example_of(left) == example_of(right) and bool(left == right)


def same(shape: Sequence[Any], *others: Sequence[Any]) -> Shape:
    """Assume that all these shapes are one, and return it."""
    for other in others:
        covers(len(shape) == len(other))
        require(*(a == b for a, b in zip(shape, other)))
    return tuple(shape)


def broadcast(*shapes: Sequence[Any]) -> Shape:
    """Return the shape to which these broadcast, and assume that they go on doing so."""
    found: list[Any] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, size in enumerate(shape, len(found) - len(shape)):
            if _is_one(found[dim]):
                found[dim] = size
            elif not (_is_one(size) or equal(found[dim], size) or equal(size, 1)):
                require(found[dim] == 1)
                found[dim] = size
    return tuple(found)


def expands_to(shape: Sequence[Any], target: Sequence[Any]) -> Shape:
    """Assume that `shape` broadcasts to `target`, and return that."""
    return same(target, broadcast(target, shape))


def replaced(shape: Sequence[Any], dim: int, *sizes: Any) -> Shape:
    """Return `shape` with these sizes, which may be none, in place of dimension `dim`."""
    covers(len(shape) > 0)
    dim %= len(shape)
    return (*shape[:dim], *sizes, *shape[dim + 1 :])


def _is_one(size: Any) -> bool:
    return type(size) is int and size == 1

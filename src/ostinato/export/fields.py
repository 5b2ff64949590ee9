"""Takes values of known types out of JSON that anyone may have written."""

from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")


def need(condition: object, problem: str) -> None:
    """Raise ValueError with `problem` unless `condition` holds."""
    if not condition:
        raise ValueError(problem)


def field(owner: Mapping[str, Any], name: str, kind: type[T]) -> T:
    """Return `owner[name]`, which must be exactly of type `kind`."""
    found = owner.get(name)
    if not isinstance(found, kind) or type(found) is not kind:
        raise ValueError(f"`{name}` is missing, or is no {kind.__name__}")
    return found


def items(found: Any, kind: type[T]) -> list[T]:
    """Return `found`, which must be a list of items that are exactly of type `kind`."""
    fits = type(found) is list and all(type(item) is kind for item in found)
    need(fits, f"expected a list of {kind.__name__}")
    return list(found)

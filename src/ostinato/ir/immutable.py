"""Dataclasses that nothing changes, for those of which a graph or a plan has thousands."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def immutable(*, eq: bool = True, slots: bool = True) -> Callable[[type[T]], type[T]]:
    """Make a dataclass that only the type checker holds frozen.

    One that is frozen as it runs takes four times as long to make.
    """

    def decorate(kind: type[T]) -> type[T]:
        hashes = eq and "__hash__" not in vars(kind)
        return dataclass(kind, eq=eq, slots=slots, unsafe_hash=hashes)

    return decorate


class remembered(Generic[T]):
    """A property that is computed once. Unlike `functools.cached_property`, it takes no lock."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self._name, self.__doc__ = compute, compute.__name__, compute.__doc__

    def __get__(self, owner: Any, kind: Any = None) -> T:
        if owner is None:
            return self  # type: ignore[return-value]
        value = self._compute(owner)
        setattr(owner, self._name, value)
        return value

"""Tells where an iterator that is written in C stands, so that a call may hold one unused."""

import collections
import ctypes
import gc
import inspect
import itertools
from typing import Any

_CONTAINERS: tuple[Any, ...] = (
    *([], (), range(0), range(1 << 64), "", "\N{DEGREE SIGN}", b"", set(), collections.deque()),
    *({}, {}.values(), {}.items()),
)
#: Iterators over a container. Each step changes their fields, and the last one is final.
OVER_CONTAINERS = frozenset(map(type, (*map(iter, _CONTAINERS), reversed(_CONTAINERS[0]))))
#: Iterators that give nothing without taking a step of one that they hold.
_OVER_ITERATORS = frozenset({enumerate, zip, map, filter, itertools.islice, itertools.chain})
#: Methods that read or set where an iterator stands, and so need not leave it changed.
SHOWS_POSITION = frozenset({"__length_hint__", "__reduce__", "__reduce_ex__", "__setstate__"})


def position(thing: Any) -> tuple[Any, ...] | None:
    """Return a value that each step of `thing` changes, or None if there is no such value."""
    kind = type(thing)
    if kind not in OVER_CONTAINERS and kind not in _OVER_ITERATORS:
        return None
    header = object.__basicsize__
    fields = ctypes.string_at(id(thing) + header, kind.__basicsize__ - header)
    inner = [position(source) for source in sources(thing)]
    return None if None in inner else (fields, *inner)


def sources(iterator: Any) -> list[Any]:
    """Return the iterators from which `iterator` takes its items."""
    held = gc.get_referents(iterator) if type(iterator) in _OVER_ITERATORS else []
    held += [item for each in held if type(each) is tuple for item in each]
    return [each for each in held if hasattr(type(each), "__next__")]


def shown_by(generator: Any) -> tuple[Any, ...]:
    """Return what code can learn of a Python generator, unless it resumes it or reads its frame."""
    state = inspect.getgeneratorstate(generator)
    return state, generator.__name__, generator.__qualname__, generator.gi_code

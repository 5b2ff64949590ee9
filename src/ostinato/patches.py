"""Replaces attributes of a module, a class or an object for the length of a block."""

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any


class Assigned:
    """Sets attributes of `owner` for a block. It avoids `contextlib`, which a recorder watches."""

    def __init__(self, owner: Any, **values: Any) -> None:
        self._owner, self._values = owner, values
        self._earlier = {name: getattr(owner, name) for name in values}

    def __enter__(self) -> None:
        for name, value in self._values.items():
            setattr(self._owner, name, value)

    def __exit__(self, *_: object) -> None:
        for name, value in self._earlier.items():
            setattr(self._owner, name, value)


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Replace an attribute of a class or a module for a block, or give a class a new one.

    Afterwards, each module that imported a module's replacement meanwhile is given the original.
    """
    original, count = vars(owner).get(name), len(sys.modules)
    is_module = isinstance(owner, types.ModuleType)
    try:
        setattr(owner, name, replacement)
        yield
    finally:
        if original is not None:
            setattr(owner, name, original)
        elif name in vars(owner):
            delattr(owner, name)
        for new in list(sys.modules.values())[count:] if is_module else ():
            if issubclass(type(new), types.ModuleType):
                scope = object.__getattribute__(new, "__dict__")
                scope.update({key: original for key in scope if scope[key] is replacement})

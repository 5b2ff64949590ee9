"""Replaces attributes of a module or an object for the length of a block."""

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any


class Assigned:
    """Sets attributes of `owner` for a block. The hook would watch `contextlib`'s frames."""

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
def patched(module: types.ModuleType, name: str, replacement: Any) -> Iterator[None]:
    """Replace `module.name`. Afterwards mend each new module that imported the replacement."""
    original, count = getattr(module, name), len(sys.modules)
    try:
        setattr(module, name, replacement)
        yield
    finally:
        setattr(module, name, original)
        for new in list(sys.modules.values())[count:]:
            if issubclass(type(new), types.ModuleType):
                scope = object.__getattribute__(new, "__dict__")
                scope.update({key: original for key in scope if scope[key] is replacement})

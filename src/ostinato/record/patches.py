"""Replaces a function of a module for as long as a call is recorded."""

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any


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

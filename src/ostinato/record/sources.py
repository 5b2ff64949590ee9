"""Tells whose code a frame runs, and which line of the running stack to show the user."""

import enum
import functools
import os
import sys
import sysconfig
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy
import torch

from ostinato import config
from ostinato.diagnostics import Source


class Owner(enum.IntEnum):
    """Whose code a file holds, from the nearest to us to the nearest to the user."""

    OSTINATO = 0
    PYTHON = 1
    TORCH = 2
    LIBRARY = 3
    USER = 4


_OSTINATO = str(config.PACKAGE_ROOT) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_NUMPY = os.path.dirname(numpy.__file__) + os.sep
_PYTHON = sysconfig.get_path("stdlib") + os.sep
_source = functools.lru_cache(maxsize=1 << 12)(Source)
#: By id, the code of functions that interpret a `node`, whose source stands for their caller's.
INTERPRETERS: dict[int, CodeType] = {}


@functools.cache
def owner_of(file: str) -> Owner:
    if file.startswith(_OSTINATO):
        return Owner.OSTINATO
    if file.startswith(_TORCH):
        return Owner.TORCH
    if file.startswith(_NUMPY):
        return Owner.PYTHON
    if "site-packages" in file or "dist-packages" in file:
        return Owner.LIBRARY
    return Owner.PYTHON if file.startswith((_PYTHON, "<frozen ")) else Owner.USER


def is_users(module: Any) -> bool:
    """Return whether `module` is a module of the user's own."""
    if not issubclass(type(module), ModuleType):
        return False
    own = object.__getattribute__(module, "__dict__")  # A lazy module's own lookup would import.
    file = own.get("__file__")
    if isinstance(file, str):
        return owner_of(file) is Owner.USER
    return own.get("__spec__") is None and "." not in own.get("__name__", "")  # as in a notebook


def is_users_class(kind: type) -> bool:
    """Return whether the user defined `kind`. An unregistered module counts as the user's."""
    name = vars(type)["__dict__"].__get__(kind).get("__module__")
    if not isinstance(name, str):
        return False
    return is_users(sys.modules[name]) if name in sys.modules else "." not in name


def is_users_function(function: FunctionType) -> bool:
    """Return whether the user defined `function`. Generated code belongs to its module."""
    file = function.__code__.co_filename
    if file.startswith("<") and isinstance(module := function.__globals__.get("__file__"), str):
        file = module
    return owner_of(file) is Owner.USER


def model_line() -> Source | None:
    """Return the innermost line outside torch, which may be in a library's model."""
    return _innermost(Owner.LIBRARY)


def user_line() -> Source | None:
    """Return the innermost line that the user can edit, or else a library's."""
    return _innermost(Owner.USER) or _innermost(Owner.LIBRARY)


def innermost_owner() -> Owner:
    """Return whose code, Python's own library aside, is making the present call."""
    line = _innermost(Owner.TORCH)
    return owner_of(line.file) if line else Owner.PYTHON


def _innermost(least: Owner) -> Source | None:
    frame: FrameType | None = sys._getframe(2)
    while frame:
        file = frame.f_code.co_filename
        if owner_of(file) >= least:
            return _source(file, frame.f_lineno)
        frame = frame.f_back
    return None

"""Finds the function that `file.py:name` or `module:name` stands for, and calls it."""

import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ostinato.cli.result import CommandError, progress

_SHAPE = "it must return the callable and a tuple of arguments, as in `return model, (x,)`"


@dataclass(frozen=True)
class Example:
    """A callable, and the arguments of one or more calls."""

    fn: Callable[..., Any]
    inputs: list[tuple[Any, ...]]


@dataclass(frozen=True)
class Target:
    """A function that makes an `Example`, and the name by which the user gave it."""

    name: str
    factory: Callable[[], Any]

    def make(self) -> Example:
        """Return a new example, from the same seed each time."""
        torch.manual_seed(0)
        with progress(f"calling {self.name}"):
            made = self.factory()
        if not (isinstance(made, tuple | list) and len(made) > 1 and callable(made[0])):
            raise CommandError(f"{self.name} returned {_described(made)}; {_SHAPE}")
        inputs = [tuple(args) if isinstance(args, tuple | list) else (args,) for args in made[1:]]
        return Example(made[0], inputs)


def find(text: str) -> Target:
    place, _, name = text.rpartition(":")
    if not place or not all(part.isidentifier() for part in name.split(".")):
        raise CommandError(f"a target is file.py:name or module:name, and {text!r} is neither")
    is_file = place.endswith(".py") or os.sep in place
    with progress(f"importing {place}"):  # First, so that the module's own errors stay its own.
        module = _import_file(Path(place)) if is_file else _import_module(place)
    try:
        factory: Any = pkgutil.resolve_name(f"{module}:{name}")
    except AttributeError:
        raise CommandError(f"{place} has no `{name}`") from None
    if isinstance(factory, torch.nn.Module) or not _takes_no_arguments(factory):
        raise CommandError(f"{text} is not a function without arguments; {_SHAPE}")
    return Target(text, factory)


def _import_file(path: Path) -> str:
    """Import a Python file, and return its name in `sys.modules`."""
    if not path.is_file():
        raise CommandError(f"there is no file {path}")
    path = path.resolve()
    sys.path.insert(0, str(path.parent))
    # A file may be named like a module that is in use, which must stay what it is.
    is_free = path.stem.isidentifier() and path.stem not in sys.modules
    name = path.stem if is_free else "ostinato_target"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return name


def _import_module(name: str) -> str:
    if not all(part.isidentifier() for part in name.split(".")):
        raise CommandError(f"{name!r} is neither a .py file nor the name of a module")
    sys.path.insert(0, os.getcwd())
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise CommandError(f"there is no module {name}") from None
    return name


def _takes_no_arguments(factory: Any) -> bool:
    try:
        inspect.signature(factory).bind()
    except (TypeError, ValueError):
        return False
    return True


def _described(made: Any) -> str:
    if isinstance(made, tuple | list):
        return f"({', '.join(type(item).__name__ for item in made[:3])})"
    return "None" if made is None else f"a {type(made).__name__}"

"""A checked trace-and-replay compiler for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from ostinato.diagnostics import EagerWarning, ReplayError
from ostinato.wrappers import jit

if TYPE_CHECKING:
    from ostinato.ir.graph import Graph
    from ostinato.record.rules import decomposes
    from ostinato.replay.philox import Philox

__all__ = ["EagerWarning", "Graph", "Philox", "ReplayError", "decomposes", "jit"]

#: Names that are imported when they are first used, so that `jit` does not wait for them.
_HOMES = {"Graph": "ir.graph", "Philox": "replay.philox", "decomposes": "record.rules"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ostinato' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ostinato.{_HOMES[name]}"), name)

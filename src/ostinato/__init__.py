"""A checked trace-and-replay compiler for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from ostinato.diagnostics import EagerWarning, ReplayError
from ostinato.live import stats

if TYPE_CHECKING:
    from ostinato import testing as testing
    from ostinato.export.errors import ArchiveError as ArchiveError
    from ostinato.export.errors import TraceError as TraceError
    from ostinato.export.errors import TraceInputError as TraceInputError
    from ostinato.export.errors import TracerWarning as TracerWarning
    from ostinato.ir.graph import Graph as Graph
    from ostinato.record.user_rules import decomposes as decomposes
    from ostinato.replay.philox import Philox as Philox
    from ostinato.report.checker import TracingCheckError as TracingCheckError
    from ostinato.serving import seal as seal
    from ostinato.serving import unseal as unseal
    from ostinato.serving import warm_up as warm_up
    from ostinato.tracing.api import check as check
    from ostinato.tracing.api import save as save
    from ostinato.tracing.api import trace as trace
    from ostinato.tracing.api import trace_module as trace_module
    from ostinato.tracing.freezing import freeze as freeze
    from ostinato.tracing.loading import load as load
    from ostinato.tracing.module import TracedModule as TracedModule
    from ostinato.wrappers import jit as jit

#: Names that are imported when they are first used, so that `jit` does not wait for the
#: others, and so that `ostinato run` leaves it to a script to import torch.
_HOMES = {"Graph": "ir.graph", "Philox": "replay.philox", "decomposes": "record.user_rules"}
_HOMES |= {"jit": "wrappers"} | dict.fromkeys(("warm_up", "seal", "unseal"), "serving")
_HOMES |= dict.fromkeys(("trace", "trace_module", "check", "save"), "tracing.api")
_HOMES |= {
    "load": "tracing.loading",
    "freeze": "tracing.freezing",
    "TracedModule": "tracing.module",
}
_HOMES |= {"TracingCheckError": "report.checker", "TracerWarning": "export.errors"}
_HOMES |= dict.fromkeys(("TraceError", "TraceInputError", "ArchiveError"), "export.errors")

__all__ = ["EagerWarning", "ReplayError", "stats", "testing", *_HOMES]


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module("ostinato.testing")
    if name in ("load_ipython_extension", "unload_ipython_extension"):
        return getattr(importlib.import_module("ostinato.notebook"), name)
    if name not in _HOMES:
        raise AttributeError(f"module 'ostinato' has no attribute {name!r}")
    from ostinato.record.heap import preload

    preload(home := f"ostinato.{_HOMES[name]}")
    found = globals()[name] = getattr(importlib.import_module(home), name)
    return found


def __dir__() -> list[str]:
    return sorted(__all__)

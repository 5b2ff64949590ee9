"""Traces: fixed graphs that check their inputs, can be trained, and can be saved."""

from ostinato.export.errors import ArchiveError, TraceError, TraceInputError, TracerWarning
from ostinato.report.checker import TracingCheckError
from ostinato.tracing.api import check, load, save, trace, trace_module
from ostinato.tracing.module import TracedModule

__all__ = [
    "ArchiveError",
    "TraceError",
    "TraceInputError",
    "TracedModule",
    "TracerWarning",
    "TracingCheckError",
    "check",
    "load",
    "save",
    "trace",
    "trace_module",
]

"""The errors that say why a trace has no ONNX model."""

from ostinato.diagnostics import Source
from ostinato.export.errors import TraceError
from ostinato.ir.graph import Node


class Untranslatable(Exception):
    """Something has no exact form in ONNX. A caller that knows the source line reports it."""


def refusal(reason: str, source: Source | None = None, advice: str = "") -> TraceError:
    lines = [reason, *([f"  {source}"] if source else []), *([advice] if advice else [])]
    return TraceError("\n".join(lines))


def cannot_translate(node: Node, reason: str, advice: str = "") -> TraceError:
    return refusal(f"ostinato cannot translate {node.op} to ONNX: {reason}", node.source, advice)


def first_line(error: BaseException) -> str:
    """Return the first line of the message of the root cause of `error`."""
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().partition("\n")[0][:400] or type(error).__name__

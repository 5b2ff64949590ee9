"""Says how two recordings of a program differ, and how two runs of it do."""

import difflib
import itertools
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ostinato.diagnostics import Source
from ostinato.export.errors import TraceError
from ostinato.ir import prims
from ostinato.ir.graph import Graph, Node
from ostinato.ir.printer import Printer, show_type
from ostinato.ir.sizes import show
from ostinato.replay.compare import compare, differences, elementwise

_MAX_DIFF_LINES = 60
_MAX_LISTED = 5


@dataclass(frozen=True)
class Problem:
    """One finding of a check.

    `kind` is graph, node, constant, invalid, error, output, mutation, gradient, generator or
    frozen.
    """

    inputs: str
    kind: str
    message: str


@dataclass(frozen=True)
class Report:
    """What a check found. It is true, and `ok`, if it found nothing."""

    name: str
    problems: tuple[Problem, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            return f"The trace of `{self.name}` agrees with Python."
        lines = [f"The trace of `{self.name}` failed its check."]
        for inputs, problems in itertools.groupby(self.problems, lambda each: each.inputs):
            lines += ["", f"With {inputs}:"]
            lines += [textwrap.indent(problem.message, "  ") for problem in problems]
        return "\n".join(lines)


class TracingCheckError(TraceError):
    """The error for a trace that differs from its program. `report` says how."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report, self.message = report, str(report)


@dataclass(frozen=True)
class Named:
    """A graph with a name for each input, and the tensors behind those that are constants."""

    graph: Graph
    names: Sequence[str]
    constants: Mapping[str, Tensor]


Difference = tuple[str, str]


def graph_differences(first: Named, second: Named) -> list[Difference]:
    """Return a diff and the first node that differs, and the constants that differ."""
    ours, theirs = _Listing(first), _Listing(second)
    if ours.lines == theirs.lines:
        return list(_constant_differences(first, second))
    diff = list(difflib.unified_diff(ours.lines, theirs.lines, n=2, lineterm=""))[2:]
    if len(diff) > _MAX_DIFF_LINES:
        diff[_MAX_DIFF_LINES:] = [f"... and {len(diff) - _MAX_DIFF_LINES} more lines"]
    found = [("graph", _section("The graphs differ (- the trace, + this recording):", diff))]
    for pair in itertools.zip_longest(ours.nodes, theirs.nodes, fillvalue=("nothing", None)):
        if pair[0][0] != pair[1][0]:
            lines = []
            for label, (text, source) in zip(("the trace", "this recording"), pair):
                lines += [f"{label}: {text}", *([f"  {source}"] if source else [])]
            found.append(("node", _section("The first node that differs:", lines)))
            break
    return [*found, *_constant_differences(first, second)]


def frozen_differences(faults: Sequence[tuple[Source | None, str]]) -> list[Difference]:
    """Describe what a trace neither checks nor repeats, each with its line.

    A fault that ends in a full stop gives its own advice. The others go last, and share some.
    """
    if not faults:
        return []
    listed = sorted(faults[:_MAX_LISTED], key=lambda fault: not fault[1].endswith("."))
    found = [
        f"{text[0].upper()}{text[1:].rstrip('.')}." + (f"\n  {source}" if source else "")
        for source, text in listed
    ]
    advice = "" if listed[-1][1].endswith(".") else "Move that outside the traced function. "
    found[-1] += f"\n{advice}If it does not matter, pass check_trace=False."
    return [("frozen", text) for text in found]


def value_differences(
    kind: str, expected: Mapping[str, Any], found: Mapping[str, Any], tolerance: float
) -> list[Difference]:
    """Compare what Python gave with what the trace gave, name by name."""
    lines: list[str] = []
    differing = list(differences(found, expected, elementwise(tolerance)).items())
    for name, why in differing[:_MAX_LISTED]:
        lines += [f"{name}:", textwrap.indent(why, "  ")]
    if len(differing) > _MAX_LISTED:
        lines.append(f"... and {len(differing) - _MAX_LISTED} more")
    return [(kind, _section(_HEADINGS[kind], lines))] if lines else []


_HEADINGS = {
    "output": "Outputs differ from Python's:",
    "mutation": "The trace leaves tensors in another state than Python does:",
    "gradient": "Gradients differ from Python's:",
}


class _Listing:
    """A graph as lines, with inputs by name and no literals, so that one change is one line."""

    def __init__(self, named: Named) -> None:
        graph = named.graph
        printer = Printer(literals=False, names=dict(zip(graph.inputs, named.names)))
        self.nodes = [(_text(printer, node), node.source) for node in graph.nodes]
        self.lines = [
            *(f"input {printer.name(value)}: {show_type(value.type)}" for value in graph.inputs),
            *(f"assume {show(each.condition)}" for each in graph.assumptions),
            *(text for text, _ in self.nodes),
            f"return {', '.join(map(printer.name, graph.outputs))}",
        ]


def _text(printer: Printer, node: Node) -> str:
    is_off = not node.grad and not isinstance(node.op, prims.Prim)
    return printer.node(node) + " without grad" * is_off


def _constant_differences(first: Named, second: Named) -> Iterator[Difference]:
    """Yield the constants that differ, paired by the line that made or first used them."""
    ours, theirs = _constants(first), _constants(second)
    pairs = [(key, ours[key], theirs[key]) for key in ours if key in theirs]
    exact = elementwise(0)
    differing = [(key, why) for key, a, b in pairs if a is not b and (why := compare(b, a, exact))]
    for (source, what, _), why in differing[:_MAX_LISTED]:
        lines = [*([str(source)] if source else []), why]
        yield "constant", _section(f"{what} had other values in this recording:", lines)


def _constants(named: Named) -> dict[tuple[Source | None, str, int], Any]:
    held = dict(zip(named.graph.inputs, named.names))
    found: dict[tuple[Source | None, str, int], Any] = {}
    counts: dict[tuple[Source | None, str], Iterator[int]] = {}

    def add(node: Node, what: str, value: Any) -> None:
        count = counts.setdefault((node.source, what), itertools.count())
        found[node.source, what, next(count)] = value

    for node in named.graph.nodes:
        if node.op is prims.constant:
            add(node, "A constant tensor", node.args[0])
        elif not isinstance(node.op, prims.Prim):
            for arg in (*node.args, *node.kwargs.values()):
                if isinstance(arg, float):
                    add(node, "A constant number", arg)
        for value in node.operands:
            if (name := held.pop(value, "")) in named.constants:
                add(node, "A captured tensor", named.constants[name])
    return found


def _section(heading: str, lines: Sequence[str]) -> str:
    return f"{heading}\n" + textwrap.indent("\n".join(lines), "  ")

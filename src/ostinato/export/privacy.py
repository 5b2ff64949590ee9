"""Takes out of a program what its author may not mean to share."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace

from ostinato.diagnostics import Source
from ostinato.export import structure
from ostinato.export.fields import need
from ostinato.export.structure import Branch, Digest, Fixed, Tree
from ostinato.export.traced_graph import TracedGraph
from ostinato.ir.graph import leaves
from ostinato.ir.parser import Quoted

_ABSOLUTE_PATH = re.compile(r"(?<![\w.:/)\]])(?:~\w*|[A-Za-z]:)?[/\\]+[\w.@+-]+[/\\]")
# A shorter value, such as "1" or "true", turns up everywhere by chance.
_LEAST_LENGTH = 8


def for_sharing(program: TracedGraph, with_source: bool) -> TracedGraph:
    """Return `program` with digests for the text among its arguments, and lines by number only.

    Raises ValueError if a string that it needs to run holds a path or a value of the environment.
    """
    values = [value for value in os.environ.values() if len(value) >= _LEAST_LENGTH]
    for where, text in _needed_strings(program):
        is_private = _ABSOLUTE_PATH.search(text) or any(value in text for value in values)
        need(not is_private, f"{where} holds an absolute path or a value of the environment")

    def place(source: Source | None) -> Source | None:
        if source is None or with_source:
            return source
        return Quoted(os.path.basename(source.file), source.line)

    graph = replace(
        program.graph,
        nodes=tuple(replace(node, source=place(node.source)) for node in program.graph.nodes),
        assumptions=tuple(replace(a, source=place(a.source)) for a in program.graph.assumptions),
    )
    arguments = tuple((n, structure.map_parts(tree, _digested)) for n, tree in program.arguments)
    cases = tuple(tuple(replace(c, source=place(c.source)) for c in case) for case in program.cases)
    return replace(program, graph=graph, arguments=arguments, cases=cases)


def _digested(part: Tree) -> Tree:
    is_text = isinstance(part, Fixed) and isinstance(part.value, str)
    return Fixed(Digest.of(part.value)) if is_text else part  # type: ignore[union-attr]


def _needed_strings(program: TracedGraph) -> Iterator[tuple[str, str]]:
    """Yield each string that a call gives back, looks up or hands to an operator, and its place."""
    for name, tree in (*program.arguments, ("result", program.result)):
        for path, part in structure.walk(tree, name):
            if isinstance(part, Branch):
                yield from ((f"a key of `{path}`", k) for k in part.keys if isinstance(k, str))
            elif tree is program.result and isinstance(part, Fixed) and isinstance(part.value, str):
                yield f"`{path}`", part.value
    for node in program.graph.nodes:
        for leaf in leaves((node.args, tuple(node.kwargs.values()))):
            if isinstance(leaf, str):
                yield f"an argument of {node.op} at {node.source}", leaf

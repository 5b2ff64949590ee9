"""Removes from a traced graph what its author may not mean to share."""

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


def for_sharing(traced: TracedGraph, with_source: bool) -> TracedGraph:
    """Return `traced` with digests for its string arguments, and source lines by number only.

    Raise ValueError if a string that it needs holds a path or a value of the environment.
    """
    values = [value for value in os.environ.values() if len(value) >= _LEAST_LENGTH]
    for where, text in _needed_strings(traced):
        is_private = _ABSOLUTE_PATH.search(text) or any(value in text for value in values)
        need(not is_private, f"{where} holds an absolute path or a value of the environment")

    def place(source: Source | None) -> Source | None:
        if source is None or with_source:
            return source
        return Quoted(os.path.basename(source.file), source.line, backward=source.backward)

    graph = replace(
        traced.graph,
        nodes=tuple(replace(node, source=place(node.source)) for node in traced.graph.nodes),
        assumptions=tuple(replace(a, source=place(a.source)) for a in traced.graph.assumptions),
    )
    arguments = tuple((n, structure.map_parts(tree, _digested)) for n, tree in traced.arguments)
    cases = tuple(tuple(replace(c, source=place(c.source)) for c in case) for case in traced.cases)
    return replace(traced, graph=graph, arguments=arguments, cases=cases)


def _digested(part: Tree) -> Tree:
    is_text = isinstance(part, Fixed) and isinstance(part.value, str)
    return Fixed(Digest.of(part.value)) if is_text else part  # type: ignore[union-attr]


def _needed_strings(traced: TracedGraph) -> Iterator[tuple[str, str]]:
    """Yield each string that a call gives back, looks up or hands to an operator, and its place."""
    for name, tree in (*traced.arguments, ("result", traced.result)):
        for path, part in structure.walk(tree, name):
            if isinstance(part, Branch):
                yield from ((f"a key of `{path}`", k) for k in part.keys if isinstance(k, str))
            elif tree is traced.result and isinstance(part, Fixed) and isinstance(part.value, str):
                yield f"`{path}`", part.value
    for node in traced.graph.nodes:
        for leaf in leaves((node.args, tuple(node.kwargs.values()))):
            if isinstance(leaf, str):
                yield f"an argument of {node.op} at {node.source}", leaf

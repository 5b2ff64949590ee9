"""Finds the user's source lines for a graph from AOTAutograd."""

import linecache
from dataclasses import replace
from typing import Any

from torch import fx

from ostinato._torch.compile import stack_of
from ostinato.diagnostics import Source
from ostinato.record.sources import Owner, owner_of


class Lines:
    """The line that Dynamo traced each node of a module from.

    A recording of the module has lines of its generated code, each of which assigns one node.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        self.by_name = {node.name: _line_of(node) for node in module.graph.nodes}
        self.first = next(filter(None, self.by_name.values()), None)

    def restored(self, thing: Any) -> Any:
        """Return a node, an assumption or a refusal, with the user's line as its source."""
        text = linecache.getline(thing.source.file, thing.source.line) if thing.source else ""
        return replace(thing, source=self.by_name.get(text.partition("=")[0].strip()))


def _line_of(node: fx.Node) -> Source | None:
    lines = [line for line in stack_of(node) if owner_of(line.file) >= Owner.LIBRARY]
    return lines[-1] if lines else None

"""Finds the outputs of a graph that share memory with an input or with each other."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ostinato.ir.graph import Graph, Value


class _Link(NamedTuple):
    """Output number `output` lies in the memory of `base`, counted over inputs and then outputs."""

    output: int
    base: int
    is_base: bool
    is_detached: bool


class Aliases:
    """The outputs of a graph that must be views, and a way to make them so.

    Native code makes a new tensor for each output. Eager's views also share a version counter, by
    which autograd finds that a saved tensor has been written.
    """

    def __init__(self, graph: Graph) -> None:
        ends = [*graph.inputs, *graph.outputs]
        same, detached = _lineage(graph)
        order = sorted(range(len(ends)), key=lambda at: ends[at].base is not None)
        bases: dict[Value, int] = {}
        self._links: list[_Link] = []
        #: Whether `link` can make every view, which it cannot across dtypes or lazy bits.
        self.can_link = True
        for at in order:
            value, base = ends[at], bases.setdefault(ends[at].root, at)
            if base != at:
                is_base = same.get(value, value) is same.get(ends[base], ends[base])
                self._links.append(_Link(at - len(graph.inputs), base, is_base, value in detached))
                kinds = {(t.dtype, t.conj, t.neg) for t in (value.type, ends[base].type)}
                self.can_link &= is_base or (len(kinds) == 1 and not value.type.opaque)
        viewed = {link.base for link in self._links if not link.is_base}
        #: The indices of the inputs of which an output is a view.
        self.viewed = sorted(at for at in viewed if at < len(graph.inputs))

    @property
    def has_links(self) -> bool:
        return bool(self._links)

    def link(self, inputs: Sequence[Tensor], outputs: list[Tensor]) -> list[Tensor]:
        """Replace each output that shares memory with a true view of the tensor that owns it."""
        for at, place, is_base, is_detached in self._links:
            base = inputs[place] if place < len(inputs) else outputs[place - len(inputs)]
            if not is_base:
                layout = outputs[at].shape, outputs[at].stride(), outputs[at].storage_offset()
                base = (base.detach() if is_detached else base).as_strided(*layout)
            outputs[at] = base
        return outputs


def _lineage(graph: Graph) -> tuple[dict[Value, Value], set[Value]]:
    """Return the operand that each in-place operator gives back, and the detached views."""
    same: dict[Value, Value] = {}
    detached: set[Value] = set()
    for node in graph.nodes:
        for target, result in zip(node.writes, node.results):
            if result and result.base is target.root:
                same[result] = same.get(target, target)
        if node.op is torch.ops.aten.detach.default or detached.intersection(node.operands[:1]):
            detached.update(result for result in node.results if result and result.base)
    return same, detached

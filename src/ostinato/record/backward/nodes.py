"""The nodes that autograd made during one call, in the order in which its engine would run them."""

import collections
import heapq
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ostinato._torch import autograd as private
from ostinato.diagnostics import Unsupported
from ostinato.ir.derivative import OUTSIDE, Edge


class Nodes:
    """A call's autograd nodes: `order[i]` becomes step `i`, whose gradients go to `edges[i]`.

    `outside` has, by place, the tensors at which gradients leave: inputs, aliases, and leaves that
    the call made and returned. A leaf that it made and dropped takes no gradient.

    A node may have saved a tensor to whose history no output leads, such as a view that was then
    written. Such `strays` show only when the node runs; `sort` then takes them in.
    """

    def __init__(self, outside: dict[int, Tensor], outputs: Sequence[Tensor], since: int) -> None:
        self._leaves = {id(tensor): place for place, tensor in outside.items() if tensor.is_leaf}
        self._older = {
            (tensor.grad_fn, tensor.output_nr): place
            for place, tensor in outside.items()
            if not tensor.is_leaf
        }
        self._made = range(since, private.next_sequence_number())
        self._roots = [output.grad_fn for output in outputs]
        #: The strays by the node that saved them, and those that `assign_strays` has yet to place.
        self.strays: dict[Any, list[tuple[Any, int]]] = {}
        self.unassigned: list[tuple[Any, int]] = []
        self.sort()

    def sort(self) -> None:
        self.order = self._sorted(self._roots)
        self._index = {node: index for index, node in enumerate(self.order)}
        self.edges = [
            tuple(self._edge(*following) for following in node.next_functions)
            for node in self.order
        ]

    def history(self, tensor: Tensor) -> Edge | None:
        """Return the edge to which the gradient of `tensor` goes, if there is one."""
        # A leaf that comes back through a checkpoint is another tensor with the same accumulator.
        edge: Any = get_gradient_edge(tensor)
        node, slot = edge.node, edge.output_nr
        # In-place operators save a clone of what they overwrite, which is not worth a step.
        is_known = node in self._index or (node, slot) in self._older
        if not is_known and node.name() == "CloneBackward0":
            ((node, slot),) = node.next_functions
        edge = self._edge(node, slot)
        if edge is None and not private.is_accumulator(node):
            self.unassigned.append((node, slot))
        return edge

    def assign_strays(self, node: Any) -> bool:
        """Take the new strays to have been saved by `node`. Return whether there were any."""
        found, self.unassigned = self.unassigned, []
        self.strays.setdefault(node, []).extend(found)
        return bool(found)

    def stray_edges(self, node: Any) -> list[Edge | None]:
        return [self._edge(*stray) for stray in self.strays.get(node, ())]

    def was_saved(self, tensor: Tensor) -> bool:
        """Return whether `tensor` requires grad because of the call, and not of a formula."""
        node = tensor.grad_fn
        if node is None:  # A view that is taken under `no_grad` claims to require grad too.
            return private.base_of(tensor) is None or id(tensor) in self._leaves
        is_older = (node, tensor.output_nr) in self._older
        return is_older or private.sequence_number(node) < self._made.stop

    def _edge(self, node: Any, slot: int) -> Edge | None:
        if node is None:
            return None
        if private.is_accumulator(node):
            place = self._leaves.get(id(node.variable))
            return None if place is None else Edge(OUTSIDE, place)
        if (node, slot) in self._older:
            return Edge(OUTSIDE, self._older[node, slot])
        return Edge(self._index[node], slot) if node in self._index else None

    def _children(self, node: Any) -> list[Any]:
        return [
            child
            for child, slot in (*node.next_functions, *self.strays.get(node, ()))
            if child and not private.is_accumulator(child) and (child, slot) not in self._older
        ]

    def _sorted(self, roots: list[Any]) -> list[Any]:
        """Sort topologically. Sequence numbers alone will not do, as views' nodes are renewed."""
        children: dict[Any, list[Any]] = {}
        pending = list(roots)
        while pending:
            node = pending.pop()
            if private.sequence_number(node) not in self._made:
                raise Unsupported(
                    "gradients would flow to a tensor that is not one of its inputs",
                    advice="Pass that tensor as an argument.",
                )
            if node not in children:
                children[node] = self._children(node)
                pending += children[node]
        parents = collections.Counter(child for each in children.values() for child in each)
        ranked = sorted(children, key=private.sequence_number, reverse=True)
        rank = {node: position for position, node in enumerate(ranked)}
        ready = [rank[node] for node in ranked if not parents[node]]
        order = []
        while ready:
            order.append(ranked[heapq.heappop(ready)])
            for child in children[order[-1]]:
                parents[child] -= 1
                if not parents[child]:
                    heapq.heappush(ready, rank[child])
        if len(order) < len(children):
            raise Unsupported("its backward keeps a tensor that was computed from a later result")
        return order

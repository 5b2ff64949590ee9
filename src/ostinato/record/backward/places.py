"""The inputs and outputs of a forward, to which a derivative adds what it must keep."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from ostinato._torch import autograd as private
from ostinato._torch.recording import is_zero_tensor, storage_of
from ostinato.diagnostics import Unsupported
from ostinato.ir.derivative import Alias
from ostinato.ir.graph import Graph, Type, Value
from ostinato.record.memory import Memory


class Places:
    """`real` has, by place, the real tensors that the caller can get hold of."""

    def __init__(self, memory: Memory, graph: Graph, things: Sequence[Any]) -> None:
        self.values = [*graph.inputs, *graph.outputs]
        self.real = {p: thing for p, thing in enumerate(things) if isinstance(thing, Tensor)}
        self.whole: set[int] = set()
        self._memory, self._inputs = memory, len(graph.inputs)
        self._index = {value: place for place, value in reversed(list(enumerate(self.values)))}
        self._defined = {*graph.inputs, *(r for node in graph.nodes for r in node.results)}
        self.aliases = self._find_aliases()
        self._by_storage = collections.defaultdict(list)
        for place, tensor in self.real.items():
            if _has_storage(tensor):
                self._by_storage[storage_of(tensor)].append(place)

    def value(self, place: int) -> Value:
        return self.values[place]

    def keep(self, roots: Iterable[Value]) -> list[int]:
        """The place of each, which becomes an output if it has none yet."""
        found = []
        for root in roots:
            if root not in self._defined:
                raise Unsupported("its backward uses a tensor that its forward does not")
            found.append(self._place_of(root))
        return found

    def note_whole(self, values: Iterable[Value | None]) -> None:
        self.whole.update(self._index[value] for value in values if value in self._index)

    def versioned_with(self, tensors: Iterable[Tensor | None]) -> set[int]:
        """The places through which a write would change the version of one of these tensors."""
        found = set()
        for tensor in tensors:
            if tensor is None or not _has_storage(tensor):
                continue
            value = self._memory.peek(tensor)
            for place in self._by_storage.get(storage_of(tensor), ()):
                is_near = value is None or self.values[place].root is value.root
                if is_near and private.count_versions_together(tensor, self.real[place]):
                    found.add(place)
        return found

    def _place_of(self, value: Value) -> int:
        if value not in self._index:
            self._index[value] = len(self.values)
            self.values.append(value)
        return self._index[value]

    def _find_aliases(self) -> tuple[Alias, ...]:
        """Outputs whose history must follow a write to the memory that they share with others."""
        sharing = collections.defaultdict(list)
        for place in self.real:
            sharing[self.values[place].root].append(place)
        aliases = []
        for group in (group for group in sharing.values() if len(group) > 1):
            views = [place for place in group if place >= self._inputs and self._is_view(place)]
            # Pieces of a split must not be written, so they can do without their base.
            if [private.view_origin(self.real[p]) for p in views] != [private.SIBLING_VIEW] * len(
                group
            ):
                aliases += filter(None, (self._alias(place, group[0]) for place in views))
        for alias in aliases:
            del self.real[alias.place]
        return tuple(aliases)

    def _is_view(self, place: int) -> bool:
        """Whether it is a view whose gradient goes to its base unchanged."""
        tensor = self.real[place]
        if tensor.grad_fn is None or private.base_of(tensor) is None:
            return False
        return private.view_origin(tensor) in (private.ORDINARY_VIEW, private.SIBLING_VIEW)

    def _alias(self, place: int, first: int) -> Alias | None:
        tensor, view = self.real[place], self.values[place]
        base = private.base_of(tensor)
        assert base is not None
        if first < self._inputs and any(
            base is t for t in (self.real[first], private.base_of(self.real[first]))
        ):
            at = first
        elif base.grad_fn is None and not any(base is other for other in self.real.values()):
            return None  # Its base, or the view itself, became a leaf inside the call.
        else:
            at = self._place_of(self._memory.value_of(base))
            self.real[at] = base
        whole = self.values[at]
        if not _is_window(view.type, whole.type) or whole.shifts:
            raise Unsupported(
                "it returns a view that requires grad and reinterprets or repeats its elements",
                advice="Return a clone of it.",
            )
        return Alias(place, at, view.type, view.offset - whole.offset, private.view_origin(tensor))


def _has_storage(tensor: Tensor) -> bool:
    return not Type.of(tensor).opaque and not is_zero_tensor(tensor)


def _is_window(view: Type, base: Type) -> bool:
    """Whether `as_strided` of the base has the view's derivative."""
    repeats = any(size > 1 and not stride for size, stride in zip(base.sizes, base.strides))
    plain = not (view.conj or view.neg or view.opaque or base.opaque)
    return plain and view.dtype == base.dtype and not repeats

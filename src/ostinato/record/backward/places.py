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
from ostinato.ir.weights import weights_of
from ostinato.record.aliases import Memory


class Places:
    """A forward's inputs and outputs by position. `real` has the tensors that callers can hold."""

    def __init__(self, memory: Memory, graph: Graph, things: Sequence[Any]) -> None:
        self.values = [*graph.inputs, *graph.outputs]
        self.real = {p: thing for p, thing in enumerate(things) if isinstance(thing, Tensor)}
        self.whole: set[int] = set()
        self._memory, self._inputs = memory, len(graph.inputs)
        self._index = {value: place for place, value in reversed(list(enumerate(self.values)))}
        defined = (*graph.inputs, *(r for node in graph.nodes for r in node.results))
        self._order = {value: at for at, value in enumerate(defined)}
        self._weights = weights_of(graph)
        self.aliases = self._find_aliases()
        self._by_storage = collections.defaultdict(list)
        made_anew = {alias.place for alias in self.aliases}
        for place, tensor in self.real.items():
            if place not in made_anew and _has_storage(tensor):
                self._by_storage[storage_of(tensor)].append(place)

    def keep(self, roots: set[Value]) -> list[int]:
        """Return the roots' places, in the graph's order. A root with none becomes an output."""
        if not roots <= self._order.keys():
            raise Unsupported("its backward uses a tensor that its forward does not")
        saved = roots.difference(self._weights)
        return [self._place_of(root) for root in sorted(saved, key=self._order.__getitem__)]

    def note_whole(self, values: Iterable[Value | None]) -> None:
        self.whole.update(self._index[value] for value in values if value in self._index)

    def versioned_with(self, tensors: Iterable[Tensor | None]) -> set[int]:
        """Return the places through which a write would change the version of one of `tensors`."""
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
        """Return the outputs whose history or version must follow a write to shared memory."""
        sharing = collections.defaultdict(list)
        for place, tensor in self.real.items():
            if _has_storage(tensor):
                sharing[self.values[place].root].append(place)
        aliases = []
        for group in (group for group in sharing.values() if len(group) > 1):
            origins = [_origin(self.real[place]) for place in group]
            # Pieces of a split must not be written, so they can do without their base.
            if origins == [private.SIBLING_VIEW] * len(group) and group[0] >= self._inputs:
                continue
            views = [
                p for p, origin in zip(group, origins) if p >= self._inputs and origin is not None
            ]
            views.sort(key=lambda place: private.sequence_number(self.real[place].grad_fn))
            histories = {(self.real[p].grad_fn, self.real[p].output_nr): p for p in views}
            aliases += [self._as_view(place, group[0], histories) for place in views]
            for place in group:
                if place >= self._inputs and not self.real[place].requires_grad:
                    aliases.append(self._as_detached(place, group))
        return _bases_first([*filter(None, aliases)])

    def _as_view(self, place: int, first: int, histories: dict[Any, int]) -> Alias | None:
        """Describe an output as a view of its nearest ancestor that the caller can see."""
        base, given = private.base_of(self.real[place]), self.real[first]
        assert base is not None
        node: Any = self.real[place].grad_fn
        edge = node.next_functions[0]
        while edge not in histories and edge[0] is not base.grad_fn and edge[0].next_functions:
            edge = edge[0].next_functions[0]
        if edge in histories:
            at = histories[edge]
        elif first < self._inputs and (base is given or base is private.base_of(given)):
            at = first
        elif base.grad_fn is None and not any(base is other for other in self.real.values()):
            return None  # Its base, or the view itself, became a leaf inside the call.
        else:
            at = self._place_of(self._memory.value_of(base))
            self.real[at] = base
        whole = self.values[at].type
        repeats = any(size > 1 and not stride for size, stride in zip(whole.sizes, whole.strides))
        if repeats or not (alias := self._alias(place, at, _origin(self.real[place]))):
            raise Unsupported(
                "it returns a view that requires grad and reinterprets or repeats its elements",
                advice="Return a clone of it.",
            )
        return alias

    def _as_detached(self, place: int, group: Sequence[int]) -> Alias | None:
        tensor = self.real[place]
        for other in group:
            is_made_first = other < place or self.real[other].requires_grad
            if is_made_first and private.count_versions_together(tensor, self.real[other]):
                return self._alias(place, other, None)
        return None

    def _alias(self, place: int, base: int, origin: Any) -> Alias | None:
        """Describe `place` as an alias of `base`, or return None if `as_strided` cannot make it."""
        view, whole = self.values[place], self.values[base]
        is_lazy = any(type_.conj or type_.neg for type_ in (view.type, whole.type))
        if is_lazy or view.type.dtype != whole.type.dtype or view.root is not whole.root:
            return None
        return Alias(place, base, view.type, view.offset - whole.offset, origin)


def _bases_first(aliases: Sequence[Alias]) -> tuple[Alias, ...]:
    """Sort each alias after its base. After a write, a view's node may be newer than its user's."""
    waiting, ordered = {alias.place: alias for alias in aliases}, []
    for alias in aliases:
        chain, place = [], alias.place
        while place in waiting:
            chain.append(waiting.pop(place))
            place = chain[-1].base
        ordered += reversed(chain)
    return tuple(ordered)


def is_piece(tensor: Tensor) -> bool:
    """Return whether `tensor` is one of several views that one operator gave."""
    return _origin(tensor) == private.SIBLING_VIEW


def _has_storage(tensor: Tensor) -> bool:
    return not Type.of(tensor).opaque and not is_zero_tensor(tensor)


def _origin(tensor: Tensor) -> Any:
    """Return which writes a view allows, if its gradient goes to its base unchanged."""
    if tensor.grad_fn is None or private.base_of(tensor) is None:
        return None
    origin = private.view_origin(tensor)
    return origin if origin in (private.ORDINARY_VIEW, private.SIBLING_VIEW) else None

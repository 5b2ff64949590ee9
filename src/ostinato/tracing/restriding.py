"""Remembers how a trace's arguments were given the graph's strides, to do that again quickly."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ostinato.export.traced_graph import TracedGraph

_MAX_LAYOUTS = 1024


class _Change(NamedTuple):
    at: int
    strides: tuple[int, ...]
    is_copy: bool


class Restriding:
    """For each layout of the arguments that has needed it, which of them to copy or view.

    It tests nothing else of the inputs, so its results may go only to entries, which have guards.
    """

    def __init__(self, traced: TracedGraph) -> None:
        self._traced, self._given = traced, len(traced.input_names) - len(traced.state)
        self.known: dict[Any, list[_Change]] = {}

    def learn(
        self, inputs: Sequence[Tensor], fitted: Sequence[Tensor], exact: Sequence[Tensor]
    ) -> None:
        """Note that `fitted` has copies of some `inputs`, and `exact` views of some of those."""
        places = [at for at, tensor in enumerate(inputs) if exact[at] is not tensor]
        if self._traced.written or not self._traced.exact.isdisjoint(places):
            return
        if not (places and (key := self._key(inputs))):
            return
        if all(at < self._given and exact[at].stride() != inputs[at].stride() for at in places):
            if len(self.known) >= _MAX_LAYOUTS:
                self.known.clear()
            changes = (
                _Change(at, exact[at].stride(), fitted[at] is not inputs[at]) for at in places
            )
            self.known[key] = list(changes)

    def apply(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the inputs with the graph's strides if their layout is known, or else as given."""
        if not (changes := self.known.get(self._key(inputs))):
            return inputs
        found = list(inputs)
        for at, strides, is_copy in changes:
            x = inputs[at]
            if is_copy:
                found[at] = x.new_empty_strided(x.shape, strides).copy_(x)
            else:
                found[at] = x.as_strided(x.shape, strides)
        return found

    def _key(self, inputs: Sequence[Tensor]) -> Any:
        key = []
        for x in inputs[: self._given]:
            if type(x) is not Tensor or x.layout is not torch.strided or x.is_nested:
                return None
            key.append((x.shape, x.stride(), x.dtype, x.requires_grad))
        return tuple(key)

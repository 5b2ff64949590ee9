"""The bridge to autograd for symbolic sizes: a light copy for each size, sharing executables."""

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ostinato.ir.derivative import Derivative, Edge
from ostinato.ir.graph import Graph, Type
from ostinato.ir.sizes import evaluate, innermost_first
from ostinato.ir.specialise import Sizes, specialise
from ostinato.passes.join_backward import Backward, join
from ostinato.replay.autograd import Bridge, CompiledBackward
from ostinato.replay.autograd.backward_node import Arrivals, Runnable
from ostinato.replay.lowering import DeferredGraph, Late
from ostinato.runtime.executable import Donors, Executable

_MAX_SIZES = 256


class SymbolicBridge:
    """A `Bridge` for symbolic sizes. It takes a graph's inputs and then their `Sizes`."""

    def __init__(
        self,
        derivative: Derivative,
        compile: Callable[..., Executable],
        example: Sizes,
        bumps: Iterable[int],
        late: Late,
    ) -> None:
        self._derivative, self._compile, self._late = derivative, compile, late
        self.forward = compile(derivative.forward, example)
        self._pattern = Bridge(specialise(derivative, example.bindings), lambda _: list, bumps)
        self._backwards: dict[Any, tuple[Backward, Executable]] = {}
        self._at = functools.lru_cache(_MAX_SIZES)(self._resized)

    def __call__(self, *inputs: Any) -> list[Any]:
        return self._at(inputs[-1])(*inputs[:-1])

    def call_with(self, donors: Donors, /, *inputs: Any) -> list[Any]:
        return self._at(inputs[-1])(*inputs[:-1], donors=donors)

    @property
    def backwards(self) -> list[CompiledBackward]:
        """Those compiled so far, for a profile."""
        return [
            CompiledBackward(steps, [type_ for _, type_ in types], backward.places, executable)
            for (steps, types, _), (backward, executable) in list(self._backwards.items())
        ]

    def _resized(self, sizes: Sizes) -> Bridge:
        def slot(edge: Edge) -> Type:
            return specialise(self._derivative.steps[edge.step].slots[edge.slot], sizes.bindings)

        bridge = copy.copy(self._pattern)
        aliases = specialise(self._derivative.aliases, sizes.bindings)
        bridge.derivative = replace(bridge.derivative, aliases=aliases)
        bridge.forward = _AtSizes(self.forward, sizes)
        # Only a backward that runs an operator at a time needs the whole of it.
        whole = functools.cache(lambda: specialise(self._derivative, sizes.bindings))
        compile = functools.partial(self._backward, sizes)
        bridge._nodes = [node.resized(whole, compile, slot) for node in bridge._nodes]
        return bridge

    def _backward(
        self, sizes: Sizes, steps: Sequence[int], arrivals: Arrivals, wanted: Sequence[Edge]
    ) -> tuple[Backward, Runnable]:
        slots = [self._derivative.steps[edge.step].slots[edge.slot] for edge, _ in arrivals]
        types = tuple(
            (edge, _laid_out(slot, grad.stride(), sizes))
            for slot, (edge, grad) in zip(slots, arrivals)
        )
        key = tuple(steps), types, tuple(wanted)
        if key not in self._backwards:
            self._backwards[key] = self._late(key, lambda: self._joined(sizes, *key))
        backward, executable = self._backwards[key]
        return backward, _AtSizes(executable, sizes)

    def _joined(
        self, sizes: Sizes, steps: Sequence[int], types: Any, wanted: Sequence[Edge]
    ) -> tuple[Backward, Executable]:
        joined: list[Backward] = []

        def build(source: Any) -> Graph:
            joined[:] = [join(source[0], steps, source[1], wanted)]
            return joined[0].graph

        executable = self._compile(DeferredGraph((self._derivative, types), build), sizes)
        return joined[0], executable


@dataclass(frozen=True, slots=True)
class _AtSizes:
    """An executable for symbolic sizes, with the sizes that follow its inputs."""

    executable: Executable
    sizes: Sizes

    def __call__(self, *inputs: Any) -> list[Any]:
        return self.executable.call_with(None, *inputs, self.sizes)

    def call_with(self, donors: Donors, /, *inputs: Any) -> list[Any]:
        return self.executable.call_with(donors, *inputs, self.sizes)


def _laid_out(slot: Type, strides: Sequence[int], sizes: Sizes) -> Type:
    """Return the slot's type with these strides, as products of its sizes where they are such."""
    symbolic: list[Any] = list(strides)
    span: Any = 1
    for dim in innermost_first(strides):
        if strides[dim] == evaluate(span, sizes.bindings):
            symbolic[dim] = span
        if strides[dim]:
            span = symbolic[dim] * slot.sizes[dim]
    return replace(slot, strides=tuple(symbolic))

"""Compares the first replay of a capture with the interpreter."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato._torch.schemas import aten_name
from ostinato.cuda.buffers import Saved
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.graph import Graph, Value
from ostinato.ir.prims import Exit
from ostinato.runtime.plans.copies import private_copy

#: How far a tensor may be from the interpreter's, as a part of its norm.
_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 5e-2}
#: Or, if that is more, this many times as far as rounding the inputs moves the interpreter's.
_ROUNDINGS = 20
#: By a part of an operator's name, the first of its results that only its backward reads.
_NOTES_FROM = {"cudnn": 1, "attention": 1, "ctc_loss": 1, "mkldnn_rnn": 3}

Run = Callable[[Sequence[Any]], list[Any]]


def unspecified(graph: Graph) -> set[int]:
    """Return the indices of the outputs that may hold uninitialised memory.

    Those are blank tensors, and the notes that some operators leave for their backward.
    """
    written = graph.written_roots()
    roots: set[Value | None] = set()
    for node in graph.nodes:
        name = aten_name(node.op)
        if "empty" in name:
            roots.update(set(node.results) - written)
        elif "backward" not in name:
            firsts = (first for part, first in _NOTES_FROM.items() if part in name)
            roots.update(node.results[next(firsts, len(node.results)) :])
    return {index for index, value in enumerate(graph.outputs) if value.root in roots}


class Trial:
    """Holds the results of `reference` on some inputs, to compare a first replay with.

    `__init__` runs `reference` and undoes it, with `save`, which saves all that a run can change.
    It raises `Exit` for a call that does not fit the graph, or for which eager has an error.
    """

    def __init__(
        self,
        reference: Run,
        save: Callable[[Sequence[Any]], Saved],
        inputs: Sequence[Any],
        ignored: Collection[int],
    ) -> None:
        self._reference, self._save, self._inputs = reference, save, inputs
        self._ignored = ignored
        self._before = save(inputs)
        self._expected = self._observe(inputs)

    def replay(self, run: Run) -> list[Any] | None:
        """Return the outputs of `run`, or None, with nothing changed, if they differ."""
        try:
            outputs = run(self._inputs)
        except Exit:
            return None
        pairs = zip(self._with_state(outputs, self._inputs), self._expected, strict=True)
        excess = [_distance(found, expected) - _allowance(expected) for found, expected in pairs]
        if max(excess, default=0) <= 0:
            return outputs
        # A gradient that should be zero is all rounding, and Adam makes a whole step of it.
        self._before.restore()
        try:
            nearby = self._observe([nudged(x) for x in self._inputs])
        except Exit:
            return None
        noise = map(_noise, nearby, self._expected)
        differs = any(over > _ROUNDINGS * usual for over, usual in zip(excess, noise))
        return None if differs else run(self._inputs)

    def _observe(self, inputs: Sequence[Any]) -> list[Any]:
        try:
            outputs = [x.clone() if isinstance(x, Tensor) else x for x in self._reference(inputs)]
            return self._with_state(outputs, inputs)
        except Exception as error:
            reraise_interrupt(error)
            raise Exit(str(error)) from error
        finally:
            self._before.restore()

    def _with_state(self, outputs: list[Any], inputs: Sequence[Any]) -> list[Any]:
        state = self._save(inputs)
        compared = [x for index, x in enumerate(outputs) if index not in self._ignored]
        return [*compared, *state.contents, *state.states]


def is_rounding(found: Any, expected: Any, nearby: Any) -> bool:
    """Return whether `found` is about as near to `expected` as the result for `nudged` inputs."""
    return _distance(found, expected) <= _ROUNDINGS * _noise(nearby, expected)


def _doubles(x: Any) -> Tensor:
    if not isinstance(x, Tensor):
        return torch.tensor(x, dtype=torch.float64, device="cpu")
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).double()


def _precision(x: Any) -> torch.dtype | None:
    if not isinstance(x, Tensor):  # A float may have been read from a tensor of any precision.
        return torch.float16 if isinstance(x, float) else None
    return x.dtype.to_real() if x.is_complex() or x.is_floating_point() else None


def _distance(found: Any, expected: Any) -> float:
    if _precision(expected) is None:
        same = torch.equal(found, expected) if isinstance(found, Tensor) else found == expected
        return 0.0 if same else float((_doubles(found) - _doubles(expected)).norm()) or 1.0
    a, b = _doubles(found), _doubles(expected)
    apart = torch.where((a == b) | (a.isnan() & b.isnan()), 0, a - b)
    return float(apart.nan_to_num(math.inf, math.inf, math.inf).norm())


def _allowance(expected: Any) -> float:
    dtype = _precision(expected)
    if dtype is None:
        return 0.0
    return _TOLERANCES.get(dtype, 0.25) * float(_doubles(expected).nan_to_num(0, 0, 0).norm())


def _noise(nearby: Any, expected: Any) -> float:
    distance = _distance(nearby, expected)
    return distance if math.isfinite(distance) else 0.0


def nudged(x: Any, halves: Iterable[torch.dtype] = ()) -> Any:
    """Return a copy whose floats are off by a last digit or so, even once rounded to `halves`."""
    if not isinstance(x, Tensor):
        return x
    copy = private_copy(x)
    if x.dtype in _TOLERANCES and x.dim() and x.is_contiguous():
        signs = torch.arange(x.numel(), device=x.device).view(x.shape) % 3 - 1
        copy += x * signs * max(torch.finfo(dtype).eps for dtype in (x.dtype, *halves))
    return copy

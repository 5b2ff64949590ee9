"""Assertions for users' own test suites."""

from collections.abc import Callable, Sequence
from typing import Any

from ostinato import against_eager

__all__ = ["assert_same"]


def assert_same(
    fn: Callable[..., Any],
    inputs: Sequence[tuple[Any, ...]],
    *,
    tolerance: float = against_eager.TOLERANCE,
    must_replay: bool = True,
) -> None:
    """Raise `AssertionError` unless `jit(fn)` does what `fn` does, on each tuple of `inputs`.

    Each call is made eagerly, undone, and made through a new wrapper, until two were replayed.
    Results, their gradients, the tensors that `fn` can reach and torch's generator are compared.
    Unless `must_replay` is off, calls that keep running eagerly fail too.
    """
    __tracebackhide__ = True
    if not callable(fn):
        raise TypeError(f"assert_same takes a function or a module, not {type(fn).__name__}")
    is_listed = isinstance(inputs, list | tuple) and all(isinstance(i, tuple) for i in inputs)
    if not is_listed or not inputs:
        raise TypeError("inputs is a list with the arguments of each call, such as [(x,), (y,)]")
    if not tolerance >= 0:
        raise ValueError(f"tolerance must not be negative, and {tolerance} is")
    if problem := against_eager.replay_problem(fn, inputs, tolerance, must_replay):
        raise AssertionError(problem)

"""Helpers for a capture: catching C++'s warnings, and pausing the garbage collector."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch


class _WarningBinding(torch.autograd.Function):
    """Runs a function inside `apply`, where C++'s warnings become Python's.

    Outside such a binding, `torch.ops` only prints them.
    """

    @staticmethod
    def forward(ctx: Any, run: Callable[[], object]) -> None:
        run()


def warnings_from(run: Callable[[], object]) -> list[str]:
    """Call `run`, and return its warnings instead of showing them."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _WarningBinding.apply(run)
    return [str(warning.message) for warning in caught]


@contextlib.contextmanager
def collecting_no_garbage() -> Iterator[None]:
    """Pause the collector, since destroying an old CUDA graph would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

"""What the driver needs of Python: to hear C++'s warnings, and to hold back the collector."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch


class _Listening(torch.autograd.Function):
    """`torch.ops` prints C++'s warnings, unless it runs inside a binding such as `apply`."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], object]) -> None:
        run()


def warnings_from(run: Callable[[], object]) -> list[str]:
    """Run it, and give its warnings instead of showing them."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _Listening.apply(run)
    return [str(warning.message) for warning in caught]


@contextlib.contextmanager
def collecting_no_garbage() -> Iterator[None]:
    """Destroying an old CUDA graph in the middle of a capture would spoil that."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

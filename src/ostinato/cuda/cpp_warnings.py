"""Catches the warnings of torch's C++, by which the driver learns that a call waited."""

import warnings
from collections.abc import Callable
from typing import Any

import torch


class _WarningBinding(torch.autograd.Function):
    """Turns warnings from C++ into Python's. Outside such a binding, `torch.ops` prints them."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], object]) -> None:
        run()


def warnings_from(run: Callable[[], object]) -> list[str]:
    """Call `run`, and return its warnings instead of showing them."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        _WarningBinding.apply(run)
    return [str(warning.message) for warning in caught]

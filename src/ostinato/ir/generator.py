"""Calls that read and set the state of the default CPU generator, as nodes of a graph."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True, repr=False)
class GeneratorCall:
    name: str
    function: Callable[..., Any]
    # Tagged as a draw, it keeps its place among the draws, and an exit undoes it.
    tags = (torch.Tag.nondeterministic_seeded,)

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)

    def __repr__(self) -> str:
        return self.name


get_state = GeneratorCall("get_rng_state", torch.get_rng_state)
set_state = GeneratorCall("set_rng_state", torch.set_rng_state)

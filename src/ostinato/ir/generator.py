"""Calls that read and set the state of CPU generators, as nodes of a graph."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from ostinato.ir.graph import Stream, Type

#: The type of a generator that the graph makes, and gives to its draws.
GENERATOR = Type(torch.uint8, opaque=True)


@dataclass(frozen=True, repr=False)
class GeneratorCall:
    """An operator that reads or sets a generator's state."""

    name: str
    function: Callable[..., Any]
    # The tag of a draw keeps the call in its place among the draws, and makes an exit undo it.
    tags = (torch.Tag.nondeterministic_seeded,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return self.name


def _draw_integer(stream: Stream, method: str, /, *args: Any, **kwargs: Any) -> int:
    return int(getattr(stream.source, method)(*args, **kwargs))


def _seed_words(count: int, /, *args: Any, **kwargs: Any) -> tuple[int, ...]:
    return tuple(numpy.random.SeedSequence(*args, **kwargs).generate_state(count).tolist())


get_state = GeneratorCall("get_rng_state", torch.get_rng_state)
set_state = GeneratorCall("set_rng_state", torch.set_rng_state)
manual_seed = GeneratorCall("manual_seed", torch.Generator.manual_seed)
seeded_generator = GeneratorCall(
    "seeded_generator", lambda seed: torch.Generator().manual_seed(seed)
)
draw_integer = GeneratorCall("draw_integer", _draw_integer)
seed_words = GeneratorCall("seed_words", _seed_words)
CALLS = (get_state, set_state, manual_seed, seeded_generator, draw_integer, seed_words)

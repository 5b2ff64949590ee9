"""Saves the contents of tensors and the states of generators, and puts them back."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ostinato._torch.recording import unseen


class Undo:
    """Puts back, on leaving, torch's generators and whatever else it was asked to keep."""

    def __init__(self, tensors: Iterable[Tensor] = (), generators: Iterable[Any] = ()) -> None:
        self._contents: dict[int, tuple[Tensor, Tensor]] = {}
        self._states: dict[torch.Generator, Tensor] = {}
        for tensor in tensors:
            self.keep(tensor)
        on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        for generator in (torch.default_generator, *on_gpus, *generators):
            self.keep_generator(generator)

    @property
    def generators(self) -> list[torch.Generator]:
        return list(self._states)

    def keep(self, tensor: Tensor) -> None:
        if id(tensor) not in self._contents:
            with unseen():
                self._contents[id(tensor)] = tensor.data, tensor.detach().clone()

    def keep_generator(self, generator: torch.Generator) -> None:
        if generator not in self._states:
            with unseen():
                self._states[generator] = generator.get_state()

    def __enter__(self) -> "Undo":
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def restore(self) -> None:
        with unseen():
            for tensor, contents in reversed(self._contents.values()):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.copy_(contents)
            for generator, state in reversed(self._states.items()):
                generator.set_state(state)

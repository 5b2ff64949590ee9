"""Saves tensors, generators and Python's state, and puts them back."""

import random
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self

import numpy
import torch
from torch import Tensor

from ostinato._torch.recording import unseen
from ostinato.record.state.reachable import contents_of, reachable, refill


class Undo:
    """A context that restores torch's default generators, and whatever else it is asked to keep."""

    def __init__(self, tensors: Iterable[Tensor] = (), generators: Iterable[Any] = ()) -> None:
        self.generators: list[torch.Generator] = []
        self._kept: dict[int, Tensor] = {}
        self._actions: list[Callable[[], Any]] = []
        for tensor in tensors:
            self.keep(tensor)
        on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        for generator in (torch.default_generator, *on_gpus, *generators):
            self.keep_generator(generator)

    def keep(self, tensor: Tensor) -> None:
        """Save a tensor's contents, unless they are saved already."""
        if id(tensor) not in self._kept:
            self._kept[id(tensor)] = tensor
            with unseen():
                self._actions.append(partial(_write, tensor.data, tensor.detach().clone()))

    def add(self, action: Callable[[], Any]) -> None:
        """Have `restore` call `action`."""
        self._actions.append(action)

    def keep_generator(self, generator: torch.Generator) -> None:
        if generator not in self.generators:
            self.generators.append(generator)
            with unseen():
                self._actions.append(partial(generator.set_state, generator.get_state()))

    def keep_python_generators(self) -> None:
        """Save the global generators of Python and of NumPy."""
        self._actions.append(partial(random.setstate, random.getstate()))
        self._actions.append(partial(numpy.random.set_state, numpy.random.get_state()))

    def keep_reachable(self, root: Any) -> list[Any]:
        """Save the containers, cells and globals that `root` leads to. Return all it leads to."""
        found = list(reachable(root))
        for thing in found:
            if (contents := contents_of(thing)) is not None:
                self._actions.append(partial(refill, thing, contents))
        return found

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def restore(self) -> None:
        with unseen():
            for action in reversed(self._actions):
                action()


def _write(tensor: Tensor, contents: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()):
        tensor.copy_(contents)

"""The tensors and generators that a call may change, and how they are put back."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ostinato._torch.recording import unseen
from ostinato._torch.tracing import tables


def named_tensors(module: nn.Module | None) -> dict[str, Tensor]:
    """Parameters and buffers under every name that they have."""
    if module is None:
        return {}
    parameters = module.named_parameters(remove_duplicate=False)
    return {**dict(parameters), **dict(module.named_buffers(remove_duplicate=False))}


def twin(tensor: Tensor) -> Tensor:
    """Equal values in dense memory of their own, which autograd treats as it does `tensor`."""
    with torch.inference_mode(False), torch.enable_grad():
        copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return copy if tensor.is_leaf else copy.clone()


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


@contextlib.contextmanager
def rebinding_undone(module: nn.Module | None) -> Iterator[None]:
    """A submodule that was given other parameters or buffers gets all its attributes back."""
    parts = [] if module is None else list(module.modules())
    saved = [
        (part, dict(vars(part)), [dict(table) for table in tables(part)[:2]])
        for part in parts
        if not isinstance(part, torch.jit.ScriptModule)
    ]
    try:
        yield
    finally:
        for part, attributes, before in saved:
            pairs = list(zip(tables(part), before))
            if any(now.get(name) is not old for now, then in pairs for name, old in then.items()):
                for now, then in (*pairs, (vars(part), attributes)):
                    now.clear()
                    now.update(then)

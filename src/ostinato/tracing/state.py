"""Names and copies a module's tensors, and undoes assignments to them."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ostinato._torch.tracing import tables


def named_tensors(module: nn.Module | None) -> dict[str, Tensor]:
    """Return the parameters and buffers, under every name that they have."""
    if module is None:
        return {}
    parameters = module.named_parameters(remove_duplicate=False)
    return {**dict(parameters), **dict(module.named_buffers(remove_duplicate=False))}


def twin(tensor: Tensor) -> Tensor:
    """Return a dense copy of a tensor, which autograd treats as it treats the original."""
    with torch.inference_mode(False), torch.enable_grad():
        copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return copy if tensor.is_leaf else copy.clone()


@contextlib.contextmanager
def rebinding_undone(module: nn.Module | None) -> Iterator[None]:
    """Restore, on leaving, each submodule that was given other parameters or buffers."""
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

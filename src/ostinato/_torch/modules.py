"""Private names of `nn.Module`."""

import types

import torch

#: The methods that a module's class may override, and so that a wrapper must pass on to it.
OVERRIDDEN = tuple(
    name
    for name, method in vars(torch.nn.Module).items()
    if isinstance(method, types.FunctionType) and not name.startswith("__") and name != "forward"
)


def has_hooks(module: torch.nn.Module) -> bool:
    """Return whether calling `module` does more than calling its `forward`."""
    every = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every._has_any_global_hook()
    )

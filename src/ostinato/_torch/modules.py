"""Private names of `nn.Module`."""

import types
from typing import Any

import torch

#: The methods that a module's class may override, and so that a wrapper must pass on to it.
OVERRIDDEN = tuple(
    name
    for name, method in vars(torch.nn.Module).items()
    if isinstance(method, types.FunctionType) and not name.startswith("__") and name != "forward"
)

#: Every call of a module has a frame of this code.
CALL_OF_A_MODULE = torch.nn.Module._wrapped_call_impl.__code__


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


def read_at_each_call(descriptor: Any) -> None:
    """Have each call of any module read a descriptor, which must give None. None ends that.

    Unlike a global hook, this changes neither the path that a call takes nor its traceback.
    """
    torch.nn.Module._compiled_call_impl = descriptor

"""The parts of torch that deal with other processes, Dynamo or other state, outside operators."""

import contextlib
import os
import re
from types import CodeType
from typing import Any

import torch

from ostinato.diagnostics import Unsupported

#: They never change, and `refuse_call` hears of each use that does more than ask about them.
GROUP_TYPES = (torch.distributed.ProcessGroup,) if torch.distributed.is_available() else ()

_TORCH = os.path.dirname(torch.__file__)
_DYNAMO = os.path.join(_TORCH, "_dynamo", "eval_frame.py")
_HIGHER_ORDER = os.path.join(_TORCH, "_higher_order_ops", "utils.py")
_PARALLEL_WRAPPERS = {
    os.path.join(_TORCH, "nn", "parallel", "distributed.py"): "DistributedDataParallel",
    os.path.join(_TORCH, "distributed", "fsdp", ""): "FullyShardedDataParallel",
}
_ASKS_ABOUT_A_GROUP = frozenset({"rank", "size", "name", "_get_backend_name", "__hash__", "__eq__"})
_FUTURES = frozenset({"wait", "done"})
# Waiting for the GPU is left out: a replay is ordered on the caller's stream.
_GPU_STATE = re.compile(
    r"record|record_event|elapsed_time|query|get_offset|graphsafe_get_state|capture_begin|replay"
    r"|_(cuda|accelerator)_((re)?set.*|.*Stats|getMemoryInfo|memorySnapshot)|cudaMemGetInfo"
)


def starts_dynamo(code: CodeType) -> bool:
    """Whether Dynamo is about to run, which would trace the recorder's modes if they stayed on."""
    file = code.co_filename
    is_entry = file == _DYNAMO and code.co_name == "compile_wrapper"
    return is_entry or (file == _HIGHER_ORDER and "compil" in code.co_name)


def refuse_frame(code: CodeType) -> None:
    """A reducer works outside the dispatcher: skipping it would leave ranks apart, unnoticed."""
    if starts_dynamo(code):
        raise Unsupported(
            "it starts torch.compile, or an operator that takes functions, such as torch.cond",
            advice="Call the plain function, and write `if` or `while` for control flow.",
        )
    if code is torch.utils.swap_tensors.__code__:
        raise Unsupported("it swaps two tensors", advice="Move that call outside the function.")
    for path, name in _PARALLEL_WRAPPERS.items():
        if code.co_filename.startswith(path):
            raise Unsupported(
                f"it enters {name}, whose exchange of gradients a replay would skip",
                advice="Write DistributedDataParallel(ostinato.jit(model)), "
                "and wrap optimizer.step by itself.",
            )


def refuse_callee(callee: Any) -> None:
    """Refuse to make a subclass of `Tensor`, whose constructor fails under a dispatch mode."""
    if issubclass(type(callee), type) and issubclass(callee, torch.Tensor):
        if callee not in (torch.Tensor, torch.nn.Parameter, torch.nn.Buffer):
            raise Unsupported(f"it makes the tensor subclass {callee.__name__}")


def refuse_call(function: Any) -> None:
    """For a C function of torch's, or a method of one of its objects."""
    name, module = function.__name__, function.__module__ or ""
    distributed = module.startswith("torch._C._distributed") and name not in _ASKS_ABOUT_A_GROUP
    if distributed or (module == "torch._C" and name in _FUTURES):
        raise Unsupported(
            "it calls a collective or waits for one, which cannot be undone or repeated",
            advice="Wrap the model and the optimizer's step, and leave the collective outside.",
        )
    if _GPU_STATE.fullmatch(name):
        raise Unsupported(
            f"it uses the GPU's streams, events or allocator through {name}()",
            advice="Move that call outside the function.",
        )


def collectives_so_far() -> int:
    """It moves when a custom operator, inside which the recorder sees nothing, calls one."""
    if not GROUP_TYPES:
        return 0
    total = 0
    for group in torch.distributed.distributed_c10d._world.pg_map:
        with contextlib.suppress(RuntimeError, AttributeError):  # Not every backend counts.
            total += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return total

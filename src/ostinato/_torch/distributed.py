"""Detects uses of `torch.distributed`, whose exchanges with other processes a replay would skip."""

import contextlib
import os
from typing import Any

import torch

from ostinato.diagnostics import Unsupported

#: Process groups need no guard: `refuse_collective` refuses all but questions about them.
GROUP_TYPES = (torch.distributed.ProcessGroup,) if torch.distributed.is_available() else ()

_TORCH = os.path.dirname(torch.__file__)
_PARALLEL_WRAPPERS = {
    os.path.join(_TORCH, "nn", "parallel", "distributed.py"): "DistributedDataParallel",
    os.path.join(_TORCH, "distributed", "fsdp", ""): "FullyShardedDataParallel",
}
_ASKS_ABOUT_A_GROUP = frozenset({"rank", "size", "name", "_get_backend_name", "__hash__", "__eq__"})
_FUTURES = frozenset({"wait", "done"})


def refuse_parallel_wrapper(file: str) -> None:
    """Refuse DDP and FSDP, whose reducers work outside the dispatcher where no mode sees them."""
    for path, name in _PARALLEL_WRAPPERS.items():
        if file.startswith(path):
            raise Unsupported(
                f"it enters {name}, whose exchange of gradients a replay would skip",
                advice="Write DistributedDataParallel(ostinato.jit(model)), "
                "and wrap optimizer.step by itself.",
            )


def refuse_collective(function: Any) -> None:
    """Refuse a C function of torch's that starts a collective or waits for one."""
    name, module = function.__name__, function.__module__ or ""
    distributed = module.startswith("torch._C._distributed") and name not in _ASKS_ABOUT_A_GROUP
    if distributed or (module == "torch._C" and name in _FUTURES):
        raise Unsupported(
            "it calls a collective or waits for one, which cannot be undone or repeated",
            advice="Wrap the model and the optimizer's step, and leave the collective outside.",
        )


def collectives_so_far() -> int:
    """Return a count of collectives, which reveals one that is made inside a custom operator."""
    if not GROUP_TYPES:
        return 0
    total = 0
    for group in torch.distributed.distributed_c10d._world.pg_map:
        with contextlib.suppress(RuntimeError, AttributeError):  # Not every backend counts.
            total += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return total

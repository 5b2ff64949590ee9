"""The operator `ostinato::philox_rand`, which stands for a functional draw in a recorded graph.

The operator gives contiguous values, "uniform" or "normal" as `philox_words` defines them, and the
offset that follows them. The seed and the offsets are 0-dim int64 tensors on the CPU.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ostinato.ir import prims
from ostinato.ir.graph import Type

library = torch.library.Library("ostinato", "FRAGMENT")
library.define(
    "philox_rand(SymInt[] size, Tensor seed, Tensor offset, str distribution, ScalarType dtype,"
    " Device device) -> (Tensor, Tensor)"
)
philox_rand = torch.ops.ostinato.philox_rand.default

PRIMITIVES = {"uniform": prims.philox, "normal": prims.philox_normal}
DTYPES = {
    "uniform": (torch.float32, torch.float64, torch.int64),
    "normal": (torch.float32, torch.float64),
}


def validate(seed: Tensor, offset: Tensor, distribution: str, dtype: torch.dtype) -> None:
    if dtype not in DTYPES.get(distribution, ()):
        raise ValueError(f"philox_rand draws no {distribution!r} values of {dtype}")
    if any(state.dtype != torch.int64 or state.dim() for state in (seed, offset)):
        raise ValueError("philox_rand needs a seed and an offset that are 0-dim int64 tensors")


def reference(
    size: Sequence[int],
    seed: Tensor,
    offset: Tensor,
    distribution: str,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """Compute `philox_rand` with ATen's operators."""
    validate(seed, offset, distribution, dtype)
    count = math.prod(size)
    index = torch.arange(count, device=device).view(size)
    values = PRIMITIVES[distribution].reference(Type(dtype, device=device), seed, offset, index)
    return values, offset + count


def _fake(
    size: Sequence[int],
    seed: Tensor,
    offset: Tensor,
    distribution: str,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    return torch.empty(size, dtype=dtype, device=device), torch.empty_like(offset)


library.impl("philox_rand", reference, "CompositeExplicitAutograd")
torch.library.register_fake(philox_rand, _fake, lib=library)

"""The `autograd.Function` through which a replayed call enters autograd's graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato._torch import autograd as private

USED_UP = (
    "Trying to backward through the graph a second time (or directly access saved tensors after "
    "they have already been freed). Pass retain_graph=True to the first backward to keep them."
)


class Replay(torch.autograd.Function):
    """Gives history to tensors that a compiled forward has already made.

    Its `ctx` has `node` (the `BackwardNode`), `held` (the values kept for the backward), their
    `versions`, and `used` (a bit for each step whose saved tensors are freed). Autograd's own saved
    tensors would all be checked and freed together, where eager checks and frees only those of the
    nodes that it runs.
    """

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, list[Any]], *sources: Tensor | None) -> Any:
        return call[0].begin(ctx, call[1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        found = ctx.node.backward(ctx, grads)
        return (None, *found, None)  # The last is for `_drain`. Autograd ignores a spare None.


def require_unchanged(ctx: Any, watched: Sequence[int]) -> None:
    """Raise as eager does if one of these held tensors has been written since the forward."""
    for index in watched:
        tensor, expected = ctx.held[index], ctx.versions[index]
        (version,) = private.versions_of([tensor])
        if version != expected:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: [{tensor.type()} {list(tensor.shape)}] is at version "
                f"{version}; expected version {expected} instead."
            )

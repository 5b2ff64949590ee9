"""A replayed call's node in autograd's graph, and what it keeps until its backward."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ostinato._torch import autograd as private
from ostinato.ir.derivative import Edge

if TYPE_CHECKING:
    from ostinato.replay.autograd.stages import Stage

USED_UP = (
    "Trying to backward through the graph a second time (or directly access saved tensors after "
    "they have already been freed). Pass retain_graph=True to the first backward to keep them."
)


class Replay(torch.autograd.Function):
    """Gives history to tensors that a compiled forward has already made.

    Its `ctx` holds the `stage`, what the stage `held` of the call's values, their `versions`, and
    a bit for each step that is `used` up. Autograd's own saved tensors would all be checked and
    freed together, where eager checks and frees those of the nodes that it runs.
    """

    @staticmethod
    def forward(ctx: Any, call: "tuple[Stage, list[Any]]", *sources: Tensor | None) -> Any:
        return call[0].begin(ctx, call[1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        found = ctx.stage.backward(ctx, grads)
        return (None, *found, None)  # The last is for a drain; without one, autograd drops it.


class Saved(torch.autograd.Function):
    """Gives a saved tensor its history back, which `anchor` stands for.

    Either `anchor` has that very history, or it is the token of the `Replay` node within which
    `edge` lies. The gradient then waits at that node, which the engine is sure to run afterwards.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, contents: Tensor, edge: Edge | None) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.edge = edge
        return contents.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if ctx.edge is None or grad is None:
            return grad, None, None
        waiting = vars(ctx.next_functions[0][0]).setdefault("waiting", {})
        waiting.setdefault(private.running_task(), []).append((ctx.edge, grad))
        return None, None, None


def waiting_at(ctx: Any) -> list[tuple[Edge, Tensor]]:
    """The gradients of saved tensors that the running backward has left for a `Replay` node."""
    return vars(ctx)["waiting"].pop(private.running_task(), []) if "waiting" in vars(ctx) else []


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

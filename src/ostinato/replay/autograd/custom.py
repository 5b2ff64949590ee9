"""The node of a custom `autograd.Function`, whose own `backward` runs with an imitated `ctx`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato._torch import autograd as private
from ostinato.ir.derivative import Custom
from ostinato.replay.autograd import stepwise
from ostinato.replay.autograd.backward_node import USED_UP, BackwardNode, require_unchanged


class Context:
    """What a `backward` may use of its `ctx`, beside the attributes that `forward` set."""

    __slots__ = ("__dict__", "_unpack", "needs_input_grad")
    _unpack: Callable[[], tuple[Any, ...]] | None
    needs_input_grad: tuple[bool, ...]

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        if self._unpack is None:
            raise RuntimeError(USED_UP)
        return self._unpack()

    saved_variables = saved_tensors

    def maybe_clear_saved_tensors(self) -> None:
        """Do nothing: saved tensors are released when `backward` returns."""


class CustomBackwardNode(BackwardNode):
    """A node that calls the `backward` of a custom `autograd.Function` in Python."""

    def backward(self, ctx: Any, grads: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        step = self.derivative.steps[self.segment.steps[0]]
        custom = step.custom
        assert custom is not None
        if not ctx.used:
            parts = self.stepwise(ctx).evaluate(step.formulas[0])
            if "context" not in vars(ctx):
                ctx.context = Context()
                vars(ctx.context).update(custom.attributes(parts[custom.saved :]))

            def unpack() -> tuple[Any, ...]:
                require_unchanged(ctx, range(len(ctx.versions)))
                return tuple(parts[: custom.saved])

            ctx.context._unpack = unpack
        ctx.context.needs_input_grad = custom.needs_input_grad
        try:
            returned = _call(custom, ctx.context, self._incoming(ctx, custom, grads))
        finally:
            ctx.context._unpack = None
        if not private.task_keeps_graph():
            ctx.used, ctx.held, ctx.call = 1, None, None
        return [grad if edge else None for edge, grad in zip(self.segment.exits, returned)]

    def _incoming(self, ctx: Any, custom: Custom, grads: Sequence[Tensor | None]) -> list[Any]:
        found: dict[int, Tensor] = {}
        for (_, slot), grad in self.arrivals(ctx, grads):
            found[slot] = stepwise.add(found[slot], grad) if slot in found else grad
        for slot, blank in enumerate(custom.blanks):
            if blank and slot not in found:
                found[slot] = torch.zeros(blank.sizes, dtype=blank.dtype, device=blank.device)
        return [found.get(slot) for slot in range(len(custom.blanks))]


def _call(custom: Custom, context: Context, grads: list[Any]) -> tuple[Any, ...]:
    function = custom.function
    backward = function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
    is_boxed = getattr(function, "boxed_grads_call", False)
    returned = backward(context, grads) if is_boxed else backward(context, *grads)
    returned = returned if isinstance(returned, tuple) else (returned,)
    expected = len(custom.needs_input_grad)
    if len(returned) < expected or any(extra is not None for extra in returned[expected:]):
        raise RuntimeError(
            f"function {function.__name__}Backward returned an incorrect number of gradients "
            f"(expected {expected}, got {len(returned)})"
        )
    return returned

"""Lets a checkpoint see a change to Python's state between its forward and its backward.

Eager recomputes by calling the checkpointed function again. A replay runs that function's recorded
operators if the call's guards still hold, and otherwise calls it too.
"""

import contextvars
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from ostinato.ir import recipe as r
from ostinato.ir.derivative import Derivative, Recomputation
from ostinato.ir.graph import Value
from ostinato.runtime.guards import GuardedCall


@dataclass(frozen=True, slots=True)
class Call:
    """One replayed call, for as long as its checkpoints may recompute."""

    #: Gives the inputs of the executable as they are now, or no tuple if a guard fails.
    reload: Callable[[], Any]
    inputs: Sequence[Any]
    #: By slot, the older objects that the checkpointed functions hold.
    objects: Mapping[r.Slot, Any]

    def has_changed(self) -> bool:
        """Return whether a guard of the call now fails, or an input is another object."""
        now = self.reload()
        if type(now) is not tuple:
            return True
        return not (all(map(operator.is_, now, self.inputs)) or all(map(_same, now, self.inputs)))


#: The call whose forward is running.
current: contextvars.ContextVar[Call | None] = contextvars.ContextVar("call", default=None)


def remembering(
    recipe: r.Recipe, run: Callable[..., Any], derivative: Derivative
) -> tuple[r.Recipe, Callable[..., Any]]:
    """Wrap a recipe and its executable so that `current` is set during each call."""
    slots = sorted({slot for block in derivative.recomputed.values() for slot in block.slots})
    loaded = recipe.slots
    # Settings of torch, such as whether grad is on, differ in any backward.
    settings = {s.out for s in recipe.before if type(s) is r.Apply and not s.args}
    guards = tuple(
        step
        for step in recipe.before
        if settings.isdisjoint((getattr(step, "out", None), getattr(step, "of", None)))
    )
    again = r.Recipe(loaded + 1, guards, recipe.inputs, (loaded,), (), loaded)
    reload = GuardedCall(again, lambda *inputs: [inputs]).call

    def remembered(args: Any, kwargs: Any, *rest: Any) -> Any:
        inputs = rest[len(slots) :]
        call = Call(functools.partial(reload, args, kwargs), inputs, dict(zip(slots, rest)))
        token = current.set(call)
        try:
            return run(*inputs)
        finally:
            current.reset(token)

    return replace(recipe, inputs=(r.ARGS, r.KWARGS, *slots, *recipe.inputs)), remembered


def _same(now: Any, before: Any) -> bool:
    return now is before or (not isinstance(now, Tensor) and now == before)


class _StopRecomputation(Exception):
    """Ends a checkpointed function once it has saved its last tensor."""


def saved_in_python(
    block: Recomputation, parts: Sequence[Any], objects: Mapping[r.Slot, Any]
) -> dict[Value, Tensor]:
    """Call a checkpointed function again. Return what it saves, and raise what eager would."""
    found: list[Tensor] = []

    def pack(tensor: Tensor) -> Tensor:
        found.append(tensor.detach())
        if block.stops_early and len(found) == len(block.saved):
            raise _StopRecomputation
        return found[-1]

    tracked = [p.detach().requires_grad_() if on else p for p, on in zip(parts, block.tracked)]
    function, args = block.make([*tracked, objects])
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x), torch.enable_grad():
            function(*args)
    except _StopRecomputation:
        pass
    if len(found) != len(block.saved):
        raise CheckpointError(
            "torch.utils.checkpoint: A different number of tensors was saved during the original "
            f"forward and recomputation: {len(block.saved)}, and then {len(found)}."
        )
    saved = {value: tensor for value, tensor in zip(block.saved, found) if value}
    for value, tensor in saved.items():
        type_ = value.type
        if (type_.sizes, type_.dtype, type_.device) != (tensor.shape, tensor.dtype, tensor.device):
            raise CheckpointError(
                "torch.utils.checkpoint: Recomputed values have different metadata than during "
                f"the forward pass: {tensor.dtype} {list(tensor.shape)} for {type_}."
            )
    return saved

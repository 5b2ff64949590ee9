"""Gives the gradients that `autograd.grad` returns the strides that they have in eager.

A formula is recorded for one layout of its gradient, but eager's result follows the layout that
arrives. So the formulas are run once for each layout, with no gradient fitted, to see the strides.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato._torch.recording import unseen
from ostinato._torch.schemas import aten_name
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.derivative import Derivative, Edge, flow, zeros_of
from ostinato.ir.graph import Type, Value
from ostinato.ir.prims import Prim
from ostinato.replay.autograd import stepwise

Strides = tuple[int, ...]

_log = logging.getLogger("ostinato")


class _Unfitted(stepwise.Stepwise):
    """Runs formulas only for their strides. It recomputes nothing, so values may be wrong."""

    def fit(self, grad: Tensor | None, type_: Type) -> Tensor:
        return zeros_of(type_) if grad is None else grad

    def older(self, value: Value) -> Any:
        if value in self.derivative.recomputed and not value.type.number:
            return zeros_of(value.type)
        return 1 if value in self.derivative.recomputed else super().older(value)


def in_eager(
    derivative: Derivative,
    among: Sequence[int],
    held: Mapping[int, Any],
    arrivals: Sequence[tuple[Edge, Tensor]],
) -> dict[Edge, Strides]:
    """Return the strides of each gradient that leaves these steps, if they can be found."""
    formulas = (formula for index in among for formula in derivative.steps[index].formulas)
    if not all(isinstance(n.op, Prim) or aten_name(n.op) for f in formulas for n in f.nodes):
        return {}  # A custom operator may have effects.
    try:
        with unseen(), torch.no_grad():
            run = _Unfitted(derivative, held, lambda contents, _: contents, None).run
            given = [(edge, grad.detach()) for edge, grad in arrivals]
            left = flow(derivative.steps, among, given, run, stepwise.add)
    except Exception as error:
        reraise_interrupt(error)
        _log.debug("the strides of a gradient could not be found", exc_info=True)
        return {}
    return {edge: grad.stride() for edge, grad in left.items() if grad.layout == torch.strided}


def laid_out(grad: Tensor | None, strides: Strides | None) -> Tensor | None:
    """Return `grad` with these strides. Along a stride of 0, its elements must be equal."""
    if grad is None or strides is None or grad.stride() == strides or not grad.numel():
        return grad
    shape = grad.shape
    if grad.requires_grad and 0 in strides:  # Its equal elements may have different derivatives.
        return grad
    if all(size == 1 or old == new for size, old, new in zip(shape, grad.stride(), strides)):
        return grad.as_strided(shape, strides)
    distinct = grad[tuple(slice(None if stride else 1) for stride in strides)]
    copy = grad.new_empty_strided(distinct.shape, strides).copy_(distinct)
    return copy.as_strided(shape, strides)

"""Makes a packed or transformed copy of a constant operand, once for all the plans that use it."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ostinato._torch.ops import without_autocast
from ostinato._torch.tensor_abi import plainly
from ostinato.ir.graph import Type
from ostinato.ir.interpreter import window
from ostinato.plan.steps import Constant, Ref

#: Turns an operand into a new tensor, with torch's operators. Equal ones must do the same, so make
#: it a frozen dataclass with a `__call__`.
Preparation = Callable[[Tensor], Tensor]

#: By each constant, its copies. A copy lives only as long as some plan holds it.
_COPIES = WeakIdKeyDictionary()


def can_prepare(operand: Ref) -> bool:
    """Return whether an operand holds the same elements in every run, at any sizes."""
    is_fixed = operand.type.is_fixed and type(operand.offset) is int
    return is_fixed and isinstance(operand.buffer, Constant)


def prepared(operand: Ref, prepare: Preparation) -> Ref:
    """Return an operand that holds `prepare(operand)`, for one that `can_prepare` accepts."""
    assert isinstance(operand.buffer, Constant)
    whole, key = operand.buffer.tensor, (operand.type, operand.offset, prepare)
    copies = _COPIES.setdefault(whole, weakref.WeakValueDictionary())
    if (copy := copies.get(key)) is None:
        with plainly(), torch.no_grad(), without_autocast():
            copy = copies[key] = prepare(window(whole, operand.type, operand.offset))
    return Ref(Constant(copy), Type.of(copy))

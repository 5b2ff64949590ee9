"""Which descriptors only read a word of their object, and where that word is."""

import collections
import ctypes
import functools
import types
from typing import Any, NamedTuple

import torch

from ostinato._torch.recording import TENSOR_HOOKS
from ostinato._torch.tensor_abi import WORD, plainly, word_at
from ostinato.ir.recipe import ABSENT

_DEFINITION = 5 * WORD  # where a member descriptor points to its `PyMemberDef`
_IF_NULL = {6: None, 16: ABSENT}  # for T_OBJECT and T_OBJECT_EX


class Member(NamedTuple):
    """In an instance of `owner`, the object at `offset`, or `if_null` if there is none."""

    owner: type
    offset: int
    if_null: Any


class _Definition(ctypes.Structure):
    """The start of CPython's `PyMemberDef`."""

    _fields_ = (("name", ctypes.c_char_p), ("type", ctypes.c_int), ("offset", ctypes.c_ssize_t))


def find(descriptor: Any) -> Member | None:
    """Return the word that a descriptor reads, or None if it may compute something."""
    if type(descriptor) is types.GetSetDescriptorType:
        return _plain_getters().get(descriptor)
    if type(descriptor) is not types.MemberDescriptorType:
        return None
    found = _Definition.from_address(word_at(id(descriptor) + _DEFINITION))
    if found.type not in _IF_NULL:
        return None
    return Member(descriptor.__objclass__, found.offset, _IF_NULL[found.type])


@functools.cache
def _plain_getters() -> dict[Any, Member]:
    """Return the getters that compute nothing, each found by storing a value and seeking it."""

    def function() -> None:
        pass

    of_functions = vars(types.FunctionType)
    with plainly():
        tensor = torch.empty(0, device="cpu", requires_grad=True)
        samples: list[tuple[Any, Any, Any, Any]] = [
            (vars(types.CellType)["cell_contents"], types.CellType(), object(), ABSENT),
            (of_functions["__code__"], function, function.__code__, None),
            (of_functions["__defaults__"], function, (0,), None),
            (of_functions["__kwdefaults__"], function, {}, None),
            *((hooks, tensor, collections.OrderedDict(), None) for hooks in TENSOR_HOOKS),
        ]
        found = {}
        for descriptor, sample, stored, if_null in samples:
            descriptor.__set__(sample, stored)
            owner = descriptor.__objclass__
            places = range(0, owner.__basicsize__, WORD)
            offsets = [at for at in places if word_at(id(sample) + at) == id(stored)]
            if len(offsets) == 1:
                found[descriptor] = Member(owner, offsets[0], if_null)
    return found

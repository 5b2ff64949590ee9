"""The functions that a region's code calls. It runs as Python only when it is recorded."""

import threading
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

from ostinato.replay.recording_lock import enclosing_recorder
from ostinato.wrappers.regions import arrays

_UNBOUND: Any = object()


class _Current(threading.local):
    invocation: "Invocation"


_current = _Current()


class Invocation:
    """One run of a region as Python, and a context in which the functions below serve that run."""

    def __init__(
        self, function: FunctionType, names: Sequence[str], rare: Callable[[int], CodeType]
    ) -> None:
        """`names` are the variables that hold arrays. `rare` gives the code of a rare block."""
        self.function, self.rare = function, rare
        self.arrays = {name: value_of(function, name) for name in names}
        #: Whether it has turned out that tensors cannot stand in for the arrays.
        self.needs_arrays = False
        #: The rare block that has run, if any.
        self.rare_taken: int | None = None

    def __enter__(self) -> "Invocation":
        self._outer: Any = getattr(_current, "invocation", None)
        _current.invocation = self
        return self

    def __exit__(self, *_: object) -> None:
        _current.invocation = self._outer


def value_of(function: FunctionType, name: str) -> Any:
    """Return what a variable of a region holds now, or a placeholder if it is unbound."""
    if name not in (free := function.__code__.co_freevars):
        return function.__globals__.get(name, _UNBOUND)
    assert function.__closure__
    try:
        return function.__closure__[free.index(name)].cell_contents
    except ValueError:
        return _UNBOUND


def is_bound(function: FunctionType, name: str) -> bool:
    return value_of(function, name) is not _UNBOUND


def run_rare(number: int) -> None:
    """Run a block that was left out of the region. That ends the recording."""
    invocation = _current.invocation
    invocation.rare_taken, region = number, invocation.function
    _refuse("it takes a branch that it seldom does")
    FunctionType(invocation.rare(number), region.__globals__, None, None, region.__closure__)()


def variable(name: str) -> Any:
    """Return the value of a variable that a rare block has just assigned."""
    return value_of(_current.invocation.function, name)


def indexed(thing: Any) -> Any:
    """Return the object of a subscript whose index is an array."""
    _current.invocation.needs_arrays |= type(thing) not in arrays.TENSORS
    return thing


def converter(function: Any) -> Any:
    """Return what to call in place of a function whose operand is an array."""
    if arrays.is_converter(function):
        return arrays.for_tensors(function)
    _current.invocation.needs_arrays = True
    return function


def as_index(name: str, tensor: Tensor) -> Any:
    """Return what stands for the array in the variable `name`, as an index."""
    _current.invocation.needs_arrays |= tensor.dtype not in (torch.int64, torch.int32, torch.bool)
    given = as_operand(name, tensor)
    return tensor.long() if given is tensor and tensor.dtype is torch.int32 else given


def as_operand(name: str, tensor: Tensor) -> Any:
    """Return the tensor for the array in the variable `name` if that will do, or else its value."""
    invocation = _current.invocation
    now = value_of(invocation.function, name)
    is_alike = tensor.is_inference() == torch.is_inference_mode_enabled()
    if now is invocation.arrays[name] and is_alike and not invocation.needs_arrays:
        return tensor
    invocation.needs_arrays = True
    _refuse("it works on a NumPy array")
    if now is _UNBOUND:
        raise NameError(f"name {name!r} is not defined", name=name)
    return now


def _refuse(reason: str) -> None:
    if recorder := enclosing_recorder():
        with recorder.tape.working():
            recorder.tape.refuse(reason)

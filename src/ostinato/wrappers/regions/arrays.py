"""Gives a region tensors in place of the NumPy arrays that it would turn into tensors.

The recorder can guard an array only by its contents, so a region that read one would never replay.
It is instead given a tensor over the array's memory, which it then converts as eager would have.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor

#: The classes that take an array for an index as they take a tensor.
TENSORS = (Tensor, torch.nn.Parameter)
_TYPED = ("Float", "Double", "Half", "Long", "Int", "Short", "Char", "Byte", "Bool")
_CONSTRUCTORS = (Tensor, *(getattr(torch, f"{name}Tensor") for name in _TYPED))
_CONVERTERS = frozenset(map(id, (torch.as_tensor, torch.from_numpy, torch.tensor, *_CONSTRUCTORS)))


def as_input(array: Any) -> Tensor | None:
    """Return a tensor over the memory of `array`, if torch can make one with no warning."""
    if type(array) is not numpy.ndarray or not (array.ndim and array.flags.writeable):
        return None
    try:
        return torch.from_numpy(array)
    except (TypeError, ValueError):  # for its dtype or its strides
        return None


def is_converter(function: Any) -> bool:
    return id(function) in _CONVERTERS


def for_tensors(converter: Any) -> Callable[..., Tensor]:
    """Return what gives for an array's tensor what `converter` gives for the array."""
    return functools.partial(_convert, converter)


def _convert(converter: Any, given: Any, **options: Any) -> Tensor:
    takes_options = converter is torch.as_tensor or converter is torch.tensor
    if not isinstance(given, Tensor) or (options and not takes_options):
        return converter(given.numpy() if isinstance(given, Tensor) else given, **options)
    if converter is torch.from_numpy:  # Each conversion has its own version counter.
        return given.data
    if not takes_options:
        return given.data.to(torch.get_default_dtype() if converter is Tensor else converter.dtype)
    converted = torch.as_tensor(given, **options)
    if converted is not given:
        return converted
    return given.clone() if converter is torch.tensor else given.data

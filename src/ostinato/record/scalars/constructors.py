"""Tensors that are made from numbers which change between calls."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ostinato._torch import recording as private
from ostinato._torch.tracing import ONE_HOT
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.graph import leaves, substitute
from ostinato.record.operators import Operators
from ostinato.record.scalars import numbers
from ostinato.record.scalars.symbolic import store, symbol_for

#: The torch functions that `from_data` handles.
TAKES_DATA = ("tensor", "as_tensor", "asarray", "new_tensor", "new", "call_tensor_class")
_TYPED = type(torch.FloatTensor)


def is_tensor_class(callee: Any) -> bool:
    """Return whether `callee` is `Tensor`, `LongTensor` or the like, whose calls no mode sees."""
    return callee is Tensor or type(callee) is _TYPED


def call_tensor_class(kind: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Call a tensor class, as a torch function that the function mode sees."""
    if torch.overrides.has_torch_function_unary(None):  # which asks only about modes
        return torch.overrides.handle_torch_function(call_tensor_class, (), kind, *args, **kwargs)
    return kind(*numbers.pin_all(args), **numbers.pin_all(kwargs))


def from_data(operators: Operators, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Make a tensor from a list. Its proxies and tensors are written in after, as operators."""
    name = func.__name__
    at = int(name in ("new_tensor", "new", "call_tensor_class"))
    if "data" in kwargs and len(args) == at:
        args = (*args, kwargs.pop("data"))
    data = args[at] if len(args) > at else None
    are_sizes = name in ("new", "call_tensor_class") and type(data) not in (list, tuple)
    varying = [] if are_sizes or isinstance(data, Tensor) else list(_varying(data, ()))
    blank = None
    if varying and not private.transforms_are_active():
        blank = tried(func, *substitute(args, numbers.real, numbers.ScalarProxy), **kwargs)
    if blank is None:
        with operators.tape.working():
            lists = [item for item in (*args[at:], *kwargs.values()) if type(item) in (list, tuple)]
            for leaf in leaves(lists):
                if isinstance(leaf, Tensor):
                    operators.pin_contents(leaf)
        return func(*numbers.pin_all(args), **numbers.pin_all(kwargs))
    with private.unseen():
        requires_grad = blank.requires_grad
        blank = blank.detach()
        for index, _ in varying:
            blank[index] = 0
    result = torch.ops.aten.lift_fresh.default(blank)
    with torch.no_grad():
        for index, element in varying:
            if isinstance(element, Tensor):
                result[index].copy_(element.reshape(()))
            else:
                store(result[index], element)
    return result.requires_grad_(requires_grad)


def filled(func: Any, args: Any, kwargs: Any) -> Tensor:
    """Run `full` with a proxy, as a fill of zeros whose type gives the same dtype."""
    if "fill_value" in kwargs and "size" not in kwargs:
        kwargs = dict(kwargs)
        args = (*args, kwargs.pop("fill_value"))
    ends_in_proxy = args and numbers.is_number(args[-1]) and "fill_value" not in kwargs
    if not ends_in_proxy or kwargs.get("requires_grad"):
        return func(*numbers.pin_all(args), **numbers.pin_all(kwargs))
    zero = type(numbers.real(args[-1]))(0)
    blank = func(*numbers.pin_all(args[:-1]), zero, **numbers.pin_all(kwargs))
    return blank.fill_(symbol_for(args[-1]))


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Compute `one_hot` by `scatter_`. Torch's own reads the extreme indices to check them."""
    if tensor.dtype != torch.int64 or num_classes == -1:
        return ONE_HOT(tensor, num_classes)
    return tensor.new_zeros((*tensor.shape, num_classes)).scatter_(-1, tensor.unsqueeze(-1), 1)


def checked_one_hot(operators: Operators, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Run `one_hot` by `scatter_` where it succeeds, and otherwise raise torch's own error."""
    args, kwargs = numbers.pin_all((args, kwargs))
    if func is ONE_HOT and args and not private.transforms_are_active():
        if operators.tape.is_symbolic or tried(func, *args, **kwargs) is not None:
            return one_hot(*args, **kwargs)
    return func(*args, **kwargs)


def tried(func: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    """Return the result of a call that no mode sees, or None if it raises."""
    try:
        with private.unseen():
            return func(*args, **kwargs)
    except Exception as error:
        reraise_interrupt(error)
        return None


def _varying(data: Any, index: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(data, list | tuple):
        for at, element in enumerate(data):
            yield from _varying(element, (*index, at))
    elif numbers.is_number(data) or isinstance(data, Tensor):
        yield index, data

"""Python's `max` and `min` for proxies. They choose on the tape, where a comparison would check."""

import types
from collections.abc import Callable
from typing import Any

from ostinato.record.scalars import numbers

_PROXIES = (numbers.Float, numbers.Int)
_SEQUENCES = (tuple, list, types.GeneratorType)
_EMPTY = object()


def _lifted(original: Callable[..., Any]) -> Callable[..., Any]:
    is_max, comparison = original is max, "gt" if original is max else "lt"

    def lifted(*args: Any, **kwargs: Any) -> Any:
        given = args[0] if len(args) == 1 else args
        if kwargs or not args or type(given) not in _SEQUENCES:
            return original(*args, **kwargs)
        items = iter(given)
        if (best := next(items, _EMPTY)) is _EMPTY:
            return original(())
        for item in items:
            has_proxy = type(item) in _PROXIES or type(best) in _PROXIES
            if has_proxy and (chosen := numbers.choose(comparison, item, best)) is not None:
                best = chosen
            elif item > best if is_max else item < best:
                best = item
        return best

    return lifted


#: By its name, what takes the place of each built-in.
LIFTED = {function.__name__: _lifted(function) for function in (max, min)}


def original_of(callee: Any) -> Any:
    """Return the built-in that `callee` stands for, by whose rules its operands are judged."""
    return max if callee is LIFTED["max"] else min if callee is LIFTED["min"] else callee

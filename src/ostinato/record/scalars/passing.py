"""Follows proxies by their values, through functions that hand them straight to an operator.

Such a parameter is a `double` or an `int64_t` in C++, which can carry no symbol.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch

from ostinato._torch import ambient
from ostinato.ir.graph import leaves, substitute
from ostinato.patches import Assigned
from ostinato.record.operators import Operators
from ostinato.record.philox_rules import COARSEST_PROBABILITY
from ostinato.record.scalars import numbers

_DRAWS = ("normal", "normal_", "uniform_", "bernoulli", "bernoulli_", "exponential_", "randint")
_FUSED_STEPS = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
#: The places and names of options on which no derivative depends.
_OPTIONS = {
    "layer_norm": (4, "eps"),
    "batch_norm": (6, "momentum"),
    "instance_norm": (6, "momentum"),
}

#: The names of the functions that `call` is for.
HANDLED = frozenset({*_DRAWS, *_FUSED_STEPS, *_OPTIONS})


class _Passing(dict[Any, Any]):
    """Proxies by their values. It counts how often operators have been given each."""

    def __init__(self, proxies: Iterator[tuple[Any, Any]]) -> None:
        super().__init__(proxies)
        self.uses = dict.fromkeys(self, 0)

    def __getitem__(self, value: Any) -> Any:
        self.uses[value] += 1
        return super().__getitem__(value)


def call(operators: Operators, func: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Call `func`, and pin each proxy that its operator's arguments could be mistaken for."""
    given = leaves((args, tuple(kwargs.values())))
    scalars = [numbers.real(each) for each in given if isinstance(each, int | float)]
    scalars += 0, 1  # These are defaults, which may reach the operator too.
    kind = numbers.Int if func is torch.randint else numbers.Float
    is_under_philox = ambient.dispatch_mode_count() > 1 + operators.tape.is_symbolic
    passing = _Passing(
        (_shown(name, numbers.real(each)), each)
        for each in _candidates(name, args, kwargs, is_under_philox)
        if type(each) is kind and scalars.count(numbers.real(each)) == 1
    )
    shown = {id(number): value for value, number in passing.items()}

    def settled(number: Any) -> Any:
        return shown[id(number)] if id(number) in shown else numbers.pin(number)

    args, kwargs = substitute((args, kwargs), settled, numbers.ScalarProxy)
    with Assigned(operators, passing=passing):
        result = func(*args, **kwargs)
    # A second use was of an equal number that C++ read from a tensor or from one of NumPy's types.
    for value in [value for value, uses in passing.uses.items() if uses != 1]:
        numbers.pin(passing[value])
    return result


def _shown(name: str, value: Any) -> Any:
    """Return what to pass for a value. Torch tells a mode nothing of one that equals the default.

    No uniform number lies between a half and the float below it, so both give the same draws.
    """
    return math.nextafter(0.5, 0) if name == "bernoulli_" and value == 0.5 else value


def _candidates(name: str, args: Any, kwargs: Any, is_under_philox: bool) -> list[Any]:
    """Return the arguments with which nothing computes on their way to the operator."""
    given = [*args, *kwargs.values()]
    if name in _OPTIONS:
        place, keyword = _OPTIONS[name]
        found = [*args[place : place + 1], kwargs.get(keyword)]
        is_on_cpu = bool(args) and args[0].is_cpu
        return [x for x in found if is_on_cpu and numbers.is_number(x) and numbers.real(x) % 1]
    if name in _FUSED_STEPS:
        return given if args[0][0].is_cpu else []
    if is_under_philox:  # Its rules compute with the parameters.
        chances = [x for x in given if name.startswith("bernoulli") and numbers.is_number(x)]
        return [p for p in chances if p >= COARSEST_PROBABILITY and p <= 1 - COARSEST_PROBABILITY]
    return given

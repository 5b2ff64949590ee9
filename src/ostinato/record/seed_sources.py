"""Follows seeds from NumPy, where programs draw and split them, to the generators that they seed.

In a call that seeds, an integer that NumPy draws is a changing number, and so are the words that a
`SeedSequence` makes of one. Any other use of NumPy's generators still refuses the call.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy

from ostinato.ir import prims
from ostinato.ir.generator import draw_integer, seed_words
from ostinato.ir.graph import Stream, Value, leaves, substitute
from ostinato.record.bytecode.instructions import Instruction, loads_method
from ostinato.record.bytecode.stack import reachable_in
from ostinato.record.scalars import numbers
from ostinato.record.state import calls, kinds
from ostinato.record.state.walk import Walk
from ostinato.record.tape import Tape

_DRAWS = {numpy.random.RandomState: "randint", numpy.random.Generator: "integers"}
_MIXED = ("entropy", "spawn_key")


def draws_integers(callee: Any, args: list[Any]) -> bool:
    """Return whether `callee(*args)` is a draw of the kind that may give a seed."""
    method = _DRAWS.get(type(args[0])) if args else None
    return method is not None and callee is getattr(type(args[0]), method)


class SeedSources:
    """Gives the sites of one call a recording function in place of each of those two callees."""

    def __init__(self, tape: Tape, walk: Walk) -> None:
        self.tape, self._streams = tape, walk.streams

    def in_place_of(self, outer: Any, callee: Any, args: list[Any]) -> Callable[..., Any] | None:
        """Return what to call instead of `outer`, which leads to `callee(*args)`, if anything."""
        if outer is numpy.random.SeedSequence:
            return self._sequence if any(map(numbers.is_number, leaves(args))) else None
        is_draw = draws_integers(callee, args) and type(outer) is not functools.partial
        return functools.partial(self._draw, outer) if is_draw else None

    def _draw(self, outer: Any, /, *given: Any, **kwargs: Any) -> Any:
        tape, (given, kwargs), places = self.tape, numbers.pin_all((given, kwargs)), []
        with tape.working():
            source, *args = calls.innermost(outer, list(given))[1]
            read: Any = kinds.stream_state(source)
            # If the generator has moved otherwise, its first state stays, and refuses the call.
            places = [
                at
                for at, (seen, was) in enumerate(self._streams)
                if seen.thing is source and was == read(source)
            ]
        result = outer(*given, **kwargs)
        with tape.working():
            is_integer = type(result) in (int, numpy.int64) and abs(int(result)) < numbers.INT_LIMIT
            if places and tape.live and is_integer and _are_plain(args, kwargs):
                value, method = Value(numbers.INT), _DRAWS[type(source)]
                tape.call(draw_integer, (Stream(source), method, *args), [value], kwargs)
                self._streams[places[0]] = self._streams[places[0]][0], read(source)
                if numbers.is_number(
                    numbers.new_proxy(tape, value, int(result))
                ):  # It checks the size.
                    return _proxy(tape, value, result)
        return result

    def _sequence(self, /, *args: Any, **kwargs: Any) -> Any:
        is_followed = False
        with self.tape.working():
            entropy = args[0] if args else kwargs.get("entropy")
            is_plain = entropy is not None and _are_plain(args, kwargs)
            is_followed = is_plain and _only_generates(sys._getframe(1))
        if is_followed:
            return _Sequence(self.tape, args, kwargs)
        return numpy.random.SeedSequence(*numbers.pin_all(args), **numbers.pin_all(kwargs))


class _Sequence:
    """A `SeedSequence` of changing numbers, for code that calls only its `generate_state`."""

    def __init__(self, tape: Tape, args: Any, kwargs: Any) -> None:
        self._tape = tape
        # Only the entropy and the key may change, and any that are not negative will do.
        kwargs = {
            key: numbers.pin(arg) if key not in _MIXED else arg for key, arg in kwargs.items()
        }
        self._given = substitute((args, kwargs), numbers.unlisted, numbers.ScalarProxy)
        with tape.working():
            for number in filter(numbers.is_number, leaves((args, [*kwargs.values()]))):
                bool(numbers.to_int(int, prims.trunc, number) < 0)  # Asking makes it a check.
        args, kwargs = substitute(self._given, numbers.real, numbers.ScalarProxy)
        self._real = numpy.random.SeedSequence(*args, **kwargs)

    def generate_state(self, /, *args: Any, **kwargs: Any) -> Any:
        tape = self._tape
        words = self._real.generate_state(*numbers.pin_all(args), **numbers.pin_all(kwargs))
        with tape.working():
            is_plain = words.dtype == numpy.uint32 and len(words) and tape.live
            if is_plain and _takes_items(_following(sys._getframe(1))):
                args, kwargs = substitute(self._given, numbers.operand, numbers.ScalarProxy)
                values = [Value(numbers.INT) for _ in words]
                tape.call(seed_words, (len(words), *args), values, kwargs)
                return tuple(_proxy(tape, *pair) for pair in zip(values, words))
        numbers.pin_all(self._given)
        return words


def _proxy(tape: Tape, value: Value, number: Any) -> Any:
    tape.has_numpy_integers |= type(number) is not int
    return numbers.Int(tape, value, number)


def _are_plain(args: Any, kwargs: dict[str, Any]) -> bool:
    kinds_given = {type(numbers.real(leaf)) for leaf in leaves((args, [*kwargs.values()]))}
    return kinds_given <= {int, bool, type(None), numpy.int64, numpy.uint32}


def _following(frame: FrameType) -> list[Instruction]:
    """Return the instructions after the call that `frame` is making."""
    return [step for step in _steps(frame) if step.offset > frame.f_lasti]


def _steps(frame: FrameType) -> list[Instruction]:
    return [step for step in reachable_in(frame.f_code) if step.opname != "EXTENDED_ARG"]


def _takes_items(steps: list[Instruction]) -> bool:
    """Return whether these instructions do with an array only what a tuple does alike."""
    names = [step.opname for step in steps[:2]]
    is_item = names == ["LOAD_CONST", "BINARY_SUBSCR"] and type(steps[0].argval) is int
    return is_item or names[0] == "UNPACK_SEQUENCE"


def _only_generates(frame: FrameType) -> bool:
    """Return whether the result of the call that `frame` is making has only that one use."""

    def generates(step: Instruction) -> bool:
        return loads_method(step) and step.argval == "generate_state"

    first, steps = _following(frame)[0], _steps(frame)
    if first.opname != "STORE_FAST" or {"locals", "vars", "_getframe"} & {*frame.f_code.co_names}:
        return generates(first)
    return all(
        step.opname == "STORE_FAST" or (step.opname == "LOAD_FAST" and generates(after))
        for step, after in itertools.pairwise(steps)
        if "FAST" in step.opname and first.argval in leaves(step.argval)
    )

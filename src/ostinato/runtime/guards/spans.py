"""Tests whether spans of addresses overlap, for the guards `Apart` and `Distinct`.

A block of words keeps the spans sorted between calls, with the last verdict. Few addresses move
from one call to the next, so there is usually little to sort, and often nothing to decide.
"""

import array
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ostinato.cpu.builder import Module, Value, i64
from ostinato.runtime.capi.python import WORDS

_SWEEP = "sweep"
_COUNT, _VERDICT, _SPANS = range(3)
_FIRST, _SLOT, _ITEMSIZE, _LENGTH, _SPAN_WORDS = range(5)  # a written span's length is negated
_UNKNOWN = -1
_NEARLY_SORTED = 16


class Span(NamedTuple):
    """The addresses of the object in `slot`. A negative `itemsize` means: measure at each call."""

    slot: int
    itemsize: int
    length: int
    written: bool


def block(spans: Sequence[Span]) -> array.array:
    """Return the words in which `apart` keeps these spans between calls."""
    rows = [
        (0, span.slot, span.itemsize, -span.length if span.written else span.length)
        for span in spans
        if span.length
    ]
    return array.array("q", [len(rows), _UNKNOWN, *itertools.chain.from_iterable(rows)])


def apart(
    block: Value,
    locate: Callable[[Value, Value], Value],
    measure: Callable[[Value], Value] | None = None,
) -> Value:
    """Return whether no written span meets another. `locate(slot, itemsize)` gives a start."""
    b, block = block.b, block.to(WORDS)
    moved = b.variable(0)
    with b.loop(block[_COUNT]) as i:
        span = block + _SPANS + i * _SPAN_WORDS
        itemsize = abs(span[_ITEMSIZE])
        if measure:
            with b.when(span[_ITEMSIZE] < 0, likely=False):
                length = measure(span[_SLOT]) * itemsize
                span[_LENGTH] = b.select(span[_LENGTH] < 0, -length, length)
                block[_VERDICT] = _UNKNOWN
        first = locate(span[_SLOT], itemsize)
        moved.value += (first != span[_FIRST]).to(i64)
        span[_FIRST] = first
    with b.when((moved.value != 0) | (block[_VERDICT] == _UNKNOWN)):
        block[_VERDICT] = b.call(_SWEEP, i64, block + _SPANS, block[_COUNT], moved.value)
    return block[_VERDICT] != 0


def define_sweep(module: Module) -> None:
    """Define the function that sorts spans, and tests whether the written ones are apart."""
    with module.function(_SWEEP, i64, [WORDS, i64, i64], export=False) as b:
        spans, count, moved = b.args
        _sort(spans, count, b.select(moved <= _NEARLY_SORTED, 1, count // 2))
        any_end, written_end = b.variable(0), b.variable(0)
        with b.loop(count) as i:
            span = spans + i * _SPAN_WORDS
            first, written = span[_FIRST], span[_LENGTH] < 0
            with b.when(first < b.select(written, any_end.value, written_end.value), likely=False):
                b.ret(0)
            end = first + abs(span[_LENGTH])
            any_end.value = b.max(any_end.value, end)
            written_end.value = b.select(written, end, written_end.value)
        b.ret(1)


def _sort(spans: Value, count: Value, widest_gap: Value) -> None:
    """Sort spans by their starts with Shell's sort, which from a gap of 1 is insertion sort."""
    b = spans.b
    gap = b.variable(widest_gap)

    def row(index: Value) -> Value:
        return spans + index * _SPAN_WORDS

    with b.repeat() as finished:
        with b.loop(gap.value, count) as i:
            moving, place = row(i).load(lanes=_SPAN_WORDS), b.variable(i)
            with b.while_(lambda: place.value >= gap.value) as placed:
                earlier = row(place.value - gap.value)
                b.jump_if(earlier[_FIRST] <= moving.lane(_FIRST), placed)
                row(place.value).store(earlier.load(lanes=_SPAN_WORDS))
                place.value -= gap.value
            row(place.value).store(moving)
        b.jump_if(gap.value == 1, finished)
        gap.value = b.max(gap.value * 5 // 11, 1)

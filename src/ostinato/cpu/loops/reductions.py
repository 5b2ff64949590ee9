"""Running reductions: each lane keeps its own state, and lanes combine at the end if they must."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ostinato.cpu import vmath
from ostinato.cpu.builder import Builder, Type, Value, f32, f64, i32
from ostinato.cpu.loops.schedule import LoopSchedule
from ostinato.ir import prims

State = Sequence[Value]
# Past this many additions in a row, float32 sums are kept in float64.
MAX_FLOAT32_CHAIN = 128


@dataclass(frozen=True, slots=True)
class _Rule:
    """How a reduction combines states, starting from zero, the lowest (-1) or the highest (1).

    `follow` is a quicker `combine`, for when all of the right state comes after the left.
    """

    combine: Callable[[State, State], State]
    start: int
    follow: Callable[[State, State], State] | None = None


def _by(prim: prims.Prim) -> Callable[[State, State], State]:
    return lambda left, right: [vmath.emit(prim, left[0], right[0])]


def _first_extreme(beats: Callable[[Value, Value], Value]) -> Callable[[State, State], State]:
    def combine(left: State, right: State) -> State:
        (best, best_at), (x, at) = left, right
        wins, ties = beats(x, best), x == best
        if x.type.is_float:
            is_nan, best_is_nan = x != x, best != best
            wins |= is_nan & ~best_is_nan
            ties |= is_nan & best_is_nan
        wins |= ties & (at < best_at)
        return [x.b.select(wins, x, best), x.b.select(wins, at, best_at)]

    return combine


def _later_extreme(yields: Callable[[Value, Value], Value]) -> Callable[[State, State], State]:
    def follow(left: State, right: State) -> State:
        (best, best_at), (x, at) = left, right
        stays = yields(x, best) | (best != best)
        return [x.b.select(stays, best, x), x.b.select(stays, best_at, at)]

    return follow


_RULES = {
    "sum": _Rule(_by(prims.add), 0),
    "amax": _Rule(_by(prims.maximum), -1),
    "amin": _Rule(_by(prims.minimum), 1),
    "argmax": _Rule(_first_extreme(operator.gt), -1, _later_extreme(operator.le)),
    "argmin": _Rule(_first_extreme(operator.lt), 1, _later_extreme(operator.ge)),
}


def _extreme(sign: int, element: Type) -> float:
    if element.is_float:
        return sign * math.inf if sign else 0.0
    if element.is_unsigned:
        return (sign > 0) * (2**element.bits - 1)
    return sign * 2 ** (element.bits - 1) - (sign > 0)


class Accumulator:
    """The running state of one reduction, whose operands have the types `elements`."""

    def __init__(
        self, b: Builder, name: str, elements: Sequence[Type], lanes: int, schedule: LoopSchedule
    ) -> None:
        self._b, self._rule, self._adds = b, _RULES[name], name == "sum"
        self._result = elements[-1]
        self._step = (len(schedule.reduced) == 1 and self._rule.follow) or self._rule.combine
        first, *indices = elements
        if first is f32 and self._adds and schedule.chain > MAX_FLOAT32_CHAIN:
            first = f64
        # Lanes of one width go together.
        if first is f32 and schedule.chain * schedule.count < 2**31:
            indices = [i32 for _ in indices]
        starts = [(_extreme(self._rule.start, first), first), *((0, e) for e in indices)]
        self._state = [b.variable(start, element.vector(lanes)) for start, element in starts]

    def add(self, operands: State, fresh: Value | None) -> None:
        """Take in one step's operands. A sum skips the repeated lanes, which are not `fresh`."""
        b, state = self._b, [variable.value for variable in self._state]
        if self._adds and fresh is not None:
            operands = [b.select(fresh, operands[0], 0)]
        alike = [b.value(x.to(old.type.element), old.type) for x, old in zip(operands, state)]
        for variable, value in zip(self._state, self._step(state, alike)):
            variable.value = value

    def collapse(self) -> None:
        """Combine the lanes into one."""
        state: State = [variable.value for variable in self._state]
        while (lanes := state[0].type.lanes) > 1:
            low, high = range(lanes // 2), range(lanes // 2, lanes)
            halves = ([value.shuffle(half) for value in state] for half in (low, high))
            state = self._rule.combine(*halves)
        self._state = [self._b.variable(value) for value in state]

    @property
    def result(self) -> Value:
        return self._state[-1].value.to(self._result)

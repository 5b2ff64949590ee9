"""What a function may spend on being replayed, and what it has spent.

Work is estimated from counts, and never read from a clock. A replay rounds otherwise than eager, so
a seeded run gives the same bits twice only if the same calls are replayed. The unit of work is
about a microsecond of a slow processor.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from ostinato.ir.graph import Graph, Node, Value
from ostinato.record.recording import Recording
from ostinato.record.tape import Meter

SECOND = 1_000_000

#: A function's allowance is the larger of this much work and this many of its own recordings.
ALLOWANCE, RECORDINGS_ALLOWED = 4 * SECOND, 5
#: Entries that come to be replayed can raise the allowance to this many times its size.
MAX_GROWTH = 4
#: Once the process has wasted more than the first, the second takes the place of `ALLOWANCE`.
PROCESS_ALLOWANCE, SMALL_ALLOWANCE = 30 * SECOND, 1 * SECOND
#: The shares of the work of eager calls, and of the work that replays save, that repay a debt.
EAGER_SHARE, SAVED_SHARE = 1 / 30, 1 / 2
#: Entries may lose this much work, plus that of this many eager calls, before they are dropped.
MAX_LOSS, MAX_LOST_CALLS = SECOND / 100, 32
#: Guards that fail within this much work are never a reason to drop an entry.
FREE_MISS = 1

#: Calls are rare if there are this many replays for each, and no more than this many in a burst.
RARE, BURST = 8, 4

# The work of each thing that is counted: in an eager call,
OPERATOR, _EVENT, _ELEMENT = 4, 0.1, 0.001
# in a recording,
_RECORDING, _SEEN_OPERATOR, _NODE, _SEEN_EVENT, _OBJECT = 3000, 25, 50, 8, 35
# in a symbolic run, besides that of its recording,
_SYMBOLIC_RUN, _SYMBOLIC_OPERATOR = 60_000, 500
# in a compile,
_COMPILED_NODE, _COMPILED_GUARD, _COMPILED_STEP = 80, 12, 600
#: and in a replay. An exit also has to be noted in Python.
GUARD, STEP, ATEN_CALL, EXIT = 0.005, 0.1, 3, 15

# A call that was refused part-way is taken to do at least this much.
_UNSEEN_CALL = 200
# How many times faster these are than writing one element in eager on the CPU.
_MULTIPLY_ADDS, _FUSED, _ON_GPU = 30, 3, 50
_aten = torch.ops.aten
_MATMULS = tuple(op.default for op in (_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm))


class Work(NamedTuple):
    """The estimated work of one call."""

    #: To run it eagerly, and to record it.
    eager: float = 0.0
    recording: float = 0.0
    #: The work on tensors' elements that a replay still has to do.
    elements: float = 0.0


class ProcessAccount:
    """The work that all functions have wasted, less what they have all earned since."""

    def __init__(self) -> None:
        self.debt = 0.0

    @property
    def allowance(self) -> float:
        """The least allowance of a function. It always has room for a first compile besides."""
        return ALLOWANCE if self.debt <= PROCESS_ALLOWANCE else SMALL_ALLOWANCE


process = ProcessAccount()


class Account:
    """One function's debt for recording and compiling, and its loss from misses and exits.

    Calls repay the debt, and the allowance is whole again once they have. So over a long run a
    function spends `EAGER_SHARE` of its own work at most, plus `SAVED_SHARE` of what it saves.
    """

    def __init__(self, first_allowance: float = math.inf) -> None:
        """Until its first compile, it may spend only `first_allowance` on recordings."""
        self._first_allowance = first_allowance
        self.debt = self.spent = 0.0
        #: The work of failed guards and exits, less what replays have saved.
        self.loss = 0.0
        #: The work of the call that was last recorded, which eager calls are taken to repeat.
        self.call = Work()
        self._largest = self._symbolic = 0.0
        self._most_operators = self._most_events = 0
        self._growth = self._promised = 0.0
        self._has_compiled = False
        self._wasted = self._spare_calls = self._to_pass_over = 0.0

    @property
    def allowance(self) -> float:
        """The debt at which it stops recording, before entries have raised that.

        Symbolic runs that fail must leave a small function room to compile each size separately.
        """
        least, own = process.allowance, RECORDINGS_ALLOWED * self._largest
        if not self._has_compiled:
            least = min(least, self._first_allowance + self._symbolic)
        return max(least + min(self._symbolic, least - own), own)

    @property
    def is_losing(self) -> bool:
        return self.loss > self._max_loss

    @property
    def _max_loss(self) -> float:
        return MAX_LOSS + MAX_LOST_CALLS * self.call.eager

    def room(self, shares: int = 1) -> float:
        """Return how much more it may spend.

        Where there are signs of many more kinds of call, each of which would need an entry, it gets
        only one of several `shares` of its allowance.
        """
        if shares > 1:
            return self.allowance / shares - self.debt
        return min(self.allowance + self._growth, MAX_GROWTH * self.allowance) - self.debt

    def meter(self, max_operators: int) -> Meter:
        """Return a meter that stops a recording which is far longer than any yet, and too dear."""
        if not self._largest:
            return Meter(max_operators)
        room = self.room()
        operators = max(int(room / (_SEEN_OPERATOR + _NODE)), 2 * self._most_operators)
        events = max(int(room / _SEEN_EVENT), 2 * self._most_events)
        return Meter(min(max_operators, operators), events)

    def recorded(self, meter: Meter, is_whole: bool) -> None:
        """Charge for a recording. Unless it `is_whole`, the meter saw only a part of the call."""
        operators, events = meter.operators, meter.events
        eager, replayed = _on_elements(meter.nodes)
        eager += OPERATOR * max(operators, 1) + _EVENT * events
        if not is_whole:
            eager = max(eager, self.call.eager, meter.objects, _UNSEEN_CALL)
        recording = _RECORDING + _SEEN_OPERATOR * operators + _NODE * len(meter.nodes)
        recording += _SEEN_EVENT * events + _OBJECT * meter.objects
        self.call = Work(eager, recording, replayed)
        symbolic = meter.symbolic_runs * (
            recording + _SYMBOLIC_RUN + _SYMBOLIC_OPERATOR * operators
        )
        self.debt += recording + symbolic
        self.spent += recording + symbolic
        self._symbolic += symbolic
        self._largest = max(self._largest, recording)
        self._most_operators = max(self._most_operators, operators)
        self._most_events = max(self._most_events, events)

    def compiled(self, recording: Recording, steps: int) -> None:
        """Charge for compiling the last recording, and promise a larger allowance if it replays."""
        work = compile_work(recording, steps)
        self._promised += 2 * (2 * self.call.recording + work)
        self.debt += work
        self.spent += work
        if (cost := 2 * self.call.recording + work) > SMALL_ALLOWANCE / 2:
            self._to_pass_over = cost / 4
        if not self._has_compiled:
            self._has_compiled, self._growth, self._promised = True, self.debt, 0.0

    def passes_over(self) -> bool:
        """Return whether a call is too rare to be recorded, given the debt and a compile's cost."""
        is_dear = self.debt > process.allowance / 2 or self._to_pass_over > 0
        if not is_dear or self._spare_calls < 1:
            return False
        self._spare_calls -= 1
        self._to_pass_over -= self.call.eager
        return True

    def replayed(self, calls: int, saved: float) -> None:
        """Credit some replays, and the work that they have saved."""
        self._spare_calls = min(self._spare_calls + calls / RARE, BURST)
        self._growth, self._promised = self._growth + self._promised, 0.0
        self.lose(-saved)
        self._repay(SAVED_SHARE * saved)

    def ran_eagerly(self, calls: int) -> None:
        earned = EAGER_SHARE * calls * self.call.eager
        self.loss = max(self.loss - earned, min(self.loss, 0.0))
        self._repay(earned)

    def lose(self, work: float) -> None:
        """Add to the loss. Old savings make up for only so much, since programs change."""
        self.loss = max(self.loss + work, -4 * self._max_loss)

    def forgive(self) -> None:
        """Drop the debt and the loss, for work that the user has asked for."""
        self.debt = self.loss = self._to_pass_over = 0.0

    def write_off(self) -> None:
        """Tell the process that the debt was wasted, but for what any function may spend."""
        wasted = max(self.debt - SMALL_ALLOWANCE, self._wasted)
        process.debt += wasted - self._wasted
        self._wasted = wasted

    def _repay(self, work: float) -> None:
        process.debt = max(process.debt - work, 0.0)
        self._wasted = max(self._wasted - work, 0.0)
        self.debt = max(self.debt - work, 0.0)
        if not self.debt:
            self._growth = 0.0


def known_work(graph: Graph) -> Work:
    """Return the work of a call whose graph is known without recording it."""
    eager, replayed = _on_elements(graph.nodes)
    return Work(eager + OPERATOR * len(graph.nodes), 0.0, replayed)


def compile_work(recording: Recording, steps: int) -> float:
    """Return the work of a compile into `steps`, whether or not its kernels are on disk."""
    nodes, guards = len(recording.graph.nodes), len(recording.recipe.before)
    return _COMPILED_NODE * nodes + _COMPILED_GUARD * guards + _COMPILED_STEP * steps


def _on_elements(nodes: Iterable[Node]) -> tuple[float, float]:
    """Return the work that these nodes do on tensors' elements: in eager, and in a replay."""
    eager = replayed = 0.0
    for node in nodes:
        made = node.writes or [each for each in node.results if each and not each.base]
        if not made or made[0].type.number:
            continue
        work = _ELEMENT * sum(map(_count, made)) * max(_depth(node) / _MULTIPLY_ADDS, 1)
        if made[0].type.device.type != "cpu":
            work /= _ON_GPU
        eager += work
        replayed += work / _FUSED if torch.Tag.pointwise in getattr(node.op, "tags", ()) else work
    return eager, replayed


def _depth(node: Node) -> float:
    """Return how many multiply-adds go into each element of the node's result."""
    if node.op is _aten.convolution.default:
        return _count(node.args[1], slice(1, None))
    if any(node.op is op for op in _MATMULS):
        return _count(node.args[-1], slice(-2, -1))
    return 1


def _count(value: Value, dimensions: slice = slice(None)) -> int:
    """Return the product of a value's sizes, leaving out any that are symbolic."""
    count = 1
    for size in value.type.sizes[dimensions]:
        count *= size if type(size) is int else 1
    return count

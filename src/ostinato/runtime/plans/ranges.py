"""Shows a recorded call's `record_function` ranges around the steps of its plan.

A run asks once whether a profiler is on. If so it calls only C, which no signal handler interrupts.
"""

from ostinato._torch import profiling
from ostinato.cpu.builder import Value, i64, void
from ostinato.diagnostics import Source
from ostinato.ir.ranges import changes_among
from ostinato.plan.steps import Loop, Plan, main_source
from ostinato.runtime.capi import python
from ostinato.runtime.machine import Table
from ostinato.runtime.plans.runner import Runner, instruction, release_gil, take_gil


@instruction
def ask_profiler(m: Runner, is_on: Value, flags: Value, flag: Value) -> None:
    found = m.b.call("PyDict_GetItemWithError", i64, flags, flag)
    m.slots[is_on] = (found == python.known(m.b, "_Py_TrueStruct")).to(i64)


@instruction
def change_ranges(m: Runner, is_on: Value, begin: Value) -> None:
    """For each `(slot, name)`, end the range in the slot, and begin another if there is a name."""
    b, (count, words) = m.b, m.tail(2)
    with b.when(m.slots[is_on] != 0, likely=False):
        had_gil = m.thread.value == 0
        take_gil.emit(m)
        with b.loop(count) as i:
            slot, name = words[2 * i], words[2 * i + 1]
            m.release(slot)
            with b.when(name != 0):
                m.slots[slot] = python.call(begin, name)
                b.call("PyErr_Clear", void)  # It may be too late to exit.
        with b.when(~had_gil):
            release_gil.emit(m)


class RangeEncoder:
    """Writes the instructions for a plan's ranges. A plan that has no ranges gets none."""

    def __init__(self, plan: Plan, table: Table) -> None:
        self._table, self._changes = table, changes_among(_sources(plan))
        depths = {depth for changes in self._changes.values() for depth, _ in changes}
        self._handles = [table.slots() for _ in depths]
        #: The slot that says whether they are being shown.
        self.is_on = table.slots()

    @property
    def owned(self) -> list[int]:
        """The slots that a run must release if it exits, in order."""
        return self._handles[::-1]

    def start(self) -> None:
        if self._changes:
            flag = map(self._table.keep, (profiling.FLAGS, profiling.FLAG))
            self._table.emit(ask_profiler, self.is_on, *flag)

    def before(self, step: int) -> None:
        if changes := self._changes.get(step):
            keep, handles = self._table.keep, self._handles
            tail = [(handles[depth], 0 if name is None else keep(name)) for depth, name in changes]
            self._table.emit(change_ranges, self.is_on, keep(profiling.begin_range), tail=tail)


def _sources(plan: Plan) -> list[Source | None]:
    """Return the source whose ranges each step runs in.

    The planner moves work on single numbers far ahead of the rest of its range. Such a step takes
    no time, so it joins the next one, and does not split the range that it has landed in.
    """
    found: list[Source | None] = []
    to_come = set()
    for step in reversed(plan.steps):
        source = main_source(step)
        ranges = source.ranges if source else ()
        if type(step) is not Loop or step.kernel.sizes or step.kernel.reduced:
            to_come.add(ranges)
        elif ranges in to_come:
            source = found[-1]
        found.append(source)
    return found[::-1]

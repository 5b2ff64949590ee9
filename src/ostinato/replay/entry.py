"""An entry of a cache: one recording, compiled, that can answer a whole call."""

import copy
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ostinato import workers
from ostinato.diagnostics import Refusal, Source, refusal_for
from ostinato.ir import prims
from ostinato.ir.graph import Graph
from ostinato.ir.specialise import Sizes
from ostinato.plan.steps import Call
from ostinato.record.heap import without_collections
from ostinato.record.recording import Recording
from ostinato.replay import budget
from ostinato.replay.call_stats import CallStats
from ostinato.replay.compiler import compile_graph
from ostinato.replay.late import LateCompiles
from ostinato.replay.lowering import DeferredGraph, Symbols, left_to_lapack
from ostinato.runtime.executable import Executable
from ostinato.runtime.guards import GuardedCall
from ostinato.runtime.guards.updates import find_updates

# Work is only estimated, so a second path is compiled unless it would clearly lose.
_MARGIN = 1.5
_serials = itertools.count()

_log = logging.getLogger("ostinato")


class Entry:
    """`call(args, kwargs)` checks the guards, runs the executable and applies the effects."""

    def __init__(
        self,
        recording: Recording,
        stats: CallStats,
        executable: Executable | None = None,
        work: budget.Work | None = None,
        calls_lapack: bool = False,
    ) -> None:
        """`executable` is the recording's graph, if another entry has compiled that already.

        `work` is that of the call that was recorded, if there was one.
        """
        self.recording, self._stats, self.calls_lapack = recording, stats, calls_lapack
        #: Its place among all entries by age, and its number in reports once one has shown it.
        self.serial, self.number = next(_serials), 0
        self._credited = 0
        #: The forward's, and then each backward's as it comes to be needed.
        self.executables = [executable] if executable else []
        #: How often it has exited since a call of the function was last replayed.
        self.exits = 0
        self.late = LateCompiles()
        recipe, derivative, sizer = recording.recipe, recording.derivative, recording.sizer
        for probe in recording.prober.probes if recording.prober else ():
            probe.run = self._compile_probe(probe.graph, probe.given)
        updates = find_updates(recipe, recording.graph)
        run: Callable[..., list[Any]]
        if derivative is None:
            run = executable or self._compile(recording.graph)
        elif sizer:
            from ostinato.replay.symbolic.bridge import SymbolicBridge

            run = SymbolicBridge(
                derivative, self._compile, sizer.example, recording.bumps, self.late.run
            )
        else:
            from ostinato.replay.autograd import Bridge

            run = Bridge(derivative, self._compile, recording.bumps, self.late.run)
        #: What gives its results their history, if gradients flow out of the call.
        self.bridge: Any = run if derivative else None
        if derivative and derivative.recomputed:
            from ostinato.replay.autograd.checkpoints import remembering

            recipe, run = remembering(recipe, run, derivative)
        self.guarded = GuardedCall(recipe, run, updates)
        self.call = self.guarded.call

        plan, work = self.executables[0].plan, work or budget.known_work(recording.graph)
        #: How many steps a replay runs. On a GPU, each node is taken for one.
        self.steps = len(plan.steps if plan else recording.graph.nodes)
        calls = sum(type(step) is Call for step in plan.steps) if plan else 0
        self._guards_work = budget.GUARD * len(recipe.before)
        self._run_work = budget.STEP * self.steps + budget.ATEN_CALL * calls + work.elements
        #: The work of a replay, and how much less that is than an eager call's.
        self.work = self._guards_work + self._run_work
        self.saves = max(work.eager - self.work, 0.0)
        #: The work of its guards in a call that misses them, once a back-off has measured that.
        self.miss_work: float | None = None

    @property
    def replays(self) -> int:
        return self.guarded.replays

    def take_savings(self) -> float:
        """Return the work that its replays have saved since this was last called."""
        before, self._credited = self._credited, self.replays
        return (self._credited - before) * self.saves

    @property
    def can_be_shared(self) -> bool:
        """Whether a copy can serve another wrapper.

        A GPU's executable holds addresses, and a checkpoint tests the first wrapper's guards again.
        Another wrapper's matrices may not need LAPACK.
        """
        derivative = self.recording.derivative
        is_private = self.calls_lapack or (derivative and derivative.recomputed)
        return bool(self.executables[0].plan) and not is_private

    def with_constant(self, old: Any, new: Any) -> "Entry":
        """Return a copy that shares the executables, and whose guards load `new` for `old`."""
        twin = copy.copy(self)
        twin.guarded = self.guarded.with_constant(old, new)
        twin.recording = replace(self.recording, recipe=twin.guarded.recipe)
        twin.call, twin.exits, twin.miss_work = twin.guarded.call, 0, None
        twin.serial, twin.number, twin._credited = next(_serials), 0, 0
        return twin

    def exit_work(self, exit_: prims.Exit | None) -> float:
        """Return the work that a replay throws away when it exits in this way."""
        return self._guards_work + self._run_work * (exit_.progress if exit_ else 1.0)

    def failing_line(self) -> Source | None:
        """Return the line of the check at which it last exited, or the best guess."""
        exit_ = self.executables[0].last_exit
        failed = exit_.sources if exit_ else ()
        checks = [node for node in self.recording.graph.nodes if node.op is prims.check]
        checks.sort(key=lambda node: prims.OUTCOME not in node.args[1])
        lines = [node.source for node in checks if not failed or node.source in failed]
        return next(iter([*lines, *failed]), None)

    @property
    def refusal(self) -> Refusal | None:
        """Why one of its executables must no longer be used, if that is so."""
        return next((each.refusal for each in self.executables if each.refusal), None)

    def _compile(self, graph: Graph | DeferredGraph, sizes: Sizes | None = None) -> Executable:
        sizer, began = self.recording.sizer, time.perf_counter()
        graph = left_to_lapack(graph) if self.calls_lapack else graph
        executable = compile_graph(graph, sizer and self._symbols(sizes or sizer.example))
        if self.executables:  # The cache times the first, with the rest of the entry.
            self._stats.seconds.compiling += time.perf_counter() - began
        self.executables.append(executable)
        return executable

    def _compile_probe(self, graph: Graph, given: frozenset[str]) -> Executable:
        if not given:
            return compile_graph(graph)
        sizer = self.recording.sizer
        example = Sizes({k: size for k, size in sizer.example.bindings.items() if k in given})
        return compile_graph(graph, self._symbols(example))

    def _symbols(self, example: Sizes) -> Symbols:
        assumptions = self.recording.sizer.signature.assumptions
        return Symbols(example, assumptions, self._stats.count_program, self.late.run)


def make_entry(
    recording: Recording,
    stats: CallStats,
    twin: Entry | None,
    work: budget.Work | None,
    calls_lapack: bool,
) -> Entry | Refusal:
    """Compile a recording, or return why that fails. A `twin` has compiled its graph already."""
    began = time.perf_counter()
    try:
        with workers.postponed(), without_collections():
            executable = twin.executables[0] if twin else None
            entry = Entry(recording, stats, executable, work, calls_lapack)
    except Exception as error:
        stats.seconds.compiling += time.perf_counter() - began
        return refusal_for(error)
    if twin is None:
        was_cached, seconds = entry.executables[0].was_cached, time.perf_counter() - began
        stats.count_program(was_cached, seconds)
        _log.info("%s %s in %.2f s", "loaded" if was_cached else "compiled", stats.name, seconds)
    return entry


def pays_to_follow(exited: list[Entry]) -> bool:
    """Return whether a replay would still gain if these entries were tried first, and exited.

    This has to be foreseen, since Python hears nothing of a call that any entry takes.
    """
    every = sum(entry.exit_work(entry.executables[0].last_exit) for entry in exited)
    usual = every * (len(exited) + 1) / (2 * len(exited))
    largest = max(exited, key=lambda entry: entry.work + entry.saves)
    return usual + largest.work <= _MARGIN * (largest.work + largest.saves) + budget.EXIT

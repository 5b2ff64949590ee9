"""Runs a plan on the CPU, as one native call."""

import bisect
import functools
import itertools
from dataclasses import replace
from typing import Any

from ostinato.cpu import tracks
from ostinato.cpu.kernels import Launches, compile_kernels
from ostinato.ir.graph import Graph
from ostinato.ir.prims import Exit
from ostinato.ir.specialise import Sizes
from ostinato.passes import optimise
from ostinato.plan import make_plan
from ostinato.plan.forms import LINEAR_ALGEBRA
from ostinato.plan.steps import Call, Fresh, Plan, Product, Ref
from ostinato.runtime.draws import with_exact_draws
from ostinato.runtime.executable import Executable, bytes_in
from ostinato.runtime.plans import donations, pauses, runner
from ostinato.runtime.plans.cache import planned
from ostinato.runtime.plans.encoder import PlanEncoder


class StepExit(Exit):
    """An exit at `plan.steps[step]`. `step` is None if the exit was not within a step."""

    def __init__(self, plan: Plan, step: int | None) -> None:
        self.step = step
        if step is None:
            super().__init__(
                "an input is not of the recorded type, a setting differs, or memory ran out"
            )
            return
        failed = plan.steps[step]
        self.progress, self.sources = (step + 1) / len(plan.steps), failed.sources
        what = "a check failed"
        if isinstance(failed, Call):
            what = f"{failed.node.op} raised, or its result changed size"
        elif isinstance(failed, Product) and isinstance(failed.form, LINEAR_ALGEBRA):
            what, self.needs_lapack = "a matrix was nearly singular or out of range", True
        super().__init__(f"{what} at {failed.sources[0]}" if failed.sources else what)


class CpuExecutable(Executable):
    """Runs a plan, given the launches of its kernels.

    Native callers use `entry` and `state`: see `runner`.
    """

    plan: Plan

    def __init__(self, plan: Plan, launches: Launches, encoded: PlanEncoder | None = None) -> None:
        self.plan, self._launches = plan, launches
        self.entry, make_builtin = runner.load()
        encoded = encoded or PlanEncoder(plan, launches)
        self.state, self._words, self._starts = encoded.state, encoded.words, encoded.starts
        self._clock, self._spares = encoded.clock, encoded.spares
        self.tracks, self.accounts = encoded.tracks, encoded.accounts
        self._run = make_builtin(self.state)
        self._run_without_donors = functools.partial(self._run, None)

    def __call__(self, *inputs: Any) -> list[Any]:
        """Return the outputs, or raise `StepExit` with nothing changed."""
        outputs = self._run_without_donors(*inputs)
        if type(outputs) is int:
            raise self._exit_at(outputs)
        return outputs

    def call_with(self, *donors_and_inputs: Any) -> list[Any]:
        outputs = self._run(*donors_and_inputs)
        if type(outputs) is int:
            raise self._exit_at(outputs)
        return outputs

    def spare_for(self, output: int) -> int | None:
        ref = self.plan.outputs[output]
        is_whole = isinstance(ref.buffer, Fresh) and ref == Ref(ref.buffer, ref.buffer.type)
        is_fixed = all(type(n) is int for n in (*ref.type.sizes, *ref.type.strides))
        return self._spares[ref.buffer] if is_whole and is_fixed else None

    @property
    def bytes_held(self) -> int:
        return bytes_in(self.state)

    @property
    def last_exit(self) -> StepExit | None:
        """The most recent exit on any thread, whether or not Python made the call."""
        return self._exit_at(position) if (position := self.last_exit_place) else None

    @property
    def last_exit_place(self) -> int:
        return self._words[runner.Header.LAST_EXIT]

    def timed(self, sizes: Sizes | None) -> "CpuExecutable":
        return self

    def profile(self, *inputs: Any) -> list[float]:
        """Run once, writes and draws included, and give the seconds that each step took."""
        self._timed(*inputs)
        clock = self._timed._clock
        times = [whole * 10**9 + nanoseconds for whole, nanoseconds in zip(clock[::2], clock[1::2])]
        return [(end - start) / 1e9 for start, end in itertools.pairwise(times)]

    @functools.cached_property
    def _timed(self) -> "CpuExecutable":
        if self._clock:
            return self
        timed = PlanEncoder(self.plan, self._launches, timed=True, tracks=self.tracks)
        return CpuExecutable(self.plan, self._launches, timed)

    def _exit_at(self, position: int) -> StepExit:
        step = bisect.bisect_right(self._starts, position) - 1
        return StepExit(self.plan, step if 0 <= step < len(self.plan.steps) else None)


def compile_for_cpu(graph: Graph) -> CpuExecutable:
    """Take a recorded graph with fixed sizes through the passes, the planner and LLVM."""
    plan, was_cached = planned(graph, _plan)
    executable = compile_plan(plan)
    executable.was_cached = was_cached
    return executable


def _plan(graph: Graph) -> Plan:
    return make_plan(with_exact_draws(optimise(graph)))


def compile_plan(plan: Plan) -> CpuExecutable:
    paused = pauses.choose(plan).steps
    donated = donations.choose(plan, max(paused, default=0))
    chosen = tracks.choose(plan, paused, [donated.step] if donated else [])
    parts = tuple(part for step in plan.steps for part in chosen.parts(step))
    launches = compile_kernels(replace(plan, steps=parts))
    return CpuExecutable(plan, launches, PlanEncoder(plan, launches, tracks=chosen))

"""A function or a module with gates: its counters, its regions, and the keeping of them in step."""

import ast
import functools
import itertools
import logging
import sys
from collections.abc import Iterator
from types import CodeType
from typing import TYPE_CHECKING, Any

from ostinato.wrappers.regions import syntax
from ostinato.wrappers.regions.gates import AS_IT_IS, CLOSED, Counter, Frame, Gates, Prologue
from ostinato.wrappers.regions.gating import Gating
from ostinato.wrappers.regions.outline import Cut
from ostinato.wrappers.regions.planner import Failure, Plan, Planner
from ostinato.wrappers.regions.region import Region
from ostinato.wrappers.regions.source import key_of
from ostinato.wrappers.regions.syntax import Block, Span, span_of
from ostinato.wrappers.regions.variables import Variables

if TYPE_CHECKING:
    from ostinato.wrappers.regions.program import Regions
    from ostinato.wrappers.regions.survey import Survey

#: A block is looked at again each time that its runs have grown by this factor.
_GROWTH = 8
#: A survey that has met tensors goes on for this many events, to see what is around a short loop.
_LEAST_EVENTS = 6_000
#: After this many runs with no tensor work, a loop runs ungated though some branch is yet to run.
_DORMANT = 1_000
#: It is not even counted, if a run has fewer events than this.
_TIGHT = 40
#: The block around a loop of this many turns is not surveyed until it could be compiled.
_LONG_LOOP = 32

_log = logging.getLogger("ostinato")


class Unit:
    """The gated form of one function or module."""

    def __init__(self, regions: "Regions", variables: Variables) -> None:
        self.regions, self.variables = regions, variables
        self.original = code = variables.definition.code
        self.name, self.file, self.key = code.co_qualname, code.co_filename, key_of(code)
        self.gating, self.gates = Gating(variables), Gates()
        self.gates.wake = self._wake
        blocks, hot = self.gating.blocks, regions.policy.hot_runs
        self._counters = [Counter(self.gates, f"due{at}", hot) for at in range(len(blocks))]
        self._numbers = {block[0]: at for at, block in enumerate(blocks)}
        self._planner = Planner(variables, regions.tallies, self.runs)
        self._visits = [0] * len(blocks)
        self._surveyed: set[int] = set()
        #: The blocks in which the last survey began part-way, with their runs by then.
        self._begun_in: dict[int, int] = {}
        self._suspected: set[Counter] = set()
        self._explored: set[ast.AST] = set()
        self.plan = Plan()
        self.active: dict[Cut, Region] = {}
        loops = (n for n in syntax.walk(self.gating.body) if isinstance(n, syntax.LOOPS))
        own = (loop for loop in loops if loop.body[0] in self._numbers)
        self._loops = {self._numbers[loop.body[0]]: span_of(loop) for loop in own}
        self._set_gates()

    @functools.cached_property
    def code(self) -> CodeType:
        """The gated code of a function."""
        return self.gating.compile(self._prologue)

    @functools.cached_property
    def shared_code(self) -> CodeType:
        """The gated code of a function, fit to take the place of its own."""
        return self.gating.compile(self._prologue, is_shared=True)

    def module_code(self, scope: dict[str, Any]) -> CodeType:
        """Return the gated code of a module, for one run in `scope`."""
        return self.gating.compile(Frame(self.gates, scope))

    def runs(self, block: Block) -> int:
        """Return how often a block has run in place."""
        return self._counters[self._numbers[block[0]]].runs

    def replan(self) -> None:
        """Plan again from all that is now known, and keep the regions that are compiled."""
        fixed = {cut: each.work for cut, each in self.active.items() if each.is_compiled}
        self.plan = self._planner.plan(self.gating.body, fixed)
        earlier, self.active = self.active, {}
        for cut, (work, block) in self.plan.cuts.items():
            self.active[cut] = (
                earlier.pop(cut) if cut in earlier else Region(self, cut, work, block)
            )
        self.regions.retire(earlier.values())
        self._set_gates()
        self._put_off_surveys()

    def cut_again(self, region: Region, failure: Failure) -> None:
        """Replace a region that does not replay by smaller ones."""
        refusal = failure.refusal
        _log.info("the region at %s is cut: %s (%s)", region.source, refusal.reason, refusal.source)
        with self.regions.lock:
            self.regions.replan(self._planner.learn(region.cut, failure))
            if region.cut in self.active:
                self.regions.replan(self._planner.halve(region.cut, refusal))

    def wake_at(self, span: Span) -> bool:
        """Return whether a hot block holds a place that runs operators.

        If that is news, the innermost such block is surveyed again at its next run.
        """
        around = map(self._counters.__getitem__, self._around(span))
        hot = [counter for counter in around if counter.runs >= self.regions.policy.hot_runs]
        if hot and not any(tally.operators for _, tally in self._planner.tallies_in(span)):
            self._suspected.add(hot[-1])
            hot[-1].wake_at(0)
            self._set_gates()
        return bool(hot)

    def _around(self, span: Span) -> list[int]:
        """Return the numbers of the blocks that hold a place, the outermost first."""
        return [at for at, b in enumerate(self.gating.blocks) if span_of(b[0], b[-1]).covers(span)]

    @property
    def _prologue(self) -> Prologue:
        code = self.original
        return Prologue(
            self.gates, [*dict.fromkeys(code.co_varnames + code.co_cellvars), *code.co_freevars]
        )

    def _set_gates(self) -> None:
        gates: dict[str, Any] = {f"run{at}": CLOSED for at in self.gating.runs.values()}
        gates |= {f"run{self.gating.runs[c.nodes[0]]}": each for c, each in self.active.items()}
        gates |= {f"enter{at}": self._entrance(node) for node, at in self.gating.calls.items()}
        for at in self._loops:
            is_dormant = self._is_dormant(at) and self._counters[at] not in self._suspected
            gates[f"on{at}"] = not is_dormant
            gates[f"live{at}"] = not (is_dormant and self._is_tight(at))
        for name, gate in gates.items():
            setattr(self.gates, name, gate)

    def _entrance(self, call: ast.AST) -> Any:
        """Return what a call's callee goes through."""
        if call in self.plan.entered:
            return self.regions.enter
        span = span_of(call)
        is_known = call in self._explored or any(self._planner.tallies_in(span))
        if is_known or not self.regions.policy.explores:
            return AS_IT_IS
        is_in_loop = any(loop.covers(span) for loop in self._loops.values())
        return functools.partial(self._explore, call, is_in_loop, itertools.count(1))

    def _explore(self, call: ast.AST, is_in_loop: bool, calls: Iterator[int], callee: Any) -> Any:
        """Follow a cold call, unless a comprehension keeps making it and it runs no operator."""
        if not next(calls) % _DORMANT and not self.regions.has_work(callee):
            self._explored.add(call)
            self._set_gates()
        return self.regions.explore(is_in_loop, callee)

    def _is_dormant(self, number: int) -> bool:
        """Return whether a loop's body has nothing to do with tensors, and so needs no gates."""
        body = self.gating.blocks[number]
        tallies = [tally for _, tally in self._planner.tallies_in(span_of(body[0], body[-1]))]
        if any(tally.operators for tally in tallies) or self._has_regions(body):
            return False
        return self._counters[number].runs >= _DORMANT

    def _is_tight(self, number: int) -> bool:
        """Return whether a loop's body is so short that counting would slow it, and all has run."""
        body, planner = self.gating.blocks[number], self._planner
        calls = (node for node in syntax.walk(body) if isinstance(node, ast.Call))
        is_known = all(any(planner.tallies_in(span_of(call))) for call in calls)
        return is_known and sum(planner.work_of(each).events for each in body) < _TIGHT

    def _has_regions(self, block: Block) -> bool:
        span = span_of(block[0], block[-1])
        return any(span.covers(cut.span) for cut in self.active)

    def _wake(self, number: int) -> None:
        """Survey a block that has become hot, or hotter, unless all of it is accounted for."""
        counter, block = self._counters[number], self.gating.blocks[number]
        counter.count_waking()
        runs, span = counter.runs, span_of(block[0], block[-1])
        counter.wake_at(_GROWTH * runs)
        if self.regions.control.is_closed:
            return counter.wake_at(runs + _DORMANT if self.regions.control.is_sealed else runs + 1)
        if runs < (cold_runs := self.regions.policy.cold_runs) and self._holds_long_loop(number):
            return counter.wake_at(cold_runs)
        if self.regions.is_surveying or not self._needs_survey(number):
            self._set_gates()
            return
        seen: set[Span] = set()
        least = 0 if number in self._surveyed else _LEAST_EVENTS
        self._begun_in = {at: self._counters[at].runs for at in self._around(span) if at != number}

        def is_over(survey: "Survey", now: Span) -> bool:
            # The counter alone would not do, as other threads move it too.
            has_ended = (counter.runs > runs and now in seen) or not span.covers(now)
            seen.add(now)
            return has_ended and not 0 < survey.operators < survey.events < least

        self.regions.survey(sys._getframe(1), is_over)

    def _holds_long_loop(self, number: int) -> bool:
        """Return whether a survey of a block would mostly watch a loop that is known already."""
        block, runs = self.gating.blocks[number], self._counters[number].runs
        span = span_of(block[0], block[-1])
        inner = (at for at in self._surveyed if at in self._loops and span.covers(self._loops[at]))
        return any(self._counters[at].runs > _LONG_LOOP * runs for at in inner)

    def _put_off_surveys(self) -> None:
        """Count a survey for each block that it has passed through, whichever block began it."""
        for number, (block, counter) in enumerate(zip(self.gating.blocks, self._counters)):
            tallies = self._planner.tallies_in(span_of(block[0], block[-1]))
            if (visits := sum(tally.visits for _, tally in tallies)) > self._visits[number]:
                self._visits[number] = visits
                if self._begun_in.get(number) == counter.runs:
                    continue
                self._surveyed.add(number)
                self._suspected.discard(counter)
                counter.wake_at(_GROWTH * max(counter.runs, self.regions.policy.hot_runs))

    def _needs_survey(self, number: int) -> bool:
        """Return whether a block may be doing tensor work of which nothing is known.

        Once it has been surveyed, that can only be in a callee that has no gates.
        """
        block = self.gating.blocks[number]
        covered = [cut for cut in self.active if cut.span.covers(span_of(block[0], block[-1]))]
        if covered and not any(cut.rare for cut in covered):
            return False
        if number not in self._surveyed or self._counters[number] in self._suspected:
            return True
        if self.regions.policy.explores:  # The sampler finds such a callee at less cost.
            return False
        kept = (each for each in self.plan.kept if each.block is block and not each.reason)
        return any(map(self._planner.may_hide_work, kept)) and self.regions.account.has_room()

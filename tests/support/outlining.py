"""Gates all the code of a module, and runs its regions as plain calls, with nothing recorded."""

import ast
import collections
import contextlib
import inspect
import itertools
import sys

from ostinato.replay.policy import RegionPolicy
from ostinato.wrappers.regions import invocation, region, source, syntax
from ostinato.wrappers.regions.gates import CLOSED
from ostinato.wrappers.regions.gating import FRAME, operands_of
from ostinato.wrappers.regions.outline import Cut, outline
from ostinato.wrappers.regions.planner import Work
from ostinato.wrappers.regions.program import Regions

_NEVER_HOT = RegionPolicy(hot_runs=sys.maxsize)
#: A gate then closes, since some tests have loops of a million turns.
_MOST_RUNS = 200
_NO_FUNCTIONS = {FRAME, "<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"}


def no_cuts(block, accepts):
    return ()


def whole_runs(block, accepts):
    for is_accepted, run in itertools.groupby(block, accepts):
        if is_accepted:
            yield _cut(block, *run)


def runs_without_branches(block, accepts):
    """Whole runs, in which every branch that can be is left out as rare."""
    for cut in whole_runs(block, accepts):
        yield Cut(cut.nodes, cut.remaining, tuple(_branches(cut.nodes)))


def statements(block, accepts):
    return (_cut(block, each) for each in block if accepts(each))


def simple_statements(block, accepts):
    """The statements with no blocks, so that every jump leaves a region."""
    return statements(block, lambda each: accepts(each) and not syntax.blocks_of(each))


def expressions(block, accepts):
    for operand in itertools.chain.from_iterable(map(operands_of, block)):
        yield from [Cut((operand,))] if accepts(operand) else expressions([operand], accepts)


WAYS_TO_CUT = (whole_runs, runs_without_branches, statements, simple_statements, expressions)


def _cut(block, *run):
    return Cut(run, len(block) - block.index(run[-1]) - 1)


def _branches(nodes):
    for statement in (each for each in nodes if not isinstance(each, ast.Try)):
        for block in syntax.blocks_of(statement):
            if isinstance(statement, ast.If | ast.Match) and not syntax.jumps_in(block):
                yield tuple(block)
            else:
                yield from _branches(block)


class _Dead:
    """Takes the place of a value that nothing should read, and keeps that alive."""

    def __init__(self, value):
        self._value = value

    def _fail(self, *args):
        raise AssertionError("a variable was read after it had been called dead")

    __bool__ = __eq__ = __getattr__ = __repr__ = _fail


class _Plain(region.Region):
    """A region whose gate is the real one, but which has no cache."""

    def __init__(self, unit, cut, block, ran):
        super().__init__(unit, cut, Work(operators=1), block)
        self._ran = ran

    def _start(self):
        self.code, self.dispatch = outline(self.unit.variables, self.cut, invocation), self._run
        return self.dispatch

    def _run(self, function):
        """Run it as a recording would, and then drop what a replay would not have made."""
        if self.unbound_in(function):
            return region.DECLINED
        self._ran[self] += 1
        if self._ran[self] == _MOST_RUNS:
            setattr(self.unit.gates, f"run{self.unit.gating.runs[self.cut.nodes[0]]}", CLOSED)
        with self.invocation_of(function):
            result = region.run(function)
        for cell in (function.__closure__[at] for at in self.dead):
            with contextlib.suppress(ValueError):
                if type(value := cell.cell_contents) in (int, float, bool, str, bytes, type(None)):
                    del cell.cell_contents
                elif type(value) is not _Dead:
                    cell.cell_contents = _Dead(value)
        return result

    # The frames between a function and its region are taken out of a traceback only if ours.
    _run.__code__ = _run.__code__.replace(co_filename=region.__file__)


class Outlining:
    """Gates code, with the cuts that `way(block, accepts)` gives for each block."""

    def __init__(self, way):
        self._way, self._regions = way, Regions(_NEVER_HOT)
        #: How often each region has run.
        self.ran = collections.Counter()

    def cut(self, way):
        """Cut all the code that has been gated so far in another way."""
        self._way, self.ran = way, collections.Counter()
        for unit in self._regions.units:
            self._cut(unit)

    def module(self, tree, code, scope):
        unit = self._regions.add(source.of_module(tree, code))
        self._cut(unit)
        return self.functions_in(unit.module_code(scope), scope)

    def functions_in(self, code, scope):
        """Return `code` with gates in all the functions that it defines, at any depth."""

        def gated(inner):
            is_function = (
                inner.co_flags & inspect.CO_OPTIMIZED and inner.co_name not in _NO_FUNCTIONS
            )
            known = len(self._regions.units)
            unit = is_function and self._regions.unit_for(inner, scope)
            if unit and len(self._regions.units) > known:
                self._cut(unit)
            return self.functions_in(unit.code if unit else inner, scope)

        constants = (gated(each) if inspect.iscode(each) else each for each in code.co_consts)
        return code.replace(co_consts=tuple(constants))

    def _cut(self, unit):
        gates = dict.fromkeys(unit.gating.runs, CLOSED)
        for block in unit.gating.blocks:
            for cut in self._way(block, unit.variables.can_be_outlined):
                gates[cut.nodes[0]] = _Plain(unit, cut, block, self.ran)
        for node, gate in gates.items():
            setattr(unit.gates, f"run{unit.gating.runs[node]}", gate)

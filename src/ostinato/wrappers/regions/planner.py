"""Decides where to cut one function or module into regions, from what is known of it so far."""

import ast
import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ostinato.diagnostics import Refusal
from ostinato.record.sources import Owner, owner_of
from ostinato.wrappers.regions import syntax
from ostinato.wrappers.regions.gating import GATED, operands_of
from ostinato.wrappers.regions.outline import Cut, arrays_in, converted_in
from ostinato.wrappers.regions.source import Key, key_of
from ostinato.wrappers.regions.syntax import Block, Span, span_of
from ostinato.wrappers.regions.tallies import TOO_LONG, Tallies, Tally
from ostinato.wrappers.regions.variables import Variables, bound_by

#: A region must run at least this many operators, or its gate and guards would cost as much.
LEAST_OPERATORS = 3
#: It needs this many more for each array that it takes, and if autograd must go through it.
_FOR_AN_ARRAY, _FOR_A_BRIDGE = 1, 24
_EVENTS_PER_OPERATOR = 50
#: The most that one statement of a region may do: operators, backward passes, and replays that
#: regions of its callees already make.
_MOST_OPERATORS, _MOST_BACKWARDS, _MOST_REPLAYS = 10_000, 3, 16
#: A loop is unrolled up to this many turns, or the second if it builds a history for a backward.
_MOST_TURNS, _MOST_TURNS_WITH_HISTORY = 32, 128
#: Or up to this many, if it does a few operators for each of a module's parameters.
_MOST_PARAMETERS, _FEW_OPERATORS = 512, 8
#: A part of a region with this share of its operators would fail as the region has.
_NEARLY_ALL = 0.85
#: A statement with more events than this outside torch brings much state with it.
_GLUE_EVENTS = 500
#: A block is rare if the block around it runs this many times as often.
_RARE = 8

_NOT_OUTLINED = Refusal("it needs its own frame", warns=False)
_NOT_RUN = Refusal("it has not been seen to run", warns=False)
_LOOP = Refusal("it is a long or variable loop", warns=False)
_HOLDS_REGIONS = Refusal("it holds regions of its own", warns=False)
_BRANCHES = Refusal(
    "it branches on a tensor's value, now one way and now the other",
    advice="torch.where can replace a branch.",
    warns=False,
)
_NO_FORWARD = Refusal(
    "its forward pass is in another region, or in Python",
    advice="Move what stays Python out from between the forward pass and backward().",
    warns=False,
)
#: A framework's state is large and keeps changing, so a region around its step is slow to settle.
_FRAMEWORK = Refusal("it hands the work on to other code", warns=False)
_PASSES_ON = Refusal("it only calls another function", warns=False)
_ARRAY = Refusal(
    "it turns a NumPy array into a tensor", advice="Put the array in a variable first.", warns=False
)


class Work(NamedTuple):
    """What one run of some code does. The fields are those of a `Tally`."""

    operators: int = 0
    torch_events: int = 0
    nodes: int = 0
    backwards: int = 0
    events: int = 0
    replays: int = 0

    @property
    def weight(self) -> int:
        """Its cost in operators, counting its backward pass and the Python that torch runs."""
        return self.operators + 2 * self.nodes + self.torch_events // _EVENTS_PER_OPERATOR


def _total(works: Iterable[Sequence[float]], times: float = 1) -> Work:
    return Work(*(round(times * sum(column)) for column in zip(*works)))


class Failure(NamedTuple):
    """Why a region does not replay, with all that is known of where."""

    refusal: Refusal
    #: Where each frame was, from the region's own inwards.
    stack: tuple[tuple[Key, Span], ...] = ()
    #: The number of the rare block that ran.
    rare: int | None = None
    needs_arrays: bool = False


class Kept(NamedTuple):
    """A statement, or the head of one, that stays Python."""

    statement: ast.stmt
    #: The block that runs as often as it does, which for a loop is its own body.
    block: Block
    #: Its work outside regions and the calls that are entered.
    work: Work
    #: None if it merely has too little to do with tensors.
    reason: Refusal | None


@dataclass
class Plan:
    """The regions of a function, the calls to follow into their callees, and what is left."""

    cuts: dict[Cut, tuple[Work, Block]] = field(default_factory=dict)
    entered: dict[ast.AST, Work] = field(default_factory=dict)
    kept: list[Kept] = field(default_factory=list)


class Planner:
    """Plans one function or module again and again, and remembers what has failed."""

    def __init__(
        self, variables: Variables, tallies: Tallies, runs: Callable[[Block], int]
    ) -> None:
        self._variables, self._tallies, self._runs = variables, tallies, runs
        self._key = key_of(variables.definition.code)
        self._is_library = owner_of(self._key[0]) is not Owner.USER
        self._blocked: dict[ast.AST, Refusal] = {}
        #: The statements before which a region must end, and the first of blocks that are not rare.
        self._boundaries: set[ast.AST] = set()
        self._common: set[ast.AST] = set()
        self._places: list[tuple[Span, Tally]] = []

    def plan(self, body: Block, fixed: dict[Cut, Work]) -> Plan:
        """Return a plan that keeps the `fixed` regions, which are compiled already."""
        self._places = sorted(self._tallies.places[self._key].items(), key=lambda place: place[0])
        self._fixed = {node: (cut, work) for cut, work in fixed.items() for node in cut.nodes}
        self._plan, self._trains = Plan(), self._tallies.trains
        self._block(body)
        return self._plan

    def learn(self, cut: Cut, failure: Failure) -> set[Key]:
        """Note where a region has failed. Return the functions that must be planned again."""
        if failure.rare is not None:
            self._common.add(cut.rare[failure.rare][0])
        elif failure.needs_arrays:
            self._blocked |= dict.fromkeys(cut.conversions, _ARRAY)
        elif failure.stack:
            for key, span in failure.stack:
                self._tallies.at(key, span).blocker = failure.refusal
            blocks = (block for node in syntax.walk(cut.nodes) for block in syntax.blocks_of(node))
            self._common |= {
                b[0] for b in blocks if span_of(b[0], b[-1]).covers(failure.stack[0][1])
            }
        else:
            return {self._key, *self._tallies.block_line(failure.refusal)}
        return {self._key, *(key for key, _ in failure.stack)}

    def halve(self, cut: Cut, refusal: Refusal) -> set[Key]:
        """Rule out a region that fails at no known place. Return the functions to plan again.

        Nearly all of its work may lie at the end of a chain of calls. Trying each of those in turn
        would be dear, so the outer half of the chain is ruled out with it.
        """
        most = _NEARLY_ALL * _total(map(self.work_of, cut.nodes)).operators
        parts = syntax.walk(cut.nodes, skip=syntax.CLOSURES)
        heavy = [p for p in parts if isinstance(p, (ast.stmt, *GATED))]
        heavy = [part for part in heavy if self.work_of(part).operators >= most > 0]
        is_repeated = self._tallies.unplaced[refusal.reason] > 0
        self._tallies.unplaced[refusal.reason] += 1
        if len(cut.nodes) > 1 and not (heavy and is_repeated):
            self._boundaries.add(self._middle(cut.nodes))
            return {self._key}
        self._blocked |= dict.fromkeys((*heavy, *cut.nodes[: len(cut.nodes) == 1]), refusal)
        if not is_repeated:
            return {self._key}
        callees = {key for _, tally in self.tallies_in(cut.span) for key in tally.callees}
        return {self._key, *self._tallies.block_half(callees, most, refusal)}

    def tallies_in(self, span: Span) -> Iterator[tuple[Span, Tally]]:
        first = bisect.bisect_left(self._places, span.start, key=lambda place: place[0].start)
        for place in self._places[first:]:
            if place[0].start >= span.end:
                return
            if place[0].end <= span.end:
                yield place

    def may_hide_work(self, kept: Kept) -> bool:
        """Return whether a statement calls a function with no operators, which may yet run some."""
        return any(tally.callees and not tally.most for tally in self._head(kept.statement))

    def work_of(self, node: Any, around: Block | None = None) -> Work:
        """Return what one run of a node does. Given the block `around` it, omit rare branches."""
        turns = (self._turns(node) or 1) if isinstance(node, syntax.LOOPS) else 1
        works = [_total(map(_per_visit, self._head(node)), turns)]
        for block in syntax.blocks_of(node):
            if not (around and self._is_rare(block, node, around)):
                is_body = isinstance(node, syntax.LOOPS) and block is node.body
                inner = (self.work_of(each, around and block) for each in block)
                works.append(_total(inner, turns if is_body else 1))
        return _total(works)

    def _middle(self, statements: Sequence[ast.stmt]) -> ast.stmt:
        """Return where to cut a region in two.

        Ends with no operators go first. If it can, a forward stays with its backward.
        """
        works = list(map(self.work_of, statements))
        useful = [at for at, work in enumerate(works) if work.operators or work.backwards]
        if useful and (edge := useful[0] or useful[-1] + 1) < len(works):
            return statements[edge]
        opened = next((at for at, work in enumerate(works) if work.nodes), 0)
        closed = max((at for at, work in enumerate(works) if work.backwards), default=0)
        places = [at for at in range(1, len(works)) if not opened < at <= closed]
        return statements[
            min(places or range(1, len(works)), key=lambda at: abs(2 * at - len(works)))
        ]

    def _head(self, node: Any) -> list[Tally]:
        """Return the tallies of a node, without those of its blocks."""
        blocks = [span_of(block[0], block[-1]) for block in syntax.blocks_of(node)]
        places = self.tallies_in(span_of(node))
        return [tally for span, tally in places if not any(b.covers(span) for b in blocks)]

    def _turns(self, loop: Any) -> float | None:
        entries = max((tally.entries for tally in self._head(loop)), default=0)
        visits = (tally.visits for statement in loop.body for tally in self._head(statement))
        return max(visits, default=0) / entries if entries and isinstance(loop, ast.For) else None

    def _block(self, block: Block) -> None:
        run: Block = []
        for statement in block:
            reason = None if statement in self._fixed else self._obstacle(statement, block)
            if not reason and statement not in self._fixed and self._lacks_forward(statement, run):
                reason = _NO_FORWARD
            if reason or statement in self._fixed or self._must_start(statement, run, block):
                self._finish(run, block)
                run = []
            if statement in self._fixed:
                self._take(*self._fixed[statement], block)
            elif reason:
                self._keep(statement, block, reason)
            else:
                run.append(statement)
        self._finish(run, block)

    def _lacks_forward(self, statement: ast.stmt, run: Block) -> bool:
        """Return whether a statement's backward pass is through a history from before its run."""
        if not self.work_of(statement).backwards:
            return False
        return not any(self.work_of(each).nodes for each in (*run, statement))

    def _must_start(self, statement: ast.stmt, run: Block, block: Block) -> bool:
        """Return whether a statement can only be the first of a region."""
        arrays = arrays_in(self._conversions([statement], block))
        return statement in self._boundaries or not _assigned(run).isdisjoint(arrays)

    def _finish(self, run: Block, block: Block) -> None:
        """Make a region of consecutive statements, less those at its ends that do not use torch."""
        works = [self.work_of(statement, block) for statement in run]
        useful = [at for at, work in enumerate(works) if work.torch_events]
        inside = run[useful[0] : useful[-1] + 1] if useful else []
        work = _total(works[at] for at in useful)
        if len(useful) > 1 and (edge := self._glue_at(works, useful)):
            self._finish(run[:edge], block)
            return self._finish(run[edge:], block)
        if not self._pays(inside, work, block) or self._is_lone_branch(inside):
            inside = []
        else:
            rare = tuple(map(tuple, self._rare_in(inside, block)))
            remaining = len(block) - block.index(inside[-1]) - 1
            self._take(
                Cut(tuple(inside), remaining, rare, self._conversions(inside, block)), work, block
            )
        for statement in run:
            if statement not in inside:
                self._keep(statement, block, None)

    def _pays(self, nodes: list[Any], work: Work, block: Block) -> bool:
        """Return whether a replay of these nodes would save more than it costs."""
        arrays = arrays_in(self._conversions(nodes, block)) if nodes else ()
        bridge = _FOR_A_BRIDGE if self._trains and work.nodes and not work.backwards else 0
        return work.weight >= LEAST_OPERATORS + _FOR_AN_ARRAY * len(arrays) + bridge

    def _glue_at(self, works: list[Work], useful: list[int]) -> int | None:
        """Return where to part a run from an end that adds much Python and little tensor work.

        Such a statement, as one that logs, brings state that a region would have to guard.
        """
        light = _total(works).weight / _RARE
        for at, edge in (useful[-1], useful[-1]), (useful[0], useful[0] + 1):
            work = works[at]
            is_glue = work.events - work.torch_events > _GLUE_EVENTS and work.weight < light
            if is_glue and not (work.backwards or (work.nodes and at < edge)):
                return edge
        return None

    def _is_lone_branch(self, statements: Block) -> bool:
        """Return whether this is one `if` with a plain test, whose blocks are better regions."""
        if len(statements) != 1 or not isinstance(statements[0], ast.If):
            return False
        return not any(tally.operators for tally in self._head(statements[0]))

    def _take(self, cut: Cut, work: Work, block: Block) -> None:
        if cut not in self._plan.cuts:
            self._plan.cuts[cut] = work, block
            for rare in cut.rare:
                self._block(list(rare))

    def _keep(self, statement: ast.stmt, block: Block, reason: Refusal | None) -> None:
        """Leave a statement to Python, and look for regions inside it."""
        head = self._head(statement)
        taken = _total(self._split(each, block) for each in operands_of(statement) if reason)
        left = (max(a - b, 0) for a, b in zip(_total(map(_per_visit, head)), taken))
        is_own = not syntax.blocks_of(statement) or statement in self._blocked
        own = (t.blocker or _BRANCHES for t in head if t.blocker or t.forks)
        reason = reason if is_own else next(own, None)
        if head:
            counted = statement.body if isinstance(statement, syntax.LOOPS) else block
            self._plan.kept.append(Kept(statement, counted, Work(*left), reason))
        for inner in syntax.blocks_of(statement):
            self._block(inner)

    def _split(self, node: Any, block: Block) -> Work:
        """Make regions in an expression. Return the work that they and entered callees take."""
        if node in self._fixed:
            self._take(*self._fixed[node], block)
            return self._fixed[node][1]
        work = self.work_of(node)
        lacks_forward = work.backwards and not work.nodes
        if self._pays([node], work, block) and not (lacks_forward or self._obstacle(node, block)):
            self._take(Cut((node,), conversions=self._conversions([node], block)), work, block)
            return work
        taken = [self._split(operand, block) for operand in operands_of(node)]
        if isinstance(node, syntax.COMPREHENSIONS) and work.operators >= LEAST_OPERATORS:
            calls = (each for each in syntax.walk([node]) if isinstance(each, ast.Call))
            self._plan.entered |= dict.fromkeys(calls, Work())
            return work
        own = [t for span, t in self.tallies_in(span_of(node)) if span.end == span_of(node).end]
        called = _total(map(_per_visit, own))
        is_only_backward = lacks_forward and not any(tally.callees for tally in own)
        has_work = any(tally.most >= LEAST_OPERATORS for tally in own) and not is_only_backward
        if isinstance(node, ast.Call) and has_work:
            self._plan.entered[node] = called
            taken.append(called)
        return _total(taken)

    def _obstacle(self, node: Any, block: Block) -> Refusal | None:
        """Return why a statement or an expression cannot be in a region, if that is so."""
        if not self._variables.can_be_outlined(node):
            return _NOT_OUTLINED
        parts = list(self._common_parts([node], block))
        if refusal := next((self._blocked[part] for part in parts if part in self._blocked), None):
            return refusal
        if any(part in self._fixed for part in parts):
            return _HOLDS_REGIONS
        for part in (part for part in parts if part is node or isinstance(part, ast.stmt)):
            if refusal := self._own_obstacle(part):
                return refusal
        conversions = self._conversions([node], block)
        inner = (statement for block in syntax.blocks_of(node) for statement in block)
        rebound = _assigned([*inner, *([node.target] if isinstance(node, ast.For) else [])])
        if not all(map(converted_in, conversions)) or rebound.intersection(arrays_in(conversions)):
            return _ARRAY
        work = self.work_of(node)
        is_long = work.operators > _MOST_OPERATORS or work.backwards > _MOST_BACKWARDS
        return TOO_LONG if is_long or work.replays > _MOST_REPLAYS else None

    def _own_obstacle(self, node: Any) -> Refusal | None:
        head = self._head(node)
        blockers = sorted((t.blocker for t in head if t.blocker), key=lambda each: not each.warns)
        if blockers:
            return blockers[0]
        if any(tally.forks for tally in head):
            return _BRANCHES
        if self._is_library and any(t.calls_back or (t.backwards and t.callees) for t in head):
            return _FRAMEWORK
        if any(
            map(
                self._passes_on,
                syntax.walk(syntax.parts_of(node) if isinstance(node, ast.stmt) else [node]),
            )
        ):
            return _PASSES_ON
        if not any(tally.visits for tally in head):
            return _NOT_RUN if _has_calls(syntax.parts_of(node)) else None
        if not isinstance(node, syntax.LOOPS):
            return None
        turns, body = self._turns(node), _total(map(self.work_of, node.body))
        most = _MOST_TURNS_WITH_HISTORY if body.nodes else _MOST_TURNS
        is_torchs = any(t.torch_events for t in head) and not any(t.operators for t in head)
        most = _MOST_PARAMETERS if is_torchs and body.operators <= _FEW_OPERATORS else most
        breaks = any(isinstance(jump, ast.Break) for jump in syntax.jumps_in(node.body))
        is_short = turns is not None and turns <= most and not (breaks or body.backwards)
        return None if is_short else _LOOP

    def _passes_on(self, node: ast.AST) -> bool:
        """Return whether this is a decorator's `f(*args, **kwargs)`, which has many callees."""
        if not (isinstance(node, ast.Call) and any(k.arg is None for k in node.keywords)):
            return False
        is_unpacked = any(isinstance(arg, ast.Starred) for arg in node.args)
        others = (t for span, t in self._places if not span_of(node).covers(span))
        return is_unpacked and not any(tally.operators >= tally.visits > 0 for tally in others)

    def _is_rare(self, inner: Block, statement: ast.stmt, block: Block) -> bool:
        """Return whether a branch seldom runs, and can be left out of a region."""
        is_branch = isinstance(statement, ast.If | ast.Match) or (
            isinstance(statement, ast.Try) and any(inner is h.body for h in statement.handlers)
        )
        if not is_branch or inner[0] in self._common or not _has_calls(inner):
            return False
        has_run = any(t.visits for _, t in self.tallies_in(span_of(inner[0], inner[-1])))
        return not has_run or _RARE * (self._runs(inner) + 1) < self._runs(block)

    def _common_parts(self, nodes: Iterable[Any], block: Block) -> Iterator[Any]:
        """Yield these nodes and all that is in them, apart from rare blocks."""
        for node in nodes:
            yield node
            yield from syntax.walk(syntax.parts_of(node), skip=(ast.excepthandler, ast.match_case))
            for inner in syntax.blocks_of(node):
                if not self._is_rare(inner, node, block):
                    yield from self._common_parts(inner, inner)

    def _rare_in(self, statements: Block, block: Block) -> Iterator[Block]:
        """Yield the rare blocks that can run by themselves: those with no jump and in no `try`."""
        for statement in statements:
            for inner in syntax.blocks_of(statement):
                if self._is_rare(inner, statement, block):
                    yield from (
                        [] if syntax.jumps_in(inner) or isinstance(statement, ast.Try) else [inner]
                    )
                elif not isinstance(statement, ast.Try):
                    yield from self._rare_in(inner, inner)

    def _conversions(self, nodes: Iterable[Any], block: Block) -> tuple[ast.expr, ...]:
        """Return the subscripts and calls that were seen to turn an array into a tensor."""
        nodes = list(nodes)
        places = self.tallies_in(span_of(nodes[0], nodes[-1]))
        ends = {span.end for span, tally in places if tally.converts}
        parts = self._common_parts(nodes, block) if ends else ()
        candidates = (part for part in parts if isinstance(part, ast.Call | ast.Subscript))
        return tuple(part for part in candidates if span_of(part).end in ends)


def _per_visit(tally: Tally) -> list[float]:
    return [getattr(tally, name) / max(tally.visits, 1) for name in Work._fields]


def _has_calls(nodes: Iterable[ast.AST]) -> bool:
    return any(isinstance(node, ast.Call) for node in syntax.walk(nodes, syntax.CLOSURES))


def _assigned(nodes: Iterable[ast.AST]) -> set[str]:
    return {name for node in syntax.walk(nodes) for name in bound_by(node)}

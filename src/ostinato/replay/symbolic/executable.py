"""The executable of a graph with symbolic sizes, which compiles as it meets new ones."""

import logging
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ostinato import config
from ostinato.diagnostics import Unsupported, refusal_for
from ostinato.interrupts import reraise_interrupt
from ostinato.ir import prims
from ostinato.ir.expressions import UNDEFINED, substitute
from ostinato.ir.graph import Graph
from ostinato.ir.polynomial import Unknown
from ostinato.ir.prims import Exit
from ostinato.ir.sizes import Assumption, is_symbolic, symbols_of
from ostinato.ir.specialise import Sizes, map_sizes
from ostinato.ir.weights import is_frozen
from ostinato.locks import new_lock
from ostinato.passes.opaque import left_to_aten
from ostinato.replay.late import Declined
from ostinato.replay.lowering import DeferredGraph, Symbols, compile_fixed
from ostinato.replay.symbolic.planning import compile_for_range
from ostinato.runtime.executable import Donors, Executable, Timed
from ostinato.runtime.plans import runner
from ostinato.runtime.plans.symbolic import SymbolicPlan

#: The most plans that each serve a range of sizes, and the most executables for one size.
MAX_RANGES, MAX_SPECIALISED = 8, 32
_MAX_REMEMBERED = 4096
_UNCOMPILED = Exit("nothing is compiled for these sizes")

_log = logging.getLogger("ostinato")


class SymbolicExecutable(Executable):
    """Runs one graph at any sizes that meet its assumptions.

    One plan usually serves them all. Sizes of 0 and 1, and CUDA tensors, get an executable each.
    If other sizes then vary beside those of 1, as a single text's length does, they get a plan.
    """

    def __init__(self, graph: Graph | DeferredGraph, symbols: Symbols) -> None:
        runner.load()  # Fail now if no machine code can run here.
        #: The first height and width of a frozen network's images, which get a plan of their own.
        self._first_sides: dict[str, int] = {}
        if isinstance(graph, Graph):
            _require_known_sizes(graph, symbols.example)
            self._first_sides = {name: symbols.example.bindings[name] for name in _sides(graph)}
            graph = DeferredGraph(left_to_aten(graph))
        self._graph, self._symbols = graph, symbols
        #: Each plan, with the values of the symbols that it takes to be fixed.
        self.ranges: dict[SymbolicPlan, dict[str, int]] = {}
        self.compiles = 0
        self._in_range: dict[Sizes, SymbolicPlan] = {}
        #: How many ranges there were when some sizes were found to lie in none.
        self._outside: dict[Sizes, int] = {}
        self.specialised: dict[tuple[tuple[str, int], ...], Executable] = {}
        self._last_exit: Exit | None = None
        self._lock = new_lock()
        first = self._serving(symbols.example)
        self.plan, self.was_cached = first.plan, first.was_cached

    def __call__(self, *inputs: Any) -> list[Any]:
        return self.call_with(None, *inputs)

    def call_with(self, donors: Donors, /, *inputs: Any) -> list[Any]:
        sizes, inputs = inputs[-1], inputs[:-1]
        found = self._in_range.get(sizes) or self._serving_or_exit(sizes)
        try:
            if isinstance(found, SymbolicPlan):
                return found.run(sizes, inputs, donors)
            return found.call_with(donors, *inputs)
        except Exit as exit_:
            self._last_exit = Exit(str(exit_))  # Its traceback would hold the call's tensors.
            vars(self._last_exit).update(vars(exit_))
            if isinstance(found, Executable) and found.refusal:
                self.refusal = found.refusal
            raise

    def spare_for(self, output: int) -> int | None:
        first = next(iter(self.ranges), None)
        return first.first.spare_for(output) if first and first.plan is self.plan else None

    @property
    def bytes_held(self) -> int:
        parts: list[SymbolicPlan | Executable] = [*self.ranges.copy(), *self.specialised.values()]
        return sum(each.bytes_held for each in parts)

    @property
    def last_exit(self) -> Exit | None:
        return self._last_exit

    def timed(self, sizes: Sizes | None) -> Timed | None:
        sizes = sizes or self._symbols.example
        return self._serving(sizes).timed(sizes)

    def explain(self) -> str:
        return next((each.explain() for each in self.specialised.values()), "")

    def _serving_or_exit(self, sizes: Sizes) -> SymbolicPlan | Executable:
        try:
            key = self, *sizes.bindings.values()
            return self._known(sizes) or self._symbols.late(key, lambda: self._serving(sizes))
        except Declined:
            self._last_exit = _UNCOMPILED
            raise
        except Exception as error:
            refusal = refusal_for(error)
            if not isinstance(error, Unsupported):  # Other sizes would meet the same fault.
                self.refusal = refusal
        self._last_exit = Exit(f"it cannot be compiled for these sizes: {refusal.reason}")
        raise Exit(str(self._last_exit))

    def _serving(self, sizes: Sizes) -> SymbolicPlan | Executable:
        """Return what serves these sizes, compiled now if need be. Raises `Unsupported`."""
        with self._lock:
            began = time.perf_counter()
            if found := self._known(sizes) or self._new_range(sizes, began):
                return found
            specialised = compile_fixed(self._graph.at(sizes))
            self._count(specialised.was_cached, began)
            if len(self.specialised) >= MAX_SPECIALISED:
                del self.specialised[next(iter(self.specialised))]
            self.specialised[tuple(sizes.bindings.items())] = specialised
            return specialised

    def _known(self, sizes: Sizes) -> SymbolicPlan | Executable | None:
        """Return what is compiled for these sizes. It takes no lock, as a compile may hold that."""
        if specialised := self.specialised.get(tuple(sizes.bindings.items())):
            return specialised
        ranges = self.ranges.copy()
        if self._outside.get(sizes) == len(ranges):
            return None
        given, small = sizes.bindings.items(), _small(sizes.bindings.items()).items()
        alike = (each for each, fixed in ranges.items() if small <= fixed.items() <= given)
        plan = next((each for each in alike if each.domain.at(sizes.bindings).is_inside), None)
        if len(self._in_range) + len(self._outside) >= _MAX_REMEMBERED:
            self._in_range, self._outside = {}, {}
        if plan:
            self._in_range[sizes] = plan
        else:
            self._outside[sizes] = len(ranges)
        return plan

    def _new_range(self, sizes: Sizes, began: float) -> SymbolicPlan | None:
        fixed = ones = _small(sizes.bindings.items())
        if self._first_sides.items() <= sizes.bindings.items():
            fixed = ones | self._first_sides
        free = {name: size for name, size in sizes.bindings.items() if name not in fixed}
        if not free or 0 in ones.values() or len(self.ranges) >= MAX_RANGES:
            return None
        if ones and ones not in map(_small, self.specialised):  # The others may never vary.
            return None
        try:
            source, assumptions = _with_fixed(fixed, self._graph.source, self._symbols.assumptions)
            plan = compile_for_range(source, self._graph.build, assumptions, free)
        except Exception as error:
            reraise_interrupt(error)
            _log.debug("a graph cannot be compiled for a range of sizes", exc_info=True)
            if not isinstance(error, Unknown | Unsupported) and config.checks_itself():
                raise
            return None
        self.ranges[plan] = fixed
        self._count(plan.was_cached, began)
        return plan

    def _count(self, was_cached: bool, began: float) -> None:
        self.compiles += 1
        if self.compiles > 1:
            self._symbols.on_recompile(was_cached, time.perf_counter() - began)


def _small(bindings: Iterable[tuple[str, int]]) -> dict[str, int]:
    return {name: size for name, size in bindings if size < 2}


def _sides(graph: Graph) -> list[str]:
    """Return the symbols in the heights and widths that a graph convolves with frozen filters.

    Most such networks meet one size of image, and only a fixed one is kept channels-last.
    """
    frozen = {n.result for n in graph.nodes if n.op is prims.constant and is_frozen(n.args[0])}
    calls = (node.args for node in graph.nodes if node.op is torch.ops.aten.convolution.default)
    images = [x.type.sizes for x, filters, *_ in calls if filters.root in frozen]
    sides = (side for sizes in images if len(sizes) == 4 for side in sizes[2:])
    return sorted({name for side in sides for name in symbols_of(side)})


def _with_fixed(
    fixed: dict[str, int], source: Any, assumptions: Sequence[Assumption]
) -> tuple[Any, Sequence[Assumption]]:
    """Return a graph's source and its assumptions with numbers for some symbols."""

    def change(thing: Any) -> Any:
        try:
            return substitute(thing, fixed) if is_symbolic(thing) else thing
        except UNDEFINED as error:
            reraise_interrupt(error)
            raise Unknown from None

    if not fixed:
        return source, assumptions
    return map_sizes(source, change), [
        replace(a, condition=change(a.condition)) for a in assumptions
    ]


def _require_known_sizes(graph: Graph, example: Sizes) -> None:
    for node in graph.nodes:
        for size in (size for result in filter(None, node.results) for size in result.type.sizes):
            if not symbols_of(size) <= example.bindings.keys():
                raise Unsupported("the size of a result depends on values", node.source)

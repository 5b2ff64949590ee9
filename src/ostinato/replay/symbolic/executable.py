"""One graph, run at whatever sizes its inputs have."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

from ostinato import config
from ostinato.diagnostics import Refusal, Unsupported
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.graph import Graph
from ostinato.ir.polynomial import Unknown
from ostinato.ir.prims import Exit
from ostinato.ir.sizer import Sizer, Sizes
from ostinato.ir.sizes import Assumption
from ostinato.ir.specialise import Signature, specialise
from ostinato.locks import new_lock
from ostinato.passes.opaque import left_to_aten
from ostinato.replay.compiler import compile_graph
from ostinato.replay.symbolic.planning import compile_for_range
from ostinato.runtime.plans.symbolic import SymbolicPlan

#: Programs that each serve a range of sizes, and programs for one size that are kept.
MAX_RANGES, MAX_SPECIALISED = 8, 32
_MAX_REMEMBERED = 4096

_log = logging.getLogger("ostinato")


class SymbolicExecutable:
    """From the inputs to the outputs. Raises `Unfit` for sizes that the graph is not valid for.

    It compiles when it first meets sizes that no program so far serves, and tells `recompiled` of
    each time but the first. Sizes of 0 and 1, and CUDA tensors, get a program for each size.

    `source` is the graph, or whatever `build` makes one of once its sizes act like integers.
    """

    def __init__(
        self,
        source: Any,
        assumptions: Sequence[Assumption] = (),
        recompiled: Callable[[], None] = lambda: None,
        build: Callable[[Any], Graph] = lambda graph: graph,
    ) -> None:
        if isinstance(source, Graph):
            source = left_to_aten(source)
        self._source, self._build = source, build
        self.ranges: list[SymbolicPlan] = []
        self.compiles = 0
        self._assumptions = assumptions
        self._recompiled = recompiled
        self._shared: dict[Sizes, Any] = {}
        self._specialised: dict[Sizes, Any] = {}
        self._lock = new_lock()

    @functools.cached_property
    def _sizer(self) -> Sizer:
        return Sizer(
            Signature(tuple(v.type for v in self._source.inputs), tuple(self._assumptions))
        )

    def __call__(self, *inputs: Any) -> list[Any]:
        return self.run(self._sizer(*inputs), inputs)

    def run(self, sizes: Sizes, inputs: Sequence[Any]) -> list[Any]:
        program = self._shared.get(sizes)
        if program is None:
            try:
                program = self.at(sizes)
            except Unsupported as error:
                raise Exit(f"it cannot be compiled for these sizes: {error}") from error
        if type(program) is SymbolicPlan:
            return program.run(sizes, inputs)
        return program(*inputs)

    def at(self, sizes: Sizes) -> Any:
        """The program that serves these sizes. Raises `Unsupported`."""
        with self._lock:
            if found := self._specialised.get(sizes):
                return found
            found = self._range_for(sizes) or self._new_range(sizes)
            kept, most = self._shared, _MAX_REMEMBERED
            if found is None:
                found = compile_graph(self._build(specialise(self._source, sizes.bindings)))
                kept, most = self._specialised, MAX_SPECIALISED
                self._count()
            if len(kept) >= most:
                del kept[next(iter(kept))]
            kept[sizes] = found
            return found

    def timed(self, sizes: Sizes) -> Any:
        """The program for these sizes, as a profile takes it."""
        program = self.at(sizes)
        return program.timed(sizes) if type(program) is SymbolicPlan else program

    def _range_for(self, sizes: Sizes) -> SymbolicPlan | None:
        return next((p for p in self.ranges if p.domain.at(sizes.bindings).is_inside), None)

    def _new_range(self, sizes: Sizes) -> SymbolicPlan | None:
        is_small = min(sizes.bindings.values(), default=0) < 2
        if is_small or len(self.ranges) >= MAX_RANGES:
            return None
        try:
            program = compile_for_range(
                self._source, self._build, self._assumptions, sizes.bindings
            )
        except Exception as error:
            reraise_interrupt(error)
            _log.debug("a graph cannot be compiled for all sizes at once", exc_info=True)
            if not isinstance(error, Unknown | Unsupported) and config.checks_itself():
                raise
            return None
        self.ranges.append(program)
        self._count()
        return program

    def _count(self) -> None:
        self.compiles += 1
        if self.compiles > 1:
            self._recompiled()

    @property
    def refusal(self) -> Refusal | None:
        found = (getattr(program, "refusal", None) for program in self._specialised.values())
        return next(filter(None, found), None)

    def __getattr__(self, name: str) -> Any:
        """Reports see the `plan` or the `explain` of its first program."""
        if name not in ("plan", "explain"):
            raise AttributeError(name)
        return getattr(next(iter((*self.ranges, *self._specialised.values())), None), name)

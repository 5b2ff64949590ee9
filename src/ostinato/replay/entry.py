"""An entry of a cache: one recording, compiled, that can answer a whole call."""

from collections.abc import Callable
from typing import Any

from ostinato.diagnostics import Refusal
from ostinato.ir.graph import Graph
from ostinato.ir.specialise import Sizes
from ostinato.record.recording import Recording
from ostinato.replay.compiler import compile_graph
from ostinato.replay.lowering import DeferredGraph, Symbols
from ostinato.runtime.executable import Executable
from ostinato.runtime.guards import GuardedCall
from ostinato.runtime.guards.updates import find_updates


class Entry:
    """`call(args, kwargs)` checks the guards, runs the executable and applies the effects."""

    def __init__(
        self,
        recording: Recording,
        on_recompile: Callable[[], None],
        executable: Executable | None = None,
    ) -> None:
        """`executable` is the recording's graph, if another entry has compiled that already."""
        self.recording, self._on_recompile = recording, on_recompile
        #: The forward's, and then each backward's as it comes to be needed.
        self.executables = [executable] if executable else []
        #: How often it has exited since a call of the function was last replayed.
        self.exits = 0
        recipe, derivative, sizer = recording.recipe, recording.derivative, recording.sizer
        updates = find_updates(recipe, recording.graph)
        run: Callable[..., list[Any]]
        if derivative is None:
            run = executable or self._compile(recording.graph)
        elif sizer:
            from ostinato.replay.symbolic.bridge import SymbolicBridge

            run = SymbolicBridge(derivative, self._compile, sizer.example, recording.bumps)
        else:
            from ostinato.replay.autograd import Bridge

            run = Bridge(derivative, self._compile, recording.bumps)
        if derivative and derivative.recomputed:
            from ostinato.replay.autograd.checkpoints import remembering

            recipe, run = remembering(recipe, run, derivative)
        self.call = GuardedCall(recipe, run, updates).call

    @property
    def refusal(self) -> Refusal | None:
        """Why one of its executables must no longer be used, if that is so."""
        return next((each.refusal for each in self.executables if each.refusal), None)

    def _compile(self, graph: Graph | DeferredGraph, sizes: Sizes | None = None) -> Executable:
        symbols = None
        if sizer := self.recording.sizer:
            assumptions = sizer.signature.assumptions
            symbols = Symbols(sizes or sizer.example, assumptions, self._on_recompile)
        executable = compile_graph(graph, symbols)
        self.executables.append(executable)
        return executable

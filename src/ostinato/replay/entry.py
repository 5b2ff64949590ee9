"""A recording, compiled."""

from collections.abc import Callable
from typing import Any

from ostinato import config
from ostinato.diagnostics import Refusal
from ostinato.ir.graph import Graph
from ostinato.record.recording import Recording
from ostinato.replay.compiler import Runnable, compile_graph
from ostinato.runtime.guards import GuardedCall
from ostinato.runtime.guards.updates import find_updates


class Entry:
    """`call(args, kwargs)` checks the guards, runs the program and applies the effects."""

    def __init__(self, recording: Recording, recompiled: Callable[[], None] = lambda: None) -> None:
        """`recompiled` is told if new sizes ever need new code."""
        self.recording = recording
        #: The forward program, and then each backward program as it comes to be needed.
        self.programs: list[Any] = []
        #: How often the program has exited since a call of the function was last replayed.
        self.exits = 0
        if recording.sizer:
            from ostinato.replay.symbolic.entry import run_at_any_sizes

            run = run_at_any_sizes(recording, self.programs, recompiled)
        elif recording.derivative is None:
            run = self._compile(recording.graph)
        else:
            from ostinato.replay.autograd import bridge

            run = bridge(recording.derivative, self._compile, bumps=recording.bumps)
        recipe, updates = recording.recipe, find_updates(recording.recipe, recording.graph)
        if recording.derivative and recording.derivative.recomputed:
            from ostinato.replay.autograd.checkpoints import remembering

            recipe, run = remembering(recipe, run, recording.derivative)
        self.call = GuardedCall(recipe, run, updates).call

    @property
    def refusal(self) -> Refusal | None:
        """Why a program has found, after it was compiled, that it must not be used."""
        found = (getattr(program, "refusal", None) for program in self.programs)
        return next(filter(None, found), None)

    def _compile(self, graph: Graph) -> Runnable:
        self.programs.append(compile_graph(graph))
        if config.verifies_replays():
            from ostinato.replay.verification import verified

            return verified(graph, self.programs[-1])
        return self.programs[-1]

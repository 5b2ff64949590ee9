"""What an entry runs, for a recording with symbolic sizes."""

from collections.abc import Callable
from typing import Any

from ostinato.ir.sizer import Sizes
from ostinato.record.recording import Recording
from ostinato.replay.compiler import Runnable
from ostinato.replay.symbolic.bridge import SymbolicBridge
from ostinato.replay.symbolic.executable import SymbolicExecutable


def run_at_any_sizes(
    recording: Recording, programs: list[Any], recompiled: Callable[[], None]
) -> Runnable:
    """It takes the graph's inputs and then their `Sizes`. What it compiles joins `programs`."""
    sizer = recording.sizer

    def compile(source: Any, sizes: Sizes, **options: Any) -> SymbolicExecutable:
        program = SymbolicExecutable(source, sizer.signature.assumptions, recompiled, **options)
        program.at(sizes)
        programs.append(program)
        return program

    if recording.derivative:
        return SymbolicBridge(recording.derivative, compile, sizer.example, recording.bumps)
    run = compile(recording.graph, sizer.example).run
    return lambda *inputs: run(inputs[-1], inputs[:-1])

"""What an entry runs, for a recording with symbolic sizes."""

from collections.abc import Callable
from typing import Any

from ostinato.ir.graph import Graph
from ostinato.record.recording import Recording
from ostinato.replay.compiler import Runnable
from ostinato.replay.general.bridge import GeneralBridge
from ostinato.replay.general.program import GeneralProgram


def run_at_any_sizes(
    recording: Recording, programs: list[Any], recompiled: Callable[[], None]
) -> Runnable:
    """It takes the graph's inputs and then their `Sizes`. What it compiles joins `programs`."""
    example = recording.sizer.example

    def compile(graph: Graph) -> GeneralProgram:
        program = GeneralProgram(graph, recompiled)
        program.at(example)
        programs.append(program)
        return program

    if recording.derivative:
        return GeneralBridge(recording.derivative, compile, example, recording.bumps)
    at = compile(recording.graph).at
    return lambda *inputs: at(inputs[-1])(*inputs[:-1])

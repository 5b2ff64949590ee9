"""Plans as native code for the host's processor."""

from ostinato.cpu.program import Program, StepExit, compile_plan

__all__ = ["Program", "StepExit", "compile_plan"]

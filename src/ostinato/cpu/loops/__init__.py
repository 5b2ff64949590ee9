"""Vector code for fused loop nests, and for the epilogues of products."""

from ostinato.cpu.loops.abi import KernelInfo, kernel_function, operand
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.loops.nest import count_tasks, for_any_length, generate

__all__ = [
    "Epilogue",
    "KernelInfo",
    "count_tasks",
    "for_any_length",
    "generate",
    "kernel_function",
    "operand",
]

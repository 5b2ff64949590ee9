"""The signature of all kernels: `i32 kernel(ptr* operands, i64 begin, i64 end, ptr scratch)`.

A kernel runs the tasks in `range(begin, end)`, and returns nonzero if a check failed.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from ostinato.cpu.builder import Builder, Module, Type, Value, i32, i64, pointer, ptr


@dataclass(slots=True)
class KernelInfo:
    """How to launch a kernel: its symbol, its tasks, and the `scratch` bytes of each thread."""

    name: str
    tasks: int = 1
    scratch: int = 0


@contextlib.contextmanager
def kernel_function(module: Module, name: str) -> Iterator[Builder]:
    """Define a kernel, which succeeds unless it returns early."""
    with module.function(name, i32, [pointer(ptr), i64, i64, ptr]) as b:
        yield b
        b.ret(0)


def operand(b: Builder, number: int, element: Type) -> Value:
    """Return the address of the kernel's operand `number`, as a pointer to `element`."""
    return b.args[0][number].to(pointer(element))

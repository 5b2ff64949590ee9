"""Lets one generator write a product's kernel for fixed sizes and for symbolic ones."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

from ostinato.cpu.builder import Builder, Module, Type
from ostinato.cpu.loops.abi import kernel_function
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.matmul.frame import Frame
from ostinato.cpu.matmul.routine import Int
from ostinato.cpu.symbolic.parameters import Parameter, Parameters, mapped

T = TypeVar("T")


class _SymbolicFrame(Frame):
    """The frame of a kernel whose number of tasks is one of its parameters."""

    def __init__(self, b: Builder, name: str, element: Type, operands: int) -> None:
        super().__init__(b, name, element)
        self.parameters = Parameters(b, operands)

    def units(self, count: Int, parallel: bool) -> contextlib.AbstractContextManager[Int]:
        return self.b.loop(*self.parameters.share(count))


@contextlib.contextmanager
def kernel_for(
    module: Module, name: str, element: Type, form: T, epilogue: Epilogue
) -> Iterator[tuple[Frame, T, Epilogue]]:
    """Define a kernel. Give its frame, and its form and epilogue with any parameters loaded."""
    found: list[Parameter] = []
    mapped((form, epilogue), Parameter, found.append)
    with kernel_function(module, name) as b:
        if found:
            frame = _SymbolicFrame(b, name, element, epilogue.operand_count)
            yield frame, *frame.parameters.within((form, epilogue))
        else:
            yield Frame(b, name, element), form, epilogue

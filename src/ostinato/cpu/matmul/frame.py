"""What the kernels of all products share: their signature, scratch memory and last loop."""

import contextlib
from collections.abc import Callable, Iterator

from ostinato.cpu.builder import Builder, Module, Type, Value, i32, i64, pointer, ptr
from ostinato.cpu.matmul import packing
from ostinato.cpu.matmul.routine import Extent, Int, each, round_up
from ostinato.cpu.matmul.tiles import Panels, Sums
from ostinato.plan.steps import ALIGNMENT


class Frame:
    """A kernel that is being written. `scratch` counts the bytes that `allocate` has given out."""

    def __init__(self, b: Builder, element: Type) -> None:
        self.b = b
        self.element = element
        self.lanes = b.target.lanes(element)
        self.scratch = 0

    def operand(self, index: int) -> Value:
        return self.b.args[0][index].to(pointer(self.element))

    def allocate(self, count: int) -> Value:
        start = self.scratch
        self.scratch += round_up(count * self.element.bytes, ALIGNMENT)
        return self.b.args[3].field(start, self.element)

    def units(self, count: int, parallel: bool) -> contextlib.AbstractContextManager[Int]:
        """A loop over units of work: one to a task if `parallel`, else all in the only task."""
        return self.b.loop(*self.b.args[1:3]) if parallel else each(self.b, count)

    def transposed(self, sums: Sums, rows: Int, columns: Int, pitch: int) -> Sums:
        """A transposed copy of sums in scratch memory, whose pitches are whole vectors."""
        run = packing.run_length(self.element, 1, self.lanes)
        target = Panels(self.allocate(sums.pitch * pitch), 1, pitch, 0)
        source = Panels(sums.start, sums.pitch, 1, 0)
        packing.transpose(self.b, rows, round_up(columns, run), source, target, run)
        return Sums(target.start, pitch)

    def vectors(self, along: Extent, source: Value, take: Callable[[Int, Value], None]) -> None:
        """Hand each vector of a run to `take`, with its position. The last may overlap."""
        b, lanes = self.b, min(self.lanes, along.total)
        if along.total == lanes:
            take(0, source.load(0, lanes))
            return
        with b.loop(0, along.length, lanes) as at:
            if along.total % lanes:
                at = b.min(at, along.length - lanes)
            take(at, source.load(at, lanes))


@contextlib.contextmanager
def kernel(module: Module, name: str, element: Type) -> Iterator[Frame]:
    with module.function(name, i32, [pointer(ptr), i64, i64, ptr]) as b:
        yield Frame(b, element)
        b.ret(0)


def offset(position: list[Int], strides: tuple[int, ...]) -> Int:
    terms = [index * stride for index, stride in zip(position, strides) if stride]
    return sum(terms[1:], terms[0]) if terms else 0

"""What the kernels of all products share: their signature, tasks and scratch memory."""

import contextlib
from collections.abc import Iterator, Sequence

from ostinato.cpu.builder import Builder, Module, Type, Value
from ostinato.cpu.loops.abi import KernelInfo, kernel_function, operand
from ostinato.cpu.matmul import packing
from ostinato.cpu.matmul.routine import Extent, Int, each, round_up
from ostinato.cpu.matmul.tiles import Panels, Sums
from ostinato.plan.steps import ALIGNMENT

_HEAVY = 20
_TOGETHER = (2, 3, 4)


class Frame:
    """A kernel that is being written, mostly on numbers of type `element`."""

    def __init__(self, b: Builder, name: str, element: Type) -> None:
        self.b = b
        self.element = element
        self.lanes = b.target.lanes(element)
        self.info = KernelInfo(name)

    def operand(self, index: int, element: Type | None = None) -> Value:
        return operand(self.b, index, element or self.element)

    def allocate(self, count: int, element: Type | None = None) -> Value:
        """Return a pointer to `count` new elements of the thread's scratch memory."""
        start, element = self.info.scratch, element or self.element
        self.info.scratch += round_up(count * element.bytes, ALIGNMENT)
        return self.b.args[3].field(start, element)

    def units(self, count: int, parallel: bool) -> contextlib.AbstractContextManager[Int]:
        """Emit a loop over units of work: one to a task if `parallel`, else all in one task."""
        if not parallel:
            return each(self.b, count)
        self.info.tasks = count
        return self.b.loop(*self.b.args[1:3])

    def zero(self, start: Value, count: Int) -> None:
        """Clear `count` elements, rounded up to whole vectors."""
        with self.b.loop(0, count, self.lanes) as at:
            start.store(self.b.value(0, self.element.vector(self.lanes)), at)

    def transposed(self, sums: Sums, rows: Int, columns: Int, pitch: int) -> Sums:
        """Return a transposed copy of sums in scratch memory. Both pitches are whole vectors."""
        run = packing.run_length(self.element, 1, self.lanes)
        target = Panels(self.allocate(sums.pitch * pitch), 1, pitch, 0)
        source = Panels(sums.start, sums.pitch, 1, 0)
        packing.transpose(self.b, rows, round_up(columns, run), source, target, run)
        return Sums(target.start, pitch)

    @contextlib.contextmanager
    def vectors(self, along: Extent, weight: float = 0) -> Iterator[tuple[Int, int]]:
        """Emit a loop over a run's vectors, giving position and lanes. The last may overlap.

        A body of much `weight` waits on its own results, so it takes several registers at a time.
        """
        b, lanes = self.b, min(self.lanes, *along.choices)
        for registers in _TOGETHER if weight >= _HEAVY else ():
            wide = registers * self.lanes
            if all(n % wide == 0 or n > 4 * wide for n in along.choices):
                lanes = wide
        if along.choices == {lanes}:
            yield 0, lanes
            return
        ragged = any(length % lanes for length in along.choices)
        with b.loop(0, along.length, lanes) as at:
            yield (b.min(at, along.length - lanes) if ragged else at), lanes

    def vector_loops(
        self, along: Extent, weight: float = 0
    ) -> list[contextlib.AbstractContextManager[tuple[Int, int]]]:
        """Return loops like `vectors`, of which one runs. `along` may be of any length."""
        if not along.varies:
            return [self.vectors(along, weight)]
        widths = [2 * self.lanes] * (weight >= _HEAVY) + [self.lanes, 1]
        length, limits = along.length, [max(along.choices) + 1, *widths]
        return [
            self._steps(length, (length >= lanes) & (length < limit), lanes)
            for lanes, limit in zip(widths, limits)
        ]

    @contextlib.contextmanager
    def _steps(self, length: Value, wanted: Value, lanes: int) -> Iterator[tuple[Int, int]]:
        with self.b.loop(0, self.b.select(wanted, length, 0), lanes) as at:
            yield self.b.min(at, length - lanes), lanes


@contextlib.contextmanager
def kernel(module: Module, name: str, element: Type) -> Iterator[Frame]:
    with kernel_function(module, name) as b:
        yield Frame(b, name, element)


def offset(position: Sequence[Int], strides: Sequence[int]) -> Int:
    terms = [index * stride for index, stride in zip(position, strides) if stride]
    return sum(terms[1:], terms[0]) if terms else 0

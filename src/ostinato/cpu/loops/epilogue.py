"""The pointwise work that a product does on its sums before they reach memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ostinato.cpu.builder import Builder, Value
from ostinato.cpu.loops.body import Scope
from ostinato.cpu.loops.dataflow import analyse
from ostinato.cpu.loops.vector_access import pad
from ostinato.plan.pending import weight_of
from ostinato.plan.steps import Access, Kernel

Finish = Callable[[Sequence[Value | int], int, Value], None]


@dataclass(frozen=True, slots=True)
class Epilogue:
    """A product's pointwise kernel. `operand_count` counts the product's own operands too."""

    kernel: Kernel
    operand_count: int

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.kernel.sizes

    @property
    def bare(self) -> tuple[int, ...] | None:
        """The strides of the last operand, if the epilogue only stores the sums there."""
        ops = self.kernel.ops
        plain = [op.name for op in ops] == ["product", "store"]
        return ops[1].detail.strides if plain else None

    @property
    def preferred(self) -> int:
        """The dimension along which most of the accesses are adjacent."""
        accesses = [op for op in self.kernel.ops if isinstance(op.detail, Access)]

        def adjacent(dim: int) -> int:
            return sum(1 + (op.name == "store") for op in accesses if op.detail.strides[dim] == 1)

        return max(reversed(range(len(self.sizes))), key=adjacent)

    @property
    def weight(self) -> int:
        """Roughly how many instructions the epilogue takes for each vector."""
        return sum(weight_of(op.name) for op in self.kernel.ops)

    def bind(self, b: Builder) -> Finish:
        """Emit the epilogue's invariant lines, and return `finish(position, dim, sums)`.

        Call this at the start of a kernel. `finish` emits the epilogue for as many elements as
        `sums` has lanes, from `position` along `dim`.
        """
        flow = analyse(self.kernel)
        entry = Scope(b, flow)
        entry.hoist(range(len(self.kernel.ops)))
        products = [line for line, op in enumerate(self.kernel.ops) if op.name == "product"]

        def finish(position: Sequence[Value | int], dim: int, sums: Value) -> None:
            scope = entry.nested()
            for each, at in enumerate(position):
                scope = scope.inside(each, at, sums.type.lanes if each == dim else 1)
            scope.values.update(dict.fromkeys(products, pad(sums)))
            scope.run(flow.last)

        return finish

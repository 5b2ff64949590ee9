"""Emits a kernel's lines at one place in its loops, each line at most once."""

import copy
from collections.abc import Iterable, Sequence

from ostinato.cpu import philox, vmath
from ostinato.cpu.builder import DTYPES, Builder, Value, f32, i1, i64
from ostinato.cpu.loops import vector_access
from ostinato.cpu.loops.abi import operand
from ostinato.cpu.loops.dataflow import STORES, Dataflow
from ostinato.ir.graph import HALF_DTYPES
from ostinato.ir.prims import PRIMS
from ostinato.plan.steps import Access, Op


class Scope:
    """The loops that are open, and the lines that have values there.

    A line that varies with loop `vector` is a vector of `count` elements; any other is a scalar.
    """

    def __init__(self, b: Builder, flow: Dataflow) -> None:
        self.b = b
        self.flow = flow
        self.position: dict[int, Value | int] = {}
        self.values: dict[int, Value] = {}
        self.vector: int | None = None
        self.count = 1
        #: For each access that goes through a transposed copy of its rows, the copy's address.
        self.transposed: dict[Access, Value] = {}
        self._offsets: dict[tuple[int, ...], Value | int] = {}
        accessed = {
            op.detail.operand: op.dtype for op in flow.kernel.ops if type(op.detail) is Access
        }
        self._pointers = {n: operand(b, n, DTYPES[dtype]) for n, dtype in accessed.items()}

    def inside(self, dim: int, at: Value | int, count: int = 1) -> "Scope":
        """Return the scope of one step of loop `dim`, over `count` elements from `at`."""
        inner = self.nested()
        inner.position = {**self.position, dim: at}
        if count > 1:
            inner.vector, inner.count = dim, count
        return inner

    def nested(self) -> "Scope":
        """Return a scope for a block of code, whose values this scope must not use."""
        inner = copy.copy(self)
        inner.values, inner._offsets = dict(self.values), dict(self._offsets)
        return inner

    def run(self, roots: Iterable[int]) -> None:
        """Emit `roots`, and the lines that they need and that have no value yet."""
        for line in self.flow.needed_by(roots, self.values):
            self._emit(line)

    def hoist(self, lines: Iterable[int], unready: frozenset[int] = frozenset()) -> None:
        """Emit those of `lines` that no inner loop changes, and that need none of `unready`."""
        ops, dims = self.flow.kernel.ops, self.flow.dims
        for line in lines:
            op = ops[line]
            if (
                line not in self.values
                and line not in unready
                and op.name not in (*STORES, "product")
                and dims[line] <= self.position.keys()
                and all(arg in self.values for arg in op.args)
            ):
                self._emit(line)

    def _emit(self, line: int) -> None:
        op = self.flow.kernel.ops[line]
        args = [self.values[arg] for arg in op.args]
        element = DTYPES[op.dtype]
        match op.name:
            case "literal":
                found = self._literal(op)
            case "index":
                found = self._index(*op.detail)
            case "load":
                found = self._load(op.detail, args)
            case "store" | "accumulate":
                found = self._store(op, *args)
            case "check":
                found = self._require(*args)
            case "convert":
                found = vmath.convert(args[0], element)
            case "philox" | "philox_normal":
                innermost = self.vector == next(reversed(self.position), None)
                run = self.count * (innermost and self.flow.counts_up(op.args[2], self.vector))
                found = philox.emit(op.name, element, args[0], args[1], args[2], run)
            case _:
                found = vmath.emit(PRIMS[op.name], *args, exact=op.detail)
        self.values[line] = found

    def _literal(self, op: Op) -> Value:
        element = DTYPES[op.dtype]
        if op.dtype in HALF_DTYPES:
            return vmath.convert(self.b.value(float(op.detail), f32), element)
        kind = float if element.is_float else "True".__eq__ if element is i1 else int
        return self.b.value(kind(op.detail), element)

    def _offset(self, strides: tuple[int, ...]) -> Value | int:
        if strides not in self._offsets:
            total: Value | int = 0
            for dim, stride in enumerate(strides):
                if stride:
                    term = self.position[dim] if stride == 1 else self.position[dim] * stride
                    total = term if isinstance(total, int) and not total else total + term
            self._offsets[strides] = total
        return self._offsets[strides]

    def _stride(self, strides: Sequence[int]) -> int:
        return 0 if self.vector is None else strides[self.vector]

    def _index(self, offset: int, strides: tuple[int, ...]) -> Value:
        stride = self._stride(strides)
        lanes = vector_access.lane_numbers(self.count) if stride else [0]
        if isinstance(offset, Value) or isinstance(stride, Value):
            return self.b.vector(lanes, i64) * stride + (self._offset(strides) + offset)
        first = self.b.vector([offset + lane * stride for lane in lanes], i64)
        return first + self._offset(strides)

    def address(self, access: Access, indices: Sequence[Value] = ()) -> Value:
        """Return a pointer to the first lane's element, or one per lane if an index is a vector."""
        at = self._pointers[access.operand]
        if all(index.type.lanes == 1 for index in indices):
            at += self._offset(access.strides)
        else:
            at += self._index(0, access.strides)
        for index, (step, limit) in zip(indices, access.terms):
            self._require(index.below(limit))
            at += index * step
        return at

    def _locate(self, access: Access, indices: Sequence[Value]) -> tuple[Value, int]:
        """Return the address of an access, and the stride between its lanes."""
        if access in self.transposed:
            (along,) = self.flow.kernel.reduced
            return self.transposed[access] + self.position[along] * self.count, 1
        return self.address(access, indices), self._stride(access.strides)

    def _load(self, access: Access, indices: Sequence[Value]) -> Value:
        at, stride = self._locate(access, indices)
        return at.load() if at.type.lanes > 1 else vector_access.load(at, stride, self.count)

    def _store(self, op: Op, value: Value, *indices: Value) -> Value:
        at, stride = self._locate(op.detail, indices)
        count = self.count if stride else 1
        if op.name == "accumulate":
            element = DTYPES[op.dtype]
            wide = f32 if op.dtype in HALF_DTYPES else element
            terms = [vmath.convert(x, wide) for x in (vector_access.load(at, stride, count), value)]
            value = vmath.convert(vmath.emit(PRIMS[op.detail.combine], *terms), element)
        vector_access.store(at, stride, count, value)
        return value

    def _require(self, condition: Value) -> Value:
        holds = condition if condition.type.lanes == 1 else condition.all()
        with self.b.when(~holds, likely=False):
            self.b.ret(1)
        return holds

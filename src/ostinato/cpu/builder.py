"""Writes LLVM IR: functions, control flow and calls, on `Value`s.

It writes text directly, since `llvmlite.ir` takes longer to build a kernel than LLVM to compile it.

def generate(module: Module) -> None:
    with module.function("total", f32, [pointer(f32), i64]) as b:
        x, n = b.args
        total = b.variable(0, f32.vector(8))
        with b.loop(0, n, 8) as i:
            total.value += x.load(i, mask=b.iota(8) + i < n)
        b.ret(total.value.sum())
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from ostinato.cpu.source import Source, global_name, quoted
from ostinato.cpu.target import Target
from ostinato.cpu.types import (  # noqa: F401  (Generators take their types from here.)
    DTYPES,
    Type,
    f32,
    f64,
    i1,
    i8,
    i32,
    i64,
    literal,
    pointer,
    ptr,
    void,
)
from ostinato.cpu.values import Operand, Value, Variable

Label: TypeAlias = str
Arm = contextlib.AbstractContextManager[None]
_DEFAULT_TYPES = {bool: i1, int: i64, float: f64}
_WEIGHTS = {
    None: "",
    True: ', !prof !{!"branch_weights", i32 1000, i32 1}',
    False: ', !prof !{!"branch_weights", i32 1, i32 1000}',
}


class Module:
    """Functions that are compiled together. The linker finds those they call but do not define."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.source = Source()
        self.routines: dict[str, Callable[[Module], None]] = {}

    @contextlib.contextmanager
    def function(
        self, name: str, result: Type, parameters: Sequence[Type], *, export: bool = True
    ) -> Iterator["Builder"]:
        """Define a function, whose body the block writes with the builder that it is given."""
        b = Builder(self, result, parameters)
        yield b
        linkage, arguments = "" if export else "internal ", ", ".join(x.typed for x in b.args)
        head = f"define {linkage}{result.llvm} {global_name(name)}({arguments}) nounwind"
        self.source.definitions[name] = f"{head} {{\n{b.finish()}\n}}"
        if export:
            self.source.exports.append(name)


class Builder:
    """Writes one function. A `Value` made inside a block is not valid after it; a `Variable` is."""

    def __init__(self, module: Module, result: Type, parameters: Sequence[Type]) -> None:
        self.module = module
        self.target = module.target
        self.result = result
        self.args = [Value(self, f"%a{at}", type) for at, type in enumerate(parameters)]
        self._frame: list[str] = []  # what runs first: the allocations on the stack
        self._lines: list[str] = []
        self._labels = 0
        self._begin("body")

    def finish(self) -> str:
        """Return the function's body."""
        last = "ret void" if self.result is void else "unreachable"
        return "\n".join(["frame:", *self._frame, "br label %body", *self._lines, last])

    def emit(self, instruction: str) -> None:
        """Write an instruction that has no result."""
        self._lines.append(instruction)

    def compute(self, instruction: str, type: Type) -> Value:
        """Write an instruction, and return its result."""
        name = f"%v{len(self._lines)}"
        self._lines.append(f"{name} = {instruction}")
        return Value(self, name, type)

    def _reserve(self) -> int:
        """Return the index of a line that can only be written later."""
        self._lines.append("")
        return len(self._lines) - 1

    # Values

    def value(self, operand: Operand, type: Type | None = None) -> Value:
        """Return an operand as `type`, splatted if need be. Numbers default to i1, i64 or f64."""
        if not isinstance(operand, Value):
            type = type or _DEFAULT_TYPES[operand.__class__]
            return Value(self, literal(operand, type), type)
        if type is None or operand.type is type:
            return operand
        if operand.type.is_pointer and type.is_pointer:
            operand = operand.to(type)
        if operand.type.element is not type.element:
            raise TypeError(f"expected {type}, not {operand.type}")
        return operand.splat(type.lanes)

    def unify(self, *operands: Operand, lanes: int = 1) -> list[Value]:
        """Return the operands in one type, of at least `lanes` lanes."""
        type = None
        for operand in operands:
            if isinstance(operand, Value) and (type is None or operand.type.lanes > type.lanes):
                type = operand.type
        type = type or self.value(operands[0]).type
        if lanes > type.lanes:
            type = type.vector(lanes)
        return [self.value(operand, type) for operand in operands]

    def pair(self, left: Operand, right: Operand) -> Sequence[Value]:
        """Return `unify(left, right)`, sooner in the usual cases."""
        if isinstance(left, Value):
            if not isinstance(right, Value):
                return left, Value(self, literal(right, left.type), left.type)
            if left.type is right.type:
                return left, right
        return self.unify(left, right)

    def vector(self, numbers: Sequence[float], element: Type) -> Value:
        type = element.vector(len(numbers))
        if type.lanes == 1:
            return self.value(numbers[0], type)
        lanes = ", ".join([f"{element.llvm} {literal(number, element)}" for number in numbers])
        return Value(self, f"<{lanes}>", type)

    def iota(self, lanes: int, element: Type = i64) -> Value:
        return self.vector(range(lanes), element)

    def first(self, count: Operand, lanes: int) -> Value:
        """Return the mask of the first `count` lanes; `count` may be negative or above `lanes`."""
        if not isinstance(count, Value):
            return self.vector([lane < count for lane in range(lanes)], i1)
        return self.iota(lanes, i32) < self.max(self.min(count, lanes), 0).to(i32)

    def select(self, condition: Value, yes: Operand, no: Operand) -> Value:
        x, y = self.unify(yes, no, lanes=condition.type.lanes)
        return self.compute(f"select {condition.typed}, {x.typed}, {y.typed}", x.type)

    def min(self, left: Operand, right: Operand) -> Value:
        """Return the smaller, or `right` if either is NaN. This is one instruction."""
        x, y = self.unify(left, right)
        return self.select(x < y, x, y)

    def max(self, left: Operand, right: Operand) -> Value:
        """Return the larger, or `right` if either is NaN. This is one instruction."""
        x, y = self.unify(left, right)
        return self.select(x > y, x, y)

    def fma(self, x: Operand, y: Operand, z: Operand) -> Value:
        """Return `x * y + z`, rounded once where the processor can."""
        if self.target.fuses:  # With `fmuladd`, rounding would be up to LLVM's optimiser.
            return self.intrinsic("fma", x, y, z)
        first, second, third = self.unify(x, y, z)
        return first * second + third

    # Memory

    def variable(self, initial: Operand, type: Type | None = None) -> Variable:
        initial = self.value(initial, type)
        variable = Variable(self._allocate(initial.type, initial.type.llvm), initial.type)
        variable.value = initial
        return variable

    def lasting(self, initial: int) -> Variable:
        """Return an i64 variable that is initialised when the function starts, and not here."""
        variable = Variable(self._allocate(i64, i64.llvm), i64)
        self._frame.append(f"store i64 {literal(initial, i64)}, ptr {variable.slot.ir}")
        return variable

    def stack(self, element: Type, count: int = 1) -> Value:
        """Return uninitialised memory for the rest of the call, aligned to a cache line."""
        stored = i8.vector(element.lanes) if element.bits == 1 else element
        return self._allocate(element, f"[{count} x {stored.llvm}], align 64")

    def _allocate(self, element: Type, layout: str) -> Value:
        name = f"%s{len(self._frame)}"
        self._frame.append(f"{name} = alloca {layout}")
        return Value(self, name, pointer(element))

    def data(self, content: bytes) -> Value:
        """Return a pointer to constant bytes that live as long as the code."""
        definitions = self.module.source.definitions
        name = f"data.{len(definitions)}"
        array = f"[{len(content)} x i8] c{quoted(content)}"
        definitions[name] = f"{global_name(name)} = private constant {array}, align 64"
        return self.symbol(name)

    def symbol(self, name: str, pointee: Type = i8) -> Value:
        """Return the address of a function of this module, or of external data."""
        reference = global_name(name)
        self.module.source.declarations.setdefault(name, f"{reference} = external global i8")
        return Value(self, reference, pointer(pointee))

    def copy(self, destination: Value, source: Value, size: Operand) -> None:
        """Copy `size` bytes that do not overlap."""
        self.call("llvm.memcpy.p0.p0.i64", void, destination, source, size, False)

    # Calls

    def call(self, callee: str | Value, result: Type, *arguments: Operand) -> Value:
        """Call a function by name or through a pointer. Its signature is that of the operands."""
        values = [self.value(argument) for argument in arguments]
        if isinstance(callee, str):
            function, declarations = global_name(callee), self.module.source.declarations
            if callee not in declarations:
                parameters = ", ".join([value.type.llvm for value in values])
                declarations[callee] = f"declare {result.llvm} {function}({parameters})"
        else:
            function = callee.to(ptr).ir
        call = f"call {result.llvm} {function}({', '.join([value.typed for value in values])})"
        if result is not void:
            return self.compute(call, result)
        self.emit(call)
        return Value(self, "void", void)

    def routine(
        self, name: str, write: Callable[["Builder"], None], result: Type, *arguments: Operand
    ) -> Value:
        """Call a function that is compiled once and shared by all modules.

        `name` describes the function completely. `write` emits its body, unless its code is cached.
        """
        values = [self.value(argument) for argument in arguments]
        parameters = [value.type for value in values]

        def generate(module: Module) -> None:
            with module.function(name, result, parameters) as b:
                write(b)

        self.module.routines.setdefault(name, generate)
        return self.call(name, result, *values)

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        """Call an LLVM intrinsic whose operands and result share a type, such as "sqrt"."""
        values = self.unify(*operands)
        type = values[0].type
        return self.call(f"llvm.{name}.{type.mangled}", type, *values)

    # Control

    def label(self) -> Label:
        """Return a new target for jumps, which `place` must put somewhere."""
        self._labels += 1
        return f"b{self._labels}"

    def place(self, label: Label) -> None:
        """Fall through to `label`, and go on from there."""
        self.emit(f"br label %{label}")
        self._begin(label)

    def jump(self, label: Label) -> None:
        self._leave(f"br label %{label}")

    def jump_if(self, condition: Value, label: Label, likely: bool | None = None) -> None:
        otherwise = self.label()
        self._branch(condition, label, otherwise, likely)
        self._begin(otherwise)

    def ret(self, value: "Operand | None" = None) -> None:
        self._leave("ret void" if value is None else f"ret {self.value(value, self.result).typed}")

    def unreachable(self) -> None:
        """Promise that the code never gets here."""
        self._leave("unreachable")

    def _begin(self, label: Label) -> None:
        self._block = label
        self._lines.append(f"{label}:")

    def _leave(self, instruction: str) -> None:
        self.emit(instruction)
        # So that the current block is always open. LLVM drops the blocks that nothing reaches.
        self._begin(self.label())

    def _branch(self, condition: Value, yes: Label, no: Label, likely: bool | None) -> None:
        test = self.value(condition, i1)
        self.emit(f"br i1 {test.ir}, label %{yes}, label %{no}{_WEIGHTS[likely]}")

    @contextlib.contextmanager
    def when(self, condition: Value, likely: bool | None = None) -> Iterator[None]:
        """Emit an `if` around the block."""
        body, end = self.label(), self.label()
        self._branch(condition, body, end, likely)
        self._begin(body)
        yield
        self.place(end)

    @contextlib.contextmanager
    def loop(
        self, start: Operand, stop: "Operand | None" = None, step: Operand = 1
    ) -> Iterator[Value]:
        """Emit a loop over `range(start, stop, step)`. A step that is a `Value` is positive."""
        if stop is None:
            start, stop = 0, start
        first, last, stride = (self.value(bound, i64) for bound in (start, stop, step))
        falling = not isinstance(step, Value) and step < 0
        before, body, end = self._block, self.label(), self.label()
        is_fixed = not (isinstance(start, Value) or isinstance(stop, Value))
        if is_fixed and (start > stop if falling else start < stop):
            self.emit(f"br label %{body}")
        else:
            self._branch(first > last if falling else first < last, body, end, None)
        self._begin(body)
        phi = self._reserve()
        yield Value(self, f"%v{phi}", i64)
        following = self.compute(f"add nsw i64 %v{phi}, {stride.ir}", i64)
        incoming = f"[{first.ir}, %{before}], [{following.ir}, %{self._block}]"
        self._lines[phi] = f"%v{phi} = phi i64 {incoming}"
        self._branch(following > last if falling else following < last, body, end, None)
        self._begin(end)

    @contextlib.contextmanager
    def repeat(self) -> Iterator[Label]:
        """Emit a `while True` around the block. A jump to the label that it gives is a `break`."""
        start, end = self.label(), self.label()
        self.place(start)
        yield end
        self.emit(f"br label %{start}")
        self._begin(end)

    @contextlib.contextmanager
    def while_(self, condition: Callable[[], Value]) -> Iterator[Label]:
        with self.repeat() as end:
            self.jump_if(~condition(), end)
            yield end

    @contextlib.contextmanager
    def branch(self, condition: Value, likely: bool | None = None) -> Iterator[tuple[Arm, Arm]]:
        """Emit an `if` and `else`: `with b.branch(c) as (yes, no):`, then a `with` for each."""
        yes, no, end = self.label(), self.label(), self.label()
        self._branch(condition, yes, no, likely)
        yield self._arm(yes, end), self._arm(no, end)
        self._begin(end)

    @contextlib.contextmanager
    def switch(self, selector: Value) -> Iterator[Callable[..., Arm]]:
        """Emit a switch: `with b.switch(x) as case:`, then `with case(1, 2):` or `with case():`."""
        default = end = self.label()
        line = self._reserve()
        cases: list[str] = []

        def case(*numbers: int) -> Arm:
            nonlocal default
            label = self.label()
            cases.extend(f"{self.value(n, selector.type).typed}, label %{label}" for n in numbers)
            if not numbers:
                default = label
            return self._arm(label, end)

        yield case
        self._lines[line] = f"switch {selector.typed}, label %{default} [{' '.join(cases)}]"
        self._begin(end)

    @contextlib.contextmanager
    def _arm(self, start: Label, end: Label) -> Iterator[None]:
        self._begin(start)
        yield
        self.emit(f"br label %{end}")

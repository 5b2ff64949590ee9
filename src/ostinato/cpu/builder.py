"""A thin builder over `llvmlite.ir`: functions, control flow and calls, on `Value`s.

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

from llvmlite import ir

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

Label: TypeAlias = ir.Block
Arm = contextlib.AbstractContextManager[None]
_DEFAULT_TYPES = {bool: i1, int: i64, float: f64}


def _signature(result: Type, parameters: Sequence[Type]) -> ir.FunctionType:
    return ir.FunctionType(result.llvm, [parameter.llvm for parameter in parameters])


class Module:
    """Functions that are compiled together. The linker finds those they call but do not define."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.ir = ir.Module()
        self.exports: list[str] = []
        self.routines: dict[str, Callable[[Module], None]] = {}

    @contextlib.contextmanager
    def function(
        self, name: str, result: Type, parameters: Sequence[Type], *, export: bool = True
    ) -> Iterator["Builder"]:
        """Define a function, whose body the block writes with the builder that it is given."""
        function = self.declare(name, result, parameters)
        function.attributes.add("nounwind")
        if export:
            self.exports.append(name)
        else:
            function.linkage = "internal"
        b = Builder(self, function, result, parameters)
        yield b
        b.finish()

    def declare(self, name: str, result: Type, parameters: Sequence[Type]) -> ir.Function:
        known = self.ir.globals.get(name)
        return known or ir.Function(self.ir, _signature(result, parameters), name)

    @property
    def imports(self) -> list[str]:
        """The external functions and data that the code names."""
        return [
            name
            for name, symbol in self.ir.globals.items()
            if not (name.startswith("llvm.") or name in self.routines)
            and not getattr(symbol, "blocks", None)
            and getattr(symbol, "initializer", None) is None
        ]

    def __str__(self) -> str:
        return str(self.ir)


class Builder:
    """Writes one function. A `Value` made inside a block is not valid after it; a `Variable` is."""

    def __init__(
        self, module: Module, function: ir.Function, result: Type, parameters: Sequence[Type]
    ) -> None:
        self.module = module
        self.target = module.target
        self.result = result
        self.args = [Value(self, *pair) for pair in zip(function.args, parameters)]
        self._function = function
        self._frame = ir.IRBuilder(self.label())
        self._body = self.label()
        self.ir = ir.IRBuilder(self._body)

    def finish(self) -> None:
        self._frame.branch(self._body)
        if self.result is void:
            self.ir.ret_void()
        else:
            self.ir.unreachable()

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

    def vector(self, numbers: Sequence[float], element: Type) -> Value:
        type = element.vector(len(numbers))
        if type.lanes == 1:
            return self.value(numbers[0], type)
        return Value(self, ir.Constant(type.llvm, [literal(n, element) for n in numbers]), type)

    def iota(self, lanes: int, element: Type = i64) -> Value:
        return self.vector(range(lanes), element)

    def first(self, count: Operand, lanes: int) -> Value:
        """Return the mask of the first `count` lanes; `count` may be negative or above `lanes`."""
        if not isinstance(count, Value):
            return self.vector([lane < count for lane in range(lanes)], i1)
        return self.iota(lanes, i32) < self.max(self.min(count, lanes), 0).to(i32)

    def select(self, condition: Value, yes: Operand, no: Operand) -> Value:
        x, y = self.unify(yes, no, lanes=condition.type.lanes)
        return Value(self, self.ir.select(condition.ir, x.ir, y.ir), x.type)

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
        return self.intrinsic("fmuladd", x, y, z)

    # Memory

    def variable(self, initial: Operand, type: Type | None = None) -> Variable:
        initial = self.value(initial, type)
        variable = Variable(self._allocate(initial.type, initial.type.llvm), initial.type)
        variable.value = initial
        return variable

    def lasting(self, initial: int) -> Variable:
        """Return an i64 variable that is initialised when the function starts, and not here."""
        variable = Variable(self._allocate(i64, i64.llvm), i64)
        self._frame.store(literal(initial, i64), variable.slot.ir)
        return variable

    def stack(self, element: Type, count: int = 1) -> Value:
        """Return uninitialised memory for the rest of the call, aligned to a cache line."""
        stored = i8.vector(element.lanes) if element.bits == 1 else element
        memory = self._allocate(element, ir.ArrayType(stored.llvm, count))
        memory.ir.align = 64
        return memory

    def _allocate(self, element: Type, layout: ir.Type) -> Value:
        slot = self._frame.alloca(layout)
        slot.type = ptr.llvm
        return Value(self, slot, pointer(element))

    def data(self, content: bytes) -> Value:
        """Return a pointer to constant bytes that live as long as the code."""
        layout = ir.ArrayType(i8.llvm, len(content))
        name = self.module.ir.get_unique_name("data")
        data = ir.GlobalVariable(self.module.ir, layout, name)
        data.initializer = ir.Constant(layout, bytearray(content))
        data.global_constant, data.linkage, data.align = True, "private", 64
        return self.symbol(name)

    def symbol(self, name: str, pointee: Type = i8) -> Value:
        """Return the address of a function of this module, or of external data."""
        module = self.module.ir
        symbol = module.globals.get(name) or ir.GlobalVariable(module, i8.llvm, name)
        return Value(self, ir.FormattedConstant(ptr.llvm, symbol.get_reference()), pointer(pointee))

    def copy(self, destination: Value, source: Value, size: Operand) -> None:
        """Copy `size` bytes that do not overlap."""
        self.call("llvm.memcpy.p0.p0.i64", void, destination, source, size, False)

    # Calls

    def call(self, callee: str | Value, result: Type, *arguments: Operand) -> Value:
        """Call a function by name or through a pointer. Its signature is that of the operands."""
        values = [self.value(argument) for argument in arguments]
        parameters = [value.type for value in values]
        if isinstance(callee, str):
            function = self.module.declare(callee, result, parameters)
        else:
            # llvmlite reads the signature from the pointer's type.
            typed = _signature(result, parameters).as_pointer()
            function = self.ir.inttoptr(callee.to(i64).ir, typed)
        return Value(self, self.ir.call(function, [value.ir for value in values]), result)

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
        return self._function.append_basic_block()

    def place(self, label: Label) -> None:
        """Fall through to `label`, and go on from there."""
        self.ir.branch(label)
        self.ir.position_at_end(label)

    def jump(self, label: Label) -> None:
        self.ir.branch(label)
        self._go_on_unreached()

    def jump_if(self, condition: Value, label: Label, likely: bool | None = None) -> None:
        otherwise = self.label()
        self._branch(condition, label, otherwise, likely)
        self.ir.position_at_end(otherwise)

    def ret(self, value: "Operand | None" = None) -> None:
        if value is None:
            self.ir.ret_void()
        else:
            self.ir.ret(self.value(value, self.result).ir)
        self._go_on_unreached()

    def _go_on_unreached(self) -> None:
        # So that the current block is always open. LLVM drops the blocks that nothing reaches.
        self.ir.position_at_end(self.label())

    def _branch(self, condition: Value, yes: Label, no: Label, likely: bool | None) -> None:
        branch = self.ir.cbranch(self.value(condition, i1).ir, yes, no)
        if likely is not None:
            branch.set_weights([1000, 1] if likely else [1, 1000])

    @contextlib.contextmanager
    def when(self, condition: Value, likely: bool | None = None) -> Iterator[None]:
        """Emit an `if` around the block."""
        body, end = self.label(), self.label()
        self._branch(condition, body, end, likely)
        self.ir.position_at_end(body)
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
        before, body, end = self.ir.block, self.label(), self.label()
        is_fixed = not (isinstance(start, Value) or isinstance(stop, Value))
        if is_fixed and (start > stop if falling else start < stop):
            self.ir.branch(body)
        else:
            self._branch(first > last if falling else first < last, body, end, None)
        self.ir.position_at_end(body)
        index = Value(self, self.ir.phi(i64.llvm), i64)
        yield index
        following = Value(self, self.ir.add(index.ir, stride.ir, flags=["nsw"]), i64)
        index.ir.add_incoming(first.ir, before)
        index.ir.add_incoming(following.ir, self.ir.block)
        self._branch(following > last if falling else following < last, body, end, None)
        self.ir.position_at_end(end)

    @contextlib.contextmanager
    def repeat(self) -> Iterator[Label]:
        """Emit a `while True` around the block. A jump to the label that it gives is a `break`."""
        start, end = self.label(), self.label()
        self.place(start)
        yield end
        self.ir.branch(start)
        self.ir.position_at_end(end)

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
        self.ir.position_at_end(end)

    @contextlib.contextmanager
    def switch(self, selector: Value) -> Iterator[Callable[..., Arm]]:
        """Emit a switch: `with b.switch(x) as case:`, then `with case(1, 2):` or `with case():`."""
        end = self.label()
        switch = self.ir.switch(selector.ir, end)

        def case(*numbers: int) -> Arm:
            label = self.label()
            for number in numbers:
                switch.add_case(literal(number, selector.type), label)
            if not numbers:
                switch.default = label
            return self._arm(label, end)

        yield case
        self.ir.position_at_end(end)

    @contextlib.contextmanager
    def _arm(self, start: Label, end: Label) -> Iterator[None]:
        self.ir.position_at_end(start)
        yield
        self.ir.branch(end)

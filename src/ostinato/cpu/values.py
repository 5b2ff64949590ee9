"""Machine values with Python's operators. Each operation emits an instruction where it is written.

Python numbers take the other operand's type and scalars are splatted over vectors; any other
mixture is an error. Integers are signed, but for `i1` and `u8`. Nothing here is fast-math.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from ostinato.cpu.types import Type, i1, i8, i32, i64, integer, pointer, void

if TYPE_CHECKING:
    from ostinato.cpu.builder import Builder

Operand: TypeAlias = "Value | float"
Binary: TypeAlias = Callable[["Value", Operand], "Value"]


def _arithmetic(
    on_integers: str | None, on_floats: str | None = None, on_unsigned: str | None = None
) -> tuple[Binary, Binary]:
    names = {"i": on_integers, "f": on_floats, "u": on_unsigned or on_integers}
    # Index arithmetic is full of these, and each instruction costs time to compile.
    neutral = {"add": "0", "mul": "1"}.get(on_integers or "")

    def forward(left: Operand, right: Operand, b: "Builder") -> "Value":
        x, y = b.pair(left, right)
        type = x.type
        name = names.get(type.kind)
        if name is None:
            raise TypeError(f"{type} has no {on_integers or on_floats}")
        if x.ir == neutral or y.ir == neutral:
            return Value(b, y.ir if x.ir == neutral else x.ir, type)
        return b.compute(f"{name} {type.llvm} {x.ir}, {y.ir}", type)

    return (lambda x, y: forward(x, y, x.b)), (lambda x, y: forward(y, x, x.b))


def _comparison(on_floats: str, on_signed: str, on_unsigned: str) -> Binary:
    def compare(left: "Value", right: Operand) -> "Value":
        x, y = left.b.pair(left, right)
        type = x.type
        if type.kind == "f":
            test = f"fcmp {on_floats}"
        elif not (type.is_integer or type.is_pointer):
            raise TypeError(f"{type} has no comparisons")
        else:
            test = f"icmp {on_signed if type.kind == 'i' and type.bits > 1 else on_unsigned}"
        return left.b.compute(f"{test} {type.llvm} {x.ir}, {y.ir}", i1.vector(type.lanes))

    return compare


_add, _radd = _arithmetic("add", "fadd")


class Value:
    """A scalar, a vector or a pointer in the function that `b` builds. `ir` is its text there."""

    __slots__ = ("b", "ir", "type")

    def __init__(self, b: "Builder", ir: str, type: Type) -> None:
        self.b = b
        self.ir = ir
        self.type = type

    def __add__(self, other: Operand) -> "Value":
        """Add. A pointer moves by elements, and a vector of offsets gives a vector of pointers."""
        return self._offset(other) if self.type.is_pointer else _add(self, other)

    __radd__ = _radd
    __sub__, __rsub__ = _arithmetic("sub", "fsub")
    __mul__, __rmul__ = _arithmetic("mul", "fmul")
    __truediv__, __rtruediv__ = _arithmetic(None, "fdiv")
    # As in C: these round towards zero, and trap on a zero divisor.
    __floordiv__, __rfloordiv__ = _arithmetic("sdiv", on_unsigned="udiv")
    __mod__, __rmod__ = _arithmetic("srem", on_unsigned="urem")
    __and__, __rand__ = _arithmetic("and")
    __or__, __ror__ = _arithmetic("or")
    __xor__, __rxor__ = _arithmetic("xor")
    __lshift__, __rlshift__ = _arithmetic("shl")
    __rshift__, __rrshift__ = _arithmetic("ashr", on_unsigned="lshr")
    lshr = _arithmetic("lshr")[0]  # shifts zeros in

    __eq__ = _comparison("oeq", "eq", "eq")  # type: ignore[assignment]
    __ne__ = _comparison("une", "ne", "ne")  # type: ignore[assignment]
    __lt__ = _comparison("olt", "slt", "ult")
    __le__ = _comparison("ole", "sle", "ule")
    __gt__ = _comparison("ogt", "sgt", "ugt")
    __ge__ = _comparison("oge", "sge", "uge")
    below = _comparison("olt", "ult", "ult")  # `0 <= self < other`, for `other >= 0`
    __hash__ = object.__hash__
    __iter__ = None  # or Python would index for ever

    def __neg__(self) -> "Value":
        if self.type.is_float:
            return self.b.compute(f"fneg {self.typed}", self.type)
        return 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        if self.type.is_float:
            return self.b.intrinsic("fabs", self)
        return self.b.select(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known until the code runs; use `when` or `select`")

    @property
    def is_constant(self) -> bool:
        return self.ir[0] != "%"

    @property
    def typed(self) -> str:
        """Its type and text, as an operand is written."""
        return f"{self.type.llvm} {self.ir}"

    def __repr__(self) -> str:
        return f"<{self.type} {self.ir}>"

    # Conversions

    def to(self, element: Type, unsigned: bool = False) -> "Value":
        """Convert each lane, as C would. To `i1` is `!= 0`.

        A float out of an integer's range gives LLVM's poison; `vmath.convert` has no such case.
        """
        old, new = self.type, element.vector(self.type.lanes)
        if new is old:
            return self
        if new.bits == 1:
            return self != 0
        if old.kind in ("bfloat", "half") or new.kind in ("bfloat", "half"):
            raise TypeError("only `vmath.convert` takes or gives 16-bit floats")
        if old.llvm == new.llvm:
            return Value(self.b, self.ir, new)
        cast = _cast_name(old, new, unsigned or (new if old.is_float else old).is_unsigned)
        return self.b.compute(f"{cast} {self.typed} to {new.llvm}", new)

    def bitcast(self, element: Type) -> "Value":
        """Return the same bits as lanes of `element`, of which there may be more or fewer."""
        new = element.vector(self.type.bits * self.type.lanes // element.bits)
        return self.b.compute(f"bitcast {self.typed} to {new.llvm}", new)

    # Lanes

    def splat(self, lanes: int) -> "Value":
        if lanes == self.type.lanes:
            return self
        if self.type.lanes != 1:
            raise TypeError(f"{self.type} does not fill {lanes} lanes")
        b, new = self.b, self.type.vector(lanes)
        if self.is_constant and not new.is_pointer:
            return Value(b, f"splat ({self.typed})", new)
        first = b.compute(f"insertelement {new.llvm} undef, {self.typed}, i32 0", new)
        zeros = f"{i32.vector(lanes).llvm} zeroinitializer"
        return b.compute(f"shufflevector {first.typed}, {new.llvm} undef, {zeros}", new)

    def lane(self, index: Operand) -> "Value":
        if self.type.lanes == 1:
            return self
        at = self.b.value(index)
        return self.b.compute(f"extractelement {self.typed}, {at.typed}", self.type.element)

    def with_lane(self, index: Operand, value: Operand) -> "Value":
        b, scalar = self.b, self.b.value(value, self.type.element)
        if self.type.lanes == 1:
            return scalar
        at = b.value(index)
        return b.compute(f"insertelement {self.typed}, {scalar.typed}, {at.typed}", self.type)

    def shuffle(self, indices: Sequence[int], other: "Value | None" = None) -> "Value":
        """Return the lanes at `indices` among this vector's followed by `other`'s."""
        other = self if other is None else other
        if self.type.lanes == 1:
            return self.splat(2).with_lane(1, other).shuffle(indices)
        if len(indices) == 1:
            source, lane = divmod(indices[0], self.type.lanes)
            return (self, other)[source].lane(lane)
        mask, new = self.b.vector(indices, i32), self.type.vector(len(indices))
        return self.b.compute(f"shufflevector {self.typed}, {other.typed}, {mask.typed}", new)

    def sum(self) -> "Value":
        """Add the lanes by halves."""
        lanes = self.type.lanes
        if lanes == 1:
            return self
        half = 1 << (lanes - 1).bit_length() - 1
        low, high = self.shuffle(range(half)), self.shuffle(range(half, lanes))
        return (low + high).sum() if 2 * half == lanes else low.sum() + high.sum()

    def any(self) -> "Value":
        return self.bitcast(integer(self.type.lanes)) != 0

    def all(self) -> "Value":
        return self.bitcast(integer(self.type.lanes)) == -1

    # Memory. Offsets count elements, nothing need be aligned, and an `i1` is stored as a byte.

    def __getitem__(self, offset: Operand) -> "Value":
        return self.load(offset)

    def __setitem__(self, offset: Operand, value: Operand) -> None:
        self.store(value, offset)

    def field(self, byte_offset: Operand, type: Type) -> "Value":
        """Return a pointer to the `type` that lies `byte_offset` bytes on."""
        return (self.to(pointer(i8)) + byte_offset).to(pointer(type))

    def load(
        self, offset: Operand = 0, lanes: int = 1, mask: "Value | None" = None, other: Operand = 0
    ) -> "Value":
        """Load `lanes` adjacent elements, or gather if `offset` is a vector.

        Lanes where `mask` is false touch no memory, and give `other`. A mask implies `lanes`.
        """
        b, at = self.b, self + offset
        lanes = max(lanes, at.type.lanes, 1 if mask is None else mask.type.lanes)
        stored = self._stored.vector(lanes * self._stored.lanes)
        if mask is None and at.type.lanes == 1:
            found = b.compute(f"load {stored.llvm}, ptr {at.ir}, align {stored.bytes}", stored)
        else:
            mask = b.value(True if mask is None else mask, i1.vector(lanes))
            blank = b.value(other, self.pointee.vector(lanes)).to(stored)
            name = "gather" if at.type.lanes > 1 else "load"
            name = f"llvm.masked.{name}.{stored.mangled}.{at.type.mangled}"
            found = b.call(name, stored, at, b.value(1, i32), mask, blank)
        return found.to(self.pointee)

    def store(self, value: Operand, offset: Operand = 0) -> None:
        """Store the lanes of `value` side by side."""
        b, at = self.b, self + offset
        lanes = max(self.pointee.lanes, value.type.lanes if isinstance(value, Value) else 1)
        value = b.value(value, self.pointee.vector(lanes)).to(self._stored)
        b.emit(f"store {value.typed}, ptr {at.ir}, align {value.type.bytes}")

    def prefetch(self, offset: Operand = 0, level: int = 1) -> None:
        """Ask for an element to be brought into the cache of this `level`."""
        for_reading, keep_close, data = (self.b.value(n, i32) for n in (0, 4 - level, 1))
        self.b.call("llvm.prefetch.p0", void, self + offset, for_reading, keep_close, data)

    @property
    def pointee(self) -> Type:
        if self.type.pointee is None:
            raise TypeError(f"{self.type} is no pointer")
        return self.type.pointee

    @property
    def _stored(self) -> Type:
        pointee = self.pointee
        return i8.vector(pointee.lanes) if pointee.bits == 1 else pointee

    def _offset(self, offset: Operand) -> "Value":
        if not isinstance(offset, Value):
            if offset == 0:
                return self
            offset = self.b.value(offset, i64)
        new = self.type.vector(max(self.type.lanes, offset.type.lanes))
        element = self._stored.llvm
        return self.b.compute(f"getelementptr {element}, {self.typed}, {offset.typed}", new)


def _cast_name(old: Type, new: Type, unsigned: bool) -> str:
    if old.is_pointer or new.is_pointer:
        return "ptrtoint" if old.is_pointer else "inttoptr"
    if old.is_float and new.is_float:
        return "fpext" if new.bits > old.bits else "fptrunc"
    if old.is_float:
        return "fptoui" if unsigned else "fptosi"
    if new.is_float:
        return "uitofp" if unsigned else "sitofp"
    if new.bits < old.bits:
        return "trunc"
    return "zext" if unsigned else "sext"


@dataclass(eq=False, slots=True)
class Variable:
    """A value that can change across loops and branches. Read and assign its `value`."""

    slot: Value
    type: Type

    @property
    def value(self) -> Value:
        return self.slot.b.compute(f"load {self.type.llvm}, ptr {self.slot.ir}", self.type)

    @value.setter
    def value(self, value: Operand) -> None:
        b = self.slot.b
        b.emit(f"store {b.value(value, self.type).typed}, ptr {self.slot.ir}")

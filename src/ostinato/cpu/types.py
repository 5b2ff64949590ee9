"""The types of machine values: numbers, pointers and vectors of them."""

import ctypes
import struct
from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Type:
    """A machine type. Types are interned and compare by identity. A scalar has one lane.

    The 16-bit floats have no arithmetic. They are bits that move, and that `vmath.convert` reads.
    """

    kind: str  # "f", "i", "u" (unsigned), "bfloat", "half", "p" or "void"
    bits: int
    lanes: int
    pointee: "Type | None"
    #: Its spelling in LLVM's assembly language.
    llvm: str

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("i", "u")

    @property
    def is_unsigned(self) -> bool:
        return self.kind == "u" or self.bits == 1

    @property
    def is_pointer(self) -> bool:
        return self.kind == "p"

    @property
    def element(self) -> "Type":
        return self.vector(1)

    @property
    def bytes(self) -> int:
        """The size of one lane in memory, where an `i1` takes a byte."""
        return (self.bits + 7) // 8

    @property
    def integer(self) -> "Type":
        """The integer type of the same width and lanes."""
        return _intern("i", self.bits, self.lanes, None)

    def vector(self, lanes: int) -> "Type":
        return self if lanes == self.lanes else _intern(self.kind, self.bits, lanes, self.pointee)

    @property
    def mangled(self) -> str:
        """This type in the name of an LLVM intrinsic."""
        element = "p0" if self.is_pointer else f"{'f' if self.is_float else 'i'}{self.bits}"
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def __repr__(self) -> str:
        element = f"pointer({self.pointee})" if self.is_pointer else f"{self.kind}{self.bits or ''}"
        return element if self.lanes == 1 else f"{element}x{self.lanes}"


_types: dict[tuple[str, int, int, Type | None], Type] = {}


def _intern(kind: str, bits: int, lanes: int, pointee: Type | None) -> Type:
    key = (kind, bits, lanes, pointee)
    return _types.get(key) or _types.setdefault(key, Type(*key, _llvm_type(kind, bits, lanes)))


def _llvm_type(kind: str, bits: int, lanes: int) -> str:
    if lanes > 1:
        return f"<{lanes} x {_llvm_type(kind, bits, 1)}>"
    if kind == "f":
        return "float" if bits == 32 else "double"
    return {"p": "ptr", "void": "void"}.get(kind, f"i{bits}")


def integer(bits: int) -> Type:
    return _intern("i", bits, 1, None)


def pointer(pointee: Type) -> Type:
    return _intern("p", 64, 1, pointee)


void = _intern("void", 0, 1, None)
f32 = _intern("f", 32, 1, None)
f64 = _intern("f", 64, 1, None)
bf16 = _intern("bfloat", 16, 1, None)
f16 = _intern("half", 16, 1, None)
i1, i8, i16, i32, i64 = map(integer, (1, 8, 16, 32, 64))
u8 = _intern("u", 8, 1, None)
ptr = pointer(i8)

DTYPES = {
    torch.float32: f32,
    torch.float64: f64,
    torch.bfloat16: bf16,
    torch.float16: f16,
    torch.int64: i64,
    torch.int32: i32,
    torch.int16: i16,
    torch.int8: i8,
    torch.uint8: u8,
    torch.bool: i1,
}


def literal(number: float, type: Type) -> str:
    """Return a constant with `number` in every lane. Integers wrap, and floats round to nearest."""
    if type.kind == "f":
        rounded = number if type.bits == 64 else ctypes.c_float(number).value
        text = "0x" + struct.pack(">d", rounded).hex()
    elif type.kind == "p":
        if number != 0:
            raise TypeError("the only constant pointer is 0")
        text = "null"
    elif number != 0 and not type.is_integer:
        raise TypeError(f"the only constant {type} is 0")
    elif isinstance(number, float) and not number.is_integer():
        raise TypeError(f"{number} is no {type}")
    else:
        text = str(int(number) % (1 << type.bits))
    return text if type.lanes == 1 else f"splat ({type.element.llvm} {text})"

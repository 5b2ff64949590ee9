"""CPython's objects and calls, from generated code; and generated code as a builtin."""

import ctypes
import functools
import struct
import sys
import sysconfig
from collections.abc import Callable
from typing import Any

from ostinato._torch.tensor_abi import WORD, require, word_at
from ostinato.cpu import symbols
from ostinato.cpu.builder import Builder, Module, Operand, Type, Value, i32, i64, pointer, void
from ostinato.cpu.linker import Code
from ostinato.interrupts import reraise_interrupt

# Byte offsets, which `verify` holds against live objects.
TYPE = 8
SIZE = 16  # of a tuple, a list or a dict
FLOAT_BITS = 16
ITEMS = 24  # a tuple's items lie here, and a list's pointer to its own
TYPE_ITEMSIZE, TYPE_FLAGS = 40, 168

LIST_FLAG, TUPLE_FLAG, DICT_FLAG, TYPE_FLAG = 1 << 25, 1 << 26, 1 << 29, 1 << 31
VARARGS_AND_KEYWORDS, FASTCALL = 0x3, 0x80
WORDS = pointer(i64)
_EQUAL = 2  # Py_EQ
_RERAISE = "ostinato.reraise_interrupt"


@functools.cache
def verify() -> None:
    """Refuse an interpreter whose objects are not as this module reads them."""
    usual = (
        sys.implementation.name == "cpython"
        and sys.byteorder == "little"
        and object.__basicsize__ == 2 * WORD
        and not sysconfig.get_config_var("Py_GIL_DISABLED")
    )
    require(usual, "objects")
    number = 1.5
    pair, row, table = (None, number), [None, number], {0: None, 1: number}
    expected = [
        (id(pair) + TYPE, id(tuple)),
        (id(pair) + ITEMS + WORD, id(number)),
        (id(number) + FLOAT_BITS, float_bits(number)),
        (id(tuple) + TYPE_ITEMSIZE, tuple.__itemsize__),
        (id(dict) + TYPE_FLAGS, dict.__flags__),
        *((id(container) + SIZE, 2) for container in (pair, row, table)),
    ]
    require(all(word_at(address) == word for address, word in expected), "objects")
    require(word_at(word_at(id(row) + ITEMS) + WORD) == id(number), "lists")


def float_bits(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


def at(address: Value, offset: Operand = 0, type: Type = i64) -> Value:
    """Return a pointer to the `type` that lies `offset` bytes from `address`."""
    return address.to(WORDS).field(offset, type)


def read(address: Value, offset: Operand = 0, type: Type = i64) -> Value:
    return at(address, offset, type).load()


def address_of(pointer: Value) -> Value:
    return pointer.to(i64)


def known(b: Builder, symbol: str) -> Value:
    """Return the address of an exported object, such as `PyFloat_Type`."""
    return b.symbol(symbol).to(i64)


def none(b: Builder) -> Value:
    return known(b, "_Py_NoneStruct")


def boolean(condition: Value) -> Value:
    b = condition.b
    return b.select(condition, known(b, "_Py_TrueStruct"), known(b, "_Py_FalseStruct"))


def has_flag(obj: Value, flags: int) -> Value:
    """Return whether the type of `obj` has one of `flags`."""
    return (read(read(obj, TYPE), TYPE_FLAGS) & flags) != 0


def tuple_items(obj: Value) -> Value:
    return at(obj, ITEMS)


def list_items(obj: Value) -> Value:
    return read(obj, ITEMS, WORDS)


def items(sequence: Value) -> Value:
    """Return a pointer to a list's or tuple's items, which move if Python code changes the list."""
    found = sequence.b.variable(tuple_items(sequence))
    with sequence.b.when(has_flag(sequence, LIST_FLAG)):
        found.value = list_items(sequence)
    return found.value


def dict_place(obj: Value) -> Value:
    """Return the address of an object's pointer to its `__dict__`, or null if it has none."""
    return obj.b.call("_PyObject_GetDictPtr", i64, obj)


def as_int(number: Value) -> Value:
    """Return the value of an `int` that is known to fit."""
    return number.b.call("PyLong_AsLong", i64, number)


def as_int64(number: Value) -> tuple[Value, Value]:
    """Return the value of an `int`, and whether it fits."""
    overflow = number.b.stack(i32)
    value = number.b.call("PyLong_AsLongLongAndOverflow", i64, number, overflow)
    return value, overflow[0] == 0


def _count(obj: Value, change: int) -> Value:
    """Change a reference count, unless the object is immortal, and return the new count."""
    count = read(obj)
    changed = count + change
    if sys.version_info >= (3, 12):
        changed = obj.b.select(count.to(i32) < 0, count, changed)
    at(obj).store(changed)
    return changed


def incref(obj: Value) -> Value:
    _count(obj, 1)
    return obj


def decref(obj: Value) -> None:
    with obj.b.when(_count(obj, -1) == 0, likely=False):
        obj.b.call("_Py_Dealloc", void, obj)


def xdecref(obj: Value) -> None:
    """Release an object that may be null. This is smaller and slower than `decref`."""
    obj.b.call("Py_DecRef", void, obj)


def vectorcall(function: Value, arguments: Value, count: Operand, names: Operand = 0) -> Value:
    return function.b.call("PyObject_Vectorcall", i64, function, arguments.to(i64), count, names)


def call(function: Value, *arguments: Value) -> Value:
    array = function.b.stack(i64, max(len(arguments), 1))
    for position, argument in enumerate(arguments):
        array[position] = argument
    return vectorcall(function, array, len(arguments))


def equal(left: Value, right: Value) -> Value:
    """Compare as Python's `==` does. An error gives false, and stays set."""
    b = left.b
    return b.call("PyObject_RichCompareBool", i32, left, right, b.value(_EQUAL, i32)) == 1


def pack(is_list: Value, objects: Value, count: Value) -> Value:
    """Return a new list or tuple of `objects`, or null."""
    b = count.b
    made = b.variable(0)
    with b.branch(is_list) as arms:
        for arm, make in zip(arms, ("PyList_New", "PyTuple_New")):
            with arm:
                made.value = b.call(make, i64, count)
    with b.when(made.value != 0):
        places = items(made.value)
        with b.loop(count) as i:
            places[i] = incref(objects[i])
    return made.value


def raise_(b: Builder, kind: str, message: str) -> None:
    b.call("PyErr_SetString", void, read(known(b, kind)), b.data(message.encode() + b"\0"))


def error_is(kind: Value) -> Value:
    return kind.b.call("PyErr_ExceptionMatches", i32, kind) != 0


def clear_failure(b: Builder) -> Value:
    """Clear a pending `Exception` that is no interrupt. Return whether no error is left."""
    with b.when(error_is(read(known(b, "PyExc_Exception")))):
        parts = b.stack(i64, 3)
        kind, error, traceback = (parts + n for n in range(3))
        b.call("PyErr_Fetch", void, kind, error, traceback)
        b.call("PyErr_NormalizeException", void, kind, error, traceback)
        with b.when(traceback[0] != 0):
            b.call("PyException_SetTraceback", i32, error[0], traceback[0])
        xdecref(call(known(b, _RERAISE), error[0]))
        for part in (kind, error, traceback):
            xdecref(part[0])
    return b.call("PyErr_Occurred", i64) == 0


class _Definition(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def api(name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
    """Return a ctypes function of the C API, whose signature no other code shares."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def _keep_for_ever(obj: object) -> int:
    """Leak an object and return its address. Native code may outlive the modules at shutdown."""
    api("Py_IncRef", None, ctypes.py_object)(obj)
    return id(obj)


def reserve(name: str, size: int) -> int:
    """Make `name` a symbol for `size` bytes of zeros that last for ever. Return their address."""
    memory = ctypes.create_string_buffer(size)
    _keep_for_ever(memory)
    symbols.provide(name, lambda: ctypes.addressof(memory))
    return ctypes.addressof(memory)


symbols.provide(_RERAISE, lambda: _keep_for_ever(reraise_interrupt))


def builtin_maker(code: Code, name: str, flags: int) -> Callable[[tuple[Any, ...]], Any]:
    """Return a factory of builtins that call a generated function, each with its own tuple.

    The tuple is the function's first argument. The collector sees through a tuple and never clears
    one, so what it holds outlives the builtin.
    """
    definition = _Definition(name.encode(), code.address(name), flags, None)
    _keep_for_ever((definition, code))
    new = api(
        "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    return lambda state: new(ctypes.addressof(definition), state, None)


def define_flatten(module: Module, deepest: int = 32) -> None:
    """Define `flatten`, which adds a tree's leaves to `count` and stores those that fit."""
    with module.function("flatten", i64, [i64, WORDS, i64, i64, i64], export=False) as b:
        tree, leaves, count, room, depth = b.args
        is_branch = has_flag(tree, LIST_FLAG | TUPLE_FLAG) & (depth < deepest)
        with b.when(~is_branch):
            with b.when(count < room):
                leaves[count] = incref(tree)
            b.ret(count + 1)
        total, branches = b.variable(count), items(tree)
        with b.loop(read(tree, SIZE)) as i:
            total.value = b.call("flatten", i64, branches[i], leaves, total.value, room, depth + 1)
        b.ret(total.value)

"""Makes torch's symbols pass for plain numbers in the user's code, during a symbolic run.

Otherwise a branch on a size's type or text, or arithmetic that torch does in its own way, could
agree with the real call by chance, and no assumption would keep other sizes out. Symbols that
belong to no symbolic run see no change.
"""

import contextlib
import functools
import numbers
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy
import torch

from ostinato._torch import fake
from ostinato._torch.symbols import Node, wrap_node
from ostinato.ir.evaluator import namespace
from ostinato.ir.operations import COMPARISONS
from ostinato.record import builtin_patches
from ostinato.record.bytecode.sites import Action, Site
from ostinato.record.bytecode.stack import NULL, Slots
from ostinato.record.scalars import extrema
from ostinato.record.scalars.numbers import is_number
from ostinato.record.sizes.arithmetic import pin
from ostinato.record.sizes.assumptions import Assumptions
from ostinato.record.sources import Owner, owner_of

_PLAIN: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
#: The types of operand that compute as an `int` or a `float` does.
_OPERANDS: dict[type, type] = {
    **dict.fromkeys((int, bool, numpy.int64), int),
    **dict.fromkeys((float, numpy.float64), float),
}
_NUMERIC = (numbers.Number, numpy.generic, numpy.ndarray)
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "divmod")
_BITWISE = ("and", "or", "xor", "lshift", "rshift")
_PLAIN_ARITHMETIC = {f"__{r}{name}__": name for name in ("add", "sub", "mul") for r in ("", "r")}
_IN_PYTHON: dict[str, Callable[..., Any]] = {"pow": pow, "divmod": divmod}
_READ_THE_TYPE = frozenset(map(id, (type, isinstance, hasattr)))

Method = Callable[..., Any]


@contextlib.contextmanager
def symbols_as_numbers(assumptions: Assumptions) -> Iterator[None]:
    """Patch torch's symbol classes, so that the symbols of `assumptions` act as plain numbers."""
    arithmetic, owns = assumptions.arithmetic, assumptions.arithmetic.owns

    def kind_of(symbol: Any) -> type:
        return _PLAIN[type(symbol)] if _user_asks() and owns(symbol) else type(symbol)

    def integer(thing: Any) -> Node | None:
        if type(thing) is int:
            return arithmetic.node(thing)
        return thing.node if type(thing) is torch.SymInt and owns(thing) else None

    def patched(kind: type, name: str, method: Method) -> Method:
        original = getattr(kind, name, None) or _absent(name)
        plain = _PLAIN_ARITHMETIC.get(name) if kind is torch.SymInt else None

        def either(symbol: Any, *args: Any) -> Any:
            if not owns(symbol):
                return original(symbol, *args)
            if plain and (right := integer(*args)):  # This is the same whoever asks.
                operands = (right, symbol.node) if name == "__rsub__" else (symbol.node, right)
                return wrap_node(arithmetic.operate(plain, *operands))
            if _user_asks() or _torch_errs(name, symbol, *args):
                return method(symbol, *args)
            return original(symbol, *args)

        return either

    methods = _methods(assumptions)
    earlier = {(kind, name): vars(kind).get(name) for kind, name in methods}
    try:
        # `setattr` would take this name for the metaclass. The next one renews the lookups' cache.
        for kind in _PLAIN:
            namespace(kind)["__class__"] = property(kind_of)
        for (kind, name), method in methods.items():
            setattr(kind, name, patched(kind, name, method))
        yield
    finally:
        # The cache holds no reference, so these must live until it is renewed.
        removed = [namespace(kind).pop("__class__", None) for kind in _PLAIN]
        for (kind, name), original in earlier.items():
            if original is not None:
                setattr(kind, name, original)
            elif name in vars(kind):
                delattr(kind, name)
        del removed


def hide_type(frame: FrameType, site: Site) -> None:
    """Give plain numbers in place of symbols to an instruction that no method of theirs can fool.

    Call it at each site of the user's code, and of a library's, before the instruction runs.
    """
    slots = Slots(frame, site.first, site.count)
    if change := _change_for(site.action, [value for value in slots.values if value is not NULL]):
        slots.replace_each(change)


def _change_for(action: Action, operands: list[Any]) -> Method | None:
    if action is Action.IDENTITY:
        left, right = operands
        is_open = left is not right and type(fake.example_of(left)) is type(fake.example_of(right))
        return pin if is_open else None
    if action not in (Action.CALL, Action.UNPACKED_CALL):
        return None
    is_mapped = operands[0] is map and len(operands) > 1
    if id(operands[is_mapped]) not in _READ_THE_TYPE:
        return None
    return _examples_in if is_mapped or action is Action.UNPACKED_CALL else fake.example_of


def _examples_in(items: Any) -> Any:
    has_symbols = type(items) in (tuple, list, torch.Size) and _PLAIN.keys() & map(type, items)
    return tuple(map(fake.example_of, items)) if has_symbols else items


def _user_asks() -> bool:
    """Return whether the caller's caller is the user's or a library's code, or Python's for it."""
    frame = sys._getframe(2)
    while frame.f_back and _is_built_in(frame.f_code.co_filename):
        frame = frame.f_back
    is_users = owner_of(frame.f_code.co_filename) >= Owner.LIBRARY
    return is_users and not str(frame.f_globals.get("__name__")).startswith("sympy.")


@functools.cache
def _is_built_in(file: str) -> bool:
    return owner_of(file) is Owner.PYTHON or file in (builtin_patches.__file__, extrema.__file__)


def _torch_errs(name: str, *operands: Any) -> bool:
    """Return whether torch's method differs from Python's before it reaches the symbol's node."""
    if name in ("__floordiv__", "__rfloordiv__"):
        return any(type(operand) in (float, torch.SymFloat) for operand in operands)
    return name == "__round__"


def _absent(name: str) -> Method:
    """Return a method that acts as the lack of one does."""

    def method(symbol: Any, *args: Any) -> Any:
        if name == "__getattr__":
            return object.__getattribute__(symbol, *args)
        if not args:
            raise TypeError(f"{type(symbol).__name__} has no {name}")
        return NotImplemented

    return method


def _methods(assumptions: Assumptions) -> dict[tuple[type, str], Method]:
    compute = assumptions.arithmetic.compute

    def rounded(symbol: Any, digits: Any = None) -> Any:
        if digits is None:
            return compute("round", symbol)
        return compute("round_to", symbol, operator.index(digits))

    of_all: dict[str, Method] = {
        f"__{function.__name__}__": _of_the_value(function)
        for function in (repr, str, format, hash)
    }
    of_all["__getattr__"] = _attribute
    of_numbers: dict[str, Method] = {"__round__": rounded}
    of_numbers |= {f"__{name}__": _binary(assumptions, name, False) for name in COMPARISONS}
    of_integers: dict[str, Method] = {
        "__invert__": lambda symbol: -symbol - 1,
        "bit_length": lambda symbol: compute("bit_length", symbol),
    }
    for name in (*_ARITHMETIC, *_BITWISE):
        methods = of_integers if name in _BITWISE else of_numbers
        methods[f"__{name}__"] = _binary(assumptions, name, False)
        methods[f"__r{name}__"] = _binary(assumptions, name, True)
    of_floats: dict[str, Method] = {
        "is_integer": lambda symbol: pin(compute("mod", symbol, 1) == 0)
    }
    by_kind = {
        torch.SymBool: of_all,
        torch.SymInt: of_all | of_numbers | of_integers,
        torch.SymFloat: of_all | of_numbers | of_floats,
    }
    return {(kind, name): each for kind in by_kind for name, each in by_kind[kind].items()}


def _of_the_value(function: Method) -> Method:
    return lambda symbol, *args: function(pin(symbol), *args)


def _attribute(symbol: Any, name: str) -> Any:
    """Return what a number has and a symbol lacks."""
    if name == "__array_priority__":  # NumPy would turn its own operand into Python's first.
        return 1.0
    if name == "__deepcopy__":
        return lambda memo: symbol
    plain = _PLAIN[type(symbol)]
    is_public = hasattr(plain, name) and not name.startswith("_")
    return getattr(pin(symbol) if is_public else object(), name)


def _binary(assumptions: Assumptions, name: str, reflected: bool) -> Method:
    function = _IN_PYTHON.get(name) or getattr(operator, f"__{name}__")
    compute = assumptions.arithmetic.compute

    def method(symbol: Any, other: Any, *modulus: Any) -> Any:
        kind = type(other)
        if kind in _OPERANDS or kind is torch.SymBool:
            other = _OPERANDS.get(kind, int)(other)
        elif is_number(other) or not (kind in _PLAIN or issubclass(kind, _NUMERIC)):
            return NotImplemented
        operands = (other, symbol) if reflected else (symbol, other)
        example = fake.example_of(other)
        is_usual = type(example) is int or (type(example) is float and name not in _BITWISE)
        if modulus or not is_usual or example != example:
            return function(*map(pin, (*operands, *modulus)))
        if name in COMPARISONS:
            with assumptions.asking("branch"):
                return bool(function(*operands))
        if name == "divmod":
            return compute("floordiv", *operands), compute("mod", *operands)
        return compute(name, *operands)

    return method

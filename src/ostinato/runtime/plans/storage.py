"""Writes a plan as bytes, and reads it back with the objects of the graph that asks for it.

The format is pickle's, but the reader can make only the plain data that is listed here. It imports
nothing, and looks up no name but in these tables and among ATen's operators.
"""

import dataclasses
import functools
import io
import operator
from _pickle import Pickler, Unpickler  # Programs replace the names in `pickle`, to forbid it.
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ostinato._torch.ops import OpOverload
from ostinato._torch.schemas import aten_name, overloads_named
from ostinato._torch.tensor_abi import plainly
from ostinato.cpu.sharing import symbolic_tasks
from ostinato.ir import polynomial
from ostinato.ir.graph import Node, Type, Value
from ostinato.ir.polynomial import Derived, Domain, Polynomial
from ostinato.ir.prims import PRIMS
from ostinato.ir.printer import bytes_of
from ostinato.ir.specialise import Shape
from ostinato.passes import calls
from ostinato.passes.opaque import Opaque
from ostinato.plan import forms, slots, steps
from ostinato.runtime.plans.keys import Nameless

# The most elements in a tensor that a pass has made, such as the points of a grid.
_MAX_TABLE = 1 << 14


def _is_record(kind: Any) -> bool:
    return isinstance(kind, type) and (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"))


def _getter(kind: Any) -> Callable[[Any], tuple[Any, ...]]:
    """Return the function that gives the arguments from which a record is made again."""
    if not dataclasses.is_dataclass(kind):
        return tuple
    names = [field.name for field in dataclasses.fields(kind) if field.init]
    get = operator.attrgetter(*names)
    return get if len(names) > 1 else lambda record: (get(record),)


_RECORDS = {
    kind: _getter(kind)
    for kind in (
        *(Type, Value, Node, Opaque, calls.OnCopies),
        *(x for x in vars(steps).values() if _is_record(x) and x.__module__ == steps.__name__),
        *(x for x in vars(forms).values() if _is_record(x) and x.__module__ == forms.__name__),
    )
} | {Derived: operator.attrgetter("domain", "function", "operands")}
#: What a domain's variables and floats are computed with.
_ON_SIZES = (
    *(max, min, operator.add, operator.sub, operator.mul, operator.truediv),
    *(polynomial.floor_or_zero, slots.in_steps, slots.room_for, symbolic_tasks),
)
_SINGLETONS: dict[str, Any] = {
    repr(each): each
    for each in (*vars(torch).values(), *vars(calls).values())
    if type(each) in (torch.dtype, torch.layout, torch.memory_format, calls.Routine)
}
_SINGLETONS |= PRIMS | {f"sizes.{function.__name__}": function for function in _ON_SIZES}
_SINGLETON_NAMES = {id(each): name for name, each in _SINGLETONS.items()}


def _borrowed(position: int) -> Any:
    """Stands, in a stored plan, for the lookup that each reader has of its own."""


def _singleton(name: str) -> Any:
    return _SINGLETONS[name]


def _device(name: str) -> torch.device:
    return torch.device(name)


def _aten(name: str, overload: str) -> OpOverload:
    found = overloads_named(getattr(torch.ops.aten, name))
    return {str(op): op for op in found}[overload]


def _polynomial(domain: Domain, terms: polynomial.Terms) -> Any:
    return domain.make(terms)


def _table(type_: Type, content: bytes) -> torch.Tensor:
    with plainly():
        elements = torch.frombuffer(bytearray(content), dtype=type_.dtype)
        return type_.empty().copy_(elements.view(type_.sizes))


_MAKERS: dict[tuple[str, str], Callable[..., Any]] = {
    (make.__module__, make.__name__): make
    for make in (
        *(*_RECORDS, complex, torch.Size, Shape, polynomial.domain_of),
        *(_borrowed, _singleton, _device, _aten, _polynomial, _table),
    )
}


def dump(plan: Any, positions: Mapping[int, int]) -> bytes:
    """Return the bytes of a plan, given the position of each borrowed object by its `id`.

    Raises `Nameless` if the plan holds some other object that is not plain data.
    """
    file = io.BytesIO()
    writer = _Writer(file, protocol=5)
    writer.positions = positions
    writer.dump(plan)
    return file.getvalue()


def load(stored: bytes, borrowed: Sequence[Any]) -> Any:
    reader = _Reader(io.BytesIO(stored))
    reader.borrowed = borrowed
    return reader.load()


class _Writer(Pickler):
    positions: Mapping[int, int]

    def reducer_override(self, thing: Any) -> Any:
        kind = type(thing)
        if get := _RECORDS.get(kind):
            return kind, get(thing)
        if (position := self.positions.get(id(thing))) is not None:
            return _borrowed, (position,)
        if name := _SINGLETON_NAMES.get(id(thing)):
            return _singleton, (name,)
        if kind is Polynomial:
            return _polynomial, (thing.domain, thing.terms)
        if kind is Shape:
            return Shape, (tuple(thing),)
        if kind is torch.device:
            return _device, (str(thing),)
        if name := aten_name(thing):
            return _aten, (name, str(thing))
        if kind is torch.Tensor and 0 < thing.numel() <= _MAX_TABLE and thing.is_contiguous():
            return _table, (Type.of(thing), bytes_of(thing))
        if kind in (complex, torch.Size, Domain) or any(thing is make for make in _MAKERS.values()):
            return NotImplemented
        raise Nameless


class _Reader(Unpickler):
    borrowed: Sequence[Any]

    def find_class(self, module: str, name: str) -> Any:
        make = _MAKERS[module, name]
        # A pickle can set attributes of what it is given, which must not be a class of ours.
        return self.borrowed.__getitem__ if make is _borrowed else functools.partial(make)

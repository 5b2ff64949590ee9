"""The allow-list of types, which says how much of an object's state can be guarded."""

import abc
import collections
import contextvars
import ctypes
import datetime
import decimal
import enum
import functools
import gc
import inspect
import io
import itertools
import operator
import random
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy
import torch

from ostinato._torch import allowed
from ostinato._torch.distributed import GROUP_TYPES
from ostinato._torch.recording import OPERATOR_TYPES, script_state
from ostinato.diagnostics import Unsupported
from ostinato.ir.evaluator import equals
from ostinato.record.sources import Owner, owner_of

MAX_ARRAY_BYTES = 1 << 20

MRO, _OWN = vars(type)["__mro__"], vars(type)["__dict__"]
CELL_CONTENTS = vars(types.CellType)["cell_contents"]
LOCKS = (type(threading.Lock()), type(threading.RLock()))
_Memoised = type(functools.cache(len))


class Transparent:
    """A wrapper that, inside a recording, does nothing but pass uses on to its `__wrapped__`."""

    __slots__ = ()
    __wrapped__: Any
    #: The names of the arguments that it takes before those of what it wraps.
    _own_parameters: tuple[str, ...] = ()

    def _users_state(self) -> list[Any]:
        """Return what it holds of the user's, as opposed to its own recordings and counts."""
        return [self.__wrapped__]

    def _is_transparent(self) -> bool:
        """Return False for one that refuses every recording, which must not pass for the others."""
        return True


class Sealed:
    """An object of this package that never changes, so that its identity is guard enough."""

    __slots__ = ()

    def __str__(self) -> str:
        return f"a {type(self).__name__}"


class Kind(enum.Enum):
    """How the walk treats an object."""

    ATOM = enum.auto()  # immutable, and compared by value
    INERT = enum.auto()  # no state that matters, or none that a call can reach unseen
    TENSOR = enum.auto()
    DICT = enum.auto()
    LIST = enum.auto()
    TUPLE = enum.auto()
    CLASS = enum.auto()
    MODULE = enum.auto()
    FUNCTION = enum.auto()
    OBJECT = enum.auto()  # all its state is in attributes, members and probes
    UNKNOWN = enum.auto()


# A member is slow to look up in its enum, so code that runs for each object names these.
ATOM, INERT, TENSOR, DICT, LIST, TUPLE, CLASS, MODULE, FUNCTION, OBJECT, UNKNOWN = Kind

_ATOMS = {
    *(type(None), bool, int, float, complex, str, bytes, range, type(...)),
    *(type(NotImplemented), torch.dtype, torch.device, torch.layout, torch.memory_format),
    *(torch.Size, datetime.date, datetime.datetime, datetime.timedelta),
}
_NUMPY_NUMBERS = (numpy.number, numpy.bool_)
# Two of these can be equal and yet tell apart, as `range(0, 10, 4)` and `range(0, 12, 4)` do.
_LOOSELY_EQUAL = (
    *(complex, range, frozenset, datetime.datetime, decimal.Decimal),
    *(numpy.inexact, numpy.timedelta64),
)
_INERT = (
    *(Sealed, types.GeneratorType, types.CodeType, re.Pattern),
    *(numpy.dtype, numpy.ufunc, type(numpy.sum)),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.GenericAlias, types.UnionType),
    *(*LOCKS, operator.itemgetter, operator.attrgetter),
    *(type(vars(collections.namedtuple("Pair", "a"))["a"]), *OPERATOR_TYPES, *GROUP_TYPES),
    *(*allowed.STATELESS_TYPES, type(sys.flags), type(sys.version_info)),
    type(vars(abc.ABC)["_abc_impl"]),
)
_BY_BASE: dict[type, Kind] = {
    **dict.fromkeys((dict, collections.OrderedDict, collections.defaultdict), Kind.DICT),
    **dict.fromkeys((list, collections.deque), Kind.LIST),
    tuple: Kind.TUPLE,
    type: Kind.CLASS,
    types.ModuleType: Kind.MODULE,
    types.FunctionType: Kind.FUNCTION,
}

#: C types whose whole state lies in these members.
MEMBERS: dict[type, tuple[str, ...]] = {
    object: (),
    types.SimpleNamespace: (),
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    types.CellType: ("cell_contents",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    slice: ("start", "stop", "step"),
    collections.defaultdict: ("default_factory",),
    collections.deque: ("maxlen",),
}


def _array_state(array: Any) -> Any:
    if array.nbytes > MAX_ARRAY_BYTES or array.dtype.hasobject:
        raise Unsupported(
            "it can read a NumPy array that is too large to compare at each call, or holds objects",
            advice="Turn the array into a tensor outside the function.",
        )
    return array.dtype.str, array.shape, array.strides, numpy.ndarray.tobytes(array)


def _context_value(variable: contextvars.ContextVar[Any]) -> tuple[Any, ...]:
    try:
        return (variable.get(),)
    except LookupError:
        return ()


def _members(collection: Any) -> tuple[Any, ...]:
    base: Any = set if isinstance(collection, set) else frozenset
    return tuple(base.__iter__(collection))


def _is_pure_memo(function: Any) -> bool:
    """Return whether an `lru_cache` is Python's or torch's, so holds nothing a user changes."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is None or owner_of(code.co_filename) <= Owner.TORCH


def _remembered(function: Any) -> tuple[Any, ...]:
    """Return the keys and results in an `lru_cache`."""
    held = [found for found in gc.get_referents(function) if found is not vars(function)]
    if function.cache_parameters()["maxsize"] is None:
        return tuple(found for found in held if type(found) is dict)
    ends = [at for at, found in enumerate(held) if _is_link_type(found)]
    return tuple(found for end in ends[:-1] for found in held[end - 2 : end])


def _is_link_type(thing: Any) -> bool:
    return type(thing) is type and thing.__name__ == "_lru_list_elem"


def _referent(proxy: Any) -> Any:
    """Return what a weak proxy stands for, or None if that is gone. No attribute shows it."""
    return ctypes.py_object.from_address(id(proxy) + object.__basicsize__).value


def _items(mapping: Any) -> tuple[Any, ...]:
    return tuple(mapping.items())


#: C types whose state a function shows. A call that changes it cannot be replayed.
PROBES: dict[type, Callable[[Any], Any]] = {
    weakref.ref: weakref.ref.__call__,
    **dict.fromkeys(weakref.ProxyTypes, _referent),
    contextvars.ContextVar: _context_value,
    threading.local: operator.attrgetter("__dict__"),
    types.MappingProxyType: _items,
    _Memoised: _remembered,
    set: _members,
    frozenset: _members,
    bytearray: bytes,
    itertools.count: itertools.count.__repr__,
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    numpy.ndarray: _array_state,
    torch.ScriptModule: script_state,
    torch.ScriptMethod: lambda method: script_state(method.owner),
}


def probe_for(thing: Any) -> Callable[[Any], Any]:
    """Return the function that shows the state of `thing`. One in C makes a faster guard."""
    if type(thing) in (set, frozenset):
        return tuple
    if type(thing) is contextvars.ContextVar and _context_value(thing):
        return contextvars.ContextVar.get
    return PROBES[native_base(type(thing))]


def _numpy_stream(generator: Any) -> Any:
    bits = getattr(generator, "bit_generator", generator)
    state = bits.get_state(legacy=False) if hasattr(bits, "get_state") else bits.state
    return _frozen(state)


def _frozen(state: Any) -> Any:
    if isinstance(state, dict):
        return tuple(map(_frozen, state.values()))
    return state.tobytes() if isinstance(state, numpy.ndarray) else state


def stream_state(thing: Any) -> Callable[[Any], Any] | None:
    """Return the function that reads the state of a random generator, or None for other things.

    Such a generator needs no guard unless the call moves it.
    """
    module = native_base(type(thing)).__module__
    if module == "_random" and type(thing) is not random.SystemRandom:
        return random.Random.getstate
    is_stream = hasattr(type(thing), "random_raw") or hasattr(type(thing), "standard_normal")
    return _numpy_stream if module.startswith("numpy.random") and is_stream else None


_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_C_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)


def is_mutable_class(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def _is_written_in_python(kind: type) -> bool:
    if not is_mutable_class(kind) or type(kind).__name__.startswith(("pybind11", "nb_")):
        return False
    own = vars(kind).values()
    return not any(isinstance(value, _C_METHODS) and value.__objclass__ is kind for value in own)


_bases: weakref.WeakKeyDictionary[type, type] = weakref.WeakKeyDictionary()


def native_base(kind: type) -> type:
    """Return the C type that gives instances of `kind` their memory layout."""
    if not is_mutable_class(kind):
        return kind
    if kind not in _bases:
        base = kind
        while _is_written_in_python(base):
            base = base.__base__ or object
        if base is kind:
            return base
        _bases[kind] = base
    return _bases[kind]


#: C types whose instances differ in kind.
_MIXED = frozenset((decimal.Decimal, frozenset, tuple, itertools.count, _Memoised))
_MIXED |= {*weakref.ProxyTypes}


def kind_of_each(kind: type) -> Kind | None:
    """Return the kind of every instance of a class, or None if that takes a look at each."""
    if kind in _ATOMS or issubclass(kind, _NUMPY_NUMBERS):
        return ATOM
    if kind in _MIXED:
        return None
    if issubclass(kind, torch.Tensor):
        return TENSOR
    if issubclass(kind, type):
        return CLASS
    if issubclass(kind, _INERT) or kind is object or kind.__module__ == "typing":
        return INERT
    return _kind_by_layout(kind)


def _kind_by_layout(kind: type) -> Kind | None:
    base = native_base(kind)
    if base in _BY_BASE:
        return _BY_BASE[base]
    if base in MEMBERS or base in PROBES:
        return OBJECT
    if issubclass(kind, tuple):  # `torch.return_types.max` and other C records
        return TUPLE
    if issubclass(kind, BaseException):
        return OBJECT
    return INERT if issubclass(kind, types.BuiltinFunctionType) else None


_COMMON = {kind: kind_of_each(kind) for kind in (*_ATOMS, *_BY_BASE, *MEMBERS, *_INERT)}
_COMMON |= dict.fromkeys((torch.Tensor, torch.nn.Parameter), TENSOR)


def kind_of(thing: Any) -> Kind:
    kind = type(thing)
    if found := _COMMON.get(kind) or kind_of_each(kind):
        return found
    if kind is tuple:
        return TUPLE if thing else ATOM
    if kind is decimal.Decimal and not thing.is_nan():
        return ATOM
    if kind is frozenset and all(type(member) in _ATOMS for member in thing):
        return ATOM
    if thing is torch.autograd.function.AUTOGRAD_FUNCTION_COUNTER:  # It only numbers new classes.
        return INERT
    if kind is _Memoised and _is_pure_memo(thing):
        return INERT
    if kind in weakref.ProxyTypes and _referent(thing) is None:  # Even `isinstance` would raise.
        return UNKNOWN
    if found := _kind_by_layout(kind):
        return found
    return INERT if stream_state(thing) or _is_inert(thing, native_base(kind)) else UNKNOWN


def fingerprint(atom: Any) -> str | None:
    """Return text that tells `atom` from the values that equal it, if there can be any."""
    if type(atom) in (str, int):
        return None
    return repr(atom) if isinstance(atom, _LOOSELY_EQUAL) and not isinstance(atom, float) else None


def is_same_atom(found: Any, expected: Any) -> bool:
    """Return whether nothing but `is` can tell the two apart."""
    if found is expected or type(found) is not type(expected):
        return found is expected
    text = fingerprint(expected)
    return equals(found, expected) if text is None else text == fingerprint(found)


def find_in_class(kind: type, name: str) -> Any:
    """Return what the class or a base holds under `name`, unbound, or None."""
    for own in map(_OWN.__get__, MRO.__get__(kind)):
        if name in own:
            return own[name]
    return None


def is_cython(thing: Any) -> bool:
    return type(thing).__name__ in ("cython_function_or_method", "fused_cython_function")


def _is_inert(thing: Any, base: type) -> bool:
    if isinstance(thing, io.IOBase):  # Its methods show as calls; iterating over it would not.
        return thing is sys.stdout or thing is sys.stderr or thing.closed or not thing.readable()
    if is_cython(thing):
        return thing.__module__.startswith("numpy")
    is_binding = base.__name__ in ("instancemethod", "pybind11_static_property", "PyCapsule")
    return is_binding or (base.__module__.partition(".")[0] == "torch" and allowed.is_enum(base))


def slots_of(kind: type) -> list[Any]:
    """Return the descriptors of the `__slots__` that `kind` and its bases declare."""
    return [
        found
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for found in vars(base).values()
        if type(found) is types.MemberDescriptorType
    ]

"""What Python and its C code read or call by themselves, so that no bytecode names it."""

import types
from collections.abc import Collection, Iterable
from typing import Any

from ostinato._torch import opaque
from ostinato.record.bytecode.additions import ADDS_TO
from ostinato.record.bytecode.names import ESCAPES, Use
from ostinato.record.sources import is_users_class, is_users_function
from ostinato.record.state.kinds import CLASS, FUNCTION, is_mutable_class, stream_state
from ostinato.record.state.tracked import TrackedObject


def _escaping(names: Iterable[str]) -> Use:
    return Use(attrs=dict.fromkeys(sorted(names), ESCAPES))


_OPERATORS = "add sub mul truediv floordiv mod divmod pow matmul and or xor lshift rshift".split()
_PROTOCOLS = """
    call class getattr getattribute setattr delattr dir get set delete set_name getitem setitem
    delitem missing iter next reversed len length_hint contains bool int float index complex bytes
    hash eq ne lt le gt ge neg pos abs invert round trunc floor ceil str repr format fspath buffer
    enter exit aiter anext await aenter aexit init new del init_subclass class_getitem mro_entries
    instancecheck subclasscheck subclasshook copy deepcopy reduce reduce_ex getstate setstate
    getnewargs getnewargs_ex array array_ufunc array_function array_interface array_priority
    torch_function torch_dispatch
    """.split()

#: What C code can look up in the class of any object that has escaped.
SPECIAL = _escaping(
    [f"__{side}{name}__" for name in _OPERATORS for side in ("", "r", "i")]
    + [f"__{name}__" for name in _PROTOCOLS]
    + ["keys", "get", "items"]  # for `**mapping` and a mapping pattern
)
#: What can answer for any attribute of an instance, and of a module.
INTERCEPTS = _escaping(("__getattr__", "__getattribute__"))
MODULE = _escaping(("__getattr__",))
#: What autograd's C++ looks up.
AUTOGRAD_FUNCTION = _escaping(("forward", "setup_context", "jvp"))

LEADS_TO_BASES = ("__mro__", "mro", "__bases__", "__base__")
#: Attributes of NumPy's generators that show where they are.
_GENERATOR_STATE = ("bit_generator", "_bit_generator", "state")
#: The members of C objects, among `kinds.MEMBERS`, that those objects call.
CALLED_MEMBERS = frozenset({"func", "fget", "fset", "fdel", "default_factory"})

_OF_CLASSES = ("__name__", "__qualname__")
_OF_FUNCTIONS = (*_OF_CLASSES, "__doc__", "__module__")
_OF_USERS_FUNCTIONS = (
    *(*_OF_FUNCTIONS, "__code__", "__defaults__", "__kwdefaults__"),
    *("__closure__", "__annotations__"),
)


def assignable_in(tracked: TrackedObject) -> tuple[str, ...]:
    """Return the attributes in C that count as state, for a class or a function."""
    if tracked.kind is FUNCTION:
        if is_users_function(tracked.thing):
            return _OF_USERS_FUNCTIONS
        return () if tracked.fixed else _OF_FUNCTIONS
    return _OF_CLASSES if tracked.kind is CLASS and is_users_class(tracked.thing) else ()


def holds_state(descriptor: Any, assignable: tuple[str, ...]) -> bool:
    """Return whether `descriptor` is written in C, and gives an assignable part of the object."""
    if type(descriptor) not in (types.MemberDescriptorType, types.GetSetDescriptorType):
        return False
    kind, name = descriptor.__objclass__, descriptor.__name__
    if kind is type or kind is types.FunctionType:
        return name in assignable
    is_slot = is_mutable_class(kind) and type(descriptor) is types.MemberDescriptorType
    return is_slot or (issubclass(kind, BaseException) and name not in ("__dict__", "__weakref__"))


def doors_to_state(thing: Any) -> Collection[str]:
    """Return the attributes of an object in C through which Python can reach its state unseen."""
    if opaque.is_script_object(thing):
        return () if opaque.is_packed_weight(thing) else opaque.members_of(thing)
    if type(thing) is types.GeneratorType:
        return ("gi_frame", "gi_yieldfrom")
    is_generator = stream_state(thing)
    return [name for name in _GENERATOR_STATE if is_generator and hasattr(type(thing), name)]


def addition_runs_code(thing: Any, use: Use) -> bool:
    """Return whether a `+=` on `thing`, or on one of its attributes, can hand it to code."""
    if ADDS_TO in use.attrs and type(thing) is not list:
        return True
    is_bare = type(thing) is types.SimpleNamespace
    return not is_bare and any(ADDS_TO in each.attrs for each in use.attrs.values())


def is_borrowed(method: Any) -> bool:
    """Return whether a class's method is a built-in function, as in `__call__ = time.time`."""
    function = method.__func__ if type(method) in (staticmethod, classmethod) else method
    return type(function) is types.BuiltinFunctionType and not isinstance(function.__self__, type)

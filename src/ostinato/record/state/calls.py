"""The allow-lists of C callables: those whose results and effects the guards account for."""

import collections
import functools
import re
import types
from typing import Any

from ostinato._torch import allowed
from ostinato.record.state.kinds import LOCKS, Transparent, find_in_class, is_cython, native_base


class _AllBut(frozenset[str]):
    """The set of all names except those given."""

    def __contains__(self, name: object) -> bool:
        return not super().__contains__(name)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ALL = _AllBut()

#: Functions, by their top-level module. `getattr`, `vars`, `id` and their kin are missing because
#: the recorder must see what they are given: it patches them, or reads the call's operands.
_FUNCTIONS: dict[str, frozenset[str]] = {
    "builtins": _names(
        """abs aiter all anext any ascii bin callable chr compile divmod format hash hex isinstance
        issubclass iter len locals max min next oct ord pow repr round sorted sum __build_class__"""
    ),
    **dict.fromkeys(("math", "cmath", "_bisect", "_heapq", "_struct", "_sre", "_string"), _ALL),
    **dict.fromkeys(("itertools", "_functools", "_collections", "_json", "binascii"), _ALL),
    **dict.fromkeys(("unicodedata", "_hashlib", "_typing", "_statistics"), _ALL),
    "_operator": _AllBut({"call"}),
    "_abc": _names("get_cache_token _abc_init _abc_instancecheck _abc_subclasscheck"),
    "_codecs": _AllBut({"register", "unregister", "register_error"}),
    "_weakref": _names("proxy _remove_dead_weakref"),
    "sys": _names(
        """exc_info exception _getframe _getframemodulename intern audit getrecursionlimit
        is_finalizing getfilesystemencoding"""
    ),
    "_thread": _names("get_ident allocate_lock"),
    "_warnings": _names("_filters_mutated _filters_mutated_lock_held _acquire_lock _release_lock"),
    "_imp": _names("acquire_lock release_lock"),
    "posix": _names("fspath _path_normpath _path_splitroot_ex"),
    "nt": _names("fspath _path_normpath _path_splitroot_ex"),
    "numpy": _names(
        """array asarray asanyarray ascontiguousarray asfortranarray arange zeros empty empty_like
        copyto count_nonzero where lexsort putmask fromiter frombuffer concatenate inner dot vdot
        c_einsum correlate correlate2 can_cast promote_types min_scalar_type result_type bincount
        interp interp_complex ravel_multi_index unravel_index packbits unpackbits scalar _place
        normalize_axis_index dragon4_positional dragon4_scientific _monotonicity _reconstruct
        _unique_hash _make_extobj _get_extobj_dict _get_implementing_args"""
    ),
}

#: Methods, by the top-level module of their type, or by that and the type's name.
_METHODS: dict[str, frozenset[str]] = {
    **dict.fromkeys(("builtins", "collections", "_collections", "itertools", "re"), _ALL),
    **dict.fromkeys(("_struct", "_hashlib", "weakref", "types", "typing", "operator"), _ALL),
    "builtins.type": _AllBut({"__subclasses__"}),
    **dict.fromkeys(("builtins.frame", "builtins.PyCapsule"), frozenset()),
    "functools": _AllBut({"cache_info"}),
    **dict.fromkeys(("_contextvars.ContextVar", "decimal.Decimal"), _ALL),
    "datetime": _AllBut({"now", "utcnow", "today", "fromtimestamp", "astimezone", "timestamp"}),
    "_thread": _ALL,  # A lock that outlives the call is refused where it is taken.
    "numpy": _AllBut({"tofile", "dump", "__dlpack__"}),
}

#: Modules whose C classes make objects from their arguments alone. For other callable objects,
#: such as a `ufunc`, the module is that of their type.
_CONSTRUCTORS = _names(
    """builtins collections _collections itertools functools operator types typing weakref re
    _struct _json datetime _thread _contextvars _random numpy torch"""
)
# `datetime64("now")` reads a clock.
_IMPURE_CLASSES = _names("numpy.datetime64")
_PURE_CLASSES = _names("_io.StringIO _io.BytesIO decimal.Decimal")
_PLAIN_DATA = (type(None), bool, int, float, str, bytes, tuple, list, dict)
_UNBOUND = (types.MethodDescriptorType, types.ClassMethodDescriptorType)
_SLOTS = (types.WrapperDescriptorType, types.MethodWrapperType)

#: By name, the C functions that take an object and an attribute's name, and whether each reads.
REFLECTS = {
    **dict.fromkeys(("getattr", "__getattribute__"), True),
    **dict.fromkeys(("hasattr", "setattr", "delattr", "__setattr__", "__delattr__"), False),
}
#: Methods of torch's that put a hook on a tensor or on a node of autograd.
ADDS_HOOK = _names("register_hook register_prehook retain_grad _register_hook_dict")
#: Methods of `str` that read the attributes which the text names, as in "{0.rate}".
FORMATS, FORMAT_FIELD = _names("format format_map"), re.compile(r"\.([A-Za-z_]\w*)(?=[^{}]*[{}])")
# These are harmless only where the recorder sees the call, and notes what it does.
_NEED_WATCHING = {
    *_names("get_ident getrecursionlimit exc_info exception _getframe run_backward tolist"),
    *(*ADDS_HOOK, *REFLECTS, "length_hint", "__length_hint__"),
}
# No comparison shows that a full deque was appended to, or that a lock was taken.
_WATCHED_TYPES = (collections.deque, *LOCKS)
# After these, a generator of NumPy's may be where it was before, or depend on where it is.
_SETS_A_GENERATOR = _names("seed set_state get_state set_bit_generator spawn advance jumped")


def home_of(function: Any) -> str:
    """Return the top-level module that defines a C callable, or the type whose method it is."""
    if kind := owner_type(function):
        module = kind.__module__
    elif not isinstance(function, types.BuiltinFunctionType):
        is_named = isinstance(function, type) or is_cython(function)
        module = (function if is_named else native_base(type(function))).__module__ or ""
    elif isinstance(function.__self__, types.ModuleType):
        module = function.__self__.__name__
    else:
        module = function.__module__ or "torch"
    return module.partition(".")[0]


def owner_type(function: Any) -> type | None:
    """Return the C type of which `function` is a method, bound or not."""
    if isinstance(function, (*_UNBOUND, *_SLOTS)):
        return function.__objclass__
    if not isinstance(function, types.BuiltinFunctionType) or function.__module__:
        return None
    owner = function.__self__
    if owner is None:  # A static method does not show its type, but has it in its name.
        return {"str": str, "bytes": bytes}.get(function.__qualname__.partition(".")[0])
    if not isinstance(owner, type):
        return None if isinstance(owner, types.ModuleType) else native_base(type(owner))
    is_of_classes = function.__name__ in vars(type) and function.__name__ != "__new__"
    return type if is_of_classes else native_base(owner)


def is_harmless(function: Any) -> bool:
    """Return whether a replay may leave out a call of this C function, method, class or object."""
    function = native_base(function) if isinstance(function, type) else function
    home, kind = home_of(function), owner_type(function)
    if home == "numpy" and getattr(function, "__name__", "") in _SETS_A_GENERATOR:
        return False
    if home == "pybind11_builtins" and getattr(function, "__name__", None) == "":
        return True  # A property, of an object whose type is judged for itself.
    if isinstance(function, _SLOTS):
        return home in _CONSTRUCTORS or home in _METHODS
    if kind is None and not isinstance(function, types.BuiltinFunctionType):
        name = f"{home}.{function.__name__}" if isinstance(function, type) else ""
        return (home in _CONSTRUCTORS or name in _PURE_CLASSES) and name not in _IMPURE_CLASSES
    if home == "torch":
        return isinstance(function, _UNBOUND) or allowed.is_allowed(function)
    if kind is None:
        return function.__name__ in _FUNCTIONS.get(home, ())
    return function.__name__ in _METHODS.get(f"{home}.{kind.__name__}", _METHODS.get(home, ()))


def can_run_unheard(function: Any) -> bool:
    """Return whether C code may safely call `function`, as `map` does. No hook sees such a call."""
    function, _ = innermost(function, [])
    if not (callable(function) and is_in_c(function)):
        return True
    if not is_harmless(function):
        return False
    if not isinstance(function, (types.BuiltinFunctionType, *_UNBOUND, *_SLOTS)):
        return True
    if owner_type(function) in _WATCHED_TYPES and not isinstance(function, _SLOTS):
        return False
    if function.__name__ in FORMATS and owner_type(function) is str:
        return not FORMAT_FIELD.search(getattr(function, "__self__", "{0.any}"))
    if function.__name__ in _NEED_WATCHING:
        return False
    is_torchs = isinstance(function, types.BuiltinFunctionType) and home_of(function) == "torch"
    return not (is_torchs and allowed.settings_read_by(function))


def plain_data_in(things: list[Any]) -> list[Any] | None:
    """Return `things` and all that they hold, or None if a class or any code has a part in them."""
    found, opened = list(things), set()
    for thing in found:
        if type(thing) not in _PLAIN_DATA:
            return None
        if type(thing) in (tuple, list, dict) and id(thing) not in opened:
            opened.add(id(thing))
            found += [*thing, *thing.values()] if type(thing) is dict else thing
    return found


def innermost(callee: Any, args: list[Any]) -> tuple[Any, list[Any]]:
    """Return what a bound method or a `partial` calls in its turn, with all of the arguments."""
    while True:
        if type(callee) is types.MethodType:
            callee, args = callee.__func__, [callee.__self__, *args]
        elif issubclass(type(callee), functools.partial) and is_in_c(callee):
            callee, args = callee.func, [*callee.args, *args, *callee.keywords.values()]
        elif type(callee).__name__ in ("staticmethod", "instancemethod"):  # The second is pybind's.
            callee = callee.__func__
        else:
            return callee, args


def is_in_c(callee: Any) -> bool:
    """Return whether C code is given the arguments of a call, rather than a Python function."""
    kind = type(callee)
    if kind is types.BuiltinFunctionType or kind is types.MethodDescriptorType:
        return True
    if kind is types.FunctionType or issubclass(kind, Transparent):
        return False
    starts = [find_in_class(kind, "__call__")]
    if issubclass(kind, type):
        starts += [find_in_class(callee, name) for name in ("__new__", "__init__")]
    return not any(type(s) in (types.FunctionType, staticmethod, classmethod) for s in starts)


def describe(function: Any) -> str:
    """Return the function's name as a user would write it, such as `print` or `time.time`."""
    function, _ = innermost(function, [])
    home = home_of(function).lstrip("_")
    named = function if hasattr(function, "__qualname__") else type(function)
    if "." in named.__qualname__ and "pybind" not in named.__qualname__:
        return str(named.__qualname__)
    return named.__name__ if home in ("builtins", "io") else f"{home}.{named.__name__}"

"""The allow-list of C functions: those whose result and effects the guards account for."""

import types
from typing import Any

from ostinato.record.state.kinds import native_base

_PURE_MODULES = frozenset(
    (
        "builtins math cmath _operator operator itertools _functools functools _collections "
        "collections _abc _bisect _heapq _struct _sre re _weakref weakref _contextvars "
        "_typing typing types _string _codecs unicodedata _json _hashlib binascii _decimal "
        "decimal numpy torch"
    ).split()
)
_PURE_FUNCTIONS = {
    "sys": {"exc_info", "exception", "_getframe", "_getframemodulename", "intern", "audit"}
    | {"getrecursionlimit", "getsizeof", "is_finalizing", "getfilesystemencoding"},
    "_thread": {"get_ident", "allocate_lock", "acquire", "release", "__enter__", "__exit__"}
    | {"_is_owned"},
    "_warnings": {"_filters_mutated", "_filters_mutated_lock_held"},
    "_imp": {"acquire_lock", "release_lock"},
    "posix": {"fspath"},
    "nt": {"fspath"},
}
_IMPURE_FUNCTIONS = {
    "builtins": {"print", "open", "input", "breakpoint", "globals", "eval", "exec"},
    "numpy": {"fromfile", "tofile", "dump", "seterrobj"},
    "torch": {"manual_seed", "seed", "initial_seed", "get_state", "set_state", "set_offset"}
    | {
        "graphsafe_set_state",
        "clone_state",
        "from_file",
        "set_flush_denormal",
        "_from_dlpack",
        "frombuffer",
    }
    | {"numpy", "data_ptr", "const_data_ptr", "_swap_tensor_impl", "apply_", "map_", "map2_"},
}


def home_of(function: Any) -> str:
    """The top-level module that defines a C function or the type of which it is a method."""
    owner = function.__self__
    if isinstance(owner, types.ModuleType):
        module = owner.__name__
    elif owner is None or function.__module__:
        module = function.__module__ or "torch"
    else:
        module = native_base(owner if isinstance(owner, type) else type(owner)).__module__
    return module.partition(".")[0]


def is_harmless(function: Any) -> bool:
    home, name = home_of(function), function.__name__
    if home in _PURE_MODULES:
        return name not in _IMPURE_FUNCTIONS.get(home, ())
    return name in _PURE_FUNCTIONS.get(home, ())


def describe(function: Any) -> str:
    """As the user would write it: `print`, `time.time`, `Generator.manual_seed`."""
    home = home_of(function).lstrip("_")
    if "." in function.__qualname__ and "pybind" not in function.__qualname__:
        return str(function.__qualname__)
    return function.__name__ if home in ("builtins", "io") else f"{home}.{function.__name__}"


def is_torch_function(function: Any) -> bool:
    """Whether it is one of torch's functions, as opposed to the methods of its objects."""
    return (function.__module__ or "").startswith("torch")

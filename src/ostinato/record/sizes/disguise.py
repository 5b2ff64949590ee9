"""While a rehearsal runs, torch's symbols pass for plain numbers in the user's code.

Otherwise a branch on a size's type or text could agree with the real call by chance, and no
assumption would keep other sizes out. Torch's own code, and other threads, see no change.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ostinato.ir.evaluator import namespace
from ostinato.record.sources import Owner, owner_of

_PLAIN: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_NEED_THE_VALUE: dict[str, Callable[..., Any]] = {
    "__repr__": repr,
    "__str__": str,
    "__format__": format,
    "__hash__": hash,
}


@contextlib.contextmanager
def symbols_as_numbers() -> Iterator[None]:
    thread = threading.get_ident()

    def user_asks() -> bool:
        frame = sys._getframe(2)
        while frame.f_back and owner_of(frame.f_code.co_filename) is Owner.PYTHON:
            frame = frame.f_back
        is_users = owner_of(frame.f_code.co_filename) >= Owner.LIBRARY
        is_sympys = str(frame.f_globals.get("__name__")).startswith("sympy.")
        return is_users and not is_sympys and threading.get_ident() == thread

    def kind_of(symbol: Any) -> type:
        return _PLAIN[type(symbol)] if user_asks() else type(symbol)

    def method(kind: type, name: str) -> Callable[..., Any]:
        original, function = getattr(kind, name), _NEED_THE_VALUE[name]
        return lambda symbol, *args: (
            function(_PLAIN[kind](symbol), *args) if user_asks() else original(symbol, *args)
        )

    earlier = {(kind, name): vars(kind).get(name) for kind in _PLAIN for name in _NEED_THE_VALUE}
    try:
        # `setattr` would take this name for the metaclass. The next one renews the lookups' cache.
        for kind in _PLAIN:
            namespace(kind)["__class__"] = property(kind_of)
        for kind, name in earlier:
            setattr(kind, name, method(kind, name))
        yield
    finally:
        # The cache holds no reference, so these must live until it is renewed.
        removed = [namespace(kind).pop("__class__", None) for kind in _PLAIN]
        for (kind, name), original in earlier.items():
            delattr(kind, name) if original is None else setattr(kind, name, original)
        del removed

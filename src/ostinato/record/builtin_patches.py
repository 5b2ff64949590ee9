"""Patches the built-in functions that would hide something from the recorder.

`getattr` hides which name was read, and `float` or `math.cos` would pin a proxy, and `max` would
branch on it. Each patch goes into the globals of a running frame, and behaves as the original does
for everyone else.
"""

import builtins
import math
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from ostinato.ir import prims
from ostinato.record.bytecode.names import Names
from ostinato.record.scalars import extrema, numbers
from ostinato.record.sources import owner_of
from ostinato.record.state.code_profile import CodeProfile
from ostinato.record.state.identities import Identities
from ostinato.record.state.kinds import Transparent
from ostinato.record.tape import Tape

_MATH: dict[Any, prims.Prim] = {
    math.sqrt: prims.sqrt,
    math.exp: prims.exp,
    math.expm1: prims.expm1,
    math.log: prims.log,
    math.log1p: prims.log1p,
    math.sin: prims.sin,
    math.cos: prims.cos,
    math.tanh: prims.tanh,
    math.fabs: prims.absolute,
    math.pow: prims.power,
}


def _lifted_math(function: Callable[..., float], prim: prims.Prim) -> Callable[..., float]:
    def lifted(*args: Any) -> float:
        is_usual = len(args) == (2 if prim is prims.power else 1)
        return numbers.real_function(function, prim, *args) if is_usual else function(*args)

    return lifted


_LIFTED: dict[Any, Any] = {
    function: _lifted_math(function, prim) for function, prim in _MATH.items()
}
_LIFTED |= {
    math.isnan: lambda x: x != x if numbers.is_number(x) else math.isnan(x),
    math.isinf: lambda x: abs(x) == math.inf if numbers.is_number(x) else math.isinf(x),
    math.isfinite: lambda x: abs(x) < math.inf if numbers.is_number(x) else math.isfinite(x),
}
_LIFTED_NAMES = {function.__name__ for function in _LIFTED}
_LIFTED[math] = types.ModuleType("math")
vars(_LIFTED[math]).update(
    {name: _LIFTED.get(v, v) if callable(v) else v for name, v in vars(math).items()}
)


class _ClassPatch(type):
    """Makes the patch for a class pass for that class, should another thread meet it."""

    original: type
    convert: Callable[..., Any]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return (
            cls.convert(*args) if len(args) == 1 and not kwargs else cls.original(*args, **kwargs)
        )

    def __instancecheck__(cls, thing: Any) -> bool:
        return isinstance(thing, cls.original)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, cls.original)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.original

    def __hash__(cls) -> int:
        return hash(cls.original)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.original, name)


def _scalar(thing: Any) -> Any:
    is_one = isinstance(thing, torch.Tensor) and thing.numel() == 1 and not thing.is_complex()
    return thing.item() if is_one else thing


def _float(thing: Any) -> Any:
    return numbers.real_function(float, prims.convert, _scalar(thing))


def _int(thing: Any) -> Any:
    thing = _scalar(thing)
    return numbers.to_int(int, prims.trunc, thing) if numbers.is_number(thing) else int(thing)


def _type(thing: Any) -> type:
    return type(numbers.real(thing))


_BUILTINS: dict[str, Any] = {
    kind.__name__: _ClassPatch(
        kind.__name__, (), {"original": kind, "convert": staticmethod(convert)}
    )
    for kind, convert in ((float, _float), (int, _int), (type, _type))
}
_BUILTINS |= extrema.LIFTED
#: The patches that only compute on numbers.
ON_NUMBERS = (*(_BUILTINS[name] for name in ("float", "int", "max", "min")), *_LIFTED.values())
_MISSING = object()


class BuiltinPatches:
    """Puts patches into the globals of the code that is running, and takes them out again."""

    def __init__(self, tape: Tape, code_profile: CodeProfile, follows_numbers: bool) -> None:
        self.tape, self.code_profile, self.follows_numbers = tape, code_profile, follows_numbers
        self.identities = Identities()
        self._reflection = {
            **{name: self._by_name(name) for name in ("getattr", "hasattr", "setattr", "delattr")},
            **{name: self._by_namespace(name) for name in ("vars", "dir")},
            "id": self._id,
        }
        self._wanted: dict[Names, dict[str, Any]] = {}
        self._placed: dict[int, tuple[dict[str, Any], dict[str, Any], dict[str, Any]]] = {}

    def add(self, name: str, patch: Callable[..., Any]) -> None:
        """Patch one more built-in."""
        self._reflection[name] = patch

    def show(self, names: Names | None, scope: dict[str, Any]) -> None:
        """Give `scope` the patches, and only those, that suit the code about to run in it."""
        placed = self._placed.get(id(scope))
        wanted = self._wanted.get(names) if names else {}
        if placed and placed[1] is wanted:
            return
        if placed:
            self._remove(id(scope))
        if wanted is None and names:
            wanted = self._wanted[names] = self._choose(names, scope)
        if wanted:
            hidden = {name: scope.get(name, _MISSING) for name in wanted}
            self._placed[id(scope)] = scope, wanted, hidden
            scope.update(wanted)

    def clear(self) -> None:
        for key in list(self._placed):
            self._remove(key)

    def _remove(self, key: int) -> None:
        scope, patches, hidden = self._placed.pop(key)
        for name, original in hidden.items():
            if scope.get(name) is patches[name]:
                scope[name] = original
                if original is _MISSING:
                    del scope[name]

    def _choose(self, names: Names, scope: dict[str, Any]) -> dict[str, Any]:
        chosen = {}
        for name, use in names.scope.items.items():
            found = scope.get(name, _MISSING)
            if found is _MISSING and name in self._reflection:
                chosen[name] = self._reflection[name]
            elif not self.follows_numbers:
                continue
            elif found is _MISSING and name in _BUILTINS and name in names.called:
                chosen[name] = _BUILTINS[name]
            elif found is math and not use.escapes:
                lifted = (f"{name}.{each}" for each in use.attrs if each in _LIFTED_NAMES)
                if names.called.issuperset(lifted):
                    chosen[name] = _LIFTED[math]
            elif type(found) is types.BuiltinFunctionType and found in _LIFTED:
                if name in names.called:
                    chosen[name] = _LIFTED[found]
        return chosen

    def _by_name(self, builtin: str) -> Callable[..., Any]:
        original, escapes = getattr(builtins, builtin), builtin == "getattr"
        noted: dict[tuple[int, str], type] = {}

        def patch(owner: Any, name: Any, /, *rest: Any) -> Any:
            if type(name) is str and (key := (id(type(owner)), name)) not in noted:
                if self._note(owner, name, escapes):
                    noted[key] = type(owner)
            return original(owner, name, *rest)

        return patch

    def _by_namespace(self, builtin: str) -> Callable[..., Any]:
        original = getattr(builtins, builtin)

        def patch(*owner: Any) -> Any:
            if not owner:  # It is about the caller's own variables.
                variables = numbers.pin_all(dict(sys._getframe(1).f_locals))
                return variables if original is vars else sorted(variables)
            self._note(owner[0], "__dict__", escapes=True)
            return original(*owner)

        return patch

    def _id(self, thing: Any, /) -> int:
        if self.tape.live and not self.tape.busy:
            self.identities.note_id(thing, owner_of(sys._getframe(1).f_code.co_filename))
        return id(thing)

    def _note(self, owner: Any, name: str, escapes: bool) -> bool:
        """Note a lookup. Return whether that also covers every other object of the owner's type."""
        if self.tape.live and not self.tape.busy:
            with self.tape.working():
                self.code_profile.looks_up(owner, name, escapes)
                return not issubclass(type(owner), (type, Transparent))
        return False

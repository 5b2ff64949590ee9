"""The wrapper of a module."""

import copy
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ostinato._torch.modules import OVERRIDDEN, has_hooks
from ostinato.record.state.kinds import Transparent
from ostinato.wrappers.function import Arguments, Inspectable, JitFunction, Options
from ostinato.wrappers.splitting import SplittingFrontend


class _Forward:
    """The wrapper's `forward`: a method that shows the signature of the module's own."""

    def __get__(self, wrapper: Any, owner: Any = None) -> Any:
        kind = None if wrapper is None else wrapper.__class__
        function = _forward_like(getattr(kind, "forward", torch.nn.Module.forward))
        return function if wrapper is None else types.MethodType(function, wrapper)


@functools.lru_cache
def _forward_like(original: Any) -> Callable[..., Any]:
    def forward(self: "JitModule", /, *args: Any, **kwargs: Any) -> Any:
        """Call the module without its own hooks, as `forward` always does."""
        module = self.__wrapped__
        return (module.forward if has_hooks(module) else self)(*args, **kwargs)

    vars(forward)["__wrapped__"] = original
    return forward


class JitModule(torch.nn.Module, Inspectable, Transparent):
    """A wrapped module. It shares all its attributes with the module, and replays its calls."""

    # With `__call__` in a slot, a call reaches native code with no Python frame.
    __slots__ = ("__call__", "__wrapped__")

    def __init__(self, module: torch.nn.Module, options: Options) -> None:
        object.__setattr__(self, "__wrapped__", module)
        object.__setattr__(self, "__call__", JitFunction(module, options))
        object.__setattr__(self, "__dict__", vars(module))

    forward: Any = _Forward()

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """The module's class, so that `isinstance` answers as it does for the module."""
        return self.__wrapped__.__class__

    @property
    def _function(self) -> JitFunction[..., Any]:
        return self.__call__  # type: ignore[return-value]

    @property
    def _cache(self) -> Any:  # type: ignore[override]
        return self._function._cache

    def _as_cached(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return self._function._as_cached(args, kwargs)

    def _users_state(self) -> list[Any]:
        return [self._function]

    def _is_transparent(self) -> bool:
        return self._function._is_transparent()

    def __getattr__(self, name: str) -> Any:
        module = object.__getattribute__(self, "__wrapped__")
        found = getattr(module, name)
        if type(found) is types.MethodType and found.__self__ is module:
            if isinstance(frontend := self._cache.frontend, SplittingFrontend):
                return frontend.method(found)
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __getitem__(self, index: Any) -> Any:
        return self.__wrapped__[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.__wrapped__[index] = value

    def __delitem__(self, index: Any) -> None:
        del self.__wrapped__[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.__wrapped__)

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __bool__(self) -> bool:
        return bool(self.__wrapped__)

    def __dir__(self) -> list[str]:
        return [*dir(self.__wrapped__), "explain", "profile", "stats"]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Copies and pickles hold the module and the options, and record afresh."""
        return JitModule, (self.__wrapped__, self._function._options)

    def __deepcopy__(self, memo: dict[int, Any]) -> "JitModule":
        return JitModule(*copy.deepcopy(self.__reduce_ex__(None)[1], memo))

    def __repr__(self) -> str:
        return f"ostinato.jit({self.__wrapped__!r})"


def _passed_on(name: str) -> Callable[..., Any]:
    def method(self: JitModule, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self.__wrapped__, name)(*args, **kwargs)
        return self if result is self.__wrapped__ else result

    method.__name__ = name
    return method


for _name in OVERRIDDEN:
    setattr(JitModule, _name, _passed_on(_name))

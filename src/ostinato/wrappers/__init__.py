"""`jit`: the wrappers that users call in place of their functions and modules.

The compiler is imported with the first wrapper, so that `regions` can gate a script without it.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

import torch

from ostinato.record.heap import preload

if TYPE_CHECKING:
    from ostinato.wrappers.function import JitFunction
    from ostinato.wrappers.module import JitModule

_P = ParamSpec("_P")
_R = TypeVar("_R")
#: What a call would otherwise stop to import.
_FOR_THE_BACKGROUND = ("ostinato.replay.background", "ostinato.record.sizes.guarded")


@overload
def jit(  # type: ignore[overload-overlap]
    fn: torch.nn.Module, /, *, strict: bool = ..., rng: Any = ..., background: bool = ...
) -> "JitModule": ...
@overload
def jit(
    fn: Callable[_P, _R], /, *, strict: bool = ..., rng: Any = ..., background: bool = ...
) -> "JitFunction[_P, _R]": ...
@overload
def jit(
    *, strict: bool = ..., rng: Any = ..., background: bool = ...
) -> Callable[[Callable[_P, _R]], "JitFunction[_P, _R]"]: ...


def jit(
    fn: Any = ..., /, *, strict: bool = False, rng: Any = None, background: bool = False
) -> Any:
    """Record `fn`, a function, a module or a whole training step, and replay it as one native call.

    Each call gives what eager PyTorch gives, to rounding. One that cannot be replayed exactly runs
    eagerly, with a warning that says why; under `strict` it raises `ReplayError` instead.

    `rng` is None for eager's own random numbers, or "philox" or a `Philox` for faster ones.
    With `background`, compiles happen on another thread, and calls run eagerly meanwhile.
    """
    if fn is ...:
        return functools.partial(jit, strict=strict, rng=rng, background=background)
    if not callable(fn):
        raise TypeError(f"ostinato.jit takes a function or a module, not {type(fn).__name__}")
    preload("ostinato.wrappers.module")
    for module in _FOR_THE_BACKGROUND if background else ():
        preload(module)
    from ostinato.wrappers.function import JitFunction, Options
    from ostinato.wrappers.module import JitModule

    options = Options(strict, rng, background)
    return JitModule(fn, options) if isinstance(fn, torch.nn.Module) else JitFunction(fn, options)

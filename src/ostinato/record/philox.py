"""Makes a real call draw from Philox, so that recordings, replays and eager calls agree.

The mode here lies above the recorder's, which therefore sees `philox_rand` and no random operator.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ostinato._torch import recording as private
from ostinato._torch.modes import DispatchMode, decomposed, is_composite
from ostinato._torch.ops import OpOverload, untransformed
from ostinato.diagnostics import Source
from ostinato.ir.philox_words import BLOCK
from ostinato.record.hooks import Removable
from ostinato.record.philox_rules import RULES, Stream
from ostinato.record.sources import user_line
from ostinato.record.state.kinds import Transparent

_STATE_METHODS = frozenset({"get_state", "set_state", "manual_seed", "seed"})

#: While set, it gains the reason and the line of each draw that was left to eager.
strays: ContextVar[dict[tuple[str, Source | None], None] | None] = ContextVar(
    "strays", default=None
)


class Functional(Transparent):
    """`fn` with the seed and the base offset as first arguments, and the new offset as a result."""

    _own_parameters = ("<seed>", "<offset>")

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.__wrapped__ = fn

    def __call__(
        self, seed: Tensor, offset: Tensor, /, *args: Any, **kwargs: Any
    ) -> tuple[Any, Tensor]:
        draws = _Draws(stream := Stream(seed, offset))
        with draws, draws.watching_generator():
            result = self.__wrapped__(*args, **kwargs)
        with private.unseen_by_function_modes(), untransformed():
            return result, (stream.offset + (BLOCK - 1)) & -BLOCK


class _Draws(DispatchMode, Removable):
    """The dispatch mode that replaces each random operator by its rule."""

    supports_higher_order_operators = True

    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self._stream = stream
        # Code that saves or sets the default generator's state, as checkpointing does, counts on
        # that state to decide the draws that follow, perhaps again after this call has returned.
        self._stands_aside = False
        self._in_operator = False
        self._chained: Any = None

    def dispatch(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        # What operators and the modes below do with the generator is not the program's doing.
        was, self._in_operator = self._in_operator, True
        try:
            with private.unseen_by_function_modes():
                return self._call(func, args, kwargs)
        finally:
            self._in_operator = was

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs)
        if func not in RULES and is_composite(func):
            with self:
                return decomposed(func, args, kwargs)
        return self._draw(func, args, kwargs)

    def _draw(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        options = dict(kwargs)
        if any(isinstance(arg, torch.Generator) for arg in (*args, options.pop("generator", None))):
            return func(*args, **kwargs)
        if func in RULES and not self._stands_aside:
            found = RULES[func](self._stream, *args, **options)
            if found is not None:
                return found
        found = func(*args, **kwargs)
        noted = strays.get()
        if noted is not None and _surely_draws(func):
            why = (
                "follows a use of the generator's state"
                if self._stands_aside
                else "has no Philox form"
            )
            noted[f"this call of {func.overloadpacket} {why}", user_line()] = None
        return found

    @contextlib.contextmanager
    def watching_generator(self) -> Iterator[None]:
        """Notice uses of the default generator's state, which only a profile hook can see."""
        earlier: Any = sys.getprofile()
        self._chained = earlier if callable(earlier) else None
        sys.setprofile(self._hook)
        try:
            yield
        finally:
            sys.setprofile(self._chained)
            if earlier is not self._chained and hasattr(earlier, "enable"):
                earlier.enable()

    def _hook(self, frame: FrameType, event: Any, arg: Any) -> None:
        if event == "c_call" and arg.__name__ in _STATE_METHODS and not self._in_operator:
            self._stands_aside |= arg.__self__ is torch.default_generator
        if self._chained:  # The earlier hook still hears all.
            self._chained(frame, event, arg)
            if sys.getprofile() is None:  # It meant to take itself off.
                self._chained = None
                sys.setprofile(self._hook)


def _surely_draws(func: OpOverload) -> bool:
    """Return whether `func` takes a generator. Attention is tagged a draw even with no dropout."""
    return "generator" in (*private.argument_names(func), *func.overloadpacket.overloads())

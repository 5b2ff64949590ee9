"""Where a call's Philox seed and base offset come from, and where its new offset goes.

The state moves only once a call has returned, so a replay that exits part-way has nothing to undo.
"""

import operator
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ostinato._torch.ops import untransformed
from ostinato.cpu import philox as native
from ostinato.diagnostics import Source, Unsupported
from ostinato.ir import philox as operators
from ostinato.locks import new_lock
from ostinato.record.philox import strays
from ostinato.record.sources import user_line

# For each file, what `warnings` has already shown.
_warned: dict[str, dict[Any, Any]] = {}
_in_use: "weakref.WeakSet[Stream]" = weakref.WeakSet()


class Stream:
    """The source of each call's seed and offset: here, a new seed from torch's CPU generator."""

    def run(self, call: Callable[..., tuple[Any, Tensor]], /, *args: Any, **kwargs: Any) -> Any:
        """Return the result of `call(seed, offset, *args, **kwargs)`, less its new offset."""
        with untransformed():
            seed = torch.randint(-(2**63), 2**63 - 1, (), device="cpu")
            offset = torch.scalar_tensor(0, dtype=torch.int64, device="cpu")
        return call(seed, offset, *args, **kwargs)[0]

    def example(self) -> tuple[Tensor, Tensor]:
        """Return a seed and an offset to record with, without advancing the stream."""
        return _scalar(0), _scalar(0)


class Philox(Stream):
    """An explicit state for `rng=`: a seed, and how many elements have been drawn from it.

    Both can be read and assigned. Functions that share one take turns at its stream.
    """

    def __init__(self, seed: int, offset: int = 0) -> None:
        self._lock = new_lock()
        #: The thread that is inside a call. After a fork, that may be one that has gone.
        self._runner: int | None = None
        self.seed, self.offset = seed, offset

    @property
    def seed(self) -> int:
        return int(self._seed) % 2**64

    @seed.setter
    def seed(self, seed: int) -> None:
        with self._lock:
            self._seed = self._assigned("seed", seed)

    @property
    def offset(self) -> int:
        return int(self._offset) % 2**64

    @offset.setter
    def offset(self, offset: int) -> None:
        with self._lock:
            self._offset = self._assigned("offset", offset)

    def _assigned(self, name: str, number: int) -> Tensor:
        if self._runner == threading.get_ident():
            raise RuntimeError(f"a Philox {name} cannot be set inside a call that draws from it")
        return _scalar(_unsigned(name, number))

    def __repr__(self) -> str:
        return f"Philox(seed={self.seed}, offset={self.offset})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Philox, (self.seed, self.offset)

    def example(self) -> tuple[Tensor, Tensor]:
        return self._seed.clone(), self._offset.clone()

    def run(self, call: Callable[..., tuple[Any, Tensor]], /, *args: Any, **kwargs: Any) -> Any:
        if _inside_checkpoint():
            _warn("this call is inside a checkpoint, which must repeat its draws", user_line())
            return super().run(call, *args, **kwargs)
        with self._lock:
            # An enclosing call answers the draw of a seed from this stream.
            if self._runner == threading.get_ident():
                return super().run(call, *args, **kwargs)
            noted: dict[tuple[str, Source | None], None] = {}
            token = strays.set(noted)
            try:
                self._runner = threading.get_ident()
                result, offset = call(self._seed, self._offset, *args, **kwargs)
            finally:
                self._runner = None
                strays.reset(token)
            self._offset = _scalar(int(offset)) if offset.is_inference() else offset
        for why, source in noted:
            _warn(why, source)
        return result


def stream_for(rng: object) -> Stream | None:
    """Return the stream that the argument `rng` asks for, or None for eager's own."""
    if rng is None or (isinstance(rng, str) and rng == "eager"):
        return None
    if not (isinstance(rng, Philox) or (isinstance(rng, str) and rng == "philox")):
        raise ValueError(f'rng must be "eager", "philox" or an ostinato.Philox, not {rng!r}')
    _in_use.add(stream := rng if isinstance(rng, Philox) else Stream())
    return stream


def compile_draws() -> None:
    """Compile now what an eager call would need for its draws, if any wrapper has a stream."""
    for distribution, dtypes in operators.DTYPES.items() if _in_use else ():
        for dtype in dtypes:
            _draw_natively((1,), _scalar(0), _scalar(0), distribution, dtype, torch.device("cpu"))


def _inside_checkpoint() -> bool:
    """Return whether a checkpoint is running its function. It restores only torch's generator."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        frame = frame.f_back
    return frame is not None


def _warn(why: str, source: Source | None) -> None:
    message = f"{why}, so it draws from torch's generator and not from ostinato.Philox"
    file, line = (source.file, source.line) if source else (__file__, 0)
    warnings.warn_explicit(message, UserWarning, file, line, registry=_warned.setdefault(file, {}))


def _unsigned(name: str, number: int) -> int:
    try:
        whole = operator.index(number)
    except TypeError:
        raise TypeError(f"a Philox {name} is an integer, not {number!r}") from None
    if not 0 <= whole < 2**64:
        raise ValueError(f"a Philox {name} lies in [0, 2**64), and {whole} does not")
    return whole


def _scalar(number: int) -> Tensor:
    """Return an ordinary tensor with the low 64 bits of `number`, whatever modes are on."""
    with torch.inference_mode(False), untransformed():
        return torch.tensor((number + 2**63) % 2**64 - 2**63, dtype=torch.int64, device="cpu")


def _draw_natively(
    size: Sequence[int],
    seed: Tensor,
    offset: Tensor,
    distribution: str,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """Run `philox_rand` with the kernels' own code, so that a replay matches bit for bit."""
    if device.type != "cpu":
        return operators.reference(size, seed, offset, distribution, dtype, device)
    operators.validate(seed, offset, distribution, dtype)
    values = torch.empty(size, dtype=dtype, device=device)
    try:
        native.fill(operators.PRIMITIVES[distribution].name, values, int(seed), int(offset))
    except Unsupported:  # No machine code can run here, so nothing replays either.
        return operators.reference(size, seed, offset, distribution, dtype, device)
    return values, offset + values.numel()


operators.library.impl("philox_rand", _draw_natively, "CPU")

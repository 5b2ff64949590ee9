"""The objects that gated code works with as it runs. `gating` shows how it uses them."""

import functools
import itertools
import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from types import CellType, FunctionType, TracebackType
from typing import Any

from ostinato.record.sources import Owner, owner_of
from ostinato.replay.recording_lock import is_being_recorded
from ostinato.wrappers.regions.gating import FRAME
from ostinato.wrappers.regions.outline import is_region
from ostinato.wrappers.regions.tallies import span_at
from ostinato.wrappers.regions.tracebacks import end_at_gate


class _Closed(tuple[()]):
    """A gate with no region. It can be called, as another thread may close a gate just tested."""

    def __call__(self, frame: "Frame") -> bool:
        return False


CLOSED = _Closed()
#: Returns its argument, with no Python frame.
AS_IT_IS = functools.partial(dict.get, {}, None)


class Gates:
    """The gates of one function or module, as attributes."""

    wake: Callable[[int], None]


class Counter:
    """Counts the runs of a block in C, through a gate that turns true once enough have passed."""

    __slots__ = ("_gates", "_left", "_name", "_until")

    def __init__(self, gates: Gates, name: str, due: int) -> None:
        self._gates, self._name = gates, name
        self._left, self._until = itertools.repeat(False, 0), 0
        self.wake_at(due)

    @property
    def runs(self) -> int:
        return self._until - operator.length_hint(self._left)

    def count_waking(self) -> None:
        """Count the run for which the gate was true."""
        self._until += 1

    def wake_at(self, run: int) -> None:
        """Have the gate turn true at this run, or at the next if that has passed."""
        runs = self.runs
        self._until = max(run - 1, runs)
        self._left = itertools.repeat(False, self._until - runs)
        setattr(self._gates, self._name, functools.partial(next, self._left, True))


class Frame:
    """One call of a gated function, or the one run of a gated module."""

    __slots__ = ("cells", "gates", "jump", "scope", "skip", "value")

    def __init__(
        self, gates: Gates, scope: dict[str, Any], cells: tuple[CellType, ...] | None = None
    ) -> None:
        self.gates, self.scope, self.cells = gates, scope, cells
        #: How many statements a region has done in advance, and one more if it left by a `jump`.
        self.skip = self.jump = 0
        self.value: Any = None

    __enter__ = int  # It does nothing, with no Python frame.

    def __exit__(self, kind: Any, error: Any, frames: Any) -> None:
        if kind is not None:
            self.tidy()
            if kind is KeyboardInterrupt:
                end_at_gate(error.__traceback__)

    def take(self) -> Any:
        """Return the value that a region gave, and forget it."""
        value, self.value = self.value, None
        return value

    def tidy(self) -> None:
        """Make the traceback of the present exception start in the region that raised it, if any.

        A region has the file, the name and the lines of its function, so it looks like this frame.
        """
        self.skip, (_, error, entry) = 0, sys.exc_info()
        while error is not None and entry and (entry := _region_below(entry)):
            # The exception's own class may forbid assignments, as a frozen dataclass does.
            BaseException.with_traceback(error, entry)


def _region_below(entry: TracebackType) -> TracebackType | None:
    """Return the entry of the region that this one has called through a gate, if it has."""
    inner = entry.tb_next
    while inner and owner_of(inner.tb_frame.f_code.co_filename) is Owner.OSTINATO:
        inner = inner.tb_next
    if not (inner and is_region(inner.tb_frame.f_code)):
        return None
    # At any place of the user's, the region stands for a callee or for an earlier `raise`.
    return None if span_at(entry.tb_frame.f_code, entry.tb_lasti) else inner


class Prologue:
    """The constant by which a gated function finds its gates.

    It holds them weakly, because the collector cannot see a cycle that goes through code.
    """

    def __init__(self, gates: Gates, variables: Sequence[str]) -> None:
        self._gates, self._variables = weakref.ref(gates), variables

    def begin(self, closure: FunctionType) -> Frame | None:
        """Return the frame of a new call, or None if the call must run with no gates."""
        gates = self._gates()
        if gates is None or is_being_recorded():
            return None
        return Frame(gates, closure.__globals__, closure.__closure__)

    def hide(self, variables: Any) -> Any:
        """Return the result of `locals()` as it would be with no gates."""
        if type(variables) is dict:
            variables.pop(FRAME, None)
            variables.update(
                [(name, variables.pop(name)) for name in self._variables if name in variables]
            )
        return variables

    def __reduce__(self) -> Any:
        """Pickle as a class of built-ins, so that the code runs ungated and without ostinato."""
        return type, ("Ungated", (), {"begin": {}.get, "hide": AS_IT_IS})

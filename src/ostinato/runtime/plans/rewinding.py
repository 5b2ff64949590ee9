"""Takes back a run's draws when it exits, unless another thread has drawn in the meantime.

Going back past that thread's draws would give it the same numbers again. So a run keeps a *log* for
each generator, with a mark of the state in which its own last draw left it. If it ever finds
another mark, the generator stays where it is, and the run's numbers are skipped.
"""

import contextlib
import enum
from collections.abc import Iterator

import torch

from ostinato._torch import generator as generators
from ostinato._torch.tensor_abi import WORD
from ostinato.cpu.builder import Value, i8, i32, i64, ptr

_MARKED_WORDS = 4  # the seed, the position, and the start of the block
_MIXER = 0x2545_F491_4F6C_DD1D


class Log(enum.IntEnum):
    """The words of a log. The saved state follows them."""

    MUTEX = 0
    STATE = 1
    MARK = 2
    STATUS = 3
    SAVED = 4


LOG_WORDS = Log.SAVED + generators.STATE_BYTES // WORD
#: The statuses: only the run has drawn; one of its calls is drawing; another thread has drawn.
_OWN, _CALLING, _SHARED = range(3)
#: What is known of a call: it draws; it has not run yet; it left the generator alone when it did.
DRAWS, UNKNOWN, QUIET = range(3)


def new_log(generator: torch.Generator) -> list[int] | None:
    """Return the first words of a log, or None if native code cannot reach this generator."""
    layout = generators.layout()
    if layout is None or generator.device.type != "cpu":
        return None
    return [generators.address(generator) + offset for offset in (layout.mutex, layout.state)]


def save(log: Value) -> None:
    """Start a log with a copy of the generator's state."""
    with _locked(log) as state:
        log.b.copy((log + Log.SAVED).to(ptr), state, generators.STATE_BYTES)
        log[Log.MARK], log[Log.STATUS] = _mark(log), _OWN


@contextlib.contextmanager
def drawing(log: Value) -> Iterator[Value]:
    """Hold the generator's lock around a native draw, and give its state."""
    with _locked(log) as state:
        _notice_others(log)
        yield state
        log[Log.MARK] = _mark(log)


def before_call(log: Value) -> None:
    """Note that an ATen call, which may draw, is about to run."""
    with _locked(log):
        _notice_others(log)
    with log.b.when(log[Log.STATUS] == _OWN):
        log[Log.STATUS] = _CALLING


def after_call(log: Value, known: Value) -> None:
    """Count what was drawn during an ATen call as the run's own, unless the call never draws.

    `known` points to what is known of the call. The call takes the lock itself, so its draws cannot
    be told from another thread's.
    """
    b = log.b
    with b.when(log[Log.STATUS] == _CALLING), _locked(log):
        mark = _mark(log)
        moved = mark != log[Log.MARK]
        log[Log.STATUS] = b.select(moved & (known[0] == QUIET), _SHARED, _OWN)
        log[Log.MARK] = mark
        with b.when(known[0] == UNKNOWN):
            known[0] = b.select(moved, DRAWS, QUIET)


def restore(log: Value) -> None:
    """Put the saved state back, unless another thread has drawn."""
    with _locked(log) as state:
        _notice_others(log)
        with log.b.when(log[Log.STATUS] != _SHARED):
            log.b.copy(state, (log + Log.SAVED).to(ptr), generators.STATE_BYTES)


def _notice_others(log: Value) -> None:
    with log.b.when((log[Log.STATUS] == _OWN) & (_mark(log) != log[Log.MARK])):
        log[Log.STATUS] = _SHARED


def _mark(log: Value) -> Value:
    """Return a hash of enough of the state that every draw changes it."""
    state = log[Log.STATE].to(ptr)
    mark = state.field(generators.HAS_SPARE, i8)[0].to(i64)
    for word in range(_MARKED_WORDS):
        mark = mark * _MIXER + state.field(word * WORD, i64)[0]
    return mark


@contextlib.contextmanager
def _locked(log: Value) -> Iterator[Value]:
    log.b.call("pthread_mutex_lock", i32, log[Log.MUTEX])
    yield log[Log.STATE].to(ptr)
    log.b.call("pthread_mutex_unlock", i32, log[Log.MUTEX])

"""Makes threads take turns at calls that update the same state.

All turns of the process lie in one queue, newest first, which only the holder of the GIL touches. A
replay's turn has a key for each place and tensor that it updates. A call that runs in Python could
update anything, so its turn conflicts with every replay of its own function that has such keys.
Calls whose turns do not conflict run side by side.

A turn goes to whoever asked first. Python code may itself be waiting for the next thread, so no
wait is endless: a replay that gives up runs in Python instead.
"""

import ctypes
import enum
import os

from ostinato._torch.tensor_abi import WORD
from ostinato.cpu.builder import Builder, Module, Operand, Value, i32, i64, void
from ostinato.runtime import threads
from ostinato.runtime.capi.python import WORDS, address_of, reserve

_SHARED = "ostinato.turns"
# The shared words: the queue; a count of its changes, and of those who wait for one; and the call
# that the dispatcher is handing to an entry.
_NEWEST, _CHANGES, _WAITERS, _HANDED, _SHARED_WORDS = range(5)
_shared = (ctypes.c_int64 * _SHARED_WORDS).from_address(reserve(_SHARED, _SHARED_WORDS * WORD))
if hasattr(os, "register_at_fork"):  # The other threads' calls never end in the child.
    os.register_at_fork(after_in_child=lambda: _shared.__setitem__(_NEWEST, 0))

# In nanoseconds: how long one call in Python, or one replay, may keep others waiting.
_FOR_PYTHON, _FOR_A_REPLAY = 100_000_000, 20_000_000_000
_SLEEP = 20_000_000
_FUTEX, _FUTEX_WAIT, _FUTEX_WAKE = 202, 128, 129

#: The words of a call, which the dispatcher holds: its function, its turn, and its last `Verdict`.
FUNCTION, TURN, VERDICT, CALL_WORDS = range(4)
#: The low bit of a key. Two calls that both only add to a place do not conflict.
COMMUTES = 1


class Verdict(enum.IntEnum):
    """How a wait for a turn ended."""

    GO = 0  # at once, so what the guards saw still holds
    WAITED = 1
    GAVE_UP = 2
    RAISED = 3


class Kind(enum.IntEnum):
    """What a call does during its turn."""

    PYTHON = 0
    REPLAY = 1
    SUMS = 2  # a replay all of whose keys commute


class _Turn(enum.IntEnum):
    """The words of a turn in the queue."""

    OLDER = 0
    THREAD = 1
    FUNCTION = 2
    KIND = 3
    STARTED = 4
    NOTICED = 5  # when another thread first waited for it to end
    COUNT = 6
    KEYS = 7


def hand_over(call: Value) -> None:
    """Tell the entry that is about to be called, with no Python code between, whose call it is."""
    _words(call.b)[_HANDED] = call


def take_over(b: Builder) -> Value:
    """Return the address of the call that `hand_over` named, or null if there is none."""
    call = _words(b)[_HANDED]
    _words(b)[_HANDED] = 0
    return call


def changes(b: Builder) -> Value:
    """Return a count that moves whenever a turn ends."""
    return _words(b)[_CHANGES]


def join(call: Value, kind: Operand, count: Operand) -> Value:
    """Give a call a turn, in the place of any that it has. Return where its keys go, or null."""
    return call.b.call("join_turns", i64, call, kind, count)


def wait(call: Value) -> Value:
    """Wait, and return a `Verdict`. The turn starts on `GO`, or if the call runs in Python."""
    call[VERDICT] = verdict = call.b.call("wait_for_turn", i64, call[TURN].to(WORDS))
    return verdict


def leave(call: Value) -> None:
    b = call.b
    with b.when(call[TURN] != 0):
        _replace(call[TURN], call[TURN].to(WORDS)[_Turn.OLDER])


def define(module: Module) -> None:
    """Define the functions that the others here call."""
    _define_join(module)
    _define_conflict(module)
    _define_blocker(module)
    _define_wait(module)


def _words(b: Builder) -> Value:
    return b.symbol(_SHARED, i64)


def _replace(turn: Value, other: Value) -> None:
    """Free a turn, and link `other` in its place. After a fork it may be in no queue."""
    b, shared = turn.b, _words(turn.b)
    link = b.variable(shared + _NEWEST)
    with b.while_(lambda: (link.value[0] != 0) & (link.value[0] != turn)):
        link.value = link.value[0].to(WORDS) + _Turn.OLDER
    with b.when(link.value[0] != 0):
        link.value[0] = other
    b.call("PyMem_Free", void, turn)
    shared[_CHANGES] += 1
    with b.when(shared[_WAITERS] != 0, likely=False):
        _futex(b, _FUTEX_WAKE, 2**31 - 1, 0)


def _futex(b: Builder, verb: int, value: Operand, timeout: Operand) -> None:
    b.call("syscall", i64, _FUTEX, address_of(_words(b) + _CHANGES), verb, value, timeout)


def _define_join(module: Module) -> None:
    with module.function("join_turns", i64, [WORDS, i64, i64], export=False) as b:
        call, kind, count = b.args
        address = b.call("PyMem_Malloc", i64, (count + _Turn.KEYS) * WORD)
        with b.when(address == 0):
            b.ret(b.call("PyErr_NoMemory", i64))
        turn = address.to(WORDS)
        turn[_Turn.THREAD], turn[_Turn.FUNCTION] = b.call("pthread_self", i64), call[FUNCTION]
        turn[_Turn.KIND], turn[_Turn.COUNT] = kind, count
        turn[_Turn.STARTED] = turn[_Turn.NOTICED] = 0
        with b.branch(call[TURN] == 0) as (first, again):
            with first:
                turn[_Turn.OLDER], _words(b)[_NEWEST] = _words(b)[_NEWEST], address
            with again:
                turn[_Turn.OLDER] = call[TURN].to(WORDS)[_Turn.OLDER]
                _replace(call[TURN], address)
        call[TURN] = address
        b.ret(address_of(turn + _Turn.KEYS))


def _define_conflict(module: Module) -> None:
    with module.function("conflict", i64, [WORDS, WORDS], export=False) as b:
        one, other = b.args
        kinds = one[_Turn.KIND], other[_Turn.KIND]
        with b.when(b.min(*kinds) == Kind.PYTHON.value):
            is_own = one[_Turn.FUNCTION] == other[_Turn.FUNCTION]
            b.ret((is_own & (b.max(*kinds) == Kind.REPLAY.value)).to(i64))
        with b.loop(one[_Turn.COUNT]) as i, b.loop(other[_Turn.COUNT]) as j:
            key, rival = one[i + _Turn.KEYS], other[j + _Turn.KEYS]
            is_same = (key | COMMUTES) == (rival | COMMUTES)
            with b.when(is_same & ((key & rival & COMMUTES) == 0), likely=False):
                b.ret(1)
        b.ret(0)


def _define_blocker(module: Module) -> None:
    """Define the function that returns a turn of another thread that must end first, or null."""
    with module.function("blocker", i64, [WORDS], export=False) as b:
        (turn,) = b.args
        at, found = b.variable(_words(b)[_NEWEST]), b.variable(0)
        is_older, is_nested = b.variable(False), b.variable(False)
        with b.while_(lambda: at.value != 0):
            other = at.value.to(WORDS)
            is_same = at.value == address_of(turn)
            is_own = other[_Turn.THREAD] == turn[_Turn.THREAD]
            has_started = other[_Turn.STARTED] != 0
            is_ahead = ~is_own & (has_started | is_older.value)
            with b.when(is_ahead), b.when(b.call("conflict", i64, turn, other) != 0):
                with b.when(has_started):
                    b.ret(at.value)
                found.value = at.value
            is_older.value |= is_same
            is_nested.value |= is_own & ~is_same
            at.value = other[_Turn.OLDER]
        # Those who have not started may be waiting for the call that this one is inside.
        b.ret(b.select(is_nested.value, 0, found.value))


def _define_wait(module: Module) -> None:
    with module.function("wait_for_turn", i64, [WORDS], export=False) as b:
        (turn,) = b.args
        shared, verdict, sleep = _words(b), b.variable(Verdict.GO.value), b.stack(i64, 2)
        sleep[0], sleep[1] = 0, _SLEEP
        with b.repeat() as done:
            found = b.call("blocker", i64, turn)
            b.jump_if(found == 0, done)
            other, now = found.to(WORDS), threads.now(b)
            verdict.value = Verdict.GAVE_UP.value
            other[_Turn.NOTICED] = b.select(other[_Turn.NOTICED] == 0, now, other[_Turn.NOTICED])
            in_python = (other[_Turn.KIND] == Kind.PYTHON.value) & (other[_Turn.STARTED] != 0)
            timeout = b.select(in_python, _FOR_PYTHON, _FOR_A_REPLAY)
            b.jump_if(now - other[_Turn.NOTICED] > timeout, done)
            verdict.value = Verdict.WAITED.value
            shared[_WAITERS] += 1
            seen = changes(b) & 0xFFFF_FFFF
            thread = b.call("PyEval_SaveThread", i64)
            _futex(b, _FUTEX_WAIT, seen, address_of(sleep))
            b.call("PyEval_RestoreThread", void, thread)
            shared[_WAITERS] -= 1
            with b.when(b.call("PyErr_CheckSignals", i32) != 0):
                b.ret(Verdict.RAISED.value)
        starts = (verdict.value == Verdict.GO.value) | (turn[_Turn.KIND] == Kind.PYTHON.value)
        turn[_Turn.STARTED], turn[_Turn.NOTICED] = starts.to(i64), 0
        b.ret(verdict.value)

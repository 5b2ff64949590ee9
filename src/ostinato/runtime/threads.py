"""Spreads the tasks of a kernel over torch's own pool of threads, for as long as that pays.

On a busy machine a launch waits milliseconds for a thread that has no core. So the process keeps a
balance of the time that threads have gained and lost, and while it is in debt it uses one thread.
The tasks are the same either way, and so are the results.
"""

import contextlib
import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator

import torch

from ostinato.cpu import headroom, symbols
from ostinato.cpu.builder import Builder, Module, Operand, Value, i32, i64, ptr, void
from ostinato.cpu.target import MAX_THREADS
from ostinato.runtime import openmp
from ostinato.runtime.capi.python import WORDS, address_of, at, known
from ostinato.runtime.shares import BEGIN, MOST_WORKERS, RECORD, SPENT, Shares

_PARALLEL_FOR, _THREAD_COUNT = "torch_parallel_for", "torch_get_num_threads"
_WORKER = "work"
_KERNEL, _OPERANDS, _RECORDS, _SCRATCH, _SCRATCH_BYTES, _FAILED, _FLAGS, _JOB_WORDS = range(8)
_DENORMALS_ARE_ZERO = 1 << 6  # in MXCSR
_COARSE_CLOCK = 6  # CLOCK_MONOTONIC_COARSE
_STACK_BYTES = 8 << 20  # of a worker, under the usual limit
# In nanoseconds: the gains that can be saved up against a brief delay, and the longest back-off.
MOST_CREDIT, _LONGEST_BACKOFF = 50_000_000, 1_000_000_000
# A back-off lasts this many times the debt, so trying again takes a small share of the time.
_BACKOFF_PER_LOSS = 16

#: What all launches share: the most threads, the balance, and until when to use one thread.
ledger = (ctypes.c_int64 * 3)(1 if openmp.may_have_lost_workers() else MAX_THREADS, MOST_CREDIT, 0)
LIMIT, BALANCE, BACKOFF_UNTIL, LEDGER_WORDS = range(4)
# For each thread that is forking: whether its child will be able to open a pool.
_forking = threading.local()


def _before_fork() -> None:
    # Closing a pool that has lost its workers would wait for them.
    _forking.is_closed = ledger[LIMIT] > 1 and openmp.close_pool()


def _in_child() -> None:
    if not getattr(_forking, "is_closed", False):
        ledger[LIMIT] = 1


if sys.platform == "linux" and hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)


def can_start() -> bool:
    """Return whether there is memory for the stacks of the workers."""
    return headroom.is_free(torch.get_num_threads() * _STACK_BYTES)


def has_pool() -> bool:
    return all(symbols.find(name) for name in (_PARALLEL_FOR, _THREAD_COUNT))


def define_worker(module: Module) -> None:
    """Define the function that runs some workers' tasks, and notes how long they take."""
    with module.function(_WORKER, void, [i64, i64, WORDS], export=False) as b:
        first, last, job = b.args
        own, following = (at(job[_RECORDS]) + RECORD * worker for worker in (first, last))
        begin, end = own[BEGIN], following[BEGIN]
        scratch = job[_SCRATCH] + first * job[_SCRATCH_BYTES]
        began = now(b, time.CLOCK_MONOTONIC)
        with using_flags(job[_FLAGS]):
            status = b.call(job[_KERNEL], i32, job[_OPERANDS], begin, end, scratch)
        with b.when(status != 0):
            job[_FAILED] = 1
        own[SPENT] = now(b, time.CLOCK_MONOTONIC) - began


def spread(
    b: Builder,
    kernel: Value,
    operands: Value,
    tasks: Value,
    scratch: Value,
    scratch_bytes: Value,
    ledger: Value,
    is_divisible: Value,
) -> Value:
    """Run every task of a kernel, and return whether one failed.

    The work `is_divisible` if every task has some of it. With symbolic sizes, one may have none.
    """
    began = now(b, time.CLOCK_MONOTONIC)
    limit = b.select(began < ledger[BACKOFF_UNTIL], 1, ledger[LIMIT])
    workers = b.min(b.min(count(b), limit), b.min(tasks, MOST_WORKERS))
    shares = Shares(b, kernel, tasks, workers, is_divisible)
    job = b.stack(i64, _JOB_WORDS)
    fields = (
        kernel,
        address_of(operands),
        address_of(shares.records),
        scratch,
        scratch_bytes,
        b.value(0),
    )
    for position, field in enumerate((*fields, float_flags(b))):
        job[position] = field
    error = fork(b, workers, known(b, _WORKER), job)
    with b.when((workers > 1) & ~error):
        ended = now(b, time.CLOCK_MONOTONIC)
        settle(ledger, shares.time_alone() - (ended - began), ended)
        shares.learn()
    return error | (job[_FAILED] != 0)


def count(b: Builder) -> Value:
    """Return how many threads torch lets the calling thread use."""
    threads = b.stack(i32)
    threads[0] = 1
    b.call(_THREAD_COUNT, i32, threads)
    return threads[0].to(i64)


def fork(b: Builder, workers: Operand, work: Value, job: Value) -> Value:
    """Call `work(first, last, job)` on ranges of the workers, and return whether torch failed.

    With one worker torch calls it directly, and leaves its pool alone.
    """
    return b.call(_PARALLEL_FOR, i32, 0, workers, 1, work, job) != 0


def settle(ledger: Value, gain: Value, ended: Value) -> None:
    """Enter what threads have gained on work that has just `ended`, and back off while in debt."""
    b, balance = ledger.b, ledger[BALANCE] + gain
    ledger[BALANCE] = b.min(b.max(balance, 0), MOST_CREDIT)
    ledger[BACKOFF_UNTIL] = ended + b.min(-balance * _BACKOFF_PER_LOSS, _LONGEST_BACKOFF)


@contextlib.contextmanager
def using_flags(flags: Value) -> Iterator[None]:
    """Emit the block under the caller's `float_flags`. Each thread has its own for denormals."""
    own = float_flags(flags.b)
    _set_float_flags(flags)
    yield
    _set_float_flags(own)


def flushes_denormals(b: Builder) -> Value:
    return (float_flags(b) & _DENORMALS_ARE_ZERO) != 0


def float_flags(b: Builder) -> Value:
    flags = b.stack(i32)
    b.call("llvm.x86.sse.stmxcsr", void, flags.to(ptr))
    return flags[0].to(i64)


def _set_float_flags(flags: Value) -> None:
    place = flags.b.stack(i32)
    place[0] = flags.to(i32)
    flags.b.call("llvm.x86.sse.ldmxcsr", void, place.to(ptr))


def now(b: Builder, clock: int = _COARSE_CLOCK) -> Value:
    """Return the time in nanoseconds. The default clock is cheap, and moves in milliseconds."""
    timespec = b.stack(i64, 2)
    b.call("clock_gettime", i32, b.value(clock, i32), timespec)
    return timespec[0] * 10**9 + timespec[1]

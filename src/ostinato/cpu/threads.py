"""Spreads the tasks of a kernel over torch's own pool of threads, for as long as that pays.

On a busy machine a launch waits milliseconds for a thread that has no core. So the process keeps a
balance of the time that threads have gained and lost, and while it is in debt it uses one thread.
The tasks are the same either way, and so are the results.
"""

import ctypes
import os
import time

import torch

from ostinato.cpu import symbols
from ostinato.cpu.builder import Builder, Module, Value, i32, i64, void
from ostinato.cpu.capi.python import WORDS, address_of, known

_PARALLEL_FOR, _THREAD_COUNT = "torch_parallel_for", "torch_get_num_threads"
_WORKER = "work"
_KERNEL, _OPERANDS, _TASKS, _WORKERS, _SCRATCH, _SCRATCH_BYTES, _FAILED, _ALONE = range(8)
_JOB_WORDS = 8
# In nanoseconds: the gains that can be saved up against a passing hitch, and the longest rest.
_MOST_CREDIT, _LONGEST_REST = 50_000_000, 1_000_000_000
# A rest is this many times the debt, so trying again takes a small share of the time.
_REST_PER_LOSS = 16

#: The most threads that one launch uses, and so the most that need scratch memory.
CAPACITY = max(os.cpu_count() or 1, torch.get_num_threads())

#: What all launches share: the most threads, the balance, and until when to use one thread.
ledger = (ctypes.c_int64 * 3)(CAPACITY, _MOST_CREDIT, 0)
LIMIT, BALANCE, REST_UNTIL = range(3)
if hasattr(os, "register_at_fork"):  # OpenMP's pool hangs in a forked child.
    os.register_at_fork(after_in_child=lambda: ledger.__setitem__(LIMIT, 1))


def has_pool() -> bool:
    return all(symbols.find(name) for name in (_PARALLEL_FOR, _THREAD_COUNT))


def define_worker(module: Module) -> None:
    """The function that does the shares of some workers; each has a fixed range of tasks."""
    with module.function(_WORKER, void, [i64, i64, WORDS], export=False) as b:
        first, last, job = b.args
        begin, end = (worker * job[_TASKS] // job[_WORKERS] for worker in (first, last))
        scratch = job[_SCRATCH] + first * job[_SCRATCH_BYTES]
        is_timed = (first == 0) & (job[_WORKERS] > 1)
        with b.when(is_timed):
            job[_ALONE] = _now(b, time.CLOCK_THREAD_CPUTIME_ID)
        with b.when(b.call(job[_KERNEL], i32, job[_OPERANDS], begin, end, scratch) != 0):
            job[_FAILED] = 1
        with b.when(is_timed):  # How long would all the tasks have taken this thread?
            spent = _now(b, time.CLOCK_THREAD_CPUTIME_ID) - job[_ALONE]
            job[_ALONE] = spent * job[_TASKS] // end


def spread(
    b: Builder,
    kernel: Value,
    operands: Value,
    tasks: Value,
    scratch: Value,
    scratch_bytes: Value,
    ledger: Value,
) -> Value:
    """Run every task, and say whether one failed."""
    threads = b.stack(i32)
    threads[0] = 1
    b.call(_THREAD_COUNT, i32, threads)
    began = _now(b, time.CLOCK_MONOTONIC)
    limit = b.select(began < ledger[REST_UNTIL], 1, ledger[LIMIT])
    workers = b.min(b.min(threads[0].to(i64), limit), tasks)
    job = b.stack(i64, _JOB_WORDS)
    fields = (kernel, address_of(operands), tasks, workers, scratch, scratch_bytes, b.value(0))
    for position, field in enumerate(fields):
        job[position] = field
    # With one worker torch calls it directly, and leaves its pool alone.
    error = b.call(_PARALLEL_FOR, i32, 0, workers, 1, known(b, _WORKER), job)
    with b.when((workers > 1) & (error == 0)):
        ended = _now(b, time.CLOCK_MONOTONIC)
        balance = ledger[BALANCE] + job[_ALONE] - (ended - began)
        ledger[BALANCE] = b.min(b.max(balance, 0), _MOST_CREDIT)
        ledger[REST_UNTIL] = ended + b.min(-balance * _REST_PER_LOSS, _LONGEST_REST)
    return (error != 0) | (job[_FAILED] != 0)


def _now(b: Builder, clock: int) -> Value:
    timespec = b.stack(i64, 2)
    b.call("clock_gettime", i32, b.value(clock, i32), timespec)
    return timespec[0] * 10**9 + timespec[1]

"""Spreads the tasks of a kernel over torch's own pool of threads."""

import ctypes
import os

import torch

from ostinato.cpu import symbols
from ostinato.cpu.builder import Builder, Module, Value, i32, i64, void
from ostinato.cpu.capi.python import WORDS, address_of, known

_PARALLEL_FOR, _THREAD_COUNT = "torch_parallel_for", "torch_get_num_threads"
_WORKER = "work"
_KERNEL, _OPERANDS, _TASKS, _WORKERS, _SCRATCH, _SCRATCH_BYTES, _FAILED, _JOB_WORDS = range(8)

#: The most threads that one launch uses, and so the most that need scratch memory.
CAPACITY = max(os.cpu_count() or 1, torch.get_num_threads())

#: What native code takes for `CAPACITY`. OpenMP's pool hangs in a forked child, which gets 1.
limit = ctypes.c_int64(CAPACITY)
os.register_at_fork(after_in_child=lambda: setattr(limit, "value", 1))


def has_pool() -> bool:
    return all(symbols.find(name) for name in (_PARALLEL_FOR, _THREAD_COUNT))


def define_worker(module: Module) -> None:
    """The function that does the shares of some workers; each has a fixed range of tasks."""
    with module.function(_WORKER, void, [i64, i64, WORDS], export=False) as b:
        first, last, job = b.args
        begin, end = (worker * job[_TASKS] // job[_WORKERS] for worker in (first, last))
        scratch = job[_SCRATCH] + first * job[_SCRATCH_BYTES]
        with b.when(b.call(job[_KERNEL], i32, job[_OPERANDS], begin, end, scratch) != 0):
            job[_FAILED] = 1


def spread(
    b: Builder,
    kernel: Value,
    operands: Value,
    tasks: Value,
    scratch: Value,
    scratch_bytes: Value,
    limit: Value,
) -> Value:
    """Run every task, on at most `limit` threads, and say whether one failed."""
    threads = b.stack(i32)
    threads[0] = 1
    b.call(_THREAD_COUNT, i32, threads)
    workers = b.min(b.min(threads[0].to(i64), limit), tasks)
    job = b.stack(i64, _JOB_WORDS)
    fields = (kernel, address_of(operands), tasks, workers, scratch, scratch_bytes, 0)
    for position, field in enumerate(fields):
        job[position] = field
    # With one worker torch calls it directly, and leaves its pool alone.
    error = b.call(_PARALLEL_FOR, i32, 0, workers, 1, known(b, _WORKER), job)
    return (error != 0) | (job[_FAILED] != 0)

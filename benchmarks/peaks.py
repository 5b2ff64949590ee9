"""This machine's peak arithmetic and memory bandwidth, on torch's number of threads."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from ostinato.cpu import linker, target
from ostinato.cpu.builder import f32, i64

_CHAINS = 12  # more than enough independent sums to hide a multiply-add's latency
_TURNS = 1_000_000
_STREAMED_BYTES = 512 << 20


def flops(tries=200):
    """Return the float32 operations a second of multiply-adds that touch no memory."""
    lanes, threads = target.current().lanes(f32), torch.get_num_threads()

    def generate(module):
        with module.function("spin", f32, [i64, f32]) as b:
            turns, factor = b.args[0], b.args[1].splat(lanes)
            chains = [b.variable(n, f32.vector(lanes)) for n in range(_CHAINS)]
            with b.loop(turns):
                for chain in chains:
                    chain.value = b.fma(factor, chain.value, factor)
            b.ret(sum(chain.value.sum() for chain in chains))

    signature = ctypes.c_float, ctypes.c_int64, ctypes.c_float
    spin = linker.compile(None, generate, quick=False).function("spin", *signature)
    with ThreadPoolExecutor(threads) as pool:
        seconds = _best(lambda: list(pool.map(spin, [_TURNS] * threads, [0.5] * threads)), tries)
    return 2 * lanes * _CHAINS * _TURNS * threads / seconds


def bandwidth(tries=5):
    """Return main memory's bytes a second: the better of a sum and an update in place."""
    numbers = torch.ones(_STREAMED_BYTES // 4)
    return _STREAMED_BYTES / min(_best(numbers.sum, tries), _best(numbers.neg_, tries) / 2)


def _best(action, tries):
    samples = []
    for _ in range(tries):
        began = time.perf_counter()
        action()
        samples.append(time.perf_counter() - began)
    return min(samples)

"""The steady time of a call, for all engines in one process and in interleaved rounds."""

import statistics
import time

import torch

from benchmarks.engines import ENGINES, PRODUCTS, NotApplicable
from ostinato import workers

FIRST_CALLS = 8


class Started:
    """An engine after its first calls, each on other inputs; `seconds` includes wrapping."""

    def __init__(self, engine, make):
        torch.manual_seed(0)
        work = make()
        began = time.perf_counter()
        self.step, self.inputs = ENGINES[engine](work), work.inputs
        torch.manual_seed(1)
        self.answers = [self.step(*(x.roll(n) for x in self.inputs)) for n in range(FIRST_CALLS)]
        self.seconds = time.perf_counter() - began
        self.random_state = torch.get_rng_state()

    def time_calls(self, seconds):
        """Return the mean time of as many calls as fill `seconds`."""
        workers.finish()  # until our code is optimised
        time.sleep(seconds / 3)  # until the previous engine's threads stop spinning
        step, inputs = self.step, self.inputs
        step(*inputs)
        calls, began = 0, time.perf_counter()
        while (spent := time.perf_counter() - began) < seconds:
            batch = 1 + calls // 8
            for _ in range(batch):
                step(*inputs)
            calls += batch
        return spent / calls


def race(make, peers, rounds, seconds):
    """Time a workload under ostinato and `peers`, and return the results as a dict.

    `seconds` has each engine's time for a call, and `errors` why an engine has none. `flops` and
    `bytes` are the work of one replay.
    """
    if any(peer.startswith("inductor") for peer in peers):
        torch.compiler.reset()
    started, errors = {"eager": Started("eager", make)}, {}
    untouched = torch.Generator().manual_seed(1).get_state()
    draws = not torch.equal(started["eager"].random_state, untouched)
    # ostinato starts before Inductor, which turns off torch.distributions' checks for good.
    products = ["ostinato", *["philox"] * draws, "frozen"]
    for engine in [*products, *(peer for peer in peers if peer != "eager")]:
        try:
            started[engine] = Started(engine, make)
            if engine in PRODUCTS:
                _check(engine, started[engine], started["eager"])
        except NotApplicable:
            continue
        except Exception as error:
            started.pop(engine, None)
            errors[engine] = f"{type(error).__name__}: {error}".splitlines()[0]
    samples = {engine: [] for engine in started}
    for _ in range(rounds):
        for engine, each in started.items():
            samples[engine].append(each.time_calls(seconds))
    found = {"seconds": {e: statistics.median(s) for e, s in samples.items()}, "errors": errors}
    if product := started.get("ostinato"):
        profile = product.step.profile(*product.inputs)
        found |= {"flops": profile.flops, "bytes": profile.bytes}
    return found


def _check(engine, product, eager):
    """Raise unless the engine replays with eager's answers. Philox draws other numbers."""
    if not getattr(product.step, "module", product.step).stats.replays:
        raise RuntimeError(f"not replayed within {FIRST_CALLS} calls")
    if engine != "philox":
        torch.testing.assert_close(product.answers, eager.answers, rtol=2e-3, atol=2e-4)

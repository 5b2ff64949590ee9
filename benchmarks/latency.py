"""The time of each call of the two serving examples, in traffic that has rare events."""

import random
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from benchmarks.engines import onnx_session

ENGINES = ("eager", "onnxruntime", "plain", "background", "sealed")
#: How many untimed calls of the usual kind each engine gets first.
LEAD_IN = 10


class Service(NamedTuple):
    """An example's model, and the arguments of its calls."""

    model: nn.Module
    warm_up: list[tuple]
    traffic: list[tuple]
    #: It returns a function that does what the model does, with ONNX Runtime.
    export: Callable[[], Callable]


def stream_filter(small):
    from examples import stream_filter as example

    count, blocks, size = (2, 10, 2) if small else (4, 500, 64)

    class BandPass(nn.Module):
        def forward(self, block, delays):
            return example.band_pass(block, delays)

    def export():
        """The loop is unrolled, so each length gets a model beforehand. Python takes the branch."""
        delays = torch.zeros_like(model.delays)
        lengths = {len(block): block for (block,) in traffic}
        sessions = {n: onnx_session(BandPass(), (block, delays)) for n, block in lengths.items()}
        delays = delays.numpy()

        def process(block):
            nonlocal delays
            feed = {"block": block.numpy(), "delays": delays}
            block, delays = sessions[len(block)].run(None, feed)
            peak = abs(block).max()
            return block * (example.CEILING / peak) if peak > example.CEILING else block

        return process

    model = example.Filter()
    traffic = [(block,) for stream in example.recordings(count, blocks, size) for block in stream]
    return Service(model, [(x,) for x in example.warm_up_examples(size)], traffic, export)


def embedding_server(small):
    from examples import embedding_server as example

    def export():
        free = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
        session = onnx_session(model, warm_up[-1], dynamic_shapes=(free, free))
        return lambda tokens, mask: session.run(
            None, {"tokens": tokens.numpy(), "mask": mask.numpy()}
        )[0]

    model, tokenize = example.load(small)
    warm_up = example.warm_up_examples(tokenize)
    traffic = [tokenize(texts) for texts in example.traffic(20 if small else 1000)]
    return Service(model, warm_up, traffic, export)


SERVICES = {each.__name__: each for each in (stream_filter, embedding_server)}


def measure(name, engine, small=False):
    """Return the `median`, `p99` and `worst` seconds of a call, and the share that `replayed`."""
    service, oracle = _seeded(name, small), _seeded(name, small).model
    run = _started(service, engine)
    calls = service.traffic[:1] * LEAD_IN + service.traffic
    results, seconds, replays = [None] * len(calls), [0.0] * len(calls), 0
    for at, call in enumerate(calls):
        if at == LEAD_IN and hasattr(run, "stats"):
            replays = run.stats.replays
        began = time.perf_counter()
        results[at] = run(*call)
        seconds[at] = time.perf_counter() - began
    for call, result in zip(calls, results):
        torch.testing.assert_close(torch.as_tensor(result), oracle(*call), rtol=2e-3, atol=2e-4)
    found = summary(seconds[LEAD_IN:])
    if hasattr(run, "stats"):
        found["replayed"] = (run.stats.replays - replays) / len(service.traffic)
    return found


def summary(seconds):
    """Each figure is the time of a real call."""
    ranked = sorted(seconds)
    median, p99 = (ranked[-(-len(ranked) * percent // 100) - 1] for percent in (50, 99))
    return {"median": median, "p99": p99, "worst": ranked[-1]}


def _seeded(name, small):
    torch.manual_seed(0)
    random.seed(0)
    return SERVICES[name](small)


def _started(service, engine):
    if engine == "eager":
        return service.model
    if engine == "onnxruntime":
        return service.export()
    import ostinato

    wrapper = ostinato.jit(service.model, background=engine == "background")
    if engine == "sealed":
        ostinato.warm_up(wrapper, service.warm_up)
        ostinato.seal(wrapper)
    return wrapper

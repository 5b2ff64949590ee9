"""The measurements that each need a process of their own. Memory needs Linux."""

import functools
import gc
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import latency, loading
from benchmarks.speed import FIRST_CALLS, Started
from benchmarks.sweep import race
from benchmarks.workloads import WORKLOADS
from ostinato import housekeeping, workers


def start_up(name, engine):
    """Return the seconds to start with an empty disk cache, and then with a filled one."""
    with tempfile.TemporaryDirectory() as cache:
        return {state: _in_subprocess(cache, "seconds", name, engine) for state in ("cold", "warm")}


def memory(name, engine, **sizes):
    with tempfile.TemporaryDirectory() as cache:
        return _in_subprocess(cache, "bytes", name, engine, **sizes)


def scaling(steps):
    """Return the cold start-up time and peak memory of an unrolled LSTM's training step."""
    with tempfile.TemporaryDirectory() as cache:
        seconds = _in_subprocess(cache, "seconds", "lstm_train", "ostinato", steps=steps)
    return {"seconds": seconds, "bytes": memory("lstm_train", "ostinato", steps=steps)["first"]}


def recording(operators):
    """Return the seconds that each of the first calls takes for an operator, with no compiling."""
    with tempfile.TemporaryDirectory() as cache:
        return _in_subprocess(cache, "recording", operators=operators)


def sweep(**sizes):
    with tempfile.TemporaryDirectory() as cache:
        return _in_subprocess(cache, "sweep", **sizes)


def serving(name, engine):
    with tempfile.TemporaryDirectory() as cache:
        return _in_subprocess(cache, "latency", name=name, engine=engine)


def first_call(name, rounds):
    """Return the file's size, and each engine's median `seconds` and peak `bytes` to load and call.

    An untimed round comes first, to fill the cache.
    """
    with tempfile.TemporaryDirectory() as folder:
        loading.save(name, folder)
        runs = [
            [_in_subprocess(folder, "loading", engine=e, folder=folder) for e in loading.ENGINES]
            for _ in range(1 + rounds)
        ]
        found = {"file": os.path.getsize(f"{folder}/ostinato")}
    for engine, own in zip(loading.ENGINES, zip(*runs[1:])):
        found[engine] = {key: statistics.median(run[key] for run in own) for key in own[0]}
    return found


def _in_subprocess(cache, *question, **sizes):
    folders = {"OSTINATO_CACHE_DIR": f"{cache}/ours", "TORCHINDUCTOR_CACHE_DIR": f"{cache}/theirs"}
    done = subprocess.run(
        [sys.executable, "-m", __spec__.name, *question, json.dumps(sizes)],
        cwd=Path(__file__).parent.parent,
        env=os.environ | folders,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        cause = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        raise RuntimeError(cause[-1])
    return json.loads(done.stdout.splitlines()[-1])


def _seconds(engine, make):
    """Return the time of importing, wrapping and the first calls, less as many steady calls."""
    Started("eager", make)  # torch's own first calls import and set up much
    started = _replaying(engine, make)
    return max(0, started.seconds - FIRST_CALLS * started.time_calls(0.1))


def _bytes(engine, make):
    """Return the peak memory that the model adds, in its `first` calls and in `steady` ones.

    What an engine keeps for any function at all, such as its imports, is apart as `fixed`.
    """
    Started("eager", WORKLOADS["ppo_train"])
    bare = _reset_peak()
    Started(engine, WORKLOADS["policy_act"])
    _settle()
    before = _reset_peak()
    started = _replaying(engine, make)
    _settle()
    first = _resident("VmHWM")
    _reset_peak()
    for _ in range(FIRST_CALLS):
        started.step(*started.inputs)
    return {"fixed": before - bare, "first": first - before, "steady": _resident("VmHWM") - before}


def _recording(operators):
    import ostinato

    def chain(x, operators):
        for _ in range(operators // 4):
            x = torch.tanh(x @ weight + 1) * x
        return x

    def first_calls(operators):
        step, seconds = ostinato.jit(functools.partial(chain, operators=operators)), []
        while not step._cache.entries and len(seconds) < FIRST_CALLS:
            began = time.perf_counter()
            step(weight)
            seconds.append(time.perf_counter() - began)
        seconds[-1] -= step.stats.compile_seconds
        return [each / operators for each in seconds]

    weight = torch.eye(4)
    first_calls(8)  # The first wrapper of a process pays for imports.
    began = time.perf_counter()
    chain(weight, operators)
    eager = (time.perf_counter() - began) / operators
    return {"eager": eager, "calls": first_calls(operators)}


def _loading(engine, folder):
    inputs, expected = torch.load(f"{folder}/call")
    before, began = _reset_peak(), time.perf_counter()
    result = loading.load_and_call(engine, folder, inputs)
    found = {"seconds": time.perf_counter() - began, "bytes": _resident("VmHWM") - before}
    torch.testing.assert_close(result, expected, rtol=2e-3, atol=2e-4)
    return found


def _replaying(engine, make):
    started = Started(engine, make)
    if engine == "ostinato" and not started.step.stats.replays:
        raise RuntimeError(f"not replayed within {FIRST_CALLS} calls")
    return started


def _settle():
    """Have ostinato do now what it would within seconds: optimise code, and give memory back."""
    workers.finish()
    housekeeping.finish()


def _reset_peak():
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    return _resident("VmRSS")


def _resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


if __name__ == "__main__":
    what, *workload, sizes = sys.argv[1:]
    measures = {"seconds": _seconds, "bytes": _bytes, "recording": _recording, "sweep": race}
    measure = (measures | {"latency": latency.measure, "loading": _loading})[what]
    if workload:
        name, engine = workload
        found = measure(engine, functools.partial(WORKLOADS[name], **json.loads(sizes)))
    else:
        found = measure(**json.loads(sizes))
    print(json.dumps(found))

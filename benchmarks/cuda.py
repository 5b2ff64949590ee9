"""Times the workloads on a GPU, beside eager and `torch.compile(mode="reduce-overhead")`.

python -m benchmarks.cuda small
python -m benchmarks.cuda gpt_train cnn_train --peers eager
"""

import argparse
import statistics
import time

import torch

from benchmarks.engines import eager, ostinato
from benchmarks.speed import FIRST_CALLS
from benchmarks.workloads import GROUPS, WORKLOADS


def reduce_overhead(work):
    torch.compiler.reset()
    step = work.step(torch.compile(work.model, mode="reduce-overhead"), fused=True)

    def marked(*inputs):
        torch.compiler.cudagraph_mark_step_begin()
        return step(*inputs)

    return marked


PEERS = {"eager": eager, "reduce-overhead": reduce_overhead}


def start(engine, make):
    """Make a step and its first calls. Return the step, its inputs and those calls' answers."""
    torch.manual_seed(0)
    work = make()
    step = engine(work)
    torch.manual_seed(1)
    answers = [step(*(x.roll(n) for x in work.inputs)).clone() for n in range(FIRST_CALLS)]
    return step, work.inputs, answers


def seconds_per_call(step, inputs, calls, wait):
    wait()
    began = time.perf_counter()
    for _ in range(calls):
        step(*inputs)
    wait()
    return (time.perf_counter() - began) / calls


def race(make, peers, rounds, calls, wait):
    """Return, for each engine, the median time of a call or why it has none."""
    started, found = {"eager": start(eager, make)}, {}
    others = {"ostinato": ostinato} | {name: PEERS[name] for name in peers if name != "eager"}
    for name, engine in others.items():
        try:
            step, _, answers = each = start(engine, make)
            if name == "ostinato":
                torch.testing.assert_close(answers, started["eager"][2], rtol=2e-3, atol=2e-4)
                if not step.stats.replays:
                    raise RuntimeError(f"not replayed within {FIRST_CALLS} calls")
            started[name] = each
        except Exception as error:
            found[name] = f"{type(error).__name__}: {error}".splitlines()[0]
    samples = {name: [] for name in started}
    for _ in range(rounds):
        for name, (step, inputs, _) in started.items():
            samples[name].append(seconds_per_call(step, inputs, calls, wait))
    return {name: statistics.median(times) for name, times in samples.items()} | found


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="+", choices=[*GROUPS, *WORKLOADS], metavar="name")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--calls", type=int, default=50, help="calls in each round")
    args = parser.parse_args(arguments)
    on_gpu = args.device.type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    if min(args.rounds, args.calls) < 1:
        parser.error("--rounds and --calls must be at least 1")
    print(
        f"{torch.cuda.get_device_name(args.device) if on_gpu else 'CPU'}, torch {torch.__version__}"
    )
    wait = (lambda: torch.cuda.synchronize(args.device)) if on_gpu else lambda: None
    # The workloads make their models, and some tensors of their own, on the default device.
    with args.device:
        for make in (m for name in args.names for m in GROUPS.get(name) or [WORKLOADS[name]]):
            print(make.__name__)
            for name, time_ in race(make, args.peers, args.rounds, args.calls, wait).items():
                shown = time_ if isinstance(time_, str) else f"{time_ * 1e6:10.1f} us"
                print(f"  {name:16}{shown}", flush=True)


if __name__ == "__main__":
    main()

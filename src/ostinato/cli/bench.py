"""`ostinato bench`: eager beside replayed, with agreement, speed-up and start-up."""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ostinato import against_eager, workers
from ostinato.cli import targets
from ostinato.cli.replaying import wrapped
from ostinato.cli.result import FOUND_A_FAULT, OK, CommandError, CommandResult, progress
from ostinato.report.table import table
from ostinato.wrappers import jit

_ROUNDS, _WARM_CALLS = 10, 3


@dataclass
class _Engine:
    """One way to run the target. Each has its own example, since a step may change its model."""

    name: str
    call: Callable[..., Any]
    args: tuple[Any, ...]
    start_up: float | None = None
    difference: str = ""
    rounds: list[float] = field(default_factory=list)

    def time(self, calls: int) -> float:
        """Return the mean seconds of one call, over this many."""
        call, args = self.call, self.args
        began = _clock()
        for _ in range(calls):
            call(*args)
        return (_clock() - began) / calls


def bench(options: argparse.Namespace) -> CommandResult:
    if options.threads:
        torch.set_num_threads(options.threads)
    options.tolerance = options.tolerance or against_eager.TOLERANCE
    target = targets.find(options.target)
    example = target.make()
    eager = _Engine("eager", against_eager.unwrapped(example.fn), example.inputs[0])
    with progress("warming up"):
        eager.time(_WARM_CALLS)
    ours, wrapper = _ostinato(target, options.tolerance)
    engines = [eager, ours]
    if options.against:
        engines.append(_inductor(target, options.tolerance))

    workers.finish()  # The code may still be being optimised.
    before = wrapper.stats
    _race(engines, options.seconds)
    replayed = wrapper.stats.replays > before.replays
    rows = [_row(engine, eager) for engine in engines]
    notes = [f"{each.name}: {each.difference}" for each in engines if each.difference]
    if not replayed:
        notes.append(f"The calls were not replayed.\n{wrapper.explain()}")
    threads = torch.get_num_threads()
    heading = f"{target.name}, on {threads} thread{'s' * (threads > 1)}"
    data = {"target": target.name, "threads": threads, "replayed": replayed, "engines": rows}
    status = OK if replayed and not ours.difference else FOUND_A_FAULT
    return CommandResult("\n\n".join([heading, _table(rows), *notes]), data, status)


def _ostinato(target: targets.Target, tolerance: float) -> tuple[_Engine, Any]:
    example = target.make()
    fn, args = against_eager.unwrapped(example.fn), example.inputs[0]
    began = _clock()
    wrapper = wrapped(example.fn, [args])
    engine = _Engine("ostinato", wrapper, args, start_up=_clock() - began)
    # Philox draws other numbers than eager, so agreement is judged without it.
    checked = wrapper if wrapper is not example.fn else wrapped(jit(fn), [args])
    with progress("comparing with eager"):
        engine.difference = against_eager.difference(fn, checked, args, tolerance)
    return engine, wrapper


def _inductor(target: targets.Target, tolerance: float) -> _Engine:
    example = target.make()
    fn = against_eager.unwrapped(example.fn)
    began = _clock()
    engine = _Engine("inductor", torch.compile(fn, backend="inductor"), example.inputs[0])
    try:
        with progress("compiling with Inductor, which can take minutes"):
            engine.time(_WARM_CALLS)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise CommandError(f"Inductor failed: {cause}") from error
    engine.start_up = _clock() - began
    with progress("comparing with eager"):
        engine.difference = against_eager.difference(fn, engine.call, engine.args, tolerance)
    return engine


def _race(engines: list[_Engine], seconds: float) -> None:
    """Time the engines in alternating rounds, so that a busy moment costs each alike."""
    share = seconds / _ROUNDS
    counts = [max(1, int(share / min(each.time(1), each.time(2)))) for each in engines]
    for number in range(_ROUNDS):
        with progress(f"timing, round {number + 1} of {_ROUNDS}"):
            for engine, calls in zip(engines, counts):
                engine.rounds.append(engine.time(calls))


def _clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _row(engine: _Engine, eager: _Engine) -> dict[str, Any]:
    seconds = statistics.median(engine.rounds)
    return {
        "name": engine.name,
        "seconds_per_call": seconds,
        "speed_up": statistics.median(eager.rounds) / seconds,
        "start_up_seconds": engine.start_up,
        "agrees": not engine.difference,
        "difference": engine.difference or None,
    }


def _table(rows: list[dict[str, Any]]) -> str:
    lines = [["", "per call", "speed-up", "start-up", "agrees with eager"]]
    for row in rows:
        lines.append([row["name"], _duration(row["seconds_per_call"])])
        if row["start_up_seconds"] is not None:
            lines[-1] += [f"{row['speed_up']:.2f}x", f"{row['start_up_seconds']:.2f} s"]
            lines[-1].append("yes" if row["agrees"] else "NO")
    return "\n".join(table(lines, "<10 >11 >9 >9 <"))


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"

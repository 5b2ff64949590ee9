"""Measure ostinato beside its peers, and print the results as Markdown."""

import argparse
import contextlib
import json
import logging
import sys
import warnings
from pathlib import Path

import torch

from benchmarks import fresh, latency, loading, peaks, speed, tables, whole
from benchmarks.engines import PEERS
from benchmarks.workloads import GROUPS, WORKLOADS
from ostinato.cpu import target

_QUICK_PEERS = ("eager", "trace", "onnxruntime")
_QUICK_START_UPS = 3
_FOR_MEMORY = ("gpt_train", "cnn_train")
#: The parts that have programs of their own, and so are named as groups are.
_APART = ("scripts", "latency", "loading")
_LSTM_STEPS, _OPERATORS = (24, 240), (1000, 10_000)


def _among(choices):
    def parse(text):
        if unknown := [name for name in text.split(",") if name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(choices)}")
        return text.split(",")

    return parse


def _parse(arguments):
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    known = [*GROUPS, *_APART, *WORKLOADS, *whole.SCRIPTS, *latency.SERVICES]
    parser.add_argument("names", nargs="*", type=_among(known), help=f"of {', '.join(known)}")
    parser.add_argument("--peers", type=_among(PEERS), help=f"of {','.join(PEERS)}")
    parser.add_argument("--parts", type=_among(tables.PARTS), help=f"of {','.join(tables.PARTS)}")
    parser.add_argument("--quick", action="store_true", help="groups only, and no Inductor")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the numbers there too")
    options = parser.parse_args(arguments)
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"--json: {options.json} is not a file in a folder that exists")
    names = [name for given in options.names for name in given]
    names = names or [*GROUPS, *(() if options.quick else _APART)]
    options.scripts = [name for name in whole.SCRIPTS if {name, "scripts"}.intersection(names)]
    options.services = [name for name in latency.SERVICES if {name, "latency"}.intersection(names)]
    options.archives = list(loading.MODELS) if "loading" in names else []
    names = [name for name in names if name in GROUPS or name in WORKLOADS]
    options.for_memory = [name for name in names if name in WORKLOADS]
    makers = [make for name in names for make in GROUPS.get(name) or [WORKLOADS[name]]]
    options.names = list(dict.fromkeys(make.__name__ for make in makers))
    options.for_memory = options.for_memory or [n for n in options.names if n in _FOR_MEMORY]
    options.peers = options.peers or (_QUICK_PEERS if options.quick else tuple(PEERS))
    options.parts = options.parts or tables.PARTS
    return options


def _measure(options):
    chosen = target.current()
    machine = {"cpu": chosen.cpu, "isa": chosen.isa, "threads": torch.get_num_threads()}
    machine |= {"torch": torch.__version__, "flops": peaks.flops(), "bandwidth": peaks.bandwidth()}
    results = {"machine": machine, "errors": [], "notes": []} | {part: {} for part in options.parts}

    def attempt(path, measure, *arguments):
        """Store a result at `path`. One failure does not lose the rest of a long run."""
        if path[0] not in options.parts:
            return
        print(*path, file=sys.stderr)
        try:
            found, place = measure(*arguments), results
        except Exception as error:
            results["errors"].append(f"{' '.join(map(str, path))}: {error}".splitlines()[0])
            return
        for key in path[:-1]:
            place = place.setdefault(key, {})
        place[path[-1]] = found
        for engine, error in found.get("errors", {}).items():
            kind = "notes" if engine in PEERS else "errors"
            results[kind].append(f"{' '.join(path)} {engine}: {error}")

    rounds = (3, 0.1) if options.quick else (7, 0.15)
    for name in options.names:
        attempt(("speed", name), speed.race, WORKLOADS[name], options.peers, *rounds)
    for name in options.names[: _QUICK_START_UPS if options.quick else None]:
        for engine in ("ostinato", *{"inductor"}.intersection(options.peers)):
            attempt(("startup", name, engine), fresh.start_up, name, engine)
    for name in options.for_memory:
        for engine in ("eager", "ostinato"):
            attempt(("memory", name, engine), fresh.memory, name, engine)
    for steps in _LSTM_STEPS if options.names else ():
        attempt(("scaling", steps), fresh.scaling, steps)
    for operators in _OPERATORS if options.names else ():
        attempt(("recording", operators), fresh.recording, operators)
    if options.names:
        attempt(("sweep",), fresh.sweep)
    for name in options.scripts:
        attempt(("scripts", name), whole.race, whole.SCRIPTS[name])
    for name in options.services:
        for engine in latency.ENGINES:
            if engine not in PEERS or engine in options.peers:
                attempt(("latency", name, engine), fresh.serving, name, engine)
    for name in options.archives:
        attempt(("loading", name), fresh.first_call, name, 1 if options.quick else 5)
    return results


def main(arguments=None):
    """Run the benchmarks. Return 1 if anything failed, other than a peer in the race."""
    options = _parse(arguments)
    # Exporters print their progress, which does not belong in the tables.
    with contextlib.redirect_stdout(sys.stderr):
        results = _measure(options)
    print(tables.markdown(results))
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    return int(bool(results["errors"]))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    sys.exit(main())

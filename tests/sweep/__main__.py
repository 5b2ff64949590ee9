"""`python -m sweep`, with `tests` on the path. Exits with 1 on a wrong answer or a crash."""

import argparse
import gc
import json
import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import sys
import traceback
import warnings
from pathlib import Path

import torch

from sweep import cases, table
from sweep.judge import is_empty, judge

_CPU_SECONDS_A_CASE = 120


def parse_arguments():
    parser = argparse.ArgumentParser(prog="sweep", description=sys.modules["sweep"].__doc__)
    add = parser.add_argument
    add("--only", default="", help="a regular expression for the names to run")
    add("--every", type=int, default=1, help="run one name in this many")
    add("--dtypes", nargs="+", choices=table.SHARES, default=list(table.SHARES))
    add("--samples", type=int, default=3, help="samples for each name and common dtype")
    add("--jobs", type=int, default=os.cpu_count(), help="worker processes")
    add("--results", type=Path, default=Path("build/sweep.jsonl"), help="a line for each name")
    add("--resume", action="store_true", help="keep the names that already passed in --results")
    add("--docs", type=Path, help="a page whose table of operators is to be rewritten")
    return parser.parse_args()


def work(generate, samples, pipe):
    """`samples` has a count for each dtype. Each case is announced, so that a crash has a name."""
    for name, count in samples.items():
        pipe.send({"dtype": name, "label": "making samples"})
        for case in generate(getattr(torch, name), count):
            row = {"dtype": name, "label": case.label, "backward": bool(case.backward)}
            pipe.send(row)
            signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS_A_CASE)
            notes = set()
            try:
                outcome, detail = judge(case, notes)
            except Exception:
                outcome, detail = "crash", traceback.format_exc()
            row |= {"empty": is_empty(case), "notes": sorted(notes)}
            pipe.send(row | {"outcome": outcome, "detail": detail})


def run_apart(entries, samples, jobs):
    """Each entry's key and rows, from a process of its own."""
    context = multiprocessing.get_context("fork")
    waiting, running = list(entries)[::-1], {}
    while waiting or running:
        while waiting and len(running) < jobs:
            key = waiting.pop()
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(target=work, args=(entries[key], samples, theirs))
            process.start()
            theirs.close()
            running[ours] = key, process, [{}]
        for pipe in multiprocessing.connection.wait(running):
            key, process, messages = running[pipe]
            try:
                messages.append(pipe.recv())
            except EOFError:
                process.join()
                del running[pipe]
                if process.exitcode:
                    ending = {"outcome": "crash", "detail": f"exit code {process.exitcode}"}
                    messages.append(messages[-1] | ending)
                yield key, [message for message in messages if "outcome" in message]


def warm_up(entries):
    """Lazy imports and the runner's own machine code are paid for once, before any fork."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    cases.leave_seeding_to_the_sweep()
    for key, count in ((("operator", "addmm"), 3), (("optimizer", "SGD"), 1)):
        for case in entries[key](torch.float32, count):
            judge(case, set())
    gc.freeze()


def main():
    options = parse_arguments()
    entries = cases.entries()
    keys = [key for key in entries if re.search(options.only, key[1])][:: options.every]
    done = {}
    if options.resume and options.results.exists():
        lines = options.results.read_text().split("\n")[:-1]  # the last may be cut short
        done = {(kind, name): rows for kind, name, rows in map(json.loads, lines)}
        done = {key: rows for key, rows in done.items() if not table.failures(rows)}
    warm_up(entries)
    options.results.parent.mkdir(parents=True, exist_ok=True)
    with options.results.open("a" if options.resume else "w") as log:
        todo = {key: entries[key] for key in keys if key not in done}
        samples = {name: round(options.samples * table.SHARES[name]) for name in options.dtypes}
        for key, rows in run_apart(todo, samples, options.jobs):
            done[key] = rows
            print(json.dumps([*key, rows]), file=log, flush=True)
            for row in table.failures(rows):
                where = f"{key[1]}, {row['dtype']}, {row['label']}"
                print(f"{row['outcome'].upper()} {where}: {row['detail']}", flush=True)
    results = {key: done[key] for key in keys}
    print(table.summary(results))
    if options.docs:
        table.write(options.docs, results)
    return int(any(map(table.failures, results.values())))


if __name__ == "__main__":
    sys.exit(main())

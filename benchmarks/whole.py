"""Unedited scripts, timed as whole processes under `python` and under `ostinato run --auto`."""

import math
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

SCRIPTS = {path.stem: path for path in sorted(Path(__file__).with_name("scripts").glob("*.py"))}
COMMANDS = {"eager": (), "ostinato": ("-m", "ostinato", "run", "--auto")}
_NUMBER = re.compile(r"-?\d+\.?\d*")


class Run(NamedTuple):
    seconds: float
    output: str
    #: Standard error, which holds the final report of `--auto`.
    report: str


def race(script):
    """Return the seconds of a script under each engine, if both print the same at first."""
    runs = {engine: run(engine, script) for engine in COMMANDS}
    check(runs["eager"].output, runs["ostinato"].output)
    return {"seconds": {engine: each.seconds for engine, each in runs.items()}}


def run(engine, script, *arguments):
    """Run a script with an empty disk cache, so that imports, recording and compiling all count."""
    with tempfile.TemporaryDirectory() as cache:
        began = time.perf_counter()
        done = subprocess.run(
            [sys.executable, *COMMANDS[engine], script, *arguments],
            env=os.environ | {"OSTINATO_CACHE_DIR": cache},
            capture_output=True,
            text=True,
        )
        seconds = time.perf_counter() - began
    if done.returncode:
        raise RuntimeError(f"exit status {done.returncode} under {engine}\n{done.stderr}")
    return Run(seconds, done.stdout, done.stderr)


def check(eager, replayed):
    """Raise unless two outputs have as many lines, and agree on the first to within 1%.

    Later lines drift apart, as they do in eager after a change in the last bit of one weight.
    """
    wanted, got = eager.splitlines(), replayed.splitlines()
    if not wanted or len(got) != len(wanted):
        raise AssertionError(f"it prints {len(got)} lines, and eager {len(wanted)}")
    pairs = zip(_NUMBER.findall(wanted[0]), _NUMBER.findall(got[0]))
    is_close = all(math.isclose(float(a), float(b), rel_tol=0.01) for a, b in pairs)
    if not is_close or _NUMBER.sub(" # ", wanted[0]).split() != _NUMBER.sub(" # ", got[0]).split():
        raise AssertionError(f"it prints {got[0]!r}, and eager {wanted[0]!r}")

"""Calls at mixed sizes from several threads leave memory as it was."""

import gc
import subprocess
import sys

import pytest
from support import processes, traffic
from support.memory import allocated_bytes, needs_glibc

from ostinato.runtime.plans import arenas, symbolic


@needs_glibc
@pytest.mark.parametrize("kind", traffic.KINDS)
def test_calls_leave_nothing_allocated(kind, monkeypatch):
    monkeypatch.setattr(symbolic, "_MOST_SIZES", 16)
    service, calls = traffic.Service(kind, most_rows=6, most_columns=6), 1200

    def allocated_after_calls():
        service.serve(calls)
        for level in list(
            arenas._blocks
        ):  # Which sizes have met which level is a matter of chance.
            arenas._free(level)
        gc.collect(1)
        return allocated_bytes()

    service.serve(calls)  # The first two rounds still fill caches of bounded size.
    before = allocated_after_calls()
    assert allocated_after_calls() - before < calls * 400  # One object for each call would be 512.
    stats = service.f.stats
    assert stats.replays > calls / 2 and (stats.eager_calls > calls / 10) == service.is_sealed


@pytest.mark.slow
@pytest.mark.parametrize("kind", traffic.KINDS)
def test_a_million_calls_leave_resident_memory_flat(kind):
    command = [sys.executable, "-m", traffic.__name__, kind, "1000000"]
    done = subprocess.run(command, env=processes.environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    megabytes = [float(line) for line in done.stdout.split()]
    assert min(megabytes[-3:]) - min(megabytes[1:4]) < 8, megabytes  # Single readings scatter.

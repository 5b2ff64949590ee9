"""A slice of the sweep, in a process of its own: importing torch's samples changes its settings."""

import json
import os
import subprocess
import sys
from pathlib import Path

from sweep import table


def test_a_slice_of_the_sweep(tmp_path):
    results, page = tmp_path / "results.jsonl", tmp_path / "page.md"
    page.write_text("before\n<!-- sweep: start -->\nold\n<!-- sweep: end -->\nafter\n")
    options = ["--every=41", "--samples=1", "--jobs=1", f"--results={results}", f"--docs={page}"]
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    run = subprocess.run(
        [sys.executable, "-m", "sweep", *options],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    entries = [json.loads(line) for line in results.read_text().splitlines()]
    assert {kind for kind, _, _ in entries} == {"operator", "module", "optimizer"}
    grades = [table.grade(rows) for _, _, rows in entries]
    assert grades.count("eager") <= 0.1 * len(grades)
    text = page.read_text()
    assert text.startswith("before") and text.endswith("after\n") and "| operators |" in text

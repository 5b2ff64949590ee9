"""The report of `ostinato run`. `test_as_python.py` checks how the script runs."""

import json

import pytest
from support.processes import python

from ostinato.cli import run_report

SCRIPT = """
import os, sys, warnings, weakref
import ostinato, torch, support.hasty
from neighbour import double

warnings.simplefilter("ignore")
print(__name__, sys.argv)
os.chdir("..")

@ostinato.jit
def noisy(x):
    print(end="")
    return x.sin().cos() + 1
[noisy(torch.ones(2)) for _ in range(12)]

model = torch.nn.Tanh()
ostinato.jit(model)(torch.ones(2))
model = weakref.ref(model)
print("freed" if model() is None else "kept")

for step in range(40):
    x = torch.ones(3).tanh().square() * 2
    repr(x.sum())
sys.exit(3)
"""

NEIGHBOUR = """import ostinato, torch
@ostinato.jit
def double(x):
    return x * 2
for size in (3, 3, 3, 3, 3, 4):
    double(torch.ones(size))
"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    (folder / "neighbour.py").write_text(NEIGHBOUR)
    (folder / "script.py").write_text(SCRIPT)
    words = "-m ostinato run --auto --json --report report.json script.py --json -h"
    done = python(folder, *words.split())
    assert (done.returncode, done.stderr) == (3, "")
    assert done.stdout == "__main__ ['script.py', '--json', '-h']\nfreed\n"
    return json.loads((folder / "report.json").read_text())


def test_it_reports_each_wrapper_and_no_region_as_one(report):
    double, noisy, freed = report["functions"]
    assert (double["replays"], double["recordings"], double["compiles"]) == (2, 4, 1)
    assert double["misses"] == [
        {"why": "x was a Tensor f32[3], is now a Tensor f32[4]", "calls": 1}
    ]
    (refusal,) = noisy["refusals"]
    assert (refusal["calls"], refusal["source"]["text"]) == (12, 'print(end="")')
    assert [region["source"]["line"] for region in noisy["regions"]] == [13]
    assert (freed["name"], freed["recordings"], report["status"]) == ("Tanh", 1, 3)


def test_it_reports_the_regions_and_the_lines_between_them(report):
    (region,) = (each for each in report["regions"] if each["replays"])
    assert region["source"]["text"] == "x = torch.ones(3).tanh().square() * 2"
    assert region["replays"] + region["other_runs"] == 40
    assert report["lines"][0]["source"]["text"] == "repr(x.sum())"
    assert 0 < report["replayed_share"] < 1


def test_the_report_as_text(report):
    text = run_report.text(report)
    assert text.startswith("ostinato: script.py replayed about ")
    rows = [line.split() for line in text.splitlines()]
    assert ["double", "2", "4", "0", "1", "0", "neighbour.py:2"] in rows
    assert "1 missed: x was" in text and "12 eager: it calls print()" in text
    assert "  It replayed about " in text


def test_a_script_with_nothing_hot(report):
    cold = report | {"functions": [], "regions": [], "lines": []}
    assert "none of its tensor work was hot" in run_report.text(cold)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.py"], "there is no file absent.py"),
        (["-m"], "name a script, or a module after -m (see ostinato run --help)"),
        (["--report", ".", "script.py"], ". is not a file in a folder that exists"),
    ],
)
def test_mistakes(tmp_path, words, message):
    done = python(tmp_path, "-m", "ostinato", "run", *words)
    assert (done.returncode, done.stderr) == (2, f"ostinato: {message}\n")


@pytest.mark.parametrize(("rank", "name"), [("0", "out.json"), ("1", "out.rank1.json")])
def test_each_rank_has_a_file_of_its_own(tmp_path, rank, name):
    (tmp_path / "script.py").touch()
    words = "-m ostinato run --json --report out.json script.py"
    python(tmp_path, *words.split(), RANK=rank, WORLD_SIZE="2")
    assert json.loads((tmp_path / name).read_text())["rank"] == int(rank)

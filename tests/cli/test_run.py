"""`ostinato run`."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

SCRIPT = """
import gc, sys, warnings, weakref
import ostinato, torch
from neighbour import double

warnings.simplefilter("ignore")
print(__name__, sys.argv)
fast = ostinato.jit(double)
for size in (3, 3, 3, 3, 3, 4):
    fast(torch.ones(size))

@ostinato.jit
def noisy(x):
    print(end="")
noisy(0), noisy(0)

model = torch.nn.Tanh()
ostinato.jit(model)(torch.ones(2))
model = weakref.ref(model)
gc.collect()
print("freed" if model() is None else "kept")
"""


@pytest.fixture
def run(tmp_path):
    def run(*words):
        command = [sys.executable, "-m", "ostinato", "run", *words]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return SimpleNamespace(status=done.returncode, out=done.stdout, err=done.stderr)

    return run


@pytest.fixture
def write(tmp_path):
    (tmp_path / "neighbour.py").write_text("def double(x):\n    return x * 2\n")
    return (tmp_path / "script.py").write_text


def test_it_runs_the_script_and_reports_each_wrapper(run, write, tmp_path):
    write(SCRIPT)
    result = run("--json", "--report", "report.json", "script.py", "--json", "-h")
    assert (result.status, result.err) == (0, "")
    assert result.out == "__main__ ['script.py', '--json', '-h']\nfreed\n"
    double, noisy, freed = json.loads((tmp_path / "report.json").read_text())["functions"]
    assert (double["replays"], double["recordings"], double["compiles"]) == (2, 4, 1)
    assert double["misses"] == [
        {"why": "args[0] was a Tensor f32[3], is now a Tensor f32[4]", "calls": 1}
    ]
    (refusal,) = noisy["refusals"]
    assert (refusal["calls"], refusal["source"]["text"]) == (2, 'print(end="")')
    assert (freed["name"], freed["recordings"]) == ("Tanh", 1)


def test_the_report_as_text_follows_the_script_s_own_traceback(run, write):
    write(SCRIPT + "1 / 0")
    result = run("script.py")
    traceback, report = result.err.split("ZeroDivisionError: division by zero\n")
    assert result.status == 1 and "runpy" not in traceback and "script.py" in traceback
    assert report.splitlines()[1].split() == ["double", "2", "4", "0", "1", "neighbour.py:1"]
    assert "1 missed: args[0] was" in report and "2 eager: it calls print()" in report


@pytest.mark.parametrize(("code", "status"), [("", 0), ("7", 7), ("'why'", 1)])
def test_the_status_is_the_script_s(run, write, code, status):
    write(f"raise SystemExit({code})")
    result = run("script.py")
    assert result.status == status and "wrapped nothing" in result.err


def test_a_missing_script(run):
    result = run("absent.py")
    assert (result.status, result.err) == (2, "ostinato: there is no file absent.py\n")


def test_python_dash_m(write, tmp_path):
    write(
        "import pickle\nclass Own: pass\nprint(len(pickle.dumps(Own())) > 0)\nraise SystemExit(3)"
    )
    command = [sys.executable, "-m", "ostinato", "run", tmp_path / "script.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "True\n")

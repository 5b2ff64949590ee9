"""`bench`, `check` and `explain`."""

import sys

import pytest
import torch

MODELS = """
import ostinato, torch
print("importing")

def mlp():
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh())
    return model, (torch.randn(3, 4),)

def training():
    model, args = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    def step(x):
        optimizer.zero_grad()
        torch.nn.functional.dropout(model(x)).sum().backward()
        optimizer.step()
    return step, args

def philox():
    return ostinato.jit(lambda x: x + torch.rand(3), rng="philox"), torch.ones(3)

def branching():
    return lambda x: x * 2 if x.sum() > 0 else x - 1, (torch.ones(3),), (-torch.ones(3),)

def noisy():
    return lambda x: print(end=""), (torch.ones(3),)

def bare():
    return torch.sin

def broken():
    raise ValueError("two\\nlines")

def unfit():
    return torch.nn.Linear(4, 4), (torch.ones(3),)

def leaves():
    raise SystemExit(0)

def needy(x):
    pass
"""


@pytest.fixture(autouse=True)
def models(tmp_path):
    (tmp_path / "models.py").write_text(MODELS)


@pytest.mark.parametrize("target", ["models.py:training", "models:mlp", "models.py:philox"])
def test_bench(cli, target):
    result = cli("bench", target, "--seconds", "0.01", "--json")
    eager, ours = result.json["engines"]
    assert result.status == 0 and result.json["replayed"] and ours["agrees"]
    assert ours["speed_up"] == eager["seconds_per_call"] / ours["seconds_per_call"]
    assert ours["start_up_seconds"] > 0
    assert result.err == "importing\n"


def test_bench_says_why_nothing_was_replayed(cli):
    result = cli("bench", "models.py:noisy", "--seconds", "0.01")
    assert result.status == 1
    assert "were not replayed" in result.out and "print()" in result.out


def test_bench_reports_a_peer_that_differs_without_failing(cli, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda fn, backend: lambda x: fn(x) + 1)
    result = cli("bench", "models.py:mlp", "--seconds", "0.01", "--against", "inductor")
    ours, peer = result.out.splitlines()[4:6]
    assert result.status == 0
    assert ours.startswith("ostinato") and ours.endswith("yes")
    assert peer.startswith("inductor") and peer.endswith("NO")


@pytest.mark.slow
def test_bench_against_the_real_inductor(cli):
    result = cli("bench", "models.py:mlp", "--seconds", "0.01", "--against", "inductor", "--json")
    assert [engine["agrees"] for engine in result.json["engines"]] == [True] * 3


@pytest.mark.filterwarnings("ignore::ostinato.TracerWarning")
def test_check(cli):
    assert cli("check", "models.py:mlp").out == "The trace of `Sequential` agrees with Python.\n"
    result = cli("check", "models.py:branching", "--json")
    assert result.status == 1 and not result.json["ok"]
    assert {problem["inputs"] for problem in result.json["problems"]} == {"inputs[1]"}


@pytest.mark.parametrize(("name", "status"), [("training", 0), ("branching", 0), ("noisy", 1)])
def test_check_under_jit(cli, name, status):
    assert cli("check", f"models.py:{name}", "--jit").status == status


def test_explain(cli, tmp_path):
    result = cli("explain", "models.py:mlp", "--html", "page.html", "--json")
    assert result.status == 0 and result.json["replays"] == 1
    assert "native kernel" in result.json["text"]
    assert '"name":"Sequential"' in (tmp_path / "page.html").read_text()


def test_explain_times_the_recording_of_each_example(cli, tmp_path):
    assert cli("explain", "models.py:branching", "--html", "page.html").status == 0
    page = (tmp_path / "page.html").read_text()
    assert page.count('"timed":true') == 2 and "no times" not in page


def test_progress_shows_on_a_terminal_and_is_wiped(cli, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    err = cli("explain", "models.py:mlp").err
    assert "recording and compiling...\r" in err and err.endswith(" \r")


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["models.py"], "a target is file.py:name or module:name"),
        (["absent.py:f"], "there is no file absent.py"),
        (["absent.inner:f"], "there is no module absent.inner"),
        (["models.py:absent"], "models.py has no `absent`"),
        (["models.py:needy"], "is not a function without arguments"),
        (["models.py:bare"], "must return the callable and a tuple"),
        (["models.py:broken"], "ValueError at models.py:31: two"),
        (["models.py:unfit"], "cannot be multiplied"),
        (["models.py:leaves"], "SystemExit at models.py"),
        (["needs.py:f"], "at needs.py:1: No module named 'absent'"),
        (["garbled.py:f"], "garbled.py, line 1"),
        (["models.py:mlp", "--html", "absent/page.html"], "not a file in a folder that exists"),
    ],
)
def test_a_wrong_target_gets_one_line(cli, tmp_path, argv, words):
    (tmp_path / "needs.py").write_text("import absent")
    (tmp_path / "garbled.py").write_text("def f(:")
    result = cli("explain", *argv)
    result.err = result.err.removeprefix("importing\n")
    assert result.failed_with(words) and not result.out


def test_an_error_as_json_and_with_its_traceback(cli):
    result = cli("check", "models.py:broken", "--json", "-v")
    assert "ValueError" in result.json["error"] and "Traceback" in result.err


@pytest.mark.parametrize("argv", [[], ["polish"], ["bench", "models.py:mlp", "--seconds", "nan"]])
def test_wrong_usage_gets_one_line(cli, argv):
    assert cli(*argv).failed_with("--help")

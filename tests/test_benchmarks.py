"""The benchmarks count only right answers, and report what they measured. Nothing here is timed."""

import functools
import importlib
import json
import re
from pathlib import Path

import pytest
import torch
from support.traces import needs_torchscript


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent)
    return lambda name: importlib.import_module(f"benchmarks.{name}")


@pytest.fixture
def main(load, monkeypatch):
    monkeypatch.setattr(load("peaks"), "_TURNS", 1000)
    monkeypatch.setattr(load("peaks"), "_STREAMED_BYTES", 1 << 20)
    return load("__main__").main


SPEED_ONLY = ["policy_act", "--quick", "--parts", "speed", "--peers", "eager"]


def test_it_prints_a_table_and_writes_json(main, tmp_path, capsys):
    assert main([*SPEED_ONLY, "--json", str(tmp_path / "found.json")]) == 0
    row = json.loads((tmp_path / "found.json").read_text())["speed"]["policy_act"]
    assert set(row["seconds"]) == {"eager", "ostinato", "frozen"}
    assert row["flops"] == 2 * (17 * 64 + 64 * 64 + 64 * 6) + 2 * (64 + 64) + 6
    assert f"| policy_act | {row['seconds']['eager'] * 1e6:,.1f} |" in capsys.readouterr().out


def test_a_wrong_answer_is_a_failure_and_gets_no_time(main, load, monkeypatch, capsys):
    engines = load("engines")

    def wrong(work):
        torch.nn.init.zeros_(work.model[0].weight)
        return engines.ostinato(work)

    monkeypatch.setitem(engines.ENGINES, "ostinato", wrong)
    assert main(SPEED_ONLY) == 1
    printed = capsys.readouterr().out
    assert re.search(r"\| 0\.00x \| [\d.]+x \| - \| - \|", printed)
    assert "- Failed: speed policy_act ostinato: AssertionError" in printed


@pytest.mark.parametrize("arguments", [["nothing"], ["--peers", "jax"], ["--json", "no/such/file"]])
def test_bad_arguments_are_named_before_anything_runs(main, arguments, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert arguments[-1] in capsys.readouterr().err


def test_leads_shares_and_ratios(load):
    machine = {"cpu": "c", "isa": "i", "threads": 2, "torch": "t", "flops": 1e11, "bandwidth": 1e10}
    seconds = {"eager": 8e-3, "trace": 4e-3, "ostinato": 1e-3, "philox": 5e-4}
    results = {
        "machine": machine,
        "errors": [],
        "notes": [],
        "speed": {"w": {"seconds": seconds, "flops": 5e7, "bytes": 1e6}},
        "scaling": {24: {"seconds": 1, "bytes": 2e7}, 240: {"seconds": 9, "bytes": 1e8}},
    }
    lines = load("tables").markdown(results).splitlines()
    assert "| w | 8,000.0 | 4,000.0 | 1,000.0 | 500.0 | 4.00x | - | 50% | 10% |" in lines
    assert "| ratio | 9.0x | 5.0x |" in lines


def test_recording_and_a_sweep_get_their_tables(main, load, monkeypatch, tmp_path, capsys):
    fresh = load("fresh")
    monkeypatch.setattr(load("__main__"), "_OPERATORS", (12,))
    monkeypatch.setattr(fresh, "sweep", functools.partial(load("sweep").race, trials=3, epochs=1))
    assert main(["--parts", "recording,sweep", "--json", str(tmp_path / "found.json")]) == 0
    found, printed = json.loads((tmp_path / "found.json").read_text()), capsys.readouterr().out
    assert len(found["recording"]["12"]["calls"]) == 3
    assert f"| {sum(found['recording']['12']['calls']) * 1e6:.1f} |" in printed
    slow, fast = (found["sweep"][engine]["whole"] for engine in ("eager", "ostinato"))
    assert f"| the whole sweep | {slow:.3f} | {fast:.3f} | {slow / fast:.2f}x |" in printed


def test_latency_gets_a_row_for_each_engine(main, load, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(
        load("fresh"), "serving", functools.partial(load("latency").measure, small=True)
    )
    assert main(["stream_filter", "--peers", "eager", "--json", str(tmp_path / "found.json")]) == 0
    rows = json.loads((tmp_path / "found.json").read_text())["latency"]["stream_filter"]
    assert list(rows) == ["eager", "plain", "background", "sealed"]
    ratio = rows["sealed"]["worst"] / rows["eager"]["worst"]
    # Twenty whole blocks replay, and two short ones do not.
    assert f"| {ratio:,.2f}x | {20 / 22:.1%} |" in capsys.readouterr().out


def test_a_percentile_is_the_time_of_a_call(load):
    assert load("latency").summary(range(200, 0, -1)) == {"median": 100, "p99": 198, "worst": 200}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stream_filter", "embedding_server"])
def test_onnx_runtime_gives_the_examples_answers(load, name):
    assert load("latency").measure(name, "onnxruntime", small=True)["worst"] > 0


@pytest.mark.slow
@needs_torchscript
def test_a_load_gets_its_row(main, load, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(load("loading"), "MODELS", {"tiny": load("loading").MODELS["tiny MLP"]})
    assert main(["loading", "--quick", "--json", str(tmp_path / "found.json")]) == 0
    row = json.loads((tmp_path / "found.json").read_text())["loading"]["tiny"]
    assert f"| tiny | 0.1 | {row['trace']['seconds']:.2f} |" in capsys.readouterr().out


@pytest.mark.slow
def test_every_workload_replays_with_eagers_answers(load):
    for make in load("workloads").WORKLOADS.values():
        assert load("speed").race(make, ["eager"], rounds=1, seconds=1e-3)["errors"] == {}


def test_a_script_is_run_both_ways_and_gets_a_row(main, load, monkeypatch, tmp_path, capsys):
    script, log = tmp_path / "tiny.py", tmp_path / "log"
    script.write_text(
        "import os, sys\n"
        "print('loss 0.25')\n"
        "cached = os.listdir(os.environ['OSTINATO_CACHE_DIR'])\n"
        f"print('ostinato' in sys.modules, cached, file=open({str(log)!r}, 'a'), flush=True)\n"
    )
    monkeypatch.setattr(load("whole"), "SCRIPTS", {"tiny": script})
    assert main(["scripts", "--json", str(tmp_path / "found.json")]) == 0
    assert log.read_text().splitlines() == ["False []", "True []"]
    found = json.loads((tmp_path / "found.json").read_text())
    assert not found["speed"] and not found["scaling"]
    slow, fast = found["scripts"]["tiny"]["seconds"].values()
    assert f"| tiny | {slow:.1f} | {fast:.1f} | {slow / fast:.2f}x |" in capsys.readouterr().out


def test_a_script_that_fails_gets_no_time(main, load, monkeypatch, tmp_path, capsys):
    (tmp_path / "tiny.py").write_text("raise SystemExit(3)")
    monkeypatch.setattr(load("whole"), "SCRIPTS", {"tiny": tmp_path / "tiny.py"})
    assert main(["tiny"]) == 1
    printed = capsys.readouterr().out
    assert "- Failed: scripts tiny: exit status 3 under eager" in printed
    assert "| tiny |" not in printed


def test_outputs_may_differ_by_rounding_and_drift_later(load):
    check, eager = load("whole").check, "loss  9.999\nloss 0.5\n"
    check(eager, "loss 10.001\nloss 0.7\n")
    for first in ("loss  9.5", "loss -9.999", "loss nan", "cost  9.999", "loss  9.999 1"):
        with pytest.raises(AssertionError, match="and eager 'loss"):
            check(eager, f"{first}\nloss 0.5\n")
    with pytest.raises(AssertionError, match="1 lines, and eager 2"):
        check(eager, "loss  9.999\n")


def test_the_scripts_know_nothing_of_ostinato(load):
    scripts = load("whole").SCRIPTS
    assert len(scripts) >= 4
    assert not scripts.keys() & {*load("workloads").WORKLOADS, *load("workloads").GROUPS}
    assert not any("ostinato" in path.read_text() for path in scripts.values())

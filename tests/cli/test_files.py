"""`inspect`, `export`, `cache` and `doctor`."""

import importlib.util

import pytest
import torch
from torch import nn

import ostinato
from ostinato.cpu import cache


@pytest.fixture
def model(tmp_path):
    model = nn.Linear(4, 2)
    ostinato.trace(model, (torch.randn(3, 4),)).save(tmp_path / "m.ost", {"\x1b[2Jnote": "hello"})
    return model


def test_inspect(cli, model):
    data = cli("inspect", "m.ost", "--json").json
    assert data["elements"] == 10 and data["extra_files"] == {"\x1b[2Jnote": 5}
    assert data["tensors"][0] == {"name": "weight", "role": "parameter", "type": "f32[2, 4]"}
    assert list(data["methods"][0]["inputs"]) == ["input"]
    text = cli("inspect", "m.ost", "--graph").out
    assert "forward(input: f32[" in text and "aten.addmm" in text and "\x1b" not in text


def test_export(cli, model, tmp_path):
    import onnxruntime

    result, x = cli("export", "m.ost", "--onnx", "m.onnx", "--json"), torch.randn(5, 4)
    assert result.json["bytes"] == (tmp_path / "m.onnx").stat().st_size
    (found,) = onnxruntime.InferenceSession("m.onnx").run(None, {"input": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model(x))


def test_export_names_the_missing_extra(cli, model, monkeypatch, tmp_path):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == "onnx" else find(n))
    assert cli("export", "m.ost", "--onnx", "m.onnx").failed_with("pip install onnx")
    assert not (tmp_path / "m.onnx").exists()


def test_wrong_files_get_one_line(cli, model, tmp_path):
    (tmp_path / "text.ost").write_text("hello")
    assert cli("inspect", "absent.ost").failed_with("absent.ost: No such file")
    assert cli("inspect", ".").failed_with("Is a directory")
    assert cli("inspect", "text.ost").failed_with("cannot be loaded")
    assert cli("export", "m.ost", "--onnx", "./m.ost").failed_with("would overwrite")


def test_cache_clear_removes_its_own_entries_and_nothing_else(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("OSTINATO_CACHE_DIR", str(tmp_path))
    (tmp_path / "thesis.txt").write_text("mine")
    cache.write("a kernel", b"code")
    assert cli("cache", "info", "--json").json["entries"] == 1
    assert cli("cache", "clear").out.startswith("Removed 1 entry")
    assert cache.read("a kernel") is None and (tmp_path / "thesis.txt").exists()
    monkeypatch.setenv("OSTINATO_CACHE_DIR", "")
    assert "is off" in cli("cache", "clear").out


def test_doctor(cli):
    result = cli("doctor", "--json")
    assert result.status == 0 and result.json["ok"] and all(result.json["symbols"].values())
    assert result.json["packages"]["torch"].startswith(torch.__version__[:4])


@pytest.mark.parametrize("name", ["OSTINATO_DISABLE", "OSTINATO_ISA"])
def test_doctor_says_why_nothing_replays(cli, monkeypatch, name):
    monkeypatch.setenv(name, "1")
    result = cli("doctor")
    assert result.status == 1 and name in result.out.partition("FAILED")[2]


def test_help_and_version(cli):
    assert "doctor" in cli("--help").out and "TARGET" in cli("bench", "--help").out
    assert cli("--version").out.startswith("ostinato 0.")

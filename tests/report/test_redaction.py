"""A page holds no absolute path, no value of the environment and no text that a call handled."""

import os
import runpy
import types
import warnings
from collections import OrderedDict

import pytest
import torch
from support.pages import warmed
from torch import nn

import ostinato
from ostinato.replay.misses import show_value
from ostinato.report.redaction import Redactor

SCRIPT = '''
import os
import torch
PASSWORD = "swordfish1"
PROMPT = """first swordfish2
swordfish3 goes on"""
def step(x, config, log, default="swordfish4"):  # data are in /srv/swordfish5/train
    log.append(config["token"] + PROMPT + PASSWORD + default)
    y = x * float(os.environ.get("GAIN", "2")) * len("/swordfish6")
    return y * config["scale"] + sum(value for value in config["table"].values())
'''


def shared_text(explanation):
    texts = []
    explanation._repr_pretty_(types.SimpleNamespace(text=texts.append), False)
    return explanation.html() + texts[0]


def test_guards_effects_misses_and_source(tmp_path, monkeypatch):
    monkeypatch.setenv("SWORDFISH7", "swordfish8")
    (tmp_path / "script.py").write_text(SCRIPT)
    step, x = ostinato.jit(runpy.run_path(str(tmp_path / "script.py"))["step"]), torch.ones(3)
    for token in ["swordfish9"] * 5 + ['it\'s "swordfish" ' * 9]:
        step(x, {"token": token, "scale": 2, "table": {"swordfish0": x, b"swordfish": 1}}, [])
    assert step.stats.replays
    text = shared_text(step.explain())
    assert "swordfish" not in text.lower()
    for path in (tmp_path, os.path.dirname(torch.__file__), os.path.dirname(ostinato.__file__)):
        assert str(path) not in text
    for kept in ("script.py", "GAIN", "config['scale']", "was \\u003ctext>, is now \\u003ctext>"):
        assert kept in text


@pytest.mark.parametrize("value", ["908172", "0.7312"])
def test_a_number_read_from_the_environment(value, monkeypatch):
    monkeypatch.setenv("GAIN", value)
    wrapper = warmed(lambda x: x * float(os.environ["GAIN"]), torch.ones(3))
    text = shared_text(wrapper.explain())
    assert "aten.mul" in text and f", {value}" not in text


def test_labels_differences_and_arguments_that_miss():
    def scaled(x, word):
        return x * len(word)

    wrapper, x, secret = ostinato.jit(scaled), torch.ones(3), "sword" + "fish"
    for word in [secret] * 4 + [f"{secret}), and it's {secret * 9}"] * 4:
        wrapper(x, word)
    traced = ostinato.trace(scaled, (x, secret))
    traced(x, secret)
    for explanation in (wrapper.explain(x, secret * 2), traced.explain(x, secret * 2)):
        text = shared_text(explanation)
        assert "There are no times" in text and "Recording 1" in text and secret not in text


def test_a_refusal_names_no_key():
    def pull(x, sources):
        return x + sum(next(source) for source in sources.values())

    with warnings.catch_warnings(action="ignore"):
        wrapper = warmed(pull, torch.ones(3), {"sword" + "fish": iter(range(99))})
    assert "swordfish" in wrapper.explain()
    assert "swordfish" not in shared_text(wrapper.explain())


def test_parameters_keep_their_names():
    with torch.no_grad():
        wrapper = warmed(nn.Sequential(OrderedDict(head=nn.Linear(3, 3))), torch.ones(3))
    inputs = wrapper.explain().html().partition('"nodes"')[2].partition('"guards"')[0]
    assert "head" in inputs and "weight" in inputs


@pytest.mark.parametrize("padding", range(0, 30, 3))
@pytest.mark.parametrize("odd", ["'", '"', "'\"", "\\", "\n", "', \"", "\\'\" "])
def test_a_string_is_hidden_however_it_is_quoted_and_cut(odd, padding):
    for text in (f"Z{'Z' * padding}{odd}{'Z' * 11}", f"{'Z' * 40}{odd}{'Z' * (padding // 2)}"):
        message = f"torch's x was {show_value(text)}, is now {show_value(text.encode())}"
        found = Redactor((), ()).message(message)
        assert found.startswith("torch's x was <text>") and "Z" not in found

"""Regions and the lines between them: in words, in `explain()`, and in the page's data."""

import json
import re

import pytest
import torch
from support.pages import in_regions

import ostinato
from ostinato.diagnostics import Refusal, Source
from ostinato.record.state.obstacles import MOVE_IT
from ostinato.report.region_text import describe
from ostinato.report.regions import PythonLine, RegionSummary, Split, as_data

PRINTS = Refusal("it calls print(), which a replay would not", advice=MOVE_IT)


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "train.py"
    path.write_text("x = draw()\nloss = f(x)\nloss.backward()\nprint('\x1b[2J')\nn += 1\n")
    return str(path)


def test_the_report_says_what_each_line_costs_why_and_what_to_try(file):
    draws = Refusal("what it reads differs at every call (n was 1, is now 2)", advice="Fix it.")
    region = RegionSummary("main", Source(file, 2), 3, 20, 980, 20, None)
    lines = (
        PythonLine(Source(torch.__file__, 10**6), 1000, 0, 25, PRINTS),
        PythonLine(Source(file, 1), 1000, 0, 12, draws),
        PythonLine(Source(file, 4), 1000, 0, 3, PRINTS),
        PythonLine(Source(file, 4), 1000, 0, 3, None),
        PythonLine(Source(file, 5), 10, 0, 1, None),
    )
    assert describe("train.py", as_data(Split((region,), lines)), 5) == [
        "train.py replayed about 98% of the operators in its hot code, in 1 region.",
        "  train.py:2-3  main   20 operators, replayed in 980 of 1,000 runs",
        "These lines stay Python. Their shares of the hot code's time are rough estimates:",
        "   12%  train.py:1           x = draw()        what it reads differs at every call",
        "        n was 1, is now 2",
        "        Fix it.",
        "    6%  train.py:4           print('\\x1b[2J')  calls print()",
        "        Run it less often, or do its work before the loop.",
        "   25%  __init__.py:1000000                    calls print()",
        "        A library's lines cost less if each run does more, as with larger batches.",
    ]


def test_a_line_that_is_busy_outside_torch_is_not_told_to_use_tensors(file):
    array = Refusal("it works on a NumPy array", advice="Keep that data in tensors.")
    assert PythonLine(Source(file, 1), 1000, 0, 8, array).advice == array.advice
    assert "outside torch" in PythonLine(Source(file, 1), 1000, 0, 200, array).advice


@pytest.mark.parametrize(
    ("operators", "has_region", "words"),
    [
        (0, False, "none of its tensor work was hot"),
        (2, False, "none of its hot code could be made a region"),
        (2, True, "no region has repeated often enough"),
    ],
)
def test_it_says_why_nothing_was_replayed(file, operators, has_region, words):
    regions = (RegionSummary("main", Source(file, 2), 3, 20, 0, 50, None),) * has_region
    split = Split(regions, (PythonLine(Source(file, 1), 50, operators, 5, None),))
    assert words in describe("It", as_data(split), 5)[0]


@pytest.fixture(scope="module")
def wrapper():
    return in_regions()


def test_explain_shows_each_region_with_its_source(wrapper):
    text = wrapper.explain()
    assert re.search(r"\| y = \(x @ x\).tanh\(\) \* len\(word\)\n +\d+ \| y = y.softmax", text)
    assert re.search(r"\d+%  pages.py:\d+  print\(end=\"\"\) +calls print\(\)", text)


def test_the_page_has_regions_beside_the_source_and_hides_their_strings(wrapper):
    html = wrapper.explain().html()
    data = json.loads(re.search(r'type="application/json">(.*?)</script>', html)[1])
    source = {at: text.strip() for file in data["files"] for _, text, at in file["lines"]}
    first = max(data["regions"], key=lambda region: len(region["lines"]))
    assert [source[at][:7] for at in first["lines"]] == ["y = (x ", "y = y.s"]
    guards = [text for text, _ in data["compiled"][first["recording"]]["guards"]]
    assert {"x is a Tensor f32[4, 4]", "word == <text>"} <= set(guards)
    assert 'print(end="")' in [source[line["line"]] for line in data["lines"]]
    assert "hunter2" not in html and "unguarded" not in html and __file__[:8] not in html


SETTINGS = {"scale": "a"}


def test_a_region_s_variables_go_by_their_names():
    @ostinato.jit
    def scaled(x, word):
        print(end="")
        return x.sin().cos() * len(word + SETTINGS["scale"])

    misses = []
    with pytest.warns(ostinato.EagerWarning):
        for word, SETTINGS["scale"] in [*["aa"] * 12, "ba", "ab"]:
            scaled(torch.ones(2), word)
            misses += re.findall("last guard missed: (.*)", scaled.explain())
    assert misses[-2:] == ["word was 'a', is now 'b'", "SETTINGS['scale'] was 'a', is now 'b'"]

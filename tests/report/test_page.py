"""What the page holds. `test_page_in_browser.py` checks how it behaves."""

import copy
import itertools
import json
import pickle
import re
from html.parser import HTMLParser

import pytest
import torch
from support import hot_spots, no_gpu
from support.pages import HOSTILE, hostile_function, warmed
from torch import nn

import ostinato


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], {}
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        if self.tags:
            self.texts.setdefault(self.tags[-1][1].get("id"), text)


def data_of(explanation):
    return json.loads(Parsed(explanation.html()).texts["data"])


def source_of(data):
    lines = (line for file in data["files"] for line in file["lines"])
    return {index: text.strip() for _, text, index in lines if index is not None}


def layer(x, w):
    y = x @ w
    z = y.softmax(1)
    return z @ y


ARGS = torch.randn(8, 8), torch.randn(8, 8)


@pytest.fixture(scope="module")
def wrapper():
    return warmed(layer, *ARGS)


def test_nodes_and_kernels_name_their_lines(wrapper):
    data = data_of(wrapper.explain(*ARGS))
    source, (recording,) = source_of(data), data["compiled"]
    found = [source[line] for text, line in recording["nodes"] if "aten.mm" in text]
    assert found == ["y = x @ w", "return z @ y"]
    steps = recording["executables"][0]["steps"]
    assert {source[line] for step in steps for line in step["lines"]} >= {*found}
    assert all(step["seconds"] > 0 for step in steps)
    assert ["x is a Tensor f32[8, 8]", None] in recording["guards"]


def test_blocks_that_are_alive_together_do_not_overlap(wrapper):
    blocks = data_of(wrapper.explain())["compiled"][0]["executables"][0]["blocks"]
    assert len(blocks) >= 2
    for (a, a_size, a_first, a_last), (b, b_size, b_first, b_last) in itertools.combinations(
        blocks, 2
    ):
        assert a + a_size <= b or b + b_size <= a or a_last < b_first or b_last < a_first


def test_without_arguments_there_are_no_times(wrapper):
    (recording,) = data_of(wrapper.explain())["compiled"]
    assert "give explain() the arguments" in recording["note"]
    assert {step["seconds"] for step in recording["executables"][0]["steps"]} == {0}


def test_only_lines_near_those_that_ran_are_in_it(wrapper):
    assert "class Parsed" not in wrapper.explain().html()


def test_the_explanation_is_a_string(wrapper):
    explanation = wrapper.explain()
    assert isinstance(explanation, str) and explanation.startswith(
        "`layer` replayed 2 of its 5 calls"
    )
    for twin in (copy.deepcopy(explanation), pickle.loads(pickle.dumps(explanation))):
        assert type(twin) is str and twin == explanation


def test_a_notebook_gets_the_page_in_a_sandbox(wrapper):
    explanation = wrapper.explain()
    ((tag, attributes),) = Parsed(explanation._repr_html_()).tags
    assert (tag, attributes["sandbox"]) == ("iframe", "allow-scripts")
    assert attributes["srcdoc"] == explanation.html()


def test_user_text_adds_no_markup_and_nothing_is_fetched(wrapper, tmp_path):
    explanation = warmed(hostile_function(tmp_path), torch.ones(3), HOSTILE).explain()
    tags = Parsed(explanation.html()).tags
    assert tags == Parsed(wrapper.explain().html()).tags
    assert not any({"src", "href"} & attributes.keys() for _, attributes in tags)
    assert data_of(explanation)["name"] == HOSTILE


def test_making_the_page_of_a_training_step_changes_nothing():
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    explanation = warmed(step, ARGS[0]).explain(ARGS[0])
    before = model[0].weight.clone(), torch.get_rng_state()
    assert not data_of(explanation)["compiled"][0]["note"]
    assert all(map(torch.equal, before, (model[0].weight, torch.get_rng_state())))


def test_symbolic_sizes_backwards_and_misses():
    model = ostinato.jit(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    for batch in (2, 2, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9):
        model(torch.randn(batch, 4)).sum().backward()
    compiles = model.stats.compiles
    data = data_of(model.explain(torch.randn(9, 4)))
    forward, backward = data["compiled"][data["opened"]]["executables"]
    assert (forward["title"], backward["title"]) == ("forward", "backward 1")
    assert any("9x4" in step["name"] and step["seconds"] for step in forward["steps"])
    assert any(miss["why"].startswith("input was a Tensor f32[") for miss in data["misses"])
    assert model.stats.compiles == compiles


def test_arguments_that_leave_the_recorded_path():
    def branch(x):
        return x * 2 if x.sum() > 0 else x

    (recording,) = data_of(warmed(branch, torch.ones(3)).explain(-torch.ones(3)))["compiled"]
    assert "leave the recorded path" in recording["note"]


def test_a_program_for_a_gpu_is_described_and_not_timed(monkeypatch):
    no_gpu.through_double(monkeypatch)
    x = torch.ones(8)
    (recording,) = data_of(warmed(lambda x: x.sin() + 1, x).explain(x))["compiled"]
    assert "torch.profiler" in recording["note"] and recording["executables"][0]["text"]


@pytest.mark.parametrize("program", ["convolutions", "exponentials", "recurrent", "training"])
def test_the_page_and_the_profile_give_the_same_times(monkeypatch, program):
    hot_spots.supply_times(monkeypatch)
    wrapper, args = getattr(hot_spots, program)()
    data, profile = data_of(wrapper.explain(*args)), wrapper.profile(*args)
    source, (recording,) = source_of(data), data["compiled"]
    assert [(source[x["line"]], x["seconds"], x["backward"]) for x in recording["times"]] == [
        (line.source.text, line.seconds, line.backward) for line in profile.lines
    ]
    assert [(x["name"], len(x["steps"]), x["seconds"]) for x in recording["kernels"]] == [
        (row.name, row.calls, row.seconds) for row in profile.rows
    ]


def test_steps_of_one_kernel_have_their_own_times(monkeypatch):
    hot_spots.supply_times(monkeypatch)
    x = torch.eye(3)
    twice = warmed(lambda x: torch.linalg.matrix_exp(torch.linalg.matrix_exp(x)), x)
    (recording,) = data_of(twice.explain(x))["compiled"]
    assert [step["seconds"] for step in recording["executables"][0]["steps"]] == [10.8e-3, 0.6e-3]


def test_the_side_that_the_arguments_take_is_timed_and_opened():
    wrapper, (x,) = hot_spots.both_sides()
    for side, given in enumerate([x, -x]):
        data = data_of(wrapper.explain(given))
        timed, other = data["compiled"][side], data["compiled"][1 - side]
        assert data["opened"] == side and timed["seconds"] > 0 and not timed["note"]
        assert f"go to recording {side + 1}" in other["note"] and not other["seconds"]
        assert timed["apart"][0]["source"]["text"] == "if x.sum() > 0:"


def test_the_page_and_the_text_agree_on_the_verdict_the_recordings_and_sizes():
    wrapper, args = hot_spots.unshared_sizes()
    text = wrapper.explain(*args)
    data = data_of(text)
    titles = [recording["title"] for recording in data["compiled"]]
    assert titles == re.findall(r"^(Recording \d.*)\.$", text, re.MULTILINE)
    assert titles[0].startswith("Recording 1 (x: f32[2, 4])") and len(titles) > 1
    assert text.startswith(data["verdict"]) and data["size_obstacle"]["why"] in text
    assert data["misses"][0]["source"]["file"] == "hot_spots.py"


def test_arguments_that_were_given_are_not_asked_for(wrapper):
    with torch.no_grad():
        (recording,) = data_of(wrapper.explain(*ARGS))["compiled"]
    assert "grad" in recording["note"] and "give explain()" not in recording["note"]
    traced = ostinato.trace(layer, ARGS)
    traced(*ARGS)
    (recording,) = data_of(traced.explain(ARGS[0]))["compiled"]
    assert recording["note"].startswith("There are no times")


def test_a_function_without_arguments_is_not_asked_for_any():
    wrapper = warmed(lambda: ARGS[0].sin())
    assert data_of(wrapper.explain())["compiled"][0]["seconds"] > 0
    with torch.no_grad():
        assert "grad" in data_of(wrapper.explain())["compiled"][0]["note"]


def test_a_refused_function_is_promised_no_compile():
    wrapper, args = hot_spots.refused()
    data = data_of(wrapper.explain(*args))
    assert "runs eagerly" in data["verdict"] and "agree" not in data["verdict"]
    assert data["refusals"][0]["source"]["file"] == "hot_spots.py"
    with pytest.raises(ostinato.ReplayError, match="calls print") as raised:
        wrapper.profile(*args)
    assert "Call it" not in str(raised.value)


def test_a_loaded_trace_shows_the_lines_that_its_archive_holds(tmp_path):
    x, w = (each.clone().requires_grad_() for each in ARGS)
    ostinato.save(ostinato.trace(layer, (x, w)), tmp_path / "layer.ost", source=True)
    loaded = ostinato.load(tmp_path / "layer.ost")
    for _ in range(5):
        loaded(x, w).sum().backward()
    data = data_of(loaded.explain(x, w))
    source, times = source_of(data), data["compiled"][0]["times"]
    assert sorted(source[each["line"]] for each in times) == sorted(
        ["y = x @ w", "z = y.softmax(1)", "return z @ y"]
    )
    assert all(0 < each["backward"] < each["seconds"] for each in times)


def test_a_sealed_function_is_promised_no_compile():
    wrapper = ostinato.jit(lambda x: x.cos())
    wrapper(ARGS[0])
    ostinato.seal(wrapper)
    verdict = data_of(wrapper.explain(ARGS[0]))["verdict"]
    assert "sealed" in verdict and "agree" not in verdict
    with pytest.raises(ostinato.ReplayError, match="sealed") as raised:
        wrapper.profile(ARGS[0])
    assert "Call it" not in str(raised.value)

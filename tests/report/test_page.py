"""What the page holds. `test_page_in_browser.py` checks how it behaves."""

import copy
import itertools
import json
import pickle
from html.parser import HTMLParser

import pytest
import torch
from support import no_gpu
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
    assert {step["seconds"] for step in recording["executables"][0]["steps"]} == {None}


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
    forward, backward = data["compiled"][0]["executables"]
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

"""An operator of a backward pass has the line that it differentiates as its source."""

import pickle

import pytest
import torch
from support.pages import warmed
from torch.utils.checkpoint import checkpoint

import ostinato
from ostinato.diagnostics import Source
from ostinato.ir.graph import Graph
from ostinato.ir.parser import Quoted
from ostinato.replay import cache

WAVE, CURVE = "hidden = x.sin()", "return hidden.atan().sum()"


def forward(x):
    hidden = x.sin()
    return hidden.atan().sum()


def leaf(*sizes):
    return torch.linspace(0, 1, 6 * (sizes or [1])[0]).reshape(-1, 3).requires_grad_()


def lines_of(nodes, name):
    """Return the text of each source of the operator `name`, and whether it is a backward's."""
    named = (node for node in nodes if str(node.op).split(".")[:2] == ["aten", name])
    return {(node.source.text, node.source.backward) for node in named}


def nodes_of(wrapper):
    return wrapper._cache.entries[0].recording.graph.nodes


@pytest.fixture
def caches(monkeypatch):
    made = []
    monkeypatch.setattr(cache, "observers", [made.append])
    return made


def by_backward(x):
    x.grad = None
    forward(x).backward()


def by_grad(x):
    return torch.autograd.grad(forward(x), x)


def by_func(x):
    return torch.func.grad(forward)(x.detach())


def by_rows(x):
    return torch.func.vmap(torch.func.grad(forward))(x.detach())


def by_checkpoint(x):
    return torch.autograd.grad(checkpoint(forward, x, use_reentrant=False), x)


@pytest.mark.parametrize("step", [by_backward, by_grad, by_func, by_rows, by_checkpoint])
def test_a_backward_inside_the_call(step):
    nodes = nodes_of(warmed(step, leaf()))
    assert lines_of(nodes, "sin") == {(WAVE, False)}
    assert lines_of(nodes, "cos") == {(WAVE, True)}
    assert lines_of(nodes, "div") == {(CURVE, True)}


def test_a_second_derivative_belongs_to_the_same_line():
    def step(x):
        (slope,) = torch.autograd.grad(forward(x), x, create_graph=True)
        return torch.autograd.grad(slope.exp().sum(), x)

    nodes = nodes_of(warmed(step, leaf()))
    assert lines_of(nodes, "sin") == {(WAVE, False), (WAVE, True)}


def test_adding_to_a_gradient_belongs_to_the_line_that_gave_it():
    def step(x):
        forward(x).backward()

    assert lines_of(nodes_of(warmed(step, leaf())), "add_") == {(WAVE, True)}


def test_a_write_through_a_view():
    def step(x):
        y = x.clone()
        y[0].sin_()
        return torch.autograd.grad(y.atan().sum(), x)

    assert lines_of(nodes_of(warmed(step, leaf())), "cos") == {("y[0].sin_()", True)}


class Wave(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cosh()


def test_a_custom_backward_and_a_hook_keep_their_own_lines():
    def step(x):
        y = Wave.apply(x)
        y.register_hook(lambda grad: grad.neg())
        return torch.autograd.grad(forward(y), x)

    nodes = nodes_of(warmed(step, leaf()))
    assert lines_of(nodes, "cosh") == {("return grad * ctx.saved_tensors[0].cosh()", False)}
    assert lines_of(nodes, "neg") == {("y.register_hook(lambda grad: grad.neg())", False)}
    assert lines_of(nodes, "cos") == {(WAVE, True)}


@pytest.mark.parametrize("kind", ["jit", "sizes", "trace"])
def test_a_backward_outside_the_call(kind, caches):
    f = ostinato.trace(forward, (leaf(),)) if kind == "trace" else ostinato.jit(forward)
    for call in range(6):
        f(leaf(call + 1 if kind == "sizes" else 1)).backward()
    steps = caches[-1].entries[0].executables[1].plan.steps
    assert all(step.sources for step in steps)
    found = {(source.text, source.backward) for step in steps for source in step.sources}
    assert found == {(WAVE, True), (CURVE, True)}


def test_a_backward_inside_a_region():
    def step(x):
        print(end="")
        x.grad = None
        forward(x).backward()

    f, x = ostinato.jit(step), leaf()
    with pytest.warns(ostinato.EagerWarning):
        for _ in range(16):
            f(x)
    [region] = f._cache.frontend.region_caches()
    assert f.stats.region_replays
    assert lines_of(region.entries[0].recording.graph.nodes, "cos") == {(WAVE, True)}


def test_symbolic_sizes():
    f = ostinato.jit(by_grad)
    for rows in range(1, 8):
        f(leaf(rows))
    assert f._cache.entries[0].recording.sizer
    assert lines_of(nodes_of(f), "cos") == {(WAVE, True)}


def test_a_cached_plan_has_the_lines_of_the_function_that_asks():
    def other(x):
        y = x.sin()
        loss = y.atan().sum()
        return torch.autograd.grad(loss, x)

    warmed(by_grad, leaf())
    f = warmed(other, leaf())
    sources = {source for row in f.profile(leaf()).rows for source in row.sources}
    assert f._cache.entries[0].executables[0].was_cached
    assert {s.text for s in sources if s.backward} == {"y = x.sin()", "loss = y.atan().sum()"}


def test_the_mark_survives_text_and_archives(tmp_path, caches):
    def slope(x):
        return torch.func.grad(forward)(x)

    x = leaf().detach()
    ostinato.trace(slope, (x,), dynamic=False).save(tmp_path / "slope.ost")
    loaded = ostinato.load(tmp_path / "slope.ost")
    loaded(x)
    assert lines_of(caches[-1].entries[0].recording.graph.nodes, "cos") == {("", True)}
    graph = warmed(by_grad, leaf())._cache.entries[0].recording.graph
    assert f"# backward of test_origins.py:{forward.__code__.co_firstlineno + 1}  " in str(graph)
    assert lines_of(Graph.parse(str(graph)).nodes, "cos") == {(WAVE, True)}


def test_pickles_of_today_and_of_earlier_releases():
    source = Quoted("a.py", 3, "y = x", backward=True)
    assert pickle.loads(pickle.dumps(source)) == source
    old = b"\x80\x02c%s\n)\x81](X\x04\x00\x00\x00a.pyK\x03%seb."
    assert pickle.loads(old % (b"ostinato.diagnostics\nSource", b"")) == Source("a.py", 3)
    quoted = pickle.loads(old % (b"ostinato.ir.parser\nQuoted", b"X\x01\x00\x00\x00y"))
    assert quoted == Quoted("a.py", 3, "y")


def test_a_backward_that_cannot_be_recorded_names_its_line():
    def f(x):
        y = torch.igamma(x, x + 1)
        return y.sum()

    with pytest.warns(ostinato.EagerWarning, match=r"backward of .*y = torch\.igamma"):
        warmed(f, leaf())

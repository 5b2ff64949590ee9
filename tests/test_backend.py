"""`torch.compile(..., backend="ostinato")` against eager."""

import copy
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import ostinato
from ostinato import backend
from ostinato.backend import direct, sizes
from ostinato.diagnostics import EagerWarning, Unsupported
from ostinato.record import tape
from ostinato.replay import cache, policy

pytestmark = pytest.mark.filterwarnings("error::ostinato.diagnostics.EagerWarning")


@pytest.fixture
def compiled(monkeypatch):
    """The cache of each graph that the backend is given, in order."""
    made = []
    monkeypatch.setattr(cache, "observers", [made.append])
    # Dynamo turns this off for the whole process.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    yield made
    torch.compiler.reset()


def jit(fn, **options):
    return torch.compile(fn, backend="ostinato", **options)


@pytest.mark.slow
def test_it_needs_no_import():
    program = (
        "import sys, torch\n"
        "f = torch.compile(lambda x: x * 2, backend='ostinato')\n"
        "assert f(torch.ones(1)) == f(torch.ones(1)) == 2 and 'ostinato.backend' in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_training_replays_forward_and_backward_with_eagers_draws(compiled):
    ours = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 2))
    theirs, found = copy.deepcopy(ours), []
    for model, forward in ((ours, jit(ours, fullgraph=True)), (theirs, theirs)):
        torch.manual_seed(0)
        losses = [forward(torch.randn(6, 4)).square().mean() for _ in range(3)]
        for loss in losses:  # Each call keeps its own activations.
            loss.backward()
        grads = [p.grad for p in model.parameters()]
        found.append((losses, grads, model.state_dict(), torch.get_rng_state()))
    assert_close(*found)
    assert [(graph.replays, graph.stats.compiles) for graph in compiled] == [(2, 1), (2, 1)]


def test_one_compile_serves_every_dynamic_size(compiled):
    def fn(x, first):
        return (x[first:].reshape(-1) * x.shape[0]).sin().sum() / x.numel()

    f = jit(fn, dynamic=True, fullgraph=True)
    for rows, first in ((6, 2), (7, 3), (9, 2), (30, 11)):
        x = torch.randn(rows, 5, requires_grad=True)
        assert_close(*((y, torch.autograd.grad(y, x)) for y in (f(x, first), fn(x, first))))
    assert [graph.replays for graph in compiled] == [3, 3]
    assert [graph.stats.compiles for graph in compiled] == [1, 1]


def test_without_symbolic_sizes_sizes_that_recur_get_their_own_up_to_a_limit(compiled, monkeypatch):
    def refuse(*_):
        raise Unsupported("it cannot be rehearsed")

    monkeypatch.setattr(sizes, "_generalised", refuse)
    monkeypatch.setattr(policy, "BACKEND", replace(policy.BACKEND, max_compiles=2))
    f = jit(lambda x: x + x.shape[0], dynamic=True)
    assert [f(torch.ones(n))[0] for n in (2, 3, 4)] == [3, 4, 5]
    with pytest.warns(EagerWarning, match="limit of 2 compiled"):
        assert [f(torch.ones(n))[0] for n in (3, 2, 3, 4, 4)] == [4, 3, 4, 5, 5]
    assert (compiled[0].replays, compiled[0].stats.compiles) == (2, 2)


def test_a_graph_whose_values_keep_changing_gives_up_and_says_so(compiled, monkeypatch):
    monkeypatch.setattr(policy, "BACKEND", replace(policy.BACKEND, max_exits=2))
    f = jit(lambda x: x[x > 0] * 2, fullgraph=True)
    with pytest.warns(EagerWarning, match="keep changing"):
        assert [len(f(torch.arange(5.0) - n)) for n in range(4)] == [4, 3, 2, 1]


def test_python_effects_happen_at_every_call(compiled, capsys):
    def fn(x):
        y = x * 2
        print("half way")
        return y + 1

    f = jit(fn)
    assert [f(torch.tensor(n)).item() for n in range(3)] == [1, 3, 5]
    assert capsys.readouterr().out == "half way\n" * 3
    assert [graph.replays for graph in compiled] == [2, 2]


def test_plain_graphs_are_called_directly_and_differentiate_as_eager(compiled):
    def fn(x, w, unused):
        y = (x @ w).tanh()
        return y.T * 2, y.argmax(1), y.view(-1).sum() + unused.detach().sum()

    x, w = torch.randn(3, 4), torch.randn(4, 5, requires_grad=True)
    f, weights = jit(fn), torch.randn(5, 6)[:, ::2]
    for _ in range(3):
        found, expected = f(x, w, x + 1), fn(x, w, x + 1)
        assert type(found[0].grad_fn)._forward_cls.__module__ == direct.__name__
        assert [each.requires_grad for each in found] == [True, False, True]
        for at, gradient in ((0, weights), (0, weights[:1].expand(5, 3)), (2, None)):
            ours, theirs = (
                torch.autograd.grad(each[at], w, gradient, retain_graph=True)
                for each in (found, expected)
            )
            torch.testing.assert_close((found, ours), (expected, theirs))


def test_a_plain_graph_keeps_autograds_errors(compiled):
    x, w = torch.randn(3), torch.randn(3, requires_grad=True)
    f = jit(lambda x, w: (x * w).sin().sum())
    for _ in range(3):
        (gradient,) = torch.autograd.grad(f(x, w), w, create_graph=True)
        torch.testing.assert_close(gradient, (x * w).cos() * x)
        with pytest.raises(RuntimeError, match="double backward"):
            gradient.sum().backward()
        loss = f(x, w)
        x.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_write_to_memory_that_was_saved_as_a_view_is_noticed(compiled, dynamic):
    def fn(x, w):
        return (x @ w).exp()

    f, w = jit(fn, dynamic=dynamic), torch.randn(4, 5, requires_grad=True)
    for _ in range(3):
        x = torch.randn(4, 4)[1:]
        assert_close(*(torch.autograd.grad(each(x, w).sum(), w) for each in (f, fn)))
        for writes_input in (False, True):
            y = f(x, w)
            (x if writes_input else y).mul_(0.5)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                y.sum().backward()
    assert all(graph.replays for graph in compiled)


def test_results_that_alias_an_input_still_do(compiled):
    for fn in (lambda x: (x[1:].T, x.detach()), lambda x: (x[1:].T, x + 1)):
        f = jit(fn)
        for _ in range(3):
            x = torch.randn(3, 2)
            found = f(x)
            torch.testing.assert_close(found, fn(x))
            assert found[0]._base is x


def test_one_tensor_as_two_gradients_does_not_tie_them(compiled):
    f = jit(lambda x: (x.sin(), x.cos()))
    x, g, h = torch.randn(3, requires_grad=True), torch.randn(3), torch.randn(3)
    for first, second in ((g, g), (g, h)):
        (found,) = torch.autograd.grad(f(x), x, (first, second))
        assert_close(found, first * x.cos() - second * x.sin())
    assert compiled[1].replays == 1


def test_a_written_input_changes_once_even_when_it_comes_to_overlap_another(compiled):
    def fn(x, y):
        return x.add_(y).sum()

    f, x = jit(fn), torch.zeros(4)
    assert [f(x, torch.ones(4)).item() for _ in range(2)] == [4, 8] and compiled[0].replays == 1
    both = torch.arange(5.0)
    with pytest.warns(EagerWarning, match="overlaps another"):
        f(both[1:], both[:-1])
    assert both.tolist() == [0, 1, 3, 5, 7]


def test_a_bad_index_raises_eagers_error_and_changes_nothing(compiled):
    def fn(count, table, index):
        count.add_(1)
        return table[index]

    f, count, table = jit(fn), torch.zeros(()), torch.arange(3.0)
    assert [f(count, table, torch.tensor([n])).item() for n in (1, 2)] == [1, 2]
    with pytest.raises(IndexError, match="out of bounds"):
        f(count, table, torch.tensor([3]))
    assert count == 2 and compiled[0].replays == 1


def test_philox_agrees_between_calls_forward_and_backward(compiled):
    f = jit(lambda x: nn.functional.dropout(x, 0.5), options={"rng": "philox"})
    x, runs = torch.ones(256, requires_grad=True), []
    for seed in (0, 0, 1):  # The first call is the recording.
        torch.manual_seed(seed)
        runs.append(f(x))
        assert_close(torch.autograd.grad(runs[-1].sum(), x)[0], runs[-1])
    assert torch.equal(runs[0], runs[1]) and not torch.equal(runs[1], runs[2])
    (entry,) = compiled[0].entries
    assert "philox_rand" in str(entry.recording.graph) and compiled[0].replays == 2


def test_an_explicit_philox_state_gives_what_jit_gives(compiled):
    states = ostinato.Philox(7), ostinato.Philox(7)

    def fn(x):
        return x + torch.rand_like(x)

    f, g = jit(fn, options={"rng": states[0]}), ostinato.jit(fn, rng=states[1])
    for _ in range(3):
        assert_close(f(torch.zeros(5)), g(torch.zeros(5)))
    assert states[0].offset == states[1].offset == 24


def test_a_higher_order_operator_runs_eagerly_and_names_its_line(compiled):
    def fn(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    x = torch.ones(2)
    with pytest.warns(EagerWarning, match=r"`fn` eagerly: .* cond\.\n.*return torch\.cond"):
        assert_close(jit(fn)(x), x.sin())


def test_a_refusal_while_recording_names_the_users_line(compiled, monkeypatch):
    def fn(x):
        y = x.sin()
        return y.cos()

    monkeypatch.setattr(tape, "MAX_OPERATORS", 1)
    with pytest.warns(EagerWarning, match=r"more than 1 operators\.\n.*return y\.cos"):
        assert_close(jit(fn)(torch.ones(2)), fn(torch.ones(2)))


def test_a_backward_has_the_lines_that_it_differentiates(compiled):
    def f(x):
        y = x.sin()
        return y.atan().sum()

    jit(f)(torch.ones(3, requires_grad=True)).backward()
    nodes = [node for each in compiled for node in each.entries[0].recording.graph.nodes]
    lines = {str(node.op): (node.source.text, node.source.backward) for node in nodes}
    assert lines["aten.cos.default"] == ("y = x.sin()", True)
    assert lines["aten.sin.default"] == ("y = x.sin()", False)


def test_a_module_of_torchs_is_reported_at_the_line_that_calls_it(compiled):
    jit(nn.Linear(2, 2))(torch.ones(2))
    assert (compiled[0].stats.name, compiled[0].stats.source.file) == ("forward", __file__)


def test_a_dynamic_graph_may_begin_at_a_size_of_one(compiled):
    f = jit(lambda x, step: x * step)
    assert [f(torch.ones(3), step)[0] for step in (0, 1, 2, 3, 1)] == [0, 1, 2, 3, 1]
    g = jit(lambda x: x[:, 1:].sin(), dynamic=True)
    for n in (4, 5, 4):
        assert_close(g(x := torch.randn(n, 1).T), x[:, 1:].sin())


@pytest.mark.parametrize("first", [0, 1])
def test_a_graph_that_began_at_zero_or_one_serves_later_sizes(compiled, first):
    def fn(x, n):
        return x[n:] * 2 + n

    f, x = jit(fn, dynamic=True), torch.randn(20)
    for n in range(first, 12):
        assert_close(f(x, n), fn(x, n))
    assert sum(graph.replays for graph in compiled) >= 7


def test_calls_that_raise_do_not_keep_a_graph_from_compiling(compiled):
    f, table = jit(lambda table, index: table[index]), torch.arange(3.0)
    for _ in range(20):
        with pytest.raises(IndexError):
            f(table, torch.tensor([3]))
    assert [f(table, torch.tensor([n])).item() for n in (1, 2)] == [1, 2]
    assert compiled[0].replays == 1


def test_verify_takes_an_integer_of_any_size(compiled, monkeypatch):
    monkeypatch.setenv("OSTINATO_VERIFY", "1")
    f, x = jit(lambda x, n: x + n, dynamic=True), torch.zeros(2, dtype=torch.int64)
    assert [f(x, n)[0] for n in (5, 6, 2**53 + 1)] == [5, 6, 2**53 + 1]
    assert compiled[0].replays == 2


def test_a_dispatch_mode_sees_the_backward(compiled):
    f = jit(lambda x: (x @ x).sum())
    x = torch.ones(2, 2, requires_grad=True)
    f(x).backward()
    loss = f(x)
    with FlopCounterMode(display=False) as counter:
        loss.backward()
    assert counter.get_total_flops() == 32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "max-autotune"}, "has no modes"),
        ({"options": {"freezing": True}}, "no option 'freezing'"),
        ({"options": {"rng": "mersenne"}}, "rng must be"),
    ],
)
def test_unknown_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        backend.compile_fx(torch.fx.symbolic_trace(lambda x: x), [torch.ones(1)], **options)

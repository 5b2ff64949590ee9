"""`jit` with sizes that keep changing, against the same calls in eager."""

import logging
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support.same import compare, outcome
from torch import nn

import ostinato

FIFTY = random.Random(0).sample(range(1, 51), 50)
FEW = [4, 9, 6, 3, 7, 20, 2, 17, 5]


def both(build, sizes):
    """`build(wrap)` gives what to call with a size, the wrapped part, and its state at the end."""
    found = []
    for wrap in (lambda fn: fn, ostinato.jit):
        torch.manual_seed(0)
        call, wrapped, state = build(wrap)
        found.append(([call(size) for size in sizes], state()))
    torch.testing.assert_close(found[1], found[0], atol=1e-4, rtol=1e-3)
    return wrapped


def of_a_matrix(fn):
    def build(wrap):
        wrapped = wrap(fn)
        return lambda size: wrapped(torch.randn(size, 4)), wrapped, list

    return build


def test_fifty_batch_sizes_through_a_training_step():
    def build(wrap):
        model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Dropout(), nn.Linear(16, 10))
        optimizer = torch.optim.AdamW(model.parameters())
        losses, totals = [], {"seen": 0, "loss": 0.0}

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
            totals["seen"] += x.shape[0]
            totals["loss"] += loss.item() * x.size(0)
            return x.shape, x.shape[0]

        def state():
            return model.state_dict(), [p.grad for p in model.parameters()], losses, totals

        return lambda n: step(torch.randn(n, 8), torch.randint(10, (n,))), step, state

    step = both(build, FIFTY)
    assert step.stats.compiles == 1
    assert step.stats.replays >= 40


def test_the_sizes_of_the_first_call_count_although_it_is_only_watched():
    wrapped = both(of_a_matrix(lambda x: x.tanh().sum(1)), FEW)
    assert (wrapped.stats.recordings, wrapped.stats.compiles) == (3, 1)


@pytest.mark.parametrize("changes_state", [False, True])
def test_two_first_sizes_are_enough_for_a_dear_call(monkeypatch, changes_state):
    monkeypatch.setattr("ostinato.replay.size_tracker.DEAR_OPERATORS", 0)
    seen = []
    wrapped = both(of_a_matrix(lambda x: (changes_state and seen.append(1), x.sum(1))[1]), FEW)
    assert (wrapped.stats.recordings, wrapped.stats.compiles) == (2 + changes_state, 1)


def test_fifty_batch_sizes_that_each_repeat_take_at_most_four_compiles():
    wrapped = both(of_a_matrix(lambda x: x.tanh().sum(1)), [n for n in FIFTY for _ in range(4)])
    assert wrapped.stats.compiles <= 4
    assert wrapped.stats.replays >= 185
    assert "x.shape[0] >= 2" in wrapped.explain()


def test_two_sizes_keep_programs_of_their_own():
    wrapped = both(of_a_matrix(lambda x: x * 2), [8, 8, 8, 3] * 4)
    assert not any(entry.recording.sizer for entry in wrapped._cache.entries)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return x.sum(0)

    @staticmethod
    def backward(ctx, grad):
        return grad.expand(ctx.shape) * ctx.shape[0]


@pytest.mark.parametrize("kind", ["plain", "twice", "custom"])
def test_a_backward_outside_the_call(kind):
    def build(wrap):
        layer = nn.Linear(4, 4)

        @wrap
        def attend(x):
            y = layer(x)
            y = y.bmm(x.mT).softmax(-1).bmm(y) + x
            return Scaled.apply(y) if kind == "custom" else y

        def call(size):
            # The backward of the first comes after a call at another size.
            xs = [torch.randn(n, 13 - size % 7, 4, requires_grad=True) for n in (size, size + 1)]
            loss = sum(attend(x).square().mean() for x in xs)
            grads = torch.autograd.grad(loss, [*xs, layer.weight], create_graph=kind == "twice")
            if kind == "twice":
                grads = torch.autograd.grad(grads[0].square().sum(), layer.weight)
            return grads

        return call, attend, list

    attend = both(build, FEW)
    assert attend.stats.compiles == 1
    assert attend.stats.replays >= 12


def test_a_tensor_in_the_state_may_grow():
    def build(wrap):
        cache = {"keys": torch.randn(2, 4)}

        @wrap
        def decode(x):
            cache["keys"] = torch.cat([cache["keys"], x])
            return (x @ cache["keys"].t()).softmax(-1) @ cache["keys"]

        return lambda _: decode(torch.randn(1, 4)), decode, lambda: cache

    assert both(build, range(20)).stats.replays >= 15


def test_each_side_of_a_branch_on_a_size_gets_a_program():
    wrapped = both(of_a_matrix(lambda x: x * 2 if x.shape[0] > 5 else x - 1), FEW * 2)
    assert wrapped.stats.compiles == 2, wrapped.explain()
    assert "has other sizes: it assumes x.shape[0]" in wrapped.explain()


def test_an_effect_at_another_size_still_happens_once(capsys):
    def fn(x):
        if x.shape[0] == 17:
            print("seventeen")
        return x + 1

    wrapped = ostinato.jit(fn)
    with pytest.warns(ostinato.EagerWarning):
        assert [wrapped(torch.ones(size)).sum() for size in FEW] == [2 * size for size in FEW]
    assert capsys.readouterr().out == "seventeen\n"


def test_a_symbolic_run_stops_before_an_effect_that_the_call_lacked(capsys):
    def fn(x):
        if isinstance(x.shape[0], torch.SymInt):
            print("a symbol")
        return x + 1

    both(of_a_matrix(fn), FEW)
    assert capsys.readouterr().out == ""


def test_len_of_a_tensor_stays_symbolic():
    assert both(of_a_matrix(lambda x: x.view(len(x), 2, 2) / len(x)), FEW).stats.replays >= 4


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * len(range(x.shape[0])),
        lambda x: x * {"17": 3.0}.get(f"{x.shape[0]}", 1.0),
        lambda x: x[: int(x.shape[0] * 0.7)],
    ],
)
def test_explain_names_the_line_that_fixes_a_size(fn):
    wrapped = both(of_a_matrix(fn), FEW)
    assert "Python needs the value of a size" in wrapped.explain()
    assert f"test_jit.py:{fn.__code__.co_firstlineno}" in wrapped.explain()
    assert wrapped.stats.compiles == 0


def test_a_size_passes_for_an_int():
    def fn(x):
        return x[:14] if isinstance(x.shape[0], int) and x.shape[0] > 14 else x + 1

    assert both(of_a_matrix(fn), FEW).stats.replays >= 3


def test_a_written_input_that_comes_to_overlap_another_is_noticed():
    def build(wrap):
        wrapped = wrap(lambda a, b: a.add_(1).sum() + b.sum())

        def call(size):
            memory = torch.randn(30)
            return wrapped(memory[:size], memory[12:22]), memory

        return call, wrapped, list

    assert both(build, [4, 9, 6, 3, 7, 12, 13, 20, 5]).stats.replays >= 2


def test_code_that_reaches_the_loggers_is_generalised():
    manager = logging.Logger.manager

    def fn(x):
        return x * len(manager.loggerDict) * 0 + x

    assert both(of_a_matrix(fn), FEW).stats.replays >= 3


def test_threads_at_different_sizes_share_no_memory():
    weight = torch.randn(64, 64) / 8

    def fn(x):
        return ((x @ weight).tanh() @ weight).softmax(0)

    wrapped = ostinato.jit(fn)
    for size in FEW:
        wrapped(torch.randn(size, 64))
    inputs = [torch.randn(size * 20, 64) for size in FIFTY]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(wrapped, inputs)), list(map(fn, inputs)))
    assert wrapped.stats.compiles == 1
    assert "matmul" in str(wrapped.profile(inputs[0])).lower()


def test_a_symbolic_run_puts_no_attribute_on_a_tensor():
    f = ostinato.jit(lambda x: x * (2 + len(vars(x))))
    for n in range(2, 9):
        assert f(torch.ones(n)).tolist() == [2] * n
    assert f.stats.replays, f.explain()


def printed_by(code):
    """Return the words that the code prints in a new process."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.check_output([sys.executable, "-c", code], text=True, env=env).split()


USUAL_PROGRAMS = """
import sys, torch, ostinato
from torch import nn

def served(model, batch):
    def train(x):
        logits = model(x).flatten(0, -2)
        labels = torch.zeros(logits.shape[0], dtype=torch.long)
        return torch.autograd.grad(nn.functional.cross_entropy(logits, labels), model.parameters())

    step = ostinato.jit(train)
    [step(batch(n)) for n in range(9, 3, -1)]
    trace = ostinato.trace(model.eval(), batch(3))
    print(step.stats.replays > 0, trace(batch(5)).shape == model(batch(5)).shape)

images = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
served(nn.Sequential(*images, nn.Dropout(), nn.Linear(8, 3)), lambda n: torch.randn(n, 1, 6, 6))
words = nn.Embedding(9, 4), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
served(nn.Sequential(*words), lambda n: torch.randint(9, (2, n)))
print("sympy" in sys.modules)
"""


def test_usual_programs_import_no_sympy():
    assert printed_by(USUAL_PROGRAMS) == ["True"] * 4 + ["False"]


def test_importing_the_rules_of_torch_costs_no_recording():
    code = (
        "import sys, torch, ostinato\n"
        "f = ostinato.jit(lambda x: x.unfold(0, 2, 2).median(0).values * x.shape[0] ** 2)\n"
        "[f(torch.ones(n, 4)) for n in (14, 9, 16, 13, 17, 20)]\n"
        "print(f.stats.replays, 'sympy' in sys.modules)"
    )
    assert printed_by(code) == ["3", "True"]


def fill_the_rest(x):
    x = x.tanh()
    x[2:] = 2
    return x


@pytest.mark.parametrize("fn", [lambda x: x.tanh()[2:], lambda x: x.tanh()[2:5], fill_the_rest])
def test_a_slice_that_was_empty_when_its_size_became_a_symbol(fn):
    assert both(of_a_matrix(fn), [6, 7, 2, 2, 2, 3, 3, 6, 7, 4, 4, 9]).stats.replays


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_a_size_at_which_a_formula_divides_by_zero():
    def spread(x):
        return x.var(0, correction=2)

    wrapped = ostinato.jit(spread)
    for size in (5, 6, 7, 8, 2, 9):
        x = torch.randn(size, 3, requires_grad=True)
        found, expected = (torch.autograd.grad(f(x).sum(), x) for f in (wrapped, spread))
        torch.testing.assert_close(found, expected)
    assert wrapped.stats.replays


@pytest.mark.parametrize("requires_grad", [False, True])
def test_max_pool1d_keeps_a_length_symbolic(requires_grad):
    def scenario(wrap):
        weight, found = torch.randn(4, 3, 3, requires_grad=requires_grad), []
        f = wrap(lambda x: F.max_pool1d(F.conv1d(x.t()[None], weight), 3, 2, ceil_mode=True))
        for length in (*range(9, 19), 5):
            found.append(y := f(torch.randn(length, 3)))
            found += torch.autograd.grad(y.square().sum(), weight) if requires_grad else ()
        return found, outcome(f, torch.randn(3, 3))

    (f,), _ = compare(scenario)
    assert f.stats.replays >= 6, f.explain()


class Log:
    def __init__(self):
        self.lines = []

    def __add__(self, text):
        self.lines.append(text)
        return self


def unread(x):
    note = "This is long."
    note += f" It has {x.shape[0] + 1} edges in {x.shape}, and {len(x) * 2} halves."
    return note if x.shape[0] > 12 else x * 2


def read(x):
    note = "rows: " + f"{x.shape[0] // 100} of {x.shape}"
    return x * len(note), note


def added_to_an_object(x):
    log = kept = Log()
    log += f"{x.shape[0]} rows"
    return x * 2, kept.lines


def passed_on(x):
    count = len(f"{x.shape[0]}")
    return x * count


def seen_by_name(x):
    note = f"{x.shape[0]} rows"
    return x * 2, locals()["note"]


@pytest.mark.parametrize("fn", [unread, read, added_to_an_object, passed_on, seen_by_name])
def test_a_size_in_text_is_fixed_only_if_the_text_is_used(fn):
    def scenario(wrap):
        f = wrap(fn)
        return [f(torch.ones(size)) for size in range(2, 16)]

    (f,), _ = compare(scenario)
    assert (f.stats.replays >= 7) if fn is unread else not f.stats.replays, f.explain()

"""What `explain()` says first, how it tells recordings apart, and what it calls things."""

import enum
import functools
import time
import warnings

import pytest
import torch
from torch import nn

import ostinato
from ostinato.report.overview import recordings, verdict

X, SECRET = torch.ones(3, 4), "swordfish"
pytestmark = pytest.mark.filterwarnings("ignore::ostinato.EagerWarning")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.head = nn.Linear(4, 4), nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 2))

    def forward(self, x, *, causal=False):
        return self.head(self.fc(x.cumsum(0) if causal else x))


def repeat(times, f, *args, **kwargs):
    for _ in range(times):
        f(*args, **kwargs)
    return f


def apart(f):
    return [[(text, at and at.text) for text, at in each.apart] for each in recordings(f._cache)]


def test_the_verdict_comes_first_and_follows_the_calls():
    def double(x):
        return x * 2

    f, firsts = ostinato.jit(double), []
    for times in (0, 2, 1, 2):
        firsts.append(repeat(times, f, X).explain(X).splitlines()[0])
    assert firsts == [
        "`double` has not been called yet.",
        "`double` is not compiled yet: that needs two recordings that agree.",
        "`double` is compiled, but has replayed no call yet.",
        "`double` replayed 2 of its 5 calls.",
    ]


def test_the_verdict_promises_no_compile_that_will_not_come(monkeypatch):
    timed = ostinato.jit(lambda x: x * time.time())
    assert "1 call ran eagerly because it calls time.time()" in verdict(repeat(1, timed, X)._cache)
    assert "runs eagerly: it calls time.time()" in verdict(repeat(5, timed, X)._cache)
    selects = ostinato.trace(lambda x: x[x > 0], X)
    assert "because one of its sizes depends on values" in repeat(1, selects, X).explain()
    monkeypatch.setenv("OSTINATO_DISABLE", "1")
    off = ostinato.jit(torch.neg)
    for times in (0, 3):
        assert "will not be compiled: OSTINATO_DISABLE" in verdict(repeat(times, off, X)._cache)


def test_the_verdict_on_a_sealed_or_a_strict_wrapper():
    f = ostinato.jit(lambda x: x + 1)
    ostinato.seal(repeat(2, f, X))
    assert verdict(f._cache).endswith(
        "` runs eagerly, and will not be compiled while it is sealed."
    )
    ostinato.unseal(f)
    ostinato.seal(repeat(5, f, X))
    assert verdict(f._cache).endswith("calls. It is sealed, so nothing more will be compiled.")
    repeat(1, f, x=X)
    assert "sealed, and the number of positional arguments is not as" in verdict(f._cache)
    strict = ostinato.jit(lambda x: x * time.time(), strict=True)
    with pytest.raises(ostinato.ReplayError):
        strict(X)
    assert "cannot be replayed, and is strict: it calls time.time()" in verdict(strict._cache)


def test_grad_mode_sets_the_graphs_of_a_trace_apart():
    traced = ostinato.trace(lambda x: x * 2 if torch.is_grad_enabled() else x + 1, X)
    traced(X)
    with torch.no_grad():
        traced(X)
    assert "is_grad_enabled() is True" in traced.explain().partition("Recording 2")[0]
    assert "is_grad_enabled() is False" in traced.explain().partition("Recording 2")[2]


def test_the_verdict_and_the_figures_of_regions():
    def noisy(x):
        y = (x * 2 + 1).sin().cos().exp().tanh() * 3 + x
        print(end="")
        return y

    f = repeat(12, ostinato.jit(noisy), X)
    assert verdict(f._cache).startswith(f"`noisy` replays in regions, {f.stats.region_replays} ")
    assert "It cannot replay whole: it calls print()" in verdict(f._cache)
    assert f.stats.compile_seconds and f.stats.bytes_held and not f.stats.compiles


def test_recordings_keep_their_order_and_numbers():
    f = ostinato.jit(lambda x, name: x * len(name))
    for name in ("a", "bb", "ccc"):
        while not any(name in each.label and each.uses for each in recordings(f._cache)):
            f(X, name)
    repeat(4, f, X, "bb")
    listed = [(each.number, each.label, each.uses) for each in recordings(f._cache)]
    assert listed == [
        (1, "x: f32[3, 4], name='a'", 1),
        (2, "x: f32[3, 4], name='bb'", 5),
        (3, "x: f32[3, 4], name='ccc'", 1),
    ]
    f._cache.entries.remove(recordings(f._cache)[0].entry)
    assert [each.number for each in recordings(f._cache)] == [2, 3]
    assert "Recording 2 (x: f32[3, 4], name='bb'): 5 uses." in f.explain()


def test_a_wrapper_counts_its_own_uses_of_a_shared_recording():
    def double(x):
        return x * 2

    first, second = repeat(9, ostinato.jit(double), X), repeat(5, ostinato.jit(double), X)
    assert "came from another wrapper" in second.explain()
    assert [[each.uses for each in recordings(f._cache)] for f in (first, second)] == [[6], [2]]


def test_flags_and_keywords_set_recordings_apart():
    model = ostinato.jit(Net())
    with torch.no_grad():
        repeat(4, model.train(), X), repeat(4, model.eval(), X), repeat(4, model, X, causal=True)
    texts = [[text for text, _ in each] for each in apart(model)]
    assert texts == [
        ["self.head[0].training is True"],
        ["it has no keyword arguments", "self.head[0].training is False"],
        ["its keyword arguments are causal"],
    ]
    assert recordings(model._cache)[2].label == "x: f32[3, 4], causal=True"


@pytest.mark.parametrize("base", [enum.Enum, enum.IntEnum, enum.StrEnum, enum.Flag])
def test_the_member_of_an_enum_sets_recordings_apart(base):
    modes = base("Mode", "FAST SLOW")
    f = ostinato.jit(lambda x, mode: x + 1 if mode is modes.FAST else x - 1)
    repeat(4, f, X, modes.FAST), repeat(4, f, X, modes.SLOW)
    labels = [each.label for each in recordings(f._cache)]
    assert labels == ["x: f32[3, 4], mode=Mode.FAST", "x: f32[3, 4], mode=Mode.SLOW"]
    assert "mode was Mode.FAST, is now Mode.SLOW" in f.explain()


def test_a_miss_on_an_int_that_is_too_long_to_print():
    f = repeat(4, ostinato.jit(lambda x, n: x * n.bit_length()), X, 3)
    assert torch.equal(f(X, 1 << 20_000), X * 20_001)
    assert "n was 3, is now an int of 20,001 bits" in f.explain()


def test_branches_and_conditions_on_sizes():
    def branch(x, mask):
        assert x.shape[1] <= 512 and x.shape[0] % 4 == 0
        if x.sum() > 0:
            return x * mask
        return x - 1

    f = ostinato.jit(branch)
    for n in range(1, 12):
        f(torch.full((4 * n, n + 1), 6.5 - n), torch.ones(n + 1))
    assert apart(f) == [[(f"the condition is {x}", "if x.sum() > 0:")] for x in (True, False)]
    first = recordings(f._cache)[0]
    assert first.label == "x: f32[*, *], mask: f32[x.shape[1]]"
    assert {"2 <= x.shape[1] <= 512", "x.shape[0] % 4 == 0"} < {text for text, _ in first.sizes}


def test_a_miss_leaves_the_users_line_and_names_as_they_are():
    def start(s1, s0):
        return s1.sum() + s0[3]  # as for input 7

    f = ostinato.jit(start)
    for n in (5, 6, 7, 8):
        f(torch.ones(n), torch.ones(n + 1))
    with pytest.raises(IndexError, match="out of bounds"):
        f(torch.ones(5), torch.ones(2))
    why, line = f._cache.stats.last_miss.split(", at ")
    assert why == "s0 has other sizes: it assumes s0.shape[0] > 3, but s0.shape[0] = 2"
    assert line.endswith("return s1.sum() + s0[3]  # as for input 7")
    f(torch.ones(5), torch.ones(12)[::2])
    assert "s0 has other sizes: `s0` has strides (2,)" in f.explain()


def test_a_size_that_depends_on_values_goes_by_its_line():
    def positive(x):
        return x[x > 0].sum()

    f = ostinato.jit(positive)
    for n in range(2, 9):
        f(torch.arange(12.0) - n)
    assert f"<the size found in line {positive.__code__.co_firstlineno + 1}> >= 2" in f.explain()


def test_an_optimizers_state_goes_by_the_parameters_name():
    @ostinato.jit
    def step(model, optimizer, x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    repeat(5, step, model, optimizer, X)
    state = optimizer.state[model.fc.weight]
    state["exp_avg"] = state["exp_avg"].t()
    text = repeat(1, step, model, optimizer, X).explain()
    assert "missed: optimizer.state[model.fc.weight]['exp_avg'] was a Tensor f32[4, 4]" in text
    assert "(model: Net, optimizer: Adam, x: f32[3, 4])" in text
    recording = step._cache.entries[0].recording
    paths = {recording.path(slot) for slot in recording.recipe.inputs}
    assert {"model.head[1].bias", "optimizer.state[model.head[1].bias]['step']"} < paths
    assert not any(word in path for path in paths for word in ("args", "key", "_param", "_mod"))


@pytest.mark.parametrize(
    ("fn", "before", "after", "options", "expected"),
    [
        (lambda x, *rest: x + rest[1], (X, X, 1), (X, X, X), {}, "rest[1] was 1, is now a Tensor"),
        (lambda x, y: x + y, (X, X), (X, X + 1), {}, "y is no longer the same object as x"),
        (lambda x, y=1: x + y, (X,), (X, 2), {}, "the number of positional arguments was 1, is"),
        (lambda x, n: x * n, (X, 1), (X, 2.0), {"rng": "philox"}, "n was 1, is now 2.0"),
        (functools.partial(lambda a, b: a * b, 2), (X,), (X[0],), {}, "b was a Tensor f32[3, 4]"),
        (lambda d: sum(d.values()), ({"a": X},), ({"b": X},), {}, "list(d)[0] was 'a', is now 'b'"),
    ],
)
def test_misses_have_the_functions_own_names(fn, before, after, options, expected):
    f = repeat(1, repeat(4, ostinato.jit(fn, **options), *before), *after)
    assert f"The last guard missed: {expected}" in f.explain()


def test_a_keyword_that_the_function_does_not_name_stays_a_string():
    f = ostinato.jit(lambda x, *, bias=None, **more: sum(more.values(), x))
    repeat(4, repeat(4, f, X, bias=X + 1), X, **{SECRET: X + 1})
    labels = [each.label for each in recordings(f._cache)]
    assert labels == ["x: f32[3, 4], bias: f32[3, 4]", f"x: f32[3, 4], more[{SECRET!r}]: f32[3, 4]"]
    assert f"are {SECRET!r}" in f.explain() and SECRET not in f.explain().html()
    assert f"the name of keyword argument 1 was 'bias', is now {SECRET!r}" in f.explain()


def test_cells_and_methods_have_their_own_names():
    class Holder:
        def run(self, x):
            return x * len(self.name + suffix)

    holder, suffix = Holder(), "b"
    holder.name = "aa"
    f = repeat(4, ostinato.jit(holder.run), X)
    holder.name = "c"
    assert "missed: self.name was 'aa'" in repeat(1, f, X).explain()
    holder.name, suffix = "aa", "d"
    assert "missed: suffix was 'b'" in repeat(1, f, X).explain()


def test_a_warning_has_the_functions_own_names():
    @ostinato.jit
    def drain(x, queues):
        return x * next(queues["left"])

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        repeat(4, drain, X, {"left": iter(range(9))})
    assert "the iterator queues['left']" in str(caught[0].message)

"""One set of scenarios, through `jit`, a trace, a loaded trace and the backend."""

import copy
import io
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import ostinato
from ostinato.replay import cache, entry
from ostinato.runtime.plans import CpuExecutable
from ostinato.runtime.plans.symbolic import SymbolicPlan

pytestmark = pytest.mark.filterwarnings("error::ostinato.diagnostics.EagerWarning")


def loaded(fn, example, dynamic):
    """Load in this file, which a test expects the trace's warnings to name."""
    ostinato.trace(fn, example, dynamic=dynamic).save(file := io.BytesIO())
    return ostinato.load(io.BytesIO(file.getvalue()))


FRONTENDS = {
    "jit": lambda fn, example, dynamic: ostinato.jit(fn),
    "trace": lambda fn, example, dynamic: ostinato.trace(fn, example, dynamic=dynamic),
    "loaded": loaded,
    "backend": lambda fn, example, dynamic: torch.compile(fn, backend="ostinato", dynamic=dynamic),
}


class Frontend:
    """Wraps functions in one way, and keeps the caches that come of it."""

    def __init__(self, name):
        self.name, self.caches = name, []

    def __call__(self, fn, *example, dynamic=False):
        return FRONTENDS[self.name](fn, example, dynamic)

    @property
    def replays(self):
        return sum(each.replays for each in self.caches)

    @property
    def compiles(self):
        return sum(each.stats.compiles for each in self.caches)


@pytest.fixture(params=FRONTENDS)
def wrap(request, monkeypatch):
    frontend = Frontend(request.param)
    monkeypatch.setattr(cache, "observers", [frontend.caches.append])
    # Dynamo turns this off for the whole process.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    yield frontend
    torch.compiler.reset()


@pytest.fixture(params=["", "true"], ids=["plain", "verified"])
def verified_or_not(request, monkeypatch):
    monkeypatch.setenv("OSTINATO_VERIFY", request.param)


def mixed(x, y):
    return (x.tanh() @ y.T).softmax(1) * x.shape[0], x.sum(0)


def written(x, y):
    return x.add_(y).square().sum()


def drawn(x, y):
    return F.dropout(x, 0.5) + torch.randn_like(y)


def viewed(x, y):
    return x[1:], (x * y).T


def observed(fn, rows, seed, trains=False):
    torch.manual_seed(seed)
    args = [torch.randn(rows, 3, requires_grad=trains) for _ in range(2)]
    result = fn(*args)
    if trains:
        sum(each.square().sum() for each in result).backward()
    return result, args, [arg.grad for arg in args], torch.get_rng_state()


@pytest.mark.usefixtures("verified_or_not")
@pytest.mark.parametrize("fn", [mixed, written, drawn, viewed])
def test_replays_give_and_change_what_eager_does(wrap, fn):
    wrapped = wrap(fn, torch.randn(4, 3), torch.randn(4, 3))
    for seed in range(6):
        assert_close(observed(wrapped, 4, seed), observed(fn, 4, seed))
    assert wrap.replays >= 3 and wrap.compiles == 1


@pytest.mark.usefixtures("verified_or_not")
@pytest.mark.parametrize("trains", [False, True])
def test_sizes_that_keep_changing_come_to_need_no_compile(wrap, trains):
    example = [torch.randn(4, 3, requires_grad=trains) for _ in range(2)]
    wrapped = wrap(mixed, *example, dynamic=True)
    for rows in range(4, 14):
        if rows == 10:
            replays, compiles = wrap.replays, wrap.compiles
        assert_close(observed(wrapped, rows, rows, trains), observed(mixed, rows, rows, trains))
    assert wrap.replays >= replays + 4 and wrap.compiles == compiles


def test_a_module_trains_and_then_serves(wrap):
    ours = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
    theirs, found = copy.deepcopy(ours), []
    for model in (wrap(ours, torch.randn(4, 3)), theirs):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(6):
            optimizer.zero_grad()
            model(torch.randn(4, 3)).square().mean().backward()
            optimizer.step()
        with torch.no_grad():
            served = [model(torch.randn(4, 3)) for _ in range(6)]
        assert model(torch.randn(4, 3)).requires_grad and not served[-1].requires_grad
        found.append((list(model.parameters()), served))
    assert_close(*found)
    assert wrap.replays >= 7


def test_a_bad_index_raises_eagers_error_and_later_calls_replay(wrap):
    def fn(table, index):
        return table[index] * 2

    table = torch.arange(3.0)
    wrapped = wrap(fn, table, torch.tensor([0]))
    assert [wrapped(table, torch.tensor([n % 3])).item() for n in range(5)] == [0, 2, 4, 0, 2]
    replays = wrap.replays
    with pytest.raises(IndexError, match="out of bounds"):
        wrapped(table, torch.tensor([3]))
    assert wrapped(table, torch.tensor([2])).item() == 4 and wrap.replays == replays + 1


def test_a_write_moves_the_version_that_autograd_checks(wrap):
    wrapped = wrap(written, torch.ones(3), torch.ones(3))
    for _ in range(5):
        x, weight = torch.ones(3), torch.ones(3, requires_grad=True)
        loss = (x * weight).sum()
        wrapped(x, torch.ones(3))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert wrap.replays


def test_threads_that_update_one_tensor_lose_nothing(wrap):
    total, one = torch.zeros(50_000), torch.ones(50_000)
    wrapped = wrap(written, total.clone(), one)

    def work(calls=50):
        for _ in range(calls):
            wrapped(total, one)

    work(5)
    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert total.unique().tolist() == [155] and wrap.replays >= 150


def test_a_setting_that_kernels_depend_on_gets_kernels_of_its_own(wrap):
    tiny = torch.full((20,), 1e-30)
    wrapped = wrap(lambda x: x * 1e-10, tiny)
    try:
        for flushes in (False, True, False):
            torch.set_flush_denormal(flushes)
            replays = wrap.replays
            assert all(torch.equal(wrapped(tiny), tiny * 1e-10) for _ in range(5))
            assert wrap.replays > replays
    finally:
        torch.set_flush_denormal(False)


def test_a_fault_of_the_compiler_costs_one_warning_and_no_result(wrap, monkeypatch):
    monkeypatch.setattr(entry, "compile_graph", lambda *_: 1 / 0)
    wrapped = wrap(mixed, torch.randn(4, 3), torch.randn(4, 3))
    with warnings.catch_warnings(record=True, action="always") as given:
        for seed in range(6):
            assert_close(observed(wrapped, 4, seed), observed(mixed, 4, seed))
    (warning,) = (each for each in given if each.category is ostinato.EagerWarning)
    assert "the compiler failed with ZeroDivisionError" in str(warning.message)
    assert warning.filename == __file__ and not wrap.replays


def test_disabled_nothing_is_compiled(wrap, monkeypatch):
    monkeypatch.setenv("OSTINATO_DISABLE", "1")
    wrapped = wrap(mixed, torch.randn(4, 3), torch.randn(4, 3))
    for seed in range(5):
        assert_close(observed(wrapped, 4, seed), observed(mixed, 4, seed))
    assert (wrap.compiles, sum(each.stats.eager_calls for each in wrap.caches)) == (0, 5)


def miscompile(monkeypatch, primitive, symbolic, error=1):
    """From here on, each plan that holds the primitive gives results that are off by `error`."""
    kind, method = (SymbolicPlan, "run") if symbolic else (CpuExecutable, "__call__")

    right = getattr(kind, method)

    def wrong(self, *args):
        is_faulty = f"{primitive}(" in str(self.plan)
        return [each + error if is_faulty else each for each in right(self, *args)]

    monkeypatch.setattr(kind, method, wrong)


@pytest.mark.parametrize(("dynamic", "error"), [(False, 1), (True, 1), (False, torch.nan)])
def test_verify_catches_a_wrong_kernel(wrap, dynamic, error, monkeypatch):
    def fn(x):
        return x.exp().sum(1)

    monkeypatch.setenv("OSTINATO_VERIFY", "1")
    miscompile(monkeypatch, "exp", dynamic, error)
    wrapped = wrap(fn, torch.ones(4, 3), dynamic=dynamic)
    message = r"(?s)output 0.*first node.*aten.exp.*test_frontends.py"
    with pytest.raises(ostinato.ReplayError, match=message):
        for call in range(8):
            wrapped(torch.ones(4 + call * dynamic, 3))


@pytest.mark.parametrize("dynamic", [False, True])
def test_verify_catches_a_wrong_backward(wrap, dynamic, monkeypatch):
    monkeypatch.setenv("OSTINATO_VERIFY", "1")
    wrapped = wrap(lambda x: x.sin(), torch.ones(4, 3, requires_grad=True), dynamic=dynamic)
    for call in range(8):
        loss = wrapped(torch.ones(4 + call * dynamic, 3, requires_grad=True)).square().sum()
        loss.backward(retain_graph=True)
    miscompile(monkeypatch, "cos", dynamic)
    # A backward's line is sought at fixed sizes, where a fault of symbolic plans does not show.
    line = "" if dynamic else ".*backward of test_frontends"
    with pytest.raises(ostinato.ReplayError, match=f"(?s)differs from the reference{line}"):
        loss.backward()


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x[0])[0]


class Aligned(nn.Linear):
    def forward(self, x):
        scores = super().forward(x[0]).log_softmax(-1)
        return F.ctc_loss(scores, torch.tensor([[1, 2, 0], [2, 1, 3]]), [8, 6], [2, 3])


NOISY = {
    "a gradient of zero": lambda: nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)),
    "a workspace": lambda: Recurrent(16, 4),
    "a table that is partly filled": lambda: Aligned(16, 5),
}


@pytest.mark.filterwarnings("ignore::ostinato.diagnostics.EagerWarning")
@pytest.mark.parametrize("what", NOISY)
def test_verify_takes_no_noise_for_a_fault(wrap, what, monkeypatch):
    monkeypatch.setenv("OSTINATO_VERIFY", "1")
    torch.manual_seed(0)
    model, x = NOISY[what](), torch.randn(256, 8, 2, 16)
    (expected,) = torch.autograd.grad(model(x).pow(3).sum(), next(model.parameters()))
    wrapped = wrap(model, x)
    weight = next(wrapped.parameters())
    for _ in range(5):
        wrapped.zero_grad()
        wrapped(x).pow(3).sum().backward()
        assert (weight.grad - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("name", ["jit", "backend"])
def test_verify_passes_blank_and_float8_results(name, monkeypatch):
    monkeypatch.setenv("OSTINATO_VERIFY", "1")
    wrapped = Frontend(name)(lambda x: ((x * 2).to(torch.float8_e4m3fn), torch.empty(500)))
    assert [wrapped(torch.ones(2))[0].float().tolist() for _ in range(5)] == [[2, 2]] * 5

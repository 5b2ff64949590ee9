"""Wrappers of the same code share their entries, and never an answer that is not their own."""

import functools
import gc
import sys
import threading
import types
import weakref

import pytest
import torch
from torch import nn

import ostinato
from ostinato.record.guarded_recorder import GuardedRecorder
from ostinato.replay import siblings

pytestmark = pytest.mark.filterwarnings("error::ostinato.EagerWarning")

X = torch.linspace(-1, 1, 12).reshape(3, 4)
OFFSET = 1


@pytest.fixture
def observed(monkeypatch):
    """A list that grows with each call that is really watched or recorded."""
    calls, run = [], GuardedRecorder.run
    monkeypatch.setattr(GuardedRecorder, "run", lambda *args: calls.append(1) or run(*args))
    return calls


def trial(wrap, lr, decay=0.01, eps=1e-8):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=decay, eps=eps)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    @wrap
    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    for _ in range(4):
        for size in (6, 6, 6, 6, 5):
            step(torch.randn(size, 4))
        schedule.step()
    return step, [*model.parameters()]


def checked_trial(*args, **kwargs):
    step, weights = trial(ostinato.jit, *args, **kwargs)
    torch.testing.assert_close(weights, trial(lambda fn: fn, *args, **kwargs)[1])
    return step


def agrees(fn, *args, calls=6, **options):
    wrapper = ostinato.jit(fn, **options)
    for _ in range(calls):
        torch.testing.assert_close(wrapper(*args), fn(*args))
    assert wrapper.stats.replays
    return wrapper


def was_adopted(wrapper):
    return "came from another wrapper" in wrapper.explain()


def test_later_trials_record_and_compile_nothing(observed):
    first = checked_trial(0.01)
    assert first.stats.compiles == 2  # one for each size, and none for the cut in the rate
    checked_trial(0.02, decay=0.1)
    observed.clear()
    last = checked_trial(0.03, decay=0.2)
    assert (observed, last.stats.compiles, last.stats.replays) == ([], 0, first.stats.replays)
    assert "2 recordings came from another wrapper" in last.explain()


def test_a_trial_that_is_run_again_gives_the_same_bits():
    runs = [trial(ostinato.jit, 0.01)[1] for _ in range(3)]
    assert all(map(torch.equal, runs[0] * 2, runs[1] + runs[2]))


def test_a_float_that_differs_between_trials_becomes_an_input():
    steps = [checked_trial(0.01, eps=eps) for eps in (1e-8, 1e-3, 1e-2)]
    assert [was_adopted(step) for step in steps] == [False, False, True]


def test_an_entry_for_another_branch_is_not_adopted():
    checked_trial(0.01, decay=0.1)
    step = checked_trial(0.01, decay=0.0)
    assert not was_adopted(step) and step.stats.replays and not step.stats.eager_calls


def closure(value):
    return lambda x: x * value


def default(value):
    return lambda x, value=value: x * value


def keyword_default(value):
    return lambda x, *, value=value: x * value


def attribute(value):
    def scaled(x):
        return x * scaled.value

    scaled.value = value
    return scaled


def inner_function(value):
    inner = closure(value)
    return lambda x: inner(x)


def decorated(value):
    return torch.no_grad()(closure(value))


def partial(value):
    return functools.partial(lambda by, x: x * by, value)


def with_globals(value):
    return types.FunctionType((lambda x: x * OFFSET).__code__, {"OFFSET": value})


class Scale(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def forward(self, x):
        return x * self.value


def method(value):
    return Scale(value).forward


MAKERS = [closure, default, keyword_default, attribute, inner_function, decorated, partial]
MAKERS += [Scale, method]


@pytest.mark.parametrize("make", [*MAKERS, with_globals])
def test_each_wrapper_keeps_its_own_values(make):
    values = (2, 3, 0.5, 1.5, 2.5, True, torch.tensor(4.0), torch.tensor(5.0), 2)
    fns = [make(value) for value in values]
    wrappers = [agrees(fn, X) for fn in fns]
    for fn, wrapper in zip(fns, wrappers):
        torch.testing.assert_close(wrapper(X), fn(X))
    adopted = [at for at, each in enumerate(wrappers) if was_adopted(each)]
    assert adopted == {partial: [7, 8], with_globals: []}.get(make, [4, 7, 8])


def test_each_wrapper_changes_its_own_cells():
    def make():
        total, log = 0, []

        def count(x):
            nonlocal total
            total += 1
            log.append(total)
            return x + total

        return ostinato.jit(count), log

    (first, ours), (second, theirs) = make(), make()
    for wrapper in [first] * 8 + [second] * 6 + [first, second]:
        result = wrapper(X)
    assert (ours, theirs) == ([*range(1, 10)], [*range(1, 8)]) and was_adopted(second)
    assert torch.equal(result, X + 7)


def test_functions_of_one_name_and_line_are_told_apart():
    for body in ("x + 1", "x - 1"):
        for source in (f"f = lambda x: {body}", f"def f(x): return {body}"):
            exec(source, scope := {})
            assert not was_adopted(agrees(scope["f"], X))


def test_a_function_that_a_scripts_loop_defines_again_is_shared(monkeypatch):
    monkeypatch.setitem(sys.modules, "script", script := types.ModuleType("script"))
    code = compile("def f(x, by=by): return x * by + offset", __file__, "exec")
    for at, by in enumerate((2, 2, 3)):
        vars(script).update(by=by, offset=torch.tensor(float(at)))
        exec(code, vars(script))
        assert was_adopted(wrapper := agrees(script.f, X)) == (at == 1)
    script.offset = torch.ones(4)
    assert torch.equal(wrapper(X), script.f(X)) and "missed: script.offset" in wrapper.explain()


def test_built_in_functions_are_told_apart():
    assert not any(was_adopted(agrees(fn, X)) for fn in (torch.sin, torch.cos))


def test_cells_that_have_become_one_are_noticed():
    def make(a, b):
        def write(x):
            a.add_(x)
            return b * 2

        return write

    for is_one in (False, True):
        a, b = torch.zeros(3, 4), torch.zeros(3, 4)
        wrapper = ostinato.jit(make(a, a if is_one else b))
        for call in range(1, 7):
            torch.testing.assert_close(wrapper(X), X * 2 * call * is_one)


def test_modules_of_one_class_share_their_backward():
    for at in range(2):
        model = nn.Sequential(nn.Linear(4, 3), nn.Tanh())
        wrapper = ostinato.jit(model)
        for _ in range(5):
            got, want = (
                torch.autograd.grad(fn(X).sum(), [*model.parameters()]) for fn in (wrapper, model)
            )
            torch.testing.assert_close(got, want)
        assert wrapper.stats.replays == 2 and was_adopted(wrapper) == bool(at)


def test_symbolic_sizes_are_adopted_only_where_sizes_change():
    for sizes, is_adopted in ((range(2, 9), False), (range(10, 17), True), ([20] * 7, False)):
        wrapper = ostinato.jit(closure(2))
        for size in sizes:
            assert torch.equal(wrapper(torch.ones(size)), torch.full((size,), 2.0))
        assert wrapper.stats.replays >= 3 and was_adopted(wrapper) == is_adopted


def test_each_wrapper_keeps_its_own_random_numbers():
    def draws(outer=None, inner=None):
        torch.manual_seed(0)
        noisy = ostinato.jit(lambda x: x + torch.rand(4), rng=inner)
        wrapper = ostinato.jit(lambda x: noisy(x), rng=outer)
        return torch.stack([wrapper(X) for _ in range(6)])

    with pytest.warns(ostinato.EagerWarning, match="stream of random numbers"):
        cases = [{}, {"outer": "philox"}, {"inner": "philox"}]
        alone = [siblings.forget() or draws(**case) for case in cases]
        torch.testing.assert_close([draws(**case) for case in cases * 2], alone * 2)


def test_a_strict_wrapper_raises_at_its_first_call_whatever_the_others_did():
    def make(leaves_torch):
        return lambda x: x.numpy() if leaves_torch else x * 2

    agrees(make(False), X)
    assert was_adopted(agrees(make(False), X, strict=True))
    with pytest.raises(ostinato.ReplayError, match="numpy"):
        ostinato.jit(make(True), strict=True)(X)


def test_a_setting_of_the_compiler_parts_wrappers(monkeypatch):
    agrees(closure(2), X)
    monkeypatch.setenv("OSTINATO_VERIFY", "1")
    assert not was_adopted(agrees(closure(2), X))


def test_threads_adopt_at_once():
    agrees(closure(torch.tensor(1.0)), X)
    results = {}

    def work(value):
        wrapper = ostinato.jit(closure(torch.tensor(float(value))))
        results[value] = [wrapper(X) for _ in range(50)], wrapper.stats.replays

    threads = [threading.Thread(target=work, args=(value,)) for value in range(4)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    for value in range(4):
        assert results[value][1] == 47
        assert all(torch.equal(each, X * value) for each in results[value][0])


def held_by_a_class(weight):
    class Holder:
        held = weight

    return lambda x: x * Holder.held


def held_by_identity(weight):
    return lambda x: x * weight * bool(id(weight))


def held_by_globals(weight):
    return with_globals(weight)


def held_by_a_custom_function(weight):
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * weight)
        backward = staticmethod(lambda ctx, grad: grad * 1)

    leaf = torch.ones(4, requires_grad=True)
    return lambda x: Scale.apply(x * leaf)


@pytest.mark.parametrize(
    "make", [closure, held_by_a_class, held_by_identity, held_by_globals, held_by_a_custom_function]
)
def test_nothing_shared_keeps_a_tensor_alive(make):
    weight = torch.ones(4)
    alive = weakref.ref(weight)
    agrees(make(weight), X)
    del weight
    gc.collect()
    assert alive() is None


def test_what_is_shared_is_bounded(monkeypatch):
    monkeypatch.setattr(siblings, "MAX_ENTRIES", 2)
    for value in (2, 3, 4):
        agrees(closure(value), X)
    assert [was_adopted(agrees(closure(value), X)) for value in (4, 2)] == [True, False]
    monkeypatch.setattr(siblings, "MAX_FAMILIES", 1)
    agrees(default(2), X)
    assert not was_adopted(agrees(closure(2), X))

"""A replay shows the program's `record_function` ranges in `torch.profiler`."""

import copy
import threading
import typing

import pytest
import torch
from support.pages import warmed
from torch.profiler import profile, record_function

import ostinato
from ostinato.diagnostics import Range, Source
from ostinato.ir.ranges import changes_among
from ostinato.plan.steps import main_source

X = torch.eye(8) + 1


def tree(call, *args):
    """Return the user's ranges in one call and the ATen calls of interest, each with its inside."""

    def below(events):
        for event in sorted(events, key=lambda event: event.time_range.start):
            inner = list(below(event.cpu_children))
            if event.is_user_annotation:
                yield (event.name, *inner) if inner else event.name
            elif event.name in ("aten::sort", "aten::median"):
                yield event.name
            else:
                yield from inner

    with profile() as profiler:
        call(*args)
    return list(below(event for event in profiler.events() if not event.cpu_parent))


def replayed(f, *args):
    """Return the tree of a call, which must replay and set off nothing else."""
    before = f.stats
    found = tree(f, *args)
    assert f.stats.replays == before.replays + 1
    assert (f.stats.recordings, f.stats.compiles) == (before.recordings, before.compiles)
    return found


def staged(x):
    with record_function("empty"):
        pass
    with record_function("outer"):
        for _ in range(2):
            with record_function("sorting"):
                x = (x @ x.T).sort().values
        with record_function("fused"):
            x = x.T.T
    x = x.median(0, keepdim=True).values
    with record_function("last"), record_function("inside"):
        pass
    return x


def test_nested_repeated_and_idle_ranges_are_as_in_eager():
    f = warmed(staged, X)
    assert replayed(f, X) == tree(staged, X)
    assert tree(staged, X)[1] == ("outer", *[("sorting", "aten::sort")] * 2, "fused")
    torch.testing.assert_close(f(X), staged(X))


def test_what_the_profiler_imports_at_first_fails_no_guard(monkeypatch):
    f = warmed(staged, X)
    monkeypatch.setitem(getattr(typing, "_caches", {}), tree, tree)
    assert replayed(f, X) == tree(staged, X)


def test_the_decorator():
    @record_function("decorated")
    def decorated(x):
        return x.sort().values

    f, traced = ostinato.jit(decorated), ostinato.trace(decorated, (X,))
    for rows in range(2, 9):
        f(X[:rows]), traced(X[:rows]), decorated(X)
    assert replayed(f, X) == replayed(traced, X) == [("decorated", "aten::sort")]
    assert "_recreate_cm" not in vars(record_function)


@pytest.mark.filterwarnings("ignore::ostinato.EagerWarning")
def test_a_subclass_of_the_decorator_keeps_its_state():
    class Counting(record_function):
        entered = 0

        def __enter__(self):
            self.entered += 1
            return super().__enter__()

    decorator = Counting("counted")
    warmed(decorator(lambda x: x + 1), X)
    assert decorator.entered == 5


def test_a_fused_kernel_lies_in_the_range_of_its_dominant_operator():
    def fused(x):
        with record_function("light"):
            y = x + 1
        with record_function("heavy"):
            y = y.sin().exp()
        with record_function("product"):
            y = y @ x
        with record_function("epilogue"):
            return y.tanh().cos()

    f = warmed(fused, X)
    steps = f._cache.entries[0].executables[0].plan.steps
    assert [main_source(step).ranges[-1].name for step in steps] == ["heavy", "product"]
    assert replayed(f, X) == ["light", "heavy", "product", "epilogue"]


def test_reordered_steps_split_a_range_and_a_step_with_no_source_lies_in_none():
    call = Range("", [first := Range("first", [Range("idle")]), second := Range("second")])
    one, two = (Source("a.py", 1, ranges=(call, each)) for each in (first, second))
    assert changes_among([one, one, two, one, None]) == {
        0: [(0, "first")],
        2: [(1, "idle"), (1, None), (0, None), (0, "second")],
        3: [(0, None), (0, "first")],
        4: [(0, None)],
    }


def test_symbolic_sizes():
    f = ostinato.jit(staged)
    for rows in range(2, 9):
        f(X[:rows])
    assert replayed(f, torch.ones(11, 8)) == tree(staged, X)


def test_a_training_step_has_the_optimizers_ranges():
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(x):
        optimizer.zero_grad()
        with record_function("forward"):
            loss = model(x).sort().values.square().mean()
        with record_function("backward"):
            loss.backward()
        optimizer.step()

    assert replayed(warmed(step, X), X) == tree(step, X)


def test_a_backward_outside_the_call_repeats_none_of_its_ranges():
    x = X.clone().requires_grad_()
    f = ostinato.jit(staged)
    for _ in range(5):
        f(x).sum().backward()
    assert tree(lambda: f(x).sum().backward()) == tree(staged, X) and f.stats.replays >= 2


def test_counting_a_selection_repeats_no_range():
    def select(x):
        with record_function("select"):
            return x[x > 1].sort().values

    f = ostinato.jit(select)
    for count in range(2, 10):
        f((torch.arange(12.0) < count) * 2.0)
    assert replayed(f, (torch.arange(12.0) < 11) * 2.0) == [("select", "aten::sort")]


def test_each_recording_and_each_user_of_a_cached_plan_has_its_own_names():
    def named(x, name):
        with record_function(name):
            return x.sort().values

    def inner_only(x):
        return x.sort().values

    f = warmed(named, X, "first")
    for _ in range(4):
        f(X, "second")
    for name in ("first", "second"):
        assert replayed(f, X, name) == [(name, "aten::sort")]
    assert replayed(warmed(inner_only, X), X) == ["aten::sort"]


def test_an_exit_closes_the_ranges_that_are_open():
    def checked(x):
        with record_function("outer"), record_function("inner"):
            return x.sort().values if x.sum() > 0 else x

    f = warmed(checked, X)
    assert tree(f, -X) == [("outer", "inner")] * 2


def test_kernels_that_run_without_the_gil_on_another_thread():
    def large(x):
        with record_function("first"):
            y = x @ x
        with record_function("second"):
            return y @ x

    x, results = torch.eye(400), []
    f = warmed(large, x)
    thread = threading.Thread(target=lambda: results.append(f(x)))
    assert replayed(f, x) == ["first", "second"]
    with profile():
        thread.start()
        thread.join()
    assert torch.equal(results[0], x)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_trace_compiled_interpreted_trained_and_inside_jit(dynamic):
    traced, expected = ostinato.trace(staged, (X,), dynamic=dynamic), tree(staged, X)
    traced(X)
    assert replayed(traced, X) == expected
    with torch.autograd.set_detect_anomaly(True):
        assert tree(traced, X) == expected
    x = X.clone().requires_grad_()
    for _ in range(4):
        traced(x)
    assert replayed(traced, x) == expected

    def outer(x):
        with record_function("around"):
            return traced(x)

    assert replayed(warmed(outer, X), X) == [("around", *expected)]
    assert tree(copy.deepcopy(traced), X) == expected


@pytest.mark.filterwarnings("ignore::ostinato.EagerWarning")
def test_regions():
    def split(x):
        with record_function("around"):
            x = staged(x)
            print(end="")
            x = staged(x)
        return x

    f = ostinato.jit(split)
    for _ in range(12):
        f(X)
    before = f.stats
    assert tree(f, X) == tree(split, X)
    assert f.stats.region_replays == before.region_replays + 2
    assert f.stats.recordings == before.recordings

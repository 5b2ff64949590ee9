"""`warm_up` finishes the compiling, leaves no trace, and says what it has not covered."""

import asyncio
import concurrent.futures
import contextvars
import copy
import functools
import queue
import random
import sys
import types
import warnings
import weakref

import numpy
import pytest
import torch
from torch import nn

import ostinato


def limiter(x):
    y = (3 * x).tanh() + x
    return y / y.abs().max() if y.abs().max() > 4 else y


def replays(fast, *args, **kwargs):
    """Returns whether a call only replays."""
    before = fast.stats
    fast(*args, **kwargs)
    after = fast.stats
    made = [(each.recordings, each.compiles, each.cache_hits) for each in (before, after)]
    return after.replays == before.replays + 1 and made[0] == made[1]


def test_it_names_the_side_that_it_has_not_seen():
    fast, quiet, loud = ostinato.jit(limiter), torch.zeros(8), torch.full((8,), 9.0)
    report = ostinato.warm_up(fast, [quiet])
    (gap,) = report.branches
    assert gap.what == "the condition is True"
    assert gap.source.line == limiter.__code__.co_firstlineno + 2
    assert gap.source.text in str(report)
    assert not ostinato.warm_up(fast, [loud]).branches
    assert replays(fast, quiet) and replays(fast, loud)


def test_it_knows_that_two_branches_make_four_paths():
    def both(x, y):
        x = x + 1 if x.sum() > 0 else x - 1
        return x * y if y.sum() > 0 else x / y

    fast, one = ostinato.jit(both), torch.ones(2)
    report = ostinato.warm_up(fast, [(one, 2 * one), (-one, -one)])
    assert {gap.source.line - both.__code__.co_firstlineno for gap in report.branches} == {2}
    assert not ostinato.warm_up(fast, [(one, -one), (-one, one)]).branches


def test_two_sizes_give_the_range_that_it_reports():
    def head(x):
        return x.sin() if x.shape[0] <= 100 else x.cos()

    fast = ostinato.jit(head)
    report = ostinato.warm_up(fast, [torch.ones(4), torch.ones(9)])
    assert [gap.what for gap in report.served[-1].conditions] == ["2 <= x.shape[0] <= 100"]
    ostinato.seal(fast)
    served = [replays(fast, torch.ones(size)) for size in (1, 2, 57, 100, 101)]
    assert served == [False, True, True, True, False]


def test_examples_may_be_tuples_keywords_or_single_arguments():
    fast, x = ostinato.jit(lambda x, by=2: x * by), torch.ones(3)
    report = ostinato.warm_up(fast, iter([x, (x, 3), {"x": x, "by": 4}]))
    assert (report.examples, report.eager) == (3, {})
    assert replays(fast, x) and replays(fast, x, 3) and replays(fast, x=x, by=4)


def test_many_kinds_of_example_are_not_held_to_the_budget(monkeypatch):
    monkeypatch.setattr("ostinato.replay.budget.ALLOWANCE", 1)
    fast, names = ostinato.jit(lambda x, name: x + len(name)), ["a" * n for n in range(1, 15)]
    assert not ostinato.warm_up(fast, [(torch.ones(2), name) for name in names]).eager
    assert all(replays(fast, torch.ones(2), name) for name in names)


def test_training_goes_on_as_if_there_had_been_no_warm_up():
    def trainer(model):
        optimizer = torch.optim.Adam(model.parameters())

        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step, optimizer

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.5))
    twin, x = copy.deepcopy(model), torch.randn(8, 4)
    (step, optimizer), (eager, _) = trainer(model), trainer(twin)
    fast, state = ostinato.jit(step), torch.get_rng_state()
    assert not ostinato.warm_up(fast, [x]).eager
    assert torch.equal(state, torch.get_rng_state())
    assert not optimizer.state and all(each.grad is None for each in model.parameters())
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    ostinato.seal(fast)
    assert all(replays(fast, x) for _ in range(4))
    torch.set_rng_state(state)
    for _ in range(4):
        eager(x)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


class Slotted:
    __slots__ = ("count", "unset")
    total = 0
    log = []  # noqa: RUF012


@pytest.mark.filterwarnings("ignore::ostinato.EagerWarning")
def test_every_kind_of_state_is_put_back(monkeypatch):
    settings = types.ModuleType("users_settings")
    monkeypatch.setitem(sys.modules, settings.__name__, settings)
    monkeypatch.setitem(globals(), "users_settings", settings)
    settings.calls, slotted, log, array = 0, Slotted(), [], numpy.zeros(2)
    slotted.count, rebound, history = 0, torch.zeros(2), torch.zeros(2)
    weight, raw = torch.ones(2, requires_grad=True), bytearray(b"a")
    own = torch.Generator(), random.Random(0), numpy.random.default_rng(0)

    def meddle(x):
        users_settings.calls += 1  # noqa: F821
        slotted.count, slotted.unset = slotted.count + 1, 1
        Slotted.total += 1
        Slotted.log.append(1)
        log.append(own[1].random() + own[2].random() + random.random() + numpy.random.rand())
        array[0] += own[2].spawn(1)[0].random()
        raw.append(0)
        rebound.data = torch.ones(5)
        history.add_(weight)
        return x.neg_() + torch.rand(2, generator=own[0])

    def draws():
        states = own[0].get_state().tolist(), own[1].getstate(), own[2].bit_generator.state
        return (
            *states,
            own[2].bit_generator.seed_seq.n_children_spawned,
            random.getstate(),
            numpy.random.get_state()[1].tolist(),
        )

    x, before = torch.zeros(2), draws()
    pending = (x * weight).sum()
    ostinato.warm_up(ostinato.jit(meddle), [x])
    assert (settings.calls, slotted.count, Slotted.total, log, raw) == (0, 0, 0, [], b"a")
    assert not hasattr(slotted, "unset") and not array.any() and not x.signbit().any()
    assert rebound.tolist() == history.tolist() == [0, 0] and not history.requires_grad
    assert draws() == before and not Slotted.log
    pending.backward()  # It raises if the version of `x` has moved.


@pytest.mark.filterwarnings("ignore::ostinato.EagerWarning")
def test_state_behind_weak_references_and_context_variables_is_put_back():
    first, second = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    ref, proxy = weakref.ref(first), weakref.proxy(second)
    calls = contextvars.ContextVar("calls", default=0)

    def step(x):
        calls.set(calls.get() + 1)
        return proxy(ref()(x))

    ostinato.warm_up(ostinato.jit(step), [torch.randn(3, 2)])
    assert first.num_batches_tracked == second.num_batches_tracked == calls.get() == 0


LIBRARY = """
calls, is_ready, weights, registry = 0, False, {}, {}

def step(x):
    global calls, is_ready
    if not is_ready:
        is_ready = True
        weights["w"] = x.new_zeros(2)
    registry.setdefault("kind", "plain")
    calls += 1
    return weights["w"].add_(x)
"""


def test_an_installed_library_keeps_its_set_up_and_nothing_else():
    library = {}
    exec(compile(LIBRARY, "/lib/site-packages/library.py", "exec"), library)
    fast = ostinato.jit(library["step"])
    for _ in range(2):  # The second time, it replays from the start.
        assert not ostinato.warm_up(fast, [torch.ones(2)]).eager
        assert [library[name] for name in ("calls", "weights", "is_ready")] == [0, {}, False]
        assert library["registry"] == {"kind": "plain"}
    assert fast(torch.ones(2)).tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore::ostinato.EagerWarning")
def test_a_loader_a_pool_and_a_queue_are_not_wound_back():
    class Counted(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(1000))

    batches, sent = iter(torch.utils.data.DataLoader(Counted())), queue.Queue()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:

        def step():
            pool.submit(sent.put, next(batches).item()).result()

        ostinato.warm_up(ostinato.jit(step), [()])
        assert sent.qsize() == batches._num_yielded == next(batches) > 0
        assert len(pool._threads) == 1


def test_an_event_loop_that_it_reaches_keeps_its_timers():
    class Server:
        @ostinato.jit
        def answer(self, x):
            return x + 1

    async def beat():
        while True:
            await asyncio.sleep(0.001)
            beats.put_nowait(1)

    async def serve():
        server = Server()
        server.task = asyncio.create_task(beat())
        await asyncio.to_thread(ostinato.warm_up, server.answer, [torch.ones(2)])
        for _ in range(beats.qsize() + 2):
            await asyncio.wait_for(beats.get(), 20)

    beats = asyncio.Queue()
    asyncio.run(serve())


@pytest.mark.filterwarnings("ignore::ostinato.EagerWarning")
@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize("is_made", [False, True])
def test_a_model_that_a_cache_holds_is_put_back(size, is_made):
    @functools.lru_cache(size)
    def models():
        return {"norm": nn.BatchNorm1d(2)}

    if is_made:
        models()
    ostinato.warm_up(ostinato.jit(lambda x: models()["norm"](x)), [torch.randn(3, 2)])
    assert models()["norm"].num_batches_tracked == 0 and models.cache_info().misses == 1


@pytest.mark.filterwarnings("ignore::ostinato.EagerWarning")
def test_state_that_it_imports_and_hooks_that_it_adds_are_put_back(monkeypatch):
    settings = types.ModuleType("users_settings")
    monkeypatch.setitem(sys.modules, settings.__name__, settings)
    settings.handles, weight = [], torch.ones(2, requires_grad=True)

    def loss(x):
        from users_settings import handles

        if not handles:
            handles.append(weight.register_hook(lambda grad: 2 * grad))
        return (weight * x).sum()

    ostinato.warm_up(ostinato.jit(loss), [torch.ones(2)])
    assert not settings.handles
    loss(torch.ones(2)).backward()
    assert weight.grad.tolist() == [2, 2]


@pytest.mark.filterwarnings("ignore::ostinato.EagerWarning")
def test_what_cannot_be_put_back_is_named_and_the_rest_still_is():
    log, view, weight = [], torch.zeros(4)[:2], torch.ones(2, requires_grad=True)
    state = torch.get_rng_state()
    with pytest.raises(RuntimeError, match="gave a view an autograd history"):
        ostinato.warm_up(ostinato.jit(lambda: log.append(view.add_(weight * torch.rand(2)))), [()])
    assert not log and not view.any() and torch.equal(state, torch.get_rng_state())


@pytest.mark.filterwarnings("ignore::ostinato.EagerWarning")
def test_its_own_calls_do_not_use_up_a_cache():
    class Decoder:
        def __init__(self):
            self.cache, self.at = torch.zeros(6, 2), 0

        @ostinato.jit
        def step(self, x):
            self.cache[self.at] = x
            self.at += 1
            return self.cache.sum(0)

    own, x = Decoder(), torch.ones(2)
    assert not ostinato.warm_up(own.step, [x] * 8).eager
    assert [own.step(x)[0].item() for _ in range(6)] == [1, 2, 3, 4, 5, 6]


def test_an_example_that_later_ones_push_out_is_reported(monkeypatch):
    monkeypatch.setattr("ostinato.replay.symbolic.executable.MAX_SPECIALISED", 2)
    traced = ostinato.trace(lambda x: x + 1, torch.ones(3, 4))
    examples = [torch.ones(0, size) for size in (2, 3, 4)]
    report = ostinato.warm_up(traced, examples)
    ostinato.seal(traced)
    assert [at for at, x in enumerate(examples) if not replays(traced, x)] == [0]
    assert list(report.eager) == [0] and "make room" in report.eager[0].what


def test_a_cache_of_functools_is_left_whole():
    half = functools.lru_cache(2)(lambda n: n / 2)
    half(0), half(1)
    with warnings.catch_warnings(action="ignore"):
        ostinato.warm_up(ostinato.jit(lambda x, n: x * half(n)), [(torch.ones(2), 5)])
    misses = half.cache_info().misses
    assert (half(5), half.cache_info().misses) == (2.5, misses)


def test_a_philox_stream_stays_where_it_was():
    stream = ostinato.Philox(1, 5)
    fast = ostinato.jit(lambda x: x + torch.rand_like(x), rng=stream)
    assert not ostinato.warm_up(fast, [torch.ones(4)]).eager
    assert stream.offset == 5


def test_memory_that_is_read_only_is_not_written(tmp_path):
    numpy.save(tmp_path / "table.npy", numpy.array([1, float("nan")], numpy.float32))
    with warnings.catch_warnings(action="ignore"):
        table = torch.from_numpy(numpy.load(tmp_path / "table.npy", mmap_mode="r"))
    assert not ostinato.warm_up(ostinato.jit(lambda x: x + table), [torch.ones(2)]).eager


def test_an_error_names_its_example_and_changes_nothing():
    total = torch.zeros(2)
    fast = ostinato.seal(ostinato.jit(lambda x: total.add_(1) + x))
    with pytest.raises(RuntimeError, match=r"examples\[1\]"):
        ostinato.warm_up(fast, [torch.ones(2), torch.ones(3)])
    assert not total.any()
    assert "sealed" in fast.explain()


def test_a_decorated_method_keeps_what_was_compiled():
    class Filter:
        def __init__(self):
            self.last = torch.zeros(2)

        @ostinato.jit
        def step(self, x):
            self.last = self.last * 0.5 + x
            return self.last

    own = Filter()
    ostinato.warm_up(own.step, [torch.ones(2)])
    assert not own.last.any()
    assert replays(own.step, torch.ones(2))


def test_it_warms_regions_and_says_why_the_whole_is_eager():
    def chatty(x):
        y = (x * 2).sin().cos().exp() + 1
        print(end="")
        return (y * 2).sin().cos().exp() + 1

    fast, x = ostinato.jit(chatty), torch.ones(3)
    with pytest.warns(ostinato.EagerWarning):
        report = ostinato.warm_up(fast, [x])
    assert "print()" in report.eager[0].what and len(report.served) == 2
    before = fast.stats.region_replays
    torch.testing.assert_close(fast(x), chatty(x))
    assert fast.stats.region_replays == before + 2


def test_a_trace_reports_its_sizes_and_a_module_its_missing_backward():
    model = nn.Linear(3, 2)
    traced = ostinato.trace(model, torch.ones(4, 3))
    with torch.no_grad():
        text = str(ostinato.warm_up(traced, [torch.ones(4, 3), torch.ones(1, 3)]))
    assert "input.shape[0] >= 2" in text and "input.shape[0] == 1" in text
    fast = ostinato.jit(model)
    assert ostinato.warm_up(fast, [torch.ones(4, 3)]).lacks_backward
    fast(torch.ones(4, 3)).sum().backward()
    assert not ostinato.warm_up(fast, [torch.ones(4, 3)]).lacks_backward


@pytest.mark.parametrize(
    ("f", "examples", "error", "words"),
    [
        (limiter, [torch.ones(2)], TypeError, "what jit, trace or load returned, not function"),
        (ostinato.jit(limiter), torch.ones(2, 2), TypeError, "a list with an item for each call"),
        (ostinato.jit(limiter), [], ValueError, "at least one example"),
        (ostinato.jit(nn.LazyLinear(2)), [torch.ones(2)], ValueError, "lazy module"),
    ],
)
def test_bad_input_is_named(f, examples, error, words):
    with pytest.raises(error, match=words):
        ostinato.warm_up(f, examples)

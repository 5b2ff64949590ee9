"""What operators do besides computing: effects of custom ones, warnings, and new memory."""

import gc
import itertools
import logging
import warnings

import pytest
import torch
from support.same import CALLS, calls, compare, outcome, replays

import ostinato

NUMBERS = itertools.count()


def custom(body):
    return torch.library.custom_op(
        f"effect_tests::op{next(NUMBERS)}", body, mutates_args=(), schema="(Tensor x) -> Tensor"
    )


@pytest.mark.parametrize(
    "rest",
    [
        lambda y, n: y[n],
        lambda y, n: y.long() // (7 - n),
        lambda y, n: torch.linalg.cholesky((y - n).diag()),
    ],
)
@pytest.mark.parametrize("effect", ["list", "tensor", "print", "log"])
def test_an_effect_happens_once_in_a_call_that_fails(rest, effect, capsys, caplog):
    def scenario(wrap):
        log, count = [], torch.zeros(())
        act = {
            "list": lambda: log.append(1),
            "tensor": lambda: count.add_(1),
            "print": lambda: print("called"),
            "log": lambda: logging.getLogger("effects").warning("called"),
        }[effect]
        caplog.clear()
        noted = custom(lambda x: (act(), x.clone())[1])
        f = wrap(lambda x, n: rest(noted(x), n))
        found = [outcome(f, torch.ones(3), torch.tensor([n])) for n in [0] * CALLS + [7]]
        return found, log, count, capsys.readouterr().out, len(caplog.records)

    _, (message,) = compare(scenario)
    assert "can fail" in message


@pytest.mark.parametrize("by_index", [False, True])
def test_an_operator_that_fails_after_its_own_effect(by_index):
    def scenario(wrap):
        log = []

        def raising(x):
            log.append(1)
            if x.sum() > 5:
                raise ValueError("too large")
            return x.clone()

        noted = custom((lambda x: (log.append(1), x[x.long()])[1]) if by_index else raising)
        f = wrap(lambda x: noted(x))
        return [outcome(f, torch.full((3,), n)) for n in [0.0] * CALLS + [7.0]], log

    compare(scenario)


@replays
def test_an_effect_that_nothing_can_undo_is_replayed(wrap):
    log = []
    noted = custom(lambda x: (log.append(float(x.sum())), x.clone())[1])
    f = wrap(lambda x, n: (noted(x[n]) @ x[:1]).tanh().sum())
    return [outcome(f, torch.ones(3), torch.tensor([n])) for n in [0] * CALLS + [7]], log


def warned(f, *args, action="always"):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(action)
        outcome(f, *args)
    return [(str(w.message), w.filename, w.lineno) for w in caught if w.category is UserWarning]


@pytest.fixture
def warn_always():
    torch.set_warn_always(True)
    yield
    torch.set_warn_always(False)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.T + 1,
        lambda x: x[:1, :1, :1].std(),
        lambda x: x[torch.ones(2, dtype=torch.uint8)],
        lambda x: torch.add(x, 1, out=x.new_ones(3)),
    ],
)
def test_a_warning_from_cpp_comes_at_each_call(function, warn_always):
    def scenario(wrap):
        f, x = wrap(function), torch.ones(2, 2, 2)
        found = [warned(f, x, action=action) for action in ["ignore"] * 5 + ["always"] * 5]
        assert all(found[5:])
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            warnings.filterwarnings("ignore", "ostinato")
            return found, outcome(f, x)

    filters = list(warnings.filters)
    (f,), _ = compare(scenario)
    assert f.stats.replays
    assert warnings.filters == filters


@pytest.fixture
def deterministic():
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.bool, torch.complex64])
def test_empty_is_filled_once_torch_is_deterministic(dtype, deterministic):
    def scenario(wrap):
        def half_filled(x):
            out = x.new_empty(4)
            out[:2] = x
            return out

        f, x = wrap(half_filled), torch.ones(2, dtype=dtype)
        torch.use_deterministic_algorithms(False)
        before = calls(lambda: f(x)[:2])
        torch.use_deterministic_algorithms(True)
        return before, calls(lambda: f(x))

    (f,), _ = compare(scenario)
    assert f.stats.compiles == 2


@torch.library.custom_op("operator_effects::allocating", mutates_args=())
def allocating(x: torch.Tensor) -> torch.Tensor:
    return x * len([[] for _ in range(5000)])


def test_a_collection_inside_an_operator_is_no_effect_of_it():
    phases = []
    f = ostinato.jit(lambda x: allocating(allocating(x)).cumprod(0))
    gc.callbacks.append(callback := lambda phase, info: phases.append(phase))
    try:
        for _ in range(5):
            assert f(torch.ones(1)).item() == 5000**2
    finally:
        gc.callbacks.remove(callback)
    assert phases and f.stats.replays and not f.stats.eager_calls

import copy
import random
import warnings

import numpy
import pytest
import torch
from support.traces import assert_same, from_code, line_of, reloaded, traced
from torch import nn

from ostinato import TraceInputError, TracerWarning, TracingCheckError, check, trace

pytestmark = pytest.mark.filterwarnings("ignore::ostinato.TracerWarning")


def warnings_of(program, *inputs, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        made = trace(program, inputs, **options)
    return made, [each for each in caught if each.category is TracerWarning]


FROZEN = {
    "item": (lambda x: x * x.sum().item(), "value goes from a tensor to Python"),
    "float": (lambda x: x * float(x[0]), "value goes from a tensor to Python"),
    "tolist": (lambda x: x * sum(x.tolist()), "value goes from a tensor to Python"),
    "numpy": (lambda x: x * float(x.numpy().sum()), "value goes from a tensor to Python"),
    "branch": (lambda x: x + 1 if x.sum() > 0 else x, "value goes from a tensor to Python"),
    "len": (lambda x: x / len(x), r"x.shape[0]"),
    "range": (lambda x: sum(x[i] for i in range(x.shape[0])), "becomes a Python number"),
    "branch on size": (lambda x: x + 1 if x.shape[0] < 4 else x, "branch taken depends on sizes"),
}


@pytest.mark.parametrize("name", FROZEN)
def test_what_is_frozen_warns_at_its_line_and_is_then_checked(name):
    (program, message), x = FROZEN[name], torch.ones(3)
    made, found = warnings_of(program, x)
    assert message in str(found[0].message)
    assert {(each.filename, each.lineno) for each in found} == {(__file__, line_of(program, 0))}
    other = -torch.ones(3 if "value" in message else 5)
    for runnable in (made, reloaded(made), from_code(made)):
        assert_same(runnable, program, x)
        with pytest.raises((TraceInputError, AssertionError)) as caught:
            runnable(other)
        assert caught.type is AssertionError or f":{line_of(program, 0)}" in str(caught.value)


ARRAY = numpy.arange(6.0).reshape(3, 2)
LOST = {
    "array": (lambda x: x + torch.from_numpy(ARRAY).sum(), "NumPy array"),
    "copied array": (lambda x: x + torch.tensor(ARRAY[:, 0]), "NumPy array"),
    "python draw": (lambda x: x * random.random(), "Python's or NumPy's generator"),
    "numpy draw": (lambda x: x * numpy.random.rand(), "Python's or NumPy's generator"),
    "reshaped": (lambda x: x.unsqueeze_(0) + 1, "another shape"),
    "text": (lambda x: (str(x), x + 1)[1], "into text"),
    "address": (lambda x: (x.data_ptr(), x + 1)[1], "data_ptr"),
    "seed": (lambda x: (torch.manual_seed(123), x + 1)[1], "seeds or sets"),
    "hook": (lambda x: x.requires_grad_().register_hook(print) and x + 1, "register_hook"),
}


@pytest.mark.parametrize("name", LOST)
def test_what_a_trace_will_not_repeat_warns(name):
    program, message = LOST[name]
    _, found = warnings_of(program, torch.ones(3), check_trace=False, dynamic="draw" not in name)
    assert message in str(found[0].message)
    assert found[0].filename == __file__


def test_a_changed_container_warns():
    _, (warning,) = warnings_of(lambda xs: xs.pop() + 1, [torch.ones(2)], check_trace=False)
    assert "changes the container `xs`" in str(warning.message)


def test_what_is_exact_gives_no_warning():
    def program(x):
        rows, columns = x.size()
        assert columns < 100
        return x.view(rows * columns) * torch.tensor(2.0).item() / x.numel() ** 0.5

    assert_same(traced(program, torch.randn(3, 4)), program, torch.randn(5, 2))


def test_a_mask_selects_any_number_of_elements():
    def positives(x):
        chosen = x[x > 0]
        return chosen * 2, chosen.view(-1, 1).sum() / chosen.shape[0]

    made = traced(positives, torch.tensor([1.0, -1, 2, 3]))
    for runnable in (made, reloaded(made), from_code(made)):
        assert_same(runnable, positives, torch.tensor([1.0, 2, -3, -4, 5, 6]))


def test_a_refused_call_changes_nothing():
    def program(x):
        x.add_(1)
        return x * 2 if x.sum() > 0 else x

    made, x = trace(program, torch.ones(2)), torch.full((2,), -5.0)
    with pytest.raises(TraceInputError):
        made(x)
    assert x.tolist() == [-5, -5]


def failure(program, example, **options):
    with pytest.raises(TracingCheckError) as caught:
        trace(program, example, **options)
    return str(caught.value), {problem.kind for problem in caught.value.report.problems}


def test_a_loop_over_a_size_is_caught():
    def total(x):
        found = x[0]
        for i in range(1, x.size(0)):
            found = found + x[i]
        return found

    text, kinds = failure(total, torch.randn(3, 4), check_inputs=[(torch.randn(5, 4),)])
    assert kinds == {"graph", "node", "invalid"}
    assert f"test_checking.py:{line_of(total, 2)}  for i in range" in text
    assert "With check_inputs[0]:" in text
    assert "aten.select.int(x, 0, 4)" in text


def test_a_memoised_tensor_is_caught():
    cache = {}

    def shifted(x):
        if not cache:
            cache["shift"] = torch.rand(4)
        return x + cache["shift"]

    text, kinds = failure(shifted, torch.randn(3, 4))
    assert kinds == {"graph", "node", "generator"}
    assert f"test_checking.py:{line_of(shifted, 2)}  cache" in text
    assert f"test_checking.py:{line_of(shifted, 3)}  return x" in text


@pytest.mark.parametrize(
    "noisy",
    [
        lambda x: x + torch.from_numpy(numpy.random.rand(4)),
        lambda x: x + torch.tensor(numpy.random.rand(300)).sum(),
        lambda x: x + numpy.random.rand(),
        lambda x: x * random.random(),
    ],
)
def test_a_random_constant_is_caught(noisy):
    text, kinds = failure(noisy, torch.randn(3, 4))
    assert kinds >= {"constant", "output"}
    assert f"test_checking.py:{line_of(noisy, 0)}  lambda" in text
    assert "difference" in text


def test_a_branch_on_values_is_caught():
    def program(x):
        if x.sum() > 0:
            return x.sin()
        return x.cos()

    report = check(program, [(torch.ones(2),), (-torch.ones(2),)])
    assert not report.ok
    assert {(p.inputs, p.kind) for p in report.problems} == {
        ("inputs[1]", kind) for kind in ("graph", "node", "invalid")
    }
    assert "-%" in str(report)
    assert "aten.cos" in str(report)


def test_a_write_that_the_trace_misses_is_caught():
    def program(x):
        if not torch.jit.is_tracing():
            x.add_(1)
        return torch.ones(1)

    assert failure(program, torch.zeros(2))[1] == {"mutation"}


def test_a_gradient_that_the_trace_misses_is_caught():
    def program(x):
        y = x * 2
        y.register_hook(lambda grad: grad * 3)
        return y + 1

    assert failure(program, torch.zeros(2, requires_grad=True))[1] == {"gradient"}


def test_a_seed_that_the_trace_misses_is_caught():
    def program(x):
        torch.manual_seed(5)
        return x

    torch.manual_seed(0)
    assert failure(program, torch.zeros(2))[1] == {"generator"}
    assert torch.initial_seed() == 0


def test_a_buffer_that_is_rebound_is_caught_and_put_back():
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(2))

        def forward(self, x):
            self.mean = (self.mean + x) / 2
            return x * 2

    model = Average()
    mean = model.mean
    assert "mutation" in failure(model, torch.ones(2))[1]
    assert model.mean is mean


def test_random_and_stateful_programs_pass_and_nothing_changes():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    own = torch.Generator().manual_seed(1)
    inputs = [(torch.randn(rows, 4),) for rows in (3, 5)]

    def state():
        return model.state_dict(), inputs, torch.get_rng_state(), own.get_state()

    before = copy.deepcopy(state())
    report = check(lambda x: model(x.mul_(2)) + torch.rand(4, generator=own), inputs)
    assert report.ok, report
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


def test_uninitialised_memory_is_no_difference():
    assert check(lambda x: (torch.empty(1000), torch.empty_like(x)), [torch.randn(300)]).ok


def test_the_tolerance_decides():
    def program(x):
        return x if torch.jit.is_tracing() else x * 1.001

    assert not check(program, [torch.ones(2)], dynamic=False).ok
    assert check(program, [torch.ones(2)], dynamic=False, check_tolerance=1e-2).ok


def test_check_inputs_must_be_a_list():
    with pytest.raises(TypeError, match="list with the inputs of each call"):
        trace(torch.sin, torch.ones(2), check_inputs=torch.ones(2))

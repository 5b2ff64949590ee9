"""The guide's ways to find a NaN name the line that it comes from."""

import pytest
import torch
from support.pages import warmed
from torch.autograd import set_detect_anomaly

import ostinato

pytestmark = pytest.mark.filterwarnings("ignore:Error detected in", "ignore:.*anomaly detection")

LINE = r"test_finding_nan.py:\d+  length = x.square"


def norm(x):
    length = x.square().sum().sqrt()
    return length.tanh()


def leaf(value):
    return torch.full((3,), value, requires_grad=True)


def raised_by_backward(result):
    with set_detect_anomaly(True), pytest.raises(RuntimeError) as raised:
        result.backward()
    return str(raised.value)


@pytest.mark.parametrize("sizes", [(3, 3, 3, 3, 3), (2, 3, 4, 5, 6, 7)])
def test_anomaly_detection_of_only_a_replays_backward(sizes):
    f = ostinato.jit(norm)
    for size in sizes:
        f(torch.ones(size, requires_grad=True)).backward()
    before = f.stats.replays
    first, second = raised_by_backward(f(leaf(0.0))).split("\n")
    assert f.stats.replays == before + 1 and first == raised_by_backward(norm(leaf(0.0)))
    assert second.startswith("  backward of test_finding_nan.py") and "length = " in second
    x = leaf(1.0)
    results = f(x), norm(x)
    with set_detect_anomaly(True):
        torch.testing.assert_close(*(torch.autograd.grad(result, x) for result in results))


def test_a_nan_that_a_later_step_drops_is_found_as_in_eager():
    def masked(x):
        return norm(x.relu())

    found = raised_by_backward(warmed(masked, leaf(1.0))(leaf(-1.0)))
    assert found.startswith(raised_by_backward(masked(leaf(-1.0))))


def test_a_nan_in_a_gradient_that_nobody_wants_is_no_anomaly():
    base, exponent = leaf(-2.0), leaf(2.0)
    result = warmed(lambda a, b: (a**b).sum(), base, exponent)(base, exponent)
    with set_detect_anomaly(True):
        assert torch.autograd.grad(result, base)[0].tolist() == [-4.0] * 3


def test_the_traceback_of_a_loaded_trace_ends_at_the_traced_line(tmp_path):
    ostinato.trace(norm, (torch.ones(3),), dynamic=False).save(tmp_path / "a.ost", source=True)
    loaded = ostinato.load(tmp_path / "a.ost")
    with pytest.warns(UserWarning, match=f"In the trace, at {LINE}"), set_detect_anomaly(True):
        assert "PowBackward0" in raised_by_backward(loaded(leaf(0.0)))

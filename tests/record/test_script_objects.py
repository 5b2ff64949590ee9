"""A script object is guarded by identity, and only operators may use it."""

import pathlib

import pytest
import torch
from support.same import calls, compare, replays
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:.*quantiz")


@pytest.fixture
def new_queue():
    """The class of a queue of tensors in C++, which torch ships for its own tests."""
    torch.ops.load_library(pathlib.Path(torch.__file__).parent / "lib" / "libtorchbind_test.so")
    return lambda: torch.classes._TorchScriptTesting._TensorQueue(torch.zeros(2))


@replays
def test_packed_weights_are_replaced(wrap):
    net = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 3)), {nn.Linear})
    f = wrap(net)
    seen = calls(f, (2, 4))
    weight = torch.quantize_per_tensor(torch.ones(3, 4), 0.1, 0, torch.qint8)
    net[0].set_weight_bias(weight, torch.ones(3))
    return seen + calls(f, (2, 4))


def test_an_operator_changes_the_object_at_each_replay(new_queue):
    def scenario(wrap):
        queue = new_queue()
        calls(wrap(lambda x: torch.ops._TorchScriptTesting.queue_push(queue, x * 2)), 2)
        return queue.get_raw_queue()

    (wrapper,), messages = compare(scenario)
    assert wrapper.stats.replays, messages


def test_no_exit_follows_such_a_change(new_queue):
    def scenario(wrap):
        queue = new_queue()

        def push(x):
            torch.ops._TorchScriptTesting.queue_push(queue, x * 2)
            return 1 if x.sum() > 0 else 2

        f = wrap(push)
        return [f(torch.full((2,), sign)) for sign in [1.0] * 6 + [-1.0]], queue.size()

    compare(scenario)


@pytest.mark.parametrize("size", [lambda q: q.size(), lambda q: getattr(q, "si" + "ze".lower())()])
def test_python_may_not_use_its_methods(new_queue, size):
    def scenario(wrap):
        queue = new_queue()
        f = wrap(lambda x: x * size(queue))
        seen = calls(f, 2)
        queue.push(torch.ones(2))
        return seen + calls(f, 2)

    (wrapper,), _ = compare(scenario)
    assert not wrapper.stats.replays

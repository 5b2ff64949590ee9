"""Results that share memory behave as eager's views do."""

import pytest
import torch
from support.traces import traced

VIEWS = {
    "flatten": lambda x: x.flatten(),
    "row": lambda x: x[1],
    "detach": lambda x: x.detach().t(),
    "split": lambda x: x.unbind(1)[2],
    "dtype": lambda x: x.view(torch.int32),
    "beside work": lambda x: (x * 2, x[:, 1:])[1],
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_write_through_a_view_of_an_input_is_seen_by_autograd(name):
    made = traced(VIEWS[name], torch.ones(2, 3), dynamic=name == "row")
    for _ in range(2):
        x = torch.arange(9.0).view(3, 3)[1:]
        loss = (torch.ones(3, requires_grad=True) * x).sum()
        found, expected = made(x), VIEWS[name](x)
        assert found.data_ptr() == expected.data_ptr()
        assert (found.stride(), found._is_view()) == (expected.stride(), expected._is_view())
        found.mul_(5)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_results_that_share_memory_share_a_version():
    def program(x):
        y = x * 2
        return y[1], y, y.t()

    made = traced(program, torch.ones(2, 3), dynamic=False)
    row, whole, turned = made(torch.ones(2, 3))
    row.add_(1)
    assert turned.tolist() == [[2, 3]] * 3
    assert row._version == whole._version == turned._version == 1
    assert made.stats.replays == 1


def test_a_view_of_an_input_with_other_strides_is_no_copy():
    made, x = traced(lambda x: (x[0], x + 1), torch.ones(2, 3), dynamic=False), torch.ones(3, 2)
    made(x.t())[0].zero_()
    assert x.tolist() == [[0, 1]] * 3

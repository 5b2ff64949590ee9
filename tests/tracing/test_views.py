"""Results that share memory behave as eager's views do."""

import pytest
import torch
from support.traces import traced

import ostinato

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


def test_a_write_reaches_a_sparse_input_that_shares_its_memory():
    def fn(values, sparse):
        values.add_(1)
        return sparse @ torch.ones(2, 1)

    def inputs():
        values = torch.ones(2)
        return values, torch.sparse_coo_tensor([[0, 1], [0, 1]], values, check_invariants=False)

    made = ostinato.trace(fn, inputs(), dynamic=False, check_trace=False)
    assert [made(*inputs()).flatten().tolist() for _ in range(3)] == [[2, 2]] * 3


def test_a_warm_trace_still_refuses_a_dense_tensor_for_a_sparse_one():
    sparse = torch.eye(2).to_sparse()
    made = ostinato.trace(lambda s, x: s @ x, (sparse, torch.ones(2, 1)), dynamic=False)
    assert [made(sparse, torch.ones(2, 1)).sum() for _ in range(2)] == [2, 2]
    assert made.stats.replays == 2
    with pytest.raises(ostinato.TraceInputError, match="a dense"):
        made(torch.eye(2), torch.ones(2, 1))


def test_a_warm_trace_still_refuses_another_storage_offset():
    base = torch.arange(6.0)
    made = ostinato.trace(lambda x: x.as_strided((2,), (1,), 1) * 2, base[:4], dynamic=False)
    assert [made(base[:4]).tolist() for _ in range(2)] == [[2, 4]] * 2
    with pytest.raises(ostinato.TraceInputError, match="offset 2"):
        made(base[2:])

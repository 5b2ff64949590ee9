"""An archive holds every element that its trace can read, and no data from around them."""

import io

import numpy
import pytest
import torch
from torch import nn

import ostinato

PRIVATE = 123456.789


def table():
    """Its first column is public."""
    rows = torch.full((50, 8), PRIVATE)
    rows[:, 0] = torch.arange(50)
    return rows


def saved(model, example):
    """Return the loaded trace, and whether its file holds a private element."""
    file = io.BytesIO()
    ostinato.trace(model, example).save(file)
    file.seek(0)
    return ostinato.load(file), numpy.float32(PRIVATE).tobytes() in file.getvalue()


READERS = {
    "a column": lambda x, t: x.sum() * t[:, 0],
    "a chain of views": lambda x, t: x.sum() * t.t().detach().unbind()[0].view(5, 10),
    "as many rows as the input has": lambda x, t: x * t[: x.shape[0], 0],
    "later rows": lambda x, t: x[:, None] * t[3:][: x.shape[0], :1],
    "its sizes": lambda x, t: x.sum() + torch.ones_like(t),
    "its dtype": lambda x, t: x + t.new_ones(x.shape),
}


@pytest.mark.parametrize("name", READERS)
def test_a_captured_tensor_is_saved_only_where_it_is_read(name):
    rows = table()
    loaded, leaks = saved(lambda x: READERS[name](x, rows), torch.ones(9))
    assert not leaks
    for length in (9, 2, 47):
        x = torch.randn(length)
        torch.testing.assert_close(loaded(x), READERS[name](x, rows))


@pytest.mark.parametrize(
    "read",
    [
        lambda x, t: t.view(-1)[: x.shape[0]],
        lambda x, t: t[-x.shape[0] :, 1],
        lambda x, t: t[: x.shape[0], : x.shape[0] // 7],
        lambda x, t: t[:, 0].as_strided((5,), (3,)),
        lambda x, t: t[:, 1][x.long()],
    ],
)
def test_all_that_any_call_can_read_is_saved(read):
    rows = torch.randn(50, 8)
    loaded, _ = saved(lambda x: read(x, rows) * 2, torch.arange(21.0))
    for length in (21, 15, 50):
        x = torch.arange(float(length))
        assert torch.equal(loaded(x), read(x, rows) * 2)


def test_a_module_keeps_its_state_and_nothing_around_it():
    model = nn.Linear(50, 1)
    model.weight = nn.Parameter(table()[:, :1].t())
    model.weight.grad = torch.full((1, 50), PRIVATE)
    model.examples = table()
    model.register_buffer("last_batch", table(), persistent=False)
    model.register_buffer("unread", table().t().contiguous()[0])
    loaded, leaks = saved(model, torch.full((3, 50), PRIVATE))
    assert not leaks and not hasattr(loaded, "last_batch")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), check_stride=True)


@pytest.mark.parametrize(
    "spans", [(slice(4), slice(12)), (slice(12), slice(4)), (slice(6), slice(4, 12))], ids=str
)
def test_storages_over_one_array_still_share_it(spans):
    array, model = numpy.arange(12, dtype="float32"), nn.ReLU()
    for name, span in zip("ab", spans):
        model.register_buffer(name, torch.from_numpy(array[span]))
    loaded, _ = saved(model, torch.ones(3))
    for each in (model, loaded):
        each.a.add_(100)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())

import io

import pytest
import torch
import torch.nn.functional as F
from support.traces import assert_same, needs_torchscript, traced
from torch import nn

from ostinato import TraceInputError, TracerWarning, trace

pytestmark = [
    needs_torchscript,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"),
]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Dropout())
        self.head = nn.Linear(2, 3)

    def forward(self, x, scale: float = 0.5):
        x = self.stem(x)
        batch, channels, length = x.size()
        rows = x.transpose(1, 2).reshape(batch * length, channels // 2, 2) / length * scale
        steps = torch.arange(length - 1, device=x.device, dtype=x.dtype)
        return self.head(rows).softmax(-1), [F.pad(x, [1, 0])[:, :, 2:] + steps]


@pytest.mark.parametrize("make", ["trace", "script"])
def test_sizes_stay_symbolic_through_torchscript(make):
    model, x, buffer = Net().eval(), torch.randn(3, 2, 6), io.BytesIO()
    torch.jit.save(
        torch.jit.trace(model, x) if make == "trace" else torch.jit.script(model), buffer
    )
    buffer.seek(0)
    made = traced(torch.jit.load(buffer), x)
    assert_same(made, model, torch.randn(5, 2, 9))


def repeated(x, times: int):
    parts = [x]
    for _ in range(times):
        parts.append(parts[-1] * 2)
    if bool(x.sum() > 0):
        return torch.stack(parts)
    return x


def test_a_scripted_loop_is_unrolled_and_a_branch_is_checked():
    scripted = torch.jit.script(repeated)
    with pytest.warns(TracerWarning, match="value goes from a tensor"):
        made = trace(lambda x: scripted(x, times=2), torch.ones(2))
    assert_same(made, lambda x: repeated(x, 2), torch.ones(5))
    with pytest.raises(TraceInputError):
        made(-torch.ones(2))


def without_grad(x):
    with torch.no_grad():
        scale = x.exp()
    return x * scale


def test_torchscript_runs_what_only_it_knows():
    made = traced(torch.jit.script(without_grad), torch.ones(2, requires_grad=True), dynamic=False)
    x = torch.zeros(2, requires_grad=True)
    assert torch.autograd.grad(made(x).sum(), x)[0].tolist() == [1, 1]


def inquiring(x, other: torch.Tensor | None):
    if other is None or x is other or x.requires_grad:
        return x
    return x * 2 if torch.is_grad_enabled() else x * 3


def test_what_scripted_code_asks_is_assumed():
    x, y = torch.ones(2), torch.ones(2)
    made = traced(torch.jit.script(inquiring), x, y, dynamic=False)
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            assert_same(made, inquiring, x, y)
    for args in ((x, x), (torch.ones(2, requires_grad=True), y)):
        with pytest.raises(TraceInputError):
            made(*args)

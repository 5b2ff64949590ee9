"""Our rules for sizes give eager's sizes and strides, wherever their assumptions hold."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ostinato.ir.graph import leaves
from ostinato.ir.specialise import Unfit, bind, specialise
from ostinato.record.functions import fused_paths_allowed
from ostinato.record.recorder import Recorder
from ostinato.record.sizes.generalise import generalise
from ostinato.record.sizes.layouts import Layouts

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore")


def index(x):
    return torch.zeros_like(x, dtype=torch.long)


def fused(layer):
    layer.eval().requires_grad_(False)
    return layer


ENCODER = fused(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True))
ATTENTION = fused(nn.MultiheadAttention(4, 2, batch_first=True))

# A letter is a size that varies, and a digit is one that does not.
PROGRAMS = [
    ("abc bc a1c", lambda x, y, z: torch.where(x > y, z, x.exp()).addcmul_(y, z)),
    ("ab b", lambda x, y: (x.clone().copy_(y), x.masked_fill(y > 0, 1), 1 - x, x.double())),
    ("ab", lambda x: (F.gelu(x), F.elu(x), F.leaky_relu(x), F.hardswish(x), F.softplus(x))),
    ("ab", lambda x: (F.relu6(x), F.silu(x), x.tanh(), x.sigmoid(), F.dropout(x), x.relu())),
    ("abc", lambda x: (x.softmax(1), x.log_softmax(0), x.cumsum(2), x.flip(0), x.tril())),
    ("abc", lambda x: (x.sum((0, 2)), x.mean(1, True), x.amax(1), x.var(0), x.sum(), x.norm())),
    ("abc", lambda x: (*x.max(1), x.argmin(-1, True), (x > 0).any(0), x.logsumexp(1))),
    ("ab", lambda x: (*x.topk(2), *x.sort(0), *x.topk(x.shape[0] - 1, 0))),
    ("ab", lambda x: (x.new_zeros(x.shape[0] - 2, 3), torch.eye(x.shape[1]), torch.rand_like(x))),
    ("a", lambda x: (torch.arange(1, x.shape[0], 2), torch.arange(x.shape[0], 2, -3))),
    (
        "a",
        lambda x: (
            torch.randint(x.shape[0], x.shape),
            torch.randperm(x.shape[0]),
            torch.full((2, x.shape[0]), 1.0),
        ),
    ),
    ("ab bc c", lambda x, y, z: (x @ y, torch.addmm(z, x, y), y @ z, z @ z)),
    ("abc acd d", lambda x, y, z: (x.bmm(y), torch.baddbmm(z, x, y))),
    ("ab cb ab", lambda x, y, z: (torch.cat([x, y, x]), torch.stack([x, z], -1))),
    ("ab", lambda x: (x.repeat(2, 1, 3), F.pad(x, (1, 2, -1, 0)))),
    ("abc", lambda x: (x.permute(2, 0, 1), x.transpose(0, -1), x[0].t(), x.unsqueeze(1))),
    ("ab", lambda x: (x.clone().t_().unsqueeze_(1), x.sum(0, True).squeeze_(0))),
    ("ab b", lambda x, w: (F.prelu(x.detach(), w.detach()), x.detach().cummax(0).values)),
    ("a1c", lambda x: (x.squeeze(1), x.expand(2, -1, x.shape[0], -1), x.squeeze())),
    ("abc", lambda x: (x[1:], x[:, -2:], x[..., ::2], x[:, 1:-1], x[:3], x[-1], x[:, 1])),
    ("ab", lambda x: (x[: x.shape[1]], x[x.shape[0] // 2 :], x[:, 1:99:3])),
    ("a6", lambda x: (*x.split(4, 1), *x.split([1, x.shape[0] - 1]), *x.unbind(1))),
    ("ab", lambda x: (*x.split(3), *x.chunk(2, 1))),
    ("ab4", lambda x: (x.reshape(-1, 2), x.flatten(0, 1), x.unflatten(2, (2, 1, -1)))),
    ("ab", lambda x: (x.reshape(x.shape[1], -1), x.reshape(1, -1, 1), x[:, 1:].reshape(-1))),
    ("ab cd", lambda x, i: (F.embedding(index(i), x), x[index(i)], x[:, index(i)])),
    ("abc d", lambda x, i: (x[index(i), :, index(i)], x.index_select(1, index(i)))),
    ("ab ac ac", lambda x, i, y: (x.gather(1, index(i)), x.scatter_add(1, index(i), y))),
    (
        "ab ac ac",
        lambda x, i, y: (x.scatter_reduce(1, index(i), y, "sum"), x.detach().take(index(i))),
    ),
    ("ab c cb", lambda x, i, y: x.detach().index_reduce(0, index(i), y.detach(), "amax")),
    ("ab c", lambda x, i: x.index_fill(0, index(i), 2)),
    ("ab b", lambda x, z: (x.slice_scatter(x[1:], 0, 1), x.select_scatter(z, 0, 2))),
    ("ab c", lambda x, i: torch.segment_reduce(x, "sum", offsets=index(i))),
    ("ab c cb", lambda x, i, y: (x.index_put((index(i),), y), x.index_add(0, index(i), y))),
    ("a2BC 3232 3", lambda x, w, b: (F.conv2d(x, w, b), F.conv2d(x, w, None, 2, 1, (1, 2)))),
    ("abC bd3", lambda x, w: F.conv_transpose1d(x, w, stride=2, padding=1, output_padding=1)),
    ("a2BC", lambda x: (F.max_pool2d(x, 2), F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, (3, 2)))),
    ("a2BC", lambda x: (F.adaptive_avg_pool2d(x, 2), F.interpolate(x, scale_factor=2))),
    ("abc c c", lambda x, w, b: F.layer_norm(x, x.shape[2:], w, b)),
    ("abc b b", lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True)),
    ("abc b", lambda x, w: F.batch_norm(x, w.detach(), w.detach().abs(), w, w)),
    ("a4c 4 4", lambda x, w, b: F.group_norm(x, 2, w, b)),
    ("a2b4 a2c4 bc", lambda q, k, m: F.scaled_dot_product_attention(q, k, k, m.detach())),
    ("ab a", lambda x, y: F.cross_entropy(x, index(y))),
    ("a3bc abc", lambda x, y: F.nll_loss(x.contiguous(), index(y), reduction="none")),
    ("ab ab", lambda x, y: (F.mse_loss(x, y), F.smooth_l1_loss(x, y, reduction="none"))),
    ("ab ab", lambda x, y: F.binary_cross_entropy_with_logits(x, y, reduction="none")),
    ("ab ab", lambda x, y: F.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid())),
    (
        "abb abc",
        lambda x, y: (torch.linalg.solve(x, y), torch.linalg.solve(x[0], y.mT, left=False)),
    ),
    ("a33 a3", lambda x, y: (torch.linalg.solve(x, y), torch.linalg.solve(x, y[0]))),
    ("abb", lambda x: (x.inverse(), x.det(), *x.slogdet(), x.cholesky_inverse())),
    ("abb bc", lambda x, y: (torch.linalg.solve_triangular(x, y, upper=True), y.cholesky_solve(x))),
    ("abb", lambda x: torch.linalg.cholesky_ex(x)),
    ("ab", lambda x: torch.fft.irfft(torch.fft.rfft(x).square().conj(), x.shape[1])),
    ("ab", lambda x: torch.complex(x, x)[1:].mH.imag),
    ("abc", lambda x: (x.detach().diagonal(), x.detach().diagonal(0, -1, 0))),
]
FUSED = [
    ("ab4", lambda x: ENCODER(x)),
    ("ab4 ab", lambda x, m: ENCODER(x, src_key_padding_mask=m > 9)),
    ("ab4", lambda x: ATTENTION(x, x, x)),
    ("ab4", lambda x: ATTENTION(x, x, x, need_weights=False)[0]),
]


def with_gradients(fn):
    def gradients(*tensors):
        outputs = [y for y in leaves(fn(*tensors)) if y.requires_grad]
        total = sum((y * y).sum() for y in outputs)
        found = torch.autograd.grad(total, tensors, allow_unused=True) if outputs else ()
        return [*outputs, *(grad for grad in found if grad is not None)]

    return gradients


def shapes_for(pattern, sizes):
    return [[int(n) if n.isdigit() else sizes[n] for n in word] for word in pattern.split()]


def tensors_of(shapes, is_reversed, needs_grad):
    made = [torch.randn(shape[::-1] if is_reversed else shape) for shape in shapes]
    made = [x.permute(*reversed(range(x.dim()))) if is_reversed else x for x in made]
    return [x.requires_grad_(needs_grad) for x in made]


def check(pattern, fn, is_reversed, needs_grad):
    def call(*given):
        return [y for y in leaves(fn(*given)) if y is not None]

    example = {"a": 5, "b": 7, "c": 6, "d": 11, "B": 13, "C": 10}
    tensors = tensors_of(shapes_for(pattern, example), is_reversed, needs_grad)
    recorder = Recorder(tensors)
    with fused_paths_allowed():
        real = recorder.record(call, *tensors)
    inputs = list(recorder.memory.inputs.values())
    dynamic = [[dim for dim, n in enumerate(word) if n.isalpha()] for word in pattern.split()]
    graph = generalise(real, inputs, call, dynamic, recorder.tape.answers)

    chance, served = random.Random(0), 0
    for trial in range(40):
        choices = (0, 1, 1, 2, 2, 3, 5) if trial % 2 else (4, 5, 6, 7, 8, 9, 12)
        shapes = shapes_for(pattern, {name: chance.choice(choices) for name in example})
        if trial % 4 == 2:  # The operands may no longer fit each other.
            shape = chance.choice(shapes)
            shape[chance.randrange(len(shape))] += 1
        tensors = tensors_of(shapes, is_reversed, needs_grad)
        try:
            ours = specialise(graph, bind(graph, [*tensors, *inputs[len(tensors) :]])).outputs
        except Unfit:
            continue
        least = min(min(shape) for shape in shapes)
        try:
            expected = call(*tensors)
        except (RuntimeError, IndexError, ValueError):
            assert least == 0, shapes  # An empty operand is left to ATen, which raises too.
            continue
        served += 1
        assert [value.type.sizes for value in ours] == [x.shape for x in expected], shapes
        if least > 2 and all(x.numel() for x in expected):
            for value, x in zip(ours, expected):
                strides = zip(x.shape, value.type.strides, x.stride())
                assert all(size == 1 or a == b for size, a, b in strides), shapes
    assert served >= 2


@pytest.fixture(autouse=True)
def only_our_rules(monkeypatch):
    def refuse(self, func, *_):
        pytest.fail(f"{func} has no rule")

    monkeypatch.setattr(Layouts, "_by_torch", refuse)


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(("pattern", "fn"), PROGRAMS, ids=[f"{n}" for n in range(len(PROGRAMS))])
def test_results_and_gradients_have_eager_layouts(pattern, fn, is_reversed):
    check(pattern, with_gradients(fn), is_reversed, needs_grad=True)


@pytest.mark.parametrize(("pattern", "fn"), FUSED)
def test_fused_layers_have_eager_layouts(pattern, fn):
    check(pattern, fn, is_reversed=False, needs_grad=False)

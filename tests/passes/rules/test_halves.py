"""Each operator that is listed for 16-bit floats rounds where eager's kernel does."""

import pytest
import torch
import torch.nn.functional as F
from support import rule_examples as examples
from support.agreement import twin
from support.capture import capture
from support.optimised import calls
from support.rule_examples import with_gradient

import ostinato
from ostinato.ir.graph import leaves
from ostinato.ir.interpreter import interpret
from ostinato.passes import optimise

aten = torch.ops.aten
FLOAT16 = pytest.param(torch.float16, marks=pytest.mark.slow)
HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, FLOAT16], ids=str)
# No dtype holds this number. Whole vectors of eager's loops divide this length, and no power of 2.
N, LENGTH = 0.37, 960
V, M, IMAGE = (LENGTH,), (15, 64), (3, 8, 8, 8)


def arguments(sizes, dtype):
    """Random values, some of which are `N` as the dtype rounds it."""
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(size, generator=generator) * 1.5 for size in sizes]
    tensors[0].view(-1)[::31], tensors[0].view(-1)[1::31] = N, -N
    return [tensor.to(dtype) for tensor in tensors]


def assert_rounds_as_eager(function, tensors, native=True, run_on=None):
    """Bit for bit, but for the few float32 results that lie on the other side of a tie."""
    graph = optimise(capture(function, *map(twin, tensors)))
    assert not native or set(calls(graph)) <= {"aten.empty.memory_format"}
    tensors = run_on or tensors
    torch.manual_seed(0)
    wanted = [x for x in leaves(function(*map(twin, tensors))) if x is not None]
    torch.manual_seed(0)
    for found, expected in zip(interpret(graph, list(map(twin, tensors))), wanted, strict=True):
        assert (found.dtype, found.stride()) == (expected.dtype, expected.stride())
        eps = torch.finfo(found.dtype).eps if found.is_floating_point() else 0
        close = {"rtol": eps, "atol": eps and 1e-5, "equal_nan": True}
        torch.testing.assert_close(found, expected, **close)
        if found.itemsize == 2:
            differs = (found != expected) & (expected.abs() > 1e-3)
            assert differs.sum() <= found.numel() // 100


def cases(table):
    return [pytest.param(example, id=name) for name, example in table.items()]


def _scaled_in_a_list(x):
    copies = [x.clone()]
    torch._foreach_mul_(copies, N)
    return copies[0]


WITH_NUMBERS = {
    "list": _scaled_in_a_list,
    "in place": lambda x: x.clone().mul_(N).div_(N),
    "add": lambda x: (x + N) * (N - x) - N,
    "mul": lambda x: x * N + x / N + N / x,
    "0-dim": lambda x: x * torch.tensor(N) + torch.tensor(N) * x + x / torch.tensor([259]),
    "0-dim sum": lambda x: x + torch.tensor(N, dtype=torch.float64),
    "integers": lambda x: x * torch.arange(LENGTH) + torch.arange(LENGTH),
    "comparisons": lambda x: x * (x > N) + x * (x >= N) + x * (x == N),
    "powers": lambda x: N**x + x.abs() ** N,
    "leaky_relu": lambda x: F.leaky_relu(x, N),
    "elu": lambda x: F.elu(x, N) + F.celu(x, N),
    "softplus": lambda x: F.softplus(x, 1 + N, N),
    "hardtanh": lambda x: F.hardtanh(x, -N, N),
    "clamp": lambda x: x.clamp(-N, N),
    "hardshrink": lambda x: F.hardshrink(x, N),
    "softshrink": lambda x: F.softshrink(x, N),
    "threshold": lambda x: F.threshold(x, N, N / 3),
    "dropout": lambda x: F.dropout(x, N) + aten.native_dropout_backward(x, x > 0, N),
}


@HALVES
@pytest.mark.parametrize("function", cases(examples.UNARY | examples.UNARY_FLOAT32 | WITH_NUMBERS))
def test_functions_of_one_tensor(function, dtype):
    x = arguments([V], dtype)
    assert_rounds_as_eager(function, x)
    assert_rounds_as_eager(with_gradient(function), x, native=False)
    edges = torch.tensor([*examples.EDGES, 1e-6, 6e4, -6e4, 3e38]).to(dtype).repeat(30)
    assert_rounds_as_eager(function, x, run_on=[edges])


BINARY = {
    "alpha": lambda a, b: a.add(b, alpha=N).sub(b, alpha=N).add(N, alpha=3) + a[0].add(N, alpha=3),
    "alpha, short": lambda a, b: torch.cat([x.add(b[:30], alpha=N) for x in a.split(30)[:4]]),
    "addcmul": lambda a, b: a.addcmul(a, b, value=N).addcdiv(a, b, value=N),
    "lerp": lambda a, b: a.lerp(b, N).lerp(b, b.sigmoid()),
    "hypot": torch.hypot,
    "with float32": lambda a, b: [
        a * b.float(),
        a.clone().add_(b.float() / 3),
        a.float().lerp_(b.float(), N),
    ],
    "with 0-dim": lambda a, b: a.addcmul(b, torch.tensor(N)) + torch.atan2(a, torch.tensor(N)),
    "with the other": lambda a, b: a.half() * b.bfloat16(),
}


@HALVES
@pytest.mark.parametrize("function", cases(examples.BINARY | examples.BINARY_FLOAT | BINARY))
def test_functions_of_two_tensors(function, dtype):
    native = function is not examples.BINARY_FLOAT["div trunc"]
    assert_rounds_as_eager(function, arguments([V, V], dtype), native)


def _labels(count):
    return torch.arange(count) % 7


def _batch_norm(x, w, training):
    running = [w.detach() * 1, w.detach().abs()]
    return F.batch_norm(x, *running, w, w, training) + running[1][:, None, None].to(x.dtype)


SHAPED = {
    "sums": (lambda x: x.sum(1) + x.mean(1) + x.nansum(1) + x.logsumexp(1) + x.trace(), M),
    "moments": (lambda x: x.var(1) + x.std(1) + x.norm(2, 1) + aten.norm(x, 1, [1]), M),
    "cumsum": (lambda x: x.cumsum(0), (8, 64)),
    "softmax": (lambda x: x.softmax(0) + x.softmax(1) + aten._safe_softmax(x, 1), M),
    "log_softmax": (lambda x: x.log_softmax(1), M),
    "short log_softmax": (lambda x: x.log_softmax(1), (240, 4)),
    "outer log_softmax": (lambda x: x.log_softmax(0), M),
    "prelu": (F.prelu, (2, 4, 64), (4,)),
    "mse": (F.mse_loss, V, V),
    "logits": (lambda x, y: F.binary_cross_entropy_with_logits(x, y.detach().sigmoid()), V, V),
    "nll": (lambda x: F.nll_loss(x, _labels(120), x[0].detach(), reduction="none"), (120, 8)),
    "embedding": (lambda x: F.embedding(_labels(60), x), (8, 16)),
    "index_add": (lambda x, y: x.index_add(0, _labels(15), y), M, M),
    "index_add, inner": (lambda x, y: x.index_add(1, _labels(15), y), (2, *M), (2, *M)),
    "index_add, vector": (lambda x, y: x.index_add(0, _labels(LENGTH), y), V, V),
    "scatter_add": (lambda x, y: x.scatter_add(0, _labels(LENGTH), y), V, V),
    "index": (lambda x: x[_labels(15)], M),
    "layer_norm": (lambda x, w: F.layer_norm(x, (64,), w.detach(), w.detach()), M, (64,)),
    "layer_norm, mixed": (lambda x, w: F.layer_norm(x, (64,), w.detach().float()), M, (64,)),
    "group_norm": (lambda x, w: F.group_norm(x, 2, w, w), IMAGE, (8,)),
    "batch_norm": (lambda x, w: _batch_norm(x, w, False), IMAGE, (8,)),
    "batch_norm, mixed": (lambda x, w: _batch_norm(x, w.float(), True), IMAGE, (8,)),
    "weight_norm": (lambda v, g: torch._weight_norm(v, g, 0), M, (15, 1)),
    "avg_pool": (lambda x: F.avg_pool2d(x, 3), (2, 8, 9, 9)),
    "upsample": (lambda x: F.interpolate(x, scale_factor=4), (1, 8, 4, 4)),
    "linear": (F.linear, M, (32, 64), (32,)),
    "addmm": (lambda x, a: torch.addmm(x, a.T, a, beta=N, alpha=N), (64,), M),
    "bmm": (lambda a, b: a @ b.mT, (2, *M), (2, *M)),
    "vectors": (lambda a, v: torch.addmv(a @ v, a, v) + v @ v, M, (64,)),
    "addr": (lambda x, a, v: torch.addr(x, a, v), M, (15,), (64,)),
    "cross": (torch.linalg.cross, (320, 3), (320, 3)),
}
FORWARD_ONLY = {
    "glu": (F.glu, M),
    "adaptive_avg_pool": (lambda x: F.adaptive_avg_pool2d(x, 3), (2, 8, 9, 9)),
    "huber": (lambda x, y: aten.huber_loss_backward(y, x, y, 1, N), V, V),
}


@HALVES
@pytest.mark.parametrize(
    "example",
    cases({k: (with_gradient(f), *sizes) for k, (f, *sizes) in SHAPED.items()} | FORWARD_ONLY),
)
def test_layers_and_their_gradients(example, dtype):
    function, *sizes = example
    assert_rounds_as_eager(function, arguments(sizes, dtype))


@HALVES
def test_beside_complex_numbers(dtype):
    def function(x, z):
        return torch.view_as_real(z * x + x), z.real.to(dtype) * x, x * z[0].abs()

    z = torch.view_as_complex(*arguments([(LENGTH, 2)], torch.float32))
    assert_rounds_as_eager(function, [*arguments([V], dtype), z], native=False)


def test_a_changing_value_of_threshold_that_does_not_fit_raises():
    def replaced(x, value):
        return F.threshold(x, 0, value)

    fast, x = ostinato.jit(replaced), torch.randn(5).half()
    for value in (0.1, 0.2, 0.3, 0.4, 0.6, 0.7):
        assert torch.equal(fast(x, value), replaced(x, value))
    assert fast.stats.replays
    with pytest.raises(RuntimeError, match="overflow"):
        fast(x, 1e5)


def test_a_changing_factor_is_not_rounded_in_place():
    def by_number(x, factor):
        return x.mul_(factor)

    def by_size(x, _):
        return x.mul_(1 / x.shape[0])

    for scale, grows in ((by_number, 0), (by_size, 1)):
        fast = ostinato.jit(scale)
        for n in range(12):
            x, factor = torch.randn(41 + n * grows).bfloat16(), 0.9 + n / 137 * (not grows)
            assert torch.equal(fast(x.clone(), factor), scale(x, factor))
        assert fast.stats.replays

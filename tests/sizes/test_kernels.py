"""Operators that keep their own kernels while sizes change, against eager."""

import pytest
import torch
import torch.nn.functional as F
from support.changing import assert_native_at
from torch import nn

import ostinato

LENGTHS = [(3, 9, 12), (4, 7, 5), (2, 40, 33), (5, 2, 2), (2, 33, 3), (3, 64, 131), (2, 71, 64)]


def slow_but(quick, names):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def heads(batch, length, width=12):
    return torch.randn(batch, length, 2, width).transpose(1, 2)


MASKS = {
    "none": lambda b, q, k: None,
    "of padding": lambda b, q, k: torch.arange(k) < torch.randint(1, k, (b, 1, 1, 1)),
    "of positions": lambda b, q, k: torch.randn(q, k),
    "with blind queries": lambda b, q, k: torch.rand(b, 1, q, k) < 0.3,
}


@pytest.mark.parametrize("kind", slow_but(["with blind queries"], [*MASKS, "causal"]))
def test_attention_at_any_batch_and_lengths(kind):
    mask, causal = ("none", True) if kind == "causal" else (kind, False)

    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)

    def arguments(b, q, k):
        return heads(b, q), heads(b, k), heads(b, k), MASKS[mask](b, q, k)

    assert_native_at(attend, arguments, LENGTHS, differentiate=3)


@pytest.mark.parametrize("queries", [1, 2])
@pytest.mark.slow
def test_a_few_queries_against_a_growing_cache(queries):
    def arguments(keys):
        return heads(1, queries, 16), heads(1, keys, 16), heads(1, keys, 16), torch.randn(1, keys)

    sizes = [(n,) for n in (5, 6, 7, 2, 3, 10, 65, 200)]
    assert_native_at(F.scaled_dot_product_attention, arguments, sizes)


@pytest.mark.slow
def test_attention_goes_to_aten_once_there_are_too_many_keys():
    sizes = [(5,), (6,), (7,), (2048,), (2049,), (2500,), (9,)]
    assert_native_at(
        F.scaled_dot_product_attention,
        lambda keys: (heads(1, 3), heads(1, keys), heads(1, keys)),
        sizes,
        compiles=2,
    )


@pytest.mark.slow
def test_a_layer_whose_batch_is_not_outermost():
    layer = nn.MultiheadAttention(16, 2)

    def attend(x, memory, padding):
        return layer(x, memory, memory, padding, need_weights=False)[0]

    def arguments(b, q, k):
        return torch.randn(q, b, 16), torch.randn(k, b, 16), ~MASKS["of padding"](b, q, k)[:, 0, 0]

    assert_native_at(attend, arguments, LENGTHS, differentiate=2)


GRAPHS = [(9, 30), (12, 7), (5, 21), (2, 2), (40, 100), (17, 3)]


def awkward(*sizes):
    """Return values with many ties, and now and then a NaN or an infinity."""
    values = torch.tensor([-1.0, 0.0, 0.5, 2.0, torch.nan, torch.inf, -torch.inf])
    odds = torch.tensor([30.0, 30, 30, 30, 1, 1, 1])
    return values[odds.multinomial(torch.Size(sizes).numel(), True)].view(sizes)


SCANS = {
    "cumsum": (
        lambda x: x.cumsum(0) + x.cumsum(1) + x.transpose(0, 2).cumsum(1).transpose(0, 2),
        1,
    ),
    "of a mask": (lambda x: (x > 0).cumsum(1), 0),
    "cumprod": (lambda x: x.cumprod(-1) + x.cumprod(0), 0),
    "extremes": (lambda x: torch.stack([*x.cummax(0), *x.cummin(2), x.cummax(1).indices]), 0),
}


@pytest.mark.parametrize("name", slow_but(["cumsum", "extremes"], SCANS))
def test_scans(name):
    fn, differentiate = SCANS[name]
    make = awkward if name == "extremes" else torch.randn
    assert_native_at(fn, lambda a, b: (make(a, b, 11),), GRAPHS, differentiate)


def test_a_long_running_sum_has_eagers_bits():
    f, x = ostinato.jit(lambda x: x.cumsum(1)), torch.rand(3, 100_000)
    assert all(torch.equal(f(x), x.cumsum(1)) for _ in range(4))
    assert " 0 ATen calls" in f.explain()


def softmax_by_group(x, y, index):
    wide = index[:, None].expand_as(y)
    peak = torch.zeros_like(x).scatter_reduce(0, wide, y.detach(), "amax", include_self=False)
    grown = (y - peak[index]).exp()
    return x[index] * grown / torch.zeros_like(x).index_add(0, index, grown).index_select(0, index)


WRITES = {
    "index_add": lambda x, y, at: x.index_add(0, at, y, alpha=2),
    "index_put": lambda x, y, at: x.index_put((at,), y, accumulate=True).index_fill(0, at[:1], 3),
    "slice_scatter": lambda x, y, at: x.slice_scatter(x[:-1] * y[1], 0, 1).select_scatter(
        y[0], 0, -1
    ),
    "softmax": softmax_by_group,
}


@pytest.mark.parametrize("name", slow_but(["softmax", "slice_scatter"], WRITES))
def test_writes_at_indices_and_into_slices(name):
    def arguments(nodes, edges):
        return torch.randn(nodes + 1, 11), torch.randn(edges, 11), torch.randint(nodes, (edges,))

    assert_native_at(WRITES[name], arguments, GRAPHS, differentiate=2)


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize(("reduce", "include_self"), [("amax", 0), ("amin", 1), ("mean", 0)])
@pytest.mark.slow
def test_reductions_into_nodes(reduce, include_self):
    def gather(x, y, at):
        options = {"reduce": reduce, "include_self": bool(include_self)}
        by_element = x.scatter_reduce(0, at[:, None].expand_as(y), y, **options)
        return torch.stack([by_element, x.index_reduce(0, at, y, **options)])

    def arguments(nodes, edges):
        return awkward(nodes, 11), awkward(edges, 11), torch.randint(nodes, (edges,))

    assert_native_at(gather, arguments, GRAPHS, differentiate=2)


@pytest.mark.parametrize(
    ("reduce", "by", "initial"),
    [("max", "lengths", None), ("min", "offsets", 0.5), ("mean", "offsets", None)],
)
@pytest.mark.slow
def test_reductions_over_segments(reduce, by, initial):
    def arguments(count, rows):
        offsets = torch.randint(rows + 1, (count + 1,)).sort().values
        lengths = torch.randint(count, (rows,)).bincount(minlength=count)
        return awkward(rows, 11), offsets if by == "offsets" else lengths

    def fn(x, given):
        return torch.segment_reduce(x, reduce, initial=initial, **{by: given})

    assert_native_at(fn, arguments, GRAPHS, differentiate=1)


MISFITS = {
    "index_add": lambda x, y, at: x.index_add(0, at, y),
    "index_put": lambda x, y, at: x.index_put((at,), y),
    "index_put by a mask": lambda x, y, at: y.index_put((at > 0,), x[0, 0]),
    "scatter_reduce": lambda x, y, at: x[:, 0].scatter_reduce(0, at, y[:, 0], "amax"),
    "slice_scatter": lambda x, y, at: y.slice_scatter(at[:, None].expand(-1, 3).float()),
    "segment_reduce": lambda x, y, at: torch.segment_reduce(y, "sum", lengths=at * 0 + 1),
}


@pytest.mark.parametrize("wrap", ["jit", "trace"])
@pytest.mark.parametrize("name", slow_but(["index_add", "slice_scatter"], MISFITS))
def test_operands_that_no_longer_fit_raise_eagers_error(name, wrap):
    def arguments(nodes, rows, indices):
        return torch.randn(nodes, 3), torch.randn(rows, 3), torch.randint(nodes, (indices,))

    fn = MISFITS[name]
    f = ostinato.jit(fn) if wrap == "jit" else ostinato.trace(fn, arguments(4, 6, 6))
    for nodes, edges in GRAPHS:
        args = arguments(nodes, edges, edges)
        torch.testing.assert_close(f(*args), fn(*args))
    args = arguments(5, 7, 9)
    with pytest.raises((RuntimeError, IndexError)):
        fn(*args)
    with pytest.raises((RuntimeError, IndexError, ostinato.TraceInputError)):
        f(*args)


PLANES = [(2, 9, 12), (3, 7, 5), (4, 16, 16), (2, 5, 131), (9, 4, 4), (2, 40, 61), (2, 6, 300)]
WINDOWS = {
    "unfolded": lambda: nn.Conv2d(3, 10, 3, padding=1),
    "unpadded and dilated": lambda: nn.Conv2d(4, 12, (2, 3), dilation=(2, 1), groups=2),
    "strided": lambda: nn.Conv2d(3, 6, 3, 2, 1),
    "transposed": lambda: nn.ConvTranspose2d(5, 6, 4, 2, 1),
    "by winograd": lambda: nn.Conv2d(17, 20, 3, padding=1),
    "depthwise": lambda: nn.Conv2d(3, 3, 3, padding=1, groups=3),
    "depthwise and strided": lambda: nn.Conv2d(3, 6, 5, (1, 2), 2, groups=3),
}


def with_weight_given(layer):
    return lambda x, weight: torch.func.functional_call(layer, {"weight": weight}, x).tanh() / 20


@pytest.mark.parametrize("name", slow_but(["by winograd", "depthwise"], WINDOWS))
def test_convolution_at_any_batch_height_and_width(name):
    layer = WINDOWS[name]().requires_grad_(False)

    def arguments(batch, *plane):
        return torch.randn(batch, layer.in_channels, *plane), layer.weight.clone()

    assert_native_at(with_weight_given(layer), arguments, PLANES, differentiate=2)


@pytest.mark.parametrize("groups", [1, 6])
@pytest.mark.slow
def test_convolution_at_any_length(groups):
    layer = nn.Conv1d(6, 6, 5, padding=4, groups=groups).requires_grad_(False)
    lengths = [(9,), (40,), (2,), (3,), (257,), (1500,)]

    def arguments(length):
        return torch.randn(3, 6, length), layer.weight.clone()

    assert_native_at(with_weight_given(layer), arguments, lengths, differentiate=2)


@pytest.mark.parametrize(
    ("pool", "settings"),
    [(F.max_pool2d, (2,)), (F.max_pool2d, (3, 2, 1)), (F.avg_pool2d, (2,))],
)
@pytest.mark.slow
def test_pooling_at_any_batch_height_and_width(pool, settings):
    def arguments(batch, *plane):
        return (torch.randn(batch, 3, *plane).round(),)

    assert_native_at(lambda x: pool(x, *settings), arguments, PLANES, differentiate=1)


def test_a_softmax_over_short_and_long_rows():
    sizes = [
        (20, 9),
        (8, 40),
        (9, 3),
        (17, 4),
        (3, 12),
        (19, 65),
        (2, 2048),
        (2, 2049),
        (2, 70_000),
    ]
    assert_native_at(lambda x: x.softmax(1) * 3, lambda *shape: (torch.randn(shape),), sizes, 1)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.slow
def test_frozen_filters_at_any_height_and_width(layout):
    layers = [WINDOWS["by winograd"](), nn.ReLU(), nn.Conv2d(20, 8, 2)]
    model = nn.Sequential(*layers).eval().requires_grad_(False).to(memory_format=layout)
    images = [torch.randn(n, 17, h + 2, w + 2).to(memory_format=layout) for n, h, w in PLANES]
    frozen = ostinato.freeze(ostinato.trace(model, images[0]))
    for x in images:
        torch.testing.assert_close(frozen(x), model(x), check_stride=True)
    assert " 0 ATen calls" in frozen.explain()


@pytest.mark.parametrize("name", ["unfolded", "by winograd", "depthwise"])
@pytest.mark.slow
def test_an_infinity_or_a_zero_in_a_filter_gives_eagers_answer(name):
    layer = WINDOWS[name]().requires_grad_(False)
    f = ostinato.jit(layer)
    for at, (batch, *plane) in enumerate(PLANES):
        x = torch.randn(batch, layer.in_channels, *plane)
        layer.weight[0, 0, 0, 0] = {4: 0, 5: 0, 6: torch.inf}.get(at, 0.1)
        x[0, 0, 2, 2] = torch.inf if at == 3 else 1
        torch.testing.assert_close(f(x), layer(x), equal_nan=True, atol=1e-4, rtol=1e-4)
    assert f.stats.replays >= 3, f.explain()


@pytest.mark.slow
def test_a_batch_may_pass_the_size_of_an_axis_that_it_is_not_fused_with():
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.Conv2d(16, 32, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    @ostinato.jit
    def step(x):
        optimizer.zero_grad()
        model(x).relu().sum().backward()
        optimizer.step()

    for batch in (24, 23, 22, 21, 20, 3, 14):
        step(torch.randn(batch, 3, 16, 16))
    assert step.stats.compiles + step.stats.cache_hits == 1 and step.stats.replays >= 3

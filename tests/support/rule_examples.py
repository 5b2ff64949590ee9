"""An example or more of each decomposition: a function, and the tensors to call it on."""

import functools
import math

import torch
import torch.nn.functional as F

aten = torch.ops.aten

EDGES = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 3.0, -3.0, 0.5, -0.5, 6.0]
EDGES += [1e-30, -1e-30, 1e-4, 0.3, -0.7, 0.999, 2.5, -2.5, 7.3, -19.6, 25.0, 88.0, -88.0, 1e10]
WHOLE = [0, 1, -1, 2, -2, 3, 7, -7, 12, -100, 2**40]


def edges(dtype):
    """With gaps, since eager's vector and scalar loops disagree on a few gradients at NaN."""
    values = torch.tensor(EDGES if dtype.is_floating_point else WHOLE).to(dtype)
    return torch.stack([values, values], 1)[:, 0]


def _named(*names, of=torch):
    return {name: getattr(of, name) for line in names for name in line.split()}


def with_gradient(function):
    def both_ways(*tensors):
        tracked = [t.detach().requires_grad_(t.is_floating_point()) for t in tensors]
        y = function(*tracked)
        weights = torch.arange(y.numel(), dtype=y.dtype).view(y.shape) / y.numel() - 0.3
        wanted = [t for t in tracked if t.requires_grad]
        return y, torch.autograd.grad(y, wanted, weights, allow_unused=True)

    return both_ways


# Functions of one float tensor, tested with their gradients at every edge.
UNARY = (
    _named(
        "abs neg sqrt exp expm1 log log1p tanh sigmoid erf sin cos tan atan cosh sinh reciprocal",
        "rsqrt floor ceil trunc round frac sign sgn nan_to_num relu asin acos atanh exp2 deg2rad",
        "rad2deg logit sinc",
    )
    | _named(
        "leaky_relu hardtanh relu6 hardsigmoid hardswish elu celu selu silu softplus mish",
        "logsigmoid hardshrink softshrink",
        of=F,
    )
    | {f"pow {n}": functools.partial(torch.pow, exponent=n) for n in (0, 1, 2, 3, 4, 0.5, -0.5, -1)}
    | {
        "pow -2": lambda x: x**-2,
        "pow 1.7": lambda x: x**1.7,
        "2 ** x": lambda x: 2**x,
        "1 - x": lambda x: 1 - x,
        "gelu": F.gelu,
        "gelu tanh": lambda x: F.gelu(x, approximate="tanh"),
        "threshold": lambda x: F.threshold(x, 0.5, 9),
        "clamp": lambda x: x.clamp(-1, 2),
        "clamp_min": lambda x: x.clamp_min(0.5),
        "clamp_max": lambda x: x.clamp_max(0.5),
        "logit eps": lambda x: x.logit(1e-3),
        "entr": torch.special.entr,
        "prelu": lambda x: aten._prelu_kernel(x, x.new_full((1,), 0.25)),
    }
)
# These need digits to spare, so are native in float32 only.
UNARY_FLOAT32 = _named("log2 log10 lgamma digamma asinh acosh")
PREDICATES = _named("isnan isinf isposinf isneginf logical_not")
BINARY = _named(
    "add sub rsub mul maximum minimum fmax fmin heaviside eq ne lt le gt ge",
    "logical_and logical_or logical_xor div atan2 xlogy",
) | {
    "add alpha": lambda a, b: torch.add(a, b, alpha=2),
    "addcmul": lambda a, b: torch.addcmul(a, b, b, value=2),
    "where": lambda a, b: torch.where(a < b, a, b),
    "clamp": lambda a, b: a.clamp(b, b + 1),
    "xlog1py": torch.special.xlog1py,
}
BINARY_FLOAT = _named("pow logaddexp") | {
    "addcdiv": lambda a, b: torch.addcdiv(a, a, b, value=2),
    "lerp": lambda a, b: torch.lerp(a, b, 0.75),
    "div trunc": lambda a, b: a.div(b, rounding_mode="trunc"),
}
BINARY_WHOLE = _named("bitwise_and bitwise_or bitwise_xor floor_divide remainder fmod") | {
    "bitwise_not": lambda a, b: ~a + b,
    "shifts": lambda a, b: (a << b, a >> b, a.bitwise_left_shift(b), a.bitwise_right_shift(b)),
    "div trunc": lambda a, b: a.div(b, rounding_mode="trunc"),
    "div floor": lambda a, b: a.div(b, rounding_mode="floor"),
}


def _index(*values):
    return torch.tensor(values)


def _bags():
    return torch.tensor([0, 2, 2, 1, 0]), torch.tensor([0, 2, 2, 5])


def _rows():
    return _index([0, 2, 1, 1], [2, 2, 0, 1])


def _running(x):
    mean, variance = x.new_zeros(4), x.new_ones(4)
    return F.batch_norm(x, mean, variance, training=True) + (mean + variance)[:, None]


def _unscaled(x):
    grads, found = [x.float() * 3, x[0].float() / 0], torch.zeros(1)
    aten._amp_foreach_non_finite_check_and_unscale_(grads, found, torch.full((), 0.25))
    return [*grads, found]


def _rescaled(x):
    states = []
    for scale, successes, found in ((3.0, 0, 0.0), (3.0, 1, 0.0), (3e38, 1, 0.0), (3.0, 1, 1.0)):
        state = torch.full((), scale), torch.full((1,), successes, dtype=torch.int32)
        aten._amp_update_scale_(*state, torch.full((1,), found), 1.7, 0.3, 2)
        states += state
    return states


def _encoder(x, *weights, mask=None, kind=None, first=False):
    options = (first, first, 1e-5)
    given = (x, 4, 2, *weights[:4], *options, *weights[4:], mask, kind)
    return aten._transformer_encoder_layer_fwd(*given)


def _padding():
    return torch.arange(3) >= _index([3], [2])


M, V, T, IMAGE = (3, 4), (4,), (2, 4, 3), (1, 4, 4, 6)
_ATTENTION = (2, 3, 4), (12, 4), (12,), (4, 4), V
_ENCODER = (*_ATTENTION, V, V, V, V, (5, 4), (5,), (4, 5), V)

# A function and the sizes of its arguments. These are tested with their gradients.
DIFFERENTIABLE = {
    "sum": (lambda x: x.sum(1) + x.sum(), M),
    "nansum": (lambda x: x.nansum(0), M),
    "mean": (lambda x: x.mean((0, 2), keepdim=True), T),
    "amax": (lambda x: x.amax(1) + x.amin(1), M),
    "max": (lambda x: x.max() - x.min(), M),
    "max.dim": (lambda x: x.max(0)[0] + x.min(0)[0], M),
    "logsumexp": (lambda x: x.logsumexp(1), M),
    "var": (lambda x: x.var(1) + x.std(1, correction=0), M),
    **{f"norm {p}": (lambda x, p=p: x.norm(p, 1), M) for p in (1, 2, 3, math.inf, -math.inf)},
    "norm, old": (lambda x: aten.norm(x, 2, [1]) + aten.norm(x), M),
    "dist": (torch.dist, M, M),
    "cumsum": (lambda x: x.cumsum(1), T),
    "softmax": (lambda x: x.softmax(1), T),
    "safe softmax": (lambda x: aten._safe_softmax(x, 0), M),
    "log_softmax": (lambda x: x.log_softmax(-1), M),
    "glu": (F.glu, M),
    "prelu": (F.prelu, T, V),
    "mse": (F.mse_loss, M, M),
    "huber": (lambda x, y: F.huber_loss(x, y, "sum", 0.7), M, M),
    "smooth_l1": (lambda x, y: F.smooth_l1_loss(x, y, reduction="none", beta=0.5), M, M),
    "soft_margin": (lambda x, y: F.soft_margin_loss(x, y.detach().sign()), M, M),
    "bce": (lambda x, y: F.binary_cross_entropy(x.nan_to_num().sigmoid(), (y > 0).to(y)), M, M),
    "bce logits": (
        lambda x, y: F.binary_cross_entropy_with_logits(x, (y > 0).to(y), pos_weight=y.new_ones(4)),
        M,
        M,
    ),
    "nll": (lambda x: F.nll_loss(x, _index(1, -100, 3), x.new_tensor([1, 2, 3, 4])), M),
    "nll 2d": (lambda x: F.nll_loss(x, _rows()[:, :3], reduction="none"), T),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, V, w, b), M, V, V),
    "batch_norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), T, V, V),
    "batch_norm running": (_running, T),
    "batch_norm eval": (lambda x, w: F.batch_norm(x, x.new_ones(4), x.new_ones(4), w), T, V),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), T, V, V),
    "weight_norm": (lambda v, g: torch._weight_norm(v, g, 0), M, (3, 1)),
    "weight_norm last": (lambda v, g: torch._weight_norm(v, g, 1), M, (1, 4)),
    "gather": (lambda x: x.gather(0, _rows()), M),
    "index_select": (lambda x: x.index_select(1, _index(3, 0, 3)), M),
    "index": (lambda x: x[_index(1, -1), :, _index(0, 2)], T),
    "scatter": (lambda x, y: x.scatter(0, _rows()[:1], y).scatter(1, _rows(), 2.0), M, (1, 4)),
    "scatter_add": (lambda x, y: x.scatter_add(0, _rows(), y), M, (2, 4)),
    "scatter_reduce": (lambda x, y: x.scatter_reduce(0, _rows(), y, "sum"), M, (2, 4)),
    "scatter_reduce mean": (
        lambda x, y: x.scatter_reduce(0, _rows(), y, "mean", include_self=False),
        M,
        (2, 4),
    ),
    "index_reduce mean": (lambda x, y: x.index_reduce(0, _index(1, 1), y, "mean"), M, (2, 4)),
    "scatter_reduce amax": (lambda x, y: x.scatter_reduce(0, _rows(), y, "amax"), M, (2, 4)),
    "segment_reduce": (lambda x: torch.segment_reduce(x, "max", lengths=_index(2, 1)), M),
    "index_add": (lambda x, y: x.index_add(0, _index(1, 1), y, alpha=2), M, (2, 4)),
    "index_copy": (lambda x, y: x.index_copy(0, _index(2, 0), y), M, (2, 4)),
    "index_fill": (lambda x: x.index_fill(1, _index(-1, 0), 3), M),
    "index_put": (lambda x, y: x.index_put((_index(0, 0),), y, True), M, V),
    "masked_fill": (lambda x: x.masked_fill(x > 0, 2), M),
    "embedding": (lambda x: F.embedding(_rows(), x, padding_idx=1), M),
    "cat": (lambda x, y: torch.cat([x, y, x[:, :1]], 1), M, M),
    "stack": (lambda x, y: torch.stack([x, y], -1), M, M),
    "repeat": (lambda x: x.repeat(2, 1, 2), M),
    "flip": (lambda x: x.flip(0, 2), T),
    "roll": (lambda x: x.roll(2) + x.roll((1, -1), (0, 1)), M),
    "tril": (lambda x: x.tril(1) + x.triu(-1), M),
    "slice": (lambda x: x[1:, ::2] + x[0, :2], M),
    "slice_scatter": (lambda x, y: x.slice_scatter(y, 1, 1, 4, 2), M, (3, 2)),
    "select_scatter": (lambda x, y: x.select_scatter(y, 0, -1), M, V),
    "diagonal": (lambda x: x.diagonal(-1, 1, 2), T),
    "diag_embed": (lambda x: x.diag_embed(1, 0, 2), M),
    "diagonal_scatter": (lambda x, y: x.diagonal_scatter(y, 1), M, (3,)),
    "trace": (torch.trace, M),
    "unfold": (lambda x: x.unfold(1, 3, 1), T),
    "pixel_shuffle": (lambda x: F.pixel_shuffle(x, 2), IMAGE),
    "pad": (lambda x: F.pad(x, (1, -1, 0, 2), value=3), M),
    **{
        f"pad {mode} {rank}d": (
            functools.partial(F.pad, pad=(2, 1, 0, 2, 1, 1)[: 2 * rank], mode=mode),
            (2, 3, 4, 3)[: rank + 1],
        )
        for mode in ("reflect", "replicate")
        for rank in (1, 2, 3)
    },
    **{
        f"upsample {rank}d": (
            lambda x: F.interpolate(x, scale_factor=2),
            (1, 2, 3, 2, 2)[: rank + 2],
        )
        for rank in (1, 2, 3)
    },
    "avg_pool": (lambda x: F.avg_pool2d(x, 2), IMAGE),
    "adaptive_avg_pool": (lambda x: F.adaptive_avg_pool2d(x, 2), IMAGE),
    "mm": (lambda a, b: a @ b.T, M, M),
    "bmm": (lambda a, b: a @ b.mT, T, T),
    "mv": (lambda a, v: a @ v + v @ v + torch.vdot(v, v), M, V),
    "addmm": (lambda x, a: torch.addmm(x, a.T, a, beta=2, alpha=0.5), V, M),
    "baddbmm": (lambda x, a: torch.baddbmm(x, a, a.mT), V, T),
    "addmv": (lambda x, a, v: torch.addmv(x, a, v), (3,), M, V),
    "addr": (lambda x, a, v: torch.addr(x, a, v), M, (3,), V),
    "cross": (torch.linalg.cross, T, (1, 4, 3)),
    "cdist 1": (lambda a, b: torch.cdist(a, b, 1), T, (5, 3)),
    "cdist 2": (torch.cdist, M, (2, 4)),
    "cdist by product": (torch.cdist, (26, 3), (2, 3)),
    "bilinear": (F.bilinear, M, (3, 2), (5, 4, 2)),
}
DIFFERENTIABLE_FLOAT32 = {
    "hypot": (torch.hypot, M, M),
}
FORWARD_ONLY = {
    "bags": (lambda x: torch.embedding_bag(x, *_bags(), mode=1)[0], M),
    "trained bags": (lambda x: torch.ops.aten._embedding_bag(x, *_bags(), False, 1), M),
    "unscale": (_unscaled, M),
    "update scale": (_rescaled, M),
    "info": (lambda x: [aten._linalg_check_errors((x < x).int(), "inv", is_matrix=False), -x], V),
    "argmax": (lambda x: [x.argmax(), x.argmin(1, True), *x.aminmax(dim=0)], M),
    "any": (lambda x: [(x > 1).any(0), (x > -1).all(), x.relu().count_nonzero(1)], M),
    "all true": (lambda x: [aten._is_all_true(x > 0), aten._is_any_true(x > 0)], M),
    "equal": (lambda x: x * torch.equal(x.isnan(), x != x), M),
    "norm 0": (lambda x: x.relu().norm(0, 1), M),
    "prod": (lambda x: [x.prod(1), x[0].prod()], M),
    "take": (lambda x: x.T.take(_index(-1, 5, 0)), M),
    "unsafe index": (
        lambda x: aten._unsafe_index_put(x, [_index(1)], aten._unsafe_index(x, [_index(0)])),
        M,
    ),
    "searchsorted": (lambda e, x: [torch.searchsorted(e, x, right=r) for r in (False, True)], M, M),
    "bucketize": (lambda x: torch.bucketize(x, torch.linspace(-1, 1, 7, dtype=x.dtype)), M),
    "factories": (
        lambda x: [torch.ones(2), torch.eye(2, 3), torch.arange(1, 2, 0.25), torch.full((2,), 7)],
        M,
    ),
    "likes": (
        lambda x: [
            torch.zeros_like(x.T),
            torch.full_like(x, 2),
            x.new_zeros(2),
            torch.ones_like(x),
        ],
        M,
    ),
    "empties": (
        lambda x: [
            tensor.fill_(1)
            for tensor in (
                *(torch.empty(2), torch.empty_like(x), torch.empty_strided((2, 2), (1, 2))),
                *(x.new_empty(3), x.new_empty_strided((2,), (1,))),
            )
        ],
        M,
    ),
    "copies": (
        lambda x: [x.T.clone(), x.bool(), x.double(), aten.lift_fresh_copy(torch.ones(2))],
        M,
    ),
    "in place": (
        lambda x: [
            aten._index_put_impl_(x * 2, [_index(1, 1)], x[0], True),
            x.new_ones(4).copy_(x[1]),
            x.clone().zero_(),
            x.clone().fill_(x[0, 1]),
        ],
        M,
    ),
    "dropout backward": (lambda g, x: aten.native_dropout_backward(g, x > 0, 2.0), M, M),
    "batch_norm, as exported": (
        lambda x, w: [
            aten._native_batch_norm_legit(x, w, w, True, 0.1, 1e-5)[0],
            aten._native_batch_norm_legit(x, w, w, w * 1, w * w, True, 0.1, 1e-5)[0],
            aten._native_batch_norm_legit_no_training(x, w, w, w, w * w, 0.1, 1e-5)[0],
        ],
        T,
        V,
    ),
    "multi-head": (
        lambda x, *w: aten._native_multi_head_attention(
            x, x, x, 4, 2, *w, _padding(), True, True, 1
        ),
        *_ATTENTION,
    ),
    "multi-head, across": (
        lambda x, *w: aten._native_multi_head_attention(x, x * 2, -x, 4, 2, *w, None, True, False),
        *_ATTENTION,
    ),
    "encoder": (_encoder, *_ENCODER),
    "encoder, causal": (
        lambda *t: _encoder(*t, mask=torch.ones(3, 3).bool().triu(1), kind=0, first=True),
        *_ENCODER,
    ),
    "encoder, a query sees nothing": (
        lambda *t: _encoder(*t, mask=torch.arange(3) >= _index([3], [0]), kind=1),
        *_ENCODER,
    ),
}

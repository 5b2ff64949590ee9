"""Complex work, split into real parts, against eager."""

import math

import pytest
import torch
from support.agreement import twin
from support.optimised import assert_as_eager, calls, optimised
from support.product_checks import steps
from support.same import compare, outcome
from torch import fft

import ostinato
from ostinato.ir.graph import leaves
from ostinato.ir.interpreter import interpret
from ostinato.ir.prims import Exit
from ostinato.plan import make_plan

DTYPES = pytest.mark.parametrize(
    "dtype", [torch.complex64, pytest.param(torch.complex128, marks=pytest.mark.slow)], ids=str
)

#: These never exit.
EXACT = {
    "add": lambda z, w: (z + w, z - w, z.add(w, alpha=2 - 1j), 1 - z, z + w.real),
    "mul": lambda z, w: (z * w, z * 2, z * 1j, z * w.imag, z.conj() * w, -z),
    "div": lambda z, w: (z / w, z / 2, z / w.real, z.reciprocal()),
    "addcmul": lambda z, w: (w.addcmul(z, w, value=2), w.addcdiv(z, w, value=2)),
    "parts": lambda z, w: (z.abs(), z.angle(), torch.complex(z.imag, w.real), z.conj_physical()),
    "polar": lambda z, w: torch.polar(z.real.abs(), w.imag),
    "tests": lambda z, w: (z == w, z != 1j, z.isnan(), z.isinf(), z.isfinite()),
    "powers": lambda z, w: (z**0, z**1, z**2, z**3, z**-1, z**-2),
}
#: These exit at some values.
GUARDED = [torch.exp, torch.log, torch.sqrt, torch.sin, torch.cos, torch.sgn]


def edges(dtype):
    parts = torch.tensor([0, -0.0, 1, -2.5, math.inf, -math.inf, math.nan], dtype=dtype.to_real())
    return torch.complex(*torch.cartesian_prod(parts, parts).unbind(1))


def assert_same_parts(found, expected):
    """Unlike `assert_close`, this tells which part is NaN."""
    for pair in zip(found, leaves(expected), strict=True):
        parts = (torch.view_as_real(z.resolve_conj()) if z.is_complex() else z for z in pair)
        torch.testing.assert_close(*parts, equal_nan=True)


@DTYPES
@pytest.mark.parametrize("name", EXACT)
def test_arithmetic_at_every_pair_of_edges(name, dtype):
    z, w = (each.flatten() for each in torch.meshgrid(edges(dtype), edges(dtype), indexing="ij"))
    graph = optimised(EXACT[name], z, w)
    assert not calls(graph)
    assert_same_parts(interpret(graph, [z, w]), EXACT[name](z, w))


@DTYPES
@pytest.mark.parametrize(
    "function", [*GUARDED, torch.abs, torch.reciprocal], ids=lambda f: f.__name__
)
def test_functions_are_right_or_exit(function, dtype):
    limits = torch.finfo(dtype)
    extremes = [complex(n, -n) for n in (limits.max / 4, limits.tiny * 4, 100, -100, 1000)]
    graph, answered = optimised(function, torch.ones(1, dtype=dtype)), 0
    for z in torch.cat([edges(dtype), torch.tensor(extremes, dtype=dtype)]).split(1):
        try:
            (found,) = interpret(graph, [z])
        except Exit:
            continue
        assert_same_parts([found], function(z))
        if found.isfinite():
            torch.testing.assert_close(found, function(z), atol=limits.tiny, rtol=16 * limits.eps)
        answered += 1
    assert answered >= 12


def _stored(z, w):
    kept = torch.zeros_like(z)
    kept[:, 1:3] = w[:, :2].conj()
    kept.real[0] += 1
    torch.view_as_real(kept)[1].mul_(2)
    return kept * w


def _through_pairs(z, w):
    pairs = torch.view_as_real(z) * 2
    torch.view_as_complex(pairs)[1:] *= w[1:]
    return pairs, torch.view_as_complex(pairs.flatten()[1:5].view(2, 2).clone()) * 1j


def _indexed(z, w):
    rows = torch.tensor([2, 0, 2])
    return z[rows], w.index_select(1, rows), w.gather(0, rows[None])


SHAPED = {
    "functions": lambda z, w: [f(z) * w for f in GUARDED],
    "sums": lambda z, w: (
        z.sum(),
        z.mean(0),
        w.real.detach().sum(0, dtype=z.dtype) * z,
        z[:, :3].trace(),
    ),
    "norms": lambda z, w: (torch.linalg.vector_norm(z, dim=1), w.abs(), w.angle()),
    "joins": lambda z, w: (torch.cat([z, w.real]), torch.stack([z, w], 1), z.repeat(2, 1)),
    "moves": lambda z, w: (z.flip(0), z.roll(1, 1), w.T.contiguous(), z.tril() + w.triu()),
    "pads": lambda z, w: (torch.nn.functional.pad(z, (1, 2)), w.diag_embed(), w.diagonal() * 2),
    "choices": lambda z, w: (
        torch.where(z.real > 0, z, w.imag.detach()),
        z.masked_fill(w.real > 0, 2j),
    ),
    "indices": _indexed,
    "casts": lambda z, w: (z.to(torch.complex128) * w, z.real.double() * w, z.real.to(z.dtype)),
    "fills": lambda z, w: [
        z * each
        for each in (
            *(torch.ones_like(w), w.new_full([4], 1j), torch.full([4], 2 - 1j), w.new_ones(4)),
            *(torch.eye(3, 4, dtype=z.dtype), torch.full_like(w, 3), torch.tensor([1j, 2, 3, 4])),
        )
    ],
    "products": lambda z, w: (z @ w.mH, z @ w[0], z[0] @ w[1], z[0].vdot(w[1]), z[0].outer(w[0])),
    "batched": lambda z, w: (torch.einsum("bi,bo->bio", z, w) @ w[..., None], z.addmm(z, w.T @ w)),
    "stores": _stored,
    "pairs": _through_pairs,
    "fft": lambda z, w: (fft.fft(z), fft.ifft2(w, norm="ortho"), fft.fft(z.real, dim=0)),
    "rfft": lambda z, w: (
        fft.rfft(z.real),
        fft.rfft2(w.imag, norm="forward"),
        fft.ihfft(z.real, 7),
    ),
    "irfft": lambda z, w: (fft.irfft(z), fft.irfft2(w, (3, 7)), fft.hfft(z, dim=0)),
}


def with_gradients(fn):
    def both(z, w):
        results = list(leaves(fn(z, w)))
        total = sum((y * y.conj()).real.sum() + y.sum().real for y in results)
        grads = torch.autograd.grad(total, [z, w], allow_unused=True)
        return [each.resolve_conj() for each in (*results, *grads) if each is not None]

    return both


@DTYPES
@pytest.mark.parametrize("name", SHAPED)
def test_operators_and_their_gradients(name, dtype):
    z, w = torch.randn(3, 4, dtype=dtype), torch.randn(4, 3, dtype=dtype).T
    assert_as_eager(
        with_gradients(SHAPED[name]), z.requires_grad_(), w.requires_grad_(), native=True
    )


@pytest.mark.parametrize(
    "function", [lambda z: z @ z, fft.fft, fft.irfft, lambda z: fft.rfft(z.real)]
)
def test_products_and_transforms_exit_at_an_infinity(function):
    z = torch.randn(4, 4, dtype=torch.complex64)
    graph = optimised(function, z)
    z[1, 1] = math.inf
    with pytest.raises(Exit):
        interpret(graph, [z])


def test_the_phase_of_a_real_frequency_is_eagers():
    assert_as_eager(lambda x: fft.rfft(x).angle()[:, ::4], -torch.rand(5, 8), native=True)


def test_large_work_that_gains_nothing_stays_a_call():
    z = torch.randn(128, 128, dtype=torch.complex64)
    assert steps(lambda z: z * z, z) == ["aten.mul.Tensor"]
    assert steps(lambda z: z @ z, z) == ["aten.mm.default"]
    assert set(steps(lambda z: z * z + z, z)) == {"Loop"}
    assert "aten._fft_r2c.default" in steps(fft.rfft, torch.randn(4, 1024))
    assert "aten._fft_r2c.default" in steps(fft.rfft, torch.randn(20_000, 4))
    assert steps(lambda z: z @ z, z.view(-1, 2, 2).repeat(4, 1, 1)) == ["aten.bmm.default"]
    assert steps(lambda z: z**2, z) == ["aten.pow.Tensor_Scalar"]


def test_a_row_is_updated_without_a_copy_of_the_rest():
    def update(z):
        return z[5].mul_(z[4]).sum()

    z = torch.randn(100, 16, dtype=torch.complex64)
    assert make_plan(assert_as_eager(update, z, native=True)).arena_bytes < z.nbytes / 4


@pytest.mark.parametrize("value", [1e39, 1e39j])
@pytest.mark.parametrize(
    "fill",
    [lambda z, v: z.masked_fill(z.real > 0, v), lambda z, v: z.index_fill(0, torch.arange(1), v)],
    ids=["mask", "index"],
)
def test_a_fill_that_does_not_fit_is_left_to_eager(fill, value):
    z = torch.randn(4, dtype=torch.complex64)
    value = torch.tensor(value, dtype=torch.complex128 if value.imag else torch.float64)
    graph = assert_as_eager(fill, z, value / 1e39, native=True)
    with pytest.raises(RuntimeError, match="overflow"):
        fill(z, value)
    with pytest.raises(Exit):
        interpret(graph, [z, value])


def _between_calls(z, x):
    """Each kind of buffer reaches a call, or is returned, under the other dtype."""
    sums = z.cumprod(0)
    pairs = x * 2
    return (
        *(torch.view_as_real(sums).sort().values, torch.view_as_real(z).sort().values, sums),
        *(pairs, torch.view_as_complex(pairs).cumprod(0), torch.view_as_complex(x).cumprod(0) + z),
        *(torch.view_as_real(z).clone(), z.clone(), (z * z)[1:], torch.view_as_complex(x).clone()),
    )


def _in_place(z, x):
    z[1:3] *= 1j
    z.imag.add_(x[:, 0])
    torch.view_as_complex(x).mul_(z)
    return z, z * 2


def _scaled(z, x):
    return z.mul_(x[:, 0]), z * 2


@pytest.mark.parametrize(("function", "step"), [(_between_calls, 2), (_in_place, 1), (_scaled, 2)])
def test_memory_that_is_seen_both_ways(function, step):
    fast = ostinato.jit(function)
    for _ in range(5):
        ours = [torch.randn(5 * step, dtype=torch.complex64)[::step], torch.randn(5, 2)]
        theirs = list(map(twin, ours))
        found, expected = fast(*ours), function(*theirs)
        torch.testing.assert_close([*found, *ours], [*expected, *theirs], check_stride=True)
        assert len({y.untyped_storage().data_ptr() for y in (*found, *ours)}) == len(
            {y.untyped_storage().data_ptr() for y in (*expected, *theirs)}
        )
    assert fast.stats.replays


def test_pairs_that_start_at_an_odd_place_raise_eagers_error():
    def doubled(x):
        return torch.view_as_complex(x) * 2

    fast, memory = ostinato.jit(doubled), torch.randn(9)
    for _ in range(4):
        fast(memory[:8].view(4, 2))
    odd = memory[1:].view(4, 2)
    assert fast.stats.replays and outcome(fast, odd) == outcome(doubled, odd)


def test_a_call_whose_result_is_lazily_conjugated():
    def solved(a, b):
        found = torch.linalg.lu_solve(*torch.linalg.lu_factor(a), b, left=False)
        assert found.is_conj()
        return found * 2, found.conj() * 2, found[0] * 2

    fast = ostinato.jit(solved)
    for _ in range(5):
        args = torch.randn(2, 3, 3, dtype=torch.complex128)
        torch.testing.assert_close(fast(*args), solved(*args))
    assert fast.stats.replays


def test_a_training_step_with_complex_weights_has_no_calls():
    def scenario(wrap):
        weight = torch.randn(3, 3, 2, dtype=torch.complex64, requires_grad=True)
        optimizer = torch.optim.Adam([weight])

        @wrap
        def step(x):
            optimizer.zero_grad()
            mixed = torch.einsum("bik,iok->bok", fft.rfft(x)[..., :2], weight)
            loss = (fft.irfft(mixed, 8) - x).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        losses = [step(torch.randn(4, 3, 8)) for _ in range(7)]
        return losses, weight, weight.grad, optimizer.state[weight]["exp_avg_sq"]

    (step,), _ = compare(scenario)
    assert step.stats.replays and " 0 ATen calls" in step.explain()


def test_sizes_that_vary():
    def rotated(x, phases):
        turned = torch.view_as_complex(x + 1) * torch.polar(torch.ones_like(phases), phases)
        loss = (turned.sum(1) * turned[:, 1].conj()).imag.sum()
        return torch.view_as_real(turned).flatten(1).detach(), *torch.autograd.grad(loss, phases)

    fast = ostinato.jit(rotated)
    for length in (4, 4, 4, 5, 5, 5, 6, 6, 6, 7, 19, 2):
        args, replays = (
            (torch.randn(length, 3, 2), torch.randn(length, 3, requires_grad=True)),
            fast.stats.replays,
        )
        torch.testing.assert_close(fast(*args), rotated(*args), check_stride=True)
    assert fast.stats.replays == replays + 1 and " 0 ATen calls" in fast.explain()

"""Factorisations, solves and determinants against eager's, and the matrices left to eager."""

import math

import pytest
import torch
from support.optimised import twin
from support.product_checks import compiled, every_target, run_guarded, steps
from support.same import outcome
from torch import linalg
from torch.distributions import MultivariateNormal

import ostinato
from ostinato.ir.graph import leaves
from ostinato.ir.prims import Exit
from ostinato.plan.products.linalg import MAX_PIVOTED_ROWS, MAX_ROWS


def general(*batch, n, dtype=torch.float32):
    """Well conditioned, but in need of pivoting."""
    near = torch.randn(*batch, n, n, dtype=dtype) / (4 * n**0.5) + torch.eye(n)
    return near.take_along_dim(torch.rand(*batch, n, 1).argsort(-2), -2)


def definite(*batch, n, dtype=torch.float32):
    root = general(*batch, n=n, dtype=dtype)
    return root @ root.mT


def with_gradients(fn):
    def both(*tensors):
        results = [y for y in leaves(fn(*tensors)) if y.requires_grad]
        total = sum((y * y).sum() for y in results)
        return *results, *torch.autograd.grad(total, [x for x in tensors if x.requires_grad])

    return both


def assert_as_eager(fn, *tensors, isa="avx2"):
    expected = [leaf.detach() for leaf in leaves(fn(*map(twin, tensors)))]
    found = run_guarded(fn, *tensors, isa=isa)
    close = 300 * torch.finfo(tensors[0].dtype).eps
    torch.testing.assert_close(found, expected, rtol=close, atol=close, check_stride=True)


def everything(a, p, b):
    factor = linalg.cholesky(p)
    return linalg.solve(a, b), *linalg.slogdet(a), factor, torch.cholesky_solve(b, factor)


@every_target
@pytest.mark.parametrize(
    ("batch", "n", "columns"), [((2, 19), 3, 1), pytest.param((2,), 21, 35, marks=pytest.mark.slow)]
)
def test_each_kernel_on_each_target(isa, dtype, batch, n, columns):
    a, p = general(*batch, n=n, dtype=dtype), definite(batch[-1], n=n, dtype=dtype)
    assert_as_eager(everything, a, p, torch.randn(*batch, n, columns, dtype=dtype), isa=isa)


@pytest.mark.slow
@every_target
@pytest.mark.parametrize("n", [1, 2, 8, 12, 33, MAX_PIVOTED_ROWS])
@pytest.mark.parametrize("batch", [(), (9,)])
def test_other_sizes(isa, dtype, n, batch):
    a, p = general(*batch, n=n, dtype=dtype), definite(*batch, n=n, dtype=dtype)
    assert_as_eager(everything, a, p, torch.randn(*batch, n, n, dtype=dtype), isa=isa)


GENERAL = {
    "solve": lambda a, b: (linalg.solve(a, b), linalg.solve(a.mT, b[0, :, :, 0])),
    "solve from the right": lambda a, b: linalg.solve(a, b.mT, left=False),
    "inverse": lambda a, b: linalg.inv(a) @ b,
    "determinants": lambda a, b: (a.det() * b[0, :, 0, 0], a.mT.det(), (a @ a).logdet()),
}
DEFINITE = {
    "upper factor": lambda a, b: torch.cholesky_solve(b, linalg.cholesky(a, upper=True), True),
    "inverse from a factor": lambda a, b: torch.cholesky_inverse(a) @ b,
    "triangular": lambda a, b: (
        linalg.solve_triangular(a, b, upper=True),
        linalg.solve_triangular(a, b.mT, upper=True, left=False, unitriangular=True),
    ),
    "old triangular": lambda a, b: torch.triangular_solve(b, a, transpose=True)[0],
    "normal": lambda a, b: MultivariateNormal(b[0, ..., 0], a).log_prob(b[..., 1]),
}


@pytest.mark.filterwarnings("ignore:torch.triangular_solve")
@pytest.mark.parametrize("name", [*GENERAL, *DEFINITE])
def test_operators_and_their_gradients(name):
    a = (general if name in GENERAL else definite)(2, n=3, dtype=torch.float64)
    b = torch.randn(3, 2, 3, 2, dtype=torch.float64)
    fn = with_gradients((GENERAL | DEFINITE)[name])
    assert_as_eager(fn, a.requires_grad_(), b.requires_grad_())


def test_only_one_triangle_is_read():
    a = definite(n=21) + torch.full((21, 21), math.nan).triu(1)
    assert_as_eager(lambda a: (linalg.cholesky_ex(a), torch.cholesky_inverse(a)), a)


def test_rows_of_several_vectors():
    assert_as_eager(linalg.solve, general(n=21), torch.randn(21, 35))


def test_rows_and_columns_of_very_different_scales_are_no_reason_to_exit():
    scales = torch.tensor([1e-8, 1, 1e8])
    moved = torch.eye(3)
    moved[:2, 2] = 1e12
    a = torch.stack([general(n=3) * scales, scales.diag(), moved])
    torch.testing.assert_close(compiled(linalg.inv, a)(a)[0], linalg.inv(a), rtol=1e-4, atol=0)
    p = definite(n=3) * scales * scales[:, None]
    torch.testing.assert_close(compiled(linalg.cholesky, p)(p)[0], linalg.cholesky(p))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_matrix_of_deficient_rank_is_left_to_eager(dtype):
    """Rounding leaves the last pivot of some of these well above `eps`."""
    solve, factor = (compiled(f, torch.eye(5, dtype=dtype)) for f in (linalg.inv, linalg.cholesky))
    for _ in range(300):
        left, right = torch.randint(-9, 10, (2, 5, 4)).to(dtype)
        with pytest.raises(Exit):
            solve(left @ right.T)
        with pytest.raises(Exit):
            factor(left @ left.T)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: linalg.inv(a),
        lambda a: linalg.cholesky(a),
        lambda a: tuple(linalg.cholesky_ex(a)),
        lambda a: (4 * a).det(),
        lambda a: linalg.solve_triangular(a, a.flip(0), upper=True),
    ],
    ids=["inverse", "factor", "info", "det", "triangular"],
)
def test_odd_values_give_eagers_results_and_errors(function):
    fast, a = ostinato.jit(function), torch.eye(3).repeat(9, 1, 1)
    ostinato.warm_up(fast, [a])
    ostinato.seal(fast)
    for odd in (0, -1, math.nan, math.inf, 1e-42, 1e38, 2):
        a[1, 1, 1], replays = odd, fast.stats.replays
        found, expected = outcome(fast, a), outcome(function, a)
        if isinstance(expected[0], str):
            assert found == expected
        else:
            torch.testing.assert_close(found, expected, equal_nan=True)
    assert fast.stats.replays == replays + 1


def nearly_singular(*batch):
    """Its condition number is about 4,000,000."""
    return torch.tensor([[1, 1], [1, 1 + 2.0**-20]]).repeat(*batch, 1, 1)


def solve_and_factor(a):
    return linalg.solve(a, a.flip(-1)), linalg.cholesky(a)


WRAPPERS = {
    "jit": ostinato.jit,
    "trace": lambda f: ostinato.trace(f, torch.eye(2).repeat(4, 1, 1)),
}


@pytest.mark.parametrize(
    ("wrapper", "varies", "needs_grad"),
    [
        ("jit", False, False),
        ("trace", False, False),
        pytest.param("jit", True, True, marks=pytest.mark.slow),
    ],
)
def test_nearly_singular_matrices_come_to_replay_with_lapack(wrapper, varies, needs_grad):
    fast = WRAPPERS[wrapper](solve_and_factor)
    for call in range(16):
        a, replays = nearly_singular(4 + varies * call), fast.stats.replays
        a.requires_grad_(needs_grad)
        found, expected = fast(a), solve_and_factor(a)
        torch.testing.assert_close(found, expected, check_stride=True)
    assert fast.stats.replays == replays + 1
    if needs_grad:
        torch.testing.assert_close(*(torch.autograd.grad(y[1].sum(), a) for y in (found, expected)))
    assert outcome(fast, a * 0) == outcome(solve_and_factor, a * 0)


def test_a_warm_up_covers_a_nearly_singular_matrix():
    fast = ostinato.jit(solve_and_factor)
    ostinato.warm_up(fast, [torch.eye(2), nearly_singular()])
    ostinato.seal(fast)
    replays = fast.stats.replays
    fast(nearly_singular())
    assert fast.stats.replays == replays + 1


def test_a_rare_nearly_singular_matrix_leaves_the_kernels_in_place():
    fast = ostinato.jit(solve_and_factor)
    for call in range(300):
        fast(nearly_singular() if call % 100 == 50 else torch.eye(2))
    assert 290 < fast.stats.replays <= 297
    assert "x aten." not in fast.explain()


def test_a_gradient_that_is_not_finite_is_eagers():
    """The forward is replayed, so LAPACK then solves with the kernel's factors."""

    def both(a, b):
        return linalg.solve(a, b) * a.det()

    fast, a, b = ostinato.jit(both), general(n=3).requires_grad_(), torch.randn(3, 2)
    for odd in (1, 1, 1, 1, math.inf):
        weights = torch.tensor([[1, odd], [2, 3], [4, 5.0]])
        inputs = a, b.requires_grad_()
        found, expected = (torch.autograd.grad(f(a, b), inputs, weights) for f in (fast, both))
        torch.testing.assert_close(found, expected, equal_nan=True)
    assert fast.stats.replays > 1


def test_pivots_out_of_range_exit():
    lu, pivots = linalg.lu_factor(general(n=3))
    solve = compiled(linalg.lu_solve, lu, pivots, lu.clone())
    torch.testing.assert_close(solve(lu, pivots, lu)[0], linalg.lu_solve(lu, pivots, lu))
    for wrong in (0, 4):
        with pytest.raises(Exit):
            solve(lu, torch.full_like(pivots, wrong), lu)


def test_a_determinant_of_what_was_just_stored_has_eagers_gradient():
    """Eager factors the transpose of a contiguous matrix, which this corner is not."""

    def corner(a):
        whole = torch.zeros(4, 4)
        whole[:3, :3] = a * 2
        return whole[:3, :3].det()

    assert_as_eager(with_gradients(corner), general(n=3).requires_grad_())


def test_large_matrices_stay_with_lapack():
    assert "aten.linalg_inv_ex.default" in steps(linalg.inv, torch.eye(MAX_PIVOTED_ROWS + 1))
    assert "aten.linalg_cholesky_ex.default" in steps(linalg.cholesky, torch.eye(MAX_ROWS + 1))


def test_a_batch_and_right_hand_sides_that_vary():
    def both(a, p, b):
        return linalg.solve(a, b), linalg.solve_triangular(
            linalg.cholesky(p), b[:, 0].T, upper=False
        )

    fast = ostinato.jit(both)
    for batch in (4, 4, 4, 5, 5, 5, 6, 6, 6, 7, 19, 2, 300):
        args, replays = (
            (general(batch, n=3), definite(n=2), torch.randn(batch, 3, 2)),
            fast.stats.replays,
        )
        torch.testing.assert_close(fast(*args), both(*args), check_stride=True)
    assert fast.stats.replays == replays + 1
    assert "x aten." not in fast.explain()

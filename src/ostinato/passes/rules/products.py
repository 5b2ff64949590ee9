"""Matrix products. Convolution, attention and solves stay calls, which the planner takes whole."""

from ostinato.ir import prims
from ostinato.ir.graph import Type
from ostinato.passes.expr import Expr, Operand, check, emit, require
from ostinato.passes.rules.arithmetic import scaled
from ostinato.passes.rules.table import aten, decomposes


@decomposes(aten.mm.default, aten.bmm.default)
def matmul(a: Expr, b: Expr) -> Expr:
    """Multiply matrices. Outer and inner products become loops, to fuse with their neighbours."""
    require(a.is_float and a.dtype == b.dtype)
    *batch, rows, inner = a.sizes
    columns = b.sizes[-1]
    if inner == 1:  # BLAS starts from zero, and so loses -0.0, except in a plain outer product.
        return a * b + 0 if batch or rows == 1 or columns == 1 else a * b
    if rows == columns == 1:
        return (a * b.transposed).sum(-1)
    type_ = Type.contiguous(a.dtype, (*batch, rows, columns))
    return emit(prims.matmul, (a.value, b.value), type_)


@decomposes(aten.mv)
def mv(matrix: Expr, vector: Expr) -> Expr:
    return matmul(vector.unsqueeze(0), matrix.transposed).squeeze([0])


@decomposes(aten.dot, aten.vdot)
def dot(a: Expr, b: Expr) -> Expr:
    return (a * b).sum(keepdim=False)


def _added(x: Expr, product: Expr, beta: Operand, alpha: Operand) -> Expr:
    """Return `alpha * product + beta * x`. A `beta` of zero hides NaNs, as it does in BLAS."""
    require(x.dtype == product.dtype and product.is_float and alpha != 0)
    product = scaled(product, alpha)
    return product if beta == 0 else product + scaled(x, beta)


@decomposes(aten.addmm.default, aten.baddbmm.default)
def addmm(x: Expr, a: Expr, b: Expr, beta: Operand = 1, alpha: Operand = 1) -> Expr:
    return _added(x, matmul(a, b), beta, alpha)


@decomposes(aten.addmv)
def addmv(x: Expr, matrix: Expr, vector: Expr, beta: Operand = 1, alpha: Operand = 1) -> Expr:
    return _added(x, mv(matrix, vector), beta, alpha)


@decomposes(aten.addr)
def addr(x: Expr, a: Expr, b: Expr, beta: Operand = 1, alpha: Operand = 1) -> Expr:
    return _added(x, a.unsqueeze(1) * b, beta, alpha)


@decomposes(aten._linalg_check_errors)
def check_errors(info: Expr, name: str, is_matrix: bool) -> None:
    check(info == 0, f"{name} fails")

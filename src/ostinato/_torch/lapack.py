"""What torch's linear algebra does that its schemas do not say."""

import functools
from typing import Any

import torch

from ostinato._torch.tensor_abi import plainly

aten = torch.ops.aten

#: These give an LU factorisation for their gradients. It may be that of the transpose, if the
#: matrix is contiguous, so their operand must keep its strides.
FACTORING = {
    aten._linalg_solve_ex.default: lambda a: aten._linalg_solve_ex(a, a)[1],
    aten._linalg_det.default: lambda a: aten._linalg_det(a)[1],
    aten._linalg_slogdet.default: lambda a: aten._linalg_slogdet(a)[2],
}


@functools.cache
def factors_transpose(op: Any) -> bool:
    """Return whether `op` factors a contiguous matrix's transpose. Versions of torch differ."""
    with plainly():
        upper = torch.tensor([[2.0, 1.0], [0.0, 2.0]], dtype=torch.float64, device="cpu")
        return bool(FACTORING[op](upper)[1, 0] != 0)

"""What kernels require of their operands' sizes, where the rules for sizes do not ask.

Each function makes the comparisons, and so the assumptions; the real call has passed them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _convolution(image: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> bool:
    transposed, groups = settings[3], settings[5]
    taken, given = weight.shape[1] * groups, weight.shape[0]
    taken, given = (given, taken) if transposed else (taken, given)
    fits = bool(image.shape[1] == taken) and bool(weight.shape[0] % groups == 0)
    return fits and (bias is None or bool(bias.shape[0] == given))


def _batch_norm(x: Tensor, *rest: Any) -> bool:
    given = (each for each in rest[:4] if each is not None)
    return _are_not_empty(*x.shape) and all(each.numel() == x.shape[1] for each in given)


def _attention(query: Tensor, key: Tensor, *_: Any, **__: Any) -> bool:
    return _are_not_empty(*query.shape[1:], *key.shape[1:])


def _are_not_empty(*sizes: Any) -> bool:
    """Compare sizes by which a kernel divides. Eager takes another path where one is 0."""
    return all(size > 0 for size in sizes)


def _labels(x: Tensor, labels: Tensor, weight: Tensor | None, *_: Any) -> bool:
    classes = min(1, x.dim() - 1)
    fits = _same(labels.shape, (*x.shape[:classes], *x.shape[classes + 1 :]))
    return fits and (weight is None or bool(weight.numel() == x.shape[classes]))


def _positions(x: Tensor, dim: int, index: Tensor, source: Any = None, *_: Any, **__: Any) -> bool:
    """Compare an index's sizes. Torch's rules do too, but they take a symbol to be at least 2."""
    others = [pair for at, pair in enumerate(zip(index.shape, x.shape)) if at != dim % x.dim()]
    given = zip(index.shape, source.shape) if isinstance(source, Tensor) else ()
    return all(taken <= held for taken, held in (*others, *given))


def _cross(a: Tensor, b: Tensor, dim: int = -1) -> bool:
    """Compare earlier sizes with 3, as `cross` with no dimension takes the first of that size."""
    return not any(size == 3 for size in a.shape[: max(dim, 0)])


def _solve(a: Tensor, b: Tensor, **_: Any) -> bool:
    """Compare the sizes that decide whether `b` is a batch of vectors or a matrix."""
    return b.dim() == a.dim() - 1 and _same(b.shape, a.shape[:-1])


def _same(left: Sequence[Any], right: Sequence[Any]) -> bool:
    return all(a == b for a, b in zip(left, right))


REQUIREMENTS: dict[Any, Callable[..., bool]] = {
    aten.convolution.default: _convolution,
    aten.native_batch_norm.default: _batch_norm,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
    aten.nll_loss_forward.default: _labels,
    aten.nll_loss2d_forward.default: _labels,
    **dict.fromkeys((aten.gather.default, aten.scatter_add.default), _positions),
    **dict.fromkeys((aten.scatter.src, aten.scatter.value, aten.scatter_add_.default), _positions),
    **dict.fromkeys((aten.scatter_.src, aten.scatter_.value), _positions),
    **dict.fromkeys((aten.scatter_reduce.two, aten.scatter_reduce_.two), _positions),
    aten.linalg_cross.default: _cross,
    torch.ops.aten._linalg_solve_ex.default: _solve,
}

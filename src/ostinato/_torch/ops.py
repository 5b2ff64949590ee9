"""Private names for describing and calling operators."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._ops import OpOverload as OpOverload

UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
#: A context with autocast off, since recorded operators already hold its casts.
without_autocast = torch._C._DisableAutocast
#: A context without `torch.func`'s transforms, for bookkeeping that dispatch modes should see.
untransformed = torch._C._DisableFuncTorch
#: `(condition, message)` raises `RuntimeError` unless the one element of `condition` is true.
assert_true = torch.ops.aten._assert_async.msg
#: Attention as separate operators, which gives its weights too, and whether torch may use that.
attention_by_steps = torch._scaled_dot_product_attention_math
attends_by_steps = torch._C._get_math_sdp_enabled
_OPERATOR_MODULES = ("torch", *(f"torch._C._{part}" for part in ("nn", "linalg", "fft", "special")))
_QUERIES = (
    *("is_", "_is_", "get_", "_get_", "set_", "_set_", "has_", "_has_", "clear_", "_parse"),
    *("size", "dim", "numel", "nelement", "ndimension", "stride", "storage", "element_size"),
)


def runs_an_operator(function: Any) -> bool:
    """Return whether one of torch's built-in functions or methods computes, rather than asks."""
    is_method = issubclass(type(function.__self__), torch.Tensor)
    is_bound = is_method or function.__module__ in _OPERATOR_MODULES
    return is_bound and not function.__name__.startswith(_QUERIES)


@contextlib.contextmanager
def below_autograd() -> Iterator[None]:
    """Call operators where the recorder saw them: no history, no version bump, no autocast."""
    with torch._C._AutoDispatchBelowADInplaceOrView(), without_autocast():
        yield

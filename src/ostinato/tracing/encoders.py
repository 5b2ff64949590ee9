"""Traces `nn.TransformerEncoder` on its general path, with the results of the one eager takes.

For inference torch packs a padded batch into a nested tensor, which has no symbolic sizes, and
gives zeros in the rows that are padding.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from ostinato._torch.tracing import PATCHING
from ostinato.patches import patched
from ostinato.tracing.notes import current_notes

#: Whether the user allows the fused paths; None outside `unfused_transformers`.
_may_fuse: ContextVar[bool | None] = ContextVar("may_fuse", default=None)


@contextlib.contextmanager
def unfused_transformers() -> Iterator[None]:
    """Turn the fused paths off, and give `nn.TransformerEncoder` their zeros for padding."""
    if _may_fuse.get() is not None:
        yield
        return
    with (
        PATCHING,
        patched(nn.TransformerEncoder, "forward", _with_zeros(nn.TransformerEncoder.forward)),
    ):
        was = torch.backends.mha.get_fastpath_enabled()
        token = _may_fuse.set(was)
        try:
            torch.backends.mha.set_fastpath_enabled(False)
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(was)
            _may_fuse.reset(token)


def _with_zeros(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(original)
    def forward(
        self: Any,
        src: Tensor,
        mask: Any = None,
        src_key_padding_mask: Any = None,
        *rest: Any,
        **kw: Any,
    ) -> Tensor:
        padding = src_key_padding_mask
        if padding is None or mask is not None or not _would_pack(self, src):
            return original(self, src, mask, padding, *rest, **kw)
        is_kept = padding.logical_not()
        is_first = torch.arange(src.shape[1], device=src.device) < is_kept.sum(1, keepdim=True)
        dropped = (is_first == is_kept).all() & ~is_kept  # Only padding at the end is packed.
        if padding.is_floating_point():
            padding = padding.masked_fill(dropped, -torch.inf)
        rows = dropped.unsqueeze(-1)
        output = original(_WithoutNorm(self), src.masked_fill(rows, 0), None, padding, *rest, **kw)
        output = output.masked_fill(rows, 0)
        return output if self.norm is None else self.norm(output)

    return forward


def _would_pack(encoder: Any, src: Tensor) -> bool:
    """Return whether eager would pack `src` into a nested tensor, given a mask that allows it."""
    if not (_may_fuse.get() and getattr(encoder, "use_nested_tensor", False)):
        return False
    layer = encoder.layers[0]
    if layer.training or src.dim() != 3 or src.is_nested or src.is_meta:
        return False
    if torch.is_autocast_enabled() or type(src) not in (Tensor, nn.Parameter):
        return False
    if notes := current_notes():
        notes.ask("grad")
    for tensor in (*layer.parameters(), src) if torch.is_grad_enabled() else ():
        if notes:
            notes.ask("requires_grad", tensor)
        if tensor.requires_grad:
            return False
    return True


class _WithoutNorm:
    """An encoder that leaves out its last step, which comes after the zeros."""

    norm = None

    def __init__(self, encoder: nn.Module) -> None:
        self._encoder = encoder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._encoder, name)

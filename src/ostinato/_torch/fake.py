"""Private names for tensors that have symbolic sizes and no contents."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato._torch.ops import OpOverload
from ostinato._torch.recording import unseen
from ostinato.patches import patched

aten = torch.ops.aten

_no_python_dispatcher = torch._C._DisablePythonDispatcher
_UPSAMPLERS = (
    *(
        f"{kind}{rank}d"
        for kind in ("upsample_nearest", "_upsample_nearest_exact")
        for rank in (1, 2, 3)
    ),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
)
_LACKS_SYMBOLS = re.compile("with symbolic sizes|only concrete integers|symbolic shapes")


def example_of(size: Any) -> Any:
    is_symbol = type(size) in (torch.SymInt, torch.SymFloat, torch.SymBool)
    return getattr(size.node, "hint", size) if is_symbol else size


class _Sized(Tensor):
    """The wrapper subclass through which `over` gives a tensor symbolic sizes."""

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


def over(
    memory: Tensor, dtype: torch.dtype, sizes: Sequence[Any], strides: Sequence[Any], offset: Any
) -> Tensor:
    """Return a tensor on the storage of `memory`. No kernel accepts one with a symbolic layout."""
    with in_mode_of(memory), unseen(), _no_python_dispatcher():
        if all(type(each) is int for each in (*sizes, *strides, offset)):
            blank = torch.empty(0, dtype=dtype, device=memory.device)
            return blank.set_(memory.untyped_storage(), offset, sizes, strides)
        made: Any = Tensor._make_wrapper_subclass(
            _Sized, sizes, strides, offset, dtype=dtype, device=memory.device
        )
        torch._functionalize_unsafe_set(made, memory)
    made.__class__ = Tensor  # Libraries take other paths for any subclass.
    return made


def set_lazy_bits(tensor: Tensor, conj: bool, neg: bool) -> None:
    torch._C._set_conj(tensor, conj)
    torch._C._set_neg(tensor, neg)


def in_mode_of(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """Return a context whose new tensors are inference tensors just if `tensor` is one."""
    with unseen():
        is_inference = tensor.is_inference()
    if is_inference == torch.is_inference_mode_enabled():
        return contextlib.nullcontext()
    return torch._C._InferenceMode(is_inference)


def lay_out(tensor: Tensor, like: Tensor) -> None:
    """Give `tensor` the storage and the layout of `like`, unseen by autograd."""
    with (
        unseen(),
        _no_python_dispatcher(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        with torch._C._PreserveDispatchKeyGuard():
            torch._C._set_meta_in_tls_dispatch_include(True)
            tensor.as_strided_(like.shape, like.stride(), like.storage_offset())
        torch._functionalize_unsafe_set(tensor, like)


@contextlib.contextmanager
def keeping(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Restore afterwards all that can change about `tensors` when no kernel runs."""
    tracked = [t for t in tensors if not t.is_inference()]
    with unseen():
        versions = [t._version for t in tracked]
        leaves = [(t, t.data, t.requires_grad, t.grad) for t in tracked if t.is_leaf]
    try:
        yield
    finally:
        with unseen():
            for tensor, data, requires_grad, grad in leaves:
                if tensor.layout == torch.strided and not tensor.is_set_to(data):
                    tensor.data = data
                if tensor.is_leaf:
                    tensor.requires_grad, tensor.grad = requires_grad, grad
        torch._C._autograd._unsafe_set_version_counter(tuple(tracked), tuple(versions))


@contextlib.contextmanager
def upsampling_symbolically() -> Iterator[None]:
    """Keep sizes symbolic in `interpolate`, whose C++ would ask for the value of each."""
    with contextlib.ExitStack() as stack:
        for name in _UPSAMPLERS:
            symbolic = functools.partial(_upsample, name, getattr(torch._C._nn, name))
            stack.enter_context(patched(torch._C._nn, name, symbolic))
        yield


def _upsample(name: str, original: Any, x: Tensor, sizes: Any, *rest: Any) -> Tensor:
    if not any(isinstance(size, torch.SymInt) for size in (*x.shape, *(sizes or ()))):
        return original(x, sizes, *rest)
    *corners, scales = rest
    if sizes is None:
        # Only a simple factor gives the same whole part in fractions as it does in floats.
        sizes = [
            size * int(scale * 64) // 64 if scale * 64 % 1 == 0 else math.trunc(size * scale)
            for size, scale in zip(x.shape[2:], scales)
        ]
    return getattr(aten, name).default(x, sizes, *corners, *(scales or ()))


def lacks_symbols(error: BaseException | None) -> bool:
    """Return whether `error` says that C++ which handles only integers met a symbol."""
    return isinstance(error, RuntimeError) and bool(_LACKS_SYMBOLS.search(str(error)))


class _Computed(torch.autograd.Function):
    """An identity that gives its result a history."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return over(leaf, leaf.dtype, leaf.shape, leaf.stride(), leaf.storage_offset())

    @staticmethod
    def backward(ctx: Any, *_: Any) -> None:
        return None


def with_history(leaf: Tensor) -> Tensor:
    """Return an alias of `leaf` that is no leaf, so that it may be written in place."""
    with torch.enable_grad():
        return _Computed.apply(leaf)


@functools.cache
def returns(op: OpOverload) -> tuple[str, ...]:
    """Return the result types in the schema of `op`, such as "Tensor" and "List[Tensor]"."""
    return tuple(str(each.type) for each in op._schema.returns)


def has_symbolic_layout(tensor: Tensor) -> bool:
    """Return whether `over` was given a symbol for `tensor`, even one that is fixed by now."""
    return tensor._has_symbolic_sizes_strides


@functools.cache
def gives_new_tensors(op: OpOverload) -> bool:
    """Return whether the schema says that no result of `op` shares an operand's memory."""
    return not any(each.alias_info for each in op._schema.returns)


@functools.cache
def only_writes(op: OpOverload) -> bool:
    """Return whether `op` changes elements and no layout, and gives at most its first operand."""
    schema = op._schema
    lays_out = torch.Tag.inplace_view in op.tags or re.search("resize|set_", schema.name)
    if lays_out or not schema.is_mutable or any(each.is_out for each in schema.arguments):
        return False
    first = schema.arguments[0].alias_info
    gives_first = returns(op) == ("Tensor",) and not gives_new_tensors(op)
    return not schema.returns or (gives_first and first is not None and first.is_write)

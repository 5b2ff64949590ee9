"""The offsets of the tensor fields that native code reads, found by watching real tensors."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ostinato._torch.ops import OpOverload, below_autograd
from ostinato._torch.recording import unseen
from ostinato.diagnostics import Unsupported

WORD = 8
KIND_MASK = (1 << 40) - 1  # two bytes of dtype, then an optional device: type, index, presence
_SEARCHED_BYTES = 256


@dataclass(frozen=True, slots=True)
class TensorAbi:
    """Byte offsets, each within the structure that the comment above it names."""

    # The Python object
    impl: int
    # TensorImpl and StorageImpl alike: a 32-bit count of strong references
    references: int
    # TensorImpl. Beyond `inline_rank`, `sizes` points to the sizes, which the strides follow.
    storage: int
    autograd: int
    counter: int
    rank: int
    sizes: int
    inline_rank: int
    offset: int
    kind: int
    keys: int
    # The version counter
    version: int
    # StorageImpl. The last two are flags; a `lazy` storage must be told before it is written.
    data: int
    nbytes: int
    resizable: int
    lazy: int
    #: Not an offset: how many references to its Python object a tensor gains by being a `.grad`.
    grad_references: int


@contextlib.contextmanager
def plainly(inference: bool = False) -> Iterator[None]:
    """Make ordinary tensors, whatever modes and transforms the caller is under."""
    with unseen(), torch.inference_mode(inference):
        yield


def word_at(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def require(holds: bool, what: str) -> None:
    if not holds:
        raise Unsupported(f"this build of Python or PyTorch lays out {what} in an unknown way")


@functools.cache
@plainly()
def layout() -> TensorAbi:
    def blank(*sizes: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(sizes, dtype=dtype, device="cpu")

    base = blank(1000)
    view = base.as_strided((3, 5), (37, 7), 11)
    impl, memory = view._cdata, base.untyped_storage()._cdata
    storage, rank = _find(impl, memory), _find(impl, 2, 3, 5)
    sizes, offset = rank + WORD, _find(impl, 11, 15)
    inline_rank = (_find(impl, 37, 7) - sizes) // WORD
    deep = blank(*[1] * inline_rank, 2)
    spilled = word_at(deep._cdata + sizes)
    require(spilled > 1 and _find(spilled, *deep.shape, *deep.stride()) == 0, "sizes")

    kind = offset + 2 * WORD
    for dtype, code in ((torch.float32, 6), (torch.int64, 4)):
        sample = blank(1, dtype=dtype)
        require(word_at(sample._cdata + kind) & KIND_MASK == 0x01FF000000 | code, "dtypes")

    # Of a tensor's own words, only its counter is shared with `detach()` and not with `.data`.
    detached, data = base.detach(), base.data
    counters = [
        at
        for at in range(storage, rank, WORD)
        if word_at(base._cdata + at) == word_at(detached._cdata + at) != word_at(data._cdata + at)
    ]
    require(len(counters) == 1, "version counters")
    counter = word_at(base._cdata + counters[0])

    nbytes = _find(memory, base.nbytes)
    flags, views = nbytes + WORD, []
    over_a_buffer = torch.frombuffer(bytearray(1), dtype=torch.uint8)
    borrowed = over_a_buffer.untyped_storage()._cdata
    owner, grad, loose = blank(1), blank(1), blank(1)
    owner.grad = grad
    found = TensorAbi(
        impl=_find(id(view), impl),
        references=_changed(memory, 0, lambda: views.append(base.data)),
        storage=storage,
        autograd=_changed(data._cdata, storage, data.requires_grad_) // WORD * WORD,
        counter=counters[0],
        rank=rank,
        sizes=sizes,
        inline_rank=inline_rank,
        offset=offset,
        kind=kind,
        keys=_find(impl, torch._C._dispatch_keys(view).raw_repr()),
        version=_changed(counter, 0, lambda: bump_versions(base), span=3 * WORD),
        data=_find(memory, base.data_ptr()),
        nbytes=nbytes,
        resizable=flags + _first_difference(*(_bytes_at(at + flags) for at in (memory, borrowed))),
        lazy=_changed(memory, flags, lambda: views.append(torch._lazy_clone(base))),
        grad_references=word_at(id(grad)) - word_at(id(loose)),
    )
    require(word_at(deep._cdata + found.references) & 0xFFFFFFFF == 1, "reference counts")
    return found


def _find(address: int, *words: int) -> int:
    """Return the first offset from `address` at which these words lie."""
    for at in range(0, _SEARCHED_BYTES, WORD):
        if all(word_at(address + at + WORD * i) == word for i, word in enumerate(words)):
            return at
    raise Unsupported("this build of PyTorch lays out tensors in an unknown way")


def _changed(address: int, start: int, action: Callable[[], object], span: int = 4 * WORD) -> int:
    """Return the offset of the first byte from `start` that `action` changes."""
    before = _bytes_at(address + start, span)
    action()
    return start + _first_difference(before, _bytes_at(address + start, span))


def _bytes_at(address: int, span: int = WORD) -> bytes:
    return ctypes.string_at(address, span)


def _first_difference(one: bytes, other: bytes) -> int:
    require(one != other, "tensors")
    return next(at for at in range(len(one)) if one[at] != other[at])


@functools.cache
def signature(dtype: torch.dtype, device: torch.device, inference: bool) -> tuple[int, int]:
    """Return the `kind` and `keys` words of a plain tensor."""
    found = layout()
    with plainly(inference):
        sample = torch.empty(0, dtype=dtype, device=device)
    return word_at(sample._cdata + found.kind) & KIND_MASK, word_at(sample._cdata + found.keys)


@functools.cache
def keys_above_calls() -> int:
    """Return the dispatch keys that `below_autograd` excludes."""
    nothing = torch._C.DispatchKeySet.from_raw_repr(0)
    with torch._C._ForceDispatchKeyGuard(nothing, nothing), below_autograd():
        return torch._C._dispatch_tls_local_exclude_set().raw_repr()


def without_frame(op: Any) -> Callable[..., Any]:
    """Return the C++ callable behind `op`, which runs with no Python frame."""
    return op._op if type(op) is OpOverload else op


def is_aten(op: Any) -> bool:
    return type(op) is OpOverload and op.namespace == "aten"


def counter_of(tensor: torch.Tensor) -> int:
    """Return the address of the tensor's version counter, which its views share."""
    return word_at(tensor._cdata + layout().counter)


def bump_versions(*tensors: torch.Tensor) -> None:
    """Tell autograd that these tensors were written. Inference tensors are skipped."""
    torch._C._increment_version(tensors)

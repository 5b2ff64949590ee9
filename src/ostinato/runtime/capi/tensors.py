"""Reading, checking and making tensors in generated code."""

import enum
from collections.abc import Callable

import torch

from ostinato._torch.tensor_abi import KIND_MASK, layout, signature
from ostinato.cpu import symbols
from ostinato.cpu.builder import Builder, Module, Operand, Value, i1, i8, i32, i64
from ostinato.ir.graph import Type
from ostinato.runtime.capi import python
from ostinato.runtime.capi.python import WORDS, at, read

_WRAP_MOVED = "_Z16THPVariable_WrapON2at10TensorBaseE"
_WRAP_COPIED = "_Z16THPVariable_WrapRKN2at10TensorBaseE"
_REQUIRES_GRAD = "_ZNK3c1010TensorImpl13requires_gradEv"
#: In a `Spec`, this extent stands for all sizes and strides of its rank.
ANY_EXTENT = -1


class Spec(enum.IntEnum):
    """The words that describe a type to native code. The strides follow the sizes."""

    KIND = 0
    KEYS = 1
    KEYS_MASK = 2
    ITEMSIZE = 3
    EXTENT = 4
    RANK = 5
    SIZES = 6


def spec(type_: Type, inference: bool | None = None, symbolic: bool = False) -> list[int]:
    """Return the `Spec` of plain tensors of this type. `inference=None` accepts either sort."""
    kind, normal_keys = signature(type_.dtype, type_.device, False)
    _, inference_keys = signature(type_.dtype, type_.device, True)
    mask = ~(normal_keys ^ inference_keys) if inference is None else -1
    keys = (inference_keys if inference else normal_keys) & mask
    if symbolic:
        return [kind, keys, mask, type_.dtype.itemsize, ANY_EXTENT, len(type_.sizes)]
    geometry = (type_.extent, len(type_.sizes), *type_.sizes, *type_.strides)
    return [kind, keys, mask, type_.dtype.itemsize, *geometry]


def tensor_class(b: Builder) -> Value:
    return read(python.known(b, "THPVariableClass"))


def _impl(tensor: Value) -> Value:
    return read(tensor, layout().impl)


def storage_of(tensor: Value) -> Value:
    return read(_impl(tensor), layout().storage)


def _handle(tensor: Value) -> Value:
    """Return the tensor as libtorch's C shim takes it."""
    return tensor + layout().impl


def data(tensor: Value, itemsize: Operand) -> Value:
    """Return the address of a tensor's first element."""
    return read(storage_of(tensor), layout().data) + read(_impl(tensor), layout().offset) * itemsize


def is_lazy(tensor: Value) -> Value:
    """Return whether a tensor is copy-on-write, sharing its memory until `materialise`."""
    return read(storage_of(tensor), layout().lazy, i1)


def materialise(tensor: Value) -> Value:
    """Give a lazy copy memory of its own, and return whether that worked."""
    b = tensor.b
    return b.call("aoti_torch_get_data_ptr", i32, _handle(tensor), b.stack(i64)) == 0


def requires_grad(tensor: Value) -> Value:
    b, impl = tensor.b, _impl(tensor)
    found = b.variable(False)
    with b.when(read(impl, layout().autograd) != 0):
        found.value = b.call(_REQUIRES_GRAD, i8, impl) != 0
    return found.value


def bump_version(tensor: Value) -> None:
    b = tensor.b
    counter = read(_impl(tensor), layout().counter)
    with b.when(counter != 0):
        version = at(counter, layout().version, i32)
        version.store(version.load() + 1)


def is_unshared(tensor: Value, holders: int = 1, is_grad: bool = False) -> Value:
    """Return whether the only ways to a plain tensor's memory are this many Python references.

    If it `is_grad`, the tensor whose `.grad` it is holds it too.
    """
    found, impl, storage = layout(), _impl(tensor), storage_of(tensor)
    return (
        (read(tensor) == holders + is_grad * found.grad_references)
        & (read(impl, found.references, i32) == 1 + is_grad)
        & (read(impl, found.autograd) == 0)
        & (read(storage, found.references, i32) == 1)
        & read(storage, found.resizable, i1)  # as borrowed memory, such as an array's, is not
    )


def renew(tensor: Value, spec: Value, holders: int = 1, replacing: Value | None = None) -> Value:
    """Return whether a tensor can pass for a new one of `spec`, and if so reset its version.

    Only the caller's `holders` may refer to it. If it is `replacing` a new one, it is still a
    `.grad`, and must be like that one in being for inference or not.
    """
    b, found, spec = tensor.b, layout(), spec.to(WORDS)
    verdict, end = b.variable(False), b.label()
    b.jump_if(read(tensor, python.TYPE) != tensor_class(b), end)
    b.jump_if(~matches(tensor, spec), end)
    exact = read(storage_of(tensor), found.nbytes) == spec[Spec.EXTENT] * spec[Spec.ITEMSIZE]
    unseen = read(tensor, torch.Tensor.__weakrefoffset__) == 0
    alone = is_unshared(tensor, holders, is_grad=replacing is not None)
    b.jump_if(~(alone & exact & unseen) | is_lazy(tensor), end)
    if replacing is not None:
        b.jump_if(read(_impl(tensor), found.keys) != read(_impl(replacing), found.keys), end)
    attributes, counter = python.dict_place(tensor), read(_impl(tensor), found.counter)
    b.jump_if((attributes == 0) | (counter == 0), end)
    with b.when(read(attributes) != 0):
        b.jump_if(read(read(attributes), python.SIZE) != 0, end)
    at(counter, found.version, i32).store(0)
    verdict.value = True
    b.place(end)
    return verdict.value


def matches(tensor: Value, spec: Value) -> Value:
    """Return whether a tensor is plain, is as `spec` says, and lies within its storage."""
    b, found, impl, spec = tensor.b, layout(), _impl(tensor), spec.to(WORDS)
    rank = spec[Spec.RANK]
    differences = (
        ((read(impl, found.keys) & spec[Spec.KEYS_MASK]) ^ spec[Spec.KEYS])
        | ((read(impl, found.kind) & KIND_MASK) ^ spec[Spec.KIND])
        | (read(impl, found.rank) ^ rank)
    )
    verdict, end = b.variable(False), b.label()
    storage = read(impl, found.storage)
    b.jump_if((differences != 0) | (storage == 0), end, likely=False)
    (sizes, strides), wanted = _sizes_and_strides(impl, rank), spec + Spec.SIZES
    with b.loop(b.select(spec[Spec.EXTENT] == ANY_EXTENT, 0, rank)) as dim:
        differs = (sizes[dim] != wanted[dim]) | (strides[dim] != wanted[rank + dim])
        b.jump_if(differs, end, likely=False)
    needed = (read(impl, found.offset) + spec[Spec.EXTENT]) * spec[Spec.ITEMSIZE]
    verdict.value = (needed <= read(storage, found.nbytes)) | (spec[Spec.EXTENT] == 0)
    b.place(end)
    return verdict.value


def extent(tensor: Value) -> Value:
    """Return how many elements lie from a tensor's first to its last, and at least 1."""
    b, impl = tensor.b, _impl(tensor)
    rank, found = read(impl, layout().rank), b.variable(1)
    sizes, strides = _sizes_and_strides(impl, rank)
    with b.loop(rank) as dim:
        found.value += (sizes[dim] - 1) * strides[dim]
    return b.max(found.value, 1)


def _sizes_and_strides(impl: Value, rank: Value) -> tuple[Value, Value]:
    b, found = impl.b, layout()
    inline = rank <= found.inline_rank
    sizes = b.select(inline, at(impl, found.sizes), read(impl, found.sizes, WORDS))
    return sizes, sizes + b.select(inline, found.inline_rank, rank)


def _geometry(spec: Value) -> tuple[Value, Value, Value]:
    rank, sizes = spec[Spec.RANK], spec + Spec.SIZES
    return rank, sizes, sizes + rank


def _wrapped(b: Builder, make: Callable[[Value], Value]) -> Value:
    """Return the tensor whose handle `make` stores, or null if `make` gives an error code."""
    handle, made = b.stack(i64), b.variable(0)
    with b.when(make(handle) == 0, likely=True):
        wrap = _WRAP_MOVED if symbols.find(_WRAP_MOVED) else _WRAP_COPIED
        made.value = b.call(wrap, i64, handle[0])
        b.call("aoti_torch_delete_tensor_object", i32, handle[0])
    return made.value


def empty(spec: Value) -> Value:
    """Return a new tensor of `spec`, or null."""
    b, spec = spec.b, spec.to(WORDS)
    kind = spec[Spec.KIND]
    options = [(kind & 0xFFFF).to(i32), *((kind >> bits).to(i8).to(i32) for bits in (16, 24))]
    return _wrapped(
        b, lambda out: b.call("aoti_torch_empty_strided", i32, *_geometry(spec), *options, out)
    )


def view(tensor: Value, spec: Value, offset: Value) -> Value:
    """Return a new tensor over the memory of `tensor`, from `offset` elements on, or null."""
    b, arguments = tensor.b, (_handle(tensor), *_geometry(spec.to(WORDS)), offset)
    return _wrapped(b, lambda out: b.call("aoti_torch__reinterpret_tensor", i32, *arguments, out))


def define_matches(module: Module) -> None:
    """Define `matches`, which also tests that an object is a tensor."""
    with module.function("matches", i8, [i64, i64], export=False) as b:
        obj, spec = b.args
        kind, tensor = read(obj, python.TYPE), tensor_class(b)
        with b.when(kind != tensor), b.when(b.call("PyType_IsSubtype", i32, kind, tensor) == 0):
            b.ret(0)
        b.ret(matches(obj, spec).to(i8))

"""Rules for the sizes of pointwise operators, constructors, reductions, products and indexing."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato._torch.ops import OpOverload
from ostinato._torch.schemas import aten_name, out_names
from ostinato.record.sizes.rules.table import (
    RULES,
    NoRule,
    Shape,
    broadcast,
    covers,
    expands_to,
    replaced,
    require,
    same,
    sizes_of,
)
from ostinato.record.sizes.rules.views import sliced

_MASKS = (torch.bool, torch.uint8)


def result_sizes(op: OpOverload, args: Any, kwargs: Any) -> list[Shape | None]:
    """Return the sizes of each of a call's results. Raises `NoRule`."""
    if not (rule := _rule_for(op)):
        raise NoRule
    found = rule(*args, **kwargs)
    return found if type(found) is list else [tuple(found)]


@functools.cache
def _rule_for(op: OpOverload) -> Callable[..., Any] | None:
    if not (name := aten_name(op)):
        return RULES.get(op.name())
    if out_names(op):
        return None
    overload = op.name().removeprefix(f"aten::{name}")
    listed = RULES.get(name + overload) or RULES.get(name.removesuffix("_") + overload)
    return listed or (_pointwise if torch.Tag.pointwise in op.tags else None)


def may_select(op: OpOverload, args: Any) -> bool:
    """Return whether values may decide the sizes, for an operator whose tags say that they can."""
    if op is not torch.ops.aten.index.Tensor:
        return True
    return any(index is not None and index.dtype in _MASKS for index in args[1])


@sizes_of("""copy where.self masked_fill.Scalar masked_fill.Tensor floor_divide rsub.Tensor
    rsub.Scalar complex polar gelu hardswish log_sigmoid_backward elu_backward gelu_backward
    hardtanh_backward hardsigmoid_backward hardswish_backward leaky_relu leaky_relu_backward
    mish_backward softplus_backward native_dropout_backward __and__.Tensor __or__.Tensor
    _prelu_kernel""")
def _pointwise(*args: Any, **kwargs: Any) -> Shape:
    return broadcast(*(x.shape for x in (*args, *kwargs.values()) if isinstance(x, Tensor)))


@sizes_of("""clone _to_copy lift_fresh_copy empty_like zeros_like ones_like full_like rand_like
    randn_like fill.Scalar fill.Tensor zero bernoulli bernoulli.p bernoulli_.float normal_ uniform_
    exponential_ _softmax _log_softmax _safe_softmax cumsum cumprod flip roll tril triu
    _conj_physical
    logcumsumexp index_fill.int_Scalar index_fill.int_Tensor""")
def _like(x: Tensor, *_: Any, **__: Any) -> Shape:
    return x.shape


@sizes_of("_fft_r2c")
def _half_spectrum(x: Tensor, dims: Sequence[int], _: int, onesided: bool) -> Shape:
    return (
        replaced(_transformed(x), dims[-1], x.shape[dims[-1]] // 2 + 1)
        if onesided
        else _transformed(x)
    )


@sizes_of("_fft_c2r")
def _from_half_spectrum(z: Tensor, dims: Sequence[int], _: int, length: Any) -> Shape:
    require(length > 0, z.shape[dims[-1]] == length // 2 + 1)
    return replaced(_transformed(z), dims[-1], length)


@sizes_of("_fft_c2c")
def _transformed(x: Tensor, *_: Any) -> Shape:
    require(*(size > 0 for size in x.shape))
    return tuple(x.shape)


@sizes_of("native_dropout sort sort.stable cummax cummin")
def _two_alike(x: Tensor, *_: Any, **__: Any) -> list[Shape]:
    return [x.shape, x.shape]


@sizes_of("_softmax_backward_data _log_softmax_backward_data")
def _softmax_backward(grad: Tensor, output: Tensor, *_: Any) -> Shape:
    return same(grad.shape, output.shape)


@sizes_of("""empty.memory_format zeros ones full rand randn scalar_tensor
    new_empty new_zeros new_ones new_full""")
def _constructor(*args: Any, **_: Any) -> Shape:
    sizes = next((arg for arg in args if isinstance(arg, list | tuple)), ())
    require(*(size >= 0 for size in sizes))
    return tuple(sizes)


@sizes_of("randint randint.low")
def _randint(*args: Any, **_: Any) -> Shape:
    low, high, sizes = (0, *args)[-3:]
    require(high > low)
    return _constructor(sizes)


@sizes_of("arange arange.start arange.start_step")
def _arange(*args: Any, **_: Any) -> Shape:
    start, end, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    covers(type(step) is int, {type(start), type(end)} <= {int, torch.SymInt})
    span = end - start if step > 0 else start - end
    require(span >= 0)
    return ((span + abs(step) - 1) // abs(step),)


@sizes_of("randperm")
def _randperm(count: Any, **_: Any) -> Shape:
    return _constructor((count,))


@sizes_of("ostinato::philox_rand")
def _philox(sizes: Sequence[Any], *_: Any) -> list[Shape]:
    return [_constructor(sizes), ()]


@sizes_of("eye eye.m")
def _eye(*sizes: Any, **_: Any) -> Shape:
    return _constructor((sizes[0], sizes[-1]))


def _reduced(x: Tensor, dims: Any, keepdim: bool) -> Shape:
    """Return the sizes that remain. An empty list of dimensions stands for them all."""
    dims = [dims] if type(dims) is int else dims or range(x.dim())
    named = {dim % max(x.dim(), 1) for dim in dims}
    kept = [(dim, size) for dim, size in enumerate(x.shape) if keepdim or dim not in named]
    return tuple(1 if dim in named else size for dim, size in kept)


@sizes_of("""sum sum.dim_IntList mean mean.dim prod prod.dim_int amax amin max min argmax argmin
    any any.dim all all.dim logsumexp var.correction std.correction""")
def _reduction(x: Tensor, dims: Any = None, keepdim: bool = False, **_: Any) -> Shape:
    return _reduced(x, dims, keepdim)


@sizes_of("any.dims all.dims")
def _any(x: Tensor, dims: Any = None, keepdim: bool = False) -> Shape:
    return x.shape if dims is not None and not dims else _reduced(x, dims, keepdim)


@sizes_of("max.dim min.dim var_mean.correction std_mean.correction")
def _two_reductions(x: Tensor, dims: Any = None, keepdim: bool = False, **_: Any) -> list[Shape]:
    return [_reduced(x, dims, keepdim)] * 2


@sizes_of("linalg_vector_norm")
def _norm(x: Tensor, order: Any = 2, dims: Any = None, keepdim: bool = False, **_: Any) -> Shape:
    return _reduced(x, dims, keepdim)


@sizes_of("topk")
def _topk(x: Tensor, count: Any, dim: int = -1, *_: Any) -> list[Shape]:
    sizes = replaced(x.shape, dim, count)
    require(count >= 0, count <= x.shape[dim])
    return [sizes, sizes]


@sizes_of("mm bmm")
def _product(a: Tensor, b: Tensor) -> Shape:
    require(a.shape[-1] == b.shape[-2])
    return (*same(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])


@sizes_of("addmm baddbmm")
def _added_product(bias: Tensor, a: Tensor, b: Tensor, **_: Any) -> Shape:
    return expands_to(bias.shape, _product(a, b))


@sizes_of("mv dot")
def _product_with_vector(a: Tensor, b: Tensor) -> Shape:
    require(a.shape[-1] == b.shape[0])
    return a.shape[:-1]


@sizes_of("cat")
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Shape:
    rank = max(x.dim() for x in tensors)
    require(*(x.shape[0] == 0 for x in tensors if x.dim() != rank))  # Eager skips these.
    shapes = [x.shape for x in tensors if x.dim() == rank]
    same(*(replaced(shape, dim) for shape in shapes))
    return replaced(shapes[0], dim, sum(shape[dim] for shape in shapes))


@sizes_of("stack")
def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Shape:
    sizes = list(same(*(x.shape for x in tensors)))
    sizes.insert(dim % (len(sizes) + 1), len(tensors))
    return tuple(sizes)


@sizes_of("repeat")
def _repeat(x: Tensor, counts: Sequence[Any]) -> Shape:
    require(*(count >= 0 for count in counts))
    sizes = (1,) * (len(counts) - x.dim()) + tuple(x.shape)
    return tuple(size * count for size, count in zip(sizes, counts))


@sizes_of("constant_pad_nd")
def _pad(x: Tensor, pads: Sequence[Any], value: Any = 0) -> Shape:
    sizes = list(x.shape)
    for dim, (before, after) in enumerate(zip(pads[::2], pads[1::2]), 1):
        # A negative amount cuts, and eager cuts before it pads.
        require(sizes[-dim] + min(before, 0) + min(after, 0) >= 0)
        sizes[-dim] += before + after
    return tuple(sizes)


@sizes_of("select_backward")
def _select_backward(grad: Tensor, sizes: Sequence[Any], dim: int, index: Any) -> Shape:
    expands_to(grad.shape, replaced(sizes, dim))
    require(index < sizes[dim], index >= -sizes[dim])
    return tuple(sizes)


@sizes_of("slice_backward")
def _slice_backward(grad: Tensor, sizes: Sequence[Any], dim: int, *ends: Any) -> Shape:
    expands_to(grad.shape, replaced(sizes, dim, sliced(sizes[dim], *ends)[1]))
    return tuple(sizes)


@sizes_of("slice_scatter")
def _slice_scatter(
    x: Tensor, source: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Shape:
    same(source.shape, replaced(x.shape, dim, sliced(x.shape[dim], start, end, step)[1]))
    return x.shape


@sizes_of("select_scatter")
def _select_scatter(x: Tensor, source: Tensor, dim: int, index: Any) -> Shape:
    same(source.shape, replaced(x.shape, dim))
    return _select_backward(source, x.shape, dim, index)


@sizes_of("embedding")
def _embedding(weight: Tensor, indices: Tensor, *_: Any) -> Shape:
    return (*indices.shape, weight.shape[1])


@sizes_of("embedding_dense_backward")
def _embedding_backward(grad: Tensor, indices: Tensor, rows: Any, *_: Any) -> Shape:
    same(grad.shape[:-1], indices.shape)
    return rows, grad.shape[-1]


@sizes_of("index_select")
def _index_select(x: Tensor, dim: int, index: Tensor) -> Shape:
    return replaced(x.shape, dim, index.numel())


@sizes_of("index_add index_copy index_reduce")
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *_: Any, **__: Any) -> Shape:
    same(source.shape, _index_select(x, dim, index))
    return x.shape


@sizes_of("gather")
def _gather(x: Tensor, dim: int, index: Tensor, **_: Any) -> Shape:
    covers(x.dim() == index.dim())
    return index.shape


@sizes_of("scatter.src scatter.value scatter_add scatter_reduce.two")
def _scatter(x: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> Shape:
    covers(x.dim() == index.dim())
    return x.shape


@sizes_of("take")
def _take(x: Tensor, index: Tensor) -> Shape:
    return index.shape


@sizes_of("segment_reduce")
def _segment_reduce(
    x: Tensor, _: str, lengths: Any = None, offsets: Any = None, **__: Any
) -> Shape:
    given = lengths if offsets is None else offsets
    covers(given is not None)
    dim = given.dim() - 1
    same(given.shape[:dim], x.shape[:dim])
    require(offsets is None or given.shape[dim] > 0)
    return replaced(x.shape, dim, given.shape[dim] - (offsets is not None))


@sizes_of("_segment_reduce_backward")
def _segment_reduce_backward(grad: Tensor, output: Tensor, x: Tensor, *_: Any, **__: Any) -> Shape:
    same(grad.shape, output.shape)
    return x.shape


@sizes_of("index.Tensor")
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Shape:
    """The indices' sizes replace the indexed dimensions, or come first if those lie apart."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    covers(bool(given), *(index.dtype not in _MASKS for index in given.values()))
    sizes = [size for dim, size in enumerate(x.shape) if dim not in given]
    at = min(given) if max(given) - min(given) < len(given) else 0
    return (*sizes[:at], *broadcast(*(index.shape for index in given.values())), *sizes[at:])


@sizes_of("index_put _index_put_impl")
def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, *_: Any) -> Shape:
    expands_to(values.shape, _index(x, indices))
    return x.shape

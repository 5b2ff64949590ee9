"""Rules for views, copies and factories. They take their sizes from the types in the graph."""

import itertools
from typing import Any

import onnx_ir as ir
import torch

from ostinato._torch.onnx import onnx_dtype
from ostinato.export.onnx.errors import Untranslatable
from ostinato.export.onnx.rules import Call, rule
from ostinato.export.onnx.values import cast, constant, converted, op, sizes_of, type_of, vector
from ostinato.ir.sizes import is_symbolic


@rule("alias detach clone lift_fresh lift_fresh_copy _to_copy", takes_complex=True)
@rule("prims.convert_element_type prims.clone prims.view_of", takes_complex=True)
def _copy(call: Call, x: Any, *_: Any) -> Any:
    return converted(x, call.type.dtype)


@rule("view _unsafe_view reshape view_copy", takes_complex=True)
@rule("prims.reshape prims.squeeze prims.split_dim prims.collapse_view", takes_complex=True)
def _reshape(call: Call, x: Any, size: Any, *_: Any) -> Any:
    if isinstance(size, torch.dtype) and size != call.node.args[0].type.dtype:
        raise Untranslatable("ONNX cannot read the bits of a tensor as another dtype")
    return op.Reshape(x, call.shape(), allowzero=1)


@rule("unsqueeze", takes_complex=True)
def _unsqueeze(call: Call, x: Any, dim: int) -> Any:
    return op.Unsqueeze(x, [dim % len(call.type.sizes)])


@rule("squeeze", takes_complex=True)
def _squeeze(call: Call, x: Any, dims: Any = None) -> Any:
    sizes = sizes_of(x)
    named = range(len(sizes)) if dims is None else dims if isinstance(dims, list) else [dims]
    varying = [sizes[dim] for dim in named if sizes and is_symbolic(sizes[dim])]
    for size in [size for size in varying if size in call.type.sizes]:
        is_one = op.Equal(call.sizes.value(size, is_size=True), 1)
        call.require(op.Not(is_one), "that squeeze keeps the dimensions that it kept")
    return op.Reshape(x, call.shape(), allowzero=1)


@rule("expand", takes_complex=True)
def _expand(call: Call, x: Any, *_: Any) -> Any:
    return op.Expand(x, call.shape())


@rule("prims.broadcast_in_dim", takes_complex=True)
def _broadcast(call: Call, x: Any, shape: Any, dims: list[int]) -> Any:
    new = [dim for dim in range(len(shape)) if dim not in dims]
    return op.Expand(op.Unsqueeze(x, new) if new else x, call.shape())


@rule("split split_with_sizes unsafe_split unsafe_split_with_sizes", takes_complex=True)
def _split(call: Call, x: Any, _: Any, dim: int) -> Any:
    dim %= len(sizes_of(x))
    lengths = [value.type.sizes[dim] for value in call.node.results if value]
    if len(lengths) == 1:
        return x
    edges = [call.shape([edge]) for edge in itertools.accumulate(lengths, initial=0)]
    return [op.Slice(x, start, end, [dim]) for start, end in itertools.pairwise(edges)]


@rule("unbind", takes_complex=True)
def _unbind(call: Call, x: Any, dim: int) -> Any:
    return [op.Gather(x, at, axis=dim % len(sizes_of(x))) for at in range(len(call.node.results))]


@rule("diagonal diagonal_copy")
def _diagonal(call: Call, x: Any, offset: Any, first: int, second: int) -> Any:
    if type(offset) is not int:
        raise Untranslatable("its offset is symbolic")
    sizes = sizes_of(x)
    first, second = first % len(sizes), second % len(sizes)
    others = [dim for dim in range(len(sizes)) if dim not in (first, second)]
    shape = call.shape([*call.type.sizes[:-1], sizes[first] * sizes[second]])
    planes = op.Reshape(op.Transpose(x, perm=[*others, first, second]), shape, allowzero=1)
    width, length = (
        call.sizes.value(n, is_size=True) for n in (sizes[second], call.type.sizes[-1])
    )
    call.require(op.GreaterOrEqual(length, 0), "that a diagonal lies within its matrix")
    rows = op.Add(op.Range(0, length, 1), max(-offset, 0))
    return op.Gather(planes, op.Add(op.Mul(rows, width), op.Add(rows, offset)), axis=-1)


@rule("cat", takes_complex=True)
def _cat(call: Call, tensors: list[Any], dim: int) -> Any:
    rank = len(call.type.sizes)  # Torch skips an empty vector among tensors of any rank.
    return op.Concat(*(x for x in tensors if len(sizes_of(x)) == rank), axis=dim % rank)


def _filled(call: Call, value: Any) -> Any:
    return op.Expand(converted(converted(value, call.type.dtype), call.dtype), call.shape())


@rule("zeros zeros_like new_zeros zero _efficientzerotensor", takes_complex=True)
@rule("empty empty_like new_empty empty_strided new_empty_strided", takes_complex=True)
@rule("empty_permuted prims.empty_strided prims.empty_permuted", takes_complex=True)
def _zeros(call: Call, *_: Any) -> Any:
    return _filled(call, 0)


@rule("ones ones_like new_ones", takes_complex=True)
def _ones(call: Call, *_: Any) -> Any:
    return _filled(call, 1)


@rule("full full_like fill copy prims.fill", takes_complex=True)
def _full(call: Call, _: Any, value: Any, *__: Any) -> Any:
    return _filled(call, value)


@rule("new_full", takes_complex=True)
def _new_full(call: Call, x: Any, size: Any, value: Any, *_: Any) -> Any:
    return _filled(call, value)


@rule("scalar_tensor _local_scalar_dense", takes_complex=True)
def _scalar(call: Call, value: Any, *_: Any) -> Any:
    return op.Reshape(converted(value, call.type.dtype), call.shape())


@rule("arange")
def _arange(call: Call, *args: Any) -> Any:
    numbers = args[:-4]
    start, step = (numbers[0] if len(numbers) > 1 else 0), (numbers[2] if len(numbers) > 2 else 1)
    return _progression(call, start, step)


@rule("prims.iota")
def _iota(call: Call, length: Any, start: Any, step: Any, *_: Any) -> Any:
    return _progression(call, start, step)


def _progression(call: Call, start: Any, step: Any) -> Any:
    def is_float(x: Any) -> bool:
        return type_of(x).dtype.is_floating_point if isinstance(x, ir.Value) else type(x) is float

    is_whole = not (call.dtype.is_floating_point and (is_float(start) or is_float(step)))
    dtype = torch.int64 if is_whole else torch.float64
    found = cast(op.Range(0, call.sizes.value(call.type.sizes[0], is_size=True), 1), dtype)
    if type(step) is not int or step != 1:
        found = op.Mul(found, converted(step, dtype))
    return found if type(start) is int and not start else op.Add(found, converted(start, dtype))


@rule("rand rand_like")
def _rand(call: Call, *_: Any) -> Any:
    return op.RandomUniformLike(_noise_like(call))


@rule("randn randn_like")
def _randn(call: Call, *_: Any) -> Any:
    return op.RandomNormalLike(_noise_like(call))


def _noise_like(call: Call) -> Any:
    dtype = torch.promote_types(call.dtype, torch.float32)
    return op.ConstantOfShape(call.shape(), value=ir.tensor([0], dtype=onnx_dtype(dtype)))


@rule("is_same_size")
def _is_same_size(call: Call, x: Any, y: Any) -> Any:
    if len(sizes_of(x)) != len(sizes_of(y)):
        return constant(False)
    differences = cast(op.Not(op.Equal(op.Shape(x), op.Shape(y))), torch.int64)
    return op.Equal(op.ReduceSum(op.Concat(differences, vector([0]), axis=0), keepdims=0), 0)


@rule("_assert_async")
def _assert(call: Call, condition: Any, *_: Any) -> Any:
    call.require(converted(condition, torch.bool), "what the program asserts")
    return []


@rule("_assert_tensor_metadata")
def _assert_type(call: Call, *_: Any) -> Any:
    return []  # The model's inputs have fixed dtypes, and their sizes are checked.

"""Says where eager rounds an operator on 16-bit floats. One that is not listed stays an ATen call.

Eager's kernels compute in float32, and are of two kinds. Most round *once*, at the end, and keep
their numbers in float32: such a call becomes the same call in float32, between conversions. The
others round their numbers first and then *each step*, as a rule does when it is given 16-bit
floats. A few kernels do neither, and have rules of their own in `rules/halves.py`.
"""

import functools
from typing import Any

import llvmlite.binding as llvm
import torch

from ostinato._torch.schemas import aten_name, functional_variant
from ostinato.ir.graph import HALF_DTYPES, Node, Type, Value, leaves
from ostinato.ir.polynomial import typical
from ostinato.passes.expr import Expr, cast, common_dtype, is_at_most, require, worthwhile


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# First those that only move elements, then those that only compare or select, then the rest.
_EACH_STEP = _names(
    """
    _index_put_impl _to_copy _unsafe_index _unsafe_index_put arange bernoulli.float bernoulli.p cat
    clone constant_pad_nd copy diag_embed diagonal_backward diagonal_scatter embedding empty
    empty_like empty_strided eye fill flip full full_like gather index index_copy index_fill
    index_put index_select lift_fresh_copy linspace masked_fill new_empty new_empty_strided new_full
    new_ones new_zeros ones ones_like pixel_shuffle pixel_unshuffle reflection_pad1d
    reflection_pad2d reflection_pad3d repeat replication_pad1d replication_pad2d replication_pad3d
    roll scalar_tensor scatter select_backward select_scatter slice_backward slice_scatter stack
    take tril triu upsample_nearest1d upsample_nearest2d upsample_nearest3d where zero zeros
    zeros_like

    abs all amax amin aminmax any argmax argmin bucketize ceil clamp clamp_max clamp_min
    count_nonzero eq equal floor fmax fmin ge gt hardshrink hardshrink_backward hardtanh heaviside
    isinf isnan isneginf isposinf le logical_and logical_not logical_or logical_xor lt max maximum
    min minimum nan_to_num ne neg relu round searchsorted sgn sign softshrink_backward trunc

    _prelu_kernel _prelu_kernel_backward addr binary_cross_entropy_with_logits
    embedding_dense_backward huber_loss_backward linalg_cross logit logit_backward logsumexp
    mse_loss mse_loss_backward nansum nll_loss2d_backward nll_loss2d_forward nll_loss_backward
    nll_loss_forward pow.Scalar pow.Tensor_Tensor special_entr special_xlog1py sum xlogy
    """
)
# These first convert their tensors to one dtype.
_ONCE_POINTWISE = _names(
    """
    acos acosh addcdiv addcmul asin asinh atan atan2 atanh celu cos cosh deg2rad digamma elu
    elu_backward erf exp exp2 expm1 frac gelu gelu_backward hardsigmoid hardsigmoid_backward
    hardswish hardswish_backward hardtanh_backward hypot leaky_relu leaky_relu_backward lerp lgamma
    log log10 log1p log2 log_sigmoid_backward log_sigmoid_forward logaddexp mish mish_backward
    native_dropout_backward rad2deg reciprocal rsqrt sigmoid silu silu_backward sin sinc sinh
    softplus softplus_backward softshrink sqrt tan tanh tanh_backward threshold threshold_backward
    """
)
#: Once in float32, these need no rule, since the planner takes them whole.
PLANNED = _names(
    """
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
    convolution convolution_backward max_pool2d_with_indices max_pool2d_with_indices_backward
    """
)
_MATRIX_PRODUCTS = _names("addmm addmv baddbmm bmm mm mv")
_ONCE = _names(
    """
    _adaptive_avg_pool2d _log_softmax_backward_data _native_batch_norm_legit_no_training
    _safe_softmax _softmax _softmax_backward_data _weight_norm_interface
    _weight_norm_interface_backward avg_pool2d avg_pool2d_backward cumsum dot glu linalg_vector_norm
    mean native_batch_norm native_batch_norm_backward native_group_norm native_group_norm_backward
    native_layer_norm native_layer_norm_backward norm scatter_add std trace
    upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward var vdot
    """
).union(_ONCE_POINTWISE, _MATRIX_PRODUCTS, PLANNED)

# A product is quicker in float32 than a call of ATen if it has so few multiplications and elements.
_FEW_MULTIPLICATIONS, _FEW_ELEMENTS = 1 << 20, 1 << 16
# A larger one must use each element so often, to pay for widening it.
_LEAST_REUSE = 4
# It also loses to a processor that multiplies 16-bit floats itself.
_INSTRUCTIONS = {
    torch.bfloat16: ("amx-bf16", "avx512bf16"),
    torch.float16: ("amx-fp16", "avx512fp16"),
}


def has_halves(node: Node) -> bool:
    """Return whether a node reads or gives 16-bit floats that kernels can take."""
    return any(map(_is_half, (*node.operands, *node.results)))


def _is_half(value: Value | None) -> bool:
    return value is not None and value.type.dtype in HALF_DTYPES and value.type.is_native


def name_of(op: Any) -> str:
    """Return the name under which an operator is listed, whether or not it works in place."""
    name = aten_name(op).removesuffix("_")
    overload = name and f"{name}.{str(functional_variant(op) or op).rpartition('.')[2]}"
    return overload if overload in _EACH_STEP else name


def rounds_each_step(op: Any) -> bool:
    return name_of(op) in _EACH_STEP


def in_float32(op: Any, node: Node, renamed: dict[Value, Value]) -> Node:
    """Widen the operands of a call of `op`, and return the call on those. It may decline."""
    name = name_of(op)
    values = (*node.operands, *filter(None, node.results))
    require(name in _ONCE and all(v.type.has_kernels for v in values))
    require(name not in PLANNED or all(v.type.is_native for v in values))
    tensors = [Expr(v) for v in leaves(node.args) if type(v) is Value and not v.type.number]
    is_pointwise = name in _ONCE_POINTWISE
    dtype = common_dtype(tensors) if is_pointwise else tensors[0].dtype
    given = next(filter(None, node.results)).type.dtype
    # Where these differ, eager may round before it computes, or before it widens its result.
    require(dtype == given or (is_pointwise and dtype == torch.float32))
    if name == "native_batch_norm" and node.args[5]:  # It goes on from rounded statistics.
        require(any(x.dtype == torch.float32 for x in tensors))
    if name == "threshold" and type(node.args[2]) is Value:  # It raises unless that fits.
        cast(Expr(renamed[node.args[2]]), dtype)
    if (count := _multiplications(name, tensors, node)) is not None:
        worthwhile(_is_quicker_widened(count, sum(x.numel for x in tensors), dtype))

    def widened(value: Value) -> Value:
        x = Expr(renamed[value])
        if value.type.number or not value.type.is_native:
            return x.value
        return (x.to(dtype) if is_pointwise else x).widened().value

    return node.with_operands(widened).with_results(tuple(map(_wide_result, node.results)))


def _wide_result(value: Value | None) -> Value | None:
    if value is None or not _is_half(value):
        return value
    return Value(Type(torch.float32, value.type.sizes, value.type.strides))


def _multiplications(name: str, tensors: list[Expr], node: Node) -> Any:
    """Return about how many multiplications a product has, or None for any other operator."""
    if name in _MATRIX_PRODUCTS:
        return node.result.type.numel * tensors[-2].sizes[-1]
    backward = name.endswith("backward")
    if name.startswith("convolution"):
        image, filters = tensors[backward : backward + 2]
        outputs = tensors[0].numel if backward else node.result.type.numel
        return outputs * filters.count(range(1, image.rank))
    if "attention" in name:
        query, key = tensors[backward : backward + 2]
        return 2 * query.numel * key.sizes[-2]
    return None


def _is_quicker_widened(multiplications: Any, elements: Any, dtype: torch.dtype) -> bool:
    if is_at_most(multiplications, _FEW_MULTIPLICATIONS) and is_at_most(elements, _FEW_ELEMENTS):
        return True
    is_reused = typical(multiplications) >= _LEAST_REUSE * typical(elements)
    return is_reused and not has_instructions(dtype)


@functools.cache
def has_instructions(dtype: torch.dtype) -> bool:
    """Return whether the processor multiplies `dtype` itself, as eager then has it do."""
    return any(map(llvm.get_host_cpu_features().get, _INSTRUCTIONS[dtype]))

"""Gives one call to its rule, or else to onnxscript's translation, in dtypes that ONNX takes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch

from ostinato._torch import onnx as internals
from ostinato._torch.schemas import aten_name
from ostinato.export.onnx import (  # noqa: F401 (importing these fills `RULES`)
    attention,
    indexing,
    pointwise,
    recurrent,
    reductions,
    shapes,
    windows,
)
from ostinato.export.onnx.errors import Untranslatable, first_line
from ostinato.export.onnx.rules import RULES, Call
from ostinato.export.onnx.values import compared, constant, converted, op, type_of
from ostinato.interrupts import reraise_interrupt
from ostinato.ir import prims
from ostinato.ir.graph import NUMBER_DTYPES, Node, leaves, substitute
from ostinato.ir.operations import COMPARISONS

#: Onnxscript's translations of these disagree with torch, so torch's decompositions serve.
DISTRUSTED = frozenset(
    "_log_softmax angle heaviside lerp logaddexp logaddexp2 logcumsumexp logit logsumexp "
    "xlogy".split()
)
#: Every translation of these disagrees with torch for some input.
REFUSED = frozenset(
    "_unsafe_masked_index as_strided_copy multi_margin_loss multilabel_margin_loss_forward "
    "unique_dim histc special_erfcx".split()
)
#: The operators of ONNX that draw numbers.
DRAWS = frozenset(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split()
)

# The arguments of pointwise operators that take part in the promotion of dtypes.
_PROMOTED = frozenset("self input other exponent min max end value tensor1 tensor2 a b".split())
# These compute in the dtype of their result.
_IN_RESULT_DTYPE = frozenset(
    "cat stack sum mean prod cumsum linalg_vector_norm logsumexp _softmax _log_softmax".split()
)
# These only move elements, which ONNX Runtime does for narrow integers too.
_MOVES = frozenset(
    "cat stack clone copy _to_copy index index_put index_select gather embedding flip".split()
)
_NARROW = (torch.int8, torch.uint8, torch.int16)


class Declined(Untranslatable):
    """Neither a rule nor onnxscript takes a call, though torch's decomposition still may."""


def name_of(operator: Any) -> str:
    """Return `add` for any overload of `aten.add`, and `prims.add` for torch's primitive."""
    return aten_name(operator) or str(operator).rpartition(".")[0]


def primitive(node: Node, args: Sequence[Any]) -> Any:
    """Translate a constant, or a step of a check on a number that Python read."""
    dtype = node.result.type.dtype
    if node.op is prims.constant:
        return constant(args[0])
    if node.op is prims.convert:
        return op.Reshape(converted(args[0], dtype), constant([], torch.int64))
    if node.op is prims.invert:
        return op.Not(args[0])
    kinds = [type_of(x).dtype if isinstance(x, ir.Value) else NUMBER_DTYPES[type(x)] for x in args]
    common = torch.float64 if torch.float64 in kinds or node.op is prims.div else torch.int64
    operands = [converted(arg, common) for arg in args]
    if node.op.name in COMPARISONS:
        return compared(node.op.name, *operands)
    return {prims.absolute: op.Abs, prims.div: op.Div}[node.op](*operands)


def translate(
    call: Call, args: Sequence[Any], kwargs: dict[str, Any], made: list[Any]
) -> list[Any]:
    """Return the leaves of the result, or raise `Declined`. `made` gains the new nodes."""
    operator, name = call.node.op, name_of(call.node.op)
    named = internals.named_arguments(operator, args, kwargs)
    call, named = _in_common_dtype(call, name, named)
    operands = [x for x in leaves(list(named.values())) if isinstance(x, ir.Value)]
    is_complex = any(type_of(x).dtype.is_complex for x in operands)
    if rule := RULES.get(name):
        results = [value.type.dtype for value in call.node.results if value]
        if rule.takes_complex or not (is_complex or any(each.is_complex for each in results)):
            if (found := rule.function(call, *named.values())) is not NotImplemented:
                return list(leaves(found))
    function = internals.translation_of(operator, is_complex)
    if not function or (name in DISTRUSTED and not is_complex) or name.startswith("prims."):
        raise Declined("ONNX has no operators that compute it")
    given, options = list(named.values())[: len(args)], {key: named[key] for key in kwargs}
    given, options = substitute((given, options), _for_onnxscript, object)
    if "dtype" in options:
        options["dtype"] = internals.onnx_dtype(call.dtype) if kwargs["dtype"] else -1
    start = len(made)
    try:
        found = function(*given, **options)
        if any(node.op_type in DRAWS for node in made[start:]):
            raise Untranslatable("nothing shows that ONNX would draw from the same distribution")
    except Exception as error:
        reraise_interrupt(error)
        for node in made[start:]:
            node.resize_inputs(0)
        del made[start:]
        raise Declined(f"onnxscript does not take its arguments ({first_line(error)})") from None
    return list(leaves(found))


def _in_common_dtype(call: Call, name: str, named: dict[str, Any]) -> tuple[Call, dict[str, Any]]:
    """Promote the operands as torch does, then widen those that ONNX Runtime has no kernels for."""
    node = call.node
    is_pointwise = torch.Tag.pointwise in node.op.tags or name in pointwise.UNTAGGED
    is_pointwise = is_pointwise and name != "clone"
    moves = name in _MOVES or any(value and value.base for value in node.results)

    def wide(dtype: torch.dtype) -> torch.dtype:
        if dtype == torch.bfloat16 or (dtype == torch.float16 and is_pointwise and has_numbers):
            return torch.float32
        is_logic = not is_pointwise or name.startswith(("logical_", "bitwise_"))
        is_narrow = dtype in _NARROW or (dtype == torch.bool and not is_logic)
        return torch.int32 if is_narrow and not moves else dtype

    def widened(arg: Any) -> Any:
        if type_of(arg).number:
            return arg
        if name in _IN_RESULT_DTYPE:
            arg = converted(arg, call.dtype)
        return converted(arg, wide(type_of(arg).dtype))

    promoted = {k: x for k, x in named.items() if is_pointwise and k in _PROMOTED and x is not None}
    has_numbers = any(not isinstance(x, ir.Value) or type_of(x).number for x in promoted.values())
    common = call.dtype
    if promoted and (common == torch.bool or any(map(_is_complex, promoted.values()))):
        common = internals.common_dtype([_promotion_example(x) for x in promoted.values()])
        common = torch.bool if name == "masked_fill" else common
    found = {}
    for key, arg in named.items():
        if key in promoted:
            # In arithmetic on half floats a number keeps the precision of a float32.
            keeps_digits = call.dtype.is_floating_point and name not in pointwise.SELECTIONS
            found[key] = converted(arg if keeps_digits else converted(arg, common), wide(common))
        else:
            found[key] = arg if key in ("condition", "mask") else substitute(arg, widened, ir.Value)
    return replace(call, dtype=wide(common)), found


def _is_complex(arg: Any) -> bool:
    return type_of(arg).dtype.is_complex if isinstance(arg, ir.Value) else type(arg) is complex


def _promotion_example(arg: Any) -> Any:
    """Return a tensor or number that promotes as `arg` does."""
    if not isinstance(arg, ir.Value):
        return arg
    type_ = type_of(arg)
    found = torch.zeros([1] * bool(type_.sizes), dtype=type_.dtype, device="cpu")
    return found.item() if type_.number else found


def _for_onnxscript(arg: Any) -> Any:
    if isinstance(arg, torch.device | torch.memory_format | torch.layout):
        return str(arg)
    if isinstance(arg, ir.Value) and type_of(arg).number and type_of(arg).dtype == torch.float64:
        return converted(arg, torch.float32)
    return internals.onnx_dtype(arg) if isinstance(arg, torch.dtype) else arg

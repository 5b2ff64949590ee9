"""Brings a model to the operator set that was asked for, or refuses."""

import re
from collections.abc import Mapping
from typing import Any

import onnx
import onnx_ir as ir
import onnxscript

from ostinato._torch.onnx import OPSET
from ostinato.export.onnx.errors import cannot_translate, first_line, refusal
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.graph import Node

# From this opset on, an operator that keeps its inputs and attributes keeps its meaning.
_STABLE = 13
# ONNX's converter passes over a node of another domain.
_UNCHANGED = "unchanged"


def convert(model: Any, opset: int, owners: Mapping[str, object]) -> None:
    """Convert `model` in place. `owners` has the call that each node is part of, by name."""
    if opset > onnx.defs.onnx_opset_version():
        raise refusal(f"the installed ONNX has no opset {opset}")
    try:
        if opset > OPSET:
            for node in model.graph.all_nodes():
                node.version = OPSET
            onnxscript.version_converter.convert_version(model, opset, fallback=True)
        if opset < OPSET:
            _lower(model, max(opset, _STABLE))
        if opset < _STABLE:
            model.graph = _converted(model, opset)
        if model.opset_imports[""] != opset:
            raise ValueError("ONNX's converter does not reach it")
    except Exception as error:
        reraise_interrupt(error)
        cause = first_line(error).rpartition("failed: ")[2]
        advice = f"The translation is made for opset {OPSET}, so ask for that or a later one."
        words = set(re.findall(r"\w+", cause))
        culprits = (owners.get(node.name) for node in model.graph if node.op_type in words)
        if call := next((each for each in culprits if isinstance(each, Node)), None):
            raise cannot_translate(call, f"opset {opset} lacks it ({cause})", advice) from None
        raise refusal(f"the model cannot have opset {opset}: {cause}", None, advice) from None
    model.ir_version = max(
        onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)]), 4
    )


def _lower(model: Any, opset: int) -> None:
    """Convert to an older opset. Hide nodes that need no change, as ONNX lacks steps for some."""
    model.opset_imports[_UNCHANGED] = 1
    for node in model.graph.all_nodes():
        if node.op_type == "Reshape" and opset < 14:  # It matters only to empty tensors.
            node.attributes.pop("allowzero", None)
        if _fit(node, opset):
            node.domain = _UNCHANGED
    model.graph = _converted(model, opset)
    del model.opset_imports[_UNCHANGED]
    for node in model.graph.all_nodes():
        node.domain = ""


def _fit(node: Any, opset: int) -> bool:
    """Drop the node's default attributes if the older operator takes the rest. Say if it does."""
    if not onnx.defs.has(node.op_type, opset):
        return False
    old, new = (onnx.defs.get_schema(node.op_type, version) for version in (opset, OPSET))
    added = [name for name in node.attributes if name not in old.attributes]
    if len(node.inputs) > old.max_input or not all(_is_default(node, name, new) for name in added):
        return False
    if node.attributes.get_string("reduction") in ("max", "min"):
        return False
    for name in added:
        del node.attributes[name]
    return True


def _is_default(node: Any, name: str, schema: Any) -> bool:
    default = schema.attributes[name].default_value
    return bool(default.type) and ir.from_proto(default).value == node.attributes[name].value


def _converted(model: Any, opset: int) -> Any:
    return ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), opset)).graph

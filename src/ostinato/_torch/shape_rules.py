"""Torch's own rules for the sizes of results, for operators that have none of ours.

Importing this takes seconds, so only a program that needs it does.
"""

import logging
import math
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._decomp import meta_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental import symbolic_shapes
from torch.utils._sympy.numbers import int_oo

from ostinato._torch.fake import example_of
from ostinato._torch.ops import OpOverload
from ostinato._torch.recording import unseen
from ostinato._torch.symbols import Node
from ostinato.patches import Assigned

aten = torch.ops.aten

#: A context with torch's Python composites, since some of the C++ ones refuse symbols.
python_composites = enable_python_dispatcher
# Their fake kernels choose a backend by size, which would make a guard of each threshold.
_PLAIN_RULES = (aten.convolution.default, aten.convolution_backward.default)
_PACKED_LAYERS = ("quantized::linear_dynamic", "quantized::linear_relu_dynamic")
# Torch logs a traceback here for each shape rule that raises.
_RULE_LOG = logging.getLogger(FakeTensor.__module__)

#: What sympy may compute with, as no order of evaluation changes it.
EXACT: dict[str, Any] = {
    **{"add": sympy.Add, "mul": sympy.Mul, "pow": sympy.Pow},
    **{"eq": sympy.Eq, "ne": sympy.Ne, "lt": sympy.Lt, "le": sympy.Le},
    **{"gt": sympy.Gt, "ge": sympy.Ge, "and": sympy.And, "or": sympy.Or, "not": sympy.Not},
}
constant = sympy.sympify


class _Environment(symbolic_shapes.ShapeEnv):
    """A `ShapeEnv` that assumes nothing itself, but sends each question back to its `Node`."""

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
        if type(sym_node) is Node:
            return sym_node.evaluate()
        # A size that depends on values has no hint, and torch decides nothing about it.
        if sym_node.hint is not None and sym_node.expr.free_symbols:
            raise ValueError("torch asks about a size that it made itself")
        return super().evaluate_sym_node(sym_node, *args, **kwargs)

    def _get_user_frame(self) -> None:
        """Skip torch's search for a line to log, which spends a second importing its compiler."""


class ShapeRules:
    """Runs operators on fake tensors, whose sizes are those of one symbolic run."""

    def __init__(self) -> None:
        self.environment = _Environment(duck_shape=False)
        self._mode = FakeTensorMode(shape_env=self.environment, allow_fallback_kernels=False)
        self._mode.cache_enabled = False
        self._symbols = 0

    def symbol(self, example: int | float, least: Any, most: Any) -> Any:
        """Return a new symbol of sympy's. Torch knows only its example and an integer's range."""
        self._symbols += 1
        made = self.environment.create_symbol(
            example,
            ConstantSource(f"size{self._symbols}"),
            symbolic_shapes.DimDynamic.DYNAMIC,
            positive=None,
            do_not_specialize_zero_one=True,
        )
        if -math.inf < least < most:
            self.environment.constrain_symbol_range(
                made, least, int_oo if most == math.inf else most
            )
        return made

    def fake(self, tensor: Tensor) -> Tensor:
        sizes, strides, offset = tensor.shape, tensor.stride(), tensor.storage_offset()
        end = offset + 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides))
        with unseen():
            memory = torch.empty(
                end if example_of(end) > 0 else 0, dtype=tensor.dtype, device="meta"
            )
            meta = memory.as_strided(sizes, strides, offset)
            return FakeTensor(self._mode, meta, tensor.device)

    def infer(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Return the result of `op` on tensors that `fake` made."""
        if op.name() in _PACKED_LAYERS:  # Torch has no rule for them.
            with unseen():
                columns = torch.ops.quantized.linear_unpack(args[1])[0].shape[0]
            op, args, kwargs = aten.new_empty.default, (args[0], (*args[0].shape[:-1], columns)), {}
        guards = len(self.environment.guards)
        with self._mode, enable_python_dispatcher(), Assigned(_RULE_LOG, disabled=True):
            found = (meta_table[op] if op in _PLAIN_RULES else op)(*args, **kwargs)
        if len(self.environment.guards) > guards:
            raise ValueError("torch's rule makes an assumption of its own")
        return found

"""Private names for ONNX: torch's translations, and its decompositions on fake tensors."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import onnxscript
import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.onnx._internal.exporter import _building, _core, _registration, _tensors
from torch.utils._python_dispatch import TorchDispatchMode

from ostinato._torch.modes import decomposed, is_composite
from ostinato._torch.ops import OpOverload

#: The operator set in which torch's translations are written.
OPSET = 18
onnx_dtype: Callable[[torch.dtype], Any] = _core.torch_dtype_to_onnx_dtype

_LOGGERS = ("torch.onnx", "torch.fx", "torch._subclasses.fake_tensor", "onnxscript", "onnx_ir")
_ABOUT_TYPES = ("aten::sym_", "aten::promote_types", "aten::result_type", "aten::is_same_size")
_exporting = threading.RLock()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silence the libraries' logs of what they try. Onnxscript allows one export at a time."""
    with _exporting, contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, _LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


class _NoSharing(dict[Any, Any]):
    """A table of constants that keeps none, since torch's takes 0.0 and -0.0 for one."""

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


@contextlib.contextmanager
def recording_nodes() -> Iterator[Any]:
    """Yield a recorder whose `nodes` and `functions` collect calls of onnxscript's operators."""
    kind: Any = _building.OpRecorder
    recorder = kind(onnxscript.opset18, _NoSharing())
    with onnxscript.evaluator.default_as(recorder):
        yield recorder


def new_value(name: str) -> Any:
    """Return an ONNX value that no node computes."""
    return _tensors.SymbolicTensor(onnxscript.opset18, name=name)


def as_onnx_has_it(tensor: Tensor) -> Tensor:
    """Return the elements of `tensor` on the CPU, with each complex number as a pair of reals."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def onnx_tensor(tensor: Tensor) -> Any:
    return _core.TorchTensor(as_onnx_has_it(tensor))


@functools.cache
def _registry() -> Any:
    return _registration.ONNXRegistry.from_torchlib(OPSET)


def translation_of(op: OpOverload, is_complex: bool) -> Callable[..., Any] | None:
    """Return onnxscript's function for `op`, if it has one."""
    found = (each for each in _registry().get_decomps(op) if each.is_complex == is_complex)
    return next((each.onnx_function for each in found), None)


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    """Return torch's way to compute `op` from other operators, if it has one."""
    if op in decomposition_table:
        return decomposition_table[op]
    if is_composite(op):
        return lambda *args, **kwargs: decomposed(op, args, kwargs)
    return getattr(op, "impl_aten", None)


def named_arguments(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return every argument of a call by its name, in the schema's order and with its defaults."""
    declared = op._schema.arguments
    given = {each.name: arg for each, arg in zip(declared, args)} | dict(kwargs)
    return {each.name: given.get(each.name, each.default_value) for each in declared}


def common_dtype(operands: Sequence[Any]) -> torch.dtype:
    """Return the dtype to which a pointwise operator promotes these tensors and numbers."""
    kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    return elementwise_dtypes(*operands, type_promotion_kind=kind)[1]


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


class Fakes:
    """Runs code on tensors that have symbolic sizes and no elements."""

    def __init__(self) -> None:
        self._env = ShapeEnv(duck_shape=False)
        self._mode = FakeTensorMode(shape_env=self._env, allow_non_fake_inputs=True)

    def size(self, name: str, example: int) -> Any:
        """Return a new symbolic size, which torch takes to be at least 2."""
        example = max(example, 2)
        symbol = self._env.create_symbol(example, ConstantSource(name), DimDynamic.DYNAMIC)
        return self._env.create_symintnode(symbol, hint=example)

    def tensor(self, sizes: Sequence[Any], dtype: torch.dtype) -> Tensor:
        with self._mode:
            return torch.empty(sizes, dtype=dtype, device="cpu")

    @property
    def guards(self) -> list[Any]:
        """The conditions that the code has assumed of the sizes, as torch's sympy expressions.

        Left out is that a size is not 0 or 1, or that two strides differ. Torch asks that for every
        broadcast and layout, and assumes the first of a symbol without asking.
        """
        found = (guard.expr for guard in self._env.guards)
        return [each for each in found if not _rules_out_a_coincidence(each)]

    @contextlib.contextmanager
    def running(self, call: Callable[[OpOverload, Any, Any], Any]) -> Iterator[None]:
        """Run the block on fake tensors, with `call(op, args, kwargs)` for each operator."""
        with torch.device("cpu"), enable_python_dispatcher(), self._mode, _Calling(call):
            yield


def _rules_out_a_coincidence(guard: Any) -> bool:
    if not guard.is_Relational:
        return False
    guard = guard.reversed if guard.lhs.is_number else guard
    if guard.rel_op == "!=" and not guard.rhs.is_number:
        return not (guard.lhs.is_Symbol and guard.rhs.is_Symbol)
    return (guard.rel_op, guard.rhs) in (("!=", 0), ("!=", 1), (">", 1), (">=", 2))


class _Calling(TorchDispatchMode):
    """A mode that hands `call` every operator but those that only ask about types."""

    def __init__(self, call: Callable[[OpOverload, Any, Any], Any]) -> None:
        super().__init__()
        self._call = call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "prim" or func.name().startswith(_ABOUT_TYPES):
            return func(*args, **(kwargs or {}))
        return self._call(func, args, kwargs or {})

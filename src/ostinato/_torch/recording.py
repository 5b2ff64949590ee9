"""Private names for watching a real call: modes, storages, schemas and version counters."""

import contextlib
import functools
import os
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._device import DeviceContext

from ostinato._torch.ambient import forward_level
from ostinato._torch.ops import OpOverload
from ostinato._torch.schemas import out_names

_C: Any = torch._C
aten = torch.ops.aten
READ_SCALAR = aten._local_scalar_dense.default
ZERO_TENSOR = aten._efficientzerotensor.default
OPERATOR_TYPES = (OpOverload, torch._ops.OpOverloadPacket)
TENSOR_HOOKS = (
    _C.TensorBase._backward_hooks,
    _C.TensorBase._post_accumulate_grad_hooks,
)
RUN_BACKWARD = torch.autograd.graph._engine_run_backward.__code__
#: The code that fills a registry of TorchScript's at the first use of an operator.
REGISTER_OPERATOR = torch.jit._builtins._register_builtin.__code__
#: The code that registers some of `vmap`'s rules, once, from a table of over a thousand functions.
LOAD_BATCHING_RULES = torch._functorch.vmap.lazy_load_decompositions.__code__
#: The code that hands a call of one of torch's Python functions to a function mode.
HANDS_TO_A_MODE = torch.overrides.handle_torch_function.__code__
unseen_by_function_modes = torch._C.DisableTorchFunction
without_dispatch_modes = torch._C._DisableTorchDispatch
function_modes = torch.overrides._get_current_function_mode_stack
function_mode_is_on = torch._C._is_torch_function_mode_enabled
CAN_REDISPATCH = hasattr(torch.overrides, "redispatch_function")  # False in torch 2.11

_OVERRIDE_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
_TORCH = os.path.dirname(torch.__file__)
_DYNAMO = os.path.join(_TORCH, "_dynamo", "eval_frame.py")
_HIGHER_ORDER = os.path.join(_TORCH, "_higher_order_ops", "utils.py")
_PLUMBING = tuple(
    os.path.join(_TORCH, *name.split("/"))
    for name in (
        *("overrides.py", "_ops.py", "_compile.py", "autograd/profiler.py", "utils/_device.py"),
        *("_library/", "_dynamo/", "utils/_python_dispatch.py"),
    )
)


def is_plumbing(file: str) -> bool:
    """Return whether this file of torch only passes calls on, with no say in their results."""
    return file.startswith(_PLUMBING)


def starts_dynamo(code: types.CodeType) -> bool:
    """Return whether `code` starts Dynamo, which would trace the recorder's own modes."""
    file = code.co_filename
    is_entry = file == _DYNAMO and code.co_name == "compile_wrapper"
    return is_entry or (file == _HIGHER_ORDER and "compil" in code.co_name)


def script_state(module: Any) -> tuple[Any, ...]:
    """Return the attributes of a TorchScript module and of all its submodules."""
    attributes = _C._jit_debug_module_iterators(module)["named_attributes_r"]
    return tuple(value for _, value in attributes if not isinstance(value, torch.ScriptModule))


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Use tensors without any mode or transform noticing."""
    with unseen_by_function_modes(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        yield


def default_devices() -> tuple[torch.device | None, ...]:
    """Return the default device that each function mode sets, or None for any other mode."""
    return tuple(m.device if type(m) is DeviceContext else None for m in function_modes())


def call_past_overrides(func: Callable[..., Any], kinds: Any, args: Any, kwargs: Any) -> Any:
    """Call `func` itself, while what it calls in turn still reaches the active function mode."""
    if CAN_REDISPATCH:
        return torch.overrides.redispatch_function(func, kinds, args, kwargs)
    if isinstance(func, types.FunctionType):
        if set(_OVERRIDE_CHECKS) & set(func.__code__.co_names) & func.__globals__.keys():
            return _without_override_checks(func)(*args, **kwargs)
    with torch.overrides._pop_mode_temporarily():
        return func(*args, **kwargs)


@functools.cache
def _without_override_checks(func: types.FunctionType) -> types.FunctionType:
    """Return a copy of `func` that finds no overrides. Torch 2.11 needs this to redispatch."""
    scope = func.__globals__ | dict.fromkeys(_OVERRIDE_CHECKS, lambda *_: False)
    twin = types.FunctionType(func.__code__, scope, None, func.__defaults__, func.__closure__)
    twin.__kwdefaults__ = func.__kwdefaults__
    return twin


class StorageKey(int):
    """A weak reference to a storage. Unlike torch's own, it is hashed and compared in C."""

    __slots__ = ()
    _free = staticmethod(torch.UntypedStorage._free_weak_ref)

    def __del__(self) -> None:
        self._free(self)


def storage_of(tensor: torch.Tensor) -> StorageKey:
    """Return a key for a tensor's storage that neither keeps it alive nor is reused meanwhile."""
    storage: Any = tensor.untyped_storage()
    return StorageKey(storage._weak_ref())


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor()


def with_inference(tensor: torch.Tensor, inference: bool) -> torch.Tensor:
    """Return a tensor over the same memory that is, or is not, an inference tensor."""
    with torch.inference_mode(inference):
        blank: Any = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return blank.set_(tensor)


class WithoutMkldnn:
    """A context with oneDNN switched off."""

    def __enter__(self) -> None:
        self._earlier = _C._get_mkldnn_enabled()
        _C._set_mkldnn_enabled(False)

    def __exit__(self, *_: object) -> None:
        _C._set_mkldnn_enabled(self._earlier)


def fills_new_memory() -> bool:
    """Return whether `empty` and `resize_` give NaN, or an integer type's largest value."""
    return _C._get_deterministic_algorithms() and _C._get_deterministic_fill_uninitialized_memory()


def address_of(tensor: Any) -> int:
    """Return the address of a tensor's data, without making a lazy clone copy its memory."""
    if tensor._has_symbolic_sizes_strides:  # Torch's methods refuse symbols.
        return tensor.untyped_storage().data_ptr()
    return getattr(tensor, "const_data_ptr", tensor.data_ptr)()  # torch 2.11 has only the second


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def is_transformed(tensor: torch.Tensor) -> bool:
    """Return whether `torch.func` or functionalisation wraps `tensor`."""
    wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return wrapped or torch._is_functional_tensor(tensor)


def transforms_are_active() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_level() >= 0


@functools.cache
def argument_names(op: OpOverload) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments)


@functools.cache
def takes_loose_sizes(name: str) -> bool:
    """Return whether the function of this name may be called as `zeros(2, 3)` is."""
    for schema in _C._jit_get_schemas_for_operator(f"aten::{name}"):
        given = [a for a in schema.arguments if not a.kwarg_only and a.name != "self"]
        if len(given) == 1 and str(given[0].type) == "List[int]":
            return True
    return False


# These update running statistics in training, which their schemas do not say.
_HIDDEN_WRITES = {
    "aten::native_batch_norm",
    "aten::cudnn_batch_norm",
    "aten::miopen_batch_norm",
    "aten::batch_norm_update_stats",
}


@functools.cache
def declared_writes(op: OpOverload) -> tuple[str, ...]:
    """Return the names of the arguments whose memory a call of `op` may change."""
    if op._schema.name in _HIDDEN_WRITES:
        return ("running_mean", "running_var", *sorted(out_names(op)))
    return tuple(a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write)


def written_arguments(op: OpOverload, args: Any, kwargs: Any) -> list[Any]:
    """Return the arguments whose memory this call changes."""
    names = declared_writes(op)
    if not names:
        return []
    given = dict(zip(argument_names(op), args)) | kwargs
    if op._schema.name in _HIDDEN_WRITES and not given.get("training", True):
        names = names[2:]
    return [given[name] for name in names if given.get(name) is not None]

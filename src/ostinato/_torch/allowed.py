"""Which of torch's C functions and types a recorded call may use, and refusals for some others.

A function is allowed if the recorder's modes see what it does, or if it only looks at its
arguments, or if it changes a setting that `ambient.py` watches.
"""

import functools
import re
import types
from collections.abc import Callable
from typing import Any

import torch

from ostinato._torch import ambient, distributed
from ostinato._torch.recording import starts_dynamo
from ostinato.diagnostics import Unsupported

_C: Any = torch._C

_OPERATOR_MODULES = {
    f"torch._C.{name}" for name in ("_nn", "_linalg", "_fft", "_special", "_nested", "_sparse")
}
# These have the names of operators, but read the world or a tensor's memory without one.
_UNSEEN_OPERATORS = frozenset({"from_file", "_print"})
_LIKE_OPERATORS = frozenset(
    """
    _is_view bfloat16 byte char cpu cuda double cdouble element_size float cfloat bool half int
    long ndimension nelement new new_tensor short tolist type as_subclass _make_subclass
    _make_wrapper_subclass _view_func _view_func_unsafe _rev_view_func_unsafe untyped_storage
    as_tensor asarray dsmm hsmm saddmm spmm from_numpy tensor nested_tensor _parse_to
    get_device numel dim size stride storage_offset is_contiguous has_names _is_zerotensor
    _fix_weakref
    """.split()
)
_FUNCTIONS = frozenset(
    """
    _log_api_usage_once _log_api_usage_metadata _infer_size _has_torch_function
    _has_torch_function_unary _has_torch_function_variadic _disabled_torch_function_impl
    _skip_one_hop_torch_function _peek_should_skip_torch_function _is_torch_function_enabled
    _is_torch_function_all_disabled _is_torch_function_mode_enabled _push_on_torch_function_stack
    _pop_torch_function_stack _get_function_stack_at _len_torch_function_stack
    _get_dispatch_stack_at _len_torch_dispatch_stack _get_dispatch_mode _enter_dual_level
    _exit_dual_level _vmapmode_increment_nesting _vmapmode_decrement_nesting _get_tracing_state
    _is_tracing _are_functorch_transforms_active _any_requires_grad _current_graph_task_id
    _any_output_is_alias_to_input_or_output _current_autograd_node _will_engine_execute_node
    _is_fwd_grad_enabled is_inference_mode_enabled is_anomaly_enabled _get_graph_exec_group
    _group_tensors_by_device_and_dtype _get_privateuse1_backend_name _get_accelerator
    _get_default_device _has_storage _is_alias_of _dispatch_keys _dispatch_key_for_device
    _dispatch_isTensorSubclassLike _dispatch_tls_is_dispatch_key_excluded
    _dispatch_tls_is_dispatch_key_included _dispatch_tls_local_include_set
    _dispatch_tls_local_exclude_set _meta_in_tls_dispatch_include _stash_obj_in_tls
    _get_obj_in_tls _is_key_in_tls _remove_obj_from_tls _add_docstr _get_cpu_capability
    _is_flash_attention_available _can_use_flash_attention _can_use_mem_efficient_attention
    _can_use_cudnn_attention _has_distributed _supported_qengines _is_xnnpack_enabled
    _accelerator_getAccelerator _accelerator_hooks_get_current_device _accelerator_deviceCount
    _accelerator_synchronizeDevice _cuda_getDeviceCount _cuda_isInBadFork _cuda_synchronize
    _cuda_exchangeDevice _cuda_maybeExchangeDevice _cuda_isCurrentStreamCapturing
    _cuda_getCurrentStream _cuda_getCurrentRawStream _cuda_getDefaultStream _cuda_getArchFlags
    _cuda_getCompiledVersion _mps_is_available _xpu_getDeviceCount _mtia_isBuilt
    _soft_assert_raises _push_saved_tensors_default_hooks _pop_saved_tensors_default_hooks
    _top_saved_tensors_default_hooks _saved_tensors_hooks_is_enabled _saved_tensors_hooks_enable
    _saved_tensors_hooks_disable _saved_tensors_hooks_get_disabled_error_message _get_data_attr
    _make_saved_tensor _get_current_graph_task_keep_graph _profiler_enabled
    _nested_tensor_from_tensor_list _jit_is_tracing _jit_is_scripting _get_operation_overload
    _maybe_call_torch_function_for_op_packet _disabled_torch_dispatch_impl
    _is_functional_tensor _is_fake_tensor _functionalize_sync
    """.split()
)
# This module works on the wrappers of `torch.func`'s transforms, which end with the call.
_TRANSFORMS, _NOT_TRANSFORMS = "torch._C._functorch", re.compile(r"dump_.*|_set_vmap_fallback.*")
# Methods of context managers, pybind's enums, key sets, transforms' interpreters, autograd's
# nodes and functions, and process groups.
_METHODS = frozenset(
    """
    __enter__ __exit__ __init__ __new__ __call__ __hash__ __eq__ __ne__ __int__ __index__ __len__
    __getitem__ __iter__ __contains__ __repr__ __str__ __reduce__ __reduce_ex__ __or__ __and__
    __sub__ __init_subclass__ __subclasshook__ count index numel has add remove key level lower
    highestPriorityTypeId batchSize randomness prevGradMode prevFwdGradMode
    functionalizeAddBackViews unpack register_hooks
    apply name _register_hook register_hook register_prehook _register_hook_dict run_backward
    maybe_clear_saved_tensors _sequence_nr rank size _get_backend_name to_real to_complex
    """.split()
)
_GETTER = re.compile(r"_?(get|is)_\w+|_cuda_get\w+|_check_sparse_tensor_invariants")
# Waiting for the GPU is left out: a replay is ordered on the caller's stream.
_GPU_STATE = re.compile(
    r"record|record_event|elapsed_time|query|get_offset|graphsafe_get_state|capture_begin|replay"
    r"|_(cuda|accelerator)_((re)?set.*|.*Stats|getMemoryInfo|memorySnapshot)|cudaMemGetInfo"
)

#: Types whose objects never change, or have state that only operators and refused methods use.
#: Builds of torch without CUDA lack `_CudaDeviceProperties`.
STATELESS_TYPES = tuple(
    kind
    for name in (
        *("Generator", "finfo", "iinfo", "ScriptFunction", "qscheme", "DispatchKeySet"),
        *("_ImperativeEngine", "_VariableFunctionsClass", "Stream", "FunctionSchema"),
        *("_CudaDeviceProperties", "_DisableFuncTorch", "_InferenceMode", "_DisableAutocast"),
    )
    if isinstance(kind := getattr(_C, name, None), type)
)


def is_enum(kind: type) -> bool:
    """Return whether pybind made this type from a C++ enum."""
    return "__entries" in vars(kind)


def is_allowed(function: Any) -> bool:
    """Return whether a replay may leave out a call of this C function of torch's."""
    name, owner, module = function.__name__, function.__self__, function.__module__
    is_tensors = issubclass(owner if isinstance(owner, type) else type(owner), _C.TensorBase)
    if is_tensors or owner is None or module in _OPERATOR_MODULES:
        is_operator = name in _operator_names() or name in _LIKE_OPERATORS or name.endswith("__")
        return is_operator and name not in _UNSEEN_OPERATORS
    if module == _TRANSFORMS:
        return not _NOT_TRANSFORMS.fullmatch(name)
    if name in _FUNCTIONS or any(part in name for part in ambient.ASKED):
        return True
    return name in _METHODS or _is_setting(function)


def refuse_call(function: Any) -> None:
    """Refuse, with advice of its own, a C function of torch's that is known to have effects."""
    distributed.refuse_collective(function)
    if _GPU_STATE.fullmatch(name := function.__name__):
        raise Unsupported(
            f"it uses the GPU's streams, events or allocator through {name}()",
            advice="Move that call outside the function.",
        )


def refuse_callee(callee: Any) -> None:
    """Refuse to make a subclass of `Tensor`, whose constructor fails under a dispatch mode."""
    if issubclass(type(callee), type) and issubclass(callee, torch.Tensor):
        if callee not in (torch.Tensor, torch.nn.Parameter, torch.nn.Buffer):
            raise Unsupported(f"it makes the tensor subclass {callee.__name__}")


def refuse_frame(code: types.CodeType) -> None:
    """Refuse to enter a Python function of torch's whose work the recorder cannot follow."""
    if starts_dynamo(code):
        raise Unsupported(
            "it starts torch.compile, or an operator that takes functions, such as torch.cond",
            advice="Call the plain function, and write `if` or `while` for control flow.",
        )
    if code is torch.utils.swap_tensors.__code__:
        raise Unsupported("it swaps two tensors", advice="Move that call outside the function.")
    distributed.refuse_parallel_wrapper(code.co_filename)


def settings_read_by(function: Any) -> list[Callable[[], Any]]:
    """Return the getters whose answers a recording depends on once it has called `function`."""
    name = function.__name__
    if name in _FUNCTIONS or not (function.__module__ or "").startswith("torch"):
        return []
    known = [probes for part, probes in ambient.ASKED.items() if part in name]
    if known:
        return [probe for probes in known for probe in probes]
    return [function] if _is_setting(function) else []


def _is_setting(function: Any) -> bool:
    """Return whether a guard can call `function`: it takes nothing and gives a plain value."""
    owner = function.__self__
    is_method = not (isinstance(owner, types.ModuleType) or "pybind11" in repr(type(owner)))
    if is_method or function.__module__ == _TRANSFORMS or not _GETTER.fullmatch(function.__name__):
        return False
    try:
        answer = function()
    except (TypeError, RuntimeError):
        return False
    return answer is None or isinstance(answer, int | str | torch.dtype) or is_enum(type(answer))


@functools.cache
def _operator_names() -> frozenset[str]:
    names = (name.partition(".")[0] for name in _C._dispatch_get_all_op_names())
    return frozenset(name.removeprefix("aten::") for name in names if name.startswith("aten::"))

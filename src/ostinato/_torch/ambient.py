"""Torch's global settings that change what a call computes. A *probe* reads one setting."""

import struct
import threading
from collections.abc import Callable
from functools import cache, partial, reduce
from operator import or_
from typing import Any, NamedTuple, TypeVar

import torch

from ostinato.interrupts import reraise_interrupt

_C: Any = torch._C
Probe = Callable[[], Any]
_T = TypeVar("_T")
_FORWARD_AD, _LEVEL = vars(torch.autograd.forward_ad), "_current_level"
_LEAST_FLOAT: float = struct.unpack("d", struct.pack("q", 1))[0]

saved_tensor_hooks: Probe = partial(_C._autograd._top_saved_tensors_default_hooks, True)
function_mode_count: Probe = _C._len_torch_function_stack
dispatch_mode_count: Probe = _C._len_torch_dispatch_stack
forward_level: Probe = partial(_FORWARD_AD.__getitem__, _LEVEL)
#: torch has no getter for `set_flush_denormal`. While it is on, the least float passes for zero.
keeps_denormals: Probe = _LEAST_FLOAT.__bool__


@cache
def _precision(backend: str, operator: str) -> Probe:
    return partial(_C._get_fp32_precision_getter, backend, operator)


def _precisions(*operators: str, backend: str = "mkldnn") -> tuple[Probe, ...]:
    return tuple(_precision(backend, operator) for operator in operators)


def _attention_order() -> tuple[int, ...]:
    return tuple(_C._get_sdp_priority_order())


def _float32_matmul_precision() -> str | None:
    """Return torch's setting, or None where a use of `fp32_precision` makes its getter raise."""
    try:
        return _C._get_float32_matmul_precision()
    except RuntimeError as error:
        reraise_interrupt(error)
        return None


#: The answer that a replay needs. With any other, something must see each operator, as described.
QUIET: dict[Probe, tuple[Any, str]] = {
    dispatch_mode_count: (0, "a TorchDispatchMode is active"),
    _C._are_functorch_transforms_active: (False, "a torch.func transform is active"),
    forward_level: (-1, "forward-mode differentiation is active"),
    _C._is_tracing: (False, "torch.jit.trace is running"),
    _C.is_anomaly_enabled: (False, "anomaly detection is on"),
    saved_tensor_hooks: (None, "hooks on saved tensors are active, as inside a checkpoint"),
}

#: The settings that every recording guards.
GUARDED: tuple[Probe, ...] = (
    *QUIET,
    function_mode_count,
    _C.is_grad_enabled,
    _C.is_inference_mode_enabled,
    _C.get_default_dtype,
    _C._is_any_autocast_enabled,
    keeps_denormals,
    _C._get_deterministic_algorithms,
)

#: The settings that are fixed when a kernel is compiled. An ATen call reads the others as it runs.
NUMERIC: tuple[Probe, ...] = (
    keeps_denormals,
    _C._get_deterministic_algorithms,
    _C._get_deterministic_fill_uninitialized_memory,
)

#: Guarded as well when only deterministic algorithms are allowed.
DETERMINISM: tuple[Probe, ...] = (
    _C._get_deterministic_algorithms_warn_only,
    _C._get_deterministic_fill_uninitialized_memory,
)
is_deterministic: Probe = _C._get_deterministic_algorithms

#: Guarded as well when autocast is on.
AUTOCAST: tuple[Probe, ...] = tuple(
    partial(getter, device)
    for getter in (_C.is_autocast_enabled, _C.get_autocast_dtype)
    for device in ("cpu", "cuda")
)
any_autocast: Probe = _C._is_any_autocast_enabled

_ATTENTION: tuple[Probe, ...] = (
    _C._get_flash_sdp_enabled,
    _C._get_math_sdp_enabled,
    _C._get_mem_efficient_sdp_enabled,
    _C._get_cudnn_sdp_enabled,
    _C._get_overrideable_sdp_enabled,
    _C._get_math_sdp_allow_fp16_bf16_reduction,
)
_ONEDNN: Probe = _C._get_mkldnn_enabled
_PRECISIONS: tuple[Probe, ...] = (
    *_precisions("all", backend="generic"),
    *_precisions("all", "matmul", "conv", "rnn"),
    *_precisions("all", "matmul", "conv", "rnn", backend="cuda"),
)
_PRODUCTS = r"(mm|mv|dot)_?\.|matmul|linear\.|attention|transformer"

#: Switches that only some operators consult, keyed by a pattern for those operators' names.
#: A recurrent layer that oneDNN does not take is recorded as matrix products.
SWITCHES: dict[str, tuple[Probe, ...]] = {
    "scaled_dot_product|_safe_softmax|attention|transformer": _ATTENTION,
    _PRODUCTS: (_ONEDNN, *_precisions("matmul")),
    r"convolution|conv\dd": (_ONEDNN, _C._get_nnpack_enabled, *_precisions("conv")),
    "rnn|lstm": (_ONEDNN, *_precisions("rnn")),
    "gelu": (_ONEDNN,),
    "quantize": (_C._get_qengine,),
    "sparse": (_C._check_sparse_tensor_invariants,),
}
#: Guarded as well when there are values in half precision.
HALF: tuple[Probe, ...] = (_C._get_cpu_allow_fp16_reduced_precision_reduction,)
#: Guarded as well when there are values on a GPU, since a capture keeps the kernels that it chose.
CUDA: tuple[Probe, ...] = (
    _C._get_cudnn_enabled,
    _C._get_cudnn_deterministic,
    _attention_order,
    _C._get_cublas_allow_fp16_reduced_precision_reduction,
    _C._get_cublas_allow_bf16_reduced_precision_reduction,
    *_precisions("matmul", "conv", "rnn", backend="cuda"),
)

#: Settings that are guarded only if the call reads or sets them, by a part of the function's name.
ASKED: dict[str, tuple[Probe, ...]] = {
    "autocast": AUTOCAST,
    "num_threads": (_C.get_num_threads,),
    "deterministic_algorithms": (is_deterministic, *DETERMINISM),
    "get_deterministic_fill_uninitialized_memory": DETERMINISM,
    "mkldnn_enabled": (_C._get_mkldnn_enabled,),
    "cudnn_enabled": (_C._get_cudnn_enabled,),
    "float32_matmul_precision": (_float32_matmul_precision, *_PRECISIONS),
    "get_fp32_precision": _PRECISIONS,
    "get_cublas_allow_tf32": _PRECISIONS,
    "get_cudnn_allow_tf32": _PRECISIONS,
    "get_nnpack_enabled": (_C._get_nnpack_enabled,),
    "get_qengine": (_C._get_qengine,),
    "sdp_": (*_ATTENTION, _attention_order),
    "grad_enabled": (),
    "default_dtype": (),
    "multithreading_enabled": (),
    "view_replay_enabled": (),
    "requires_grad_allowed": (),
    "autograd_function_allowed": (),
}


class Witness(NamedTuple):
    """A number that native guards get from C in place of calling a probe, whose answer it decides.

    It is the low `bytes` of what the function `symbol` returns. With `fields`, that is an address,
    and the number is the exclusive or of the words at those offsets from it.
    """

    symbol: str
    arguments: tuple[int, ...] = ()
    bytes: int = 1
    fields: tuple[int, ...] = ()
    #: Whether the symbol is a variable, whose address stands for what a function would return.
    is_variable: bool = False
    #: Whether the function is a method of the `at::Context` that `CONTEXT` returns.
    of_context: bool = False
    #: The one value at which it decides the answer, if others do not.
    only_if: int | None = None


def _keys(prefix: str) -> list[int]:
    keys = (key for name, key in _C.DispatchKey.__members__.items() if name.startswith(prefix))
    return [_C.DispatchKeySet(key).raw_repr() for key in keys]


CONTEXT = "_ZN2at13globalContextEv"
_FLOAT32_PRECISION = "_ZNK2at7Context16float32PrecisionENS_14Float32BackendENS_9Float32OpE"
_MKLDNN, _OPERATORS = 2, {"conv": 1, "rnn": 2, "matmul": 3}  # Float32Backend and Float32Op
_ALL_EXCLUDED = "_ZN3c104impl31tls_is_dispatch_keyset_excludedENS_14DispatchKeySetE"
_ALL_INCLUDED = "_ZN3c104impl31tls_is_dispatch_keyset_includedENS_14DispatchKeySetE"
_HOOKS = "_ZN2at23SavedTensorDefaultHooks13get_tls_stateEv"
_DEQUE_ENDS = (16, 48)  # of the stack that starts that state, in libstdc++

#: For each probe, the witnesses that decide its answer between them.
WITNESSES: dict[Probe, list[Witness]] = {
    dispatch_mode_count: [Witness("_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv", bytes=8)],
    function_mode_count: [Witness("_ZN2at4impl22PythonTorchFunctionTLS9stack_lenEv", bytes=8)],
    _C._are_functorch_transforms_active: [
        Witness(_ALL_INCLUDED, (key,)) for key in _keys("FuncTorchDynamicLayer")
    ],
    forward_level: [Witness("PyDict_GetItem", (id(_FORWARD_AD), id(_LEVEL)), bytes=8)],
    _C._is_tracing: [
        Witness("_ZN5torch3jit6tracer15getTracingStateEv", bytes=8, fields=(0,), only_if=0)
    ],
    _C.is_anomaly_enabled: [
        Witness("_ZN5torch8autograd11AnomalyMode8_enabledE", fields=(0,), is_variable=True)
    ],
    saved_tensor_hooks: [Witness(_HOOKS, bytes=8, fields=_DEQUE_ENDS, only_if=0)],
    _C.is_grad_enabled: [Witness("aoti_torch_grad_mode_is_enabled")],
    _C.is_inference_mode_enabled: [Witness("_ZN3c1013InferenceMode10is_enabledEv")],
    _C.get_default_dtype: [Witness("_ZN3c1031get_default_dtype_as_scalartypeEv")],
    any_autocast: [Witness(_ALL_EXCLUDED, (reduce(or_, _keys("Autocast")),), only_if=1)],
    keeps_denormals: [Witness("PyObject_IsTrue", (id(_LEAST_FLOAT),))],
    is_deterministic: [Witness("_ZNK2at7Context23deterministicAlgorithmsEv", of_context=True)],
    _ONEDNN: [Witness("_ZNK2at7Context17userEnabledMkldnnEv", of_context=True)],
    _C._get_nnpack_enabled: [Witness("_ZNK2at7Context17userEnabledNNPACKEv", of_context=True)],
    **{
        _precision("mkldnn", name): [Witness(_FLOAT32_PRECISION, (_MKLDNN, op), of_context=True)]
        for name, op in _OPERATORS.items()
    },
}

#: Process-wide settings that a call must leave as it found them.
RESTORED: tuple[Probe, ...] = (*GUARDED, *(probe for some in ASKED.values() for probe in some))


class _Compiling(threading.local):
    default_dtype: torch.dtype | None = None


_compiling = _Compiling()


def default_dtype() -> torch.dtype:
    """Return the default dtype of the call that this thread compiles for."""
    return _compiling.default_dtype or torch.get_default_dtype()


def with_these_settings(work: Callable[[], _T]) -> Callable[[], _T]:
    """Return `work` with the settings that a compile reads as they are now, for a new thread.

    A new thread already flushes denormals if its parent does.
    """
    dtype, is_inference = default_dtype(), torch.is_inference_mode_enabled()

    def run() -> _T:
        try:
            _compiling.default_dtype = dtype
            with torch.inference_mode(is_inference):
                return work()
        finally:
            _compiling.default_dtype = None

    return run

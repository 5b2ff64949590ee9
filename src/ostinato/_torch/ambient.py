"""The state of torch that changes what a call computes, as functions that take no arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

_C: Any = torch._C
Probe = Callable[[], Any]

saved_tensor_hooks: Probe = partial(_C._autograd._top_saved_tensors_default_hooks, True)
function_mode_count: Probe = _C._len_torch_function_stack
dispatch_mode_count: Probe = _C._len_torch_dispatch_stack
forward_level: Probe = partial(vars(torch.autograd.forward_ad).__getitem__, "_current_level")

#: With another answer than this, something must see each operator, so the call is eager.
QUIET: dict[Probe, tuple[Any, str]] = {
    dispatch_mode_count: (0, "a TorchDispatchMode is active"),
    _C._are_functorch_transforms_active: (False, "a torch.func transform is active"),
    forward_level: (-1, "forward-mode differentiation is active"),
    _C._is_tracing: (False, "torch.jit.trace is running"),
    _C.is_anomaly_enabled: (False, "anomaly detection is on"),
    saved_tensor_hooks: (None, "hooks on saved tensors are active, as inside a checkpoint"),
}

#: A recording holds for the answers that it was made under.
GUARDED: tuple[Probe, ...] = (
    *QUIET,
    function_mode_count,
    _C.is_grad_enabled,
    _C.is_inference_mode_enabled,
    _C.get_default_dtype,
    _C._is_any_autocast_enabled,
)

#: Guarded as well when autocast is on.
AUTOCAST: tuple[Probe, ...] = tuple(
    partial(getter, device)
    for getter in (_C.is_autocast_enabled, _C.get_autocast_dtype)
    for device in ("cpu", "cuda")
)
any_autocast: Probe = _C._is_any_autocast_enabled

#: Switches that torch's C++ consults above the recorder, by the operators whose choice they steer.
SWITCHES: dict[str, tuple[Probe, ...]] = {
    "scaled_dot_product": (_C._get_flash_sdp_enabled, _C._get_math_sdp_enabled),
    "_safe_softmax": (_C._get_flash_sdp_enabled, _C._get_math_sdp_enabled),
}

_ATTENTION: tuple[Probe, ...] = (
    _C._get_flash_sdp_enabled,
    _C._get_math_sdp_enabled,
    _C._get_mem_efficient_sdp_enabled,
    _C._get_cudnn_sdp_enabled,
    _C._get_overrideable_sdp_enabled,
)

#: Settings that are guarded only if the call reads or sets them, by a part of the function's name.
ASKED: dict[str, tuple[Probe, ...]] = {
    "autocast": AUTOCAST,
    "num_threads": (_C.get_num_threads,),
    "deterministic_algorithms": (_C._get_deterministic_algorithms,),
    "mkldnn_enabled": (_C._get_mkldnn_enabled,),
    "cudnn_enabled": (_C._get_cudnn_enabled,),
    "float32_matmul_precision": (_C._get_float32_matmul_precision,),
    "sdp_": _ATTENTION,
    "grad_enabled": (),
    "default_dtype": (),
    "multithreading_enabled": (),
    "view_replay_enabled": (),
    "requires_grad_allowed": (),
    "autograd_function_allowed": (),
}

#: Process-wide settings that a call must leave as it found them.
RESTORED: tuple[Probe, ...] = (*GUARDED, *(probe for some in ASKED.values() for probe in some))

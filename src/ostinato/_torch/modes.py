"""A dispatch mode under which operators compute what they do with no mode.

Torch calls a mode with every dispatch key above it switched off, for all that the mode calls in
turn. Eager's kernels run with some of those keys on, and count on them.
"""

import functools
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ostinato._torch.ops import OpOverload
from ostinato._torch.recording import CAN_REDISPATCH
from ostinato._torch.stacks import Leavable

_C: Any = torch._C
_KEY = _C.DispatchKey
# Without these, a kernel that calls `conj()` goes on with the values from before.
_LAZY = (_KEY.Conjugate, _KEY.Negative, _KEY.ZeroTensor)
_AUTOCAST = (_KEY.AutocastCPU, _KEY.AutocastCUDA)
#: The operators of any other namespace are custom ones.
OWN_NAMESPACES = ("aten", "prims", "ostinato")
FUSED_LAYERS = ("aten::_transformer_encoder_layer_fwd", "aten::_native_multi_head_attention")
# Their kernels multiply matrices through operators on which autocast acts.
_MULTIPLY_INSIDE = ("aten::_trilinear", "aten::linalg_pinv")
_set_excluded = _C._dispatch_tls_set_dispatch_key_excluded


class DispatchMode(Leavable, TorchDispatchMode):
    """The base of the recorder's dispatch modes. A subclass defines `dispatch`.

    Unlike torch's own base, it neither imports Dynamo nor sets process-wide mode flags.
    """

    def dispatch(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not isinstance(func, OpOverload):  # Python sends `cond` and its kin, with no key off.
            return self.dispatch(func, args, kwargs or {})
        for key in _LAZY:
            _set_excluded(key, False)
        if not _may_need_keys(func):
            return self.dispatch(func, args, kwargs or {})
        if is_composite(func) and torch.is_inference_mode_enabled():
            return self._with_keys((*_AUTOCAST, _KEY.ADInplaceOrView), func, args, kwargs or {})
        if calls_other_operators(func):
            return self._with_keys(_AUTOCAST, func, args, kwargs or {})
        return self.dispatch(func, args, kwargs or {})

    def _with_keys(self, keys: Any, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """Dispatch with those of `keys` that the caller had on and that `func` has not used."""
        included = _C._dispatch_tls_local_include_set()
        # With this key on, each part notes its own caller's keys.
        excluded = _C._dispatch_tls_local_exclude_set().remove(_KEY.PythonTLSSnapshot)
        with _C._RestorePythonTLSSnapshot():
            for key in keys:
                if not (_C._dispatch_tls_is_dispatch_key_excluded(key) or _has_kernel(func, key)):
                    excluded = excluded.remove(key)
            with _C._ForceDispatchKeyGuard(included, excluded):
                return self.dispatch(func, args, kwargs)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@functools.cache
def _has_kernel(op: OpOverload, key: Any) -> bool:
    name = op.name()
    return _C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, key)


@functools.cache
def is_composite(op: OpOverload) -> bool:
    """Return whether `op` runs as other operators. A mode sees it whole only without autograd."""
    return _has_kernel(op, _KEY.CompositeImplicitAutograd) and not _has_kernel(op, _KEY.CPU)


@functools.cache
def calls_other_operators(op: OpOverload) -> bool:
    """Return whether the kernel of `op` may call operators, which autocast casts unseen."""
    is_listed = op._schema.name in (*FUSED_LAYERS, *_MULTIPLY_INSIDE)
    return is_listed or op.namespace not in (*OWN_NAMESPACES, "profiler")


@functools.cache
def _may_need_keys(op: OpOverload) -> bool:
    return is_composite(op) or calls_other_operators(op)


def is_under_autocast() -> bool:
    return not all(map(_C._dispatch_tls_is_dispatch_key_excluded, _AUTOCAST))


def decomposed(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Run torch's own C++ composite for `op`, never a Python decomposition registered for it."""
    # A function mode that heard of this call would make it again as a plain call of `op`, without
    # end. Other libraries' composites may be Python, whose own calls that mode must still hear.
    args = (_KEY.CompositeImplicitAutograd, *args)
    if op.namespace != "aten" and CAN_REDISPATCH:
        return torch.overrides.redispatch_function(op._op_dk, (), args, kwargs)
    with _C.DisableTorchFunction():
        return op._op_dk(*args, **kwargs)

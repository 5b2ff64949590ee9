"""Private names for traces: operators by name, their schemas, and torch's state while tracing."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._python_dispatch import _disable_current_modes

from ostinato._torch.ops import OpOverload
from ostinato._torch.recording import transforms_are_active
from ostinato.patches import patched

_C = torch._C
SET_GRAD_MODE = _C._set_grad_enabled
GRAD_MODE_FILE = torch.autograd.grad_mode.__file__
#: Forward-mode differentiation asks these, whose answers depend on no element.
COMPARE_TYPES = (
    torch.ops.aten.is_same_size.default,
    torch.ops.aten._has_same_storage_numel.default,
)
PACKING = (
    torch.ops.aten._pack_padded_sequence.default,
    torch.ops.aten._pad_packed_sequence.default,
)
ONE_HOT = _C._nn.one_hot
UNINITIALISED = frozenset(
    f"aten::{name}"
    for name in "empty empty_like empty_strided empty_permuted new_empty new_empty_strided".split()
)


#: By the id of a function that reads a setting, the question of `export.conditions` that it asks.
SETTINGS_READ = {
    id(getattr(torch, name)): question
    for question, names in {
        "grad": "is_grad_enabled",
        "inference": "is_inference_mode_enabled",
        "anomaly": "is_anomaly_enabled",
        "threads": "get_num_threads",
        "deterministic": "are_deterministic_algorithms_enabled get_deterministic_debug_mode",
        "precision": "get_float32_matmul_precision",
        "default_dtype": "get_default_dtype",
        "default_device": "get_default_device",
        "autocast": "is_autocast_enabled is_autocast_cpu_enabled get_autocast_dtype "
        "get_autocast_cpu_dtype get_autocast_gpu_dtype",
    }.items()
    for name in names.split()
} | {id(_C._is_any_autocast_enabled): "autocast"}


#: The switches of `torch.backends`, by name.
BACKEND_FLAGS: dict[str, Callable[[], bool]] = {
    name: getattr(_C, f"_get_{name}")
    for name in """mkldnn_enabled mkldnn_deterministic nnpack_enabled cudnn_enabled cudnn_benchmark
    cudnn_deterministic flash_sdp_enabled math_sdp_enabled mem_efficient_sdp_enabled
    cudnn_sdp_enabled""".split()
}


def takes_default_device(function: Any) -> bool:
    return function in _device_constructors()


def has_autocast_rule(op: Any, device: str) -> bool:
    key = f"Autocast{device.upper()}"
    if not isinstance(op, OpOverload) or key not in _C.DispatchKey.__members__:
        return False
    return is_dispatched(op) and bool(_C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def has_tensor_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


def starts_a_history(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is a leaf that requires grad, and no `no_grad` view of one."""
    if not tensor.requires_grad or tensor.grad_fn is not None:
        return False
    return tensor._base is None or not tensor._base.requires_grad


def find_operator(name: str) -> OpOverload | None:
    """Return the registered operator that prints as `name`, such as `aten.add.Tensor`."""
    parts = name.split(".")
    if len(parts) != 3:
        return None
    namespace, packet, overload = parts
    schemas = _C._jit_get_schemas_for_operator(f"{namespace}::{packet}")
    if not any((schema.overload_name or "default") == overload for schema in schemas):
        return None
    found = getattr(getattr(getattr(torch.ops, namespace), packet, None), overload, None)
    return found if isinstance(found, OpOverload) else None


def returns_list(op: Any) -> bool:
    returns = op._schema.returns if isinstance(op, OpOverload) else ()
    return any(isinstance(each.type, torch.ListType) for each in returns)


def schema_types(op: OpOverload) -> tuple[list[str], list[str]]:
    """Return the types of the arguments and of the results of `op`, such as `Optional[Tensor]`."""
    schema = op._schema
    return [str(each.type) for each in schema.arguments], [str(r.type) for r in schema.returns]


def overload_for(name: str, args: Sequence[Any]) -> OpOverload | None:
    """Return the ATen overload that takes just `args`, judged by where the tensors are."""
    packet = getattr(torch.ops.aten, name)
    found = [getattr(packet, overload) for overload in packet.overloads()]
    given = [isinstance(arg, torch.Tensor) for arg in args]
    fitting = [op for op in found if [kind == "Tensor" for kind in schema_types(op)[0]] == given]
    return fitting[0] if fitting else None


def keywords_of(op: OpOverload) -> list[str]:
    """Return the names of the keyword-only arguments of `op`."""
    return [each.name for each in op._schema.arguments if each.kwarg_only]


def is_mutable(op: OpOverload) -> bool:
    return bool(op._schema.is_mutable)


def is_dispatched(op: OpOverload) -> bool:
    """Return whether `op` is the dispatcher's, and no built-in of TorchScript's interpreter."""
    return bool(_C._dispatch_has_kernel(op.name()))


def fits_schema(op: OpOverload, args: Any, kwargs: Any) -> bool:
    """Return whether the number of `args` and the names in `kwargs` fit the schema of `op`."""
    declared = op._schema.arguments
    rest = declared[len(args) :]
    if len(args) > sum(not each.kwarg_only for each in declared):
        return False
    needed = {each.name for each in rest if not each.has_default_value()}
    return needed <= set(kwargs) <= {each.name for each in rest}


def in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def in_function_forward() -> bool:
    """Return whether a custom Function's `forward` is running, which turns forward mode off."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled() or in_backward())


def nothing_watches() -> bool:
    """Return whether no mode, transform or tracer needs to see each operator."""
    return not (
        _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
        or transforms_are_active()
        or _C._is_tracing()
        or torch.compiler.is_compiling()
    )


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Leave every mode but the default device's, and any trace that is being made."""
    modes = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())][::-1]
    kept = [mode for mode in modes if type(mode) is DeviceContext]
    for mode in kept:
        _C._push_on_torch_function_stack(mode)
    token = _tracing.set(False)
    try:
        with _disable_current_modes():
            yield
    finally:
        _tracing.reset(token)
        for _ in kept:
            _C._pop_torch_function_stack()
        for mode in modes:
            _C._push_on_torch_function_stack(mode)


TABLE_NAMES = ("_parameters", "_buffers", "_modules")


def tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Return the module's own parameters, buffers and submodules."""
    return module._parameters, module._buffers, module._modules


def tensors_at(
    root: Any, places: Sequence[tuple[Sequence[str], Sequence[str]]]
) -> list[torch.Tensor]:
    """Return the parameters and buffers at `places`, several times faster than `getattr` would."""
    found = []
    for owners, names in places:
        module = root
        for owner in owners:
            module = module._modules[owner]
        parameters = module._parameters
        for name in names:
            found.append(parameters[name] if name in parameters else module._buffers[name])
    return found


def unsaved_buffers(module: torch.nn.Module) -> set[str]:
    return getattr(module, "_non_persistent_buffers_set", set())


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


_Function: Any = torch.autograd.function._SingleLevelFunction
# A `Function.apply` in Python calls its base's, so a patch there catches one bound earlier too.
# In torch 2.16 it is C, and must be patched itself.
_IS_PYTHON = isinstance(vars(torch.autograd.Function)["apply"], classmethod)
_APPLIES = _Function if _IS_PYTHON else torch.autograd.Function
#: Held while torch's classes are patched, which is for one thread's trace at a time.
PATCHING = threading.RLock()
_tracing: ContextVar[bool] = ContextVar("tracing", default=False)


def in_a_trace() -> bool:
    """Return whether this thread is inside the program that `ostinato.trace` is recording."""
    return _tracing.get()


def apply_function(kind: type, *args: Any, **kwargs: Any) -> Any:
    """Apply an `autograd.Function`, past any interception by `as_a_tracer`."""
    return super(_Function, kind).apply(*args, **kwargs)


@contextlib.contextmanager
def as_a_tracer(
    apply: Callable[..., Any],
    read: Callable[[Any, bool], None],
    wrote: Callable[[Any], None],
    scripted: Callable[..., Any],
) -> Iterator[None]:
    """Make torch say on this thread that it is tracing, and run scripted code unfused.

    `apply(cls, ...)` takes the place of each `autograd.Function`. `read(module, mode)` and
    `wrote(module)` hear of each use of `module.training`. `scripted(function, args, kwargs)` may
    give the result of a call of TorchScript, or else NotImplemented.
    """

    def routed(kind: type, *args: Any, **kwargs: Any) -> Any:
        return (apply if in_a_trace() else apply_function)(kind, *args, **kwargs)

    def get_training(module: Any) -> Any:
        if "training" not in vars(module):  # A scripted module then looks further.
            raise AttributeError("training")
        if in_a_trace():
            read(module, vars(module)["training"])
        return vars(module)["training"]

    def set_training(module: Any, mode: Any) -> None:
        if in_a_trace():
            wrote(module)
        vars(module)["training"] = mode

    def offered(original: Any) -> Any:
        def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            found = scripted(function, args, kwargs) if in_a_trace() else NotImplemented
            return original(function, *args, **kwargs) if found is NotImplemented else found

        return call

    training = property(get_training, set_training)
    with (
        PATCHING,
        _answering(torch.jit.is_tracing, lambda: in_a_trace() or _C._is_tracing()),
        patched(_APPLIES, "apply", classmethod(routed)),
        patched(torch.nn.Module, "training", training),
        patched(torch.ScriptMethod, "__call__", offered(torch.ScriptMethod.__call__)),
        patched(torch.ScriptFunction, "__call__", offered(torch.ScriptFunction.__call__)),
        torch.jit.optimized_execution(False),
    ):
        token = _tracing.set(True)
        try:
            yield
        finally:
            _tracing.reset(token)


@contextlib.contextmanager
def _answering(function: Any, answer: Callable[[], Any]) -> Iterator[None]:
    """Change what a function without arguments does, and not which object it is.

    A module that is imported meanwhile may keep the function, as Dynamo does in its tables.
    """
    code, defaults = function.__code__, function.__kwdefaults__
    try:
        function.__kwdefaults__ = {"answer": answer}
        function.__code__ = (lambda *, answer: answer()).__code__
        yield
    finally:
        function.__code__ = code
        function.__kwdefaults__ = defaults

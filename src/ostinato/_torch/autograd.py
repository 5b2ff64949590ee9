"""Private names for reading autograd's graph, for asking its engine, and for checkpoints."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils import checkpoint

from ostinato._torch.ops import UNSAFE_VIEW
from ostinato._torch.recording import transforms_are_active, unseen

_C = torch._C
_SAVED_TENSOR: Any = _C._autograd.SavedTensor

next_sequence_number = _C._autograd._get_sequence_nr
running_node: Callable[[], Any] = _C._current_autograd_node
running_task = _C._current_graph_task_id
task_keeps_graph = _C._autograd._get_current_graph_task_keep_graph
#: Whether the running backward was given no `inputs`, and so visits every node that it reaches.
task_wants_everything = torch.autograd._is_checkpoint_valid
is_functorch_active = _C._are_functorch_transforms_active
view_origin = _C._autograd._get_creation_meta
set_view_origin = _C._autograd._set_creation_meta
ORDINARY_VIEW = _C._autograd.CreationMeta.DEFAULT
SIBLING_VIEW = _C._autograd.CreationMeta.MULTI_OUTPUT_NODE
#: Types of the constants that the Function behind a custom operator puts on its `ctx`.
OPERATOR_CONSTANTS = (_C.DispatchKeySet, torch._ops.OpOverload, torch._ops.OpOverloadPacket)

CHECKPOINT_BEGINS = checkpoint._CheckpointFrame.__init__.__code__
CHECKPOINT_HOOKS = (checkpoint._checkpoint_hook, checkpoint._recomputation_hook)

# Nodes


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def set_sequence_number(node: Any, number: int) -> None:
    """Set the node's priority: of the nodes that are ready, the engine runs the highest first."""
    node._set_sequence_nr(number)


def slots_of(node: Any) -> list[tuple[torch.dtype, tuple[int, ...], torch.device]] | None:
    """Return the dtype, sizes and device of each gradient that `node` takes; None if nested."""
    slots = node._input_metadata
    if any(slot.is_nested_tensor for slot in slots):
        return None
    return [(slot.dtype, tuple(slot.shape), slot.device) for slot in slots]


def function_of(node: Any) -> Any:
    """Return the `autograd.Function` whose `backward` the node calls, or None."""
    return node._forward_cls if isinstance(node, BackwardCFunction) else None  # type: ignore[attr-defined]


def is_accumulator(node: Any) -> bool:
    return type(node) is _C._functions.AccumulateGrad  # type: ignore[attr-defined]


def wraps_another(node: Any) -> bool:
    """Return whether `node` is a write through a view, which frees its inner node once run."""
    return type(node) is _C._functions.CopySlices  # type: ignore[attr-defined]


@functools.cache
def _saved_names(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))


def saved_as(node: Any, name: str) -> Tensor | None:
    """Return the tensor that `node` saved as `name`, or None if it is freed or behind a hook."""
    saved = getattr(node, f"_raw_saved_{name}")
    return None if saved.unpack_hook else saved.data


def nodes_below(roots: Iterable[Any], ends: Container[Any] = ()) -> set[Any]:
    """Return the nodes that these tensors or gradient edges lead to, going past none of `ends`."""
    pending = [r.grad_fn if isinstance(r, Tensor) else getattr(r, "node", None) for r in roots]
    met = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in met:
            met.add(node)
            if node not in ends:
                pending += [following for following, _ in node.next_functions]
    return met


def saved_by(node: Any) -> list[Tensor | None]:
    """Return the saved tensors that `node` exposes, with None for each one behind a hook."""
    found: list[Tensor | None] = []
    # The cache would keep a custom Function's own class alive, with all that its methods hold.
    kind: type = BackwardCFunction if function_of(node) else type(node)
    for name in _saved_names(kind):
        held = getattr(node, name)
        for saved in held if isinstance(held, tuple) else (held,):
            if saved is not None and saved.unpack_hook:
                found.append(None)
            elif saved is not None and saved.data is not None:
                found.append(saved.data)
    return found


# Tensors


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def hooks_on(tensor: Tensor) -> tuple[Any, Any]:
    """Return the tables of a tensor's hooks on its gradient. Each is None until it has one."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def versions_of(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors]


def set_version(tensor: Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def version_restored(tensor: Tensor) -> contextlib.AbstractContextManager[None]:
    """Return a context that, when it ends, gives `tensor` the version that it has now."""
    return torch.autograd._unsafe_preserve_version_counter(tensor)


def count_versions_together(first: Tensor, second: Tensor) -> bool:
    """Return whether the two tensors share a version counter."""
    if first.is_inference() or second.is_inference():
        return False
    before = second._version
    with version_restored(first):
        torch.autograd.graph.increment_version(first)
        return second._version != before


def history_alone(tensor: Tensor) -> Tensor:
    """Return a tensor whose gradient goes to the present history of `tensor`, with no memory."""
    with torch.enable_grad():
        alias = UNSAFE_VIEW(tensor, tensor.shape)
    alias.data = tensor.new_empty_strided(tensor.shape, (0,) * tensor.dim())
    return alias


def as_a_piece(tensor: Tensor) -> Tensor:
    """Return a view of `tensor` that rejects writes, as one piece of a `split` does."""
    piece = tensor[...]
    set_view_origin(piece, SIBLING_VIEW)
    return piece


# The engine


class WithoutGrad:
    """`torch.no_grad` with no Python frame of torch's for the recorder to take as the call's."""

    def __enter__(self) -> None:
        self._earlier = _C.is_grad_enabled()
        _C._set_grad_enabled(False)

    def __exit__(self, *_: object) -> None:
        _C._set_grad_enabled(self._earlier)


def quick_apply(function: type) -> Callable[..., Any]:
    """Return `function.apply` without the Python wrapper, which only `torch.func` needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def after_the_task(action: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(action)


def task_wants(nodes: Iterable[Any]) -> tuple[bool, ...]:
    """Return whether the running backward has any use for a gradient that is sent to each node."""
    with unseen(), torch.inference_mode(False):  # which also turns grad on
        return tuple([node is not None and _task_wants(node) for node in nodes])


def _task_wants(node: Any) -> bool:
    if not is_accumulator(node):
        return _C._will_engine_execute_node(node)
    # `_will_engine_execute_node` raises for a leaf that `autograd.grad` wants, which is slow.
    # A built-in node that leads to the leaf asks the same question before it passes a gradient on.
    leaf = node.variable
    probe = leaf[...].grad_fn
    return probe is None or probe(leaf) is not None


def operators_are_watched() -> bool:
    """Return whether a mode, a transform or autocast has to see each operator of a backward."""
    has_modes = _C._len_torch_dispatch_stack() > 0
    return has_modes or _C._is_any_autocast_enabled() or transforms_are_active()


def is_batched(thing: Any) -> bool:
    return isinstance(thing, Tensor) and _C._functorch.is_legacy_batchedtensor(thing)


def is_ordinary(grad: Tensor) -> bool:
    """Return whether `grad` is plain and strided: not batched, sparse, lazy or a subclass."""
    return type(grad) is Tensor and _C._dispatch_keys(grad).raw_repr() == _plain_keys(grad.device)


@functools.cache
def _plain_keys(device: torch.device) -> int:
    with torch.inference_mode(False):
        return _C._dispatch_keys(torch.empty(0, device=device)).raw_repr()


# Anomaly detection


def checks_for_nan() -> bool:
    return _C.is_anomaly_enabled() and _C.is_anomaly_check_nan_enabled()


def has_nan(grad: Tensor) -> bool:
    """Return whether the engine's check would reject `grad`, which may be batched."""
    return bool(grad.isnan()._is_any_true())


def extend_tracebacks(results: Iterable[Any], since: int, line: str) -> None:
    """Add a line to the traceback of each node behind `results` that is numbered from `since`."""
    pending: list[Any] = [each.grad_fn for each in results if isinstance(each, Tensor)]
    met = set()
    while pending:
        node = pending.pop()
        if node and node not in met and not is_accumulator(node) and sequence_number(node) >= since:
            met.add(node)
            node.metadata.setdefault("traceback_", []).append(line)
            pending += [following for following, _ in node.next_functions]


# Checkpoints


class Checkpoint:
    """A live call of `checkpoint(..., use_reentrant=False)`."""

    def __init__(self, frame: Any) -> None:
        self._frame = frame
        rerun = frame.recompute_fn
        self._cells = dict(zip(rerun.__code__.co_freevars, rerun.__closure__))

    @property
    def has_own_context(self) -> bool:
        return type(self._cells["recompute_context"].cell_contents) is not contextlib.nullcontext

    @property
    def generator_state(self) -> Tensor | None:
        if not self._cells["preserve_rng_state"].cell_contents:
            return None
        return self._cells["fwd_cpu_state"].cell_contents

    @property
    def arguments(self) -> list[Tensor]:
        """The tensors whose versions the checkpoint checks before it recomputes."""
        if hasattr(self._frame, "input_saver"):  # torch 2.11 keeps them in a node.
            held = saved_by(self._frame.input_saver.grad_fn)
        else:
            arguments: list[Any] = self._frame.saved_args
            held = [each.data for each in arguments if type(each) is _SAVED_TENSOR]
        return [tensor for tensor in held if isinstance(tensor, Tensor)]

    @property
    def stops_early(self) -> bool:
        """Whether a recomputation ends as soon as it has saved all that the forward did."""
        return self._frame.early_stop

    def detach_recomputed(self) -> list[Tensor | None]:
        """Detach each tensor that the running backward has recomputed, and return them.

        They come in the order of saving, with None where the node that saved one is gone.
        """
        task, found = running_task(), []
        recomputed = self._frame.recomputed[task]
        for holder in (reference() for reference in self._frame.weak_holders):
            handle = holder and holder.handles.get(task)
            if handle:
                recomputed[handle] = recomputed[handle].detach()
            found.append(recomputed[handle] if handle else None)
        return found

    @contextlib.contextmanager
    def recomputing_within(
        self, context: Callable[..., contextlib.AbstractContextManager[None]]
    ) -> Iterator[None]:
        """Run each recomputation in `context(self, function, args)`, and forget them afterwards."""
        frame, rerun = self._frame, self._frame.recompute_fn
        tasks = set(frame.is_recomputed)

        def recompute(*args: Any) -> None:
            with context(self, rerun, args):
                rerun(*args)

        frame.recompute_fn = recompute
        try:
            yield
        finally:
            frame.recompute_fn = rerun
            for task in set(frame.recomputed) - tasks:
                del frame.recomputed[task]


_APPLY: Any = vars(torch.autograd.Function)["apply"]


def _apply_in_python(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    return _APPLY.__get__(None, cls)(*args, **kwargs)


#: The code that gives the results of a custom Function, within `applications_visible`.
APPLIES_FUNCTION = getattr(_APPLY, "__func__", _apply_in_python).__code__


@contextlib.contextmanager
def applications_visible() -> Iterator[None]:
    """Let the profile hook see what `Function.apply` returns. In torch 2.16 that method is C."""
    is_hidden = not isinstance(_APPLY, classmethod)
    if is_hidden:
        type.__setattr__(torch.autograd.Function, "apply", classmethod(_apply_in_python))
    try:
        yield
    finally:
        if is_hidden:
            type.__setattr__(torch.autograd.Function, "apply", _APPLY)


def gradients(outputs: Sequence[Tensor], weights: Sequence[Tensor], inputs: Sequence[Any]) -> Any:
    """Do as `torch.autograd.grad`, keeping the graph. That imports sympy to check the weights."""
    run = torch.autograd.graph._engine_run_backward
    return run(
        tuple(outputs), tuple(weights), True, False, tuple(inputs), True, accumulate_grad=False
    )

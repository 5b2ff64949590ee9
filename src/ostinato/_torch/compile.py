"""Private names for the `torch.compile` backend: AOTAutograd and what its graphs hold."""

import contextlib
import operator
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

from ostinato._torch import ambient
from ostinato._torch.tensor_abi import is_aten
from ostinato.diagnostics import Source

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+)', re.MULTILINE)
Boxed = Callable[[list[Any]], Any]


class PlainGraphs(NamedTuple):
    """A compiled `forward` and any `backward` graph that need none of AOTAutograd's wrappers.

    `forward` takes Dynamo's arguments, and gives the results and then what it saves. `backward`
    takes that, and a gradient for each result that is `differentiable`.
    """

    forward: Boxed
    backward: fx.GraphModule | None
    differentiable: list[bool]


def through_aot_autograd(
    module: fx.GraphModule,
    examples: Sequence[Any],
    compile_one: Callable[[fx.GraphModule], Boxed],
) -> tuple[Callable[..., Any], PlainGraphs | None]:
    """Lower Dynamo's graph to ATen, and apply `compile_one` to its forward and its backward.

    Return a function that runs the graph, and its parts too if they are plain. What `compile_one`
    returns is called with one list of all the arguments.
    """
    backwards: dict[fx.GraphModule, fx.GraphModule] = {}
    plain: list[PlainGraphs] = []
    only_views: list[bool] = []
    is_ordinary = not (ambient.any_autocast() or ambient.saved_tensor_hooks())
    trains = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in examples)

    def partition(*args: Any, **kwargs: Any) -> Any:
        forward, backwards[forward] = min_cut_rematerialization_partition(*args, **kwargs)
        return forward, backwards[forward]

    def compiler(aten_module: fx.GraphModule, _: Sequence[Any]) -> Any:
        compiled: Any = compile_one(aten_module)
        compiled._boxed_call = True
        return compiled

    def forward_compiler(forward: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        compiled, backward = compiler(forward, inputs), backwards.get(forward)
        only_views.append(_only_views(forward))
        found: Any = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
        is_expected = is_ordinary and trains == (backward is not None) == bool(backwards)
        if found and is_expected and _are_plain(forward, backward, found, examples):
            differentiable = [info.requires_grad for info in found.output_info]
            plain.append(PlainGraphs(compiled, backward, differentiable))
        return compiled

    whole = aot_autograd(
        fw_compiler=forward_compiler,
        bw_compiler=compiler,
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )(module, examples)
    if only_views == [True]:  # AOTAutograd would make each view again, after its replay.
        return module.forward, None
    return whole, plain.pop() if plain else None


def _only_views(module: fx.GraphModule) -> bool:
    targets = [node.target for node in module.graph.nodes if node.op == "call_function"]
    return all(
        target is operator.getitem or getattr(target, "is_view", False) for target in targets
    )


def _are_plain(
    forward: fx.GraphModule, backward: fx.GraphModule | None, metadata: Any, examples: Sequence[Any]
) -> bool:
    """Return whether graphs only make new CPU tensors of fixed sizes."""
    graphs = [each.graph for each in (forward, backward) if each is not None]
    nodes = [node for graph in graphs for node in graph.nodes]
    needs_grad = [getattr(example, "requires_grad", False) for example in examples]
    if not (
        all(type(example) in (torch.Tensor, torch.nn.Parameter) for example in examples)
        and all(map(_is_plain, nodes))
        and not any(info.mutates_data or info.mutates_metadata for info in metadata.input_info)
        and all(info.output_type.name == "non_alias" for info in metadata.output_info)
        and all(issubclass(info.raw_type, torch.Tensor) for info in metadata.output_info)
        and metadata.grad_enabled_mutation is None
    ):
        return False
    inputs, outputs = _roles(forward)
    results = len(metadata.output_info)
    saved = len(outputs) - results
    expected = ["PlainAOTOutput"] * results + ["SavedForBackwardsAOTOutput"] * saved
    if inputs != ["PlainAOTInput"] * len(examples) or outputs != expected:
        return False
    if backward is None:
        return not saved
    inputs, gradients = _roles(backward)[0], backward.graph.output_node().args[0]
    tangents = sum(info.requires_grad for info in metadata.output_info)
    given = backward.graph.find_nodes(op="placeholder")[saved:]
    if not all(_is_dense(node.meta["val"]) for node in given):
        return False
    has_gradient = [each is not None for each in gradients]  # type: ignore[union-attr]
    return inputs[saved:] == ["TangentAOTInput"] * tangents and has_gradient == needs_grad


def _is_plain(node: fx.Node) -> bool:
    if node.op == "call_function" and node.target is not operator.getitem:
        if not is_aten(node.target) or node.target._schema.is_mutable:  # type: ignore[union-attr]
            return False
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor):
        return node.op != "placeholder" and not isinstance(value, torch.SymInt | torch.SymFloat)
    is_usual = value.layout is torch.strided and value.is_cpu
    return is_usual and all(type(size) is int for size in (*value.shape, *value.stride()))


def _is_dense(tensor: torch.Tensor) -> bool:
    step = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size != 1 and stride != step:
            return False
        step *= size
    return True


def _roles(module: fx.GraphModule) -> list[list[str]]:
    """Return the kinds of AOTAutograd's descriptors, for a graph's inputs and for its outputs."""
    inputs = [node.meta.get("desc") for node in module.graph.find_nodes(op="placeholder")]
    outputs = module.graph.output_node().meta.get("desc") or ()
    return [[type(each).__name__ for each in side] for side in (inputs, outputs)]


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that Dynamo leaves alone, with all that it calls."""
    return torch._dynamo.disable(function)


def without_history(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor to save. A view would keep its base, and with that its history, alive."""
    return tensor.detach() if tensor._is_view() else tensor


def outside_first_call_check() -> contextlib.AbstractContextManager[Any]:
    """Return a context without the mode under which AOTAutograd makes a graph's first call."""
    mode = _get_current_dispatch_mode()
    is_check = type(mode).__name__ == "_AnalyzeCustomOpInputOutputMode"
    return _pop_mode_temporarily() if is_check else contextlib.nullcontext()


def traced_name() -> str:
    """Return the name of the function whose graph Dynamo is handing over."""
    context = torch._guards.TracingContext.try_get()
    codes = context.traced_code if context else ()
    # Dynamo puts a function of its own around a module whose code is torch's.
    name = next((c.co_name for c in codes if "_dynamo" + os.sep not in c.co_filename), "forward")
    return re.sub(r"^torch_dynamo_resume_in_(.*)_at_\d+$", r"\1", name)


def is_higher_order(target: object) -> bool:
    """Return whether `target` takes graphs or operators as arguments, as `torch.cond` does."""
    return isinstance(target, torch._ops.HigherOrderOperator)


def stack_of(node: fx.Node) -> list[Source]:
    """Return the lines that Dynamo was tracing when it met this node, innermost last.

    A node of a backward has those of the operator that it differentiates.
    """
    frames = _FRAME.findall(node.stack_trace or "")
    backward = node.meta.get("partitioner_tag") == "is_backward"
    return [Source(file, int(line), backward=backward) for file, line in frames]

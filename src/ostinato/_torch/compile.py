"""Private names for the `torch.compile` backend: AOTAutograd and what its graphs hold."""

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

from ostinato.diagnostics import Source

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+)', re.MULTILINE)


def through_aot_autograd(
    module: fx.GraphModule,
    examples: Sequence[Any],
    compile_one: Callable[[fx.GraphModule], Callable[[list[Any]], Any]],
) -> Callable[..., Any]:
    """Lower Dynamo's graph to ATen, and apply `compile_one` to its forward and its backward.

    What `compile_one` returns is called with one list of all the arguments.
    """

    def compiler(aten_module: fx.GraphModule, _: Sequence[Any]) -> Any:
        compiled: Any = compile_one(aten_module)
        compiled._boxed_call = True
        return compiled

    return aot_autograd(
        fw_compiler=compiler,
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )(module, examples)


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

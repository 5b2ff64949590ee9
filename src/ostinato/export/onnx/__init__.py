"""Exports a trace as an ONNX model that agrees with it in ONNX Runtime, or refuses.

`translator` walks the graph. It gives each call to one of our `decompositions` or `rules`, else to
onnxscript's translation, else to torch's decomposition. `model` makes the nodes a model, and
`verification` runs that before anything is written.
"""

import importlib.util
from collections.abc import Sequence

from torch import Tensor

from ostinato.export.errors import TraceError
from ostinato.export.files import Target, write_whole
from ostinato.export.traced_graph import TracedGraph

DEFAULT_OPSET = 20


def export_onnx(
    traced: TracedGraph,
    state: Sequence[Tensor],
    target: Target,
    opset_version: int | None,
    examples: Sequence[Sequence[Tensor]],
) -> None:
    """Write the model, once it has agreed with the trace on `examples` and on made-up inputs."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise ImportError("export_onnx needs ONNX: pip install onnx onnxscript onnxruntime")
    opset = DEFAULT_OPSET if opset_version is None else opset_version
    if type(opset) is not int or opset < 1:
        raise ValueError(f"opset_version must be a positive integer, not {opset_version!r}")
    _require_exportable(traced)
    from ostinato.export.onnx.verification import verified_model  # It imports those packages.

    write_whole(target, [verified_model(traced, state, opset, examples)])


def _require_exportable(traced: TracedGraph) -> None:
    if traced.philox:
        raise TraceError("ONNX has no Philox; trace again without rng=")
    if traced.tied:
        raise TraceError(
            "the trace assumes that two of its arguments are one tensor, which an ONNX model "
            "cannot check. Trace a function that takes that tensor once."
        )
    if traced.written:
        name = traced.input_names[traced.written[0]]
        raise TraceError(
            f"the trace changes `{name}` in place, which an ONNX model cannot. "
            "Trace a module in eval mode, and clone an argument before writing to it."
        )
    for name, value in zip(traced.input_names, traced.graph.inputs):
        if value.type.opaque:
            raise TraceError(f"`{name}` is sparse, nested or quantised, and ONNX's tensors are not")
    if not (traced.graph.outputs or traced.returns_sizes):
        raise TraceError("the trace returns no tensor, and an ONNX model needs an output")

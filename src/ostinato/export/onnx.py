"""A program as an ONNX model, through torch's own translation."""

import importlib.util
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ostinato._torch.tracing import quiet_onnx_registry
from ostinato.export import structure
from ostinato.export.constants import propagate_constants
from ostinato.export.errors import TraceError, TracerWarning
from ostinato.export.files import Target, write_whole
from ostinato.export.program import Program
from ostinato.export.replayer import Replayer
from ostinato.export.structure import Fixed
from ostinato.ir import prims
from ostinato.ir.graph import Graph, Node
from ostinato.ir.sizes import evaluate, is_symbolic, show
from ostinato.ir.specialise import Unfit, bind

# Protocol buffers end at 2 GiB.
_MAX_BYTES = 2**31 - 2**26


def export_onnx(
    program: Program, state: Sequence[Tensor], target: Target, opset_version: int | None
) -> None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise ImportError("export_onnx needs ONNX: pip install onnx onnxscript")
    _require_exportable(program, state)
    graph = propagate_constants(_without_checks(program.graph))
    given = len(graph.inputs) - len(state)
    module = _Exported(replace(program, graph=replace(graph, assumptions=())), state)
    examples = _examples(program, given)
    free = torch.export.Dim.AUTO
    dynamic = [
        {dim: free for dim, size in enumerate(value.type.sizes) if is_symbolic(size)}
        for value in graph.inputs[:given]
    ]
    try:
        with torch.no_grad(), warnings.catch_warnings(), quiet_onnx_registry():
            warnings.simplefilter("ignore")  # They speak of torch's insides, not of this program.
            shapes = (tuple(dynamic),) if any(dynamic) else None
            exported = torch.export.export(module, examples, dynamic_shapes=shapes, strict=False)
            model = torch.onnx.export(
                exported, dynamo=True, verbose=False, opset_version=opset_version
            )
    except Exception as error:
        raise TraceError(f"torch cannot translate the trace to ONNX: {_cause(error)}") from error
    assert model is not None
    _name_ends(model.model, program, given)
    write_whole(target, [model.model_proto.SerializeToString()])


class _Exported(nn.Module):
    def __init__(self, program: Program, state: Sequence[Tensor]) -> None:
        super().__init__()
        self._replayer = Replayer(program)
        self._names = [f"{at}" for at in range(len(state))]
        self.state = nn.Module()
        for name, tensor in zip(self._names, state):
            self.state.register_buffer(name, tensor.detach())

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        program = self._replayer.program
        inputs = [*tensors, *(getattr(self.state, name) for name in self._names)]
        bindings = program.bind(inputs)
        outputs = iter(self._replayer.run(inputs, bindings))
        found = []
        for _, part in _ends(program):
            size = evaluate(part.value, bindings) if isinstance(part, Fixed) else None
            dtype = torch.int64 if isinstance(size, int | torch.SymInt) else torch.float64
            found.append(next(outputs) if size is None else torch.scalar_tensor(size, dtype=dtype))
        return tuple(found)


def _ends(program: Program) -> list[tuple[str, structure.Tree]]:
    """The parts of the result that vary: its tensors, and its symbolic sizes."""
    return [
        (path, part)
        for path, part in structure.walk(program.result, "output")
        if part is structure.LEAF or (isinstance(part, Fixed) and is_symbolic(part.value))
    ]


def _require_exportable(program: Program, state: Sequence[Tensor]) -> None:
    if program.philox:
        raise TraceError("ONNX has no Philox; trace again without rng=")
    if program.written:
        name = program.input_names[program.written[0]]
        raise TraceError(
            f"the trace changes `{name}` in place, which an ONNX model cannot. "
            "Trace a module in eval mode, and clone an argument before writing to it."
        )
    if sum({id(tensor): tensor.nbytes for tensor in state}.values()) > _MAX_BYTES:
        raise TraceError("the tensors of the trace exceed the 2 GiB that one ONNX file holds")


def _without_checks(graph: Graph) -> Graph:
    """ONNX cannot refuse an input, so this warns of each check on values that it leaves out."""
    for source in dict.fromkeys(node.source for node in graph.nodes if node.op is prims.check):
        warnings.warn(
            "The ONNX model cannot check that Python would read the same values as when it was "
            f"traced, so it may give wrong answers where the trace refuses.\n  {source}",
            TracerWarning,
            stacklevel=4,
        )

    def is_check(node: Node) -> bool:
        return node.op is prims.check or any(v and v.type.number for v in node.results)

    return replace(graph, nodes=tuple(node for node in graph.nodes if not is_check(node)))


def _examples(program: Program, given: int) -> tuple[Tensor, ...]:
    """Torch fixes a size of 0 or 1, so those grow if the trace allows it."""
    graph = program.graph

    def shaped(shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        return [torch.empty(shape, device="meta") for shape in shapes]

    bindings = bind(graph, shaped(program.example))
    for name in [name for name, size in bindings.items() if size < 2]:
        larger = bindings | {name: 2}
        shapes = [[evaluate(size, larger) for size in value.type.sizes] for value in graph.inputs]
        try:
            bindings = bind(graph, shaped(shapes))
        except Unfit:
            continue
    found = []
    for type_ in (value.type for value in graph.inputs[:given]):
        sizes, strides = (
            [evaluate(n, bindings) for n in ns] for ns in (type_.sizes, type_.strides)
        )
        found.append(torch.empty_strided(sizes, strides, dtype=type_.dtype, device=type_.device))
    return tuple(found)


def _name_ends(model: Any, program: Program, given: int) -> None:
    """Inputs, outputs, weights and axes get the names that they have in the trace."""
    import onnx_ir

    graph = model.graph
    axes: dict[str, str] = {}
    for name, value in list(graph.initializers.items()):
        if found := re.fullmatch(r"state\.(\d+)", name):
            value.name = program.state[int(found[1])]
    for value, name, ours in zip(graph.inputs, program.input_names, program.graph.inputs[:given]):
        value.name = _plain(name)
        for dim, size in enumerate(ours.type.sizes):
            if is_symbolic(size) and isinstance(value.shape[dim], int):
                raise TraceError(
                    f"torch's translation to ONNX fixes size {dim} of `{name}`. "
                    "Trace again with a dynamic= that leaves it out."
                )
            if getattr(size, "is_Symbol", False):
                axes.setdefault(str(value.shape[dim]), str(size))
    results = (value for node in graph.all_nodes() for value in node.outputs)
    for value in (*graph.inputs, *results):
        if value.shape is not None:
            value.shape = onnx_ir.Shape([_axis(size, axes) for size in value.shape])
    types = (value.type for value in program.graph.outputs)
    for value, (path, part) in zip(graph.outputs, _ends(program)):
        if part is structure.LEAF:  # Torch gives a recurrent layer the length of its example.
            sizes = next(types).sizes
            value.shape = onnx_ir.Shape(
                [show(size) if is_symbolic(size) else size for size in sizes]
            )
        value.name = _plain(path.removeprefix("output") if path.startswith("output['") else path)
    onnx_ir.passes.common.NameFixPass()(model)
    assumed = "; ".join(show(each.condition) for each in program.graph.assumptions)
    model.metadata_props["ostinato.assumptions"] = assumed


def _axis(size: Any, names: dict[str, str]) -> Any:
    """Torch's other symbols get a prefix, so that none equals one of the trace's by chance."""
    if isinstance(size, int) or size.value is None:
        return size
    return re.sub(r"\bs\d+\b", lambda found: names.get(found[0], f"_{found[0]}"), size.value)


def _plain(path: str) -> str:
    return "_".join(re.findall(r"\w+", path)) or "value"


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().partition("\n")[0][:400]

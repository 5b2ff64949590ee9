"""Makes a whole ONNX model of a trace: names, weights, checks that fail, and the operator set."""

import functools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import onnxscript
from onnx_ir.passes import common as passes
from torch import Tensor

from ostinato._torch import onnx as internals
from ostinato.export import structure
from ostinato.export.onnx.calls import DRAWS
from ostinato.export.onnx.errors import cannot_translate, refusal
from ostinato.export.onnx.opsets import convert
from ostinato.export.onnx.translator import Check, Translator
from ostinato.export.onnx.values import after, converted, op, type_of, typed
from ostinato.export.traced_graph import TracedGraph
from ostinato.ir.expressions import kind_of
from ostinato.ir.graph import NUMBER_DTYPES, Graph, Node, Value
from ostinato.ir.sizes import is_symbolic, show

# Protocol buffers end at 2 GiB.
_MAX_BYTES = 2**31 - 2**26


@dataclass(frozen=True)
class Model:
    """A serialised model, and how its parts map back to the traced graph's."""

    data: bytes
    #: By the name of an ONNX node, the call that it is part of, or the check that it makes.
    owners: dict[str, Node | Check]
    #: The calls that draw random numbers.
    draws: set[Node]
    #: If it shows its steps: for each output after the trace's, the call and what it defines.
    steps: list[tuple[Node, Value]]


@dataclass(frozen=True)
class ModelSpec:
    """Everything from which a model is built."""

    traced: TracedGraph
    state: Sequence[Tensor]
    opset: int
    #: The model fails if one of these is empty, since ONNX would then answer wrongly or crash.
    nonempty: frozenset[Value] = frozenset()


def varying_results(traced: TracedGraph) -> list[tuple[str, structure.Tree]]:
    """Return the parts of the result that vary: its tensors, and its symbolic numbers."""
    return [
        (path, part)
        for path, part in structure.walk(traced.result, "output")
        if part is structure.LEAF or (isinstance(part, structure.Fixed) and is_symbolic(part.value))
    ]


def build(spec: ModelSpec, shows_steps: bool = False) -> Model:
    """Build the model. With `shows_steps` it checks nothing, and also gives every call's result."""
    traced, graph = spec.traced, spec.traced.graph
    given = len(graph.inputs) - len(spec.state)
    output_names = [
        _plain(re.sub(r"^output(?=\[')", "", path)) for path, _ in varying_results(traced)
    ]
    wanted = [*map(_plain, traced.input_names[:given]), *output_names, *traced.state]
    names = iter(_distinct(wanted))
    inputs = [typed(internals.new_value(next(names)), value.type) for value in graph.inputs[:given]]
    output_names = [next(names) for _ in output_names]
    weights = [typed(internals.new_value(next(names)), v.type) for v in graph.inputs[given:]]
    for weight, tensor in zip(weights, spec.state):
        weight.const_value = internals.onnx_tensor(tensor)
    with internals.recording_nodes() as recorder:
        translator = Translator(recorder, traced, spec.nonempty)
        translator.begin([*inputs, *weights])
        steps = _translate(translator, graph, shows_steps)
        outputs = _outputs(translator, traced, is_checked=not shows_steps)
        outputs += [typed(op.Identity(made), value.type) for (_, value), made in steps.items()]
    for output, name in zip(outputs, output_names):
        output.name = name
    whole = ir.Graph(
        inputs,
        outputs,
        nodes=recorder.nodes,
        initializers=weights,
        opset_imports={"": internals.OPSET},
        name="main",
    )
    model = ir.Model(whole, ir_version=10, producer_name="ostinato")
    _inline(model, recorder.functions.values())
    owners = _name_nodes(model)
    draws = {node.meta["call"] for node in model.graph if node.op_type in DRAWS}
    _simplify(model, weights)
    convert(model, spec.opset, owners)
    _strip(model)
    model.metadata_props["ostinato.assumptions"] = "; ".join(
        show(each.condition) for each in graph.assumptions
    )
    tensors = (value.const_value for value in model.graph.initializers.values())
    if sum(tensor.nbytes for tensor in tensors if tensor is not None) > _MAX_BYTES:
        raise refusal("the tensors of the trace exceed the 2 GiB that one ONNX file holds")
    return Model(ir.to_proto(model).SerializeToString(), owners, draws, list(steps))


def _translate(
    translator: Translator, graph: Graph, shows_steps: bool
) -> dict[tuple[Node, Value], Any]:
    """Translate every call. Return the steps to show, which are those that something reads."""
    steps = {}
    read = {*graph.outputs, *(value for node in graph.nodes for value in node.operands)}
    for node in graph.nodes:
        translator.run(node)
        results = [value for value in node.results if value in read and value]
        if missing := [value for value in results if value not in translator.memory]:
            place = node.results.index(missing[0])
            raise cannot_translate(node, f"its translation leaves out result {place}")
        for value in (node.writes or results) if shows_steps else ():
            steps[node, value] = translator.memory.read(value)
    return steps


def _outputs(translator: Translator, traced: TracedGraph, is_checked: bool) -> list[Any]:
    """Return the model's outputs. If `is_checked`, each depends on all the checks."""
    values, found = iter(traced.graph.outputs), []
    for _, part in varying_results(traced):
        if isinstance(part, structure.Fixed):
            number = translator.number(part.value)
            found.append(converted(number, NUMBER_DTYPES[kind_of(part.value)]))
        else:
            found.append(translator.memory.read(next(values)))
    if not (is_checked and translator.checks):
        return [typed(op.Identity(value), type_of(value)) for value in found]
    zero = functools.reduce(op.Add, translator.checks)
    return [after(zero, value) for value in found]


def _inline(model: Any, functions: Collection[Any]) -> None:
    """Replace the calls of onnxscript's functions with their bodies."""
    for function in functions:
        body = ir.serde.deserialize_function(function.to_function_proto())
        model.functions[body.identifier()] = body
        model.opset_imports.setdefault(body.domain, 1)
    if functions:
        passes.InlinePass()(model)
        passes.RemoveUnusedOpsetsPass()(model)


def _name_nodes(model: Any) -> dict[str, Node | Check]:
    """Name nodes after their calls and checks, since a runtime's error tells only the name."""
    named: list[tuple[Any, Node | Check | None]] = []
    call = None
    for node in reversed(model.graph):  # An inlined node has no note, but a call's last node does.
        call = node.meta.get("call", call)
        named.append((node, node.meta.get("check", call)))
    owners = {}
    for number, (node, owner) in enumerate(reversed(named)):
        label = owner.label if isinstance(owner, Check) else owner.op if owner else node.op_type
        node.name = f"{label} #{number}"
        if owner:
            owners[node.name] = owner
    return owners


def owner_in(message: str, owners: dict[str, Node | Check]) -> Node | Check | None:
    """Return the call or check of the node that an error message names."""
    numbers = {name.rpartition("#")[2]: owner for name, owner in owners.items()}
    return next((numbers[n] for n in re.findall(r" #(\d+)", message) if n in numbers), None)


def _simplify(model: Any, weights: Collection[Any]) -> None:
    """Fold constants and drop what is unused. Onnxscript's rewrites are not exact, so stay off."""
    named = set(weights)

    def should_fold(node: Any) -> bool | None:
        return False if named.intersection(node.inputs) else None

    passes.RemoveUnusedNodesPass()(model)
    onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=should_fold)
    for step in (
        passes.RemoveUnusedNodesPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        functools.partial(_share_constants, weights=named),
        passes.CommonSubexpressionEliminationPass(),
        passes.RemoveUnusedNodesPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    ):
        step(model)


def _share_constants(model: Any, weights: Collection[Any]) -> None:
    """Keep one of each small constant. Weights stay apart, even if they are equal."""
    kept: dict[Any, Any] = {}
    for value in list(model.graph.initializers.values()):
        tensor = value.const_value
        if value not in weights and not value.is_graph_output() and tensor.size <= 1024:
            key = tensor.dtype, tuple(tensor.shape), tensor.tobytes()
            if kept.setdefault(key, value) is not value:
                value.replace_all_uses_with(kept[key])


def _strip(model: Any) -> None:
    """Remove every note that the libraries have left, since one might hold a path."""
    graphs = list(model.graphs())
    nodes = list(model.graph.all_nodes())
    values = [value for node in nodes for value in node.outputs]
    values += [value for graph in graphs for value in (*graph.inputs, *graph.initializers.values())]
    for part in (model, *graphs, *nodes, *values):
        part.metadata_props.clear()
        part.doc_string = None


def _plain(path: str) -> str:
    return "_".join(re.findall(r"\w+", path)) or "value"


def _distinct(names: Sequence[str]) -> list[str]:
    found: dict[str, None] = {}
    for name in names:
        while name in found:
            name += "_"
        found[name] = None
    return list(found)

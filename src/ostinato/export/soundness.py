"""Checks that a traced graph does only what an archive may do, both on saving and on loading."""

import re
from typing import Any

import torch

from ostinato._torch import tracing as internals
from ostinato._torch.ops import OpOverload
from ostinato._torch.recording import written_arguments
from ostinato.export import structure
from ostinato.export.conditions import QUESTIONS, has_autocast
from ostinato.export.fields import need
from ostinato.export.interpreter import PythonCall, may_be_data_dependent
from ostinato.export.structure import Fixed
from ostinato.export.traced_graph import TracedGraph
from ostinato.ir import prims
from ostinato.ir.code import NUMBER_PRIMS, is_placed
from ostinato.ir.graph import NUMBER_DTYPES, Node, Value, leaves
from ostinato.ir.parser import Named
from ostinato.ir.philox import philox_rand
from ostinato.ir.quantised import linear_dynamic
from ostinato.ir.sizes import dimension_name, is_symbol, symbols_of
from ostinato.ir.verify import InvalidGraph, verify

# The words of which the types in a schema may be made: no storage, stream, object or `Any`.
_NUMERIC = frozenset("Tensor List Optional Tuple int float bool complex number SymInt".split())
_ARGUMENTS = _NUMERIC | {"Device", "Generator"}
# ATen's operators that reach beyond the elements of their operands, by the starts of their names.
_NOT_TENSOR_OPERATORS = re.compile(
    r"from_file|save|_print|warn|set_?$|set_data|resize|_resize|_backward$|backward$|requires_grad_"
    r"|retain_grad|record_stream|_reshape_alias|_unsafe_masked|_test_|_foobar|_cufft_"
    r"|_cudnn_init|_make_dep_token|_nested_view_from_buffer|_sparse_.*_unsafe|_fw_primal|_make_dual"
)
# Torch's own namespaces hold collectives, profiling, files and the insides of its compilers.
_TORCH_NAMESPACES = re.compile(
    r"_?c10d.*|prim|profiler|debugprims|debug_mode_ops|inductor.*|_inductor.*|symm_mem|streams"
    r"|export|fsdp|_dtensor|device_mesh|static_runtime|higher_order|rngprims|cuda|onnx.*|ostinato"
)


def require_sound(traced: TracedGraph) -> None:
    """Raise ValueError, with the reason, unless an archive may hold `traced`."""
    graph = traced.graph
    try:
        verify(graph, functional=False)
    except InvalidGraph as error:
        raise ValueError(f"its graph is malformed: {error}"[:300]) from None
    need(len(traced.input_names) == len(graph.inputs), "its arguments do not fit its graph")
    need(len(traced.example) == len(graph.inputs), "its example does not fit its graph")
    names = [name for name, _ in traced.arguments]
    need(len(set(names)) == len(names), "two of its arguments have one name")
    count = len(structure.paths(traced.result, "")) + traced.philox
    need(count == len(graph.outputs), "its result does not fit its graph")
    ends = (*graph.inputs, *graph.outputs)
    need(not any(value.type.number for value in ends), "its graph takes or gives a number")
    for node in graph.nodes:
        try:
            _require_node(node)
        except ValueError as error:
            raise ValueError(f"{error}" + (f"\n  {node.source}" if node.source else "")) from None
    _require_bound(traced)
    _require_cases(traced)


def is_tensor_operator(op: OpOverload) -> bool:
    """Return whether `op` works on tensors and numbers alone. Only ATen's may take a string."""
    if op is philox_rand or op is linear_dynamic:
        return True
    if not internals.is_dispatched(op) or _TORCH_NAMESPACES.fullmatch(op.namespace):
        return False
    is_aten = op.namespace == "aten"
    if is_aten and _NOT_TENSOR_OPERATORS.match(op.overloadpacket.__name__):
        return False
    takes, gives = (set(re.findall(r"\w+", " ".join(t))) for t in internals.schema_types(op))
    is_plain = takes <= _ARGUMENTS | ({"str"} if is_aten else set()) and gives <= _NUMERIC
    return is_plain and ("Tensor" in takes | gives)


def _require_cases(traced: TracedGraph) -> None:
    def kind(operand: Any) -> str:
        is_index = type(operand) is int and 2 * traced.philox <= operand < len(traced.input_names)
        return "i" if is_index else "s" if type(operand) is str else "?"

    need(traced.cases and set(map(kind, traced.marked)) <= {"i"}, "its cases are malformed")
    for each in (condition for case in traced.cases for condition in case):
        need(each.question in QUESTIONS, "it has a condition that this release does not know")
        is_sound = "".join(map(kind, each.operands)) == QUESTIONS[each.question].operands
        need(is_sound, "a condition is malformed")
        if each.question == "backend":
            need(each.operands[0] in internals.BACKEND_FLAGS, "it assumes an unknown setting")
        elif each.question == "autocast":
            need(has_autocast(str(each.operands[0])), "a condition is malformed")


def _require_node(node: Node) -> None:
    results = [value for value in node.results if value]
    need(not any(value.shifts for value in results), "a view has a position that moves")
    if isinstance(node.op, prims.Prim):
        need(_is_sound_primitive(node), f"it uses `{node.op}` in a way that no trace does")
        return
    if isinstance(node.op, PythonCall):
        name = node.op.function.__name__
        raise ValueError(f"it calls the autograd.Function {name}, whose Python no archive can hold")
    is_allowed = isinstance(node.op, OpOverload) and is_tensor_operator(node.op)
    need(is_allowed, f"it calls `{str(node.op)[:80]}`, which is not an operator on tensors alone")
    for leaf in leaves((node.args, tuple(node.kwargs.values()))):
        need(not isinstance(leaf, torch.Generator), "it draws from a torch.Generator of its own")
        need(not isinstance(leaf, Named | torch.Tensor), f"it gives {node.op} a Python object")
    need(internals.fits_schema(node.op, node.args, node.kwargs), f"{node.op} has wrong arguments")
    written = set(leaves(written_arguments(node.op, node.args, dict(node.kwargs)))) - {None}
    need(written == set(node.writes), f"{node.op} does not write what the graph says")
    need(not is_placed(node) or (len(results) == 1 == len(node.results)), "a view is malformed")


def _is_sound_primitive(node: Node) -> bool:
    def is_number(arg: Any) -> bool:
        return arg.type.number if isinstance(arg, Value) else type(arg) in NUMBER_DTYPES

    args = node.args
    if node.kwargs or node.writes:
        return False
    if node.op is prims.check:
        return not node.results and len(args) == 2 and is_number(args[0]) and type(args[1]) is str
    if len(node.results) != 1 or node.results[0] is None or node.result.base:
        return False
    if node.op is prims.constant:
        return True
    if node.op is prims.convert:
        return node.result.type.number and len(args) == 1 and isinstance(args[0], Value)
    if node.op not in NUMBER_PRIMS or not node.result.type.number:
        return False
    return len(args) == 1 + ("{1}" in NUMBER_PRIMS[node.op][0]) and all(map(is_number, args))


def _require_bound(traced: TracedGraph) -> None:
    """Raise unless each symbol gets its value, from an input or a result, before it is used."""
    graph = traced.graph
    bound: set[str] = set()

    def bring(value: Value) -> None:
        bound.update(str(size) for size in value.type.sizes if is_symbol(size))

    def use(*things: Any) -> None:
        used = {name for thing in leaves(things) for name in symbols_of(thing)}
        need(used <= bound, f"its graph uses {sorted(used - bound)[:3]}, which nothing defines")

    for at, value in enumerate(graph.inputs):
        bound.update(dimension_name(at, dim) for dim in range(len(value.type.sizes)))
        bring(value)
    use([(value.type.sizes, value.type.strides) for value in graph.inputs])
    for node in graph.nodes:
        use(node.args, list(node.kwargs.values()))
        for value in filter(None, node.results):
            if may_be_data_dependent(node):
                bring(value)
            use(value.type.sizes, value.type.strides, value.offset)
    use([each.condition for each in graph.assumptions])
    use([part.value for _, part in structure.walk(traced.result, "") if isinstance(part, Fixed)])
    need(all(re.fullmatch(r"s\d+|in\d+_dim\d+", name) for name in bound), "a symbol has a bad name")

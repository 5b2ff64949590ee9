"""Builds a traced graph from a run, with symbolic sizes, no dead nodes and its warnings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ostinato._torch.tracing import COMPARE_TYPES
from ostinato.diagnostics import Source, Unsupported
from ostinato.export import structure
from ostinato.export.conditions import Case
from ostinato.export.structure import LEAF, Fixed, Tree
from ostinato.export.traced_graph import TracedGraph
from ostinato.ir import prims
from ostinato.ir.graph import Graph, Node, Value
from ostinato.ir.printer import MAX_LISTED
from ostinato.ir.sizes import Assumption, is_symbol
from ostinato.ir.wording import in_words, named, size_names
from ostinato.record.sources import Owner, owner_of
from ostinato.tracing.notes import Finding
from ostinato.tracing.recorder import TraceRun, ordinary_tensors

_REFUSES_OTHERS = "and the trace will refuse inputs for which it would differ"
_WHY = {
    "len": "a call of len() fixes a size, so the trace assumes {}. x.shape[0] stays symbolic.",
    "int": "a size becomes a Python number, so the trace assumes {}. Keep to arithmetic on sizes.",
    "branch": "the branch taken depends on sizes, so the trace assumes {}.",
}


@dataclass(frozen=True, eq=False)
class Variant:
    """A traced graph, with the run that it was built from and each case that it serves."""

    run: TraceRun
    traced: TracedGraph
    #: The tensors that `traced.state` names.
    state: dict[str, Tensor]
    #: The findings to warn of.
    frozen: list[Finding]
    cases: list[Case]
    #: By name, the modules whose mode some case depends on.
    readers: dict[str, nn.Module]

    def serve(self, run: TraceRun) -> None:
        """Add the case of another run, which gave the same graph."""
        self.cases.append(run.case)
        self.readers.update(run.readers)


def build_variant(run: TraceRun, prefix: str) -> Variant:
    """Build the traced graph of `run`. Tensors without a name get one that starts with `prefix`."""
    traced_call = run.traced_call
    graph, frozen = symbolic_graph(run)
    frozen = [*traced_call.notes.frozen, *_values_read(run, graph), *frozen]
    for source, message in filter(None, map(_size_read, graph.assumptions)):
        sizes = size_names((value.type for value in graph.inputs), run.names, graph.nodes)
        frozen.append((source, named(message, sizes)))
    graph, result = _with_numbers_inline(graph, run)
    graph, literals = _with_large_literals_as_inputs(tidy(run, graph))
    names = [*run.names, *(f"literal{at}" for at in range(len(literals)))]
    tensors = [*run.inputs, *literals]
    state = {
        name if name in run.state else prefix + name: tensor
        for name, tensor in list(zip(names, tensors))[run.given :]
    }
    traced = TracedGraph(
        graph,
        traced_call.arguments,
        result,
        tuple(state),
        philox=run.call.subject.stream is not None,
        exact=run.exact,
        example=tuple(() if t.is_nested else tuple(t.shape) for t in tensors),
        cases=(run.case,),
        marked=run.marked,
    )
    return Variant(run, traced, state, list(dict.fromkeys(frozen)), [run.case], dict(run.readers))


def symbolic_graph(run: TraceRun) -> tuple[Graph, list[Finding]]:
    """Return the graph with symbolic sizes, or else the fixed graph and a finding that says why."""
    free = run.call.free_dimensions(run.traced_call.options.dynamic)
    if not any(t.dim() and (dims is None or dims) for t, dims in zip(run.inputs, free)):
        return run.graph, []
    from ostinato.record.sizes.generalise import generalise

    try:
        with ordinary_tensors():
            return generalise(run.graph, run.inputs, run.traced_call, free, run.answers), []
    except Unsupported as error:
        message = (
            f"the trace is valid only for the example's sizes, because {error.refusal.reason}. "
            "If that will do, pass dynamic=False."
        )
        return run.graph, [(error.refusal.source, message)]


def tidy(run: TraceRun, graph: Graph) -> Graph:
    """Resolve placeholders, and drop unused views and constants, such as those autograd saved."""
    used, kept = set(graph.outputs), []
    for node in map(run.traced_call.resolve, reversed(graph.nodes)):
        results = [value for value in node.results if value]
        is_view = results and all(value.base for value in results) and not node.writes
        if not (is_view or node.op is prims.constant) or used.intersection(results):
            used.update(node.operands, (value.root for value in results if value.base))
            kept.append(node)
    return replace(graph, nodes=tuple(reversed(kept)))


def _values_read(run: TraceRun, symbolic: Graph) -> list[Finding]:
    """Return a finding for each check on a value that can change. Checks on constants pass."""
    found: list[Finding] = []
    varying = set(run.graph.inputs)
    is_symbolic = symbolic is not run.graph
    free = _sizes_from_values(symbolic)
    for node in run.graph.nodes:
        if node.op in COMPARE_TYPES:
            continue
        # A factory's sizes may be symbolic, and what it holds with them.
        is_factory = not node.operands and not isinstance(node.op, prims.Prim) and is_symbolic
        if node.draws or is_factory or any(value.root in varying for value in node.operands):
            varying.update(value.root for value in (*node.results, *node.writes) if value)
            if node.op is prims.check:
                message = f"a value goes from a tensor to Python, {_REFUSES_OTHERS}"
                found.append((run.lines.get(node), message))
            elif node in run.lines and _counts(node) and (node.op, node.source) not in free:
                message = f"the size of a result depends on values, {_REFUSES_OTHERS}"
                found.append((run.lines[node], message))
    return found


def _counts(node: Node) -> bool:
    """Return whether the result's size depends on values. For indexing, only a mask makes it so."""
    if node.op is not torch.ops.aten.index.Tensor:
        return True
    return any(value.type.dtype in (torch.bool, torch.uint8) for value in node.operands[1:])


def _sizes_from_values(graph: Graph) -> set[tuple[object, Source | None]]:
    """Return the calls whose results bring a symbol of their own."""
    known = {size for value in graph.inputs for size in value.type.sizes}
    found = set()
    for node in graph.nodes:
        sizes = {size for value in node.results if value for size in value.type.sizes}
        if any(is_symbol(size) for size in sizes - known):
            found.add((node.op, node.source))
        known |= sizes
    return found


def _size_read(assumption: Assumption) -> Finding | None:
    """Return a warning for an assumption that Python caused, unless by validating a size.

    Assertions count as validation, and so do a library's branches.
    """
    source = assumption.source
    if assumption.why not in _WHY:
        return None
    if assumption.why == "branch":
        is_users = source is not None and owner_of(source.file) is Owner.USER
        if not is_users or str(source).partition("  ")[2].startswith("assert"):
            return None
    return source, _WHY[assumption.why].format(in_words(assumption.condition))


def _with_numbers_inline(graph: Graph, run: TraceRun) -> tuple[Graph, Tree]:
    """Move the numbers among the results, which were recorded as tensors, into the structure."""
    traced_call = run.traced_call
    assert traced_call.result is not None
    makers = {node.results[0]: node for node in graph.nodes if node.results}
    nodes = {at: makers[graph.outputs[at]] for at in traced_call.numbers}
    places = iter(range(len(graph.outputs)))

    def inline(part: Tree) -> Tree:
        node = nodes.get(next(places)) if part is LEAF else None
        return Fixed(node.args[0]) if node else part

    outputs = tuple(value for at, value in enumerate(graph.outputs) if at not in nodes)
    kept = tuple(node for node in graph.nodes if node not in nodes.values())
    result = structure.map_parts(traced_call.result, inline)
    return replace(graph, nodes=kept, outputs=outputs), result


def _with_large_literals_as_inputs(graph: Graph) -> tuple[Graph, Sequence[Tensor]]:
    """Make large constants inputs, as they would swamp the text. Written or returned ones stay."""
    fresh = graph.written_roots() | {value.root for value in graph.outputs}
    large: dict[Value, Node] = {
        node.result: node
        for node in graph.nodes
        if node.op is prims.constant and node.args[0].numel() > MAX_LISTED
        if node.result not in fresh
    }
    nodes = tuple(node for node in graph.nodes if not large.keys() & node.results)
    graph = replace(graph, inputs=(*graph.inputs, *large), nodes=nodes)
    return graph, [node.args[0] for node in large.values()]

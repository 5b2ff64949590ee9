"""`OSTINATO_VERIFY=1`: compares each run of an executable with the reference interpreter."""

import bisect
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ostinato.cuda.devices import values_of
from ostinato.cuda.trial import is_rounding, nudged, unspecified
from ostinato.diagnostics import ReplayError
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.generator import GENERATOR
from ostinato.ir.graph import HALF_DTYPES, Graph, Node, Type
from ostinato.ir.interpreter import interpret
from ostinato.ir.prims import Exit
from ostinato.ir.printer import Printer
from ostinato.ir.specialise import Sizes
from ostinato.record.state.undo import Undo
from ostinato.replay.compare import differences, verifying
from ostinato.replay.lowering import DeferredGraph, Symbols
from ostinato.runtime.executable import Executable, Timed

Compile = Callable[[Graph | DeferredGraph, Symbols | None], Executable]

_UNINITIALISED = ("aten.empty", "aten.new_empty", "aten.resize")
_MAX_SIZES = 64


class VerifiedExecutable(Executable):
    """Runs an executable and the interpreter on copies of the inputs, before each real run.

    It raises `ReplayError`, with nothing changed, if the two differ.
    """

    def __init__(
        self, graph: Graph | DeferredGraph, symbols: Symbols | None, compile: Compile
    ) -> None:
        self._inner = compile(graph, symbols)
        self._graph, self._symbols, self._compile = graph, symbols, compile
        deferred = DeferredGraph(graph) if isinstance(graph, Graph) else graph
        self._graph_at = functools.lru_cache(_MAX_SIZES)(deferred.at)
        self.plan, self.was_cached = self._inner.plan, self._inner.was_cached

    def __call__(self, *inputs: Any) -> list[Any]:
        given, sizes = (inputs[:-1], inputs[-1:]) if self._symbols else (inputs, ())
        graph: Any = self._graph_at(*sizes) if sizes else self._graph
        try:
            if difference := _difference(graph, self._inner, given, sizes):
                message = f"a replay differs from the reference interpreter: {difference}"
                if node := self._first_difference(graph, given, sizes):
                    message += f"\nThe first node that differs is {Printer().node(node)}"
                    message += f"\n  {node.source}"
                raise ReplayError(message)
            return self._inner(*inputs)
        finally:
            self.refusal = self._inner.refusal

    @property
    def bytes_held(self) -> int:
        return self._inner.bytes_held

    @property
    def last_exit(self) -> Exit | None:
        return self._inner.last_exit

    def timed(self, sizes: Sizes | None) -> Timed | None:
        return self._inner.timed(sizes)

    def explain(self) -> str:
        return self._inner.explain()

    def _first_difference(
        self, graph: Graph, inputs: Sequence[Any], sizes: Sequence[Sizes]
    ) -> Node | None:
        """Find the node by compiling prefixes of the graph, as fusion hides the nodes' results."""
        source, symbols = self._graph, self._symbols
        if not isinstance(source, Graph):
            source, symbols, sizes = graph, None, ()
        symbols = symbols and Symbols(sizes[0], symbols.assumptions)

        def differs_by(last: int) -> bool:
            executable = self._compile(_prefix(source, last), symbols)
            return bool(_difference(_prefix(graph, last), executable, inputs, sizes))

        at = bisect.bisect_left(range(len(graph.nodes)), True, key=differs_by)
        return graph.nodes[at] if at < len(graph.nodes) else None


def _difference(
    graph: Graph, executable: Executable, inputs: Sequence[Any], sizes: Sequence[Sizes]
) -> str:
    reference = functools.partial(_observed, graph, functools.partial(interpret, graph))
    expected = reference(inputs)
    found = _observed(graph, lambda given: executable(*given, *sizes), inputs)
    if found is None:  # An exit is always safe: the call then runs eagerly.
        return ""
    if expected is None:
        return "the interpreter fails where the replay does not."
    halves = HALF_DTYPES & {value.type.dtype for value in values_of(graph)}
    tolerance = verifying(halves)
    if not (differing := differences(found, expected, tolerance)):
        return ""
    # A gradient that should be zero is all rounding, so nudged inputs move it just as far.
    # That says nothing of a result that changes by itself, as a custom operator's can.
    nearby = reference([x if _is_opaque(x) else nudged(x, halves) for x in inputs]) or expected
    unsteady = differences(reference(inputs) or {}, expected, tolerance)
    for name, why in differing.items():
        three = found[name], expected[name], nearby[name]
        if name in unsteady or _is_opaque(expected[name]) or not is_rounding(*three):
            return f"{name}.\n{why}"
    return ""


def _observed(
    graph: Graph, run: Callable[[list[Any]], Any], inputs: Sequence[Any]
) -> dict[str, Any] | None:
    """Return all that a run on copies of the inputs gives and changes, or None if it fails."""
    copies = [_copied(given) if isinstance(given, Tensor) else given for given in inputs]
    with Undo(generators=graph.generators) as undo:
        try:
            outputs, ignored = run(copies), unspecified(graph)
        except (Exit, RuntimeError, IndexError, ValueError) as error:
            reraise_interrupt(error)
            return None
        found = {
            f"output {at}": _unexpanded(x) for at, x in enumerate(outputs) if at not in ignored
        }
        found |= {f"input {at}": _unexpanded(copy) for at, copy in enumerate(copies)}
        return found | {f"generator {at}": g.get_state() for at, g in enumerate(undo.generators)}


def _is_opaque(thing: Any) -> bool:
    return isinstance(thing, Tensor) and bool(Type.of(thing).opaque)


def _unexpanded(thing: Any) -> Any:
    """Return a tensor without its repeated elements, of which there can be any number."""
    if not isinstance(thing, Tensor) or _is_opaque(thing):
        return thing
    return thing[tuple(slice(None if stride else 1) for stride in thing.stride())]


def _copied(tensor: Tensor) -> Tensor:
    """Return a copy with the same strides and offset."""
    with torch.inference_mode(tensor.is_inference()):
        if _is_opaque(tensor):
            return tensor.detach().clone()
        blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return blank.set_(tensor.untyped_storage().clone(), *layout)


def _prefix(graph: Graph, last: int) -> Graph:
    """Return the graph up to a node, with all that it has made or written by then as outputs."""
    nodes = graph.nodes[: last + 1]
    made = [node for node in nodes if not str(node.op).startswith(_UNINITIALISED)]
    outputs = [value for node in made for value in node.results if value and not value.base]
    outputs = [value for value in outputs if value.type is not GENERATOR]
    outputs += [value.root for node in nodes for value in node.writes]
    return replace(graph, nodes=nodes, outputs=tuple(dict.fromkeys(outputs)))

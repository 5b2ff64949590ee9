"""The frontend of the backend: runs and records one graph from AOTAutograd."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, fx

from ostinato._torch import ambient
from ostinato._torch.compile import outside_first_call_check
from ostinato.backend.lines import Lines
from ostinato.backend.recording import Around, RecordedGraph, record, signature
from ostinato.backend.sizes import Dynamic, carrier, dynamic_of, record_symbolic
from ostinato.diagnostics import Refusal
from ostinato.ir import recipe as r
from ostinato.ir.graph import Value
from ostinato.record.known_graph import KnownGraph, RecipeWriter
from ostinato.record.recording import Outcome, Recording
from ostinato.record.state.rebuild import view_like
from ostinato.record.state.settings import name_of
from ostinato.record.tape import Meter
from ostinato.replay.frontend import Frontend, NewInputs, Wanted
from ostinato.replay.misses import find_miss

#: With other answers than these, something has to see each operator.
_WATCHERS = {
    probe: ambient.QUIET[probe] for probe in (ambient.dispatch_mode_count, ambient.forward_level)
}
_SYMBOLIC = "symbolic sizes"


class GraphFrontend(Frontend):
    """Runs and records one graph. A call has one argument, the list of the graph's arguments."""

    knows_graphs = True

    def __init__(self, module: fx.GraphModule, around: Around) -> None:
        super().__init__()
        self._module, self._around = module, around
        self.fn = lambda args: list(around(module.forward, args))
        #: By the signature of the arguments that each takes.
        self._graphs: dict[Hashable, tuple[RecordedGraph, KnownGraph]] = {}
        #: What is dynamic, as long as the only try at symbolic sizes had a size of 0 or 1.
        self._untried: Dynamic | None = None

    def lookup(self, args: tuple[Any, ...]) -> Recording | Refusal | NewInputs:
        with outside_first_call_check():
            for probe, (quiet, what) in _WATCHERS.items():
                if probe() != quiet:
                    return Refusal(what, warns=False)
            key = signature(*args)
            if key is None:
                return Refusal("an argument is not a plain strided tensor or a number")
            if key in self._graphs:
                reason = "an input that it writes overlaps another, or has a new offset"
                return self._fitting(key, args) or Refusal(reason)
            found = _SYMBOLIC in self._graphs and self._fitting(_SYMBOLIC, args)
            return found or NewInputs(_SYMBOLIC if self._to_retry(*args) else key)

    def _to_retry(self, given: Sequence[Any]) -> Dynamic | None:
        """Return what is dynamic, if this call should give the graph symbolic sizes anew."""
        return self._untried if self._untried and self._untried.is_usual(given) else None

    def record(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], wanted: Wanted, meter: Meter
    ) -> Outcome:
        (given,), module = args, self._module
        with outside_first_call_check():
            key = signature(given)
            if dynamic := self._to_retry(given) if self._graphs else dynamic_of(module, given):
                self._untried = None if dynamic.is_usual(given) else dynamic
                results, recorded = record_symbolic(module, self._around, given, dynamic)
            else:
                results, recorded = record(module, self._around, given)
            restored = Lines(module).restored
            if isinstance(recorded, Refusal):
                return Outcome(list(results), refusal=restored(recorded))
            graph = recorded.graph
            meter.operators, meter.nodes = len(graph.nodes), graph.nodes
            nodes, assumed = (tuple(map(restored, x)) for x in (graph.nodes, graph.assumptions))
            known = KnownGraph(replace(graph, nodes=nodes, assumptions=assumed))
            self._graphs[_SYMBOLIC if known.sizer else key] = recorded, known
            recording = known.recording(given, partial(_recording, recorded, known, given))
            return Outcome(list(results), recording, wanted=wanted(recording))

    def _fitting(self, key: Hashable, args: tuple[Any, ...]) -> Recording | None:
        """Return a recording of a known graph for these arguments, if they pass its guards."""
        recorded, known = self._graphs[key]
        recording = known.recording(args[0], partial(_recording, recorded, known, args[0]))
        return None if find_miss(recording, args, {}) else recording


def _recording(recorded: RecordedGraph, known: KnownGraph, args: Sequence[Any]) -> Recording:
    """Return the graph with guards for arguments of the kinds of `args`."""
    writer, graph = RecipeWriter(known), known.graph
    (whole,) = writer.items(r.ARGS, ["args"])
    slots = writer.items(whole, [f"args[{at}]" for at in range(len(args))])
    for probe, (quiet, _) in _WATCHERS.items():
        writer.require(name_of(probe), probe, quiet)

    inputs: dict[Value, tuple[r.Slot, Tensor]] = {}
    for at, (slot, arg, value) in enumerate(zip(slots, args, recorded.arguments)):
        if value is None:
            writer.require_value(slot, recorded.numbers[at])
        elif at in recorded.carried_in:
            writer.steps.append(r.TypeIs(slot, int))
            inputs[value] = writer.apply(f"args[{at}]", carrier, slot), carrier(max(arg, 0))
        else:
            inputs[value] = slot, arg
    for value, tensor in recorded.constants.items():
        inputs[value] = writer.known("a constant", tensor), tensor
    pairs = [inputs[value] for value in graph.inputs]
    writer.guard_inputs([slot for slot, _ in pairs], [tensor for _, tensor in pairs])
    slot_of = {value: slot for value, (slot, _) in inputs.items()}
    for value, offset in recorded.offsets.items():
        label = f"{writer.labels[slot_of[value]]}.storage_offset()"
        writer.require(label, Tensor.storage_offset, offset, slot_of[value])

    slot_of.update(zip(graph.outputs, writer.outputs))

    def result(at: int, item: Any) -> r.Slot:
        if type(item) is not Value:
            return writer.then(lambda out: r.Known(out, item))
        if at in recorded.carried_out:
            return writer.then(lambda out: r.Apply(out, Tensor.numel, (slot_of[item],)))
        if at in recorded.relatives:
            pair = [*slots, *items][recorded.relatives[at]], slot_of[item]
            return writer.then(lambda out: r.Apply(out, view_like, pair))
        return slot_of[item]

    items: list[r.Slot] = []
    for at, item in enumerate(recorded.results):
        items.append(result(at, item))
    return writer.finish(writer.then(lambda out: r.Pack(out, list, tuple(items))))

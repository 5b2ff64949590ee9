"""Records one real run of a graph from AOTAutograd, and writes the guards for its replay.

The graph's own notes on sizes and strides come from fake tensors. A real run has eager's.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, fx

from ostinato._torch import ambient
from ostinato._torch.compile import is_higher_order, stack_of
from ostinato._torch.recording import is_transformed, is_zero_tensor
from ostinato.diagnostics import Refusal, Source
from ostinato.ir import recipe as r
from ostinato.ir.graph import Graph, Type, Value
from ostinato.record.memory import Memory
from ostinato.record.operators import Operators
from ostinato.record.sources import Owner, owner_of
from ostinato.record.tape import Tape

#: Runs the graph's operators, and gives its results.
Run = Callable[..., Sequence[Any]]
#: Gives the results of a call from its arguments, with the help of a `Run`.
Around = Callable[[Run, Sequence[Any]], Sequence[Any]]

#: With other answers than these, something has to see each operator.
WATCHERS = {
    probe: ambient.QUIET[probe][0] for probe in (ambient.dispatch_mode_count, ambient.forward_level)
}


@dataclass(frozen=True, slots=True)
class Recording:
    """`arguments` has an input of `graph` for each tensor, and `results` a value or a constant."""

    graph: Graph
    arguments: tuple[Value | None, ...]
    #: The other inputs, which the module holds.
    constants: dict[Value, Tensor]
    results: tuple[Any, ...]
    #: For the inputs whose place in their storage matters, that place.
    offsets: dict[Value, int]


def signature(args: Sequence[Any]) -> Hashable | None:
    """What a recording depends on, or None if one of the arguments allows no replay."""
    found: list[Hashable] = []
    for arg in args:
        if isinstance(arg, Tensor) and _is_plain(arg):
            found.append(Type.of(arg))
        elif arg is None or type(arg) in (int, float, bool):
            found.append(repr(arg))
        else:
            return None
    return tuple(found)


def _is_plain(tensor: Tensor) -> bool:
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or is_transformed(tensor):
        return False
    type_ = Type.of(tensor)
    return not (type_.opaque or type_.conj or type_.neg or tensor.is_meta or is_zero_tensor(tensor))


def unrecordable(module: fx.GraphModule) -> Refusal | None:
    for node in module.graph.nodes:
        if is_higher_order(node.target):
            return Refusal(f"it holds the higher-order operator {node.target}", _line_of(node))
    return None


def _line_of(node: fx.Node) -> Source | None:
    lines = [line for line in stack_of(node) if owner_of(line.file) >= Owner.LIBRARY]
    return lines[-1] if lines else None


class _Sourced(fx.Interpreter):
    """Gives what each node puts on the tape the line that Dynamo traced it from."""

    def __init__(self, module: fx.GraphModule, tape: Tape) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.tape = tape

    def run_node(self, n: fx.Node) -> Any:
        tape = self.tape
        first, refused = len(tape.nodes), tape.refusal
        result = super().run_node(n)
        source = _line_of(n)
        tape.nodes[first:] = [replace(node, source=source) for node in tape.nodes[first:]]
        if tape.refusal and not refused:
            tape.refusal = replace(tape.refusal, source=source, advice="")
        return result


def record(
    module: fx.GraphModule, around: Around, args: Sequence[Any]
) -> tuple[Sequence[Any], Recording | Refusal]:
    """The results of a real run, and its recording or why there is none."""
    tape = Tape()
    memory = Memory(tape, known=None)
    # One tensor may stand for two arguments now, as a gradient often does, and not next time.
    given = []
    for arg in args:
        is_tensor = isinstance(arg, Tensor)
        given.append(arg.detach() if is_tensor and memory.peek(arg) else arg)
        if is_tensor:
            memory.value_of(given[-1])
    arguments = tuple(memory.peek(x) if isinstance(x, Tensor) else None for x in given)
    with Operators(memory) as operators:
        returned = around(_Sourced(module, tape).run, given)
    with tape.working():
        results = tuple(memory.value_of(x) if isinstance(x, Tensor) else x for x in returned)
        if not all(_is_whole(memory.value_of(x), v) for x, v in zip(given, arguments) if v):
            tape.refuse("it gives one of its inputs other sizes or other memory")
    if tape.refusal:
        return returned, tape.refusal
    made = (x for x in results if isinstance(x, Value) and x not in memory.inputs)
    graph = Graph(tuple(memory.inputs), tuple(tape.nodes), tuple(dict.fromkeys(made)))
    constants = {value: x for value, x in memory.inputs.items() if value not in set(arguments)}
    offsets = {value: int(memory.inputs[value].storage_offset()) for value in operators.placed}
    return returned, Recording(graph, arguments, constants, results, offsets)


def _is_whole(value: Value, root: Value) -> bool:
    return value.root is root and value.type == root.type and not value.offset


def recipe_for(recording: Recording, args: Sequence[Any]) -> r.Recipe:
    """The guards of a call with one list like `args`, which has the recording's signature."""
    new = itertools.count(r.KWARGS + 1).__next__
    graph, whole, slots = recording.graph, new(), [new() for _ in args]
    before: list[r.Step] = [r.Items((whole,), r.ARGS), r.Items(tuple(slots), whole)]
    for probe, answer in WATCHERS.items():
        before += [r.Apply(slot := new(), probe, ()), r.Equals(slot, answer)]
    found = list(zip(slots, args, recording.arguments))
    for value, tensor in recording.constants.items():
        before.append(r.Known(slot := new(), tensor))
        found.append((slot, tensor, value))
    slot_of: dict[Value, r.Slot] = {}
    for slot, arg, given in found:
        if given is None:
            before.append(r.Equals(slot, arg))
            continue
        slot_of[given] = slot
        before.append(
            r.TensorIs(slot, type(arg), given.type, arg.requires_grad, arg.is_inference())
        )
    for value, offset in recording.offsets.items():
        before.append(r.Apply(slot := new(), Tensor.storage_offset, (slot_of[value],)))
        before.append(r.Equals(slot, offset))
    roots = {value.root for node in graph.nodes for value in node.writes}
    if written := tuple(slot for value, slot in slot_of.items() if value in roots):
        read = tuple(slot for value, slot in slot_of.items() if value not in roots)
        before.append(r.Apart(written, read))

    inputs = tuple(slot_of[value] for value in graph.inputs)
    outputs = tuple(slot_of.setdefault(value, new()) for value in graph.outputs)
    known = {
        at: r.Known(new(), x) for at, x in enumerate(recording.results) if type(x) is not Value
    }
    items = (known[at].out if at in known else slot_of[x] for at, x in enumerate(recording.results))
    pack = r.Pack(new(), list, tuple(items))
    return r.Recipe(new(), tuple(before), inputs, outputs, (*known.values(), pack), pack.out)

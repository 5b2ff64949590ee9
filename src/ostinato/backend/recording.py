"""Records one real run of a graph from AOTAutograd.

The graph's own notes on sizes and strides come from fake tensors. A real run has eager's.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from ostinato._torch.compile import is_higher_order
from ostinato.backend.lines import Lines
from ostinato.diagnostics import Refusal
from ostinato.ir.evaluator import is_plain
from ostinato.ir.graph import Graph, Type, Value
from ostinato.record.known_graph import numeric_settings
from ostinato.record.recorder import Recorder
from ostinato.record.sources import model_line
from ostinato.record.state.rebuild import is_relative

#: Runs the graph's operators, and gives its results.
Run = Callable[..., Sequence[Any]]
#: Gives the results of a call from its arguments, with the help of a `Run`.
Around = Callable[[Run, Sequence[Any]], Sequence[Any]]


@dataclass(frozen=True, slots=True)
class RecordedGraph:
    """A recorded graph, and how the module's arguments and results map onto it.

    `arguments` has an input of the graph for each tensor. `results` holds values and constants.
    """

    graph: Graph
    arguments: tuple[Value | None, ...]
    #: By position, the arguments that are not tensors.
    numbers: dict[int, Any]
    #: The other inputs, which the module holds.
    constants: dict[Value, Tensor]
    results: tuple[Any, ...]
    #: For the inputs whose place in their storage matters, that place.
    offsets: dict[Value, int]
    #: The numbers that were read from tensors.
    answers: Sequence[Any]
    #: For a result that shares a version counter, with which of the arguments and then the results.
    relatives: dict[int, int]
    #: The arguments and results that are integers, though the graph has a carrier for each.
    carried_in: frozenset[int] = frozenset()
    carried_out: frozenset[int] = frozenset()


def signature(args: Sequence[Any]) -> Hashable | None:
    """Return a key for all that a recording depends on, or None if an argument allows no replay."""
    found: list[Hashable] = [numeric_settings()]
    for arg in args:
        if isinstance(arg, Tensor) and _is_plain(arg):
            found.append(Type.of(arg))
        elif arg is None or type(arg) in (int, float, bool):
            found.append(repr(arg))
        else:
            return None
    return tuple(found)


def _is_plain(tensor: Tensor) -> bool:
    has_own_dispatch = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not has_own_dispatch and is_plain(tensor) and not tensor.is_meta


def unrecordable(module: fx.GraphModule) -> Refusal | None:
    for node in module.graph.nodes:
        if is_higher_order(node.target):
            reason = f"it holds the higher-order operator {node.target}"
            return Refusal(reason, Lines(module).by_name[node.name])
    return None


def record(
    module: fx.GraphModule, around: Around, args: Sequence[Any]
) -> tuple[Sequence[Any], RecordedGraph | Refusal]:
    """Run the module. Return its results, and its graph or why there is none."""
    recorder = Recorder(function_mode=False)
    tape, memory = recorder.tape, recorder.memory
    stopped_at: list[Any] = []  # A line of the module's code, not of whoever called it.
    tape.when_stopped.append(lambda: stopped_at.append(model_line()))
    # One tensor may stand for two arguments now, as a gradient often does, and not next time.
    given = []
    for arg in args:
        is_tensor = isinstance(arg, Tensor)
        given.append(arg.detach() if is_tensor and memory.peek(arg) else arg)
        if is_tensor:
            memory.value_of(given[-1])
    arguments = tuple(memory.peek(x) if isinstance(x, Tensor) else None for x in given)
    returned = recorder.call(around, module.forward, given)
    with tape.working():
        results = tuple(memory.value_of(x) if isinstance(x, Tensor) else x for x in returned)
        if not all(_is_whole(memory.value_of(x), v) for x, v in zip(given, arguments) if v):
            tape.refuse("it gives one of its inputs other sizes or other memory")
    if tape.refusal:
        return returned, Refusal(tape.refusal.reason, *stopped_at)
    made = (x for x in results if isinstance(x, Value) and x not in memory.inputs)
    graph = recorder.graph(dict.fromkeys(made))
    constants = {value: x for value, x in memory.inputs.items() if value not in set(arguments)}
    numbers = {at: x for at, x in enumerate(args) if not isinstance(x, Tensor)}
    offsets = {v: int(memory.inputs[v].storage_offset()) for v in recorder.operators.placed}
    relatives = _relatives([*given, *returned], [*arguments, *results], len(given))
    return returned, RecordedGraph(
        graph, arguments, numbers, constants, results, offsets, tape.answers, relatives
    )


def _relatives(tensors: Sequence[Any], values: Sequence[Any], first: int) -> dict[int, int]:
    """Return for each result, from `first` on, any earlier tensor whose version counter it shares.

    Autograd saves views, and notices a write to their memory only through that counter.
    """
    found: dict[int, int] = {}
    earlier: dict[Value, list[int]] = {}
    for at, (tensor, value) in enumerate(zip(tensors, values)):
        if type(value) is not Value or value.type.opaque or tensor.is_inference():
            continue
        others = earlier.setdefault(value.root, [])
        other = next((each for each in others if is_relative(tensor, tensors[each])), None)
        if other is None:
            others.append(at)
        elif at >= first and tensor is not tensors[other]:
            found[at - first] = other
    return found


def _is_whole(value: Value, root: Value) -> bool:
    return value.root is root and value.type == root.type and not value.offset

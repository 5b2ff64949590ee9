"""Records one real run of a graph from AOTAutograd.

The graph's own notes on sizes and strides come from fake tensors. A real run has eager's.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, fx

from ostinato._torch import ambient
from ostinato._torch.compile import is_higher_order, stack_of
from ostinato._torch.recording import is_transformed, is_zero_tensor
from ostinato.diagnostics import Refusal, Source
from ostinato.ir.graph import Graph, Type, Value
from ostinato.ir.sizer import Sizes
from ostinato.record.aliases import Memory
from ostinato.record.operators import Operators
from ostinato.record.sources import Owner, owner_of
from ostinato.record.tape import Tape

#: Runs the graph's operators, and gives its results.
Run = Callable[..., Sequence[Any]]
#: Gives the results of a call from its arguments, with the help of a `Run`.
Around = Callable[[Run, Sequence[Any]], Sequence[Any]]


def _settings() -> tuple[Any, ...]:
    return tuple(probe() for probe in ambient.NUMERIC)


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
    #: The numbers that were read from tensors.
    answers: Sequence[Any]
    #: The arguments and results that are integers, though the graph has a carrier for each.
    carried_in: frozenset[int] = frozenset()
    carried_out: frozenset[int] = frozenset()
    #: If the graph has symbolic sizes, what they were in the recorded run.
    sizes: Sizes | None = None
    #: The answer of each of `ambient.NUMERIC` when it was made.
    settings: tuple[Any, ...] = field(default_factory=_settings)


def signature(args: Sequence[Any]) -> Hashable | None:
    """What a recording depends on, or None if one of the arguments allows no replay."""
    found: list[Hashable] = [_settings()]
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
    memory = Memory(tape)
    # One tensor may stand for two arguments now, as a gradient often does, and not next time.
    given = []
    for arg in args:
        is_tensor = isinstance(arg, Tensor)
        given.append(arg.detach() if is_tensor and memory.peek(arg) else arg)
        if is_tensor:
            memory.value_of(given[-1])
    arguments = tuple(memory.peek(x) if isinstance(x, Tensor) else None for x in given)
    operators = Operators(memory)
    with operators:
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
    return returned, Recording(graph, arguments, constants, results, offsets, tape.answers)


def _is_whole(value: Value, root: Value) -> bool:
    return value.root is root and value.type == root.type and not value.offset

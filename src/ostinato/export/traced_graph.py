"""One traced function: its graph, and how a call's arguments and results map onto that."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ostinato.export import structure
from ostinato.export.aliases import Aliases
from ostinato.export.conditions import Case, Situation, complaint, predicate_of
from ostinato.export.errors import TraceInputError
from ostinato.export.structure import Tree
from ostinato.ir.code import is_placed
from ostinato.ir.graph import Graph, Type, Value
from ostinato.ir.printer import show_dtype
from ostinato.ir.sizes import is_symbol, is_symbolic
from ostinato.ir.specialise import Unfit, bind
from ostinato.ir.wording import size_names, spelled_out

PHILOX_INPUTS = ("seed", "offset")


@dataclass(frozen=True, eq=False)
class TracedGraph:
    """A traced function's graph, with the structure of its arguments and its result.

    The graph's inputs are the tensors of the `arguments`, then those that `state` names. With
    `philox`, a seed and an offset come before them, and the new offset follows the outputs. A
    node's `grad` is False where the program itself turned gradients off. `exact` has the indices of
    the inputs whose layout the program looked at, so that no copy can replace them.
    """

    graph: Graph
    arguments: tuple[tuple[str, Tree], ...]
    result: Tree
    state: tuple[str, ...] = ()
    philox: bool = False
    exact: frozenset[int] = frozenset()
    #: The sizes of the example inputs.
    example: tuple[tuple[int, ...], ...] = ()
    #: The graph serves a call in which one of these holds. It was traced in the first.
    cases: tuple[Case, ...] = ((),)
    #: The indices of the arguments that are made to require grad before the graph runs.
    marked: tuple[int, ...] = ()

    @property
    def tied(self) -> list[tuple[int | str, ...]]:
        """The pairs of inputs that the trace assumes to be one tensor."""
        return [each.operands for each in self.cases[0] if each.question == "same" and each.answer]

    @functools.cached_property
    def input_names(self) -> list[str]:
        given = [path for name, tree in self.arguments for path in structure.paths(tree, name)]
        return [*(PHILOX_INPUTS if self.philox else ()), *given, *self.state]

    @functools.cached_property
    def size_names(self) -> dict[str, str]:
        return size_names((x.type for x in self.graph.inputs), self.input_names, self.graph.nodes)

    @functools.cached_property
    def places(self) -> list[tuple[list[str], list[str]]]:
        """`state` in runs that have one owner: the path of submodules to it, and the names."""
        runs = itertools.groupby((path.split(".") for path in self.state), lambda parts: parts[:-1])
        return [(owners, [parts[-1] for parts in run]) for owners, run in runs]

    @functools.cached_property
    def written(self) -> list[int]:
        """The indices of the inputs that the graph writes."""
        return self.graph.written_inputs()

    @functools.cached_property
    def returned(self) -> set[Value]:
        """The values in whose memory the outputs lie."""
        return {value.root for value in self.graph.outputs}

    @functools.cached_property
    def aliases(self) -> Aliases:
        return Aliases(self.graph)

    @functools.cached_property
    def placed(self) -> set[int]:
        """The indices of the inputs that an `as_strided` views from an explicit offset."""
        roots = {node.result.root for node in self.graph.nodes if is_placed(node)}
        return {at for at, value in enumerate(self.graph.inputs) if value in roots}

    @functools.cached_property
    def finds_sizes(self) -> bool:
        """Whether some sizes are known only once a node has run."""
        given = {size for value in self.graph.inputs for size in value.type.sizes}
        sizes = {s for n in self.graph.nodes for v in n.results if v for s in v.type.sizes}
        return any(is_symbol(size) for size in sizes - given)

    @functools.cached_property
    def returns_sizes(self) -> bool:
        parts = [part for _, part in structure.walk(self.result, "")]
        return any(isinstance(p, structure.Fixed) and is_symbolic(p.value) for p in parts)

    def gather(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        """Return the tensors among a call's arguments. Raise unless their structure fits."""
        if kwargs or len(args) != len(self.arguments):
            rest = [name for name, _ in self.arguments[len(args) :]]
            if len(args) > len(self.arguments) or set(rest) != set(kwargs):
                wanted = ", ".join(name for name, _ in self.arguments)
                named = f" and the keywords {list(kwargs)}" if kwargs else ""
                raise TraceInputError(
                    f"the trace takes ({wanted}), but got {len(args)} positional arguments{named}"
                )
            args = [*args, *(kwargs[name] for name in rest)]
        found: list[Tensor] = []
        for (name, tree), arg in zip(self.arguments, args):
            structure.gather(tree, arg, name, found)
        return found

    @functools.cached_property
    def serves(self) -> Callable[[Sequence[Tensor], Mapping[str, nn.Module]], bool]:
        """A function that says whether one of `cases` holds for a call's inputs and modules."""
        return predicate_of(self.cases)

    def refusal(self, situation: Situation) -> TraceInputError:
        """Return the error for a call that no case serves, from the case that comes closest."""
        closest = min(self.cases, key=lambda c: sum(x.found(situation) != x.answer for x in c))
        return TraceInputError(complaint(closest, situation, self.input_names))

    def bind(self, inputs: Sequence[Tensor]) -> dict[str, Any]:
        """Return each symbol's value. Raise `TraceInputError` unless types and sizes suit."""
        for name, value, tensor in zip(self.input_names, self.graph.inputs, inputs, strict=True):
            _require_kind(name, value.type, tensor)
        try:
            return bind(self.graph, inputs)
        except Unfit as unfit:
            raise TraceInputError(self.complaint(unfit)) from None

    def complaint(self, unfit: Unfit) -> str:
        """Return the message of `unfit`, with inputs and sizes called by their names."""
        reason, *where = str(unfit).split("\n")
        reason = self.spelled_out(reason)
        return "\n".join([f"the trace is not valid for these inputs: {reason}", *where])

    def spelled_out(self, text: str) -> str:
        """Return `text` with the inputs and their sizes called by their names."""
        return spelled_out(text, self.input_names, self.size_names)


def _require_kind(name: str, wanted: Type, tensor: Tensor) -> None:
    found = Type.of(tensor)
    if (found.dtype, found.device, found.opaque) != (wanted.dtype, wanted.device, wanted.opaque):
        raise TraceInputError(
            f"`{name}` is {_kind(found)}, but the trace assumes {_kind(wanted)}. "
            "Convert it, or trace again with such a tensor."
        )


def _kind(type_: Type) -> str:
    layout = "a sparse, nested or quantised" if type_.opaque else "a dense"
    return f"{layout} {show_dtype(type_.dtype)} tensor on {type_.device}"

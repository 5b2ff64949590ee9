"""Writes the recipe for a graph that is already known, as a trace's is, without running it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ostinato._torch import ambient
from ostinato.ir import recipe as r
from ostinato.ir.graph import Graph, Type
from ostinato.ir.sizes import is_symbolic
from ostinato.ir.specialise import Signature, Sizer, has_symbolic_sizes
from ostinato.record.recording import Recording
from ostinato.record.state.guards import Guards
from ostinato.record.state.settings import name_of
from ostinato.record.state.spelling import Spelling

_REQUIRES_GRAD: Any = Tensor.requires_grad
_MAX_KINDS = 256


def numeric_settings() -> tuple[Any, ...]:
    """Return the settings of torch that compiled kernels depend on."""
    return tuple(probe() for probe in ambient.NUMERIC)


class KnownGraph:
    """A graph that depends on nothing in Python but its inputs.

    Guards tell apart inputs that the graph does not, such as a tensor that requires grad and one
    that does not. So it may have several recordings, which share one executable.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.sizer = graph, None
        #: The settings that its kernels are compiled for.
        self.settings = numeric_settings()
        if has_symbolic_sizes(graph):
            types = tuple(value.type for value in graph.inputs)
            self.sizer = Sizer(Signature(types, graph.assumptions))
        self._recordings: dict[tuple[Any, ...], Recording] = {}

    def recording(self, args: Sequence[Any], make: Callable[[], Recording]) -> Recording:
        """Return the recording for arguments of these kinds, which `make` writes the first time."""
        tensors = (arg for arg in args if isinstance(arg, Tensor))
        kinds = tuple((type(x), x.requires_grad, x.is_inference()) for x in tensors)
        if len(self._recordings) > _MAX_KINDS:
            self._recordings.clear()
        return self._recordings.get(kinds) or self._recordings.setdefault(kinds, make())


class RecipeWriter(Guards):
    """Builds one recording of a `KnownGraph`: its guards first, then its effects."""

    def __init__(self, known: KnownGraph, spelling: Spelling | None = None) -> None:
        super().__init__()
        self._known, self._spelling = known, spelling or Spelling()
        self._inputs: tuple[r.Slot, ...] = ()
        self._after: list[Any] = []
        #: The slots that hold the graph's outputs once it has run.
        self.outputs = tuple(self.new_slot() for _ in known.graph.outputs)

    def items(self, of: r.Slot, labels: Sequence[str]) -> list[r.Slot]:
        """Load the items of a list or a tuple, which must have one for each label."""
        slots = [self.new_slot() for _ in labels]
        self.labels.update(zip(slots, labels))
        self.steps.append(r.Items(tuple(slots), of))
        return slots

    def guard_inputs(self, slots: Sequence[r.Slot], tensors: Sequence[Tensor]) -> None:
        """Guard the graph's inputs, which lie in `slots`, as being of the kinds of `tensors`."""
        known, dense = self._known, []
        for slot, value, tensor in zip(slots, known.graph.inputs, tensors, strict=True):
            if value.type.opaque:
                self.steps.append(r.TypeIs(slot, type(tensor)))
                self.require(f"the type of {self.labels[slot]}", Type.of, value.type, slot)
                label = f"{self.labels[slot]}.requires_grad"
                self.require(label, _REQUIRES_GRAD.__get__, tensor.requires_grad, slot)
            else:
                symbolic = any(map(is_symbolic, (*value.type.sizes, *value.type.strides)))
                kinds = tensor.requires_grad, tensor.is_inference(), symbolic
                self.steps.append(r.TensorIs(slot, type(tensor), value.type, *kinds))
                dense.append(slot)
        for probe, answer in zip(ambient.NUMERIC, known.settings):
            self.require(name_of(probe), probe, answer)
        self._inputs = tuple(slots)
        if sizer := known.sizer:
            sizer.example = sizer.example or sizer(*tensors)
            self._inputs += (self.apply("an input", sizer, *slots),)
        if written := tuple(slots[at] for at in known.graph.written_inputs()):
            self.steps.append(r.Apart(written, tuple(s for s in dense if s not in written)))

    def then(self, make: Callable[[r.Slot], r.Step]) -> r.Slot:
        """Add a step that follows the graph, and return the slot that it fills."""
        self._after.append(make(out := self.new_slot()))
        return out

    def finish(self, result: r.Slot) -> Recording:
        before, after = tuple(self.steps), tuple(self._after)
        recipe = r.Recipe(self.count, before, self._inputs, self.outputs, after, result)
        return Recording(
            self._known.graph, recipe, self.labels, sizer=self._known.sizer, spelling=self._spelling
        )

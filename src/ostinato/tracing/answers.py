"""Turns the questions that a program asked about any tensor into conditions on its inputs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ostinato._torch.recording import is_transformed
from ostinato.diagnostics import Source
from ostinato.export.conditions import QUESTIONS, Case, Condition, Situation
from ostinato.ir import prims
from ostinato.ir.graph import Node, Value
from ostinato.record.aliases import Memory
from ostinato.tracing.gradients import Gradients
from ostinato.tracing.notes import Asked, storage_key

#: The program ran on twins of its arguments, of which these are false whatever the example.
_FALSE_OF_TWINS = (
    "attribute",
    "is_parameter",
    "is_inference",
    "is_conj",
    "storage_offset",
    "hooked",
)


class Answers:
    """Finds the conditions of a real run, whose arguments were twins of those `given`."""

    def __init__(self, memory: Memory, gradients: Gradients, given: Sequence[Tensor]) -> None:
        self._memory, self._gradients, self._notes = memory, gradients, gradients.notes
        self._given = given
        for asked in self._notes.asked.values():
            for each in (operand for operand in asked.operands if isinstance(operand, Tensor)):
                if not (is_transformed(each) or gradients.has_made(each)):
                    memory.value_of(each)  # It becomes an input, if no operator has used it.
        self._places = {id(tensor): at for at, tensor in enumerate(memory.inputs.values())}
        self._sources = _sources(list(memory.inputs), memory.tape.nodes)
        #: The indices of the arguments whose layout shows in what Python saw.
        self.exact: set[int] = set()

    def case(self, tied: Sequence[tuple[int, int]], readers: Mapping[str, nn.Module]) -> Case:
        """Return the conditions of the run. `readers` names each module whose mode it read."""
        nodes, inputs = self._memory.tape.nodes, list(self._memory.inputs.values())
        questions = [each for asked in self._notes.asked.values() for each in self._asked(asked)]
        questions += [Asked("autocast", (kind,), None) for kind in _device_types(nodes)]
        questions += [Asked("default_dtype", (), None)] * any(map(_takes_default_dtype, nodes))
        situation = Situation([*self._given, *inputs[len(self._given) :]], {})
        found = [Condition("same", pair, True) for pair in tied]
        for question, operands, source in questions:
            is_twin = question in _FALSE_OF_TWINS and operands[0] < len(self._given)
            is_false = is_twin or question in ("same", "feeds")
            answer = not is_false and QUESTIONS[question].answer(situation, *operands)
            answer = int(answer) if question == "storage_offset" else answer
            found.append(Condition(question, operands, answer, source))
        for name, module in readers.items():
            found.append(Condition("training", (name,), *self._notes.modes[module]))
        return tuple(dict.fromkeys(found))

    def varies(self, tensor: Tensor) -> bool:
        """Whether the graph reads `tensor`, or computes it from an argument or a draw."""
        value = self._memory.peek(tensor)
        if value is None or id(tensor) in self._places:
            return value is not None
        return bool(self._sources.get(value.root, 0) % (2 << len(self._given)))

    def _asked(self, asked: Asked) -> Iterator[Asked]:
        """Yield the questions about inputs and settings whose answers settle `asked`."""
        question, operands, source = asked
        tensors = [each for each in operands if isinstance(each, Tensor)]
        if any(map(is_transformed, tensors)):
            return
        places = [self._places.get(id(tensor)) for tensor in tensors]
        if question == "same":  # `contiguous` and its kin give back the same tensor, or another.
            shared = [storage_key(tensor) in self._notes.maybe_shared for tensor in tensors]
            self.exact.update(at for at, may in zip(places, shared) if may and at is not None)
        if question == "layout":
            self.exact.update(at for at in self._inputs_of(tensors[0]) if at < len(self._given))
        elif None not in places:
            if len(set(places)) == len(places):
                yield Asked(question, (*places, *operands[len(places) :]), source)
            is_written = any(self._memory.value_of(t).root in self._memory.written for t in tensors)
            if is_written and question in ("requires_grad", "is_leaf"):
                yield from self._history(tensors[0], source)
        elif question in ("requires_grad", "is_leaf"):
            yield from self._history(tensors[0], source)
        elif question == "is_inference":
            yield Asked("inference", (), source)
        elif question in ("is_conj", "storage_offset"):
            value = self._memory.peek(tensors[0])
            if value is not None and (viewed := self._memory.inputs.get(value.root)) is not None:
                yield Asked(question, (self._places[id(viewed)],), source)

    def _history(self, tensor: Tensor, source: Source | None) -> Iterator[Asked]:
        """Yield the questions that settle whether a computed tensor has a history."""
        yield Asked("grad", (), source)
        value, inputs = self._memory.peek(tensor), list(self._memory.inputs.values())
        is_view = value is not None and value.root in self._memory.inputs
        if self._gradients.may_track or is_view:
            for at in self._inputs_of(tensor):
                if inputs[at].is_floating_point() or inputs[at].is_complex():
                    yield Asked("requires_grad", (at,), source)

    def _inputs_of(self, tensor: Tensor) -> list[int]:
        value = self._memory.peek(tensor)
        bits = self._sources.get(value.root, 0) if value else 0
        return [at for at in range(len(self._places)) if bits & 2 << at]


def _sources(inputs: Sequence[Value], nodes: Sequence[Node]) -> dict[Value, int]:
    """Return for each root a bit for a draw, then one for each input, that reaches its memory."""
    found = {value: 2 << at for at, value in enumerate(inputs)}
    for node in nodes:
        bits = int(node.draws)
        for value in node.operands:
            bits |= found.get(value.root, 0)
        made = (value for value in node.results if value and not value.base)
        for value in (*made, *node.writes):
            found[value.root] = found.get(value.root, 0) | bits
    return found


def _device_types(nodes: Sequence[Node]) -> list[str]:
    kinds = {value.type.device.type for node in nodes for value in node.results if value}
    return sorted(filter(torch.amp.is_autocast_available, kinds))


def _takes_default_dtype(node: Node) -> bool:
    """Return whether `node` makes floats out of no floats, and is not told which kind."""
    if isinstance(node.op, prims.Prim) or node.kwargs.get("dtype") is not None:
        return False

    def has_floats(values: Any) -> bool:
        types = (value.type for value in values if value and not value.type.number)
        return any(each.dtype.is_floating_point or each.dtype.is_complex for each in types)

    return has_floats(node.results) and not has_floats(node.operands)

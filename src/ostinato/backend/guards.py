"""The guards under which a recording answers a call that has one list of arguments."""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ostinato._torch import ambient
from ostinato.backend.recording import Recording
from ostinato.backend.sizes import carrier
from ostinato.ir import recipe as r
from ostinato.ir.graph import Value
from ostinato.ir.sizer import Sizer
from ostinato.ir.sizes import is_symbolic
from ostinato.ir.specialise import Signature

#: With other answers than these, something has to see each operator.
WATCHERS = {
    probe: ambient.QUIET[probe][0] for probe in (ambient.dispatch_mode_count, ambient.forward_level)
}


def recipe_for(recording: Recording, args: Sequence[Any]) -> r.Recipe:
    """For arguments of the kinds of `args`. A general graph's program gets the `Sizes` first."""
    new = itertools.count(r.KWARGS + 1).__next__
    graph, whole, slots = recording.graph, new(), [new() for _ in args]
    before: list[r.Step] = [r.Items((whole,), r.ARGS), r.Items(tuple(slots), whole)]

    def applied(function: Any, *operands: r.Slot) -> r.Slot:
        before.append(r.Apply(out := new(), function, operands))
        return out

    for probe, answer in (*WATCHERS.items(), *zip(ambient.NUMERIC, recording.settings)):
        before.append(r.Equals(applied(probe), answer))
    tensors: dict[Value, tuple[r.Slot, Tensor]] = {}
    slot_of: dict[Value, r.Slot] = {}
    for at, (slot, arg, value) in enumerate(zip(slots, args, recording.arguments)):
        if value is None:
            before.append(r.Equals(slot, arg))
        elif at in recording.carried_in:
            before.append(r.TypeIs(slot, int) if recording.sizes else r.Equals(slot, arg))
            tensors[value] = applied(carrier, slot), carrier(1)
        else:
            tensors[value] = slot, arg
    for value, tensor in recording.constants.items():
        before.append(r.Known(slot := new(), tensor))
        tensors[value] = slot, tensor
    for value, (slot, x) in tensors.items():
        slot_of[value] = slot
        symbolic = any(map(is_symbolic, (*value.type.sizes, *value.type.strides)))
        kinds = x.requires_grad, x.is_inference(), symbolic
        before.append(r.TensorIs(slot, type(x), value.type, *kinds))
    for value, offset in recording.offsets.items():
        before.append(r.Equals(applied(Tensor.storage_offset, slot_of[value]), offset))
    inputs = tuple(slot_of[value] for value in graph.inputs)
    if recording.sizes:
        types = tuple(value.type for value in graph.inputs)
        inputs = applied(Sizer(Signature(types, graph.assumptions)), *inputs), *inputs
    roots = {value.root for node in graph.nodes for value in node.writes}
    if written := tuple(slot for value, slot in slot_of.items() if value in roots):
        read = tuple(slot for value, slot in slot_of.items() if value not in roots)
        before.append(r.Apart(written, read))

    outputs = tuple(slot_of.setdefault(value, new()) for value in graph.outputs)
    after: list[r.Known | r.Apply | r.Pack] = []
    items = []
    for at, result in enumerate(recording.results):
        if type(result) is not Value:
            after.append(r.Known(new(), result))
        elif at in recording.carried_out:
            after.append(r.Apply(new(), Tensor.numel, (slot_of[result],)))
        else:
            items.append(slot_of[result])
            continue
        items.append(after[-1].out)
    after.append(r.Pack(new(), list, tuple(items)))
    return r.Recipe(new(), tuple(before), inputs, outputs, tuple(after), after[-1].out)

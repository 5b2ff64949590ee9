"""A recording's guards, in words."""

from collections.abc import Iterator

from ostinato.ir import recipe as r
from ostinato.ir.printer import show_type
from ostinato.record.recording import Recording
from ostinato.replay.misses import show_value


def describe_guards(recording: Recording) -> Iterator[str]:
    def label(slot: r.Slot) -> str:
        return recording.labels.get(slot, "an object")

    for step in recording.recipe.before:
        match step:
            case r.Is():
                yield f"{label(step.of)} is {show_value(step.value)}"
            case r.Equals():
                yield f"{label(step.of)} == {show_value(step.value)}"
            case r.TypeIs():
                yield f"{label(step.of)} is a {step.kind.__name__}"
            case r.Same():
                yield f"{label(step.of)} is {label(step.other)}"
            case r.TensorIs():
                grad = " that requires grad" * step.requires_grad
                yield f"{label(step.of)} is a {step.kind.__name__} {show_type(step.type)}{grad}"
            case r.Distinct():
                yield f"{len(step.slots)} objects are distinct"
            case r.Apart():
                yield f"the {len(step.written)} tensors that it writes overlap no other input"

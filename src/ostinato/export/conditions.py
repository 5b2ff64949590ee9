"""What a trace assumes of a call besides its sizes: modes, identities and gradient relations.

A condition is a question about the call, with the answer that it had when the trace was made.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ostinato._torch import ambient
from ostinato._torch.recording import default_devices
from ostinato._torch.tracing import BACKEND_FLAGS, has_tensor_hooks
from ostinato.diagnostics import Source
from ostinato.interrupts import reraise_interrupt

Answer = bool | int | str
_OFF = "off"


class Situation(NamedTuple):
    """The inputs of one call, and by name the modules whose mode may matter to the call."""

    inputs: Sequence[Tensor]
    modules: Mapping[str, nn.Module]


class Question(NamedTuple):
    """A property of a call. `operands` has `i` for each input's index, and `s` for each string."""

    operands: str
    text: str
    answer: Callable[..., Answer]
    advice: str = "Call it as it was traced, or trace again for such a call."


@dataclass(frozen=True)
class Condition:
    """The answer that a question must have, and the line that asked it, if Python did."""

    question: str
    operands: tuple[int | str, ...]
    answer: Answer
    source: Source | None = field(default=None, compare=False)

    def found(self, situation: Situation) -> Answer:
        return QUESTIONS[self.question].answer(situation, *self.operands)

    def show(self, names: Sequence[str]) -> str:
        """Return the condition as Python would say it, with `names` for the inputs."""
        words = [names[each] if isinstance(each, int) else each for each in self.operands]
        text = QUESTIONS[self.question].text.format(*words).removeprefix(".")
        return f"{text} is {self.answer}"


#: Conditions that together let a traced graph serve a call.
Case = tuple[Condition, ...]


def predicate_of(
    cases: Sequence[Case],
) -> Callable[[Sequence[Tensor], Mapping[str, nn.Module]], bool]:
    """Return a function of a call's inputs and modules that says whether one of `cases` holds.

    The function runs at every call, so it has a fast path for the conditions that most traces have.
    """
    prepared = []
    for case in cases:
        modes = [(str(c.operands[0]), c.answer) for c in case if c.question == "training"]
        others = [c for c in case if c.question != "training"]
        prepared.append((modes, others, [c for c in others if c.answer != _OFF]))

    def holds(inputs: Sequence[Tensor], modules: Mapping[str, nn.Module]) -> bool:
        for modes, with_autocast, without in prepared:
            for name, mode in modes:
                if modules[name].training != mode:
                    break
            else:
                others = with_autocast if ambient.any_autocast() else without
                if not others or _all_hold(others, Situation(inputs, modules)):
                    return True
        return False

    return holds


def _all_hold(conditions: Sequence[Condition], situation: Situation) -> bool:
    return all(each.found(situation) == each.answer for each in conditions)


def complaint(case: Case, situation: Situation, names: Sequence[str]) -> str:
    """Return the message for the first condition of `case` that does not hold."""
    broken = next(each for each in case if each.found(situation) != each.answer)
    lines = [
        f"the trace is not valid for this call: it assumes that {broken.show(names)}, "
        f"but that is {broken.found(situation)}"
    ]
    lines += [f"  {broken.source}"] if broken.source else []
    return "\n".join([*lines, QUESTIONS[broken.question].advice])


def is_about(condition: Condition, modules: Container[str]) -> bool:
    """Return whether a condition is about the mode of one of these modules."""
    return condition.question == "training" and condition.operands[0] in modules


def has_autocast(device: str) -> bool:
    """Return whether `device` names a device that has an autocast."""
    try:
        return torch.amp.is_autocast_available(torch.device(device).type)
    except (RuntimeError, ValueError) as error:
        reraise_interrupt(error)
        return False


def _autocast(_: Situation, device: str) -> str:
    return str(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else _OFF


def _default_device(_: Situation) -> str:
    devices = [*filter(None, default_devices())] if ambient.function_mode_count() else []
    return str(devices[-1]) if devices else "cpu"


def _feeds_another(situation: Situation, at: int) -> bool:
    """Return whether a gradient of another input would reach input `at`."""
    target, others = situation.inputs[at], [*situation.inputs[:at], *situation.inputs[at + 1 :]]
    if any(other is target for other in others):
        return True
    pending: list[Any] = [(other.grad_fn, other.output_nr) for other in others if other.grad_fn]
    if not pending or not target.requires_grad:
        return False
    edge, seen = (target.grad_fn, target.output_nr), set()
    while pending:
        node, number = pending.pop()
        if node is not None and (node, number) not in seen:
            if (node, number) == edge or leaf_of(node) is target:
                return True
            seen.add((node, number))
            pending += node.next_functions
    return False


def leaf_of(node: Any) -> Tensor | None:
    """Return the tensor whose gradient this node of autograd accumulates, if there is one."""
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def _setting(text: str, getter: Callable[[], Any]) -> Question:
    return Question("", text, lambda _: getter())


QUESTIONS: dict[str, Question] = {
    "training": Question(
        "s",
        "{}.training",
        lambda call, name: bool(call.modules[name].training),
        "Trace the model once in each mode.",
    ),
    "autocast": Question(
        "s",
        "autocast on {}",
        _autocast,
        "Trace and call it under the same autocast, or enter autocast inside the traced function.",
    ),
    "grad": _setting("torch.is_grad_enabled()", torch.is_grad_enabled),
    "inference": _setting("torch.is_inference_mode_enabled()", torch.is_inference_mode_enabled),
    "anomaly": _setting("torch.is_anomaly_enabled()", torch.is_anomaly_enabled),
    "threads": _setting("torch.get_num_threads()", torch.get_num_threads),
    "deterministic": _setting("the use of deterministic algorithms", ambient.is_deterministic),
    "precision": _setting("the precision of float32 products", torch.get_float32_matmul_precision),
    "backend": Question("s", "the setting {}", lambda _, name: bool(BACKEND_FLAGS[name]())),
    "default_dtype": Question("", "the default dtype", lambda _: str(torch.get_default_dtype())),
    "default_device": Question("", "the default device", _default_device),
    "requires_grad": Question("i", "{}.requires_grad", lambda c, at: c.inputs[at].requires_grad),
    "is_leaf": Question("i", "{}.is_leaf", lambda c, at: c.inputs[at].is_leaf),
    "is_inference": Question("i", "{}.is_inference()", lambda c, at: c.inputs[at].is_inference()),
    "is_conj": Question("i", "{}.is_conj()", lambda c, at: c.inputs[at].is_conj()),
    "storage_offset": Question(
        "i", "{}.storage_offset()", lambda c, at: c.inputs[at].storage_offset()
    ),
    "is_parameter": Question(
        "i", "isinstance({}, nn.Parameter)", lambda c, at: isinstance(c.inputs[at], nn.Parameter)
    ),
    "attribute": Question(
        "is", "hasattr({}, {!r})", lambda c, at, name: name in vars(c.inputs[at])
    ),
    "same": Question("ii", "({} is {})", lambda c, one, other: c.inputs[one] is c.inputs[other]),
    "feeds": Question(
        "i",
        "(another input is {0}, or is computed from {0})",
        _feeds_another,
        "The gradient that it takes would miss that path. Compute that input inside the function.",
    ),
    "hooked": Question("i", "({} has a hook)", lambda c, at: has_tensor_hooks(c.inputs[at])),
}

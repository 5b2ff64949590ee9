"""Says in words which guard a call missed, and why recordings do not agree."""

import enum
import inspect
import re
import reprlib
from dataclasses import dataclass, replace
from typing import Any

import torch

from ostinato.diagnostics import Refusal, Source
from ostinato.ir import evaluator, prims
from ostinato.ir import recipe as r
from ostinato.ir.diff import first_different_nodes, step_key
from ostinato.ir.graph import Node, Type
from ostinato.ir.printer import Printer, show_type
from ostinato.ir.specialise import Sizer, Unfit
from ostinato.ir.wording import first_input, named, spelled_out
from ostinato.record.recording import Recording, constant_key
from ostinato.record.sizes.probes import Prober
from ostinato.record.state.code_profile import CodeProfile
from ostinato.record.state.kinds import Kind, Sealed, kind_of

_ARRAY_BYTES = re.compile(r"\(\)\[3\]$")  # the last of what `kinds` probes of an array
_PRINTABLE_BITS = 2048  # Python may refuse to print a longer int.
_KEEP_IN_TENSORS = (
    "Keep such values in tensors: torch.where can replace a branch, and a mask an index."
)
_FEW_VALUES = (
    "Round it to a few values outside the function, or use it only as an operand of tensors, "
    "as in `x * n` or `torch.rand_like(x) < n`."
)


@dataclass(frozen=True)
class Miss:
    """The first guard that a call fails: the path of what it tests, and how that has changed."""

    path: str
    change: str
    #: The change with none of its values, if it has any.
    kind: str = ""
    #: How many steps passed first: the recording that gets furthest is the closest.
    progress: int = 0
    #: The route to what the guard tests.
    route: str = ""

    @property
    def reason(self) -> str:
        """What it has in common with other misses of this guard."""
        return f"{self.path} {self.kind or self.change}"

    def __str__(self) -> str:
        return f"{self.path} {self.change}"


def find_miss(recording: Recording, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Miss | None:
    """Return the first guard of the recording that this call fails, if any."""
    recipe = recording.recipe
    slots = evaluator.start(recipe, args, kwargs)
    step = evaluator.first_miss(recipe.before, slots)
    if step is None:
        return None
    progress = next(at for at, other in enumerate(recipe.before) if other is step)
    route = recording.labels.get(getattr(step, "of", -1), "")
    return replace(_describe(step, slots, recording), progress=progress, route=route)


def _describe(step: r.Step, slots: list[Any], recording: Recording) -> Miss:
    path_of = recording.path
    match step:
        case r.Apply(function=Sizer()):
            blamed, why = _objection(step, slots, recording)
            return Miss(blamed or "an input", f"has other sizes: {why}", "has other sizes")
        case r.Apply(function=Prober()):
            _, why = _objection(step, slots, recording)
            return Miss(path_of(step.out), f"is now unsuitable: {why}", "is now unsuitable")
        case r.Apply():
            return Miss(path_of(step.out), "can no longer be read")
        case r.Distinct():
            seen: dict[int, r.Slot] = {}
            other = next(s for s in step.slots if seen.setdefault(id(slots[s]), s) != s)
            first = path_of(seen[id(slots[other])])
            return Miss(path_of(other), f"is now the same object as {first}")
        case r.Apart():
            change = "or another tensor that it writes now overlaps an input"
            return Miss(path_of(step.written[0]), change)
        case r.Same():
            path, other_path = recording.paths_of_one(step.of, step.other)
            return Miss(path, f"is no longer the same object as {other_path}")
    assert not isinstance(step, r.Known | r.Pack)
    path, found = path_of(step.of), slots[step.of]
    match step:
        case r.Is() | r.Equals():
            before, now = show_value(step.value), show_value(found)
            change = f"was {before}, is now {'another' if now == before else now}"
            return Miss(path, change, "has another value")
        case r.TypeIs():
            change = f"was of type {step.kind.__name__}, is now {show_value(found)}"
            return Miss(path, change, "has another type")
        case r.TensorIs():
            change = f"was {show_required(step, recording)}, is now {show_value(found)}"
            return Miss(path, change, _tensor_change(step, found))
        case r.Fields():
            present = dict.keys(found) & step.watched
            new, lost = sorted(present - set(step.keys)), sorted(set(step.keys) - present)
            change = f"now has {new[0]!r}" if new else f"no longer has {lost[0]!r}"
            return Miss(path, change, "has other keys")
        case r.Entries():
            return _length_miss(step.of, path, "entries", len(step.keys), dict.__len__(found))
        case r.Items():
            return _length_miss(step.of, path, "items", len(step.outs), len(evaluator.items(found)))
    return Miss(path, "has changed")


def _objection(step: r.Apply, slots: list[Any], recording: Recording) -> tuple[str | None, str]:
    """Return the input that a sizer or a prober objects to, if it names one, and its reason."""
    try:
        step.function(*(slots[slot] for slot in step.args))
    except Unfit as unfit:
        reason, *where = str(unfit).split("\n  ")
        names = recording.sized_inputs, recording.size_names
        return first_input(reason, *names), ", at ".join([spelled_out(reason, *names), *where])
    except prims.Exit as exit_:
        return None, str(exit_).replace("\n  ", ", at ")
    return None, ""


def _length_miss(slot: r.Slot, path: str, parts: str, before: int, now: int) -> Miss:
    if slot in (r.ARGS, r.KWARGS):
        return Miss(path, f"was {before}, is now {now}", "has changed")
    return Miss(path, f"had {before} {parts}, now has {now}", "has another length")


def _tensor_change(step: r.TensorIs, found: Any) -> str:
    """Return the first way in which an object is not the tensor that a guard requires."""
    is_of_its_kind = type(found) is step.kind
    if not is_of_its_kind or not evaluator.is_plain(found):
        return "has another type"
    before, now = step.type, Type.of(found)
    has_sizes = len(now.sizes) == len(before.sizes) if step.symbolic else now.sizes == before.sizes
    same = {
        "has another dtype": now.dtype == before.dtype,
        "is on another device": now.device == before.device,
        "has other sizes": has_sizes,
        "differs in requires_grad": found.requires_grad == step.requires_grad,
        "differs in is_inference()": found.is_inference() == step.inference,
    }
    return next((change for change, holds in same.items() if not holds), "has other strides")


def show_required(step: r.TensorIs, recording: Recording) -> str:
    """Describe the tensor that a guard requires."""
    return _tensor(step.kind, show_sizes(step, recording), step.requires_grad, step.inference)


def show_sizes(step: r.TensorIs, recording: Recording) -> str:
    """Return the type that a guard requires, with a `*` for each size of its own that may vary."""
    if not step.symbolic:
        return show_type(step.type)
    own = re.escape(recording.path(step.of))
    shown = named(show_type(step.type), recording.size_names)
    return re.sub(rf"(?<=[ \[]){own}\.shape\[\d+\](?=[,\]])(?![^{{]*}})", "*", shown)


def _tensor(kind: type, type_: str, requires_grad: bool, inference: bool) -> str:
    flags = " that requires grad" * requires_grad + " made in inference mode" * inference
    return f"a {kind.__name__} {type_}{flags}"


def show_value(thing: Any) -> str:
    """Describe an object in a few words, without running any of the user's code."""
    kind = kind_of(thing)
    if type(thing) in (torch.Tensor, torch.nn.Parameter):
        return _tensor(
            type(thing), show_type(Type.of(thing)), thing.requires_grad, thing.is_inference()
        )
    if type(thing) is int and thing.bit_length() > _PRINTABLE_BITS:
        return f"an int of {thing.bit_length():,} bits"
    if issubclass(type(thing), enum.Enum) and (name := inspect.getattr_static(thing, "_name_", "")):
        return f"{type(thing).__name__}.{name}"
    if kind is Kind.ATOM or thing is r.ABSENT:
        return reprlib.repr(thing)
    if kind in (Kind.FUNCTION, Kind.CLASS) or type(thing) is type(len):
        return str(thing.__name__)
    return str(thing) if issubclass(type(thing), Sealed) else f"a {type(thing).__name__}"


def unsettled(
    old: Recording, new: Recording, miss: Miss | None, code_profile: CodeProfile
) -> Refusal:
    """Return why two recordings differ. `miss` is how the new call missed the old guards."""
    if miss and miss.route in old.pins:
        reason = f"this line needs the exact value of a number that keeps changing ({miss})"
        return Refusal(reason, old.pins[miss.route], _FEW_VALUES)
    if miss and _ARRAY_BYTES.search(miss.path):
        path = _ARRAY_BYTES.sub("", miss.path)
        return Refusal(
            f"the NumPy array {path} holds other values at every call",
            code_profile.line_naming(path),
            "Turn it into a tensor outside the function.",
        )
    if miss:
        return Refusal(
            f"what it reads differs at every call ({miss})",
            code_profile.line_naming(miss.path),
            "Keep sizes and structure fixed, and pass what changes as a tensor.",
        )
    if nodes := first_different_nodes(old.graph, new.graph):
        source = next((node.source for node in reversed(nodes) if node), None)
        before, now = (_operator(node) for node in nodes)
        reason = f"its operators depend on values that keep changing ({before}, then {now})"
        if all(node and node.op is prims.eq for node in nodes):
            reason = "this line needs the exact value of a number that keeps changing"
        return Refusal(reason, source, _KEEP_IN_TENSORS)
    for steps in zip(old.recipe.after, new.recipe.after):
        if len({step_key(step, constant_key) for step in steps}) > 1 and isinstance(
            steps[1], r.Known
        ):
            return Refusal(
                f"it returns or stores something new at every call ({show_value(steps[1].value)})",
                advice="Make that outside the function.",
            )
    return Refusal("what it returns or stores differs at every call")


def forking(source: Source | None) -> Refusal:
    """Return the refusal for a function whose check at `source` keeps coming out another way."""
    reason = "what it does depends on values that keep changing, so its replays would keep exiting"
    return Refusal(reason, source, f"{_KEEP_IN_TENSORS} Or wrap the code on each side of the line.")


def costly_guards(miss: Miss | None) -> Refusal:
    """Return the refusal for a function whose entries take longer to miss than they save."""
    reason = "its calls keep failing guards that take longer to test than its replays save"
    advice = "Pass it only what it needs, and what changes as a tensor."
    return Refusal(f"{reason} ({miss})" if miss else reason, advice=advice)


def over_budget(last_miss: str | None) -> Refusal:
    """Return the refusal for a function that has spent its allowance on calls of many kinds."""
    reason = "it has needed more recordings than its replays have repaid so far"
    advice = "Pad inputs to a few sizes, and pass what changes as a tensor."
    return Refusal(f"{reason} ({last_miss})" if last_miss else reason, advice=advice)


def _operator(node: Node | None) -> str:
    if node is None:
        return "nothing"
    text = Printer().node(node)
    return text if len(text) < 100 else text[:97] + "..."

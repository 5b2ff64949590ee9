"""Labels a recording by the arguments that its guards require."""

import re
from collections.abc import Iterator

from ostinato.ir import recipe as r
from ostinato.record.recording import Recording
from ostinato.record.state.spelling import SUBSCRIPT
from ostinato.replay.misses import show_sizes, show_value

NO_ARGUMENTS = "no arguments"
_LISTED = 6
#: The route to an argument or a region's variable, and then to an element of that.
_GIVEN = re.compile(rf"(?:kw)?args{SUBSCRIPT}(?:\.<\w+>)?(?:{SUBSCRIPT})*")
_CONTAINERS = (tuple, list, dict)


def arguments(recording: Recording) -> str:
    """Return the label, such as `model: Net, x: f32[8, 4], causal=True`. Tensors are kept first."""
    given = dict(_given(recording))
    kept = set(sorted(given, key=given.__getitem__)[:_LISTED])
    more = [f"and {len(given) - _LISTED:,} more"] * (len(given) > _LISTED)
    return ", ".join([text for text in given if text in kept] + more) or NO_ARGUMENTS


def _given(recording: Recording) -> Iterator[tuple[str, int]]:
    """Yield the text for each argument in order, with a rank that is least for a tensor."""
    labels, found = recording.labels, {}
    for step in recording.recipe.before:
        if isinstance(step, r.TensorIs | r.TypeIs | r.Is | r.Equals | r.Same):
            if _GIVEN.fullmatch(route := labels.get(step.of, "")):
                found[route] = step  # A number's type comes before the value that is pinned.
    firsts = list(dict.fromkeys(route.partition("]")[0] for route in found))
    firsts.sort(key=lambda first: first.startswith("kw"))
    order = {first: at for at, first in enumerate(firsts)}
    for route, step in sorted(found.items(), key=lambda item: order[item[0].partition("]")[0]]):
        path = recording.spelling(route, renames=False)
        if not path.startswith(("<", "self.")) and (text := _required(step, recording)):
            yield path + text, (type(step) is not r.TensorIs) + path.endswith("]")


def _required(step: r.Step, recording: Recording) -> str:
    """Return what follows an argument's path."""
    match step:
        case r.TensorIs():
            return f": {show_sizes(step, recording)}"
        case r.TypeIs() if step.kind not in _CONTAINERS:
            return f": {step.kind.__name__}"
        case r.Is() | r.Equals() if step.value is not r.ABSENT:
            return f"={show_value(step.value)}"
        case r.Same():
            return f"={recording.paths_of_one(step.of, step.other)[1]}"
    return ""

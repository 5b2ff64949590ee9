"""The text of `explain()`: what was recorded, how much is native, and why calls were eager."""

import collections
import os
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from ostinato.diagnostics import Refusal
from ostinato.export.files import write_whole
from ostinato.ir import prims
from ostinato.ir import recipe as r
from ostinato.ir.printer import show_type
from ostinato.plan.steps import Call
from ostinato.replay.cache import Cache
from ostinato.report.overview import Condition, Listed, recordings, verdict
from ostinato.report.redaction import Redactor
from ostinato.report.region_text import describe
from ostinato.report.regions import as_data
from ostinato.report.summary import refusals, split_of
from ostinato.report.table import count
from ostinato.runtime.executable import Executable

_LISTED = 8


class Explanation(str):
    """The text of `explain()`, which can also make a page of the wrapper as it is by then."""

    _cache: Cache
    _as_cached: Callable[..., Any]
    _calls: Sequence[Any]

    def html(self) -> str:
        """Return a self-contained page of source, graph, kernels, memory, guards and misses."""
        from ostinato.report.page import page

        return page(self._cache, self._as_cached, self._calls)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        write_whole(path, [self.html().encode()])

    def _repr_html_(self) -> str:
        from ostinato.report.page import framed

        return framed(self.html())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Print the text redacted, since a notebook saves it beside the page."""
        printer.text("\n".join(map(Redactor((), ()).message, self.split("\n"))))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Copy and pickle as the text alone."""
        return str, (str(self),)


def explain(cache: Cache, as_cached: Callable[..., Any], calls: Sequence[Any]) -> Explanation:
    """Return the explanation. Its page times `calls`, each a pair of `args` and `kwargs`.

    `as_cached` turns such a pair into the arguments that the cache is given.
    """
    explanation = Explanation(_text(cache))
    explanation._cache, explanation._as_cached, explanation._calls = cache, as_cached, calls
    return explanation


def _text(cache: Cache) -> str:
    stats, listed = cache.stats, recordings(cache)
    replays, eager = cache.replays, stats.eager_calls
    lines = [
        verdict(cache),
        f"{count(replays + stats.recordings + eager, 'call')}: {replays:,} replayed, "
        f"{stats.recordings:,} recorded, {eager:,} eager.",
    ]
    costs = [f"Recording took {stats.seconds.recording:.2f} s."] * bool(stats.recordings)
    if stats.programs:
        made = {"compile": stats.compiles, "cache hit": stats.cache_hits}
        counts = " and ".join(count(number, what) for what, number in made.items() if number)
        costs.append(f"{counts} took {stats.seconds.compiling:.2f} s.")
    lines += [" ".join(costs)] * bool(costs)
    if stats.adopted:
        lines.append(f"{count(stats.adopted, 'recording')} came from another wrapper of this code.")
    shown = sorted(listed, key=lambda each: -each.uses)[:_LISTED]
    for each in sorted(shown, key=lambda each: each.number):
        heading = f"Recording {each.number} ({each.label}): {count(each.uses, 'use')}."
        lines += ["", heading, *_indented(_recording(each))]
    if more := len(listed) - len(shown):
        uses = sum(each.uses for each in listed) - sum(each.uses for each in shown)
        lines += ["", f"{count(more, 'more recording')} had {count(uses, 'use')}."]
    misses = stats.misses.examples()
    if len(misses) > 1:
        rows = [f"{times:,} x {miss.reason}" for miss, times in misses.items()]
        lines += ["", *_listed("Misses, with the latest of each kind:", rows)]
    if stats.last_miss:
        lines += ["", f"The last guard missed: {stats.last_miss}"]
    if obstacle := cache.frontend.size_obstacle():
        lines += ["", f"Sizes that keep changing cannot share compiled code: {obstacle.reason}."]
        lines += _where_and_what(obstacle)
    further = "Such calls raise ReplayError" if cache.strict else "Further calls run eagerly"
    for refusal, times in refusals(cache).items():
        heading = f"{count(times, 'call')} ran eagerly" if times else further
        lines += ["", f"{heading}: {refusal.reason}."]
        lines += _where_and_what(refusal)
    if (split := split_of(cache)).regions:
        lines += ["", *describe(f"`{stats.name}`", as_data(split), _LISTED, with_source=True)]
    return "\n".join(lines)


def _where_and_what(refusal: Refusal) -> list[str]:
    return [*([f"  {refusal.source}"] if refusal.source else []), *filter(None, [refusal.advice])]


def _recording(listed: Listed) -> list[str]:
    entry, recording = listed.entry, listed.entry.recording
    graph, recipe = recording.graph, recording.recipe
    numbers = [
        f"{recording.path(slot)}: {show_type(value.type)}"
        for slot, value in zip(recipe.inputs, graph.inputs)
        if value.type.number
    ]
    operators = sum(not isinstance(node.op, prims.Prim) for node in graph.nodes)
    checks = [node for node in graph.nodes if node.op is prims.check]
    guards = sum(isinstance(step, r.Guard) for step in recipe.before)
    lines = [
        *_listed("It differs from the others in that:", _located(listed.apart)),
        *_listed("It serves every size at which:", _located(listed.sizes)),
        f"{count(operators, 'operator')} on {count(len(graph.inputs), 'input')}, "
        f"behind {count(guards, 'guard')} and {count(len(checks), 'check')} on values.",
        *_listed("Numbers that may change:", numbers),
        *_listed("Values are checked at:", list(dict.fromkeys(str(c.source) for c in checks))),
    ]
    for index, executable in enumerate(entry.executables):
        title = "Backward" if index else "Forward" if recording.derivative else "Replay"
        lines += _executable(title, executable)
    return lines


def _executable(title: str, executable: Executable) -> list[str]:
    if executable.plan is None:
        return [f"{title}:", *_indented(executable.explain().splitlines())]
    steps = executable.plan.steps
    calls = collections.Counter(
        f"{step.node.op} at {step.node.source}" for step in steps if isinstance(step, Call)
    )
    arena = executable.plan.arena_bytes
    memory = (
        f"{arena:,} bytes of working memory" if type(arena) is int else "memory to suit the sizes"
    )
    native = len(steps) - calls.total()
    return [
        f"{title}: {count(native, 'native kernel')} and {count(calls.total(), 'ATen call')}; "
        f"{memory}.",
        *_listed("ATen calls:", [f"{times} x {call}" for call, times in calls.most_common()]),
    ]


def _located(conditions: list[Condition]) -> list[str]:
    return [f"{text}, at {source}" if source else text for text, source in conditions]


def _listed(heading: str, items: list[str]) -> list[str]:
    more = [f"and {len(items) - _LISTED:,} more"] if len(items) > _LISTED else []
    return [heading, *_indented(items[:_LISTED] + more)] if items else []


def _indented(lines: list[str]) -> list[str]:
    return [textwrap.indent(line, "  ") for line in lines]

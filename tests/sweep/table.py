"""The sweep's results as Markdown."""

import collections
import platform
import re
import textwrap

import torch

_START, _END = "<!-- sweep: start -->", "<!-- sweep: end -->"
#: Each dtype, with the share of `--samples` that it gets. The rarer ones share most of their code.
SHARES = {
    **dict.fromkeys(("float32", "float64", "int64", "bfloat16", "complex64"), 1.0),
    **dict.fromkeys(("float16", "int32", "uint8", "int8", "complex128"), 1 / 3),
}
_KINDS = ("operator", "module", "optimizer")
_GRADES = ("native", "partly native", "ATen call", "eager")


def failures(rows):
    return [row for row in rows if row["outcome"] in ("wrong", "crash")]


def grade(rows):
    """How a name runs, from its worst sample. Empty tensors always go to ATen, so do not count."""
    outcomes = {row["outcome"] for row in rows}
    if "eager" in outcomes:
        return "eager"
    outcomes = {row["outcome"] for row in rows if not row.get("empty")} or outcomes
    if "native" in outcomes:
        return "partly native" if "call" in outcomes else "native"
    return "ATen call" if "call" in outcomes else None


def _grades(results, kind, dtype=None):
    found = collections.defaultdict(list)
    for (its_kind, name), rows in results.items():
        rows = [row for row in rows if dtype in (None, row["dtype"])]
        if its_kind == kind and (graded := grade(rows)):
            found[graded].append(name)
    return found


def _table(heads, rows):
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def summary(results):
    rows = []
    for kind in _KINDS:
        for dtype in (*SHARES, None):
            grades = _grades(results, kind, dtype)
            if total := sum(map(len, grades.values())):
                share = f"{1 - len(grades['eager']) / total:.1%}"
                counts = [len(grades[name]) for name in _GRADES]
                counts = counts if dtype else ["", "", "", counts[-1]]
                rows.append([f"{kind}s", dtype or "all", total, *counts, share])
    outcomes = collections.Counter(row["outcome"] for rows in results.values() for row in rows)
    return (
        _table(["entries", "dtype", "count", *_GRADES, "replay"], rows)
        + f"\n\n{outcomes.total() - outcomes['invalid']:,} cases: {outcomes['wrong']} wrong answers"
        + f" and {outcomes['crash']} crashes. In {outcomes['invalid']:,} more, eager raises an"
        + " error, and so does `jit`."
    )


def _names(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def _reasons(results):
    reasons = collections.defaultdict(set)
    for (_, name), rows in results.items():
        for row in rows:
            if row["outcome"] == "eager":
                reason = re.sub(r"^.*? eagerly: ", "", row["detail"].split("\n")[0])
                reasons[reason.split(". ")[0].rstrip(".")].add(name)
    return [[reason, _names(names)] for reason, names in sorted(reasons.items())]


def _allowances(results):
    needed = collections.defaultdict(list)
    for (_, name), rows in results.items():
        for note in (note for row in rows for note in row.get("notes", ())):
            needed[note].append(name)
    return [[note, len(names), _names(set(names))] for note, names in sorted(needed.items())]


def page(results):
    parts = [f"With torch {torch.__version__} on {platform.machine()}:", summary(results)]
    parts.append(_table(["allowance", "cases", "entries"], _allowances(results)))
    parts += ["### Eager", _table(["reason", "entries"], _reasons(results))]
    for name in _GRADES[:-1]:
        parts.append(f"### {name[0].upper()}{name[1:]}, in float32")
        for kind in _KINDS:
            if names := _grades(results, kind, "float32")[name]:
                parts.append(textwrap.fill(f"**{kind.capitalize()}s:** {_names(names)}", 100))
    return "\n\n".join(parts)


def write(path, results):
    before, rest = path.read_text().split(_START)
    after = rest.split(_END)[1]
    path.write_text(f"{before}{_START}\n{page(results)}\n{_END}{after}")

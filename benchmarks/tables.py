"""Results as Markdown."""

import statistics

from benchmarks.engines import ENGINES, PEERS
from benchmarks.workloads import GROUPS


def markdown(results):
    machine = results["machine"]
    sections = [
        f"{machine['cpu']} ({machine['isa']}), threads: {machine['threads']}, "
        f"torch {machine['torch']}. Measured peaks: {machine['flops'] / 1e9:.0f} GFLOP/s in "
        f"float32, {machine['bandwidth'] / 1e9:.0f} GB/s from main memory."
    ]
    for part, write in _WRITERS.items():
        if results.get(part):
            sections.append(write(results[part], machine))
    sections.append("\n".join(f"- Left out: {note}" for note in results["notes"]))
    sections.append("\n".join(f"- Failed: {error}" for error in results["errors"]))
    return "\n\n".join(filter(None, sections))


def lead(seconds, engine="ostinato"):
    """Return the fastest peer's time over the engine's, or 0 if the engine failed."""
    best = min(time for name, time in seconds.items() if name in PEERS)
    return best / seconds[engine] if engine in seconds else 0.0


def _speed(rows, machine):
    engines = [e for e in ENGINES if any(e in row["seconds"] for row in rows.values())]
    lines, means = [], []
    for name, row in rows.items():
        seconds, shares = row["seconds"], ["-", "-"]
        if ours := seconds.get("ostinato"):
            rates = row["flops"] / machine["flops"], row["bytes"] / machine["bandwidth"]
            shares = [f"{rate / ours:.0%}" for rate in rates]
        times = [_cell(seconds.get(engine), 1e6, ",.1f") for engine in engines]
        frozen = f"{lead(seconds, 'frozen'):.2f}x" if "frozen" in seconds else "-"
        lines.append([name, *times, f"{lead(seconds):.2f}x", frozen, *shares])
    for group, members in GROUPS.items():
        leads = [lead(rows[m.__name__]["seconds"]) for m in members if m.__name__ in rows]
        if len(leads) == len(members):
            mean = statistics.geometric_mean(leads) if all(leads) else 0
            means.append(f"- {group}: geometric mean {mean:.2f}x, least {min(leads):.2f}x")
    head = [
        "µs a call",
        *engines,
        "lead over best peer",
        "frozen lead",
        "of FMA peak",
        "of memory peak",
    ]
    return "\n\n".join(filter(None, [table(head, lines), "\n".join(means)]))


def _start_up(rows, machine):
    return _by_engine("start-up, s", rows, ("cold", "warm"), 1, ".2f")


def _memory(rows, machine):
    return _by_engine("peak memory, MB", rows, ("steady", "first", "fixed"), 1e-6, ".0f")


def _scaling(rows, machine):
    lines = [[steps, f"{r['seconds']:.2f}", f"{r['bytes'] / 1e6:.0f}"] for steps, r in rows.items()]
    if len(rows) == 2:
        few, many = rows.values()
        lines.append(["ratio", *(f"{many[key] / few[key]:.1f}x" for key in ("seconds", "bytes"))])
    return table(["LSTM steps", "cold start-up, s", "peak memory, MB"], lines)


def _recording(rows, machine):
    lines = []
    for operators, row in rows.items():
        watched, *recorded = row["calls"]
        seconds = row["eager"], watched, recorded[0], recorded[-1], sum(row["calls"])
        lines.append([f"{operators:,} operators", *(_cell(s, 1e6, ".1f") for s in seconds)])
    return table(["µs an operator", "eager", "watched", "recorded", "confirmed", "in all"], lines)


def _sweep(rows, machine):
    titles = {"whole": "the whole sweep", "first": "its first trial", "later": "a later trial"}
    times = {title: (rows["eager"][key], rows["ostinato"][key]) for key, title in titles.items()}
    lines = [[title, f"{a:.3f}", f"{b:.3f}", f"{a / b:.2f}x"] for title, (a, b) in times.items()]
    return table(["sweep, s", "eager", "ostinato", "gain"], lines)


def _scripts(rows, machine):
    times = {name: (r["seconds"]["eager"], r["seconds"]["ostinato"]) for name, r in rows.items()}
    lines = [[name, f"{a:.1f}", f"{b:.1f}", f"{a / b:.2f}x"] for name, (a, b) in times.items()]
    gains = [a / b for a, b in times.values()]
    mean = f"- scripts: geometric mean {statistics.geometric_mean(gains):.2f}x"
    head = ["whole process, s", "python", "ostinato run --auto", "gain"]
    return f"{table(head, lines)}\n\n{mean}, least {min(gains):.2f}x"


def _latency(services, machine):
    tables = []
    for name, rows in services.items():
        lines, worst = [], rows.get("eager", {}).get("worst")
        for engine, row in rows.items():
            times = (_cell(row[key], 1e3, ",.3f") for key in ("median", "p99", "worst"))
            ratio = f"{row['worst'] / worst:,.2f}x" if worst else "-"
            lines.append([engine, *times, ratio, _cell(row.get("replayed"), 1, ".1%")])
        head = ["median", "99th percentile", "worst", "worst over eager's", "replayed"]
        tables.append(table([f"{name}, ms a call", *head], lines))
    return "\n\n".join(tables)


def _loading(rows, machine):
    lines = []
    for name, row in rows.items():
        pair = row["trace"], row["ostinato"]
        seconds = [_cell(each["seconds"], 1, ".2f") for each in pair]
        peaks = [_cell(each["bytes"], 1e-6, ".0f") for each in pair]
        lines.append([name, _cell(row["file"], 1e-6, ".1f"), *seconds, *peaks])
    head = ["TorchScript, s", "ostinato, s", "TorchScript's peak, MB", "ostinato's peak, MB"]
    return table(["load and first call", "file, MB", *head], lines)


def _by_engine(title, rows, fields, scale, style):
    engines = [e for e in ENGINES if any(e in row for row in rows.values())]
    columns = [(engine, field) for engine in engines for field in fields]
    lines = [
        [name, *(_cell(row.get(e, {}).get(field), scale, style) for e, field in columns)]
        for name, row in rows.items()
    ]
    return table([title, *map(" ".join, columns)], lines)


def _cell(number, scale, style):
    return "-" if number is None else format(number * scale, style)


def table(head, lines):
    """Return a Markdown table whose columns, apart from the first, are aligned on the right."""
    rule = ["---", *["---:"] * (len(head) - 1)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in (head, rule, *lines))


_WRITERS = {
    "speed": _speed,
    "startup": _start_up,
    "memory": _memory,
    "scaling": _scaling,
    "recording": _recording,
    "sweep": _sweep,
    "scripts": _scripts,
    "latency": _latency,
    "loading": _loading,
}
PARTS = tuple(_WRITERS)

"""Seeded integer and float expressions of a size, compared with Python at many sizes.

`python tests/formulas.py 0 200 jit trace archive onnx` tries those seeds in those ways.
"""

import copy
import io
import math
import random
import sys
import warnings

import numpy
import torch

import ostinato

#: The first are round and square, so that wrong arithmetic agrees with them by chance.
SIZES = [16, 64, 100, 400, 36, *range(2, 31), 49, 56, 97, 112, 125, 250, 1000, 1, 0]
TEMPLATES = {
    "i": [
        *("{i} + {i}", "{i} - {k}", "{k} - {i}", "{i} * {i}", "{i} * {k}", "-{i}", "abs({i})"),
        *(
            "{i} // {k}",
            "{i} // {k} // {k}",
            "-({i} // -{k})",
            "{i} % {k}",
            "{i} % {k} * {k} % {k}",
        ),
        *("{i} // {i}", "{i} % {i}", "{k} // {i}", "divmod({i}, {k})[1]", "{i} ** 2"),
        *("math.floor({f})", "math.ceil({f})", "math.trunc({f})", "round({f})", "round({i}, -1)"),
        *("math.ceil({i} / {k})", "math.ceil({i} ** 0.5)", "math.floor({i} * ({k} / {i}))"),
        *("torch.sym_max({i}, {k})", "torch.sym_min({i}, {i})", "max({i}, {k})"),
    ],
    "f": [
        *("{i} / {k}", "{k} / {i}", "{i} / {i}", "{i} * {c}", "{i} + {c}", "{i} / 100 * 25"),
        *("{f} + {f}", "{f} - {i}", "{f} * {f}", "{f} / {f}", "{f} * {k}", "-{f}", "abs({f})"),
        *("abs({i}) ** 0.5", "abs({i}) ** -0.5", "{i} ** -1", "{f} ** 2", "{f} + {c} - {c}"),
    ],
}
#: ONNX may refuse these.
RARE = {
    "i": [
        *("{i} & {i}", "{i} | {k}", "{i} ^ {k}", "~{i}", "{i} << 3", "{i} >> 2", "2 ** (n % 9)"),
        *("1 << {i}.bit_length()", "({i} * 6364136223846793005 + 1) % 1009", "{i} + ({f} > {c})"),
        *("({i} + 2**60) // 3 - 2**60 // 3", "math.floor(({i} + 2**53) / 1) - 2**53"),
    ],
    "f": ["{f} // {c}", "{i} // {c}", "{f} % {c}", "{k} % {f}", "round({f}, 1)", "1.01 ** (n % 9)"],
}
CONSTANTS = {"k": [2, 3, 4, 5, 7, 10, 32, -2, -3, -8], "c": [0.1, 0.3, 0.5, 0.7, 1.0, 2.5, -0.1]}


def formula(chance, kind, depth, templates):
    if kind in CONSTANTS:
        return f"({chance.choice(CONSTANTS[kind])})"
    if depth <= 0 and kind == "i":
        return "n"
    first, *rest = chance.choice(templates[kind]).split("{")
    holes = (
        formula(chance, r[0], depth - chance.choice([1, 1, 2]), templates) + r[2:] for r in rest
    )
    return f"({first}{''.join(holes)})"


def formulas(seed, count=3):
    """Python computes each of them without error at the first five sizes."""
    chance, found = random.Random(seed), []
    templates = {kind: usual + RARE[kind] * (seed % 2) for kind, usual in TEMPLATES.items()}
    while len(found) < count:
        text = formula(chance, chance.choice("iif"), chance.randint(1, 3), templates)
        if all(outcome(program([text]), size) is not None for size in SIZES[:5]):
            found.append(text)
    return found


def program(texts):
    """It uses each value as an operand, and each integer as a length too."""
    compute = eval(
        f"lambda n: [{', '.join(texts)}]", {m.__name__: m for m in (copy, math, numpy, torch)}
    )

    def fn(x):
        found = []
        for value in compute(x.shape[0]):
            if isinstance(value, int | numpy.integer):
                found += [x.long() * value, x.new_ones(value % 11 + 2)]
            else:
                found.append(x * value)
        return tuple(found)

    return fn


def outcome(fn, size):
    """None if it raises an error."""
    try:
        return [tensor.tolist() for tensor in fn(torch.ones(size, dtype=torch.float64))]
    except Exception:
        return None


def traced(fn):
    with warnings.catch_warnings(action="ignore", category=ostinato.TracerWarning):
        return ostinato.trace(fn, torch.ones(SIZES[0], dtype=torch.float64))


def archived(fn):
    traced(fn).save(file := io.BytesIO())
    return ostinato.load(io.BytesIO(file.getvalue()))


def in_onnx(fn):
    import onnxruntime

    try:
        traced(fn).export_onnx(file := io.BytesIO())
    except ostinato.TraceError:
        return None
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    return lambda x: session.run(None, {"x": x.numpy()})


WAYS = {"jit": ostinato.jit, "trace": traced, "archive": archived, "onnx": in_onnx}


def served(texts, way, sizes=SIZES):
    """The number of sizes that one program serves. Fails unless each answer is Python's."""
    fn = program(texts)
    made, count = WAYS[way](fn), 0
    for size in sizes if made else ():
        found, expected = outcome(made, size), outcome(fn, size)
        may_refuse = way != "jit" and size != SIZES[0]
        assert found == expected or (found is None and may_refuse), (texts, way, size)
        count += found is not None
    return made.stats.replays if way == "jit" else count


if __name__ == "__main__":
    first, last, *ways = sys.argv[1:]
    for seed in range(int(first), int(last)):
        print(seed, *(served(formulas(seed), way) for way in ways), flush=True)

"""Exports the samples of PyTorch's `op_db` to ONNX, and compares each written file with eager.

`python tests/onnx_sweep.py` exits with 1 if a file is wrong or the export crashes. Each file also
meets values that the export's own check never tries: NaN, infinities, large and small numbers.
"""

import argparse
import collections
import io
import itertools
import json
import random
import re
import sys
import traceback
import warnings
from pathlib import Path

import torch
from support.agreement import twin, with_special_values
from sweep import cases
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import ostinato
from ostinato._torch.modes import DispatchMode
from ostinato.export.onnx import runtime
from ostinato.export.onnx.reference import difference

#: For each case of an operator, its dtype and whether its sizes are symbolic.
CASES = [
    (torch.float32, True),
    *(
        (getattr(torch, name), False)
        for name in "float32 int64 bool float64 uint8 bfloat16".split()
    ),
]
_CONSIDERED = 200
#: In these an infinity meets its opposite, or a zero weight. The order of the arithmetic then
#: decides which results are NaN, so they get finite values only.
_MIXING = re.compile(r"fft|stft|interpolate|upsample|grid_sample|group_norm|(var|std)_mean")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", default="", help="a regular expression for the names to run")
    add("--cases", type=int, default=len(CASES), help="cases for each name")
    add("--seed", type=int, default=0, help="chooses the samples")
    add("--results", type=Path, default=Path("build/onnx_sweep.jsonl"), help="a line for each name")
    add("--resume", action="store_true", help="keep the names that are already in --results")
    return parser.parse_args()


def samples_of(op, dtype, seed):
    """Its samples in a fixed random order."""
    torch.manual_seed(seed)
    found = list(itertools.islice(op.sample_inputs_func(op, "cpu", dtype, False), _CONSIDERED))
    random.Random(f"{seed} {dtype}").shuffle(found)
    return itertools.cycle(found)


def as_function(op, sample):
    """A function of the sample's tensors, and those tensors."""
    tree = (sample.input, *sample.args), sample.kwargs
    flat, spec = tree_flatten(tree, is_leaf=lambda leaf: isinstance(leaf, torch.Size))
    places = [at for at, leaf in enumerate(flat) if isinstance(leaf, torch.Tensor)]

    def function(*tensors):
        given = dict(zip(places, tensors))
        args, kwargs = tree_unflatten([given.get(at, leaf) for at, leaf in enumerate(flat)], spec)
        return [leaf for leaf in tree_leaves(op.op(*args, **kwargs)) if torch.is_tensor(leaf)]

    return function, [flat[at] for at in places]


def harder(tensors, dtype):
    """Other values for the tensors that have the dtype under test."""
    if dtype.is_floating_point:
        scaled = [[x * k if x.is_floating_point() else x for x in tensors] for k in (30, 1e-4)]
        return [*scaled, *([with_special_values(x, seed) for x in tensors] for seed in range(3))]
    return (
        [[tensors[0] * (2**55 + 1) + 1, *tensors[1:]]] if dtype == torch.int64 and tensors else []
    )


class _Unrepeatable(DispatchMode):
    """Notes whether eager draws, leaves memory as it finds it, or takes a size from values."""

    draws = counts = False

    def dispatch(self, func, args, kwargs):
        is_random = torch.Tag.nondeterministic_seeded in func.tags and "flash" not in func.name()
        self.draws |= is_random or "empty" in func.name()
        self.counts |= bool(re.search("bincount|repeat_interleave|one_hot|scalar", func.name()))
        return func(*args, **kwargs)


def judge(function, tensors, dtype, dynamic, tries_harder):
    """An outcome and its detail."""
    try:
        copies = list(map(twin, tensors))
        with _Unrepeatable() as seen:
            function(*copies)
        traced = ostinato.trace(function, tuple(tensors), dynamic=dynamic, check_trace=False)
    except Exception as error:
        return "untraced", str(error)[:100]
    try:
        traced.export_onnx(file := io.BytesIO())
    except ostinato.TraceError as error:
        reason = str(error).partition("\n")[0]
        return "disagrees" if "in place of" in reason else "refused", reason
    session = runtime.Session(file.getvalue())
    for inputs in [tensors, *(harder(tensors, dtype) if tries_harder and not seen.counts else [])]:
        try:
            expected = function(*map(twin, inputs))
            found = session(inputs)
        except runtime.Crash:
            return "crash", "ONNX Runtime ends its process"
        except Exception:
            continue
        if not seen.draws and any(map(difference, found, expected)):
            try:  # This tells a wrong call from rounding that has grown, and from a tie.
                traced.export_onnx(io.BytesIO(), check_inputs=[tuple(inputs)])
            except ostinato.TraceError as error:
                return "wrong", str(error).partition("\n")[0]
    return "agrees", ""


def sweep(op, count, seed):
    samples = {}
    for dtype, dynamic in CASES[:count]:
        if dtype not in op.supported_dtypes("cpu"):
            continue
        if dtype not in samples:
            samples[dtype] = samples_of(op, dtype, seed)
        if sample := next(samples[dtype], None):
            try:
                outcome, detail = judge(
                    *as_function(op, sample), dtype, dynamic, not _MIXING.search(op.name)
                )
            except Exception:
                outcome, detail = "crash", traceback.format_exc()
            label = f"{str(dtype).removeprefix('torch.')}{', symbolic' * dynamic}"
            yield {"label": label, "outcome": outcome, "detail": detail}


def summary(results):
    def grade(rows):
        found = {row["outcome"] for row in rows} - {"untraced"}
        if found & {"wrong", "crash"}:
            return "wrong or crashed"
        if "agrees" in found:
            return "always exported" if len(found) == 1 else "sometimes refused"
        return "always refused" if found else "not traced"

    outcomes = collections.Counter(row["outcome"] for rows in results.values() for row in rows)
    grades = collections.Counter(map(grade, results.values()))
    return f"{len(results)} operators: {dict(grades)}\n{outcomes.total()} cases: {dict(outcomes)}"


def main():
    options = parse_arguments()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    cases.leave_seeding_to_the_sweep()
    options.results.parent.mkdir(parents=True, exist_ok=True)
    text = options.results.read_text() if options.resume and options.results.exists() else ""
    done = dict(map(json.loads, text.split("\n")[:-1]))  # The last line may be cut short.
    chosen = [op for op in cases.op_db if re.search(options.only, op.full_name)]
    with options.results.open("a" if options.resume else "w") as log, runtime.running():
        for op in (op for op in chosen if op.full_name not in done):
            lost = [{"label": "", "outcome": "crash", "detail": "the process ended"}]
            print(json.dumps([op.full_name, lost]), file=log, flush=True)
            done[op.full_name] = rows = list(sweep(op, options.cases, options.seed))
            print(json.dumps([op.full_name, rows]), file=log, flush=True)
            for row in (row for row in rows if row["outcome"] in ("wrong", "crash")):
                print(row["outcome"].upper(), op.full_name, row["label"], row["detail"], flush=True)
    print(summary(done))
    return any(row["outcome"] in ("wrong", "crash") for rows in done.values() for row in rows)


if __name__ == "__main__":
    sys.exit(main())

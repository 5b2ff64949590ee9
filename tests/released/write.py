"""Writes the pickles and archives that every later release must load.

    PYTHONPATH=<the release's src> python tests/released/write.py tests/released/<its commit>

It uses only the public API, so it runs against any release. A release's folder is written once,
by that release. The tests compare its files with the programs below, so add programs but do not
change what these compute.
"""

import argparse
import dataclasses
import io
import math
import os
import pickle
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import ostinato

SEED, OFFSET = 2**63 + 5, 2**40
EXTRA_FILES = {"vocabulary.txt": "é\n".encode(), "raw/bytes": bytes(range(256))}


def numbers(*sizes, phase=0):
    """A tensor of varied values that depend on no generator."""
    return (torch.arange(math.prod(sizes), dtype=torch.float64) + phase).sin().float().view(sizes)


def filled(module):
    """The module, with parameters that are the same in every process."""
    with torch.no_grad():
        for index, parameter in enumerate(module.parameters()):
            parameter.copy_(numbers(*parameter.shape, phase=index) / 2)
    return module


def layers():
    """A module that draws, and whose pickle names only torch's classes."""
    return filled(nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.5), nn.Linear(6, 2)))


def arithmetic(x, y):
    """Computes integers and floats from two sizes, and assumes a relation between them."""
    rows, columns = x.shape[0], x.shape[1]
    assert rows > columns
    halves = x[: rows // 2].sum(0) / math.sqrt(columns) + rows % 3
    longest = torch.arange(torch.sym_max(rows, 2 * columns)) * (rows / columns)
    return halves, longest, torch.cat([x, y]).flatten(), math.ceil(rows / 4)


def by_value(x):
    """Branches on a value, and has a size that depends on values."""
    positive = x[x > 0]
    return positive * torch.tensor(2.5) if x.max() < 2 else positive


def by_layout(x):
    """Depends on its argument's strides, writes the argument, and holds a long constant."""
    x.mul_(2)
    return x.as_strided((2, 2), (1, 2)).sum() * torch.tensor([n / 7 for n in range(70)])


def noisy(x):
    """Draws from three distributions."""
    return F.dropout(x, 0.25) + torch.randn_like(x), torch.randint(10, x.shape)


class Sequence(nn.Module):
    """Has a recurrent layer and attention, which a trace may keep as whole operators."""

    def __init__(self):
        super().__init__()
        self.cell, self.norm = nn.GRU(3, 4, batch_first=True), nn.LayerNorm(4)

    def forward(self, x):
        heads = self.norm(self.cell(x)[0]).unflatten(-1, (2, 2)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


class Codec(nn.Module):
    """Has three methods that share parameters."""

    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Sequential(nn.Linear(4, 2), nn.Tanh()), nn.Linear(2, 4)

    def encode(self, x):
        return self.down(x)

    def decode(self, code):
        return self.up(code)

    def forward(self, x):
        return self.decode(self.encode(x))


def normalised():
    """A module that reads its mode, and writes its running statistics."""
    return filled(nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3), nn.MaxPool2d(2)))


class Extremes(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


@dataclasses.dataclass
class Summary:
    total: torch.Tensor
    extremes: Extremes


def structured(batch, scale, *, how):
    """Takes and gives each kind of container and of constant."""
    x, (y, z) = batch["x"], batch["pair"]
    total = getattr(x * scale + y - z, how)(0)
    constants = (None, True, 3, -math.inf, 1j, "text", torch.float16, torch.device("cpu"))
    return Summary(total, Extremes(x.amin(), x.amax())), [x.shape, {7: y + 1}], constants


def batch(rows):
    """The first argument of `structured`."""
    return {"x": numbers(rows, 3), "pair": (numbers(3, phase=1), numbers(rows, 1, phase=2))}


def archives():
    """The bytes of each archive, by name."""
    x = numbers(3, 4)
    drawn = ostinato.trace(noisy, x, rng=ostinato.Philox(SEED, OFFSET))
    methods = {"forward": x, "encode": x, "decode": numbers(3, 2)}
    traces = {
        "arithmetic": ostinato.trace(arithmetic, (numbers(7, 3), numbers(2, 3))),
        "by_value": ostinato.trace(by_value, x),
        "by_layout": ostinato.trace(by_layout, numbers(3, 4).t(), dynamic=False),
        "eager_draws": ostinato.trace(noisy, x),
        "philox_seeded": ostinato.trace(noisy, x, rng="philox"),
        "philox_state": drawn,
        "sequence": ostinato.trace(filled(Sequence()), numbers(2, 5, 3)),
        "methods": ostinato.trace_module(filled(Codec()), methods),
        "buffers": ostinato.trace(normalised(), numbers(3, 2, 4, 4)),
        "structured": ostinato.trace(
            structured, (batch(4), 0.5), example_kwarg_inputs={"how": "mean"}
        ),
    }
    found = {}
    for name, traced in traces.items():
        file = io.BytesIO()
        ostinato.save(traced, file, _extra_files=EXTRA_FILES if name == "methods" else None)
        found[name] = file.getvalue()
    return found


def product(x, y):
    """Has one kernel, for a profile."""
    return x @ y


def unrolled(x):
    """Has another graph at each size, so its trace fails the check."""
    return sum(x[index] for index in range(len(x)))


def without_folders(profile):
    """The profile, with only the base name of each source file."""

    def shortened(row):
        sources = (dataclasses.replace(s, file=os.path.basename(s.file)) for s in row.sources)
        return dataclasses.replace(row, sources=tuple(sources))

    return dataclasses.replace(profile, rows=tuple(map(shortened, profile.rows)))


def pickles(saved):
    """The bytes of each pickle, by name. `saved` is what `archives` gave."""
    jitted, operands = ostinato.jit(product), (numbers(3, 4), numbers(4, 5))
    for _ in range(10):
        jitted(*operands)
    profile = without_folders(jitted.profile(*operands))
    report = ostinato.check(unrolled, [(numbers(2, 3),), (numbers(4, 3),)])
    summary = ostinato.load(io.BytesIO(saved["structured"]))(batch(4), 0.5, how="mean")[0]
    things = {
        "function": ostinato.jit(F.softmin),
        "module": ostinato.jit(layers(), strict=True, rng="philox"),
        "module_with_philox": ostinato.jit(layers(), rng=ostinato.Philox(SEED, OFFSET)),
        "philox": ostinato.Philox(SEED, OFFSET),
        "stats": jitted.stats,
        "record": summary,
        "fields": summary.extremes,
        "part": ostinato.load(io.BytesIO(saved["methods"])).down,
        "report": report,
        "problem": report.problems[0],
        "profile": profile,
        "row": profile.rows[0],
        "source": profile.rows[0].sources[0],
    }
    return {name: pickle.dumps(thing) for name, thing in things.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a new folder, named for the release's commit")
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} exists, and a release's files are never written again")
    warnings.simplefilter("ignore", ostinato.TracerWarning)
    saved = archives()
    files = {f"{name}.ost": data for name, data in saved.items()}
    files |= {f"{name}.pickle": data for name, data in pickles(saved).items()}
    private = [
        Path(file).resolve().parent for file in (__file__, ostinato.__file__, torch.__file__)
    ]
    for name, data in files.items():
        if any(os.fsencode(path) in data for path in private):
            parser.exit(1, f"{name} would hold a path of this machine, so nothing was written\n")
    folder.mkdir(parents=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    print(f"{Path(ostinato.__file__).parent} wrote {len(files)} files into {folder}")


if __name__ == "__main__":
    main()

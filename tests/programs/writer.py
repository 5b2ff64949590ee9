"""Writes a program a statement at a time, running each so that the next fits its results."""

import random
import textwrap
import warnings
from dataclasses import dataclass

import torch
from hypothesis import strategies as st
from support.agreement import SPECIAL

from programs.statements import STATEMENTS, Misfit

_SIZES = (2, 3, 1, 4, 2, 3, 4, 5, 1, 17, 3, 0)
_MOST_ELEMENTS = 2000
_MISFITS = (Misfit, RuntimeError, IndexError, ValueError, TypeError)
# Multiples of a quarter that stay below this add up and multiply without rounding.
_EXACT_LIMIT = 256


@dataclass(frozen=True, repr=False)
class Program:
    """Python that defines `arguments(seed)`, and `f` of those and of a changing number, `count`."""

    source: str

    def load(self, other_values=None):
        names = {"torch": torch, "F": torch.nn.functional, "values": other_values or values}
        exec(compile(self.source, "<program>", "exec"), names)
        return names["f"], names["arguments"]

    def __repr__(self):
        return f'Program("""\n{self.source}""")'


def values(seed, sizes, dtype, special=False):
    """Small multiples of a half, on which most arithmetic is exact."""
    generator = torch.Generator().manual_seed(seed)
    whole = torch.randint(-4, 5, sizes, generator=generator)
    if not dtype.is_floating_point:
        return whole > 0 if dtype == torch.bool else whole.to(dtype)
    tensor = whole.to(dtype) / 2
    if special:
        picks = torch.randint(30, sizes, generator=generator)
        for pick, value in enumerate(SPECIAL):
            tensor[picks == pick] = value
    return tensor


class Writer:
    """Knows which memory holds rounded values, which statements that jump must not be given.

    A comparison, or a pole, would turn a difference in the last place into any difference.
    """

    def __init__(self, salt):
        self.salt, self.random = salt, random.Random(salt)
        self.float = self.pick(["torch.float32", "torch.float32", "torch.float64"])
        self.names = {"torch": torch, "F": torch.nn.functional, "values": values}
        self.names |= {"seed": 0, "count": 0}
        self.tensors, self.lines, self.rounded = [], [], set()
        self._used = []

    def number(self, low, high):
        if high < low:
            raise Misfit
        return self.random.randint(low, high)

    def pick(self, options):
        return options[self.number(0, len(options) - 1)]

    def sizes(self):
        return tuple(self.pick(_SIZES) for _ in range(self.pick((2, 1, 2, 3, 2, 0))))

    def tensor(self, fits=lambda t: True, exact=False):
        """The name of a tensor, the newest being the likeliest, and the tensor."""
        names = [n for n in self.tensors[::-1] if fits(self.names[n])]
        names = [n for n in names if not (exact and self.is_rounded(n))]
        name = self.pick(names[:2] * 2 + names)
        self._used.append(name)
        return name, self.names[name]

    def is_rounded(self, name):
        return _memory(self.names[name]) in self.rounded

    def define(self, expression, rounds=False):
        name = f"t{len(self.tensors)}"
        self._run(f"{name} = {expression}", name, rounds)
        self.tensors.append(name)

    def change(self, name, line, rounds=False):
        self._run(line, name, rounds)

    def _run(self, line, name, rounds):
        exec(line, self.names)
        if self.names[name].requires_grad and not self.names[name].is_floating_point():
            raise Misfit  # Torch lets `fill_` make one of these, and then fails on it.
        tensor = self.names[name].detach()
        if tensor.numel() > _MOST_ELEMENTS:
            raise Misfit
        self.lines.append(line)
        if rounds or any(map(self.is_rounded, self._used)) or not _is_short(tensor):
            self.rounded.add(_memory(tensor))

    def statement(self, choice):
        self.random.seed(self.salt << 8 | choice)
        for _ in range(5):
            self._used = []
            try:
                return self.pick(STATEMENTS)(self)
            except _MISFITS:
                continue

    def argument(self):
        self._used = []
        place = len(self.tensors)
        if place and self.number(0, 4) == 4:
            name, _ = self.tensor()
            aliases = ("", ".detach()", ".transpose(0, -1)", "[1:]", "[::2]", "[..., :-1]")
            return self.define(name + self.pick(aliases if self.names[name].dim() else ("",)))
        dtype = self.pick([self.float] * 7 + ["torch.int64", "torch.bool", "torch.int32"])
        sizes = self.sizes()
        if place and self.number(0, 2):
            sizes = tuple(self.names["t0"].shape)[self.pick((0, 0, 1)) :]
        special = ", special=True" if self.number(0, 3) == 3 else ""
        made, view = sizes, ""
        if sizes and (layout := self.number(0, 5)) > 2:
            made, view = [
                (sizes[::-1], f".permute{tuple(range(len(sizes)))[::-1]}"),
                ((*sizes, 2), "[..., 1]"),
                ((sizes[0] + 1, *sizes[1:]), "[1:]"),
            ][layout - 3]
        grad = ".requires_grad_()" if dtype == self.float and self.number(0, 2) == 2 else ""
        self.define(f"values(seed + {place}, {made}, {dtype}{special}){view}{grad}")


def _memory(tensor):
    return tensor.untyped_storage().data_ptr()


def _is_short(tensor):
    if not tensor.is_floating_point():
        return True
    finite = tensor.nan_to_num(0, 0, 0)
    return bool(((finite * 4).frac() == 0).all() and (finite.abs() < _EXACT_LIMIT).all())


def _function(head, lines):
    return f"def {head}:\n" + textwrap.indent("\n".join(lines), "    ") + "\n"


def programs():
    """A byte chooses each statement, so that shrinking removes whole statements."""
    return st.builds(_program, st.integers(0, 2**64), st.binary(min_size=3, max_size=14))


def _program(salt, choices):
    writer = Writer(salt)
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        count = writer.number(1, 3)
        while len(writer.tensors) < count:
            try:
                writer.argument()
            except _MISFITS:
                writer.define(f"values(seed, (2, 3), {writer.float})")
        parameters, setup, writer.lines = ", ".join(writer.tensors), writer.lines, []
        for choice in choices:
            writer.statement(choice)
    body = "\n".join(writer.lines)
    unread = [name for name in writer.tensors[count:] if body.count(name) == 1]
    kept = {writer.pick(writer.tensors[::-1]) for _ in range(2)} | set(unread[-3:])
    return Program(
        _function("arguments(seed)", [*setup, f"return [{parameters}]"])
        + _function(
            f"f({parameters}, count)", [*writer.lines, f"return [{', '.join(sorted(kept))}]"]
        )
    )

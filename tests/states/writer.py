"""Writes a random function over chains of holders, and the changes to try on its state."""

import random
import textwrap
from dataclasses import dataclass

from states.holders import HOLDERS, LEAVES


@dataclass(frozen=True)
class Program:
    """`source` defines `build()`, which gives the function, its other arguments and its roots.

    Each of `changes` is a pair of statements over `roots`: a change, and its undoing.
    `observations` are expressions over `roots` that give every leaf.
    """

    source: str
    changes: tuple[tuple[str, str], ...]
    observations: tuple[str, ...]


class _Chain:
    """Holders one inside another, from the outermost, around a leaf."""

    def __init__(self, rng, index):
        self.rng, self.root = rng, f"roots[{index}]"
        self.holders = [rng.choice(HOLDERS) for _ in range(rng.randint(1, 4))]
        for at in range(1, len(self.holders)):  # A class would bind a function that it holds.
            while (
                self.holders[at - 1].make.startswith("type(") and "lambda" in self.holders[at].make
            ):
                self.holders[at] = rng.choice(HOLDERS)
        self.names = [f"p{index}{'abcd'[at]}" for at in range(len(self.holders))]
        self.values, self.numbers = rng.choice(LEAVES)

    def fill(self, at, template, **parts):
        return template.format(n=self.names[at], **parts)

    def definitions(self):
        lines = [self.fill(at, holder.defines) for at, holder in enumerate(self.holders)]
        for at, holder in enumerate(self.holders):
            lines += [f"def make_{self.names[at]}(value):"]
            lines += [f"    holder = ({self.fill(at, holder.make, v='value')})"]
            if "{v}" not in holder.make:
                lines += [f"    {self.fill(at, holder.writes[0], h='holder', v='value')}"]
            lines += ["    return holder"]
        return lines

    def made(self, start, leaf):
        for name in reversed(self.names[start:]):
            leaf = f"make_{name}({leaf})"
        return leaf

    def plain(self, depth, thing=None):
        thing = thing or self.root
        for at, holder in enumerate(self.holders[:depth]):
            thing = self.fill(at, holder.reads[0], h=thing)
        return thing

    def read(self, thing, depth, lines):
        """Return an expression for what lies `depth` steps down, after the `lines` that it adds."""
        for at, holder in enumerate(self.holders[:depth]):
            template, local = self.rng.choice(holder.reads), f"t{len(lines)}"
            if template == "match":
                pattern = self.fill(at, holder.pattern).replace("found", local)
                lines += [f"match {thing}:\n    case {pattern}: pass"]
                thing = local
                continue
            thing = self.fill(at, template, h=thing)
            style = self.rng.randrange(8)
            if style == 0 or len(thing) > 200:
                lines += [f"{local} = {thing}"]
                thing = local
            elif style == 1:
                thing = self.rng.choice(("same({})", "(lambda: {})()", "[{}][0]")).format(thing)
        return thing

    def changes(self):
        for at, holder in enumerate(self.holders):
            for write in holder.writes:
                new, where = self.made(at + 1, self.rng.choice(self.values[1:])), self.plain(at)
                change = f"old = {self.plain(at + 1)}; {self.fill(at, write, h=where, v=new)}"
                yield change, self.fill(at, write, h=where, v="old")


def write(seed):
    rng = random.Random(seed)
    chains = [_Chain(rng, index) for index in range(rng.randint(1, 3))]
    definitions = [line for chain in chains for line in chain.definitions()]
    setup, body, parameters, arguments = [], [], ["x"], []
    for index, chain in enumerate(chains):
        name, route = f"root{index}", rng.choice(("global", "cell", "argument", "default"))
        setup += [f"global {name}"] * (route == "global")
        setup += [f"{name} = {chain.made(0, chain.values[0])}"]
        if route == "argument":
            parameters.insert(1, name)
            arguments.insert(0, name)
        elif route == "default":
            parameters.append(f"{name}={name}")
        if rng.random() < 0.8:
            leaf = chain.read(name, len(chain.holders), body)
            body += [f"x = x * 0.5 + ({rng.choice(chain.numbers).format(v=_simple(leaf, body))})"]
        if rng.random() < 0.3 and (writes := chain.holders[-1].writes):
            holder = chain.read(name, len(chain.holders) - 1, body)
            value = rng.choice(chain.values[:1] * 3 + ("torch.ones(3) * x",) * _is_tensor(chain))
            body += [chain.fill(-1, rng.choice(writes), h=holder, v=value)]
    function = [f"def f({', '.join(parameters)}):", _block([*body, "return x + 1"])]
    roots = ", ".join(f"root{index}" for index in range(len(chains)))
    build = _block([*setup, *function, f"return f, [{', '.join(arguments)}], [{roots}]"])
    return Program(
        "\n".join([*filter(None, definitions), "def build():", build]),
        tuple(change for chain in chains for change in chain.changes()),
        tuple(chain.plain(len(chain.holders)) for chain in chains),
    )


def _simple(expression, lines):
    """An f-string of Python 3.11 cannot hold quotes."""
    if "'" not in expression:
        return expression
    lines += [f"t{len(lines)} = {expression}"]
    return f"t{len(lines) - 1}"


def _is_tensor(chain):
    return chain.values[0].startswith("torch")


def _block(lines):
    return textwrap.indent("\n".join(lines), "    ")

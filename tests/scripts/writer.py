"""Writes a random script, whose hot code is a wrapped function or a loop at its top level."""

import random
import re
import textwrap
from dataclasses import dataclass, replace

from scripts import statements as pieces
from scripts.statements import PARAMETERS

_CHOICES = {
    "t": pieces.TENSORS,
    "k": pieces.INTEGERS,
    "e": pieces.EXPRESSIONS,
    "c": pieces.CONDITIONS,
    "late": pieces.LATE,
    "blocked": pieces.BLOCKED,
    "failing": pieces.FAILING,
    "maybe": ("pass", "pass", "print('between')", "{t} = {failing}"),
}
_GLOBALS = "global shared, count"


@dataclass(frozen=True)
class Script:
    """`source` runs after the prelude. `checking` gives both their other names."""

    source: str
    is_wrapped: bool


@dataclass(frozen=True)
class _Place:
    """What the next statement may be."""

    #: One of "module", "function", "generator" and "closure".
    scope: str
    depth: int = 0
    #: The jumps that its loop allows.
    jumps: tuple[str, ...] = ()


def _indented(text, levels=1):
    return textwrap.indent(text, "    " * levels)


class _Writer:
    def __init__(self, seed):
        self.rng, self.definitions = random.Random(seed), []
        #: Whether the variables of the present scope are global.
        self.is_at_top = False
        #: How many more statements the script may have, other than the least that a block needs.
        self.room = self.rng.randint(4, 14)

    def fill(self, template, place):
        inner = replace(place, depth=place.depth + 1)

        def part(found):
            match name := found[1]:
                case "block" | "deeper":
                    return _indented(self.block(inner), 1 if name == "block" else 2)
                case "body":
                    return _indented(self.block(replace(inner, jumps=("break", "continue"))))
                case "risky":
                    parts = [self.block(inner), self.pick(pieces.FAULTS, inner)]
                    return _indented("\n".join(self.rng.sample(parts, 2)))
                case "turns":
                    return f"turns{place.depth}"
            return self.pick(_CHOICES[name], place)

        return re.sub(r"\{(\w+)\}", part, template)

    def pick(self, templates, place):
        return self.fill(self.rng.choice(templates), place)

    def block(self, place, most=3):
        found = [self.statement(place)]
        while self.room > 0 and len(found) < most and self.rng.random() < 0.8:
            found.append(self.statement(place))
        if place.depth and self.rng.random() < 0.3 and (jumps := self.jumps(place)):
            jump = self.rng.choice(jumps)
            found.append(self.pick([jump, f"if {{c}}:\n    {jump}"], place))
        return "\n".join(found)

    def jumps(self, place):
        returns = [] if place.scope == "module" else ["return {t} * 0.5 + ({e}) * 0.5"]
        return [*place.jumps, *returns]

    def statement(self, place):
        self.room -= 1
        has_room = self.room > 0 and place.depth < 3
        kinds = {
            pieces.WORK: 10,
            pieces.BLOCKERS: 3,
            pieces.TRAINING: 0.6,
            pieces.FAULTS: 1,
            pieces.COMPOUND: 5 * has_room,
            ("{t} = (yield {e}) or {t}", "yield {e}"): 3 * (place.scope == "generator"),
            self.callee: 1.5 * has_room,
        }
        (kind,) = self.rng.choices(list(kinds), kinds.values())
        return kind(place) if callable(kind) else self.pick(kind, place)

    def callee(self, place):
        """Return statements that use a new function, generator, method or closure."""
        kind = self.rng.choice(("function", "generator", "method", "closure"))
        name, given = f"{kind}{self.room}", PARAMETERS.replace("x", "{t}")
        if kind == "closure":
            names = "a, b, c, k, n, s, array, index"
            head = f"{_GLOBALS}\n{'global' if self.is_at_top else 'nonlocal'} {names}"
            body = self.block(_Place("closure", place.depth + 1))
            body = _indented(f"{head}\n{body}").replace(": torch.Tensor", "")
            return f"def {name}():\n{body}\n" + self.fill(f"{{t}} = {{e}}\n{name}()", place)
        if kind == "method":
            ending = "return (super().mix({t}) * self.__scale + {t}).tanh()"
            method = self.function("mix", f"self, {PARAMETERS}", "function", ending)
            self.definitions.append(
                f"class C{name}(Box):\n    __scale = 0.5\n{_indented(method)}\n{name} = C{name}()"
            )
            return self.fill(f"{{t}} = {name}.mix({given})", place)
        ending = "yield {e}" if kind == "generator" else "return {e}"
        self.definitions.append(self.function(name, PARAMETERS, kind, ending))
        uses = (f"{{t}} = {name}({given})", f"{{t}} = ({name}({given}) * 2 + {{t}}).tanh()")
        if kind == "generator":
            uses = (f"for {{t}} in {name}({given}):\n{{body}}", f"log.extend({name}({given}))")
        return self.pick(uses, place)

    def function(self, name, parameters, scope, ending, most=4):
        was_at_top, self.is_at_top = self.is_at_top, False
        place = _Place(scope)
        body = [_GLOBALS, pieces.OPENING, self.block(place, most), self.fill(ending, place)]
        self.is_at_top = was_at_top
        return f"def {name}({parameters}):\n" + _indented("\n".join(body))

    def wrapped(self):
        shown = ", ".join(self.rng.sample(pieces.VARIABLES[:-1], self.rng.randint(1, 4)))
        result = self.rng.choices([shown, "locals()", f"lambda: [{shown}]"], [8, 1, 1])[0]
        step = self.function("step", PARAMETERS, "function", f"print(i)\nreturn {result}", 12)
        return f"{step}\nstep = wrap(step)\n{_driven(f'note(step({PARAMETERS}))')}"

    def top_level(self):
        self.is_at_top = True
        body = self.block(_Place("module", jumps=("continue", "if i == 10: break")), 12)
        opening = f"{PARAMETERS} = inputs(0)\n{pieces.OPENING}"
        return f"{opening}\n{_driven(body)}"


def _driven(body):
    handlers = "except Exception as caught:\n    note(caught)\nfinally:\n    note_variables()"
    return f"for {PARAMETERS} in feed:\n" + _indented(f"try:\n{_indented(body)}\n{handlers}")


def write(seed):
    writer = _Writer(seed)
    is_wrapped = writer.rng.random() < 0.5
    main = writer.wrapped() if is_wrapped else writer.top_level()
    source = "\n".join([*writer.definitions, main, ""])
    return Script(source.replace("{{", "{").replace("}}", "}"), is_wrapped)

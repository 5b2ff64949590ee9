"""Hides what a shared file must not hold: strings, absolute paths and values of the environment.

Messages show every string and key as its `repr`, so whatever is in quotes is hidden unless it is
known to be harmless.
"""

import linecache
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ostinato.diagnostics import Source
from ostinato.ir import recipe as r
from ostinato.ir.parser import Quoted

HIDDEN = "<text>"
# A shorter value, such as "1" or "true", turns up everywhere by chance.
_LEAST_LENGTH = 8
# The user's code can turn such a value into a number, which then shows in its graph.
_NUMERAL = re.compile(r"[\d.]{4,}")

# An apostrophe inside a word neither opens a string nor closes one.
_OPENING = r"""(?<![\w'"])[rbfuRBFU]{0,2}(?P<quote>\"{3}|'{3}|['"])"""
_LITERAL = re.compile(_OPENING + r"(?P<text>(?:\\.|[^\\])*?)(?P=quote)(?!\w)", re.DOTALL)
# A message may have been shortened in the middle of a string, or before its end.
_QUOTED = re.compile(
    _OPENING + r"(?P<text>(?:\\.|[^\\])*?)(?:(?P=quote)(?=[\s,.:;)\]}]|\Z)|\\?\Z)", re.DOTALL
)
_ROOT = r"(?:~\w*|[A-Za-z]:)?[/\\]+"
_PATH = re.compile(rf"""(?<![\w.<)\]]){_ROOT}[\w.@+-]+[/\\][^\s'"`,;)\]]*""")
# Keys after these are the names of attributes, and a device's name is torch's own.
_BEFORE_NAMES = ("._modules[", "._parameters[", "._buffers[", "device(")


class Redactor:
    """Redacts the text about a function with these `recipes`, which refers to these `sources`."""

    def __init__(self, recipes: Iterable[r.Recipe], sources: Iterable[Source]) -> None:
        self._sources = set(sources)
        self._values = {text for recipe in recipes for text in _texts_of(recipe)}
        self._keys = {
            match["text"]
            for source in self._sources
            for match in _LITERAL.finditer(_indented(source))
            if _is_subscript(match) and not re.match(_ROOT, match["text"])
        }
        lines = [line.strip() for text in self._values if "\n" in text for line in text.split("\n")]
        self._anywhere = _pattern([*os.environ.values(), *lines])

    def message(self, text: str) -> str:
        """Hide every string but a key that the source spells out."""

        def shown(match: re.Match[str]) -> str:
            is_key = _is_subscript(match) and match["text"] in self._keys
            is_name = match.string.endswith(_BEFORE_NAMES, 0, match.start())
            return match[0] if is_key or is_name else HIDDEN

        return self.name(_QUOTED.sub(shown, text))

    def line(self, source: Source) -> str:
        """Return a line of source, keeping its strings only if it ran and they are unguarded."""

        def shown(match: re.Match[str]) -> str:
            text = match["text"]
            is_public = text not in self._values and "\\" not in text and not re.match(_ROOT, text)
            is_key = _is_subscript(match) and text in self._keys
            is_kept = not text or is_key or (is_public and source in self._sources)
            return match[0] if is_kept else f"{match['quote']}{HIDDEN}{match['quote']}"

        return self.name(_LITERAL.sub(shown, _indented(source)))

    def name(self, text: str) -> str:
        """Hide only paths and values of the environment."""
        return self._anywhere.sub(HIDDEN, _PATH.sub("<path>", text))


def _indented(source: Source) -> str:
    """Return a line as its file has it. One from an archive has only its own text."""
    if isinstance(source, Quoted):
        return source.text
    return linecache.getline(source.file, source.line).rstrip()


def _is_subscript(match: re.Match[str]) -> bool:
    before = match.string[max(match.start() - 2, 0) : match.start()]
    return bool(re.fullmatch(r"[\w)\]]\[", before)) and match.string.startswith("]", match.end())


def _pattern(texts: Iterable[str]) -> re.Pattern[str]:
    """Match a long text anywhere, and a shorter numeral where it is a whole number."""
    choices = [
        re.escape(text) if len(text) >= _LEAST_LENGTH else rf"(?<![\w.%]){re.escape(text)}(?!\d)"
        for text in sorted(set(texts), key=len, reverse=True)
        if len(text) >= _LEAST_LENGTH or _NUMERAL.fullmatch(text)
    ]
    return re.compile("|".join(choices) or "(?!)")


def _texts_of(recipe: r.Recipe) -> Iterator[str]:
    """Yield the strings that a recipe guards or stores, but not the keys of dicts it reads."""
    keys = {slot for step in recipe.before if isinstance(step, r.Entries) for slot in step.keys}
    for step in (*recipe.before, *recipe.after):
        if isinstance(step, r.Known) or (isinstance(step, r.Is | r.Equals) and step.of not in keys):
            yield from _texts_in(step.value)


def _texts_in(value: Any) -> Iterator[str]:
    if type(value) in (tuple, frozenset):
        for item in value:
            yield from _texts_in(item)
    elif type(value) in (str, bytes):
        yield value if type(value) is str else value.decode(errors="replace")

"""Turns the routes by which a walk reaches objects into the paths that a person would write.

A route, such as `args[0]._modules['fc']._parameters['weight']`, is cheap to make and identifies a
place. Its path, `model.fc.weight`, is worked out only when a message needs it.
"""

import inspect
import re
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ostinato.interrupts import reraise_interrupt
from ostinato.record.state.kinds import Transparent

#: Matches a subscript, whose key may be a string with brackets in it.
SUBSCRIPT = r"""\[(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^\[\]'"])*\]"""
#: Matches the route to the name of a keyword argument.
KEYWORD = re.compile(r"kwargs\.keys\(\)\[(\d+)\]")
_ROUTE = re.compile(rf"<?\w+>?(?:\.\w+|\.<\w+>|\(\)|{SUBSCRIPT})*")
_ARGUMENT = re.compile(r"args\[(\d+)\]|kwargs\['([^'\\]*)'\]")
_REGISTERED = re.compile(r"\._(?:modules|parameters|buffers)\['(\w+)'\]")
_IN_A_MODULE = re.compile(r"\._(?:parameters|buffers)\['\w+'\]$")
_WRAPPED = re.compile(r"\(\)(?=\.)")
_VARIABLE = re.compile(r"<?\w+>?(?:\.__func__|\.func)*(?:\.<(\w+)>|\.__globals__\.(\w+))")
_OWNER = re.compile(r"\w+\.__self__\b")
_KEY = re.compile(r"(.*)\.keys\(\)(?=\[\d+\])")
_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@dataclass(eq=False)
class Spelling:
    """What a function calls its arguments, and what one walk found to have better names."""

    #: The names of the positional arguments. One that the user does not pass is in `<>`.
    parameters: tuple[str, ...] = ()
    #: The name of the parameter that takes any more of them.
    rest: str = "args"
    #: The names of the arguments that may be given by name, and of the parameter that takes others.
    keywords: frozenset[str] = frozenset()
    other_keywords: str = "kwargs"
    #: Whether the first argument is a region, whose variables go by their own names.
    is_region: bool = False
    #: By the first route to an object, the other routes that lead to it.
    others: dict[str, list[str]] = field(default_factory=dict)
    #: By the route to a dict's value, the route to the object that is its key.
    keys: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def of(fn: Any) -> "Spelling":
        """Return the spelling for a function or a module."""
        hidden = fn._own_parameters if issubclass(type(fn), Transparent) else ()
        fn = fn.__wrapped__ if hidden else fn
        try:
            signature = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn)
        except Exception as error:  # Any attribute of the user's object can raise.
            reraise_interrupt(error)
            return Spelling(hidden)
        every = signature.parameters.values()
        names = [each.name for each in every if each.kind <= each.POSITIONAL_OR_KEYWORD]
        by_kind = {each.kind: each.name for each in every}
        return Spelling(
            (*hidden, *names),
            by_kind.get(inspect.Parameter.VAR_POSITIONAL, "args"),
            frozenset(each.name for each in every if each.kind in _BY_NAME),
            by_kind.get(inspect.Parameter.VAR_KEYWORD, "kwargs"),
        )

    def for_a_walk(self) -> "Spelling":
        """Return a copy that knows only the arguments."""
        return replace(self, others={}, keys={})

    def __call__(self, text: str, renames: bool = True) -> str:
        """Return `text` with a path for each route. Unless it `renames`, each keeps its course."""
        return _ROUTE.sub(lambda found: self._path(found[0], renames), text)

    def _path(self, route: str, renames: bool) -> str:
        for at in range(len(route), 0, -1) if renames and (self.others or self.keys) else ():
            if route[at - 1] == "]" and (start := self._renamed(route[:at])):
                return _tidied(start + route[at:])
        if keyword := KEYWORD.fullmatch(route):
            return f"the name of keyword argument {int(keyword[1]) + 1}"
        if given := _ARGUMENT.match(route):
            name = self._parameter(int(given[1])) if given[1] else self._keyword(given[2])
            route = name + route[given.end() :]
        route = _WRAPPED.sub("", route).removeprefix("__main__.")
        while variable := _VARIABLE.match(route):
            route = (variable[1] or variable[2]) + route[variable.end() :]
        if owner := _OWNER.match(route):
            route = "self" + route[owner.end() :]
        return _tidied(route)

    def _parameter(self, index: int) -> str:
        extra = index - len(self.parameters)
        return self.parameters[index] if extra < 0 else f"{self.rest}[{extra}]"

    def _keyword(self, name: str) -> str:
        """A name that the function lacks may be the user's data, so it stays in quotes."""
        return name if name in self.keywords else f"{self.other_keywords}['{name}']"

    def _renamed(self, route: str) -> str | None:
        """Return a better path than the route's own, if there is one."""
        if (key := self.keys.get(route)) and not _KEY.match(key := self._best(key)):
            holder = route[: route.rindex("[")]
            return f"{self._path(holder, True)}[{self._path(key, False)}]"
        best = self._best(route)
        return None if best == route else self._path(best, False)

    def _best(self, route: str) -> str:
        """Return an object's route as an argument, as a module's tensor, or at least not a key."""

        def rank(each: str) -> tuple[bool, ...]:
            return not _ARGUMENT.fullmatch(each), not _IN_A_MODULE.search(each), ".keys()[" in each

        return min([route, *self.others.get(route, ())], key=rank)


def _tidied(path: str) -> str:
    path = _REGISTERED.sub(lambda at: f"[{at[1]}]" if at[1].isdigit() else f".{at[1]}", path)
    return _KEY.sub(r"list(\1)", path, count=1)

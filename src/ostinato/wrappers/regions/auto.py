"""Finds the hot code of a program that wraps nothing, and replays it in regions."""

import ast
import logging
from types import CodeType
from typing import Any

from ostinato.diagnostics import refusal_for
from ostinato.replay import policy
from ostinato.report.regions import as_data
from ostinato.wrappers.regions import source
from ostinato.wrappers.regions.callbacks import callbacks_in
from ostinato.wrappers.regions.program import Regions
from ostinato.wrappers.regions.sampler import Sampler
from ostinato.wrappers.regions.summary import summarise

_log = logging.getLogger("ostinato")


class Auto:
    """A context in which a script or a notebook's cell runs with gates.

    There are three ways to a hot loop. Gated code follows its own calls into the user's functions.
    A function that the script hands to a launcher is gated beforehand. And a loop that a library
    owns is found by looking at the stack now and then.
    """

    def __init__(self) -> None:
        self.regions = Regions(policy.AUTO)
        self._sampler = Sampler(self.regions)

    def __enter__(self) -> "Auto":
        # A script that logs at INFO has not asked for our logs. One that sets our level has.
        self._level = _log.level
        _log.setLevel(self._level or logging.WARNING)
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._sampler.stop()
        if _log.level == logging.WARNING:
            _log.setLevel(self._level)

    def summary(self) -> dict[str, Any]:
        """Return the regions so far, and the lines between them, as plain data."""
        return as_data(summarise(self.regions))

    def gate(self, tree: ast.Module, code: CodeType, scope: dict[str, Any]) -> CodeType:
        """Return code to run once in `scope`, in place of the `code` that `tree` compiled to."""

        def for_callback(inner: CodeType) -> CodeType:
            is_wanted = (inner.co_qualname, inner.co_firstlineno) in callbacks
            return (is_wanted and self.regions.shared(inner, scope)) or inner

        self._sampler.scope = scope
        try:
            callbacks = callbacks_in(tree)
            unit = self.regions.add(source.of_module(tree, code))
            return source.mapped(unit.module_code(scope), for_callback) if unit else code
        except Exception as error:
            refusal_for(error, f"the gating of {code.co_filename}")
            return code

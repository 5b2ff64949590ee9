"""Runs two copies of a program, one of them wrapped, and makes each change to both."""

import warnings

import torch
from support.same import outcome

import ostinato
from ostinato.diagnostics import Refusal
from states.holders import PRELUDE

_PRELUDE = compile(PRELUDE, "prelude.py", "exec")


def stop_recording(wrapper):
    """A call that misses then runs eagerly at once, so that trying a change costs little."""
    wrapper._cache.disable(Refusal("the test has stopped it"))


class _Copy:
    def __init__(self, code, wrap):
        self.scope = {"__name__": "program", "__file__": "program.py"}
        exec(_PRELUDE, self.scope)
        exec(code, self.scope)
        fn, self.arguments, self.scope["roots"] = self.scope["build"]()
        self.fn = wrap(fn)

    def call(self, observations):
        result = outcome(self.fn, torch.arange(3.0), *self.arguments)
        return repr([result, *(eval(leaf, self.scope) for leaf in observations)])


def check(program):
    """Return "replayed" or why not. Raise `AssertionError` if a call differs from eager's."""
    code = compile(program.source, "program.py", "exec")
    observations = [compile(leaf, "test.py", "eval") for leaf in program.observations]
    eager, wrapped = copies = _Copy(code, lambda fn: fn), _Copy(code, ostinato.jit)

    def compare(after):
        expected, found = (copy.call(observations) for copy in copies)
        assert found == expected, f"{program.source}\n\nafter {after}:\n{found}\n{expected}"

    with warnings.catch_warnings(action="ignore"):
        for _ in range(8):
            compare("no change")
            if wrapped.fn.stats.replays:
                break
        else:
            refusal = wrapped.fn._cache.stats.last_refusal
            return refusal.reason if refusal else "it never settles"
        stop_recording(wrapped.fn)
        for statements in program.changes:
            for statement in statements:
                for copy in copies:
                    exec(statement, copy.scope)
                compare(statement)
    assert not isinstance(outcome(eager.fn, torch.ones(3), *eager.arguments), tuple), program.source
    return "replayed"

"""CPython's own tests of the language pass with gates, and with every possible region."""

import ast
import doctest
import functools
import gc
import importlib.util
import inspect
import sys
import traceback
import types
import unittest
import warnings
from pathlib import Path

import pytest
from support import outlining

from ostinato.patches import patched
from ostinato.wrappers.regions import gates

#: Each module, with the fewest regions that must run in it, however it is cut.
MODULES = {
    "test_scope": 90,
    "test_grammar": 110,
    "test_with": 100,
    "test_exceptions": 200,
    "test_generators": 130,
    "test_super": 40,
    "test_patma": 250,
    "test_named_expressions": 55,
}
_TRACED = """
    default_capture default_wildcard no_default only_default_capture only_default_wildcard
    unreachable_code
"""
_ENDED_FRAME = "it reads where a traceback's frame ended, and a region ends before its function"
#: These look at a function from outside, so nothing in its source says that it should be declined.
CANNOT_PASS = {
    **{
        f"test_{name}": "it counts the events of a trace function, and gates repeat some lines"
        for name in _TRACED.split()
    },
    "test_lineno_in_try": _ENDED_FRAME,
    "test_lineno_after_other_except": _ENDED_FRAME,
    "test_missing_lineno_shows_as_none": "it erases a function's lines, but not its regions'",
    "test_funcdef": "it reads `co_varnames`, where gates have one more variable",
    "test_name_error_suggestions": "Python 3.11 suggests no name of a cell",
    "testSettingException": "it expects Python 3.11 to make an exception in the raising frame",
    "test_recursion_in_except_handler": "it leaves ten frames of stack, too few to outline in",
}


def failures(spec, code_for, example_for=lambda code: code):
    """Run a module's tests and doctests. Return the traceback of each that fails, by its name."""
    module, result = types.ModuleType(spec.name), unittest.TestResult()
    module.__file__, module.__package__ = spec.origin, spec.parent
    with (
        pytest.MonkeyPatch.context() as patch,
        patched(doctest, "compile", lambda *args: example_for(compile(*args))),
        warnings.catch_warnings(action="ignore"),
    ):
        patch.setitem(sys.modules, spec.name, module)
        # One test makes all frames at each allocation. To find their source too takes minutes.
        patch.setattr(inspect, "stack", lambda: list(traceback.walk_stack(inspect.currentframe())))
        exec(code_for(vars(module)), vars(module))
        tests = cases_in(unittest.TestLoader().loadTestsFromModule(module))
        gc.freeze()  # Many of the tests collect, which is slow with all of torch to look through.
        try:
            unittest.TestSuite(t for t in tests if name_of(t) not in CANNOT_PASS).run(result)
        finally:
            gc.unfreeze()
    assert result.testsRun
    return {name_of(test): text for test, text in result.failures + result.errors}


def cases_in(suite):
    for each in suite:
        yield from cases_in(each) if isinstance(each, unittest.TestSuite) else [each]


def name_of(test):
    return getattr(test, "test_case", test).id().rpartition(".")[2]


@pytest.mark.parametrize("name", MODULES)
def test_cpythons_own_tests(name):
    pytest.importorskip("test.support", reason="this Python comes without its own tests")
    spec = importlib.util.find_spec(f"test.{name}") or pytest.skip(f"this Python has no {name}")
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(Path(spec.origin).read_bytes())
        code = compile(tree, spec.origin, "exec")
    failing_plainly = failures(spec, lambda scope: code)
    outliner, unexpected = outlining.Outlining(outlining.no_cuts), []

    def check(label):
        module = functools.partial(outliner.module, tree, code)
        found = failures(spec, module, lambda example: outliner.functions_in(example, {}))
        for test in found.keys() - failing_plainly.keys():
            unexpected.append(f"{test}, with {label}:\n{found[test]}")

    check("no regions")
    with patched(gates, "is_being_recorded", lambda: True):
        check("the gates passed by")
    for way in outlining.WAYS_TO_CUT:
        outliner.cut(way)
        check(way.__name__)
        assert len(outliner.ran) >= MODULES[name]
    if unexpected:
        pytest.fail("\n".join(sorted(unexpected)), pytrace=False)

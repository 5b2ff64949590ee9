"""Set-up that all tests share."""

import os

import pytest
import torch

from ostinato import config

config.self_checks = True

# Triton reads this once, when it is first imported, which torch's own compiler may do.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_addoption(parser):
    parser.addoption("--quick-start", action="store_true", help="start with unoptimised code")


def pytest_ignore_collect(collection_path, config):
    """`pytest -m cuda` imports no other test, so it needs none of the packages that those do."""
    if config.option.markexpr == "cuda" and collection_path.name.startswith("test_"):
        return collection_path.parent.name != "cuda" or collection_path.name != "test_steps.py"
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture(scope="session", autouse=True)
def temporary_cache_folder(tmp_path_factory):
    """No test reads or fills the user's own cache of machine code."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OSTINATO_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def optimised_code(request):
    """Tests run the code that a program spends its life in, unless `--quick-start` is given.

    `cpu/test_quick_start.py`, and each test that starts a process, runs the unoptimised code too.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(config, "starts_unoptimised", lambda: request.config.option.quick_start)
        yield


@pytest.fixture(scope="session", autouse=True)
def every_graph_reads_back():
    """Whatever a test has the passes work on, and what they make of it, must survive printing."""
    from ostinato import Graph, passes
    from ostinato.ir.polynomial import Polynomial

    def read_back(graph):
        # While it is compiled for all sizes at once, its sizes are no expressions and have no text.
        values = (*graph.inputs, *(each for node in graph.nodes for each in node.results if each))
        if not any(isinstance(n, Polynomial) for value in values for n in value.type.sizes):
            assert Graph.parse(str(graph)) == graph

    def stages(graph, for_gpu=False, original=passes.stages):
        read_back(graph)
        for stage in original(graph, for_gpu):
            yield stage
        read_back(stage[1])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passes, "stages", stages)
        yield


@pytest.fixture(autouse=True)
def no_debt_from_other_tests():
    """What earlier tests have wasted would lower the allowance of this one's functions."""
    from ostinato.replay import budget

    budget.process.debt = 0.0


@pytest.fixture(autouse=True)
def no_plans_from_other_tests(request):
    """A plan that another test has cached would spare this one its passes and compiles."""
    from ostinato.runtime.plans import cache

    settings = cache._settings
    cache._kept.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "_settings", lambda: (*settings(), request.node.nodeid))
        yield


@pytest.fixture(autouse=True)
def no_entries_from_other_tests():
    """The cases of one test wrap the same code, and must each record for themselves."""
    from ostinato.replay import siblings

    siblings.forget()

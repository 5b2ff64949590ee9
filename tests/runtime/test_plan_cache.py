"""The cache of plans: a hit runs no pass, and is never another graph's plan."""

import gc
import os
import pickle
import runpy
import subprocess
import sys
import weakref
import zlib
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ostinato
from ostinato import Graph, passes
from ostinato.cpu import cache as disk
from ostinato.ir.prims import Exit
from ostinato.ir.specialise import Sizes
from ostinato.replay import siblings
from ostinato.replay.compiler import compile_graph
from ostinato.replay.lowering import Symbols
from ostinato.runtime.plans import cache, compile_for_cpu, storage
from ostinato.runtime.plans.keys import GraphKey

pytestmark = pytest.mark.filterwarnings("error::ostinato.EagerWarning")


@pytest.fixture
def optimised(monkeypatch):
    """The graphs that the passes have been given."""
    graphs, stages = [], passes.stages
    monkeypatch.setattr(passes, "stages", lambda *args: graphs.append(args[0]) or stages(*args))
    return graphs


@pytest.fixture(params=["process", "disk"])
def restart(request, monkeypatch):
    """Leaves only one of the two places to find a plan in."""
    if request.param == "process":
        monkeypatch.setenv("OSTINATO_CACHE_DIR", "")

    def restart():
        siblings.forget()
        if request.param == "disk":
            cache._kept.clear()

    return restart


def replayed(fn, *args):
    fast = ostinato.jit(fn)
    for _ in range(5):
        found = fast(*args)
    assert fast.stats.replays
    assert_close(found, fn(*args), equal_nan=True)
    return fast


def counts(fast):
    return fast.stats.compiles, fast.stats.cache_hits


WRAPPERS = {
    "jit": lambda model, x: ostinato.jit(model),
    "trace": lambda model, x: ostinato.trace(model, (x,)),
    "backend": lambda model, x: torch.compile(model, backend="ostinato", dynamic=False),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_another_model_runs_no_pass_forward_or_backward(wrap, restart, optimised, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    for seed in range(2):
        restart()
        optimised.clear()
        torch.manual_seed(seed)
        model, x = nn.Sequential(nn.Linear(3, 5), nn.Tanh()), torch.randn(2, 3)
        fast = wrap(model, x)
        for _ in range(6):
            found, expected = (f(x).square().sum() for f in (fast, model))
            assert_close(*(torch.autograd.grad(y, model[0].weight) for y in (found, expected)))
        torch.compiler.reset()
        assert len(optimised) == 0 if seed else len(optimised) >= 2


def test_a_hit_is_counted_and_replays_the_same_calls(restart):
    first = replayed(lambda x: x.sin() + 1, torch.ones(3))
    restart()
    second = replayed(lambda y: y.sin() + 1, torch.zeros(3))
    assert (counts(first), counts(second)) == ((1, 0), (0, 1))
    assert first.stats.replays == second.stats.replays
    assert "1 cache hit took" in second.explain()


def test_a_second_process_runs_no_llvm(tmp_path):
    program = (
        "import torch, ostinato\n"
        "from ostinato.cpu import linker\n"
        "import sys\n"
        "if sys.argv[1:]: linker.Module.__init__ = None\n"
        "f = ostinato.jit(lambda x: x.cumsum(0) * torch.rand(3).ceil(), strict=True)\n"
        "print([f(torch.ones(3)) for _ in range(5)][-1].tolist(), f.stats.compiles)\n"
        "assert ('ostinato.passes.rules' in sys.modules) == bool(f.stats.compiles)"
    )
    environment = os.environ | {"OSTINATO_CACHE_DIR": str(tmp_path)}
    for extra, compiles in (([], 1), (["warm"], 0)):
        out = subprocess.check_output([sys.executable, "-c", program, *extra], env=environment)
        assert out.decode().strip() == f"[1.0, 2.0, 3.0] {compiles}"


X = torch.tensor([[-0.0, 1.0], [2.0, 3.0]])
NEAR_TWINS = {
    "signed zero": ((lambda x: 1 / (x + 0.0), X), (lambda x: 1 / (x + -0.0), X)),
    "int and float": ((lambda x: x * 2, X.long()), (lambda x: x * 2.0, X.long())),
    "strides": ((lambda x: x + 1, X), (lambda x: x + 1, X.t())),
    "offset": ((lambda x: x[0] * 2, X), (lambda x: x[1] * 2, X)),
    "operand order": ((lambda x: x - x.exp(), X), (lambda x: x.exp() - x, X)),
    "keyword": (
        (lambda x: x.div(2, rounding_mode="floor"), -X),
        (lambda x: x.div(2, rounding_mode="trunc"), -X),
    ),
    "constant": ((lambda x: x * torch.tensor([2.0]), X), (lambda x: x * torch.tensor([3.0]), X)),
}


@pytest.mark.parametrize("twins", NEAR_TWINS.values(), ids=NEAR_TWINS)
def test_graphs_that_differ_a_little_have_plans_of_their_own(twins):
    assert [counts(replayed(*twin)) for twin in twins] == [(1, 0), (1, 0)]


def test_the_default_dtype_is_in_the_key():
    graph = Graph.parse(
        "graph(%0: i64[2]):\n  %1: bool[2] = aten.gt.Scalar(%0, 16777216.5)\n  return %1"
    )
    x, found = torch.tensor([2**24, 2**24 + 1]), []
    try:
        for dtype in (torch.float32, torch.float64):
            torch.set_default_dtype(dtype)
            found += compile_for_cpu(graph)(x)
            assert_close(found[-1], x > 16777216.5)
    finally:
        torch.set_default_dtype(torch.float32)
    assert not torch.equal(*found)


def test_lines_are_the_callers_own(restart):
    def first(x, at):
        y = torch.linalg.eigvalsh(x)
        return x[at] * y

    def second(x, at):
        z = torch.linalg.eigvalsh(x)
        return x[at] * z

    replayed(first, X, torch.tensor([1]))
    restart()
    fast = replayed(second, X, torch.tensor([1]))
    assert counts(fast) == (0, 1)
    text = fast.explain() + str(fast.profile(X, torch.tensor([1])))
    assert "z = torch.linalg.eigvalsh(x)" in text and "y = " not in text and "* y" not in text
    with pytest.raises(Exit) as raised:
        fast._cache.entries[0].executables[0](X, torch.tensor([7]))
    assert raised.value.sources[0].text == "return x[at] * z"


def test_generators_are_the_callers_own(restart):
    for seed in range(2):
        restart()
        ours, theirs = (torch.Generator().manual_seed(seed) for _ in range(2))
        fast = ostinato.jit(lambda x, g: x + torch.rand(2, generator=g))
        for _ in range(5):
            assert_close(fast(X, ours), X + torch.rand(2, generator=theirs))
    assert counts(fast) == (0, 1)


def test_a_table_that_a_pass_made_comes_back(restart):
    for _ in range(2):
        restart()
        fast = replayed(lambda x: x + torch.linspace(0.1, 0.7, 2), X)
    assert counts(fast) == (0, 1)


def test_constants_and_lines_are_neither_stored_nor_kept_alive():
    model = nn.Linear(2, 2).requires_grad_(False)
    fast = replayed(lambda x, model=model: model(x) * torch.tensor([1234.5, 6789.5]), X)
    (stored,) = map(zlib.decompress, cache._kept.values())
    assert torch.tensor([1234.5]).numpy().tobytes() not in stored and b"test_plan" not in stored
    nodes = fast._cache.entries[0].recording.graph.nodes
    (constant,) = (a for node in nodes for a in node.args if isinstance(a, torch.Tensor))
    held = [weakref.ref(constant), weakref.ref(model)]
    del fast, model, nodes, constant
    siblings.forget()
    gc.collect()
    assert [each() for each in held] == [None, None]


def test_packed_weights_are_never_taken_for_each_other():
    for seed in range(2):
        torch.manual_seed(seed)
        weight = torch.quantize_per_tensor(torch.randn(3, 2), 0.05, 0, torch.qint8)
        packed = torch.ops.quantized.linear_prepack(weight, None)
        fast = replayed(lambda x, w=packed: torch.ops.quantized.linear_dynamic(x, w, True), X)
        assert counts(fast) == (1, 0)


def test_the_process_keeps_only_the_latest_plans(monkeypatch):
    monkeypatch.setenv("OSTINATO_CACHE_DIR", "")
    monkeypatch.setattr(cache, "LIMIT_BYTES", 4000)

    def is_cached(size):
        return compile_for_cpu(Graph.parse(f"graph(%0: f32[{size}]):\n  return %0")).was_cached

    assert not any(is_cached(size) for size in range(1, 40))
    assert 0 < sum(map(len, cache._kept.values())) <= 4000
    assert (is_cached(39), is_cached(1)) == (True, False)


class Foreign:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("kind", ["garbage", "truncated", "no plan", "foreign"])
def test_an_entry_that_is_no_plan_costs_a_compile(kind, tmp_path):
    replayed(lambda x: x.cos(), X)
    ((name, stored),) = cache._kept.items()
    contents = {
        "garbage": b"garbage",
        "truncated": zlib.compress(zlib.decompress(stored)[:-20]),
        "no plan": zlib.compress(pickle.dumps([1])),
        "foreign": zlib.compress(pickle.dumps(Foreign(tmp_path / "made"))),
    }
    disk.write(name, contents[kind])
    for expected in ((1, 0), (0, 1)):
        cache._kept.clear()
        siblings.forget()
        assert counts(replayed(lambda x: x.cos(), X)) == expected
    assert not (tmp_path / "made").exists()


def test_a_plan_with_every_sort_of_step_reads_back():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.MaxPool2d(2), nn.Flatten(2), nn.Dropout())

    def step(x, log):
        y = model(x)
        y = nn.functional.scaled_dot_product_attention(*[y[None]] * 3)
        log.view(torch.int32).add_(1)
        return torch.autograd.grad(y.cummax(1)[0].sum(), model[0].weight), x * 1j

    fast = ostinato.jit(step)
    for _ in range(4):
        fast(torch.ones(1, 1, 6, 6), torch.zeros(2))
    (entry,) = fast._cache.entries
    plan, key = entry.executables[0].plan, GraphKey(entry.recording.graph)
    assert str(storage.load(storage.dump(plan, key.positions), key.borrowed)) == str(plan)


def test_symbolic_sizes_are_found_from_other_first_sizes(restart, optimised):
    for seed, lengths in enumerate([(5, 9, 7, 12, 20, 6, 33), (21, 4, 11, 8, 30, 3, 17)]):
        restart()
        optimised.clear()
        torch.manual_seed(seed)
        layer = nn.Linear(4, 4)

        def attend(x, layer=layer):
            y = layer(x)
            return (y @ y.T / x.shape[0] ** 0.5).softmax(1)[: x.shape[0] // 2].mean(0)

        fast = ostinato.jit(attend)
        for length in lengths:
            x = torch.randn(length + 1, 4)
            found, expected = fast(x), attend(x)
            assert_close(found, expected)
            assert_close(*(torch.autograd.grad(y[0], layer.weight) for y in (found, expected)))
        assert fast.stats.replays >= 3 and counts(fast) == (1 - seed, seed)
    assert not optimised


def test_a_symbolic_plan_serves_only_its_own_range(restart):
    graph = Graph.parse(
        "graph(%0: f32[s0]):\n"
        "  %1: f32[s0] = aten.clone.default(%0)\n"
        "  %2: f32[4] in %1 = aten.slice.Tensor(%1, 0, 0, 4)\n"
        "  %3: f32[4] in %1 = aten.neg_.default(%2) writes %2\n"
        "  %4: f32[2] in %1 + (s0 - 2) = aten.slice.Tensor(%1, 0, -2)\n"
        "  %5: f32[2] = aten.mul.Tensor(%4, 2)\n"
        "  return %5"
    )
    found = []
    for size in (5, 9, 5, 12):
        restart()
        sizes, x = Sizes({"s0": size}), torch.arange(float(size))
        program = compile_graph(graph, Symbols(sizes, ()))
        assert_close(program(x, sizes)[0], torch.cat([-x[:4], x[4:]])[-2:] * 2)
        found.append(program.was_cached)
    assert found == [False, False, True, True]


def test_rules_can_be_imported_again_after_an_interrupt():
    from ostinato.passes import rules

    before = dict(rules.GENERAL)
    try:
        for path in Path(rules.__file__).parent.glob("[!_]*.py"):
            if path.stem != "table":
                runpy.run_path(path, run_name=f"{rules.__name__}.{path.stem}")
        assert rules.GENERAL.keys() == before.keys()
        with pytest.raises(AssertionError, match="two rules"):
            rules.table.decomposes(torch.ops.aten.add)(lambda a, b: a)
    finally:
        rules.GENERAL.update(before)

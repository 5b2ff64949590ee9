"""Gated code that has taken the place of a function's own serves all that may meet the function."""

import bdb
import pickle
import subprocess
import sys
import threading

import cloudpickle
import pytest
import torch

from ostinato.replay.policy import RegionPolicy
from ostinato.wrappers.regions.program import Regions

LOG = []


def layers(x: torch.Tensor, count: int = 2) -> torch.Tensor:
    for _ in range(count):
        x = (x * 2 + 1).tanh()
    if count > 5:
        x = -x
    y = x.sigmoid() * x
    return torch.stack([y * j for j in range(3)]).sum(0)


def with_a_break(x):
    y = (x * 2 + 1).tanh()
    print(end="")
    try:
        z = (y * y - x).sigmoid()
    finally:
        LOG.append(1)
    for j in range(2):
        z = (z * y + j).tanh()
        print(end="")
    return z


def shows_its_variables(x):
    y = (x * 2 + 1).tanh()
    b = a = y * y + x
    return dict(locals())


def passes_on(*args, **kwargs):
    x = args[0]
    return (x * 2 + 1).tanh() * x


class Scaled(torch.nn.Linear):
    def forward(self, x):
        w = (self.weight * 2 + 1).tanh()
        w = (w.sin() * w.cos() + w.square()).tanh() - w / 2
        print(end="")
        return (super().forward(x) @ w).sigmoid() * 2


@pytest.fixture
def share(monkeypatch):
    """Gives a function gated code, and calls it until its regions replay."""
    regions = Regions(RegionPolicy())

    def share(function, *args):
        gated = regions.shared(function.__code__, function.__globals__)
        monkeypatch.setattr(function, "__code__", gated)
        for _ in range(8):
            function(*args)
        assert regions.replays
        return regions

    yield share
    torch.compiler.reset()


def inputs():
    return torch.randn(3, 3, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("function", [layers, with_a_break, passes_on, shows_its_variables])
def test_torch_compile_finds_the_same_graphs(share, function):
    def compiled():
        graphs = []

        def backend(graph, inputs):
            graphs.append([node.target for node in graph.graph.nodes if "call" in node.op])
            return graph

        torch.compiler.reset()
        wrapped = torch.compile(function, backend=backend)
        return [wrapped(inputs()) for _ in range(6)], graphs

    expected, graphs = compiled()
    share(function, inputs())
    found, gated_graphs = compiled()
    torch.testing.assert_close(found, expected)
    assert gated_graphs == graphs


@pytest.mark.parametrize(
    "convert",
    [
        torch.jit.script,
        lambda f: torch.jit.trace(f, inputs()),
        lambda f: torch.fx.symbolic_trace(lambda x: f(x)),
        lambda f: torch.func.vmap(f),
    ],
    ids=["script", "trace", "fx", "vmap"],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchs_other_tools_see_every_operator(share, convert):
    x = inputs() + 1
    expected = layers(x)
    share(layers, inputs())
    torch.testing.assert_close(convert(layers)(x), expected)


def test_fx_follows_variable_arguments(share):
    expected = torch.fx.symbolic_trace(passes_on).code
    share(passes_on, inputs())
    assert torch.fx.symbolic_trace(passes_on).code == expected


@pytest.mark.parametrize("grad", [False, True])
def test_fx_and_export_see_the_work_on_parameters(share, grad):
    module, x = Scaled(3, 3), inputs()
    with torch.set_grad_enabled(grad):
        expected = (
            torch.fx.symbolic_trace(module).code,
            str(torch.export.export(module, (x,)).graph),
        )
        share(Scaled.forward, module, x)
        for _ in range(6):
            assert torch.fx.symbolic_trace(module).code == expected[0]
        assert str(torch.export.export(module, (x,)).graph) == expected[1]


def test_cloudpickle_gives_a_function_that_needs_no_ostinato(share):
    scale = 3

    def local(x):
        y = (x * scale + 1).tanh()
        return y * x, sorted(locals())

    x = inputs()
    expected, names = local(x)
    share(local, x)
    program = (
        "import pickle, sys; sys.modules['ostinato'] = None; f, x = pickle.load(sys.stdin.buffer);"
        "pickle.dump(f(x), sys.stdout.buffer)"
    )
    given = cloudpickle.dumps((local, x))
    done = subprocess.run([sys.executable, "-c", program], input=given, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    found, found_names = pickle.loads(done.stdout)
    torch.testing.assert_close(found, expected)
    assert found_names == names


def lines_run(function, *args):
    """Return the results of some calls, and the lines that a trace function saw in each."""
    results, lines, earlier = [], [], sys.gettrace()

    def trace(frame, event, arg):
        if frame.f_code.co_name != function.__name__:
            return None
        if event == "line":
            lines[-1].add(frame.f_lineno)
        return trace

    sys.settrace(trace)
    try:
        for _ in range(10):
            lines.append(set())
            results.append(function(*args))
            assert sys.gettrace() is trace
    finally:
        sys.settrace(earlier)
    return results, lines


@pytest.mark.parametrize("function", [layers, with_a_break])
def test_a_trace_function_sees_the_lines_that_run(monkeypatch, function):
    expected, lines = lines_run(function, inputs())
    regions = Regions(RegionPolicy())
    monkeypatch.setattr(function, "__code__", regions.shared(function.__code__, globals()))
    found, gated_lines = lines_run(function, inputs())
    torch.testing.assert_close(found, expected)
    assert gated_lines[0] == set().union(*gated_lines) == lines[0]
    assert regions.replays


def test_a_debugger_stops_at_a_line_and_changes_a_variable(share):
    line = with_a_break.__code__.co_firstlineno + 2

    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            if frame.f_lineno == line:
                frame.f_locals["y"] = torch.ones(3, 3)
            self.set_continue()

    def debugged():
        debugger, earlier = Debugger(), sys.gettrace()
        debugger.set_break(__file__, line)
        try:
            return debugger.runcall(with_a_break, inputs())
        finally:
            debugger.clear_all_breaks()
            sys.settrace(earlier)

    expected = debugged()
    assert not torch.allclose(expected, with_a_break(inputs()))
    share(with_a_break, inputs())
    torch.testing.assert_close(debugged(), expected)


def test_threads_survey_record_and_replay_at_once(monkeypatch):
    given = [inputs() + at for at in range(4)]
    expected = [[with_a_break(x)] * 150 for x in given]
    regions = Regions(RegionPolicy())
    monkeypatch.setattr(with_a_break, "__code__", regions.shared(with_a_break.__code__, globals()))
    found, barrier, interval = [[] for _ in given], threading.Barrier(4), sys.getswitchinterval()

    def work(x, results):
        barrier.wait()
        results += [with_a_break(x) for _ in range(150)]

    threads = [threading.Thread(target=work, args=pair) for pair in zip(given, found)]
    LOG.clear()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    work_alone = [with_a_break(given[0]) for _ in range(150)]
    torch.testing.assert_close([*found, work_alone], [*expected, expected[0]])
    assert len(LOG) == 5 * 150
    assert regions.replays

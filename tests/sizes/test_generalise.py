"""A graph is recorded at one size, compiled once, and compared with eager at others."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ostinato.diagnostics import Unsupported
from ostinato.ir.graph import leaves
from ostinato.ir.prims import Exit
from ostinato.ir.sizes import show
from ostinato.ir.specialise import Unfit, bind
from ostinato.record.known_graph import KnownGraph
from ostinato.record.recorder import Recorder
from ostinato.record.sizes.generalise import generalise
from ostinato.replay.compiler import compile_graph
from ostinato.replay.lowering import Symbols


def general(fn, *tensors, dynamic=None):
    """The graph, and the tensors that it takes after those of `fn`."""

    def call(*given):  # Both runs then have the same innermost line.
        return fn(*given)

    recorder = Recorder(tensors)
    graph = recorder.record(call, *tensors)
    inputs, tape = list(recorder.memory.inputs.values()), recorder.tape
    found = generalise(graph, inputs, call, dynamic or [None] * len(tensors), tape.answers)
    return found, inputs[len(tensors) :]


def agrees(fn, example, others, dynamic=None):
    """Gives the program, after it has matched eager on tensors of each of the other shapes."""
    graph, rest = general(fn, *map(torch.randn, example), dynamic=dynamic)
    sizer, program = KnownGraph(graph).sizer, None
    for shapes in others:
        given = list(map(torch.randn, shapes))
        copies = [tensor.clone() for tensor in given]
        torch.manual_seed(1)
        expected = [tensor.detach() for tensor in leaves(fn(*copies))]
        torch.manual_seed(1)
        sizes = sizer(*given, *rest)
        program = program or compile_graph(graph, Symbols(sizes, graph.assumptions))
        torch.testing.assert_close(program(*given, *rest, sizes), expected, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(given, copies)
    return program


def rows_zeroed(x):
    for i in range(2):
        x[i, :] = torch.zeros(x.shape[1])
    return x


MATRICES = [[shape] for shape in [(5, 3), (3, 2), (17, 33), (3, 70), (130, 16)]]
PROGRAMS = {
    "constructor": lambda x: x + torch.arange(x.shape[0])[:, None],
    "data": lambda x: x + x.data,
    "writes rows": rows_zeroed,
    "writes a view": lambda x: x.view(-1).add_(-x.view(-1)),
    "sizes as numbers": lambda x: x.sum(0) / x.shape[0] * x.shape[1] ** -0.5 + x.numel(),
    "reductions": lambda x: (x.softmax(1), x.var(0), x.argmax(1), x.mean()),
    "slices": lambda x: torch.cat([x[1:], x[:-1].flip(0) * 2], 1).t().contiguous(),
    "products": lambda x: ((x @ x.t()).relu(), (x.t() @ x) + x.sum(0)),
    "draws": lambda x: F.dropout(x, 0.5) + torch.randn(x.shape[0], 1),
    "a call": lambda x: x.sort(1).values.tril(x.shape[0] - 4).cumprod(1),
    "a branch on values": lambda x: x * 2 if (x < 100).all() else x,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_compile_serves_other_sizes(name):
    assert agrees(PROGRAMS[name], [(3, 4)], MATRICES).compiles == 1


def test_a_size_may_fall_to_one_or_zero_inside():
    agrees(lambda x: (x[1:] * 2).t().reshape(-1).sum(), [(4, 4)], [[(n, 3)] for n in (5, 2, 1)])
    agrees(lambda x: x.roll(x.shape[0], 1), [(3, 4)], MATRICES)


def test_a_deep_product_with_every_size_varying():
    sizes = [(2, 3, 5, 7), (3, 101, 600, 131), (2, 9, 2, 17)]
    shapes = [[(b, m, k), (b, n, k)] for b, m, k, n in sizes]
    program = agrees(lambda a, b: (a.bmm(b.mT) / 30).tanh(), shapes[0], shapes)
    assert program.compiles == 1


def test_windows_and_attention_stay_native_as_the_batch_changes():
    filters = torch.randn(8, 3, 3, 3) / 4

    def fn(x):
        x = F.max_pool2d(F.conv2d(x, filters, padding=1).relu(), 2)
        return F.scaled_dot_product_attention(x, x, x)

    program = agrees(fn, [(2, 3, 8, 8)], [[(n, 3, 8, 8)] for n in (3, 2, 19)], dynamic=[[0]])
    assert program.compiles == 1
    assert not any(hasattr(step, "node") for step in program.plan.steps)


def test_gradients_of_windows_stay_native_as_the_batch_changes():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2), nn.Conv2d(4, 4, 1))

    def fn(x):
        return torch.autograd.grad(model(x).square().mean(), list(model.parameters()))

    program = agrees(fn, [(2, 3, 10, 10)], [[(n, 3, 10, 10)] for n in (3, 16)], dynamic=[[0]])
    assert program.compiles == 1
    assert not any(hasattr(step, "node") for step in program.plan.steps)


def test_an_example_of_size_one_serves_other_sizes_and_zero():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    shapes = [(3, 1, 6, 9), (1, 1, 5, 5), (0, 1, 5, 5)]
    agrees(model, [(1, 1, 8, 8)], [[shape] for shape in shapes])


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_interpolation_keeps_its_sizes_free(mode):
    def fn(x):
        return F.interpolate(x, scale_factor=2, mode=mode), F.interpolate(x, (5, 3), mode=mode)

    agrees(fn, [(2, 3, 4, 4)], [[(3, 2, 5, 6)]])


def test_interpolation_rounds_any_factor_as_eager_does():
    sizes = [[(2, 3, n)] for n in (10, 17, 30, 90, 170)]
    agrees(lambda x: F.interpolate(x, scale_factor=0.7), [(2, 3, 20)], sizes)


@pytest.mark.parametrize(
    ("fn", "why", "condition"),
    [
        (lambda x: x / len(x), "len", "in0_dim0 == 3"),
        (lambda x: sum(x[i] for i in range(x.size(0))), "int", "in0_dim0 == 3"),
        (lambda x: x * 2 if x.shape[0] < 4 else x, "branch", "s0 < 4"),
        (lambda x: x + torch.ones(3, 1), "", "in0_dim0 == 3"),
    ],
)
def test_an_assumption_names_its_line(fn, why, condition):
    graph, rest = general(fn, torch.randn(3, 4))
    with pytest.raises(Unfit, match=condition) as caught:
        bind(graph, [torch.randn(5, 4), *rest])
    assumption = caught.value.assumption
    assert (show(assumption.condition), assumption.why) == (condition, why)
    assert assumption.source.line == fn.__code__.co_firstlineno


@pytest.mark.parametrize(
    ("fn", "example", "other"),
    [
        (lambda x: x.squeeze(), [(3, 4)], [(1, 4)]),
        (lambda x: x[:2].sum() / x[:2].shape[0], [(3, 4)], [(1, 4)]),
        (lambda x: x[:, :3].contiguous().add_(1), [(3, 4)], [(3, 3)]),
        (lambda a, b: torch.cross(a, b), [(5, 3), (5, 3)], [(3, 3), (3, 3)]),
        (lambda a, b: a.diagonal_scatter(b), [(5, 3), (3,)], [(5, 3), (18,)]),
        (lambda a, b: a.slice_scatter(b), [(4, 3), (4, 3)], [(4, 3), (9, 7)]),
        (
            lambda a, b: F.nll_loss(a, b.long() * 0),
            [(2, 3, 4, 5), (2, 4, 5)],
            [(2, 3, 4, 5), (2, 4, 9)],
        ),
        (F.conv1d, [(2, 3, 8), (4, 3, 2), (4,)], [(2, 3, 8), (4, 3, 2), (2,)]),
    ],
)
@pytest.mark.filterwarnings("ignore:Using torch.cross")
def test_sizes_at_which_eager_does_something_else_are_refused(fn, example, other):
    graph, _ = general(fn, *map(torch.randn, example))
    given = list(map(torch.randn, other))
    with pytest.raises(Exit):
        sizes = KnownGraph(graph).sizer(*given)
        compile_graph(graph, Symbols(sizes, graph.assumptions))(*given, sizes)


def test_a_program_that_tells_a_symbol_from_an_int_is_refused():
    with pytest.raises(Unsupported, match="something else"):
        general(lambda x: x * (2 + isinstance(x.shape[0], torch.SymInt)), torch.randn(3))


def test_a_symbolic_run_leaves_no_trace():
    model, seen = nn.BatchNorm1d(4), []

    def fn(x):
        seen.append(x)
        model.last = x * torch.rand(())
        return model(x)

    torch.manual_seed(0)
    x = torch.randn(3, 4)
    general(fn, x)
    after = torch.rand(())
    torch.manual_seed(0)
    torch.randn(3, 4)
    torch.testing.assert_close(model.last, x * torch.rand(()))
    assert after == torch.rand(())
    assert [each is x for each in seen] == [True]
    assert model.num_batches_tracked == 1

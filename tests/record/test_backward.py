"""What `derive` makes of a real call's autograd graph, and what it leaves of it."""

import gc
import weakref

import pytest
import torch
from support.scenarios import leaf
from torch.utils.checkpoint import checkpoint

import ostinato
from ostinato._torch.autograd import next_sequence_number
from ostinato.ir.derivative import OUTSIDE, Edge
from ostinato.ir.graph import Graph, Type
from ostinato.ir.interpreter import interpret
from ostinato.passes.join_backward import join
from ostinato.record import backward
from ostinato.record.aliases import Memory
from ostinato.record.backward.applications import Applications
from ostinato.record.operators import Operators
from ostinato.record.tape import Tape
from ostinato.replay.autograd.segments import partition


def derived(fn, *inputs):
    memory = Memory(Tape())
    given = tuple(map(memory.value_of, inputs))
    operators, since = Operators(memory), next_sequence_number()
    with operators:
        outputs = fn(*inputs)
    graph = Graph(given, tuple(memory.tape.nodes), tuple(map(memory.value_of, outputs)))
    applications = Applications(keep=lambda thing: False, slot_of=lambda thing: None)
    return backward.derive(operators, graph, inputs, outputs, since, applications), outputs


def test_the_real_call_can_still_be_differentiated_and_no_hook_has_fired():
    x, fired = leaf(3), []
    x.register_hook(fired.append)
    _, (y,) = derived(lambda x: [x.sin().sum()], x)
    assert x.grad is None and not fired
    y.backward()
    torch.testing.assert_close(fired, [x.cos()])


def test_the_walk_stops_at_the_history_of_an_input():
    derivative, _ = derived(lambda x: [x.sin().exp()], leaf(3).cos())
    assert [step.name for step in derivative.steps] == ["ExpBackward0", "SinBackward0"]
    assert derivative.steps[-1].edges == (Edge(OUTSIDE, 0),)


def test_the_forward_gains_only_what_eager_saves():
    derivative, _ = derived(lambda x: [(x.neg().tanh() + 1).sum()], leaf(3))
    _, saved = interpret(derivative.forward, [torch.ones(3)])
    torch.testing.assert_close(saved, -torch.ones(3).tanh())


def test_steps_are_grouped_by_the_outputs_above_them():
    def fn(x):
        trunk = x.sin().cos()
        return trunk.exp().sum(), trunk.tanh()

    derivative, _ = derived(fn, leaf(3))
    names = [[derivative.steps[i].name[:3] for i in s.steps] for s in partition(derivative)]
    assert names == [["Cos", "Sin"], ["Sum", "Exp"], ["Tan"]]


def test_a_joined_graph_has_nothing_for_an_absent_gradient():
    derivative, _ = derived(lambda x, y: [x.exp(), (x * y).sqrt()], leaf(3), leaf(3))
    arrival = derivative.entries[2], Type.of(torch.ones(3))
    wanted = [Edge(OUTSIDE, 0), Edge(OUTSIDE, 1)]
    joined = join(derivative, range(len(derivative.steps)), [arrival], wanted)
    assert joined.sent == (Edge(OUTSIDE, 0),) and joined.places == (2,)
    (found,) = interpret(joined.graph, [torch.full((3,), 2.0), torch.arange(3.0)])
    assert found.tolist() == [0, 2, 4]


class Keeps(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.kept = [x]
        return x * 2

    @staticmethod
    def backward(ctx, incoming):
        return incoming * ctx.kept[0]


@pytest.mark.parametrize(
    "fn", [torch.sin, Keeps.apply, lambda x: checkpoint(torch.exp, x * x, use_reentrant=False)]
)
def test_no_tensor_of_a_recorded_call_is_kept(fn):
    f, watched = ostinato.jit(lambda x: fn(x)), []
    for _ in range(7):
        x = leaf(3)
        watched += [weakref.ref(tensor.untyped_storage()) for tensor in (x, f(x))]
    del x
    gc.collect()
    assert f.stats.replays and not any(ref() is not None for ref in watched)

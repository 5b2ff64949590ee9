"""Each rule of the random table against its operator: the same values, and the same generator."""

import pytest
import torch
from support.capture import capture
from support.draw_examples import DRAWS, chances
from support.optimised import assert_as_eager, calls, optimised

from ostinato._torch.ops import assert_true
from ostinato.ir.interpreter import interpret
from ostinato.ir.philox import philox_rand
from ostinato.ir.prims import Exit
from ostinato.passes.rules import RANDOM

aten = torch.ops.aten
CPU = torch.device("cpu")

#: For each key of the table, a call that its rule turns into primitives.
EXAMPLES = {
    aten.rand.default: lambda x: torch.rand(3, 7),
    aten.rand.generator: lambda x: torch.rand(4, generator=None),
    aten.rand_like: torch.rand_like,
    aten.uniform_: lambda x: x.uniform_(-2, 3),
    aten.randn.default: lambda x: torch.randn(17),
    aten.randn.generator: lambda x: torch.randn(4, generator=None),
    aten.randn_like: torch.randn_like,
    aten.normal_: lambda x: x.normal_(1, 2),
    aten.normal.float_float: lambda x: torch.normal(1, 2, (20,)),
    aten.normal.Tensor_float: lambda x: torch.normal(x, 2),
    aten.normal.float_Tensor: lambda x: torch.normal(1, x),
    aten.normal.Tensor_Tensor: lambda x: torch.normal(x[0], x),
    aten.bernoulli_.float: lambda x: x.bernoulli_(0.3),
    aten.bernoulli.p: lambda x: torch.bernoulli(x, 0.3),
    aten.bernoulli.default: torch.bernoulli,
    aten.native_dropout: lambda x: aten.native_dropout(x, 0.3, True),
    assert_true: lambda x: (assert_true(x.sum(), "a sum is zero"), x + 1),
    philox_rand: lambda x: philox_rand(
        x.shape, (99 * x).long().max(), x.long().sum(), "uniform", x.dtype, CPU
    ),
}


@pytest.mark.parametrize("op", RANDOM, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_rule(op, dtype):
    x = chances().to(dtype).contiguous()
    recorded = [node.op for node in capture(EXAMPLES[op], x.clone()).nodes]
    assert op in (*recorded, *(each.overloadpacket for each in recorded))
    assert_as_eager(EXAMPLES[op], x, native=True)


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize(
    "given", [chances, lambda: chances().contiguous(), lambda: chances().double().contiguous()]
)
def test_every_form_of_a_draw_takes_eagers_numbers(name, given):
    assert_as_eager(DRAWS[name], given())


def test_an_unused_draw_still_moves_the_generator():
    assert_as_eager(lambda x: (torch.randn(20), torch.rand_like(x))[1], chances(), native=True)


def test_a_generator_of_the_users_own_stays_a_call():
    generator = torch.Generator()
    assert calls(optimised(lambda: torch.rand(3, generator=generator))) == ["aten.rand.generator"]


@pytest.mark.parametrize("fn", [torch.bernoulli, lambda x: torch.normal(0, x)])
def test_parameters_that_eager_rejects_are_an_exit(fn):
    graph = optimised(fn, torch.rand(5))
    with pytest.raises(Exit):
        interpret(graph, [-torch.ones(5)])

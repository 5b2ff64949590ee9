"""Generated forwards, and generated things that a caller does with their results."""

import random

import pytest
import torch
from support.scenarios import compare, grads, leaf, outcome
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint


class Clips(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return x * y

    @staticmethod
    def backward(ctx, incoming):
        x, y = ctx.saved_tensors
        return (incoming * y).tanh(), incoming * x


def _writes_a_row(a, b):
    result = a + 1
    result[1] *= b[0]
    return result


OPERATORS = (
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: a @ b,
    lambda a, b: a.tanh(),
    lambda a, b: a.sin() + b.detach(),
    lambda a, b: a.t(),
    lambda a, b: a[:1].expand(2, 2),
    lambda a, b: (a + 1).mul_(b),
    lambda a, b: torch.cat([a, b])[1:3],
    lambda a, b: (a * b).repeat(2, 1).chunk(2)[1].cos(),
    lambda a, b: a * (a * b + a).amax(0),
    lambda a, b: torch.dropout(a, 0.3, True),
    lambda a, b: checkpoint(lambda s, t: (s * t).sin(), a, b, use_reentrant=False),
    _writes_a_row,
    Clips.apply,
)
INPUTS = 3


def generate(rng):
    count = rng.randint(2, 8)
    lines = [(rng.choice(OPERATORS), *rng.choices(range(INPUTS + n), k=2)) for n in range(count)]
    returned = rng.sample(range(INPUTS, INPUTS + count), rng.randint(1, min(count, 3)))

    def program(*values):
        values = list(values)
        for operator, first, second in lines:
            values.append(operator(values[first], values[second]))
        return [values[index] for index in returned]

    return program


def act(rng, outputs, inputs):
    tracked = [tensor for tensor in (*outputs, *inputs) if tensor.requires_grad]
    wanted = rng.sample(tracked, rng.randint(1, len(tracked)))
    loss = sum(each.sin().sum() for each in rng.sample(outputs, rng.randint(1, len(outputs))))
    choice, retain = rng.random(), rng.random() < 0.5
    if choice < 0.15 or not loss.requires_grad:
        with torch.no_grad():
            return rng.choice((*outputs, *inputs))[0, 0].mul_(0.5).clone()
    if choice < 0.45:
        return loss.backward(retain_graph=retain)
    if choice < 0.75:
        return grad(loss, wanted, allow_unused=True, retain_graph=retain)
    slopes = grad(loss, wanted, allow_unused=True, create_graph=True)
    penalty = sum(slope.square().sum() for slope in slopes if slope is not None)
    return slopes, (loss + penalty).backward(retain_graph=retain)


def scenario(wrap, seed):
    rng = random.Random(seed)
    f, tracked = wrap(generate(rng)), [True, rng.random() < 0.7, rng.random() < 0.7]
    for call in range(9):
        leaves = [leaf(2, 2, dtype=torch.float64).requires_grad_(flag) for flag in tracked]
        inputs = [tensor.cos() if rng.random() < 0.5 else tensor for tensor in leaves]
        visits = []
        for index, tensor in enumerate(inputs):
            if tensor.requires_grad:
                tensor.register_hook(lambda _, index=index, visits=visits: visits.append(index))
        outputs = f(*inputs)
        yield outputs
        for _ in range(3 if call > 2 else 0):
            seen = outcome(act, rng, outputs, inputs)
            if isinstance(seen, str):
                yield "raised"  # Which of several errors comes first is the engine's choice.
                break
            yield seen, grads(*leaves), sorted(visits)


@pytest.mark.parametrize(
    "seed", [*range(15), *(pytest.param(n, marks=pytest.mark.slow) for n in range(15, 600))]
)
def test_generated(seed):
    (wrapper,) = compare(scenario, seed=seed)
    assert wrapper.stats.replays or wrapper._cache.stats.last_refusal

"""Custom Functions and checkpoints inside a replayed call."""

import functools

import pytest
import torch
from support.scenarios import CALLS, grads, leaf, outcome, refused, replayed
from torch import nn
from torch.autograd import Function, grad
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import (
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)

import ostinato

LOG = []


class Cube(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, incoming):
        LOG.append(incoming.detach())
        (x,) = ctx.saved_tensors
        return 3 * x.square() * incoming.clamp(-2, 2)


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, incoming):
        return -ctx.strength * incoming, None


class Several(Function):
    @staticmethod
    def forward(scale, x, y, materialise):
        return x * scale, "label", x.argmax(), x * y

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.kept = {"scale": inputs[0], "sizes": [inputs[1].shape], "y": inputs[2]}
        ctx.mark_non_differentiable(outputs[2])
        ctx.set_materialize_grads(inputs[3])

    @staticmethod
    @once_differentiable
    def backward(ctx, *incoming):
        LOG.append([incoming, ctx.needs_input_grad])
        return None, incoming[0] * ctx.kept["scale"] + ctx.kept["y"], incoming[0], None


class Rerun(Function):
    """Differentiates, in its backward, whatever it was given."""

    @staticmethod
    def forward(ctx, x, run):
        ctx.run = run
        ctx.save_for_backward(x)
        return run(x)

    @staticmethod
    def backward(ctx, incoming):
        (x,) = ctx.saved_tensors
        with torch.enable_grad():
            return *grad(ctx.run(x), x, incoming), None


class Blocks(Function):
    @staticmethod
    def forward(ctx, x, count):
        ctx.count = count
        return x.clone()

    @staticmethod
    def backward(ctx, incoming):
        return (None,) * ctx.count


class Doubles(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, incoming):
        return incoming * 7


class Taps(Function):
    @staticmethod
    def forward(ctx, x, log):
        ctx.log = log
        return x.clone()

    @staticmethod
    def backward(ctx, incoming):
        ctx.log.append(incoming)
        return incoming, None


@torch.library.custom_op("autograd_tests::scaled", mutates_args=())
def scaled(x: torch.Tensor, *, by: float) -> torch.Tensor:
    return x * by


def _keep(ctx, inputs, keyword_only_inputs, output):
    ctx.by = keyword_only_inputs["by"]
    ctx.save_for_backward(output)


scaled.register_autograd(lambda ctx, g: g * ctx.by + ctx.saved_tensors[0], setup_context=_keep)


def logged():
    found = list(LOG)
    LOG.clear()
    return found


@replayed
def test_backward_is_called_once_with_the_summed_gradient(wrap):
    def fn(x):
        y = Cube.apply(x.sin())
        return y.exp(), Cube.apply(y) + x

    f = wrap(fn)
    for _ in CALLS:
        x = leaf(3)
        loss = sum(f(x)).sum()
        yield logged(), outcome(loss.backward), logged(), x.grad, outcome(loss.backward)
        logged()


@replayed
def test_second_derivative(wrap):
    f = wrap(lambda x: Cube.apply(x.tanh()).sin().sum())
    for _ in CALLS:
        x = leaf(3)
        y = f(x)
        (y + grad(y, x, create_graph=True)[0].square().sum()).backward()
        yield x.grad, logged()


@replayed
def test_saved_tensors_are_checked(wrap):
    f = wrap(Cube.apply)
    for n in range(8):
        x = leaf(3) * 2
        y = f(x)
        if n % 2:
            x.add_(1)
        yield outcome(y.sum().backward), logged()


@replayed
def test_a_view_with_its_own_backward_and_a_number_that_changes(wrap):
    f = wrap(lambda x, strength: Reverse.apply(x, strength))
    inputs = [leaf(3) for _ in range(10)]
    pending = [f(x, n / 4) for n, x in enumerate(inputs)]
    yield [grad(y.square().sum(), x) for x, y in zip(inputs, pending)]


@pytest.mark.parametrize("materialise", [False, True])
@replayed
def test_arguments_and_outputs_of_every_kind(wrap, materialise):
    f = wrap(lambda x, y: Several.apply(2, x.exp(), y + 1, materialise))
    for _ in CALLS:
        x = leaf(3)
        outputs = f(x, torch.randn(3))
        outputs[0].sum().backward()
        yield outputs, x.grad, logged()


@replayed
def test_a_closure_on_ctx_holds_the_tensors_of_its_own_call(wrap):
    def fn(x, y):
        gain = y.exp()
        run = functools.partial(lambda shift, t: (t * gain + shift).sin(), y * 2)
        return Rerun.apply(x * 2, run)

    f = wrap(fn)
    inputs = [leaf(3) for _ in CALLS]
    pending = [f(x, torch.randn(3)) for x in inputs]
    yield [grad(y.sum(), x) for x, y in zip(inputs, pending)]


@replayed
def test_an_object_on_ctx_is_the_one_that_the_call_was_given(wrap):
    f = wrap(lambda x, layer: Rerun.apply(x, layer))
    for layer in [nn.Linear(3, 3) for _ in range(2)]:
        for _ in CALLS:
            x = leaf(3)
            yield grad(f(x, layer).sum(), x)


@pytest.mark.parametrize("count", [1, 2, 3])
@replayed
def test_no_gradient_or_too_few(wrap, count):
    f = wrap(lambda x, y: Blocks.apply(x.sqrt(), count) * y)
    for _ in CALLS:
        x, y = torch.zeros(3, requires_grad=True), leaf(3)
        yield outcome(f(x, y).sum().backward), x.grad


@replayed
def test_a_function_that_works_in_place(wrap):
    f = wrap(lambda x: Doubles.apply(x + 1).sin())
    for _ in CALLS:
        x = leaf(3)
        yield grad(f(x).sum(), x)


@replayed
def test_a_custom_operator(wrap):
    f = wrap(lambda x: scaled(x.sin(), by=3.0).cos())
    for _ in CALLS:
        x = leaf(3)
        yield grad(f(x).sum(), x)


@refused("writes to a view")
def test_a_function_that_writes_to_a_view(wrap):
    f = wrap(lambda x: Doubles.apply((x + 1)[1:]))
    for _ in CALLS:
        x = leaf(3)
        yield grad(f(x).sum(), x)


@refused("Taps keeps for its backward a list that the call makes and shares")
def test_a_list_that_backward_and_the_caller_share(wrap):
    def fn(x):
        log = []
        return Taps.apply(x, log), log

    f = wrap(fn)
    for _ in CALLS:
        y, log = f(leaf(3))
        y.square().sum().backward()
        yield log


@refused("hooks on saved tensors")
def test_hooks_on_saved_tensors(wrap):
    def fn(x):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float):
            return x.sin()

    f = wrap(fn)
    for _ in CALLS:
        x = leaf(3)
        yield grad(f(x).sum(), x)


def block():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Tanh())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("preserve", [False, True])
@replayed
def test_a_checkpoint_recomputes_with_its_draws_and_statistics(wrap, reentrant, preserve):
    model = block()
    run = functools.partial(checkpoint, use_reentrant=reentrant, preserve_rng_state=preserve)
    f = wrap(lambda x: run(model, run(model, x) + x))
    for n in range(7):
        x = leaf(3, 4)
        y = f(x)
        between = torch.rand(n)
        y.square().sum().backward()
        yield between, grads(x, *model.parameters()), list(model.buffers())


@replayed
def test_a_reentrant_checkpoint_reaches_the_history_of_what_it_closes_over(wrap):
    def fn(x, w):
        gain = w.exp()
        return checkpoint(lambda t: (t * gain).sin(), x, use_reentrant=True)

    f = wrap(fn)
    for _ in range(7):
        x, w = leaf(3), leaf(3)
        f(x, w).sum().backward()
        yield grads(x, w)


def test_a_checkpoint_keeps_no_activation():
    f = ostinato.jit(lambda x: checkpoint(lambda t: t.sin().exp().cos(), x, use_reentrant=False))
    x = leaf(100)
    for _ in range(7):
        y = f(x)
    assert f.stats.replays
    assert {held.data_ptr() for held in y.grad_fn.held if held.is_floating_point()} == {
        x.data_ptr()
    }


@replayed
def test_nested_checkpoints_with_a_function_and_a_second_derivative(wrap):
    def inner(x, gain):
        return Cube.apply((x * gain).sin()).tanh()

    def outer(x, gain):
        return checkpoint(inner, x.exp(), gain, use_reentrant=False) * x

    f = wrap(lambda x, gain: checkpoint(outer, x, gain, use_reentrant=False))
    for n in range(10):
        x = leaf(3)
        (slope,) = grad(f(x, 1 + n / 4).sum(), x, create_graph=True)
        yield slope, grad(slope.sum(), x), logged()


@replayed
def test_a_checkpoint_checks_its_arguments_and_not_its_weights(wrap):
    layer = nn.Linear(3, 3)
    f = wrap(lambda x: checkpoint(layer, x, use_reentrant=False))
    for n in range(8):
        x = leaf(2, 3)
        y = f(x)
        with torch.no_grad():
            (x if n % 2 else layer.weight).add_(1)
        yield outcome(y.sum().backward), x.grad


@replayed
def test_a_checkpoint_around_the_call(wrap):
    f = wrap(lambda x: x.sin().exp())
    for _ in CALLS:
        x = leaf(3)
        checkpoint(f, x, use_reentrant=True).sum().backward()
        yield x.grad


@refused("checkpoint, and changes Python's state")
def test_a_checkpoint_that_counts_its_runs(wrap):
    runs = []

    def counted(x):
        runs.append(1)
        return x.sin()

    f = wrap(lambda x: checkpoint(counted, x, use_reentrant=False))
    for _ in CALLS:
        x = leaf(3)
        yield grad(f(x).sum(), x), len(runs)


@refused("reads the values of a tensor")
def test_a_checkpoint_that_branches(wrap):
    def branch(x):
        return x.sin() if x.abs().sum() > 0 else x.cos()

    f = wrap(lambda x: checkpoint(branch, x, use_reentrant=False))
    for _ in CALLS:
        x = leaf(3)
        yield grad(f(x).sum(), x)


@refused("")
def test_a_selective_checkpoint(wrap):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    f = wrap(
        lambda x: checkpoint(lambda t: (t @ t).sin(), x, use_reentrant=False, context_fn=contexts)
    )
    for _ in CALLS:
        x = leaf(2, 2)
        yield grad(f(x).sum(), x)


@pytest.mark.parametrize("change", ["number", "tensor", "variable", "argument", "mode", "size"])
@replayed
def test_a_checkpoint_sees_a_change_made_before_its_backward(wrap, change):
    layer, drop, offset = nn.Linear(3, 3), nn.Dropout(0.5), 1.0
    state = {"gain": 2.0, "mask": torch.rand(3), "rows": 2}

    def fn(x, options):
        def part(t):
            t = drop(layer(t[: state["rows"]]) * state["gain"] + offset)
            return (t * state["mask"] * options["scale"] * made).sin()

        made = x[0].cos()
        return checkpoint(part, x * 2, use_reentrant=False)

    f = wrap(fn)
    for n in range(8):
        x, options = leaf(2, 3), {"scale": 0.5}
        y, before = f(x, options), dict(state)
        if n in (5, 6):
            changes = {
                "number": {"gain": 3.0},
                "tensor": {"mask": torch.rand(3)},
                "size": {"rows": 1},
            }
            state.update(changes.get(change, {}))
            offset += change == "variable"
            options["scale"] += change == "argument"
            drop.train(change != "mode")
        yield outcome(y.sum().backward), grads(x, *layer.parameters())
        state.update(before)
        offset, drop.training = 1.0, True


def test_a_checkpoint_whose_state_stays_runs_no_python_in_its_backward(monkeypatch):
    from ostinato.replay.autograd import stepwise

    model = block()
    f = ostinato.jit(lambda x: checkpoint_sequential(model, 2, x, use_reentrant=False))
    monkeypatch.delattr(stepwise, "Stepwise")
    for rows in (2, 2, 2, 2, 2, 3, 4, 5, 6, 7):
        f(leaf(rows, 4)).sum().backward()
    assert f.stats.replays > 3

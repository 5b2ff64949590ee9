"""Autograd outside a replayed call: which gradients flow, and what is checked and freed."""

import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from support.scenarios import CALLS, grads, leaf, outcome, refused, replayed
from torch import nn
from torch.autograd import grad
from torch.utils.flop_counter import FlopCounterMode

import ostinato
from ostinato.replay.autograd import backward_node


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))


def test_the_backward_is_compiled_once_and_only_when_it_is_run():
    f = ostinato.jit(mlp())
    outputs = [f(torch.randn(2, 3)) for _ in CALLS]
    (entry,) = f._cache.entries
    assert len(entry.executables) == 1
    for output in outputs:
        output.sum().backward()
    assert len(entry.executables) == 2


@replayed
def test_pending_calls_keep_their_own_activations_and_statistics(wrap):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Sigmoid())
    f = wrap(model)
    pending = [f(torch.randn(5, 3)) for _ in range(8)]
    for index in (6, 0, 7, 5):
        pending[index].square().sum().backward()
        yield grads(*model.parameters()), list(model.buffers())


@replayed
def test_inputs_may_be_leaves_or_not(wrap):
    f = wrap(lambda x, y: (x * y).sin())
    for n in range(8):
        a, b = leaf(3), leaf(3)
        f(a if n % 2 else a.exp(), b * 2 if n % 3 else b).sum().backward()
        yield grads(a, b)


@replayed
def test_gradients_of_any_layout(wrap):
    f = wrap(lambda x, w: (x @ w).view(2, 2, 3).tanh())
    given = torch.randn(3, 2, 4).permute(2, 1, 0)
    for seed in [given[:2].contiguous()] * 4 + [given[:2], given[::2], given[0].expand(2, 2, 3)]:
        x, w = leaf(4, 2), leaf(2, 3)
        yield grad(f(x, w), (x, w), seed)


@replayed
def test_layouts_beyond_the_limit_run_stepwise(wrap, monkeypatch):
    monkeypatch.setattr(backward_node, "MAX_VARIANTS", 1)
    f = wrap(lambda x: x.sin().flatten().view(2, 3))
    for n in CALLS:
        x = leaf(6)
        yield grad(f(x), x, torch.randn(2, 3, n + 1)[..., 0])


@replayed
def test_no_two_gradients_share_memory(wrap):
    f = wrap(lambda a, b: a + b)
    for _ in CALLS:
        a, b, seed = leaf(3), leaf(3), torch.ones(3)
        f(a, b).backward(seed)
        a.grad.mul_(2)
        yield seed, grads(a, b)


@replayed
def test_an_unused_output_meets_no_infinity_and_fires_no_hook(wrap):
    f = wrap(lambda x, a, b: (x * a, (x * b).sqrt()))
    for _ in CALLS:
        x, a, b, fired = torch.zeros(3, requires_grad=True), leaf(3), leaf(3), []
        b.register_hook(fired.append)
        f(x, a, b)[0].sum().backward()
        yield grads(x, a, b), fired


@replayed
def test_unused_results_of_one_operator_are_absent_rather_than_zero(wrap):
    f = wrap(lambda x: torch.linalg.eigh(x * 2))
    for n in range(8):
        x = (torch.eye(2) + n % 2 * torch.rand(2, 2)).requires_grad_()
        values, vectors = f(x)
        (values.sum() + vectors.abs().sum() if n % 2 else values.sum()).backward()
        yield x.grad


@replayed
def test_pieces_of_a_split_are_used_in_any_combination(wrap):
    f = wrap(lambda x: x.exp().unbind())
    for n in CALLS:
        x = leaf(6, 2)
        pieces = f(x)
        (pieces[n] * pieces[1]).sum().backward()
        yield x.grad


@replayed
def test_independent_outputs_are_differentiated_one_after_the_other(wrap):
    f = wrap(lambda a, b: (a.exp().sum(), b.tanh().sum()))
    for _ in CALLS:
        a, b = leaf(3), leaf(3)
        first, second = f(a.sin(), b.cos())
        yield outcome(first.backward), b.grad, outcome(second.backward), grads(a, b)
        yield outcome(first.backward)


@replayed
def test_independent_inputs_are_differentiated_one_after_the_other(wrap):
    f = wrap(lambda a, b: a.exp().sum() + b.tanh().sum())
    for _ in CALLS:
        a, b = leaf(3), leaf(3)
        loss = f(a, b)
        yield [outcome(grad, loss, wanted) for wanted in (a, b, a)]


@replayed
def test_a_shared_trunk_is_used_up_unless_it_is_retained(wrap):
    def heads(x):
        trunk = x.tanh()
        return trunk.sum(), trunk.square().sum()

    f = wrap(heads)
    for n in range(8):
        x = leaf(3)
        first, second = f(x)
        first.backward(retain_graph=n % 2 == 0)
        yield outcome(second.backward), x.grad


@replayed
def test_a_graph_that_saves_nothing_is_never_used_up(wrap):
    f = wrap(lambda x: (x + 1).sum())
    for _ in CALLS:
        x = leaf(3)
        loss = f(x)
        yield outcome(loss.backward), outcome(loss.backward), x.grad


@replayed
def test_an_output_that_feeds_another_gets_its_gradient(wrap):
    def fn(x):
        hidden = x.tanh()
        return hidden, hidden.square().sum()

    f = wrap(fn)
    for _ in CALLS:
        x = leaf(3)
        hidden, loss = f(x)
        yield grad(loss, hidden, retain_graph=True)
        hidden.retain_grad()
        hidden.register_hook(lambda g: g.clamp(max=0.5))
        loss.backward()
        yield hidden.grad, x.grad


@replayed
def test_hooks_on_parameters_fire_once_for_each_backward(wrap):
    model, fired = mlp(), []
    model[0].weight.register_hook(fired.append)
    model[2].bias.register_post_accumulate_grad_hook(lambda p: fired.append(p.grad.clone()))
    f = wrap(model)
    for _ in CALLS:
        f(torch.randn(2, 3)).square().sum().backward()
        yield fired


@replayed
def test_only_the_inputs_asked_for_get_gradients(wrap):
    model = mlp()
    f = wrap(model)
    for _ in CALLS:
        x, other = leaf(2, 3), leaf(1)
        loss = f(x).sum()
        yield outcome(grad, loss, other, retain_graph=True)
        loss.backward(inputs=[model[2].weight])
        yield grads(x, *model.parameters())


@pytest.mark.parametrize("retain", [False, True])
@replayed
def test_a_step_may_return_a_loss_whose_graph_it_has_used(wrap, retain):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward(retain_graph=retain)
        optimizer.step()
        return loss

    f = wrap(step)
    for _ in CALLS:
        loss = f(torch.randn(2, 3))
        yield loss, model[0].weight, outcome(loss.backward)


@replayed
def test_leaves_made_inside(wrap):
    def fn(x, given):
        kept, dropped = torch.ones(3, requires_grad=True), x.detach().requires_grad_()
        return kept, (kept * given.requires_grad_()).sum(), dropped.sin().sum()

    f = wrap(fn)
    for _ in CALLS:
        given = torch.randn(3)
        kept, loss, stray = f(torch.randn(3), given)
        (loss + stray).backward()
        yield kept, stray, grads(kept, given)


@replayed
def test_grad_turned_on_inside(wrap):
    f = wrap(torch.enable_grad()(lambda x: x.sin()))
    for _ in CALLS:
        x = leaf(3)
        with torch.no_grad():
            y = f(x)
        yield grad(y.sum(), x)


@replayed
def test_numbers_that_change_belong_to_their_call(wrap):
    f = wrap(lambda x, t: F.leaky_relu(x / t, t * t).square() * x.abs().max().item())
    inputs = [leaf(4) for _ in range(12)]
    pending = [f(x, 1 + n / 8) for n, x in enumerate(inputs)]
    for x, y in zip(inputs, pending):
        yield grad(y.sum(), x, retain_graph=True), grad(y.sum(), x, create_graph=True)


@replayed
def test_a_size_that_only_the_backward_takes_from_values(wrap):
    def fn(x, fill):
        y = x.clone()
        y[x > 0] = fill
        return y.square()

    f = wrap(fn)
    for count in [2] * 6 + [3, 0, 2]:
        x, fill = (count - 0.5 - torch.arange(4)).requires_grad_(), leaf()
        yield grad(f(x, fill).sum(), (x, fill))


@replayed
def test_sparse_gradients(wrap):
    table = nn.Embedding(5, 2, sparse=True)
    f = wrap(lambda ids: table(ids).sin() + table(ids.flip(0)))
    for _ in CALLS:
        f(torch.randint(5, (3,))).sum().backward()
        yield table.weight.grad.is_sparse, grads(table.weight)[0].to_dense()


@replayed
def test_other_dtypes(wrap):
    f = wrap(lambda z, h: (torch.view_as_real(z * z.conj().exp()).sum(-1) * h.double()).abs())
    for _ in CALLS:
        z, h = leaf(3, dtype=torch.complex64), leaf(2, 1, dtype=torch.bfloat16)
        yield grad(f(z, h).sum(), (z, h))


@replayed
def test_batched_gradients(wrap):
    f = wrap(lambda x, w: (x @ w).tanh().reshape(-1)[1:])
    for _ in CALLS:
        x, w = leaf(2, 3), leaf(3, 2)
        y = f(x, w)
        yield grad(y, (x, w), torch.eye(3), is_grads_batched=True, retain_graph=True)
        yield torch.vmap(lambda v: grad(y, w, v), in_dims=1)(torch.randn(3, 4))  # noqa: B023


@replayed
def test_modes_around_the_backward_see_its_operators(wrap):
    model = mlp()
    f = wrap(model)
    for _ in CALLS:
        first, second = (f(torch.ones(2, 3)).sum() for _ in range(2))
        with FlopCounterMode(display=False) as counter:
            first.backward()
        yield counter.get_total_flops(), grads(*model.parameters())
        with torch.autocast("cpu"):
            second.backward()
        yield grads(*model.parameters())


@replayed
def test_a_call_recorded_within_a_backward_that_wants_little(wrap):
    f = wrap(lambda x, w: (x * w).sin())

    def hook(incoming):
        with torch.enable_grad():
            x, w = leaf(3), leaf(3)
            return sum(grad(f(x, w), (x, w), incoming))

    for _ in CALLS:
        x = leaf(3)
        y = x * 2
        y.register_hook(hook)
        yield grad(y.sum(), x)


@replayed
def test_backward_on_other_threads(wrap):
    f, found = wrap(lambda x: x.exp().sin().sum()), {}
    inputs = [leaf(3) for _ in range(8)]
    losses = [f(x) for x in inputs]

    def work(n):
        found[n] = grad(losses[n], inputs[n])

    threads = [threading.Thread(target=work, args=(n,)) for n in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    yield [found[n] for n in range(8)]


@replayed
def test_tensors_are_let_go_when_eager_lets_them_go(wrap):
    f = wrap(lambda w, saved, added: ((w * saved).exp() + added).tanh())
    gc.disable()
    try:
        for n in range(8):
            saved, added = torch.randn(3), leaf(3) * 2
            y = f(leaf(3), saved, added)
            watched = [weakref.ref(tensor.untyped_storage()) for tensor in (saved, added, y)]
            loss = y.sum()
            del saved, added, y
            before = [ref() is None for ref in watched]
            if n % 2:
                loss.backward()
            else:
                del loss
            if n > 3:
                yield before, [ref() is None for ref in watched]
    finally:
        gc.enable()


@refused("history")
def test_a_write_that_changes_the_history_of_an_input(wrap):
    f = wrap(lambda x, w: x.mul_(w).sin())
    for _ in CALLS:
        w, x = leaf(3), torch.randn(3)
        (f(x, w) + x).sum().backward()
        yield w.grad


@refused("many results of one operator")
def test_more_separate_results_of_one_operator_than_have_formulas(wrap):
    f = wrap(torch._foreach_sqrt)
    for _ in CALLS:
        inputs = [torch.zeros(2, requires_grad=True) for _ in range(6)]
        f(inputs)[1].sum().backward()
        yield grads(*inputs)


@refused("require grad, and .* fails")
def test_an_operator_without_a_derivative(wrap):
    f = wrap(lambda x: torch.special.zeta(x.abs() + 2, 1.0))
    for _ in CALLS:
        y = f(leaf(3))
        yield y, outcome(y.sum().backward)


@pytest.mark.parametrize(
    "fn", [torch.sin, torch.sum, lambda x: x.t().exp().mean(0), lambda x: (x[:1] * x).relu()]
)
@replayed
def test_a_gradient_has_eagers_strides(wrap, fn):
    f = wrap(fn)
    for n in range(9):
        x = torch.randn(3, 4).t().requires_grad_()
        y = f(x)
        incoming = [torch.ones(()).expand(y.shape), torch.randn(y.shape), torch.randn_like(y)]
        (slope,) = grad(y, x, incoming[n % 3], create_graph=n > 6)
        yield slope, str(slope.stride())


@pytest.mark.parametrize("kept", [1, 2])
@replayed
def test_a_returned_piece_cannot_be_written(wrap, kept):
    f = wrap(lambda x: x.sin().chunk(2)[:kept])
    for _ in CALLS:
        x = leaf(4)
        piece, *_ = f(x)
        yield outcome(piece.mul_, 2), grad(piece.sum(), x)

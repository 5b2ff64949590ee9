"""Writes to what a replayed call saved or returned, and outputs that share memory."""

import pytest
import torch
from support.scenarios import CALLS, grads, leaf, outcome, replayed
from torch.autograd import grad


@pytest.mark.parametrize("edited", range(5))
@replayed
def test_a_write_raises_just_where_eager_saved_the_tensor(wrap, edited):
    f = wrap(lambda w, saved, added: ((w * saved.t()).exp(), w + added))
    for _ in CALLS:
        w, saved, added = leaf(2, 2), torch.randn(2, 2), torch.randn(2, 2)
        first, second = f(w, saved, added)
        with torch.no_grad():
            (w, saved, added, first, second)[edited].mul_(2)
        yield outcome(second.sum().backward), outcome(first.sum().backward), w.grad


@replayed
def test_writes_through_data_are_not_checked(wrap):
    f = wrap(lambda x, w, v: (x * w.data + x @ v.t()).sum())
    for _ in CALLS:
        x, w, v = leaf(2, 2), torch.randn(2, 2), leaf(2, 2)
        loss = f(x, w, v)
        w.mul_(3)
        v.data.add_(1)
        v.data = torch.randn(2, 2)
        yield outcome(loss.backward), grads(x, v)


@replayed
def test_a_written_input_is_saved_as_it_ended(wrap):
    f = wrap(lambda x, scale: x * scale.add_(1))
    for _ in CALLS:
        x, scale = leaf(3), torch.randn(3)
        first, second = f(x, scale), f(x, scale)
        yield outcome(second.sum().backward), outcome(first.sum().backward), x.grad


@replayed
def test_a_saved_tensor_overwritten_inside_fails_only_the_backward_that_needs_it(wrap):
    f = wrap(lambda x: (x.exp().add_(1), x.sin()))
    for _ in CALLS:
        x = leaf(3)
        broken, sound = f(x)
        yield broken, outcome(sound.sum().backward), outcome(broken.sum().backward), x.grad


@replayed
def test_outputs_are_edited_in_place(wrap):
    f = wrap(lambda x: (x * 2, (x * 3).t()[0]))
    for _ in CALLS:
        x = leaf(2, 2)
        whole, row = f(x)
        whole[0] *= row.mul_(5).detach()
        (whole.sum() + row.square().sum()).backward()
        yield whole, x.grad


@pytest.mark.parametrize("with_base", [False, True])
@replayed
def test_a_write_to_an_output_reaches_the_history_of_its_kin(wrap, with_base):
    def fn(x):
        y = x * 2
        return y[1:], y if with_base else y[:2]

    f = wrap(fn)
    for _ in CALLS:
        x = leaf(3)
        tail, other = f(x)
        tail.mul_(3)
        other.square().sum().backward()
        yield other, x.grad


@replayed
def test_views_that_feed_other_outputs_get_their_gradients(wrap):
    def fn(x):
        y = x.sin()
        mean, spread = y[:2], y[2:]
        first = mean[0]
        return first, mean, spread, (mean * spread.exp() + first).square().sum()

    f = wrap(fn)
    for _ in CALLS:
        x = leaf(4)
        *views, loss = f(x)
        slopes = grad(loss, [x, *views], create_graph=True)
        yield slopes, grad(slopes[0].square().sum(), [x, *views])


@replayed
def test_an_output_that_views_an_input(wrap):
    f = wrap(lambda x, w: (x[1:], w.expand(2, 3), x.unbind()[0]))
    for _ in CALLS:
        source, w = leaf(5), leaf(3)
        x = (source * 2)[1:]
        tail, rows, first = f(x, w)
        yield outcome(rows.mul_, 2), outcome(first.mul_, 2)
        tail.mul_(3)
        (x.square().sum() + (rows * tail).sum()).backward()
        yield x, grads(source, w)


@replayed
def test_a_detached_output_shares_the_version_of_its_source(wrap):
    def fn(x):
        y = x * 2
        return y, y.detach()

    f = wrap(fn)
    for _ in CALLS:
        y, detached = f(leaf(3))
        loss = y.square().sum()
        detached.add_(1)
        yield y, outcome(loss.backward)


@replayed
def test_a_view_of_a_view_whose_base_was_written_in_between(wrap):
    @wrap
    def f(x):
        whole = x * 2
        row = whole[1]
        whole.mul_(3)
        return row, row[:, None]

    for _ in CALLS:
        x = leaf(4, 3)
        row, column = f(x)
        (row.sum() + column.square().sum()).backward()
        yield row, column, x.grad

"""The float options of torch's functions and optimizers become inputs when they keep changing."""

import copy

import numpy
import pytest
import torch
import torch.nn.functional as F
from support.same import assert_agree, compare, outcome
from torch import nn

import ostinato

VALUES = (0.11, 0.12, 0.13, 0.5, 0.15, 0.5, 0.73, 0.07)
LABELS, SIGNS = torch.tensor([[0, 2, 1, -100], [1, 1, 0, 2]]), torch.tensor([1.0, -1, -1, 1])
WEIGHTS, MASK = torch.tensor([0.5, 1, 2]), torch.tensor([[1, 0, 1], [1, 1, 0], [0, 0, 0]]).bool()
attend = F.scaled_dot_product_attention


def with_statistics(norm, x, **options):
    mean, variance = torch.zeros(3), torch.ones(3)
    return norm(x, mean, variance, **options) + (mean + variance)[:, None]


#: Each takes a tensor of 2 by 3 by 4, and the number.
USES = {
    "dropout": F.dropout,
    "dropout in place": lambda x, n: F.dropout(x.transpose(0, 2) * 2, n, inplace=True),
    "dropout1d": F.dropout1d,
    "alpha_dropout": lambda x, n: F.alpha_dropout(x, n, True),
    "feature_alpha_dropout": lambda x, n: F.feature_alpha_dropout(x, n, True),
    "attention dropout": lambda x, n: attend(x, x, x, MASK, n),
    "grouped attention": lambda x, n: attend(
        x.repeat(2, 1, 1), x, x, dropout_p=n, is_causal=True, enable_gqa=True
    ),
    "attention scale": lambda x, n: attend(*[x[None]] * 3, scale=n),
    "smoothing": lambda x, n: F.cross_entropy(x, LABELS, label_smoothing=n),
    "weighted smoothing": lambda x, n: F.cross_entropy(x, LABELS, WEIGHTS, label_smoothing=n),
    "smoothing of each": lambda x, n: F.cross_entropy(
        x, LABELS, reduction="none", label_smoothing=n
    ),
    "smoothing of one": lambda x, n: F.cross_entropy(x[0, :, 0], LABELS[0, 1], label_smoothing=n),
    "soft labels": lambda x, n: F.cross_entropy(x, x.detach().cos().softmax(1), label_smoothing=n),
    "huber": lambda x, n: F.huber_loss(x[0], x[1], delta=n),
    "smooth_l1": lambda x, n: F.smooth_l1_loss(x[0], x[1], reduction="sum", beta=n),
    "ranking": lambda x, n: F.margin_ranking_loss(x[0, 0], x[1, 0], SIGNS, n),
    "hinge": lambda x, n: F.hinge_embedding_loss(x[0, 0], SIGNS, n),
    "triplet": lambda x, n: F.triplet_margin_loss(*x.unbind(1), margin=n, swap=True),
    "focal": lambda x, n: x.sigmoid() ** (1 + n),
    "slopes": lambda x, n: F.leaky_relu(x, n) + F.elu(x, n) + F.softplus(x, n),
    "shrinking": lambda x, n: F.hardshrink(x, n) + F.softshrink(x, n),
    "temperature": lambda x, n: F.gumbel_softmax(x, n),
    "normalize": lambda x, n: F.normalize(x / 4, eps=n),
    "layer_norm": lambda x, n: F.layer_norm(x, (4,), eps=n),
    "batch_norm": lambda x, n: with_statistics(F.batch_norm, x, training=True, momentum=n),
    "instance_norm": lambda x, n: with_statistics(F.instance_norm, x, momentum=n),
}


def served_by_one_entry(scenario):
    (wrapper,), messages = compare(scenario)
    assert not messages and wrapper.stats.replays >= 3, wrapper.explain()
    assert len(wrapper._cache.entries) == 1
    return wrapper


@pytest.mark.parametrize("name", USES)
def test_an_option_becomes_an_input(name):
    def scenario(wrap):
        @wrap
        def f(x, number):
            result = USES[name](x, number)
            return result.detach(), torch.autograd.grad(result.sin().sum(), x)

        return [f(torch.randn(2, 3, 4, requires_grad=True), value) for value in VALUES]

    served_by_one_entry(scenario)


@pytest.mark.parametrize("name", ["dropout", "smoothing", "huber", "batch_norm"])
def test_a_later_backward_uses_the_option_of_its_call(name):
    def scenario(wrap):
        f, x = wrap(USES[name]), torch.randn(2, 3, 4, requires_grad=True)
        results = [f(x, value) for value in VALUES]
        return [torch.autograd.grad(result.sin().sum(), x) for result in results]

    served_by_one_entry(scenario)


@pytest.mark.parametrize("name", ["dropout", "attention dropout", "smoothing", "smooth_l1"])
def test_the_ends_of_the_range_are_as_in_eager(name):
    def scenario(wrap):
        f = wrap(USES[name])
        values = (*VALUES, 0.0, 1.0, -0.5, 1.5, float("nan"), 0.0, 0.3)
        return [outcome(f, torch.randn(2, 3, 4), value) for value in values]

    compare(scenario)


def test_a_power_may_be_changed_in_place():
    def scenario(wrap):
        f = wrap(lambda x, n: torch.autograd.grad((x.exp() ** (1 + n)).mul_(2).sum(), x))
        return [f(torch.randn(4, requires_grad=True), value) for value in VALUES]

    served_by_one_entry(scenario)


def slope_of_power(x, n):
    return x + torch.autograd.grad((x**n).sum(), x, create_graph=True)[0]


@pytest.mark.parametrize(
    ("use", "element", "extremes"),
    [
        (lambda x, n: F.smooth_l1_loss(x, x / 2, reduction="none", beta=n), 1e30, [1e10, 1e-50]),
        (lambda x, n: F.huber_loss(x, x.detach().sign(), "none", n), torch.inf, [torch.inf]),
        (lambda x, n: attend(*[x.view(1, 1, 2, 1)] * 3, is_causal=True, scale=n), 2, [0.0, -1.0]),
        (slope_of_power, 0, [0.0]),
    ],
    ids=["smooth_l1", "huber", "attention", "power"],
)
def test_extreme_options_are_as_in_eager(use, element, extremes):
    def scenario(wrap):
        @wrap
        def f(x, number):
            result = use(x, number)
            return result.detach(), torch.autograd.grad(result.sum(), x)

        x = torch.tensor([0.5, element], requires_grad=True)
        return [f(x, value) for value in (2.1, 2.2, 2.3, 2.4, 2.6, *extremes)]

    compare(scenario)


@pytest.mark.parametrize(
    ("draw", "values"),
    [
        (lambda other, n: torch.randint(other, (n,)), (numpy.int64(5), 3, 4, 5, 9)),
        (lambda other, n: torch.randint(n, (other,)), (numpy.int64(5), 3, 4, 5, 9)),
        (lambda other, n: torch.empty(4).normal_(other, n), (numpy.float32(2), 0.3, 0.4, 2.0, 7.0)),
        (
            lambda other, n: torch.empty(4).normal_(other, n),
            (torch.tensor(2.0), 0.3, 0.4, 2.0, 7.0),
        ),
    ],
    ids=["bound", "size", "numpy", "tensor"],
)
def test_an_option_is_not_mistaken_for_an_equal_number_of_another_type(draw, values):
    other, first, second, equal, last = values

    def scenario(wrap):
        f = wrap(draw)
        return [f(other, n) for n in (first, first, second, *[equal] * 4, last)]

    compare(scenario)


def test_dropout_is_drawn_natively_with_eagers_bits():
    f, x = ostinato.jit(lambda x, p: F.dropout(x, p)), torch.ones(500)
    for seed, p in enumerate(VALUES):
        results = [(torch.manual_seed(seed), each(x, p))[1] for each in (f, F.dropout)]
        assert torch.equal(*results)
    assert f.stats.replays and "0 ATen calls" in f.explain()


def test_a_rate_and_sizes_change_together():
    def scenario(wrap):
        f = wrap(lambda x, y, n: F.cross_entropy(F.dropout(x, n), y, label_smoothing=n))
        calls = enumerate(VALUES * 2, 2)
        return [f(torch.randn(size, 3), torch.randint(3, (size,)), n) for size, n in calls]

    served_by_one_entry(scenario)


def test_the_rate_of_a_recurrent_layer_becomes_an_input():
    def scenario(wrap):
        layer = nn.GRU(3, 4, 2)
        f = wrap(torch.no_grad()(lambda x: layer(x)))
        return [setattr(layer, "dropout", p) or f(torch.randn(3, 2, 3)) for p in VALUES]

    served_by_one_entry(scenario)


def test_a_rate_that_is_not_used_costs_no_compile():
    f = ostinato.jit(torch.no_grad()(lambda model, x: model(x)))
    for p in VALUES:
        model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(p)).eval()
        for _ in range(4):
            torch.testing.assert_close(f(model, WEIGHTS), model(WEIGHTS))
    assert (f.stats.compiles, f.stats.recordings) == (1, 5)
    model[1].p = 2.0
    with pytest.raises(ValueError, match="between 0 and 1"):
        f(model, WEIGHTS)


def test_philox_gets_the_parameters_of_each_call():
    def draw(x, number):
        return F.dropout(x, number / 10).eq(0).float().mean()

    x, values = torch.ones(20_000), [2.5] * 4 + [3.0] * 4 + [4.0, 9.0]
    dropped = ostinato.jit(draw, rng="philox")
    largest = ostinato.jit(lambda x, high: x.clone().uniform_(2, high).max(), rng="philox")
    for value in values:
        assert dropped(x, value) == pytest.approx(value / 10, abs=0.02)
        assert largest(x, value) == pytest.approx(value, abs=0.01)
    assert dropped.stats.recordings == 5


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, lambda n: {"momentum": n, "weight_decay": n, "dampening": n / 2}),
        (torch.optim.AdamW, lambda n: {"betas": (n, 1 - n / 8), "eps": n, "weight_decay": n}),
        (torch.optim.Adam, lambda n: {"betas": (n, 1 - n / 8), "eps": n, "foreach": True}),
        (torch.optim.Adam, lambda n: {"betas": (n, 1 - n / 8), "eps": n / 3, "fused": True}),
        (torch.optim.RMSprop, lambda n: {"alpha": n, "momentum": n / 2, "eps": n}),
    ],
)
def test_the_options_of_an_optimizer_and_of_clipping_become_inputs(kind, options):
    def scenario(wrap):
        weight = nn.Parameter(torch.randn(5))
        optimizer = kind([weight], lr=0.1, **options(0.1))

        @wrap
        def step(limit):
            optimizer.zero_grad()
            weight.square().sum().backward()
            nn.utils.clip_grad_norm_([weight], 2 * limit)
            nn.utils.clip_grad_value_([weight], limit)
            optimizer.step()

        for value in VALUES:
            optimizer.param_groups[0].update(options(value))
            step(value)
        return weight.detach()

    served_by_one_entry(scenario)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_a_cut_in_the_rate_costs_nothing_and_a_reload_no_compile(kind):
    def train(wrap):
        torch.manual_seed(0)
        weight, counts = nn.Parameter(torch.randn(5)), []
        optimizer = kind([weight], lr=0.1)

        @wrap
        def step():
            optimizer.zero_grad()
            weight.square().sum().backward()
            optimizer.step()

        for change in (
            lambda: optimizer.param_groups[0].update(lr=0.01),
            lambda: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
            lambda: None,
        ):
            for _ in range(5):
                step()
            counts.append(getattr(step, "stats", None))
            change()
        return weight.detach(), counts

    weight, (first, cut, reloaded) = train(ostinato.jit)
    assert_agree(weight, train(lambda fn: fn)[0])
    assert cut.recordings == first.recordings and reloaded.compiles == 1

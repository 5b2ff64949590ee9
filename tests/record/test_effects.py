"""What the function changes or builds is made again at each replay, or the call is eager."""

import collections
import dataclasses
import io
import itertools
import logging
import random
import time
import types
import warnings

import numpy
import torch
from support.same import calls, outcome, replays, runs_eagerly
from torch import nn

COUNT = 0
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass(frozen=True, slots=True)
class Summary:
    mean: torch.Tensor
    note: str


@replays
def test_counters_of_every_kind(wrap):
    global COUNT
    COUNT, cell, items, box = 0, 0, [0, 0.5], types.SimpleNamespace(n=0)

    class Tally:
        n = 0

    def fn(x):
        global COUNT
        nonlocal cell
        COUNT += 1
        cell += 2
        items[1] *= 1.5
        box.n -= 1
        Tally.n += 3
        return x * COUNT + cell * items[1] + box.n * Tally.n

    return calls(wrap(fn), 3, times=12), COUNT, cell, items, box.n, Tally.n


@replays
def test_appends(wrap):
    log, recent = collections.defaultdict(list), collections.deque(maxlen=3)

    def fn(x):
        log["mean"].append(x.mean().item())
        log["pairs"].extend([(x.sum(), 1), None])
        recent.append(0)
        recent.append(x.max())

    return calls(wrap(fn), 3, times=10), dict(log), list(recent)


@replays
def test_sliding_window(wrap):
    window = [torch.zeros(2) for _ in range(3)]

    def fn(x):
        window.pop(0)
        window.append(x * 2)
        return torch.stack(window).sum(0)

    return calls(wrap(fn), 2, times=10), window


@replays
def test_swaps_deletions_and_order(wrap):
    state = {"a": torch.ones(2), "b": torch.zeros(2)}

    def fn(x, scratch):
        state["a"], state["b"] = state["b"] + x, state["a"]
        scratch["first"] = scratch.pop("first")
        del scratch["second"]
        return scratch

    f = wrap(fn)
    return [f(torch.randn(2), {"first": 1, "second": 2, "third": 3}) for _ in range(8)], state


@replays
def test_storing_what_is_already_there(wrap):
    box = types.SimpleNamespace(ready=True, shape=(1, 2))

    def fn(x):
        box.ready, box.shape = True, (1, 2)
        return -x

    f, seen = wrap(fn), []
    calls(f, 2)
    for name in ("ready", "shape"):
        setattr(box, name, (3, 4))
        seen += [f(torch.ones(2)), dict(vars(box))]
    return seen


@replays
def test_hidden_state_of_a_module(wrap):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(2))
            self.hidden = None

        def forward(self, x):
            self.mean = 0.9 * self.mean + 0.1 * x
            self.hidden = x if self.hidden is None else (self.hidden + x).tanh()
            return self.hidden

    model = Recurrent()
    f = wrap(model)
    seen = calls(f, 2)
    model.hidden = None
    return seen, calls(f, 2), dict(model.state_dict()), f(torch.ones(2)) is model.hidden


@replays
def test_results_of_many_types(wrap):
    def fn(x):
        shared = [x.min()]
        scale = x.abs() + 1
        return (
            Pair(x.min(), x.max()),
            x.max(0),
            Summary(x.mean(), "ok"),
            collections.OrderedDict(a=shared, b=shared),
            torch.distributions.Normal(x, scale),
            lambda y: y * scale,
            (x.shape, x.dtype, {1, 2}, slice(1, None)),
        )

    return [
        [pair, top, summary.mean, by["a"] is by["b"], normal.log_prob(top[0]), scaled(2), rest]
        for pair, top, summary, by, normal, scaled, rest in calls(wrap(fn), 3)
    ]


@replays
def test_new_leaves_and_flags(wrap):
    def fn(x):
        x.requires_grad_()
        return (x.detach() * 2).requires_grad_()

    f, given = wrap(fn), [torch.randn(2) for _ in range(7)]
    return [[y, y.is_leaf] for y in map(f, given)], given


@replays
def test_inference_mode_inside(wrap):
    f = wrap(torch.inference_mode()(lambda x: x + 1))
    return [[y, y.is_inference()] for y in calls(f, 3)]


@replays
def test_data_is_rebound(wrap):
    weight = nn.Parameter(torch.ones(2))

    def fn(x):
        weight.data = weight.data * 0.5 + x

    f, earlier = wrap(fn), []
    for _ in range(8):
        earlier.append(weight.data)
        f(torch.randn(2))
    return weight, earlier


@replays
def test_interleaved_inputs(wrap):
    def fn(position, velocity):
        velocity.sub_(position, alpha=0.1)
        position.add_(velocity)

    f, state = wrap(fn), torch.randn(5, 2)
    for columns in [(0, 1)] * 7 + [(1, 0), (0, 0)] * 3:
        f(*(state[:, column] for column in columns))
    return state


@replays
def test_a_named_generator_is_put_back_at_an_exit(wrap):
    generator = torch.Generator().manual_seed(1)

    def fn(x):
        noise = torch.rand(2, generator=generator)
        return noise + x if x.sum() > 0 else noise

    f = wrap(fn)
    return [f(torch.full((2,), sign)) for sign in [1.0] * 6 + [-1.0, 1.0] * 4]


@replays
def test_effects_before_an_error_happen_once(wrap):
    log, total = [], torch.zeros(())

    def fn(x):
        log.append("began")
        total.add_(1)
        if x.min() <= 0:
            raise ValueError("not positive")
        log.append("ended")

    f = wrap(fn)
    return [outcome(f, torch.tensor([v])) for v in [1.0] * 6 + [-1.0, 1.0] * 2], log, total


@runs_eagerly("it calls time.time()")
def test_clock(wrap):
    return calls(wrap(lambda x: x * (time.time() > 0)), 2)


@runs_eagerly("it calls print()")
def test_print(wrap):
    text = io.StringIO()
    return calls(wrap(lambda x: print("called", file=text)), 2), text.getvalue()


@runs_eagerly("which a replay would not")
def test_logging(wrap):
    logger, text = logging.Logger("test"), io.StringIO()
    logger.addHandler(logging.StreamHandler(text))
    return calls(wrap(lambda x: logger.warning("called")), 2), text.getvalue()


@runs_eagerly("random()")
def test_python_random(wrap):
    return calls(wrap(lambda x: x * (random.random() < 2)), 2), random.random()


@runs_eagerly("a generator that a replay would not move")
def test_numpy_random(wrap):
    generator = numpy.random.default_rng(0)
    return calls(wrap(lambda x: x * bool(generator.random() < 2)), 2), generator.random()


@runs_eagerly("advance the iterator")
def test_iterator(wrap):
    gains = itertools.cycle([1] * 6 + [2])
    return calls(wrap(lambda x: x * next(gains)), 2, times=15)


@runs_eagerly("advance the iterator")
def test_generator(wrap):
    gains = (1 + n // 6 for n in range(20))
    return calls(wrap(lambda x: x * next(gains)), 2, times=15)


@runs_eagerly("a ndarray")
def test_array_is_changed(wrap):
    counts = numpy.zeros(2)

    def fn(x):
        counts[0] += 1
        return -x

    return calls(wrap(fn), 2), counts.tolist()


@runs_eagerly("differs at every call")
def test_a_list_that_is_read_as_it_grows(wrap):
    history = []

    def fn(x):
        history.append(x)
        return torch.stack(history).mean(0)

    return calls(wrap(fn), 2, times=20)


@runs_eagerly("operators that ran before the call")
def test_backward_into_earlier_history(wrap):
    weight = torch.ones(2, requires_grad=True)
    f = wrap(lambda y: y.square().sum().backward())
    for n in range(8):
        f(weight + n if n < 6 else weight * n)
    return weight.grad


@replays
def test_a_method_that_calls_the_one_it_overrides(wrap):
    return calls(wrap(lambda x: x.unflatten(0, (2, 2)) + 1), 4)


@replays
def test_lifting_a_known_tensor_does_not_freeze_it(wrap):
    return calls(wrap(lambda x: torch.ops.aten.lift_fresh_copy(x.clone())), 4)


@replays
def test_a_hook_that_lives_within_the_step(wrap):
    weight = torch.ones(3, requires_grad=True)

    def step(x):
        hidden = weight * x
        hidden.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
        hidden.tanh().sum().backward()

    return calls(wrap(step), 3), weight.grad


@replays
def test_version_counters(wrap):
    def fn(x, y):
        x.add_(1).mul_(2)
        y.data.add_(1)

    f, x, y = wrap(fn), torch.zeros(2), torch.zeros(2)
    return [(f(x, y), x._version, y._version) for _ in range(7)]


@replays
def test_outputs_that_are_views_share_versions(wrap):
    def fn(x):
        y = x * 2
        return y, y[1:], x[0], x.detach(), x.data

    f, seen = wrap(fn), []
    for _ in range(7):
        outputs = f(x := torch.randn(3))
        for output in outputs:
            output.add_(1)
            seen.append([x._version, outputs[0]._version, output._base is x])
    return seen


@replays
def test_an_argument_is_detached_in_place(wrap):
    layer = nn.Linear(3, 3)
    f, hidden = wrap(lambda hidden: layer(hidden.detach_()).tanh()), torch.zeros(3)
    for _ in range(8):
        earlier, hidden = hidden, f(hidden)
        hidden.sum().backward()
    return earlier, layer.weight.grad


@runs_eagerly("whose effects cannot be undone")
def test_a_branch_after_an_operator_with_effects(wrap):
    log = []

    @torch.library.custom_op(f"tests::logged_{id(log)}", mutates_args=())
    def logged(x: torch.Tensor) -> torch.Tensor:
        log.append(x.item())
        return x.clone()

    f = wrap(lambda x: x if logged(x) > 0 else -x)
    return [f(torch.tensor(v)) for v in [1.0] * 6 + [-1.0, 1.0]], log


@runs_eagerly("that the array")
def test_a_write_that_an_array_sees(wrap):
    tensor = torch.ones(1)
    array = tensor.numpy()

    def fn(x):
        tensor.copy_(x)
        seen = float(array[0])
        tensor.fill_(1)
        return seen

    f = wrap(fn)
    return [f(torch.full((1,), max(n, 5.0))) for n in range(9)]


@runs_eagerly("a hook that was put on a node")
def test_a_hook_on_the_node_that_accumulates(wrap):
    weight, log = torch.ones(2, requires_grad=True), []
    node = torch.autograd.graph.get_gradient_edge(weight).node
    node.register_hook(lambda *_: log.append(1))
    return calls(wrap(lambda x: (weight * x).sum().backward()), 2), log


@runs_eagerly("a torch.Generator that it makes")
def test_a_generator_made_inside(wrap):
    return calls(wrap(lambda x: x + torch.rand(2, generator=torch.Generator())), 2)


@runs_eagerly("seed()")
def test_numpy_is_seeded_inside(wrap):
    f = wrap(lambda x: numpy.random.seed(3) or -x)
    return calls(f, 2), numpy.random.rand(), calls(f, 2), numpy.random.rand()


@replays
def test_what_an_argument_holds_besides(wrap):
    def fn(batch, history):
        history.append(batch["x"].sum())

    f, history = wrap(fn), []
    return [f({"x": torch.randn(2), "file": f"{n}.png"}, history) for n in range(7)], history


@replays
def test_a_warning_is_given_at_each_call(wrap):
    total = torch.zeros(())

    def fn(x):
        warnings.warn("old argument", FutureWarning, stacklevel=1)
        return total.add_(1) + x

    f = wrap(fn)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FutureWarning)
        seen = calls(f, 2)
        warnings.simplefilter("error", FutureWarning)
        seen.append(outcome(f, torch.ones(2)))
    return seen, total, [(str(w.message), w.lineno) for w in caught if w.category is FutureWarning]


@replays
def test_a_later_branch_reaches_many_new_tensors(wrap):
    critic = nn.Sequential(*(nn.Linear(2, 2) for _ in range(5))).requires_grad_(False)
    f = wrap(lambda x, learn: critic(x) if learn else -x)
    seen = [f(torch.randn(2), n >= 2) for n in range(8)]
    assert not hasattr(f, "stats") or f.stats.eager_calls == 0
    return seen


@runs_eagerly("a view that autograd no longer accepts")
def test_a_piece_of_what_was_then_changed(wrap):
    def fn(x):
        whole = x * torch.ones(2, requires_grad=True)
        piece = whole.unbind()[0]
        whole.mul_(2)
        return piece

    return [piece.shape for piece in calls(wrap(fn), 2)]

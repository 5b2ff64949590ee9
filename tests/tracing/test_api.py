import collections
import copy
import dataclasses
import math
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from support.traces import assert_same, from_code, line_of, needs_torchscript, reloaded, traced
from torch import nn

import ostinato
from ostinato import TraceError, TraceInputError, trace, trace_module

pytestmark = pytest.mark.filterwarnings("error::ostinato.EagerWarning")


@torch.library.custom_op("traced_tests::shifted", mutates_args=())
def shifted(x: torch.Tensor, by: float) -> torch.Tensor:
    return x + by


shifted.register_fake(lambda x, by: torch.empty_like(x))
shifted.register_autograd(lambda ctx, grad: (grad, None))


def indexed_with_gaps(x):
    return x[:, torch.tensor([0, 2])], x[None, ..., torch.tensor([1])]


def written_in_place(x):
    y = x.clone()
    y[1:].mul_(2)
    y[:, 0].copy_(x[:, 1])
    x.add_(y)
    return y


def constructed(x):
    rows, columns = x.shape
    return torch.ones(rows, 2 * columns), torch.eye(rows), x.new_full((rows + 1,), 0.5)


PROGRAMS = {
    "optional indices": indexed_with_gaps,
    "optional scalars": lambda x: (x.clamp(min=0), x.clamp(None, 0.5), x.norm(p=None, dim=0)),
    "optional dtypes": lambda x: (x.sum(dtype=torch.float64), x.to("cpu", torch.int32), x.sum()),
    "chunk": lambda x: x.chunk(2, dim=1),
    "split": lambda x: torch.cat(x.split([1, 3], dim=1)[::-1], 1),
    "einsum": lambda x: torch.einsum("ij,kj->ik", [x, x]),
    "in place": written_in_place,
    "constructors": constructed,
    "draws": lambda x: F.dropout(x) + torch.rand(x.shape) * torch.randn_like(x),
    "custom operator": lambda x: shifted(x, 2.0) * 3,
    "one_hot": lambda x: F.one_hot(x.argmax(1), 4),
    "sizes as results": lambda x: (x.shape, x.shape[0] * 2, x / x.shape[0], None, "text", 1.5),
    "special floats": lambda x: (
        x.masked_fill(x > 0, -math.inf) * torch.tensor([-0.0, math.nan, 1, 2])
    ),
    "named results": lambda x: x.max(1).values + x.sort(1)[0][:, 0],
    "large literal": lambda x: x.sum() * torch.tensor([float(n) for n in range(100)]),
    "transposed in place": lambda x: (x * 2).t_().unsqueeze_(0) + 1,
    "sizes as data": lambda x: (torch.tensor(x.shape), x * x.new_tensor([[x.shape[0] / 2]])),
    "root of a size": lambda x: x / math.sqrt(x.shape[0]),
    "a tensor as a position": lambda x: x[..., x[0].argmax() - 4] + x[x[:, 0].argmin(), None, 1],
    "no nodes": lambda x: x,
    "rows plus arange": lambda x: x + torch.arange(x.shape[0])[:, None],
    "data": lambda x: x + x.data,
    "flat in place": lambda x: x.view(-1).add_(-x.view(-1)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_trace_its_code_and_its_file_match_eager_at_other_sizes(name):
    program = PROGRAMS[name]
    made = traced(program, torch.randn(3, 4), check_inputs=[(torch.randn(6, 4),)])
    for runnable in (made, from_code(made)):
        for rows in (3, 7, 1):
            assert_same(runnable, program, torch.randn(rows, 4))
    assert_same(reloaded(made), program, torch.randn(5, 4))
    assert made.stats.replays >= 2


def test_rows_assigned_in_a_loop():
    def fill(x):
        for i in range(3):
            x[i, :] = torch.zeros(4)
        return x

    made = traced(fill, torch.randn(3, 4), check_inputs=[(torch.randn(5, 4),)])
    assert_same(made, fill, torch.randn(8, 4))
    assert made(x := torch.ones(3, 4)) is x
    with pytest.raises(TraceInputError, match=r"x\[i, :\] = torch.zeros"):
        made(torch.randn(2, 4))


def test_an_empty_batch():
    model = nn.Linear(4, 2).requires_grad_(False)
    assert traced(model, torch.randn(3, 4))(torch.randn(0, 4)).shape == (0, 2)


def test_an_example_of_size_one_serves_other_sizes():
    model = nn.Linear(4, 2).requires_grad_(False)
    assert_same(traced(model, torch.randn(1, 4)), model, torch.randn(5, 4))


def test_squeeze_never_gives_the_wrong_rank():
    made = traced(lambda x: x.squeeze() + 1, torch.randn(3, 4))
    with pytest.raises(TraceInputError, match="squeeze"):
        made(torch.randn(1, 4))


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Summary:
    total: torch.Tensor
    parts: list


def nested(pair, extras, scale=None):
    total = pair.left + pair.right[0] * extras["weight"]
    return {"summary": Summary(total, [total * 2, (scale,)]), "pair": Pair(total, extras["name"])}


def nested_inputs(rows):
    return Pair(torch.randn(rows), [torch.randn(rows)]), {"weight": torch.randn(()), "name": "a"}


def test_containers_go_in_and_come_out():
    made = traced(nested, *nested_inputs(3))
    inputs = nested_inputs(5)
    assert_same(made, nested, *inputs)
    assert type(made(*inputs)["summary"]) is Summary
    assert type(made(*inputs)["pair"]) is Pair
    loaded = reloaded(made)(*inputs)
    torch.testing.assert_close(loaded["summary"].total, nested(*inputs)["summary"].total)
    assert loaded["pair"].right == "a"


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda pair, extras: (pair,), r"takes \(pair, extras\)"),
        (lambda pair, extras: (pair, extras | {"name": "b"}), r"assumes that it is 'a'"),
        (lambda pair, extras: (pair, extras | {"more": 1}), r"`extras` is a dict with the keys"),
        (lambda pair, extras: ((pair.left, []), extras), r"`pair\[1\]` is a sequence of 0"),
        (lambda pair, extras: ((1.0, pair.right), extras), r"`pair\[0\]` is 1.0"),
        (lambda pair, extras: ((pair.left.double(), pair.right), extras), "f64.*assumes.*f32"),
        (lambda pair, extras: ((pair.left.to("meta"), pair.right), extras), "on meta"),
        (lambda pair, extras: ((pair.left.to_sparse(), pair.right), extras), "is a sparse"),
        (lambda pair, extras: ((pair.left[None], pair.right), extras), "2 dimensions, not 1"),
        (lambda pair, extras: ((pair.left[:2], pair.right), extras), "total = pair.left"),
    ],
)
def test_other_inputs_are_refused_by_name(change, complaint):
    made = traced(nested, *nested_inputs(3))
    made(*nested_inputs(3))
    with pytest.raises(TraceInputError, match=complaint):
        made(*change(*nested_inputs(3)))


def test_the_order_of_a_dict_matters_only_if_the_program_saw_it():
    a, b = torch.zeros(2), torch.ones(2)
    by_key = traced(lambda d: d["a"] - d["b"], {"a": a, "b": b}, dynamic=False)
    assert by_key({"b": b, "a": a}).tolist() == [-1, -1]
    in_order = traced(lambda d: torch.cat(list(d.values())), {"a": a, "b": b}, dynamic=False)
    with pytest.raises(TraceInputError, match="in order"):
        in_order({"b": b, "a": a})


def test_keywords():
    def affine(x, scale=None, *, shift):
        return x * scale + shift

    x, scale, shift = torch.randn(3, 3).unbind()
    example = {"shift": shift, "x": x, "scale": scale}
    made = trace(affine, example_kwarg_inputs=example, check_inputs=[example | {"x": x + 1}])
    for found in (made(**example), made(x, scale, shift=shift), made(x, scale, shift)):
        torch.testing.assert_close(found, affine(**example))


def test_one_tensor_given_twice_is_two_inputs():
    x = torch.ones(2)
    assert traced(torch.sub, x, x)(x, x * 3).tolist() == [-2, -2]


def test_inputs_that_overlap_what_is_written():
    def update(a, b):
        a.add_(1)
        return a + b

    made, x = traced(update, torch.zeros(3), torch.zeros(3)), torch.zeros(3)
    assert made(x, x).tolist() == [2, 2, 2]


def test_inputs_of_other_strides():
    made, base = traced(written_in_place, torch.randn(3, 4)), torch.randn(4, 10)
    ours, theirs = base.clone(), base.clone()
    torch.testing.assert_close(made(ours.t()[::2]), written_in_place(theirs.t()[::2]))
    torch.testing.assert_close(ours, theirs)


def test_strides_that_mean_nothing_keep_to_the_native_path():
    made, x = traced(torch.sin, torch.randn(1, 3), dynamic=False), torch.randn(1, 9)[:, :3]
    torch.testing.assert_close(made(x), x.sin())
    assert made.stats.replays == 1


def test_a_program_that_depends_on_strides_refuses_others():
    made = traced(lambda x: x.reshape(-1).add_(1), torch.randn(3, 4))
    with pytest.raises(TraceInputError, match="depends on its layout"):
        made(torch.randn(4, 3).t())


def test_a_native_write_is_seen_by_autograd():
    made, x = traced(lambda x: x.add_(1), torch.zeros(2)), torch.ones(2)
    loss = (torch.ones(2, requires_grad=True) * x).sum()
    made(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_broken_assumption_is_named_with_its_line():
    weight = torch.randn(4, 2)

    def project(x):
        return x @ weight

    made = traced(project, torch.randn(3, 4))
    assert str(made.graph).startswith("graph(%0: f32[s0, 4], %1: f32[4, 2]):")
    with pytest.raises(TraceInputError) as caught:
        made(torch.randn(3, 5))
    assert "it assumes x.shape[1] == 4, but x.shape[1] = 5" in str(caught.value)
    assert f"test_api.py:{line_of(project)}  return x @ weight" in str(caught.value)


@pytest.mark.parametrize(
    ("dynamic", "types"),
    [
        (False, "f32[3, 4], %1: f32[5]"),
        ({"x": [-1]}, "f32[3, s0], %1: f32[5]"),
        ({0: [0], "y": [0]}, "f32[s0, 4], %1: f32[s1]"),
    ],
)
def test_dynamic_chooses_the_symbols(dynamic, types):
    made = traced(lambda x, y: x * y.sum(), torch.randn(3, 4), torch.randn(5), dynamic=dynamic)
    assert str(made.graph).startswith(f"graph(%0: {types}):")
    with pytest.raises(TraceInputError, match="of `x` is"):
        made(torch.randn(7, 7), torch.randn(5))


@pytest.mark.parametrize("dynamic", [{"z": [0]}, {"x": [2]}, {3: [0]}, "yes"])
def test_a_bad_dynamic_is_refused(dynamic):
    with pytest.raises((ValueError, TypeError), match="dynamic"):
        trace(lambda x: x, torch.randn(3, 4), dynamic=dynamic)


@needs_torchscript
def test_scripted_traced_and_wrapped_modules_inside():
    x = torch.randn(3, 4)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        parts = [torch.jit.script(nn.Linear(4, 4)), torch.jit.trace(nn.Linear(4, 4), x)]
    model = nn.Sequential(*parts, traced(nn.Linear(4, 4), x), ostinato.jit(nn.Linear(4, 4)))
    made = traced(model, x)
    assert list(made.state_dict()) == list(model.state_dict())
    assert_same(made, model, torch.randn(5, 4))


def test_a_trace_may_be_made_inside_another():
    inner = []

    def program(x):
        if not inner:
            inner.append(traced(torch.sin, x))
        return inner[0](x) + 1

    assert_same(traced(program, torch.randn(3)), program, torch.randn(5))


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()])
        self.graph = nn.Linear(4, 1)
        self.register_buffer("unsaved", torch.ones(4), persistent=False)
        self.plain = torch.full((4,), 2.0)

    def embed(self, x):
        for layer in self.layers:
            x = layer(x)
        return x * self.unsaved + self.plain

    def forward(self, x):
        return self.graph(self.embed(x))


def test_a_trace_has_the_modules_own_tensors():
    model = Tower().eval()
    made, x = traced(model, torch.randn(3, 4)), torch.randn(5, 4)
    assert list(made.state_dict()) == list(model.state_dict())
    assert all(a is b for a, b in zip(made.parameters(), model.parameters(), strict=True))
    assert made.layers[0].weight is model.layers[0].weight
    with torch.no_grad():
        made(x)
        model.load_state_dict(Tower().state_dict())
        model.plain += 1
        assert_same(made, model, x)
        assert_same(from_code(made), model, x)
        made.layers[0].bias = model.layers[0].bias = nn.Parameter(torch.ones(4))
        assert_same(made, model, x)


def test_tracing_leaves_the_module_the_example_and_the_generator_alone():
    model, x = Tower(), torch.randn(3, 4)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    traced(lambda x: model(x.add_(1)), x, check_inputs=[(x,)])
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_trace_module_traces_several_methods():
    model, x = Tower().eval(), torch.randn(3, 4)
    checks = [{"embed": torch.randn(6, 4)}]
    made = trace_module(model, {"forward": x, "embed": (x,)}, check_inputs=checks)
    for each in (made, reloaded(made)):
        assert_same(each.embed, model.embed, torch.randn(5, 4))
        assert_same(each, model, torch.randn(5, 4))
    assert "def embed(self, x):" in made.embed.code
    assert len(made.embed.graph.nodes) < len(made.graph.nodes)
    with pytest.raises(TraceError, match="`forward` was not traced"):
        trace_module(model, {"embed": x}, dynamic=False)(x)


def test_a_copy_has_its_own_parameters():
    made, x = traced(nn.Linear(2, 2), torch.ones(2), dynamic=False), torch.ones(2)
    other = copy.deepcopy(made)
    nn.init.zeros_(other.weight)
    torch.testing.assert_close(other(x), other.bias)
    assert made.weight.any()
    with pytest.raises(TraceError, match="save"):
        pickle.dumps(made)


def test_torch_says_that_it_is_tracing():
    made = trace(lambda x: x + torch.jit.is_tracing(), torch.zeros(1), check_trace=False)
    assert made(torch.zeros(1)) == 1
    assert not torch.jit.is_tracing()
    assert "training" not in vars(nn.Module)


def test_the_programs_own_errors_pass_through():
    made = traced(lambda x, i: x[i], torch.randn(3), torch.tensor([0, 1]))
    made(torch.randn(3), torch.tensor([0, 2]))
    with pytest.raises(IndexError, match="out of bounds"):
        made(torch.randn(3), torch.tensor([0, 3]))
    with pytest.raises(RuntimeError, match="must match"):
        trace(torch.add, (torch.randn(2), torch.randn(3)))


@pytest.mark.parametrize(
    ("program", "complaint"),
    [
        (lambda x: object(), "`result` is a object"),
        (lambda x: x.requires_grad_().sum().backward(), "cannot hold backward"),
        (nn.LazyLinear(2), "lazy parameters"),
    ],
)
def test_what_no_trace_can_hold(program, complaint):
    with pytest.raises(TraceError, match=complaint):
        trace(program, torch.randn(3))


def test_philox_draws_agree_with_jit_and_go_on_after_loading():
    def noisy(x):
        return F.dropout(x) + torch.rand_like(x)

    state, x = ostinato.Philox(7), torch.ones(5, 4)
    made = traced(noisy, torch.ones(3, 4), rng=state)
    assert state.offset == 0
    assert str(made.graph).startswith("graph(%0: i64[], %1: i64[], %2: f32[s0, s1]):")
    reference = ostinato.jit(noisy, rng=ostinato.Philox(7))
    torch.testing.assert_close(made(x), reference(x))
    assert state.offset == 40
    torch.testing.assert_close(reloaded(made)(x), reference(x))


def test_a_trace_inside_jit_replays_and_sees_new_parameters():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).requires_grad_(False)
    made, x = traced(model, torch.randn(3, 4)), torch.randn(5, 4)
    doubled = ostinato.jit(lambda x: made(x) * 2, strict=True)
    for _ in range(4):
        torch.testing.assert_close(doubled(x), model(x) * 2)
    assert doubled.stats.replays
    made[0].bias = model[0].bias = nn.Parameter(torch.ones(4), requires_grad=False)
    torch.testing.assert_close(doubled(x), model(x) * 2)
    model[1] = nn.ReLU()
    made = traced(model, x)
    torch.testing.assert_close(doubled(x), model(x) * 2)

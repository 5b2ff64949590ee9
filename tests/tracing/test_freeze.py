"""A frozen trace gives the trace's answers from weights of its own."""

import copy
import io
import json
import zipfile

import pytest
import torch
import torch.nn.functional as F
from support.traces import from_code, reloaded, traced
from torch import nn
from torch.testing import assert_close

import ostinato
from ostinato import freeze
from ostinato.export import container


def trained(model):
    """The model in eval mode, with every number away from its initial value."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5) if "running_var" in name else tensor.normal_(0, 0.4)
    return model.eval()


def convnet():
    layers = nn.Conv2d(3, 6, 3, bias=False), nn.BatchNorm2d(6), nn.ReLU(inplace=True)
    return trained(nn.Sequential(*layers, nn.Flatten(), nn.Linear(54, 5), nn.BatchNorm1d(5)))


def images(batch=2):
    return torch.randn(batch, 3, 5, 5)


def operators(trace):
    """The names of the nodes that are no views."""
    return [str(node.op).split(".")[1] for node in trace.graph.nodes if not node.is_view]


class Program(nn.Module):
    """`function(self, x)`, with some modules and parameters."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, x):
        return self.function(self, x)


def test_batch_norms_are_folded_and_any_batch_replays():
    model = convnet()
    frozen = freeze(traced(model, images()))
    assert operators(frozen) == ["convolution", "relu_", "addmm"]
    for batch in (2, 1, 7):
        x = images(batch)
        assert_close(frozen(x), model(x))
        assert_close(from_code(frozen)(x), model(x))
    assert frozen.stats.replays == 3
    assert not frozen.state_dict() and not frozen(x).requires_grad


def test_the_first_size_of_image_gets_a_plan_of_its_own():
    model = trained(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()))
    frozen, made = freeze(traced(model, images())), []
    for sizes in [(2, 3, 6, 7), (5, 3, 6, 7), (2, 3, 9, 7), (3, 3, 8, 11), (4, 3, 6, 7)]:
        x = torch.randn(sizes)
        assert_close(frozen(x), model(x))
        made.append(frozen.stats.compiles + frozen.stats.cache_hits)
    assert made == [1, 1, 2, 2, 2]


def test_without_optimize_numerics_no_layer_changes():
    trace, x = traced(convnet(), images()), images()
    frozen = freeze(trace, optimize_numerics=False)
    assert operators(frozen).count("native_batch_norm") == 2
    assert_close(frozen(x), trace(x))


@pytest.mark.parametrize("optimize_numerics", [True, False])
def test_later_changes_to_the_original_do_not_reach_it(optimize_numerics):
    model, x = convnet(), images()
    trace, expected = traced(model, x), model(x)
    frozen = freeze(trace, optimize_numerics=optimize_numerics)
    trained(model)
    trace.train()
    assert not torch.allclose(model(x), expected)
    assert_close(frozen(x), expected)
    assert_close(copy.deepcopy(frozen)(x), expected)


def test_models_of_one_shape_share_a_plan_but_no_weight():
    models, x = [convnet(), convnet()], images()
    frozen = [freeze(traced(model, x)) for model in models]
    assert_close([f(x) for f in frozen], [model(x) for model in models])
    assert frozen[1].stats.cache_hits == 1


FOLDED = {
    "a scale and a shift": lambda m, x: (m.linear(x) * m.scale - m.scale) / 3 + 1,
    "in place": lambda m, x: m.linear(x[0]).mul_(2).add_(m.scale),
    "through a transpose": lambda m, x: m.scale[:, None] * m.linear(x).transpose(1, 2),
    "a computed weight": lambda m, x: F.linear(x, m.linear.weight.tanh() * 2) + m.scale.exp(),
}
KEPT = {
    "the result is used again": lambda m, x: (y := m.linear(x)) * m.scale + y,
    "the result is returned": lambda m, x: ((y := m.linear(x)), y * m.scale),
    "it was read before": lambda m, x: ((y := m.linear(x)).sin(), y.mul_(m.scale)),
    "another dimension": lambda m, x: m.linear(x) * m.scale[:, None],
    "a norm over another dimension": lambda m, x: m.norm(m.linear(x)),
    "a norm that lays it out anew": lambda m, x: m.norm(m.linear(x).transpose(1, 2)),
    "a slice": lambda m, x: m.linear(x)[:, :2].mul_(2),
    "a divisor": lambda m, x: m.scale / (m.linear(x) + 20),
    "a subtrahend": lambda m, x: m.scale - m.linear(x),
    "a multiple": lambda m, x: torch.add(m.linear(x), m.scale, alpha=3),
    "a rounded quotient": lambda m, x: torch.div(m.linear(x), 0.37, rounding_mode="floor"),
    "a wider dtype": lambda m, x: m.linear(x) * m.scale.double(),
    "a broadcast": lambda m, x: m.linear(x) * m.scale[None, None, None],
    "an infinite scale": lambda m, x: m.linear(x) * torch.inf,
    "a scale that is infinite in float32": lambda m, x: F.linear(x, m.linear.weight / 9) * 5e38,
    "a scale of zero": lambda m, x: m.linear(x) * (m.scale * 0),
    "a scale that underflows": lambda m, x: m.linear(x * 1e30) * 1e-42,
}


@pytest.mark.parametrize("name", [*FOLDED, *KEPT])
def test_a_step_is_folded_only_where_that_is_the_same(name):
    parts = {"linear": nn.Linear(4, 4), "norm": nn.BatchNorm1d(4), "scale": torch.ones(4)}
    model, x = trained(Program((FOLDED | KEPT)[name], **parts)), torch.randn(2, 4, 4)
    frozen = freeze(ostinato.trace(model, x, check_trace=False))
    assert (operators(frozen) == ["addmm"]) == (name in FOLDED)
    assert_close(from_code(frozen)(x), model(x))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv2d(4, 6, 3, groups=2),
        lambda: nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2),
        lambda: nn.Conv2d(4, 6, 1).to(memory_format=torch.channels_last),
    ],
)
def test_each_kind_of_convolution_takes_a_norm(layer):
    model, x = trained(nn.Sequential(layer(), nn.BatchNorm2d(6))), torch.randn(2, 4, 5, 5)
    frozen = freeze(traced(model, x, dynamic=False))
    assert operators(frozen) == ["convolution"]
    assert_close(frozen(x), model(x), check_stride=True)


def test_a_returned_weight_is_the_callers_to_change():
    model = Program(lambda m, x: (x @ m.weight, m.weight, m.weight[0]), weight=torch.randn(3, 3))
    frozen, x = freeze(traced(model, torch.randn(2, 3))), torch.randn(2, 3)
    for call in (frozen, torch.vmap(lambda x: frozen(x), out_dims=(0, None, None))):
        call(x if call is frozen else x[None])[1].zero_()
    assert_close(frozen(x), model(x))


def test_written_and_preserved_tensors_stay_changeable_in_a_copy():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 2))
    x = torch.randn(4, 3)
    frozen, twin = freeze(traced(model, x), preserved_attrs=["2"]), copy.deepcopy(model)
    buffers = ["1.running_mean", "1.running_var", "1.num_batches_tracked"]
    assert list(frozen.state_dict()) == [*buffers, "2.weight", "2.bias"]
    for each in (frozen, twin):
        each.state_dict()["2.bias"].add_(1)
    with torch.no_grad():
        assert_close(frozen(x), twin(x))
    assert_close(frozen.state_dict(), {k: twin.state_dict()[k] for k in frozen.state_dict()})
    assert not model[1].running_mean.any()


@pytest.mark.parametrize("is_parameter", [False, True])
def test_a_tensor_that_shares_written_memory_is_not_frozen(is_parameter):
    def step(m, x):
        m.whole.add_(1)
        return x * m.part

    model, whole = Program(step), torch.zeros(6)
    model.whole = nn.Parameter(whole, requires_grad=False) if is_parameter else nn.Buffer(whole)
    model.register_buffer("part", whole[3:])
    frozen, x = freeze(traced(model, torch.ones(3))), torch.ones(3)
    assert_close([frozen(x), frozen(x)], [model(x), model(x)])
    assert type(frozen.whole) is type(model.whole)


def test_what_a_function_is_given_is_computed_in_each_call():
    class Spoiling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scratch):
            return x * scratch.add_(1)

    model = Program(lambda m, x: Spoiling.apply(x, m.weight * 2), weight=torch.randn(3))
    frozen, x = freeze(ostinato.trace(model.requires_grad_(False), torch.ones(3))), torch.randn(3)
    assert_close([frozen(x), frozen(x)], [model(x), model(x)])


def test_it_can_be_made_under_another_default_dtype():
    model = Program(lambda m, x: m.linear(x) * torch.full((4,), 2.0), linear=nn.Linear(4, 4))
    trace, x = traced(model, torch.ones(2, 4)), torch.randn(2, 4)
    torch.set_default_dtype(torch.float64)
    try:
        frozen = freeze(trace)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(frozen(x), model(x))


def test_a_weight_that_was_laid_out_anew_is_saved():
    model, x = nn.Conv2d(4, 4, 1), torch.randn(2, 4, 3, 3)
    frozen = freeze(traced(model, x, dynamic=False).to(memory_format=torch.channels_last))
    assert_close(reloaded(frozen)(x), model(x))


def test_no_archive_can_give_a_frozen_weight_a_changeable_name():
    freeze(traced(nn.Linear(2, 2), torch.ones(1, 2))).save(file := io.BytesIO())
    with zipfile.ZipFile(file) as opened:
        members = {name: opened.read(name) for name in opened.namelist()}
    manifest = json.loads(members["manifest.json"])
    manifest["tensors"][0]["names"]["other"] = "buffer"
    damaged = container.sealed(members | {"manifest.json": json.dumps(manifest).encode()})
    with pytest.raises(ostinato.ArchiveError, match="a frozen weight shares memory"):
        ostinato.load(io.BytesIO(b"".join(damaged)))


def test_it_saves_and_loads_frozen():
    model, x = convnet(), images(3)
    frozen = freeze(traced(model, images()))
    loaded = reloaded(frozen)
    assert torch.equal(loaded(x), frozen(x))
    assert loaded.graph == frozen.graph and not loaded.state_dict()
    assert torch.equal(freeze(loaded)(x), frozen(x))
    frozen.save(file := io.BytesIO())
    assert json.loads(zipfile.ZipFile(file).read("manifest.json"))["version"] == 3


def test_it_exports_to_onnx():
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x = convnet(), images()
    freeze(traced(model, x, dynamic={0: [0]})).export_onnx(file := io.BytesIO())
    (found,) = onnxruntime.InferenceSession(file.getvalue()).run(None, {"input": x.numpy()})
    assert_close(torch.from_numpy(found), model(x))


def test_gradients_reach_the_inputs_and_no_weight():
    model, x = convnet(), images().requires_grad_()
    frozen, expected = freeze(traced(model, x)), torch.autograd.grad(model(x).square().sum(), x)
    for _ in range(5):
        x.grad = None
        frozen(x).square().sum().backward()
        assert_close(x.grad, expected[0], rtol=1e-4, atol=1e-4)
    assert frozen.stats.replays and model[0].weight.grad is None


def test_no_weight_is_copied_for_the_backward():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Tanh()), torch.randn(2, 64, requires_grad=True)
    frozen = freeze(traced(model, x))

    def derivatives(y):
        (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), x)

    for _ in range(4):
        y = frozen(x)
    assert [held.shape for held in y.grad_fn.held] == [y.shape]
    assert_close(derivatives(y), derivatives(model(x)))


def test_jit_and_trace_take_its_weights_as_frozen():
    models, x = [convnet(), convnet()], images()
    frozen = [freeze(traced(model, x)) for model in models]
    fast = ostinato.jit(lambda f, x: f(x) + 1)
    for at in (0, 0, 0, 0, 1, 1, 1, 1, 0):
        assert_close(fast(frozen[at], x), models[at](x) + 1)
    assert fast.stats.replays >= 2
    either = ostinato.trace(lambda x: frozen[torch.is_grad_enabled()](x), x)
    assert not list(either.buffers())
    for grad in (True, False):
        with torch.set_grad_enabled(grad):
            assert_close(reloaded(either)(x), models[grad](x))


def test_several_methods_share_their_weights():
    class Pair(nn.Sequential):
        def first(self, x):
            return self[0](x)

    model, x = Pair(nn.Linear(3, 3), nn.Tanh()), torch.randn(2, 3)
    frozen = freeze(ostinato.trace_module(model, {"forward": x, "first": x}))
    assert_close((frozen(x), frozen.first(x)), (model(x), model.first(x)))
    assert list(frozen._weights) == ["0.weight", "0.bias"]


def test_it_has_a_philox_stream_of_its_own():
    trace = traced(nn.Dropout(0.5), torch.ones(64), rng=ostinato.Philox(3))
    frozen, x = freeze(trace), torch.ones(64)
    assert_close([frozen(x), frozen(x)], [trace(x), trace(x)])


def test_a_module_outside_the_trace_no_longer_matters():
    dropout, x = nn.Dropout(0.5).eval(), torch.ones(8)
    frozen = freeze(traced(lambda x: dropout(x) * 2, x))
    dropout.train()
    assert_close(frozen(x), x * 2)


def test_what_cannot_be_frozen_is_named():
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5))
    trace = traced(model, torch.ones(2, 3))
    with pytest.raises(TypeError, match=r"what ostinato.trace gives, not Sequential"):
        freeze(model)
    with pytest.raises(ValueError, match=r"no tensor, submodule or method named `0.weigh`"):
        freeze(trace, ["0.weigh"])
    with pytest.raises(TypeError, match="a list of names"):
        freeze(trace, "0.weight")
    with pytest.raises(ostinato.TraceInputError, match=r"assumes that 1\.training is True"):
        freeze(trace.eval())
    with pytest.raises(ostinato.TraceInputError, match=r"`0.weight` is a dense f64"):
        freeze(trace.train().double())

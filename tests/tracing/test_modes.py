"""A call in another mode, or with other relations among its tensors, is right or is refused."""

import contextlib
import copy
import io
import json
import operator
import zipfile

import pytest
import torch
from support.traces import assert_same, line_of, reloaded, traced
from torch import nn

import ostinato
from ostinato import TraceInputError, TracingCheckError
from ostinato.export.container import sealed


def fixed(fn, *inputs, **options):
    return traced(fn, *inputs, dynamic=False, **options)


def ones(requires_grad=False):
    return torch.ones(4, requires_grad=requires_grad)


def test_a_mode_that_matters_is_assumed():
    model = nn.Sequential(nn.Tanh(), nn.Dropout())
    made = fixed(model, ones())
    for each in (reloaded(made), copy.deepcopy(made), made):
        each[0].eval()
        assert_same(each, model, ones())
        with pytest.raises(TraceInputError, match=r"1\.training is True, but that is False"):
            each.eval()(ones())
        with pytest.raises(TraceInputError, match="training"):
            each.export_onnx(io.BytesIO())
        assert_same(each.train(), model, ones())


@pytest.mark.parametrize("make", [lambda: nn.Dropout(0), lambda: nn.GRU(4, 2)])
def test_a_mode_that_changes_nothing_is_not(make):
    model, x = make(), torch.randn(3, 4)
    made = reloaded(traced(model, x))
    assert model.training
    assert_same(made.eval(), model.eval(), x)


def test_a_mode_that_matters_only_at_other_sizes_or_to_python_is_assumed():
    class Sized(nn.Module):
        def forward(self, x):
            return x * 2 if self.training and x.shape[0] > 8 else x * 3

    class Counting(nn.Module):
        steps = 0

        def forward(self, x):
            if self.training:
                self.steps += 1
            return x * 3

    for model in (Sized(), Counting()):
        model.steps = 0
        with pytest.raises(TraceInputError, match="training is False"):
            traced(model.eval(), ones()).train()(torch.ones(9))
        assert (model.training, model.steps) == (False, 0)


def test_a_function_assumes_the_mode_of_a_module_that_it_calls():
    dropout = nn.Dropout().eval()
    made = fixed(lambda x: dropout(x), ones())
    loaded = reloaded(made)
    dropout.train()
    with pytest.raises(TraceInputError, match=r"Dropout.*training is False"):
        made(ones())
    assert loaded(ones()).tolist() == [1] * 4


def test_a_file_without_cases_assumes_its_modes_and_no_autocast():
    buffer = io.BytesIO()
    fixed(nn.Sequential(nn.Linear(4, 4), nn.Dropout()), ones()).save(buffer)
    with zipfile.ZipFile(buffer) as opened:
        members = {name: opened.read(name) for name in opened.namelist()}
    manifest = json.loads(members["manifest.json"])
    del manifest["methods"][0]["cases"], manifest["methods"][0]["marked"]
    members["manifest.json"] = json.dumps(manifest).encode()
    loaded = ostinato.load(io.BytesIO(b"".join(sealed(members))))
    assert loaded(ones()).shape == (4,)
    with pytest.raises(TraceInputError, match="autocast"), torch.autocast("cpu"):
        loaded(ones())
    with pytest.raises(TraceInputError, match="training"):
        loaded.eval()(ones())


def test_autocast_is_assumed_where_it_acts():
    layer = nn.Linear(4, 4)
    plain, pointwise = reloaded(fixed(layer, ones())), fixed(torch.tanh, ones())
    with torch.autocast("cpu"):
        cast = reloaded(fixed(layer, ones()))
        assert_same(cast, layer, ones())
        assert_same(pointwise, torch.tanh, ones())
        with pytest.raises(TraceInputError, match="autocast on cpu is off"):
            plain(ones())
    for mode in (contextlib.nullcontext(), torch.autocast("cpu", torch.float16)):
        with mode, pytest.raises(TraceInputError, match=r"autocast on cpu is torch\.bfloat16"):
            cast(ones())


@contextlib.contextmanager
def setting(put, value, usual):
    put(value)
    try:
        yield
    finally:
        put(usual)


def in_float64():
    return setting(torch.set_default_dtype, torch.float64, torch.float32)


SETTINGS = {
    "inference": (lambda x: x + torch.is_inference_mode_enabled(), torch.inference_mode),
    "autocast": (lambda x: x + torch.is_autocast_enabled("cpu"), lambda: torch.autocast("cpu")),
    "deterministic": (
        lambda x: x + torch.are_deterministic_algorithms_enabled(),
        lambda: setting(torch.set_deterministic_debug_mode, 2, 0),
    ),
    "backend": (
        lambda x: x + torch.backends.cuda.math_sdp_enabled(),
        lambda: nn.attention.sdpa_kernel([]),
    ),
    "factory": (lambda x: x + torch.ones(4), in_float64),
    "literal": (lambda x: x + torch.tensor([0.1]), in_float64),
    "promotion": (lambda x: x.long() / 3, in_float64),
    "device": (lambda x: torch.ones(4), lambda: torch.device("meta")),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_that_matters_is_assumed(name):
    (program, other), x = SETTINGS[name], ones()
    made, indifferent = reloaded(fixed(program, x)), fixed(torch.neg, x)
    assert_same(made, program, x)
    with other():
        assert indifferent(x).tolist() == [-1] * 4
        with pytest.raises(TraceInputError, match="not valid for this call"):
            made(x)


def test_each_grad_mode_gets_its_own_branch():
    weight = torch.full((4,), 2.0)

    def program(x):
        return x * weight if torch.is_grad_enabled() else x + weight

    made = traced(program, ones())
    for each in (made, reloaded(made)):
        for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
            with mode():
                assert each(torch.ones(2, 4)[0]).tolist() == program(ones()).tolist()


@pytest.mark.parametrize(
    "asks",
    [
        lambda x: x.requires_grad,
        lambda x: (x * 2).requires_grad,
        lambda x: x.sin().grad_fn is not None,
        lambda x: torch.is_grad_enabled() and x.requires_grad,
    ],
)
def test_a_branch_on_requires_grad_is_assumed(asks):
    made = reloaded(fixed(lambda x: x * 2 if asks(x) else x * 3, ones()))
    assert made(ones()).tolist() == [3] * 4
    with pytest.raises(TraceInputError, match=rf"requires_grad(.|\n)*py:{line_of(asks, 0)}"):
        made(ones(True))


def test_a_question_whose_answer_changes_nothing_is_not():
    made = fixed(lambda x: (x.requires_grad, x * 2)[1], ones())
    assert made(ones(True)).requires_grad


@pytest.mark.parametrize(
    ("asks", "other"),
    [
        (lambda x: x.is_leaf, lambda: ones(True) * 1),
        (lambda x: isinstance(x, nn.Parameter), lambda: nn.Parameter(ones())),
        (lambda x: (x + 1).is_contiguous(), lambda: torch.ones(2, 2).t()),
        (lambda x: x[1:].storage_offset(), lambda: torch.ones(5)[1:]),
        (lambda x: x.detach_().sum(), lambda: ones(True) * 1),
        (lambda x: x.contiguous() is x, lambda: torch.ones(2, 2).t()),
        (lambda x: getattr(x, "scale", 0), lambda: (x := ones(), setattr(x, "scale", 2))[0]),
    ],
)
def test_other_questions_about_an_argument_are_assumed(asks, other):
    def program(x):
        return x + asks(x)

    example = torch.ones(other().shape)
    made = fixed(program, example)
    assert_same(made, program, example)
    with pytest.raises(TraceInputError):
        made(other())


@pytest.mark.parametrize(
    "is_same",
    [lambda a, b: a is b, operator.is_, lambda a, b: id(a) == id(b), lambda a, b: len({a, b}) == 1],
)
def test_an_identity_that_was_read_is_assumed(is_same):
    def program(q, k):
        return q * 2 if is_same(q, k) else q - k

    x, y = ones(), ones() * 2
    apart, tied = reloaded(fixed(program, x, y)), reloaded(traced(program, x, x))
    assert apart(y, x).tolist() == [1] * 4
    assert tied(y, y).tolist() == [4] * 4
    for made, args in ((apart, (x, x)), (tied, (x, y))):
        with pytest.raises(TraceInputError, match=r"\(q is k\)"):
            made(*args)


def test_the_type_of_a_sequence_is_assumed_only_if_it_was_read():
    asking = reloaded(fixed(lambda xs: xs[0] + isinstance(xs, list), [ones()]))
    either = reloaded(fixed(lambda xs: xs[0] + isinstance(xs, list | tuple), [ones()]))
    assert asking([ones()]).tolist() == either((ones(),)).tolist() == [2] * 4
    with pytest.raises(TraceInputError, match="asks for the type of `xs`"):
        asking((ones(),))


def test_an_argument_is_assumed_not_to_be_a_tensor_that_it_was_compared_with():
    known = ones()
    made = fixed(lambda x: x * 2 if x is known else x, ones())
    assert made(known.clone()).tolist() == [1] * 4
    with pytest.raises(TraceInputError, match="x is _captured0"):
        made(known)


def test_attention_may_be_given_one_tensor_or_three():
    layer, x = nn.MultiheadAttention(4, 2), torch.randn(3, 2, 4)
    made = fixed(layer, x, x, x)
    torch.testing.assert_close(made(x, x, x), layer(x, x, x))
    torch.testing.assert_close(made(x, x + 1, x * 2), layer(x, x + 1, x * 2))


def slope(x, y):
    return torch.autograd.grad((x * y).sum(), x)[0]


def test_an_inner_gradient_assumes_that_no_other_input_depends_on_its_target():
    x, y = ones(True), ones(True)
    made, hooked = reloaded(fixed(slope, x, y)), ones(True)
    hooked.register_hook(lambda grad: grad * 2)
    inner = y * 3
    for args in ((x, y * 2), (inner, y), tuple((x * 2).expand(2, 4).unbind())):
        torch.testing.assert_close(made(*args), slope(*args))
    for args in ((x, x), (x, (x * 2).sin()), (inner, inner[:]), (hooked, y)):
        with pytest.raises(TraceInputError, match=f"test_modes.py:{line_of(slope)}"):
            made(*args)
    with pytest.raises(TracingCheckError, match="computed from x"):
        fixed(slope, x, x * 2)


def test_an_argument_that_is_made_to_require_grad_gets_its_gradient():
    def program(x):
        y = x.requires_grad_().sin()
        return y * torch.autograd.grad(y.sum(), x, create_graph=True)[0]

    made, found = reloaded(traced(program, ones())), []
    for fn in (made, program):
        fn(x := torch.arange(3.0)).sum().backward()
        found.append(x.grad)
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    "leaf",
    [
        lambda x: x.detach().requires_grad_(),
        lambda x: torch.ones(4, requires_grad=True),
        nn.Parameter,
    ],
)
@pytest.mark.filterwarnings("ignore::ostinato.TracerWarning")
def test_a_result_with_a_history_of_its_own_is_refused(leaf):
    for program in (leaf, lambda x: leaf(x) * 2):
        with pytest.raises(TracingCheckError, match="Return it detached"):
            ostinato.trace(program, ones(), dynamic=False)
    mixed = fixed(lambda x: leaf(x) * x, ones(True))
    with pytest.raises(TraceInputError, match="requires_grad is True"):
        mixed(ones())


def test_a_gradient_under_enable_grad_serves_no_grad_unless_its_history_escapes():
    def force(x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(x.sin().sum(), x)[0]

    made, escaping = fixed(force, ones()), fixed(torch.enable_grad()(lambda x: x * 2), ones(True))
    with torch.no_grad():
        assert_same(made, force, torch.randn(4))
        with pytest.raises(TraceInputError, match="is_grad_enabled"):
            escaping(ones(True))


def test_what_a_trace_assumes_holds_inside_jit_and_inside_another_trace():
    inner = fixed(nn.Dropout().eval(), ones())
    compared = fixed(lambda q, k: q * 2 if q is k else q - k, ones(), ones())

    def program(x, y):
        return compared(inner(x), y)

    x, y = ones(), ones()
    outer, wrapped = fixed(program, x, y), ostinato.jit(program)
    for _ in range(5):
        assert wrapped(x, y).tolist() == [0] * 4
    assert wrapped.stats.replays
    for each in (outer, wrapped):
        with pytest.raises(TraceInputError, match=" is "):
            each(x, x)
    inner.train()
    for each in (outer, wrapped):
        with pytest.raises(TraceInputError, match="training"):
            each(x, y)

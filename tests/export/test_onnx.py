"""The model as a file: its ends, its checks, its operator set, and what it must not hold."""

import io
import os
import signal
import struct

import pytest
import torch
from support.traces import line_of, needs_symbolic_attention, reloaded, traced
from torch import nn

import ostinato

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from support.onnx_models import exported, one_runtime, run  # noqa: E402, F401

from ostinato.export.onnx import rules, runtime  # noqa: E402
from ostinato.export.onnx.values import converted, op  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::ostinato.TracerWarning")


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x, extras):
        hidden = self.layer(x + torch.arange(x.shape[1])[:, None] * torch.arange(8.0).cos())
        hidden[:, 0] = extras["first"]
        return {"hidden": hidden, "tokens": x.shape[0] * x.shape[1]}


@needs_symbolic_attention
def test_symbolic_sizes_become_dynamic_axes():
    model = Attending().eval()
    file = exported(traced(model, torch.randn(1, 3, 8), {"first": torch.randn(8)}))
    graph = onnx.load_from_string(file).graph
    assert [end.name for end in graph.input] == ["x", "extras_first"]
    assert [end.name for end in graph.output] == ["hidden", "tokens"]
    assert [d.dim_param or d.dim_value for d in graph.input[0].type.tensor_type.shape.dim] == [
        *("s0", "s1", 8)
    ]
    assert "layer.norm1.weight" in {weight.name for weight in graph.initializer}
    assert "Cos" not in {node.op_type for node in graph.node}
    for batch, length in ((1, 1), (4, 7)):
        x, first = torch.randn(batch, length, 8), torch.randn(8)
        hidden, tokens = run(file, x, first)
        torch.testing.assert_close(hidden, model(x, {"first": first})["hidden"])
        assert tokens == batch * length


def test_ends_with_one_name_or_one_value_stay_apart():
    def program(x):
        y = x + 1
        return {"x": x, "a b": y, "a.b": y}

    file, x = exported(traced(program, torch.ones(2), dynamic=False)), torch.randn(2)
    assert [end.name for end in onnx.load_from_string(file).graph.output] == ["x_", "a_b", "a_b_"]
    torch.testing.assert_close(run(file, x), [x, x + 1, x + 1])


def asserting(x):
    torch._assert_async((x > 0).all())
    return x.log()


ONES, MIXED = torch.ones(4), torch.tensor([1.0, -1, 1, -2])
#: A program, whether its sizes are symbolic, and inputs that it is and is not valid for.
CHECKED = {
    "branch": (lambda x: x * 2 if x.sum() > 0 else -x, True, [ONES], [-ONES]),
    "item": (lambda x: x * x.max().item(), False, [ONES], [ONES * 2]),
    "tolist": (lambda x: x + len(set(x.tolist())), False, [ONES], [MIXED]),
    "constant result": (lambda x: torch.ones(()) * bool(x[1] > 0), False, [ONES], [MIXED]),
    "count": (lambda x: x[x > 0].sum(), False, [MIXED], [ONES]),
    "unused count": (lambda x: x * len(x.nonzero()), False, [ONES], [MIXED + 1]),
    "assertion": (asserting, False, [ONES], [MIXED]),
    "size": (lambda x: x * 2 if x.shape[0] % 2 == 0 else x, True, [ONES], [torch.ones(5)]),
    "far size": (lambda x: x * 2 if x.shape[0] < 500 else x, True, [ONES], [torch.ones(500)]),
    "equal sizes": (lambda x, y: x + y, True, [ONES, MIXED], [ONES, torch.ones(1)]),
    "negative id": (nn.Embedding(3, 2), False, [torch.tensor([2])], [torch.tensor([-1])]),
    "zero divisor": (lambda n: 7 // n, False, [torch.tensor([2])], [torch.tensor([0])]),
}


@pytest.mark.parametrize("name", CHECKED)
def test_the_model_fails_where_the_trace_does(name):
    program, dynamic, valid, invalid = CHECKED[name]
    made = reloaded(ostinato.trace(program, valid, dynamic=dynamic))
    file = exported(made)
    torch.testing.assert_close(run(file, *valid), [program(*valid)])
    with pytest.raises((RuntimeError, IndexError)):
        made(*invalid)
    with pytest.raises(Exception, match="out of data bounds"):
        run(file, *invalid)


def test_a_failure_names_the_assumption_and_its_line():
    def program(x):
        return x * 2 if x.shape[0] > 3 else x

    file = exported(ostinato.trace(program, torch.ones(5)))
    with pytest.raises(Exception, match=rf"assumes x.shape\[0\] >.*onnx.py:{line_of(program)}"):
        run(file, torch.ones(2))


def mistranslate(monkeypatch, name, function):
    monkeypatch.setitem(rules.RULES, name, rules.Rule(function, takes_complex=False))


def swaying(x):
    return (x.sin() * 1e-6).sum(-1)


@pytest.mark.parametrize("load", [lambda made: made, reloaded])
def test_a_wrong_translation_is_refused_with_its_line(load, monkeypatch, tmp_path):
    mistranslate(monkeypatch, "sin", lambda call, x: op.Tanh(x))
    (path := tmp_path / "m.onnx").write_bytes(b"old")
    with pytest.raises(ostinato.TraceError, match=rf"(?s)aten.sin.*onnx.py:{line_of(swaying)}"):
        load(traced(swaying, torch.zeros(2, 3))).export_onnx(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_a_translation_that_is_wrong_at_other_sizes_is_refused(monkeypatch):
    mistranslate(monkeypatch, "mean", lambda call, x, _: op.Div(op.ReduceSum(x, keepdims=0), 4.0))
    exported(traced(torch.mean, torch.randn(4), dynamic=False))
    with pytest.raises(ostinato.TraceError, match=r"(?s)aten.mean.*\[5\].*dynamic="):
        exported(traced(torch.mean, torch.randn(4)))


def test_the_example_and_check_inputs_are_compared(monkeypatch):
    mistranslate(monkeypatch, "neg", lambda call, x: op.Max(op.Neg(x), converted(-99, call.dtype)))
    large, small = torch.full((3,), 100.0), traced(torch.neg, torch.ones(3), dynamic=False)
    exported(small)
    with pytest.raises(ostinato.TraceError, match=r"-99\.0 in place of -100\.0"):
        exported(traced(torch.neg, large, dynamic=False))
    with pytest.raises(ostinato.TraceError, match=r"-99\.0 in place of -100\.0"):
        exported(small, check_inputs=[(large,)])
    with pytest.raises(ostinato.TraceInputError):
        exported(small, check_inputs=[(torch.ones(4),)])


def test_calls_behind_a_check_that_no_made_up_input_passes_are_compared(monkeypatch):
    mistranslate(monkeypatch, "sin", lambda call, x: op.Tanh(x))
    made = ostinato.trace(lambda x: x.sin() * x[0].item(), torch.tensor([0.123, 1]))
    with pytest.raises(ostinato.TraceError, match=r"aten\.sin"):
        exported(reloaded(made))


def test_rounding_that_grows_is_no_reason_to_refuse():
    def chaotic(x):
        for _ in range(30):
            x = (x * 3.9).sin()
        return x

    file = exported(traced(chaotic, torch.randn(50), dynamic=False))
    assert run(file, torch.zeros(50))[0].tolist() == [0] * 50


def test_the_model_rejects_an_empty_tensor_that_it_would_get_wrong(monkeypatch):
    mistranslate(monkeypatch, "mean", lambda call, x, _: op.ReduceMean(x, keepdims=0))
    file = exported(traced(torch.mean, torch.randn(4)))
    assert run(file, torch.ones(7))[0] == 1
    with pytest.raises(Exception, match="not empty"):
        run(file, torch.ones(0))


def test_a_crash_of_the_runtime_is_a_refusal(monkeypatch):
    def kill_first(session, inputs, call=runtime.Session.__call__):
        session._load()
        os.kill(runtime._worker._process.pid, signal.SIGKILL)
        return call(session, inputs)

    monkeypatch.setattr(runtime.Session, "__call__", kill_first)
    with pytest.raises(ostinato.TraceError, match="ends its process"):
        exported(traced(torch.sin, torch.ones(2), dynamic=False))


@pytest.mark.parametrize("opset", [11, 13, 17, 18, 21, None])
def test_the_opset_is_the_one_asked_for(opset):
    layer, x = nn.Linear(4, 3), torch.randn(5, 4)

    def model(x):
        return layer(x).relu().mean(-1)

    file = exported(traced(model, torch.randn(2, 4)), opset_version=opset)
    (written,) = onnx.load_from_string(file).opset_import
    assert (written.domain, written.version) == ("", opset or 20)
    torch.testing.assert_close(run(file, x), [model(x)])


@pytest.mark.parametrize(
    ("program", "options", "opset", "complaint"),
    [
        (nn.BatchNorm1d(2), {}, None, "changes `num_batches_tracked` in place"),
        (torch.rand_like, {"rng": "philox"}, None, "no Philox"),
        (torch.special.airy_ai, {}, None, "cannot translate.*airy_ai"),
        (lambda x: None, {}, None, "returns no tensor"),
        (nn.LayerNorm(2), {}, 13, "native_layer_norm.*opset 13"),
        (torch.sin, {}, 999, "opset 999"),
    ],
)
def test_what_onnx_cannot_hold_leaves_no_file(program, options, opset, complaint, tmp_path):
    made = traced(program, torch.randn(3, 2), dynamic=False, **options)
    with pytest.raises(ostinato.TraceError, match=complaint):
        made.export_onnx(tmp_path / "m.onnx", opset_version=opset)
    assert not list(tmp_path.iterdir())


def test_the_file_holds_no_path_no_source_and_no_unread_element():
    secret = 1234.5678
    rows, table = torch.full((3, 40), secret), nn.Parameter(torch.full((3, 40), secret))
    rows[1], table.data[0], table.data[2, 0] = 1, 2, 3
    part = rows[1]

    def program(x):
        return x[1] * part + rows[1] + table[0] + table[[2], [0]]  # a remark

    file = exported(traced(program, torch.ones(2, 40)))
    folders = [os.path.dirname(module) for module in (__file__, ostinato.__file__, torch.__file__)]
    for text in (*folders, "a remark", "table[0]", "File "):
        assert text.encode() not in file
    assert struct.pack("f", secret) not in file
    assert run(file, torch.ones(3, 40))[0].tolist() == [7] * 40


def test_draws_keep_their_distribution_and_leave_the_generator_alone():
    def program(x):
        noise = torch.randn_like(x) * 2 + torch.randn_like(x)
        classes = torch.multinomial(torch.tensor([1.0, 0, 3]), x.shape[0], replacement=True)
        return noise, nn.functional.dropout(x, 0.25), torch.randint(2, 5, x.shape), classes

    made, state = traced(program, torch.ones(9)), torch.get_rng_state()
    noise, dropped, integers, classes = run(exported(made), torch.ones(40_000))
    assert torch.equal(torch.get_rng_state(), state)
    assert noise.var() == pytest.approx(5, rel=0.1)
    assert (dropped == 0).float().mean() == pytest.approx(0.25, rel=0.1)
    assert (integers.bincount() / 40_000).tolist() == pytest.approx([0, 0, *[1 / 3] * 3], rel=0.1)
    assert (classes.bincount() / 40_000).tolist() == pytest.approx([0.25, 0, 0.75], rel=0.1)


def test_a_stream_gets_nothing_from_a_refused_export():
    stream = io.BytesIO()
    with pytest.raises(ostinato.TraceError):
        traced(torch.special.airy_ai, torch.ones(2), dynamic=False).export_onnx(stream)
    assert not stream.getvalue()

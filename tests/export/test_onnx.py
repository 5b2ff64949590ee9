import io

import pytest
import torch
from torch import nn
from traces import needs_symbolic_attention, traced

import ostinato
from ostinato.export.constants import propagate_constants
from ostinato.ir import prims
from ostinato.ir.interpreter import interpret
from ostinato.record import capture

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def exported(trace):
    buffer = io.BytesIO()
    trace.export_onnx(buffer)
    onnx.checker.check_model(buffer.getvalue())
    return buffer.getvalue()


def run(model, *inputs):
    session = onnxruntime.InferenceSession(model)
    feed = {end.name: x.numpy() for end, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(found) for found in session.run(None, feed)]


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


def test_a_check_that_onnx_cannot_make_warns():
    with pytest.warns(ostinato.TracerWarning):
        made = ostinato.trace(lambda x: x * 2 if x.sum() > 0 else x, torch.ones(2), dynamic=False)
    with pytest.warns(ostinato.TracerWarning, match="cannot check"):
        assert run(exported(made), torch.ones(2))[0].tolist() == [2, 2]


@pytest.mark.parametrize(
    ("program", "options", "complaint"),
    [
        (nn.BatchNorm1d(2), {}, "changes `num_batches_tracked` in place"),
        (torch.rand_like, {"rng": "philox"}, "no Philox"),
        (torch.special.airy_ai, {}, "cannot translate.*airy_ai"),
    ],
)
def test_what_onnx_cannot_hold_leaves_no_file(program, options, complaint, tmp_path):
    made = traced(program, torch.randn(3, 2), dynamic=False, **options)
    with pytest.raises(ostinato.TraceError, match=complaint):
        made.export_onnx(tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_constants_are_computed_once_but_draws_and_writes_stay():
    def program(x):
        table = torch.arange(6.0).view(2, 3).t().exp()
        return x * table + torch.rand(2) + torch.zeros(2).add_(x[0])

    x = torch.randn(3, 2)
    graph = propagate_constants(capture(program, x))
    assert [node.op for node in graph.nodes].count(prims.constant) == 1
    assert "exp" not in "".join(str(node.op) for node in graph.nodes)
    torch.manual_seed(0)
    expected = program(x)
    torch.manual_seed(0)
    torch.testing.assert_close(interpret(graph, [x]), [expected])

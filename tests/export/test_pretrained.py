"""Real models: each is traced once, and then runs from its files at other sizes."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import ostinato

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::ostinato.TracerWarning")]

LOAD_AND_COMPARE = """
import sys, warnings, torch, ostinato
from safetensors.torch import load_file

warnings.simplefilter("error", ostinato.EagerWarning)
loaded = ostinato.load(sys.argv[1])
for path in sys.argv[2:]:
    inputs = load_file(path)
    expected = inputs.pop("expected")
    with torch.no_grad():
        torch.testing.assert_close(loaded(**inputs), expected, rtol=1e-3, atol=1e-3)
assert loaded.stats.replays == len(sys.argv[2:])
loaded(**inputs).square().mean().backward()
assert sum(p.grad is not None and bool(p.grad.any()) for p in loaded.parameters()) > 50
assert "transformers" not in sys.modules
"""


def tokens(batch, length):
    mask = (torch.arange(length) < torch.randint(1, length + 1, (batch, 1))).long()
    return {"input_ids": torch.randint(1000, (batch, length)), "attention_mask": mask}


def pixels(batch, side):
    return {"pixel_values": torch.randn(batch, 3, 8 * side, 8 * side)}


MODELS = {
    "minilm": ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", tokens, {}),
    "resnet": ("AutoModelForImageClassification", "microsoft/resnet-50", pixels, {}),
    "gpt": ("AutoModelForCausalLM", "distilbert/distilgpt2", tokens, {"use_cache": False}),
}


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **inputs):
        return self.model(**inputs)[0]


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_trace_and_its_onnx_export_match_eager(name, tmp_path):
    import onnxruntime
    import transformers

    loader, repository, make, options = MODELS[name]
    torch.manual_seed(0)
    model = FirstOutput(getattr(transformers, loader).from_pretrained(repository, **options)).eval()
    traced = ostinato.trace(model, example_kwarg_inputs=make(2, 12))
    traced.save(tmp_path / "model.ost")
    traced.export_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    cases = []
    for batch, length in ((1, 7), (3, 28), (5, 16)):
        inputs = make(batch, length)
        with torch.no_grad():
            expected = model(**inputs)
        (found,) = session.run(None, {key: value.numpy() for key, value in inputs.items()})
        torch.testing.assert_close(torch.from_numpy(found), expected, rtol=1e-3, atol=1e-3)
        cases.append(tmp_path / f"{batch}.safetensors")
        save_file(inputs | {"expected": expected.contiguous()}, cases[-1])
    command = [sys.executable, "-c", LOAD_AND_COMPARE, tmp_path / "model.ost", *cases]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-3000:]

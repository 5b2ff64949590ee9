"""Exports traces for tests, and runs the files in ONNX Runtime as a user would."""

import io

import onnx
import onnxruntime
import pytest
import torch

from ostinato.export.onnx import runtime


@pytest.fixture(autouse=True, scope="module")
def one_runtime():
    """The exports of a module share one child process."""
    with runtime.running():
        yield


def exported(trace, **options):
    buffer = io.BytesIO()
    trace.export_onnx(buffer, **options)
    onnx.checker.check_model(buffer.getvalue())
    return buffer.getvalue()


def run(model, *inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model, options)
    feed = {end.name: x.numpy() for end, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.as_tensor(found) for found in session.run(None, feed)]

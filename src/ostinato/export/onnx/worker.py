"""The script in which ONNX Runtime runs. It imports neither torch nor ostinato.

It reads pickled requests from its parent, and answers each with a result or an error's message.
A tensor travels as its ONNX element type, its shape and its bytes.
"""

import ctypes
import os
import pickle
from typing import Any

import numpy
import onnxruntime

Packed = tuple[int, list[int], Any]

_sessions: dict[int, Any] = {}


def load(key: int, data: bytes, optimises: bool, threads: int) -> None:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    options.enable_cpu_mem_arena = False
    if not optimises:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    providers = ["CPUExecutionProvider"]
    _sessions[key] = onnxruntime.InferenceSession(data, options, providers, enable_fallback=0)


def run(key: int, inputs: list[Packed]) -> list[Packed]:
    session, feed = _sessions[key], {}
    for end, (dtype, shape, data) in zip(session.get_inputs(), inputs, strict=True):
        array = numpy.asarray(data).reshape(shape)
        feed[end.name] = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, dtype)
    return [_packed(value) for value in session.run_with_ort_values(None, feed)]


def _packed(value: Any) -> Packed:
    count = value.tensor_size_in_bytes()
    data = bytearray((ctypes.c_char * count).from_address(value.data_ptr()) if count else 0)
    return value.element_type(), value.shape(), data


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Nothing that a library prints may get among the answers.
    functions: dict[str, Any] = {"load": load, "run": run, "forget": _sessions.clear}
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        name, *args = pickle.load(requests)
        answer: tuple[Any, str | None]
        try:
            answer = functions[name](*args), None
        except Exception as error:
            answer = None, str(error)
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()


if __name__ == "__main__":
    main()

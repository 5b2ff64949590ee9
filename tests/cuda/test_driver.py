"""The real driver's control flow, over stand-ins that keep the signatures of `torch.cuda`."""

import contextlib
import gc
import types
from unittest import mock

import pytest
import torch
from support.no_gpu import CUDA

from ostinato.cuda import driver
from ostinato.ir.prims import Exit


@pytest.fixture
def cuda(monkeypatch):
    """`streams` is the stack of current streams."""
    state = types.SimpleNamespace(streams=[mock.Mock()], device=0, capturing=False)
    state.graph = mock.create_autospec(torch.cuda.CUDAGraph, instance=True)
    state.graph.register_generator_state = mock.Mock()

    @contextlib.contextmanager
    def stream(chosen):
        state.streams.append(chosen)
        try:
            yield
        finally:
            state.streams.pop()

    effects = {
        "current_device": lambda: state.device,
        "current_stream": lambda: state.streams[-1],
        "is_current_stream_capturing": lambda: state.capturing,
        "graph_pool_handle": lambda: (0, 1),
        "stream": stream,
        "synchronize": lambda: None,
    }
    for name, effect in effects.items():
        stand_in = mock.create_autospec(getattr(torch.cuda, name), side_effect=effect)
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: state.graph)
    monkeypatch.setattr(driver, "_side_stream", lambda device: "side")
    return state


def test_a_capture_registers_generators_then_records_on_the_side_stream(cuda):
    gpu, generator, seen = driver.Driver(CUDA), object(), []
    with gpu.running(), gpu.aside():
        replay = gpu.capture(lambda: seen.append((cuda.streams[-1], gc.isenabled())), [generator])
    replay()
    assert seen == [("side", False)] and gc.isenabled()
    assert cuda.graph.mock_calls == [
        mock.call.register_generator_state(generator),
        mock.call.capture_begin(pool=(0, 1), capture_error_mode="thread_local"),
        mock.call.capture_end(),
        mock.call.replay(),
    ]


def test_a_failed_capture_is_ended_and_leaves_the_callers_stream_current(cuda):
    gpu = driver.Driver(CUDA)
    cuda.graph.capture_end.side_effect = RuntimeError("a previous error during capture")
    with pytest.raises(RuntimeError, match="previous error"), gpu.running(), gpu.aside():
        gpu.capture(lambda: 1 / 0, [])
    assert len(cuda.streams) == 1 and gc.isenabled()


def test_an_empty_capture_frees_the_generators_of_a_spoilt_one(cuda):
    gpu, generator = driver.Driver(CUDA), object()
    cuda.graph.capture_end.side_effect = [RuntimeError("a previous error during capture"), None]
    with pytest.raises(RuntimeError, match="previous error"), gpu.running(), gpu.aside():
        gpu.capture(lambda: None, [generator])
    assert cuda.graph.mock_calls[3:] == [
        mock.call.register_generator_state(generator),
        mock.call.capture_begin(pool=(0, 1), capture_error_mode="thread_local"),
        mock.call.capture_end(),
    ]


def test_a_call_on_another_stream_waits_for_the_last(cuda):
    gpu, first, second = driver.Driver(CUDA), cuda.streams[0], mock.Mock()
    for cuda.streams[0] in (first, first, second):
        with gpu.running():
            pass
    first.wait_stream.assert_not_called()
    second.wait_stream.assert_called_once_with(first)


@pytest.mark.parametrize("change", [{"device": 1}, {"capturing": True}])
def test_it_exits_on_another_device_or_inside_the_callers_capture(cuda, change):
    gpu = driver.Driver(CUDA)
    vars(cuda).update(change)
    with pytest.raises(Exit), gpu.running():
        pass

"""All the code that only a GPU can run. Tests put a double in its place."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato.cuda import kernels
from ostinato.cuda.cpp_warnings import warnings_from
from ostinato.ir.prims import Exit
from ostinato.record.heap import without_collections


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the device's one side stream. cuBLAS keeps a workspace for every stream it meets."""
    return torch.cuda.Stream(device)


class Driver:
    """The streams, kernel launches and captures of one executable on one GPU."""

    launch = staticmethod(kernels.launch)

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._was_current = torch.cuda.current_device() == device.index
        self._last: torch.cuda.Stream | None = None
        self._pool: Any = None

    @property
    def generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.device.index]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Enter one call, ordered after the last, whose static buffers it shares."""
        if self._was_current and torch.cuda.current_device() != self.device.index:
            raise Exit('"cuda" has come to mean another GPU')
        with torch.cuda.device(self.device):
            if torch.cuda.is_current_stream_capturing():
                raise Exit("the caller is capturing a CUDA graph itself")
            stream = torch.cuda.current_stream()
            if self._last is not None and self._last != stream:
                stream.wait_stream(self._last)
            self._last = stream
            yield

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Switch to a side stream, to warm up or capture. Captures inside share a memory pool."""
        torch.cuda.synchronize()
        self._pool = torch.cuda.graph_pool_handle()
        try:
            with torch.cuda.stream(_side_stream(self.device)):
                yield
        finally:
            torch.cuda.synchronize()

    def upload(self, staged: Tensor, packed: Tensor) -> None:
        """Copy `packed` to the GPU without waiting. Pinned memory lasts until its copy has run."""
        staged.copy_(packed.pin_memory(), non_blocking=True)

    def waits(self, run: Callable[[], None]) -> bool:
        """Call `run`, and return whether it made the host wait for the GPU."""
        mode = torch.cuda.get_sync_debug_mode()
        warnings_from(lambda: torch.cuda.set_sync_debug_mode("warn"))
        try:
            return any("called a synchronizing CUDA operation" in w for w in warnings_from(run))
        finally:
            torch.cuda.set_sync_debug_mode(mode)

    def capture(
        self, run: Callable[[], None], generators: Sequence[torch.Generator]
    ) -> Callable[[], None]:
        """Capture the work of `run` without doing it, and return a function that replays it.

        `torch.cuda.graph` would stay on the side stream if the capture failed.
        """
        try:
            return _capture(run, generators, self._pool).replay
        except BaseException:
            # In torch 2.11 a spoilt capture leaves its generators refusing to draw, even eagerly,
            # until a capture of them ends well.
            with contextlib.suppress(RuntimeError):
                _capture(lambda: None, generators, torch.cuda.graph_pool_handle())
            raise


def _capture(
    run: Callable[[], None], generators: Sequence[torch.Generator], pool: Any
) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    for generator in generators:
        graph.register_generator_state(generator)
    with without_collections():  # Destroying an old CUDA graph would spoil the capture.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            run()
        finally:
            warnings_from(graph.capture_end)  # such as that it holds no kernel
    return graph

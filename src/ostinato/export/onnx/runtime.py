"""Runs ONNX Runtime in a child process, since some models and inputs make it abort."""

import contextlib
import itertools
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ostinato._torch.onnx import as_onnx_has_it, onnx_dtype
from ostinato.export.errors import TraceError
from ostinato.interrupts import reraise_interrupt

_DTYPES = {
    int(onnx_dtype(getattr(torch, name))): getattr(torch, name)
    for name in (
        "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 "
        "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"
    ).split()
}


_INTEGERS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}


class Failure(Exception):
    """ONNX Runtime has raised an error."""


class Crash(Failure):
    """ONNX Runtime has ended its process."""


class _Worker:
    """The child process, which starts again after a crash."""

    def __init__(self) -> None:
        self.loaded: set[int] = set()
        self._process: Any = None
        self._users = 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Keep the process alive until the outermost such block ends."""
        self._users += 1
        try:
            self._start()
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._stop()
            elif self.loaded:
                self.loaded.clear()
                self.ask("forget")

    def ask(self, *request: Any) -> Any:
        self._start()
        try:
            pickle.dump(request, self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()
            result, message = pickle.load(self._process.stdout)
        except BaseException as error:
            self._stop()
            reraise_interrupt(error)
            if isinstance(error, OSError | EOFError | pickle.UnpicklingError):
                raise Crash("it ends its process") from None
            raise
        if message is not None:
            raise Failure(message)
        return result

    def _start(self) -> None:
        if self._process is None:
            command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]
            pipe, path = subprocess.PIPE, os.pathsep.join(map(str, filter(None, sys.path)))
            try:
                self._process = subprocess.Popen(
                    command,
                    stdin=pipe,
                    stdout=pipe,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | {"PYTHONPATH": path},
                )
            except OSError as error:
                reraise_interrupt(error)
                raise TraceError(f"ONNX Runtime cannot be started: {error}") from error

    def _stop(self) -> None:
        process, self._process = self._process, None
        self.loaded.clear()
        if process:
            process.kill()
            process.wait()
            process.stdout.close()
            with contextlib.suppress(BrokenPipeError):
                process.stdin.close()


_worker = _Worker()
_keys = itertools.count()
#: Sessions work inside this block. Exports that share one block start only one process.
running = _worker.running


class Session:
    """An ONNX Runtime session on the CPU. Making one and calling one may raise `Failure`."""

    def __init__(self, data: bytes, optimises: bool = True) -> None:
        self._key, self._data, self._optimises = next(_keys), data, optimises
        self._load()

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Run the model. A complex input or output is a pair in a last dimension."""
        self._load()
        packed = [_packed(as_onnx_has_it(tensor)) for tensor in inputs]
        return [_unpacked(*each) for each in _worker.ask("run", self._key, packed)]

    def _load(self) -> None:
        if self._key not in _worker.loaded:
            _worker.ask("load", self._key, self._data, self._optimises, torch.get_num_threads())
            _worker.loaded.add(self._key)


def _packed(tensor: Tensor) -> Any:
    """Return a tensor for the worker, as integers of its width, since NumPy lacks some dtypes."""
    elements = tensor.contiguous().view(_INTEGERS[tensor.itemsize]).numpy()
    return int(onnx_dtype(tensor.dtype)), list(tensor.shape), elements


def _unpacked(dtype: int, shape: list[int], data: bytearray) -> Tensor:
    if not data:
        return torch.empty(shape, dtype=_DTYPES[dtype], device="cpu")
    return torch.frombuffer(data, dtype=_DTYPES[dtype]).view(shape)

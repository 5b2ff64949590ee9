"""CUDA without a GPU: graphs recorded on the CPU whose devices say CUDA, and a driver's double."""

import contextlib
import json
import os
import pathlib
import subprocess
import sys
from dataclasses import replace

import numpy
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ostinato.cuda import kernels
from ostinato.cuda.cpp_warnings import warnings_from
from ostinato.cuda.executable import CudaExecutable, plan_graph
from ostinato.ir.graph import CPU, Shift, Value
from ostinato.ir.philox import philox_rand
from ostinato.replay import compiler
from support.capture import capture_with_inputs

aten = torch.ops.aten

CUDA = torch.device("cuda", 0)
#: A program says this to mean the GPU. The CPU accepts it, and the recorder keeps it.
GPU = torch.device("cpu", 1)

needs_interpreter = pytest.mark.skipif(
    torch.cuda.is_available(), reason="where there is a GPU, Triton compiles for it"
)


def to_host(x):
    """`x.cpu()`, which would do nothing here."""
    return x.to("cpu", copy=True)


def on_cuda(graph, host_inputs=(), factories=False):
    """The graph as it would have been recorded with all but `host_inputs` on the GPU.

    With `factories`, whatever makes a tensor with dimensions from nothing makes it there too.
    """
    twins = {}

    def place(value, device):
        base = value.base and twins[value.base]
        device = CPU if value.type.number else base.type.device if base else device
        shifts = tuple(Shift(twins[s.index], s.step, s.limit) for s in value.shifts)
        twins[value] = Value(replace(value.type, device=device), base, value.offset, shifts)
        return twins[value]

    def relabelled(node):
        node = node.with_operands(twins.get)
        named = node.args[-1] if node.op is philox_rand else node.kwargs.get("device")
        there = any(value.type.device == CUDA for value in node.operands)
        made = factories and node.results and node.results[0] and node.results[0].type.sizes
        # The recorder itself stands `empty_strided` in for a tensor that `resize_` grows.
        if named == GPU or node.op in (philox_rand, aten.empty_strided.default) or made:
            there = True
        elif named is not None and node.op is aten._to_copy.default and not factories:
            there = False
        devices = [CUDA if there else CPU] * len(node.results)
        if node.op is philox_rand:
            node, devices = replace(node, args=(*node.args[:-1], CUDA)), [CUDA, CPU]
        elif named is not None:
            node = replace(node, kwargs={**node.kwargs, "device": CUDA if there else CPU})
        return replace(
            node, results=tuple(r and place(r, d) for r, d in zip(node.results, devices))
        )

    inputs = [place(v, CPU if i in host_inputs else CUDA) for i, v in enumerate(graph.inputs)]
    nodes = tuple(map(relabelled, graph.nodes))
    return replace(
        graph, inputs=tuple(inputs), nodes=nodes, outputs=tuple(map(twins.get, graph.outputs))
    )


def recorded(fn, *tensors, host=()):
    """The graph of `fn` on copies of `tensors`, of which those at `host` stay on the host."""
    copies = [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors]
    return on_cuda(capture_with_inputs(fn, *copies)[0], host)


def planned(fn, *tensors, host=()):
    return plan_graph(recorded(fn, *tensors, host=host))


def program(graph, driver=None):
    return CudaExecutable(graph, driver or Double())


class Libdevice:
    """NVIDIA's mathematical functions for Triton's interpreter, which has none."""

    def __getattr__(self, name):
        import triton.language as tl
        from triton.runtime.interpreter import TensorHandle

        function = getattr(torch, {"rint": "round"}.get(name, name))

        def call(*tiles):
            tiles = tl.broadcast(*tiles) if len(tiles) == 2 else tiles
            found = function(*(torch.tensor(tile.handle.data) for tile in tiles))
            return tl.tensor(TensorHandle(found.numpy(), tiles[0].dtype), tiles[0].type)

        return call


#: Every kernel that the interpreter has run.
LAUNCHED = set()


def interpreted(source, operands):
    LAUNCHED.add(source)
    kernels.load(source.text)["libdevice"] = Libdevice()
    assert tuple(operand.dtype for operand in operands) == source.dtypes
    with numpy.errstate(all="ignore"):
        kernels.launch(source, operands)


class Double:
    """A driver whose GPU is the host. Like a capture, `capture` runs nothing and freezes all else.

    A replay sees the addresses, the Python numbers and the tensors of `host` as they were then.
    """

    device = CPU
    generator = torch.default_generator

    def __init__(self, host=(), waiting=()):
        self.host = {x.untyped_storage().data_ptr() for x in host}
        self.waiting = {aten._local_scalar_dense.default, aten.nonzero.default, *waiting}
        self.replays = self.uploads = 0
        self.registered = []
        self._recorder = None

    running = aside = staticmethod(contextlib.nullcontext)

    def launch(self, source, operands):
        assert not any(x.untyped_storage().data_ptr() in self.host for x in operands)
        if self._recorder:
            self._recorder.work.append(lambda: interpreted(source, operands))
        else:
            interpreted(source, operands)

    def upload(self, staged, packed):
        assert not self._recorder
        self.uploads += 1
        staged.copy_(packed)

    def waits(self, run):
        with _Watcher() as watcher:
            warnings_from(run)
        return not self.waiting.isdisjoint(watcher.seen)

    def capture(self, run, generators):
        self.registered += generators
        recorder = self._recorder = _Recorder(self)
        try:
            with recorder:
                run()
        finally:
            self._recorder = None

        def replay():
            self.replays += 1
            for work in recorder.work:
                work()

        return replay


class _Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.add(op)
        return op(*args, **(kwargs or {}))


class _Recorder(_Watcher):
    def __init__(self, driver):
        super().__init__()
        self.driver, self.work = driver, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op in self.driver.waiting:
            raise RuntimeError("operation not permitted when stream is capturing")
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"):
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        only_layout = op.is_view or torch.Tag.inplace_view in op.tags
        if only_layout or op is aten._unsafe_view.default or "empty" in op.name():
            return op(*args, **kwargs)
        frozen = tree_map_only(torch.Tensor, self._frozen, (args, kwargs))
        if op._schema.is_mutable:
            self.work.append(lambda: op(*frozen[0], **frozen[1]))
            return args[0] if op._schema.returns else None
        results = tree_map_only(torch.Tensor, _unwritten, _layouts(op, args, kwargs))

        def work():
            for result, found in zip(
                tree_leaves(results), tree_leaves(op(*frozen[0], **frozen[1]))
            ):
                if result is not None and found is not None:
                    result.copy_(found)

        self.work.append(work)
        return results

    def _frozen(self, tensor):
        on_host = tensor.untyped_storage().data_ptr() in self.driver.host
        return tensor.clone() if on_host else tensor.detach()


def _layouts(op, args, kwargs):
    """Results like the operator's, from operands that are valid for most, with no draw."""
    with torch.random.fork_rng():
        args, kwargs = tree_map_only(torch.Tensor, _harmless, (args, kwargs))
        return op(*args, **tree_map_only(torch.Generator, lambda _: torch.Generator(), kwargs))


def _harmless(like):
    count = like.untyped_storage().nbytes() // like.itemsize
    memory = torch.full((count,), like.is_floating_point(), dtype=like.dtype)
    return memory.as_strided(like.shape, like.stride(), like.storage_offset())


def _unwritten(like):
    return torch.full_like(like, torch.nan if like.is_floating_point() else 1)


def assert_compile_for_sm90(sources, cache):
    pointers = {
        torch.float32: "*fp32",
        torch.float64: "*fp64",
        torch.int64: "*i64",
        torch.int32: "*i32",
        torch.bool: "*u1",
    }
    job = {
        "kernels": [(s.text, [pointers[dtype] for dtype in s.dtypes]) for s in sources],
        "options": kernels.OPTIONS,
    }
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    command = [sys.executable, pathlib.Path(__file__).with_name("compile_for_sm90.py")]
    done = subprocess.run(
        command, input=json.dumps(job), env=environment, capture_output=True, text=True
    )
    assert done.stdout.strip() == str(len(sources)), done.stderr[-4000:]


def through_double(monkeypatch):
    """From here on all wrappers take each tensor with dimensions for one on the GPU."""
    driver = Double()

    def compile_graph(graph, symbols):
        host = [index for index, value in enumerate(graph.inputs) if not value.type.sizes]
        return compiler.compile_graph(on_cuda(graph, host, factories=True), symbols)

    monkeypatch.setattr("ostinato.cuda.executable.Driver", lambda device: driver)
    monkeypatch.setattr("ostinato.replay.entry.compile_graph", compile_graph)
    return driver

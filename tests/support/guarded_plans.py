"""Runs plans with each buffer against an unreadable page, and compares them with their graphs."""

import contextlib
import ctypes
import mmap
from collections.abc import Sequence
from typing import Any

import pytest
import torch

from ostinato.cpu.kernels import Launch, compile_kernels
from ostinato.ir.graph import Graph, Type, leaves
from ostinato.ir.interpreter import conform, interpret
from ostinato.ir.prims import Exit
from ostinato.plan import Plan, make_plan
from ostinato.plan.steps import ArenaSlice, Buffer, Call, Constant, Input, Ref
from support.optimised import twin

_KERNEL = ctypes.CFUNCTYPE(
    ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p
)
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def guarded_bytes(size: int, at_end: bool) -> torch.Tensor:
    """Bytes with a page that faults just after them, or else just before. They start as junk."""
    page = mmap.PAGESIZE
    inner = -(-size // page) * page
    memory = torch.frombuffer(mmap.mmap(-1, inner + 2 * page), dtype=torch.uint8)
    for guard in (0, page + inner):
        assert _mprotect(memory.data_ptr() + guard, page, 0) == 0
    start = page + (inner - size if at_end else 0)
    return memory[start : start + size].fill_(0xFF)


def _junk_of(buffer: Buffer) -> int:
    """Each input has its own, so that a copy of other junk into its gaps shows."""
    return 0xFE - buffer.index % 64 if isinstance(buffer, Input) else 0xFF


class GuardedRun:
    """Tasks run one at a time and last first, as no kernel may depend on their order."""

    def __init__(self, plan: Plan, inputs: Sequence[Any], at_end: bool) -> None:
        self.plan, self.at_end = plan, at_end
        self.arena = guarded_bytes(plan.arena_bytes, at_end)
        self.memory: dict[Buffer, torch.Tensor] = {}
        for buffer, given in zip(plan.inputs, inputs):
            self.fill(buffer, buffer.type, given)

    def run(self) -> list[Any]:
        plan = self.plan
        launches = compile_kernels(plan)
        for index, step in enumerate(plan.steps):
            if isinstance(step, Call):
                self.call(step)
            elif not self.launch(launches[step]):
                for at, loop in reversed(plan.undo):
                    assert at >= index or self.launch(launches[loop])
                raise Exit
            for buffer in plan.releases.get(index, ()):
                del self.memory[buffer]
        return [self.value(ref) for ref in plan.outputs]

    def launch(self, launch: Launch) -> bool:
        pointers = [self.bytes(ref.buffer).data_ptr() + ref.byte_offset for ref in launch.operands]
        table = (ctypes.c_void_p * len(pointers))(*pointers)
        scratch = guarded_bytes(-(-launch.scratch // 64) * 64, self.at_end)
        kernel = _KERNEL(launch.address)
        tasks = reversed(range(launch.tasks))
        return not any(kernel(table, task, task + 1, scratch.data_ptr()) for task in tasks)

    def call(self, step: Call) -> None:
        def values(arg: Any) -> Any:
            if isinstance(arg, list | tuple):
                return [values(each) for each in arg]
            return self.value(arg) if isinstance(arg, Ref) else arg

        kwargs = {name: values(arg) for name, arg in step.kwargs.items()}
        for buffer, found in zip(step.results, leaves(step.node.op(*values(step.args), **kwargs))):
            if buffer:
                self.fill(buffer, buffer.type, conform(found, buffer.type))

    def bytes(self, buffer: Any) -> torch.Tensor:
        if isinstance(buffer, ArenaSlice):
            return self.arena[buffer.start : buffer.start + buffer.size]
        if buffer not in self.memory:
            if isinstance(buffer, Constant):
                self.fill(buffer, Type.of(buffer.tensor), buffer.tensor)
            else:
                self.allocate(buffer, buffer.type)
        return self.memory[buffer]

    def allocate(self, buffer: Buffer, type_: Type) -> None:
        self.memory[buffer] = guarded_bytes(type_.extent * type_.dtype.itemsize, self.at_end)

    def fill(self, buffer: Buffer, type_: Type, given: Any) -> None:
        self.allocate(buffer, type_)
        self.memory[buffer].fill_(_junk_of(buffer))
        self.tensor(Ref(buffer, type_)).copy_(torch.as_tensor(given, dtype=type_.dtype))

    def tensor(self, ref: Ref) -> torch.Tensor:
        memory = self.bytes(ref.buffer).view(ref.type.dtype)
        offset = memory.storage_offset() + ref.offset
        return memory.as_strided(ref.type.sizes, ref.type.strides, offset)

    def has_untouched_gaps(self, buffer: Any) -> bool:
        type_, memory = buffer.type, self.bytes(buffer).clone()
        size, junk = type_.dtype.itemsize, _junk_of(buffer)
        memory.as_strided((*type_.sizes, size), (*(size * s for s in type_.strides), 1)).fill_(junk)
        return bool((memory == junk).all())

    def value(self, ref: Ref) -> Any:
        return self.tensor(ref).item() if ref.type.number else self.tensor(ref)


def assert_runs_as_interpreted(graph: Graph, inputs: Sequence[Any], exact: bool = False) -> Plan:
    """The plan gives the graph's outputs and writes, or exits as it does with no input changed."""
    plan = make_plan(graph)
    finals = [twin(x) if isinstance(x, torch.Tensor) else x for x in inputs]
    state, expected = torch.get_rng_state(), None
    with contextlib.suppress(Exit):
        expected = interpret(graph, finals)
    tolerance: dict[str, Any] = {"rtol": 0, "atol": 0} if exact else {}
    for at_end in (True, False):
        torch.set_rng_state(state)
        run = GuardedRun(plan, inputs, at_end)
        if expected is None:
            with pytest.raises(Exit):
                run.run()
        else:
            torch.testing.assert_close(run.run(), expected, equal_nan=True, **tolerance)
        found = [run.value(Ref(buffer, buffer.type)) for buffer in plan.inputs]
        torch.testing.assert_close(found, finals, equal_nan=True, **tolerance)
        assert all(map(run.has_untouched_gaps, plan.inputs))
    return plan

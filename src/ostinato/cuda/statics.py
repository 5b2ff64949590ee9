"""Runs the steps of one plan on buffers whose addresses never change."""

import ctypes
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ostinato._torch.cuda import share_memory
from ostinato.cuda import tiles
from ostinato.cuda.buffers import ALIGNMENT, copy_across, span
from ostinato.cuda.driver import Driver
from ostinato.cuda.split import Part
from ostinato.ir.graph import CPU, Value, leaves, substitute
from ostinato.ir.interpreter import conform, window
from ostinato.plan import Plan
from ostinato.plan.steps import ArenaSlice, Buffer, Call, Constant, Fresh, Loop, Ref, Returned
from ostinato.runtime.plans.copies import private_copy

_NUMBER_FORMATS = {torch.float64: "d", torch.int64: "q", torch.bool: "?7x"}


class Staging:
    """The host values that a part reads, packed so that one copy takes them to the GPU."""

    def __init__(self, staged: dict[Value, Value], driver: Driver) -> None:
        self._driver = driver
        numbers = [twin for twin in staged if twin.type.number]
        tensors = [twin for twin in staged if not twin.type.number]
        self._numbers = struct.Struct("=" + "".join(_NUMBER_FORMATS[n.type.dtype] for n in numbers))
        starts, end = {twin: 8 * at for at, twin in enumerate(numbers)}, self._numbers.size
        for twin in tensors:
            starts[twin] = end = end + -end % ALIGNMENT
            end += twin.type.extent * twin.type.dtype.itemsize
        end += -end % ALIGNMENT
        self._packed = torch.zeros(end, dtype=torch.uint8, device=CPU)
        self._bytes = (ctypes.c_char * end).from_address(self._packed.data_ptr())
        self._uploaded = torch.zeros(end, dtype=torch.uint8, device=driver.device)
        self.on_host, self.on_gpu = (
            {v: window(memory, v.type, at // v.type.dtype.itemsize) for v, at in starts.items()}
            for memory in (self._packed, self._uploaded)
        )
        self._number_sources = [staged[twin] for twin in numbers]
        self._tensor_sources = [staged[twin] for twin in tensors]
        self._tensor_targets = [self.on_host[twin] for twin in tensors]

    def upload(self, values: dict[Value, Any]) -> None:
        if self._packed.numel():
            self._numbers.pack_into(self._bytes, 0, *[values[v] for v in self._number_sources])
            copy_across(self._tensor_targets, [values[v] for v in self._tensor_sources])
            self._driver.upload(self._uploaded, self._packed)


class StaticPlan:
    """A plan bound to `memory`, which has a tensor for each root that its part reads or gives.

    Only the results of captured calls lie elsewhere: in the capture's own pool.
    """

    def __init__(
        self,
        part: Part,
        plan: Plan,
        memory: dict[Value, Tensor],
        arena: Tensor,
        flag: Tensor,
        driver: Driver,
    ) -> None:
        self.staging = Staging(part.staged, driver)
        self._plan, self._driver = plan, driver
        self._arena, self._flag = arena.untyped_storage(), flag
        known = memory | self.staging.on_gpu
        inputs = list(zip(plan.inputs, part.graph.inputs))
        self._tensors: dict[Buffer, Tensor] = {buffer: known[value] for buffer, value in inputs}
        self._numbers: dict[Buffer, Tensor] = {
            buffer: self.staging.on_host[value] for buffer, value in inputs if value.type.number
        }
        #: The results that have a static buffer, into which they are copied.
        self._homes: dict[Buffer, Tensor] = {}
        for ref, value in zip(plan.outputs, part.graph.outputs):
            assert isinstance(ref.buffer, Fresh | Returned) and not ref.offset
            homes = self._tensors if isinstance(ref.buffer, Fresh) else self._homes
            homes[ref.buffer] = memory[value]
        self._tensors |= self._homes
        # A capture can copy nothing from the host's ordinary memory.
        for step in plan.steps:
            assert isinstance(step, Loop | Call)
            for ref in step.refs if isinstance(step, Call) else step.operands:
                if isinstance(ref.buffer, Constant):
                    self._tensors[ref.buffer] = ref.buffer.tensor.to(driver.device)

    def run(self, steps: Sequence[int]) -> None:
        for at in steps:
            step = self._plan.steps[at]
            if isinstance(step, Loop):
                source = tiles.write(step.kernel)
                operands = [self._tensor(ref) for ref in step.operands]
                self._driver.launch(source, operands + [self._flag] * source.exits)
            else:
                assert isinstance(step, Call)
                self._call(step, *self._arguments(step))
            self._release(at)

    def uncaptured(self, at: int) -> Any:
        """Return a function that runs the call at step `at` between two captures."""
        step = self._plan.steps[at]
        assert isinstance(step, Call)
        for result in step.results:
            if result and result not in self._homes:
                self._homes[result] = result.type.empty(self._driver.device)
                self._tensors[result] = self._homes[result]
        args, kwargs = self._arguments(step)
        self._release(at)
        return lambda: self._call(step, args, kwargs)

    def _release(self, at: int) -> None:
        for buffer in self._plan.releases.get(at, ()):
            if buffer not in self._homes:
                del self._tensors[buffer]

    def _tensor(self, ref: Ref) -> Tensor:
        buffer = ref.buffer
        if not isinstance(buffer, ArenaSlice):
            return window(self._tensors[buffer], ref.type, ref.offset)
        # Some operators copy an operand's whole storage, so each arena slice gets its own.
        storage = self._arena[buffer.start : buffer.start + buffer.size]
        memory = torch.empty(0, dtype=ref.type.dtype, device=self._driver.device).set_(storage)
        return window(memory, ref.type, ref.offset)

    def _arguments(self, step: Call) -> tuple[Any, dict[str, Any]]:
        def argument(arg: Ref | torch.device) -> Any:
            if not isinstance(arg, Ref):
                return self._driver.device
            if not arg.type.number:
                return self._tensor(arg)
            tensor = self._numbers.get(arg.buffer)
            return _Number(self._tensor(arg) if tensor is None else tensor)

        return substitute((step.args, dict(step.kwargs)), argument, (Ref, torch.device))

    def _call(self, step: Call, args: Any, kwargs: dict[str, Any]) -> None:
        args, kwargs = substitute((args, kwargs), lambda number: number.tensor.item(), _Number)
        with torch.set_grad_enabled(step.node.grad):
            returned = step.node.op(*args, **kwargs)
        operands = [x for x in leaves((args, tuple(kwargs.values()))) if isinstance(x, Tensor)]
        for result, found in zip(step.results, leaves(returned)):
            if result is None:
                continue
            found = conform(found, replace(result.type, device=self._driver.device))
            if result in self._homes:
                span(self._homes[result]).copy_(span(found))
            else:
                shared = any(share_memory(found, operand) for operand in operands)
                self._tensors[result] = private_copy(found) if shared else found


@dataclass(frozen=True, slots=True)
class _Number:
    """An argument that is read from its tensor at each call."""

    tensor: Tensor

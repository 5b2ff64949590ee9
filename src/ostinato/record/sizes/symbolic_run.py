"""Runs the user's Python over symbolic sizes, with no kernel running.

The dispatch mode here lies beneath the recorder's. Results have the right types and no contents.
What Python reads out of them is what it read in the real call.
"""

import collections
import contextlib
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato._torch import fake, opaque
from ostinato._torch import recording as private
from ostinato._torch.modes import DispatchMode
from ostinato._torch.ops import OpOverload
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.graph import Graph, Type, Value, leaves, substitute
from ostinato.patches import patched
from ostinato.record.scalars.symbolic import SYMBOLS
from ostinato.record.sizes.as_numbers import symbols_as_numbers
from ostinato.record.sizes.assumptions import Assumptions, SymbolicRunFailed
from ostinato.record.sizes.layouts import Layout, Layouts, blank, constant_key, tensors_in
from ostinato.record.sizes.rules import VIEWS
from ostinato.record.sizes.sparse import stand_in
from ostinato.record.sparse import Sketch
from ostinato.record.tape import Tape

aten = torch.ops.aten

#: C++ that knows only integers asks for a tensor's layout through these.
MEASURES: dict[Any, Any] = {
    aten.size.default: Tensor.size,
    aten.stride.default: Tensor.stride,
    aten.numel.default: Tensor.numel,
    aten.storage_offset.default: Tensor.storage_offset,
}
_NUMBER_RETURNS = (("bool",), ("int",), ("float",), ("number",))


class SymbolicRun(DispatchMode):
    """The dispatch mode that stands in for kernels, and the contexts that a symbolic run needs."""

    def __init__(
        self,
        assumptions: Assumptions,
        tape: Tape,
        real: Graph,
        answers: Sequence[Any],
        sketches: Sequence[Sketch] = (),
    ) -> None:
        """`tape` will record this run. The other arguments come from the real call."""
        super().__init__()
        self.assumptions, self._tape = assumptions, tape
        assumptions.tape, tape.is_symbolic = tape, True
        self._answers, self._sketches = iter(answers), iter(sketches)
        self._layouts = Layouts(assumptions)
        self._older: set[int] = set()
        #: The types that each distinct call gave in the real run, in order.
        self._real: dict[Any, collections.deque[list[Type | None]]] = {}
        for node in real.nodes:
            is_new = not node.writes or fake.gives_new_tensors(node.op)
            if is_new and node.results and not any(r and r.base for r in node.results):
                key = self._signature(node.op, node.args, node.kwargs)
                types = [result.type if result else None for result in node.results]
                self._real.setdefault(key, collections.deque()).append(types)

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Turn an error or a refusal into `SymbolicRunFailed`, and silence warnings.

        The real call has already given its warnings, and it raised nothing.
        """
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except Exception as error:
            reraise_interrupt(error)
            raise SymbolicRunFailed.by(error) from error
        self.assumptions.tape = None
        if refusal := self._tape.refusal:
            raise SymbolicRunFailed(refusal.reason, refusal.source)

    def keeping(self, tensors: Sequence[Tensor]) -> contextlib.AbstractContextManager[None]:
        """Return a context that restores `tensors`, which are all that predate the run."""
        self._older = {id(tensor) for tensor in tensors}
        return fake.keeping(tensors)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Turn this mode on, note calls of `len`, and replace what would fix sizes needlessly."""
        original, thread = Tensor.__len__, threading.get_ident()

        def __len__(tensor: Tensor) -> int:
            size = original(tensor)
            if threading.get_ident() != thread:
                return size
            with self.assumptions.asking("len"):
                return int(size)

        as_numbers = symbols_as_numbers(self.assumptions)
        with patched(Tensor, "__len__", __len__), fake.upsampling_symbolically(), as_numbers, self:
            yield

    def dispatch(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.namespace == "profiler" or func is aten.lift_fresh.default:
            with private.unseen():
                return func(*args, **kwargs)
        if func in MEASURES:
            with self.assumptions.deciding(func):
                found = MEASURES[func](args[0])
                return list(map(int, found)) if isinstance(found, tuple) else int(found)
        if fake.returns(func) in _NUMBER_RETURNS:
            return self._answer(func, args, kwargs)
        try:
            with private.unseen_by_function_modes():
                return self._results(func, args, kwargs)
        except Exception as error:
            reraise_interrupt(error)
            first_line = str(error).partition("\n")[0]
            raise SymbolicRunFailed(f"{func} has no rule for these sizes ({first_line})") from error

    def _answer(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        answer = next(self._answers, None)
        if answer is None:
            raise SymbolicRunFailed("it reads more values out of tensors when it runs again")
        if func is private.READ_SCALAR or func is aten.equal.default:
            return answer
        for tensor in tensors_in(args, kwargs):
            self.assumptions.fix(tensor)
        return answer

    def _results(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        operands = tensors_in(args, kwargs)
        is_opaque, is_fixed = any(map(_is_opaque, operands)), _is_fixed(args, kwargs)
        if is_fixed and not is_opaque:
            if fake.only_writes(func):
                return args[0] if fake.returns(func) else None
            if func in VIEWS:
                return func(*args, **kwargs)
        queue = func not in VIEWS and self._real.get(self._signature(func, args, kwargs))
        real = (queue.popleft() if len(queue) > 1 else queue[0]) if queue else None
        for arg in (*args, *kwargs.values()):
            if type(arg) in SYMBOLS:
                self.assumptions.require_in_range(arg)
        if is_opaque or any(type_ and type_.opaque for type_ in real or ()):
            return self._with_sparse(func, args, kwargs, real)
        layouts = self._layouts.of(func, args, kwargs, real, is_fixed)
        return substitute(layouts, lambda layout: self._make(layout, operands), Layout)

    def _with_sparse(self, func: OpOverload, args: Any, kwargs: Any, real: Any) -> Any:
        """Stand in for a call that takes or gives a sparse tensor. Its sizes stay as they were.

        Dense tensors that only go into a sparse one stay free, as the graph checks its shape.
        """
        operands = tensors_in(args, kwargs)
        taken = [tensor for tensor in operands if Type.of(tensor).opaque]
        if not all(map(opaque.is_sparse, taken)):
            raise ValueError("it takes a nested or quantised tensor")
        if func in opaque.INSPECT_GRADIENT:
            with private.unseen():
                return func(*args)
        for leaf in leaves((args, tuple(kwargs.values()))):
            if taken or not isinstance(leaf, Tensor):
                self.assumptions.fix(leaf)
        if func is aten.add_.Tensor:
            return args[0]
        if not real or len(real) > 1:
            raise ValueError("it takes or gives a sparse tensor")
        return stand_in(next(self._sketches, None), operands) if real[0].opaque else blank(real[0])

    def _make(self, layout: Layout, operands: list[Tensor]) -> Tensor:
        type_ = layout.type
        if layout.within is None:
            return blank(type_)
        operand = operands[layout.within]
        if layout.is_operand and self._layout_of(operand) == self._layout_of(layout):
            return operand
        view = fake.over(operand, type_.dtype, type_.sizes, type_.strides, layout.offset)
        fake.set_lazy_bits(view, type_.conj, type_.neg)
        if not layout.is_operand:
            return view
        if id(operand) in self._older:
            raise ValueError("it reshapes in place a tensor that outlives the call")
        grows = fake.example_of(type_.extent) > fake.example_of(Type.of(operand).extent)
        fake.lay_out(operand, blank(type_) if grows else view)
        return operand

    def _layout_of(self, thing: Tensor | Layout) -> tuple[Any, ...]:
        if isinstance(thing, Tensor):
            thing = Layout(Type.of(thing), None, thing.storage_offset())
        parts = (*thing.type.sizes, *thing.type.strides, thing.offset)
        return tuple(map(self.assumptions.expression, parts))

    def _signature(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Return what decides the types of a call's results, at the real call's sizes."""
        example = self.assumptions.example

        def part(arg: Any) -> Any:
            if isinstance(arg, list | tuple):
                return tuple(map(part, arg))
            if type(arg) is Value:
                dtype, sizes, strides = arg.type.dtype, arg.type.sizes, arg.type.strides
            elif not isinstance(arg, Tensor):
                return constant_key(example(arg))
            elif _is_opaque(arg):
                dtype, sizes, strides = arg.dtype, (), ()
            else:
                dtype, sizes, strides = arg.dtype, tuple(arg.shape), arg.stride()
                if fake.has_symbolic_layout(arg):
                    sizes, strides = tuple(map(example, sizes)), tuple(map(example, strides))
            return dtype, sizes, tuple([t for s, t in zip(sizes, strides) if s > 1])

        return op, part(args), part(sorted(kwargs.items())) if kwargs else ()


def _is_opaque(tensor: Tensor) -> bool:
    return tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized


def _is_fixed(args: Any, kwargs: Any) -> bool:
    return not any(
        fake.has_symbolic_layout(leaf) if isinstance(leaf, Tensor) else type(leaf) in SYMBOLS
        for leaf in leaves((args, tuple(kwargs.values())))
    )

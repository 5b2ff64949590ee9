"""Runs the user's Python over symbolic sizes, with no kernel running.

The dispatch mode here lies beneath the recorder's. Results have the right types and no contents.
What Python reads out of them is what it read in the real call.
"""

import collections
import contextlib
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ostinato._torch import fake, opaque
from ostinato._torch import recording as private
from ostinato._torch.modes import DispatchMode
from ostinato._torch.ops import OpOverload
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.graph import NUMBER_DTYPES, Graph, Type, Value, leaves, substitute
from ostinato.ir.sizes import extent, innermost_first
from ostinato.patches import patched
from ostinato.record.scalars.symbolic import SYMBOLS
from ostinato.record.sizes.as_numbers import symbols_as_numbers
from ostinato.record.sizes.assumptions import Assumptions, SymbolicRunFailed
from ostinato.record.sizes.requirements import REQUIREMENTS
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
_AS_STRIDED = (aten.as_strided.default, aten.as_strided_.default)
_NUMBER_RETURNS = (["bool"], ["int"], ["float"], ["number"])


class _Layout(NamedTuple):
    """A result in the memory of operand number `within`, or else in its own."""

    type: Type
    within: int | None = None
    offset: Any = 0
    is_operand: bool = False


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
        self._inferred: dict[Any, Any] = {}
        self._older: set[int] = set()
        #: The types that each distinct call gave in the real run, in order.
        self._real: dict[Any, collections.deque[list[Type | None]]] = {}
        for node in real.nodes:
            if not node.writes and not any(r and r.base for r in node.results):
                key = self._signature(node.op, node.args, node.kwargs, self.assumptions.example)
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
        for tensor in _tensors(args, kwargs):
            self._fix(tensor)
        return answer

    def _results(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        operands = _tensors(args, kwargs)
        key = self._signature(func, args, kwargs, self.assumptions.example)
        queue = self._real.get(key)
        real = queue and (queue.popleft() if len(queue) > 1 else queue[0])
        for arg in (*args, *kwargs.values()):
            if type(arg) in SYMBOLS:
                self.assumptions.require_in_range(arg)
        if any(type_ and type_.opaque for type_ in (*map(Type.of, operands), *(real or ()))):
            return self._with_sparse(func, args, kwargs, real)
        if requirement := REQUIREMENTS.get(func):
            with self.assumptions.deciding(func, keeps_all=True):
                requirement(*args, **kwargs)
        if real and not (_has_symbols(args, kwargs) or self._finds_sizes(func)):
            layouts = _shaped_like_schema(func, real)
        else:
            layouts = self._infer(func, args, kwargs, real or None)
        return substitute(layouts, lambda layout: self._make(layout, operands), _Layout)

    def _with_sparse(self, func: OpOverload, args: Any, kwargs: Any, real: Any) -> Any:
        """Stand in for a call that takes or gives a sparse tensor. Its sizes stay as they were.

        Dense tensors that only go into a sparse one stay free, as the graph checks its shape.
        """
        operands = _tensors(args, kwargs)
        taken = [tensor for tensor in operands if Type.of(tensor).opaque]
        if not all(map(opaque.is_sparse, taken)):
            raise ValueError("it takes a nested or quantised tensor")
        if func in opaque.INSPECT_GRADIENT:
            with private.unseen():
                return func(*args)
        for leaf in leaves((args, tuple(kwargs.values()))):
            if taken or not isinstance(leaf, Tensor):
                self._fix(leaf)
        if func is aten.add_.Tensor:
            return args[0]
        if not real or len(real) > 1:
            raise ValueError("it takes or gives a sparse tensor")
        return stand_in(next(self._sketches, None), operands) if real[0].opaque else blank(real[0])

    def _infer(self, func: OpOverload, args: Any, kwargs: Any, real: Any) -> Any:
        if func in _AS_STRIDED:
            return _strided(func, *args, **kwargs)
        key = self._signature(func, args, kwargs, str, placed=True)
        if key not in self._inferred:
            try:
                if self._finds_sizes(func):  # Each such call has symbols of its own.
                    return self._by_rule(func, args, kwargs, real)
                self._inferred[key] = self._by_rule(func, args, kwargs, real)
            except Exception as error:
                reraise_interrupt(error)
                if real is None or self.assumptions.pretends:
                    raise
                # Torch has no rule, or the result's size depends on values: the sizes stay.
                for leaf in leaves((args, tuple(kwargs.values()))):
                    self._fix(leaf)
                return _shaped_like_schema(func, real)
        return self._inferred[key]

    def _finds_sizes(self, func: OpOverload) -> bool:
        return self.assumptions.found is not None and torch.Tag.dynamic_output_shape in func.tags

    def _by_rule(self, func: OpOverload, args: Any, kwargs: Any, real: Any) -> Any:
        symbols = self.assumptions.symbols
        twins = {id(tensor): symbols.fake(tensor) for tensor in _tensors(args, kwargs)}
        fakes = [twins[id(tensor)] for tensor in _tensors(args, kwargs)]
        args, kwargs = substitute((args, kwargs), lambda tensor: twins[id(tensor)], Tensor)
        with self.assumptions.deciding(func):
            returned = symbols.infer(func, args, kwargs)
        recorded = iter(real or ())
        found: dict[str, torch.SymInt | int] = {}

        def known(size: Any, example: int) -> Any:
            if fake.example_of(size) is None and str(size) not in found:
                found[str(size)] = self.assumptions.find(example, func)
            return found.get(str(size), size)

        def layout_of(result: Tensor | None) -> _Layout | None:
            expected = next(recorded, None)
            if result is None or (real and expected is None):
                return None
            sizes = tuple(map(symbols.solved, result.shape))
            if expected and None in map(fake.example_of, sizes):
                return _Layout(_in_order(expected, tuple(map(known, sizes, expected.sizes))))
            strides = tuple(map(symbols.solved, result.stride()))
            type_ = Type(result.dtype, sizes, strides, result.device)
            if result.is_conj() or result.is_neg() or None in map(fake.example_of, sizes):
                raise ValueError("its result is lazy, or has a size that depends on values")
            for index, operand in enumerate(fakes):
                if private.storage_of(result) == private.storage_of(operand):
                    offset = symbols.solved(result.storage_offset())
                    return _Layout(type_, index, offset, result is operand)
            return _Layout(self._as_recorded(type_, expected) if expected else type_)

        plain = tuple(returned) if isinstance(returned, tuple) else returned  # It may be named.
        return substitute(plain, layout_of, (Tensor, type(None)))

    def _as_recorded(self, type_: Type, real: Type) -> Type:
        """Return `type_` in the real call's order of dimensions, which torch's rules may miss."""
        example = self.assumptions.example
        if (type_.dtype, tuple(map(example, type_.sizes))) != (real.dtype, real.sizes):
            raise ValueError("torch's rule and its kernel disagree")
        pairs = zip(real.sizes, type_.strides, real.strides)
        if all(size <= 1 or example(ours) == theirs for size, ours, theirs in pairs):
            return type_
        return _in_order(real, type_.sizes)

    def _make(self, layout: _Layout, operands: list[Tensor]) -> Tensor:
        type_ = layout.type
        if layout.within is None:
            return blank(type_)
        operand = operands[layout.within]
        if layout.is_operand and self._layout_of(operand) == self._layout_of(layout):
            return operand
        view = fake.over(operand, type_.dtype, type_.sizes, type_.strides, layout.offset)
        if not layout.is_operand:
            return view
        if id(operand) in self._older:
            raise ValueError("it reshapes in place a tensor that outlives the call")
        grows = fake.example_of(type_.extent) > fake.example_of(Type.of(operand).extent)
        fake.lay_out(operand, blank(type_) if grows else view)
        return operand

    def _layout_of(self, thing: Tensor | _Layout) -> tuple[str, ...]:
        if isinstance(thing, Tensor):
            thing = _Layout(Type.of(thing), None, thing.storage_offset())
        parts = (*thing.type.sizes, *thing.type.strides, thing.offset)
        return tuple(str(self.assumptions.symbols.solved(part)) for part in parts)

    def _fix(self, thing: Any) -> None:
        with self.assumptions.deciding(private.READ_SCALAR):
            for size in thing.shape if isinstance(thing, Tensor) else [thing]:
                if isinstance(size, SYMBOLS):
                    float(size) if isinstance(size, torch.SymFloat) else int(size)

    def _signature(self, op: Any, args: Any, kwargs: Any, size: Any, placed: bool = False) -> Any:
        """Return what decides a call's result types, with `size` applied to each symbol."""

        def part(arg: Any) -> Any:
            if isinstance(arg, list | tuple):
                return tuple(map(part, arg))
            if isinstance(arg, Tensor | Value):
                type_ = arg.type if isinstance(arg, Value) else Type.of(arg)
                sizes, strides = part(type_.sizes), part(type_.strides)
                if placed and isinstance(arg, Tensor):
                    offset = part(arg.storage_offset())
                    return type_.dtype, type_.device, sizes, strides, offset
                return type_.dtype, sizes, tuple(t for s, t in zip(sizes, strides) if s[1] > 1)
            if opaque.is_script_object(arg):
                return opaque.script_identity(arg)
            arg = size(arg) if isinstance(arg, SYMBOLS) else arg
            return (type(arg), arg) if type(arg) in NUMBER_DTYPES else repr(arg)

        return op, part(args), part(sorted(kwargs.items()))


def blank(type_: Type) -> Tensor:
    """Return a tensor of this type, over memory that nothing is expected to read."""
    sizes, strides = (tuple(map(fake.example_of, each)) for each in (type_.sizes, type_.strides))
    with private.unseen():
        memory = torch.empty(extent(sizes, strides), dtype=type_.dtype, device=type_.device)
    return fake.over(memory, type_.dtype, type_.sizes, type_.strides, 0)


def _in_order(real: Type, sizes: tuple[Any, ...]) -> Type:
    """Return a dense type of these sizes, whose dimensions lie in memory as those of `real` do."""
    strides, step = [0] * len(sizes), 1
    for dim in innermost_first(real.strides):
        strides[dim], step = step, step * sizes[dim]
    return Type(real.dtype, sizes, tuple(strides), real.device)


def _strided(func: OpOverload, x: Tensor, size: Any, stride: Any, offset: Any = None) -> _Layout:
    type_ = Type(x.dtype, tuple(size), tuple(stride), x.device)
    offset = x.storage_offset() if offset is None else offset
    return _Layout(type_, 0, offset, func is aten.as_strided_.default)


def _shaped_like_schema(func: OpOverload, types: list[Type | None]) -> Any:
    kinds, layouts = fake.returns(func), [type_ and _Layout(type_) for type_ in types]
    if any(type_ and type_.opaque for type_ in types):
        raise ValueError("it gives a sparse, nested or quantised tensor")
    if kinds == ["List[Tensor]"]:
        return layouts
    if len(kinds) != len(layouts) or any(type_ and type_.number for type_ in types):
        raise ValueError("it gives something other than tensors")
    return layouts[0] if len(layouts) == 1 else tuple(layouts)


def _tensors(args: Any, kwargs: Any) -> list[Tensor]:
    return [leaf for leaf in leaves((args, tuple(kwargs.values()))) if isinstance(leaf, Tensor)]


def _has_symbols(args: Any, kwargs: Any) -> bool:
    def parts(leaf: Any) -> tuple[Any, ...]:
        return (*leaf.shape, *leaf.stride()) if isinstance(leaf, Tensor) else (leaf,)

    found = leaves((args, tuple(kwargs.values())))
    return any(isinstance(part, SYMBOLS) for leaf in found for part in parts(leaf))

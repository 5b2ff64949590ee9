"""Maps each real tensor to a value of the graph, by the memory that the tensor views."""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ostinato._torch.recording import (
    address_of,
    fills_new_memory,
    is_zero_tensor,
    storage_of,
    unseen,
)
from ostinato.diagnostics import Unsupported
from ostinato.ir import prims
from ostinato.ir.graph import Shift, Type, Value
from ostinato.ir.weights import is_frozen
from ostinato.record.heap import Heap
from ostinato.record.sparse import SparseMemory
from ostinato.record.tape import Tape

aten = torch.ops.aten


@dataclass(slots=True)
class StorageRecord:
    """The memory of a root value: its storage, and the byte at which it starts there."""

    storage: object
    start: int
    #: For memory that NumPy can change unseen, a tensor over it and what it held at first.
    foreign: tuple[Tensor, Tensor] | None = None
    #: For memory from `empty`, its bytes until an operator writes: all of them, or one repeated.
    blank: Tensor | None = None
    #: Positions of run-time views into it.
    positions: list[tuple[Value, int]] = field(default_factory=list)


class Memory:
    """The values of a recording's tensors, and the storage behind each root value.

    It holds no tensor made inside the call, since a reference would stop autograd from reusing one.
    """

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        #: By id, the tensors that may become inputs. None lets any tensor become one.
        self.known: dict[int, Tensor] | None = None
        #: Whether new code has run, which may have reached tensors that `known` lacks.
        self.is_outdated: Callable[[], bool] = lambda: False
        self.heap = Heap()
        #: By address, each generator that the call has made and seeded, and its value.
        self.generators: dict[int, tuple[torch.Generator, Value]] = {}
        #: Set if the shapes of sparse inputs will be guarded, and their parts kept from writes.
        self.sparse: SparseMemory | None = None
        #: True inside a function whose C++ fills tensors only from what is pinned or constant.
        self.fills_are_constant = False
        self.inputs: dict[Value, Tensor] = {}
        self.storages: dict[Value, StorageRecord] = {}
        #: Where each input's first element lay when the call first used it.
        self.addresses: dict[Value, int] = {}
        self.written: set[Value] = set()
        self._values: dict[int, tuple[weakref.ref[Tensor], Value]] = {}
        self._roots: dict[object, list[Value]] = {}
        tape.when_stopped.append(self._values.clear)  # `swap_tensors` allows no weak reference.

    def value_of(self, tensor: Tensor) -> Value:
        """Return the value of `tensor`, which may become an input. Refuse unrecorded writes."""
        entry = self._values.get(id(tensor))
        if entry and entry[0]() is tensor:
            value = entry[1]
        else:
            value = self.bind(tensor, self._discover(tensor))
        if self.sparse and self.sparse.stale:
            self.sparse.require_fresh(value)
        stored = self.storages.get(value.base or value)
        if stored and stored.foreign:
            with unseen():
                if not torch.equal(*stored.foreign):
                    raise Unsupported("it changes a NumPy array that a tensor shares")
        if stored and stored.blank is not None:
            self._look_for_fill(tensor, value.root, stored)
        return value

    def _look_for_fill(self, tensor: Tensor, root: Value, stored: StorageRecord) -> None:
        with unseen():
            storage = tensor.untyped_storage()
            is_filled = stored.blank is not None and _bytes_of(tensor).ne(stored.blank).any().item()
        if not is_filled:
            return
        if not self.fills_are_constant:
            raise Unsupported(
                "C++ code fills a new tensor without calling an operator",
                advice="If an operator was given a list of numbers, give it a tensor.",
            )
        with unseen():
            blank: Any = tensor.new_empty(0, dtype=root.type.dtype)
            copy = blank.set_(storage, 0, root.type.sizes, root.type.strides).clone()
        stored.blank = None
        literal = self.tape.prim(prims.constant, Type.of(copy), copy)
        self.tape.call(aten.copy_.default, (root, literal), [Value(root.type, root)], {}, [root])

    def note_blank(self, tensor: Tensor) -> None:
        """Give what `empty` made known contents, so that a write through its pointer shows."""
        value, is_filled = self.value_of(tensor), fills_new_memory()
        stored = self.storages.get(value.root)
        if stored and is_filled:
            fill = (value, _unset_element(value.type.dtype))
            self.tape.call(aten.fill_.Scalar, fill, [Value(value.type, value.root)], {}, [value])
        if stored and not value.base and tensor.is_cpu and tensor.numel():
            with unseen():
                held = _bytes_of(tensor)
                stored.blank = held.clone() if is_filled else held.zero_().new_zeros(())

    def expect_write(self, tensor: Tensor) -> None:
        """Note that an operator will write to `tensor`, whose memory is then no longer blank."""
        if stored := self.storages.get(self.value_of(tensor).root):
            stored.blank = None

    def peek(self, tensor: Tensor) -> Value | None:
        """Return the value of `tensor` if it has one already."""
        entry = self._values.get(id(tensor))
        return entry[1] if entry and entry[0]() is tensor else None

    def knows(self, tensor: Tensor) -> bool:
        return self.peek(tensor) is not None or id(tensor) in (self.known or ())

    def bind(self, tensor: Tensor, value: Value) -> Value:
        self._values[id(tensor)] = weakref.ref(tensor), value
        return value

    def result(self, tensor: Tensor, operands: Sequence[Value]) -> Value:
        """Return the value of a call's result: a view of an operand's memory, or new memory."""
        type_ = Type.of(tensor)
        if type_.opaque or is_zero_tensor(tensor):
            return self.bind(tensor, self._opaque(tensor, Value(type_)))
        storage = storage_of(tensor)
        is_known = storage in self._roots
        for operand in operands if is_known else ():
            stored = self.storages.get(root := operand.base or operand)
            if stored and stored.storage == storage:
                return self.bind(tensor, self._view(tensor, type_, root, operand.shifts))
        if (sparse := self.sparse) and sparse.is_used:
            if any(sparse.holds(operand, storage) for operand in operands):
                sparse.add_part(part := Value(type_), storage)
                return self.bind(tensor, self.own(tensor, part, storage))
        if is_known:
            raise Unsupported("an operator gives memory that none of its operands holds")
        if type(size := type_.numel * type_.dtype.itemsize) is int:
            self.heap.note(size)
        return self.bind(tensor, self.own(tensor, Value(type_), storage))

    def _opaque(self, tensor: Tensor, value: Value) -> Value:
        if self.sparse:
            self.sparse.add(tensor, value)
        return value

    def own(self, tensor: Tensor, root: Value, storage: object = None) -> Value:
        """Make `root` the owner of the memory that `tensor` spans."""
        storage = storage or storage_of(tensor)
        self.storages[root] = StorageRecord(
            storage, int(tensor.storage_offset()) * tensor.element_size()
        )
        self._roots.setdefault(storage, []).append(root)
        return root

    def literal(self, tensor: Tensor) -> Value:
        """Record a tensor that was made from Python data as a constant, and return its value."""
        if is_frozen(tensor):
            return self.bind(
                tensor, self.own(tensor, self.tape.prim(prims.constant, Type.of(tensor), tensor))
            )
        with unseen():
            whole, copy, is_pinned = tensor, tensor.detach().clone(), tensor.is_pinned()
            if copy.stride() != tensor.stride():  # It is part of a NumPy array.
                whole = tensor.as_strided((Type.of(tensor).extent,), (1,))
                copy = whole.clone()
        value = self.tape.prim(prims.constant, Type.of(whole), copy)
        value = self.own(whole, self._pinned(value) if is_pinned else value)
        if not tensor.untyped_storage().resizable() and tensor.numel():
            self.storages[value].foreign = whole, copy
        return self.bind(tensor, value if whole is tensor else self.fixed_view(tensor, value))

    def allocate(self, value: Value, **options: Any) -> Value:
        """Record uninitialised memory for `value`, and return `value`."""
        type_ = value.type
        options = {"dtype": type_.dtype, "device": type_.device, **options}
        self.tape.call(aten.empty_strided.default, (type_.sizes, type_.strides), [value], options)
        return value

    def _pinned(self, literal: Value) -> Value:
        """Return new pinned memory that holds `literal`."""
        type_, value = literal.type, self.allocate(Value(literal.type), pin_memory=True)
        self.tape.call(aten.copy_.default, (value, literal), [Value(type_, value)], {}, [value])
        return value

    def note_write(self, value: Value) -> None:
        if value.type.opaque:
            raise Unsupported("it writes in place to a sparse, nested or quantised tensor")
        if self.storages[value.root].foreign:
            raise Unsupported("it writes to a tensor that shares a NumPy array's memory")
        if self.sparse:
            self.sparse.note_write(value.root, self.storages[value.root].storage)
        self.written.add(value.root)

    def fits(self, tensor: Tensor, root: Value) -> bool:
        """Return whether `tensor` lies within the memory of `root`."""
        return self._fits(tensor, Type.of(tensor), root)

    def _fits(self, tensor: Tensor, type_: Type, root: Value) -> bool:
        size, stored = tensor.element_size(), self.storages[root]
        first = tensor.storage_offset() * size - stored.start
        last = first + type_.extent * size
        inside = first >= 0 and last <= root.type.extent * root.type.dtype.itemsize
        return tensor.numel() == 0 or (inside and first % size == 0)

    def forget(self, root: Value) -> None:
        """Forget the views of `root`, whose storage has been reallocated."""
        self._roots[self.storages[root].storage].remove(root)
        for key in [key for key, (_, value) in self._values.items() if value.root is root]:
            del self._values[key]

    def fixed_view(self, tensor: Tensor, root: Value) -> Value:
        """Return a new value for the part of `root` that `tensor` views now."""
        view = self._view(tensor, Type.of(tensor), root, ())
        layout = (root, view.type.sizes, view.type.strides, view.offset)
        self.tape.call(aten.as_strided.default, layout, [view])
        return view

    def _view(self, tensor: Tensor, type_: Type, root: Value, shifts: tuple[Shift, ...]) -> Value:
        for length in type_.sizes:
            if type(length) is int and not length:  # A symbol may grow.
                return Value(type_, root)
        if not self._fits(tensor, type_, root):
            raise Unsupported("it looks at memory outside the tensor that it was given")
        size = tensor.element_size()
        offset = (tensor.storage_offset() * size - self.storages[root].start) // size
        if shifts:
            if size != root.type.dtype.itemsize:
                raise Unsupported("it reinterprets the dtype of a slice whose position changes")
            now = dict(self.storages[root].positions)
            offset -= sum(now[shift.index] * shift.step for shift in shifts)
        return Value(type_, root, offset, shifts)

    def _discover(self, tensor: Tensor) -> Value:
        type_ = Type.of(tensor)
        if self.known is not None and id(tensor) in self.known:
            return self._input(tensor, type_)
        if is_zero_tensor(tensor):
            return self.zeros(type_)
        if not type_.opaque:
            # Autograd and `.data` make tensors over known memory without any operator.
            for root in self._roots.get(storage_of(tensor), ()):
                given = root in self.inputs
                if self.storages[root].positions or (given and self.known is None):
                    break
                if self.fits(tensor, root) and (not given or root.type == type_):
                    return self.fixed_view(tensor, root)
        if self.known is None or self.is_outdated():
            return self._input(tensor, type_)
        raise Unsupported(
            "it uses a tensor that none of its arguments, variables or attributes leads to",
            advice="Pass that tensor as an argument.",
        )

    def zeros(self, type_: Type) -> Value:
        """Return real zeros in place of a tensor without memory from forward-mode autograd."""
        value = Value(Type.contiguous(type_.dtype, type_.sizes, type_.device))
        options = {"dtype": type_.dtype, "device": type_.device}
        self.tape.call(aten.zeros.default, [list(type_.sizes)], [value], options)
        return value

    def _input(self, tensor: Tensor, type_: Type) -> Value:
        value = Value(type_)
        self.inputs[value] = tensor
        if type_.opaque:
            return self._opaque(tensor, value)
        with unseen():
            self.addresses[value] = address_of(tensor)
        return self.own(tensor, value)


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _unset_element(dtype: torch.dtype) -> Any:
    """Return what torch fills new memory with, when it is asked to be deterministic."""
    if dtype.is_floating_point or dtype.is_complex:
        return math.nan
    return True if dtype is torch.bool else torch.iinfo(dtype).max

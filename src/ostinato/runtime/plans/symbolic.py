"""Runs a plan with symbolic sizes, by rewriting the words of its table that depend on them."""

import array
import collections
import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ostinato._torch.tensor_abi import WORD, plainly
from ostinato.cpu import linker
from ostinato.cpu.builder import Module, i64, void
from ostinato.cpu.kernels import Compiler
from ostinato.cpu.symbolic.parameters import mapped
from ostinato.ir.graph import leaves
from ostinato.ir.polynomial import Derived, Domain, Point, Polynomial, evaluator
from ostinato.locks import new_lock
from ostinato.plan.steps import ArenaSlice, Plan, Ref
from ostinato.runtime.capi.python import WORDS, float_bits
from ostinato.runtime.executable import Donors
from ostinato.runtime.machine import Instruction, Table, address
from ostinato.runtime.plans import CpuExecutable
from ostinato.runtime.plans.arenas import Arena
from ostinato.runtime.plans.encoder import PlanEncoder
from ostinato.runtime.plans.runner import Header

_VARYING = (Polynomial, Derived)
# A plan remembers this many sizes, or fewer if they would take more than this many bytes.
_MOST_SIZES, _MOST_BYTES = 1024, 16 << 20
_MOST_SHARED = 128  # arenas
# Roughly the bytes of a setting, and of each of its numbers and slots; then those of its placement
# at one level, and of each tensor there.
_PER_SETTING, _PER_NUMBER, _PER_SLOT, _PER_LEVEL, _PER_TENSOR = 1500, 60, 500, 500, 600

#: The address, the value and the dtype of a word that depends on sizes.
_Cell = tuple[int, Any, torch.dtype]


class SymbolicPlan:
    """A compiled plan that serves all sizes inside a domain.

    The plan's last inputs are the domain's `tables` of numbers, which a caller leaves out.
    """

    was_cached = False

    def __init__(self, plan: Plan, domain: Domain, tables: Sequence[torch.dtype]) -> None:
        self.plan, self.domain, self.tables = plan, domain, tables
        self.compiler = Compiler(plan, domain)
        self._lock = new_lock()
        #: The settings of its instances, by the layout of their tables. Usually there is one.
        self.settings: dict[Hashable, _Settings] = {}
        #: Each call takes one for itself, so a nested or concurrent call makes another.
        self._idle = [self._instance(timed=False)]
        #: What runs every call, unless calls overlap.
        self.first = self._idle[0].executable

    def run(self, key: Any, inputs: Sequence[Any], donors: Donors = None) -> list[Any]:
        """Run at the sizes `key.bindings`, which lie in the domain and never change for one key."""
        try:
            instance = self._idle.pop()
        except IndexError:
            instance = self._instance(timed=False)
        try:
            if instance.key is not key:
                instance.resize(key)
            return instance.executable.call_with(donors, *inputs, *instance.tables)
        finally:
            self._idle.append(instance)

    def reserve(self, calls: int) -> None:
        """Make now what this many calls at once need. Each would take several eager calls' time."""
        self._idle[:0] = [self._instance(timed=False) for _ in range(calls - len(self._idle))]

    @property
    def bytes_held(self) -> int:
        tables = sum(instance.executable.bytes_held for instance in self._idle[:])
        return tables + sum(each.bytes_held for each in list(self.settings.values()))

    def timed(self, key: Any) -> "Timed":
        """Return a copy of the plan that times its steps, at the sizes `key.bindings`."""
        instance = self._instance(timed=True)
        instance.resize(key)
        steps = mapped(self.plan.steps, _VARYING, self.domain.at(key.bindings))
        return Timed(replace(self.plan, steps=steps), instance)

    def _instance(self, timed: bool) -> "_Instance":
        with self._lock, plainly():
            return _Instance(self, timed)


@dataclass(frozen=True, slots=True)
class Timed:
    """A plan at one set of sizes, with the instance that profiles it."""

    plan: Plan
    instance: "_Instance"

    def profile(self, *inputs: Any) -> list[float]:
        return self.instance.executable.profile(*inputs, *self.instance.tables)


@dataclass(frozen=True, slots=True)
class _Setting:
    """The values of the cells and the frame's slots at one set of sizes, and what they point to."""

    point: Point
    values: array.array
    slots: dict[int, int]
    kept: list[Any]


class _Settings:
    """The settings of the latest sizes, for all instances whose tables are laid out alike."""

    def __init__(
        self, domain: Domain, cells: Sequence[_Cell], arena: "_Arena", varying: dict[int, Any]
    ) -> None:
        self._domain, self._arena, self._varying = domain, arena, varying
        distinct = {(id(number), dtype): (number, dtype) for _, number, dtype in cells}
        places = {key: place for place, key in enumerate(distinct)}
        self._numbers = list(distinct.values())
        self._floats = [(at, n) for at, (n, d) in enumerate(self._numbers) if d.is_floating_point]
        self._words = evaluator(0 if d.is_floating_point else n for n, d in self._numbers)
        self._offsets = evaluator([arena.size, *arena.addresses.values()])
        self._handles: dict[tuple[int, ...], object] = {}
        #: The place of each cell's value among those of a setting.
        self.places = array.array("q", [places[id(number), dtype] for _, number, dtype in cells])
        self.known: collections.OrderedDict[Any, _Setting] = collections.OrderedDict()
        #: The instances that have run, and so are about as many as the calls that have overlapped.
        self.users: weakref.WeakSet[_Instance] = weakref.WeakSet()

    @property
    def bytes_held(self) -> int:
        return len(self.known) * self._bytes_each()

    def add(self, key: Any) -> _Setting:
        point = self._domain.at(key.bindings)
        values = array.array("q", self._words(point.variables))
        for place, number in self._floats:
            values[place] = float_bits(point(number))
        handle = self._arena_at(point)
        slots, kept = {self._arena.slot: id(handle)}, [handle]
        for slot, constant in self._varying.items():
            kept.append(mapped(constant, _VARYING, point))
            slots[slot] = id(kept[-1])
        setting = self.known[key] = _Setting(point, values, slots, kept)
        most = min(_MOST_SIZES, _MOST_BYTES // self._bytes_each())
        with contextlib.suppress(KeyError):  # Another thread has emptied it.
            while len(self.known) > max(most, 1):
                self.known.popitem(last=False)
        return setting

    def _arena_at(self, point: Point) -> object:
        """Return the handle of an arena. Sizes share one, unless it holds tensors for ATen."""
        size, *offsets = layout = tuple(self._offsets(point.variables))
        if (handle := self._handles.get(layout)) is None:
            own = self._arena
            tensors = {_placed(ref, point): slot for ref, slot in own.tensors.items()}
            handle = Arena(size, dict(zip(own.addresses, offsets)), tensors, own.slot).init_frame(
                {}
            )
            if not tensors and len(self._handles) < _MOST_SHARED:
                self._handles[layout] = handle
        return handle

    def _bytes_each(self) -> int:
        """Estimate a setting's bytes. It comes to be placed at a level for each concurrent call."""
        tensors = len(self._arena.tensors)
        own = _PER_NUMBER * len(self._numbers) + _PER_SLOT * (tensors + len(self._varying))
        return _PER_SETTING + own + len(self.users) * (_PER_LEVEL + _PER_TENSOR * tensors)


class _Instance:
    """A table and an arena for one call at a time."""

    def __init__(self, owner: SymbolicPlan, timed: bool) -> None:
        plan, domain, compiler = owner.plan, owner.domain, owner.compiler
        self.key: Any = None
        compiler.cells = []
        launches = compiler.launches()
        self.tables = []
        for dtype in owner.tables:
            numbers = domain.numbers[dtype]
            spare = domain.tables[dtype].type.numel - len(numbers)
            buffer: Any = compiler.constant([*numbers, *[0] * spare], dtype).buffer
            self.tables.append(buffer.tensor)
        self._table, self._arena = _Table(), _Arena(plan.arena_bytes)
        encoded = PlanEncoder(plan, launches, timed, self._table, self._arena)
        self.executable = CpuExecutable(plan, launches, encoded)
        cells = [*compiler.cells, *self._table.cells()]
        self._addresses = array.array("q", [at for at, _, _ in cells])
        slots = self._arena.addresses, self._arena.tensors.values(), self._table.varying
        layout = tuple(dtype for _, _, dtype in cells), self._arena.slot, *map(tuple, slots)
        if layout not in owner.settings:
            owner.settings[layout] = _Settings(domain, cells, self._arena, self._table.varying)
        self._settings = owner.settings[layout]
        lists = self._addresses, self._settings.places
        self._write = functools.partial(_writer(), len(self._addresses), *map(address, lists))

    def resize(self, key: Any) -> None:
        """Write into each cell and slot its value at the sizes of `key`."""
        self.key = None
        settings = self._settings
        if self._table.current[0] is None:
            settings.users.add(self)
        setting = settings.known.get(key) or settings.add(key)
        self._write(address(setting.values))
        self._table.current[0] = setting
        self._arena.fill(setting.slots)
        self.key = key


class _Table(Table):
    """A table that writes zero in place of each polynomial, and notes where."""

    def __init__(self) -> None:
        super().__init__(Header.WORDS)
        #: Slots for arguments of calls that hold sizes.
        self.varying: dict[int, Any] = {}
        self.current: list[Any] = [None]
        self._holes: list[tuple[array.array, int, Polynomial]] = []

    def cells(self) -> list[_Cell]:
        return [(address(words) + at * WORD, size, torch.int64) for words, at, size in self._holes]

    def emit(
        self, instruction: Instruction, *operands: int, tail: Sequence[Any] | None = None
    ) -> int:
        return super().emit(instruction, *self._blank(self.position + 1, operands), tail=tail)

    def add_tail(self, items: Sequence[Any]) -> None:
        self.words.append(len(items))
        self.words.extend(self._blank(self.position, list(leaves(items))))

    def block(self, words: Iterable[int]) -> int:
        words = list(words)
        if not _varies(words):
            return super().block(words)
        block = array.array("q")
        block.extend(self._blank(0, words, block))
        self.keep(block)
        return address(block)

    def constant(self, obj: Any) -> int:
        if not _varies(obj):
            return super().constant(obj)
        slot = self.slots()
        self.varying[slot] = obj
        return slot

    def keep(self, obj: Any) -> int:
        if isinstance(obj, functools.partial):  # Such as the one that gives a result its type.
            obj = functools.partial(_at_current_sizes, self.current, obj)
        return super().keep(obj)

    def _blank(self, first: int, words: Sequence[Any], within: Any = None) -> list[int]:
        within = self.words if within is None else within
        self._holes += [
            (within, at, w) for at, w in enumerate(words, first) if type(w) is Polynomial
        ]
        return [0 if type(word) is Polynomial else word for word in words]


def _at_current_sizes(current: list[_Setting], call: functools.partial[Any], *args: Any) -> Any:
    return call.func(*mapped(call.args, _VARYING, current[0].point), *args, **call.keywords)


def _varies(tree: Any) -> bool:
    return any(type(leaf) in _VARYING for leaf in leaves(tree))


@dataclass(eq=False)
class _Arena(Arena):
    """The arena of one instance. It has a single frame, which the first run asks for."""

    frame: array.array | None = None
    pending: dict[int, int] = field(default_factory=dict)

    def init_frame(self, frame: Any) -> object:
        self.frame = frame
        self.fill(self.pending)
        return None

    def fill(self, slots: dict[int, int]) -> None:
        self.pending = slots
        if (frame := self.frame) is not None:
            for slot, value in slots.items():
                frame[slot] = value


def _placed(ref: Ref, point: Point) -> Ref:
    assert isinstance(ref.buffer, ArenaSlice)
    arena_slice = ArenaSlice(point(ref.buffer.start), point(ref.buffer.size))
    return Ref(arena_slice, mapped(ref.type, Polynomial, point), point(ref.offset))


@functools.cache
def _writer() -> Callable[..., None]:
    """Return a native function that stores `values[places[i]]` at each `addresses[i]`."""

    def generate(module: Module) -> None:
        with module.function("write", void, [i64, WORDS, WORDS, WORDS]) as b:
            count, addresses, places, values = b.args
            with b.loop(count) as cell:
                addresses[cell].to(WORDS)[0] = values[places[cell]]

    code = linker.compile("write the cells of a table", generate)
    write: Any = ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 4)(code.address("write"))
    write.code = code  # keeps the code loaded
    return write

"""The graph: typed values and the nodes that define them, in the order in which they run.

One structure has two forms.

*Recorded*: ATen calls as eager made them. A value with a `base` shares that value's memory, and a
node's `writes` are the operands whose memory it changes. Operands and outputs mean whatever their
memory holds at that point.

*Functional*: no node writes. Only `prims.view` defines values with a `base`, and `Graph.writes`
says what the inputs hold once the whole graph has run.

In both, an input that is written overlaps no other input.
"""

import functools
import math
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ostinato.diagnostics import Source
from ostinato.ir.immutable import immutable, remembered
from ostinato.ir.sizes import Assumption, Size, contiguous_strides, extent, is_dense

CPU = torch.device("cpu")
NUMBER_DTYPES: dict[type, torch.dtype] = {float: torch.float64, int: torch.int64, bool: torch.bool}
HALF_DTYPES = frozenset({torch.bfloat16, torch.float16})
COMPLEX_DTYPES = frozenset({torch.complex64, torch.complex128})
INTEGER_DTYPES = frozenset({torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8})
NATIVE_DTYPES = HALF_DTYPES | INTEGER_DTYPES | {torch.float32, torch.float64, torch.bool}
_SEQUENCES = (list, tuple)
_CONSTANTS = frozenset({int, float, bool, str, type(None)})
_DRAWS = torch.Tag.nondeterministic_seeded


@immutable(slots=False)
class Type:
    """A strided tensor, a Python number, or an opaque tensor.

    A `number` is a 0-dim float64, int64 or bool to primitives, and a Python `float`, `int` or
    `bool` to ATen calls and at the graph's edges. An `opaque` value (nested, sparse, quantised) has
    no sizes and passes only from one ATen call to another. `conj` and `neg` are torch's lazy bits,
    which only views in a recorded graph carry.
    """

    dtype: torch.dtype
    sizes: tuple[Size, ...] = ()
    strides: tuple[Size, ...] = ()
    device: torch.device = CPU
    number: bool = False
    opaque: bool = False
    conj: bool = False
    neg: bool = False

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is Type and self._fields == other._fields)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Type, self._fields

    @remembered
    def _fields(self) -> tuple[Any, ...]:
        flags = self.number, self.opaque, self.conj, self.neg
        return self.dtype, self.sizes, self.strides, self.device, *flags

    @remembered
    def _hash(self) -> int:
        return hash(self._fields)

    @staticmethod
    def of(example: torch.Tensor | float) -> "Type":
        """Return the type of a tensor or a Python number."""
        if not isinstance(example, torch.Tensor):
            return _NUMBERS[type(example)]
        dtype, device = example.dtype, example.device
        if example.layout != torch.strided or example.is_nested or example.is_quantized:
            return Type(dtype, device=device, opaque=True)
        sizes, strides = tuple(example.shape), example.stride()
        conj, neg = example.is_conj(), example.is_neg()
        if conj or neg or torch.SymInt in map(type, sizes + strides):  # which has no hash
            return Type(dtype, sizes, strides, device, conj=conj, neg=neg)
        return shared_type(dtype, sizes, strides, device)

    @staticmethod
    def contiguous(dtype: torch.dtype, sizes: Sequence[Size], device: torch.device = CPU) -> "Type":
        return Type(dtype, tuple(sizes), contiguous_strides(sizes), device)

    @remembered
    def numel(self) -> Size:
        return math.prod(self.sizes)

    @remembered
    def extent(self) -> Size:
        return extent(self.sizes, self.strides)

    @remembered
    def is_fixed(self) -> bool:
        """Whether no size or stride is symbolic."""
        return all(type(size) is int for size in (*self.sizes, *self.strides))

    @property
    def is_dense(self) -> bool:
        # Comparing symbolic sizes makes assumptions, which a trial of the planner's may take back.
        return self._is_dense if self.is_fixed else is_dense(self.sizes, self.strides)

    @remembered
    def _is_dense(self) -> bool:
        return is_dense(self.sizes, self.strides)

    @remembered
    def has_kernels(self) -> bool:
        """Whether kernels can read and write it."""
        return self.dtype in NATIVE_DTYPES and self.device.type == "cpu" and not self.opaque

    @remembered
    def is_native(self) -> bool:
        """Whether primitives compute on it. ATen keeps the edge cases of empty tensors."""
        return self.has_kernels and not (self.conj or self.neg or 0 in self.sizes)

    @property
    def pairs(self) -> "Type":
        """The real type, with a last dimension of 2, of a complex tensor's memory."""
        strides = (*(2 * stride for stride in self.strides), 1)
        return Type(self.dtype.to_real(), (*self.sizes, 2), strides, self.device)

    def empty(self, device: torch.device | None = None) -> torch.Tensor:
        """Return an uninitialised tensor of this type, on `device` if one is given."""
        device = device or self.device
        return torch.empty_strided(self.sizes, self.strides, dtype=self.dtype, device=device)


#: Makes a type, or finds an equal one that has already worked out its properties.
shared_type = functools.lru_cache(maxsize=4096)(Type)
_NUMBERS = {kind: Type(dtype, number=True) for kind, dtype in NUMBER_DTYPES.items()}


@dataclass(frozen=True, slots=True)
class Stream:
    """A generator of NumPy's as a node's argument. It is saved and put back as torch's are."""

    source: Any

    def get_state(self) -> bytes:
        bits = getattr(self.source, "bit_generator", None)
        return pickle.dumps(bits.state if bits else self.source.get_state(legacy=False))

    def set_state(self, state: bytes) -> None:
        if bits := getattr(self.source, "bit_generator", None):
            bits.state = pickle.loads(state)
        else:
            self.source.set_state(pickle.loads(state))


@dataclass(frozen=True, slots=True)
class Shift:
    """A position known only at run time: it moves a view by `index * step` elements.

    `index` is an int64 number. The run exits unless `0 <= index < limit`.
    """

    index: "Value"
    step: Size
    limit: Size


@immutable(eq=False)
class Value:
    """A graph input or a node's result; values compare by identity.

    Without a `base` it owns memory, which starts at its first element and spans `type.extent`.
    With one (which has none itself) it starts `offset` of its own elements into the base's memory,
    plus its `shifts`. Only recorded graphs have shifts, and never on an output.
    """

    type: Type
    base: "Value | None" = None
    offset: Size = 0
    shifts: tuple[Shift, ...] = ()

    @property
    def root(self) -> "Value":
        return self.base or self


@immutable(eq=False)
class Node:
    """One operation: `results = op(*args, **kwargs)`.

    `op` is a `Prim`, an `OpOverload`, or any other callable on tensors (all but the first are
    "calls"). Arguments are values and constants, alone or in lists and tuples. `results` holds the
    leaves of what the call returns, with None where that is no tensor or number. `grad` is the grad
    mode that the call ran under, which a few kernels consult.
    """

    op: Any
    args: tuple[Any, ...]
    results: tuple[Value | None, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    source: Source | None = None
    writes: tuple[Value, ...] = ()
    grad: bool = False

    @property
    def result(self) -> Value:
        (only,) = self.results
        assert only is not None
        return only

    @property
    def operands(self) -> list[Value]:
        found = []
        for arg in (*self.args, *self.kwargs.values()) if self.kwargs else self.args:
            if type(arg) is Value:
                found.append(arg)
            elif isinstance(arg, _SEQUENCES):
                found += [leaf for leaf in leaves(arg) if type(leaf) is Value]
        return found

    @property
    def draws(self) -> bool:
        """Whether the node may advance a generator. No pass drops, merges or reorders draws."""
        return _DRAWS in getattr(self.op, "tags", ())

    @property
    def is_view(self) -> bool:
        """Whether the node writes nothing, and has results that are all views."""
        return bool(self.results) and not self.writes and all(r and r.base for r in self.results)

    def with_operands(self, change: Callable[[Value], Any]) -> "Node":
        """Return the node with `change` applied to each value that it reads or writes."""
        args = substitute(self.args, change)
        kwargs = substitute(dict(self.kwargs), change) if self.kwargs else {}
        writes = self.writes and tuple(map(change, self.writes))
        return Node(self.op, args, self.results, kwargs, self.source, writes, self.grad)

    def with_results(self, results: tuple[Value | None, ...]) -> "Node":
        return Node(self.op, self.args, results, self.kwargs, self.source, self.writes, self.grad)


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Graph:
    """Nodes in the order in which they run, with their inputs and outputs.

    Outputs with one root share memory, as does an output whose root is an input. Each of `writes`
    pairs an input with its final contents, a value of the same dtype and sizes. With symbolic
    sizes, the graph is valid where its `assumptions` hold. Graphs are equal if they print alike,
    whatever their sources.
    """

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    writes: tuple[tuple[Value, Value], ...] = ()
    assumptions: tuple[Assumption, ...] = ()

    @property
    def generators(self) -> list[torch.Generator | Stream]:
        """The generators that its nodes are given by name."""
        given = (arg for node in self.nodes for arg in (*node.args, *node.kwargs.values()))
        return [arg for arg in given if isinstance(arg, torch.Generator | Stream)]

    def __str__(self) -> str:
        from ostinato.ir.printer import show

        return show(self)

    __repr__ = __str__

    def __eq__(self, other: object) -> bool:
        from ostinato.ir.printer import show

        if not isinstance(other, Graph):
            return False
        return self is other or show(self, sources=False) == show(other, sources=False)

    def __hash__(self) -> int:
        return hash((len(self.inputs), len(self.nodes)))

    def written_roots(self) -> set[Value]:
        """Return the inputs and results whose memory the nodes of a recorded graph write."""
        return {value.root for node in self.nodes for value in node.writes}

    def written_inputs(self) -> list[int]:
        """Return the indices of the inputs that a recorded graph writes."""
        roots = self.written_roots()
        return [at for at, value in enumerate(self.inputs) if value in roots]

    @staticmethod
    def parse(text: str) -> "Graph":
        """Return the graph that prints as `text`."""
        from ostinato.ir.parser import parse

        return parse(text)


def leaves(tree: Any) -> Iterator[Any]:
    """Yield the leaves of nested lists and tuples, in order."""
    if isinstance(tree, _SEQUENCES):
        for branch in tree:
            if isinstance(branch, _SEQUENCES):
                yield from leaves(branch)
            else:
                yield branch
    else:
        yield tree


def substitute(tree: Any, change: Callable[[Any], Any], kind: Any = Value) -> Any:
    """Return `tree` with `change` applied to each leaf of `kind`, a class or a tuple of classes.

    Lists, tuples, dicts and slices are rebuilt. Their subclasses, such as `torch.Size`, are leaves.
    """
    found = type(tree)  # A proxy's `__class__` lies, and so would `isinstance`.
    if found is list or found is tuple:
        branches = []
        for branch in tree:
            if type(branch) is kind:
                branch = change(branch)
            elif kind is not Value or type(branch) not in _CONSTANTS:
                branch = substitute(branch, change, kind)
            branches.append(branch)
        return branches if found is list else tuple(branches)
    if found is dict:
        return {key: substitute(branch, change, kind) for key, branch in tree.items()}
    if found is slice:
        return slice(*substitute((tree.start, tree.stop, tree.step), change, kind))
    return change(tree) if issubclass(found, kind) else tree

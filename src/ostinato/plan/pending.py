"""Steps while they are being planned: they name values rather than buffers, and can still merge."""

from dataclasses import dataclass, field
from typing import Any

import torch

from ostinato.diagnostics import Source
from ostinato.ir.graph import Node, Value
from ostinato.ir.immutable import immutable
from ostinato.plan.axes import Axis, Index
from ostinato.plan.steps import Claim

_WEIGHTS = {
    **dict.fromkeys(("div", "sqrt"), 6),
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf"), 16),
    **dict.fromkeys(("sin", "cos", "pow", "atan2", "floordiv", "mod"), 32),
    # Too heavy for a product's tiles, which would not read them in a row; light enough to inline.
    "philox": 66,
    "philox_normal": 80,
}


def weight_of(name: str) -> int:
    """Return roughly how many vector instructions an op takes."""
    return _WEIGHTS.get(name, 1)


@immutable(eq=False)
class Place:
    """Elements in the memory of `root`; `terms` are as in `Access`."""

    root: Value
    at: Index
    terms: tuple[tuple[int, int], ...] = ()
    combine: str | None = None


@dataclass(eq=False, slots=True)
class Expr:
    """An `Op` whose arguments are expressions, with a `Place` or an `Index` over axes as detail.

    A load whose value the same nest computes has that expression as its `forwarded`.
    """

    name: str
    dtype: torch.dtype
    args: tuple["Expr", ...] = ()
    detail: Any = None
    forwarded: "Expr | None" = None


@dataclass(eq=False, slots=True)
class PendingStep:
    """A step that runs at its `time`. Until it is `pinned`, nothing needs it and it may move."""

    #: The lines that it comes from, each with the weight that it adds to one iteration.
    sources: dict[Source, float] = field(default_factory=dict)
    time: int = -1
    pinned: bool = False
    exits: bool = False
    merged_into: "PendingStep | None" = None

    @property
    def current(self) -> "PendingStep":
        """The step that now does this one's work, after any merges."""
        step = self
        while step.merged_into:
            step = step.merged_into
        return step

    def reads(self) -> list[Value]:
        raise NotImplementedError

    def writes(self) -> list[Value]:
        raise NotImplementedError


@dataclass(eq=False, slots=True)
class Invocation(PendingStep):
    """A call, which may raise, or a draw, which may reject its parameters."""

    node: Node = field(kw_only=True)

    def reads(self) -> list[Value]:
        return [value.root for value in self.node.operands]

    def writes(self) -> list[Value]:
        return [value for value in self.node.results if value]


@dataclass(eq=False, slots=True)
class Nest(PendingStep):
    """A loop nest over `axes`, or with a `claim` the epilogue of a product.

    The nest runs for the sake of its `stores` and `checks`, whose leaves `loads` and `indices`
    list. A nest that `updates` computes the new contents of an input. One that is `alone` never
    merges.
    """

    axes: list[Axis] = field(default_factory=list)
    reduced: list[Axis] = field(default_factory=list)
    stores: list[Expr] = field(default_factory=list)
    checks: list[Expr] = field(default_factory=list)
    loads: list[Expr] = field(default_factory=list)
    indices: list[Expr] = field(default_factory=list)
    weight: int = 0
    claim: Claim | None = None
    updates: bool = False
    alone: bool = False
    ordered: bool = False

    @property
    def volume(self) -> int:
        volume = 1
        for axis in self.axes:
            volume *= axis.size
        return volume

    def reads(self) -> list[Value]:
        roots = [load.detail.root for load in self.loads]
        return [value.root for value in self.claim.reads] + roots if self.claim else roots

    def writes(self) -> list[Value]:
        roots = [store.detail.root for store in self.stores]
        return [*self.claim.fills, *roots] if self.claim else roots

    def load(self, place: Place, indices: tuple[Expr, ...] = ()) -> Expr:
        self.loads.append(load := Expr("load", place.root.type.dtype, indices, place))
        self.weight += 1
        return load

    def index(self, at: Index) -> Expr:
        self.indices.append(Expr("index", torch.int64, (), at))
        return self.indices[-1]

    def store(
        self, place: Place, value: Expr, indices: tuple[Expr, ...] = (), name: str = "store"
    ) -> None:
        self.stores.append(Expr(name, value.dtype, (value, *indices), place))
        self.weight += 1

    def apply(self, name: str, dtype: torch.dtype, *args: Expr, exact: bool = False) -> Expr:
        self.weight += _WEIGHTS.get(name, 1)
        return Expr(name, dtype, args, exact)

    def note(self, source: Source | None, weight: float = 1) -> None:
        if source:
            self.sources[source] = self.sources.get(source, 0) + weight


def literal(number: float, dtype: torch.dtype) -> Expr:
    kind = float if dtype.is_floating_point else bool if dtype is torch.bool else int
    return Expr("literal", dtype, (), repr(kind(number)))

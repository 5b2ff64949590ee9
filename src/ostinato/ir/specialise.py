"""Binds a graph's symbolic sizes to those of one call, and substitutes them."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import torch

from ostinato.interrupts import reraise_interrupt
from ostinato.ir.derivative import Alias, Custom, Derivative, Formula, Recomputation, Step
from ostinato.ir.expressions import UNDEFINED, Bindings, evaluator
from ostinato.ir.graph import Graph, Node, Shift, Type, Value
from ostinato.ir.prims import Exit
from ostinato.ir.sizes import (
    Assumption,
    contiguous_strides,
    dimension_name,
    evaluate,
    is_symbol,
    is_symbolic,
    show,
    symbols_of,
)
from ostinato.ir.wording import conjuncts, in_words

T = TypeVar("T")

_MAX_REMEMBERED = 4096
_INTEGERS = frozenset({int})


class Unfit(Exit):
    """A graph is not valid for the sizes of these inputs."""

    def __init__(self, reason: str, assumption: Assumption | None = None) -> None:
        where = f"\n  {assumption.source}" if assumption and assumption.source else ""
        super().__init__(reason + where)
        self.assumption = assumption


def has_symbolic_sizes(graph: Graph) -> bool:
    return any(is_symbolic(size) for value in graph.inputs for size in value.type.sizes)


def bind(graph: Graph, inputs: Sequence[Any]) -> dict[str, int]:
    """Return each symbol's value. Raise `Unfit` unless the sizes suit; strides are ignored."""
    return Signature(tuple(value.type for value in graph.inputs), graph.assumptions).bind(inputs)


@dataclass(frozen=True)
class Signature:
    """The types of some inputs, with assumptions. Each symbol stands alone as one of the sizes."""

    types: tuple[Type, ...]
    assumptions: tuple[Assumption, ...] = ()

    def bind(self, inputs: Sequence[Any]) -> dict[str, int]:
        found: dict[str, Any] = {}
        wanted: list[tuple[int, int, Any]] = []
        for index, (type_, tensor) in enumerate(zip(self.types, inputs, strict=True)):
            if type_.number or type_.opaque:
                continue
            if tensor.dim() != len(type_.sizes):
                raise Unfit(f"input {index} has {tensor.dim()} dimensions, not {len(type_.sizes)}")
            for dim, (size, actual) in enumerate(zip(type_.sizes, tensor.shape)):
                found[dimension_name(index, dim)] = actual
                if is_symbol(size) and str(size) not in found:
                    found[str(size)] = actual
                else:
                    wanted.append((index, dim, size))
        require(self.assumptions, found)
        for index, dim, size in wanted:
            actual = found[dimension_name(index, dim)]
            if actual != (expected := value_at(size, found)):
                formula = f"{show(size)} = " if is_symbolic(size) else ""
                raise Unfit(f"size {dim} of input {index} is {actual}, not {formula}{expected}")
        return found


@dataclass(frozen=True, eq=False, slots=True)
class Sizes:
    """A value for each symbol. Equal values are usually the same object."""

    bindings: dict[str, int]


class Sizer:
    """Gives the `Sizes` of tensors, or raises `Unfit` if they do not suit its signature.

    Other guards check the tensors whose types have no symbols.
    """

    def __init__(self, signature: Signature, example: Mapping[str, int] | None = None) -> None:
        self.signature = signature
        self._varying = [
            index
            for index, type_ in enumerate(signature.types)
            if any(map(symbols_of, (*type_.sizes, *type_.strides)))
        ]
        self._names = sorted({n for t in signature.types for s in t.sizes for n in symbols_of(s)})
        self._known: dict[Any, Sizes] = {}
        #: The sizes that it was recorded at, if known.
        self.example = example and Sizes({name: example[name] for name in self._names})

    def __call__(self, *tensors: torch.Tensor) -> Sizes:
        key = tuple([(tensors[at].shape, tensors[at].stride()) for at in self._varying])
        return self._known.get(key) or self._learn(key, tensors)

    def _learn(self, key: Any, tensors: tuple[torch.Tensor, ...]) -> Sizes:
        if (found := self._quickly(key)) is None:
            found = self.check(*tensors)
        if len(self._known) >= _MAX_REMEMBERED:
            self._known.clear()
        sizes = self._known[key] = Sizes({name: found[name] for name in self._names})
        return sizes

    @functools.cached_property
    def _compiled(self) -> tuple[Any, ...]:
        """The fixed dimensions; where each other symbol lies in a key; and functions of those."""
        types, fixed, places = self.signature.types, {}, {}
        for index, type_ in enumerate(types):
            for dim, size in enumerate(type_.sizes):
                if index not in self._varying:
                    fixed[dimension_name(index, dim)] = size
                    continue
                place = places[dimension_name(index, dim)] = self._varying.index(index), dim
                if is_symbol(size):
                    places.setdefault(str(size), place)
        layouts = [
            evaluator(n) for at in self._varying for n in types[at].sizes + types[at].strides
        ]
        return fixed, places, layouts, [evaluator(a.condition) for a in self.signature.assumptions]

    def _quickly(self, key: Any) -> dict[str, int] | None:
        """Return the bindings, or None where only `check` can tell whether they suit, and why."""
        fixed, places, layouts, conditions = self._compiled
        try:
            found = fixed | {name: key[at][0][dim] for name, (at, dim) in places.items()}
            given = [number for layout in key for part in layout for number in part]
            suits = [each(found) for each in layouts] == given
            return found if suits and all(each(found) for each in conditions) else None
        except (*UNDEFINED, LookupError) as error:
            reraise_interrupt(error)
            return None

    def check(self, *tensors: torch.Tensor) -> dict[str, int]:
        """Return the bindings. Raise `Unfit` unless all tensors suit, those of fixed sizes too."""
        found = self.signature.bind(tensors)
        for index, (type_, tensor) in enumerate(zip(self.signature.types, tensors)):
            if not (type_.number or type_.opaque):
                strides = tuple([evaluate(stride, found) for stride in type_.strides])
                if tensor.stride() != strides:
                    raise Unfit(f"input {index} has strides {tensor.stride()}, not {strides}")
        return found


def require(assumptions: Sequence[Assumption], bindings: Bindings) -> None:
    """Raise `Unfit` for the first of `assumptions` that does not hold."""
    for assumption in assumptions:
        if not holds(assumption, bindings):
            parts = conjuncts(assumption.condition)
            failed = (part for part in parts if not holds(Assumption(part), bindings))
            condition = next(failed, assumption.condition)
            names = sorted(symbols_of(condition) & bindings.keys())
            values = ", ".join(f"{name} = {bindings[name]}" for name in names)
            raise Unfit(f"it assumes {in_words(condition)}, but {values}", assumption)


def holds(assumption: Assumption, bindings: Bindings) -> bool:
    """Return whether `assumption` holds. One that needs an unbound symbol counts as holding."""
    try:
        return bool(evaluate(assumption.condition, bindings))
    except UNDEFINED as error:
        reraise_interrupt(error)
        return False
    except KeyError:  # A size that is known only once a node has run.
        return True


def value_at(thing: Any, bindings: Bindings) -> Any:
    """Return the value of an expression. Raise `Unfit` where Python would raise an error."""
    try:
        return evaluate(thing, bindings)
    except UNDEFINED as error:
        reraise_interrupt(error)
        raise Unfit(f"it computes {show(thing)}, which fails: {error}") from None


def specialise(data: T, bindings: Bindings) -> T:
    """Return a graph, or data made of graphs and types, with a number for each expression."""
    found: Any = map_sizes(data, lambda thing: value_at(thing, bindings))
    return replace(found, assumptions=()) if type(found) is Graph else found  # type: ignore[return-value]


def map_sizes(data: T, change: Callable[[Any], Any]) -> T:
    """Return `data` with `change` applied to each size or other constant that is no `int`."""
    return _SizeMapper(change).of(data)


class Shape(tuple[Any, ...]):
    """Replaces a `torch.Size` while it holds expressions, which a `torch.Size` cannot."""

    __slots__ = ()


class _SizeMapper:
    """Copies graphs and derivatives with their sizes changed. What was shared stays shared."""

    def __init__(self, change: Callable[[Any], Any]) -> None:
        self.change = change
        self.made: dict[int, tuple[Any, Any]] = {}

    def of(self, thing: Any) -> Any:
        kind = type(thing)
        if kind is int or thing is None:
            return thing
        if kind is tuple or kind is list or kind is frozenset:
            return kind([item if type(item) is int else self.of(item) for item in thing])
        if made := self.made.get(id(thing)):
            return made[1]
        if kind is Type:
            return map_type(thing, self.change)
        if kind is dict:
            return {self.of(key): self.of(item) for key, item in thing.items()}
        if kind is torch.Size or kind is Shape:
            sizes = [self.change(size) for size in thing]
            return torch.Size(sizes) if all(type(size) is int for size in sizes) else Shape(sizes)
        if kind in _RECORDS:  # Most compare by identity, so each is made once.
            self.made[id(thing)] = made = thing, self.record(thing)
            return made[1]
        return Alias(*map(self.of, thing)) if kind is Alias else self.change(thing)

    def record(self, old: Any) -> Any:
        if type(old) is Value:
            type_ = map_type(old.type, self.change)
            offset = 0 if _is_empty(type_.sizes) else self.of(old.offset)
            return Value(type_, self.of(old.base), offset, old.shifts and self.of(old.shifts))
        if type(old) is Node:
            args, results = self.of(old.args), self.of(old.results)
            kwargs = {name: self.of(arg) for name, arg in old.kwargs.items()}
            writes = old.writes and self.of(old.writes)
            return Node(old.op, args, results, kwargs, old.source, writes, old.grad)
        parts = {field.name: self.of(getattr(old, field.name)) for field in fields(old)}
        return type(old)(**parts)


_RECORDS = frozenset({Graph, Node, Value, Shift, Derivative, Step, Formula, Recomputation, Custom})


def map_type(type_: Type, change: Callable[[Any], Any]) -> Type:
    """Return `type_` with `change` applied to those sizes and strides that are no `int`."""
    if _INTEGERS.issuperset(map(type, type_.sizes + type_.strides)):
        return type_
    sizes, strides = tuple(map(change, type_.sizes)), tuple(map(change, type_.strides))
    if _is_empty(sizes) and not _is_empty(type_.sizes):  # Torch multiplies by 1 in place of 0.
        strides = contiguous_strides(sizes)
    if all(map(operator.is_, (*sizes, *strides), (*type_.sizes, *type_.strides))):
        return type_
    return replace(type_, sizes=sizes, strides=strides)


def _is_empty(sizes: Sequence[Any]) -> bool:
    return 0 in [size for size in sizes if type(size) is int]

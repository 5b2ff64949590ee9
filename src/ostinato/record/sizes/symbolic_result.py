"""Turns what a symbolic run recorded, which holds torch's symbols, into data with expressions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch

from ostinato.ir.bounds import always
from ostinato.ir.derivative import Derivative
from ostinato.ir.expressions import apply, is_symbol, parts, substitute
from ostinato.ir.graph import Graph, Node, Type, Value
from ostinato.ir.sizes import Assumption, evaluate, is_symbolic, symbol, symbols_of
from ostinato.ir.specialise import Signature, Unfit, holds, map_sizes, specialise
from ostinato.record.scalars.symbolic import SYMBOLS
from ostinato.record.sizes.agreement import require_same, require_same_path
from ostinato.record.sizes.assumptions import Assumptions, SymbolicRunFailed
from ostinato.record.sizes.symbolic_run import MEASURES

T = TypeVar("T")


class SymbolicResult:
    """The graph of a symbolic run, with its free sizes renamed to s0, s1 and so on."""

    def __init__(self, assumptions: Assumptions, types: Sequence[Type], recorded: Graph) -> None:
        """`types` are those of the tensors that were given symbols."""
        self._assumptions = assumptions
        sizes = [assumptions.expression(size) for type_ in types for size in type_.sizes]
        found = assumptions.found or {}
        #: No input holds a size that depends on values, so one that was solved has no name left.
        self._found = {name: assumptions.expression(size) for name, size in found.items()}
        sizes += self._found.values()
        free = dict.fromkeys(size for size in sizes if is_symbol(size))
        self._names = {str(old): symbol(f"s{number}") for number, old in enumerate(free)}
        #: The new names.
        self.free = [str(new) for new in self._names.values()]
        self._known: dict[Any, Any] = {}
        self.types = self.of(tuple(types))
        self.examples = assumptions.examples | {
            str(new): assumptions.examples[old] for old, new in self._names.items()
        }
        self.graph = self.of(replace(recorded, nodes=_without_measures(recorded.nodes)))

    def of(self, recorded: T) -> T:
        """Return `recorded` with an expression in place of each of torch's symbols."""
        return map_sizes(recorded, self._expression)

    def derivative(self, recorded: Derivative) -> Derivative:
        def pruned(formulas: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(replace(each, nodes=_without_measures(each.nodes)) for each in formulas)

        steps = tuple(
            replace(
                step, formulas=pruned(step.formulas), differentiable=pruned(step.differentiable)
            )
            for step in recorded.steps
        )
        (forward,) = pruned([recorded.forward])
        return self.of(replace(recorded, forward=forward, steps=steps))

    def require_agreement(self, real: Graph, strict: bool) -> None:
        """Fail unless the graph at the example's sizes is `real`, or at least takes its path."""
        try:
            at_example = specialise(self.graph, self.examples)
            (require_same if strict else require_same_path)(real, at_example)
        except Unfit as error:
            raise SymbolicRunFailed(str(error)) from error

    def signature(self, whole: Graph | Derivative, usual: bool = False) -> Signature:
        """Return the inputs' types and all that `whole` assumes of their sizes.

        If `usual`, each size is also assumed to be at least 2, or to stay the 0 or 1 that it was.
        """
        nodes = _nodes_of(whole)
        made = self._assumptions.kept.values()
        kept = [replace(each, condition=self._condition(each.condition)) for each in made]
        kept += _bounds(nodes)
        if usual:
            kept += self._least_sizes(nodes)
        distinct: dict[Any, Assumption] = {}
        for assumption in kept:
            if not holds(assumption, self.examples):
                raise SymbolicRunFailed("it needs other sizes than it was given", assumption.source)
            if not always(assumption.condition):
                distinct.setdefault(assumption.condition, assumption)
        return Signature(self.types, tuple(distinct.values()))

    def _least_sizes(self, nodes: Sequence[Node]) -> Iterator[Assumption]:
        sizes: dict[Any, Any] = {size: None for type_ in self.types for size in type_.sizes}
        for node in nodes:
            for result in filter(None, node.results):
                sizes = dict.fromkeys(result.type.sizes, node.source) | sizes
        for size, source in sizes.items():
            if is_symbolic(size) and (is_symbol(size) or not _grows(size)):
                example = evaluate(size, self.examples)
                yield Assumption(
                    apply("ge" if example >= 2 else "eq", size, min(example, 2)), source
                )

    def _expression(self, thing: Any) -> Any:
        if type(thing) not in SYMBOLS:
            return thing
        key = thing.node
        if key not in self._known:
            try:
                self._known[key] = substitute(self._assumptions.expression(thing), self._names)
            except ValueError as error:
                raise SymbolicRunFailed(str(error)) from error
        return self._known[key]

    def _condition(self, condition: Any) -> Any:
        """Rename a condition's symbols, except in a tie of two sizes, which would be lost."""
        name, sides = parts(condition)
        is_tie = name == "eq" and all(is_symbol(side) for side in sides)
        if is_tie and self._found.keys().isdisjoint(symbols_of(condition)):
            return condition
        return substitute(substitute(condition, self._found), self._names)


def _grows(size: Any) -> bool:
    """Return whether `size` has only sums and products, and so is at least 2 if its symbols are."""
    if not is_symbolic(size):
        return size > 0
    name, operands = parts(size)
    return not name or (name in ("add", "mul", "pow") and all(map(_grows, operands)))


def _nodes_of(whole: Graph | Derivative) -> list[Node]:
    if isinstance(whole, Graph):
        return list(whole.nodes)
    blocks: list[Any] = [
        block for step in whole.steps for block in (*step.formulas, *step.recomputations)
    ]
    return [node for block in (whole.forward, *blocks) for node in block.nodes]


def _without_measures(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Drop the nodes that ask for a layout. They became assumptions, and the real call had none."""
    measured: set[Value | None] = set()
    kept = []
    for node in nodes:
        if node.op in MEASURES or not measured.isdisjoint(node.operands):
            measured.update(node.results)
        else:
            kept.append(node)
    return tuple(kept)


def _bounds(nodes: Sequence[Node]) -> Iterator[Assumption]:
    """Yield assumptions that keep `as_strided` inside its memory. Its rule makes none."""
    for node in nodes:
        if node.op is torch.ops.aten.as_strided.default and (view := node.result).base:
            spare = view.base.type.extent - view.offset - view.type.extent
            if view.type.dtype == view.base.type.dtype:
                yield Assumption(apply("ge", spare, 0), node.source)

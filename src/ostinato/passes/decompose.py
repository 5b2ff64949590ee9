"""Replaces each call that a rule covers by primitives, simplifying them as they are emitted."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ostinato._torch.ops import OpOverload
from ostinato._torch.schemas import functional_variant, out_names, structural
from ostinato.ir.graph import Graph, Node, Type, Value, leaves, substitute
from ostinato.ir.polynomial import Unknown
from ostinato.ir.prims import Prim
from ostinato.passes import halves
from ostinato.passes.calls import OnCopies
from ostinato.passes.expr import SITE, Decline, Expr, Site
from ostinato.passes.rewriting import rebuilt
from ostinato.passes.rules import GENERAL, HALVES, RANDOM, Rule, Table


def decompose(
    graph: Graph, tables: Sequence[Table] = (GENERAL, RANDOM), at_any_cost: bool = False
) -> Graph:
    """Apply a rule to each call that has one. Of several `tables`, the first with a rule wins."""
    return rebuilt(graph, _Expander(tables).expand, at_any_cost)


class _Treatment(NamedTuple):
    """The rule for an operator, and what its schema says of the arguments."""

    rule: Rule
    outs: frozenset[str]
    structural: tuple[int | str, ...]


class _Expander:
    """Applies the rules to the nodes of one graph."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables
        self._treatments: dict[tuple[int, bool, bool], _Treatment | None] = {}

    def expand(self, node: Node, renamed: dict[Value, Value]) -> bool:
        """Emit the decomposition of `node`, and return whether a rule covered it."""
        if type(node.op) is Prim:
            return False
        op = node.op.op if type(node.op) is OnCopies else node.op
        has_halves = halves.has_halves(node)
        key = id(op), op is node.op, has_halves
        if key not in self._treatments:
            is_general = not has_halves or halves.rounds_each_step(op)
            rule = _rule_for(node.op, self._tables if is_general else (HALVES,))
            self._treatments[key] = (
                _Treatment(rule, out_names(op), structural(op)) if rule else None
            )
        if treatment := self._treatments[key]:
            return _expand(treatment, node, renamed)
        return has_halves and self._expand_widened(op, node, renamed)

    def _expand_widened(self, op: Any, node: Node, renamed: dict[Value, Value]) -> bool:
        """Emit a call on 16-bit floats as the same call in float32, and round its results."""
        builder = SITE.get().builder
        try:
            wide = halves.in_float32(op, node, renamed)
        except (Decline, Unknown):
            return False
        found = {operand: operand for operand in wide.operands}
        if not self.expand(wide, found):
            if halves.name_of(op) not in halves.PLANNED:
                return False
            builder.repeat(wide, found)
        for old, new in zip(node.results, wide.results):
            if old and new:
                renamed[old] = builder.conform(found[new], old.type)
        return True


def rule_covering(node: Node, table: Table) -> tuple[Rule, frozenset[str]]:
    """Return the rule for a call and the names of its `out=` arguments, or else decline."""
    op = node.op.op if type(node.op) is OnCopies else node.op
    rule = _rule_for(node.op, [table])
    if not (rule and _is_ordinary(_Treatment(rule, out_names(op), structural(op)), node)):
        raise Decline
    return rule, out_names(op)


def _rule_for(op: Any, tables: Sequence[Table]) -> Rule | None:
    """Return the rule for `op`. An operator that writes may use its functional variant's."""
    inner = op.op if isinstance(op, OnCopies) else op
    if not isinstance(inner, OpOverload):
        return None
    for candidate in filter(None, (inner, None if inner is op else functional_variant(inner))):
        for table in tables:
            rule = table.get(candidate) or table.get(candidate.overloadpacket)
            if rule:
                return rule
    return None


def _expand(treatment: _Treatment, node: Node, renamed: dict[Value, Value]) -> bool:
    site, (rule, outs, _) = SITE.get(), treatment

    def wrap(operand: Value) -> Expr:
        if not (operand.type.is_native or (rule.takes_empty and operand.type.numel == 0)):
            raise Decline
        return Expr(renamed[operand])

    site.results = [result.type if result else None for result in node.results]
    if not (_are_native(site.results) and _is_ordinary(treatment, node)):
        return False
    try:
        kwargs = node.kwargs and {
            name: substitute(arg, wrap) for name, arg in node.kwargs.items() if name not in outs
        }
        found = rule.function(*substitute(node.args, wrap), **kwargs)
    except (Decline, Unknown):
        return False
    for index, result in enumerate(node.results):
        if result and result.type.numel == 0:
            renamed[result] = _empty(site, result.type)
        elif result:
            contents = found if isinstance(found, Expr) else found[index]
            renamed[result] = site.builder.conform(contents.value, result.type)
    return True


def _are_native(results: Sequence[Type | None]) -> bool:
    """Return whether primitives can give these results. Later ones may be empty placeholders."""
    is_first = True
    for type_ in filter(None, results):
        if (is_first or type_.numel != 0) and not (type_.is_native and type_.is_dense):
            return False
        is_first = False
    return True


def _is_ordinary(treatment: _Treatment, node: Node) -> bool:
    """Return whether the call is free of the options that no rule handles."""
    if not (node.kwargs or treatment.structural):
        return True
    if node.kwargs.get("pin_memory"):
        return False
    arguments = dict(enumerate(node.args)) | dict(node.kwargs)
    if Value in map(type, leaves([arguments.get(key) for key in treatment.structural])):
        return False
    # Rules take the result's dtype for the one to compute in, which that of an `out=` may not be.
    outs = [node.kwargs.get(name) for name in treatment.outs]
    if not outs or not isinstance(outs[0], Value) or outs[0].type.dtype == torch.bool:
        return True
    tensors = [x for x in leaves(node.args) if isinstance(x, Value) and not x.type.number]
    return not tensors or any(x.type.dtype == outs[0].type.dtype for x in tensors)


def _empty(site: Site, type_: Type) -> Value:
    options = {"dtype": type_.dtype, "device": type_.device}
    node = Node(torch.ops.aten.empty.memory_format, (type_.sizes,), (Value(type_),), options)
    return site.builder.call(node)[0] or node.result

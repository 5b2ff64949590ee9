"""Replaces each call that a rule covers by primitives, simplifying them as they are emitted."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ostinato._torch.ops import OpOverload
from ostinato._torch.schemas import functional_variant, out_names, structural
from ostinato.ir.graph import Graph, Node, Type, Value, leaves, substitute
from ostinato.ir.polynomial import Unknown
from ostinato.passes.calls import OnCopies
from ostinato.passes.expr import SITE, Decline, Expr, Site, require
from ostinato.passes.layout import is_native
from ostinato.passes.rewriting import rebuilt
from ostinato.passes.rules import GENERAL, RANDOM, Rule, Table


def decompose(
    graph: Graph, tables: Sequence[Table] = (GENERAL, RANDOM), at_any_cost: bool = False
) -> Graph:
    """Apply a rule to each call that has one. Of several `tables`, the first with a rule wins."""
    return rebuilt(graph, functools.partial(_expand, tables), at_any_cost)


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


def _expand(tables: Sequence[Table], node: Node, renamed: dict[Value, Value]) -> bool:
    """Emit the decomposition of `node`, and return whether a rule covered it."""
    site, rule = SITE.get(), _rule_for(node.op, tables)
    if rule is None:
        return False

    def wrap(operand: Value) -> Expr:
        require(is_native(operand.type) or (rule.takes_empty and operand.type.numel == 0))
        return Expr(renamed[operand])

    site.results = [result.type if result else None for result in node.results]
    op = node.op.op if isinstance(node.op, OnCopies) else node.op
    if not (_are_native(site.results) and _is_ordinary(op, node)):
        return False
    outs = out_names(op)
    try:
        kwargs = {k: substitute(arg, wrap) for k, arg in node.kwargs.items() if k not in outs}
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
    types = [type_ for type_ in results if type_]
    wanted = types[:1] + [type_ for type_ in types[1:] if type_.numel != 0]
    return all(is_native(type_) and type_.is_dense for type_ in wanted)


def _is_ordinary(op: OpOverload, node: Node) -> bool:
    """Return whether the call is free of the options that no rule handles."""
    if node.kwargs.get("pin_memory"):
        return False
    arguments = dict(enumerate(node.args)) | dict(node.kwargs)
    if any(isinstance(x, Value) for key in structural(op) for x in leaves(arguments.get(key))):
        return False
    # Rules take the result's dtype for the one to compute in, which that of an `out=` may not be.
    outs = [node.kwargs.get(name) for name in out_names(op)]
    if not outs or not isinstance(outs[0], Value) or outs[0].type.dtype == torch.bool:
        return True
    tensors = [x for x in leaves(node.args) if isinstance(x, Value) and not x.type.number]
    return not tensors or any(x.type.dtype == outs[0].type.dtype for x in tensors)


def _empty(site: Site, type_: Type) -> Value:
    options = {"dtype": type_.dtype, "device": type_.device}
    node = Node(torch.ops.aten.empty.memory_format, (type_.sizes,), (Value(type_),), options)
    return site.builder.call(node)[0] or node.result

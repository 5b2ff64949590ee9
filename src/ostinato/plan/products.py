"""Which calls become products of the project's own, and in what form."""

from collections.abc import Callable
from typing import Any

from ostinato.ir.graph import Node
from ostinato.plan.steps import Claim

_RULES: dict[Any, Callable[[Node], list[Claim] | None]] = {}


def claim(node: Node) -> list[Claim] | None:
    """The products that replace a call, or None if it stays a call."""
    rule = _RULES.get(node.op)
    return rule(node) if rule else None

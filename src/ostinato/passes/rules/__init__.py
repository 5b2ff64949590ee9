"""Decompositions of ATen operators into primitives, by topic. Importing one fills the tables."""

from ostinato.passes.rules import (  # noqa: F401
    activations,
    arithmetic,
    draws,
    indexing,
    losses,
    norms,
    pooling,
    products,
    reductions,
    shapes,
)
from ostinato.passes.rules.table import GENERAL, RANDOM, Rule, Table

__all__ = ["GENERAL", "RANDOM", "Rule", "Table"]

"""Decompositions of ATen operators into primitives, by topic. Importing one fills the tables."""

from ostinato.passes.rules import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    draws,
    geometry,
    halves,
    indexing,
    loss_scaling,
    losses,
    norms,
    pooling,
    products,
    quantised,
    recurrent,
    reductions,
    resampling,
    segments,
    shapes,
    special,
)
from ostinato.passes.rules.table import FORWARD_MODE, GENERAL, HALVES, RANDOM, Rule, Table

__all__ = ["FORWARD_MODE", "GENERAL", "HALVES", "RANDOM", "Rule", "Table"]

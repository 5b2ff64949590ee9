"""Turns a graph into kernels and buffers, for any device: fusion, layout and the arena."""

from ostinato.plan.planner import make_plan
from ostinato.plan.steps import Plan

__all__ = ["Plan", "make_plan"]

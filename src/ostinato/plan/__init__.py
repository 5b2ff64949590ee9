"""Graphs to kernels and buffers: fusion, layout and the arena, for no device in particular."""

from ostinato.plan.planner import make_plan
from ostinato.plan.steps import Plan

__all__ = ["Plan", "make_plan"]

"""Calls a plain forward and backward graph with none of AOTAutograd's wrappers in between.

Those handle writes, aliases, subclasses and changing sizes. For a small graph that has none of
these, they take several times as long as its replay.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ostinato._torch.compile import Boxed, PlainGraphs, untraced, without_history


def call_directly(
    graphs: PlainGraphs, compile_one: Callable[[fx.GraphModule], Boxed]
) -> Callable[..., Any]:
    """Return the function of Dynamo's arguments that runs these graphs."""
    run_forward, module, differentiable = graphs
    if module is None:
        return lambda *args: run_forward(list(args))
    count, compiled = len(differentiable), functools.cache(lambda: compile_one(module))
    wanted = [at for at in range(count) if differentiable[at]]
    others = [at for at in range(count) if not differentiable[at]]
    placeholders = module.graph.find_nodes(op="placeholder")
    strides = [
        node.meta["val"].stride() for node in placeholders[len(placeholders) - len(wanted) :]
    ]

    class CompiledFunction(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: Tensor) -> tuple[Tensor, ...]:
            found = run_forward(list(args))
            ctx.save_for_backward(*map(without_history, found[count:]))
            if others:
                ctx.mark_non_differentiable(*[found[at] for at in others])
            return tuple(found[:count])

        @staticmethod
        @untraced
        def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
            args = [
                *ctx.saved_tensors,
                *map(_laid_out, map(gradients.__getitem__, wanted), strides),
            ]
            if torch.is_grad_enabled():
                return _Once.apply(compiled(), torch.empty(0, requires_grad=True), *args)
            return tuple(compiled()(args))

    return lambda *args: CompiledFunction.apply(*args)


def _laid_out(gradient: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Return a gradient with the strides for which the backward's views were made."""
    if gradient.stride() == strides:
        return gradient
    return gradient.new_empty_strided(gradient.shape, strides).copy_(gradient)


class _Once(torch.autograd.Function):
    """A backward under `create_graph`. Its first tensor makes each of its results require grad."""

    @staticmethod
    def forward(ctx: Any, run: Boxed, _: Tensor, *args: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(run(list(args)))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise RuntimeError("a graph from torch.compile does not support double backward")

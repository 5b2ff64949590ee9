"""`torch.compile(model, backend="ostinato")`: compiles the graphs that AOTAutograd makes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ostinato._torch.compile import through_aot_autograd, traced_name
from ostinato.backend.direct import call_directly
from ostinato.backend.frontend import GraphFrontend
from ostinato.backend.lines import Lines
from ostinato.backend.recording import Around, Run, unrecordable
from ostinato.record.philox import Functional
from ostinato.record.sources import user_line
from ostinato.replay import policy
from ostinato.replay.cache import Cache
from ostinato.replay.philox import Stream, stream_for

__all__ = ["compile_fx"]


def compile_fx(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile a graph from Dynamo. `torch.compile` finds this under the name "ostinato"."""
    options = options or {}
    if mode is not None:
        raise ValueError(f"the ostinato backend has no modes, so leave out mode={mode!r}")
    if unknown := [name for name in options if name != "rng"]:
        raise ValueError(f"the ostinato backend has no option {unknown[0]!r}, only 'rng'")
    stream = stream_for(options.get("rng"))
    compile_one = functools.partial(_compile, stream=stream, name=traced_name())
    whole, plain = through_aot_autograd(module, examples, compile_one)
    return call_directly(plain, compile_one) if plain else whole


def _compile(
    module: fx.GraphModule, stream: Stream | None, name: str
) -> Callable[[list[Any]], Any]:
    seeded = torch.Tag.nondeterministic_seeded
    draws = any(seeded in getattr(node.target, "tags", ()) for node in module.graph.nodes)
    if stream is None or not draws:
        return _cached(module, lambda run, args: run(*args), name)
    graph = _cached(module, _drawing_from_philox, name)

    def call(seed: Tensor, offset: Tensor, args: list[Any]) -> tuple[list[Any], Tensor]:
        *results, offset = graph([seed, offset, *args])
        return results, offset

    return functools.partial(stream.run, call)


def _cached(module: fx.GraphModule, around: Around, name: str) -> Callable[[list[Any]], Any]:
    """Return a function that replays the graph where it can, and otherwise runs the module."""
    cache = Cache(
        GraphFrontend(module, around), policy.BACKEND, name, Lines(module).first or user_line()
    )
    if refusal := unrecordable(module):
        cache.give_up(refusal)
    return cache.dispatcher()


def _drawing_from_philox(run: Run, args: Sequence[Any]) -> list[Any]:
    """Run a graph with a seed and an offset before its arguments, and the new offset last."""
    results, offset = Functional(run)(*args)
    return [*results, offset]

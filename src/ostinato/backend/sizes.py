"""Gives symbolic sizes to a graph that Dynamo has made dynamic.

Such a graph takes and gives sizes as integers, whereas the symbols of the IR are sizes of tensors.
So each of those integers travels as the length of a carrier, a tensor with one element of memory.
"""

import functools
import logging
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from ostinato._torch.tensor_abi import plainly
from ostinato.backend.recording import Around, RecordedGraph, Run, record
from ostinato.diagnostics import Refusal, Unsupported
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.graph import Value
from ostinato.record.known_graph import KnownGraph


@dataclass(frozen=True, slots=True)
class Dynamic:
    """The dynamic dimensions of each argument, and the positions of the results that are sizes."""

    dims: tuple[tuple[int, ...], ...]
    results: frozenset[int]

    def is_usual(self, args: Sequence[Any]) -> bool:
        """Return whether each dynamic size is at least 2. Torch takes other paths at 0 and 1."""
        pairs = zip(args, self.dims)
        return all((x if type(x) is int else x.shape[d]) > 1 for x, dims in pairs for d in dims)


def dynamic_of(module: fx.GraphModule, args: Sequence[Any]) -> Dynamic | None:
    """Return what is dynamic, if only sizes are. The module's own arguments end `args`."""
    given = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    (returned,) = module.graph.output_node().args
    made = [x.meta.get("val") if isinstance(x, fx.Node) else x for x in returned]  # type: ignore[union-attr]
    if any(isinstance(x, torch.SymFloat | torch.SymBool) for x in (*given, *made)):
        return None
    if any(isinstance(x, Tensor) and not x.is_cpu for x in (*given, *made)):
        return None
    shapes = [x.shape if isinstance(x, Tensor) else [x] for x in given]
    dims = [tuple(d for d, size in enumerate(shape) if _is_size(size)) for shape in shapes]
    dims = [()] * (len(args) - len(dims)) + dims
    if not any(dims) or any(some and type(x) is int and x < 0 for some, x in zip(dims, args)):
        return None
    return Dynamic(tuple(dims), frozenset(at for at, x in enumerate(made) if _is_size(x)))


def _is_size(thing: Any) -> bool:
    return isinstance(thing, torch.SymInt)


@functools.lru_cache(maxsize=4096)
def carrier(size: int) -> Tensor:
    with plainly():
        return _carrying(size)


def _carrying(size: int) -> Tensor:
    return torch.zeros((), dtype=torch.bool, device="cpu").expand(size)


def record_symbolic(
    module: fx.GraphModule, around: Around, args: Sequence[Any], dynamic: Dynamic
) -> tuple[Sequence[Any], RecordedGraph | Refusal]:
    """Do as `record` does, but give the graph symbolic sizes if that can be done."""
    carried = frozenset(at for at, x in enumerate(args) if dynamic.dims[at] and type(x) is int)

    def with_carriers(run: Run, given: Sequence[Any]) -> list[Any]:
        results = around(run, [x.shape[0] if at in carried else x for at, x in enumerate(given)])
        return [_carrying(x) if at in dynamic.results else x for at, x in enumerate(results)]

    given = [carrier(x) if at in carried else x for at, x in enumerate(args)]
    returned, real = record(module, with_carriers, given)
    results = [len(x) if at in dynamic.results else x for at, x in enumerate(returned)]
    if isinstance(real, Refusal):
        return results, real
    real = replace(real, carried_in=carried, carried_out=dynamic.results)
    places = [at for at, value in enumerate(real.arguments) if value]

    # A symbolic run saves all that it can reach, which must not be the module's fake tensors.
    weak_module: Any = weakref.ref(module)

    def on_tensors(*tensors: Tensor) -> list[Any]:
        by_place = dict(zip(places, tensors))
        return with_carriers(
            weak_module().forward, [by_place.get(at, x) for at, x in enumerate(given)]
        )

    try:
        tensors = [given[at].detach() for at in places]
        return results, _generalised(real, on_tensors, tensors, [dynamic.dims[at] for at in places])
    except Exception as error:  # The call has happened, and its own recording is good.
        reraise_interrupt(error)
        logging.getLogger("ostinato").debug("a graph keeps its sizes", exc_info=True)
        return results, real


def _generalised(
    real: RecordedGraph, fn: Any, tensors: list[Tensor], dims: list[tuple[int, ...]]
) -> RecordedGraph:
    from ostinato.record.sizes.generalise import generalise  # which takes a while to import

    if real.offsets:
        raise Unsupported("it depends on where an input lies in its storage")
    every = replace(real.graph, outputs=tuple(x for x in real.results if type(x) is Value))
    symbolic = generalise(every, [*tensors, *real.constants.values()], fn, dims, real.answers)
    if not (sizer := KnownGraph(symbolic).sizer):
        return real
    # This raises if a dimension of size 1 has another stride than the symbolic graph gives it.
    sizer.check(*tensors, *real.constants.values())
    inputs, outputs = dict(zip(every.inputs, symbolic.inputs)), iter(symbolic.outputs)
    results = tuple(next(outputs) if type(x) is Value else x for x in real.results)
    made = dict.fromkeys(value for value in symbolic.outputs if value not in inputs.values())
    return replace(
        real,
        graph=replace(symbolic, outputs=tuple(made)),
        arguments=tuple(value and inputs[value] for value in real.arguments),
        constants={inputs[value]: tensor for value, tensor in real.constants.items()},
        results=results,
    )

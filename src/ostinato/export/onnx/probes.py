"""Made-up inputs on which to compare a model with its trace: other sizes and awkward values."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ostinato.export.onnx.preparation import bind_shapes
from ostinato.export.traced_graph import TracedGraph
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.expressions import UNDEFINED, fold
from ostinato.ir.graph import Graph, Type
from ostinato.ir.sizes import evaluate, is_dense, is_symbol, symbols_of
from ostinato.ir.specialise import Unfit

Sizes = dict[str, int]

#: The kinds of values. Each later one is valid for programs that reject an earlier one.
KINDS = ("signed", "tied", "positive", "zero")
#: Integers that a float32 cannot hold.
LARGE = "large"

# How far from the example to look for sizes that the assumptions allow.
_REACH = 64
# How many symbols are each tried alone at 0 and 1.
_SYMBOLS = 4


def example_sizes(traced: TracedGraph) -> Sizes:
    """Return the example's value for each symbol that is a size of an input."""
    found = bind_shapes(traced.graph, traced.example)
    sizes = (size for value in traced.graph.inputs for size in value.type.sizes)
    return {str(size): found[str(size)] for size in sizes if is_symbol(size)}


def other_sizes(traced: TracedGraph) -> list[Sizes]:
    """Return sizes that the trace accepts: larger and smaller, odd and even, then 1 and 0."""
    graph, example = traced.graph, example_sizes(traced)
    found = [
        _moved(graph, example, {n: range(s + step, s + _REACH) for n, s in example.items()})
        for step in (1, 2, 5)
    ]
    found.append(_moved(graph, example, {n: range(s // 2 + 1, s) for n, s in example.items()}))
    found.append(_moved(graph, example, {n: range(1, s) for n, s in example.items()}))
    near = {
        n: [x for x in _limits(graph, n) if s + 5 < x < 2 * s + _REACH] for n, s in example.items()
    }
    found += [_moved(graph, example, {name: near[name]}) for name in list(example)[:_SYMBOLS]]
    if all(sizes == example for sizes in found):  # They may be able to change only together.
        found.append({name: 2 * size for name, size in example.items()})
    for size, name in itertools.product((1, 0), list(example)[:_SYMBOLS]):
        found.append(found[3] | {name: size})
    distinct = {tuple(sizes.values()): sizes for sizes in found if sizes != example}
    return [sizes for sizes in distinct.values() if _fits(graph, sizes)]


def unfit_sizes(traced: TracedGraph) -> list[Sizes]:
    """Return for each symbol the nearest size that breaks an assumption, if one is near."""
    graph, example = traced.graph, example_sizes(traced)
    found: list[Sizes] = []
    for name in list(example)[:_SYMBOLS] if graph.assumptions else ():
        size = example[name]
        near = sorted(range(max(size - 8, 1), size + 9), key=lambda other: abs(other - size))
        options = (example | {name: other} for other in near)
        found += itertools.islice(
            (s for s in options if _shapes(graph, s) and not _fits(graph, s)), 1
        )
    return found


def _limits(graph: Graph, symbol: str) -> list[int]:
    """Return the sizes just past the constants in expressions over `symbol`, where one may bend."""
    found: set[int] = set()

    def note(name: str, kind: type, *operands: object) -> None:
        found.update(abs(operand) + 1 for operand in operands if type(operand) is int)

    sizes = {s for node in graph.nodes for v in node.results if v for s in v.type.sizes}
    for size in (size for size in sizes if symbol in symbols_of(size)):
        fold(size, lambda _: None, note)
    return sorted(found)


def _moved(graph: Graph, start: Sizes, choices: Mapping[str, Sequence[int]]) -> Sizes:
    """Give each symbol in turn its first choice that the assumptions allow."""
    sizes = start
    for name, wanted in choices.items():
        options = (sizes | {name: size} for size in wanted[:_REACH])
        sizes = next((option for option in options if _fits(graph, option)), sizes)
    return sizes


def _shapes(graph: Graph, sizes: Sizes) -> list[list[int]] | None:
    """Return the sizes of each input, or None if no tensors can have them."""
    try:
        shapes = [[evaluate(size, sizes) for size in value.type.sizes] for value in graph.inputs]
    except UNDEFINED as error:
        reraise_interrupt(error)
        return None
    return None if any(size < 0 for shape in shapes for size in shape) else shapes


def _fits(graph: Graph, sizes: Sizes) -> bool:
    if (shapes := _shapes(graph, sizes)) is None:
        return False
    try:
        bind_shapes(graph, shapes)
    except Unfit:
        return False
    return True


def made_up(type_: Type, sizes: Sizes, kind: str, generator: torch.Generator) -> Tensor:
    """Return a random input of this type and these sizes, with values of one of the kinds."""
    shape, dtype = [evaluate(size, sizes) for size in type_.sizes], type_.dtype

    def integers(low: int, high: int) -> Tensor:
        return torch.randint(low, high, shape, generator=generator, device="cpu")

    if dtype.is_floating_point or dtype.is_complex:
        wide = torch.complex128 if dtype.is_complex else torch.float64
        draw = torch.rand if kind in ("positive", "zero") else torch.randn
        found = draw(shape, generator=generator, dtype=wide, device="cpu")
        found = integers(-4, 5) / 2 if kind == "tied" else found
    elif kind == "zero":
        found = integers(0, 1)
    elif kind == "positive":
        found = integers(1, 2)
    elif kind == "tied" or dtype == torch.bool:
        found = integers(0, 2)
    else:
        limit = min(torch.iinfo(dtype).max, 2**40) if kind == LARGE else 9
        found = integers(-limit if dtype.is_signed else 0, limit)
        found = found + (found == 0)  # It may be a divisor.
    return laid_out(found.to(dtype), type_, sizes).to(type_.device)


def laid_out(tensor: Tensor, type_: Type, sizes: Sizes) -> Tensor:
    """Copy `tensor` to the strides that the trace assumes. A model's inputs have no strides."""
    shape, strides = tuple(tensor.shape), tuple(evaluate(step, sizes) for step in type_.strides)
    memory = tensor.new_zeros(Type(tensor.dtype, shape, strides).extent)
    found = memory.as_strided(shape, strides)
    if is_dense(shape, strides):
        return found.copy_(tensor)
    memory[torch.arange(len(memory), device=tensor.device).as_strided(shape, strides)] = tensor
    return found


def kinds_from(start: int) -> Iterator[str]:
    """Return every kind of values, beginning with the first or the second as `start` alternates."""
    return itertools.chain(KINDS[start % 2 :], KINDS[: start % 2])

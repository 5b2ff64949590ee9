"""Takes a graph with symbolic sizes through the passes and the planner, in polynomials."""

import functools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from ostinato.cpu.kernels import NoKernel
from ostinato.cpu.symbolic.images import can_generate
from ostinato.cuda.devices import holds_cuda
from ostinato.ir.expressions import Bindings
from ostinato.ir.graph import Graph, Node, Type, Value
from ostinato.ir.polynomial import Domain, Unknown
from ostinato.ir.sizes import Assumption, symbols_of
from ostinato.ir.specialise import holds
from ostinato.ir.to_polynomials import to_polynomials
from ostinato.passes import optimise
from ostinato.passes.opaque import Opaque
from ostinato.plan import make_plan, products, slots
from ostinato.plan.steps import Call, Claim, Plan
from ostinato.runtime.draws import with_exact_draws
from ostinato.runtime.plans.cache import Lookup
from ostinato.runtime.plans.symbolic import SymbolicPlan

_SAMPLES, _TRIES = 5, 60
# Kernels are tuned as if each symbol were at least this.
_TYPICAL = 64
# How many numbers that depend on sizes the kernels may compute with.
_NUMBERS = 512
# How many plans of one graph the cache keeps, each for its own range of sizes.
_CACHED_RANGES = 16


def compile_for_range(
    source: Any,
    build: Callable[[Any], Graph],
    assumptions: Sequence[Assumption],
    bindings: Bindings,
) -> SymbolicPlan:
    """Compile for these sizes and most others. Raises `Unknown` if a pass needs a size."""
    domain = Domain(list(_samples(assumptions, bindings)))
    try:
        return _found_or_compiled(build(to_polynomials(source, domain)), domain, bindings)
    finally:
        domain.thread = None


def _found_or_compiled(graph: Graph, domain: Domain, bindings: Bindings) -> SymbolicPlan:
    """Use a cached plan if these sizes lie inside its domain, whichever sizes it was made at."""
    domain.require(*(domain.symbol(name) - 2 for name in domain.names))
    results = [result for node in graph.nodes for result in node.results if result]
    domain.require(*(size - 1 for value in (*graph.inputs, *results) for size in value.type.sizes))
    if holds_cuda(graph) or not domain.at(bindings).is_inside:
        raise Unknown
    lookup = Lookup(graph, __name__, domain)
    for place in range(_CACHED_RANGES):
        if not (found := lookup.find(place)):
            break
        if found[0].at(bindings).is_inside:
            return _loaded(*found)
    compiled = _compiled(graph, domain)
    lookup.store((domain, compiled.tables, compiled.plan), place)
    return compiled


def _loaded(domain: Domain, tables: Sequence[torch.dtype], plan: Plan) -> SymbolicPlan:
    try:
        loaded = SymbolicPlan(plan, domain, tables)
    finally:
        domain.thread = None
    loaded.was_cached = True
    return loaded


def _compiled(graph: Graph, domain: Domain) -> SymbolicPlan:
    for dtype in (torch.int64, torch.float64):
        domain.tables[dtype] = Value(Type.contiguous(dtype, (_NUMBERS,)))
        domain.numbers[dtype] = []
    given = graph.inputs
    graph = with_exact_draws(
        optimise(replace(graph, inputs=(*given, *domain.tables.values()), assumptions=()))
    )
    tables = [dtype for dtype, numbers in domain.numbers.items() if numbers]
    graph = replace(graph, inputs=(*given, *(domain.tables[dtype] for dtype in tables)))
    try:
        return SymbolicPlan(_plan(graph, domain, can_generate), domain, tables)
    except NoKernel:
        return SymbolicPlan(_plan(graph, domain, lambda _: False), domain, tables)


def _samples(assumptions: Sequence[Assumption], bindings: Bindings) -> Iterator[Bindings]:
    """Yield these sizes, then others that the graph is valid for, then the typical ones."""
    relevant = [each for each in assumptions if symbols_of(each.condition) <= bindings.keys()]
    chance, sample = random.Random(0), dict(bindings)
    yield bindings
    for _ in range(_SAMPLES):
        for name, size in bindings.items():
            for _ in range(_TRIES):
                far, near = chance.randrange(2 * size + _TYPICAL), size + chance.randrange(-8, 9)
                other = chance.choice([far, far, near, size * chance.randrange(2, 5)])
                tried = sample | {name: other}
                if 2 <= other != sample[name] and all(holds(each, tried) for each in relevant):
                    sample = tried
                    break
        yield sample
    # As powers of two, they are the same for a process that meets other sizes first.
    yield {name: 2 ** round(math.log2(max(size, _TYPICAL))) for name, size in bindings.items()}


def _plan(graph: Graph, domain: Domain, allows: Callable[[Any], bool]) -> Plan:
    def suits(node: Node) -> bool:
        assumptions = dict(domain.assumptions)
        try:
            claimed = products.claim(node) or ()
            return all(allows(part.form) for part in claimed if isinstance(part, Claim))
        except Unknown:
            return False
        finally:
            domain.assumptions = assumptions

    nodes = (n if suits(n) else replace(n, op=Opaque(n.op)) for n in graph.nodes)
    plan = make_plan(replace(graph, nodes=tuple(nodes)), functools.partial(slots.pack, domain))
    steps = (
        replace(step, node=replace(step.node, op=step.node.op.op))
        if isinstance(step, Call) and isinstance(step.node.op, Opaque)
        else step
        for step in plan.steps
    )
    return replace(plan, steps=tuple(steps))

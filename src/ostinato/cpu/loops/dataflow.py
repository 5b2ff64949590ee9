"""Finds the loops that each line of a kernel varies with, and the passes that reductions need."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

from ostinato.ir.prims import PRIMS, Kind
from ostinato.plan.pending import weight_of
from ostinato.plan.steps import Access, Kernel, Op

STORES = ("store", "accumulate")
REDUCTIONS = frozenset(name for name, prim in PRIMS.items() if prim.kind is Kind.REDUCTION)
# A later pass reads back what weighs more than this, and computes the rest again.
RECOMPUTED_WEIGHT = 8


@dataclass(frozen=True, slots=True)
class Pass:
    """One run through the reduced loops. It feeds `reductions` and carries out `effects`."""

    reductions: tuple[int, ...]
    effects: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Dataflow:
    """A kernel's passes. A line varies with the loops `dims[line]`; effects in `last` run last."""

    kernel: Kernel
    dims: tuple[frozenset[int], ...]
    passes: tuple[Pass, ...]
    last: tuple[int, ...]

    def needed_by(self, roots: Iterable[int], known: Iterable[int] = ()) -> list[int]:
        """Return, in order, `roots` and the lines that they need, stopping at `known` ones."""
        stop, found = set(known), set()
        pending = list(roots)
        while pending:
            line = pending.pop()
            if line not in found and line not in stop:
                found.add(line)
                pending += self.kernel.ops[line].args
        return sorted(found)

    def counts_up(self, line: int, dim: int | None) -> bool:
        """Return whether a line is an index that grows by one at each step of loop `dim`."""
        op = self.kernel.ops[line]
        return dim is not None and op.name == "index" and op.detail[1][dim] == 1

    def visits(self) -> list[int]:
        """Return how many passes compute each line, if the lines worth keeping are kept."""
        reduced, kept = set(self.kernel.reduced), set(self.worth_keeping())
        known = {line for line, dims in enumerate(self.dims) if not dims & reduced}
        found = [0] * len(self.dims)
        for each in self.passes:
            operands = [arg for line in each.reductions for arg in self.kernel.ops[line].args]
            for line in self.needed_by([*operands, *each.effects], known):
                found[line] += 1
            known.update(line for line in kept if found[line])
        return [count or 1 for count in found]

    def longest_chain(self, dim: int) -> int:
        """Return the weight of the longest chain of dependent lines in one step of loop `dim`."""
        depths: list[int] = []
        for op, dims in zip(self.kernel.ops, self.dims):
            before = max((depths[arg] for arg in op.args), default=0)
            depths.append(before + weight_of(op.name) if dim in dims else 0)
        return max(depths)

    def worth_keeping(self) -> list[int]:
        """Return the costly lines that one pass computes and a later one needs."""
        ops, reduced = self.kernel.ops, set(self.kernel.reduced)
        inner = {line for line, dims in enumerate(self.dims) if dims & reduced}
        outer = set(range(len(ops))) - inner
        computed: set[int] = set()
        kept: list[int] = []
        for each in self.passes:
            pending, visited = [*each.reductions, *each.effects], set()
            while pending:
                line = pending.pop()
                if line in visited or line in kept:
                    continue
                visited.add(line)
                if line in computed and self._weight(line, outer) > RECOMPUTED_WEIGHT:
                    kept.append(line)
                else:
                    pending += [arg for arg in ops[line].args if arg in inner]
            computed |= visited & inner
        return kept

    def _weight(self, line: int, known: set[int]) -> int:
        return sum(weight_of(self.kernel.ops[each].name) for each in self.needed_by([line], known))


def strides_of(op: Op) -> tuple[int, ...]:
    if isinstance(op.detail, Access):
        return op.detail.strides
    return op.detail[1] if op.name == "index" else ()


@functools.lru_cache(maxsize=64)
def analyse(kernel: Kernel) -> Dataflow:
    every, reduced = frozenset(range(len(kernel.sizes))), frozenset(kernel.reduced)
    dims: list[frozenset[int]] = []
    ready: list[int] = []  # how many passes come before the line has a value
    work: dict[int, tuple[list[int], list[int]]] = {}
    last: list[int] = []
    for line, op in enumerate(kernel.ops):
        own = frozenset(dim for dim, stride in enumerate(strides_of(op)) if stride)
        dims.append(every if op.name == "product" else own.union(*(dims[arg] for arg in op.args)))
        ready.append(max((ready[arg] for arg in op.args), default=0))
        if op.name in REDUCTIONS:
            work.setdefault(ready[line], ([], []))[0].append(line)
            dims[line] = every - reduced
            ready[line] += 1
        elif op.name in (*STORES, "check") or (op.name == "load" and op.args):
            inner = dims[line] & reduced
            (work.setdefault(ready[line], ([], []))[1] if inner else last).append(line)
    passes = (Pass(tuple(work[n][0]), tuple(work[n][1])) for n in sorted(work))
    return Dataflow(kernel, tuple(dims), tuple(passes), tuple(last))

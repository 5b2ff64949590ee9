"""Keeps plans in the process and on disk, by their graph and all else that they depend on.

Both places hold bytes, with none of the graph's tensors or source lines in them. A plan's kernels
are kept by keys of their own, in `cpu.linker`.
"""

import collections
import contextlib
import functools
import logging
import zlib
from collections.abc import Callable
from typing import Any

import torch

from ostinato import config
from ostinato._torch import ambient
from ostinato.cpu import cache as disk
from ostinato.cpu import target
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.graph import Graph
from ostinato.ir.polynomial import Domain
from ostinato.locks import new_lock
from ostinato.plan.steps import Plan
from ostinato.runtime.draws import has_exact_draws
from ostinato.runtime.plans import storage
from ostinato.runtime.plans.keys import GraphKey, Nameless

#: The most bytes of plans that the process keeps. The least recently used go first.
LIMIT_BYTES = 16 << 20

_log = logging.getLogger("ostinato")
_lock = new_lock()
_kept: collections.OrderedDict[str, bytes] = collections.OrderedDict()


class Lookup:
    """The cache's places for the plans that some `method` makes of one graph.

    The method reads nothing but the graph, its `domain` and `_settings`. What it stores is a plan,
    or a tuple with a plan at its end. A graph that cannot be named has no places.
    """

    def __init__(self, graph: Graph, method: str, domain: Domain | None = None) -> None:
        self._key: GraphKey | None = None
        with contextlib.suppress(Nameless):
            self._key = GraphKey(graph, domain)
            self._name = f"plan {self._key.digest} by {method} with {_settings()}"

    def find(self, place: int = 0) -> Any:
        """Return what was stored, with the graph's own objects in it, or None."""
        if self._key is None:
            return None
        name = f"{self._name} at {place}"
        stored = _kept.get(name) or disk.read(name)
        if stored is None:
            return None
        try:
            found = storage.load(zlib.decompress(stored), self._key.borrowed)
            is_usable = has_exact_draws(found[-1] if type(found) is tuple else found)
        except Exception as error:
            reraise_interrupt(error)
            _log.debug("a cached plan cannot be read", exc_info=True)
            return None
        _keep(name, stored)
        return found if is_usable else None

    def store(self, made: Plan | tuple[Any, ...], place: int = 0) -> None:
        if self._key is None:
            return
        try:
            stored = zlib.compress(storage.dump(made, self._key.positions), 1)
        except (Nameless, RecursionError):
            return
        _keep(name := f"{self._name} at {place}", stored)
        disk.write(name, stored)


def planned(graph: Graph, make: Callable[[Graph], Plan]) -> tuple[Plan, bool]:
    """Return `make(graph)` for a graph of fixed sizes, and whether it was found in the cache."""
    lookup = Lookup(graph, f"{make.__module__}.{make.__qualname__}")
    if found := lookup.find():
        return found, True
    lookup.store(plan := make(graph))
    return plan, False


def _settings() -> tuple[Any, ...]:
    """Return what a plan depends on besides its graph, the package and the versions around it."""
    read = (*ambient.NUMERIC, ambient.default_dtype, torch.get_num_threads, config.checks_itself)
    return target.current().fingerprint, _torch_build(), *(probe() for probe in read)


@functools.cache
def _torch_build() -> tuple[Any, ...]:
    """Return what decides the bits of the constants that torch folds for the passes."""
    return torch.version.git_version, torch.backends.cpu.get_cpu_capability()


def _keep(name: str, stored: bytes) -> None:
    with _lock:
        is_new = name not in _kept
        _kept[name] = stored
        _kept.move_to_end(name)
        excess = sum(map(len, (*_kept, *_kept.values()))) - LIMIT_BYTES if is_new else 0
        while excess > 0:
            excess -= sum(map(len, _kept.popitem(last=False)))

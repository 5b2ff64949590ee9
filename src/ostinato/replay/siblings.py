"""What wrappers of the same code share, so that a sweep records only its first trials.

An entry's guards test the wrapped function as they test an argument: its code, globals, defaults
and cells, or a module's class and attributes. So an entry is right for any wrapper whose calls pass
its guards, and a family's key only says where to look.
"""

import collections
import functools
import inspect
import operator
import types
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ostinato import config
from ostinato.ir import recipe as r
from ostinato.locks import new_lock
from ostinato.record.scalars.changing import ChangingNumbers
from ostinato.replay.entry import Entry
from ostinato.replay.retention import retains_objects
from ostinato.runtime.guards.guarded_call import MISS

#: The most families, the most entries in one, and the most nodes and guards in all their entries.
MAX_FAMILIES, MAX_ENTRIES, MAX_SIZE = 32, 8, 100_000
_MAX_FLOATS = 4096
# A function settles within this many calls, unless something else is going on.
_MAX_WAIT = 4


@dataclass(frozen=True, eq=False)
class _Shared:
    """An entry, and what another wrapper needs to adopt it."""

    entry: Entry
    #: The function that it was recorded for, and whether its guards would take another.
    callee: weakref.ref[Any]
    takes_others: bool
    #: How many calls in a row were recorded before it was compiled.
    waited: int

    @property
    def size(self) -> int:
        return len(self.entry.recording.graph.nodes) + len(self.entry.recording.recipe.before)


@dataclass
class _Family:
    """What the wrappers of one function's code, or of one class, have learnt."""

    shared: tuple[_Shared, ...] = ()
    floats: ChangingNumbers = field(default_factory=lambda: ChangingNumbers(_MAX_FLOATS))
    #: Whether the last wrapper to start came to replay with no recording of its own.
    is_settled: bool = False


_families: collections.OrderedDict[Hashable, _Family] = collections.OrderedDict()
_lock = new_lock()


class Recognition(NamedTuple):
    """What the entries of other wrappers say of a call."""

    #: The entries to try. Each has passed its guards, but may exit, being for another branch.
    due: list[Entry]
    #: Whether, if none of them takes the call, it can still do without a recording.
    is_familiar: bool


class Siblings:
    """One wrapper's view of its family: it offers its entries, and adopts those of the others.

    A call that passes the guards of another's entry is *recognised*: it runs eagerly, in place of
    being recorded. The entry is adopted after as many calls as a compile would have waited for, so
    a trial that is run again replays the same calls, and rounds as it did before.
    """

    def __init__(self, callee: Callable[..., Any], strict: bool, in_background: bool) -> None:
        """`callee` must take weak references. If `strict`, no call is recognised by a guess.

        Wrappers that compile `in_background` are a family apart, as their replays depend on timing.
        """
        self._strict = strict
        self._callee, self._name = weakref.ref(callee), (_name_of(callee), in_background)
        self._sightings: weakref.WeakKeyDictionary[_Shared, int] = weakref.WeakKeyDictionary()
        self._held: weakref.WeakSet[_Shared] = weakref.WeakSet()
        self._due: dict[Entry, _Shared] = {}
        self._sizes: set[Hashable] = set()
        self._has_started = self._has_recorded = False

    @functools.cached_property
    def family(self) -> _Family:
        key = self._name, torch.get_num_threads(), *config.variables().items()
        with _lock:
            family = _families[key] = _families.pop(key, _Family())
            while len(_families) > MAX_FAMILIES:
                _families.popitem(last=False)
        return family

    def offer(self, entry: Entry, waited: int) -> None:
        """Share a new entry, unless that would keep alive what its wrapper's death should free."""
        recording, family = entry.recording, self.family
        takes_others = _has_place_for(recording.recipe, self._callee)
        shared = _Shared(entry, self._callee, takes_others, min(waited, _MAX_WAIT))
        if not entry.can_be_shared or shared.size > MAX_SIZE:
            return
        if retains_objects(recording, self._callee() if takes_others else None):
            return
        self._held.add(shared)
        with _lock:
            family.shared = (*family.shared, shared)[-MAX_ENTRIES:]
            size = sum(each.size for other in _families.values() for each in other.shared)
            for other in _families.values():  # The first was started longest ago.
                while size > MAX_SIZE and other.shared:
                    size, other.shared = size - other.shared[0].size, other.shared[1:]

    def recognise(self, args: tuple[Any, ...], kwargs: dict[str, Any], waited: int) -> Recognition:
        """Look for a call among the others' entries, after `waited` calls that led to no entry."""
        is_first, self._has_started, family = not self._has_started, True, self.family
        if len(self._sizes) < 2:
            self._sizes.add(_sizes_of(args, kwargs))
        fitting = [each for each in family.shared if self._fits(each, args, kwargs)]
        if is_first:  # It often sets things up, so that no entry fits, and it is only watched.
            is_likely = family.is_settled and family.shared and not self._strict
            return Recognition([], bool(fitting or is_likely))
        due = [each for each in fitting if self._is_due(each, waited)]
        for each in fitting:
            self._sightings[each] = self._sightings.get(each, 0) + 1
        if not (fitting or self._held):
            self._has_recorded, family.is_settled = True, False
        self._due = {each.entry.with_constant(each.callee, self._callee): each for each in due}
        return Recognition([*self._due], len(fitting) > len(due))

    def adopt(self, entry: Entry) -> None:
        """Note that the wrapper keeps an entry that was due, since that has replayed a call."""
        if shared := self._due.get(entry):
            self.family.is_settled |= not self._has_recorded
            self._held.add(shared)

    def _fits(self, shared: _Shared, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if shared in self._held or shared.entry.refusal:
            return False
        if not (shared.takes_others or shared.callee is self._callee):
            return False
        if shared.entry.recording.sizer and len(self._sizes) < 2:  # Fixed sizes run faster.
            return False
        guards = shared.entry.guarded.with_constant(shared.callee, self._callee, only_guards=True)
        return guards(args, kwargs) is not MISS

    def _is_due(self, shared: _Shared, waited: int) -> bool:
        needed = 1 if shared.entry.recording.sizer else 2
        return self._sightings.get(shared, 0) >= needed and waited >= shared.waited


def forget() -> None:
    """Forget all that wrappers have shared. Each keeps the entries that it has."""
    with _lock:
        _families.clear()


def _sizes_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """Return the sizes of the tensors among the arguments, and in any that is a batch of them."""
    given = [*args, *kwargs.values()]
    for batch in [each for each in given if type(each) in (dict, list, tuple)]:
        given += batch.values() if type(batch) is dict else batch
    return tuple(x.shape for x in given if type(x) is torch.Tensor and not x.is_nested)


def _has_place_for(recipe: r.Recipe, callee: weakref.ref[Any]) -> bool:
    """Return whether the guards load the function through this reference, and then test it."""
    known = (step for step in recipe.before if type(step) is r.Known)
    slot = next((step.out for step in known if step.value is callee), None)
    loads = (step for step in recipe.before if type(step) is r.Apply)
    return any(step.function is operator.call and step.args == (slot,) for step in loads)


def _name_of(callee: Any) -> Hashable:
    """Return a key for the code that a callable runs, which holds none of the program's objects."""
    names = []
    for _ in range(8):  # through decorators, methods and partials
        kind = type(callee)
        if kind is types.FunctionType:
            code = callee.__code__
            names.append((code.co_filename, code.co_firstlineno, code.co_qualname))
        else:
            names.append((kind.__module__, 0, kind.__qualname__))
        if kind is types.MethodType or kind is functools.partial:
            callee = callee.__func__ if kind is types.MethodType else callee.func
        elif (callee := inspect.getattr_static(callee, "__wrapped__", None)) is None:
            break
    return tuple(names)

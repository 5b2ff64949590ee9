"""Guards the answers of `isinstance` on abstract classes, which `register` can change."""

import abc
import functools
import weakref
from collections.abc import Callable

from ostinato.record.state.guards import Guards
from ostinato.record.state.kinds import is_mutable_class
from ostinato.record.state.walk import Walk

Pairs = frozenset[tuple[type, type]]

# Recordings agree only if their guards call the same function.
_checks: weakref.WeakValueDictionary[Pairs, Callable[[object], bool]] = (
    weakref.WeakValueDictionary()
)


def guard_abstract_classes(guards: Guards, walk: Walk) -> None:
    """Guard that each `isinstance` on an abstract class which was false is false still."""

    def outlives_the_call(kind: type) -> bool:
        return id(kind) in walk.by_id or not is_mutable_class(kind)

    pairs = frozenset(
        (kind, abstract)
        for abstract, tried in list(walk.code_profile.abstract.items())
        for kind in tried
        if outlives_the_call(kind) and not issubclass(kind, abstract)
    )
    if pairs:
        token = guards.apply("", abc.get_cache_token)
        label = "whether abstract classes have the members that they had"
        guards.require(label, _checks.setdefault(pairs, _check_for(pairs)), True, token)


def _check_for(pairs: Pairs) -> Callable[[object], bool]:
    """Return a check that does its work once after each `register`, as any import may call that."""

    @functools.lru_cache(maxsize=1)
    def none_is_registered(token: object) -> bool:
        return not any(issubclass(*pair) for pair in pairs)

    return none_is_registered

"""Puts proxies in place of the numbers that keep changing, and takes every one out again."""

import collections
import ctypes
import functools
import gc
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ostinato.ir.evaluator import attribute, namespace
from ostinato.ir.graph import Type, Value, substitute
from ostinato.record.bytecode.stack import Slots
from ostinato.record.scalars import numbers
from ostinato.record.sources import Owner, owner_of
from ostinato.record.state.kinds import (
    ATOM,
    CELL_CONTENTS,
    DICT,
    LIST,
    Kind,
    kind_of,
    native_base,
    slots_of,
)
from ostinato.record.state.spelling import Spelling
from ostinato.record.state.tracked import (
    TrackedObject,
    dict_base,
    elements,
    entries,
    is_as_copied,
    list_base,
)
from ostinato.record.state.walk import Walk
from ostinato.record.tape import Tape

_DEFAULTS = vars(types.FunctionType)["__defaults__"]
_TENSORS = (torch.Tensor, torch.nn.Parameter)
_TUNED = ("lr", "initial_lr", "max_lr", "min_lr", "weight_decay")


def changing_numbers(walk: Walk) -> list[TrackedObject]:
    """Note each number that could be replaced. Return those that have changed, or soon will."""
    return [
        tracked
        for tracked in walk.all
        if (type(tracked.thing) in numbers.FLOATS or type(tracked.thing) is int)
        and _is_replaceable(tracked, walk)
        and (walk.code_profile.changes(tracked.route, tracked.thing) or _is_tuned(tracked))
    ]


def _is_tuned(number: TrackedObject) -> bool:
    """Return whether a number is one of an optimizer's that schedulers and sweeps mostly change.

    On a CPU each costs next to nothing as an input, and would cost a compile at its first change.
    """
    group = number.parent
    if type(number.thing) is int or not (number.thing and group and group.kind is Kind.DICT):
        return False
    if not any(group.children.get(key) is number for key in _TUNED):
        return False
    weights = group.contents.get("params")
    return type(weights) is list and all(type(w) in _TENSORS and w.is_cpu for w in weights)


def install(tape: Tape, walk: Walk, changing: list[TrackedObject]) -> dict[TrackedObject, Value]:
    """Replace each of `changing` by a proxy. Return the graph's input for each."""
    inputs = {}
    for tracked in changing:
        if type(tracked.thing) is not int or abs(tracked.thing) < 2**63:
            value = inputs[tracked] = Value(Type.of(0 if type(tracked.thing) is int else 0.0))
            tape.number_inputs.add(value)
            is_large = type(tracked.thing) is int and abs(tracked.thing) >= numbers.INT_LIMIT
            make = numbers.unbounded if is_large else numbers.new_proxy
            _show(tracked, make(tape, value, tracked.thing))
    return inputs


def remove(walk: Walk, result: Any) -> Any:
    """Replace every proxy by its number, wherever the call put it. Return `result` likewise."""
    done = set(walk.by_id)
    for tracked in walk.all:
        for key, now, child in _places(tracked) if tracked.kind is not ATOM else ():
            if child and child.proxy is not None and now is child.proxy:
                _put(tracked, key, child.thing)
            elif (real := replace_within(now, numbers.real, done)) is not now:
                _put(tracked, key, real)
    for tracked in walk.all:
        tracked.proxy = None
    return replace_within(result, numbers.real, done)


def remove_from_stack(
    outermost: types.CodeType, walk: Walk, operands_of: Callable[[types.FrameType], Slots | None]
) -> None:
    """Replace the proxies in the running frames, out to the one that runs `outermost`."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not outermost:
        if owner_of(frame.f_code.co_filename) is not Owner.OSTINATO:
            done = set(walk.by_id)
            replace_variables(frame, numbers.real, done)
            if slots := operands_of(frame):
                make_real = functools.partial(replace_within, change=numbers.real, done=done)
                slots.replace_each(make_real)
        frame = frame.f_back


def replace_variables(frame: types.FrameType, change: Callable[[Any], Any], done: set[int]) -> None:
    variables = frame.f_locals
    for name, thing in list(variables.items()):
        if (replaced := replace_within(thing, change, done)) is not thing:
            variables[name] = replaced
    if sys.version_info < (3, 13):  # where `f_locals` is a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def replace_in_containers(thing: Any, change: Callable[[Any], Any], depth: int = 8) -> Any:
    """Return `thing` with `change` made to the proxies in its lists, tuples and dicts.

    Lists, dicts and sets are changed in place, as the callee may be about to change them too.
    """
    kind = type(thing)
    if kind is slice or numbers.is_number(thing):
        return substitute(thing, change, numbers.ScalarProxy)
    if not (depth and issubclass(kind, tuple | list | dict | set | frozenset | collections.deque)):
        return thing
    base: Any = native_base(kind)
    old = entries(thing) if issubclass(kind, dict) else list(base.__iter__(thing))
    new = [replace_in_containers(item, change, depth - 1) for item in old]
    if all(map(operator.is_, new, old)):
        return thing
    if issubclass(kind, tuple):
        return tuple_like(kind, new)
    return kind(new) if kind is frozenset else replace_within(thing, change, set())


def remove_strays(tape: Tape) -> None:
    """Replace proxies in holders that the walk did not reach, such as a library's own caches.

    A search of the whole heap can take longer than the recording, so young objects come first.
    """
    _replace_strays(tape, _young_referrers)
    _replace_strays(tape, gc.get_referrers)


def _young_referrers(*things: Any) -> list[Any]:
    wanted, young = set(map(id, things)), gc.get_objects(0) + gc.get_objects(1)
    found = [each for each in young if not wanted.isdisjoint(map(id, gc.get_referents(each)))]
    return [each for each in found if each is not things]


def _replace_strays(tape: Tape, referrers: Callable[..., list[Any]]) -> None:
    strays: list[Any] = [each for each in map(operator.call, tape.proxies) if each is not None]
    for _ in range(4):  # tuples within tuples
        if not strays:
            break
        holders = [found for found in referrers(*strays) if found is not strays]
        for holder in holders:
            if type(holder) is types.GeneratorType:
                _replace_in_generator(holder)
            elif not isinstance(holder, tuple):
                replace_within(holder, numbers.real, set(), only_tuples=True)
        strays = [holder for holder in holders if isinstance(holder, tuple)]


def _replace_in_generator(generator: Any) -> None:
    if generator.gi_frame and not generator.gi_running:
        replace_variables(generator.gi_frame, numbers.real, set())


def replace_within(
    thing: Any, change: Callable[[Any], Any], done: set[int], only_tuples: bool = False
) -> Any:
    """Return `thing` with `change` made to the proxies in it, in place wherever possible."""
    if numbers.is_number(thing):
        return change(thing)
    kind = kind_of(thing)
    if kind is Kind.TUPLE:
        items = [_within(item, change, done, only_tuples) for item in elements(thing)]
        unchanged = all(new is old for new, old in zip(items, elements(thing)))
        return thing if unchanged else tuple_like(type(thing), items)
    if type(thing) is slice:
        return substitute(thing, change, numbers.ScalarProxy)
    if kind not in (Kind.DICT, Kind.LIST, Kind.OBJECT, Kind.FUNCTION) or id(thing) in done:
        return thing
    done.add(id(thing))
    _replace_fixed_parts(thing, kind, change)
    if kind is Kind.FUNCTION:
        return thing
    holder = TrackedObject(thing, kind, None, "", Spelling())
    slots = [CELL_CONTENTS] if type(thing) is types.CellType else slots_of(type(thing))
    found = [(slot, attribute(thing, slot)) for slot in slots]
    holder.members = dict.fromkeys(slots, holder)
    if kind is not Kind.OBJECT:
        found += entries(thing) if kind is Kind.DICT else enumerate(elements(thing))
    for key, item in found:
        if (new := _within(item, change, done, only_tuples)) is not item:
            _put(holder, key, new)
    if type(thing).__dictoffset__:
        replace_within(namespace(thing), change, done, only_tuples)
    return thing


def _replace_fixed_parts(thing: Any, kind: Kind, change: Callable[[Any], Any]) -> None:
    """Replace proxies in keys, sets and C objects' tuples, which cannot be assigned one by one."""

    def replaced(part: Any) -> Any:
        may_hold_one = isinstance(part, tuple) or numbers.is_number(part)
        return replace_within(part, change, set(), only_tuples=True) if may_hold_one else part

    if kind is Kind.DICT and any(replaced(key) is not key for key in dict.keys(thing)):
        base, pairs = dict_base(thing), entries(thing)
        base.clear(thing)
        for key, value in pairs:
            base.__setitem__(thing, replaced(key), value)
    elif type(thing) is set and any(replaced(member) is not member for member in thing):
        members = [*map(replaced, thing)]
        thing.clear()
        thing.update(members)
    elif type(thing) is functools.partial and replaced(thing.args) is not thing.args:
        state = thing.func, replaced(thing.args), thing.keywords, vars(thing)
        thing.__setstate__(state)  # type: ignore[attr-defined]
    elif kind is Kind.FUNCTION or issubclass(type(thing), BaseException):
        name = "__defaults__" if kind is Kind.FUNCTION else "args"
        if (parts := replaced(getattr(thing, name))) is not getattr(thing, name):
            setattr(thing, name, parts)


def tuple_like(kind: type, items: Any) -> Any:
    is_record = kind is not tuple and native_base(kind) is not tuple  # as `torch.max` returns
    return kind(items) if is_record else tuple.__new__(kind, items)


def _within(item: Any, change: Callable[[Any], Any], done: set[int], only_tuples: bool) -> Any:
    if only_tuples and not (numbers.is_number(item) or issubclass(type(item), tuple)):
        return item
    return replace_within(item, change, done, only_tuples)


def _is_replaceable(tracked: TrackedObject, walk: Walk) -> bool:
    holder = tracked.parent
    if holder is None or tracked.label.startswith((".keys()", "()")):
        return False
    if holder.kind is Kind.TUPLE:
        is_plain = type(holder.thing) is tuple or hasattr(type(holder.thing), "_fields")
        return holder is walk.args or (is_plain and holder.whole and _is_replaceable(holder, walk))
    descriptor = next((key for key, member in holder.members.items() if member is tracked), None)
    return descriptor in (None, CELL_CONTENTS, _DEFAULTS) or descriptor in slots_of(
        type(holder.thing)
    )


def _show(tracked: TrackedObject, proxy: Any) -> None:
    tracked.proxy, holder = proxy, tracked.parent
    if holder is None:
        return
    holder.holds_proxy = True
    if holder.kind is Kind.TUPLE:
        items = [holder.children[at].shown for at in range(len(holder.contents))]
        _show(holder, tuple_like(type(holder.thing), items))
    else:
        places = (*holder.members.items(), *holder.children.items())
        _put(holder, next(key for key, child in places if child is tracked), proxy)


def _put(holder: TrackedObject, key: Any, thing: Any) -> None:
    is_descriptor = isinstance(key, types.MemberDescriptorType | types.GetSetDescriptorType)
    if is_descriptor and key in holder.members:
        key.__set__(holder.thing, thing)
    elif isinstance(holder.owner, type):  # Its dict is behind a cache of lookups.
        type.__setattr__(holder.owner, key, thing)
    else:
        base = dict_base(holder.thing) if holder.kind is Kind.DICT else list_base(holder.thing)
        base.__setitem__(holder.thing, key, thing)


def _places(tracked: TrackedObject) -> Iterator[tuple[Any, Any, TrackedObject | None]]:
    """Yield the key, present content and original child of each changed place in `tracked`."""
    for descriptor, member in () if tracked.tensor else tracked.members.items():
        if (now := attribute(tracked.thing, descriptor)) is not member.thing:
            yield descriptor, now, member
    if tracked.kind is DICT:
        for key, now in () if is_as_copied(tracked) else entries(tracked.thing):
            if tracked.contents.get(key, tracked) is not now:
                yield key, now, tracked.children.get(key)
    elif tracked.kind is LIST:
        before = collections.deque(tracked.contents)
        for at, now in enumerate(elements(tracked.thing)):
            if not before or before.popleft() is not now:
                yield at, now, tracked.children.get(at)

"""Looks at the operands of calls, subscripts and `with`, for what no name in the bytecode shows."""

import builtins
import collections
import functools
import itertools
import operator
import pickle
import sys
import traceback
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch

from ostinato._torch import allowed
from ostinato.diagnostics import Unsupported
from ostinato.ir.evaluator import namespace
from ostinato.record.bytecode.sites import Action, Site
from ostinato.record.bytecode.stack import NULL, Slots
from ostinato.record.c_calls import CCalls
from ostinato.record.hooks import PythonHooks
from ostinato.record.scalars import constructors, extrema, numbers, proxies
from ostinato.record.scalars.messages import Messages
from ostinato.record.seed_sources import SeedSources, draws_integers
from ostinato.record.seeding import Seeding, is_seed
from ostinato.record.sources import Owner, innermost_owner, owner_of
from ostinato.record.state import calls, kinds, obstacles
from ostinato.record.state.identities import Identities
from ostinato.record.state.kinds import Kind

_BOUND = (types.BuiltinMethodType, types.MethodWrapperType)
_FUNCTIONS = (*_BOUND, types.MethodDescriptorType, types.WrapperDescriptorType)
_SLOTS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_BY_KEY = frozenset({"get", "__getitem__", "__contains__", "pop", "setdefault", "__setitem__"})
#: These never call an argument, by id.
_INSPECTS = frozenset(map(id, (isinstance, issubclass, callable, type, repr, str)))
#: These store a number, or use it only through its special methods.
_TAKES_PROXIES = {
    *(abs, all, any, bool, callable, dict, divmod, enumerate, filter, float, format, frozenset),
    *(int, isinstance, iter, len, list, map, max, min, next, pow, range, repr, reversed, round),
    *(set, slice, sorted, str, sum, super, tuple, zip, getattr, setattr, hasattr),
    *(collections.OrderedDict, collections.defaultdict, types.SimpleNamespace, functools.partial),
    functools.reduce,
}
_HOLD_PROXIES = (
    *(object, type, list, tuple, dict, set, collections.deque, collections.OrderedDict),
    *(collections.defaultdict, types.SimpleNamespace, types.GeneratorType, BaseException, *_SLOTS),
)
#: These call a function that they are given, on items that no site shows. By id.
_FEEDS = {
    *map(id, (map, filter, sorted, list.sort, min, max, functools.reduce, itertools.groupby)),
    *map(id, (itertools.starmap, itertools.accumulate, itertools.filterfalse)),
    *map(id, (itertools.takewhile, itertools.dropwhile)),
}
_ROUNDS = frozenset({"floor", "ceil", "trunc", "prod"})
_UFUNCS = (numpy.ufunc,)
_CALL, _ITEM, _CONTAINS = Action.CALL, Action.ITEM, Action.CONTAINS  # An enum's lookup is slow.
_IDENTITY, _ITERATE = Action.IDENTITY, Action.ITERATE
#: Harmless classes that are often called. By id.
_PLAIN_CLASSES = {
    *map(id, (bool, int, float, str, tuple, list, set, dict, collections.OrderedDict, type)),
    *map(id, (super, range, slice, zip, enumerate, reversed)),
}
_LIFTED = frozenset(extrema.LIFTED.values())
_UNBOUND_TO = (types.ModuleType, type(None))
#: The names of the C functions whose operands `Operands._call` looks at for their own sake.
_TELLING = {
    *(*calls.REFLECTS, "__get__", "__set__", "__delete__", "__new__"),
    *("manual_seed", "dumps", "_getframe", "hash"),
}


class Operands:
    """Learns from each site that runs, or refuses the call before the instruction does."""

    def __init__(
        self, c_calls: CCalls, identities: Identities, seeding: Seeding, sources: SeedSources | None
    ) -> None:
        self.tape, self.code_profile = seeding.tape, c_calls.code_profile
        self.c_calls, self.identities = c_calls, identities
        self.seeding, self.seed_sources = seeding, sources
        self._messages = Messages(self.tape)

    def visit(self, frame: types.FrameType, site: Site) -> None:
        action, slots = site.action, Slots(frame, site.first, site.count)
        if action is _CALL:
            if not self._is_ordinary(slots.values):
                self._call(frame, slots, is_unpacked=False)
        elif action is _ITEM:
            if issubclass(type(slots.values[1]), str):
                self._look_in(*slots.values)
        elif action is _CONTAINS:
            key, container = slots.values
            if type(container) is range and numbers.is_number(key):
                slots.replace(1, _Range(container))
            else:
                self._look_in(container, key)
        elif action is _IDENTITY:
            if slots.values[1] is not None:
                self._compare(frame, slots)
        elif action is _ITERATE:
            self._read_whole(frame, slots.values[0])
        else:
            self._visit_rare(frame, site, slots)

    def _is_ordinary(self, values: list[Any]) -> bool:
        """Return whether a call is of the commonest kinds, from which there is nothing to learn."""
        at = values[0] is NULL
        callee = values[at]
        kind = type(callee)
        if kind is types.MethodType:
            return _is_followed(callee.__func__)
        if kind is types.FunctionType:
            return _is_followed(callee) and callee not in _LIFTED
        if kind is types.BuiltinFunctionType:
            if type(callee.__self__) not in _UNBOUND_TO:
                return False
        elif kind is not types.MethodDescriptorType and id(callee) not in _PLAIN_CLASSES:
            return False
        is_plain, takes_proxies = _traits_of(callee)
        if not is_plain or self.seed_sources or (self.tape.proxies and not takes_proxies):
            return False
        for arg in () if id(callee) in _INSPECTS else values[at + 1 :]:
            if callable(arg) or type(arg) is types.MappingProxyType:
                return False
            if type(arg) is dict and _is_registry(arg):
                return False
        return True

    def _visit_rare(self, frame: types.FrameType, site: Site, slots: Slots) -> None:
        match site.action, slots.values:
            case Action.UNPACKED_CALL, _:
                self._call(frame, slots, is_unpacked=True)
            case Action.ENTER, [manager]:
                self.c_calls.require_unshared(frame, manager)
            case Action.CONVERT, _:
                _replace_numbers(slots, numbers.pin)
            case Action.ADD, [*owner, log, more] if type(log) is list:
                if kinds.find_in_class(type(more), "__radd__") or any(map(_sees_stores, owner)):
                    self.c_calls.hands_over([log, *log])
            case Action.FORMAT, _:
                self._messages.format(frame.f_code, slots)
            case Action.MESSAGE | Action.VARIABLES, _:
                self._messages.read(frame.f_code if site.action is Action.MESSAGE else None)
            case Action.CALLER, [callee] if type(callee) is types.FrameType:
                self._require_inside(callee, 1)

    def _call(self, frame: types.FrameType, slots: Slots, is_unpacked: bool) -> None:
        args: list[Any] = [value for value in slots.values if value is not NULL]
        outer = extrema.original_of(args.pop(0))
        if _is_followed(outer):
            return
        if is_unpacked:
            given = list(args[0]) if type(args[0]) in (tuple, list) else []
            args = given + [value for more in args[1:] for value in more.values()]
        callee, args = calls.innermost(outer, args)
        if self.seed_sources and (recorded := self.seed_sources.in_place_of(outer, callee, args)):
            slots.replace([value is outer for value in slots.values].index(True), recorded)
            return
        _require_no_finaliser(frame, callee, args)
        allowed.refuse_callee(callee)
        if not calls.is_in_c(callee):
            if not _is_followed(callee):
                _require_unheard_calls_harmless(args)
            return
        if callee is outer and self._seeds(callee, args):
            _replace_numbers(slots, numbers.real)
            return
        if args and calls.home_of(callee) == "numpy" and kinds.is_cython(callee):
            self.c_calls.require_own_generator(args[0], draws_integers(callee, args))
        if type(callee) in _UFUNCS:
            self.c_calls.asked[_numpy_error_state] = None
        if self.tape.proxies:
            self._give_real_numbers(slots, callee, args)
        if id(callee) not in _INSPECTS and not self._is_understood(callee, args):
            self._judge(frame, outer, callee)
            _require_unheard_calls_harmless(args)
            if callee is sys._getframe and args:
                self._require_inside(frame, args[0])
            if callee is hash and args and kinds.kind_of(args[0]) is not Kind.ATOM:
                self.identities.note_id(args[0], owner_of(frame.f_code.co_filename))
            for arg in (callee.__self__, *args) if type(callee) in _BOUND else args:
                self._read_whole(frame, arg)

    def _seeds(self, callee: Any, args: list[Any]) -> bool:
        """Record the call if it is a generator's `manual_seed`. Return whether it was."""
        if type(callee) not in _FUNCTIONS or callee.__name__ != "manual_seed":
            return False
        generator, *seeds = [callee.__self__, *args] if type(callee) in _BOUND else args or [None]
        if not (
            issubclass(type(generator), torch.Generator) and len(seeds) == 1 and is_seed(*seeds)
        ):
            return False
        self.seeding.seed(generator, *seeds)
        self.c_calls.understood = generator.manual_seed
        return True

    def _give_real_numbers(self, slots: Slots, callee: Any, args: list[Any]) -> None:
        """Keep proxies from C code that may accept only a true number."""
        given = [] if id(callee) in _INSPECTS else list(filter(_is_c_callable, args))
        if len(given) == 1 and id(callee) in _FEEDS and _needs_real_numbers(given[0]):
            if places := [at for at, value in enumerate(slots.values) if value is given[0]]:
                slots.replace(places[0], functools.partial(_call_with_real_numbers, given.pop()))
        if any(calls.owner_type(function) in (int, float) for function in given):
            self.code_profile.needs_real_numbers = True  # An iterator may feed it any number.
            raise Unsupported("it hands a method of int or float to C code")
        if callee is type and len(args) == 1:
            slots.replace(-1, numbers.real(slots.values[-1]))
        elif constructors.is_tensor_class(callee) and _is_given_one_list(slots, callee):
            listed = functools.partial(constructors.call_tensor_class, callee)
            slots.replace_each(lambda value: listed if value is callee else value)
        elif not all(map(_takes_proxies, (callee, *given))):
            _replace_numbers(slots, numbers.pin)
            # An object such as JSON's encoder can call back for the attributes of an argument.
            if type(callee) not in _FUNCTIONS and not isinstance(callee, type):
                proxies.replace_within(args, numbers.pin, set())

    def _is_understood(self, callee: Any, args: list[Any]) -> bool:
        """Learn what a call reads by name or by key. Return whether that is all that it does."""
        if callee is operator.attrgetter or callee is operator.methodcaller:
            texts = [arg for arg in args if isinstance(arg, str)]
            self.code_profile.may_read([name for text in texts for name in text.split(".")])
            return True
        if type(callee) not in _FUNCTIONS:
            return False
        if callee is pickle.dumps and (parts := calls.plain_data_in(args)) is not None:
            self.identities.note_look_alikes(parts)  # A pickle shows which of them are one object.
            self.c_calls.understood = callee
            return True
        name = callee.__name__
        if type(callee) in _BOUND and callee.__self__ is not builtins:
            args = [callee.__self__, *args]
        first, second, *_ = *args, None, None
        if name in calls.REFLECTS and isinstance(second, str):
            self.code_profile.looks_up(first, str.__str__(second), calls.REFLECTS[name])
            self.c_calls.understood = callee
        elif name in ("__get__", "__set__", "__delete__") and type(first) in _SLOTS:
            self.code_profile.looks_up(second, first.__name__, name == "__get__")
        else:
            return name in _BY_KEY and self._look_in(first, second)
        return True

    def _judge(self, frame: types.FrameType, outer: Any, callee: Any) -> None:
        """Judge a call of C code, unless it is a direct one, which the profile hook hears of."""
        is_builtin = isinstance(callee, types.BuiltinFunctionType)
        if callee is outer and (is_builtin or type(callee) is types.MethodDescriptorType):
            return
        if is_builtin and not isinstance(outer, functools.partial):  # as a method of pybind's is
            self.c_calls.judge(frame, callee)
        elif not calls.is_harmless(callee):
            raise obstacles.impure_call(callee)
        elif callee is not outer and not calls.can_run_unheard(callee):
            raise obstacles.unheard(callee, "another callable")

    def _look_in(self, container: Any, key: Any) -> bool:
        """Note a key of what is guarded only key by key. Return whether `container` is such."""
        if type(container) is types.MappingProxyType and type(key) is str:  # a class's attributes
            self.code_profile.may_read([key])
        elif _is_registry(container):
            self.code_profile.looks_in(container, key)
        else:
            return False
        return True

    def _read_whole(self, frame: types.FrameType, container: Any) -> None:
        if _is_registry(container) and owner_of(frame.f_code.co_filename) > Owner.TORCH:
            if container is sys.modules:
                raise Unsupported("it goes through sys.modules", advice="Name the module it needs.")
            self.code_profile.finds(container)

    def _require_inside(self, frame: types.FrameType, depth: int) -> None:
        """Refuse a look at a frame from before the call. Torch only looks to name a line."""
        codes = [found.f_code for found, _ in traceback.walk_stack(frame)]
        if PythonHooks.run.__code__ not in codes[depth + 1 :] and innermost_owner() > Owner.TORCH:
            reason = "it inspects the stack of its caller, which cannot be guarded"
            raise Unsupported(reason, advice="Pass it what it needs as an argument.")

    def _compare(self, frame: types.FrameType, slots: Slots) -> None:
        """Note the operands of `is`. Python keeps one object for each small integer."""
        sides = slots.values
        if any(map(numbers.is_number, sides)):
            if type(numbers.real(sides[0])) is type(numbers.real(sides[1])):
                _replace_numbers(slots, numbers.pin)
        if owner_of(frame.f_code.co_filename) > Owner.TORCH and _look_alike(*sides):
            self.identities.compared.update(map(id, sides))


class _Range:
    """A range to search for a proxy, which Python would compare with every item in turn."""

    def __init__(self, span: range) -> None:
        self._span = span if span.step > 0 else span[::-1]

    def __contains__(self, number: Any) -> bool:
        span = self._span
        if type(numbers.real(number)) is not int:
            return numbers.pin(number) in span
        return bool(span.start <= number < span.stop and (number - span.start) % span.step == 0)


@functools.lru_cache(maxsize=1 << 12)
def _traits_of(callee: Any) -> tuple[bool, bool]:
    """Return whether a C callable is judged only by what it is given, and whether it takes proxies.

    It must not be bound to an object, which the cache would keep alive.
    """
    return callee.__name__ not in _TELLING, callee is not type and _takes_proxies(callee)


def _is_given_one_list(slots: Slots, callee: Any) -> bool:
    first, *args = (value for value in slots.values if value is not NULL)
    return first is callee and [*map(type, args)] in ([list], [tuple])


def _needs_real_numbers(function: Any) -> bool:
    return function is type or calls.owner_type(function) in (int, float)


def _call_with_real_numbers(function: Any, *args: Any) -> Any:
    is_type = function is type and len(args) == 1
    return type(numbers.real(args[0])) if is_type else function(*numbers.pin_all(args))


def make_real(frame: types.FrameType, site: Site) -> None:
    """Replace the proxies among the operands of a site, once the call has been refused."""
    _replace_numbers(Slots(frame, site.first, site.count), numbers.real)


def _require_unheard_calls_harmless(args: Sequence[Any]) -> None:
    """Refuse an argument that C may call where no hook hears it, as in `map(print, names)`."""
    for arg in args:
        if callable(arg) and not calls.can_run_unheard(arg):
            raise obstacles.unheard(arg, "the code that it hands it to")


def _require_no_finaliser(frame: types.FrameType, callee: Any, args: list[Any]) -> None:
    """Refuse a new object with a finaliser. A replay makes only those that outlive the call."""
    is_new = type(callee) is types.BuiltinMethodType and callee.__name__ == "__new__"
    kind = args[0] if is_new and args else callee
    if not issubclass(type(kind), type):
        return
    code = getattr(kinds.find_in_class(kind, "__del__"), "__code__", None)
    has_callback = kind is weakref.ref and len(args) > 1 and args[1] is not None
    if has_callback:
        code = frame.f_code
    if code and owner_of(code.co_filename) > Owner.TORCH:
        raise Unsupported(
            f"it makes a {kind.__name__}, whose finaliser a replay would not run",
            advice="Make that object outside the function, or give it a close() to call.",
        )


def _sees_stores(owner: Any) -> bool:
    """Return whether assigning an attribute of `owner` can run code that reading it does not."""
    for base in kinds.MRO.__get__(type(owner)):
        own = namespace(base)
        is_plain = type(own.get("__setattr__", object.__setattr__)) is types.WrapperDescriptorType
        if not (is_plain or base is torch.nn.Module):
            return True
        if any(
            hasattr(k, "__set__") and not hasattr(k, "__get__") for k in map(type, own.values())
        ):
            return True
    return False


def _is_registry(container: Any) -> bool:
    """Return whether this is `sys.modules` or a module's globals, which are guarded key by key."""
    return type(container) is dict and (
        container is sys.modules or ("__builtins__" in container and "__name__" in container)
    )


def _is_followed(callee: Any) -> bool:
    """Return whether the sites of `callee` itself will be visited."""
    if type(callee) is not types.FunctionType:
        return False
    return owner_of(callee.__code__.co_filename) is not Owner.TORCH


def _is_c_callable(thing: Any) -> bool:
    return callable(thing) and calls.is_in_c(calls.innermost(thing, [])[0])


def _takes_proxies(callee: Any) -> bool:
    if isinstance(callee, type):
        base = kinds.native_base(callee)
        if base is type or base is object or base in _TAKES_PROXIES:
            return callee is base or base not in (int, float, str)
        return issubclass(base, BaseException) or calls.home_of(base) == "itertools"
    if type(callee) in _UFUNCS or (type(callee) in _BOUND and callee in _TAKES_PROXIES):
        return True
    home, owner = calls.home_of(callee), calls.owner_type(callee)
    if home == "torch":  # The function mode is given them.
        return owner is not torch.Generator and calls.is_harmless(callee)
    is_arithmetic = home == "_operator" or (home == "math" and callee.__name__ in _ROUNDS)
    return is_arithmetic or owner in _HOLD_PROXIES


def _replace_numbers(slots: Slots, change: Callable[[Any], Any]) -> None:
    slots.replace_each(lambda value: proxies.replace_in_containers(value, change))


def _look_alike(left: Any, right: Any) -> bool:
    """Return whether guards on types and contents could not tell these two objects from one."""
    kind = type(left)
    if kind is not type(right) or kind is bool:
        return False
    if kind in (str, bytes, float, int):
        is_unique = kind is int and -5 <= left <= 256
        return not is_unique and (left == right or left != left)
    if kinds.kind_of(left) in (Kind.TUPLE, Kind.LIST, Kind.DICT):
        length = kinds.native_base(kind).__len__  # type: ignore[attr-defined]
        return length(left) == length(right) and (isinstance(left, tuple) or not length(left))
    return False


def _numpy_error_state() -> tuple[object, ...]:
    """Return what NumPy does on a division by zero, an overflow and their kin."""
    return tuple(numpy.geterr().values())

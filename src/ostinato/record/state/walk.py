"""Before a call, find and copy all the Python state that its code could read or change."""

import builtins
import collections
import io
import logging
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from ostinato._torch import opaque
from ostinato._torch.recording import TENSOR_HOOKS
from ostinato.diagnostics import Unsupported
from ostinato.ir.evaluator import attribute, items, namespace
from ostinato.record.bytecode.additions import ADDS_TO
from ostinato.record.bytecode.names import ESCAPES, Use
from ostinato.record.sources import Owner, is_users, is_users_class, is_users_function, owner_of
from ostinato.record.state import calls, implicit, iterators, kinds, obstacles
from ostinato.record.state.code_profile import CodeProfile, pool_of
from ostinato.record.state.kinds import CELL_CONTENTS, Kind, Transparent
from ostinato.record.state.tracked import (
    GRAD,
    TrackedObject,
    can_be_input,
    elements,
    entries,
    is_fixed,
    tensor_state,
)

MAX_OBJECTS = 200_000

_FUNCTION = vars(types.FunctionType)
_SHALLOW = Use()  # reaches an object, and reads nothing of it
_IS_CLOSED = operator.attrgetter("closed")
_ONLY_APPEND = {"append", "extend", ADDS_TO}
_METHODS = (types.FunctionType, classmethod, staticmethod, property)


def _wrapped(wrapper: Transparent) -> Any:
    return wrapper.__wrapped__


def _keys_of(getter: Any) -> Any:
    return getter.__reduce__()[1]


class Walk:
    """The objects that a call can reach, found by following each known use until none is new."""

    def __init__(self, code_profile: CodeProfile, fn: Any, args: Any, kwargs: Any) -> None:
        self.code_profile = code_profile
        self.all: list[TrackedObject] = []
        self.by_id: dict[int, TrackedObject] = {}
        self.roots: dict[TrackedObject, None] = {}
        self.streams: list[tuple[TrackedObject, Any]] = []
        #: Python's generators by their frames, which the profile hook sees if they advance.
        self.generators: dict[Any, TrackedObject] = {}
        #: Iterators that are written in C, and where each stands.
        self.iterators: dict[TrackedObject, Any] = {}
        self.script_objects: dict[int, Any] = {}
        self.classes: set[type] = set()
        self._pending: collections.deque[tuple[TrackedObject, Use]] = collections.deque()
        self._lookups: dict[tuple[type, Use], list[tuple[Any, Use]]] = {}
        code_profile.loosen_globals()
        self._trusts_len = not code_profile.has_its_own_len()
        self.args = self._reach(args, None, "args")
        self.args.names = code_profile.argument_names
        self.kwargs = self._reach(kwargs, None, "kwargs")
        self._arguments(fn)
        #: What is called. Guards take it as they take an argument, so that another can pass them.
        self.callee = self._reach(fn, None, getattr(fn, "__name__", "self"))
        for tracked in (self.kwargs, self.callee):
            self._use(tracked, ESCAPES)
        if not calls.can_run_unheard(fn):
            raise Unsupported(f"it is {calls.describe(fn)}(), which a replay would not call")
        self._settle()
        for scope, use in list(code_profile.scopes.values()):
            tracked = self._root(scope, str(scope.get("__name__", "globals")))
            tracked.owner = tracked.owner or scope
            self._use(tracked, use)
            built_in = {name: u for name, u in use.items.items() if name not in scope}
            self._use(self._root(vars(builtins), "builtins"), Use(items=built_in))
        imported = dict.fromkeys(code_profile.imports, ESCAPES)
        self._keys(self._root(sys.modules, "sys.modules"), imported)
        for use in (code_profile.loose, implicit.SPECIAL):  # for the tensors that the call makes
            self._look_up(torch.Tensor, use)
        for thing in code_profile.found.values():
            self._use(self._root(thing, type(thing).__name__), ESCAPES)
        self._settle()

    @property
    def tensors(self) -> dict[int, torch.Tensor]:
        return {id(tracked.thing): tracked.thing for tracked in self.all if tracked.tensor}

    def release(self) -> None:
        """Let go of the program's objects, which the cycles among the tracked ones would keep."""
        for tracked in self.all:
            tracked.thing = tracked.contents = tracked.owner = tracked.tensor = None
            tracked.children.clear()

    def _arguments(self, fn: Any) -> None:
        """Apply a plain function's uses of each argument: a batch may hold more than it reads."""
        names = self.code_profile.codes.get(fn.__code__) if type(fn) is types.FunctionType else None
        if names is None or self.args.kind is Kind.ATOM:
            self._use(self.args, ESCAPES)
            return
        self.args.whole = True
        parameters = dict(enumerate(fn.__code__.co_varnames[: fn.__code__.co_argcount]))
        for at, argument in enumerate(self.args.contents):
            name = parameters.get(at)
            is_narrow = name in names.plain_params and type(argument) in (dict, list)
            use = names.params.items.get(name, _SHALLOW) if is_narrow else ESCAPES
            self._child(self.args, at, use)

    def _settle(self) -> None:
        while self._pending:
            tracked, use = self._pending.popleft()
            try:
                self._apply(tracked, use)
            except Unsupported as error:
                raise self.refusal(tracked, error.refusal.reason, error.refusal.advice) from None

    def refusal(self, tracked: TrackedObject, reason: str, advice: str = "") -> Unsupported:
        """Return an error about `tracked`, placed at a line that names it."""
        return Unsupported(reason, self.code_profile.line_naming(tracked.path), advice)

    def _use(self, tracked: TrackedObject, use: Use) -> None:
        if not (use.escapes or use.attrs or use.items or use.any_item or use.length):
            return
        tracked.read = True
        if tracked.kind is not Kind.ATOM and use not in tracked.applied:
            tracked.applied.append(use)
            self._pending.append((tracked, use))

    def _uses_once_escaped(self, pool: type) -> tuple[Use, ...]:
        """Return the uses that apply to any escaped object of the class `pool`."""
        loose, typed = self.code_profile.loose, self.code_profile.typed.get(pool)
        return (loose, typed) if typed else (loose,)

    def _root(self, thing: Any, label: str) -> TrackedObject:
        tracked = self._reach(thing, None, label)
        self.roots[tracked] = None
        return tracked

    def _reach(self, thing: Any, parent: TrackedObject | None, label: str) -> TrackedObject:
        if known := self.by_id.get(id(thing)):
            return known
        tracked = TrackedObject(thing, kinds.kind_of(thing), parent, label)
        self.all.append(tracked)
        if len(self.all) > MAX_OBJECTS:
            raise Unsupported(
                f"it can read more than {MAX_OBJECTS:,} Python objects, such as {tracked.path}",
                advice="Pass it the elements that it needs, rather than the whole collection.",
            )
        match tracked.kind:
            case Kind.ATOM:
                return tracked
            case Kind.TUPLE:  # Each place that holds one is guarded for itself.
                tracked.contents = items(thing)
                return tracked
            case Kind.DICT:
                tracked.contents = dict(entries(thing))
            case Kind.LIST:
                tracked.contents = elements(thing)
            case Kind.TENSOR:
                tracked.tensor = tensor_state(tracked)
            case Kind.INERT if type(thing) is types.GeneratorType:
                self.generators[thing.gi_frame] = tracked
            case Kind.INERT if state := kinds.stream_state(thing):
                self.streams.append((tracked, state(thing)))
        tracked.fixed = is_fixed(tracked)
        self.by_id[id(thing)] = tracked
        return tracked

    def _member(self, tracked: TrackedObject, descriptor: Any, use: Use) -> None:
        if descriptor not in tracked.members:
            found = attribute(tracked.thing, descriptor)
            tracked.members[descriptor] = self._reach(found, tracked, f".{descriptor.__name__}")
        self._use(tracked.members[descriptor], use)

    def _probe(self, tracked: TrackedObject, probe: Callable[..., Any], use: Use = ESCAPES) -> None:
        if probe not in tracked.probes:
            tracked.probes[probe] = self._reach(probe(tracked.thing), tracked, "()")
        self._use(tracked.probes[probe], use)

    def _child(self, tracked: TrackedObject, key: Any, use: Use) -> None:
        if key not in tracked.children:
            if tracked.owner is not None and isinstance(key, str):
                label = f".{key}"
            else:
                is_atom = kinds.kind_of(key) is Kind.ATOM
                label = f"[{key!r}]" if is_atom else f"[<key {len(tracked.children)}>]"
            tracked.children[key] = self._reach(tracked.contents[key], tracked, label)
        self._use(tracked.children[key], use)

    def _namespace(self, tracked: TrackedObject) -> TrackedObject | None:
        kind = type(tracked.thing)
        if tracked.namespace is None and kind.__dictoffset__:
            tracked.namespace = self._reach(namespace(tracked.thing), tracked, "")
            tracked.namespace.owner = tracked.thing
        return tracked.namespace

    def _apply(self, tracked: TrackedObject, use: Use) -> None:
        thing = tracked.thing
        if tracked.kind is Kind.UNKNOWN:
            (self._script_object if opaque.is_script_object(thing) else self._iterator)(tracked)
        if use is not ESCAPES and (use.escapes or implicit.addition_runs_code(thing, use)):
            self._use(tracked, ESCAPES)
        if isinstance(thing, Transparent) and tracked.kind is not Kind.CLASS:
            self._wrapper(tracked, use)
        elif tracked.kind is Kind.TENSOR:
            self._tensor(tracked, use)
        elif tracked.kind is Kind.INERT:
            self._inert(tracked, use)
        else:
            if tracked.contents is not None:
                self._container(tracked, use)
            elif use.items or use.any_item or use.length or kinds.has_hidden_state(thing):
                self._use(tracked, ESCAPES)
            if use is ESCAPES:
                self._escape(tracked)
            if use.attrs and type(thing) not in (dict, list, tuple):
                self._attributes(tracked, use)

    def _iterator(self, tracked: TrackedObject) -> None:
        """Accept an iterator that shows whether the call moves it. Refuse any other object."""
        if (position := iterators.position(tracked.thing)) is None:
            raise obstacles.unknown(tracked)
        tracked.kind, tracked.fixed, self.iterators[tracked] = Kind.INERT, True, position
        if type(tracked.thing) in iterators.OVER_CONTAINERS:
            if not operator.length_hint(tracked.thing):  # A step past the end leaves no trace.
                self._probe(tracked, operator.length_hint)

    def _script_object(self, tracked: TrackedObject) -> None:
        tracked.kind, tracked.fixed = Kind.INERT, True
        self.script_objects[opaque.script_identity(tracked.thing)] = tracked.thing
        self.classes.add(torch.ScriptObject)

    def _wrapper(self, tracked: TrackedObject, use: Use) -> None:
        """Pass `use` on to the wrapped function, and watch attributes set on the wrapper itself."""
        self._probe(tracked, _wrapped, use)
        if not hasattr(type(tracked.thing), "__getattr__") and (own := self._namespace(tracked)):
            pool = pool_of(tracked.thing)
            self.classes.add(pool)
            for each in self._uses_once_escaped(pool) if use is ESCAPES else [use]:
                self._keys(own, each.attrs)

    def _inert(self, tracked: TrackedObject, use: Use) -> None:
        """Handle reads of a C object's attributes, which no hook sees, unlike its methods."""
        thing = tracked.thing
        if type(thing) is types.GeneratorType:
            self._probe(tracked, iterators.shown_by)
        if issubclass(type(thing), io.IOBase):
            self._probe(tracked, _IS_CLOSED)
        elif type(thing) is operator.attrgetter:
            self.code_profile.may_read(".".join(_keys_of(thing)).split("."))
        elif type(thing) is operator.itemgetter:
            if any(kinds.kind_of(key) is not Kind.ATOM for key in _keys_of(thing)):
                self._probe(tracked, _keys_of)
        elif names := implicit.doors_to_state(thing):
            uses = (use, *self._uses_once_escaped(type(thing)))
            if any(name[:2] == "__" or name in each.attrs for name in names for each in uses):
                reason = f"it can read or set the state of {tracked.path}, which a replay would not"
                raise Unsupported(reason, advice=obstacles.MOVE_IT)

    def _container(self, tracked: TrackedObject, use: Use) -> None:
        thing = tracked.thing
        if thing is sys.modules:  # The whole process lies behind it. `Operands` sees each key.
            self._keys(tracked, use.items)
            return
        if use.length:
            tracked.sized = True
            if not (self._trusts_len and type(thing) in (dict, list, tuple)):
                self._use(tracked, ESCAPES)
        is_plain_container = type(thing) is kinds.native_base(type(thing))
        methods = use.attrs.keys() - (_ONLY_APPEND if tracked.kind is Kind.LIST else set())
        if methods or not is_plain_container:
            self._use(tracked, ESCAPES)
        elif isinstance(thing, collections.defaultdict) and use is not ESCAPES:
            self._called_by_c(tracked, vars(collections.defaultdict)["default_factory"])
        if use is ESCAPES or use.any_item:
            self._whole(tracked, use.any_item or ESCAPES)
        if tracked.kind is Kind.DICT:
            self._keys(tracked, use.items)
        elif use.items:
            self._use(tracked, ESCAPES)

    def _keys(self, tracked: TrackedObject, uses: dict[Any, Use]) -> None:
        if uses:
            tracked.watched.append(uses)
            few, many = sorted((uses, tracked.contents), key=len)
            for key in [key for key in few if key in many]:
                self._child(tracked, key, uses[key])

    def _whole(self, tracked: TrackedObject, use: Use) -> None:
        is_dict = tracked.kind is Kind.DICT
        if is_dict and not tracked.whole:
            tracked.keys = [
                self._reach(k, tracked, f".keys()[{n}]") for n, k in enumerate(tracked.contents)
            ]
        tracked.whole = True
        for reached in tracked.keys:
            self._use(reached, ESCAPES)
        for key in tracked.contents if is_dict else range(len(tracked.contents)):
            self._child(tracked, key, use)

    def _escape(self, tracked: TrackedObject) -> None:
        """Reach all that any code could read of `tracked`, C code and special methods included."""
        thing = tracked.thing
        pool = thing if tracked.kind is Kind.CLASS else type(thing)
        self.classes.add(pool)
        base = kinds.native_base(type(thing))
        if tracked.kind is Kind.FUNCTION:
            self._function(tracked)
        elif base is types.BuiltinMethodType and _is_unbound(thing):
            return
        for name in kinds.MEMBERS.get(base, ()):
            if name in implicit.CALLED_MEMBERS:
                self._called_by_c(tracked, vars(base)[name])
            else:
                self._member(tracked, vars(base)[name], ESCAPES)
        if base in kinds.PROBES:
            self._probe(tracked, kinds.probe_for(thing))
        if tracked.kind is Kind.CLASS:
            self._class(thing)
        if issubclass(base, BaseException):
            self._member(tracked, vars(BaseException)["args"], ESCAPES)
        if base is types.SimpleNamespace:  # Its `==` and `repr` are C.
            self._use(self._namespace(tracked) or tracked, ESCAPES)
        has_attributes = type(thing).__dictoffset__ or pool is not base
        if has_attributes and type(thing) not in (dict, list, tuple):
            for use in (*self._uses_once_escaped(pool), implicit.SPECIAL):
                if use.attrs:
                    self._attributes(tracked, use)

    def _class(self, kind: type) -> None:
        if issubclass(kind, torch.autograd.Function):
            self._look_up(kind, implicit.AUTOGRAD_FUNCTION)
        uses = self._uses_once_escaped(kind)
        if any(name in use.attrs for name in implicit.LEADS_TO_BASES for use in uses):
            for base in kinds.MRO.__get__(kind)[1:]:
                self._use(self._root(base, base.__name__), ESCAPES)
        if "__match_args__" in self.code_profile.loose.attrs:
            self.code_profile.may_read(kinds.find_in_class(kind, "__match_args__") or ())

    def _called_by_c(self, tracked: TrackedObject, descriptor: Any) -> None:
        self._member(tracked, descriptor, ESCAPES)
        if not calls.can_run_unheard(function := tracked.members[descriptor].thing):
            raise obstacles.unheard(function, tracked.path)

    def _function(self, tracked: TrackedObject) -> None:
        function = tracked.thing
        code = function.__code__
        names = self.code_profile.codes.get(code)
        trusted = tracked.fixed and owner_of(code.co_filename) <= Owner.TORCH
        if not tracked.fixed or (names and not trusted):
            self._member(tracked, _FUNCTION["__code__"], _SHALLOW)
        if not names:
            return
        if not tracked.fixed:
            self._member(tracked, _FUNCTION["__globals__"], _SHALLOW)
        if not trusted:
            self._member(tracked, _FUNCTION["__defaults__"], ESCAPES)
            self._member(tracked, _FUNCTION["__kwdefaults__"], ESCAPES)
        if not function.__closure__:
            return
        self._member(tracked, _FUNCTION["__closure__"], _SHALLOW)
        cells = tracked.members[_FUNCTION["__closure__"]]
        self._whole(cells, _SHALLOW)
        for index, name in enumerate(code.co_freevars):
            if use := names.cells.items.get(name):
                cell = cells.children[index]
                if CELL_CONTENTS not in cell.members:
                    found = attribute(cell.thing, CELL_CONTENTS)
                    cell.parent, cell.label = tracked, ""
                    cell.members[CELL_CONTENTS] = self._reach(found, cell, f".<{name}>")
                self._use(cell.members[CELL_CONTENTS], use)

    def _attributes(self, tracked: TrackedObject, use: Use) -> None:
        thing, kind = tracked.thing, type(tracked.thing)
        is_missing = True
        if tracked.kind is Kind.CLASS:
            if self._look_up(thing, use):
                self._use(tracked, ESCAPES)
        elif use is not implicit.SPECIAL and (own := self._own_attributes(tracked)):
            self._keys(own, use.attrs)
            if tracked.kind is Kind.MODULE:
                self._keys(own, implicit.MODULE.attrs)
                is_missing = not own.contents.keys() >= use.attrs.keys()
        if "__dict__" in use.attrs:
            self._every_attribute(tracked, use.attrs["__dict__"])
        for found, sub_use in self._look_up(kind, use):
            if implicit.holds_state(found, tracked):
                self._member(tracked, found, sub_use)
            elif ESCAPES not in tracked.applied:
                self._use(tracked, ESCAPES)
        if "__class__" in use.attrs:
            self._use(self._root(kind, kind.__name__), use.attrs["__class__"])
        for found, _ in self._look_up(kind, implicit.INTERCEPTS):
            is_late = found is kinds.find_in_class(kind, "__getattr__")
            if type(found) is not types.WrapperDescriptorType and (is_missing or not is_late):
                self._use(tracked, ESCAPES)

    def _every_attribute(self, tracked: TrackedObject, use: Use) -> None:
        """Apply a use of `__dict__`. Copying and `dir` count as such, and see slots as well."""
        if tracked.kind is Kind.CLASS:
            for base in filter(kinds.is_mutable_class, kinds.MRO.__get__(tracked.thing)):
                own = self._namespace(self._root(base, base.__name__))
                assert own is not None
                self._use(own, use) if is_users_class(base) else self._keys(own, use.items)
        elif own := self._own_attributes(tracked):
            self._use(own, use) if _may_be_read_whole(tracked) else self._keys(own, use.items)
        for slot in kinds.slots_of(type(tracked.thing)) if use.escapes else ():
            self._member(tracked, slot, ESCAPES)

    def _own_attributes(self, tracked: TrackedObject) -> TrackedObject | None:
        if tracked.kind is Kind.FUNCTION and tracked.thing.__code__ not in self.code_profile.codes:
            if not (is_users_function(tracked.thing) or vars(tracked.thing)):
                return None
        return self._namespace(tracked)

    def _look_up(self, kind: type, use: Use) -> list[tuple[Any, Use]]:
        """Watch the names of `use` in a class and its bases. Return the descriptors among them."""
        if (kind, use) not in self._lookups:
            found = self._lookups[kind, use] = []
            if kinds.is_mutable_class(kind):  # A change of any base's bases makes a new tuple.
                self._member(self._root(kind, kind.__name__), kinds.MRO, _SHALLOW)
            for base in kinds.MRO.__get__(kind):
                held = namespace(base)
                few, many = sorted((held, use.attrs), key=len)
                names = [name for name in few if name in many]
                found += [(held[name], use.attrs[name]) for name in names if _binds(held[name])]
                if kinds.is_mutable_class(base):
                    own = self._namespace(self._root(base, base.__name__))
                    assert own is not None
                    self._keys(own, use.attrs)
                    for name in names:
                        self._class_attribute(own, name)
        return self._lookups[kind, use]

    def _class_attribute(self, own: TrackedObject, name: str) -> None:
        """Handle what runs implicitly: a descriptor's own code, and special methods."""
        found = own.contents[name]
        if _binds(found):
            self._child(own, name, ESCAPES)
        if name.startswith("__") and name in implicit.SPECIAL.attrs and implicit.is_borrowed(found):
            if not calls.can_run_unheard(function := getattr(found, "__func__", found)):
                raise obstacles.unheard(function, own.children[name].path)

    def _tensor(self, tracked: TrackedObject, use: Use) -> None:
        tensor = tracked.thing
        if ESCAPES not in tracked.applied:
            self._use(tracked, ESCAPES)
        if use is ESCAPES:
            self.classes.add(type(tensor))
            if tensor.is_leaf or tensor.retains_grad:
                grad = tensor.grad  # One that cannot be an input matters only if it is touched.
                is_usual = grad is None or can_be_input(grad)
                self._member(tracked, GRAD, ESCAPES if is_usual else _SHALLOW)
            if tensor.requires_grad:
                for hooks in TENSOR_HOOKS:
                    self._member(tracked, hooks, ESCAPES)
            own = self._namespace(tracked)
            assert own is not None
            self._keys(own, dict.fromkeys(self.code_profile.tensor_names, ESCAPES))
            self._look_up(type(tensor), implicit.SPECIAL)
            for each in self._uses_once_escaped(type(tensor)):
                self._look_up(type(tensor), each)
                self._keys(own, {k: each.attrs[k] for k in own.contents if k in each.attrs})
                self._use(own, each.attrs.get("__dict__", _SHALLOW))
        elif own := self._namespace(tracked):
            self._use(own, use.attrs.get("__dict__", _SHALLOW))
            names = (k for k in use.attrs if k in own.contents or not hasattr(torch.Tensor, k))
            self._keys(own, {name: use.attrs[name] for name in names})


def _is_unbound(builtin: Any) -> bool:
    owner = builtin.__self__
    return owner is None or isinstance(owner, types.ModuleType) or "pybind11" in repr(type(owner))


def _binds(found: Any) -> bool:
    """Return whether looking `found` up on an object hands that object to code."""
    return isinstance(found, _METHODS) or hasattr(type(found), "__get__")


def _may_be_read_whole(tracked: TrackedObject) -> bool:
    """Return whether to walk all of a `__dict__`. A logger's or a library's holds a registry."""
    if tracked.kind is Kind.MODULE:
        return is_users(tracked.thing)
    return not issubclass(type(tracked.thing), logging.Logger)

"""Before a call, find and copy all the Python state that its code could read or change."""

import builtins
import collections
import io
import logging
import operator
import sys
import types
from typing import Any

import torch

from ostinato._torch import opaque
from ostinato._torch.recording import TENSOR_HOOKS
from ostinato.diagnostics import Unsupported
from ostinato.ir.evaluator import attribute, namespace
from ostinato.record.bytecode.additions import ADDS_TO
from ostinato.record.bytecode.names import ESCAPES, Names, Use
from ostinato.record.sources import Owner, is_users, is_users_class, is_users_function, owner_of
from ostinato.record.state import calls, implicit, iterators, kinds, obstacles
from ostinato.record.state.code_profile import CodeProfile, pool_of
from ostinato.record.state.kinds import (
    ATOM,
    CELL_CONTENTS,
    CLASS,
    DICT,
    FUNCTION,
    INERT,
    LIST,
    MODULE,
    TENSOR,
    UNKNOWN,
    Transparent,
)
from ostinato.record.state.tracked import GRAD, TrackedObject, can_be_input
from ostinato.record.state.tracker import Tracker, common_keys

_FUNCTION = vars(types.FunctionType)
_SHALLOW = Use()  # reaches an object, and reads nothing of it
_IS_CLOSED = operator.attrgetter("closed")
_ONLY_APPEND = {"append", "extend", ADDS_TO}
_METHODS = (types.FunctionType, classmethod, staticmethod, property)


def _wrapped(wrapper: Transparent) -> Any:
    return wrapper.__wrapped__ if type(wrapper)._is_transparent(wrapper) else None


def _keys_of(getter: Any) -> Any:
    return getter.__reduce__()[1]


class _Layout:
    """What follows for an object from its class alone."""

    def __init__(self, kind: type) -> None:
        base = self.base = kinds.native_base(kind)
        #: The descriptors of its state in C, and whether it calls what each gives.
        self.members = [
            (vars(base)[name], name in implicit.CALLED_MEMBERS)
            for name in kinds.MEMBERS.get(base, ())
        ]
        self.has_probe = base in kinds.PROBES
        self.is_exception = issubclass(base, BaseException)
        self.is_wrapper = issubclass(kind, Transparent)
        self.is_bare = kind in (dict, list, tuple)
        self.has_attributes = bool(kind.__dictoffset__ or kind is not base)
        self.slots = kinds.slots_of(kind)


#: Descriptors that give an object's state, with their uses. None stands for one that runs code.
_Found = list[tuple[Any, Use]]


class Walk(Tracker):
    """The objects that a call can reach, found by following each known use until none is new."""

    def __init__(self, code_profile: CodeProfile, fn: Any, args: Any, kwargs: Any) -> None:
        super().__init__(code_profile.spelling.for_a_walk())
        self.code_profile = code_profile
        #: Iterators that are written in C, and where each stands.
        self.iterators: dict[TrackedObject, Any] = {}
        self.script_objects: dict[int, Any] = {}
        self.classes: set[type] = set()
        self._layouts: dict[type, _Layout] = {}
        self._escaped: dict[type, tuple[Use, ...]] = {}
        self._lookups: dict[tuple[type, Use], _Found] = {}
        self._in_bases: dict[tuple[type, Use], _Found] = {}
        self._descriptors: dict[tuple[type, Use, Any], _Found] = {}
        self._intercepts: dict[type, list[bool]] = {}
        self._users_classes: dict[type, bool] = {}
        self._code_names = {code.co_name for code in code_profile.codes}
        code_profile.loosen_globals()
        self._trusts_len = not code_profile.has_its_own_len()
        self.args = self._reach(args, None, "args")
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
            tracked = self._root(scope, label := str(scope.get("__name__", "globals")))
            if tracked.parent is self.callee:  # Messages know globals by their module's name.
                tracked.place(None, label)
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
        return {id(tracked.thing): tracked.thing for tracked in self.with_tensors}

    def _arguments(self, fn: Any) -> None:
        """Apply a plain function's uses of each argument: a batch may hold more than it reads."""
        names = self.code_profile.codes.get(fn.__code__) if type(fn) is types.FunctionType else None
        if names is None or self.args.kind is ATOM:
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

    def _uses_once_escaped(self, pool: type) -> tuple[Use, ...]:
        """Return the uses that apply to any escaped object of the class `pool`."""
        if not (uses := self._escaped.get(pool)):
            loose, typed = self.code_profile.loose, self.code_profile.typed.get(pool)
            uses = self._escaped[pool] = (loose, typed) if typed else (loose,)
        return uses

    def _apply(self, tracked: TrackedObject, use: Use) -> None:
        thing = tracked.thing
        if tracked.kind is UNKNOWN:
            (self._script_object if opaque.is_script_object(thing) else self._iterator)(tracked)
        if use is not ESCAPES and (use.escapes or implicit.addition_runs_code(thing, use)):
            self._use(tracked, ESCAPES)
        if not (layout := self._layouts.get(type(thing))):
            layout = self._layouts[type(thing)] = _Layout(type(thing))
        kind = tracked.kind
        if layout.is_wrapper and kind is not CLASS:
            self._wrapper(tracked, use)
        elif kind is TENSOR:
            self._tensor(tracked, use)
        elif kind is INERT:
            self._inert(tracked, use)
        else:
            if tracked.contents is not None:
                self._container(tracked, use, layout)
            elif use.items or use.any_item or use.length or layout.members or layout.has_probe:
                self._use(tracked, ESCAPES)
            if use is ESCAPES:
                self._escape(tracked, layout)
            elif use.attrs and not layout.is_bare:
                self._attributes(tracked, use)

    def _iterator(self, tracked: TrackedObject) -> None:
        """Accept an iterator that shows whether the call moves it. Refuse any other object."""
        if (position := iterators.position(tracked.thing)) is None:
            raise obstacles.unknown(tracked)
        tracked.kind, tracked.fixed, self.iterators[tracked] = INERT, True, position
        if type(tracked.thing) in iterators.OVER_CONTAINERS:
            if not operator.length_hint(tracked.thing):  # A step past the end leaves no trace.
                self._probe(tracked, operator.length_hint)

    def _script_object(self, tracked: TrackedObject) -> None:
        tracked.kind, tracked.fixed = INERT, True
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
            if any(kinds.kind_of(key) is not ATOM for key in _keys_of(thing)):
                self._probe(tracked, _keys_of)
        elif names := implicit.doors_to_state(thing):
            uses = (use, *self._uses_once_escaped(type(thing)))
            if any(name[:2] == "__" or name in each.attrs for name in names for each in uses):
                reason = f"it can read or set the state of {tracked.path}, which a replay would not"
                raise Unsupported(reason, advice=obstacles.MOVE_IT)

    def _container(self, tracked: TrackedObject, use: Use, layout: _Layout) -> None:
        thing = tracked.thing
        if thing is sys.modules:  # The whole process lies behind it. `Operands` sees each key.
            self._keys(tracked, use.items)
            return
        if use is ESCAPES:
            self._whole(tracked, use)
            return
        if use.length:
            tracked.sized = True
            if not (self._trusts_len and layout.is_bare):
                self._use(tracked, ESCAPES)
        methods = use.attrs.keys() - (_ONLY_APPEND if tracked.kind is LIST else set())
        if methods or type(thing) is not layout.base:
            self._use(tracked, ESCAPES)
        elif type(thing) is collections.defaultdict:
            self._called_by_c(tracked, vars(collections.defaultdict)["default_factory"])
        if use.any_item:
            self._whole(tracked, use.any_item)
        if tracked.kind is DICT:
            self._keys(tracked, use.items)
        elif use.items:
            self._use(tracked, ESCAPES)

    def _escape(self, tracked: TrackedObject, layout: _Layout) -> None:
        """Reach all that any code could read of `tracked`, C code and special methods included."""
        thing, kind = tracked.thing, tracked.kind
        pool = thing if kind is CLASS else type(thing)
        self.classes.add(pool)
        if layout.is_bare:
            return
        if kind is FUNCTION:
            self._function(tracked)
        elif layout.base is types.BuiltinMethodType and _is_unbound(thing):
            return
        for descriptor, is_called in layout.members:
            if is_called:
                self._called_by_c(tracked, descriptor)
            else:
                self._member(tracked, descriptor, ESCAPES)
        if layout.has_probe:
            self._probe(tracked, kinds.probe_for(thing))
        if kind is CLASS:
            self._class(thing)
        if layout.is_exception:
            self._member(tracked, vars(BaseException)["args"], ESCAPES)
        if layout.base is types.SimpleNamespace:  # Its `==` and `repr` are C.
            self._use(self._namespace(tracked) or tracked, ESCAPES)
        if layout.has_attributes:
            self._attributes(tracked, *self._uses_once_escaped(pool), implicit.SPECIAL)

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
        names = self._names_if_run(function)
        if tracked.fixed and not names:
            return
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
                    cell.place(tracked, "")
                    cell.add_member(CELL_CONTENTS, self._reach(found, cell, f".<{name}>"))
                self._use(cell.members[CELL_CONTENTS], use)

    def _attributes(self, tracked: TrackedObject, *uses: Use) -> None:
        thing, kind = tracked.thing, type(tracked.thing)
        is_class, names = tracked.kind is CLASS, implicit.assignable_in(tracked)
        has_own = not is_class and self._has_own_attributes(tracked)
        for use in uses:
            attrs, is_missing = use.attrs, True
            if not attrs:
                continue
            own = self._namespace(tracked) if has_own and use is not implicit.SPECIAL else None
            if own:
                self._keys(own, attrs)
                if tracked.kind is MODULE:
                    self._keys(own, implicit.MODULE.attrs)
                    is_missing = not own.contents.keys() >= attrs.keys()
            elif is_class and self._look_up(thing, use):
                self._use(tracked, ESCAPES)
            if "__dict__" in attrs:
                self._every_attribute(tracked, own, attrs["__dict__"])
            if (found := self._descriptors.get((kind, use, names))) is None:
                found = self._descriptors[kind, use, names] = self._sort_out(kind, use, names)
            for descriptor, sub_use in found:
                if descriptor:
                    self._member(tracked, descriptor, sub_use)
                elif ESCAPES not in tracked.applied:
                    self._use(tracked, ESCAPES)
            if "__class__" in attrs:
                self._use(self._root(kind, kind.__name__), attrs["__class__"])
            if (intercepts := self._intercepts.get(kind)) is None:
                intercepts = self._intercepts[kind] = self._intercepts_of(kind)
            if intercepts and (is_missing or not all(intercepts)):
                self._use(tracked, ESCAPES)

    def _sort_out(self, kind: type, use: Use, names: tuple[str, ...]) -> _Found:
        """Return the descriptors that give state, and None for the first that runs code."""
        found: _Found = []
        runs_code = False
        for descriptor, sub_use in self._look_up(kind, use):
            if implicit.holds_state(descriptor, names):
                found.append((descriptor, sub_use))
            elif not runs_code:
                found.append((None, sub_use))
                runs_code = True
        return found

    def _intercepts_of(self, kind: type) -> list[bool]:
        """Return, for each method that can answer any lookup, whether only failed ones reach it."""
        return [
            found is kinds.find_in_class(kind, "__getattr__")
            for found, _ in self._look_up(kind, implicit.INTERCEPTS)
            if type(found) is not types.WrapperDescriptorType
        ]

    def _every_attribute(self, tracked: TrackedObject, own: TrackedObject | None, use: Use) -> None:
        """Apply a use of `__dict__`. Copying and `dir` count as such, and see slots as well."""
        if tracked.kind is CLASS:
            for base in filter(kinds.is_mutable_class, kinds.MRO.__get__(tracked.thing)):
                if base not in self._users_classes:
                    self._users_classes[base] = is_users_class(base)
                held = self._held_by(base)
                self._use(held, use) if self._users_classes[base] else self._keys(held, use.items)
        elif own:
            self._use(own, use) if _may_be_read_whole(tracked) else self._keys(own, use.items)
        for slot in self._layouts[type(tracked.thing)].slots if use.escapes else ():
            self._member(tracked, slot, ESCAPES)

    def _has_own_attributes(self, tracked: TrackedObject) -> bool:
        """Return whether the object's dict matters, as a library function's empty one does not."""
        if tracked.kind is not FUNCTION:
            return True
        function = tracked.thing
        return bool(vars(function) or is_users_function(function) or self._names_if_run(function))

    def _names_if_run(self, function: types.FunctionType) -> Names | None:
        """Return the uses in the function's code, if that has run. Hashing code is slow."""
        code = function.__code__
        return self.code_profile.codes.get(code) if code.co_name in self._code_names else None

    def _held_by(self, kind: type) -> TrackedObject:
        own = self._namespace(self._root(kind, kind.__name__))
        assert own is not None
        return own

    def _look_up(self, kind: type, use: Use) -> _Found:
        """Watch the names of `use` in a class and its bases. Return the descriptors among them."""
        if (found := self._lookups.get((kind, use))) is None:
            found = self._lookups[kind, use] = []
            if kinds.is_mutable_class(kind):  # A change of any base's bases makes a new tuple.
                self._member(self._root(kind, kind.__name__), kinds.MRO, _SHALLOW)
            for base in kinds.MRO.__get__(kind):
                if (in_base := self._in_bases.get((base, use))) is None:
                    in_base = self._in_bases[base, use] = self._look_in(base, use.attrs)
                found += in_base
        return found

    def _look_in(self, base: type, uses: dict[str, Use]) -> _Found:
        own = self._held_by(base) if kinds.is_mutable_class(base) else None
        held = own.contents if own else namespace(base)
        if own:
            self._keys(own, uses)
        found = []
        for name in common_keys(held, uses):
            if binds := _binds(held[name]):
                found.append((held[name], uses[name]))
            if own:
                self._class_attribute(own, name, binds)
        return found

    def _class_attribute(self, own: TrackedObject, name: str, binds: bool) -> None:
        """Handle what runs implicitly: a descriptor's own code, and special methods."""
        found = own.contents[name]
        if binds:
            self._child(own, name, ESCAPES)
        if name in implicit.SPECIAL.attrs and name[0] == "_" and implicit.is_borrowed(found):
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
    if tracked.kind is MODULE:
        return is_users(tracked.thing)
    return not issubclass(type(tracked.thing), logging.Logger)

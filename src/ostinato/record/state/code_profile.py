"""What earlier recordings of one function have shown: which code runs, and which numbers change."""

import builtins
import dis
import importlib.util
import re
import sys
import weakref
from collections.abc import Collection, Iterable
from types import CodeType, FrameType, GenericAlias, MethodType, ModuleType
from typing import Any

import torch

from ostinato.diagnostics import Source
from ostinato.record.bytecode.names import Names, Use, names_in
from ostinato.record.scalars.changing import ChangingNumbers
from ostinato.record.sources import Owner, is_users, owner_of
from ostinato.record.state.kinds import Transparent
from ostinato.record.state.spelling import Spelling

# This code passes `self.__dict__` to a helper, but only to drop the name that is being set.
_SETS_ONE_NAME = torch.nn.Module.__setattr__.__code__

# Types whose attributes are those of another object.
_FORWARDS: tuple[Any, ...] = (MethodType, super, GenericAlias, *weakref.ProxyTypes)
_LEN = len
_FEW_CODES = 20
_MAX_NUMBERS = 1 << 17


class CodeProfile:
    """The code and names that earlier calls used. A call that adds to them gives no recording."""

    def __init__(self) -> None:
        #: Whether a call has run to its end with nothing that a proxy could break.
        self.allows_proxies = False
        #: Whether something that the function runs is known to break on a proxy.
        self.needs_real_numbers = False
        #: Whether the code was just forgotten, so that none is left from a call that set things up.
        self.is_recent = False
        #: Whether a call changes state, or reads a changing number, that other threads can reach.
        self.shares_state = False
        #: The cells, by id, whose contents nothing will read after the present call.
        self.dead_cells: Collection[int] = ()
        #: Whether a call has seeded one of torch's generators.
        self.seeds = False
        #: What messages call the arguments.
        self.spelling = Spelling()
        self._calls = 0
        self._numbers = ChangingNumbers(_MAX_NUMBERS)
        #: The floats that other wrappers of the same code have read. Integers are mostly sizes.
        self.shared_floats: ChangingNumbers | None = None
        self.forget_code()

    def forget_code(self) -> None:
        self.has_watched = False
        self.codes: dict[CodeType, Names] = {}
        #: Each dict of globals in which code has run, by id, with the names that it uses.
        self.scopes: dict[int, tuple[dict[str, Any], Use]] = {}
        self.imports: dict[str, None] = {}
        self.found: dict[int, Any] = {}
        self.loose = Use()
        #: Uses of the instances of a class, and of the class itself.
        self.typed: weakref.WeakKeyDictionary[type, Use] = weakref.WeakKeyDictionary()
        #: Names whose absence from a tensor the code can notice, as `getattr` and its kin do.
        self.tensor_names: set[str] = set()
        #: The global names and the attributes that the code assigns or deletes.
        self.stored: set[str] = set()
        #: For each abstract class, the classes that `isinstance` or `issubclass` has tried on it.
        self.abstract: weakref.WeakKeyDictionary[type, weakref.WeakSet[type]] = (
            weakref.WeakKeyDictionary()
        )
        #: What has grown since this was last cleared: classes, or None for anything else.
        self.news: set[type | None] = set()
        self._learned: set[tuple[CodeType, int]] = set()
        self.begin_call()

    def begin_call(self) -> None:
        self.news.clear()
        self._met: dict[Any, Any] = {}
        #: What this one call has shown, as methods of this class with their arguments.
        self._log: list[tuple[Any, ...]] = []

    def end_call(self, is_complete: bool) -> None:
        """End a call. After the second, forget code that only the first ran, if there is much.

        The first call often sets things up, with code that would only cost guards afterwards.
        """
        log, self._met, self._log = self._log, {}, []
        self._calls += is_complete
        ran = sum(entry[0] == self._learn for entry in log)
        if is_complete and self._calls == 2 and len(self.codes) > 2 * ran + _FEW_CODES:
            self.forget_code()
            self.has_watched = True
            for learn, *what in log:
                learn(*what)
            self._log = []

    def enter(self, frame: FrameType) -> Names:
        """Note that `frame` is starting, and return the names that its code uses."""
        code, scope = frame.f_code, frame.f_globals
        names = self._met.get((id(code), id(scope)))  # Hashing code is slow.
        if names is None:
            names = self._met[id(code), id(scope)] = self._learn(code, scope)
        if names.params.items and code is not _SETS_ONE_NAME:
            given = frame.f_locals
            for name, use in names.params.items.items():
                if use.attrs and name in given:
                    kind = pool_of(given[name])
                    if (id(use), id(kind)) not in self._met:
                        self._met[id(use), id(kind)] = use
                        self._add(kind, use)
        elif code is _SETS_ONE_NAME:
            self.looks_up(frame.f_locals["self"], frame.f_locals["name"], escapes=False)
            for name in ("_parameters", "_buffers", "_modules"):
                self.looks_up(frame.f_locals["self"], name)
        return names

    def looks_up(self, owner: Any, name: str, escapes: bool = True) -> None:
        """Note a lookup by `getattr` or its kin, whose name may be in no bytecode."""
        kind = pool_of(owner)
        if (id(kind), name, escapes) not in self._met:
            self._met[id(kind), name, escapes] = kind
            self._add(kind, Use(attrs={name: Use(escapes=escapes)}))

    def imports_by_name(self, module: str) -> None:
        """Note that a module was loaded, or that `import_module` asked for it."""
        self._log.append((self.imports_by_name, module))
        if module not in self.imports:
            self.imports[module] = None
            self.news.add(None)

    def looks_in(self, registry: dict[str, Any], key: Any) -> None:
        """Note a lookup in `sys.modules` or in globals, whose key may be in no bytecode."""
        if not isinstance(key, str):
            return
        if registry is sys.modules:
            self.imports_by_name(key)
            return
        self._log.append((self.looks_in, registry, key))
        if self._uses_in(registry).absorb(Use(items={key: Use(escapes=True)})):
            self.news.add(None)

    def finds(self, thing: Any) -> None:
        """Note an object from a registry that will always give the same one, such as a logger."""
        self._log.append((self.finds, thing))
        if id(thing) not in self.found:
            self.found[id(thing)] = thing
            self.news.add(None)

    def may_read(self, names: Iterable[str]) -> None:
        """Note that C code may read these attributes of any object, as for "{0.rate}"."""
        if self.loose.absorb(Use(attrs={name: Use(escapes=True) for name in names})):
            self.news.add(None)

    def loosen_globals(self) -> None:
        """Take each attribute that is named on the way from a global for a loose use.

        Inside a library's module, as for `torch.nn.functional.relu`, a step runs no code and leads
        to a known object, so those names stay narrow.
        """
        pending = [(scope, use.items) for scope, use in self.scopes.values()]
        while pending:
            held, uses = pending.pop()
            for name, use in uses.items():
                found = held.get(name)
                is_module = type(found) is ModuleType and name not in self.stored
                if is_module and not (is_users(found) or use.items or use.any_item):
                    pending.append((vars(found), use.attrs))
                else:
                    self.loose.absorb_every_step(use)

    def has_its_own_len(self) -> bool:
        """Return whether the name `len` may mean something other than the built-in."""
        is_defined = any("len" in scope for scope, _ in self.scopes.values())
        return is_defined or "len" in self.stored or builtins.len is not _LEN

    def changes(self, path: str, number: Any) -> bool:
        """Note the number now at `path`; say whether it has ever differed between recordings."""
        has_changed = self._numbers.changes(path, number)
        if self.shared_floats and type(number) is not int:
            return self.shared_floats.changes(path, number) or has_changed
        return has_changed

    def _add(self, kind: type, use: Use) -> None:
        self._log.append((self._add, kind, use))
        if issubclass(kind, _FORWARDS) and self.loose.absorb(Use(attrs=use.attrs)):
            self.news.add(None)
        if self.typed.setdefault(kind, Use()).absorb(use):
            self.news.add(kind)
        if issubclass(kind, torch.Tensor):
            self.tensor_names.update(name for name in use.attrs if not hasattr(kind, name))

    def _learn(self, code: CodeType, scope: dict[str, Any]) -> Names:
        self._log.append((self._learn, code, scope))
        if (code, id(scope)) in self._learned:
            return self.codes[code]
        names = self.codes[code] = names_in(code)
        self._learned.add((code, id(scope)))
        self.news.add(None)
        self.loose.absorb(names.loose)
        self.stored |= names.stored
        self.tensor_names.update(name for name in names.tested if not hasattr(torch.Tensor, name))
        self._uses_in(scope).absorb(names.scope)
        for module, level in names.imports:
            if level and scope.get("__package__"):
                module = importlib.util.resolve_name("." * level + module, scope["__package__"])
            self.imports |= dict.fromkeys((module, module.partition(".")[0]))
        return names

    def _uses_in(self, scope: dict[str, Any]) -> Use:
        return self.scopes.setdefault(id(scope), (scope, Use()))[1]

    def has_defined(self, code: CodeType) -> bool:
        """Return whether code that has run can make a function of `code`."""
        return any(code in outer.co_consts for outer in self.codes)

    def line_naming(self, path: str) -> Source | None:
        """Return a line, the user's own if possible, that names a late part of `path`."""
        path = re.sub(r"^(list\()?((kw)?args\b)?", "", path)  # Those are our words.
        path = re.sub(r"\[[^\W\d].*?\](?![.\]])", "", path)  # An object that is a key is not read.
        for owner in (Owner.USER, Owner.LIBRARY):
            codes = [code for code in list(self.codes) if owner_of(code.co_filename) is owner]
            for name in reversed(re.findall(r"[^\W\d]\w*", path)):
                for code in codes:
                    if name in (*code.co_names, *code.co_freevars, *code.co_varnames):
                        for found in dis.get_instructions(code):
                            line = found.positions and found.positions.lineno
                            if line and isinstance(found.argval, str) and found.argval == name:
                                return Source(code.co_filename, line)
        return None


def pool_of(thing: Any) -> type:
    """Return the class under which the uses of `thing` are kept in `CodeProfile.typed`."""
    if issubclass(type(thing), Transparent):
        return pool_of(thing.__wrapped__)
    return thing if issubclass(type(thing), type) else type(thing)

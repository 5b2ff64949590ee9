"""Finds the syntax tree of running code, and compiles changed trees as if they stood there."""

import __future__

import ast
import functools
import inspect
import linecache
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

from ostinato.locks import new_lock
from ostinato.patches import Assigned
from ostinato.wrappers.regions import syntax
from ostinato.wrappers.regions.syntax import Block

#: Stands in a tree for the one object that `Definition.compile` puts among the constants.
CONSTANT = "\0ostinato's constant"
#: Names a function or a module, in its own code and in all that is compiled from its source.
Key = tuple[str, int, str]

_FUTURE = __future__.annotations.compiler_flag | __future__.barry_as_FLUFL.compiler_flag
# Python gave these when it first compiled the file.
_QUIET = [("ignore", None, kind, None, 0) for kind in (SyntaxWarning, DeprecationWarning)]
_filtering = new_lock()


def key_of(code: CodeType) -> Key:
    return code.co_filename, code.co_firstlineno, code.co_name


@dataclass(eq=False)
class Definition:
    """The source of a function or of a module's top level, with the code that it compiles to."""

    code: CodeType
    body: Block
    #: None for a module. A lambda is given as a `def` that returns its expression.
    header: ast.FunctionDef | ast.AsyncFunctionDef | None
    #: The names that the module imports, whose methods Python calls with other instructions.
    imported: frozenset[str]
    #: The parts of the qualified name that come before the function's own, in its source.
    nest: tuple[str, ...] = ()

    def compile(self, body: Block, constant: Any = None) -> CodeType:
        """Return code like `code` that has this body, with `constant` in place of `CONSTANT`."""
        original, depth = self.code, 0
        if self.header:
            outermost, depth = self._nested(syntax.changed(self.header, body=body))
            body = [syntax.placed(outermost, self.header)]
        # The last statement never runs.
        unused = ast.If(ast.Constant(False), [ast.Import([*map(ast.alias, self.imported)])], [])
        tail = [syntax.placed(unused, body[-1])] if self.imported else []
        flags = original.co_flags & _FUTURE | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        code = _quietly(ast.Module([*body, *tail], []), original.co_filename, flags)
        for _ in range(depth):
            (code,) = nested_in(code)
        code = code.replace(co_name=original.co_name, co_qualname=original.co_qualname)
        return code if constant is None else with_constant(code, constant)

    def _nested(self, inner: Any) -> tuple[ast.stmt, int]:
        """Put a `def` in the scopes that `code` was in. Return the outermost, and their number."""
        parts, free = list(self.nest), set(self.code.co_freevars)
        # Neither the scope of type parameters shows in a name, nor one with a `global` for it.
        is_hidden = self.code.co_flags & inspect.CO_NESTED and "<" not in "".join(parts)
        depth = 1
        while parts:
            name, depth = parts.pop(), depth + 1
            if name.startswith("<"):
                name = parts.pop() if name == "<locals>" else name
                inner, free = syntax.function(name, sorted(free), [inner]), set()
            else:
                inner = ast.ClassDef(name, [], [], [inner], [], **syntax.NO_TYPE_PARAMETERS)
                free.discard("__class__")
        if is_hidden:
            body = [*syntax.declared(ast.Global, [inner.name]), inner]
            return syntax.function("<scope>", sorted(free), body), depth + 1
        return inner, depth


def of_module(tree: ast.Module, code: CodeType) -> Definition:
    """Return the definition of the top level of a module, whose `tree` has compiled to `code`."""
    return Definition(code, tree.body, None, _imported(tree))


def of_function(code: CodeType, scope: dict[str, Any]) -> Definition | None:
    """Return the definition of a function, unless its source is lost or gives other code.

    Files change while a program runs, and some tools rewrite a file as they import it.
    """
    text = "".join(linecache.getlines(code.co_filename, scope))
    tree, imported = _parsed(text, code.co_filename)
    for node, nest in _candidates(tree, code, ()):
        header = _header(node, code)
        if header.name == code.co_name:  # Otherwise the code is a copy under another name.
            nest = tuple(code.co_qualname.split(".")[:-1])
        for names in (imported, frozenset()):  # IPython compiles each statement by itself.
            definition = Definition(code, header.body, header, names, nest)
            if _is_same(definition.compile(header.body), code):
                return definition
    return None


def nested_in(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def mapped(code: CodeType, change: Callable[[CodeType], CodeType]) -> CodeType:
    """Return `code` with `change` made to itself and to all the code in it."""
    constants = (mapped(c, change) if isinstance(c, CodeType) else c for c in code.co_consts)
    return change(code.replace(co_consts=tuple(constants)))


def with_constant(code: CodeType, constant: Any) -> CodeType:
    """Return `code` with `constant` in place of `CONSTANT`, also in all the code in it."""

    def change(code: CodeType) -> CodeType:
        constants = (constant if type(c) is str and c == CONSTANT else c for c in code.co_consts)
        return code.replace(co_consts=tuple(constants))

    return mapped(code, change)


def _quietly(source: str | ast.Module, file: str, flags: int) -> Any:
    # `catch_warnings` would make Python show again the warnings that it shows only once.
    with _filtering, Assigned(warnings, filters=[*_QUIET, *warnings.filters]):
        return compile(source, file, "exec", flags, dont_inherit=True)


@functools.lru_cache(maxsize=16)
def _parsed(text: str, file: str) -> tuple[ast.Module, frozenset[str]]:
    tree = _quietly(text, file, ast.PyCF_ONLY_AST)
    return tree, _imported(tree)


def _imported(tree: ast.Module) -> frozenset[str]:
    found = syntax.walk(tree.body, skip=(ast.expr, *syntax.DEFINITIONS))
    aliases = (node for node in found if isinstance(node, ast.alias) and node.name != "*")
    return frozenset((alias.asname or alias.name).partition(".")[0] for alias in aliases)


def _candidates(node: ast.AST, code: CodeType, nest: tuple[str, ...]) -> Iterator[Any]:
    """Yield each function and lambda that starts on the first line of `code`, with its nest."""
    for child in ast.iter_child_nodes(node):
        first = getattr([*getattr(child, "decorator_list", ()), child][0], "lineno", None)
        if first is None or first <= code.co_firstlineno <= child.end_lineno:  # type: ignore[attr-defined]
            is_function = isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
            if is_function and first == code.co_firstlineno:
                if isinstance(child, ast.Lambda) == (code.co_name == "<lambda>"):
                    yield child, nest
            name = getattr(child, "name", "<lambda>")
            inner = (name, "<locals>") if is_function else (name,) * isinstance(child, ast.ClassDef)
            yield from _candidates(child, code, nest + inner)


def _header(node: Any, code: CodeType) -> Any:
    """Return a `def` without what runs outside it, such as defaults and real decorators."""
    bare = syntax.rebuilt(node.args, lambda a: syntax.changed(a, annotation=None))
    bare = syntax.changed(bare, defaults=[], kw_defaults=[None] * len(bare.kwonlyargs))
    if isinstance(node, ast.Lambda):
        body: Block = [ast.copy_location(ast.Return(node.body), node.body)]
        return syntax.changed(
            ast.copy_location(syntax.function("<lambda>", (), body), node), args=bare
        )
    marks = [ast.copy_location(ast.Constant(None), first) for first in node.decorator_list[:1]]
    outside = {"returns": None, "decorator_list": marks, **syntax.NO_TYPE_PARAMETERS}
    return syntax.changed(node, args=bare, **outside)


def _is_same(new: CodeType, live: CodeType) -> bool:
    if live.co_name == "<lambda>":  # Its last instruction has no position of its own.
        new = new.replace(co_linetable=live.co_linetable)
    # `types.coroutine` adds a flag, which a rewritten function would lack.
    return new == live and not live.co_flags & inspect.CO_ITERABLE_COROUTINE

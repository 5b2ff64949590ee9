"""The variables of a function or a module: where each is read, and what may stand in a region."""

import ast
import collections
import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from ostinato.wrappers.regions import syntax
from ostinato.wrappers.regions.source import Definition
from ostinato.wrappers.regions.syntax import Block, Span, span_of

#: Built-ins that reach the variables of their caller. A rewritten function has one more.
_SEE_VARIABLES = ("eval", "exec", "breakpoint", "dir", "locals", "vars")
_SEE_FRAMES = ("_getframe", "currentframe", "set_trace", "f_locals")
_SEE_THE_STACK = ("stack", "extract_stack", "print_stack", "format_stack", "walk_stack")
_NEED_THEIR_FRAME = (
    *(ast.Yield, ast.YieldFrom, ast.Await, ast.AsyncFor, ast.AsyncWith, ast.TryStar),
    *(ast.Import, ast.ImportFrom, *syntax.DEFINITIONS, getattr(ast, "TypeAlias", ast.Import)),
)


class _Read(NamedTuple):
    """A place where a variable is read or deleted."""

    span: Span
    #: The nearest assignment that always comes first, if there is one.
    assigned: Span | None
    #: The loops, and the `try` and `with` statements, that it is in.
    loops: tuple[Span, ...]
    guarded: tuple[Span, ...]


class Variables:
    """What can be told of a definition's variables from its source."""

    def __init__(self, definition: Definition) -> None:
        self.definition, code = definition, definition.code
        self._nodes = list(syntax.walk(definition.body))
        own = list(syntax.evaluated_here(definition.body))
        self.globals = {name for node in own if isinstance(node, ast.Global) for name in node.names}
        self.free = frozenset(code.co_freevars)
        #: The function's own variables. A module has none: its names are all global.
        self.own: frozenset[str] = frozenset()
        if definition.header:
            parameters = (n.arg for n in ast.walk(definition.header.args) if type(n) is ast.arg)
            # From Python 3.12, the code lists its comprehensions' variables among its own.
            others = {node.id for node in _loop_targets(own)} - {*parameters, *bound_in(own)}
            self.own = frozenset((*code.co_varnames, *code.co_cellvars))
            self.own -= self.free | self.globals | others
        #: The order of the cells in a region's closure.
        self.cells = tuple(sorted(self.own | self.free))
        self._reads: dict[str, list[_Read]] = collections.defaultdict(list)
        self._note_block(definition.body, {}, (), ())
        self._outlinable: dict[ast.AST, bool] = {}

    @property
    def can_be_rewritten(self) -> bool:
        """Whether the code would not notice gates, and its variables have the names they show."""
        if not self.definition.header:
            return True
        names = [node.id for node in self._nodes if isinstance(node, ast.Name)]
        names += [node.arg for node in self._nodes if isinstance(node, ast.arg)]
        if any(name.startswith("__") and not name.endswith("__") for name in names):
            return False
        hidden = {getattr(n, "func", None) for n in self._nodes if self._hides_gates(n)}
        return not any(self._sees_frame(node) and node not in hidden for node in self._nodes)

    def dead_after(self, statements: Block) -> frozenset[str]:
        """Return the variables whose values nothing can read, once these statements have run."""
        region = span_of(statements[0], statements[-1])

        def sees_it(read: _Read) -> bool:
            is_assigned_again = read.assigned and read.assigned.start >= region.end
            if read.span.start >= region.end and not is_assigned_again:
                return True
            around = (loop for loop in read.loops if loop != region and loop.covers(region))
            return any(not (read.assigned and loop.covers(read.assigned)) for loop in around)

        unseen = self.own - self._always_live
        return frozenset(name for name in unseen if not any(map(sees_it, self._reads[name])))

    def needed_by(self, region: Span) -> dict[str, Span]:
        """Return the variables that must be bound when a region starts, with what needs each.

        A region raises `NameError` where its function would raise `UnboundLocalError`. That is put
        right outside, but a `try` or a `with` inside would see it first.
        """
        return {
            name: block
            for name in self.own
            for read in self._reads[name]
            for block in read.guarded
            if region.covers(block) and not (read.assigned and region.covers(read.assigned))
        }

    def can_be_outlined(self, node: ast.AST) -> bool:
        """Return whether a statement or an expression means the same in a frame of its own."""
        if node not in self._outlinable:
            self._outlinable[node] = not any(map(self._needs_its_frame, syntax.walk([node])))
        return self._outlinable[node]

    def _needs_its_frame(self, node: ast.AST) -> bool:
        match node:
            case ast.Raise(exc=None) | ast.comprehension(is_async=1):
                return True
            case ast.keyword(arg="stacklevel" | "stack_info"):
                return True
            case ast.AnnAssign():  # A module keeps its annotations.
                return not self.definition.header
            case ast.Attribute(value=ast.Name("inspect" | "traceback")) if (
                node.attr in _SEE_THE_STACK
            ):
                return True
            case ast.Try() | ast.With():
                inside = (n.id for n in syntax.walk([node]) if isinstance(n, ast.Name))
                return not self._deleted.isdisjoint(inside)
            case ast.Name("super"):
                return node not in self._known_supers
        return isinstance(node, _NEED_THEIR_FRAME) or self._sees_frame(node)

    def _sees_frame(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Name) and node.id in _SEE_VARIABLES:
            return node.id not in self.cells and node not in self._given_an_object
        return getattr(node, "attr", getattr(node, "id", None)) in _SEE_FRAMES

    def _hides_gates(self, node: ast.AST) -> bool:
        return syntax.is_call_of(node, "locals", "vars") and node in self._outside_any_scope

    @functools.cached_property
    def _outside_any_scope(self) -> set[ast.AST]:
        scopes = syntax.CLOSURES + syntax.COMPREHENSIONS
        found = list(syntax.walk(self.definition.body, scopes))
        for node in found:
            if isinstance(node, syntax.COMPREHENSIONS):  # Its first iterable is made outside.
                found += syntax.walk([node.generators[0].iter], scopes)
        return set(found)

    @functools.cached_property
    def _given_an_object(self) -> set[ast.AST]:
        """The names in `vars(x)` and `dir(x)`, which then look at no frame."""
        calls = (node for node in self._nodes if isinstance(node, ast.Call) and node.args)
        plain = (call.func for call in calls if not isinstance(call.args[0], ast.Starred))
        return {name for name in plain if getattr(name, "id", "") in ("vars", "dir")}

    @functools.cached_property
    def _known_supers(self) -> set[ast.AST]:
        """The names in the calls of `super` whose arguments are given, or can be supplied."""
        calls = [node for node in self._nodes if isinstance(node, ast.Call)]
        can_supply = "__class__" in self.free and self.definition.code.co_argcount
        can_supply = can_supply and "super" not in self.cells and self.first not in self._deleted
        supplied = (c for c in calls if can_supply and c in self._outside_any_scope and not c.args)
        given = (c for c in calls if c.args and not isinstance(c.args[0], ast.Starred))
        return {call.func for call in (*supplied, *given)}

    @property
    def first(self) -> str:
        """The name of the first parameter, which `super()` reads."""
        return self.definition.code.co_varnames[0]

    @functools.cached_property
    def _deleted(self) -> frozenset[str]:
        names = (n.id for n in self._nodes if isinstance(n, ast.Name) and type(n.ctx) is ast.Del)
        caught = (node.name for node in self._nodes if isinstance(node, ast.ExceptHandler))
        return self.own.intersection((*names, *caught))

    @functools.cached_property
    def _always_live(self) -> frozenset[str]:
        """The variables that closures or `locals()` can see, or that a query in a string names."""
        if any(map(self._hides_gates, self._nodes)):
            return self.own
        closures = [node for node in self._nodes if isinstance(node, syntax.CLOSURES)]
        found = {self.first} if "__class__" in self.free and self.own else set()
        for node in syntax.walk(closures):
            found.update(
                node.names if isinstance(node, ast.Nonlocal) else [getattr(node, "id", "")]
            )
        texts = (
            n.value for n in self._nodes if isinstance(n, ast.Constant) and type(n.value) is str
        )
        formatted = {v for n in self._nodes if isinstance(n, ast.JoinedStr) for v in n.values}
        shown = {part.value for part in formatted if isinstance(part, ast.Constant)}
        shown.add(
            ast.get_docstring(self.definition.header, False) if self.definition.header else ""
        )
        words = re.findall(r"\w+", " ".join(text for text in texts if text not in shown))
        return frozenset((*found, *words))

    def _note_block(
        self,
        block: Block,
        assigned: dict[str, Span],
        loops: tuple[Span, ...],
        guarded: tuple[Span, ...],
    ) -> None:
        assigned = dict(assigned)
        for statement in block:
            span = span_of(statement)
            in_loops = (*loops, span) if isinstance(statement, syntax.LOOPS) else loops
            in_guarded = (*guarded, span) if isinstance(statement, syntax.GUARDED) else guarded
            updated = statement.target if isinstance(statement, ast.AugAssign) else None
            for node in syntax.walk(syntax.parts_of(statement), skip=(ast.stmt,)):
                if isinstance(node, ast.Name) and (
                    type(node.ctx) is not ast.Store or node is updated
                ):
                    read = _Read(span_of(node), assigned.get(node.id), in_loops, in_guarded)
                    self._reads[node.id].append(read)
            targets = {name.id: span_of(name) for name in _targets(statement)}
            blocks = syntax.blocks_of(statement)
            for inner in blocks:
                is_body = inner is getattr(statement, "body", None)
                self._note_block(
                    inner, assigned | targets if is_body else assigned, in_loops, in_guarded
                )
            assigned |= {} if blocks else targets


def bound_by(node: ast.AST) -> list[str]:
    """Return the names that this one node binds or deletes."""
    match node:
        case ast.Name(ctx=ast.Store() | ast.Del()):
            return [node.id]
        case ast.arg():
            return [node.arg]
        case ast.alias():
            return [(node.asname or node.name).partition(".")[0]]
        case ast.MatchMapping(rest=str(name)):
            return [name]
    own = getattr(node, "name", None)
    return [own] if isinstance(own, str) else []


def always_assigned(block: Block) -> set[str]:
    """Return the names that are bound whenever a block has run to its end."""
    simple = (statement for statement in block if not syntax.blocks_of(statement))
    nodes = list(syntax.walk(block))
    unbound = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Del)}
    unbound |= {node.name or "" for node in nodes if isinstance(node, ast.ExceptHandler)}
    return {name.id for statement in simple for name in _targets(statement)} - unbound


def bound_in(nodes: list[ast.AST]) -> set[str]:
    """Return the names that these nodes bind or delete, but for the variables of comprehensions."""
    targets = _loop_targets(nodes)
    return {name for node in nodes if node not in targets for name in bound_by(node)}


def _loop_targets(nodes: list[ast.AST]) -> set[ast.Name]:
    targets = syntax.walk(node.target for node in nodes if isinstance(node, ast.comprehension))
    return {node for node in targets if isinstance(node, ast.Name) and type(node.ctx) is ast.Store}


def _targets(statement: ast.stmt) -> Iterator[ast.Name]:
    """Yield the names that a statement always assigns, at its end or before its body."""
    pending: list[ast.AST | None] = []
    match statement:
        case ast.Assign():
            pending += statement.targets
        case ast.AugAssign() | ast.For() | ast.AnnAssign(value=ast.expr()):
            pending.append(statement.target)
        case ast.With():
            pending += [item.optional_vars for item in statement.items]
    while pending:
        match target := pending.pop():
            case ast.Name():
                yield target
            case ast.Tuple() | ast.List():
                pending += target.elts

"""Questions about syntax trees, and the making of changed copies. No tree is changed in place."""

import ast
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

Block = list[ast.stmt]
_Node = TypeVar("_Node", bound=ast.AST)

LOOPS = (ast.For, ast.AsyncFor, ast.While)
GUARDED = (ast.Try, ast.TryStar, ast.With, ast.AsyncWith)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
#: These run at once, so nothing can tell that they have a scope of their own.
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)
#: Code in these may run at any later time.
CLOSURES = (*DEFINITIONS, ast.Lambda, ast.GeneratorExp)
#: These hold no node with a place of its own.
_PLAIN_FIELDS = ("ctx", "op", "ops", "id", "attr", "kind", "type_comment")


class Span(NamedTuple):
    """A stretch of a file, between two (line, column) points."""

    start: tuple[int, int]
    end: tuple[int, int]

    def covers(self, other: "Span") -> bool:
        return self.start <= other.start and other.end <= self.end

    @property
    def lines(self) -> range:
        return range(self.start[0], self.end[0] + 1)


def span_of(first: Any, last: Any = None) -> Span:
    """Return the span of a node, or from the start of one node to the end of another."""
    last = last or first
    return Span((first.lineno, first.col_offset), (last.end_lineno, last.end_col_offset))


def blocks_of(statement: ast.AST) -> list[Block]:
    """Return the blocks directly inside a statement, unless it is a definition."""
    if isinstance(statement, DEFINITIONS) or not isinstance(statement, ast.stmt):
        return []
    clauses = (*getattr(statement, "handlers", ()), *getattr(statement, "cases", ()))
    found = [getattr(statement, "body", []), *(clause.body for clause in clauses)]
    found += [getattr(statement, name, []) for name in ("orelse", "finalbody")]
    return [block for block in found if block]


@functools.cache
def _with_nodes(fields: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(field for field in fields if field not in _PLAIN_FIELDS)


def _children(node: ast.AST) -> list[ast.AST]:
    """Return the nodes directly inside one. A script has many, and `ast`'s own way is slow."""
    found = []
    for name in _with_nodes(node._fields):
        if type(value := getattr(node, name, None)) is list:
            found += [each for each in value if isinstance(each, ast.AST)]
        elif isinstance(value, ast.AST):
            found.append(value)
    return found


def parts_of(node: ast.AST) -> list[ast.AST]:
    """Return a node's children, but none of the statements in its blocks."""
    return [child for child in _children(node) if not isinstance(child, ast.stmt)]


def walk(nodes: Iterable[ast.AST], skip: tuple[type, ...] = ()) -> Iterator[ast.AST]:
    """Yield these nodes and all that is in them, without going inside those of a type in `skip`."""
    pending = list(nodes)[::-1]
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, skip):
            pending += _children(node)[::-1]


def evaluated_here(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield what `walk` does, without the parameters and bodies of functions and classes."""
    for node in walk(nodes, skip=(*DEFINITIONS, ast.Lambda)):
        yield node
        if isinstance(node, (*DEFINITIONS, ast.Lambda)):
            head = (part for part in parts_of(node) if part is not node.body)
            yield from (each for each in evaluated_here(head) if not isinstance(each, ast.arg))


def jumps_in(block: Block) -> list[ast.stmt]:
    """Return the `break`, `continue` and `return` statements that can leave a block."""
    found: list[ast.stmt] = []
    for statement in block:
        if isinstance(statement, ast.Break | ast.Continue | ast.Return):
            found.append(statement)
        for inner in blocks_of(statement):
            jumps = jumps_in(inner)
            is_body = isinstance(statement, LOOPS) and inner is statement.body
            found += [j for j in jumps if isinstance(j, ast.Return)] if is_body else jumps
    return found


def is_call_of(node: ast.AST, *names: str) -> bool:
    """Return whether `node` calls one of these names with no arguments."""
    if not isinstance(node, ast.Call) or node.args or node.keywords:
        return False
    return isinstance(node.func, ast.Name) and node.func.id in names


def changed(node: _Node, **fields: Any) -> _Node:
    """Return a shallow copy of `node` with other values in these fields."""
    new = ast.AST.__new__(type(node))
    vars(new).update(vars(node), **fields)
    return new


def rebuilt(
    node: _Node, part: Callable[[Any], Any], block: Callable[[Block], Block] | None = None
) -> _Node:
    """Return a copy of `node` with `part` applied to each child, and `block` to each block."""
    fields: dict[str, Any] = {}
    for name in _with_nodes(node._fields):
        if isinstance(value := getattr(node, name, None), ast.AST):
            fields[name] = part(value)
        elif value and isinstance(value, list):
            if block and isinstance(value[0], ast.stmt):
                fields[name] = block(value)
            else:
                fields[name] = [part(each) if isinstance(each, ast.AST) else each for each in value]
    return changed(node, **fields) if fields else node


def without_declarations(block: Block) -> Block:
    """Return a function's block with no `global`, `nonlocal` or annotation of a variable."""

    def plain(node: Any) -> Any:
        is_annotated = isinstance(node, ast.AnnAssign) and node.simple
        if is_annotated and node.value:
            return ast.copy_location(ast.Assign([node.target], node.value), node)
        if is_annotated or isinstance(node, ast.Global | ast.Nonlocal):
            return ast.copy_location(ast.Pass(), node)
        return node if isinstance(node, (ast.expr, *DEFINITIONS)) else rebuilt(node, plain)

    return list(map(plain, block))


def placed(node: _Node, anchor: Any) -> _Node:
    """Give the new nodes in `node` a position of no width, where `anchor` starts."""
    pending: list[Any] = [node]
    while pending:
        new = pending.pop()
        if not hasattr(new, "lineno"):
            if "lineno" in new._attributes:
                new.lineno = new.end_lineno = anchor.lineno
                new.col_offset = new.end_col_offset = anchor.col_offset
            pending += _children(new)
    return node


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def attribute(owner: ast.expr, name: str) -> ast.Attribute:
    return ast.Attribute(owner, name, ast.Load())


def call(function: ast.expr, *args: ast.expr) -> ast.Call:
    return ast.Call(function, list(args), [])


def parameters(names: Iterable[str]) -> ast.arguments:
    return ast.arguments([], [ast.arg(each) for each in names], None, [], [], None, [])


def function(name: str, given: Iterable[str], body: Block) -> ast.FunctionDef:
    """Return the definition of a function with plain parameters."""
    return ast.FunctionDef(name, parameters(given), body, [], **NO_TYPE_PARAMETERS)


def declared(kind: type[ast.Global | ast.Nonlocal], names: Iterable[str]) -> Block:
    """Return a `global` or `nonlocal` statement for these names, if there are any."""
    names = sorted(names)
    return [kind(names)] if names else []


def made_local(names: Iterable[str]) -> Block:
    """Return a statement that never runs, but makes these names variables of its function."""
    targets: list[ast.expr] = [ast.Name(name, ast.Store()) for name in sorted(names)]
    assignment = ast.Assign(targets, ast.Constant(None))
    return [ast.If(ast.Constant(False), [assignment], [])] if targets else []


NO_TYPE_PARAMETERS: dict[str, Any] = (
    {"type_params": []} if "type_params" in ast.FunctionDef._fields else {}
)

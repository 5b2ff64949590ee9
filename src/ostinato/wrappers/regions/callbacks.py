"""Finds the functions of a script that a library may call, as a launcher calls `main`.

A loop that is entered once needs its gates beforehand, so such a function gets gated code of its
own. That must not reach a compiler of bytecode, and so only functions that use torch get it.
"""

import ast

from ostinato.wrappers.regions import syntax
from ostinato.wrappers.regions.variables import bound_by


def callbacks_in(tree: ast.Module) -> set[tuple[str, int]]:
    """Return the name and first line of each function that is handed over and may be hot."""
    top = list(syntax.walk(tree.body, skip=syntax.CLOSURES))
    nodes = list(syntax.walk(tree.body))
    torchs, ours = _imported_from(nodes, "torch"), _imported_from(nodes, "ostinato")
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    named = {node.id for node in nodes if isinstance(node, ast.Name) and node not in called}
    defined: dict[str, ast.stmt]
    defined = {node.name: node for node in top if isinstance(node, syntax.DEFINITIONS)}
    found = set()
    for function in (node for node in defined.values() if isinstance(node, ast.FunctionDef)):
        # Gated code follows a call through torch's decorators, and `jit` has regions of its own.
        decorators = (_names_in([each]) for each in function.decorator_list)
        if function.name in named or any(each.isdisjoint(torchs | ours) for each in decorators):
            reached = _reached_from(function, defined)
            loops = any(isinstance(node, syntax.LOOPS) for node in syntax.walk(reached))
            if loops and _names_in(reached) & torchs:
                lines = [each.lineno for each in function.decorator_list]
                found.add((function.name, min(lines, default=function.lineno)))
    return found


def _imported_from(nodes: list[ast.AST], package: str) -> set[str]:
    """Return the names that are bound to a package, or to a part of it."""
    statements = (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom))
    return {
        name
        for statement in statements
        for alias in statement.names
        if (getattr(statement, "module", None) or alias.name).partition(".")[0] == package
        for name in bound_by(alias)
    }


def _reached_from(function: ast.FunctionDef, defined: dict[str, ast.stmt]) -> list[ast.AST]:
    """Return a function's statements, and the definitions that they name, directly or not."""
    reached: list[ast.AST] = [*function.body]
    seen = {function.name}
    for node in reached:
        new = sorted((_names_in([node]) & defined.keys()) - seen)
        seen.update(new)
        reached += map(defined.__getitem__, new)
    return reached


def _names_in(nodes: list[ast.AST]) -> set[str]:
    return {node.id for node in syntax.walk(nodes) if isinstance(node, ast.Name)}

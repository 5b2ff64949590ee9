"""Runs the opening lines of a script as they are, so that it is the script that imports torch.

Scripts set variables such as `OMP_NUM_THREADS` there, which torch and NumPy read only once.
"""

import ast
import sys
import warnings
from types import CodeType
from typing import Any

#: These may be hot or hold what is, or else need the module's one table of annotations.
_ENDS_IT = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.For, ast.While, ast.AnnAssign)


def run(tree: ast.Module, file: str, scope: dict[str, Any]) -> tuple[ast.Module, CodeType]:
    """Run statements until torch is imported. Return the rest of the module, and its code."""
    futures = [each for each in tree.body if getattr(each, "module", None) == "__future__"]
    has_docstring = ast.get_docstring(tree) is not None
    count = first = has_docstring + len(futures)
    exec(_compiled(tree.body[:first], file), scope)
    end = _end_of_imports(tree)
    while count < end and "torch" not in sys.modules:
        exec(_compiled([*futures, ast.Pass(), tree.body[count]], file), scope)
        count += 1
    # What has run stays as dead code, since the compiler heeds what a module imports.
    dead = ast.If(ast.Constant(False), [ast.Pass(), *tree.body[first:count]], [])
    rest: list[ast.stmt] = [*futures, dead, *tree.body[count:]]
    return ast.Module(rest, []), _compiled(rest, file)


def _end_of_imports(tree: ast.Module) -> int:
    """Return how many statements reach to the last import before anything that may be hot."""
    end = 0
    for number, statement in enumerate(tree.body, 1):
        nodes = list(ast.walk(statement))
        is_main = isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)
        if is_main or any(isinstance(node, _ENDS_IT) for node in nodes):
            break
        if any(isinstance(node, ast.Import | ast.ImportFrom) for node in nodes):
            end = number
    return end


def _compiled(body: list[ast.stmt], file: str) -> CodeType:
    tree = ast.fix_missing_locations(ast.Module(body, []))
    with warnings.catch_warnings(action="ignore"):  # Python has given them once.
        return compile(tree, file, "exec", dont_inherit=True)

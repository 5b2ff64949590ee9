"""Splits the opening imports from a script, so that they run before ostinato imports torch.

Scripts set variables such as `OMP_NUM_THREADS` there, which torch and NumPy read only once.
"""

import ast
import warnings
from types import CodeType
from typing import NamedTuple

#: These may be hot or hold what is, or else need the module's one table of annotations.
_ENDS_IT = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.For, ast.While, ast.AnnAssign)


class Parts(NamedTuple):
    """Two pieces of code that do, one after the other, what a module does."""

    preamble: CodeType
    rest: CodeType
    tree_of_rest: ast.Module


def split(tree: ast.Module, file: str) -> Parts:
    count = 0
    for number, statement in enumerate(tree.body, 1):
        nodes = list(ast.walk(statement))
        if any(isinstance(node, _ENDS_IT) for node in nodes):
            break
        if any(isinstance(node, ast.Import | ast.ImportFrom) for node in nodes):
            if _is_main_block(statement):
                break
            count = number
    head, body = tree.body[:count], tree.body[count:]
    # The rest keeps the preamble as dead code, since the compiler heeds what a module imports.
    futures = [each for each in head if getattr(each, "module", None) == "__future__"]
    if dead := [each for each in head if each not in futures] or [ast.Pass()] * bool(head):
        body.insert(0, ast.copy_location(ast.If(ast.Constant(False), dead, []), head[-1]))
    trees = ast.Module(head, []), ast.fix_missing_locations(ast.Module([*futures, *body], []))
    with warnings.catch_warnings(action="ignore"):  # Python has given them once.
        preamble, rest = (compile(each, file, "exec", dont_inherit=True) for each in trees)
    return Parts(preamble, rest, trees[1])


def _is_main_block(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)

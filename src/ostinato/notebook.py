"""`%%ostinato`, which does for a cell of IPython what `ostinato run --auto` does for a script.

A magic that ran the cell itself could not await, and would have to imitate IPython's output and
tracebacks. So the first line is made a comment, IPython runs the cell as any other, and its
compiler adds the gates meanwhile.
"""

import ast
import contextlib
import functools
import itertools
import os
import sys
from types import CodeType
from typing import Any

from ostinato import config
from ostinato.report.region_text import describe
from ostinato.wrappers.regions import source, syntax
from ostinato.wrappers.regions.auto import Auto

_MAGIC = "%%ostinato"
_LISTED = 5


def load_ipython_extension(shell: Any) -> None:
    extension = _extensions[shell] = _Extension(shell)
    shell.input_transformers_cleanup.append(_without_magic)
    shell.events.register("pre_run_cell", extension.begin)
    shell.events.register("post_run_cell", extension.end)
    shell.register_magic_function(extension.magic, "cell", "ostinato")


def unload_ipython_extension(shell: Any) -> None:
    extension = _extensions.pop(shell)
    extension.end(None)
    shell.input_transformers_cleanup.remove(_without_magic)
    shell.events.unregister("pre_run_cell", extension.begin)
    shell.events.unregister("post_run_cell", extension.end)
    del shell.magics_manager.magics["cell"]["ostinato"]


class _Extension:
    """Watches the cells of one shell, and runs those that ask for it under `Auto`."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._running: tuple[str, contextlib.ExitStack] | None = None

    def magic(self, line: str, cell: str) -> None:
        """Find the hot code of this cell and of the functions that it calls, and replay it.

        The cell then reports what was replayed, and which lines stay Python.
        """
        from IPython.core.error import UsageError

        if line.strip():
            raise UsageError(f"{_MAGIC} takes no arguments")
        self._shell.run_cell(f"{_MAGIC}\n{cell}")

    def begin(self, info: Any) -> None:
        shell, magics = self._shell, _cell_magics(info.raw_cell)
        if self._running or _MAGIC not in magics or config.is_disabled():
            return
        stack, auto = contextlib.ExitStack(), Auto()
        self._running = info.raw_cell, stack
        stack.callback(self._report, auto)
        stack.enter_context(auto)
        if shell.user_ns is shell.user_global_ns:  # An embedded shell has local variables too.
            stack.callback(setattr, shell, "compile", shell.compile)
            is_timed = [magic.split()[0] for magic in magics if magic != _MAGIC] == ["%%time"]
            shell.compile = _GatingCompiler(shell.compile, auto, shell.user_ns, is_timed)

    def end(self, result: Any) -> None:
        """Stop, unless what has ended is a cell that the running one has run."""
        if self._running and (result is None or result.info.raw_cell == self._running[0]):
            (_, stack), self._running = self._running, None
            stack.close()

    def _report(self, auto: Auto) -> None:
        lines = describe("this cell", auto.summary(), _LISTED, name_of=self._name_of)
        print("ostinato: " + "\n".join(lines), file=sys.stderr)

    def _name_of(self, file: str) -> str:
        label = self._shell.compile.format_code_name(file)
        return label[1] if label else os.path.basename(file)


_extensions: dict[Any, _Extension] = {}


class _GatingCompiler:
    """Stands in for IPython's compiler, which is given a cell's statements one at a time."""

    def __init__(self, compiler: Any, auto: Auto, scope: dict[str, Any], is_timed: bool) -> None:
        self._compiler, self._auto, self._scope, self._is_timed = compiler, auto, scope, is_timed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compiler, name)

    def __call__(self, tree: Any, file: str, mode: str, **options: Any) -> CodeType:
        code = self._compiler(tree, file, mode, **options)
        # Magics compile code for other scopes too. The first from `%%time` is the cell's own.
        is_cell = self.format_code_name(file)
        if file.startswith("<timed "):
            is_cell, self._is_timed = self._is_timed, False
        match tree:
            case ast.Module() if is_cell:
                return self._auto.gate(tree, code, self._scope)
            case ast.Expression(value) | ast.Interactive([ast.Expr(value)]):
                _explore_calls(value)
                explore = functools.partial(self._auto.regions.explore, False)
                return source.with_constant(self._compiler(tree, file, mode, **options), explore)
        return code


def _explore_calls(node: ast.AST) -> None:
    """Lead the calls of an expression, whose value IPython needs, into gated functions."""
    if not isinstance(node, ast.Lambda | ast.GeneratorExp):
        for child in ast.iter_child_nodes(node):
            _explore_calls(child)
    if isinstance(node, ast.Call):
        gate = syntax.attribute(ast.Constant(source.CONSTANT), "__call__")
        node.func = syntax.placed(syntax.call(gate, node.func), node)


def _cell_magics(cell: str) -> list[str]:
    """Return the lines with which a cell begins, if they are cell magics."""
    lines = filter(None, map(str.strip, cell.splitlines()))
    return list(itertools.takewhile(lambda line: line.startswith("%%"), lines))


def _without_magic(lines: list[str]) -> list[str]:
    """Make our line a comment, so that the others keep their numbers. A magic must come first."""
    if not lines or lines[0].strip() != _MAGIC:
        return lines
    return lines[1:] if _cell_magics("".join(lines[1:])) else [f"# {lines[0]}", *lines[1:]]

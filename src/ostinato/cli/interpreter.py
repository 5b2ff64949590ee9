"""Runs a script or a module as `python` does, in a new `__main__`.

Whatever the program raises is left to the interpreter, which alone knows every way to exit.
"""

import ast
import builtins
import importlib.machinery
import importlib.util
import io
import os
import pkgutil
import re
import runpy
import subprocess
import sys
import warnings
from collections.abc import Callable
from types import CodeType, ModuleType, TracebackType
from typing import Any

from ostinato.cli.result import CommandError

#: Runs a module's code in its scope. It is also given the syntax tree, if there is source.
Execute = Callable[[CodeType, dict[str, Any], ast.Module | None], None]

_FOLDER = os.path.dirname(__file__) + os.sep


def run_script(script: str, args: list[str], execute: Execute) -> None:
    """Run a file of source or bytecode, or a folder or a zip file that has a `__main__.py`."""
    path = os.path.join(os.getcwd(), "" if script == "." else script)
    if pkgutil.get_importer(path) is not None:
        _become_main([script, *args], None)
        sys.path.insert(0, os.getcwd() if script == "." else path)
        return _run_module("__main__", execute, alters_argv=False)
    try:
        with io.open_code(path) as file:
            source = file.read()
    except FileNotFoundError:
        raise CommandError(f"there is no file {script}") from None
    except OSError as error:
        raise CommandError(f"{script}: {error.strerror}") from None
    scope = _become_main([script, *args], os.path.dirname(os.path.realpath(path)))
    code, tree = pkgutil.read_code(io.BytesIO(source)), None
    loader: Any = importlib.machinery.SourcelessFileLoader
    if code is None:
        loader, code = importlib.machinery.SourceFileLoader, _compiled(source, path)
        tree = _tree_of(code, source)
    scope.update(__file__=path, __cached__=None, __loader__=loader("__main__", path))
    execute(code, scope, tree)


def run_module(name: str, args: list[str], execute: Execute) -> None:
    """Run a module, as `python -m` does."""
    _become_main(["-m", *args], os.getcwd())
    sys.orig_argv.insert(len(sys.orig_argv) - len(args), name)
    _run_module(name, execute, alters_argv=True)


def hide_our_frames() -> None:
    """Have the exception that is about to end the process shown without the command's frames."""
    theirs = getattr(sys, "excepthook", sys.__excepthook__)

    def hook(kind: Any, error: BaseException, frames: TracebackType | None) -> None:
        sys.excepthook = theirs
        sys.last_traceback = error.__traceback__ = _without_ours(frames)
        try:
            theirs(kind, error, error.__traceback__)
        except BaseException as failure:
            failure.__traceback__ = _without_ours(failure.__traceback__)
            raise

    sys.excepthook = hook


def _without_ours(entry: TracebackType | None) -> TracebackType | None:
    entries = []
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    is_ours = [each.tb_frame.f_code.co_filename.startswith(_FOLDER) for each in entries]
    for at in reversed(range(is_ours.index(True) if any(is_ours) else 0, len(entries))):
        if not is_ours[at]:
            entries[at].tb_next, entry = entry, entries[at]
    return entry


def _become_main(argv: list[str], folder: str | None) -> dict[str, Any]:
    """Set `sys` as it would be at the start of the program, and return its empty scope."""
    python = sys.orig_argv[: -len(sys.argv)]  # The interpreter, and its options.
    if len(python) > 1 and re.fullmatch(r"-[a-zA-Z]*m", python[-1]):
        python[-1:] = [python[-1][:-1]] * (python[-1] != "-m")
    sys.argv, sys.orig_argv = argv, [*python, *argv]
    if not sys.flags.safe_path:
        sys.path[:1] = [folder] if folder else []
    main = ModuleType("__main__")
    vars(main).update({"__annotations__": {}} if sys.version_info < (3, 14) else {})
    vars(main).update(__builtins__=builtins, __loader__=importlib.machinery.BuiltinImporter)
    sys.modules["__main__"] = main
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = main
    return vars(main)


def _run_module(name: str, execute: Execute, alters_argv: bool) -> None:
    """Call the function that `python -m` calls, with `execute` as its `exec`."""
    main = vars(sys.modules["__main__"])

    def in_place_of_exec(code: CodeType, scope: dict[str, Any]) -> None:
        if scope is not main:  # A parent package uses `runpy` as it is imported.
            return exec(code, scope)
        del vars(runpy)["exec"]
        spec = scope["__spec__"]
        source = getattr(spec.loader, "get_source", lambda name: None)(spec.name)
        execute(code, scope, None if source is None else _tree_of(code, source))

    vars(runpy)["exec"] = in_place_of_exec
    try:
        runpy._run_module_as_main(name, alters_argv)  # type: ignore[attr-defined]
    finally:
        vars(runpy).pop("exec", None)


def _compiled(source: bytes, path: str) -> CodeType:
    try:
        importlib.util.decode_source(source)
        return compile(source, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        if not os.path.isfile(path):
            raise
    # Python words some errors in a file otherwise than `compile` does.
    raise SystemExit(subprocess.call([sys.executable, *sys.orig_argv[1:]]))


def _tree_of(code: CodeType, source: str | bytes) -> ast.Module | None:
    """Return the syntax tree of `code`, unless that was compiled from something else."""
    with warnings.catch_warnings(action="ignore"):  # Python has given them once.
        try:
            tree = ast.parse(source, code.co_filename)
            is_same = compile(tree, code.co_filename, "exec", dont_inherit=True) == code
        except (SyntaxError, ValueError, RecursionError):
            return None
    return tree if is_same else None

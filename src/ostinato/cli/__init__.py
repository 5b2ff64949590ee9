"""The command line."""

import argparse
import contextlib
import importlib
import json
import logging
import os
import sys
import traceback
from collections.abc import Iterator, Sequence

from ostinato.cli import arguments
from ostinato.cli.result import COULD_NOT_RUN, INTERRUPTED, OK, CommandError
from ostinato.diagnostics import ReplayError
from ostinato.export.errors import TraceError


def main(argv: Sequence[str] | None = None) -> int:
    options = arguments.parser().parse_args(argv)
    if options.command == "run":
        return _run(options)
    try:
        with _logging(options.verbose):
            return _perform(options)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # The reader closed the pipe, so Python must not flush to it.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return COULD_NOT_RUN
    except (Exception, SystemExit) as error:
        if options.verbose:
            traceback.print_exc()
        message = " ".join(_message(error).split())
        print(f"ostinato: {message}", file=sys.stderr)
        if options.json:
            print(json.dumps({"error": message}))
        return COULD_NOT_RUN


def _run(options: argparse.Namespace) -> int:
    """Run a script, which has standard output and the way that the process ends to itself."""
    from ostinato.cli import scripts

    try:
        _fix_paths(options)
        with _logging(options.verbose):
            scripts.run(options)
    except CommandError as error:
        print(f"ostinato: {error}", file=sys.stderr)
        return COULD_NOT_RUN
    return OK


def _perform(options: argparse.Namespace) -> int:
    """Run a command and print its report."""
    _fix_paths(options)
    command = getattr(importlib.import_module(options.module), options.command)
    with contextlib.redirect_stdout(sys.stderr):
        result = command(options)
    print(json.dumps(result.data, indent=2) if options.json else result.text, flush=True)
    return int(result.status)


def _fix_paths(options: argparse.Namespace) -> None:
    """Check the files to be written, and keep them where they are if the user's code moves."""
    for path in filter(None, map(vars(options).get, ("html", "onnx", "report"))):
        if os.path.isdir(path) or not os.path.isdir(os.path.dirname(path) or "."):
            raise CommandError(f"{path} is not a file in a folder that exists")
    for name in filter(vars(options).get, ("html", "report")):
        setattr(options, name, os.path.abspath(getattr(options, name)))


def _message(error: BaseException) -> str:
    from ostinato.record.sources import Owner, owner_of

    if isinstance(error, CommandError | TraceError | ReplayError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [frame for frame in frames if owner_of(frame.filename) is Owner.USER]
    if isinstance(error, OSError) and error.filename and not own:
        return f"{error.filename}: {error.strerror}"
    where = f" at {os.path.basename(own[-1].filename)}:{own[-1].lineno}" if own else ""
    what = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}{where}: {what} (-v shows the traceback)"


@contextlib.contextmanager
def _logging(verbose: bool) -> Iterator[None]:
    log, handler = logging.getLogger("ostinato"), logging.StreamHandler()
    level = log.level
    if verbose:
        handler.setFormatter(logging.Formatter("ostinato: %(message)s"))
        log.addHandler(handler)
        log.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        if verbose:
            log.removeHandler(handler)
            log.setLevel(level)

"""The commands and their options."""

import argparse
import math
from collections.abc import Callable
from typing import Any, NoReturn

from ostinato.cli.result import COULD_NOT_RUN

_TARGET = (
    "file.py:name or module:name, a function that returns the callable and a tuple of example "
    "arguments, as in `return model, (x,)`"
)
_STATUS = "Exit status: 0 if all is well, 1 if it found a fault, 2 if it could not do its work."


class _Parser(argparse.ArgumentParser):
    """A parser whose usage errors are one line long."""

    def error(self, message: str) -> NoReturn:
        self.exit(COULD_NOT_RUN, f"ostinato: {message} (see {self.prog} --help)\n")


class _Version(argparse.Action):
    """Shows the version, which takes too long to look up for every command."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> NoReturn:
        from importlib.metadata import version

        print(f"ostinato {version('ostinato')}")
        parser.exit()


def parser() -> argparse.ArgumentParser:
    description = "A checked trace-and-replay compiler for PyTorch."
    top = _Parser(prog="ostinato", description=description, epilog=_STATUS)
    top.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = top.add_subparsers(metavar="COMMAND", required=True)

    def command(function: str, help: str, **settings: Any) -> Callable[..., Any]:
        """Add a command. Its function is named, since most commands import torch."""
        module, name = function.split(".")
        settings = {"help": help, "description": help, "epilog": _STATUS} | settings
        own = commands.add_parser(name, **settings)
        own.set_defaults(module=f"ostinato.cli.{module}", command=name)
        own.add_argument("--json", action="store_true", help="report as one JSON object")
        own.add_argument("-v", "--verbose", action="store_true", help="show logs and tracebacks")
        return own.add_argument

    add = command("bench.bench", "time a target eagerly and replayed, and compare the results")
    add("target", metavar="TARGET", help=_TARGET)
    add("--against", choices=["inductor"], help="time torch.compile too")
    add("--seconds", type=_positive(float), default=1.0, help="to time each for (default: 1)")
    add("--threads", type=_positive(int), help="for torch.set_num_threads")
    add("--tolerance", type=_positive(float), help="(default: 1e-4)")

    add = command("replaying.check", "check a target's trace or replays against Python")
    add("target", metavar="TARGET", help=f"{_TARGET}; further tuples are checked too")
    add("--jit", action="store_true", help="check replays under jit, as for a training step")
    add("--tolerance", type=_positive(float), help="(default: 1e-5, or 1e-4 with --jit)")

    add = command("replaying.explain", "say what is recorded, fused, guarded or refused")
    add("target", metavar="TARGET", help=_TARGET)
    add("--html", metavar="OUT", help="write a page with the source, graph, kernels and times")

    add = command(
        "scripts.run",
        "run a script as python would, then report on what was replayed",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]",
        epilog="The exit status is the script's.",
        allow_abbrev=False,
    )
    add("--auto", action="store_true", help="find the hot code and replay it, with no edit")
    add("--report", metavar="OUT", help="write the report there, not to standard error")
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add("argv", metavar="SCRIPT", nargs=argparse.REMAINDER, help="what follows is its arguments")

    add = command("archives.inspect", "describe a saved trace, without running it")
    add("file", metavar="FILE")
    add("--graph", action="store_true", help="show each method's graph")

    add = command("archives.export", "convert a saved trace to ONNX")
    add("file", metavar="FILE")
    add("--onnx", metavar="OUT", required=True, help="the file to write")
    add("--opset", type=_positive(int), help="ONNX's operator set (default: 20)")

    add = command("machine.cache", "show or empty the cache on disk")
    add("action", choices=["info", "clear"])

    command("machine.doctor", "show versions and the processor, and run a self-test")
    return top


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive(text: str) -> float:
        if not 0 < (number := kind(text)) < math.inf:
            raise ValueError
        return number

    positive.__name__ = f"positive {kind.__name__}"  # argparse shows it.
    return positive

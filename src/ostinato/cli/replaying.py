"""`ostinato check` and `ostinato explain`, and bringing a target to the point of replaying."""

import argparse
import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from ostinato import against_eager
from ostinato.cli import targets
from ostinato.cli.result import FOUND_A_FAULT, OK, CommandError, CommandResult, progress
from ostinato.diagnostics import EagerWarning
from ostinato.export.errors import TraceError
from ostinato.report.explain import explain as explain_calls
from ostinato.report.summary import summary
from ostinato.tracing.api import check as check_trace
from ostinato.wrappers import jit
from ostinato.wrappers.function import Arguments, JitFunction
from ostinato.wrappers.module import JitModule


def wrapped(fn: Callable[..., Any], inputs: Sequence[tuple[Any, ...]]) -> Any:
    """Return `fn` under `jit`, after calling it until each of `inputs` replays or is given up."""
    wrapper = fn if isinstance(fn, JitFunction | JitModule) else jit(fn)
    with progress("recording and compiling"), warnings.catch_warnings():
        warnings.simplefilter("ignore", EagerWarning)  # The command's own report has them.
        for args in inputs:
            before = wrapper.stats.replays
            for _ in range(against_eager.MAX_CALLS):
                wrapper(*args)
                if wrapper.stats.replays > before:
                    break
    return wrapper


def explain(options: argparse.Namespace) -> CommandResult:
    example = targets.find(options.target).make()
    wrapper = wrapped(example.fn, example.inputs)
    calls: list[Arguments] = [(args, {}) for args in example.inputs]
    explanation = explain_calls(wrapper._cache, wrapper._as_cached, calls)
    text, data = str(explanation), summary(wrapper._cache) | {"text": str(explanation)}
    if options.html:
        with progress("timing the kernels"):
            explanation.save_html(options.html)
        text += f"\n\nWrote {options.html}."
    return CommandResult(text, data)


def check(options: argparse.Namespace) -> CommandResult:
    example = targets.find(options.target).make()
    with progress("checking"):
        text, problems = (_check_replays if options.jit else _check_trace)(example, options)
    data = {"target": options.target, "ok": not problems, "problems": problems}
    return CommandResult(text, data, FOUND_A_FAULT if problems else OK)


def _check_trace(example: targets.Example, options: argparse.Namespace) -> tuple[str, list[Any]]:
    given = {} if options.tolerance is None else {"check_tolerance": options.tolerance}
    try:
        report = check_trace(against_eager.unwrapped(example.fn), example.inputs, **given)
    except TraceError as error:
        raise CommandError(f"{error} (--jit checks what cannot be traced)") from error
    return str(report), [dataclasses.asdict(problem) for problem in report.problems]


def _check_replays(example: targets.Example, options: argparse.Namespace) -> tuple[str, list[Any]]:
    tolerance = against_eager.TOLERANCE if options.tolerance is None else options.tolerance
    with warnings.catch_warnings(action="ignore", category=EagerWarning):
        problem = against_eager.replay_problem(
            example.fn, example.inputs, tolerance, must_replay=True
        )
    if problem:
        return problem, [{"inputs": "inputs", "kind": "replay", "message": problem}]
    return f"Replays of {options.target} agree with eager.", []

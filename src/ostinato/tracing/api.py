"""`trace`, `trace_module`, `check` and `save`."""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from ostinato._torch.tracing import alone
from ostinato.diagnostics import Source
from ostinato.export.contents import Contents, variant_name
from ostinato.export.errors import TracerWarning
from ostinato.export.files import Target
from ostinato.export.traced_graph import TracedGraph
from ostinato.ir.weights import is_frozen
from ostinato.record.sources import user_line
from ostinato.replay.philox import stream_for
from ostinato.report.checker import Problem, Report, TracingCheckError
from ostinato.tracing.build_trace import Variant, build_variant
from ostinato.tracing.checking import Checker
from ostinato.tracing.function_mode import SizeInData, TraceOptions
from ostinato.tracing.modes import Explorer
from ostinato.tracing.module import TracedMethod, TracedModule, describe_module
from ostinato.tracing.recorder import record
from ostinato.tracing.state import rebinding_undone
from ostinato.tracing.subject import Call, Dynamic, Subject


def trace(
    func: Callable[..., Any],
    example_inputs: Any = None,
    *,
    example_kwarg_inputs: Mapping[str, Any] | None = None,
    check_trace: bool = True,
    check_inputs: Iterable[Any] | None = None,
    check_tolerance: float = 1e-5,
    strict: bool = True,
    dynamic: Dynamic = True,
    rng: Any = None,
) -> TracedModule:
    """Record a function or a module as a fixed program that can be trained, saved and exported.

    `example_inputs` is a tuple of arguments, or a single one. Each of `check_inputs` is another
    such tuple, or a dict if the example has only keywords. Unless `check_trace` is off, the trace
    is compared with Python on all of them. A difference raises `TracingCheckError`, and so does
    whatever the trace could neither check nor repeat, such as a draw from Python's generator.

    Sizes are symbolic; `dynamic=False` fixes them all, and `{argument: [dims]}` frees only those.
    `strict` has no effect, since lists and dicts are traced exactly. `rng` is as for `jit`.
    """
    if example_inputs is None and example_kwarg_inputs is None:
        raise TypeError("ostinato.trace needs example_inputs or example_kwarg_inputs")
    if not isinstance(example_kwarg_inputs, Mapping | None):
        raise TypeError("example_kwarg_inputs must be a dict")
    subject, keywords = _subject(func, rng), example_kwarg_inputs or {}
    example = Call.of(subject, () if example_inputs is None else _args(example_inputs), keywords)
    checks = [
        Call.of(subject, (), inputs)
        if example_inputs is None and isinstance(inputs, Mapping)
        else Call.of(subject, _args(inputs), {} if example_inputs is None else keywords)
        for inputs in _several(check_inputs, "check_inputs")
    ]
    job = _Job(example, checks if check_trace else None, dynamic, check_tolerance)
    return _module(subject, {"forward": job}, rng)


def trace_module(
    mod: nn.Module,
    inputs: Mapping[str, Any],
    *,
    check_trace: bool = True,
    check_inputs: Iterable[Mapping[str, Any]] | None = None,
    check_tolerance: float = 1e-5,
    strict: bool = True,
    example_inputs_is_kwarg: bool = False,
    dynamic: bool | Mapping[str, Dynamic] = True,
    rng: Any = None,
) -> TracedModule:
    """Trace several methods of one module, as `trace` does.

    `inputs`, each of `check_inputs` and a `dynamic` that is a dict go by the methods' names.
    """
    if not isinstance(mod, nn.Module):
        raise TypeError(f"ostinato.trace_module takes a module, not {type(mod).__name__}")
    if not isinstance(inputs, Mapping) or not inputs:
        raise TypeError("ostinato.trace_module takes a dict from method names to example inputs")
    others = _several(check_inputs, "check_inputs")
    for name in (
        n for each in (*others, {} if isinstance(dynamic, bool) else dynamic) for n in each
    ):
        if name not in inputs:
            raise ValueError(f"`{name}` is not among the methods to trace, {list(inputs)}")
    whole, jobs = _subject(mod, rng), {}
    for name in inputs:
        if name != "forward" and hasattr(TracedModule, name):
            raise ValueError(f"a traced module needs the name `{name}` for itself")
        subject = whole if name == "forward" else replace(whole, fn=getattr(mod, name))
        example, *checks = [
            Call.of(subject, (), given[name])
            if example_inputs_is_kwarg
            else Call.of(subject, _args(given[name]), {})
            for given in (inputs, *others)
            if name in given
        ]
        free = dynamic if isinstance(dynamic, bool) else dynamic.get(name, False)
        jobs[name] = _Job(example, checks if check_trace else None, free, check_tolerance)
    return _module(whole, jobs, rng)


def check(
    fn: Callable[..., Any],
    inputs: Iterable[Any],
    *,
    check_tolerance: float = 1e-5,
    dynamic: Dynamic = True,
    rng: Any = None,
) -> Report:
    """Trace `fn` on the first of `inputs`, and compare the trace with Python on each of them."""
    subject = _subject(fn, rng)
    calls = [Call.of(subject, _args(each), {}) for each in _several(inputs, "inputs")]
    if not calls:
        raise ValueError("ostinato.check needs at least one tuple of inputs")
    job = _Job(calls[0], calls[1:], dynamic, check_tolerance)
    with alone(), rebinding_undone(subject.module):
        labels = [f"inputs[{at}]" for at in range(len(calls))]
        return Report(subject.name, job.problems(job.first_variant(), labels))


def save(
    m: TracedModule,
    f: Target,
    _extra_files: Mapping[str, str | bytes] | None = None,
    *,
    source: bool = False,
) -> None:
    """Write a trace to a path or a binary file, as `m.save(f)` does."""
    if not isinstance(m, TracedModule):
        raise TypeError(
            f"ostinato.save takes what ostinato.trace gives, not {type(m).__name__}. "
            "Scripted modules can be traced too."
        )
    m.save(f, _extra_files, source=source)


@dataclass(frozen=True)
class _Job:
    """The tracing and checking of one method."""

    example: Call
    checks: Sequence[Call] | None
    dynamic: Dynamic
    tolerance: float

    def first_variant(self, prefix: str = "") -> Variant:
        """Record the example and build its traced graph. Warn of what that leaves frozen."""
        if not self.tolerance >= 0:
            raise ValueError(f"check_tolerance must not be negative, and {self.tolerance} is")
        self.example.free_dimensions(self.dynamic)
        options, variant = TraceOptions(self.dynamic), None
        while variant is None:
            run = record(self.example, options)
            try:
                variant = build_variant(run, prefix)
            except SizeInData as again:
                options = again.options
        for source, message in variant.frozen:
            where = source or user_line() or Source(sys.argv[0], 0)
            text = message[0].upper() + message[1:]
            warnings.warn_explicit(text, TracerWarning, where.file, where.line)
        return variant

    def variants(self, prefix: str) -> list[Variant]:
        """Return a graph for each grad mode that needs one. Raises `TracingCheckError`."""
        first = self.first_variant(prefix)
        if problems := self.problems(first):
            raise TracingCheckError(Report(self.example.subject.name, problems))
        passes = None if self.checks is None else lambda other: not self.problems(other)
        return Explorer(first, prefix, passes).variants()

    def problems(self, variant: Variant, labels: Sequence[str] = ()) -> tuple[Problem, ...]:
        """Return what the checker finds on the variant's own call and on each of `checks`."""
        if self.checks is None:
            return ()
        checker = Checker(variant, self.tolerance)
        others = (f"check_inputs[{at}]" for at in range(len(self.checks)))
        calls = zip((variant.run.call, *self.checks), labels or ("the example", *others))
        return tuple(problem for call, label in calls for problem in checker.problems(call, label))


def _module(subject: Subject, jobs: Mapping[str, _Job], rng: Any) -> TracedModule:
    module = subject.module
    tensors, modules = ({}, {"": False}) if module is None else describe_module(module)
    graphs: dict[str, TracedGraph] = {}
    outsiders: dict[str, nn.Module] = {}
    for name, job in jobs.items():
        with alone(), rebinding_undone(module):
            variants = job.variants("_" if name == "forward" else f"_{name}_")
        for at, variant in enumerate(variants):
            # A variant must see a tensor that is assigned to the first graph's name for it.
            known = {id(t): path for path, t in variants[0].state.items() if at}
            paths = tuple(known.get(id(tensor), path) for path, tensor in variant.state.items())
            traced = replace(variant.traced, state=paths, cases=tuple(variant.cases))
            graphs[variant_name(name, at)] = traced
            outsiders |= {n: part for n, part in variant.readers.items() if n not in modules}
            for path, tensor in zip(paths, variant.state.values()):
                is_parameter = module is None and isinstance(tensor, nn.Parameter)
                role = (
                    "parameter" if is_parameter else "frozen" if is_frozen(tensor) else "constant"
                )
                tensors.setdefault(path, (role, tensor))
    contents = Contents(subject.name, graphs, tensors, modules, rng, outsiders)
    if "forward" not in jobs:
        return TracedModule(contents)
    with alone():
        given = jobs["forward"].example.tensors[2 * graphs["forward"].philox :]
        example = [tensor.detach().clone() for tensor in given]
    return TracedModule(contents, example=example)


def _subject(fn: Any, rng: Any) -> Subject:
    if not callable(fn):
        raise TypeError(f"only a function or a module can be traced, not {type(fn).__name__}")
    owner = fn.module if isinstance(fn, TracedMethod) else getattr(fn, "__self__", fn)
    is_module = isinstance(owner, nn.Module) and (owner is fn or not inspect.isbuiltin(fn))
    return Subject(fn, owner if is_module else None, stream_for(rng))


def _args(inputs: Any) -> tuple[Any, ...]:
    """Return the arguments. As in `torch.jit.trace`, a list holds several and a dict is one."""
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)


def _several(inputs: Iterable[Any] | None, what: str) -> list[Any]:
    if inputs is None:
        return []
    if isinstance(inputs, torch.Tensor | Mapping | str) or not isinstance(inputs, Iterable):
        raise TypeError(f"{what} is a list with the inputs of each call, such as [(x,), (y,)]")
    return list(inputs)

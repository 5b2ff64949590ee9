"""Runs a program at each stage of the compiler, so that a wrong answer names its stage."""

import contextlib
import functools
import warnings

import torch
from support.agreement import assert_agree, sharing, steps
from support.capture import capture

import ostinato
from ostinato import passes
from ostinato.diagnostics import Unsupported
from ostinato.ir.interpreter import interpret
from ostinato.ir.verify import verify
from ostinato.plan import make_plan
from ostinato.runtime.plans import compile_plan

_RECORDED_ON, _FRESH = 10, 0


def observe(run, arguments):
    torch.manual_seed(0)
    outputs = run(*arguments)
    return outputs, arguments, torch.get_rng_state()


def compare(stage, found, expected, strides):
    """Without `strides`, only values are compared, and neither layouts nor aliasing."""
    (ours, our_arguments, our_state), (theirs, their_arguments, their_state) = found, expected
    assert len(ours) == len(theirs), stage
    for place, (a, b) in enumerate(zip(ours, theirs)):
        assert_agree(a, b, f"{stage}: output {place}")
        assert not strides or strides(a) == strides(b), f"{stage}: the strides of output {place}"
    for place, (a, b) in enumerate(zip(our_arguments, their_arguments)):
        assert_agree(_storage(a), _storage(b), f"{stage}: the memory of argument {place}")
    shared = sharing([*our_arguments, *ours]), sharing(their_arguments + theirs)
    assert not strides or shared[0] == shared[1], f"{stage}: aliasing"
    assert torch.equal(our_state, their_state), f"{stage}: the generator"


def _storage(tensor):
    return tensor.detach().new_empty(0).set_(tensor.untyped_storage())


def _interpreted(graph, *arguments):
    return interpret(graph, arguments)


def _graph_stages(function, arguments):
    graph = capture(function, *arguments)
    verify(graph, functional=False)
    yield "recorded", functools.partial(_interpreted, graph)
    for name, after in passes.stages(graph):
        verify(after, functional=name != "unroll_foreach")
        yield name, functools.partial(_interpreted, after)
    yield "native", compile_plan(make_plan(after))


def check(program):
    """Raises if a stage differs from eager. Otherwise says how `jit` ran it."""
    counted, arguments = program.load()
    function = functools.partial(counted, count=0)
    # Under a dispatch mode, torch gives a gradient's sizes of 1 other strides.
    strides = steps if "autograd.grad" in program.source else torch.Tensor.stride
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            expected = observe(function, arguments(_FRESH))
        except (RuntimeError, IndexError):  # A statement that did not fit had changed a tensor.
            return "invalid"
        # A graph's inputs are apart; it is `jit` that turns aliased arguments into views of one.
        memories = [tensor.untyped_storage().data_ptr() for tensor in arguments(_FRESH)]
        if len(set(memories)) == len(memories):
            try:
                for stage, run in _graph_stages(function, arguments(_RECORDED_ON)):
                    detached = [tensor.detach() for tensor in arguments(_FRESH)]
                    compare(stage, observe(run, detached), expected, strides)
            except Unsupported:
                pass
        jitted = ostinato.jit(counted)
        for count in range(5, 0, -1) if program.source.count("count") > 1 else (0, 0, 0):
            if count == 0 and jitted._cache.stats.programs:
                break
            with contextlib.suppress(RuntimeError):  # At this count, a write may meet its source.
                jitted(*arguments(_RECORDED_ON), count)
        found = observe(lambda *tensors: jitted(*tensors, 0), arguments(_FRESH))
        compare("jit", found, expected, strides)
        compare_gradients(found, expected)
    reasons = [str(w.message) for w in caught if issubclass(w.category, ostinato.EagerWarning)]
    assert not any("as a bug" in reason for reason in reasons), reasons
    if jitted.stats.replays:
        return "replayed"
    return reasons[0].split("\n")[0] if reasons else "recorded again"


def _gradients(outputs, arguments):
    roots = [y.sum() for y in outputs if y.requires_grad]
    leaves = [x for x in arguments if x.requires_grad and x.is_leaf]
    return torch.autograd.grad(roots, leaves, allow_unused=True) if roots and leaves else ()


def compare_gradients(found, expected):
    ours, theirs = ([t.requires_grad for t in (*seen[0], *seen[1])] for seen in (found, expected))
    assert ours == theirs, "jit: requires_grad"
    try:
        wanted = _gradients(*expected[:2])
    except RuntimeError:  # The program overwrote what its backward needs.
        return
    for place, (a, b) in enumerate(zip(_gradients(*found[:2]), wanted, strict=True)):
        assert_agree(a, b, f"jit: gradient {place}")

"""Calls one function eagerly and through `ostinato.jit`, and says how the two compare."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import torch
from support.agreement import (
    ROUNDING,
    assert_agree,
    is_close,
    sharing,
    steps,
    twin,
    with_special_values,
)
from torch.utils._pytree import tree_flatten

import ostinato
from ostinato.diagnostics import EagerWarning
from ostinato.ir.graph import HALF_DTYPES, INTEGER_DTYPES, Type
from ostinato.plan.steps import Call
from ostinato.runtime.plans import CpuExecutable

_EXTRA_RECORDINGS = 4


@dataclass(frozen=True)
class Case:
    """`make()` gives a new function of tensors, and another that lists the state it keeps.

    It is called on `first`, at least `calls` times and until it is compiled, and then on `fresh`.
    """

    label: str
    make: Callable
    first: list
    fresh: list
    backward: str | None = None
    has_values: bool = True
    is_pointwise: bool = False
    calls: int = 2


def gradients(outputs, tensors):
    """Of a fixed sum of the outputs, with uneven weights so that no gradient cancels."""
    roots = [y for y in _tensors(outputs) if y.requires_grad and y.layout == torch.strided]
    wanted = [x for x in tensors if isinstance(x, torch.Tensor) and x.requires_grad]
    if not roots or not wanted:
        return []
    weights = [(torch.arange(y.numel()) % 7 - 2.5).to(y.dtype).view(y.shape) for y in roots]
    return list(torch.autograd.grad(roots, wanted, weights, allow_unused=True))


def _tensors(tree):
    if isinstance(tree, list | tuple):
        return [tensor for branch in tree for tensor in _tensors(branch)]
    return [tree] if isinstance(tree, torch.Tensor) else []


def _observe(function, state, tensors, case):
    """All that a call shows: its result or error, what it changed, and the generator."""
    tensors = [twin(tensor) for tensor in tensors]
    torch.manual_seed(7)
    try:
        outputs = function(*tensors)
        seen = {"outputs": outputs, "sharing": sharing(tensors + _tensors(outputs))}
        seen["requires_grad"] = [tensor.requires_grad for tensor in _tensors(outputs)]
        seen["strides"] = [steps(y) for y in _tensors(outputs) if y.layout == torch.strided]
        if case.backward == "outside":
            seen["gradients"] = gradients(outputs, (*tensors, *state()))
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}
    return seen | {"inputs": tensors, "state": state(), "generator": torch.get_rng_state()}


class _Comparison:
    """Of one call. Where eager is not of one mind, its other answers are right too.

    Its vector and scalar loops disagree on a few gradients at NaN, and its own rounding error can
    exceed the tolerance: so it is asked again, on strided operands and in float64.
    """

    def __init__(self, case, tensors, notes):
        self.case, self.tensors, self.notes = case, tensors, notes

    def check(self, found, expected):
        errors = found.get("error"), expected.get("error")
        assert errors[0] == errors[1], f"{errors[0]} for {errors[1]}"
        for what in expected:
            (ours, shape), (theirs, their_shape) = map(tree_flatten, (found[what], expected[what]))
            assert shape == their_shape, f"{what}: {shape} for {their_shape}"
            for place, (a, b) in enumerate(zip(ours, theirs)):
                if isinstance(b, torch.Tensor) and not self.case.has_values:
                    a, b = (a.shape, a.dtype), (b.shape, b.dtype)
                excused = functools.partial(self._excused, a, b, what, place)
                assert_agree(a, b, f"{what}[{place}]", excused)

    def _excused(self, found, expected, what, place):
        if torch.is_tensor(found) and found.is_complex() and what != "state":
            again = _observe(*self.case.make(), list(map(_widened, self.tensors)), self.case)
            exact = tree_flatten(again[what])[0][place]
            self.notes.add("Nearer the exact answer")
            return (found - exact).abs().max() <= (expected - exact).abs().max()
        if not (torch.is_tensor(found) and found.is_floating_point()):
            return False
        right = is_close(found, expected)
        if found.dtype in HALF_DTYPES:
            right |= self._is_rounding(found, expected, what, place)
            if right.all():
                return right
        for change in (_strided, _widened) if what != "state" else ():
            again = _observe(*self.case.make(), list(map(change, self.tensors)), self.case)
            if what in again:
                right |= is_close(found, tree_flatten(again[what])[0][place])
        if right.all():
            self.notes.add("Eager gives two answers")
            return right
        found, expected = found.to_dense(), expected.to_dense()
        right |= (found.isnan() & expected.isinf()) | (found.isinf() & expected.isnan())
        if right.all():
            self.notes.add("NaN for infinity")
        return right

    def _is_rounding(self, found, expected, what, place):
        """Where 16-bit floats differ by no more than rounding explains.

        A pointwise result must be a rounding of the exact one, but for float32's error. Any other
        may be a rounding away from eager's, or as near the exact answer as eager's is.
        """
        eps = torch.finfo(found.dtype).eps
        ours, theirs = (tensor.detach().to_dense().double() for tensor in (found, expected))
        is_strict = self.case.is_pointwise and not self.case.backward
        near = (ours == theirs) | (ours.isnan() & theirs.isnan())
        if not is_strict:
            near |= (ours - theirs).abs() <= eps * _largest(theirs)
        if near.all() or what == "state":
            self.notes.add("One rounding apart")
            return near
        function, state = self.case.make()
        for tensor in _tensors(state()):
            tensor.data = _widened(tensor.data)
        again = _observe(function, state, list(map(_widened, self.tensors)), self.case)
        if what not in again:
            return near
        self.notes.add("Nearer the exact answer")
        exact = tree_flatten(again[what])[0][place].detach().to_dense().double()
        if is_strict:
            error = ROUNDING[torch.float32] * exact.abs() + torch.finfo(torch.float32).eps
            low, high = ((exact + sign * error).to(found.dtype) for sign in (-1, 1))
            return near | ((low <= found) & (found <= high))
        # After one difference, a backward pass rounds other values, so its error is a new draw.
        error = _largest(theirs - exact) * (2 if self.case.backward else 1)
        return near | ((ours - exact).abs() <= error + eps * _largest(exact))


def _largest(tensor):
    return tensor.nan_to_num(0, 0, 0).abs().max()


def _strided(tensor):
    if tensor.layout != torch.strided:
        return tensor
    return torch.stack([tensor.detach()] * 2, -1)[..., 0].requires_grad_(tensor.requires_grad)


def _widened(tensor):
    wider = {torch.float32: torch.float64, torch.complex64: torch.complex128}
    wider |= dict.fromkeys(HALF_DTYPES, torch.float64)
    return tensor.to(wider.get(tensor.dtype, tensor.dtype))


def _with_extremes(tensor):
    """But for the least integer, on which eager's division traps."""
    copy, limits = twin(tensor), torch.iinfo(tensor.dtype)
    memory = copy.as_strided((Type.of(copy).extent,), (1,))
    memory[::3], memory[1::3] = limits.max, limits.min + 1
    return copy


@contextlib.contextmanager
def _plans():
    """The plans that are compiled inside."""
    plans, real = [], CpuExecutable.__init__

    def noting(self, plan, *args, **kwargs):
        plans.append(plan)
        real(self, plan, *args, **kwargs)

    with mock.patch.object(CpuExecutable, "__init__", noting):
        yield plans


def judge(case, notes):
    """The outcome ("native", "call", "eager", "wrong", "crash" or "invalid"), and its detail.

    Each allowance that the comparison needed is added to `notes`.
    """
    with _plans() as plans, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            theirs = case.make()
        except Exception as error:
            return "invalid", str(error)
        function, state = case.make()
        jitted = ostinato.jit(function)

        def both(tensors):
            expected = _observe(*theirs, tensors, case)
            found = _observe(jitted, state, tensors, case)
            _Comparison(case, tensors, notes).check(found, expected)
            return expected

        stage = "while recording"
        try:
            for call in range(case.calls + _EXTRA_RECORDINGS):
                if call >= case.calls and jitted._cache.stats.programs:
                    break
                if error := both(case.first).get("error"):
                    return "invalid", error
            stage = "on fresh values"
            both(case.fresh)
            if not jitted.stats.replays:  # A size or a branch depends on the values.
                stage = "on the recorded values"
                both(case.first)
            replayed = jitted.stats.replays > 0
            planned = [step for plan in plans for step in plan.steps]
            calls = sorted({str(step.node.op) for step in planned if isinstance(step, Call)})
            if replayed and not calls:  # LAPACK may never return from a NaN
                stage = "on special values"
                both([with_special_values(tensor) for tensor in case.fresh])
                if case.is_pointwise and case.fresh[0].dtype in INTEGER_DTYPES:
                    stage = "on extreme integers"
                    both([_with_extremes(case.fresh[0]), *case.fresh[1:]])
        except AssertionError as error:
            return "wrong", f"{stage}: {error}"
    reasons = [str(w.message) for w in caught if issubclass(w.category, EagerWarning)]
    if faults := [reason for reason in reasons if "as a bug" in reason]:
        return "crash", faults[0]
    if not replayed:
        return "eager", reasons[0] if reasons else "its recordings had not yet agreed"
    return ("call", " ".join(calls)) if calls else ("native", "")


def is_empty(case):
    return any(math.prod(tensor.shape) == 0 for tensor in case.first)

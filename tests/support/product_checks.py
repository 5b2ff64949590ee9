"""Compares products with eager, with every buffer against an unreadable page."""

import pytest
import torch

from ostinato.ir.graph import leaves
from ostinato.plan import make_plan
from ostinato.plan.steps import Call, Product
from ostinato.runtime.plans import compile_plan
from support.guarded_plans import GuardedRun
from support.optimised import optimised, twin
from support.targets import using_isa

every_target = pytest.mark.parametrize(
    ("isa", "dtype"),
    [
        ("avx2", torch.float32),
        ("avx2", torch.float64),
        ("avx512", torch.float32),
        ("generic", torch.float64),
    ],
    ids=str,
)


def whole(*sizes, dtype=torch.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(-3, 4, sizes).to(dtype)


def with_gradients(fn):
    """`fn`'s result and its gradients, as a function of the result's gradient and its operands."""

    def both(gradient, *operands):
        result = fn(*operands)
        return result, *torch.autograd.grad(
            result, [x for x in operands if x.requires_grad], gradient
        )

    return both


def steps(fn, *tensors) -> list[str]:
    """The form of each product, the operator of each call, and the kind of each other step."""
    return [_name(step) for step in make_plan(optimised(fn, *tensors)).steps]


def _name(step) -> str:
    if isinstance(step, Call):
        return str(step.node.op)
    return type(step.form if isinstance(step, Product) else step).__name__


def compiled(fn, *tensors):
    """`fn` as native code for tensors like these. It gives a list, or raises `Exit`."""
    program = compile_plan(make_plan(optimised(fn, *tensors)))
    return lambda *given: program(*map(torch.detach, given))


def run_guarded(fn, *tensors, isa="avx2", at_end=True):
    plan = make_plan(optimised(fn, *tensors))
    assert not any(isinstance(step, Call) for step in plan.steps)
    run = GuardedRun(plan, [], at_end)
    for buffer, tensor in zip(plan.inputs, tensors, strict=True):
        memory = tensor.detach().as_strided((buffer.type.extent,), (1,))
        run.allocate(buffer, buffer.type)
        run.bytes(buffer).view(tensor.dtype).copy_(memory)
    with using_isa(isa):
        return run.run()


def assert_native_as_eager(fn, *tensors, isa="avx2", exact=True):
    expected = [leaf.detach() for leaf in leaves(fn(*map(twin, tensors)))]
    tolerance = {"rtol": 0, "atol": 0} if exact else {}
    for at_end in (True, False):
        found = run_guarded(fn, *tensors, isa=isa, at_end=at_end)
        torch.testing.assert_close(found, expected, equal_nan=True, check_stride=True, **tolerance)

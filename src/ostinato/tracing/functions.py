"""Keeps each `autograd.Function` in a trace as one call into Python, with its own backward."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from ostinato._torch.ops import OpOverload
from ostinato._torch.tracing import apply_function
from ostinato.export.errors import TraceError
from ostinato.export.interpreter import PythonCall
from ostinato.export.structure import CONSTANTS
from ostinato.ir.graph import Node, leaves
from ostinato.patches import Assigned
from ostinato.tracing.notes import Notes

_library = torch.library.Library("ostinato", "FRAGMENT")
_running = threading.local()


class Functions:
    """Shows the recorder each call as the operator `python_call`, which `resolve` replaces."""

    def __init__(self, notes: Notes, real: "Functions | None") -> None:
        self.notes, self._real = notes, real
        self.calls: list[PythonCall] = []
        #: What each call returned, with `Tensor` in the place of each tensor.
        self._returned: dict[int, Any] = {}
        self._inside = False

    def apply(self, function: Any, *args: Any) -> Any:
        """Replace `function.apply(*args)` while a trace is recorded."""
        if self._inside:
            return apply_function(function, *args)
        if function is CheckpointFunction:  # It only trades memory for time.
            return args[0](*args[2:])
        arguments = tuple(Tensor if isinstance(arg, Tensor) else _settled(arg) for arg in args)
        if not all(leaf is Tensor or isinstance(leaf, CONSTANTS) for leaf in leaves(arguments)):
            self.notes.freeze(
                f"the trace will give {function.__name__} these very Python objects at each call",
                fails=False,
            )
        number, tensors = len(self.calls), [arg for arg in args if isinstance(arg, Tensor)]
        self.calls.append(PythonCall(function, arguments))
        outer, _running.functions = getattr(_running, "functions", None), self
        try:
            found = _PYTHON_CALL(number, tensors)
        finally:
            _running.functions = outer
        results = iter(with_history(found, function.__name__, tensors))
        returned = (self._real or self)._returned[number]
        if not isinstance(returned, tuple):
            return next(results) if returned is Tensor else returned
        return tuple(next(results) if each is Tensor else each for each in returned)

    def resolve(self, node: Node) -> Node:
        if node.op is not _PYTHON_CALL:
            return node
        return replace(node, op=self.calls[node.args[0]], args=tuple(node.args[1]))

    def run(self, number: int, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Run the call of this number, as the kernel of `python_call`."""
        call, supply = self.calls[number], iter(tensors)
        with Assigned(self, _inside=True), torch.no_grad():
            args = [next(supply) if arg is Tensor else arg for arg in call.arguments]
            returned = apply_function(call.function, *args)
        found = returned if isinstance(returned, tuple) else (returned,)
        if not all(isinstance(each, (Tensor, *CONSTANTS)) for each in found):
            raise TraceError(f"{call.function.__name__} returns something other than tensors")
        template = tuple(Tensor if isinstance(each, Tensor) else each for each in found)
        self._returned[number] = template if found is returned else template[0]
        return [each.clone() for each in found if isinstance(each, Tensor)]


def with_history(
    results: list[Tensor], name: str, operands: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Return the results of a call that autograd did not see, requiring grad as they would have."""
    return tuple(apply_function(_Opaque, results, name, *operands))


class _Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: list[Tensor], name: str, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.function_name = name
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise TraceError(
            f"a trace cannot differentiate through {ctx.function_name} inside the traced function. "
            "Use ostinato.jit."
        )


def _settled(arg: Any) -> Any:
    """Return `arg` with numbers for its symbols, since a size that goes to Python is fixed."""
    if type(arg) in (list, tuple, torch.Size):
        return type(arg)([_settled(item) for item in arg])
    if isinstance(arg, torch.SymInt | torch.SymFloat | torch.SymBool):
        return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(arg)](arg)
    return arg


def _run(number: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    return _running.functions.run(number, tensors)


def placeholder(name: str, schema: str, kernel: Any, fake: Any, *tags: torch.Tag) -> OpOverload:
    """Define an operator that stands for a call on the tape, and that autograd does not see."""
    _library.define(name + schema, tags=tags)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"ostinato::{name}", fake, lib=_library)
    return getattr(torch.ops.ostinato, name).default


_PYTHON_CALL = placeholder("python_call", "(int number, Tensor[] tensors) -> Tensor[]", _run, _run)

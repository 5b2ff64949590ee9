"""Keeps eager's formulas where torch has others for use under a dispatch mode.

Most of the others only spare an in-place write. Those listed here can give other values or strides,
or skip a check. Each has a test of whether it will do for this call. If not, the modes are hidden,
and eager's formula is recorded with its branches on values as checks. The mode's formula is
preferred because it has no such branches, and is the one that a symbolic run gets.

The gradient of `max`, `min` and `median` over a whole tensor is mended instead. On a CPU, eager
writes it into zeros. Under a mode torch multiplies it by a mask, which turns a gradient that is not
finite into NaN at every other element.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ostinato._torch import autograd as private
from ostinato._torch import stacks
from ostinato._torch.ops import OpOverload
from ostinato._torch.recording import unseen, unseen_by_function_modes
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.graph import leaves
from ostinato.patches import Assigned
from ostinato.record.aliases import Memory
from ostinato.record.scalars import numbers


def _never(*_: Any, **__: Any) -> bool:
    return False


def _is_normal(result: Tensor) -> Tensor:
    """Return whether a product is in the normal range, where eager's formula gives the same."""
    limits, size = torch.finfo(result.dtype), result.abs()
    return ((size >= limits.tiny) & (size <= limits.max)).all()


def _product(x: Tensor, result: Tensor) -> Any:
    has_one_zero = (x == 0).sum() == 1
    return has_one_zero | _is_normal(result) if x.is_contiguous() else has_one_zero


def _products(x: Tensor, result: Tensor) -> Any:
    has_zeros = (x == 0).any()
    return has_zeros | _is_normal(result) if x.is_contiguous() else has_zeros


def _quantiles_in_range(input: Any, q: Any, *_: Any, **__: Any) -> Any:
    return not isinstance(q, Tensor) or ((q >= 0) & (q <= 1)).all()


def _bias_fits(input: Tensor, weight: Tensor, bias: Tensor | None = None, **_: Any) -> bool:
    return bias is None or (bias.dtype == weight.dtype and bias.shape == weight.shape[:-1])


def _mask_fits(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *_: Any, **__: Any
) -> bool:
    if attn_mask is None or query.is_nested:
        return True
    if attn_mask.dim() > max(query.dim(), key.dim()):
        return False
    ones = (1,) * attn_mask.dim()
    by_query = (*ones, *query.shape[:-1], 1)[::-1]
    by_key = (*ones, *key.shape[:-2], 1, key.shape[-2])[::-1]
    sizes = zip(attn_mask.shape[::-1], by_query, by_key)
    # A symbolic run's sizes are symbols, and the real call has passed this test.
    return not any(all(type(n) is int for n in s) and s[0] > max(1, *s[1:]) for s in sizes)


#: By a node's name, the saved tensors that its test takes, and the test.
_NODES: dict[str, tuple[tuple[str, ...], Callable[..., Any]]] = {
    "ProdBackward0": (("self", "result"), _product),
    "ProdBackward1": (("self", "result"), _products),
    "CumprodBackward0": (("self", "result"), _products),
    "MaskedSelectBackward0": (("self",), Tensor.is_contiguous),
    "LinalgDetBackward0": ((), _never),
    "LinalgEigBackward0": ((), _never),
    "LinalgEighBackward0": (("eigenvectors",), lambda vectors: not vectors.is_complex()),
    "LinalgHouseholderProductBackward0": ((), _never),
    "OrmqrBackward0": ((), _never),
}
_DIFFER_ONLY_WITH_GRAD = ("CumprodBackward0", "LinalgDetBackward0")

#: By a function's name, the test, which takes its arguments.
TESTED: dict[str, Callable[..., Any]] = {
    "quantile": _quantiles_in_range,
    "nanquantile": _quantiles_in_range,
    "linear": _bias_fits,
    "scaled_dot_product_attention": _mask_fits,
    # It turns autocast off for `linalg_pinv`, which a mode in plain sight cannot tell.
    "pinverse": lambda *_, **__: not torch.is_autocast_enabled("cpu"),
}
_BACKWARDS = {torch.autograd.grad: "outputs", torch.autograd.backward: "tensors"}
_SOLVERS = {"LinalgEigBackward0": torch.linalg.eig, "LinalgEighBackward0": torch.linalg.eigh}
_EXTREMA = ("MaxBackward1", "MinBackward1", "MedianBackward0", "NanmedianBackward0")
_MAKES_MASK, _APPLIES_MASK = torch.ops.aten.logical_or_.default, torch.ops.aten.mul.Tensor


def surely_passes(name: str, args: Any, kwargs: Any) -> bool:
    """Return whether a call of a `TESTED` function is seen, without any operator, to pass."""
    if name != "linear" or kwargs or not 1 < len(args) < 4:
        return False
    tensors = args[:2] if args[-1] is None else args
    return all(isinstance(arg, Tensor) for arg in tensors) and _bias_fits(*args)


def written_into_zeros(mask: Tensor, share: Tensor) -> Tensor:
    """Return eager's gradient of an extremum, in place of `mask * share`."""
    return torch.where(mask, share, share.new_zeros(())).contiguous()


@functools.cache
def rejection(node_name: str) -> str | None:
    """Return the error of a node that reads its gradient only to reject some values, if any."""
    if solve := _SOLVERS.get(node_name):
        with unseen(), torch.enable_grad():
            matrix = torch.eye(1, dtype=torch.complex64, device="cpu", requires_grad=True)
            try:
                solve(matrix)[1].imag.sum().backward()  # It depends on the eigenvector's phase.
            except RuntimeError as error:
                reraise_interrupt(error)
                return str(error)
    return None


class EagerFormulas:
    """Runs functions, backwards and single nodes so that they compute what they do in eager."""

    def __init__(self, memory: Memory) -> None:
        self._memory, self._tape = memory, memory.tape
        self._node: Any = None
        self._mask: Tensor | None = None

    def call(self, func: Any, name: str, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        """Return `run()`, which calls `func`."""
        if name in ("grad", "backward") and func in _BACKWARDS:
            return self._backward(args[0] if args else kwargs.get(_BACKWARDS[func]), run)
        test = TESTED.get(name.partition(".")[0])
        if test is None or self._passes(lambda: bool(test(*args, **kwargs))):
            return run()
        return self._hidden(run)

    def call_node(self, node: Any, *grads: Tensor | None) -> Any:
        """Call a node of autograd by itself, outside the engine."""
        differs = self._differs(node, self._assumed if self._tape.is_symbolic else bool)
        call = node if callable(node) else node.apply  # as for an `autograd.Function`
        with Assigned(self, _node=node):
            return self._hidden(lambda: call(*grads)) if differs else call(*grads)

    @property
    def has_mask(self) -> bool:
        """Whether the next product may be one that `is_masking`."""
        return self._mask is not None

    def is_masking(self, func: OpOverload, args: Any) -> bool:
        """Return whether `func` masks an extremum's gradient. Ask this of each operator in turn."""
        if func is _MAKES_MASK:
            node = self._node or private.running_node()
            self._mask = args[0] if node and node.name() in _EXTREMA else None
        elif func is _APPLIES_MASK and self._mask is not None:
            mask, self._mask = self._mask, None
            with unseen_by_function_modes():
                return args[0] is mask and mask.is_cpu
        return False

    def _assumed(self, verdict: Any) -> bool:
        """Take a test to pass and record a check of that, since a symbolic run has no values."""
        if not isinstance(verdict, Tensor):
            return verdict
        with self._tape.working():
            numbers.pin(numbers.item(self._tape, self._memory.value_of(verdict), True))
        return True

    def _backward(self, roots: Any, run: Callable[[], Any]) -> Any:
        handles = []
        with self._tape.working(), unseen_by_function_modes():
            for node in private.nodes_below(leaves(roots)):
                if node.name() in _NODES:
                    handles.append(node.register_prehook(functools.partial(self._before, node)))
        try:
            return run()
        finally:
            with self._tape.working():
                for handle in handles:
                    handle.remove()

    def _before(self, node: Any, grads: Any) -> None:
        if self._differs(node, bool):
            self._hide()

    def _differs(self, node: Any, read: Callable[[Any], bool]) -> bool:
        name = node.name()
        if name not in _NODES or (name in _DIFFER_ONLY_WITH_GRAD and not torch.is_grad_enabled()):
            return False
        names, test = _NODES[name]
        saved = [private.saved_as(node, each) for each in names]
        is_unseen = any(tensor is None for tensor in saved)
        return is_unseen or not self._passes(lambda: read(test(*saved)))

    def _passes(self, test: Callable[[], bool]) -> bool:
        """Run a test. One that reads values is recorded, and so becomes a check."""
        if private.is_functorch_active():  # Its tensors get the other formula in eager too.
            return True
        with unseen_by_function_modes(), private.WithoutGrad():
            try:
                return test()
            except (TypeError, AttributeError, IndexError) as error:  # The call itself will fail.
                reraise_interrupt(error)
                return False

    def _hidden(self, run: Callable[[], Any]) -> Any:
        modes = self._hide()
        try:
            return run()
        finally:
            stacks.reveal(modes)

    def _hide(self) -> list[Any]:
        with self._tape.working():
            if not stacks.can_hide():
                self._tape.refuse("it uses an operator that computes otherwise when it is recorded")
        return stacks.hide()

"""Operators that a trace keeps whole, because the parts that torch makes of them fix the sizes."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ostinato._torch import tracing as internals
from ostinato._torch.ops import OpOverload
from ostinato.ir.graph import Node, leaves, substitute
from ostinato.tracing.functions import placeholder, with_history

_SCHEMA = "(int number, Tensor[] tensors, SymInt[] integers) -> Tensor[]"
_running = threading.local()


def _recurrent(x: Tensor, *rest: Any) -> list[Tensor]:
    is_packed = isinstance(rest[0], Tensor) and not rest[0].is_floating_point()
    states, bidirectional = list(leaves(rest[is_packed])), rest[6 + is_packed]
    width = states[0].shape[2] * (1 + bidirectional)
    return [x.new_empty(*x.shape[:-1], width), *map(torch.empty_like, states)]


def _packed(x: Tensor, lengths: Tensor, batch_first: bool) -> list[Tensor]:
    rows, steps = (torch.library.get_ctx().new_dynamic_size() for _ in range(2))
    return [x.new_empty(rows, *x.shape[2:]), lengths.new_empty(steps)]


def _padded(x: Tensor, counts: Tensor, batch_first: bool, _: Any, steps: int) -> list[Tensor]:
    batch = torch.library.get_ctx().new_dynamic_size()
    leading = (batch, steps) if batch_first else (steps, batch)
    return [x.new_empty(*leading, *x.shape[1:]), counts.new_empty(batch)]


#: By name, each with the rule for its results' sizes.
_RULES: dict[str, Callable[..., Sequence[Tensor]]] = {
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), _recurrent),
    "_pack_padded_sequence": _packed,
    "_pad_packed_sequence": _padded,
}


@dataclass(frozen=True)
class _Call:
    """One call of a composite operator, whose `arguments` have `Tensor` and `int` as blanks."""

    op: OpOverload
    arguments: Any

    def filled(self, tensors: Sequence[Any], integers: Sequence[Any]) -> list[Any]:
        supplies = {Tensor: iter(tensors), int: iter(integers)}
        return substitute(self.arguments, lambda blank: next(supplies[blank]), type)


class CompositeOps:
    """Shows the recorder each call as the operator `composite`, which `resolve` replaces."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []

    def call(self, name: str, args: Sequence[Any]) -> Any:
        """Call the function of this name as one operator, or else return NotImplemented."""
        op = internals.overload_for(name, args) if name in _RULES else None
        if op is None:
            return NotImplemented
        tensors = [leaf for leaf in leaves(args) if isinstance(leaf, Tensor)]
        integers = [leaf for leaf in leaves(args) if type(leaf) in (int, torch.SymInt)]
        self.calls.append(_Call(op, _blank(args)))
        _running.calls = self.calls
        shown = _COUNTING if _RULES[name] in (_packed, _padded) else _COMPOSITE
        return with_history(shown(len(self.calls) - 1, tensors, integers), name, tensors)

    def resolve(self, node: Node) -> Node:
        if node.op not in (_COMPOSITE, _COUNTING):
            return node
        call = self.calls[node.args[0]]
        return replace(node, op=call.op, args=tuple(call.filled(*node.args[1:])))


def _blank(arg: Any) -> Any:
    if isinstance(arg, list | tuple):
        return [_blank(item) for item in arg]
    if isinstance(arg, torch.SymFloat | torch.SymBool):
        return float(arg) if isinstance(arg, torch.SymFloat) else bool(arg)
    return Tensor if isinstance(arg, Tensor) else int if type(arg) in (int, torch.SymInt) else arg


def _run(number: int, tensors: Sequence[Tensor], integers: Sequence[int]) -> list[Tensor]:
    call = _running.calls[number]
    with torch.no_grad():
        return [result.clone() for result in leaves(call.op(*call.filled(tensors, integers)))]


def _infer(number: int, tensors: Sequence[Tensor], integers: Sequence[int]) -> list[Tensor]:
    call = _running.calls[number]
    rule = _RULES[call.op.overloadpacket.__name__]
    return list(rule(*call.filled(tensors, integers)))


_COMPOSITE = placeholder("composite", _SCHEMA, _run, _infer)
_COUNTING = placeholder("composite_counting", _SCHEMA, _run, _infer, torch.Tag.dynamic_output_shape)

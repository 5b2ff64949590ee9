"""`nn.LSTM`'s layers, which reach the dispatcher whole, unrolled into their steps.

The backward does not read the forward's workspace. It runs the steps again, which costs nothing
when both are in one graph: the builder computes nothing twice.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ostinato.passes.expr import Expr, concatenate, full, require, sigmoid, tanh, worthwhile
from ostinato.passes.rules.activations import sigmoid_backward, tanh_backward
from ostinato.passes.rules.products import matmul
from ostinato.passes.rules.table import aten, decomposes

_LSTM = 2
# Beyond these, compiling the steps takes too long, or oneDNN's packed weights pay off.
_MOST_STEPS, _MOST_UNITS = 64, 128


@dataclass(frozen=True, slots=True)
class _Step:
    time: int
    h_before: Expr
    c_before: Expr
    gates: tuple[Expr, Expr, Expr, Expr]
    c: Expr
    h: Expr


def _rows(x: Expr) -> Expr:
    return x.reshape((x.sizes[0] * x.sizes[1], x.sizes[2]))


def _at(x: Expr, time: int) -> Expr:
    return x.narrow(0, time, 1).squeeze([0])


def _over_time(pieces: Sequence[Expr], reverse: bool) -> Expr:
    return concatenate([piece.unsqueeze(0) for piece in pieces][:: -1 if reverse else 1], 0)


def _steps(operands: Sequence[Expr], reverse: bool, has_biases: bool) -> list[_Step]:
    x, input_weight, state_weight, input_bias, state_bias, h, c = operands
    (length, batch, _), units = x.sizes, state_weight.sizes[1]
    require(h.sizes == c.sizes == (batch, units))
    worthwhile(length <= _MOST_STEPS and units <= _MOST_UNITS)
    drive = matmul(_rows(x), input_weight.transposed)
    drive = drive + (input_bias + state_bias) if has_biases else drive
    drive = drive.reshape((length, batch, 4 * units))
    steps = []
    for time in range(length)[:: -1 if reverse else 1]:
        sums = matmul(h, state_weight.transposed) + _at(drive, time)
        i, f, g, o = (sums.narrow(1, gate * units, units) for gate in range(4))
        i, f, g, o = sigmoid(i), sigmoid(f), tanh(g), sigmoid(o)
        cell = f * c + i * g
        steps.append(_Step(time, h, c, (i, f, g, o), cell, o * tanh(cell)))
        h, c = steps[-1].h, cell
    return steps


@decomposes(aten.mkldnn_rnn_layer, omits=(3,))
def lstm(*args: Any) -> tuple[Expr, ...]:
    reverse, batch_sizes, mode, _, _, has_biases = args[7:13]
    require(mode == _LSTM and not batch_sizes)
    steps = _steps(args[:7], reverse, has_biases)
    return _over_time([step.h for step in steps], reverse), steps[-1].h, steps[-1].c


@decomposes(aten.mkldnn_rnn_layer_backward, ignores=(7, 8, 9, 22))
def lstm_backward(*args: Any) -> tuple[Expr, ...]:
    x, input_weight, state_weight = args[:3]
    grad_y, grad_h, grad_c, reverse, mode, _, _, has_biases, _, _, batch_sizes = args[10:21]
    require(mode == _LSTM and not batch_sizes)
    steps = _steps(args[:7], reverse, has_biases)
    nothing = full(steps[0].h.sizes, 0, x.dtype)
    grad_h, grad_c = (nothing if grad is None else grad for grad in (grad_h, grad_c))
    slopes = []
    for step in reversed(steps):
        i, f, g, o = step.gates
        grad_h = grad_h if grad_y is None else grad_h + _at(grad_y, step.time)
        grad_c = grad_c + tanh_backward(grad_h * o, tanh(step.c))
        gates = [
            sigmoid_backward(grad_c * g, i),
            sigmoid_backward(grad_c * step.c_before, f),
            tanh_backward(grad_c * i, g),
            sigmoid_backward(grad_h * tanh(step.c), o),
        ]
        slopes.append(concatenate(gates, 1))
        grad_h, grad_c = matmul(slopes[-1], state_weight), grad_c * f
    grad_sums = _rows(_over_time(slopes, not reverse))
    states = _rows(_over_time([step.h_before for step in steps], reverse))
    grad_bias = grad_sums.sum(0, keepdim=False)
    return (
        matmul(grad_sums, input_weight).reshape(x.sizes),
        matmul(grad_sums.transposed, _rows(x)),
        matmul(grad_sums.transposed, states),
        grad_bias,
        grad_bias,
        grad_h,
        grad_c,
    )

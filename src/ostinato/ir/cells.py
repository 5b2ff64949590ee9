"""One step of each kind of recurrent layer, and its gradient.

The formulas use only arithmetic and `Functions`, so they serve both tensors and generated code.
`x` and `h` are the projections of the input and of the hidden state, with an item for each gate.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Parts = Sequence[Any]


class Functions(NamedTuple):
    """What a cell needs besides arithmetic."""

    sigmoid: Callable[..., Any]
    tanh: Callable[..., Any]
    where: Callable[..., Any]


class Cell(NamedTuple):
    """A kind of step, with its counts of gates, of states and of values kept for the gradient."""

    gates: int
    states: int
    kept: int
    #: Takes the functions, `x`, `h` and the old states. Returns the new states and what it keeps.
    forward: Callable[..., tuple[Parts, Parts]]
    #: Takes the functions, what was kept, the old states and the new states' gradients. Returns
    #: the gradients of `x`, of `h` and of the old states, without what reaches those through `h`.
    backward: Callable[..., tuple[Parts, Parts, Parts]]


def _lstm(fn: Functions, x: Parts, h: Parts, old: Parts) -> tuple[Parts, Parts]:
    i, f, o = (fn.sigmoid(x[gate] + h[gate]) for gate in (0, 1, 3))
    g = fn.tanh(x[2] + h[2])
    c = f * old[1] + i * g
    squashed = fn.tanh(c)
    return (o * squashed, c), (i, f, g, o, squashed)


def _lstm_backward(fn: Functions, kept: Parts, old: Parts, grads: Parts) -> Any:
    i, f, g, o, squashed = kept
    of_c = grads[1] + grads[0] * o * (1 - squashed * squashed)
    gates = (
        of_c * g * (1 - i) * i,
        of_c * old[1] * (1 - f) * f,
        of_c * i * (1 - g * g),
        grads[0] * squashed * (1 - o) * o,
    )
    return gates, gates, (0, of_c * f)


def _gru(fn: Functions, x: Parts, h: Parts, old: Parts) -> tuple[Parts, Parts]:
    r, z = fn.sigmoid(x[0] + h[0]), fn.sigmoid(x[1] + h[1])
    n = fn.tanh(x[2] + h[2] * r)
    return ((old[0] - n) * z + n,), (r, z, n, h[2])


def _gru_backward(fn: Functions, kept: Parts, old: Parts, grads: Parts) -> Any:
    (r, z, n, projected), (grad,) = kept, grads
    of_n = (grad - grad * z) * (1 - n * n)
    of_r, of_z = of_n * projected * (1 - r) * r, grad * (old[0] - n) * (1 - z) * z
    return (of_r, of_z, of_n), (of_r, of_z, of_n * r), (grad * z,)


def _tanh(fn: Functions, x: Parts, h: Parts, old: Parts) -> tuple[Parts, Parts]:
    new = (fn.tanh(x[0] + h[0]),)
    return new, new


def _tanh_backward(fn: Functions, kept: Parts, old: Parts, grads: Parts) -> Any:
    gates = (grads[0] * (1 - kept[0] * kept[0]),)
    return gates, gates, (0,)


def _relu(fn: Functions, x: Parts, h: Parts, old: Parts) -> tuple[Parts, Parts]:
    total = x[0] + h[0]
    new = (fn.where(total < 0, 0, total),)
    return new, new


def _relu_backward(fn: Functions, kept: Parts, old: Parts, grads: Parts) -> Any:
    gates = (fn.where(kept[0] <= 0, 0, grads[0]),)
    return gates, gates, (0,)


#: By the name of torch's function for a stack of such layers.
CELLS = {
    "lstm": Cell(4, 2, 5, _lstm, _lstm_backward),
    "gru": Cell(3, 1, 4, _gru, _gru_backward),
    "rnn_tanh": Cell(1, 1, 1, _tanh, _tanh_backward),
    "rnn_relu": Cell(1, 1, 1, _relu, _relu_backward),
}

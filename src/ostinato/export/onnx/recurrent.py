"""Rules for recurrent layers, which become ONNX's own and so serve any length."""

from collections.abc import Sequence
from typing import Any

from ostinato._torch.schemas import aten_name
from ostinato.export.onnx.errors import Untranslatable
from ostinato.export.onnx.rules import Call, rule
from ostinato.export.onnx.values import after, op, sizes_of
from ostinato.ir.sizes import is_symbolic

# For each of ONNX's gates, its place among torch's.
_GATES = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn_tanh": (0,), "rnn_relu": (0,)}


@rule("lstm gru rnn_tanh rnn_relu")
def _stack(call: Call, x: Any, *rest: Any) -> Any:
    if not isinstance(rest[2], bool):
        raise Untranslatable("ONNX has no packed sequences")
    states, weights, has_biases, layers, dropout, trains, both_ways, batch_first = rest
    if dropout and trains and layers > 1:
        raise Untranslatable(
            "ONNX's recurrent layers have no dropout; trace the model in eval mode"
        )
    states = states if isinstance(states, list) else [states]
    directions, count = 1 + both_ways, 4 if has_biases else 2
    if len(weights) != layers * directions * count:
        raise Untranslatable("ONNX's LSTM has no projection")
    if any(map(is_symbolic, sizes_of(x))):  # ONNX Runtime aborts its process at an empty input.
        x = after(call.require(op.Greater(op.Size(x), 0), f"that {call.node.op} gets elements"), x)
    x = op.Transpose(x, perm=[1, 0, 2]) if batch_first else x
    groups = [weights[at : at + count] for at in range(0, len(weights), count)]
    direction, lasts = "bidirectional" if both_ways else "forward", []
    for at in range(0, len(groups), directions):
        firsts = [op.Slice(state, [at], [at + directions]) for state in states]
        mine = groups[at : at + directions]
        x, *last = _layer(aten_name(call.node.op), x, firsts, mine, direction)
        lasts.append(last)
    x = op.Transpose(x, perm=[1, 0, 2]) if batch_first else x
    return x, *(op.Concat(*each, axis=0) for each in zip(*lasts))


@rule("mkldnn_rnn_layer")
def _one_direction(call: Call, x: Any, *rest: Any) -> Any:
    """Translate one layer of an LSTM, as torch runs it on the CPU at fixed sizes."""
    *weights, hidden, cell, backwards, _, _, _, _, has_biases, _, _, _ = rest
    firsts = [op.Unsqueeze(state, [0]) for state in (hidden, cell)]
    direction = "reverse" if backwards else "forward"
    x, *lasts = _layer("lstm", x, firsts, [weights[: 4 if has_biases else 2]], direction)
    return x, *(op.Squeeze(last, [0]) for last in lasts)


def _layer(
    kind: str, x: Any, states: Sequence[Any], groups: Sequence[Any], direction: str
) -> tuple[Any, ...]:
    """Return the output and last states. `groups` has each direction's weights and biases."""
    width = sizes_of(groups[0][1])[1]
    rows = [gate * width + row for gate in _GATES[kind] for row in range(width)]

    def stacked(place: int) -> Any:
        return op.Concat(*(op.Unsqueeze(op.Gather(g[place], rows), [0]) for g in groups), axis=0)

    biases = op.Concat(stacked(2), stacked(3), axis=1) if len(groups[0]) == 4 else None
    operands = x, stacked(0), stacked(1), biases, None, *states
    options = {"hidden_size": width, "direction": direction}
    if kind == "lstm":
        found, *lasts = op.LSTM(*operands, **options)
    elif kind == "gru":
        found, *lasts = op.GRU(*operands, linear_before_reset=1, **options)
    else:
        activations = [kind.removeprefix("rnn_").capitalize()] * len(groups)
        found, *lasts = op.RNN(*operands, activations=activations, **options)
    return op.Reshape(op.Transpose(found, perm=[0, 2, 1, 3]), [0, 0, len(groups) * width]), *lasts

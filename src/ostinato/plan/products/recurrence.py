"""Rules for a recurrent layer's loop over steps, and for its gradient."""

from dataclasses import replace

from ostinato.ir import prims
from ostinato.ir.graph import Value
from ostinato.plan import forms
from ostinato.plan.products.parts import Parts, require, view
from ostinato.plan.steps import Claim


def recur(parts: Parts, cell: str, reverse: bool, *operands: Value) -> None:
    inputs, weight, bias, first = operands
    transposed = view(weight, weight.type.sizes[::-1], weight.type.strides[::-1])
    form, dense = _form(cell, reverse, inputs, first), parts.contiguous
    _claim(parts, form, dense(inputs), _spaced(parts, transposed), dense(bias), dense(first))


def recur_backward(parts: Parts, cell: str, reverse: bool, *operands: Value) -> None:
    inputs, weight, _, first, *rest = operands
    form = forms.RecurrenceGradient(_form(cell, reverse, inputs, first))
    _claim(parts, form, _spaced(parts, weight), *map(parts.contiguous, rest))


def _form(cell: str, reverse: bool, inputs: Value, first: Value) -> forms.Recurrence:
    steps, batch, _ = inputs.type.sizes
    width = first.type.sizes[2]
    require(type(width) is int)
    return forms.Recurrence(inputs.type.dtype, cell, reverse, steps, batch, width)


def _spaced(parts: Parts, weight: Value) -> Value:
    spaced = replace(weight.type, strides=(forms.row_pitch(weight.type.sizes[1]), 1))
    return weight if spaced == weight.type else parts.apply(prims.convert, Value(spaced), weight)


def _claim(parts: Parts, form: object, *reads: Value) -> None:
    result, *fills = filter(None, parts.results)
    require(len(fills) == len(parts.results) - 1)
    layout = result.type.sizes, result.type.strides
    parts.found.append(Claim(form, reads, result, *layout, tuple(fills)))

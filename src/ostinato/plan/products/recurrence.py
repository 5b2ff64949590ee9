"""Rules for a recurrent layer's loop over steps, and for its gradient."""

from ostinato.ir.graph import Value
from ostinato.plan import forms
from ostinato.plan.products.parts import Parts, require, view
from ostinato.plan.steps import Claim


def recur(parts: Parts, cell: str, reverse: bool, *operands: Value) -> None:
    inputs, weight, *rest = operands
    transposed = view(weight, weight.type.sizes[::-1], weight.type.strides[::-1])
    form, dense = _form(cell, reverse, *operands), parts.contiguous
    _claim(parts, form, dense(inputs), _in_panels(parts, transposed), *map(dense, rest))


def recur_backward(parts: Parts, cell: str, reverse: bool, *operands: Value) -> None:
    _, weight, _, _, *rest = operands
    form = forms.RecurrenceGradient(_form(cell, reverse, *operands))
    _claim(parts, form, _in_panels(parts, weight), *map(parts.contiguous, rest))


def _form(cell: str, reverse: bool, *operands: Value) -> forms.Recurrence:
    inputs, _, _, first, counts = (each.type for each in operands[:5])
    _, batch, width = first.sizes
    require(type(width) is int)
    sizes = counts.numel, inputs.sizes[0], batch, width
    return forms.Recurrence(inputs.dtype, cell, reverse, *sizes)


def _in_panels(parts: Parts, weight: Value) -> Value:
    (depth, columns), (down, across) = weight.type.sizes, weight.type.strides
    width = forms.panel_width(columns)
    panels = view(weight, (columns // width, depth, width), (width * across, down, across))
    return parts.contiguous(panels)


def _claim(parts: Parts, form: object, *reads: Value) -> None:
    result, *fills = filter(None, parts.results)
    require(len(fills) == len(parts.results) - 1)
    layout = result.type.sizes, result.type.strides
    parts.found.append(Claim(form, reads, result, *layout, tuple(fills)))

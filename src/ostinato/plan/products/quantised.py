"""The rule for the product inside a quantised layer."""

from ostinato.ir.graph import Value
from ostinato.plan import forms
from ostinato.plan.products.parts import Parts


def byte_product(parts: Parts, steps: Value, zero: Value, weight: Value) -> None:
    (result,) = filter(None, parts.results)
    form = forms.ByteProduct(steps.type.sizes[0], *weight.type.sizes)
    parts.product(form, (parts.contiguous(steps), zero, weight), result, form.m, form.n)

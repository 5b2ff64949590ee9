"""Says which products have kernels at symbolic sizes, and runs some of them an image at a time.

Those are the ones whose only symbolic size is the batch, which call the kernel for one image.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from ostinato.cpu.builder import Module, i32, ptr
from ostinato.cpu.loops.abi import KernelInfo, kernel_function
from ostinato.cpu.matmul.prepacked import Prepacked
from ostinato.cpu.symbolic.parameters import Parameters, abstract
from ostinato.plan import forms
from ostinato.plan.steps import Access, Kernel, Matmul, Product, Ref

#: The forms whose kernels can read their sizes at run time.
_ANY_SIZES = (
    Matmul,
    Prepacked,
    forms.Attention,
    forms.AttentionGradient,
    forms.ByteProduct,
    forms.Recurrence,
    forms.RecurrenceGradient,
    *forms.LINEAR_ALGEBRA,
    forms.Scan,
)


class Images(NamedTuple):
    """A step for one image, how many there are, and the bytes between them in each operand."""

    one: Product
    count: Any
    steps: tuple[Any, ...]


def reads_sizes(form: Any) -> bool:
    """Return whether a form's own kernel can read its symbolic sizes at run time."""
    if not isinstance(form, forms.Convolution | forms.FilterGradient | forms.MaxPool):
        return type(form) in _ANY_SIZES
    axes = form.window.axes
    fixed = [
        number for axis in axes for number in (axis.taps, axis.origin, axis.step, axis.dilation)
    ]
    if not isinstance(form, forms.MaxPool):
        product = form.product
        depth = product.k if isinstance(form, forms.Convolution) else product.n
        fixed += [product.batch[1], product.m, depth]
        if form.channels_last or not (axes[1].stride == 1 or axes[1].size == 1):
            return False
    return all(type(number) is int for number in fixed)


def can_generate(form: Any) -> bool:
    """Return whether a product of this form, whose sizes may be polynomials, can have a kernel."""
    if reads_sizes(form) or not abstract(form)[1]:
        return True
    found = _one_image(form)
    return found is not None and not abstract(found[0])[1]


def by_image(step: Product) -> Images | None:
    """Split a product into a step per image, or return None if more than the batch varies."""
    found = _one_image(step.form) if len(step.epilogue.sizes) > 2 else None
    if found is None:
        return None
    form, strides = found
    operands, ops = list(step.operands[: len(strides)]), []
    places: dict[tuple[Ref, Any], int] = {}
    for op in step.epilogue.ops:
        if type(op.detail) is Access:
            first, *rest = op.detail.strides
            place = step.operands[op.detail.operand], first
            number = places.setdefault(place, len(operands) + len(places))
            op = op._replace(detail=op.detail._replace(operand=number, strides=(0, *rest)))
        ops.append(op)
    count, *sizes = step.epilogue.sizes
    epilogue = Kernel((1, *sizes), tuple(ops))
    counts_images = any(op.name == "index" and op.detail[1][0] for op in ops)
    if counts_images or isinstance(count, int) or abstract((form, epilogue))[1]:
        return None
    operands += [ref for ref, _ in places]
    strides += [stride for _, stride in places]
    steps = tuple(stride * ref.type.dtype.itemsize for stride, ref in zip(strides, operands))
    return Images(
        replace(step, form=form, epilogue=epilogue, operands=tuple(operands)), count, steps
    )


def _one_image(form: Any) -> tuple[Any, list[Any]] | None:
    """Return the form with a first size of 1, and that dimension's stride in each own operand."""
    match form:
        case Matmul(batch=(_, *batch), a_strides=(a, *a_rest), b_strides=(b, *b_rest)):
            one = replace(form, batch=(1, *batch), a_strides=(0, *a_rest), b_strides=(0, *b_rest))
            return one, [a, b]
        case forms.Convolution() | forms.FilterGradient() if found := _one_image(form.product):
            prepared = [0] if isinstance(form, forms.Convolution) and form.prepared else []
            return replace(form, product=found[0]), found[1] + prepared
        case forms.MaxPool(planes=(_, channels)):
            filled = [channels * form.window.pixels] * form.indices
            return replace(form, planes=(1, channels), image_step=0), [form.image_step, *filled]
        case forms.Pool(planes=(_, channels), shape=(rows, columns)):
            filled = [channels * form.pixels] * form.indices
            return replace(form, planes=(1, channels)), [channels * rows * columns, *filled]
        case forms.MaxPoolGradient(planes=(_, channels)):
            return replace(form, planes=(1, channels)), [channels * form.pixels] * 2
    return None


def generate(module: Module, one: KernelInfo, count: Any, steps: tuple[Any, ...]) -> KernelInfo:
    """Emit a loop over images around the kernel for `one` image, whose tasks threads share too."""
    parts = one.tasks
    with kernel_function(module, "images") as b:
        parameters = Parameters(b, len(steps))
        count, steps = parameters.within((count, steps))
        first, last = parameters.share(count * parts)
        given, operands, scratch = b.args[0], b.stack(ptr, len(steps) + 1), b.args[3]
        operands[len(steps)] = scratch
        with b.loop(first // parts, (last + (parts - 1)) // parts) as image:
            for number, step in enumerate(steps):
                operands[number] = given[number] + image * step
            begin, end = b.value(0), b.value(1)
            if parts > 1:
                begin, end = b.max(first - image * parts, 0), b.min(last - image * parts, parts)
            with b.when(b.call(one.name, i32, operands, begin, end, scratch) != 0):
                b.ret(1)
    return KernelInfo("images", scratch=one.scratch)

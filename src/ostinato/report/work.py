"""What a step of a plan is called, whose line it is, and how much it computes and moves."""

import math
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence

from ostinato.cpu.loops.dataflow import analyse
from ostinato.diagnostics import Source
from ostinato.ir.graph import Graph, Type
from ostinato.plan import forms
from ostinato.plan.steps import (
    Access,
    Call,
    Draw,
    Input,
    Kernel,
    Loop,
    Matmul,
    Product,
    Ref,
    Step,
    main_source,
)

_MOVES = frozenset({"load", "store", "literal", "index", "product", "convert", "where", "check"})
_NAMED = 6  # operations


def identity(step: Step) -> Hashable:
    """Return a key under which to keep a step's description. Thousands of loops may share one."""
    return step.kernel if isinstance(step, Loop) else step


def name(step: Step) -> str:
    """Return the label of a step in a profile, such as `loop 32x64: add tanh`."""
    match step:
        case Call():
            return f"call {step.node.op}"
        case Draw():
            return f"{step.name} {_sizes(step.out.type.sizes)}"
        case Loop():
            what = _operations(step.kernel) or _movement(step.kernel)
            return f"loop {_sizes(step.kernel.sizes)}: {what}"
        case Product():
            kind = re.sub("(?<!^)(?=[A-Z])", " ", type(step.form).__name__).lower()
            product = _product(step.form)
            depth = f" over {product.k}" if product else ""
            rest = _operations(step.epilogue)
            return f"{kind} {_sizes(step.epilogue.sizes)}{depth}" + (f": {rest}" if rest else "")


def lines(step: Step, writers: Mapping[int, Source]) -> tuple[Source, ...]:
    """Return the lines that a step comes from. Its time belongs to the first.

    `writers` names the line of a bare copy.
    """
    if main := main_source(step):
        return tuple(dict.fromkeys((main, *step.sources)))
    inputs = [ref.buffer.index for ref in references(step) if isinstance(ref.buffer, Input)]
    return tuple(writers[index] for index in inputs if index in writers)[-1:]


def writers(graph: Graph) -> dict[int, Source]:
    """Return the last line to write each input of a recorded graph, by the input's index."""
    last = {value.root: node.source for node in graph.nodes for value in node.writes}
    return {at: line for at, value in enumerate(graph.inputs) if (line := last.get(value))}


def references(step: Step) -> Sequence[Ref]:
    """Return the memory that a step is given."""
    if isinstance(step, Draw):
        return [each for each in (*step.args, step.out) if isinstance(each, Ref)]
    return step.refs if isinstance(step, Call) else step.operands


def flops(step: Step) -> int | None:
    """Return a step's floating-point operations, or None for an ATen call or a draw.

    A convolution counts as its direct sum, and causal attention as its unmasked part.
    """
    match step:
        case Loop():
            return _kernel_flops(step.kernel)
        case Product():
            return 2 * _multiply_adds(step.form) + _kernel_flops(step.epilogue)
    return None


def traffic(step: Step) -> int:
    """Return the bytes that a step reads and writes, counting each element once."""
    match step:
        case Call():
            return _bytes(each.type for each in (*step.refs, *step.results) if each)
        case Draw():
            return _bytes([step.out.type])
        case Loop():
            return _kernel_bytes(step.kernel)
        case Product():
            accesses = [op.detail for op in step.epilogue.ops if isinstance(op.detail, Access)]
            own = step.operands[: min((each.operand for each in accesses), default=None)]
            return _bytes(ref.type for ref in own) + _kernel_bytes(step.epilogue)


def _sizes(sizes: Iterable[int]) -> str:
    return "x".join(str(size) for size in sizes if size != 1) or "1"


def _operations(kernel: Kernel) -> str:
    names = list(dict.fromkeys(op.name for op in kernel.ops if op.name not in _MOVES))
    return " ".join(names[:_NAMED]) + " ..." * (len(names) > _NAMED)


def _movement(kernel: Kernel) -> str:
    """Return the name for a kernel that only moves elements."""
    indexed = {op.name for op in kernel.ops if isinstance(op.detail, Access) and op.detail.terms}
    return "scatter" if "store" in indexed else "gather" if indexed else "copy"


def _product(form: Hashable) -> Matmul | None:
    if isinstance(form, forms.Convolution | forms.FilterGradient):
        return form.product
    return form if isinstance(form, Matmul) else None


def _multiply_adds(form: Hashable) -> int:
    if product := _product(form):
        repeats = form.images if isinstance(form, forms.FilterGradient) else 1
        return repeats * math.prod(product.batch) * product.m * product.n * product.k
    if isinstance(form, forms.ByteProduct):
        return form.m * form.n * form.k
    if isinstance(form, forms.RecurrenceGradient):
        return form.forward.multiply_adds
    if isinstance(form, forms.Substitution):
        return math.prod(form.batch) * len(form.sweeps) * form.n**2 * form.columns // 2
    if isinstance(form, forms.Cholesky | forms.Lu):
        return math.prod(form.batch) * form.n**3 // (3 if isinstance(form, forms.Lu) else 6)
    if isinstance(form, forms.Recurrence):
        return form.multiply_adds
    if isinstance(form, forms.AttentionGradient):
        return _multiply_adds(form.forward) // 2 * 5
    if isinstance(form, forms.Attention):
        diagonal = min(form.queries, form.keys) if form.causal else 0
        hidden = diagonal * form.keys - diagonal * (diagonal + 1) // 2
        return 2 * math.prod(form.batch) * (form.queries * form.keys - hidden) * form.width
    return 0


def _volume(kernel: Kernel, dims: Iterable[int]) -> int:
    return math.prod(kernel.sizes[dim] for dim in dims)


def _kernel_flops(kernel: Kernel) -> int:
    dims = analyse(kernel).dims
    return sum(
        _volume(kernel, dims[line].union(*(dims[arg] for arg in op.args)))
        for line, op in enumerate(kernel.ops)
        if op.dtype.is_floating_point and op.name not in _MOVES
    )


def _kernel_bytes(kernel: Kernel) -> int:
    return sum(
        _volume(kernel, dims) * op.dtype.itemsize
        for op, dims in zip(kernel.ops, analyse(kernel).dims)
        if isinstance(op.detail, Access)
    )


def _bytes(types: Iterable[Type]) -> int:
    plain = (type_ for type_ in types if not type_.opaque)
    return sum(min(type_.numel, type_.extent) * type_.dtype.itemsize for type_ in plain)

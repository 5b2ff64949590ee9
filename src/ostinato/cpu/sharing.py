"""Estimates the work in steps, to decide whether and how to share it among threads.

Each launch that threads share waits for the slowest, which on a busy machine can take a thousand
times as long as a small plan does. So a plan that would share little shares nothing.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from ostinato.cpu.matmul.costs import PARALLEL
from ostinato.cpu.matmul.prepacked import Prepacked
from ostinato.cpu.target import MAX_THREADS
from ostinato.ir.cells import CELLS
from ostinato.ir.polynomial import typical
from ostinato.plan import forms
from ostinato.plan.pending import weight_of
from ostinato.plan.steps import Draw, Kernel, Loop, Matmul, Product

# `_AMPLE` cycles are worth sharing in any plan. Fewer must be `_LEAST_PART` of the plan's work.
_AMPLE, _LEAST_PART = 1_000_000, 0.4
_OPERATIONS_PER_CYCLE = 16
# To read an element of a weight from memory takes as long as so many operations.
_OPERATIONS_PER_ELEMENT = 12
_BRIEF = 10_000_000


def is_brief(steps: Iterable[Loop | Product | Draw]) -> bool:
    """Return whether steps take so few cycles that unoptimised code will do at first."""
    return sum(map(work_of, steps)) < _BRIEF


def work_of(step: Loop | Product | Draw) -> float:
    """Return roughly the cycles of a step's arithmetic, at typical sizes."""
    if isinstance(step, Product):
        return _kernel_cycles(step.epilogue, typical(_depth(step.form)))
    return cycles_of(step)


def is_worth_threads(spreads: Mapping[Any, bool]) -> bool:
    """Return whether a plan should use threads. `spreads` says which steps have several tasks."""
    cycles = {step: cycles_of(step, spread) for step, spread in spreads.items()}
    shared = sum(cycles[step] for step, spread in spreads.items() if spread)
    return shared >= min(_AMPLE, _LEAST_PART * sum(cycles.values()))


def cycles_of(step: Loop | Product | Draw, spread: bool = True) -> float:
    """Return roughly how long a step takes one thread, at typical sizes."""
    match step:
        case Loop():
            return _kernel_cycles(step.kernel)
        case Product(form=Matmul(k=depth)):
            return _kernel_cycles(step.epilogue, typical(depth))
        case Product():
            return _AMPLE if spread else _kernel_cycles(step.epilogue)
        case Draw():
            return typical(step.out.type.numel)


def _kernel_cycles(kernel: Kernel, more_operations: int = 0) -> float:
    operations = more_operations + sum(weight_of(op.name) for op in kernel.ops)
    return math.prod(map(typical, kernel.sizes)) * operations / _OPERATIONS_PER_CYCLE


def symbolic_tasks(work: Any, each: int) -> Any:
    """Return into how many tasks of at least `each` to cut `work`, which may be a polynomial."""
    if isinstance(work, int):
        return max(1, min(work // each, MAX_THREADS))
    return work.domain.variable(symbolic_tasks, work, each)


def product_tasks(step: Product) -> Any:
    """Return the number of tasks for a product with symbolic sizes."""
    work = math.prod(step.epilogue.sizes) * (_depth(step.form) + _OPERATIONS_PER_CYCLE)
    form = step.form.product if isinstance(step.form, Prepacked) else step.form
    if isinstance(form, Matmul):
        sizes = (size for size in (form.m * form.k, form.k * form.n) if isinstance(size, int))
        work += _OPERATIONS_PER_ELEMENT * max(sizes, default=0)
    return symbolic_tasks(work, PARALLEL * _OPERATIONS_PER_CYCLE // 2)


def _depth(form: Any) -> Any:
    """Return about how many multiply-adds go into each result of a product."""
    match form:
        case Matmul():
            return form.k
        case Prepacked() | forms.Convolution() | forms.FilterGradient():
            return form.product.k
        case forms.ByteProduct():
            return form.k // 2
        case forms.Attention():
            return 3 * form.keys
        case forms.AttentionGradient():
            return 6 * form.forward.keys
        case forms.Recurrence():
            return CELLS[form.cell].gates * form.width
        case forms.RecurrenceGradient():
            return form.forward.width
        case forms.Cholesky() | forms.Lu() | forms.Substitution():
            return 4 * (form.n + _OPERATIONS_PER_CYCLE)
    return _OPERATIONS_PER_CYCLE

"""The launches of steps whose sizes are polynomials."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ostinato.cpu import target
from ostinato.cpu.builder import Module
from ostinato.cpu.kernels import GENERATORS, Compiler, Launch
from ostinato.cpu.loops import Epilogue, Piece
from ostinato.cpu.loops.schedule import MIN_TASKS, TASK_COST
from ostinato.cpu.matmul.costs import PARALLEL
from ostinato.cpu.symbolic import images, loops, matmul
from ostinato.cpu.symbolic.parameters import abstract
from ostinato.diagnostics import Unsupported
from ostinato.ir.polynomial import Derived, Domain, Polynomial
from ostinato.plan import forms
from ostinato.plan.stages import weight_of
from ostinato.plan.steps import Constant, Loop, Matmul, Product, Ref, Step

# Multiply-adds in a cycle, about.
_PRODUCTS_PER_CYCLE = 16


class NoKernel(Unsupported):
    """What was fused into a product leaves it without a kernel for all sizes."""


class SymbolicCompiler(Compiler):
    """`cells` has the address of each number that its kernels read, and what belongs there."""

    def __init__(self, domain: Domain, steps: Sequence[Step]) -> None:
        kernels = (step.kernel for step in steps if isinstance(step, Loop))
        super().__init__({kernel for kernel in kernels if not abstract(kernel)[1]})
        self.cells: list[tuple[int, Any, torch.dtype]] = []
        self._domain = domain
        self._least = domain.at(dict.fromkeys(domain.names, 2))

    def constant(self, numbers: list[Any], dtype: torch.dtype) -> Ref:
        varies = [type(number) in (Polynomial, Derived) for number in numbers]
        ref = super().constant([0 if v else number for v, number in zip(varies, numbers)], dtype)
        assert isinstance(ref.buffer, Constant)
        first = ref.buffer.tensor.data_ptr()
        self.cells += [
            (first + at * dtype.itemsize, number, dtype)
            for at, number in enumerate(numbers)
            if varies[at]
        ]
        return ref

    def loop(self, step: Loop) -> list[Launch]:
        kernel, sizes = abstract(step.kernel)
        if not sizes:
            return super().loop(step)
        # Only a sum of products is sure to be least where its symbols are.
        least = tuple(self._least(size) if _grows(size) else 1 for size in step.kernel.sizes)
        layout = loops.choose(kernel, least, target.current())
        key = kernel, layout, loops.may_be_short(kernel, layout, least), len(step.operands)
        work = math.prod(step.kernel.sizes) * sum(weight_of(op.name) for op in kernel.ops)
        each = MIN_TASKS * TASK_COST * layout.count // 2
        tasks = 1 if layout.shared is None else self._tasks(work, each)
        return self._bound(key, lambda m: [loops.generate(m, *key)], step.operands, tasks, sizes)

    def product(self, step: Product) -> list[Launch]:
        (form, kernel), sizes = abstract((step.form, step.epilogue))
        if not sizes:
            return super().product(step)
        work = math.prod(step.epilogue.sizes) * (_depth(step.form) + _PRODUCTS_PER_CYCLE)
        tasks = self._tasks(work, PARALLEL * _PRODUCTS_PER_CYCLE // 2)
        if found := images.by_image(step):
            return self._by_image(found, tasks)
        if type(form) is not Matmul:
            raise NoKernel("a product's epilogue depends on a size that varies")
        key = form, Epilogue(kernel, len(step.operands))
        return self._bound(key, lambda m: matmul.generate(m, *key), step.operands, tasks, sizes)

    def _by_image(self, found: images.Images, tasks: Any) -> list[Launch]:
        step = found.one
        epilogue = Epilogue(step.epilogue, len(step.operands))
        shape, sizes = abstract((found.count, found.steps))

        def generate(module: Module) -> list[Piece]:
            one = GENERATORS[type(step.form)]
            return images.generate(module, lambda m: one(m, step.form, epilogue), *shape)

        return self._bound((step.form, epilogue, shape), generate, step.operands, tasks, sizes)

    def _bound(
        self,
        key: Hashable,
        generate: Callable[[Module], list[Piece]],
        operands: tuple[Ref, ...],
        tasks: Any,
        sizes: list[Polynomial],
    ) -> list[Launch]:
        parameters = self.constant([tasks, *sizes], torch.int64)
        (launch,) = self.bind(("any size", key), generate, (*operands, parameters))
        return [replace(launch, tasks=tasks)]

    def _tasks(self, work: Any, each: int) -> Any:
        if isinstance(work, int):
            return _task_count(work, each)
        return self._domain.variable(_task_count, work, each)


def _task_count(work: int, each: int) -> int:
    return max(1, min(work // each, target.MAX_THREADS))


def _grows(size: Any) -> bool:
    if isinstance(size, int):
        return True
    count = len(size.domain.names)
    terms = size.terms.items()
    return all(not names or (factor > 0 and max(names) < count) for names, factor in terms)


def _depth(form: Any) -> Any:
    """About how many multiply-adds go into each result."""
    match form:
        case Matmul():
            return form.k
        case forms.Convolution() | forms.FilterGradient():
            return form.product.k
        case forms.Attention():
            return 3 * form.keys
        case forms.AttentionGradient():
            return 6 * form.forward.keys
    return _PRODUCTS_PER_CYCLE

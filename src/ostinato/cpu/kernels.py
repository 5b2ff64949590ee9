"""Compiles the steps of a plan to native code, each distinct kernel once.

All kernels have the signature that `loops.abi` describes.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import astuple, replace
from typing import Any, TypeVar

import torch

from ostinato._torch.generator import STATE_BYTES
from ostinato.cpu import attention, byte_product, linker, random, recurrence, scan, target
from ostinato.cpu.builder import DTYPES, Module, f64, i32, i64
from ostinato.cpu.conv import pooling, products
from ostinato.cpu.linalg import factorisations, substitution
from ostinato.cpu.loops import nest
from ostinato.cpu.loops.abi import KernelInfo, kernel_function, operand
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.loops.schedule import choose_schedule
from ostinato.cpu.matmul import driver, prepacked
from ostinato.cpu.sharing import is_brief, is_worth_threads, product_tasks
from ostinato.cpu.symbolic import images
from ostinato.cpu.symbolic import loops as symbolic_loops
from ostinato.cpu.symbolic.parameters import abstract
from ostinato.diagnostics import Unsupported
from ostinato.ir.graph import Type
from ostinato.ir.immutable import immutable
from ostinato.ir.polynomial import VARYING, Domain, Polynomial, lower_bound
from ostinato.ir.prims import PRIMS
from ostinato.plan import forms
from ostinato.plan.axes import same_layout
from ostinato.plan.steps import Call, Constant, Draw, Kernel, Loop, Matmul, Plan, Product, Ref, Step

T = TypeVar("T")
Generator = Callable[[Module], KernelInfo]

GENERATORS: dict[type, Callable[[Module, Any, Epilogue], KernelInfo]] = {
    Matmul: driver.generate,
    prepacked.Prepacked: prepacked.generate,
    forms.Convolution: products.convolution,
    forms.FilterGradient: products.filter_gradient,
    forms.MaxPool: pooling.max_pool,
    forms.Pool: pooling.pool,
    forms.MaxPoolGradient: pooling.max_pool_gradient,
    forms.Attention: attention.attention,
    forms.AttentionGradient: attention.attention_gradient,
    forms.ByteProduct: byte_product.generate,
    forms.Scan: scan.generate,
    forms.Recurrence: recurrence.generate,
    forms.RecurrenceGradient: recurrence.generate,
    forms.Cholesky: factorisations.cholesky,
    forms.Lu: factorisations.lu,
    forms.Substitution: substitution.generate,
}
#: For the forms whose kernels take a prepared copy of a constant operand.
_PREPARERS: dict[type, Callable[[Product], Product]] = {
    Matmul: prepacked.packed_once,
    forms.ByteProduct: byte_product.with_packed_weight,
    forms.Convolution: products.with_prepared_filters,
}


@immutable()
class Launch:
    """One call of a kernel. Its tasks may run in any order, on any threads.

    `name` is a function of `code`. `operands` may lie in `Constant` buffers that the plan does not
    mention. Each thread needs `scratch` aligned bytes of its own.
    """

    code: linker.Code
    name: str
    operands: tuple[Ref, ...]
    tasks: int = 1
    scratch: int = 0
    alone: bool = False  # the calling thread runs all the tasks

    @property
    def address(self) -> int:
        return self.code.address(self.name)

    @property
    def spreads(self) -> bool:
        """Whether threads may share the launch. The number of tasks may be symbolic."""
        return not self.alone and (not isinstance(self.tasks, int) or self.tasks > 1)


Launches = dict[Step, Launch]


class NoKernel(Unsupported):
    """A product has no kernel for symbolic sizes, because of what was fused into it."""


def compile_kernels(plan: Plan) -> Launches:
    """Compile a plan of fixed sizes. It uses threads only if that pays for the plan as a whole."""
    launches = Compiler(plan).launches()
    if is_worth_threads({step: launch.spreads for step, launch in launches.items()}):
        return launches
    return {step: replace(launch, alone=True) for step, launch in launches.items()}


class Compiler:
    """Compiles the steps of one plan, whose sizes may be polynomials of a `domain`.

    Each polynomial in a step becomes a parameter, which the kernel reads at run time. A step of
    fixed sizes has no parameters.
    """

    def __init__(self, plan: Plan, domain: Domain | None = None) -> None:
        #: The address, value and dtype of each number in a `constant` that depends on sizes.
        self.cells: list[tuple[int, Any, torch.dtype]] = []
        self._domain = domain
        steps = (*plan.steps, *(loop for _, loop in plan.undo))
        self._steps = [step for step in steps if not isinstance(step, Call)]
        self._built: dict[Hashable, tuple[linker.Code, KernelInfo]] = {}
        #: The first launch of each kernel, by the kernel's `id` and its number of operands.
        self._first_loops: dict[tuple[int, int], Launch] = {}
        self._is_brief = is_brief(self._steps)
        # Kernels that differ only in their length, as an optimizer's do, share one function.
        kernels = {step.kernel for step in steps if isinstance(step, Loop)}
        templates = {k: nest.for_any_length(k) for k in kernels if not self._abstract(k)[1]}
        uses = Counter(templates.values())
        self._templates = {kernel: t for kernel, t in templates.items() if t and uses[t] > 1}

    def launches(self) -> Launches:
        """Return the launch of each step but the ATen calls, and of each loop that undoes one."""
        self._first_loops.clear()
        launches: Launches = {step: self._launch(step) for step in self._steps}
        linker.link([code for code, _ in self._built.values()], quick=self._is_brief)
        return launches

    def _launch(self, step: Loop | Product | Draw) -> Launch:
        match step:
            case Loop():
                key = id(step.kernel), len(step.operands)
                first = self._first_loops.get(key)
                if first is None:
                    first = self._first_loops[key] = self._loop(step)
                operands = step.operands + first.operands[len(step.operands) :]
                return Launch(first.code, first.name, operands, first.tasks, first.scratch)
            case Product():
                return self._product(step)
            case Draw():
                return self._draw(step)

    def constant(self, numbers: Sequence[Any], dtype: torch.dtype) -> Ref:
        """Return an operand that holds `numbers`. Any that depend on sizes go in `cells`."""
        known = [0 if type(number) in VARYING else number for number in numbers]
        tensor = torch.tensor(known, dtype=dtype, device="cpu")
        self.cells += [
            (tensor.data_ptr() + at * dtype.itemsize, number, dtype)
            for at, number in enumerate(numbers)
            if type(number) in VARYING
        ]
        return Ref(Constant(tensor), Type.of(tensor))

    def _abstract(self, description: T) -> tuple[T, list[Polynomial]]:
        """Call `abstract`, unless the plan has fixed sizes and so needs no search."""
        return abstract(description) if self._domain else (description, [])

    def _loop(self, step: Loop) -> Launch:
        kernel, sizes = self._abstract(step.kernel)
        if sizes:
            return self._symbolic_loop(step, kernel, sizes)
        template = self._templates.get(kernel)
        key = (template or kernel, template is not None)
        launch = self._bind(key, lambda module: nest.generate(module, *key), step.operands)
        if template is None:
            return launch
        tasks = choose_schedule(kernel, target.current(), any_length=True)[1].tasks
        shape = self.constant([*kernel.sizes, tasks], torch.int64)
        return replace(launch, operands=(*step.operands, shape), tasks=tasks)

    def _symbolic_loop(self, step: Loop, kernel: Kernel, sizes: list[Polynomial]) -> Launch:
        least = tuple(map(lower_bound, step.kernel.sizes))
        schedule = symbolic_loops.choose(kernel, least, target.current())
        short = symbolic_loops.may_be_short(kernel, schedule, least)
        key = kernel, schedule, short, len(step.operands)
        parameters = [symbolic_loops.count_tasks(step.kernel, schedule), *sizes]
        return self._bind(
            key, lambda module: symbolic_loops.generate(module, *key), step.operands, parameters
        )

    def _product(self, step: Product) -> Launch:
        if prepare := _PREPARERS.get(type(step.form)):
            step = prepare(step)
        (form, kernel), sizes = self._abstract((step.form, step.epilogue))
        parameters = [product_tasks(step), *sizes] if sizes else []
        if sizes and (found := images.by_image(step)):
            return self._by_image(found, parameters[0])
        if sizes and not images.reads_sizes(step.form):
            raise NoKernel("a product's epilogue depends on a size that varies")
        generate = GENERATORS[type(form)]
        key = form, Epilogue(kernel, len(step.operands))
        return self._bind(key, lambda module: generate(module, *key), step.operands, parameters)

    def _by_image(self, found: images.Images, tasks: Any) -> Launch:
        step = found.one
        key = step.form, Epilogue(step.epilogue, len(step.operands))
        shape, sizes = abstract((found.count, found.steps))

        def generate(module: Module) -> KernelInfo:
            return images.generate(module, GENERATORS[type(step.form)](module, *key), *shape)

        return self._bind((*key, shape), generate, step.operands, [tasks, *sizes])

    def _draw(self, step: Draw) -> Launch:
        prim, type_ = PRIMS[step.name], step.out.type
        dtype = type_.dtype
        contiguous = same_layout(type_, Type.contiguous(dtype, type_.sizes))
        if not random.supports(prim, dtype):
            source = step.sources[0] if step.sources else None
            raise Unsupported(f"this torch draws `{prim}` numbers in an unknown way", source)

        tasks = random.count_tasks(prim, DTYPES[dtype], type_.numel, contiguous)

        def generate(module: Module) -> KernelInfo:
            with kernel_function(module, "draw") as b:
                out, count = operand(b, 0, DTYPES[dtype]), operand(b, 1, i64)[0]
                parameters = [operand(b, 2 + n, f64)[0] for n in range(len(step.args))]
                if tasks > 1:
                    rejected = random.draw_tasks(b, prim, out, count, *parameters)
                else:
                    rejected = random.draw(b, prim, out, count, *parameters, contiguous=contiguous)
                b.ret(rejected.to(i32))
            return KernelInfo("draw", tasks, STATE_BYTES if tasks > 1 else 0)

        parameters = [
            a if isinstance(a, Ref) else self.constant([a], torch.float64) for a in step.args
        ]
        operands = (step.out, self.constant([type_.numel], torch.int64), *parameters)
        return self._bind((prim, dtype, contiguous, tasks), generate, operands)

    def _bind(
        self,
        key: Hashable,
        generate: Generator,
        operands: tuple[Ref, ...],
        parameters: Sequence[Any] = (),
    ) -> Launch:
        """Return the launch on `operands` of the code that `key` describes, compiling it if new.

        `parameters`, if there are any, are the number of tasks and then the symbolic sizes.
        """
        built = self._built.get(key)
        if built is None:
            # A summary is kept with the code, as `generate` does not run for code from a cache.
            code = linker.request(
                ("kernel", key), lambda module: astuple(generate(module)), quick=self._is_brief
            )
            built = self._built[key] = code, KernelInfo(*code.summary)
        code, info = built
        if parameters:
            operands = (*operands, self.constant(parameters, torch.int64))
        tasks = parameters[0] if parameters else info.tasks
        return Launch(code, info.name, operands, tasks, info.scratch)

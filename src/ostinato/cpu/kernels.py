"""Native code for the steps of a plan, with each distinct kernel compiled once.

All kernels have the signature that `loops.abi` describes.
"""

import ctypes
import json
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import torch

from ostinato.cpu import attention, conv, linker, loops, matmul, random, target
from ostinato.cpu.builder import DTYPES, Module, f64, i32, i64, ptr
from ostinato.cpu.loops import Epilogue, Piece, kernel_function, operand
from ostinato.cpu.sharing import is_worth_threads
from ostinato.diagnostics import Unsupported
from ostinato.ir.graph import Type
from ostinato.ir.prims import PRIMS
from ostinato.plan import forms
from ostinato.plan.axes import same_layout
from ostinato.plan.steps import Constant, Draw, Kernel, Loop, Matmul, Product, Ref, Workspace

GENERATORS: dict[type, Callable[[Module, Any, Epilogue], list[Piece]]] = {
    Matmul: matmul.generate,
    forms.Convolution: conv.convolution,
    forms.FilterGradient: conv.filter_gradient,
    forms.MaxPool: conv.max_pool,
    forms.MaxPoolGradient: conv.max_pool_gradient,
    forms.Attention: attention.attention,
    forms.AttentionGradient: attention.attention_gradient,
}


@dataclass(frozen=True, slots=True)
class Launch:
    """One call of a kernel. Its tasks may run in any order, on any threads.

    `operands` may lie in `Constant` and `Workspace` buffers that the plan does not mention. Each
    thread needs `scratch` aligned bytes of its own.
    """

    address: int
    operands: tuple[Ref, ...]
    tasks: int = 1
    scratch: int = 0
    alone: bool = False  # the calling thread runs all the tasks

    @property
    def spreads(self) -> bool:
        """Whether threads may share it; the number of tasks can depend on sizes that vary."""
        return not self.alone and (not isinstance(self.tasks, int) or self.tasks > 1)


@dataclass(frozen=True, slots=True)
class Compiled:
    """The launches of each step. Their addresses are valid while `code` is held."""

    launches: list[list[Launch]]
    code: list[linker.Code]


def compile_steps(steps: Sequence[Loop | Product | Draw]) -> Compiled:
    compiler = Compiler({step.kernel for step in steps if isinstance(step, Loop)})
    launches = [compiler.launches(step) for step in steps]
    if not is_worth_threads(steps, [any(launch.spreads for launch in each) for each in launches]):
        launches = [[replace(launch, alone=True) for launch in each] for each in launches]
    return Compiled(launches, [code for code, _ in compiler.built.values()])


class Compiler:
    def __init__(self, kernels: set[Kernel]) -> None:
        self.built: dict[Hashable, tuple[linker.Code, list[Piece]]] = {}
        # Kernels that differ only in their length, as an optimizer's do, share one function.
        general = {kernel: loops.for_any_size(kernel) for kernel in kernels}
        uses = Counter(general.values())
        self.general = {kernel: g for kernel, g in general.items() if g and uses[g] > 1}

    def launches(self, step: Loop | Product | Draw) -> list[Launch]:
        match step:
            case Loop():
                return self.loop(step)
            case Product():
                return self.product(step)
            case Draw():
                return self.draw(step)

    def loop(self, step: Loop) -> list[Launch]:
        general = self.general.get(step.kernel)
        key = (general or step.kernel, general is not None)
        (launch,) = self.bind(key, lambda module: [loops.generate(module, *key)], step.operands)
        if general is None:
            return [launch]
        tasks = loops.count_tasks(step.kernel, target.current())
        shape = self.constant([*step.kernel.sizes, tasks], torch.int64)
        return [replace(launch, operands=(*step.operands, shape), tasks=tasks)]

    def product(self, step: Product) -> list[Launch]:
        generate, epilogue = (
            GENERATORS[type(step.form)],
            Epilogue(step.epilogue, len(step.operands)),
        )
        key = (step.form, epilogue)
        return self.bind(key, lambda module: generate(module, step.form, epilogue), step.operands)

    def draw(self, step: Draw) -> list[Launch]:
        prim, type_ = PRIMS[step.name], step.out.type
        dtype, contiguous = (
            type_.dtype,
            same_layout(type_, Type.contiguous(type_.dtype, type_.sizes)),
        )
        if not random.supports(prim, dtype):
            source = step.sources[0] if step.sources else None
            raise Unsupported(f"this torch draws `{prim}` numbers in an unknown way", source)

        def generate(module: Module) -> list[Piece]:
            with kernel_function(module, "draw") as b:
                out, count = operand(b, 0, DTYPES[dtype]), operand(b, 1, i64)[0]
                parameters = [operand(b, 2 + n, f64)[0] for n in range(len(step.args))]
                b.ret(random.draw(b, prim, out, count, *parameters, contiguous=contiguous).to(i32))
            return [Piece("draw")]

        parameters = [
            a if isinstance(a, Ref) else self.constant([a], torch.float64) for a in step.args
        ]
        operands = (step.out, self.constant([type_.numel], torch.int64), *parameters)
        return self.bind((prim, dtype, contiguous), generate, operands)

    def constant(self, numbers: list[Any], dtype: torch.dtype) -> Ref:
        tensor = torch.tensor(numbers, dtype=dtype, device="cpu")
        return Ref(Constant(tensor), Type.of(tensor))

    def bind(
        self, key: Hashable, generate: Callable[[Module], list[Piece]], operands: tuple[Ref, ...]
    ) -> list[Launch]:
        built = self.built.get(key)
        if built is None:
            built = self.built[key] = _build(key, generate)
        code, pieces = built
        size = max((piece.workspace for piece in pieces), default=0)
        if size:
            operands = (*operands, Ref(Workspace(size), Type(torch.uint8)))
        return [Launch(code.address(p.name), operands, p.tasks, p.scratch) for p in pieces]


def _build(
    key: Hashable, generate: Callable[[Module], list[Piece]]
) -> tuple[linker.Code, list[Piece]]:
    def with_contents(module: Module) -> None:
        # The code lists its own pieces, as `generate` does not run when it comes from a cache.
        contents = json.dumps([astuple(piece) for piece in generate(module)])
        with module.function("contents", ptr, []) as b:
            b.ret(b.data(contents.encode() + b"\0"))

    code = linker.compile(("kernel", key), with_contents)
    return code, [Piece(*row) for row in json.loads(code.function("contents", ctypes.c_char_p)())]

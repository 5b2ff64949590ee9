"""Products with a constant matrix, such as a frozen trace's weight, which is packed only once."""

from dataclasses import dataclass, replace

import torch.nn.functional as F
from torch import Tensor

from ostinato.cpu.builder import DTYPES, Module
from ostinato.cpu.loops.abi import KernelInfo
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.matmul import costs
from ostinato.cpu.matmul.driver import Driver
from ostinato.cpu.matmul.methods import Problem, sides
from ostinato.cpu.prepared import can_prepare, prepared
from ostinato.cpu.target import current
from ostinato.ir.graph import Type
from ostinato.plan.steps import Matmul, Product


@dataclass(frozen=True, slots=True)
class Prepacked:
    """A `product` whose operand of this number is given as `InPanels(panel)` makes it."""

    product: Matmul
    operand: int
    panel: int


@dataclass(frozen=True, slots=True)
class InPanels:
    """Lays out a matrix of lines by depths as tiles of `lines` read it. Zeros fill the last."""

    lines: int

    def __call__(self, matrix: Tensor) -> Tensor:
        if spare := -matrix.shape[-2] % self.lines:
            matrix = F.pad(matrix, (0, 0, 0, spare))
        return matrix.unflatten(-2, (-1, self.lines)).mT.contiguous()


def packed_once(step: Product) -> Product:
    """Return the step with a packed operand, if a constant one would fill the result's vectors.

    A constant on the other side gains nothing, since the tiles read its rows where they lie.
    """
    form, target = step.form, current()
    assert isinstance(form, Matmul)
    preferred, element = Epilogue(step.epilogue, len(step.operands)).preferred, DTYPES[form.dtype]
    for side in sides(form):
        given = step.operands[side.operand]
        matrix = replace(
            given, type=Type(form.dtype, (side.lines, form.k), (side.line, side.depth))
        )
        is_shared = all(type(stride) is int and stride == 0 for stride in side.batch)
        if side.dim != preferred or not is_shared or not can_prepare(matrix):
            continue
        is_expanded = matrix.type.extent < matrix.type.numel
        if side.lines >= target.lanes(element) and not is_expanded:
            panel = costs.widest_tiling(target, element, side.lines).columns
            operands = list(step.operands)
            operands[side.operand] = prepared(matrix, InPanels(panel))
            return replace(
                step, form=Prepacked(form, side.operand, panel), operands=tuple(operands)
            )
    return step


def generate(module: Module, form: Prepacked, epilogue: Epilogue) -> KernelInfo:
    product, both = form.product, sides(form.product)
    right = both[form.operand]._replace(line=product.k, depth=form.panel, panel=form.panel)
    problem = Problem(
        DTYPES[product.dtype], product.batch, product.k, [(both[1 - form.operand], right)]
    )
    return Driver(problem, epilogue).generate(module)

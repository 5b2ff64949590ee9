"""The kernel of an int8 layer: unsigned bytes times packed signed ones, summed in 32 bits.

Each lane of a sum takes four adjacent depths at a time, which is what the instructions for it do.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ostinato.cpu import target
from ostinato.cpu.builder import Builder, Module, Value, f32, i8, i32, pointer
from ostinato.cpu.loops.abi import KernelInfo
from ostinato.cpu.loops.epilogue import Epilogue
from ostinato.cpu.matmul import costs
from ostinato.cpu.matmul.frame import Frame
from ostinato.cpu.matmul.routine import Extent, Int, Routine, ceil_div, round_up, smaller
from ostinato.cpu.prepared import prepared
from ostinato.cpu.symbolic.frame import kernel_for
from ostinato.cpu.symbolic.parameters import at_typical
from ostinato.cpu.types import integer
from ostinato.plan.forms import ByteProduct
from ostinato.plan.steps import Product

_GROUP = 4  # depths in a lane
_TILE_ROWS, _BLOCK_ROWS = 4, 64
_AHEAD = 2048  # how far the weight is prefetched, in bytes


@dataclass(frozen=True, slots=True)
class _Panels:
    """Packs a weight in panels of `width` columns, of which the last may overlap the one before.

    A panel has each column's sum, and then for each group of depths those bytes of each column.
    """

    width: int

    @staticmethod
    def of(columns: int, machine: target.Target) -> "_Panels":
        lanes = machine.lanes(i32)
        return _Panels(min(round_up(columns, lanes), machine.registers // 8 * lanes))

    def __call__(self, weight: Tensor) -> Tensor:
        columns, depth = weight.shape
        weight = F.pad(weight, (0, -depth % _GROUP, 0, max(self.width - columns, 0)))
        starts = torch.arange(0, columns, self.width, device="cpu")
        starts = starts.clamp(max=len(weight) - self.width)
        panels = weight[starts[:, None] + torch.arange(self.width, device="cpu")]
        groups = panels.contiguous().view(torch.int32).transpose(1, 2)
        return torch.cat([panels.sum(2, dtype=torch.int32)[:, None], groups], 1).contiguous()


def with_packed_weight(step: Product) -> Product:
    steps, zero, weight, *rest = step.operands
    packed = prepared(weight, _Panels.of(int(weight.type.sizes[0]), target.current()))
    return replace(step, operands=(steps, zero, packed, *rest))


def generate(module: Module, form: ByteProduct, epilogue: Epilogue) -> KernelInfo:
    width, groups = _Panels.of(form.n, module.target).width, ceil_div(form.k, _GROUP)
    tuned = at_typical(form)
    with kernel_for(module, "byte_product", f32, form, epilogue) as (frame, form, epilogue):
        b, finish = frame.b, epilogue.bind(frame.b)
        most = min(form.m, _BLOCK_ROWS) if type(form.m) is int else _BLOCK_ROWS
        pitch = round_up(groups, frame.lanes)
        left, sums = frame.allocate(most * pitch, i32), frame.allocate(most * width, i32)
        zero, panels, last = frame.operand(1)[0].to(i32), ceil_div(form.n, width), b.lasting(-1)
        cycles = tuned.m * tuned.n * groups / frame.lanes
        with frame.units(ceil_div(form.m, most) * panels, cycles > costs.PARALLEL) as unit:
            first, index = unit // panels * most, unit % panels
            rows = smaller(form.m - first, most)
            with b.when(last.value != first):
                last.value = first
                _to_bytes(frame, frame.operand(0) + first * form.k, rows, form.k, left, pitch)
            panel = frame.operand(2, i32) + index * ((groups + 1) * width)
            _multiply(b, left, pitch, panel + width, groups, sums, rows, width)
            column = smaller(index * width, max(form.n - width, 0))
            with b.loop(rows) as row, frame.vectors(Extent.of(min(width, form.n))) as (at, lanes):
                exact = sums.load(row * width + at, lanes) - panel.load(at, lanes) * zero
                finish((first + row, column + at), 1, exact.to(f32))
    return frame.info


def _to_bytes(frame: Frame, steps: Value, rows: Int, depth: int, left: Value, pitch: int) -> None:
    b, lanes = frame.b, frame.lanes
    whole = depth // lanes * lanes
    with b.loop(rows) as row:
        here, there = steps + row * depth, (left + row * pitch).to(pointer(i8))
        with b.loop(0, whole, lanes) as at:
            there.store(here.load(at, lanes).to(i32).to(i8), at)
        if whole < depth:
            there.store(here.load(whole, mask=b.first(depth - whole, lanes)).to(i32).to(i8), whole)


def _multiply(
    b: Builder,
    left: Value,
    pitch: int,
    panel: Value,
    groups: int,
    sums: Value,
    rows: Int,
    width: int,
) -> None:
    tall = rows // _TILE_ROWS * _TILE_ROWS
    for height, start, stop in ((_TILE_ROWS, 0, tall), (1, tall, rows)):
        if isinstance(stop - start, Value) or stop > start:
            with b.loop(start, stop, height) as row:
                tile = _Tile(height, width)
                tile(b, left + row * pitch, pitch, panel, groups, sums + row * width)


@dataclass(frozen=True, slots=True)
class _Tile(Routine):
    """Multiplies `rows` rows of bytes by a panel."""

    rows: int
    byte_columns: int

    def define(self, b: Builder) -> None:
        left, pitch, panel, groups, out = b.args
        lanes, width = b.target.lanes(i32), self.byte_columns
        starts = range(0, width, lanes)
        sums = [[b.variable(0, i32.vector(lanes)) for _ in starts] for _ in range(self.rows)]
        with b.loop(groups) as group:
            here = panel + group * width
            for line in range(0, width, 16):
                here.prefetch(_AHEAD // i32.bytes + line)
            weights = [here.load(at, lanes) for at in starts]
            for row, totals in enumerate(sums):
                steps = left[row * pitch + group].splat(lanes)
                for total, weight in zip(totals, weights):
                    total.value = _add_products(total.value, steps.bitcast(i8), weight.bitcast(i8))
        for row, totals in enumerate(sums):
            for at, total in zip(starts, totals):
                out.store(total.value, row * width + at)


def _add_products(sums: Value, steps: Value, weights: Value) -> Value:
    """Add to each lane the products of its four bytes. No step is over 127, so none saturates."""
    b, bits, has = sums.b, sums.type.lanes * 32, sums.b.target.has
    if (bits == 512 and has("avx512vnni")) or (bits == 256 and has("avxvnni")):
        return b.call(f"llvm.x86.avx512.vpdpbusd.{bits}", sums.type, sums, steps, weights)
    if (bits == 512 and has("avx512bw")) or (bits == 256 and has("avx2")):
        names = {
            512: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
            256: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
        }[bits]
        halves = integer(16).vector(bits // 16)
        pairs = b.call(f"llvm.x86.{names[0]}", halves, steps, weights)
        return sums + b.call(f"llvm.x86.{names[1]}", sums.type, pairs, b.value(1, halves))
    products = steps.to(i32) * weights.to(i32)
    for first in range(_GROUP):
        sums += products.shuffle(range(first, products.type.lanes, _GROUP))
    return sums

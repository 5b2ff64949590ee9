"""Copies operands into scratch memory, in the order in which tiles read them."""

from dataclasses import dataclass

from ostinato.cpu.builder import Builder, Type, Value
from ostinato.cpu.matmul.prefetch import LINE_BYTES
from ostinato.cpu.matmul.routine import Extent, Int, Routine, round_up
from ostinato.cpu.matmul.tiles import SHUFFLE_BITS, Panels
from ostinato.cpu.shuffles import across

_AHEAD = 16  # depths; the processor does not foresee short runs that are far apart


@dataclass(frozen=True)
class Copy(Routine):
    """Packs tiles of `lines` adjacent lines, each depth filled with zeros up to `padded` lines."""

    element: Type
    lines: int
    padded: int

    def define(self, b: Builder) -> None:
        tiles, depth = b.args[:2]
        source, target = Panels(*b.args[2:6]), Panels(*b.args[6:])
        whole = 1 << (self.lines - 1).bit_length()
        # An odd vector is moved in pieces. So all tiles but the last take some lines of the next,
        # which the next depth overwrites.
        is_odd = self.lines % b.target.lanes(self.element) != 0
        spills = is_odd and self.lines == self.padded < whole <= LINE_BYTES // self.element.bytes
        with b.loop(depth) as k, b.when(tiles > 0):
            here, there = source.start + k * source.depth, target.start + k * target.depth
            with b.loop(tiles - int(spills)) as tile:
                vector = here.load(tile * self.lines, whole if spills else self.lines)
                here.prefetch(tile * self.lines + _AHEAD * source.depth)
                there.store(vector if spills else _widened(vector, self.padded), tile * target.tile)
            if spills:
                last = tiles - 1
                there.store(here.load(last * self.lines, self.lines), last * target.tile)


@dataclass(frozen=True)
class Transpose(Routine):
    """Packs lines that are apart into lanes, `run` depths at a time, adjacent ones if several.

    Copies of the last line fill the last vector, and the last run overlaps the one before it.
    """

    element: Type
    run: int

    def define(self, b: Builder) -> None:
        lines, depth, tile_lines = b.args[:3]
        source, target = Panels(*b.args[3:7]), Panels(*b.args[7:])
        lanes, run = b.target.lanes(self.element), self.run
        last_line, last_run = lines - 1, depth - run
        tile, within = b.variable(target.start), b.variable(0)
        with b.loop(0, lines, lanes) as first:
            starts = [
                source.start + b.min(first + lane, last_line) * source.line for lane in range(lanes)
            ]
            there = tile.value + within.value
            with b.loop(0, depth, run) as k:
                k = b.min(k, last_run)
                at = k if run > 1 else k * source.depth
                corner = there + k * target.depth
                for i, vector in enumerate(across(starts, at, run)):
                    corner.store(vector, i * target.depth)
            within.value += lanes
            with b.when(within.value >= tile_lines):
                tile.value, within.value = tile.value + target.tile, 0


def run_length(element: Type, depth_step: int, depth: int) -> int:
    """Return how many depths `Transpose` takes at a time from an operand at least `depth` deep."""
    run = SHUFFLE_BITS // element.bits
    return run if depth_step == 1 and depth >= run else 1


def copy(
    b: Builder, lines: Extent, depth: Int, source: Panels, target: Panels, unit: int = 1
) -> None:
    """Pack adjacent lines into tiles of `target.depth`; a ragged one is padded to `unit` lines.

    Unless its tiles are whole vectors wide, a spare cache line must follow each tile of `target`.
    """
    if lines.varies:
        whole = lines.length // target.depth
        Copy(source.start.pointee, target.depth, target.depth)(b, whole, depth, *source, *target)
        here, there = source.skip(whole), target.skip(whole)
        rest = lines.length - whole * target.depth
        with b.loop(0, rest, unit) as at:
            mask = b.first(rest - at, unit)
            with b.loop(depth) as k:
                vector = here.start.load(at + k * source.depth, mask=mask)
                there.start.store(vector, at + k * target.depth)
        return
    for first, tiles, size in lines.tiles(target.depth):
        routine = Copy(source.start.pointee, size, round_up(size, unit))
        routine(b, tiles, depth, *source.skip(first), *target.skip(first))


def transpose(b: Builder, lines: Int, depth: Int, source: Panels, target: Panels, run: int) -> None:
    """Pack any lines into tiles of `target.depth`, a multiple of the vector width."""
    Transpose(source.start.pointee, run)(b, lines, depth, target.depth, *source, *target)


def transpose_any(b: Builder, lines: Int, depth: Int, source: Panels, target: Panels) -> None:
    """Call `transpose` with the longest run that a depth allows, even one that is not known yet."""
    element, is_fixed = source.start.pointee, isinstance(depth, int)
    run = run_length(element, source.depth, depth if is_fixed else SHUFFLE_BITS)
    if is_fixed or run == 1:
        return transpose(b, lines, depth, source, target, run)
    with b.branch(depth >= run) as arms:
        for arm, length in zip(arms, (run, 1)):
            with arm:
                transpose(b, lines, depth, source, target, length)


def _widened(vector: Value, lanes: int) -> Value:
    b, count = vector.b, vector.type.lanes
    if count == lanes:
        return vector
    if count == 1:
        return vector.splat(lanes)
    return vector.shuffle([min(lane, count) for lane in range(lanes)], b.value(0, vector.type))

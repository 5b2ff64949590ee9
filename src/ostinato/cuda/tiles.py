"""Writes a plan's `Kernel` as Triton source.

The kept loops become one index `x`, which Triton's programs share out in blocks. The reduced loops
become one index `r`. A Triton program holds `r` whole if it is short, and otherwise loops over it
once for each round of reductions. A line is a tile only as wide as the indices that it depends on.
"""

import functools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from ostinato.cuda import triton_ops
from ostinato.diagnostics import Unsupported
from ostinato.plan.steps import Access, Kernel, Op

#: The most elements in a tile, which four warps then hold in eight registers a thread.
TILE = 1024
#: Neighbouring threads should read this many neighbouring elements.
_RUN = 32
_EFFECTS = ("store", "accumulate", "check")
_HEAD = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"


@dataclass(frozen=True, slots=True)
class TritonSource:
    """A Triton module whose function `kernel` is launched on a grid of `programs`.

    It takes a pointer for each of `dtypes`. If it `exits`, the last is an int32 flag, which it sets
    where a check fails or an index is out of range; it touches no memory through such an index.
    """

    text: str
    programs: int
    dtypes: tuple[torch.dtype, ...]
    exits: bool


def can_exit(kernel: Kernel) -> bool:
    return any(op.name == "check" or (_is_access(op) and op.detail.terms) for op in kernel.ops)


@functools.lru_cache(maxsize=4096)
def write(kernel: Kernel) -> TritonSource:
    writer = _Writer(_without_searches(kernel))
    body = writer.body()
    operands = {op.detail.operand: op.dtype for op in kernel.ops if _is_access(op)}
    names = [f"a{index}" for index in range(len(operands))]
    dtypes = [operands[index] for index in range(len(operands))]
    if exits := can_exit(kernel):
        names.append("failed")
        dtypes.append(torch.int32)
    main = "\n    ".join([f"\ndef kernel({', '.join(names)}):", *body]) + "\n"
    functions = [main]
    for name, helper in reversed(triton_ops.HELPERS.items()):
        if any(re.search(rf"\b{name}\(", function) for function in functions):
            functions.insert(0, helper)
    text = _HEAD + "".join(f"\n\n@triton.jit{function}" for function in functions)
    return TritonSource(text, -(-writer.counts["x"] // writer.blocks["x"]), tuple(dtypes), exits)


def _is_access(op: Op) -> bool:
    return type(op.detail) is Access


def _without_searches(kernel: Kernel) -> Kernel:
    """Rewrite `argmax` and `argmin` as the least index at which the extremum or a NaN lies."""
    ops: list[Op] = []
    moved: list[int] = []

    def add(name: str, dtype: torch.dtype, *args: int, detail: object = None) -> int:
        ops.append(Op(name, dtype, args, detail))
        return len(ops) - 1

    for op in kernel.ops:
        args = [moved[arg] for arg in op.args]
        if op.name not in ("argmax", "argmin"):
            moved.append(add(op.name, op.dtype, *args, detail=op.detail))
            continue
        x, index = args
        best = add(op.name.replace("arg", "a"), ops[x].dtype, x)
        hit = add("or", torch.bool, add("eq", torch.bool, x, best), add("ne", torch.bool, x, x))
        never = add("literal", torch.int64, detail=repr(torch.iinfo(torch.int64).max))
        moved.append(add("amin", torch.int64, add("where", torch.int64, hit, index, never)))
    return replace(kernel, ops=tuple(ops))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class _Writer:
    """Writes the statements of one kernel."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.ops = kernel, kernel.ops
        kept = [dim for dim in range(len(kernel.sizes)) if dim not in kernel.reduced]
        self.loops = {"x": kept, "r": list(kernel.reduced)}
        self.counts = {
            k: math.prod(kernel.sizes[d] for d in dims) for k, dims in self.loops.items()
        }
        self.blocks = self._choose_blocks()
        self.loops_over_r = self.counts["r"] > self.blocks["r"]
        self.lines: list[str] = []
        self.indent = ""
        self.written: set[int] = set()
        #: For each line, which of `x` and `r` it depends on, and how many rounds come before it.
        self.axes: list[frozenset[str]] = []
        self.rounds: list[int] = []
        for op in self.ops:
            reduces = op.name in triton_ops.STEPS
            axes = self._own_axes(op).union(*(self.axes[arg] for arg in op.args))
            self.axes.append(frozenset("x") if reduces else axes)
            self.rounds.append(reduces + max((self.rounds[arg] for arg in op.args), default=0))

    def _choose_blocks(self) -> dict[str, int]:
        x, r = (_power_of_two(self.counts[axis]) for axis in "xr")
        loads = [op.detail.strides for op in self.ops if op.name == "load"]
        along_r = any(strides[dim] == 1 for strides in loads for dim in self.kernel.reduced)
        r = min(r, TILE if along_r else TILE // min(x, _RUN))
        return {"x": min(x, TILE // r), "r": r}

    def _own_axes(self, op: Op) -> frozenset[str]:
        if op.name == "accumulate":  # at every position, whatever the address
            return frozenset("xr" if self.kernel.reduced else "x")
        strides = op.detail[1] if _is_access(op) or op.name == "index" else None
        return frozenset(
            k for k, dims in self.loops.items() for d in dims if strides and strides[d]
        )

    # The order of lines

    def body(self) -> list[str]:
        self._open("x", f"tl.program_id(0){self._widening()} * {self.blocks['x']} + ")
        if self.kernel.reduced and not self.loops_over_r:
            self._open("r", "")
        reductions = [line for line, op in enumerate(self.ops) if op.name in triton_ops.STEPS]
        for turn in sorted({self.rounds[line] for line in reductions}):
            self._reduce([line for line in reductions if self.rounds[line] == turn])
        effects = [line for line, op in enumerate(self.ops) if op.name in _EFFECTS]
        # A load that nothing uses is there to check its indices.
        used = {arg for op in self.ops for arg in op.args}
        unused = [
            line for line, op in enumerate(self.ops) if op.name == "load" and line not in used
        ]
        late = [line for line in unused + effects if self.loops_over_r and "r" in self.axes[line]]
        if late:
            self._over_blocks(late, [])
        early = [line for line in unused + effects if line not in late]
        self._write([arg for line in early for arg in self.ops[line].args])
        if self.kernel.in_place:  # Several threads may hold one element, and one of them stores it.
            self._emit("tl.debug_barrier()")
        self._write(early)
        return self.lines

    def _reduce(self, reductions: Sequence[int]) -> None:
        steps = []
        for line in reductions:
            name, dtype, (operand,), _ = self.ops[line]
            start = triton_ops.constant(triton_ops.identity(name, dtype), dtype, self._shape("xr"))
            self._emit(f"t{line} = {start}")
            step = f"v{operand}"
            if self.loops_over_r:
                step = triton_ops.pointwise(triton_ops.STEPS[name], dtype, [f"t{line}", step]) or ""
            steps.append(f"t{line} = tl.where(r_in, {step}, t{line})")
        self._over_blocks([self.ops[line].args[0] for line in reductions], steps)
        for line in reductions:
            op = self.ops[line]
            self._emit(f"v{line} = {triton_ops.across_rows(op.name, op.dtype, f't{line}')}")
            self.written.add(line)

    def _over_blocks(self, roots: Sequence[int], then: Sequence[str]) -> None:
        """Write `roots`, and `then` these statements, for each block of `r`."""
        if self.loops_over_r:
            needed = self._needed_by(arg for root in roots for arg in (root, *self.ops[root].args))
            self._write([line for line in needed if "r" not in self.axes[line]])
            outside = set(self.written)
            self._emit(f"for start in range(0, {self.counts['r']}, {self.blocks['r']}):")
            self.indent = "    "
            self._open("r", "start + ")
        self._write(roots)
        for statement in then:
            self._emit(statement)
        if self.loops_over_r:
            self.indent, self.written = "", outside

    def _needed_by(self, roots: Iterable[int]) -> list[int]:
        """Return, in order, the lines that `roots` need and that have no value yet."""
        needed = set(roots) - self.written
        for line in range(len(self.ops) - 1, -1, -1):
            if line in needed:
                needed.update(set(self.ops[line].args) - self.written)
        return sorted(needed)

    def _write(self, roots: Iterable[int]) -> None:
        for line in self._needed_by(roots):
            self._line(line, self.ops[line])
            self.written.add(line)

    def _emit(self, statement: str) -> None:
        self.lines.append(self.indent + statement)

    # Positions

    def _widening(self) -> str:
        """Return a cast to 64 bits if some address needs it. 32-bit positions are faster."""
        strides = [op.detail[1] for op in self.ops if _is_access(op) or op.name == "index"]
        reaches = (sum(abs(s) * n for s, n in zip(each, self.kernel.sizes)) for each in strides)
        return ".to(tl.int64)" if max((*reaches, *self.counts.values())) + TILE >= 1 << 31 else ""

    def _shape(self, axes: Iterable[str]) -> str:
        every = "xr" if self.kernel.reduced else "x"
        return str([self.blocks[axis] if axis in axes else 1 for axis in every])

    def _open(self, axis: str, start: str) -> None:
        """Define the block of an index, its mask, and the counter of each of its loops."""
        spread = {"x": "[:, None]", "r": "[None, :]"}[axis] if self.kernel.reduced else ""
        self._emit(f"{axis} = {start}tl.arange(0, {self.blocks[axis]}){spread}{self._widening()}")
        self._emit(f"{axis}_in = {axis} < {self.counts[axis]}")
        inner = self.counts[axis]
        for dim in self.loops[axis]:
            size = self.kernel.sizes[dim]
            inner //= size
            wraps = dim != self.loops[axis][0]
            self._emit(f"i{dim} = {axis}{f' // {inner}' * (inner > 1)}{f' % {size}' * wraps}")

    def _offset(self, strides: Sequence[int]) -> list[str]:
        return [f"i{d}" if s == 1 else f"i{d} * {s}" for d, s in enumerate(strides) if s]

    def _inside(self, line: int) -> list[str]:
        return [f"{axis}_in" for axis in "xr" if axis in self.axes[line]]

    def _require(self, line: int, condition: str) -> None:
        failing = " & ".join([*self._inside(line), f"~{condition}"])
        everywhere = f"tl.full({self._shape(self.axes[line])}, 0, tl.int32)"
        self._emit(f"tl.store(failed + {everywhere}, 1, mask={failing})")

    def _address(self, line: int, access: Access, indices: Sequence[str]) -> tuple[str, str]:
        """Return the pointers of an access, and its `mask` keyword."""
        terms, masks = self._offset(access.strides), self._inside(line)
        if access.terms:
            tests = (
                f"({i} >= 0) & ({i} < {limit})" for i, (_, limit) in zip(indices, access.terms)
            )
            self._emit(f"fits{line} = {' & '.join(tests)}")
            self._require(line, f"fits{line}")
            terms += [f"{index} * {step}" for index, (step, _) in zip(indices, access.terms)]
            masks.append(f"fits{line}")
        if not terms or self.ops[line].name != "load":
            terms.append(f"tl.full({self._shape(self.axes[line])}, 0, tl.int32)")
        mask = f", mask={' & '.join(masks)}" if masks else ""
        return f"a{access.operand} + ({' + '.join(terms)})", mask

    # Lines

    def _line(self, line: int, op: Op) -> None:
        args = [f"v{arg}" for arg in op.args]
        text: str | None
        match op.name:
            case "check":
                return self._require(line, args[0])
            case "store" | "accumulate":
                at, mask = self._address(line, op.detail, args[1:])
                if op.name == "store":
                    return self._emit(f"tl.store({at}, {args[0]}{mask})")
                if op.dtype is torch.bool:
                    return self._emit(f"tl.store({at}, {args[0]}{mask} & {args[0]})")
                # A whole tile, since older interpreters misread one that is broadcast.
                added = f"tl.where(x_in, {args[0]}, 0)"
                return self._emit(f'tl.atomic_add({at}, {added}{mask}, sem="relaxed")')
            case "load":
                text = "tl.load({}{})".format(*self._address(line, op.detail, args))
                text += " != 0" * (op.dtype is torch.bool)  # which lies in memory as a byte
            case "literal":
                kind = float if op.dtype.is_floating_point else int
                number = op.detail == "True" if op.dtype is torch.bool else kind(op.detail)
                text = triton_ops.constant(number, op.dtype, self._shape(()))
            case "index":
                start = triton_ops.constant(op.detail[0], torch.int64, self._shape(()))
                text = " + ".join([start, *self._offset(op.detail[1])])
            case _:
                text = triton_ops.pointwise(op.name, op.dtype, args)
        if text is None:
            raise Unsupported(f"`{op.name}` has no Triton kernel")
        self._emit(f"v{line} = {text}")

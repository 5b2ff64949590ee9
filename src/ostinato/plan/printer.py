"""Plans as text: each distinct kernel once, then the steps that run them."""

from collections.abc import Hashable, Sequence
from typing import Any

from ostinato.ir.printer import show_dtype, show_type
from ostinato.plan.steps import (
    Access,
    ArenaSlice,
    Buffer,
    Call,
    Constant,
    Draw,
    Fresh,
    Input,
    Kernel,
    Loop,
    Matmul,
    Op,
    Plan,
    Product,
    Ref,
    Returned,
    Step,
)

_PREFIXES = {Fresh: "out", Constant: "const", Returned: "ret"}


def show(plan: Plan) -> str:
    names = _Names()
    inputs = ", ".join(f"{names.buffer(each)}: {show_type(each.type)}" for each in plan.inputs)
    lines = [f"plan({inputs}), arena of {plan.arena_bytes} bytes:"]
    undo = dict(plan.undo)
    for index, step in enumerate(plan.steps):
        lines += [f"  # {source}" for source in step.sources]
        lines.append(f"  {names.step(step)}")
        if index in undo:
            lines.append(f"  on exit: {names.step(undo[index])}")
    lines.append(f"  return {', '.join(map(names.argument, plan.outputs))}".rstrip())
    kernels = [show_kernel(kernel, name, form) for (form, kernel), name in names.kernels.items()]
    return "\n".join([*kernels, *lines])


def show_kernel(kernel: Kernel, name: str = "kernel", form: Hashable = None) -> str:
    """Return a kernel's text. Operands are `a0`, `a1`...; loop `d` is `i{d}`, or reduced `r{d}`."""
    counters = [f"{'r' if d in kernel.reduced else 'i'}{d}" for d in range(len(kernel.sizes))]
    head = f"{name} for {', '.join(f'{i} < {size}' for i, size in zip(counters, kernel.sizes))}"
    head = head if counters else name
    if form:
        head += f" after {f'matmul over {form.k}' if isinstance(form, Matmul) else form}"
    head += ", in place" * kernel.in_place + ", in order" * kernel.ordered
    body = (f"  {_show_op(line, op, counters)}" for line, op in enumerate(kernel.ops))
    return "\n".join([f"{head}:", *body])


def _show_op(line: int, op: Op, counters: Sequence[str]) -> str:
    args = [f"v{arg}" for arg in op.args]
    match op.name:
        case "check":
            return f"check {args[0]}"
        case "store" | "accumulate":
            sign = {None: "=", "add": "+="}.get(op.detail.combine, f"{op.detail.combine}=")
            return f"{_show_access(op.detail, args[1:], counters)} {sign} {args[0]}"
        case "load":
            text = _show_access(op.detail, args, counters)
        case "literal":
            text = op.detail
        case "index":
            offset, strides = op.detail
            text = _show_sum([*zip(counters, strides), (str(offset), bool(offset))])
        case _:
            text = f"{op.name}({', '.join(args)})" + " exactly" * bool(op.detail)
    return f"v{line}: {show_dtype(op.dtype)} = {text}"


def _show_access(access: Access, indices: Sequence[str], counters: Sequence[str]) -> str:
    terms = [(f"({i} < {limit})", step) for i, (step, limit) in zip(indices, access.terms)]
    return f"a{access.operand}[{_show_sum([*zip(counters, access.strides), *terms])}]"


def _show_sum(terms: Sequence[tuple[str, int]]) -> str:
    shown = [name if weight == 1 else f"{weight}*{name}" for name, weight in terms if weight]
    return " + ".join(shown) or "0"


class _Names:
    """Numbers kernels and buffers in the order of their first use."""

    def __init__(self) -> None:
        self.kernels: dict[tuple[Hashable, Kernel], str] = {}
        self._buffers: dict[type, dict[Buffer, int]] = {kind: {} for kind in _PREFIXES}

    def step(self, step: Step) -> str:
        match step:
            case Loop():
                return self._launch(None, step.kernel, step.operands)
            case Product():
                return self._launch(step.form, step.epilogue, step.operands)
            case Draw():
                return f"{self.argument(step.out)} = {step.name}({self._arguments(step.args)})"
            case Call():
                named = [f", {name}={self.argument(arg)}" for name, arg in step.kwargs.items()]
                call = f"{step.node.op}({self._arguments(step.args)}{''.join(named)})"
                results = [self.buffer(result) if result else "_" for result in step.results]
                return f"{', '.join(results)} = {call}" if results else call

    def buffer(self, buffer: Buffer) -> str:
        if isinstance(buffer, Input):
            return f"in{buffer.index}"
        if isinstance(buffer, ArenaSlice):
            return f"@{buffer.start}"
        numbers = self._buffers[type(buffer)]
        return f"{_PREFIXES[type(buffer)]}{numbers.setdefault(buffer, len(numbers))}"

    def argument(self, arg: Any) -> str:
        if isinstance(arg, Ref):
            return f"{self._element(arg)}: {show_type(arg.type)}"
        return f"[{self._arguments(arg)}]" if isinstance(arg, list | tuple) else repr(arg)

    def _arguments(self, args: Sequence[Any]) -> str:
        return ", ".join(map(self.argument, args))

    def _element(self, ref: Ref) -> str:
        return self.buffer(ref.buffer) + (f"+{ref.offset}" if ref.offset else "")

    def _launch(self, form: Hashable, kernel: Kernel, operands: Sequence[Ref]) -> str:
        name = self.kernels.setdefault((form, kernel), f"k{len(self.kernels)}")
        return f"{name}({', '.join(map(self._element, operands))})"

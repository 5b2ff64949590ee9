"""Prints graphs as text, with nodes grouped under their source line. `parser` reads it back."""

import base64
from collections.abc import Mapping
from typing import Any

import torch

from ostinato._torch.tensor_abi import plainly
from ostinato.diagnostics import Source
from ostinato.ir import prims
from ostinato.ir.graph import NUMBER_DTYPES, Graph, Node, Type, Value
from ostinato.ir.sizes import Size, contiguous_strides, is_symbolic
from ostinato.ir.sizes import show as show_size

_SHORT = {"bfloat": "bf", "float": "f", "complex": "c", "uint": "u", "int": "i"}
_NUMBER_NAMES = {dtype: kind.__name__ for kind, dtype in NUMBER_DTYPES.items()}
# A literal with more elements than this is shown as its bytes, in base 64.
MAX_LISTED = 64
NO_SOURCE = "no source"


def show_dtype(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    long = next((long for long in _SHORT if name.startswith(long)), None)
    return _SHORT[long] + name.removeprefix(long) if long else name


def show_type(type_: Type) -> str:
    """Return `f32[2, 3]`, then strides in braces unless contiguous, then any device but the CPU."""
    if type_.number:
        return _NUMBER_NAMES[type_.dtype]
    text = f"{show_dtype(type_.dtype)}[{'?' if type_.opaque else _joined(type_.sizes)}]"
    if type_.strides != contiguous_strides(type_.sizes):
        text += f"{{{_joined(type_.strides)}}}"
    if type_.device.type != "cpu":
        text += f" on {type_.device}"
    return text + " conj" * type_.conj + " neg" * type_.neg


def show(graph: Graph, sources: bool = True) -> str:
    """Return the text of `graph`. Without `sources`, it is what decides whether two are equal."""
    printer = Printer()
    lines = [f"graph({', '.join(map(printer.declare, graph.inputs))}):"]
    for assumption in graph.assumptions:
        why = f"({assumption.why}) " if assumption.why else ""
        note = f"  # {why}{_one_line(assumption.source)}" if sources else ""
        lines.append(f"  assume {show_size(assumption.condition)}{note}")
    source, grad = None, False
    for node in graph.nodes:
        if node.grad != grad and not isinstance(node.op, prims.Prim):
            grad = node.grad
            lines.append(f"  grad {'on' if grad else 'off'}")
        if sources and node.source != source:
            source = node.source
            lines.append(f"  # {_one_line(source)}")
        lines.append(f"  {printer.node(node)}")
    lines += [f"  write {printer.name(old)} = {printer.name(new)}" for old, new in graph.writes]
    lines.append(f"  return {', '.join(map(printer.name, graph.outputs))}".rstrip())
    return "\n".join(lines)


class Printer:
    """Prints nodes, and numbers values in the order in which it meets them."""

    def __init__(self, literals: bool = True, names: Mapping[Value, str] | None = None) -> None:
        """Without `literals`, the elements of constant tensors are left out."""
        self._names = dict(names or {})
        self._named = len(self._names)
        self._literals = literals

    def name(self, value: Value) -> str:
        return self._names.setdefault(value, f"%{len(self._names) - self._named}")

    def declare(self, value: Value | None) -> str:
        """Return the text that defines `value`: its name, its type and any base."""
        if value is None:
            return "_"
        text = f"{self.name(value)}: {show_type(value.type)}"
        if value.base:
            text += f" in {self.name(value.base)}"
            text += f" + {_term(value.offset)}" if value.offset != 0 else ""
        for shift in value.shifts:
            text += f" + ({self.name(shift.index)} < {_term(shift.limit)}) * {_term(shift.step)}"
        return text

    def node(self, node: Node) -> str:
        args = [self._argument(arg) for arg in node.args]
        args += [f"{name}={self._argument(arg)}" for name, arg in node.kwargs.items()]
        text = f"{node.op}({', '.join(args)})"
        if node.writes:
            text += f" writes {', '.join(map(self.name, node.writes))}"
        return f"{', '.join(map(self.declare, node.results))} = {text}" if node.results else text

    def _argument(self, arg: Any) -> str:
        if isinstance(arg, Value):
            return self.name(arg)
        if isinstance(arg, list | tuple):
            return f"[{', '.join(map(self._argument, arg))}]"
        if isinstance(arg, torch.Tensor):
            return f"tensor({self._literal(arg) if self._literals else '...'})"
        if isinstance(arg, torch.device):
            return f"device({str(arg)!r})"
        if isinstance(arg, torch.Generator):
            return f"generator({arg.initial_seed()})"
        if isinstance(arg, complex):
            return f"complex({float(arg.real)!r}, {float(arg.imag)!r})"
        if isinstance(arg, float):
            return repr(float(arg))
        if is_symbolic(arg):
            return show_size(arg)
        is_plain = arg is None or isinstance(arg, _PLAIN)
        return repr(arg) if is_plain else f"object({repr(arg)!r})"

    def _literal(self, tensor: torch.Tensor) -> str:
        if 0 < tensor.numel() <= MAX_LISTED:
            return self._argument(tensor.tolist())
        return repr(base64.b64encode(bytes_of(tensor)).decode())


_PLAIN = (int, str, torch.dtype, torch.layout, torch.memory_format)


def bytes_of(tensor: torch.Tensor) -> bytes:
    """Return the bytes of a tensor's elements, in row-major order."""
    if not tensor.numel():
        return b""
    memory = bytearray(tensor.numel() * tensor.element_size())
    with plainly():
        torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape).copy_(tensor.detach())
    return bytes(memory)


def _one_line(source: Source | None) -> str:
    return " ".join(str(source or NO_SOURCE).splitlines())


def _term(size: Size) -> str:
    text = show_size(size)
    return text if text.isalnum() else f"({text})"


def _joined(sizes: tuple[Size, ...]) -> str:
    return ", ".join(map(show_size, sizes))

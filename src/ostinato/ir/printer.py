"""Graphs as text, with each group of nodes under its line of source."""

from typing import Any

import torch

from ostinato.ir.graph import NUMBER_DTYPES, Graph, Node, Type, Value
from ostinato.ir.sizes import contiguous_strides

_SHORT = {"bfloat": "bf", "float": "f", "complex": "c", "uint": "u", "int": "i"}
_NUMBER_NAMES = {dtype: kind.__name__ for kind, dtype in NUMBER_DTYPES.items()}


def show_dtype(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    long = next((long for long in _SHORT if name.startswith(long)), None)
    return _SHORT[long] + name.removeprefix(long) if long else name


def show_type(type_: Type) -> str:
    """`f32[2, 3]`, then strides in braces unless contiguous, then any device but the CPU."""
    if type_.number:
        return _NUMBER_NAMES[type_.dtype]
    text = f"{show_dtype(type_.dtype)}[{'?' if type_.opaque else _joined(type_.sizes)}]"
    if type_.strides != contiguous_strides(type_.sizes):
        text += f"{{{_joined(type_.strides)}}}"
    if type_.device.type != "cpu":
        text += f" on {type_.device}"
    return text + " conj" * type_.conj + " neg" * type_.neg


def show(graph: Graph, sources: bool = True) -> str:
    printer = Printer()
    lines = [f"graph({', '.join(map(printer.declare, graph.inputs))}):"]
    source = None
    for node in graph.nodes:
        if sources and node.source != source:
            source = node.source
            lines.append(f"  # {source or 'no source'}")
        lines.append(f"  {printer.node(node)}")
    lines += [f"  write {printer.name(old)} = {printer.name(new)}" for old, new in graph.writes]
    lines.append(f"  return {', '.join(map(printer.name, graph.outputs))}".rstrip())
    return "\n".join(lines)


class Printer:
    """Numbers values in the order in which it meets them."""

    def __init__(self) -> None:
        self._names: dict[Value, str] = {}

    def name(self, value: Value) -> str:
        return self._names.setdefault(value, f"%{len(self._names)}")

    def declare(self, value: Value | None) -> str:
        if value is None:
            return "_"
        text = f"{self.name(value)}: {show_type(value.type)}"
        if value.base:
            text += f" in {self.name(value.base)}" + (f" + {value.offset}" if value.offset else "")
        for shift in value.shifts:
            text += f" + ({self.name(shift.index)} < {shift.limit}) * {shift.step}"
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
            return f"tensor({arg.tolist() if arg.numel() <= 16 else '...'})"
        return f"device({str(arg)!r})" if isinstance(arg, torch.device) else repr(arg)


def _joined(sizes: tuple[Any, ...]) -> str:
    return ", ".join(map(str, sizes))

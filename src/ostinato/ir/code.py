"""Prints a recorded graph as Python statements, and defines its primitives on Python numbers."""

import base64
import itertools
import keyword
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ostinato._torch.tracing import returns_list
from ostinato.diagnostics import Source
from ostinato.ir import prims
from ostinato.ir.graph import NUMBER_DTYPES, Graph, Node, Value
from ostinato.ir.printer import MAX_LISTED, bytes_of
from ostinato.ir.sizes import dimension_name, is_symbol, is_symbolic, show, symbols_of

NUMBER_CLASSES = {dtype: kind for kind, dtype in NUMBER_DTYPES.items()}


def _divide(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


#: The primitives that make up checks on Python numbers: each as source text and as a function.
NUMBER_PRIMS: dict[prims.Prim, tuple[str, Callable[..., Any]]] = {
    prims.absolute: ("abs({0})", abs),
    prims.invert: ("not {0}", operator.not_),
    prims.eq: ("{0} == {1}", operator.eq),
    prims.ne: ("{0} != {1}", operator.ne),
    prims.lt: ("{0} < {1}", operator.lt),
    prims.le: ("{0} <= {1}", operator.le),
    prims.div: ("{0} / {1} if {1} else {0} * math.copysign(math.inf, {1})", _divide),
}


def is_name(text: object) -> bool:
    return isinstance(text, str) and text.isidentifier() and not keyword.iskeyword(text)


def is_placed(node: Node) -> bool:
    """Return whether `node` is an `as_strided` with an explicit offset.

    A graph counts that offset from the start of the root, where ATen counts it from the start of
    the storage.
    """
    return node.op is torch.ops.aten.as_strided.default and len(node.args) == 4


def expression(thing: Any) -> str:
    """Return Python source for a constant, or for an expression over sizes."""
    if isinstance(thing, torch.device):
        return f"torch.device({str(thing)!r})"
    if isinstance(thing, complex):
        return f"complex({expression(thing.real)}, {expression(thing.imag)})"
    if isinstance(thing, float):
        return repr(float(thing)) if math.isfinite(thing) else f'float("{thing}")'
    if isinstance(thing, torch.Generator):
        return f"torch.Generator({str(thing.device)!r}).manual_seed({thing.initial_seed()})"
    return show(thing) if is_symbolic(thing) else repr(thing)


class Writer:
    """Writes a graph as statements that need `torch`, `math`, `base64` and `aten` in scope."""

    def __init__(self, graph: Graph, inputs: Sequence[str], taken: Sequence[str] = ()) -> None:
        """`inputs` has the Python that reaches each input; no variable is named as in `taken`."""
        self._graph = graph
        self._names = dict(zip(graph.inputs, inputs, strict=True))
        self._fresh = (f"v{n}" for n in itertools.count() if f"v{n}" not in taken)
        self._bound: set[str] = set()
        self._pending = list(graph.assumptions)

    def statements(self) -> list[str]:
        lines = list(self._sizes(self._graph.inputs))
        for grad, nodes in itertools.groupby(self._with_modes(), lambda pair: pair[0]):
            block = list(self._block([node for _, node in nodes]))
            lines += block if grad else ["with torch.no_grad():", *(f"    {x}" for x in block)]
        return lines

    def argument(self, arg: Any) -> str:
        if isinstance(arg, Value):
            return self._names[arg]
        if isinstance(arg, list | tuple):
            return f"[{', '.join(map(self.argument, arg))}]"
        return expression(arg)

    def _with_modes(self) -> Iterator[tuple[bool, Node]]:
        grad = True
        for node in self._graph.nodes:
            grad = grad if isinstance(node.op, prims.Prim) else node.grad
            yield grad, node

    def _block(self, nodes: Sequence[Node]) -> Iterator[str]:
        source = None
        for node in nodes:
            if node.source and node.source != source:
                source = node.source
                yield _comment(source)
            call = self._primitive(node) if isinstance(node.op, prims.Prim) else self._call(node)
            self._names |= {value: next(self._fresh) for value in node.results if value}
            targets = [self._names[value] if value else "_" for value in node.results]
            if len(targets) == 1 and _returns_sequence(node):
                targets = [f"({targets[0]},)"]
            yield f"{', '.join(targets)} = {call}" if targets else call
            yield from self._sizes([value for value in node.results if value])

    def _sizes(self, values: Sequence[Value]) -> Iterator[str]:
        """Yield lines that read the new symbols of `values`, then assert their assumptions."""
        wanted = {name for each in self._pending for name in symbols_of(each.condition)}
        for at, value in enumerate(values):
            for dim, size in enumerate(value.type.sizes):
                names = [str(size)] if is_symbol(size) else []
                if values is self._graph.inputs and dimension_name(at, dim) in wanted:
                    names.append(dimension_name(at, dim))
                for name in names:
                    if name not in self._bound:
                        self._bound.add(name)
                        yield f"{name} = {self._names[value]}.shape[{dim}]"
        for each in [a for a in self._pending if symbols_of(a.condition) <= self._bound]:
            self._pending.remove(each)
            note = f"  {_comment(each.source)}" if each.source else ""
            yield f"assert {show(each.condition)}{note}"

    def _call(self, node: Node) -> str:
        args = [self.argument(arg) for arg in node.args]
        if is_placed(node):
            root, offset = self._names[node.result.root], show(node.result.offset)
            args[3] = f"{root}.storage_offset() + {offset}"
        args += [f"{name}={self.argument(arg)}" for name, arg in node.kwargs.items()]
        if hasattr(node.op, "python"):
            return str(node.op.python(args))
        return f"{_path(node.op)}({', '.join(args)})"

    def _primitive(self, node: Node) -> str:
        if node.op is prims.constant:
            return self._literal(node)
        args = [self.argument(arg) for arg in node.args]
        if node.op is prims.check:
            return f"assert {args[0]}, {args[1]}"
        if node.op is prims.convert:
            read = "" if node.args[0].type.number else ".item()"
            return f"{NUMBER_CLASSES[node.result.type.dtype].__name__}({args[0]}{read})"
        return NUMBER_PRIMS[node.op][0].format(*args)

    def _literal(self, node: Node) -> str:
        literal, type_ = node.args[0], node.result.type
        if literal.numel() <= MAX_LISTED:
            data = f"torch.tensor({self.argument(literal.tolist())}, dtype={type_.dtype}"
            data += ")" if type_.device.type == "cpu" else f", device={str(type_.device)!r})"
            if literal.numel() and literal.is_contiguous():
                return data
        else:
            raw = f"bytearray(base64.b64decode({base64.b64encode(bytes_of(literal))!r}))"
            data = f"torch.frombuffer({raw}, dtype={type_.dtype})"
        options = f"dtype={type_.dtype}, device={str(type_.device)!r}"
        blank = f"torch.empty_strided({list(type_.sizes)}, {list(type_.strides)}, {options})"
        return f"{blank}.copy_({data}.view({list(type_.sizes)}))"


def _path(op: Any) -> str:
    """Return the Python that names `op`, even if its overload is a keyword (`random_.from`)."""
    dotted = str(op) if op.namespace == "aten" else f"torch.ops.{op}"
    packet, _, overload = dotted.rpartition(".")
    return dotted if is_name(overload) else f"getattr({packet}, {overload!r})"


def _returns_sequence(node: Node) -> bool:
    return hasattr(node.op, "python") or returns_list(node.op)


def _comment(source: Source) -> str:
    return "# " + "".join(letter if letter.isprintable() else " " for letter in str(source))

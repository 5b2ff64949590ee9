"""Runs TorchScript in Python while it is traced, since its own interpreter fixes every size."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ostinato._torch import tracing as internals
from ostinato._torch.ops import OpOverload
from ostinato._torch.recording import unseen
from ostinato.ir.graph import substitute
from ostinato.tracing.notes import current_notes


@dataclass(frozen=True)
class _Boxed:
    """A number that TorchScript holds as a tensor, as `torch.jit.trace` does every size."""

    number: Any

    def tensor(self) -> Tensor:
        dtype = torch.float64 if isinstance(self.number, float | torch.SymFloat) else torch.int64
        dtype = torch.bool if isinstance(self.number, bool) else dtype
        return torch.scalar_tensor(self.number, dtype=dtype, device="cpu")


def _divide(a: Any, b: Any, mode: str | None = None) -> Any:
    if mode is None:
        return a / b
    return a // b if mode == "floor" or (a >= 0 and b > 0) else NotImplemented


def _is(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor) and (notes := current_notes()):
        notes.ask("same", one, other)
    return one is other


def _requires_grad(tensor: Any) -> bool:
    if isinstance(tensor, Tensor) and (notes := current_notes()):
        notes.ask("requires_grad", tensor)
    return isinstance(tensor, Tensor) and tensor.requires_grad


#: Operators on numbers and lists, by name. Their overloads for tensors are called as such.
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "mul neg floordiv eq ne lt le gt ge".split()},
    "add": lambda a, b, alpha=1: a + (b if alpha == 1 else b * alpha),
    "sub": lambda a, b, alpha=1: a - (b if alpha == 1 else b * alpha),
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "div": _divide,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "Int": torch.sym_int,
    "Float": torch.sym_float,
    "ScalarImplicit": lambda number: number,
    "len": len,
    "list": list,
    "slice": lambda items, start, end, step: items[start:end:step],
    "format": lambda text, *args: text.format(*args),
    "__getitem__": operator.getitem,
    "__not__": operator.not_,
    "append": lambda items, item: items.append(item) or items,
    "_set_item": lambda items, key, item: operator.setitem(items, key, item) or items,
}
_ON_TENSORS: dict[str, Callable[..., Any]] = {
    "aten::size": lambda x, dim=None: list(x.shape) if dim is None else x.shape[dim],
    "aten::numel": Tensor.numel,
    "aten::dim": Tensor.dim,
    "aten::len": lambda x: x.shape[0],
    "prim::shape": lambda x: list(x.shape),
}
#: Nodes that are no operators, each as a function from operands to results.
_STRUCTURAL: dict[str, Callable[..., Sequence[Any]]] = {
    "prim::ListConstruct": lambda *items: [list(items)],
    "prim::TupleConstruct": lambda *items: [items],
    "prim::DictConstruct": lambda *items: [dict(zip(items[::2], items[1::2]))],
    "prim::ListUnpack": list,
    "prim::TupleUnpack": list,
    "prim::TupleIndex": lambda items, at: [items[at]],
    "prim::unchecked_cast": lambda thing: [thing],
    "prim::Uninitialized": lambda: [None],
    "prim::NumToTensor": lambda number: [_Boxed(number)],
    "aten::warn": lambda *_: [],
    "aten::__is__": lambda one, other: [_is(one, other)],
    "aten::__isnot__": lambda one, other: [not _is(one, other)],
    "prim::requires_grad": lambda tensor: [_requires_grad(tensor)],
}
_SETTINGS = {
    "aten::is_grad_enabled": ("grad",),
    "aten::is_autocast_enabled": ("autocast", "cuda"),
    "aten::is_autocast_cpu_enabled": ("autocast", "cpu"),
}
_CONTROL = ("Constant", "GetAttr", "CallMethod", "If", "Loop", "RaiseException")


def call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Interpret a TorchScript function. Return NotImplemented, unrun, if a node is unknown."""
    with torch.jit.optimized_execution(True):  # Otherwise calls within calls are not inlined.
        graph = function.inlined_graph
    if notes := current_notes():
        for question in filter(None, (_SETTINGS.get(node.kind()) for node in _nodes(graph))):
            notes.ask(*question)
    own = [function.owner] if isinstance(function, torch.ScriptMethod) else []
    given = [*own, *args]
    rest = function.schema.arguments[len(given) :]
    if not all(each.name in kwargs or each.has_default_value() for each in rest):
        return NotImplemented
    given += [kwargs.get(each.name, each.default_value) for each in rest]
    fits = len(given) == len(function.schema.arguments) and kwargs.keys() <= {a.name for a in rest}
    if not fits or not all(map(_is_known, _nodes(graph))):
        return NotImplemented
    (result,) = _Interpreter().block(graph, given)
    return _unboxed(result)


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _is_known(node: Any) -> bool:
    kind = node.kind()
    if kind == "prim::TupleConstruct":  # A named tuple would lose its names.
        return bool(node.output().type().annotation_str.startswith("Tuple["))
    if kind in _STRUCTURAL or kind.removeprefix("prim::") in _CONTROL:
        return True
    op = _operator(node)
    if op is None or internals.is_dispatched(op) or not internals.is_mutable(op):
        return op is not None
    return kind.removeprefix("aten::") in _ON_NUMBERS  # A call would change a copy of the list.


def _operator(node: Any) -> OpOverload | None:
    name = node.schema().partition("(")[0].replace("::", ".")
    return internals.find_operator(name if name.count(".") == 2 else f"{name}.default")


class _Interpreter:
    """Runs the nodes of a TorchScript graph one by one."""

    def __init__(self) -> None:
        self._values: dict[int, Any] = {}

    def block(self, block: Any, inputs: Sequence[Any]) -> list[Any]:
        self._values.update(zip((value.unique() for value in block.inputs()), inputs))
        for node in block.nodes():
            results = self._node(node, [self._values[value.unique()] for value in node.inputs()])
            self._values.update(zip((value.unique() for value in node.outputs()), results))
        return [self._values[value.unique()] for value in block.outputs()]

    def _node(self, node: Any, args: list[Any]) -> Sequence[Any]:
        match kind := node.kind():
            case "prim::Constant":
                return [_constant(node)]
            case "prim::GetAttr":
                return [args[0].getattr(node.s("name"))]
            case "prim::CallMethod":
                return [getattr(args[0], node.s("name"))(*_unboxed(args[1:]))]
            case "aten::_convolution":  # `torch.jit.trace` adds the switches of cuDNN.
                return [torch.convolution(*args[:9])]
            case "prim::If":
                yes, no = node.blocks()
                return self.block(yes if args[0] else no, ())
            case "prim::Loop":
                (body,), (trips, going, *carried), done = node.blocks(), args, 0
                while going and done < trips:
                    going, *carried = self.block(body, [done, *carried])
                    done += 1
                return carried
            case "prim::RaiseException":
                raise RuntimeError(args[0])
        if kind in _STRUCTURAL:
            return _STRUCTURAL[kind](*args)
        returned = self._call(node, args)
        return [returned] if node.outputsSize() == 1 else returned or ()

    def _call(self, node: Any, args: list[Any]) -> Any:
        kind, op = node.kind(), _operator(node)
        assert op is not None
        if kind in _ON_TENSORS and isinstance(args[0], Tensor):
            return _ON_TENSORS[kind](*args)
        name = kind.removeprefix("aten::")
        if not internals.is_dispatched(op) and not isinstance(args and args[0], Tensor | _Boxed):
            if name in _ON_NUMBERS:
                return _ON_NUMBERS[name](*args)
        elif (found := self._on_boxes(node, name, args)) is not NotImplemented:
            return found
        args, names = _unboxed(args), internals.keywords_of(op)
        split = len(args) - len(names)
        return op(*args[:split], **dict(zip(names, args[split:])))

    def _on_boxes(self, node: Any, name: str, args: list[Any]) -> Any:
        """Compute on boxed integers as numbers. True division would round as a float32 does."""
        if not args or not isinstance(args[0], _Boxed) or any(isinstance(a, Tensor) for a in args):
            return NotImplemented
        numbers = [arg.number if isinstance(arg, _Boxed) else arg for arg in args]
        if name in ("Int", "Float", "ScalarImplicit"):
            return _ON_NUMBERS[name](*numbers)
        are_integers = all(isinstance(number, int | torch.SymInt | str) for number in numbers)
        is_exact = name.removesuffix("_") in _OF_INTEGERS and (name != "div" or len(args) >= 3)
        if not (are_integers and is_exact):
            return NotImplemented
        found = _ON_NUMBERS[name.removesuffix("_")](*numbers)
        if found is NotImplemented:
            return found
        if name.endswith("_"):
            self._values.update({k: _Boxed(found) for k, v in self._values.items() if v is args[0]})
        return self._values[node.inputsAt(0).unique()] if name.endswith("_") else _Boxed(found)


_OF_INTEGERS = ("add", "sub", "rsub", "mul", "neg", "div", "floor_divide", "remainder")


def _constant(node: Any) -> Any:
    if node.output().type().kind() == "FunctionType":  # Its call has been inlined.
        return None
    with unseen():
        value = node.output().toIValue()
        if node.output().type().kind() != "TensorType":
            return value
        if not isinstance(value, Tensor):
            return _Boxed(value)
        is_number = value.dim() == 0 and value.dtype == torch.int64 and value.is_cpu
        return _Boxed(value.item()) if is_number else value


def _unboxed(tree: Any) -> Any:
    return substitute(tree, _Boxed.tensor, _Boxed)

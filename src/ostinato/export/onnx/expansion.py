"""Turns one call into a graph of simpler calls, by running a decomposition on fake tensors."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ostinato._torch import onnx as internals
from ostinato._torch.ops import OpOverload
from ostinato._torch.recording import storage_of, written_arguments
from ostinato._torch.schemas import functional_variant
from ostinato.export.onnx.errors import Untranslatable
from ostinato.ir import prims
from ostinato.ir.expressions import Bindings, apply, kind_of
from ostinato.ir.graph import NUMBER_DTYPES, Node, Type, Value, leaves
from ostinato.ir.sizes import evaluate, is_symbol, is_symbolic, symbol, symbols_of

# What a decomposition is told of a size that only the values of a call decide.
_SOME_SIZE = 7
# Torch simplifies floats as if they were real numbers, so none may become an integer again.
_OPERATIONS = {
    **{name: name.lower() for name in "Add Mul Max Min Mod Pow And Or Not".split()},
    **{"PythonMod": "mod", "FloorDiv": "floordiv", "CleanDiv": "floordiv", "ToFloat": "float"},
    **{"IntTrueDiv": "truediv", "FloatTrueDiv": "truediv", "OpaqueUnaryFn_sqrt": "sqrt"},
    **{"FloatPow": "pow", "PowByNatural": "pow", "Equality": "eq", "Unequality": "ne"},
    **{"LessThan": "le", "GreaterThan": "ge", "StrictLessThan": "lt", "StrictGreaterThan": "gt"},
}


class Expansion:
    """A call as simpler `nodes`, whose `outputs` are its results where the `assumptions` hold."""

    def __init__(
        self, node: Node, function: Callable[..., Any], example: Bindings, names: Iterator[str]
    ) -> None:
        """Record `function` on the node's arguments.

        The function sees symbols at their `example` values. New symbols are named from `names`.
        """
        #: For each input, the operand or the expression that it stands for.
        self.inputs: dict[Value, Any] = {}
        #: For each new symbol, the expression that it stands for.
        self.meanings: dict[str, Any] = {}
        self.nodes: list[Node] = []
        self._fakes, self._example, self._fresh = internals.Fakes(), example, names
        self._sizes: dict[Any, Any] = {}
        self._names: dict[str, str] = {}
        self._values: dict[int, tuple[Tensor, Value]] = {}
        self._roots: dict[object, Value] = {}
        args = [self._fake(arg) for arg in node.args]
        kwargs = {name: self._fake(arg) for name, arg in node.kwargs.items()}
        with self._fakes.running(self._call):
            returned = function(*args, **kwargs)
        if returned is NotImplemented:
            raise Untranslatable("ONNX has no operators that compute it")
        self.outputs = [self._argument(x) if torch.is_tensor(x) else None for x in leaves(returned)]
        self.assumptions = [self._expression(guard) for guard in self._fakes.guards]

    def _fake(self, arg: Any) -> Any:
        """Return what the decomposition gets for an argument. A symbolic float becomes a tensor."""
        if isinstance(arg, list | tuple):
            return [self._fake(item) for item in arg]
        if isinstance(arg, torch.device):
            return torch.device("cpu")
        if is_symbolic(arg) and kind_of(arg) is int:
            return self._size(arg, is_size=False)
        if is_symbolic(arg):
            type_ = Type(NUMBER_DTYPES[kind_of(arg)])
        elif isinstance(arg, Value):
            type_ = arg.type
        else:
            return arg
        tensor = self._fakes.tensor([self._size(size) for size in type_.sizes], type_.dtype)
        self.inputs[self._new(tensor)] = arg
        return tensor

    def _size(self, size: Any, is_size: bool = True) -> Any:
        if not is_symbolic(size):
            return size
        if size.name == "mul" and all(is_symbol(n) or type(n) is int for n in size.operands):
            return evaluate(size, {name: self._size(symbol(name)) for name in symbols_of(size)})
        if size not in self._sizes:
            known = {name: max(self._example.get(name, _SOME_SIZE), 2) for name in symbols_of(size)}
            example = evaluate(size, known)
            # Torch takes a symbol to be at least 2, so any other number is a difference of two.
            if not (is_size or is_symbol(size)):
                below = _SOME_SIZE + abs(example)
                return self._symbol(size + below, example + below) - below
            self._sizes[size] = self._symbol(size, example)
        return self._sizes[size]

    def _symbol(self, size: Any, example: int) -> Any:
        name = str(size) if is_symbol(size) else next(self._fresh)
        if not is_symbol(size):
            self.meanings[name] = size
        found = self._fakes.size(name, example)
        self._names[str(found.node.expr)] = name
        return found

    def _expression(self, thing: Any) -> Any:
        """Convert torch's symbolic number, or its sympy, to the symbols of the model."""
        expr = thing.node.expr if hasattr(thing, "node") else thing
        if not hasattr(type(expr), "free_symbols"):
            return expr
        if expr.is_Number:
            return int(expr) if expr.is_Integer else float(expr)
        if expr.is_Symbol:
            if expr.name not in self._names:  # Values decide it.
                self._names[expr.name] = next(self._fresh)
            return symbol(self._names[expr.name])
        if not expr.args:
            return bool(expr)
        operands = [self._expression(arg) for arg in expr.args]
        if not (name := _OPERATIONS.get(type(expr).__name__)):
            raise Untranslatable("its decomposition rounds a size in a way that is not exact")
        step = functools.partial(apply, name)
        return step(*operands) if len(operands) == 1 else functools.reduce(step, operands)

    def _argument(self, arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return [self._argument(item) for item in arg]
        if not isinstance(arg, Tensor):
            return self._expression(arg)
        if id(arg) not in self._values:
            if internals.is_fake(arg):
                raise Untranslatable("it makes a tensor without an operator")
            self.nodes.append(Node(prims.constant, (arg,), (self._new(arg),)))
        return self._values[id(arg)][1]

    def _call(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        given, options = (
            self._argument(args),
            {name: self._argument(x) for name, x in kwargs.items()},
        )
        writes = tuple(self._argument(list(leaves(written_arguments(func, args, kwargs)))))
        returned = func(*args, **kwargs)
        if torch.Tag.inplace_view in func.tags:
            func, writes = functional_variant(func) or func, ()
        if any(target.root in self.inputs for target in writes):
            raise Untranslatable("it writes to an operand in a way that has no functional form")
        found = [] if returned is None else list(leaves(returned))
        if not all(leaf is None or isinstance(leaf, Tensor) for leaf in found):
            raise Untranslatable(f"it reads a number with {func}")
        results = tuple(None if leaf is None else self._new(leaf) for leaf in found)
        self.nodes.append(Node(func, tuple(given), results, options, writes=writes))
        return returned

    def _new(self, tensor: Tensor) -> Value:
        sizes, strides = self._argument(tensor.shape), self._argument(tensor.stride())
        type_ = Type(tensor.dtype, tuple(sizes), tuple(strides))
        memory = storage_of(tensor)
        if base := self._roots.get(memory):
            value = Value(type_, base, self._argument(tensor.storage_offset()))
        else:
            value = self._roots[memory] = Value(type_)
        self._values[id(tensor)] = tensor, value
        return value

"""Translates a recorded graph to ONNX nodes, one call after another.

ONNX has no memory, so a write makes a new version of its root, and a view that is read after a
write is taken again from that version.
"""

import itertools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ostinato._torch import onnx as internals
from ostinato._torch.ops import OpOverload
from ostinato._torch.schemas import aten_name, functional_variant, out_names
from ostinato.diagnostics import Source
from ostinato.export.onnx import calls
from ostinato.export.onnx.decompositions import DECOMPOSITIONS
from ostinato.export.onnx.errors import Untranslatable, cannot_translate, first_line, refusal
from ostinato.export.onnx.expansion import expand
from ostinato.export.onnx.preparation import counts, needed
from ostinato.export.onnx.rules import Call
from ostinato.export.onnx.shapes import RESHAPES
from ostinato.export.onnx.sizes import Sizes
from ostinato.export.onnx.values import (
    after,
    cast,
    constant,
    converted,
    onnx_sizes,
    op,
    positions_in,
    scattered,
    typed,
)
from ostinato.interrupts import reraise_interrupt
from ostinato.ir import prims
from ostinato.ir.graph import Node, Type, Value
from ostinato.ir.sizes import (
    Assumption,
    dimension_name,
    evaluate,
    is_symbolic,
    show,
    symbols_of,
)

aten = torch.ops.aten

# These in-place operators have a functional form under another name.
_FUNCTIONAL = {
    aten.normal_.default: aten.normal_functional.default,
    aten.bernoulli_.float: aten.bernoulli.p,
    aten.bernoulli_.Tensor: aten.bernoulli.Tensor,
}


@dataclass(frozen=True)
class Check:
    """A condition without which the model must fail."""

    #: What it means and where it comes from, with no folder and no source text.
    label: str
    source: Source | None
    node: Node | None


class Translator:
    """Adds nodes to the recorder's, and notes in the `meta` of each the call that it is part of."""

    def __init__(
        self, recorder: Any, example: Mapping[str, int], spell: Callable[[str], str]
    ) -> None:
        """`spell` turns the symbols in a text into what the user calls them."""
        self.sizes = Sizes(self.require)
        #: For each check, a value that is zero and cannot be computed if the check fails.
        self.checks: list[Any] = []
        self._recorder, self._example, self._spell = recorder, dict(example), spell
        self._contents: dict[Value, tuple[Any, int]] = {}
        self._versions: dict[Value, int] = {}
        self._makers: dict[Value, Node] = {}
        self._aliases: dict[Value, Value] = {}
        self._waiting: list[Assumption] = []
        self._names = (f"d{number}" for number in itertools.count())
        self._expanding: list[Any] = []
        self._node: Node | None = None
        self._source: Source | None = None

    def begin(
        self,
        inputs: Mapping[Value, Any],
        assumptions: Sequence[Assumption],
        filled: Collection[Value],
    ) -> None:
        """Take the graph's inputs, and check their sizes. Nothing `filled` is empty."""
        wanted = []
        for index, (value, given) in enumerate(inputs.items()):
            self._set(value, given)
            for dim, size in enumerate(value.type.sizes):
                actual = _size_of(given, dim) if is_symbolic(size) else size
                self.sizes.bind(name := dimension_name(index, dim), actual)
                if is_symbolic(size) and not self._bind(size, actual):
                    wanted.append((name, size, actual))
        for value in filter(filled.__contains__, inputs):
            self._require_elements(value)
        self._waiting = list(assumptions)
        self._assume()
        for name, size, actual in wanted:
            is_equal = op.Equal(actual, self.number(size))
            self.require(is_equal, self._spell(f"{name} == {show(size)}"))

    def run(self, node: Node, filled: Collection[Value]) -> None:
        """Translate a call. The model fails if a result that is among `filled` is empty."""
        start, self._node, self._source = len(self._recorder.nodes), node, node.source
        try:
            self._run(node)
            for value in node.results:
                if value and value in filled:
                    self._require_elements(value)
        except Exception as error:
            reraise_interrupt(error)
            raise cannot_translate(node, first_line(error)) from error
        for made in self._recorder.nodes[start:]:
            made.meta["call"] = node
        self._node = self._source = None
        self._assume()

    def number(self, expr: Any) -> Any:
        """The value of an expression that is no operator's argument."""
        try:
            return self.sizes.value(expr)
        except Untranslatable as error:
            reason = f"ostinato cannot translate {self._spell(show(expr))} to ONNX: {error}"
            raise refusal(reason, self._source, _FIX_SIZES) from None

    def require(self, condition: Any, what: str) -> Any:
        """Make the model fail unless every element is true. Return a zero that waits for that.

        ONNX has no assertion, but a runtime must reject an index that is out of range.
        """
        source = self._source
        where = f" ({os.path.basename(source.file)}:{source.line})" if source else ""
        zero = op.Gather([0], op.ReduceSum(cast(op.Not(condition), torch.int64), keepdims=0))
        zero.producer().meta["check"] = Check(f"assumes {what}{where}", source, self._node)
        self.checks.append(zero)
        return zero

    def read(self, value: Value) -> Any:
        """What `value` holds now."""
        value = self._aliases.get(value, value)
        if value not in self._contents:
            raise Untranslatable("it needs a result that an earlier call does not give in ONNX")
        if self._contents[value][1] != self._versions.get(value.root, 0):
            maker = self._view_maker(value)
            for view, found in zip(maker.results, self._call(maker)):
                if view and view.base:
                    self._set(view, found)
        return self._contents[value][0]

    def gives(self, value: Value) -> bool:
        return value in self._contents or value in self._aliases

    def _require_elements(self, value: Value) -> None:
        """Nothing that reads it runs before this check, since a runtime might crash."""
        zero = self.require(op.Greater(op.Size(self.read(value)), 0), "that a tensor is not empty")
        self._set(self._aliases.get(value, value), after(zero, self.read(value)))

    def _assume(self) -> None:
        """Check each assumption whose symbols have values by now."""
        for each in [a for a in self._waiting if self.sizes.knows(a.condition)]:
            self._waiting.remove(each)
            self._source = each.source
            condition = converted(self.number(each.condition), torch.bool)
            self.require(condition, self._spell(show(each.condition)))
        self._source = None

    def _bind(self, size: Any, actual: Any) -> bool:
        """Give `size` its value, if it is a symbol that has none."""
        if is_new := getattr(size, "is_Symbol", False) and not self.sizes.knows(size):
            self.sizes.bind(str(size), actual)
        return is_new

    def _set(self, value: Value, contents: Any) -> None:
        self._contents[value] = contents, self._versions.get(value.root, 0)

    def _run(self, node: Node) -> None:
        if node.op is prims.check:
            self.require(self.read(node.args[0]), "the values that Python read when it was traced")
        elif node.writes:
            self._run_in_place(node)
        else:
            for value, found in zip(node.results, self._call(node)):
                if value and found is not None:
                    self._set(value, found)
                    self._makers[value] = node

    def _run_in_place(self, node: Node) -> None:
        variant = _FUNCTIONAL.get(node.op) or (aten_name(node.op) and functional_variant(node.op))
        if not variant:
            raise Untranslatable("it writes to an operand in a way that has no functional form")
        kwargs = {name: arg for name, arg in node.kwargs.items() if name not in out_names(node.op)}
        fresh = tuple(Value(target.type) for target in node.writes)
        found = self._call(Node(variant, node.args, fresh, kwargs))
        for target, contents in zip(node.writes, found, strict=True):
            self._write(self._aliases.get(target, target), contents)
        for result, target in zip(node.results, node.writes):
            if result:
                self._aliases[result] = self._aliases.get(target, target)

    def _write(self, target: Value, contents: Any) -> None:
        root = target.root
        if self._is_reshaped_root(target):
            whole = (
                contents
                if target is root
                else op.Reshape(contents, op.Shape(self.read(root)), allowzero=1)
            )
        elif root.type.dtype.is_complex or target.type.dtype != root.type.dtype:
            raise Untranslatable("it writes through a view of complex numbers or of another dtype")
        else:
            whole = scattered(self.read(root), self._positions(target), contents)
        self._versions[root] = self._versions.get(root, 0) + 1
        self._set(root, typed(whole, root.type))

    def _view_maker(self, view: Value) -> Node:
        maker = self._makers[view]
        if not aten_name(maker.op) and getattr(maker.op, "namespace", "") != "prims":
            raise Untranslatable(f"it uses memory that {maker.op} shares, across a write")
        return maker

    def _parent(self, view: Value) -> Value:
        parent = self._view_maker(view).operands[0]
        return self._aliases.get(parent, parent)

    def _is_reshaped_root(self, value: Value) -> bool:
        while value.base and calls.name_of(self._view_maker(value).op) in RESHAPES:
            value = self._parent(value)
        return not value.base

    def _positions(self, value: Value) -> Any:
        """For each element of a view, where it lies in its root, counted in row-major order."""
        type_ = replace(value.type, dtype=torch.int64)
        if not value.base:
            return typed(positions_in(self.read(value)), type_)
        maker = self._view_maker(value)
        if maker.op is aten.as_strided.default:
            return typed(self._strided(self._positions(value.root), value), type_)
        parent = Value(replace(maker.operands[0].type, dtype=torch.int64))
        self._set(parent, self._positions(self._parent(value)))
        results = tuple(v and Value(replace(v.type, dtype=torch.int64)) for v in maker.results)
        found = self._call(replace(maker.with_operands(lambda _: parent), results=results))
        return found[maker.results.index(value)]

    def _strided(self, whole: Any, view: Value) -> Any:
        """The elements that `view` addresses in the memory of its root, which holds `whole`."""
        root, type_ = view.root.type, view.type
        if type_.dtype != root.dtype or (type_.conj, type_.neg) != (root.conj, root.neg):
            raise Untranslatable("it reads memory as another dtype, or with another sign")
        pair = [2] * (len(whole.shape) - len(root.sizes))
        addresses = self._addresses(type_, view.offset)
        if (order := _dense_order(root)) is None:
            held = self._addresses(root, 0)
            blank = op.Expand(
                constant(2**62), self.sizes.shape([root.extent])
            )  # A gap is an error.
            places = op.Reshape(op.Range(0, op.Size(held), 1), op.Shape(held), allowzero=1)
            addresses = op.Gather(scattered(blank, held, places), addresses)
        elif order != sorted(order):
            whole = op.Transpose(whole, perm=order + [len(order)] * len(pair))
        is_whole = view.offset == 0 and type_.numel == root.numel and order is not None
        if is_whole and (steps := _dense_order(type_)) is not None:
            found = op.Reshape(
                whole, self.sizes.shape([*(type_.sizes[d] for d in steps), *pair]), allowzero=1
            )
            back = [steps.index(dim) for dim in range(len(steps))]
            return (
                found
                if back == sorted(back)
                else op.Transpose(found, perm=back + [len(back)] * len(pair))
            )
        return op.Gather(op.Reshape(whole, [-1, *pair]), addresses)

    def _addresses(self, type_: Type, offset: Any) -> Any:
        found = converted(self.sizes.value(offset, is_size=True), torch.int64)
        for size, stride in zip(type_.sizes, type_.strides):
            size, stride = (self.sizes.value(n, is_size=True) for n in (size, stride))
            found = op.Add(op.Unsqueeze(found, [-1]), op.Mul(op.Range(0, size, 1), stride))
        return found

    def _call(self, node: Node) -> list[Any]:
        """The typed results of a call that writes nothing, with None for any that is left out."""
        if any(value.type.opaque for value in (*node.operands, *node.results) if value):
            raise Untranslatable("ONNX has no sparse, nested or quantised tensors")
        # Values decide the first result of `unique`, but not those that it is asked to leave empty.
        is_empty = [
            bool(value and 0 in value.type.sizes and (at or not counts(node)))
            for at, value in enumerate(node.results)
        ]
        found = [] if is_empty and all(is_empty) else self._results(node)
        results: list[Any] = []
        for value, made, empty in zip(node.results, [*found, *[None] * len(is_empty)], is_empty):
            if value and empty:
                made = op.ConstantOfShape(self.sizes.shape(onnx_sizes(value.type)))
            elif value and made is not None and counts(node):
                made = self._with_sizes_taken(node, value, made)
            is_given = value and made is not None
            results.append(
                typed(cast(made, value.type.dtype), value.type) if value and is_given else None
            )
        return results

    def _with_sizes_taken(self, node: Node, value: Value, made: Any) -> Any:
        """Give symbols the sizes that values have decided, and check the other sizes.

        The result waits for those checks, or an optimiser would take its declared sizes for proof.
        """
        for dim, size in enumerate(value.type.sizes):
            actual = _size_of(made, dim)
            if not self._bind(size, actual):
                is_equal = op.Equal(actual, self.sizes.value(size, is_size=True))
                zero = self.require(is_equal, f"that {node.op} gives a result of the traced size")
                made = op.Reshape(made, op.Add(op.Shape(made), zero), allowzero=1)
        return made

    def _is_given(self, size: Any) -> bool:
        return symbols_of(size) <= self._example.keys()

    def _results(self, node: Node) -> list[Any]:
        if node.op is aten.as_strided.default and node.result.base:
            return [self._strided(self.read(node.result.root), node.result)]
        if isinstance(node.op, prims.Prim):
            return [calls.primitive(node, self._argument(node.args))]
        if not isinstance(node.op, OpOverload):
            return self._expanded(node, node.op)
        if calls.name_of(node.op) in calls.REFUSED:
            raise Untranslatable("its translation is known to disagree with torch")
        ours = DECOMPOSITIONS.get(calls.name_of(node.op))
        if ours and ours.when(node):
            return self._expanded(node, calls.by_position(node, ours.function))
        args = [self._argument(arg) for arg in node.args]
        kwargs = {name: self._argument(arg) for name, arg in node.kwargs.items()}
        dtype = next((value.type.dtype for value in node.results if value), torch.bool)
        call = Call(node, self.sizes, self.require, dtype)
        failure: Exception = Untranslatable("ONNX has no operators that compute it")
        try:
            if (found := calls.translate(call, args, kwargs, self._recorder.nodes)) is not None:
                return found
        except calls.Failed as error:
            failure = error
        decomposition = internals.decomposition_of(node.op)
        if decomposition and node.op not in self._expanding:
            return self._expanded(node, decomposition)
        raise failure

    def _argument(self, arg: Any, is_size: bool = False) -> Any:
        if isinstance(arg, Value):
            return self.read(arg)
        if isinstance(arg, list | tuple):
            return [self._argument(item, is_size=True) for item in arg]
        return self.sizes.value(arg, is_size)

    def _expanded(self, node: Node, function: Callable[..., Any]) -> list[Any]:
        parts = expand(node, function, self._example, self._names)
        for name, meaning in parts.meanings.items():
            self.sizes.bind(name, meaning)
            if self._is_given(meaning):
                self._example[name] = evaluate(meaning, self._example)
        for value, arg in parts.inputs.items():
            self._set(value, self._argument(arg))
        outputs = [
            output if result else None for output, result in zip(parts.outputs, node.results)
        ]
        self._expanding.append(node.op)
        try:
            for part in needed(parts.nodes, [value for value in outputs if value]):
                self._run(part)
        finally:
            self._expanding.pop()
        for guard in parts.guards:
            condition = converted(self.sizes.value(guard), torch.bool)
            self.require(condition, f"sizes for which {node.op} was translated")
        return [self.read(v) if v and self.gives(v) else None for v in outputs]


_FIX_SIZES = "If the model need not serve other sizes, trace again with dynamic=False."


def _dense_order(type_: Type) -> list[int] | None:
    """Its dimensions from the outermost in memory, if its elements are known to fill their span."""
    order = [dim for dim, size in enumerate(type_.sizes) if size == 1]
    rest = [dim for dim in range(len(type_.sizes)) if dim not in order]
    step: Any = 1
    inner: list[int] = []
    while rest:
        if (dim := next((dim for dim in rest if type_.strides[dim] == step), None)) is None:
            return None
        rest.remove(dim)
        inner.insert(0, dim)
        step = step * type_.sizes[dim]
    return sorted(order + inner) if inner == sorted(inner) else order + inner


def _size_of(value: Any, dim: int) -> Any:
    return op.Gather(op.Shape(value), dim)

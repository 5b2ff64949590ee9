"""Translates a recorded graph to ONNX nodes, one call after another."""

import itertools
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ostinato._torch import onnx as internals
from ostinato._torch.ops import OpOverload
from ostinato._torch.schemas import aten_name, functional_variant, out_names
from ostinato.diagnostics import Source
from ostinato.export.interpreter import PythonCall
from ostinato.export.onnx import calls
from ostinato.export.onnx.decompositions import DECOMPOSITIONS
from ostinato.export.onnx.errors import Untranslatable, cannot_translate, first_line, refusal
from ostinato.export.onnx.expansion import Expansion
from ostinato.export.onnx.memory import Memory
from ostinato.export.onnx.preparation import bind_shapes, is_data_dependent, needed
from ostinato.export.onnx.rules import Call
from ostinato.export.onnx.sizes import Sizes
from ostinato.export.onnx.values import after, cast, converted, onnx_sizes, op, typed
from ostinato.export.traced_graph import TracedGraph
from ostinato.interrupts import reraise_interrupt
from ostinato.ir import prims
from ostinato.ir.graph import Node, Value
from ostinato.ir.sizes import dimension_name, evaluate, is_symbol, is_symbolic, show, symbols_of
from ostinato.ir.wording import in_words

aten = torch.ops.aten

# These in-place operators have a functional form under another name.
_FUNCTIONAL = {
    aten.normal_.default: aten.normal_functional.default,
    aten.bernoulli_.float: aten.bernoulli.p,
    aten.bernoulli_.Tensor: aten.bernoulli.Tensor,
}
_FIX_SIZES = "If the model need not serve other sizes, trace again with dynamic=False."


@dataclass(frozen=True)
class Check:
    """A condition without which the model must fail."""

    #: What it means and where it comes from, with no folder and no source text.
    label: str
    source: Source | None
    node: Node | None


class Translator:
    """Emits the ONNX nodes for each call, and notes in each node's `meta` which call made it."""

    def __init__(self, recorder: Any, traced: TracedGraph, nonempty: Collection[Value]) -> None:
        """The model is to fail if an input or a result that is among `nonempty` is empty."""
        self.sizes = Sizes(self.require)
        #: For each check, a value that is zero and cannot be computed if the check fails.
        self.checks: list[Any] = []
        self._recorder, self._graph, self._nonempty = recorder, traced.graph, nonempty
        self._example = bind_shapes(traced.graph, traced.example)
        self._spell = traced.spelled_out
        self.memory = Memory(self.sizes, self._call)
        self._pending = list(traced.graph.assumptions)
        self._names = (f"d{number}" for number in itertools.count())
        self._expanding: list[Any] = []
        self._node: Node | None = None
        self._source: Source | None = None

    def begin(self, inputs: Sequence[Any]) -> None:
        """Take the ONNX values of the graph's inputs, and check their sizes."""
        wanted = []
        for index, (value, given) in enumerate(zip(self._graph.inputs, inputs)):
            self.memory.define(value, given)
            for dim, size in enumerate(value.type.sizes):
                actual = _size_of(given, dim) if is_symbolic(size) else size
                self.sizes.bind(name := dimension_name(index, dim), actual)
                if is_symbolic(size) and not self._bind(size, actual):
                    wanted.append((name, size, actual))
        self._require_elements(self._graph.inputs)
        self._assume()
        for name, size, actual in wanted:
            is_equal = op.Equal(actual, self.number(size))
            self.require(is_equal, self._spell(f"{name} == {show(size)}"))

    def run(self, node: Node) -> None:
        """Translate a call, and check the assumptions about the sizes that it finds."""
        start, self._node, self._source = len(self._recorder.nodes), node, node.source
        try:
            self._run(node)
            self._require_elements(node.results)
        except Exception as error:
            reraise_interrupt(error)
            raise cannot_translate(node, first_line(error)) from error
        for made in self._recorder.nodes[start:]:
            made.meta["call"] = node
        self._node = self._source = None
        self._assume()

    def number(self, expr: Any) -> Any:
        """Return the value of an expression that is no operator's argument."""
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

    def _require_elements(self, values: Sequence[Value | None]) -> None:
        """Check those that must not be empty before anything reads them, as a runtime may crash."""
        for value in values:
            if value and value in self._nonempty:
                held = self.memory.read(value)
                zero = self.require(op.Greater(op.Size(held), 0), "that a tensor is not empty")
                self.memory.define(value, after(zero, held))

    def _assume(self) -> None:
        """Check each assumption whose symbols have values by now."""
        for each in [a for a in self._pending if self.sizes.knows(a.condition)]:
            self._pending.remove(each)
            self._source = each.source
            condition = converted(self.number(each.condition), torch.bool)
            self.require(condition, self._spell(in_words(each.condition)))
        self._source = None

    def _bind(self, size: Any, actual: Any) -> bool:
        """Give `size` its value, if it is a symbol that has none."""
        if is_new := is_symbol(size) and not self.sizes.knows(size):
            self.sizes.bind(str(size), actual)
        return is_new

    def _run(self, node: Node) -> None:
        if node.op is prims.check:
            self.require(
                self.memory.read(node.args[0]), "the values that Python read when it was traced"
            )
        elif node.writes:
            self._run_in_place(node)
        else:
            for value, found in zip(node.results, self._call(node)):
                if value and found is not None:
                    self.memory.define(value, found, node)

    def _run_in_place(self, node: Node) -> None:
        variant = _FUNCTIONAL.get(node.op) or (aten_name(node.op) and functional_variant(node.op))
        if not variant:
            raise Untranslatable("it writes to an operand in a way that has no functional form")
        kwargs = {name: arg for name, arg in node.kwargs.items() if name not in out_names(node.op)}
        fresh = tuple(Value(target.type) for target in node.writes)
        found = self._call(Node(variant, node.args, fresh, kwargs))
        for target, contents in zip(node.writes, found, strict=True):
            self.memory.write(target, contents)
        for result, target in zip(node.results, node.writes):
            if result:
                self.memory.alias(result, target)

    def _call(self, node: Node) -> list[Any]:
        """Translate a call that writes nothing. Return typed results, or None for any omitted."""
        if any(value.type.opaque for value in (*node.operands, *node.results) if value):
            raise Untranslatable("ONNX has no sparse, nested or quantised tensors")
        # Values decide the first result of `unique`, but not those that it is asked to leave empty.
        is_empty = [
            bool(value and 0 in value.type.sizes and (at or not is_data_dependent(node)))
            for at, value in enumerate(node.results)
        ]
        found = [] if is_empty and all(is_empty) else self._results(node)
        finds_sizes = is_data_dependent(node) or isinstance(node.op, PythonCall)
        results: list[Any] = []
        for value, made, empty in zip(node.results, [*found, *[None] * len(is_empty)], is_empty):
            if value and empty:
                made = op.ConstantOfShape(self.sizes.shape(onnx_sizes(value.type)))
            elif value and made is not None and finds_sizes:
                made = self._with_sizes_taken(node, value, made)
            if value and made is not None:
                made = typed(cast(made, value.type.dtype), value.type)
            results.append(made)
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

    def _results(self, node: Node) -> list[Any]:
        if node.op is aten.as_strided.default and node.result.base:
            return [self.memory.strided(node.result, self.memory.read(node.result.root))]
        if isinstance(node.op, prims.Prim):
            return [calls.primitive(node, self._argument(node.args))]
        if not isinstance(node.op, OpOverload):
            return self._expanded(node, node.op)
        if calls.name_of(node.op) in calls.REFUSED:
            raise Untranslatable("its translation is known to disagree with torch")
        ours = DECOMPOSITIONS.get(calls.name_of(node.op))
        if ours and ours.when(node):
            every = tuple(internals.named_arguments(node.op, node.args, node.kwargs).values())
            return self._expanded(replace(node, args=every, kwargs={}), ours.function)
        args = [self._argument(arg) for arg in node.args]
        kwargs = {name: self._argument(arg) for name, arg in node.kwargs.items()}
        dtype = next((value.type.dtype for value in node.results if value), torch.bool)
        call = Call(node, self.sizes, self.require, dtype)
        try:
            return calls.translate(call, args, kwargs, self._recorder.nodes)
        except calls.Declined:
            decomposition = internals.decomposition_of(node.op)
            if not decomposition or node.op in self._expanding:
                raise
        return self._expanded(node, decomposition)

    def _argument(self, arg: Any, is_size: bool = False) -> Any:
        if isinstance(arg, Value):
            return self.memory.read(arg)
        if isinstance(arg, list | tuple):
            return [self._argument(item, is_size=True) for item in arg]
        return self.sizes.value(arg, is_size)

    def _expanded(self, node: Node, function: Callable[..., Any]) -> list[Any]:
        parts = Expansion(node, function, self._example, self._names)
        for name, meaning in parts.meanings.items():
            self.sizes.bind(name, meaning)
            if symbols_of(meaning) <= self._example.keys():
                self._example[name] = evaluate(meaning, self._example)
        for value, arg in parts.inputs.items():
            self.memory.define(value, self._argument(arg))
        outputs = [
            output if result else None for output, result in zip(parts.outputs, node.results)
        ]
        self._expanding.append(node.op)
        for part in needed(parts.nodes, [value for value in outputs if value]):
            self._run(part)
        self._expanding.pop()
        for assumption in parts.assumptions:
            condition = converted(self.sizes.value(assumption), torch.bool)
            self.require(condition, f"sizes for which {node.op} was translated")
        return [self.memory.read(v) if v and v in self.memory else None for v in outputs]


def _size_of(value: Any, dim: int) -> Any:
    return op.Gather(op.Shape(value), dim)

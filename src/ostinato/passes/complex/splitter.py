"""Tracks the parts of each complex tensor through a functional graph, and applies the rules.

A complex root is held in two forms, of which `prune` keeps those that are used. Its *planes* are
two real tensors with the root's own strides, so a view of the root is the same view of each. Its
*pairs* are one real tensor with a last dimension of 2, which is the memory that ATen sees.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ostinato.ir import prims
from ostinato.ir.graph import COMPLEX_DTYPES, Graph, Node, Type, Value, substitute
from ostinato.ir.polynomial import Unknown, typical
from ostinato.ir.sizes import Size
from ostinato.passes.calls import OnCopies, read_window, write_window
from ostinato.passes.complex import fourier, rules  # noqa: F401  (They fill the table.)
from ostinato.passes.complex.numbers import COMPLEX, Complex
from ostinato.passes.decompose import rule_covering
from ostinato.passes.expr import SITE, Decline, Expr, emit, filled, require
from ostinato.passes.layout import overlaps_itself

# Up to this many elements, any rule beats the cost of a call.
_FEW_ELEMENTS = 4096


def _is_complex(value: Value | None) -> bool:
    return value is not None and value.type.dtype in COMPLEX_DTYPES


def _plane_type(type_: Type) -> Type:
    """Return the type of one part of a complex tensor, or a real type. Decline unless native."""
    found = replace(type_, dtype=type_.dtype.to_real()) if type_.dtype in COMPLEX_DTYPES else type_
    require(found.is_native)
    return found


def _fuses(node: Node) -> bool:
    op = node.op.op if type(node.op) is OnCopies else node.op
    return op is read_window or op is write_window or torch.Tag.pointwise in getattr(op, "tags", ())


def _doubled(strides: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(2 * stride for stride in strides)


def _stored(memory: Expr, source: Expr, strides: Sequence[Size], offset: Size) -> Expr:
    base = SITE.get().builder.own(memory.value)
    return emit(prims.scatter, (base, source.value, tuple(strides), offset, (), False), base.type)


def _joined(z: Complex, type_: Type) -> Expr:
    """Return the pairs of a complex tensor of this type."""
    pairs, splats = type_.pairs, SITE.get().builder.splats
    re, im = (splats.get(part.value.root) for part in (z.re, z.im))
    if re is not None and repr(re) == repr(im):
        return filled(pairs, re)
    z = z.each(lambda part: part.to(pairs.dtype).expand(type_.sizes).unsqueeze(-1))
    return emit(prims.cat, ((z.re.value, z.im.value), len(type_.sizes)), pairs)


class Splitter:
    """Replaces the nodes of one graph that have complex operands or results."""

    def __init__(self, graph: Graph) -> None:
        #: The roots that some pointwise rule may read, and so fuse with.
        self._fusible = {x.root for node in graph.nodes if _fuses(node) for x in node.operands}
        self._inputs = frozenset(graph.inputs)
        self._planes: dict[Value, Complex] = {}
        self._pairs: dict[Value, Expr] = {}
        self._renamed: dict[Value, Value] = {}

    def split(self, node: Node, renamed: dict[Value, Value]) -> bool:
        """Emit `node` in real parts, and return whether that was possible."""
        self._renamed = renamed
        if type(node.op) is prims.Prim or not any(
            map(_is_complex, (*node.operands, *node.results))
        ):
            return False
        try:
            if node.op is read_window:
                self._read_window(node.result, *node.args)
            elif node.op is write_window:
                self._write_window(node.result, *node.args)
            else:
                self._apply_rule(node)
        except (Decline, Unknown):
            return False
        return True

    def _apply_rule(self, node: Node) -> None:
        rule, outs = rule_covering(node, COMPLEX)
        require(len(node.results) == 1 and not overlaps_itself(node.result.type))
        require(node.result.type.is_dense or node.op is torch.ops.aten.clone.default)
        require(not self._is_better_alone(node))
        options = {name: arg for name, arg in node.kwargs.items() if name not in outs}
        SITE.get().results = [_plane_type(node.result.type)]
        args, kwargs = substitute((node.args, options), self._operand)
        found = rule.function(*args, **kwargs)
        require(isinstance(found, Complex) == _is_complex(node.result))
        self._define(node.result, found)

    def _is_better_alone(self, node: Node) -> bool:
        """Return whether a call is cheap and large, and has no neighbour to fuse with."""
        if rules.CHEAP.isdisjoint((node.op, getattr(node.op, "overloadpacket", None))):
            return False
        if node.result in self._fusible or any(x.root in self._planes for x in node.operands):
            return False
        return any(typical(x.type.numel) > _FEW_ELEMENTS for x in (node.result, *node.operands))

    def _operand(self, value: Value) -> Complex | Expr:
        type_ = _plane_type(value.type)
        if not _is_complex(value):
            return Expr(self._renamed[value])
        return self._parts(value, type_.sizes, type_.strides, 0)

    def _memory(self, value: Value) -> tuple[Expr, Size]:
        """Return real memory that holds `value`, in pairs if complex, and where it starts there."""
        require(_plane_type(value.root.type))
        if not _is_complex(value):
            return Expr(self._renamed[value]), 0
        root = value.root
        if root not in self._pairs:
            pairs = SITE.get().builder.emit(prims.as_pairs, (self._renamed[root],), root.type.pairs)
            self._pairs[root] = Expr(pairs)
        return self._pairs[root], 2 * value.offset

    def _parts(
        self, base: Value, sizes: Sequence[Size], strides: Sequence[Size], offset: Size
    ) -> Complex:
        """Return a complex view of the memory that starts at `base`."""
        if planes := self._planes.get(base.root):
            return planes.each(lambda plane: plane.view(sizes, strides, base.offset + offset))
        memory, start = self._memory(base)
        return Complex(
            *(memory.view(sizes, _doubled(strides), start + 2 * offset + n) for n in (0, 1))
        )

    def _define(self, result: Value, found: Complex | Expr) -> None:
        if isinstance(found, Expr):
            self._renamed[result] = found.laid_out(result.type).value
            return
        type_ = _plane_type(result.type)
        self._planes[result] = found.each(lambda part: part.laid_out(type_))
        self._define_pairs(result, _joined(found, result.type))

    def _define_pairs(self, result: Value, pairs: Expr) -> None:
        self._pairs[result] = pairs
        self._renamed[result] = SITE.get().builder.emit(
            prims.as_complex, (pairs.value,), result.type
        )

    def _window(self, base: Value, window: Sequence[Any]) -> Sequence[Any]:
        """Return the window, if it is at a fixed place and shows floats of its base's width."""
        dtype, sizes, _, offset, *_ = window
        require(dtype.to_real() == _plane_type(base.type).dtype and dtype.to_real().itemsize >= 4)
        require(type(offset) is not Value and 0 not in sizes)
        # Eager raises if a real input starts at an odd place, which only a call can tell.
        require(_is_complex(base) or base.root not in self._inputs)
        return window

    def _read_window(self, result: Value, base: Value, window: Sequence[Any]) -> None:
        dtype, sizes, strides, offset, conj, neg = self._window(base, window)
        found: Complex | Expr
        if dtype.is_complex:
            found = self._parts(base, sizes, strides, offset)
            found = found.conj() if conj else found
        elif base.root in self._planes and _shows_one_part(sizes, strides):
            halved = [1 if size == 1 else stride // 2 for size, stride in zip(sizes, strides)]
            parts = self._parts(base, sizes, halved, offset // 2)
            found = parts.im if offset % 2 else parts.re
        else:
            memory, start = self._memory(base)
            found = memory.view(sizes, strides, start + offset)
        self._define(result, -found if neg else found)

    def _write_window(
        self, result: Value, base: Value, window: Sequence[Any], given: Value
    ) -> None:
        dtype, sizes, strides, offset, conj, neg = self._window(base, window)
        source: Any = self._operand(given)
        require(given.type.dtype == dtype and given.type.sizes == tuple(sizes))
        source = -source if neg else source
        source = source.conj() if conj else source
        if base.root in self._planes and dtype.is_complex:
            old = self._parts(base, base.type.sizes, base.type.strides, 0)
            re = _stored(old.re, source.re, strides, offset)
            im = _stored(old.im, source.im, strides, offset)
            return self._define(result, Complex(re, im))

        memory, start = self._memory(base)
        whole = base.type.pairs if _is_complex(base) else base.type
        shown = Type(memory.dtype, tuple(sizes), tuple(strides))
        if dtype.is_complex:
            memory = memory.view(whole.sizes, whole.strides, start)
            pairs = _joined(source, Type.contiguous(dtype, sizes))
            memory = _stored(memory, pairs, (*_doubled(strides), 1), 2 * offset)
        elif offset == 0 and shown.numel == whole.numel and shown.is_dense and whole.is_dense:
            memory = source.laid_out(shown).view(whole.sizes, whole.strides)
        else:
            memory = _stored(
                memory.view(whole.sizes, whole.strides, start), source, strides, offset
            )
        if _is_complex(result):
            self._define_pairs(result, memory)
        else:
            self._define(result, memory)


def _shows_one_part(sizes: Sequence[Size], strides: Sequence[Size]) -> bool:
    """Return whether a real view of pairs shows only real parts, or only imaginary ones."""
    return all(size == 1 or stride % 2 == 0 for size, stride in zip(sizes, strides))

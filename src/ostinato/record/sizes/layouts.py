"""Finds the sizes, strides and memory of an operator's results in a symbolic run.

One of our `rules` gives the sizes. The dtypes, and the order of dimensions in memory, are those
that the kernel gives at the example's sizes. Only an operator with no rule goes to torch's.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ostinato._torch import fake, opaque
from ostinato._torch import recording as private
from ostinato._torch.ops import OpOverload
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.graph import NUMBER_DTYPES, Type, leaves, substitute
from ostinato.ir.sizes import extent
from ostinato.ir.terms import Term
from ostinato.record.scalars.symbolic import SYMBOLS
from ostinato.record.sizes import rules
from ostinato.record.sizes.assumptions import Assumptions
from ostinato.record.sizes.requirements import REQUIREMENTS

aten = torch.ops.aten

#: The type of each of a call's results, or None for one that is no tensor.
Types = Sequence[Type | None]

_AS_STRIDED = (aten.as_strided.default, aten.as_strided_.default)
_STRIDED_FACTORIES = (aten.empty_strided.default, aten.new_empty_strided.default)


class Layout(NamedTuple):
    """A result in the memory of operand number `within`, or else in its own."""

    type: Type
    within: int | None = None
    offset: Any = 0
    is_operand: bool = False


class Layouts:
    """Gives the layouts of calls' results, and makes the assumptions that those need."""

    def __init__(self, assumptions: Assumptions) -> None:
        self._assumptions, self._arithmetic = assumptions, assumptions.arithmetic
        self._known: dict[Any, Any] = {}

    def of(
        self, func: OpOverload, args: Any, kwargs: Any, real: Types | None, is_fixed: bool
    ) -> Any:
        """Return what the call does, with a `Layout` for each tensor. `real` is what it gave."""
        if func in _AS_STRIDED:
            return _strided(func, *args, **kwargs)
        is_selection = torch.Tag.dynamic_output_shape in func.tags
        finds_sizes = is_selection and self._assumptions.found is not None
        if real and is_fixed and not (finds_sizes and rules.may_select(func, args)):
            return _shaped_like_schema(func, real)
        key = func, self._key(args), self._key(sorted(kwargs.items())) if kwargs else ()
        if key in self._known:
            return self._known[key]
        if requirement := REQUIREMENTS.get(func):
            with self._assumptions.deciding(func, keeps_all=True):
                requirement(*args, **kwargs)
        try:
            found = self._known[key] = self._by_our_rule(func, args, kwargs, real)
            return found
        except rules.NoRule as error:
            if type(error) is rules.Misfit and self._assumptions.pretends:
                raise ValueError("a size of 0 or 1 cannot be larger") from error
            if real and not (finds_sizes or Term in map(type, leaves(key))):
                return _shaped_like_schema(func, real)
        try:
            found = self._by_torch(func, args, kwargs, real)
        except Exception as error:
            reraise_interrupt(error)
            if real is None or self._assumptions.pretends:
                raise
            # Torch has no rule, or the result's size depends on values: the sizes stay.
            for leaf in leaves((args, tuple(kwargs.values()))):
                self._assumptions.fix(leaf)
            return _shaped_like_schema(func, real)
        if not finds_sizes:  # Otherwise each call has symbols of its own.
            self._known[key] = found
        return found

    def _key(self, arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return tuple([self._key(each) for each in arg])
        if isinstance(arg, Tensor):
            layout = (*arg.shape, *arg.stride(), arg.storage_offset())
            kind = arg.dtype, arg.device, arg.is_conj(), arg.is_neg()
            return *kind, *map(self._arithmetic.expression, layout)
        found = self._arithmetic.expression(arg)
        return found if type(found) is Term else constant_key(found)

    def _by_our_rule(self, func: OpOverload, args: Any, kwargs: Any, real: Types | None) -> Any:
        size = self._arithmetic.size
        with self._assumptions.deciding(func, keeps_all=True):
            if func in rules.VIEWS:
                views = rules.VIEWS[func](*args, **kwargs)
                return substitute(views, lambda view: self._of_view(args[0], view), rules.View)
            if func in rules.IN_PLACE:
                view = rules.VIEWS[rules.IN_PLACE[func]](*args, **kwargs)
                return self._of_view(args[0], view)._replace(is_operand=True)
            if func in _STRIDED_FACTORIES:
                return _with_given_strides(func, args, kwargs)
            shapes = rules.result_sizes(func, args, kwargs)
            if fake.only_writes(func) or not fake.returns(func):
                return self._written(func, args[0], shapes)
        if not real or self._assumptions.pretends:
            real = _types_from_kernel(func, args, kwargs)
        if len(shapes) != len(real):
            raise rules.NoRule
        sizes = [shape and tuple(map(size, shape)) for shape in shapes]
        return _shaped_like_schema(func, [t and _resized(t, s) for t, s in zip(real, sizes)])

    def _of_view(self, x: Tensor, view: rules.View) -> Layout:
        size = self._arithmetic.size
        layout = tuple(map(size, view.sizes)), tuple(map(size, view.strides))
        conj, neg = x.is_conj() != view.conjugates, x.is_neg() != view.negates
        type_ = Type(view.dtype or x.dtype, *layout, x.device, conj=conj, neg=neg)
        return Layout(type_, 0, size(x.storage_offset() + view.shift))

    def _written(self, func: OpOverload, x: Tensor, shapes: Sequence[Any]) -> Layout | None:
        if not fake.returns(func):
            return None
        rules.same(x.shape, shapes[0])
        return Layout(Type.of(x), 0, x.storage_offset(), is_operand=True)

    def _by_torch(self, func: OpOverload, args: Any, kwargs: Any, real: Types | None) -> Any:
        torch_rules, solved = self._arithmetic.rules, self._arithmetic.size
        twins = {id(tensor): torch_rules.fake(tensor) for tensor in tensors_in(args, kwargs)}
        fakes = [twins[id(tensor)] for tensor in tensors_in(args, kwargs)]
        args, kwargs = substitute((args, kwargs), lambda tensor: twins[id(tensor)], Tensor)
        with self._assumptions.deciding(func):
            returned = torch_rules.infer(func, args, kwargs)
        recorded = iter(real or ())
        found: dict[str, torch.SymInt | int] = {}

        def known(size: Any, example: int) -> Any:
            if fake.example_of(size) is not None:
                return size
            if str(size) not in found:
                found[str(size)] = self._assumptions.find(example, func)
            return found[str(size)]

        def layout_of(result: Tensor | None) -> Layout | None:
            expected = next(recorded, None)
            if result is None or (real and expected is None):
                return None
            sizes = tuple(map(solved, result.shape))
            if expected and None in map(fake.example_of, sizes):
                return Layout(_in_order(expected, tuple(map(known, sizes, expected.sizes))))
            type_ = Type(result.dtype, sizes, tuple(map(solved, result.stride())), result.device)
            if result.is_conj() or result.is_neg() or None in map(fake.example_of, sizes):
                raise ValueError("its result is lazy, or has a size that depends on values")
            for index, operand in enumerate(fakes):
                if private.storage_of(result) == private.storage_of(operand):
                    return Layout(type_, index, solved(result.storage_offset()), result is operand)
            return Layout(self._as_recorded(type_, expected) if expected else type_)

        plain = tuple(returned) if isinstance(returned, tuple) else returned  # It may be named.
        return substitute(plain, layout_of, (Tensor, type(None)))

    def _as_recorded(self, type_: Type, real: Type) -> Type:
        """Return `type_` in the real call's order of dimensions, which torch's rules may miss."""
        example = self._assumptions.example
        if (type_.dtype, tuple(map(example, type_.sizes))) != (real.dtype, real.sizes):
            raise ValueError("torch's rule and its kernel disagree")
        pairs = zip(real.sizes, type_.strides, real.strides)
        if all(size <= 1 or example(ours) == theirs for size, ours, theirs in pairs):
            return type_
        return _in_order(real, type_.sizes)


def blank(type_: Type) -> Tensor:
    """Return a tensor of this type, over memory that nothing is expected to read."""
    sizes, strides = _examples(type_.sizes), _examples(type_.strides)
    with private.unseen():
        memory = torch.empty(extent(sizes, strides), dtype=type_.dtype, device=type_.device)
    return fake.over(memory, type_.dtype, type_.sizes, type_.strides, 0)


def tensors_in(args: Any, kwargs: Any) -> list[Tensor]:
    return [leaf for leaf in leaves((args, tuple(kwargs.values()))) if isinstance(leaf, Tensor)]


def constant_key(arg: Any) -> Any:
    """Return what tells an operator's argument, other than a tensor, from another."""
    if type(arg) in NUMBER_DTYPES:
        return type(arg), arg
    return opaque.script_identity(arg) if opaque.is_script_object(arg) else repr(arg)


def _examples(sizes: Sequence[Any]) -> tuple[int, ...]:
    return tuple(map(fake.example_of, sizes))


def _types_from_kernel(func: OpOverload, args: Any, kwargs: Any) -> Types:
    """Return the types that the kernel gives on zeros, for a call that the real run never made."""

    def example(arg: Any) -> Any:
        if not isinstance(arg, Tensor):
            return fake.example_of(arg)
        sizes, strides = _examples(arg.shape), _examples(arg.stride())
        zeros = torch.zeros(extent(sizes, strides), dtype=arg.dtype, device=arg.device)
        return zeros.as_strided(sizes, strides)

    try:
        with private.unseen():
            args, kwargs = substitute((args, kwargs), example, (Tensor, *SYMBOLS))
            kwargs.pop("generator", None)  # Only the default ones are put back after the run.
            returned = func(*args, **kwargs)
    except Exception as error:  # Such as a division of integers.
        reraise_interrupt(error)
        raise rules.NoRule from error
    return [None if each is None else Type.of(each) for each in leaves(returned)]


def _resized(real: Type, sizes: tuple[Any, ...] | None) -> Type:
    """Return `real` with these symbolic sizes. Raise `NoRule` unless they give just that type."""
    if sizes is None or _examples(sizes) != real.sizes or real.conj or real.neg or real.opaque:
        raise rules.NoRule
    if not any(type(size) in SYMBOLS for size in sizes):
        return real
    found = _in_order(real, sizes)
    # The strides of a result that is small now do not show the order that it has in general.
    is_small = any(type(size) in SYMBOLS and size.node.hint < 2 for size in sizes)
    has_order = sum(type(size) in SYMBOLS or size > 1 for size in sizes) > 1
    if (is_small and has_order) or _examples(found.strides) != real.strides:
        raise rules.NoRule
    return found


def _in_order(real: Type, sizes: tuple[Any, ...]) -> Type:
    """Return a dense type of these sizes, whose dimensions lie in memory as those of `real` do."""
    strides, step = [0] * len(sizes), 1
    for dim in sorted(range(len(sizes)), key=lambda d: (real.strides[d], real.sizes[d] > 1, -d)):
        strides[dim], step = step, step * sizes[dim]
    return Type(real.dtype, sizes, tuple(strides), real.device)


def _strided(func: OpOverload, x: Tensor, size: Any, stride: Any, offset: Any = None) -> Layout:
    type_ = Type(x.dtype, tuple(size), tuple(stride), x.device)
    offset = x.storage_offset() if offset is None else offset
    return Layout(type_, 0, offset, func is aten.as_strided_.default)


def _with_given_strides(func: OpOverload, args: Any, kwargs: Any) -> Layout:
    *_, sizes, strides = args
    rules.require(*(size >= 0 for size in sizes))
    (type_,) = _types_from_kernel(func, args, kwargs)
    assert type_
    return Layout(Type(type_.dtype, tuple(sizes), tuple(strides), type_.device))


def _shaped_like_schema(func: OpOverload, types: Types) -> Any:
    kinds, layouts = fake.returns(func), [type_ and Layout(type_) for type_ in types]
    if any(type_ and type_.opaque for type_ in types):
        raise ValueError("it gives a sparse, nested or quantised tensor")
    if kinds == ("List[Tensor]",):
        return layouts
    if len(kinds) != len(layouts) or any(type_ and type_.number for type_ in types):
        raise ValueError("it gives something other than tensors")
    return layouts[0] if len(layouts) == 1 else tuple(layouts)

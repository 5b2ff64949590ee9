"""What operators' schemas say: which belong to ATen, and how their variants correspond."""

import functools
from typing import Any

import torch

from ostinato._torch.ops import OpOverload

#: Returns a view of a tensor with the lazy negative bit flipped.
negative_view = torch._neg_view
# By `id`, since an overload hashes in Python. Holding it keeps that from being reused.
_ATEN_NAMES: dict[int, tuple[str, OpOverload]] = {}


def aten_name(op: Any) -> str:
    """Return the bare name of an ATen overload, such as "add_", or "" for anything else."""
    if known := _ATEN_NAMES.get(id(op)):
        return known[0]
    if not isinstance(op, OpOverload) or op.namespace != "aten":
        return ""
    _ATEN_NAMES[id(op)] = op._schema.name.removeprefix("aten::"), op
    return _ATEN_NAMES[id(op)][0]


@functools.cache
def signature_of(op: OpOverload) -> str:
    """Return an operator's name, schema and tags, as text that is the same in every process."""
    return f"{op._schema} {sorted(map(str, op.tags))}"


@functools.cache
def out_names(op: OpOverload) -> frozenset[str]:
    """Return the keywords through which an `out=` variant receives the memory of its results."""
    return frozenset(arg.name for arg in op._schema.arguments if arg.is_out)


@functools.cache
def structural(op: OpOverload) -> tuple[int | str, ...]:
    """Return the positions or keywords of the integer and boolean arguments, such as sizes."""
    return tuple(
        arg.name if arg.kwarg_only else position
        for position, arg in enumerate(op._schema.arguments)
        if "int" in str(arg.type).lower() or "bool" in str(arg.type)
    )


def _overloads(name: str) -> list[OpOverload]:
    return overloads_named(getattr(torch.ops.aten, name, None))


def _signature(op: OpOverload) -> list[tuple[str, bool]]:
    return [(str(arg.type), arg.kwarg_only) for arg in op._schema.arguments if not arg.is_out]


@functools.cache
def functional_variant(op: OpOverload) -> OpOverload | None:
    """Return the out-of-place variant of an in-place or `out=` operator, if it has one."""
    name = aten_name(op)
    if name.startswith("__i"):
        name = "__" + name.removeprefix("__i")
    elif not name.endswith("__"):
        name = name.removesuffix("_")
    for other in _overloads(name) if name else ():
        if not other._schema.is_mutable and _signature(other) == _signature(op):
            return other
    return None


@functools.cache
def overload_taking(name: str, tensors: tuple[bool, ...]) -> tuple[OpOverload, list[str]] | None:
    """Return the overload whose leading arguments are tensors just where `tensors` says.

    The second result names those of the leading arguments that are keyword-only.
    """
    for op in _overloads(name):
        given, rest = op._schema.arguments[: len(tensors)], op._schema.arguments[len(tensors) :]
        matches = tuple(str(arg.type) == "Tensor" for arg in given) == tensors
        if matches and not out_names(op) and all(arg.has_default_value() for arg in rest):
            return op, [arg.name for arg in given if arg.kwarg_only]
    return None


@functools.cache
def is_pure(op: OpOverload) -> bool:
    """Return whether `op` only computes new tensors: it has no write, view or draw."""
    schema = op._schema
    aliases = any(part.alias_info for part in (*schema.arguments, *schema.returns))
    gives_tensors = schema.returns and all("Tensor" in str(part.type) for part in schema.returns)
    draws = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in schema.name
    return bool(gives_tensors) and not aliases and not draws


def overloads_named(op: Any) -> list[OpOverload]:
    """Return the overloads of an overload, a packet or a `torch.library.custom_op`."""
    op = getattr(op, "_opoverload", op)
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [getattr(op, overload) for overload in op.overloads()]
    return [op] if isinstance(op, OpOverload) else []


@functools.cache
def returns_one_tensor(op: Any) -> bool:
    return [str(each.type) for each in op._schema.returns] == ["Tensor"]

"""Guards and effects as plain data: what a replay does before and after it runs its graph.

A recipe works on numbered slots that hold Python objects. Slot 0 is the call's positional
arguments, a tuple, and slot 1 its keywords, a dict. Each other slot is filled by one step. Loads
follow paths from there and from known objects; a load that finds another shape misses, as a failed
guard does. A step may assume the guards before it, such as the type of the object it looks into.

Nothing changes a step. They are not frozen because that would triple the cost of making one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ostinato.ir.graph import Type

Slot = int
ARGS, KWARGS = 0, 1

# Loads


@dataclass(slots=True, eq=False)
class Known:
    """Loads an object that the recipe holds."""

    out: Slot
    value: Any


@dataclass(slots=True, unsafe_hash=True)
class Attribute:
    """Loads what a C descriptor gives (a slot, a cell, `.grad`), or ABSENT if that raises."""

    out: Slot
    of: Slot
    descriptor: Any


@dataclass(slots=True, unsafe_hash=True)
class Namespace:
    """Loads the real dict behind the attributes of an instance, a module or a class."""

    out: Slot
    of: Slot


@dataclass(slots=True, unsafe_hash=True)
class Fields:
    """Loads the values of `keys` from a dict, which must have no other of the `watched` keys."""

    outs: tuple[Slot, ...]
    of: Slot
    keys: tuple[Any, ...]
    watched: frozenset[Any]


@dataclass(slots=True, unsafe_hash=True)
class Entries:
    """Loads the keys and values of a dict in order. It must have this many."""

    keys: tuple[Slot, ...]
    values: tuple[Slot, ...]
    of: Slot


@dataclass(slots=True, unsafe_hash=True)
class Items:
    """Loads the items of a list or a tuple in order. It must have this many."""

    outs: tuple[Slot, ...]
    of: Slot


@dataclass(slots=True, unsafe_hash=True)
class Apply:
    """Loads `function(*args)`. Before the graph it has no effects, and an error is a miss."""

    out: Slot
    function: Callable[..., Any]
    args: tuple[Slot, ...]


@dataclass(slots=True, unsafe_hash=True)
class Pack:
    """Makes a new tuple or list."""

    out: Slot
    kind: type
    items: tuple[Slot, ...]


# Guards


@dataclass(slots=True, eq=False)
class Is:
    """Requires this very object. Guards on `None`, `True` and `False` use it too."""

    of: Slot
    value: Any


@dataclass(slots=True, unsafe_hash=True)
class TypeIs:
    """Requires exactly this type, and not a subclass."""

    of: Slot
    kind: type


@dataclass(slots=True, eq=False)
class Equals:
    """Requires the same exact type and an equal value. Floats must have the same bits."""

    of: Slot
    value: Any


@dataclass(slots=True, unsafe_hash=True)
class Same:
    """Requires two paths to lead to one object."""

    of: Slot
    other: Slot


@dataclass(slots=True, unsafe_hash=True)
class Distinct:
    """Requires that no two of these be one object."""

    slots: tuple[Slot, ...]


@dataclass(slots=True, unsafe_hash=True)
class TensorIs:
    """Requires a plain tensor of exactly this class and type.

    Plain means strided, with memory of its own, and not a conjugate, negative or zero tensor or the
    wrapper of a transform.
    """

    of: Slot
    kind: type
    type: Type
    requires_grad: bool
    inference: bool
    #: If so, a later step checks the sizes and strides, which are symbolic.
    symbolic: bool = False


@dataclass(slots=True, unsafe_hash=True)
class Apart:
    """Requires that no `written` tensor overlap another, or a `read` one. All are plain."""

    written: tuple[Slot, ...]
    read: tuple[Slot, ...]


Load = Known | Attribute | Namespace | Fields | Entries | Items | Apply | Pack
Guard = Is | TypeIs | Equals | Same | Distinct | TensorIs | Apart
Step = Load | Guard


class _Absent:
    def __repr__(self) -> str:
        return "absent"


ABSENT = _Absent()


@dataclass(frozen=True, slots=True, eq=False)
class Recipe:
    """Run `before`, then the graph from `inputs` to `outputs`, then `after`; return `result`.

    A tensor among `inputs` has passed a `TensorIs`, and a number a `TypeIs` (an int that needs more
    than 64 bits is a miss). `after` holds only `Known`, `Apply` and `Pack`, and cannot miss. It
    sees every slot as it was loaded, even if an earlier effect dropped the last other reference.
    """

    slots: int
    before: tuple[Step, ...]
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    after: tuple[Known | Apply | Pack, ...]
    result: Slot

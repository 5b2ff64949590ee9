"""Looking into dicts from generated code, and knowing when one has not changed."""

import functools
import itertools
import sys
from typing import Any

from ostinato._torch.tensor_abi import word_at
from ostinato.cpu.builder import Module, Value, i8, i32, i64
from ostinato.runtime.capi import python
from ostinato.runtime.capi.python import read

HOLDS_NO_MORE = "holds_no_more"
TAG = 24


@functools.cache
def has_tags() -> bool:
    """Return whether each change gives a dict a version tag that no dict had before (PEP 509)."""
    if sys.version_info >= (3, 13):  # where an attribute can change with no new tag
        return False

    class Owner:
        pass

    owner: Any = Owner()
    owner.a = None
    table = vars(owner)

    def assign() -> None:
        owner.a = object()

    changes = [
        *[assign] * 100,  # often enough that the interpreter specialises it
        lambda: table.update(b=1, c=2),
        lambda: table.setdefault("d"),
        lambda: table.pop("b"),
        lambda: delattr(owner, "a"),
        table.popitem,
        table.clear,
    ]
    tags = []
    for change in changes:
        change()
        tags.append(word_at(id(table) + TAG))
    fresh = dict(table)
    tags.append(word_at(id(fresh) + TAG))
    return all(0 < earlier < later for earlier, later in itertools.pairwise(tags))


def namespace(owner: Value) -> Value:
    """Return a new reference to the dict behind an object's attributes, or null."""
    b = owner.b
    if sys.version_info < (3, 12):
        return b.call("PyObject_GenericGetDict", i64, owner, 0)
    found = b.variable(0)
    with b.branch(python.has_flag(owner, python.TYPE_FLAG)) as (a_class, an_instance):
        with a_class:  # a builtin one keeps its dict elsewhere
            found.value = b.call("PyType_GetDict", i64, owner)
        with an_instance:
            found.value = b.call("PyObject_GenericGetDict", i64, owner, 0)
    return found.value


class Cursor:
    """Iterates over a dict's entries in order. Its key and value are borrowed."""

    def __init__(self, table: Value) -> None:
        self._table = table
        self._state = table.b.stack(i64, 3)
        self._state[0] = 0

    def advance(self) -> Value:
        state = self._state
        return state.b.call("PyDict_Next", i32, self._table, state, state + 1, state + 2) != 0

    @property
    def key(self) -> Value:
        return self._state[1]

    @property
    def value(self) -> Value:
        return self._state[2]


def define_holds_no_more(module: Module) -> None:
    """Define the function that tests whether a dict has none of the keys in the tuple `absent`.

    The dict is known to have the other `present` keys of the set `watched`. The function looks
    through the shorter of the dict and `absent`, but hashes only names and numbers, which runs no
    Python code. An error gives false, and stays set.
    """
    with module.function(HOLDS_NO_MORE, i8, [i64] * 4, export=False) as b:
        table, present, watched, absent = b.args
        one_by_one = b.label()
        b.jump_if(read(absent, python.SIZE) <= read(table, python.SIZE), one_by_one)
        cursor, count = Cursor(table), b.variable(0)
        with b.while_(cursor.advance):
            kind = read(cursor.key, python.TYPE)
            exotic = [kind != python.known(b, name) for name in ("PyUnicode_Type", "PyLong_Type")]
            b.jump_if(exotic[0] & exotic[1], one_by_one)
            found = b.call("PySet_Contains", i32, watched, cursor.key)
            with b.when(found < 0):
                b.ret(0)
            count.value += found.to(i64)
        b.ret((count.value == present).to(i8))

        b.place(one_by_one)
        with b.loop(read(absent, python.SIZE)) as i:
            found = b.call("PyDict_Contains", i32, table, python.tuple_items(absent)[i])
            with b.when(found != 0):
                b.ret(0)
        b.ret(1)

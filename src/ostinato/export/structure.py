"""The containers around the tensors that a trace takes and returns, like JAX's pytrees."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ostinato.export.errors import TraceError, TraceInputError
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.evaluator import equals
from ostinato.ir.sizes import evaluate

CONSTANTS = (type(None), bool, int, float, complex, str, torch.dtype, torch.device)
SEQUENCES = ("tuple", "list", "size", "fields")
MAPPINGS = ("dict", "record")


@dataclass(frozen=True, slots=True)
class Leaf:
    """The place of one tensor in a structure."""


@dataclass(frozen=True, slots=True, repr=False)
class Digest:
    """The hash of the string that an argument must be, for a file that must not show it."""

    sha256: str

    @staticmethod
    def of(text: str) -> "Digest":
        return Digest(hashlib.sha256(str.encode(text, errors="surrogatepass")).hexdigest())

    def __repr__(self) -> str:
        return "the text that it was traced with"


@dataclass(frozen=True, slots=True, eq=False)
class Fixed:
    """A constant or, among results, an expression over sizes."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fixed) and equals(other.value, self.value)

    def __hash__(self) -> int:
        return hash(type(self.value))


@dataclass(frozen=True, slots=True)
class Branch:
    """A container. The kind `fields` is a named tuple; `record` is a dataclass or dict subclass.

    `maker` is the class of those two, which a file does not hold. `ordered` says that the program
    went through the entries of a mapping, so their order matters. `typed` says that it asked
    whether a sequence is a list or a tuple.
    """

    kind: str
    children: tuple["Tree", ...]
    keys: tuple[Any, ...] = ()
    ordered: bool = field(default=False, compare=False)
    typed: bool = field(default=False, compare=False)
    maker: type | None = field(default=None, compare=False)


Tree = Leaf | Fixed | Branch
LEAF = Leaf()


class Record(dict[Any, Any]):
    """A dict that replaces a class that is not at hand. Entries also go by attribute or index."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, int) and -len(self) <= key < len(self):
            return list(self.values())[key]
        raise KeyError(key)


class Fields(tuple[Any, ...]):
    """A tuple that replaces a named tuple whose class is not at hand."""

    _fields: tuple[str, ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name not in self._fields:
            raise AttributeError(name)
        return self[self._fields.index(name)]


def describe(thing: Any, path: str, found: list[Any], is_leaf: Callable[[Any], bool]) -> Tree:
    """Return the structure of `thing`, and add its leaves to `found`."""
    if is_leaf(thing):
        found.append(thing)
        return LEAF
    if isinstance(thing, CONSTANTS):
        return Fixed(thing)
    kind, keys, items = _open(thing)
    if not kind or not all(isinstance(key, CONSTANTS) for key in keys):
        raise TraceError(
            f"`{path}` is a {type(thing).__name__}, but a trace takes and gives only tensors, "
            "numbers, strings and None, alone or in lists, tuples, dataclasses and dicts with "
            "constant keys. Trace a function that converts it."
        )
    branch = Branch(kind, (), keys, maker=type(thing) if kind in ("fields", "record") else None)
    children = [
        describe(item, path + _step(branch, at), found, is_leaf) for at, item in enumerate(items)
    ]
    branch = dataclasses.replace(branch, children=tuple(children))
    return branch if _can_remake(branch, items) else dataclasses.replace(branch, maker=None)


def is_tensor(thing: Any) -> bool:
    return isinstance(thing, Tensor)


def gather(tree: Tree, thing: Any, path: str, found: list[Tensor]) -> None:
    """Add the tensors of `thing` to `found`. Raise unless it has the structure `tree`."""
    if isinstance(tree, Leaf):
        if not isinstance(thing, Tensor):
            raise TraceInputError(f"`{path}` is {_brief(thing)}, but was traced as a tensor")
        found.append(thing)
    elif isinstance(tree, Fixed):
        is_hidden = type(tree.value) is Digest and isinstance(thing, str)
        if not equals(Digest.of(thing) if is_hidden else thing, tree.value):
            raise TraceInputError(
                f"`{path}` is {_brief(thing)}, but the trace assumes that it is {tree.value!r}. "
                "Only tensors can change between calls."
            )
    else:
        for at, item in enumerate(_items_as(tree, thing, path)):
            gather(tree.children[at], item, path + _step(tree, at), found)


def build(tree: Tree, supply: Iterator[Any], bindings: Mapping[str, Any] | None = None) -> Any:
    """Return the structure `tree` around the tensors of `supply`."""
    if isinstance(tree, Leaf):
        return next(supply)
    if isinstance(tree, Fixed):
        return evaluate(tree.value, bindings or {})
    return make(tree, [build(child, supply, bindings) for child in tree.children])


def make(branch: Branch, items: list[Any]) -> Any:
    """Return the container that `branch` describes, with these items."""
    if branch.kind == "fields":
        if branch.maker:
            return getattr(branch.maker, "_make", branch.maker)(items)
        fields = Fields(items)
        fields._fields = branch.keys
        return fields
    if branch.kind not in MAPPINGS:
        return _SEQUENCE_CLASSES[branch.kind](items)
    entries = dict(zip(branch.keys, items))
    if branch.maker and dataclasses.is_dataclass(branch.maker):
        return branch.maker(**entries)
    return entries if branch.kind == "dict" else (branch.maker or Record)(entries)


def walk(tree: Tree, path: str) -> Iterator[tuple[str, Tree]]:
    """Yield each part of `tree`, containers first, with the Python that reaches it from `path`."""
    yield path, tree
    if isinstance(tree, Branch):
        for at, child in enumerate(tree.children):
            yield from walk(child, path + _step(tree, at))


def paths(tree: Tree, path: str) -> list[str]:
    """Return the Python that reaches each tensor from `path`."""
    return [found for found, part in walk(tree, path) if part is LEAF]


def map_parts(tree: Tree, change: Callable[[Tree], Tree]) -> Tree:
    """Return `tree` with `change` applied to each part, containers last."""
    if isinstance(tree, Branch):
        children = tuple([map_parts(child, change) for child in tree.children])
        tree = dataclasses.replace(tree, children=children)
    return change(tree)


_SEQUENCE_CLASSES: dict[str, Any] = {"tuple": tuple, "list": list, "size": torch.Size}


def _open(thing: Any) -> tuple[str, tuple[Any, ...], list[Any]]:
    """Return a container's kind, keys and items. The kind of anything else is empty."""
    if isinstance(thing, torch.Size):
        return "size", (), list(thing)
    if isinstance(thing, list | tuple):
        names = getattr(thing, "_fields", None) or getattr(thing, "__match_args__", None)
        if names and len(names) == len(thing):
            return "fields", tuple(names), list(thing)
        return "list" if isinstance(thing, list) else "tuple", (), list(thing)
    if isinstance(thing, Mapping):
        kind = "dict" if thing.__class__ is dict else "record"
        return kind, tuple(thing.keys()), list(thing.values())
    if dataclasses.is_dataclass(thing) and not isinstance(thing, type):
        names = tuple(each.name for each in dataclasses.fields(thing))
        return "record", names, [getattr(thing, name) for name in names]
    return "", (), []


def _can_remake(branch: Branch, items: list[Any]) -> bool:
    """Return whether the container's class, given these items, builds the same container again."""
    if branch.maker is None:
        return True
    try:
        _, keys, again = _open(make(branch, items))
    except Exception as error:
        reraise_interrupt(error)
        return False
    return keys == branch.keys and all(a is b for a, b in zip(again, items))


def _items_as(branch: Branch, thing: Any, path: str) -> list[Any]:
    kind, keys, items = _open(thing)
    if branch.kind in SEQUENCES:
        if kind not in SEQUENCES or len(items) != len(branch.children):
            wanted = f"a sequence of {len(branch.children)}"
            raise TraceInputError(f"`{path}` is {_brief(thing)}, but was traced as {wanted}")
        if branch.typed and kind != branch.kind:
            raise TraceInputError(
                f"the program asks for the type of `{path}`, so the trace assumes that it is the "
                f"one that it was traced with, and no {type(thing).__name__}"
            )
        return items
    if kind not in MAPPINGS or set(keys) != set(branch.keys):
        wanted = f"a dict with the keys {list(branch.keys)}"
        raise TraceInputError(f"`{path}` is {_brief(thing)}, but was traced as {wanted}")
    if keys == branch.keys:
        return items
    if branch.ordered:
        raise TraceInputError(
            f"the program goes through `{path}` in order, so the trace assumes that its keys "
            f"come as {list(branch.keys)}, not as {list(keys)}"
        )
    return [items[keys.index(key)] for key in branch.keys]


def _step(branch: Branch, at: int) -> str:
    if branch.kind not in MAPPINGS:
        return f"[{at}]"
    is_object = branch.maker is not None and not issubclass(branch.maker, Mapping)
    return f".{branch.keys[at]}" if is_object else f"[{branch.keys[at]!r}]"


def _brief(thing: Any) -> str:
    kind, keys, items = _open(thing)
    if kind in MAPPINGS:
        return f"a dict with the keys {list(keys)}"
    if kind:
        return f"a sequence of {len(items)}"
    return repr(thing) if isinstance(thing, CONSTANTS) else f"a {type(thing).__name__}"

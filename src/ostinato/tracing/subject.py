"""What is to be traced, and one set of inputs for it."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ostinato.export import structure
from ostinato.export.structure import Branch, Tree
from ostinato.ir.code import is_name
from ostinato.record.philox import Functional
from ostinato.replay.philox import Stream

Dynamic = bool | Mapping[str | int, Sequence[int]]


@dataclass(frozen=True)
class Subject:
    """What is traced: `module`, one of its methods, or a function that belongs to no module."""

    fn: Callable[..., Any]
    module: nn.Module | None
    stream: Stream | None

    @property
    def name(self) -> str:
        names = (getattr(self.fn, each, None) for each in ("__name__", "name", "original_name"))
        return str(next(filter(None, names), type(self.fn).__name__))

    def parameter_names(self) -> list[str]:
        fn: Any = self.fn.forward if isinstance(self.fn, nn.Module) else self.fn
        if isinstance(fn, torch.ScriptFunction | torch.ScriptMethod):
            schema: Any = fn.schema
            return [each.name for each in schema.arguments if each.name != "self"]
        try:
            parameters = inspect.signature(fn).parameters.values()
        except (TypeError, ValueError):
            return []
        return [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]


@dataclass(frozen=True)
class Call:
    """A subject with its arguments. The last `keywords` go by name; Philox's `tensors` go first."""

    subject: Subject
    arguments: tuple[tuple[str, Tree], ...]
    keywords: int
    tensors: tuple[Tensor, ...]

    @staticmethod
    def of(subject: Subject, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Call":
        known = subject.parameter_names()
        names = known[: len(args)]
        while len(names) < len(args):
            names.append(_unused(f"arg{len(names)}", [*known, *kwargs]))
        keywords = sorted(kwargs, key=lambda name: (*known, name).index(name))
        tensors = list(subject.stream.example()) if subject.stream else []
        given = zip([*names, *keywords], [*args, *(kwargs[name] for name in keywords)])
        arguments = tuple(
            (name, structure.describe(arg, name, tensors, structure.is_tensor))
            for name, arg in given
        )
        return Call(subject, arguments, len(keywords), tuple(tensors))

    @property
    def names(self) -> list[str]:
        """The Python that reaches each of `tensors`."""
        paths = [path for name, tree in self.arguments for path in structure.paths(tree, name)]
        return ["seed", "offset", *paths] if self.subject.stream else paths

    def values(self, tensors: Sequence[Tensor], containers: list[Any] | None = None) -> list[Any]:
        """Build the arguments around `tensors`, and add each new container to `containers`."""
        supply = iter(tensors[2:] if self.subject.stream else tensors)
        made = [] if containers is None else containers
        return [_build(tree, supply, made) for _, tree in self.arguments]

    def split(self, values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """Return the `values` that go by position, and those that go by name."""
        at = len(values) - self.keywords
        return values[:at], dict(zip((name for name, _ in self.arguments[at:]), values[at:]))

    def run(self, tensors: Sequence[Tensor], values: Sequence[Any]) -> tuple[Any, list[Tensor]]:
        """Call the subject. Return its result, and under Philox the new offset."""
        args, kwargs = self.split(values)
        if self.subject.stream is None:
            return self.subject.fn(*args, **kwargs), []
        result, offset = Functional(self.subject.fn)(tensors[0], tensors[1], *args, **kwargs)
        return result, [offset]

    def as_used(
        self, values: Sequence[Any], kinds_seen: Collection[int]
    ) -> tuple[tuple[str, Tree], ...]:
        """Return `arguments`, with each container marked whose order or type the program saw."""
        pairs = zip(self.arguments, values)
        return tuple((name, _as_used(tree, value, kinds_seen)) for (name, tree), value in pairs)

    def free_dimensions(self, dynamic: Dynamic) -> list[Sequence[int] | None]:
        """Return for each of `tensors` the dimensions that may vary; None stands for all."""
        if isinstance(dynamic, bool):
            return [None if dynamic else () for _ in self.tensors]
        if not isinstance(dynamic, Mapping):
            raise TypeError(f"dynamic is True, False or {{argument: [dims]}}, not {dynamic!r}")
        found: dict[str, list[int]] = {name: [] for name in self.names}
        ranks = {name: tensor.dim() for name, tensor in zip(self.names, self.tensors)}
        for key, dims in dynamic.items():
            for path in self._paths_under(key):
                for dim in [dims] if isinstance(dims, int) else dims:
                    if type(dim) is not int or not -ranks[path] <= dim < ranks[path]:
                        raise ValueError(f"`{path}` has no dimension {dim!r}, which dynamic names")
                    found[path].append(dim % ranks[path])
        return [sorted(set(dims)) for dims in found.values()]

    def _paths_under(self, key: str | int) -> list[str]:
        for at, (name, tree) in enumerate(self.arguments):
            for path, part in structure.walk(tree, name):
                if key == path or (key == at and part is tree):
                    return structure.paths(part, path)
        names = ", ".join(name for name, _ in self.arguments)
        raise ValueError(f"dynamic names {key!r}, but the arguments are ({names})")


class _Entries(dict[Any, Any]):
    """A dict that notes whether anything asked for the order of its entries."""

    gone_through = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return dict


def _noting(name: str) -> Any:
    def method(self: _Entries, *args: Any) -> Any:
        self.gone_through = True
        return getattr(dict, name)(self, *args)

    return method


for _name in ("__iter__", "__reversed__", "keys", "values", "items", "copy", "popitem"):
    setattr(_Entries, _name, _noting(_name))


def _build(tree: Tree, supply: Iterator[Tensor], containers: list[Any]) -> Any:
    if not isinstance(tree, Branch):
        return structure.build(tree, supply)
    made = structure.make(tree, [_build(child, supply, containers) for child in tree.children])
    containers.append(_Entries(made) if tree.kind == "dict" else made)
    return containers[-1]


def _items(branch: Branch, value: Any) -> list[Any]:
    """Return what a container holds now, without iterating over an `_Entries`."""
    if isinstance(value, dict):
        return list(dict.values(value))
    if isinstance(value, Mapping):
        return list(value.values())
    is_sequence = isinstance(value, list | tuple)
    return list(value) if is_sequence else [getattr(value, str(key), None) for key in branch.keys]


def _as_used(tree: Tree, value: Any, kinds_seen: Collection[int]) -> Tree:
    if not isinstance(tree, Branch) or len(items := _items(tree, value)) != len(tree.children):
        return tree
    children = tuple(_as_used(child, item, kinds_seen) for child, item in zip(tree.children, items))
    ordered = isinstance(value, _Entries) and value.gone_through
    typed = tree.kind in structure.SEQUENCES and id(value) in kinds_seen
    return replace(tree, children=children, ordered=ordered, typed=typed)


def _unused(name: str, taken: Sequence[str]) -> str:
    while name in taken or not is_name(name):
        name += "_"
    return name

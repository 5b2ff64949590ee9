"""Notes of what one run of a program asked about, and of what a trace cannot repeat."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ostinato._torch import recording as private
from ostinato._torch.tracing import in_a_trace
from ostinato.diagnostics import Source
from ostinato.record.sources import user_line

#: A line and a message. Only a message that ends with advice has a full stop.
Finding = tuple[Source | None, str]


class Asked(NamedTuple):
    """A question of `export.conditions`, or "layout", with tensors in the place of indices."""

    question: str
    operands: tuple[Any, ...]
    source: Source | None


@dataclass
class Notes:
    """What a real call found out. Its symbolic run reads `answers`, and its own notes go unused."""

    #: What the trace keeps as it was, each with whether that fails the check.
    frozen: dict[Finding, bool] = field(default_factory=dict)
    #: Calls that the trace will not make. A first call makes many that no later one does.
    calls: dict[Finding, None] = field(default_factory=dict)
    asked: dict[Any, Asked] = field(default_factory=dict)
    #: The modules whose `training` the program read, and those whose `training` it set first.
    modes: dict[nn.Module, tuple[bool, Source | None]] = field(default_factory=dict)
    modes_set: set[nn.Module] = field(default_factory=set)
    #: The ids of the arguments that the program makes require grad before it uses them.
    marked: set[int] = field(default_factory=set)
    #: The ids of the objects of which the program asked whether they are lists or tuples.
    kinds_seen: set[int] = field(default_factory=set)
    #: Storages whose layout Python saw, and those which it may or may not have copied.
    layouts_seen: set[object] = field(default_factory=set)
    maybe_shared: set[object] = field(default_factory=set)
    made_contiguous: set[object] = field(default_factory=set)
    #: Storages from which a 0-dim tensor picked a copy, and those copies.
    picks: set[object] = field(default_factory=set)
    #: By address, the line at which a NumPy array became a constant.
    arrays: dict[int, Source | None] = field(default_factory=dict)
    #: What Python was given for each read of a tensor's memory.
    answers: list[Any] = field(default_factory=list)

    def freeze(self, message: str, fails: bool = True) -> None:
        """Note something that the trace will not repeat. With `fails`, the check fails for it."""
        self.frozen[user_line(), message] = fails

    def ask(self, question: str, *operands: Any, in_python: bool = True) -> None:
        """Note that the run depends on the answer. Without `in_python`, only torch's C++ asked."""
        key = question, *(id(each) if isinstance(each, Tensor) else each for each in operands)
        if key not in self.asked or (in_python and self.asked[key].source is None):
            source = (user_line() or Source("<unknown>", 0)) if in_python else None
            self.asked[key] = Asked(question, operands, source)

    def read_mode(self, module: nn.Module, mode: bool) -> None:
        if module not in self.modes and module not in self.modes_set:
            self.modes[module] = bool(mode), user_line()

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Notes | None] = ContextVar("notes", default=None)


def current_notes() -> Notes | None:
    """Return the notes of the trace whose program this thread is inside, if any."""
    return _current.get() if in_a_trace() else None


def storage_key(tensor: Tensor) -> object:
    """Return what names the tensor's memory in notes; None if it is not plain memory."""
    with private.unseen():
        is_plain = tensor.layout == torch.strided and not private.is_transformed(tensor)
        return private.storage_of(tensor) if is_plain and not tensor.is_nested else None

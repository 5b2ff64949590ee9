"""Pins a number that is formatted into a message only once the message is read."""

import collections
from types import CodeType
from typing import Any

import torch

from ostinato.record.bytecode.stack import Slots
from ostinato.record.scalars import numbers
from ostinato.record.tape import Tape

_SEQUENCES = (tuple, list, torch.Size)


class Messages:
    """Holds the proxies and symbolic sizes whose present values are in unread messages."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._unread: dict[CodeType, list[Any]] = collections.defaultdict(list)

    def format(self, code: CodeType, slots: Slots) -> None:
        """Give a field its real numbers, unless the text is joined to what could look at it."""
        joined: list[Any] = slots.values[:]
        value = joined.pop()
        kind: Any = type(value)
        parts = value if kind in _SEQUENCES else [value]
        changing = [part for part in parts if numbers.real(part) is not part]
        is_ours = self._tape.is_symbolic or all(map(numbers.is_number, changing))
        if changing and is_ours and all(type(text) is str for text in joined):
            self._unread[code] += map(numbers.unlisted, changing)
            real = [*map(numbers.real, parts)]
            slots.replace(-1, kind(real) if parts is value else real[0])

    def read(self, code: CodeType | None = None) -> None:
        """Pin the numbers in the messages of `code`, or else in all."""
        for each in [code] if code else list(self._unread):
            for number in self._unread.pop(each, ()):
                if numbers.is_number(number):
                    numbers.pin(number)
                else:
                    type(numbers.real(number))(number)  # The conversion makes an assumption.

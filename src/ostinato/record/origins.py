"""Gives each recorded operator its `Source`. In a backward pass that is a line of the forward."""

import bisect
import functools
import sys
from dataclasses import replace
from types import FrameType
from typing import Any

from ostinato._torch import autograd
from ostinato._torch.opaque import script_identity
from ostinato._torch.recording import RUN_BACKWARD
from ostinato.diagnostics import Range, Source
from ostinato.patches import Assigned
from ostinato.record.sources import INTERPRETERS, Owner, owner_of

# Called so, they give the hook no event.
_next_number = functools.partial(autograd.next_sequence_number)
_frame = functools.partial(sys._getframe)
_LIBRARY = Owner.LIBRARY


class Origins:
    """Knows where in the program one recorded call has got to: its line, and its open ranges.

    Autograd numbers its nodes as it makes them, each just before its operator runs. So the numbers
    that were taken since the last operator belong to the line of this one.
    """

    def __init__(self) -> None:
        #: The node of autograd that the recorder is calling, in place of the engine.
        self._node: Any = None
        self._ranges: tuple[Range, ...] = (Range(""),)
        #: How many ranges were open before each, by the identity of its handle.
        self._depths: dict[int, int] = {}
        #: The line `_made_by[i]` made the nodes whose numbers lie from `_bounds[i]` to the next.
        self._bounds = [_next_number()]
        self._made_by: list[Source | None] = []
        self._differentiated: Source | None = None
        self._sources: dict[tuple[Any, ...], Source] = {}

    def of_operator(self) -> Source | None:
        """Return `here()`, and note it as the origin of autograd's newest nodes."""
        source = self.here()
        if (number := _next_number()) > self._bounds[-1]:
            self._bounds.append(number)
            self._made_by.append(source)
        return source

    def here(self) -> Source | None:
        """Return the innermost line outside torch, or the one that autograd is differentiating.

        Python that a backward calls, as a hook or a checkpoint, has lines of its own.
        """
        frame: FrameType | None = _frame(1)
        while frame:
            code = frame.f_code
            if owner_of(code.co_filename) >= _LIBRARY:
                key = code.co_filename, frame.f_lineno, self._ranges
                if key not in self._sources:
                    self._sources[key] = Source(*key[:2], ranges=self._ranges)
                return self._sources[key]
            if code is RUN_BACKWARD:
                if source := self.backward_of(self._node or autograd.running_node()):
                    return source
            if id(code) in INTERPRETERS and (source := frame.f_locals["node"].source):
                return self._in_ranges(source, source.backward)
            frame = frame.f_back
        return None

    def backward_of(self, node: Any) -> Source | None:
        """Return the line that made a node of autograd, marked as backward, if the call did."""
        if node is None:
            return None
        if autograd.is_accumulator(node):  # It runs as soon as its gradient has been computed.
            forward = self._differentiated
        else:
            at = bisect.bisect_right(self._bounds, autograd.sequence_number(node)) - 1
            at -= autograd.wraps_another(node)  # This kind is made just after its operator.
            forward = self._differentiated = (
                self._made_by[at] if 0 <= at < len(self._made_by) else None
            )
        return forward and self._in_ranges(forward, True)

    def calling(self, node: Any) -> Assigned:
        """Return a context in which the recorder calls a node, for a backward after the call."""
        return Assigned(self, _node=node, _ranges=())

    def enter_range(self, name: str, handle: Any) -> None:
        if self._ranges:
            self._depths[script_identity(handle)] = len(self._ranges)
            self._ranges[-1].inner.append(entered := Range(name))
            self._ranges += (entered,)

    def exit_range(self, handle: Any) -> None:
        """End a range, with any that are still open inside it."""
        self._ranges = self._ranges[: self._depths.pop(script_identity(handle), None)]

    def _in_ranges(self, line: Source, backward: bool) -> Source:
        key = line, backward, self._ranges
        if (source := self._sources.get(key)) is None:
            source = self._sources[key] = replace(line, backward=backward, ranges=self._ranges)
        return source

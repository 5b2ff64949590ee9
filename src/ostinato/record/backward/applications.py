"""What autograd's graph does not show of a call: its custom Functions, checkpoints and hooks."""

import weakref
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, FunctionMeta

from ostinato._torch import autograd as private
from ostinato.diagnostics import Refusal, Source
from ostinato.ir.graph import Type
from ostinato.record.sources import user_line

#: The type of each output of a custom Function, and where it was used.
_Applied = tuple[tuple[Type | None, ...], Source | None]


class Applications:
    """Notes a call's custom Functions, checkpoints and hooks, and keeps no tensor or node alive.

    `handlers` are for the profile hook. `keep(thing)` guards an object by identity and returns
    True, or returns False if the call made it. `slot_of(thing)` returns an object's slot, if any.
    """

    def __init__(self, keep: Callable[[Any], bool], slot_of: Callable[[Any], int | None]) -> None:
        self.keep, self.slot_of = keep, slot_of
        self._applied: dict[int, _Applied] = {}  # by sequence number
        self.unmaterialised: set[int] = set()
        #: What rules out a derivative, though not a replay whose results need none.
        self.obstacle: Refusal | None = None
        self._defined: weakref.WeakSet[type] = weakref.WeakSet()
        self._checkpoints: list[tuple[weakref.ref[Any], Source | None]] = []
        self.handlers: dict[CodeType, Callable[[FrameType, str, Any], None]] = {
            private.APPLIES_FUNCTION: self._apply,
            FunctionCtx.set_materialize_grads.__code__: self._materialise,
            FunctionCtx.mark_dirty.__code__: self._dirty,
            FunctionMeta.__init__.__code__: self._define,
            torch.autograd.graph.saved_tensors_hooks.__enter__.__code__: self._hooks,
            private.CHECKPOINT_BEGINS: self._checkpoint,
        }

    @property
    def checkpoints(self) -> dict[private.Checkpoint, Source | None]:
        alive = ((frame(), source) for frame, source in self._checkpoints)
        return {private.Checkpoint(frame): source for frame, source in alive if frame}

    def outputs_of(self, node: Any, slots: Sequence[Type]) -> _Applied:
        """Return the types of a custom Function's outputs, and the line that applied it.

        In torch 2.16, an `apply` that was bound before the call goes unseen. The node's `slots`
        then serve, unless it has several, since some outputs may not be tensors.
        """
        is_plain = len(slots) == 1 and private.function_of(node) not in self._defined
        unseen = tuple(slots) if is_plain else (), None
        return self._applied.get(private.sequence_number(node), unseen)

    def _apply(self, frame: FrameType, event: str, returned: Any) -> None:
        if event != "return":
            return
        if frame.f_locals["cls"] in self._defined:
            self._rule_out("it defines an autograd.Function", "Define the class once, outside.")
        outputs = returned if isinstance(returned, tuple) else (returned,)
        types = tuple(Type.of(out) if isinstance(out, Tensor) else None for out in outputs)
        for node in (out.grad_fn for out in outputs if isinstance(out, Tensor)):
            if private.function_of(node) is frame.f_locals["cls"]:
                self._applied[private.sequence_number(node)] = types, user_line()

    def _materialise(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "call" and not frame.f_locals["value"]:
            self.unmaterialised.add(private.sequence_number(frame.f_locals["self"]))

    def _dirty(self, frame: FrameType, event: str, arg: Any) -> None:
        if any(private.base_of(tensor) is not None for tensor in frame.f_locals["args"]):
            self._rule_out("a custom Function writes to a view", "Let it return a new tensor.")

    def _define(self, frame: FrameType, event: str, arg: Any) -> None:
        self._defined.add(frame.f_locals["cls"])

    def _hooks(self, frame: FrameType, event: str, arg: Any) -> None:
        if not isinstance(frame.f_locals["self"], private.CHECKPOINT_HOOKS):
            self._rule_out("it sets hooks on saved tensors, which run during backward")

    def _checkpoint(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "call":
            self._checkpoints.append((weakref.ref(frame.f_locals["self"]), user_line()))

    def _rule_out(self, reason: str, advice: str = "") -> None:
        self.obstacle = self.obstacle or Refusal(reason, user_line(), advice)

"""The dispatch mode of a trace, which sees where gradients stop and which generators move.

It lies above the recorder's and speaks to it only through operators, so it serves the real call and
its symbolic run alike.
"""

import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ostinato._torch import recording as private
from ostinato._torch import tracing as internals
from ostinato._torch.autograd import nodes_below
from ostinato._torch.modes import DispatchMode
from ostinato._torch.ops import OpOverload
from ostinato.export.conditions import leaf_of
from ostinato.ir.graph import leaves, substitute
from ostinato.ir.printer import bytes_of
from ostinato.tracing.notes import Notes, storage_key

aten = torch.ops.aten


class Gradients(DispatchMode):
    """Shows the recorder operators that, run again with autograd on, give eager's gradients."""

    def __init__(
        self,
        notes: Notes,
        given: Sequence[Tensor],
        unobserved: Callable[[], AbstractContextManager[None]],
    ) -> None:
        super().__init__()
        self.notes, self._unobserved = notes, unobserved
        #: The mode that each open `no_grad` or `enable_grad` asks for, by its id.
        self.contexts: dict[int, bool] = {}
        self._ambient = torch.is_grad_enabled()
        #: Whether grad mode has been on at any time.
        self.may_track = self._ambient
        #: The ids of the arguments that no operator has used yet.
        self.unused = {id(tensor) for tensor in given}
        self._made = WeakIdKeyDictionary()
        #: For each tensor that has been seen, another that stands for it, or None.
        self._stands_for = WeakIdKeyDictionary(dict.fromkeys(given))
        self._detached_from = WeakIdKeyDictionary()
        self._storages: dict[object, Tensor | None] = {storage_key(t): t for t in given}
        self._generator = _generator_state()
        self._streams = _python_streams()

    def dispatch(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        with self._unobserved():
            return self._dispatch(func, args, kwargs)

    def _dispatch(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        draws = torch.Tag.nondeterministic_seeded in func.tags or func.namespace != "aten"
        with private.unseen_by_function_modes(), torch.set_grad_enabled(self._differentiable()):
            self.notice_python_draws()
            if draws:
                self.notice_seeding()
            if func is not aten.lift_fresh.default:
                args = substitute(args, self.operand, Tensor)
            returned = func(*args, **substitute(kwargs, self.operand, Tensor))
            if draws:
                self._generator = _generator_state()
            for leaf in leaves(returned):
                if isinstance(leaf, Tensor):
                    if leaf not in self._stands_for:
                        self._stands_for[leaf] = self._made[leaf] = None
                    self._storages.setdefault(storage_key(leaf), None)
            if func is aten.detach.default:
                self._detached_from[returned] = self._detached_from.get(args[0], args[0])
        return returned

    def operand(self, arg: Tensor) -> Tensor:
        """Return the tensor that the recorder should see in place of `arg`."""
        if arg.grad_fn is not None and arg in self._detached_from and internals.in_backward():
            return self._detached_from[arg]  # Autograd detaches what it saves, and rejoins it.
        if arg not in self._stands_for:
            self._stands_for[arg] = self._unseen_alias(arg)
        self.unused.discard(id(arg))
        if internals.starts_a_history(arg) and self.has_made(arg):
            self.notes.ask("grad")
        other = self._stands_for[arg]
        return arg if other is None else other

    def has_made(self, tensor: Tensor) -> bool:
        """Return whether `tensor` is new in this call, as a result or an alias of known memory."""
        if tensor in self._stands_for:
            return tensor in self._made or self._stands_for[tensor] is not None
        return (storage := storage_key(tensor)) is not None and storage in self._storages

    def notice_history(self, result: Tensor) -> None:
        """Note a result with a history that a trace's will lack, as it comes from no input."""
        if not (result.requires_grad and self.has_made(result)):
            return
        if result.grad_fn is None:
            is_own = [True] * internals.starts_a_history(result)
        else:
            reached = map(leaf_of, nodes_below([result]))
            is_own = [self.has_made(leaf) for leaf in reached if leaf is not None]
        if any(is_own):
            self.notes.ask("requires_grad", result)
        if is_own and (all(is_own) or not self._ambient):
            self.notes.freeze(
                "a result requires grad only because of a requires_grad_() or an enable_grad() "
                "inside the program, and the trace's will not. Return it detached, or give an "
                "example that requires grad."
            )

    def cut(self, tensor: Tensor) -> None:
        """Stop gradients from passing through `tensor` to its history, from now on."""
        with private.unseen_by_function_modes():
            self._stands_for[tensor] = aten.detach.default(tensor)

    def notice_seeding(self) -> None:
        if self._generator != _generator_state():
            self.notes.freeze(
                "the program seeds or sets torch's generator, which the trace will not do. "
                "Seed it outside the traced function."
            )

    def notice_python_draws(self) -> None:
        """Note a draw from Python's or NumPy's generator. The next operator most often uses it."""
        before, self._streams = self._streams, _python_streams()
        if before != self._streams:
            self.notes.freeze(
                "the program draws from Python's or NumPy's generator, and the trace keeps what "
                "it drew this once. Draw with torch instead."
            )

    def _unseen_alias(self, tensor: Tensor) -> Tensor | None:
        """Record an alias that no operator made, as `nn.Parameter(x)` makes, if `tensor` is one."""
        storage = storage_key(tensor)
        if storage is None or storage not in self._storages:
            return None
        given = self._storages[storage]
        found = aten.detach.default(tensor if given is None else given)
        if given is not None and (given.shape, given.stride()) != (tensor.shape, tensor.stride()):
            found = aten.as_strided(found, tensor.shape, tensor.stride(), tensor.storage_offset())
        self._stands_for[found] = self._made[found] = None
        return found

    def _differentiable(self) -> bool:
        """Return the grad mode to record. The program's own `no_grad` counts, not its caller's."""
        if self._ambient or torch.is_grad_enabled() or internals.in_backward():
            return torch.is_grad_enabled()
        asked = next(reversed(self.contexts.values()), True)
        return asked and not torch.is_inference_mode_enabled()


def _python_streams() -> Any:
    state: Any = numpy.random.get_state()
    return random.getstate(), state[1][:2].tobytes(), state[2:]


def _generator_state() -> bytes:
    with private.unseen():
        return bytes_of(torch.default_generator.get_state())

"""What a trace must notice beyond the operators: where gradients stop, and what gets frozen.

These modes lie above the recorder's and speak to it only through operators, so they serve the
real call and its rehearsal over symbolic sizes alike.
"""

import random
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ostinato._numpy import numpy
from ostinato._torch import recording as private
from ostinato._torch import tracing as internals
from ostinato._torch.modes import DispatchMode
from ostinato._torch.ops import OpOverload
from ostinato.diagnostics import Source
from ostinato.export.errors import TraceError
from ostinato.ir.graph import leaves
from ostinato.ir.printer import bytes_of
from ostinato.record.sources import model_line, user_line
from ostinato.tracing import exact

aten = torch.ops.aten

_TAKES_DATA = {"tensor", "as_tensor", "new_tensor", "asarray"}
_GIVES_CONTENTS = {"numpy", "__array__"}
_GIVES_TEXT = {"__repr__", "__format__"}
_GIVES_ADDRESS = {"data_ptr", "untyped_storage", "storage", "__dlpack__", "__reduce_ex__"}
_SHOWS_LAYOUT = {"stride", "storage_offset", "as_strided", "as_strided_", "as_strided_copy"}
# Whether these copy or share depends on the layout, which matters once the memory is written.
_MAY_SHARE = {"contiguous", "is_contiguous", "reshape", "reshape_as", "flatten", "ravel"}


#: Given a function's name and arguments, it may make the call, or else give NotImplemented.
Whole = Callable[[str, Sequence[Any]], Any]


@dataclass(frozen=True)
class Manner:
    """Choices that a real call and its rehearsal must make alike."""

    is_symbolic: bool
    #: Whether a 0-dim tensor that is an index may pick a copy.
    may_copy: bool = True
    #: The lines that give sizes to `torch.tensor` as data.
    sized: frozenset[Source | None] = frozenset()


class SizeInData(BaseException):
    """Ends a rehearsal, so that the call is recorded again in this `manner`."""

    def __init__(self, manner: Manner) -> None:
        self.manner = manner


@dataclass
class Notes:
    """What the real call found out. Its rehearsal reads `answers`, and its own notes are unused."""

    frozen: dict[tuple[Source | None, str], None] = field(default_factory=dict)
    #: Storages whose layout Python saw, and those which it may or may not have copied.
    layouts_seen: set[object] = field(default_factory=set)
    maybe_shared: set[object] = field(default_factory=set)
    #: Storages from which a 0-dim tensor picked a copy, and those copies.
    picks: set[object] = field(default_factory=set)
    #: What Python was given for each read of a tensor's memory.
    answers: list[Any] = field(default_factory=list)

    def freeze(self, message: str, source: Source | None = None) -> None:
        self.frozen[source or user_line(), message] = None


class Gradients(DispatchMode):
    """Shows the recorder operators that, run again with autograd on, give eager's gradients."""

    def __init__(self, notes: Notes, given: Sequence[Tensor]) -> None:
        super().__init__()
        self.notes = notes
        #: The mode that each open `no_grad` or `enable_grad` asks for, by its id.
        self.contexts: dict[int, bool] = {}
        self._ambient = torch.is_grad_enabled()
        #: For each tensor that has been seen, another that stands for it, or None.
        self._stands_for = WeakIdKeyDictionary(dict.fromkeys(given))
        self._detached_from = WeakIdKeyDictionary()
        self._storages: dict[object, Tensor | None] = {_storage(t): t for t in given}
        self._generator = _generator_state()
        self._streams = _python_streams()

    def dispatch(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        draws = torch.Tag.nondeterministic_seeded in func.tags or func.namespace != "aten"
        with private.unseen_by_function_modes(), torch.set_grad_enabled(self._differentiable()):
            self.notice_python_draws()
            if draws:
                self.notice_seeding()
            if func is not aten.lift_fresh.default:
                args = self.operand(args)
            returned = func(*args, **{k: self.operand(v) for k, v in kwargs.items()})
            if draws:
                self._generator = _generator_state()
            for leaf in leaves(returned):
                if isinstance(leaf, Tensor):
                    self._stands_for.setdefault(leaf, None)
                    self._storages.setdefault(_storage(leaf), None)
            if func is aten.detach.default:
                self._detached_from[returned] = self._detached_from.get(args[0], args[0])
        return returned

    def operand(self, arg: Any) -> Any:
        if type(arg) is list or type(arg) is tuple:
            return type(arg)([self.operand(item) for item in arg])
        if not isinstance(arg, Tensor):
            return arg
        if arg.grad_fn is not None and arg in self._detached_from and internals.in_backward():
            return self._detached_from[arg]  # Autograd detaches what it saves, and rejoins it.
        if arg not in self._stands_for:
            self._stands_for[arg] = self._unseen_alias(arg)
        other = self._stands_for[arg]
        return arg if other is None else other

    def cut(self, tensor: Tensor) -> None:
        """From now on no gradient passes through `tensor` to its history."""
        with private.unseen_by_function_modes():
            self._stands_for[tensor] = aten.detach.default(tensor)

    def notice_seeding(self) -> None:
        if self._generator != _generator_state():
            self.notes.freeze(
                "the program seeds or sets torch's generator, which the trace will not do. "
                "Seed it outside the traced function."
            )

    def notice_python_draws(self) -> None:
        """They show at the next operator, which is most often the one that uses them."""
        before, self._streams = self._streams, _python_streams()
        if before != self._streams:
            self.notes.freeze(
                "the program draws from Python's or NumPy's generator, and the trace keeps what "
                "it drew this once. Draw with torch instead."
            )

    def _unseen_alias(self, tensor: Tensor) -> Tensor | None:
        """`nn.Parameter(x)` and its like make a tensor over known memory with no operator."""
        storage = _storage(tensor)
        if storage is None or storage not in self._storages:
            return None
        given = self._storages[storage]
        found = aten.detach.default(tensor if given is None else given)
        if given is not None and (given.shape, given.stride()) != (tensor.shape, tensor.stride()):
            found = aten.as_strided(found, tensor.shape, tensor.stride(), tensor.storage_offset())
        self._stands_for[found] = None
        return found

    def _differentiable(self) -> bool:
        """The caller's `no_grad` is no part of the program; the program's own is."""
        if self._ambient or torch.is_grad_enabled() or internals.in_backward():
            return torch.is_grad_enabled()
        asked = next(reversed(self.contexts.values()), True)
        return asked and not torch.is_inference_mode_enabled()


class Watcher(TorchFunctionMode):
    def __init__(
        self, gradients: Gradients, manner: Manner, real: Notes | None, whole: Whole | None
    ) -> None:
        """`real` is given for a rehearsal, whose tensors hold nothing."""
        super().__init__()
        self._manner, self._whole = manner, whole
        self.gradients, self.notes = gradients, gradients.notes
        self._earlier = iter(real.answers) if real else None

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if internals.in_function_forward():
            self.notes.freeze(
                "an autograd.Function is called through an `apply` that was looked up earlier, so "
                "the trace lacks its backward. Write MyFunction.apply(...) at the call."
            )
        if func is internals.SET_GRAD_MODE:
            self._note_grad_mode(*args)
        elif func is internals.ONE_HOT:
            return exact.one_hot(*args, **kwargs)
        elif name == "__getitem__" and self._manner.may_copy:
            return self._index(func, *args)
        elif name in _TAKES_DATA and len(args) == 1 + (name == "new_tensor"):
            if model_line() in self._manner.sized:
                return exact.of_numbers(func, args, kwargs)
            if exact.holds_symbols(args[-1]):
                raise SizeInData(replace(self._manner, sized=self._manner.sized | {model_line()}))
        elif name == "backward":
            raise TraceError(
                f"a trace cannot hold backward(), which sets `.grad`\n  {user_line()}\n"
                "Trace the forward pass and call backward() outside, or use ostinato.jit."
            )
        elif name in ("register_hook", "retain_grad"):
            self.notes.freeze(f"the trace will not call {name}(), so gradients pass unseen")
        elif args and isinstance(args[0], Tensor):
            if name in _GIVES_CONTENTS or name in _GIVES_TEXT or name in _GIVES_ADDRESS:
                return self._read(name, func, args, kwargs)
            if name == "__deepcopy__":
                return args[0].detach().clone()
            self._observe(name, args[0])
            if self._whole and not kwargs:
                found = self._whole(name.partition(".")[0], args)
                if found is not NotImplemented:
                    return found
        return func(*args, **kwargs)

    def _index(self, func: Any, tensor: Tensor, index: Any) -> Any:
        copy, index = exact.gathered(tensor, index)
        if copy is not tensor:
            self.notes.picks.update(map(_storage, (tensor, copy)))
        return func(copy, index)

    def _observe(self, name: str, tensor: Tensor) -> None:
        if name == "detach_":
            self.gradients.cut(tensor)
        elif name in _SHOWS_LAYOUT:
            self.notes.layouts_seen.add(_storage(tensor))
        elif name in _MAY_SHARE:
            self.notes.maybe_shared.add(_storage(tensor))

    def _read(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        """Memory that Python reads directly. Contents that it may compute with are checked."""
        if self._earlier:
            answer, contents = next(self._earlier)
        else:
            with private.unseen():
                answer = func(*args, **kwargs)
                contents = args[0].detach().clone() if name in _GIVES_CONTENTS else None
            kept = answer.copy() if numpy and isinstance(answer, numpy.ndarray) else answer
            self.notes.answers.append((kept, contents))
        if contents is not None:
            torch.equal(args[0], aten.lift_fresh_copy(contents))
        else:
            what = "turns a tensor into text" if name in _GIVES_TEXT else f"calls {name}()"
            self.notes.freeze(f"the program {what}; the trace will not repeat what comes of that")
        return answer

    def _note_grad_mode(self, enabled: bool) -> None:
        """Under the caller's `no_grad`, entering and leaving one look alike but for the frames."""
        frame, context = sys._getframe(2), None
        while frame.f_back and frame.f_code.co_filename == internals.GRAD_MODE_FILE:
            frame, context = frame.f_back, frame
        if context is not None:
            key = id(context.f_locals.get("self"))
            self.gradients.contexts.pop(key, None)
            if context.f_code.co_name in ("__init__", "__enter__"):
                self.gradients.contexts[key] = enabled


def _storage(tensor: Tensor) -> object:
    with private.unseen():
        is_plain = tensor.layout == torch.strided and not private.is_transformed(tensor)
        return private.storage_of(tensor) if is_plain and not tensor.is_nested else None


def _python_streams() -> Any:
    if not numpy:
        return random.getstate()
    state = numpy.random.get_state()
    return random.getstate(), state[1][:2].tobytes(), state[2:]


def _generator_state() -> bytes:
    with private.unseen():
        return bytes_of(torch.default_generator.get_state())

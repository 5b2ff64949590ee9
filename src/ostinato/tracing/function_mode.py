"""The function mode of a trace, which sees what the program asks of tensors.

It lies above the recorder's and speaks to it only through operators, so it serves the real call and
its symbolic run alike.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ostinato._torch import recording as private
from ostinato._torch import tracing as internals
from ostinato.diagnostics import Source
from ostinato.export.errors import TraceError
from ostinato.ir.graph import leaves
from ostinato.record.functions import name_of
from ostinato.record.scalars.constructors import one_hot
from ostinato.record.sources import Owner, model_line, owner_of, user_line
from ostinato.tracing import exact
from ostinato.tracing.composite_ops import CompositeOps
from ostinato.tracing.gradients import Gradients
from ostinato.tracing.notes import Notes, storage_key
from ostinato.tracing.quantised import QuantisedLayers
from ostinato.tracing.subject import Dynamic

aten = torch.ops.aten

_TAKES_DATA = {"tensor", "as_tensor", "new_tensor", "asarray"}
_GIVES_CONTENTS = {"numpy", "__array__"}
_GIVES_TEXT = {"__repr__", "__format__"}
_GIVES_ADDRESS = {"data_ptr", "untyped_storage", "storage", "__dlpack__", "__reduce_ex__"}
_CALLS_PYTHON = {"apply_", "map_", "map2_"}
_SHOWS_LAYOUT = {"stride", "storage_offset", "as_strided", "as_strided_", "as_strided_copy"}
# Whether these copy or share depends on the layout, which matters once the memory is written.
_MAY_SHARE = {"contiguous", "is_contiguous", "reshape", "reshape_as", "flatten", "ravel"}
#: By a property or method of tensors, the question that it answers.
_ASKS = {
    "requires_grad.__get__": "requires_grad",
    "is_leaf.__get__": "is_leaf",
    "grad_fn.__get__": "is_leaf",
    **{name: name for name in ("is_inference", "is_conj", "storage_offset")},
}
#: What these tell of a tensor that outlives the call, no condition covers.
_UNCHECKED = {f"{name}.__get__" for name in ("grad", "_grad", "_base", "retains_grad")}
_UNCHECKED |= {"_is_view", "is_shared", "is_pinned"}


@dataclass(frozen=True)
class TraceOptions:
    """Choices that a real call and its symbolic run must make alike."""

    dynamic: Dynamic
    #: Whether a 0-dim tensor that is an index may pick a copy.
    may_copy: bool = True
    #: The lines that give sizes to `torch.tensor` as data.
    sized: frozenset[Source | None] = frozenset()
    #: Pairs of arguments, by index, that are one tensor and that the program tells apart.
    tied: tuple[tuple[int, int], ...] = ()

    def tie(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        found = list(tensors)
        for first, second in sorted(self.tied):
            found[second] = found[first]
        return tuple(found)


class SizeInData(BaseException):
    """Ends a symbolic run that gave a size to `torch.tensor`. Record again with `options`."""

    def __init__(self, options: TraceOptions) -> None:
        self.options = options


class Watcher(TorchFunctionMode):
    """Notes the questions and frozen values of each torch function, and replaces a few."""

    def __init__(
        self,
        gradients: Gradients,
        options: TraceOptions,
        real: Notes | None,
        composite_ops: CompositeOps | None,
        quantised: QuantisedLayers,
    ) -> None:
        """`real` is given for a symbolic run, whose tensors hold nothing."""
        super().__init__()
        self._options, self._composite_ops, self._quantised = options, composite_ops, quantised
        self.gradients, self.notes = gradients, gradients.notes
        self._earlier = iter(real.answers) if real else None

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if internals.in_function_forward():
            self.notes.freeze(
                "an autograd.Function is called through an `apply` that was looked up earlier, so "
                "the trace lacks its backward. Write MyFunction.apply(...) at the call."
            )
        if not self._earlier:
            self._note_questions(func, name, args, kwargs)
        if func is internals.SET_GRAD_MODE:
            self._note_grad_mode(*args)
        elif func is internals.ONE_HOT:
            return one_hot(*args, **kwargs)
        elif name == "__getitem__" and self._options.may_copy:
            return self._index(func, *args)
        elif name in _TAKES_DATA and len(args) == 1 + (name == "new_tensor"):
            if model_line() in self._options.sized:
                return exact.of_numbers(func, args, kwargs)
            if exact.holds_symbols(args[-1]):
                raise SizeInData(replace(self._options, sized=self._options.sized | {model_line()}))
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
            if (found := self._quantised.call(func, args, kwargs)) is not NotImplemented:
                return found
            if self._composite_ops and not kwargs:
                found = self._composite_ops.call(name.partition(".")[0], args)
                if found is not NotImplemented:
                    return found
        return func(*args, **kwargs)

    def _note_questions(self, func: Any, name: str, args: Any, kwargs: Any) -> None:
        notes = self.notes
        if internals.takes_default_device(func) and kwargs.get("device") is None:
            notes.ask("default_device", in_python=False)
        if name in _TAKES_DATA and name != "new_tensor" and kwargs.get("dtype") is None:
            if any(type(leaf) in (float, complex) for leaf in leaves(args)):
                notes.ask("default_dtype", in_python=False)
        elif func is torch.autograd.grad:
            self._note_gradient(args[1] if len(args) > 1 else kwargs["inputs"])
        elif args and isinstance(tensor := args[0], Tensor):
            name = name_of(func)
            if name in ("requires_grad_", "requires_grad.__set__"):
                self._note_mark(tensor, (*args, *kwargs.values(), True)[1])
            elif name in _ASKS and _is_asked_by(Owner.TORCH):
                notes.ask(_ASKS[name], tensor)
            elif name in ("stride", "is_contiguous") and _is_asked_by(Owner.LIBRARY):
                notes.ask("layout", tensor)
            elif name == "detach_":
                self._note_mark(tensor, False)
            elif name in _CALLS_PYTHON:
                notes.freeze(f"the program calls {name}(), whose work the trace will not repeat")
            elif name.endswith(("grad.__set__", "grad.__delete__")) or (
                name == "data.__set__" and args[1] is not tensor
            ):
                self._note_unchecked(tensor, f"sets `{name.partition('.')[0]}` of")
            elif name in _UNCHECKED and _is_asked_by(Owner.LIBRARY):
                self._note_unchecked(tensor, f"reads `{name.partition('.')[0]}` of")

    def _note_unchecked(self, tensor: Tensor, what: str) -> None:
        if not self.gradients.has_made(tensor):
            self.notes.freeze(
                f"the program {what} a tensor that it did not make, which the trace will not do"
            )

    def _note_gradient(self, targets: Any) -> None:
        """Note the targets of `autograd.grad`. Its recording follows only paths in the program."""
        for target in leaves(list(targets.values()) if isinstance(targets, dict) else targets):
            if isinstance(target, Tensor):
                self.notes.ask("feeds", target)
                self.notes.ask("hooked", target)
            else:
                self.notes.freeze("the trace cannot tell which inputs lead to a GradientEdge")

    def _note_mark(self, tensor: Tensor, wanted: bool) -> None:
        if private.is_transformed(tensor) or self.gradients.has_made(tensor):
            return
        if wanted and id(tensor) in self.gradients.unused:
            self.notes.marked.add(id(tensor))
        elif wanted == tensor.requires_grad:
            self.notes.ask("requires_grad", tensor)
        else:
            self._note_unchecked(tensor, "changes `requires_grad` of")

    def _index(self, func: Any, tensor: Tensor, index: Any) -> Any:
        copy, index = exact.gathered(tensor, index)
        if copy is not tensor:
            self.notes.picks.update(map(storage_key, (tensor, copy)))
        return func(copy, index)

    def _observe(self, name: str, tensor: Tensor) -> None:
        if name == "detach_":
            self.gradients.cut(tensor)
        elif name in _SHOWS_LAYOUT:
            self.notes.layouts_seen.add(storage_key(tensor))
        elif name in _MAY_SHARE:
            self.notes.maybe_shared.add(storage_key(tensor))
            if name == "contiguous":
                self.notes.made_contiguous.add(storage_key(tensor))

    def _read(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        """Let Python read a tensor's memory. Contents that it may compute with get a check."""
        if self._earlier:
            answer, contents = next(self._earlier)
        else:
            with private.unseen():
                answer = func(*args, **kwargs)
                contents = args[0].detach().clone() if name in _GIVES_CONTENTS else None
            kept = answer.copy() if isinstance(answer, numpy.ndarray) else answer
            self.notes.answers.append((kept, contents))
        if contents is not None:
            torch.equal(args[0], aten.lift_fresh_copy(contents))
        else:
            what = "turns a tensor into text" if name in _GIVES_TEXT else f"calls {name}()"
            self.notes.freeze(f"the program {what}; the trace will not repeat what comes of that")
        return answer

    def _note_grad_mode(self, enabled: bool) -> None:
        """Note an entry into a grad mode or an exit, which under `no_grad` only the frames show."""
        frame, context = sys._getframe(2), None
        while frame.f_back and frame.f_code.co_filename == internals.GRAD_MODE_FILE:
            frame, context = frame.f_back, frame
        if context is not None:
            key = id(context.f_locals.get("self"))
            self.gradients.contexts.pop(key, None)
            if context.f_code.co_name in ("__init__", "__enter__"):
                self.gradients.contexts[key] = enabled
                if enabled:
                    self.gradients.may_track = True
                    self.notes.ask("grad")


def _is_asked_by(least: Owner) -> bool:
    """Return whether the code that called the function mode is of this owner or further out."""
    frame = sys._getframe(3)
    while frame.f_back and frame.f_code.co_name in ("__torch_function__", "handle_torch_function"):
        frame = frame.f_back
    return owner_of(frame.f_code.co_filename) >= least

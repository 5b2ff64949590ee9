"""The profile hook: which Python code the call runs, and which C functions that code calls."""

import abc
import collections
import inspect
import logging
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType, MethodType
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from ostinato._torch import ambient, elsewhere
from ostinato._torch import recording as private
from ostinato.diagnostics import Source, Unsupported
from ostinato.ir.generator import get_state, set_state
from ostinato.record.engine import Backward
from ostinato.record.memory import Memory
from ostinato.record.scalars import numbers
from ostinato.record.scalars.stand_ins import replace_variables
from ostinato.record.shadows import Shadows
from ostinato.record.sources import Owner, is_users, owner_of, user_line
from ostinato.record.state import calls
from ostinato.record.state.experience import Experience
from ostinato.record.state.kinds import Kind
from ostinato.record.state.names import Names
from ostinato.record.state.obstacles import advances
from ostinato.record.state.walk import Walk

_MOVE_IT = "Move that call outside the function, or return what it needs and make it afterwards."

# These hand their arguments to C code that insists on real numbers.
_NEEDS_REAL_NUMBERS = ("json", "pickle", "numpy", "decimal", "fractions", "statistics", "yaml")
_ADDS_HOOK = {"register_hook", "register_prehook", "retain_grad", "_register_hook_dict"}
_GET_LOGGER, _IS_ENABLED = logging.getLogger.__code__, logging.Logger.isEnabledFor.__code__
_UNCOUNTED = 1 << 40

Handler = Callable[[FrameType, str, Any], None]


class Frames:
    def __init__(
        self, memory: Memory, experience: Experience, shadows: Shadows, walk: Walk | None
    ) -> None:
        given = walk.all if walk else []
        self.memory, self.tape = memory, memory.tape
        self.experience, self.shadows = experience, shadows
        #: The ids of the tensors that the call was given, by the node of autograd that made them.
        self.histories = {
            s.thing.grad_fn: id(s.thing) for s in given if s.tensor and s.tensor.grad_fn
        }
        self._functions = (
            {id(s.thing.__code__) for s in given if s.kind is Kind.FUNCTION} if walk else None
        )
        self._generators = walk.generators if walk else {}
        #: Each run of the autograd engine.
        self.backwards: list[Backward] = []
        #: How many items were appended to each deque, by id: a full one does not show it.
        self.appended: collections.Counter[int] = collections.Counter()
        #: Where a hook was put on a tensor or on a node of autograd.
        self.hooked: Source | None = None
        #: Getters of ambient state that the code consulted.
        self.asked: dict[Callable[[], Any], None] = {}
        #: Functions of torch that mean something of their own; each is told of its call and return.
        self.handlers: dict[CodeType, Handler] = {
            private.RUN_BACKWARD: self._backward,
            inspect.unwrap(torch.manual_seed).__code__: self._seed,
            RemovableHandle.__init__.__code__: self._new_handle,
            abc.ABCMeta.__instancecheck__.__code__: self._abstract_class,
            abc.ABCMeta.__subclasscheck__.__code__: self._abstract_class,
            torch.get_rng_state.__code__: self._get_generator,
            torch.set_rng_state.__code__: self._set_generator,
        }
        self._watched: dict[int, tuple[bool, Handler | None, CodeType]] = {}
        self._heard = False
        self._paused: list[Any] = []
        #: A call that only consults and fills a registry, so that its answer is all that matters.
        self._passed_over: FrameType | None = None

    def start(self) -> None:
        """Raises `Unsupported` where no hook can be set."""
        earlier = sys.getprofile()
        if earlier is not None and not (callable(earlier) or hasattr(earlier, "enable")):
            raise Unsupported("a profiler that cannot be paused is running")
        self._paused = [earlier]
        sys.setprofile(self._listen)
        sys.getprofile()
        if not self._heard:
            raise Unsupported("it is called from inside a debugger or another tracing hook")
        sys.setprofile(self._hook)

    def stop(self) -> None:
        if self._paused:
            was_watching, earlier = sys.getprofile() == self._hook, self._paused.pop()
            sys.setprofile(earlier if callable(earlier) else None)
            if earlier is not None and not callable(earlier):
                earlier.enable()
            if not was_watching:
                self.tape.refuse("a profiler or an interrupt stopped the recorder from watching it")
        self.shadows.clear()

    def _listen(self, frame: FrameType, event: str, arg: Any) -> None:
        self._heard = True

    def _hook(self, frame: FrameType, event: str, arg: Any) -> None:
        tape = self.tape
        if tape.busy or event == "c_return":
            return
        if self._passed_over:
            if frame is self._passed_over and event == "return":
                self._passed_over = None
                if arg is not None:
                    self._take_answer(frame, arg)
            return
        code = frame.f_code
        if id(code) not in self._watched:  # Hashing code is slow.
            handler = self.handlers.get(code)
            self._watched[id(code)] = bool(handler) or is_watched(code), handler, code
        if event == "call" and (code is _GET_LOGGER or code is _IS_ENABLED):
            self.experience.codes.setdefault(code, Names())
            self._passed_over = frame
        elif self._watched[id(code)][0]:
            with tape.working():
                self._event(frame, event, arg)
        elif event == "call" and code.co_name == "_find_and_load":
            self._passed_over = frame
        elif event == "return":
            self._resume(frame.f_back)

    def _take_answer(self, frame: FrameType, answer: Any) -> None:
        given = frame.f_locals
        if frame.f_code is _GET_LOGGER:
            self.experience.finds(answer)
        elif frame.f_code is _IS_ENABLED:
            self.asked[MethodType(given["self"].isEnabledFor, given["level"])] = None
        else:
            self.experience.imports_by_name(given["name"])

    def _event(self, frame: FrameType, event: str, arg: Any) -> None:
        self.tape.tries_integers = False
        if event == "c_call" and self.tape.stand_ins:
            self.tape.takes_loose_sizes = private.takes_loose_sizes(arg.__name__)
            self.tape.tries_integers = _tries_integers(arg)
        elif event == "call" and self.tape.stand_ins:
            module = str(frame.f_globals.get("__name__"))
            if module.partition(".")[0] in _NEEDS_REAL_NUMBERS or module == "torch.serialization":
                replace_variables(frame, numbers.pin, set())
        handler = self._watched[id(frame.f_code)][1]
        if not self.tape.open:
            self.shadows.clear()
        elif event == "c_call":
            if not handler:
                self._c_call(arg)
        elif event in ("call", "return"):
            if frame in self._generators:
                raise advances(self._generators[frame])
            if event == "call":
                elsewhere.refuse_frame(frame.f_code)
                self._require_reached(frame)
                self.shadows.show(self.experience.enter(frame), frame.f_globals)
            else:
                self._resume(frame.f_back)
            if handler:
                with private.unseen_by_function_modes():
                    handler(frame, event, arg)

    def _require_reached(self, frame: FrameType) -> None:
        """A function that only C holds, as a node of autograd holds a hook, has no guards."""
        code, experience = frame.f_code, self.experience
        if self._functions is None or id(code) in self._functions or experience.news:
            return
        self._functions.add(id(code))
        is_hook = frame.f_back is not None and frame.f_back.f_code is private.RUN_BACKWARD
        owner, is_closure = owner_of(code.co_filename), {*code.co_freevars} - {"__class__"}
        is_suspect = (is_hook and owner > Owner.TORCH) or (is_closure and owner is Owner.USER)
        if not is_suspect or code not in experience.codes or experience.has_defined(code):
            return
        if is_hook:
            raise Unsupported(
                "its backward pass runs a hook that was put on a node of autograd",
                advice="Use the tensor's register_post_accumulate_grad_hook instead.",
            )
        raise Unsupported(f"C code calls {code.co_qualname}, whose variables cannot be guarded")

    def _resume(self, frame: FrameType | None) -> None:
        if frame and self.tape.open:
            self.shadows.show(self.experience.codes.get(frame.f_code), frame.f_globals)

    def _c_call(self, function: Any) -> None:
        name = function.__name__
        if calls.home_of(function) == "torch":
            elsewhere.refuse_call(function)
        if not calls.is_harmless(function):
            reason = f"it calls {calls.describe(function)}(), which a replay would not"
            raise Unsupported(reason, advice=_MOVE_IT)
        if name == "run_backward":
            raise Unsupported("it calls the autograd engine directly")
        if isinstance(function.__self__, collections.deque):
            self.appended[id(function.__self__)] += 1 if name == "append" else _UNCOUNTED
        elif name in _ADDS_HOOK:
            self.hooked = self.hooked or user_line() or Source("<unknown>", 0)
        elif name == "tolist" and isinstance(function.__self__, torch.Tensor):
            if not private.function_mode_is_on():
                raise Unsupported("it calls tolist() where the recorder cannot see it")
        elif name == "get_ident":
            self.asked[threading.get_ident] = None
        elif calls.is_torch_function(function):
            known = [probes for part, probes in ambient.ASKED.items() if part in name]
            if not known and name.lstrip("_").startswith("set_"):
                raise Unsupported(f"it changes a setting through torch's {name}()", advice=_MOVE_IT)
            self.asked |= dict.fromkeys(probe for probes in known for probe in probes)

    def _backward(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "call":
            self.backwards.append(Backward.starting_in(frame, self.histories))

    def _seed(self, frame: FrameType, event: str, arg: Any) -> None:
        raise Unsupported("it seeds torch's generators, which a replay would not", advice=_MOVE_IT)

    def _abstract_class(self, frame: FrameType, event: str, arg: Any) -> None:
        """`register` can change the answer. Imports call it too, so only the user's are guarded."""
        if is_users(sys.modules.get(frame.f_locals["cls"].__module__)):
            self.asked[abc.get_cache_token] = None

    def _new_handle(self, frame: FrameType, event: str, arg: Any) -> None:
        """Its id only has to be new. If a hook outlives the call, no two recordings agree."""
        if event == "return":
            handle = frame.f_locals["self"]
            handle.id = numbers.real(handle.id)

    def _get_generator(self, frame: FrameType, event: str, state: Any) -> None:
        if event == "return" and state is not None:
            self.tape.call(get_state, (), [self.memory.result(state, ())])

    def _set_generator(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "call":
            self.tape.call(set_state, [self.memory.value_of(frame.f_locals["new_state"])], ())


def is_watched(code: CodeType) -> bool:
    file = code.co_filename
    owner = owner_of(file)
    if owner is Owner.TORCH:
        return not (private.is_plumbing(file) or code.co_qualname.startswith("Sym"))
    if owner is Owner.PYTHON:
        is_callback = "weakref" in file and code.co_name in ("remove", "_remove")
        return not is_callback and not file.startswith("<frozen importlib")
    return owner is not Owner.OSTINATO


def _tries_integers(function: Any) -> bool:
    is_torchs = (
        function.__name__ in ("randint", "narrow", "select") and calls.home_of(function) == "torch"
    )
    return is_torchs and private.function_mode_is_on()

"""Watches the Python of a call for `jit`: which code runs, and what that code calls."""

import abc
import inspect
import logging
import sys
import typing
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import CodeType, FrameType, MethodType
from typing import Any

import numpy
import torch
from torch.utils.hooks import RemovableHandle

from ostinato._torch import allowed, stacks
from ostinato._torch import recording as private
from ostinato.diagnostics import Unsupported
from ostinato.interrupts import is_in_a_handler
from ostinato.ir import prims
from ostinato.ir.generator import get_state, set_state
from ostinato.record import threads
from ostinato.record.aliases import Memory
from ostinato.record.autograd_run import Backward
from ostinato.record.builtin_patches import BuiltinPatches
from ostinato.record.bytecode.names import Names
from ostinato.record.bytecode.sites import Action, Site, sites_in
from ostinato.record.bytecode.stack import Slots, waiting_in
from ostinato.record.c_calls import CCalls
from ostinato.record.heap import Collections
from ostinato.record.hooks import PythonHooks, is_import
from ostinato.record.operands import Operands, make_real
from ostinato.record.scalars import numbers, proxies
from ostinato.record.scalars.branches import Branches, returns_in
from ostinato.record.seed_sources import SeedSources
from ostinato.record.seeding import Seeding, is_seed
from ostinato.record.sources import Owner, owner_of
from ostinato.record.state import obstacles
from ostinato.record.state.calls import home_of
from ostinato.record.state.kinds import Kind
from ostinato.record.state.walk import Walk

#: Calls, returns and sites in one call. Watching this many takes some ten seconds.
MAX_EVENTS = 5_000_000

_GET_LOGGER, _IS_ENABLED = logging.getLogger.__code__, logging.Logger.isEnabledFor.__code__
_USE_REGISTRIES = frozenset(
    map(id, (_GET_LOGGER, _IS_ENABLED, private.REGISTER_OPERATOR, private.LOAD_BATCHING_RULES))
)
_BLOCK: Any = type(private.unseen())
_OPTIONAL: Any = type(typing.Optional)
#: By id, the code that is no part of the call when this other code calls it.
_PASSED_OVER_IN = {
    # Torch calls these to take a function mode off while it runs, which it would not do in eager.
    id(function.__code__): private.HANDS_TO_A_MODE
    for function in (private.unseen, _BLOCK.__enter__, _BLOCK.__exit__)
} | {
    # This only makes an annotation, but reads caches that change when the profiler first starts.
    id(_OPTIONAL.__getitem__.__code__): torch.profiler.record_function.__init__.__code__
}
_TRY_INTEGERS = ("randint", "narrow", "select")
_SEED = inspect.unwrap(torch.manual_seed).__code__
_IS_INSTANCE = abc.ABCMeta.__instancecheck__.__code__
_IS_SUBCLASS = abc.ABCMeta.__subclasscheck__.__code__
# Torch's own code is most of what runs, so its sites are visited only where it names one of these.
_REFLECTION = frozenset(
    ("__getattribute__", "__setattr__", "__delattr__", "attrgetter", "methodcaller", "pickle")
)

Handler = Callable[[FrameType, str, Any], None]


@dataclass(slots=True)
class _Code:
    """What the hook knows of one code object, which it holds so that the id stays taken."""

    code: CodeType
    is_watched: bool
    #: Whether its calls may only keep a registry or a stack of modes, so that no more than the
    #: answer matters.
    is_passed_over: bool
    handler: Handler | None
    has_sites: bool
    #: These are set once a call of it has begun.
    sites: Mapping[int, Site] | None = None
    names: Names | None = None
    may_only_compute: bool = False


class Frames(PythonHooks):
    """Runs one call under a profile hook, and stops at its sites to see their operands."""

    def __init__(
        self, memory: Memory, patches: BuiltinPatches, walk: Walk | None, collections: Collections
    ) -> None:
        super().__init__(collections, memory.tape.working, memory.tape.refuse)
        given = walk.all if walk else []
        self.memory, self.tape = memory, memory.tape
        self.code_profile, self.builtin_patches = patches.code_profile, patches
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
        self.c_calls = CCalls(self.code_profile, walk)
        self.seeding = Seeding(memory, self.code_profile, walk)
        #: The recorder's modes, which come off with the hook once the call is refused.
        self.modes: tuple[stacks.Leavable, ...] = ()
        #: The calls, returns and sites seen so far: a measure of the call's work in Python.
        self.events = 0
        #: Functions of torch that mean something of their own; each is told of its call and return.
        self.handlers: dict[CodeType, Handler] = {
            private.RUN_BACKWARD: self._backward,
            _SEED: self._seed,
            RemovableHandle.__init__.__code__: self._new_handle,
            _IS_INSTANCE: self._abstract_class,
            _IS_SUBCLASS: self._abstract_class,
            torch.get_rng_state.__code__: self._get_generator,
            torch.set_rng_state.__code__: self._set_generator,
            torch.inference_mode.__enter__.__code__: self._inference_mode,
        }
        follows_seeds = patches.follows_numbers and self.code_profile.seeds
        sources = SeedSources(self.tape, walk) if walk and follows_seeds else None
        self._operands = Operands(self.c_calls, patches.identities, self.seeding, sources)
        self._branches = Branches(self.tape)
        self._codes: dict[int, _Code] = {}
        self._inference_blocks: weakref.WeakSet[torch.inference_mode] = weakref.WeakSet()
        #: Is called once a refused call goes on with no hook, which another may then set.
        self.when_left: Callable[[], None] = lambda: None
        #: Whether a watched frame may have left its patches in the globals of one further out.
        self._lacks_patches = False
        self._keeps_modes: bool | None = None
        self._dead_proxies = 0
        #: A call that a subclass hides from the hooks.
        self._skipped: FrameType | None = None

    def waiting_operands(self, frame: FrameType) -> Slots | None:
        """Return the values on the stack of a running frame that later instructions will use."""
        return waiting_in(frame) if self._tracer.is_intact(frame) else None

    def _clean_up(self) -> None:
        self.builtin_patches.clear()

    def _hook(self, frame: FrameType, event: str, arg: Any) -> None:
        tape = self.tape
        if event == "c_return" or tape.busy:
            return
        if not tape.open:
            self._leave()
            return
        if self._passed_over:
            if frame is self._passed_over and event == "return":
                self._passed_over = None
                if arg is not None:
                    self._take_answer(frame, arg)
            return
        code = frame.f_code
        known = self._codes.get(id(code)) or self._meet(code)  # Hashing code is slow.
        if known.is_passed_over and event == "call" and self._passes_over(frame):
            return
        if not known.is_watched:
            if self._lacks_patches and event == "return":
                self._resume(frame.f_back)
            return
        tape.busy = True  # This is `tape.working()`, spelt out for speed.
        try:
            self._count()
            tape.tries_integers = False
            if event == "c_call":
                if tape.proxies:
                    tape.takes_loose_sizes = private.takes_loose_sizes(arg.__name__)
                    tape.tries_integers = arg.__name__ in _TRY_INTEGERS and _tries_integers(arg)
                if not known.handler:
                    self.c_calls.judge(frame, arg)
            elif event != "c_exception":
                self._call_or_return(frame, event, arg, known)
        except BaseException as error:
            if not tape.absorbs(error):
                raise
        finally:
            tape.busy = False
        if not tape.open:
            self._leave()

    def _passes_over(self, frame: FrameType) -> bool:
        """Ignore events until a starting frame returns, if its work is no part of the call."""
        code = frame.f_code
        if id(code) in _USE_REGISTRIES:
            self.code_profile.codes.setdefault(code, Names())
        elif caller := _PASSED_OVER_IN.get(id(code)):
            if not frame.f_back or frame.f_back.f_code is not caller:
                return False
        self._passed_over = frame
        return True

    def _leave(self) -> None:
        """Let a refused call run at full speed. Sites stay watched while proxies may be about."""
        self.builtin_patches.clear()
        while self._inference_blocks:
            stacks.allow_leaving(self._inference_blocks.pop())
        # A handler can interrupt torch between its test for a mode and its use of that mode.
        if self._keeps_modes is None:
            self._keeps_modes = is_in_a_handler()
        if self._keeps_modes or not (self.tape.is_symbolic or stacks.leave(*self.modes)):
            return
        has_proxies = self._has_living_proxies()
        if has_proxies and sys.version_info >= (3, 12) and sys.gettrace():
            return  # Beside a debugger or a coverage tool, to unset the hook would end the sites.
        sys.setprofile(None)
        if not has_proxies:
            self._tracer.stop()
            self.when_left()

    def _has_living_proxies(self) -> bool:
        made = self.tape.proxies
        while self._dead_proxies < len(made) and made[self._dead_proxies]() is None:
            self._dead_proxies += 1
        return self._dead_proxies < len(made)

    def _meet(self, code: CodeType) -> _Code:
        handler = self.handlers.get(code)
        is_torchs = owner_of(code.co_filename) is Owner.TORCH
        has_sites = not handler and not (is_torchs and _REFLECTION.isdisjoint(code.co_names))
        is_passed_over = id(code) in _USE_REGISTRIES | _PASSED_OVER_IN.keys() or is_import(code)
        known = _Code(code, bool(handler) or is_watched(code), is_passed_over, handler, has_sites)
        self._codes[id(code)] = known
        return known

    def _take_answer(self, frame: FrameType, answer: Any) -> None:
        given = frame.f_locals
        if frame.f_code is _GET_LOGGER:
            self.code_profile.finds(answer)
        elif frame.f_code is _IS_ENABLED:
            self.c_calls.asked[MethodType(given["self"].isEnabledFor, given["level"])] = None
        elif frame.f_code is _SEED:
            self._resume(frame.f_back)
        elif is_import(frame.f_code):
            self.code_profile.imports_by_name(given["name"])

    def _count(self) -> None:
        self.events += 1
        if not self.events % 256:
            threads.require_paused()
            tape = self.tape
            if self.events > min(MAX_EVENTS + 100 * tape.operators, tape.meter.max_events):
                tape.is_too_long = True
                raise Unsupported(
                    "it runs too much Python for the recorder to watch",
                    advice="Wrap only the part that works on tensors.",
                )

    def _call_or_return(self, frame: FrameType, event: str, arg: Any, known: _Code) -> None:
        if event == "call":
            self._begin(frame, known)
        else:
            self._resume(frame.f_back)
            if frame is self._branches.frame:
                self._branches.abandon()
        if frame in self._generators:
            raise obstacles.advances(self._generators[frame])
        if known.handler:
            with private.unseen_by_function_modes():
                known.handler(frame, event, arg)

    def _begin(self, frame: FrameType, known: _Code) -> None:
        if known.has_sites:
            if known.sites is None:
                returns = returns_in(known.code)
                known.sites = {**sites_in(known.code), **returns}
                known.may_only_compute = bool(returns)
            self._tracer.watch(frame, known.sites)
        if known.names is None:
            allowed.refuse_frame(known.code)
            self._require_reached(frame)
        known.names = self.code_profile.enter(frame)
        self.builtin_patches.show(known.names, frame.f_globals)
        if known.may_only_compute and self.tape.proxies:
            self._branches.begin(frame)

    def _site(self, frame: FrameType, site: Site) -> None:
        tape = self.tape
        if tape.busy or self._passed_over or self._skipped:
            return
        tape.busy = True  # This is `tape.working()`, spelt out for speed.
        try:
            if tape.open:
                self._count()
                self._operands.visit(frame, site)
                if self._branches.frame and site.action is Action.RETURN:
                    self._branches.returns(frame, site)
        except BaseException as error:
            if not tape.absorbs(error):
                raise
        finally:
            tape.busy = False
        if tape.proxies and not tape.open:
            with tape.working():
                make_real(frame, site)
        if not tape.open:  # The instruction may be one that fails under the modes.
            self._leave()

    def _raised(self, error: BaseException) -> None:
        """Note an attribute that a tensor lacks. Only those that code has missed are guarded."""
        if type(error) is AttributeError and issubclass(type(error.obj), torch.Tensor):
            if self.tape.open and not self.tape.busy and error.name:
                with self.tape.working():
                    self.code_profile.looks_up(error.obj, error.name)

    def _require_reached(self, frame: FrameType) -> None:
        """Refuse a function that only C holds, such as a node's hook, since it has no guards."""
        code, code_profile = frame.f_code, self.code_profile
        if self._functions is None or id(code) in self._functions or code_profile.news:
            return
        self._functions.add(id(code))
        is_hook = frame.f_back is not None and frame.f_back.f_code is private.RUN_BACKWARD
        owner, is_closure = owner_of(code.co_filename), {*code.co_freevars} - {"__class__"}
        is_suspect = (is_hook and owner > Owner.TORCH) or (is_closure and owner is Owner.USER)
        if not is_suspect or code not in code_profile.codes or code_profile.has_defined(code):
            return
        if is_hook:
            raise Unsupported(
                "its backward pass runs a hook that was put on a node of autograd",
                advice="Use the tensor's register_post_accumulate_grad_hook instead.",
            )
        raise Unsupported(f"C code calls {code.co_qualname}, whose variables cannot be guarded")

    def _resume(self, frame: FrameType | None) -> None:
        if frame and self.tape.open:
            known = self._codes.get(id(frame.f_code))
            names = known.names if known else None
            self.builtin_patches.show(names, frame.f_globals)
            self._lacks_patches = names is None

    def _backward(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "call":
            self.backwards.append(Backward.starting_in(frame, self.histories))

    def _inference_mode(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "return":
            self._inference_blocks.add(frame.f_locals["self"])

    def _seed(self, frame: FrameType, event: str, arg: Any) -> None:
        """Record `torch.manual_seed`, and pass over what it does for each kind of device."""
        seed = frame.f_locals["seed"]
        if isinstance(seed, numpy.integer):
            seed = numbers.to_int(int, prims.trunc, seed) if numbers.is_number(seed) else int(seed)
        if not is_seed(seed):
            reason = "it seeds torch's generators with something other than an integer"
            raise Unsupported(reason, advice="Pass int(seed).")
        self.seeding.seed_all(seed)
        proxies.replace_variables(frame, numbers.real, set())
        self._passed_over = frame

    def _abstract_class(self, frame: FrameType, event: str, arg: Any) -> None:
        """Note a test against an abstract class. Nested tests are skipped: a cache hides them."""
        is_inner = frame.f_back and frame.f_back.f_code in (_IS_INSTANCE, _IS_SUBCLASS)
        if event == "call" and not is_inner and not self.tape.is_symbolic:
            given = frame.f_locals
            is_instance = frame.f_code is _IS_INSTANCE
            kind = type(numbers.real(given["instance"])) if is_instance else given["subclass"]
            if issubclass(type(kind), type):
                self.code_profile.abstract.setdefault(given["cls"], weakref.WeakSet()).add(kind)

    def _new_handle(self, frame: FrameType, event: str, arg: Any) -> None:
        """Give a hook's handle a real id, which only has to be new.

        If the hook outlives the call, no two recordings agree.
        """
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
    """Return whether `code` counts as a part of the call, rather than as plumbing or our own."""
    file = code.co_filename
    owner = owner_of(file)
    if owner is Owner.TORCH:
        is_plumbing = private.is_plumbing(file) and not private.starts_dynamo(code)
        return not (is_plumbing or code.co_qualname.startswith("Sym"))
    if owner is Owner.PYTHON:
        is_callback = "weakref" in file and code.co_name in ("remove", "_remove")
        return not is_callback and not file.startswith("<frozen importlib")
    return owner is not Owner.OSTINATO


def _tries_integers(function: Any) -> bool:
    return home_of(function) == "torch" and private.function_mode_is_on()

"""Records a call for `jit`, with guards on the Python state that it reads and its effects."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import torch

from ostinato._torch.autograd import applications_visible
from ostinato._torch.profiling import decorators_unchanged
from ostinato.diagnostics import Unsupported
from ostinato.patches import Assigned
from ostinato.record import threads
from ostinato.record.backward.applications import Applications
from ostinato.record.build_recording import Observations, RecordingBuilder
from ostinato.record.builtin_patches import BuiltinPatches
from ostinato.record.frames import Frames
from ostinato.record.functions import fused_paths_allowed
from ostinato.record.heap import Collections
from ostinato.record.recorder import Recorder
from ostinato.record.recording import Outcome, Recording
from ostinato.record.scalars import proxies
from ostinato.record.sparse import SparseMemory
from ostinato.record.state.code_profile import CodeProfile
from ostinato.record.state.guards import Emitted
from ostinato.record.state.kept_walk import KeptWalk
from ostinato.record.state.settings import Settings
from ostinato.record.state.tracked import TrackedObject
from ostinato.record.state.walk import Walk
from ostinato.record.state.warned import Warned

_OURS = re.compile(r"\b(Int|Float)\b(?! *Tensor)|(?i:type|not|got)\W+(int|float)\b")
_MAY_BE_OURS = (
    "ostinato was recording this call with proxies for numbers that change, which some C code "
    "rejects. Later calls will be given real numbers."
)


class GuardedRecorder(Recorder):
    """A recorder that walks Python's state, installs proxies and watches the call's code.

    Whatever goes wrong here, the function runs exactly once and its own result or error wins.
    """

    frames_type = Frames

    def __init__(self, code_profile: CodeProfile) -> None:
        super().__init__()
        self.code_profile = code_profile
        self.functions.recurrent.changes = code_profile.changes
        self.tape.is_running = False
        self.memory.sparse = SparseMemory(self.tape, self.memory.inputs)
        self.functions.counters_read = set()
        self.walk: Walk | None = None
        #: The last call's walk, until this one has tried it.
        self.kept: KeptWalk | None = None
        self.ran_to_its_end = False
        #: The slot in which the recording's guards hold each object.
        self.slots: dict[TrackedObject, int] = {}
        #: Is called inside a refused call, once its hooks have come off.
        self.when_left: Callable[[], None] = lambda: None
        self._collections = Collections(self.tape.working)
        self._is_retired = False
        #: The guards on the state that came with a kept walk, and those that a new walk has led to.
        self._earlier: Emitted | None = None
        self._emitted: Emitted | None = None

    def run(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        wanted: Callable[[Recording], bool],
    ) -> Outcome:
        """Call `fn` and record it. The backward is derived only if the recording is `wanted`."""
        tape, code_profile = self.tape, self.code_profile
        result, recording, accepted = None, None, False
        tape.when_stopped.append(self._step_aside)
        try:
            with tape.working():
                self._prepare(fn, args, dict(kwargs))
            if self.walk:
                args, kwargs = self.walk.args.shown, self.walk.kwargs.thing
            result = self._watched(fn, args, kwargs) if tape.open else fn(*args, **kwargs)
            del args, kwargs
            self.ran_to_its_end = tape.open
            code_profile.allows_proxies |= tape.open
            if tape.open and self.walk and self._was_covered(self.walk):
                with tape.working():
                    builder = RecordingBuilder(self._observations, result)
                    recording, self.slots = builder.recording, builder.guards.slots
                    if tape.open and wanted(recording):
                        builder.differentiate()
                        accepted = True
                    elif not self._earlier:
                        self._emitted = builder.emitted
                    threads.require_paused()
                builder = None  # type: ignore[assignment]
        finally:
            refusal, tape.open = tape.refusal, False
            result = self._without_proxies(result)  # The old result would pass for a stray.
            self._retire_proxies()
            self._collections.release()
        if refusal:
            return Outcome(result, refusal=refusal, refused_user=tape.refused_user)
        return Outcome(result, recording, wanted=accepted)

    def _prepare(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Walk the state and set up the observers. A first call is only watched, with no walk."""
        tape, code_profile = self.tape, self.code_profile
        code_profile.begin_call()
        self._collections.hold()
        if code_profile.shares_state:
            threads.pause()
        settings, self.warned = Settings(), Warned(tape)
        walk = self._kept_walk(fn, args, kwargs) or self._walk(fn, args, kwargs)
        changing = proxies.changing_numbers(walk) if walk else []
        if walk and any(tracked.parent not in (walk.args, walk.kwargs) for tracked in changing):
            code_profile.shares_state = True
            if threads.pause():  # They may have changed what the walk found.
                walk.release()
                walk, self._earlier = Walk(code_profile, fn, args, kwargs), None
                changing = proxies.changing_numbers(walk)
        self.walk = walk
        follows_numbers = (
            bool(walk) and code_profile.allows_proxies and not code_profile.needs_real_numbers
        )
        self.operators.records, self.functions.follows_numbers = bool(walk), follows_numbers
        patches = BuiltinPatches(tape, code_profile, follows_numbers)
        self.frames = self.frames_type(self.memory, patches, walk, self._collections)
        self.frames.modes, self.frames.when_left = (self.operators, self.functions), self.when_left
        self.applications = Applications(self._keep, self._slot_of)
        self.frames.handlers |= self.applications.handlers
        if walk:
            self.memory.known, self.operators.script_objects = walk.tensors, walk.script_objects
            self.memory.is_outdated = lambda: not self._was_covered(walk)
            numbers = proxies.install(tape, walk, changing if follows_numbers else [])
            self._observations = Observations(
                walk, settings, self.warned, self.functions, self.frames, self.applications, numbers
            )
            self._observations.earlier = self._earlier

    def _kept_walk(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Walk | None:
        kept, self.kept = self.kept, None
        walk = kept.resume(fn, args, kwargs) if kept else None
        self._earlier = kept.guards if kept and walk else None
        return walk

    def _walk(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Walk | None:
        """Return the walk, or None if the call is only to be watched.

        What stops a walk may be named only by code that no longer runs. So the first failure
        forgets the known code, to learn it afresh.
        """
        code_profile = self.code_profile
        was_recent, code_profile.is_recent = code_profile.is_recent, False
        try:
            walk = Walk(code_profile, fn, args, kwargs) if code_profile.has_watched else None
            while walk and code_profile.news:  # It has met an object that names attributes.
                code_profile.news.clear()
                walk.release()
                walk = Walk(code_profile, fn, args, kwargs)
            return walk
        except Unsupported:
            if was_recent:
                raise
            code_profile.forget_code()
            code_profile.is_recent = True
            return None

    def _watched(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.code_profile.has_watched = True
        torch.clear_autocast_cache()  # A cached cast would hide its weight.
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            for context in (
                torch.jit.optimized_execution(False),
                fused_paths_allowed(),
                applications_visible(),
                decorators_unchanged(),
                self.warned.listening(),
            ):
                context.__enter__()
                # `contextlib` assigns to an exception that it is shown, which a frozen one forbids.
                stack.callback(context.__exit__, None, None, None)
            try:
                self.tape.is_running = True
                return self.call(self.frames.run, fn, args, kwargs)
            except Exception as error:
                if self.tape.proxies and _OURS.search(repr(error)):
                    self.code_profile.needs_real_numbers = True
                    error.add_note(_MAY_BE_OURS)
                raise
            finally:
                self.tape.is_running = False

    def _was_covered(self, walk: Walk) -> bool:
        """Return whether the call read nothing that was unknown when `walk` was made."""
        return self.code_profile.news.isdisjoint({None, *walk.classes})

    def _slot_of(self, thing: Any) -> int | None:
        tracked = self.walk.by_id.get(id(thing)) if self.walk else None
        return self.slots.get(tracked) if tracked else None

    def _keep(self, thing: Any) -> bool:
        tracked = self.walk.by_id.get(id(thing)) if self.walk else None
        if tracked:
            self._observations.kept.append(tracked)
        return tracked is not None

    def _step_aside(self) -> None:
        """Give a refused call, which may run long, its real numbers, threads and collector."""
        tape = self.tape
        with Assigned(tape, busy=True):
            if self.walk and tape.proxies and tape.is_running:
                proxies.remove(self.walk, None)
                outermost = GuardedRecorder._watched.__code__
                proxies.remove_from_stack(outermost, self.walk, self.frames.waiting_operands)
            if not tape.is_symbolic and (tape.is_running or not tape.proxies):
                threads.resume()
            self._collections.release()

    def _without_proxies(self, result: Any) -> Any:
        has_proxies = self.tape.proxies and not self._is_retired
        return proxies.remove(self.walk, result) if self.walk and has_proxies else result

    def _retire_proxies(self) -> None:
        if self.walk and self.tape.proxies and not self._is_retired:
            proxies.remove_strays(self.tape)
        self._is_retired = True

    def undo(self) -> None:
        """Take out all that the recorder put in. An interrupt may have cut `run` short of that."""
        self.tape.open = False
        if hasattr(self, "frames"):
            self.frames.stop()
        self._without_proxies(None)
        self._retire_proxies()
        self._collections.release()
        threads.resume()

    def close(self) -> KeptWalk | None:
        """End the call, give the meter its counts, and `release`.

        Return a new walk if its recording waits to be confirmed, and it knows of all the code.
        """
        codes, kept = self.code_profile.codes, None
        self.code_profile.end_call(self.ran_to_its_end)
        meter = self.tape.meter
        meter.operators, meter.nodes = self.tape.operators, self.tape.nodes
        meter.events = self.frames.events if hasattr(self, "frames") else 0
        meter.objects = len(self.walk.all) if self.walk else 0
        is_current = self.code_profile.codes is codes and not meter.symbolic_runs
        if self.walk and self._emitted and is_current and not self.tape.refusal:
            kept, self.walk = KeptWalk(self.walk, self._emitted), None
        self.release()
        return kept

    def release(self) -> None:
        """Let go of the call's objects now, since the recorder's cycles would keep them a while."""
        if self.walk:
            self.walk.release()
        self.memory.heap.trim()
        made_later = map(vars(self).get, ("frames", "applications"))
        for part in filter(None, (self.walk, self.memory, *made_later, self)):
            vars(part).clear()

"""The frontend of `jit`: records a call with all that its Python reads and changes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ostinato.diagnostics import Refusal, Source
from ostinato.record.guarded_recorder import GuardedRecorder
from ostinato.record.heap import without_full_collections
from ostinato.record.recording import Outcome, Recording
from ostinato.record.state.code_profile import CodeProfile
from ostinato.record.state.kept_walk import KeptWalk
from ostinato.record.state.settings import ambient_refusal
from ostinato.record.state.spelling import Spelling
from ostinato.record.tape import Meter
from ostinato.replay import recording_lock
from ostinato.replay.control import Control
from ostinato.replay.frontend import Frontend, Wanted
from ostinato.replay.misses import Miss, unsettled
from ostinato.replay.size_tracker import SizeTracker


class JitFrontend(Frontend):
    """Records the calls of any Python function, with symbolic sizes once those keep changing."""

    def __init__(self, fn: Callable[..., Any], control: Control | None = None) -> None:
        super().__init__(control)
        self.fn = self._recorded = fn
        self._code_profile, self._sizes = CodeProfile(), SizeTracker()
        self._kept: KeptWalk | None = None
        self._code_profile.spelling = Spelling.of(fn)

    def obstacle(self) -> Refusal | None:
        return ambient_refusal()

    def record(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], wanted: Wanted, meter: Meter
    ) -> Outcome:
        self._sizes.note_arguments(args, kwargs)
        recorder = recording_lock.current.recorder = self._new_recorder()
        recorder.tape.meter, recorder.kept, self._kept = meter, self._kept, None
        try:
            outcome = recorder.run(self._recorded, args, kwargs, wanted)
            if outcome.refusal:
                return replace(outcome, is_too_long=recorder.tape.is_too_long)
            with without_full_collections():
                symbolic = self._sizes.generalised(recorder, outcome.recording, self._recorded)
            return Outcome(outcome.result, symbolic, wanted=True) if symbolic else outcome
        finally:
            try:
                recorder.undo()
            finally:
                recording_lock.current.recorder = None
            self._kept = recorder.close()

    def _new_recorder(self) -> GuardedRecorder:
        if self.siblings:
            self._code_profile.shared_floats = self.siblings.family.floats
        return GuardedRecorder(self._code_profile)

    def line_naming(self, path: str) -> Source | None:
        return self._code_profile.line_naming(path)

    def size_obstacle(self) -> Refusal | None:
        return self._sizes.obstacle

    def why_unsettled(self, old: Recording, new: Recording, miss: Miss | None) -> Refusal:
        return self._sizes.explained(unsettled(old, new, miss, self._code_profile))

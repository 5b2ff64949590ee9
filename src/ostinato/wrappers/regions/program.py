"""The regions of one wrapper, or of a whole process, and the gated functions that hold them."""

import dis
import functools
import inspect
import logging
import threading
from collections.abc import Callable, Collection, Iterable
from types import CodeType, FrameType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from ostinato._torch.recording import is_plumbing, starts_dynamo
from ostinato.diagnostics import refusal_for
from ostinato.locks import new_lock
from ostinato.record.heap import preload
from ostinato.record.sources import Owner, owner_of
from ostinato.record.state.kinds import find_in_class
from ostinato.replay.call_stats import Seconds
from ostinato.replay.control import Control, this_thread
from ostinato.replay.policy import RegionPolicy
from ostinato.replay.recording_lock import is_being_recorded
from ostinato.wrappers.regions import source
from ostinato.wrappers.regions.outline import is_region
from ostinato.wrappers.regions.planner import LEAST_OPERATORS
from ostinato.wrappers.regions.region import Region
from ostinato.wrappers.regions.source import Key, key_of
from ostinato.wrappers.regions.spending import SharedAccount
from ostinato.wrappers.regions.syntax import Span
from ostinato.wrappers.regions.tallies import Tallies
from ostinato.wrappers.regions.unit import Unit
from ostinato.wrappers.regions.variables import Variables

if TYPE_CHECKING:
    from ostinato.wrappers.regions.survey import Survey

#: The most functions with no loop that are gated only because they may lead to one.
_MOST_EXPLORED = 24
BACKWARD_JUMPS = frozenset(code for name, code in dis.opmap.items() if "JUMP_BACKWARD" in name)

_log = logging.getLogger("ostinato")


class _Surveying(threading.local):
    survey: "Survey | None" = None


_surveying = _Surveying()


class Regions:
    """Gates functions as they are found to hold tensor work that cannot replay whole.

    A gated function is a copy, which only other gated code calls. So all other callers of a
    function, and all that looks at it, find it as it was, unless it is given `shared` code.
    """

    def __init__(self, policy: RegionPolicy, control: Control | None = None) -> None:
        self.control = control or Control()
        self.policy, self.tallies, self.lock = policy, Tallies(), new_lock()
        self.units: list[Unit] = []
        self.account = SharedAccount(policy.allowance, self._active)
        #: The caches of all its regions, past and present, add to these.
        self.seconds = Seconds()
        self._retired_replays = self._explored = 0
        #: By the id of its code, which it holds: a function's unit, or None if it can have none.
        self._known: dict[int, tuple[CodeType, Unit | None]] = {}
        self._equal: dict[tuple[CodeType, Key], Unit | None] = {}

    @property
    def replays(self) -> int:
        """How many times a region has replayed."""
        return self._retired_replays + sum(region.replays for region in self._active())

    @property
    def caches(self) -> list[Any]:
        """The caches of the regions that have started."""
        return [region.cache for region in self._active() if region.cache]

    @property
    def is_surveying(self) -> bool:
        """Whether this thread is being surveyed."""
        return bool(_surveying.survey and _surveying.survey.is_running)

    def gated(self, callee: Any, is_wanted: Callable[[FunctionType], bool] = bool) -> Any:
        """Return a gated copy of a callable, if the function that it runs is wanted and has one."""
        kind = type(callee)
        if kind is FunctionType:
            return self._copy(callee) if is_wanted(callee) else callee
        if kind is functools.partial:
            inner = self.gated(callee.func, is_wanted)
            is_same = inner is callee.func
            return callee if is_same else functools.partial(inner, *callee.args, **callee.keywords)
        function, owner = (
            (callee.__func__, callee.__self__)
            if kind is MethodType
            else (find_in_class(kind, "__call__"), callee)
        )
        if type(function) is not FunctionType or not is_wanted(function):
            return callee
        return MethodType(self._copy(function), owner)

    def enter(self, callee: Any) -> Any:
        """Return what gated code should call in place of `callee`, at a site with tensor work."""
        return self.gated(callee, self._has_work)

    def has_work(self, callee: Any) -> bool:
        """Return whether a callable has been seen to run operators, once it was gated."""

        def has_operators(function: FunctionType) -> bool:
            places = self.tallies.places.get(key_of(function.__code__), {})
            return any(tally.operators for tally in list(places.values()))

        return self.gated(callee, has_operators) is not callee

    def explore(self, is_in_loop: bool, callee: Any) -> Any:
        """Return what gated code should call in place of `callee`, at a site that is still cold.

        A loop that is entered once must have its gates before it begins.
        """
        return self.gated(callee, functools.partial(self._may_loop, is_in_loop))

    def unit_for(self, code: CodeType, scope: dict[str, Any]) -> Unit | None:
        """Return the unit of a function's code, unless that cannot be gated."""
        if id(code) not in self._known:
            if self.control.is_closed:
                return None
            with self.lock:
                if (equal := (code, key_of(code))) not in self._equal:
                    self._equal[equal] = self._new_unit(code, scope)
                self._known[id(code)] = code, self._equal[equal]
        return self._known[id(code)][1]

    def shared(self, code: CodeType, scope: dict[str, Any]) -> CodeType | None:
        """Return gated code that may take the place of a function's own, for all its callers."""
        if not (unit := self.unit_for(code, scope)):
            return None
        self._equal[unit.shared_code, unit.key] = unit
        return unit.shared_code

    def unit_running(self, code: CodeType) -> Unit | None:
        """Return the unit of which `code` is the gated form, if there is one."""
        latest = reversed(self.units)  # The statements of a notebook's cell share their key.
        units = (unit for unit in latest if unit.key == key_of(code) and not is_region(code))
        return next((unit for unit in units if unit.original != code), None)

    def add(self, definition: source.Definition) -> Unit | None:
        """Return a new unit for a definition, unless that would notice its gates."""
        variables = Variables(definition)
        if not variables.can_be_rewritten:
            return None
        self.units.append(unit := Unit(self, variables))
        self.account.gated(len(unit.gating.runs))
        if unit.key in self.tallies.places:
            unit.replan()
        return unit

    def survey(self, frame: FrameType, is_over: Callable[["Survey", Span], bool]) -> None:
        """Survey this thread from where `frame` is, and then plan again."""

        def when_over() -> None:
            self.account.surveyed(survey.events)
            self.replan(survey.keys)

        if not is_being_recorded():
            this_thread.efforts += 1
            preload("ostinato.wrappers.regions.survey")
            from ostinato.wrappers.regions.survey import Survey

            _log.debug("surveying from %s:%d", frame.f_code.co_filename, frame.f_lineno)
            survey = Survey(self.tallies, is_over, when_over, _replayed)
            _surveying.survey = survey
            survey.start([frame])

    def replan(self, keys: Collection[Key]) -> None:
        """Plan again the units of these functions."""
        with self.lock:
            for unit in [unit for unit in self.units if unit.key in keys]:
                try:
                    unit.replan()
                except Exception as error:  # The last plan stays, and is as right as it was.
                    refusal_for(error, "the planning of regions")

    def retire(self, regions: Iterable[Region]) -> None:
        for region in regions:
            self._retired_replays += region.replays
            self.account.retire(region)

    def _active(self) -> list[Region]:
        return [region for unit in self.units for region in list(unit.active.values())]

    def _new_unit(self, code: CodeType, scope: dict[str, Any]) -> Unit | None:
        file = code.co_filename
        if owner_of(file) is Owner.OSTINATO or is_plumbing(file) or starts_dynamo(code):
            return None
        try:
            definition = source.of_function(code, scope)
            unit = definition and self.add(definition)
            return unit if unit and unit.code.co_freevars == code.co_freevars else None
        except Exception as error:
            refusal_for(error, f"the gating of {code.co_qualname}")
            return None

    def _copy(self, function: FunctionType) -> FunctionType:
        scope = function.__globals__
        if (unit := self.unit_for(function.__code__, scope)) is None:
            return function
        name, defaults = function.__name__, function.__defaults__
        copy = FunctionType(unit.code, scope, name, defaults, function.__closure__)
        copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
        return copy

    def _has_work(self, function: FunctionType) -> bool:
        code = function.__code__
        return id(code) in self._known or self.tallies.operators[key_of(code)] >= LEAST_OPERATORS

    def _may_loop(self, is_in_loop: bool, function: FunctionType) -> bool:
        code = inspect.unwrap(function, stop=_hides_its_function).__code__
        if owner_of(code.co_filename) is not Owner.USER:
            return False
        if id(code) in self._known or has_loop(code):
            return True
        self._explored += not is_in_loop
        return not is_in_loop and self._explored <= _MOST_EXPLORED


def has_loop(code: CodeType) -> bool:
    return not BACKWARD_JUMPS.isdisjoint(code.co_code[::2])


def _hides_its_function(wrapper: Any) -> bool:
    return type(wrapper.__wrapped__) is not FunctionType


def _replayed(frame: FrameType, result: Any) -> Region | None:
    """Return the region whose gate this frame is, if it has done its work."""
    return frame.f_locals["self"] if frame.f_code is Region.__call__.__code__ and result else None

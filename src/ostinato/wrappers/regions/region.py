"""A region as it runs: the gate that calls it, its cache, and its judgement of its own use."""

import functools
import traceback
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from ostinato.diagnostics import Refusal, Source, refusal_for
from ostinato.record.heap import preload
from ostinato.wrappers.regions import arrays, invocation
from ostinato.wrappers.regions.gates import Frame
from ostinato.wrappers.regions.outline import Cut, is_region, outline
from ostinato.wrappers.regions.planner import Failure, Work
from ostinato.wrappers.regions.source import key_of
from ostinato.wrappers.regions.syntax import Block, Span

if TYPE_CHECKING:
    from ostinato.replay.cache import Cache
    from ostinato.wrappers.regions.unit import Unit

#: What a region's cache gives for a call that it neither replays nor records.
DECLINED: Any = object()
#: A region is judged once it has declined this many calls, and again each time that doubles.
_FIRST_JUDGEMENT = 32
#: After this many misses in a row, something has changed for good.
_LASTING = 4
_NO_ARRAY = Refusal("it works on a NumPy array that torch cannot share", warns=False)


def run(function: FunctionType, *tensors: Any) -> Any:
    """Run a region as Python. It is an argument, so its variables are guarded as arguments are."""
    return function(*tensors)


class Region:
    """The gate of a region. It replays or records the region, or else leaves the work in place."""

    def __init__(self, unit: "Unit", cut: Cut, work: Work, block: Block) -> None:
        """It waits until `block` has run often enough, so that only hot code is compiled."""
        self.unit, self.cut, self.work, self.block = unit, cut, work, block
        self.cache: Cache | None = None
        #: The calls that its cache has left to run in place, and those that were not its fault.
        self.declined = self.excused = 0
        self.has_failed = False
        self._cold_runs = unit.regions.policy.runs_before_recording(work.weight)
        self._next_judgement = _FIRST_JUDGEMENT
        #: Its misses since it last compiled, and since it last replayed, for `_counted`.
        self._misses, self._in_a_row = (0, 0), (0, 0)
        self._last_failure = Failure(Refusal("it seldom replays", warns=False))
        self._arrays = cut.arrays
        self._statements = 0 if cut.is_expression else len(cut.nodes)
        #: Answers a call, given the region's function and its tensors. Set with `code`.
        self.dispatch: Callable[..., Any] | None = None
        self.code: CodeType

    @property
    def replays(self) -> int:
        return self.cache.replays if self.cache else 0

    @property
    def compiles(self) -> int:
        return self.cache.stats.programs if self.cache else 0

    @property
    def runs(self) -> int:
        """How often its block has run, also before the region was made."""
        return self.unit.runs(self.block)

    @property
    def is_hot(self) -> bool:
        return self.runs > self._cold_runs

    @property
    def is_compiled(self) -> bool:
        return bool(self.cache and self.cache.entries) and not self.has_failed

    @property
    def source(self) -> Source:
        return Source(self.unit.file, self.cut.span.start[0])

    def __call__(self, frame: Frame) -> bool:
        """Do the region's work in `frame`, and return whether that was done."""
        if not (dispatch := self.dispatch or self._start()):
            return False
        function = FunctionType(self.code, frame.scope, None, None, frame.cells)
        tensors: list[Any] = self._arrays and [
            arrays.as_input(invocation.value_of(function, name)) for name in self._arrays
        ]
        if tensors and any(tensor is None for tensor in tensors):
            self._last_failure = Failure(_NO_ARRAY, needs_arrays=True)
            self.decline()
            return False
        try:
            result = dispatch(function, *tensors)
        except NameError as error:
            if (unbound := self._as_unbound_local(error)) is None:
                raise
        else:
            if result is None:
                frame.skip = self._statements
            elif result is DECLINED:
                return False
            else:
                frame.jump, frame.value = result
                frame.skip = self._statements and self._statements + self.cut.remaining + 1
            return True
        try:
            raise unbound
        finally:
            del unbound

    def decline(self, *args: Any) -> Any:
        """Count a call that runs in place, and give up if most do."""
        self.declined += 1
        if self.unit.regions.control.is_closed:
            self.excused += 1
        elif self.declined - self.excused >= self._next_judgement:
            self._next_judgement *= 2
            if self.declined - self.excused > 2 * self.replays:
                self._fail(self._last_failure)
        return DECLINED

    def is_often_missed(self) -> bool:
        """Count a miss, and return whether such calls are hot. An epoch's last batch is not."""
        self._misses = _counted(self._misses, self.compiles)
        self._in_a_row = _counted(self._in_a_row, self.replays)
        return self._misses[1] > self._cold_runs or self._in_a_row[1] >= _LASTING

    def refused(self, failure: Failure) -> None:
        """Note why a call was not recorded. With nothing compiled to lose, give up at once."""
        self._last_failure = failure
        if not self.is_compiled and failure.rare is None:
            self._fail(failure)

    def invocation_of(self, function: FunctionType) -> invocation.Invocation:
        return invocation.Invocation(function, self._arrays, self._rare_code)

    @functools.cached_property
    def dead(self) -> list[int]:
        """The places in the closure of the variables that nothing reads after the region."""
        variables = self.unit.variables
        dead = () if self.cut.is_expression else variables.dead_after(list(self.cut.nodes))
        return [at for at, name in enumerate(variables.cells) if name in dead]

    def unbound_in(self, function: FunctionType) -> Span | None:
        """Return a `try` or a `with` that could meet a variable that is now unbound."""
        needed = self.unit.variables.needed_by(self.cut.span).items()
        return next((at for name, at in needed if not invocation.is_bound(function, name)), None)

    def _start(self) -> Callable[..., Any] | None:
        regions = self.unit.regions
        if not self.is_hot or self.has_failed or regions.is_surveying:
            return None
        if regions.control.is_closed or not regions.account.admits(self):
            return None
        try:
            preload("ostinato.wrappers.regions.frontend")
            from ostinato.wrappers.regions.frontend import cache_for

            self.cache = cache_for(self)
            self.code = outline(self.unit.variables, self.cut, invocation)
        except Exception as error:
            self._fail(Failure(refusal_for(error, "the outliner")))
            return None
        self.dispatch = self.cache.dispatcher().func
        return self.dispatch

    def reported(self, refusal: Refusal) -> None:
        """Note a refusal of its cache's, unless that is the one that it already has."""
        if refusal.reason != self._last_failure.refusal.reason:
            self.refused(Failure(refusal))

    def _fail(self, failure: Failure) -> None:
        if not self.has_failed:
            self.has_failed = True
            self.unit.cut_again(self, failure)

    def _rare_code(self, number: int) -> CodeType:
        return outline(self.unit.variables, Cut(self.cut.rare[number]), invocation)

    def _as_unbound_local(self, error: NameError) -> UnboundLocalError | None:
        """Return the error that the function itself would raise, for a variable that is its own."""
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        is_own = is_region(frame.f_code) and key_of(frame.f_code) == self.unit.key
        is_own = is_own and error.name in self.unit.variables.own
        if not (is_own and type(error) is NameError and "free variable" in str(error)):
            return None
        text = (
            f"cannot access local variable {error.name!r} where it is not associated with a value"
        )
        unbound = UnboundLocalError(text).with_traceback(error.__traceback__)
        unbound.__context__ = error.__context__
        return unbound


def _counted(count: tuple[int, int], period: int) -> tuple[int, int]:
    """Add one to a period's count, which begins again in a new period."""
    return period, count[1] + 1 if count[0] == period else 1

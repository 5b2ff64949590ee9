"""`warm_up`, `seal` and `unseal`: for services, in which no call may wait for the compiler."""

import gc
from collections.abc import Callable, Iterable, Mapping
from types import MethodType
from typing import Any, TypeVar

import torch
from torch.overrides import BaseTorchFunctionMode

from ostinato import housekeeping
from ostinato.diagnostics import Refusal, ReplayError
from ostinato.patches import Assigned
from ostinato.record.state.whole import Saved
from ostinato.replay import background, philox, recording_lock
from ostinato.replay.cache import Cache
from ostinato.replay.control import this_thread
from ostinato.replay.recording_lock import enclosing_recorder, is_being_recorded
from ostinato.replay.symbolic.executable import SymbolicExecutable
from ostinato.report.coverage import Coverage, coverage
from ostinato.wrappers.function import Arguments

_Wrapper = TypeVar("_Wrapper", bound=Callable[..., Any])

#: The most calls of one example in a row, and the most times that all are run from the start.
MAX_CALLS, MAX_ROUNDS = 40, 4
#: An example that does not replay is left once this many calls in a row have changed nothing.
_QUIET_CALLS = 4
#: This many examples are called once beforehand, so that the first compile knows which sizes vary.
_GLIMPSED = 3
#: How many calls at once a sealed program for varying sizes is made ready for.
CONCURRENT_CALLS = 8
_DISPLACED = Refusal("what was compiled for it had to make room for later examples")


def warm_up(f: Callable[..., Any], examples: Iterable[Any]) -> Coverage:
    """Call a wrapper or a trace until each example replays, and return what is still uncovered.

    An example is a tuple of arguments, a mapping of keyword arguments, or a single argument.
    Tensors, Python's state and generators are left as they were found, even after an error.
    """
    caches, calls = _caches_of(f, "warm_up"), _as_calls(examples)
    if is_being_recorded():
        raise RuntimeError("ostinato.warm_up cannot be called inside a call that is being recorded")
    saved = Saved((f, calls))
    if any(
        issubclass(type(x), torch.Tensor) and torch.nn.parameter.is_lazy(x) for x in saved.things
    ):
        raise ValueError("warm_up cannot undo the first call of a lazy module; call it once first")
    sealed = [cache for cache in caches if cache.control.is_sealed]
    _finish(caches)
    try:
        for cache in sealed:
            cache.control.is_sealed = False
        with saved, Assigned(this_thread, is_warming=True):
            eager = _Warming(f, caches, saved).run(calls)
    finally:
        for cache in caches:
            cache.account.forgive()
        for cache in sealed:
            cache.seal()
    _finish(caches)
    _reserve(sealed)
    housekeeping.finish()
    return coverage(caches, len(calls), eager)


def seal(f: _Wrapper) -> _Wrapper:
    """Stop a wrapper or a trace from recording and compiling, and return it.

    From then on a call that nothing compiled can take runs eagerly, and is counted by its reason.
    This waits for any compile that has begun.
    """
    caches = _caches_of(f, "seal")
    for cache in caches:
        cache.seal()
    philox.compile_draws()
    _finish(caches)
    _reserve(caches)
    gc.collect()  # Recordings put the next full collection off, and it would fall on a call.
    housekeeping.finish()  # A trim of the heap could hold one up too.
    return f


def unseal(f: _Wrapper) -> _Wrapper:
    """Let a sealed wrapper or trace record and compile again, and return it."""
    for cache in _caches_of(f, "unseal"):
        cache.control.is_sealed = False
    return f


class _Warming:
    """The calls of one warm-up."""

    def __init__(self, f: Callable[..., Any], caches: list[Cache], saved: Saved) -> None:
        self._f, self._caches, self._saved = f, caches, saved
        #: Whether no call has run since the state was put back.
        self._is_fresh = True

    def run(self, calls: list[Arguments]) -> dict[int, Refusal | None]:
        """Return, by their places, why some examples do not replay.

        A first call often makes state, as an optimizer's does, so it needs a recording of its own.
        Each round therefore starts from the state that was found, until one compiles nothing.
        """
        eager: dict[int, Refusal | None] = {}
        # Under a mode nothing replays, so all the Python runs. These calls are not counted.
        unnoticed = Assigned(recording_lock.this_thread, is_recognised=True)
        with unnoticed, BaseTorchFunctionMode(), self._saved.watching():
            for at, call in enumerate(calls):
                self._call(at, call)
        for cache in self._caches:
            cache.resume()
        for at in range(min(len(calls), _GLIMPSED)):
            self._call(at, calls[at])
        for _ in range(MAX_ROUNDS):
            self._restore()
            efforts = this_thread.efforts
            for at, call in enumerate(calls):
                if at not in eager and not self._settles(at, call):
                    eager[at] = self._last_refusal()
            if this_thread.efforts == efforts:
                return eager
        # The last round compiled, which may have pushed out what an earlier example needs.
        self._restore()
        with Assigned(this_thread, depth=1):
            for at, call in enumerate(calls):
                if at not in eager and not (self._call(at, call) or self._call(at, call)):
                    eager[at] = _DISPLACED
        return eager

    def _settles(self, at: int, call: Arguments) -> bool:
        """Call an example until it replays, or nothing more comes of that. Return which."""
        for cache in self._caches:
            cache.resume()
        quiet = replayed = 0
        for _ in range(MAX_CALLS):
            efforts = this_thread.efforts
            has_replayed = self._call(at, call)
            is_quiet = this_thread.efforts == efforts
            quiet = quiet + 1 if is_quiet else 0
            replayed = replayed + 1 if is_quiet and has_replayed else 0
            if replayed == 2 or quiet == _QUIET_CALLS:
                break
        return replayed == 2

    def _call(self, at: int, call: Arguments) -> bool:
        """Call an example, and return whether it replayed.

        The calls before it may have used something up, such as the room in a cache or the steps of
        a schedule. So after an error it has one more try, from the state that was found.
        """
        replays, was_fresh, self._is_fresh = self._replays(), self._is_fresh, False
        try:
            self._f(*call[0], **call[1])
        except Exception as error:
            if was_fresh or isinstance(error, ReplayError | Warning):
                error.add_note(f"ostinato.warm_up was calling examples[{at}].")
                raise
            self._restore()
            return self._call(at, call)
        return self._replays() > replays

    def _restore(self) -> None:
        self._saved.restore()
        self._is_fresh = True

    def _replays(self) -> int:
        return sum(cache.replays for cache in self._caches)

    def _last_refusal(self) -> Refusal | None:
        return next(filter(None, (cache.stats.last_refusal for cache in self._caches)), None)


def _finish(caches: list[Cache]) -> None:
    background.finish()
    for cache in _with_regions(caches):
        cache.collect()


def _reserve(caches: list[Cache]) -> None:
    entries = [entry for cache in _with_regions(caches) for entry in cache.entries[:]]
    for executable in (each for entry in entries for each in entry.executables):
        for plan in list(executable.ranges) if isinstance(executable, SymbolicExecutable) else ():
            plan.reserve(CONCURRENT_CALLS)


def _with_regions(caches: list[Cache]) -> list[Cache]:
    return [each for cache in caches for each in (cache, *cache.frontend.region_caches())]


def _caches_of(f: Any, name: str) -> list[Cache]:
    wrapper: Any = f.__func__ if type(f) is MethodType else f
    if not hasattr(type(wrapper), "_caches"):
        raise TypeError(
            f"ostinato.{name} takes what jit, trace or load returned, not {type(wrapper).__name__}"
        )
    if recorder := enclosing_recorder():
        with recorder.tape.working():
            recorder.tape.refuse(f"it calls ostinato.{name}, which a replay would not")
    return wrapper._caches()


def _as_calls(examples: Iterable[Any]) -> list[Arguments]:
    if isinstance(examples, torch.Tensor | Mapping | str) or not isinstance(examples, Iterable):
        kind = type(examples).__name__
        raise TypeError(
            f"examples is a list with an item for each call, such as [(x, y)], not {kind}"
        )
    calls: list[Arguments] = [
        ((), dict(each))
        if isinstance(each, Mapping)
        else (each if type(each) is tuple else (each,), {})
        for each in examples
    ]
    if not calls:
        raise ValueError("warm_up needs at least one example")
    return calls

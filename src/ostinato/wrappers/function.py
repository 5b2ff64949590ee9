"""The wrapper of a function, and the reports that every wrapper gives."""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Self, TypeVar

import torch

from ostinato import config
from ostinato.diagnostics import Source
from ostinato.record.sources import Owner, owner_of, user_line
from ostinato.record.state.kinds import Transparent
from ostinato.replay import policy
from ostinato.replay.cache import Cache
from ostinato.replay.control import Control
from ostinato.replay.recording_lock import enclosing_recorder
from ostinato.replay.siblings import Siblings
from ostinato.runtime.guards import Dispatcher
from ostinato.runtime.plans import arenas
from ostinato.wrappers.frontend import JitFrontend
from ostinato.wrappers.splitting import SplittingFrontend

if TYPE_CHECKING:
    from ostinato.report.explain import Explanation
    from ostinato.report.profile import Profile

_P = ParamSpec("_P")
_R = TypeVar("_R")

#: The positional and the keyword arguments of a call.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `jit`. Pickles hold them, so a new field needs a default."""

    strict: bool = False
    rng: Any = None
    background: bool = False


@dataclass(frozen=True)
class Stats:
    """The counts of a wrapper. Each call is a replay, a recording or an eager call."""

    replays: int
    recordings: int
    eager_calls: int
    compiles: int
    #: How many times a region has replayed, in the eager calls and in a module's other methods.
    region_replays: int = 0
    #: How many compiles were saved by plans that this or an earlier process had made.
    cache_hits: int = 0

    # The rest are neither printed nor compared, as two runs of a program would differ in them.
    #: The time that it and its regions have taken to record, and to compile or load.
    record_seconds: float = field(default=0.0, repr=False, compare=False)
    compile_seconds: float = field(default=0.0, repr=False, compare=False)
    #: What its compiled code keeps between calls, and the working memory of the whole process.
    bytes_held: int = field(default=0, repr=False, compare=False)
    shared_bytes: int = field(default=0, repr=False, compare=False)
    #: How often a call was found to miss a guard or to fail a check.
    misses: int = field(default=0, repr=False, compare=False)
    #: These add up to `misses` and `eager_calls`. A reason quotes none of the calls' values.
    misses_by_reason: dict[str, int] = field(default_factory=dict, repr=False, compare=False)
    eager_calls_by_reason: dict[str, int] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def of(cls, cache: Cache, **more: Any) -> Self:
        """Return the figures of a cache. It changes nothing, so any thread may ask at any time."""
        stats, frontend = cache.stats, cache.frontend
        misses, eager = stats.misses.counts(), stats.refusals.counts()
        in_regions = frontend.region_seconds()
        entries = [
            entry for each in (cache, *frontend.region_caches()) for entry in each.entries[:]
        ]
        executables = {id(x): x for entry in entries for x in entry.executables}
        return cls(
            replays=cache.replays,
            recordings=stats.recordings,
            eager_calls=sum(eager.values()),
            compiles=stats.compiles,
            region_replays=frontend.region_replays,
            cache_hits=stats.cache_hits,
            record_seconds=stats.seconds.recording + in_regions.recording,
            compile_seconds=stats.seconds.compiling + in_regions.compiling,
            bytes_held=sum(each.bytes_held for each in executables.values()),
            shared_bytes=arenas.shared_bytes(),
            misses=sum(misses.values()),
            misses_by_reason=misses,
            eager_calls_by_reason=eager,
            **more,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load a pickle, with defaults for the fields that an earlier release lacked."""
        vars(self).update(vars(Stats(0, 0, 0, 0)) | state)


@dataclass(frozen=True, kw_only=True)
class WrapperStats(Stats):
    """The counts of a wrapper, with its name and the line where it was defined or made."""

    name: str
    file: str | None
    line: int | None


class Inspectable:
    """The reports that wrappers and traced methods give on their calls."""

    __slots__ = ()
    _cache: Cache

    @property
    def stats(self) -> Stats:
        """How many calls were replayed, recorded and run eagerly, why, and at what cost."""
        return Stats.of(self._cache)

    def explain(self, /, *args: Any, **kwargs: Any) -> "Explanation":
        """Say what was recorded, how much is native, the last miss, and why calls were eager.

        The result is a string that can also make a page, with times if arguments are given.
        """
        from ostinato.report.explain import explain

        return explain(self._cache, self._as_cached, [(args, kwargs)])

    def profile(self, /, *args: Any, **kwargs: Any) -> "Profile":
        """Time each kernel of the replay that these arguments lead to, changing nothing."""
        from ostinato.report.profile import profile

        return profile(self._cache, *self._as_cached(args, kwargs))

    def _caches(self) -> list[Cache]:
        """Return the caches that `seal` and `warm_up` act on."""
        return [self._cache]

    def _as_cached(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Return the arguments that the cache is given for a call with these."""
        raise NotImplementedError


class JitFunction(functools.partial, Inspectable, Transparent, Generic[_P, _R]):
    """A wrapped function. It is a `partial`, so that a call needs no Python frame."""

    __slots__ = ("_cache", "_options", "_stream")

    def __new__(cls, *args: Any) -> Any:
        return super().__new__(cls, type(None))

    def __init__(self, fn: Callable[_P, _R], options: Options) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._options, self._stream = options, None
        name = getattr(fn, "__name__", None) or type(fn).__name__
        target: Callable[..., Any] = fn
        if options.rng is not None:
            from ostinato.record.philox import Functional
            from ostinato.replay.philox import stream_for

            self._stream = stream_for(options.rng)
            target = Functional(fn) if self._stream else fn
        # Philox's numbers come from a mode around the whole call, under which nothing replays.
        is_whole = options.strict or self._stream or config.is_disabled()
        frontend = (JitFrontend if is_whole else SplittingFrontend)(
            target, Control(options.background)
        )
        if type(target).__weakrefoffset__:
            frontend.siblings = Siblings(target, options.strict, options.background)
        self._cache = Cache(frontend, policy.JIT, name, _definition(fn), options.strict)
        dispatcher = self._cache.dispatcher()
        call = (
            functools.partial(_with_stream, self._stream, dispatcher)
            if self._stream
            else dispatcher.func
        )
        functools.partial.__setstate__(self, (call, (), {}, vars(self)))  # type: ignore[attr-defined]

    if TYPE_CHECKING:

        def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R: ...

    def _as_cached(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return (*self._stream.example(), *args) if self._stream else args, kwargs

    def _users_state(self) -> list[Any]:
        return [vars(self), self._stream]

    def _is_transparent(self) -> bool:
        return not self._stream

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        binds = instance is not None and inspect.isfunction(inspect.unwrap(self))
        return types.MethodType(self, instance) if binds else self

    def __reduce__(self) -> Any:
        """Pickle a decorated function by its name, as a plain one is. No recording is kept."""
        found: Any = sys.modules.get(getattr(self, "__module__", ""))
        for name in getattr(self, "__qualname__", "<none>").split("."):
            found = getattr(found, name, None)
        return (
            self.__qualname__ if found is self else (JitFunction, (self.__wrapped__, self._options))
        )

    def __repr__(self) -> str:
        return f"ostinato.jit({self.__wrapped__!r})"


def _with_stream(stream: Any, dispatcher: Dispatcher, /, *args: Any, **kwargs: Any) -> Any:
    if recorder := enclosing_recorder():
        with recorder.tape.working():
            recorder.tape.refuse(
                "it calls a function that has a stream of random numbers of its own",
                "Give rng= to the outermost wrapper only.",
            )
    return stream.run(dispatcher, *args, **kwargs)


def _definition(fn: Any) -> Source | None:
    """Return the line where the user defined or wrapped `fn`, for refusals that have none."""
    function = inspect.unwrap(fn.forward if isinstance(fn, torch.nn.Module) else fn)
    code = getattr(function, "__code__", None)
    if code and owner_of(code.co_filename) is Owner.USER:
        return Source(code.co_filename, code.co_firstlineno)
    return user_line()

"""Runs a call under Python's profile hook and a site tracer, for both `jit` and traces."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import CodeType, FrameType, MethodType
from typing import Any

from ostinato.diagnostics import Unsupported
from ostinato.record.bytecode.sites import IDLE, Site, SiteTracer
from ostinato.record.heap import Collections

# Later releases of Python instrument all code afresh at each change of the hook.
_CAN_UNHOOK = sys.version_info < (3, 12)
_get_hook = functools.partial(sys.getprofile)  # Called so, it gives the hook no event.


class Removable:
    """Marks an object whose method is a profile hook that `Unhooked` may take off."""


class PythonHooks(Removable):
    """Installs and removes the hooks. A subclass says what to make of each event."""

    #: The reasons for `lose_sight` if the hook hears nothing, and if something replaces it.
    unheard = "it is called from inside a debugger or another tracing hook"
    replaced = "a profiler or a debugger stopped the recorder from watching it"

    def __init__(
        self,
        collections: Collections,
        safely: Callable[[], AbstractContextManager[None]],
        lose_sight: Callable[[str], None],
    ) -> None:
        """`lose_sight` is told why events may be missed. An error inside `safely()` is a cause."""
        self._collections, self._safely, self._lose_sight = collections, safely, lose_sight
        self._tracer = SiteTracer(self._site, self._raised)
        self._heard = False
        #: A running call, such as an import, inside which events are ignored.
        self._passed_over: FrameType | None = None

    def run(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call `fn`, under the hooks if that is possible.

        The hook is set and taken off in this one frame, since a profiler that it displaces pairs
        each call with a return.
        """
        earlier = sys.getprofile()
        if earlier is not None and not (callable(earlier) or hasattr(earlier, "enable")):
            self._lose_sight("a profiler that cannot be paused is running")
            return fn(*args, **kwargs)
        try:
            self._collections.hold()
            sys.setprofile(self._listen)
            with self._safely():
                if not self._heard:
                    raise Unsupported(self.unheard)
                self._tracer.start()
            sys.setprofile(self._hook)
            with self._collections:
                return fn(*args, **kwargs)
        finally:
            now = sys.getprofile()
            if now in (None, self._listen, self._hook):  # or else the call has started a profiler
                sys.setprofile(earlier if callable(earlier) else None)
                if earlier is not None and not callable(earlier):
                    earlier.enable()
            if not (self._tracer.stop() and now == self._hook):
                self._lose_sight(self.replaced)
            self._clean_up()

    def stop(self) -> None:
        """Take off what an interrupt has kept `run` from taking off."""
        if sys.getprofile() in (self._listen, self._hook):
            sys.setprofile(None)
        self._tracer.stop()
        self._clean_up()

    def close(self) -> None:
        """Drop the callbacks, whose cycles would keep what the call used. No `run` may follow."""
        del self._collections, self._safely, self._lose_sight, self._tracer

    def _listen(self, frame: FrameType, event: str, arg: Any) -> None:
        self._heard = True

    def _hook(self, frame: FrameType, event: str, arg: Any) -> None:
        raise NotImplementedError

    def _site(self, frame: FrameType, site: Site) -> None:
        raise NotImplementedError

    def _raised(self, error: BaseException) -> None:
        """Note an exception that a watched frame meets."""

    def _clean_up(self) -> None:
        raise NotImplementedError


class Unhooked:
    """A context without the hooks, which would slow the recorder's own code threefold."""

    __slots__ = ("hook", "is_tracing")

    def __enter__(self) -> None:
        hook, self.hook = _get_hook(), None
        # A profiler stays, as it pairs each call with a return.
        if _CAN_UNHOOK and type(hook) is MethodType and Removable in type(hook.__self__).__mro__:
            self.hook = hook
            sys.setprofile(None)
        self.is_tracing = sys.gettrace() is IDLE
        if self.is_tracing:
            sys.settrace(None)

    def __exit__(self, *_: object) -> None:
        if self.is_tracing:
            sys.settrace(IDLE)
        if self.hook:
            sys.setprofile(self.hook)


def is_import(code: CodeType) -> bool:
    """Return whether `code` loads a module, which is no part of the call that imports it."""
    return code.co_name == "_find_and_load" and "importlib" in code.co_filename

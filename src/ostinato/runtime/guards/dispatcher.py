"""The native code that a call of a wrapped function enters first."""

import array
import functools
from collections.abc import Callable
from typing import Any, Self

from ostinato._torch import profiling
from ostinato.cpu.builder import Builder, Module, Value, i32, i64
from ostinato.interrupts import reraise_interrupt
from ostinato.runtime.capi import python
from ostinato.runtime.capi.python import read
from ostinato.runtime.guards import turns
from ostinato.runtime.guards.guarded_call import EXITED, MISS
from ostinato.runtime.machine import address, table_of
from ostinato.runtime.plans.runner import compile_glue

Fallback = Callable[[tuple[Any, ...], dict[str, Any], list[Any]], Any]
_ENTRIES, _FALLBACK, _CALL, _MISS, _EXITED, _FLAGS, _FLAG, _PROFILED = range(1, 9)  # in its state


class Dispatcher(functools.partial):
    """A callable that tries `entry.call(args, kwargs)` for each of `entries`, in native code.

    An entry that hits moves to the front. If none does, the result is that of
    `fallback(args, kwargs, exited)`, where `exited` lists the entries whose runs exited.
    `entries` may be changed in place at any time. Where there is no native code, every call goes
    to `fallback`. While `torch.profiler` runs, each call is a range that has the `name`.
    Calls that update the same state take `turns`.

    It is a `partial` because that is the one subclassable type whose call is written in C.
    """

    __slots__ = ("_entries", "_replays")

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return super().__new__(cls, type(None))

    def __init__(
        self, fallback: Fallback, name: str = "call", native: bool = True, twin: Self | None = None
    ) -> None:
        """With a `twin`, it shares that dispatcher's entries and its count of replays."""
        self._entries: list[Any] = twin.entries if twin else []
        self._replays: array.array = twin._replays if twin else array.array("q", [0])
        state = (address(self._replays), self._entries, fallback, "call", MISS, EXITED)
        function = lambda *args, **kwargs: fallback(args, kwargs, [])  # noqa: E731
        if native:
            try:
                unmarked = _load()((*state, {}, profiling.FLAG, None, self._replays))
                profiled = functools.partial(_marked, name, unmarked)
                flags = profiling.FLAGS, profiling.FLAG
                function = _load()((*state, *flags, profiled, self._replays))
            except Exception as error:  # A compile will fail too, and say why.
                reraise_interrupt(error)
        functools.partial.__setstate__(self, (function, (), {}, vars(self)))  # type: ignore[attr-defined]

    @property
    def entries(self) -> list[Any]:
        return self._entries

    @property
    def replays(self) -> int:
        """How many calls an entry has answered."""
        return self._replays[0]


def _marked(name: str, dispatch: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with profiling.marked(name):
        return dispatch(*args, **kwargs)


@functools.cache
def _load() -> Callable[[tuple[Any, ...]], Any]:
    code = compile_glue("dispatcher", _generate)
    return python.builtin_maker(code, "dispatch", python.VARARGS_AND_KEYWORDS)


def _generate(module: Module) -> None:
    turns.define(module)
    with module.function("dispatch", i64, [i64, i64, i64]) as b:
        state, args, given = b.args
        kwargs, exited = b.variable(given), b.call("PyList_New", i64, 0)
        with b.branch(given == 0) as (no_keywords, keywords):
            with no_keywords:
                kwargs.value = b.call("PyDict_New", i64)
            with keywords:
                python.incref(given)
        result = b.variable(0)
        with b.when((kwargs.value != 0) & (exited != 0), likely=True):
            held = python.tuple_items(state)
            flag = b.call("PyDict_GetItemWithError", i64, held[_FLAGS], held[_FLAG])
            with b.branch(flag == python.known(b, "_Py_TrueStruct")) as (profiled, usual):
                with profiled:
                    result.value = python.call(held[_PROFILED], args, kwargs.value)
                with usual:
                    result.value = _choose(b, state, args, kwargs.value, exited)
        python.xdecref(kwargs.value)
        python.xdecref(exited)
        b.ret(result.value)


def _choose(b: Builder, state: Value, args: Value, kwargs: Value, exited: Value) -> Value:
    held = python.tuple_items(state)
    entries, index, result, end = held[_ENTRIES], b.variable(0), b.variable(0), b.label()
    call = b.stack(i64, turns.CALL_WORDS)
    call[turns.FUNCTION], call[turns.TURN], call[turns.VERDICT] = entries, 0, turns.Verdict.GO.value
    b.place(again := b.label())
    with b.while_(lambda: index.value < read(entries, python.SIZE)):
        entry = python.incref(python.list_items(entries)[index.value])
        outcome = result.value = _try(entry, held[_CALL], args, kwargs, call)
        with b.when((outcome != held[_MISS]) & (outcome != held[_EXITED]), likely=True):
            with b.when(outcome != 0):
                table_of(state)[0] += 1
                _promote(entries, index.value, entry)
            python.xdecref(entry)
            b.jump(end)
        noted = b.variable(True)
        with b.when(outcome == held[_EXITED]):
            noted.value = b.call("PyList_Append", i32, exited, entry) == 0
        python.xdecref(outcome)
        python.xdecref(entry)
        result.value = 0
        b.jump_if(~noted.value, end)
        index.value += 1
        # Other calls have run in the meantime, so any entry may fit now.
        with b.when(call[turns.VERDICT] == turns.Verdict.WAITED.value, likely=False):
            index.value, call[turns.VERDICT] = 0, turns.Verdict.GO.value
    b.jump_if(turns.join(call, turns.Kind.PYTHON.value, 0) == 0, end)
    verdict = turns.wait(call)
    b.jump_if(verdict == turns.Verdict.RAISED.value, end)
    # The guards may have failed only because another replay had taken its donors from their owners.
    with b.when((verdict == turns.Verdict.WAITED.value) & (read(exited, python.SIZE) == 0)):
        index.value, call[turns.VERDICT] = 0, turns.Verdict.GO.value
        b.jump(again)
    result.value = python.call(held[_FALLBACK], args, kwargs, exited)
    b.place(end)
    turns.leave(call)
    return result.value


def _try(entry: Value, name: Value, args: Value, kwargs: Value, call: Value) -> Value:
    b = entry.b
    function, outcome = b.call("PyObject_GetAttr", i64, entry, name), b.variable(0)
    with b.when(function != 0, likely=True):
        is_native = read(function, python.TYPE) == python.known(b, "PyCFunction_Type")
        turns.hand_over(b.select(is_native, python.address_of(call), 0))
        outcome.value = python.call(function, args, kwargs)
        turns.hand_over(b.value(0))
        python.xdecref(function)
    return outcome.value


def _promote(entries: Value, index: Value, entry: Value) -> None:
    """Move `entry` to the front, unless the list has changed under the call."""
    b, items = entries.b, python.list_items(entries)
    with b.when((index > 0) & (index < read(entries, python.SIZE))), b.when(items[index] == entry):
        with b.loop(index, 0, -1) as i:
            items[i] = items[i - 1]
        items[0] = entry

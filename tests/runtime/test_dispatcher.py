"""The native front of a wrapped function."""

import gc
import sys
import weakref
from types import SimpleNamespace

import pytest

from ostinato.diagnostics import Unsupported
from ostinato.ir import recipe as r
from ostinato.runtime.guards import EXITED, MISS, Dispatcher, GuardedCall, dispatcher


def echo(*given):
    return given


def answering(outcome):
    return SimpleNamespace(call=lambda args, kwargs: outcome)


def only(value):
    """An entry that takes this one argument, and returns it."""
    steps = r.Items((2,), r.ARGS), r.Equals(2, value)
    return GuardedCall(r.Recipe(3, steps, (), (), (), 2), tuple)


def test_the_entry_that_hits_is_counted_and_moves_to_the_front():
    front = Dispatcher(echo)
    one, two, three = front.entries[:] = [only(1), only(2), only(3)]
    assert [front(3), front(2), front(2)] == [3, 2, 2]
    assert front.entries == [two, three, one] and front.replays == 3


def test_the_fallback_learns_which_entries_exited():
    front = Dispatcher(echo)
    front.entries.extend([answering(MISS), exiting := answering(EXITED)])
    assert front(1, a=2) == ((1,), {"a": 2}, [exiting]) and front.replays == 0


def test_a_replay_has_no_python_frame():
    front, events = Dispatcher(echo), []
    front.entries.append(only(1))
    front(1)
    sys.setprofile(lambda frame, event, arg: events.append(event))
    front(1)
    sys.setprofile(None)
    assert "call" not in events and front.replays == 2


def test_errors_propagate_and_references_balance():
    front, argument = Dispatcher(lambda *_: 1 / 0), object()
    front.entries.extend([answering(MISS), answering(EXITED)])
    watched = argument, MISS, EXITED, *front.entries
    counts = [sys.getrefcount(obj) for obj in watched]
    with pytest.raises(ZeroDivisionError):
        front(argument, key=argument)
    assert [sys.getrefcount(obj) for obj in watched] == counts


def test_an_entry_may_empty_the_list():
    front = Dispatcher(echo)
    front.entries.extend([only(1), SimpleNamespace(call=lambda *_: front.entries.clear())])
    assert front(2) is None and front.entries == []


def test_a_subclass_has_attributes_and_is_collected():
    class Wrapper(Dispatcher):
        def __init__(self, name):
            self.name = name
            super().__init__(self.otherwise)

        def otherwise(self, args, kwargs, exited):
            return self.name, args

    wrapper = Wrapper("f")
    assert wrapper(1) == ("f", (1,))
    alive = weakref.ref(wrapper)
    del wrapper
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("error", [Unsupported, AttributeError])
def test_without_native_code_every_call_falls_back(monkeypatch, error):
    def refuse():
        raise error("no native code")

    monkeypatch.setattr(dispatcher, "_load", refuse)
    assert Dispatcher(echo)(1, a=2) == ((1,), {"a": 2}, [])

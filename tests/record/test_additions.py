"""`log += [x]` on a list is an append, unless some code gets to see the list."""

import collections
import types

import pytest
import torch
from support.same import calls, compare, replays
from torch import nn

LOG = []


def _to_an_item():
    log = {"loss": []}

    def add(x):
        log["loss"] += [x.sum().item()]

    return add, lambda: log["loss"], lambda new: log.update(loss=new)


def _to_a_variable_key():
    log = collections.defaultdict(list)

    def add(x, name="loss"):
        log[name] += x.tolist()

    return add, lambda: log["loss"], lambda new: log.update(loss=new)


def _to_an_attribute(holder):
    holder.log = []

    def add(x):
        holder.log += (x * 2,) if x.dim() else ()

    return add, lambda: holder.log, lambda new: setattr(holder, "log", new)


def _to_a_cell():
    log = []

    def add(x):
        nonlocal log
        log += [x * 2]

    def put(new):
        nonlocal log
        log = new

    return add, lambda: log, put


def _to_a_global():
    def add(x):
        global LOG
        LOG += [x * 2]

    globals().update(LOG=[])
    return add, lambda: LOG, lambda new: globals().update(LOG=new)


PLACES = {
    "item": _to_an_item,
    "variable key": _to_a_variable_key,
    "attribute": lambda: _to_an_attribute(types.SimpleNamespace()),
    "module's attribute": lambda: _to_an_attribute(nn.Module()),
    "cell": _to_a_cell,
    "global": _to_a_global,
}


@pytest.mark.parametrize("place", PLACES)
def test_a_growing_list_replays_and_a_new_target_is_noticed(place):
    def scenario(wrap):
        add, get, put = PLACES[place]()
        f, seen = wrap(add), []
        for new in ([], [1.0], collections.deque(maxlen=2)):
            put(new)
            calls(f, 3, times=10)
            seen += [list(new), get() is new]
        return seen

    (wrapper,), _ = compare(scenario)
    assert wrapper.stats.replays >= 15


@replays
def test_a_tuple_in_place_of_the_list(wrap):
    log = {"seen": []}

    def add(x):
        log["seen"] += (x + 1,)

    f = wrap(add)
    calls(f, 3)
    log["seen"] = ()
    calls(f, 3)
    return log


@replays
def test_a_list_that_is_also_read(wrap):
    log = {"seen": [1.0]}

    def add(x):
        log["seen"] += [2.0]
        return x * log["seen"][0]

    f, seen = wrap(add), []
    for first in [1.0] * 6 + [3.0]:
        log["seen"] = [first]
        seen.append(f(torch.ones(2)))
    return seen


class _Setter:
    def __set__(self, holder, log):
        vars(holder).update(log=log, first=log[0])


class _WithSetter:
    log = _Setter()


class _WithSetattr:
    def __setattr__(self, name, log):
        vars(self).update(log=log, first=log[0])


@pytest.mark.parametrize("kind", [_WithSetter, _WithSetattr])
def test_code_that_sees_the_store_can_read_the_list(kind):
    def scenario(wrap):
        holder = kind()
        holder.log = log = [1.0]

        def add(x):
            holder.log += [2.0]
            return x * holder.first

        f, seen = wrap(add), []
        for first in [1.0] * 8 + [3.0]:
            log[:] = [first]
            seen.append(f(torch.ones(2)))
        return seen

    compare(scenario)


def test_the_right_side_can_read_the_list():
    class Peek:
        def __radd__(self, log):
            self.first = log[0]
            return log

    def scenario(wrap):
        state = {"log": [1.0]}

        def add(x):
            peek = Peek()
            state["log"] += peek
            return x * peek.first

        f = wrap(add)
        seen = calls(f, 2, times=9)
        state["log"][0] = 3.0
        return seen + calls(f, 2)

    compare(scenario)

"""Reads that no straight run of bytecode shows are guarded all the same."""

import collections.abc
import dataclasses
import decimal
import operator
import sys
import types

import numpy
import pytest
import torch
from support.same import CALLS, calls, compare, outcome, replays, runs_eagerly
from torch import nn

import ostinato

GAIN = 2.0


def around(f, change):
    seen = calls(f, 3)
    change()
    return seen + calls(f, 3)


class Plain:
    pass


@replays
def test_an_attribute_of_a_submodule(wrap):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(3, 3)
            self.head.temperature = 1.0

        def forward(self, x):
            return self.head(x) / self.head.temperature + self.head.training

    model = Net()
    f = wrap(model)
    return around(f, lambda: setattr(model.head, "temperature", 0.5)), around(f, model.head.eval)


@replays
def test_a_tensor_on_a_submodule_is_an_input(wrap):
    layers = nn.Sequential(nn.Tanh())
    layers[0].mask = torch.ones(3)
    return around(wrap(lambda x: x * layers[0].mask), layers[0].mask.zero_)


@replays
def test_an_attribute_that_a_tensor_lacked(wrap):
    weights = [torch.ones(3)]

    def fn(x):
        for weight in weights:
            try:
                x = x * weight.scale
            except AttributeError:
                x = x * weight
        return x

    return around(wrap(fn), lambda: setattr(weights[0], "scale", 3.0))


@replays
def test_a_list_argument_that_is_an_index(wrap):
    f = wrap(lambda x, rows: x[rows])
    return [f(torch.arange(4.0), rows) for rows in [[0, 1]] * CALLS + [[3, 2], [1]]]


@replays
def test_a_list_inside_an_itemgetter(wrap):
    rows = [0, 1]
    take = operator.itemgetter(rows)
    return around(wrap(lambda x: take(x) + 1), rows.reverse)


@replays
def test_what_numpy_does_on_a_division_by_zero(wrap):
    f = wrap(lambda x: x * float(numpy.log(0.0)))
    with numpy.errstate(divide="ignore"):
        seen = calls(f, 3)
    with numpy.errstate(divide="raise"):
        return seen, outcome(f, torch.ones(3))


@replays
def test_functionalize(wrap):
    return calls(wrap(torch.func.functionalize(lambda x: x.clone().add_(1))), 3)


def test_the_first_use_of_an_operator_guards_no_registry():
    library = torch.library.Library("hidden_reads", "DEF")
    for name in ("first", "second"):
        library.define(f"{name}(Tensor x) -> Tensor")
        library.impl(name, torch.neg, "CPU")
    f = ostinato.jit(lambda x: torch.ops.hidden_reads.first(x))
    calls(f, 3)
    torch.ops.hidden_reads.second(torch.ones(3))
    before = f.stats.replays
    calls(f, 3)
    assert f.stats.replays == before + CALLS


@replays
def test_the_dict_of_a_tensor(wrap):
    weight = torch.ones(3)
    weight.scale = 2.0
    return around(wrap(lambda x: x * vars(weight)["scale"]), lambda: setattr(weight, "scale", 3.0))


@replays
def test_a_field_of_a_format_string(wrap):
    config, text = Plain(), ["{0.name}"]
    config.name = "a"
    return around(
        wrap(lambda x: x * len(text[0].format(config))), lambda: vars(config).update(name="abc")
    )


@replays
def test_a_global_through_its_function(wrap):
    scope = {"GAIN": 2.0, "__name__": "other"}
    function = eval("lambda: 0", scope)
    return around(wrap(lambda x: x * function.__globals__["GAIN"]), lambda: scope.update(GAIN=3.0))


@replays
def test_a_module_found_by_its_name(wrap):
    module = types.ModuleType("found_by_name")
    module.gain = 2.0
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "found_by_name", module)
        f = wrap(lambda x: x * sys.modules["found_by_".lower() + "name"].gain)
        return around(f, lambda: setattr(module, "gain", 3.0))


@replays
def test_the_bases_of_a_class(wrap):
    slow, fast = (type("Base", (), {"gain": gain}) for gain in (2.0, 3.0))
    config = type("Config", (slow,), {})()
    f = wrap(lambda x: x * config.gain + isinstance(config, fast))
    return around(f, lambda: setattr(type(config), "__bases__", (fast,)))


@replays
def test_a_class_comes_under_an_abstract_one(wrap):
    thing = type("Mine", (), {})()
    f = wrap(lambda x: x * 2 if isinstance(thing, collections.abc.Sequence) else x)
    return around(f, lambda: collections.abc.Sequence.register(type(thing)))


def test_registering_another_class_costs_no_compile():
    def scenario(wrap):
        f = wrap(lambda x: x * 2 if isinstance(x, collections.abc.Sequence) else x + 1)
        return around(f, lambda: collections.abc.Sequence.register(type("Other", (), {})))

    (wrapper,), _ = compare(scenario)
    assert wrapper.stats.compiles == 1


@replays
def test_a_setting_that_steers_no_operator(wrap):
    f = wrap(lambda x: x * 2 if torch.backends.cudnn.benchmark else x * 3)
    seen = calls(f, 3)
    with torch.backends.cudnn.flags(benchmark=True):
        return seen + calls(f, 3)


@replays
def test_the_exception_that_the_caller_is_handling(wrap):
    f = wrap(lambda x: x * 2 if sys.exc_info()[0] else x * 3)
    seen = calls(f, 3)
    try:
        raise KeyError
    except KeyError:
        return seen + calls(f, 3)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (numpy.float32(0.0), numpy.float32(-0.0)),
        (range(0, 10, 4), range(0, 12, 4)),
        (complex(0.0, 1), complex(-0.0, 1)),
        (frozenset({1}), frozenset({True})),
        ((0.0,), (-0.0,)),
        (decimal.Decimal("1.0"), decimal.Decimal("1.00")),
    ],
)
def test_values_that_are_equal_and_not_the_same(first, second):
    def scenario(wrap):
        f = wrap(lambda x, value: (x + 1, repr(value)))
        return [f(torch.ones(3), value) for value in [first] * CALLS + [second] * CALLS]

    compare(scenario)


@pytest.mark.parametrize("make", [list, dict, lambda: (Plain,) * int("2"), lambda: "ab" * int("2")])
def test_two_equal_objects_become_one(make):
    def scenario(wrap):
        f, a, b = wrap(lambda x, a, b: x * 2 if a is b else x * 3), make(), make()
        return [f(torch.ones(3), a, other) for other in [b] * CALLS + [a] * CALLS + [b]]

    (wrapper,), _ = compare(scenario)
    assert wrapper.stats.replays


@replays
def test_ids_in_a_frozenset(wrap):
    a, b = torch.ones(3), torch.ones(3)
    frozen = frozenset({id(a)})
    f = wrap(lambda x: x * 0 if id(x) in frozen else x * 2)
    return [f(x) for x in [b] * CALLS + [a] * CALLS]


@replays
def test_the_order_of_two_addresses(wrap):
    low, high = sorted((Plain(), Plain()), key=id)
    f = wrap(lambda x, a, b: x * 2 if id(a) < id(b) else x * 3)
    return [f(torch.ones(3), *pair) for pair in [(low, high)] * CALLS + [(high, low)]]


@replays
def test_storing_through_object_what_is_already_there(wrap):
    @dataclasses.dataclass(frozen=True)
    class State:
        dirty: bool = False

    state = State()
    f = wrap(lambda x: object.__setattr__(state, "dirty", True) or x + 1)
    return around(f, lambda: object.__setattr__(state, "dirty", False)), state.dirty


def test_the_length_of_a_long_list_is_one_guard():
    def scenario(wrap):
        items = [float(n) for n in range(50_000)]
        return around(wrap(lambda x: x / len(items)), items.pop)

    (wrapper,), _ = compare(scenario)
    assert all(len(entry.recording.recipe.before) < 1000 for entry in wrapper._cache.entries)
    assert wrapper.stats.replays


@runs_eagerly("would take longer than running it")
def test_an_item_of_a_long_list(wrap):
    items = [float(n) for n in range(5000)]
    return calls(wrap(lambda x: x * items[:2][1]), 3)


@runs_eagerly("inspects the stack")
def test_the_variables_of_the_caller(wrap):
    def fn(x):
        frame = sys._getframe()
        while "gain" not in frame.f_locals:
            frame = frame.f_back
        return x * frame.f_locals["gain"]

    f, seen = wrap(fn), []
    for gain in [2.0] * CALLS + [3.0]:
        seen += [f(torch.ones(3)), gain]
    return seen

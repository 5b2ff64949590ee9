"""Whatever the function reads is guarded: changing it between calls changes the answer."""

import abc
import collections
import contextvars
import dataclasses
import enum
import functools
import logging
import operator
import os
import sys
import threading
import types
import weakref

import numpy
import pytest
import torch
from support.same import calls, compare, replays
from torch import nn

import ostinato

SCALE = 2.0


def change_between_calls(read, change):
    """`read()` gives a number, which `change()` alters once the function is being replayed."""

    def scenario(wrap):
        f = wrap(lambda x: x * read())
        seen = calls(f, 3)
        if hasattr(f, "stats"):
            assert f.stats.replays, f.explain()
        change()
        return seen + calls(f, 3)

    return scenario


class Box:
    def __init__(self, value):
        self.value = value

    @property
    def doubled(self):
        return 2 * self.value

    def __getitem__(self, key):
        return self.value

    def __float__(self):
        return float(self.value)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float


class Forwarding:
    def __init__(self):
        self.store = {"value": 2.0}

    def __getattr__(self, name):
        return self.store[name]


def boxed(read):
    box = Box(2.0)
    return (lambda: read(box)), lambda: setattr(box, "value", 5.0)


def held(holder, read, change):
    return (lambda: read(holder)), lambda: change(holder)


def in_a_set():
    box = Box(2.0)
    boxes = {box}
    return (lambda: sum(b.value for b in boxes)), lambda: setattr(box, "value", 5.0)


def behind_a_weak_reference():
    box = Box(2.0)
    reference = weakref.ref(box)
    return (lambda: reference().value), lambda: setattr(box, "value", 5.0)


def default_argument():
    def read(value=2.0):
        return value

    return read, lambda: setattr(read, "__defaults__", (5.0,))


def function_attribute():
    def read():
        return read.value

    read.value = 2.0
    return read, lambda: setattr(read, "value", 5.0)


def method_patched_on_class():
    class Source:
        def get(self):
            return 2.0

    source = Source()
    return (lambda: source.get()), lambda: setattr(Source, "get", lambda self: 5.0)


def class_swapped():
    class Other(Box):
        doubled = 7.0

    box = Box(2.0)
    return (lambda: box.doubled), lambda: setattr(box, "__class__", Other)


def through_super():
    class Base:
        value = 2.0

    class Derived(Base):
        def get(self):
            return super().value

    return Derived().get, lambda: setattr(Base, "value", 5.0)


def enum_attribute():
    class Mode(enum.Enum):
        FAST = 1

    Mode.FAST.gain = 2.0
    return (lambda: Mode.FAST.gain), lambda: setattr(Mode.FAST, "gain", 5.0)


def tensor_attribute():
    tensor = torch.ones(1)
    return (lambda: getattr(tensor, "gain", 2.0)), lambda: setattr(tensor, "gain", 5.0)


def thread_local():
    local = threading.local()
    local.value = 2.0
    return (lambda: local.value), lambda: setattr(local, "value", 5.0)


def cached_function():
    box = Box(2.0)
    read = functools.cache(lambda: box.value)

    def change():
        box.value = 5.0
        read.cache_clear()

    return read, change


def cached_object():
    settings = functools.lru_cache(maxsize=4)(lambda name: Box(2.0))
    return (lambda: settings("a").value), lambda: setattr(settings("a"), "value", 5.0)


def cached_tensor():
    table = functools.cache(lambda n: torch.ones(n))
    return (lambda: table(3)), lambda: table(3).mul_(2)


def abstract_class():
    class Scaled(abc.ABC):  # noqa: B024
        pass

    box = Box(0)
    return (lambda: 1 + isinstance(box, Scaled)), lambda: Scaled.register(Box)


def replaced_module(read):
    def install(value):
        sys.modules["made_up"] = types.ModuleType("made_up")
        sys.modules["made_up"].value = value

    install(2.0)
    return read, lambda: install(5.0)


def imported_value():
    from made_up import value

    return value


def module_attribute():
    module = types.ModuleType("settings")
    module.value = 2.0
    return (lambda: module.value), lambda: setattr(module, "value", 5.0)


WAYS = {
    "attribute": lambda: boxed(lambda box: box.value),
    "property": lambda: boxed(lambda box: box.doubled),
    "getitem": lambda: boxed(lambda box: box[0]),
    "float": lambda: boxed(float),
    "getattr": lambda: boxed(lambda box: getattr(box, "".join(["val", "ue"]))),
    "vars": lambda: boxed(lambda box: sum(vars(box).values())),
    "dict": lambda: boxed(lambda box: box.__dict__["value"]),
    "format": lambda: boxed(lambda box: float("{0.value}".format(box))),  # noqa: UP030, UP032
    "attrgetter": lambda: boxed(lambda box: operator.attrgetter("value")(box)),
    "map of getattr": lambda: boxed(lambda box: next(map(getattr, [box], ["value"]))),
    "slot": lambda: held(Slotted(2.0), lambda s: s.value, lambda s: setattr(s, "value", 5.0)),
    "asdict": lambda: held(
        Slotted(2.0), lambda s: dataclasses.asdict(s)["value"], lambda s: setattr(s, "value", 5.0)
    ),
    "getattr hook": lambda: held(
        Forwarding(), lambda f: f.value, lambda f: f.store.update(value=5.0)
    ),
    "hasattr": lambda: held(Box(0), lambda b: 1 + hasattr(b, "z"), lambda b: setattr(b, "z", 0)),
    "absent key": lambda: held({}, lambda d: d.get("k", 2.0), lambda d: d.update(k=5.0)),
    "import": lambda: replaced_module(imported_value),
    "sys.modules": lambda: replaced_module(lambda: sys.modules.get("MADE_UP".lower()).value),
    "abstract class": abstract_class,
    "exception": lambda: held(KeyError(2), lambda e: e.args[0], lambda e: setattr(e, "args", [5])),
    "template": lambda: held(
        ("{0.value}", Box(2.0)),
        lambda t: float(t[0].format(t[1])),
        lambda t: setattr(t[1], "value", 5.0),
    ),
    "function name": lambda: held(
        lambda: 0, lambda f: len(f.__name__), lambda f: setattr(f, "__name__", "f")
    ),
    "length": lambda: held([0], len, lambda items: items.append(0)),
    "nested": lambda: held(
        [{"a": [2.0]}], lambda n: n[0]["a"][-1], lambda n: n[0]["a"].append(5.0)
    ),
    "set": lambda: held({1}, lambda s: 1 + (2 in s), lambda s: s.add(2)),
    "deque": lambda: held(collections.deque([1, 2]), lambda d: d[0], lambda d: d.rotate()),
    "ordered": lambda: held(
        collections.OrderedDict(a=1, b=2),
        lambda d: next(iter(d.values())),
        lambda d: d.move_to_end("a"),
    ),
    "array": lambda: held(numpy.ones(3), lambda a: float(a.sum()), lambda a: a.fill(2)),
    "tensor over array": lambda: held(numpy.ones(3, "f4"), torch.from_numpy, lambda a: a.fill(2)),
    "partial": lambda: held(
        functools.partial(round, 2.26, ndigits=0),
        lambda p: p(),
        lambda p: p.keywords.update(ndigits=1),
    ),
    "context variable": lambda: held(
        contextvars.ContextVar("v", default=2.0), lambda v: v.get(), lambda v: v.set(5.0)
    ),
    "namespace": lambda: held(
        types.SimpleNamespace(v=2.0), lambda n: n.v, lambda n: setattr(n, "v", 5.0)
    ),
    "mapping proxy": lambda: held(
        (store := {"v": 2.0}, types.MappingProxyType(store)),
        lambda p: p[1]["v"],
        lambda p: p[0].update(v=5.0),
    ),
    **{
        way.__name__: way
        for way in (
            *(in_a_set, behind_a_weak_reference, default_argument, function_attribute),
            *(method_patched_on_class, class_swapped, through_super, enum_attribute),
            *(tensor_attribute, thread_local, cached_function, module_attribute),
            *(cached_object, cached_tensor),
        )
    },
}


@pytest.mark.parametrize("way", WAYS)
def test_a_change_is_noticed(way):
    compare(lambda wrap: change_between_calls(*WAYS[way]())(wrap))


@replays
def test_global_of_a_callee(wrap):
    globals()["SCALE"] = 2.0
    return change_between_calls(lambda: SCALE, lambda: globals().update(SCALE=3.0))(wrap)


@replays
def test_environment_variable(wrap):
    with pytest.MonkeyPatch.context() as patch:
        read = lambda: float(os.environ.get("GAIN", "2"))  # noqa: E731
        return change_between_calls(read, lambda: patch.setenv("GAIN", "5"))(wrap)


@replays
def test_default_dtype(wrap):
    f = wrap(lambda: torch.ones(2) / 3)
    seen = calls(f)
    torch.set_default_dtype(torch.float64)
    try:
        return seen + calls(f)
    finally:
        torch.set_default_dtype(torch.float32)


@replays
def test_default_device(wrap):
    f = wrap(lambda: torch.ones(2) / 3)
    seen = calls(f)
    with torch.device("meta"):
        return seen, [y.device for y in calls(f)]


@replays
def test_identity_of_arguments(wrap):
    f = wrap(lambda a, b: a + 1 if a is b else a - b)
    x = torch.randn(3)
    return calls(f, 3, 3), [f(x, x) for _ in range(5)], calls(f, 3, 3)


@replays
def test_table_keyed_by_id(wrap):
    first, second = Box(0), Box(0)
    gains = {id(first): 2.0}
    f = wrap(lambda x, box: x * gains.get(id(box), 5.0))
    return [f(torch.randn(2), box) for box in [second] * 6 + [first] * 6]


@replays
def test_module_surgery(wrap):
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh()).requires_grad_(False)
    f, seen = wrap(model), []
    for change in (
        lambda: None,
        lambda: model.append(nn.Softmax(-1)),
        lambda: setattr(model[2], "dim", 0),
        lambda: setattr(model[0], "bias", None),
        lambda: setattr(model[1], "forward", torch.sin),
        lambda: nn.utils.parametrizations.weight_norm(model[0]),
        model.double,
    ):
        change()
        dtype = next(model.parameters()).dtype
        seen += [f(torch.randn(2, 3, dtype=dtype)) for _ in range(6)]
    return seen


@replays
def test_hook_on_every_module(wrap):
    f = wrap(nn.Sequential(nn.Tanh()))
    seen = calls(f, 3)
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: out + 1):
        seen += calls(f, 3)
    return seen + calls(f, 3)


@replays
def test_a_generator_that_is_held_but_not_advanced(wrap):
    box = Box(2.0)
    box.pending = (n for n in range(3))
    return calls(wrap(lambda x: x * box.value if box.pending else x), 3)


@replays
def test_what_only_the_first_call_used_is_forgotten(wrap):
    state, source = {}, iter([2.0])

    def set_up():
        state["gain"] = next(source)

    def fn(x):
        if not state:
            set_up()
        return x * state["gain"]

    return calls(wrap(fn), 3)


@replays
def test_storage_offset(wrap):
    f, line = wrap(lambda x: x.as_strided((2,), (1,), 2) + 0), torch.arange(8.0)
    return [f(line[at : at + 4]) for at in [0] * 6 + [1, 2]]


@replays
def test_patched_tensor_operator(wrap):
    f = wrap(lambda x: x + 1)
    seen = calls(f, 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "__add__", torch.Tensor.__sub__)
        return seen + calls(f, 2)


@replays
def test_closure_of_a_custom_functions_forward(wrap):
    gain = [2.0]

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * gain[0]

    f = wrap(Scale.apply)
    seen = calls(f, 2)
    gain[0] = 5.0
    return seen + calls(f, 2)


def test_logging_is_guarded_by_its_answer_alone(caplog):
    def fn(x):
        logging.getLogger("tests.quiet").debug("called")
        return x + 1

    f = ostinato.jit(fn)
    for n in range(8):
        logging.getLogger(f"tests.other{n}").info("elsewhere")
        f(torch.ones(2))
    assert (f.stats.replays, f.stats.compiles) == (5, 1)
    with caplog.at_level(logging.DEBUG, "tests"), pytest.warns(ostinato.EagerWarning):
        calls(f, 2, times=3)
    assert caplog.messages.count("called") == 3


def test_the_end_of_a_long_chain_is_guarded():
    last = head = types.SimpleNamespace(gain=2.0, following=None)
    for _ in range(400):
        head = types.SimpleNamespace(gain=1.0, following=head)

    def read():
        node, gain = head, 1.0
        while node:
            node, gain = node.following, gain * node.gain
        return gain

    f = ostinato.jit(lambda x: x * read())
    assert [f(torch.ones(1)).item() for _ in range(5)] == [2.0] * 5 and f.stats.replays
    assert max(map(len, f._cache.entries[0].recording.labels.values())) < 2100
    last.gain = 3.0
    assert f(torch.ones(1)).item() == 3.0


def test_vmap_guards_no_table_of_decompositions():
    f, x = ostinato.jit(lambda x: torch.vmap(torch.dot)(x, x)), torch.randn(4, 3)
    for _ in range(5):
        torch.testing.assert_close(f(x), (x * x).sum(1))
    assert not any(
        "decomposition_table" in each for each in f._cache.entries[0].recording.labels.values()
    )

"""The ways in which one object can hold another, as templates of source text.

In a template, `{h}` is the holder, `{v}` what it holds, and `{n}` a name of its own.
"""

from dataclasses import dataclass

PRELUDE = """
import builtins, collections, contextvars, copy, dataclasses, enum, functools, inspect, operator
import threading, types, weakref
import numpy, torch
from torch import nn

fetch, put = getattr, setattr


def same(thing):
    return thing


def made(thing, **attributes):
    for name, value in attributes.items():
        object.__setattr__(thing, name, value)
    return thing
"""


@dataclass(frozen=True)
class Holder:
    """`make` is an expression, which may use what `defines` has defined."""

    make: str
    reads: tuple[str, ...]
    #: Statements that replace what it holds. An immutable holder has none.
    writes: tuple[str, ...] = ()
    defines: str = ""
    #: If `reads` has a "match", the pattern that binds `found`.
    pattern: str = ""


_BY_NAME = (
    "{h}.{n}",
    "{h}.{n}",
    "getattr({h}, '{n}')",
    "getattr({h}, '{n}'.upper().lower(), None)",
    "fetch({h}, '{n}')",
    "builtins.getattr({h}, '{n}')",
    "operator.attrgetter('{n}')({h})",
    "operator.methodcaller('__getattribute__', '{n}')({h})",
    "list(map(getattr, [{h}], ['{n}']))[0]",
    "list(map(fetch, [{h}], ['{n}']))[0]",
    "functools.partial(getattr, {h})('{n}')",
    "({h}.{n} if hasattr({h}, '{n}') else None)",
)
_OF_INSTANCES = (*_BY_NAME, "object.__getattribute__({h}, '{n}')", "{h}.__getattribute__('{n}')")
_IN_ITS_DICT = (
    *_OF_INSTANCES,
    "vars({h})['{n}']",
    "{h}.__dict__['{n}']",
    "{h}.__dict__.get('{n}')",
    "[v for k, v in vars({h}).items() if k == '{n}'][0]",
)
_COPIED = ("copy.copy({h}).{n}",)
_SETS = ("{h}.{n} = {v}", "setattr({h}, '{n}', {v})", "put({h}, '{n}', {v})")
_FORCES = ("object.__setattr__({h}, '{n}', {v})",)
_BY_KEY = (
    "{h}['{n}']",
    "{h}.get('{n}')",
    "{h}.get('{n}'.upper().lower(), 0)",
    "{h}.__getitem__('{n}')",
    "operator.itemgetter('{n}')({h})",
    "dict({h})['{n}']",
    "(lambda **given: given['{n}'])(**{h})",
    "next(iter({h}.values()))",
    "[v for k, v in {h}.items()][0]",
)
_BY_INDEX = (
    *("{h}[0]", "{h}[-2]", "[*{h}][0]", "next(iter({h}))", "list(reversed({h}))[1]"),
    *("(lambda a, b: a)(*{h})", "{h}[len({h}) - 2]"),
)
_CLASS = "class C{n}:\n    pass"


def _class(*body, head=""):
    return "\n    ".join((f"class C{{n}}{head}:", *body))


def _keeps(*body, reads, writes=("{h}.kept{n} = {v}",)):
    """A class whose methods lead to an attribute that the function does not name."""
    return Holder("made(C{n}(), kept{n}={v})", reads, writes, _class(*body))


HOLDERS = (
    Holder(
        "made(C{n}(), {n}={v})",
        (*_IN_ITS_DICT, *_COPIED, "match"),
        (*_SETS, *_FORCES, "vars({h})['{n}'] = {v}", "{h}.__dict__.update({n}={v})"),
        _CLASS,
        "C{n}({n}=found)",
    ),
    Holder("types.SimpleNamespace({n}={v})", _IN_ITS_DICT + _COPIED, _SETS),
    Holder("made(threading.local())", _BY_NAME, _SETS),
    Holder("made(Exception(), {n}={v})", _IN_ITS_DICT, _SETS),
    Holder("made(lambda: 0, {n}={v})", _IN_ITS_DICT, _SETS),
    Holder("made(types.ModuleType('{n}'), {n}={v})", _IN_ITS_DICT, _SETS),
    Holder("made(torch.zeros(1), {n}={v})", _IN_ITS_DICT, _SETS),
    Holder("made(nn.Tanh(), {n}={v})", _IN_ITS_DICT, _FORCES),
    Holder(
        "made(C{n}(), {n}={v})",
        (*_OF_INSTANCES, *_COPIED, "C{n}.{n}.__get__({h})"),
        _SETS + _FORCES,
        _class("__slots__ = ('{n}',)"),
    ),
    Holder(
        "C{n}({v})",
        (*_OF_INSTANCES, "dataclasses.replace({h}).{n}", "match"),
        _FORCES,
        "@dataclasses.dataclass(frozen=True, slots=True)\n" + _class("{n}: object"),
        "C{n}(found)",
    ),
    Holder(
        "C{n}({v})",
        (*_IN_ITS_DICT, "getattr({h}, dataclasses.fields({h})[0].name)", "match"),
        _SETS,
        "@dataclasses.dataclass\n" + _class("{n}: object"),
        "C{n}(found)",
    ),
    # Classes
    Holder("type('C', (), dict({n}={v}))", (*_BY_NAME[:7], "vars({h})['{n}']"), _SETS),
    Holder(
        "type('C', (), dict({n}={v}))()",
        (*_OF_INSTANCES, "type({h}).{n}", "{h}.__class__.{n}"),
        ("type({h}).{n} = {v}", "{h}.__class__ = type('D', (), dict({n}={v}))"),
    ),
    Holder(
        "type('C', (type('B', (), dict({n}={v})),), dict())()",
        (*_OF_INSTANCES, "super(type({h}), {h}).{n}", "type({h}).__mro__[1].{n}"),
        (
            "type({h}).__base__.{n} = {v}",
            "type({h}).__bases__ = (type('D', (), dict({n}={v})),)",
        ),
    ),
    Holder("type('M', (type,), dict({n}={v}))('C', (), dict())", _BY_NAME[:7], _SETS),
    # Steps that run code
    _keeps("{n} = property(lambda self: self.kept{n})", reads=_OF_INSTANCES),
    _keeps("{n} = property(operator.attrgetter('kept{n}'))", reads=_OF_INSTANCES),
    _keeps("def {n}(self): return self.kept{n}", reads=("{h}.{n}()", "C{n}.{n}({h})")),
    _keeps("def __call__(self): return self.kept{n}", reads=("{h}()", "operator.call({h})")),
    _keeps("def __getitem__(self, key): return self.kept{n}", reads=("{h}[0]", "{h}['a']")),
    _keeps("def __iter__(self): yield self.kept{n}", reads=("[*{h}][0]", "next(iter({h}))")),
    _keeps("def __neg__(self): return self.kept{n}", reads=("(-{h})", "operator.neg({h})")),
    _keeps("def __radd__(self, other): return self.kept{n}", reads=("(1 + {h})", "sum([{h}])")),
    _keeps(
        "def __getattr__(self, name): return object.__getattribute__(self, 'kept' + name)",
        reads=_BY_NAME[:7],
    ),
    _keeps(
        "def __getattribute__(self, name): return super().__getattribute__('kept{n}')",
        reads=_BY_NAME[:7],
    ),
    _keeps(
        "class Part:",
        "    def __get__(self, owner, kind): return owner.kept{n}",
        "{n} = Part()",
        reads=_OF_INSTANCES,
    ),
    # Modules of torch
    Holder(
        "nn.ModuleDict(dict(head=made(nn.Tanh(), {n}={v})))",
        ("{h}.head.{n}", "{h}['head'].{n}", "{h}.get_submodule('head').{n}"),
        ("made({h}.head, {n}={v})", "{h}.head = made(nn.Tanh(), {n}={v})"),
    ),
    Holder(
        "nn.Sequential(made(nn.Tanh(), {n}={v}))",
        ("{h}[0].{n}", "{h}[-1].{n}", "next({h}.children()).{n}", "[m.{n} for m in {h}][0]"),
        ("made({h}[0], {n}={v})", "{h}[0] = made(nn.Tanh(), {n}={v})"),
    ),
    # Containers
    *(
        Holder(
            kind + "({n}={v})",
            (*_BY_KEY, "match"),
            ("{h}['{n}'] = {v}", "{h}.update({n}={v})"),
            pattern="{{'{n}': found}}",
        )
        for kind in ("dict", "collections.OrderedDict", "collections.UserDict")
    ),
    Holder("collections.defaultdict(list, {n}={v})", _BY_KEY, ("{h}['{n}'] = {v}",)),
    Holder("collections.ChainMap(dict({n}={v}))", _BY_KEY, ("{h}.maps[0]['{n}'] = {v}",)),
    Holder("types.MappingProxyType(dict({n}={v}))", _BY_KEY),
    Holder("[{v}, 0]", (*_BY_INDEX, "{h}[:1][0]", "match"), ("{h}[0] = {v}",), "", "[found, _]"),
    Holder("collections.deque([{v}, 0])", _BY_INDEX, ("{h}[0] = {v}",)),
    Holder("({v}, 0)", (*_BY_INDEX, "match"), pattern="(found, _)"),
    Holder("collections.namedtuple('T', '{n} other')({v}, 0)", _BY_INDEX + _BY_NAME),
    # Functions
    Holder(
        "(lambda kept: lambda: kept)({v})",
        ("{h}()", "{h}.__closure__[0].cell_contents"),
        ("{h}.__closure__[0].cell_contents = {v}",),
    ),
    Holder(
        "lambda kept={v}: kept", ("{h}()", "{h}.__defaults__[0]"), ("{h}.__defaults__ = ({v},)",)
    ),
    Holder("lambda *, kept={v}: kept", ("{h}()",), ("{h}.__kwdefaults__['kept'] = {v}",)),
    Holder(
        "eval('lambda: {n}', dict({n}={v}, __name__='m'))",
        ("{h}()", "{h}.__globals__['{n}']", "{h}.__globals__.get('{n}'.upper().lower())"),
        ("{h}.__globals__['{n}'] = {v}",),
    ),
    Holder(
        "functools.partial(same, thing={v})",
        ("{h}()", "{h}.keywords['thing']"),
        ("{h}.keywords['thing'] = {v}",),
    ),
    Holder("types.MethodType(same, [{v}])", ("{h}()[0]", "{h}.__self__[0]"), ("{h}()[0] = {v}",)),
    Holder("contextvars.ContextVar('{n}')", ("{h}.get()",), ("{h}.set({v})",)),
)

#: Values that a program must tell apart, and expressions that turn one of them into a number.
LEAVES = (
    (("2.0", "3.0", "2", "numpy.float32(2)"), ("{v}", "float({v})", "len(repr({v})) + {v}")),
    (("1", "True", "1.0", "5"), ("{v} + len(str({v}))", "isinstance({v}, bool) + {v}")),
    (("0.0", "-0.0", "numpy.float32(0)", "-numpy.float32(0)"), ("len(f'{{{v}}}')",)),
    (("'relu'", "'gelu '", "b'relu'"), ("len({v})", "({v} == 'relu') + 1", "len('%r' % {v})")),
    (("range(0, 10, 4)", "range(0, 12, 4)"), ("{v}.stop",)),
    (("None", "0", "()", "[]"), ("({v} is None) + len(repr({v}))",)),
    (("[1]", "[1, 2]", "(1,)", "dict(a=1, b=2, c=3)"), ("len({v})", "sum(1 for _ in {v})")),
    (("{1}", "{1, 2}", "frozenset({3})"), ("max({v})", "(2 in {v}) + len({v})")),
    (("torch.ones(3)", "torch.arange(3.0)", "torch.zeros(1)"), ("{v}", "{v}.sum()")),
    (("nn.Tanh()", "nn.Tanh().eval()"), ("{v}.training + 1",)),
    (("numpy.ones(2)", "numpy.zeros(2)"), ("float({v}[0])", "float({v}.sum())")),
    (("1j", "-1j", "complex(-0.0, 1)"), ("len(repr({v}))",)),
)

"""Corners of Python in which gates or regions have changed what a program sees."""

import ast
import sys

import pytest
import torch
from scripts.checking import check_outlined, check_replayed
from scripts.writer import Script
from support import outlining

from ostinato.record.bytecode.stores import loads_after_stores
from ostinato.wrappers.regions import source
from ostinato.wrappers.regions.variables import Variables

CORNERS = {
    "a callee's error keeps its caller's line": """
def inner(x):
    return x + torch.ones(3)
def outer(x):
    import math
    for _ in range(1):
        yield inner(x)
try:
    list(outer(shared))
except RuntimeError as error:
    note(error)
""",
    "an error that is raised again keeps both lines": """
try:
    try:
        shared + torch.ones(3)
    except RuntimeError as error:
        import math
        raise error
except RuntimeError as error:
    note(error)
""",
    "an exception is frozen, or false": """
for kind in (Frozen, Empty):
    try:
        raise kind(1)
    except Exception as error:
        import math
        note(error)
""",
    "a default value assigns a variable": "f = lambda a=(y := 2): a\nnote(y)",
    "a comprehension in a default value hides no global": """
def f():
    g = lambda given=[count for count in range(3)]: given
    return g(), count
note(f())
""",
    "an annotation holds an operation": "def f():\n    x: int | None = 1\n    return x\nnote(f())",
    "a finaliser sees the line that dropped its object": """
import sys
class Dropped:
    def __del__(self):
        log.append(sys._getframe(1).f_lineno)
def f():
    Dropped()
    return 1
f()
""",
    "a function is declared global": """
def make(scale):
    global made
    def made(x):
        return lambda: x * scale
make(2)
note(made(shared))
""",
    "a closure reads a variable that is unbound": """
def f():
    def g():
        return x * 2
    g()
    x = 1
try:
    f()
except NameError as error:
    note(error)
""",
    "super is another function": """
class Child(Box):
    def mix(self):
        return super()
super = lambda: 5
note(Child().mix())
""",
}


@pytest.mark.parametrize("way", outlining.WAYS_TO_CUT)
@pytest.mark.parametrize("corner", CORNERS)
def test_a_corner(corner, way):
    assert check_outlined(Script(CORNERS[corner], is_wrapped=False), way)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="type parameters came with Python 3.12")
def test_generic_functions_and_methods_replay():
    text = """
class Child[T](Box):
    def mix[U: torch.Tensor](self, x: U) -> U:
        print(T, U)
        return (super().mix(x) * 2 + 1).tanh()
@wrap
def step[T](x: T) -> T:
    type Alias = list[T]
    print(T, Alias.__value__)
    return child.mix(x)
child = Child()
for _, x, *_ in feed:
    note(step(x))
"""
    assert check_replayed(Script(text, is_wrapped=True))


def test_a_frozen_exception_passes_through_a_recording():
    text = """
@wrap
def step(i, x):
    print(i)
    y = (x * 2 + 1).tanh()
    if i in (0, 9):
        raise Frozen(i)
    return y * x
for i, x, *_ in feed:
    try:
        note(step(i, x))
    except Frozen as error:
        note(error)
"""
    check_replayed(Script(text, is_wrapped=True))


@pytest.mark.parametrize(
    "data",
    [
        "\ufeffdef f(é):\r\n\tü = 'ß' * 2; y = é * 2\r\n\treturn ü, y\r\n".encode(),
        "# coding: latin-1\n\fdef f(é):\n  ü = 'ß' * 2; y = é * 2\n  return ü, y".encode("latin-1"),
    ],
    ids=["bom-crlf-tabs", "latin-1"],
)
def test_functions_in_unusual_files_are_outlined(tmp_path, data):
    (path := tmp_path / "unusual.py").write_bytes(data)
    outliner, scope = outlining.Outlining(outlining.statements), {}
    exec(outliner.functions_in(compile(data, str(path), "exec"), scope), scope)
    assert scope["f"](torch.tensor(2)) == ("ßß", 4)
    assert len(outliner.ran) == 3


@pytest.mark.parametrize(
    ("body", "dead"),
    [
        ("a = b = 1\n return a", "b"),
        ("a = b = 1\n a = 2\n return a, b", "a"),
        ("a = b = 1\n if g(): a = 2\n return a", "b"),
        ("a = b = 1\n try: a = b = g()\n finally: g(a)\n b = 2\n return b", "b"),
        ("a = b = 1\n del a", "b"),
        ("a = b = 1\n a = 2\n return lambda: a", "b"),
        ("a = b = 1\n return g('@a > 0')", "b"),
        ("a = b = 1\n return locals()", ""),
    ],
)
def test_which_variables_are_dead_after_the_first_statement(body, dead):
    (header,) = (tree := ast.parse(f"def f():\n {body}")).body
    (code,) = source.nested_in(compile(tree, "<test>", "exec"))
    variables = Variables(source.Definition(code, header.body, header, frozenset()))
    assert variables.dead_after(header.body[:1]) == set(dead)


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ("x = 1\n return x", 1),
        ("x = x + 1", 0),
        ("if c: x = 1\n return x", 0),
        ("if c: x = 1\n else: x = 2\n return c(c(x))", 1),
        ("for x in c: c(x)\n return x", 1),
        ("try: x = c()\n except: c(x)", 0),
        ("x = 1\n del x\n return x", 0),
    ],
)
def test_which_loads_of_a_global_follow_a_store(body, count):
    (code,) = source.nested_in(compile(f"def f(c):\n global x\n {body}", "<test>", "exec"))
    assert len(loads_after_stores(code)) == count

import itertools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ostinato.ir.polynomial import Domain, Unknown, typical
from ostinato.ir.sizes import evaluate, parse, show

TEXTS = [
    "s0*s1",
    "(s0 + 1)//2",
    "max(1, s0 - 4)",
    "s0 % 4 == 0",
    "s0 - 2*s1",
    "-(s0//2)",
    "1/s0",
    "s0**-0.5",
    "3*s0**2",
    "s0*1.0",
    "s0//s1",
    "s0*(s1 % 3)",
    "int(s0*1.5//1)",
    "math.ceil(s0/100*25)",
    "s0//3//-2",
    "round(s0*0.1 + 0.5) % -3",
    "round(s0/3, 1)//0.1",
    "2*(s0 + 1)*(s1 + 1)*(s0//2)",
    "2**(s0 - 1).bit_length() ^ s1",
    "1/2*s0",
    "s0 > 1 and not s1 == 2 or s0 == 3",
]


@pytest.mark.parametrize("text", TEXTS)
def test_an_expression_means_what_python_does_and_reads_back(text):
    expr = parse(text)
    assert parse(show(expr)) == expr
    for s0, s1 in itertools.product((1, 4, 7), (2, 3)):
        sizes = {"s0": s0, "s1": s1}
        expected = eval(text, {"math": math, **sizes})
        assert evaluate(expr, sizes) == expected == eval(show(expr), {"math": math, **sizes})
        assert type(evaluate(expr, sizes)) is type(expected)


@pytest.mark.parametrize("text", ["f(1)", "s0.x", "9**9**9", "1/0", "[1]", "(", "1e999", "'a'"])
def test_other_text_is_refused(text):
    with pytest.raises(ValueError, match="not an expression over sizes"):
        parse(text)


def domain():
    sizes = [(5, 5), (7, 12), (30, 9), (4, 21), (64, 64)]
    return Domain([{"a": a, "b": b} for a, b in sizes])


OPERATIONS = {
    "+": lambda x, y: x + y,
    "-": lambda x, y: x - y,
    "*": lambda x, y: x * y,
    "//": lambda x, y: x // (abs(y) + 1),
    "%": lambda x, y: x % (abs(y) + 1),
    "max": max,
}
TREES = st.recursive(
    st.sampled_from(["a", "b", 1, 2, 4, 6]),
    lambda inner: st.tuples(st.sampled_from(sorted(OPERATIONS)), inner, inner),
    max_leaves=8,
)


def run(tree, symbols):
    if type(tree) is tuple:
        return OPERATIONS[tree[0]](run(tree[1], symbols), run(tree[2], symbols))
    return symbols.get(tree, tree)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(TREES)
def test_polynomials_agree_with_integers_wherever_their_comparisons_do(tree):
    sizes = domain()
    found = run(tree, {name: sizes.symbol(name) for name in "ab"})
    assert sizes.at({"a": 5, "b": 5}).is_inside
    for a, b in itertools.product((2, 3, 5, 16), repeat=2):
        point = sizes.at({"a": a, "b": b})
        if point.is_inside:
            assert point(found) == run(tree, {"a": a, "b": b})


def test_a_coincidence_is_no_equality():
    sizes = domain()
    a, b = sizes.symbol("a"), sizes.symbol("b")
    assert a != b
    assert a != 5
    assert (4 * a * b - 4 * b) // (a - 1) == 4 * b


def test_only_a_typical_value_compares_without_a_guard():
    sizes = domain()
    a = sizes.symbol("a")
    assert typical(a) == 64
    assert sizes.at({"a": 99, "b": 2}).is_inside
    assert not a > 10
    assert not sizes.at({"a": 99, "b": 2}).is_inside


def test_a_size_that_varies_has_no_value():
    with pytest.raises(Unknown):
        range(domain().symbol("a"))

"""Simplifying, bounding and solving sizes agree with Python's integers."""

import contextlib
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ostinato.ir.bounds import Bounds, always
from ostinato.ir.expressions import apply, evaluate, symbol
from ostinato.ir.operations import COMPARISONS, OPERATIONS
from ostinato.ir.sizes import parse, show
from ostinato.record.sizes.facts import Facts, simplified

NAMES = "add add sub mul mul floordiv mod max min".split()
TREES = st.recursive(
    st.sampled_from(["a", "b", "a", "b", -3, -1, 1, 2, 4, 6]),
    lambda inner: st.tuples(st.sampled_from(NAMES), inner, inner),
    max_leaves=7,
)
CONDITIONS = st.tuples(st.sampled_from(COMPARISONS), TREES, TREES)
POINTS = [{"a": a, "b": b} for a, b in itertools.product((0, 1, 2, 3, 4, 6, 7, 12, 50), repeat=2)]
many = settings(max_examples=250, derandomize=True, deadline=None)


def run(tree, leaf, operation):
    if type(tree) is tuple:
        return operation(tree[0], *(run(branch, leaf, operation) for branch in tree[1:]))
    return leaf(tree) if type(tree) is str else tree


def values(tree, least=0):
    """Yield each point at which Python can compute the tree, with what it gives there."""
    for point in (point for point in POINTS if min(point.values()) >= least):
        with contextlib.suppress(ZeroDivisionError):
            yield point, run(tree, point.get, lambda name, *x: OPERATIONS[name].function(*x))


@many
@given(TREES)
def test_a_simplified_size_keeps_its_value_and_its_bounds(tree):
    if expected := list(values(tree)):
        size = run(tree, symbol, simplified)
        least, most = Bounds(least=0).of(size)
        assert parse(show(size)) == size
        for point, value in expected:
            assert least <= evaluate(size, point) == value <= most


@many
@given(CONDITIONS, TREES)
def test_facts_hold_wherever_their_condition_does(condition, tree):
    admitted = [point for point, holds in values(condition, least=2) if holds]
    expected = [(point, value) for point, value in values(tree, least=2) if point in admitted]
    if not expected:
        return
    facts = Facts()
    symbols = {name: facts.new(name, is_given=True) for name in "ab"}
    if (fact := run(condition, symbols.get, simplified)) is not True:
        facts.add(fact)
    size = facts.solved(run(tree, symbols.get, simplified))
    least, most = facts.bounds.of(size)
    for point, value in expected:
        assert least <= evaluate(size, point) == value <= most


@pytest.mark.parametrize(
    ("fact", "size", "simplest"),
    [
        ("a == b", "a*b - b", "a**2 - a"),
        ("4*a*b == 12*a", "a + b", "a + 3"),
        ("a == b + 1", "a", "b + 1"),
        ("a % 2 == 0", "6*(a//2)", "3*a"),
    ],
)
def test_an_equation_is_solved(fact, size, simplest):
    facts = Facts()
    for name in "ab":
        facts.new(name, is_given=True)
    facts.add(parse(fact))
    assert show(facts.solved(parse(size))) == simplest


def test_what_always_holds():
    assert always(parse("a*b + 1 > 0 and a % 3 < 3"))
    assert not always(apply("gt", parse("a*b"), 0))


def test_a_short_text_cannot_ask_for_a_long_expression():
    text = "a"
    for _ in range(20):
        text = f"(a + b + c + d + 1)**3*(({text})//7)"
    size = parse(text)
    assert size.length < 20_000
    assert evaluate(size, dict.fromkeys("abcd", 1)) == eval(text, dict.fromkeys("abcd", 1))

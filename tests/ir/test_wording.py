"""Conditions on sizes, as a person would write them."""

import itertools
import random

import pytest

from ostinato.diagnostics import Source
from ostinato.ir.sizes import Assumption, evaluate, parse
from ostinato.ir.wording import conditions

NAMES = {"s0": "x.shape[0]", "s1": "y.shape[1]"}


def worded(*texts, names=NAMES):
    return [text for text, _ in conditions([Assumption(parse(text)) for text in texts], names)]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["-s0 <= -1"], ["x.shape[0] >= 1"]),
        (["s1 >= 2", "512 - s1 >= 0", "s1 < 600"], ["2 <= y.shape[1] <= 512"]),
        (["0 == s0 % 4"], ["x.shape[0] % 4 == 0"]),
        (["not s0 - 1 < 3"], ["x.shape[0] >= 4"]),
        (["8*s0 > 20", "s0 <= 3"], ["x.shape[0] == 3"]),
        (["s0 - s1 + 1 <= 0"], ["x.shape[0] + 1 <= y.shape[1]"]),
        (["not (s0 == 1 or s1 > 7)"], ["x.shape[0] != 1", "y.shape[1] <= 7"]),
        (["not s0/s1 < 0.5"], ["not x.shape[0]/y.shape[1] < 0.5"]),
    ],
)
def test_wording(given, expected):
    assert worded(*given) == expected


def test_a_range_has_the_line_of_its_upper_end():
    lines = Source("a.py", 1), Source("a.py", 2)
    assumed = map(Assumption, map(parse, ("s0 >= 2", "s0 <= 9")), lines)
    assert conditions(assumed, {}) == [("2 <= s0 <= 9", lines[1])]


def test_the_words_mean_the_same():
    rng = random.Random(0)

    def condition():
        terms = rng.sample(["s0", "s0", "s1", "s0*s1", "(s0 % 3)", "(s1//2)"], rng.randint(1, 2))
        side = " + ".join(f"{rng.choice([-4, -2, -1, 1, 2, 6])}*{term}" for term in terms)
        sign = rng.choice(["==", "!=", "<", "<=", ">", ">="])
        return f"{rng.choice(['', 'not '])}{side} {sign} {rng.randint(-9, 9)}"

    for _ in range(300):
        texts = [condition(), f"not ({condition()} {rng.choice(['and', 'or'])} {condition()})"]
        texts = [*texts, condition()][: rng.randint(1, 3)]
        code = compile(" and ".join(f"({x})" for x in worded(*texts, names={})), "", "eval")
        parsed = list(map(parse, texts))
        for s0, s1 in itertools.product(range(6), repeat=2):
            sizes = {"s0": s0, "s1": s1}
            assert eval(code, {}, sizes) == all(evaluate(x, sizes) for x in parsed), texts

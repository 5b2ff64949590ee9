"""A changing number that is made into a tensor has eager's dtype, rounding and errors."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.same import compare, outcome

MAKERS = {
    "tensor": lambda n: torch.tensor(n),
    "nested": lambda n: torch.tensor([[n, 0.5], [n + 1, 2]]),
    "by keyword": lambda n: torch.tensor(data=[n]),
    "as_tensor": lambda n: torch.as_tensor([n], dtype=torch.float16),
    "bytes": lambda n: torch.tensor([n], dtype=torch.uint8),
    "LongTensor": lambda n: torch.LongTensor([n, 3]),
    "IntTensor": lambda n: torch.IntTensor((n,)),
    "FloatTensor": lambda n: torch.FloatTensor([[n, 1]]),
    "Tensor": lambda n: torch.Tensor([n]),
    "new": lambda n: torch.ones(1).double().new([n]),
    "new_tensor": lambda n: torch.ones(1).new_tensor([n]),
    "full": lambda n: torch.full((2,), n, dtype=torch.int8),
}
INTEGERS = [*range(20, 32), 0, -1, -129, 256, 2**24 + 1, 2**31, 2**53 + 2**29 + 1, 2**63]
FLOATS = [*(n + 0.7 for n in range(12)), -0.5, -1.5, 255.5, 7e4, 1e19, 1e39, math.inf, -0.0]


def exactly(result):
    return repr((result.dtype, result.tolist())) if isinstance(result, torch.Tensor) else result


@pytest.mark.parametrize("values", [INTEGERS, FLOATS], ids=["int", "float"])
@pytest.mark.parametrize("maker", MAKERS)
def test_one_compile_serves_every_value(maker, values):
    def scenario(wrap):
        f = wrap(MAKERS[maker])
        return [exactly(outcome(f, value)) for value in values]

    (f,), _ = compare(scenario)
    assert f.stats.compiles == 1, f.explain()
    assert f.stats.replays >= 7


@pytest.mark.parametrize(
    "make",
    [
        lambda n: torch.LongTensor(n),
        lambda n: torch.LongTensor(*[n]),
        lambda n: torch.Tensor(n, 2),
        lambda n: torch.ones(1).new(n),
        lambda n: torch.ones(1).new(torch.Size([n])),
    ],
)
def test_a_number_outside_a_list_is_a_size(make):
    def scenario(wrap):
        f = wrap(lambda n: make(n).zero_())
        return [f(2 + n % 3) for n in range(15)]

    compare(scenario)


def test_an_overflow_that_is_caught_holds_only_for_its_value():
    def clipped(n):
        try:
            return torch.tensor([n], dtype=torch.int8)
        except RuntimeError:
            return torch.tensor([127], dtype=torch.int8)

    compare(lambda wrap: [*map(wrap(clipped), [*range(300, 308), 5, 6])])


@pytest.mark.parametrize("size", [lambda n: (), lambda n: (3,), lambda n: (2 + n, 2)])
def test_one_hot_serves_any_classes_and_raises_for_others(size):
    def scenario(wrap):
        f = wrap(lambda y: F.one_hot(y, 50))
        seen = [f(torch.randint(50, size(n))) for n in range(14)]
        return seen, [outcome(f, torch.full(size(0), wrong)) for wrong in (-1, 50)]

    (f,), _ = compare(scenario)
    assert f.stats.compiles == 1, f.explain()
    assert f.stats.replays >= 8


def test_one_hot_that_counts_its_classes():
    def scenario(wrap):
        f = wrap(lambda y: F.one_hot(y))
        return [f(torch.tensor([0, 1 + n // 6])) for n in range(18)]

    compare(scenario)

"""The builder's control flow, calls and values, run as machine code."""

import ctypes
import math
import operator

import pytest
import torch
from support.elementwise import native_map
from support.targets import using_isa

from ostinato import config
from ostinato.cpu import linker, target
from ostinato.cpu.builder import f32, f64, i32, i64, pointer, ptr, void

C_TYPES = {void: None, i64: ctypes.c_int64, f32: ctypes.c_float, f64: ctypes.c_double}


def native(result, *parameters, quick=False):
    """Compile `body(b, *arguments)`, which returns its result. Tensors pass as pointers."""

    def decorate(body):
        def generate(module):
            with module.function("f", result, parameters) as b:
                b.ret(body(b, *b.args))

        types = [C_TYPES.get(type, ctypes.c_void_p) for type in (result, *parameters)]
        function = linker.compile(None, generate, quick=quick).function("f", *types)
        return lambda *args: function(*(a.data_ptr() if torch.is_tensor(a) else a for a in args))

    return decorate


@pytest.mark.parametrize("bounds", [(5,), (0,), (2, 11, 3), (7, 7), (9, 2, -2), (2, 9, -1)])
def test_a_loop_is_a_range(bounds):
    def digits(b, *bounds):
        seen = b.variable(1)
        with b.loop(*bounds) as i:
            seen.value = seen.value * 10 + i
        return seen.value

    expected = int("1" + "".join(map(str, range(*bounds))))
    assert native(i64)(lambda b: digits(b, *bounds))() == expected
    assert native(i64, i64)(lambda b, first: digits(b, first, *bounds[1:]))(bounds[0]) == expected


@pytest.mark.parametrize("quick", [False, True])
def test_while_and_both_arms_of_a_branch(quick, monkeypatch):
    monkeypatch.setattr(config, "starts_unoptimised", lambda: True)

    @native(i64, i64, quick=quick)
    def collatz(b, start):
        n, steps = b.variable(start), b.variable(0)
        with b.while_(lambda: n.value != 1):
            with b.branch(n.value % 2 == 0) as (even, odd):
                with even:
                    n.value //= 2
                with odd:
                    n.value = 3 * n.value + 1
            steps.value += 1
        return steps.value

    assert [collatz(1), collatz(27)] == [0, 111]


def test_return_from_within_a_loop():
    @native(i64, pointer(f32), i64)
    def first_negative(b, x, count):
        with b.loop(count) as i, b.when(x[i] < 0):
            b.ret(i)
        return -1

    x = torch.tensor([1.0, 2.0, -3.0, -4.0])
    assert [first_negative(x, 4), first_negative(x, 2)] == [2, -1]


def test_switch():
    @native(i64, i64)
    def days(b, month):
        found = b.variable(0)
        with b.switch(month) as case:
            for months, length in [((2,), 28), ((4, 6, 9, 11), 30), ((), 31)]:
                with case(*months):
                    found.value = length
        return found.value

    assert [days(month) for month in (1, 2, 4, 11, 12)] == [31, 28, 30, 30, 31]


def test_calls_by_name_and_through_a_stored_pointer():
    @native(f64, f64)
    def twice(b, x):
        once = b.call("cos", f64, x)
        table = b.stack(ptr, 2)
        table[1] = b.symbol("cos")
        return b.call(table[1], f64, once)

    assert twice(1.0) == math.cos(math.cos(1.0))


def test_calls_into_python():
    def generate(module):
        with module.function("box", ptr, [f64]) as b:
            b.ret(b.call("PyFloat_FromDouble", ptr, b.args[0] + 1))

    code = linker.compile(None, generate)
    box = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_double)(code.address("box"))
    assert box(1.5) == 2.5


@pytest.mark.parametrize("isa", target.ISAS)
@pytest.mark.parametrize("lanes", [2, 6, 16])
def test_masked_lanes_load_as_zero(isa, lanes):
    with using_isa(isa):

        @native(f32, pointer(f32), i64)
        def add_up(b, x, count):
            total = b.variable(0, f32.vector(lanes))
            with b.loop(0, count + 1, lanes) as i:
                total.value += x.load(i, mask=b.first(count - i, lanes))
            return total.value.sum()

    x = torch.arange(40.0) - 3
    assert add_up(x, 19) == x[:19].sum()


def test_gather():
    @native(void, pointer(f64))
    def reverse_the_even(b, x):
        x.store(x.load(6 - b.iota(4) * 2))

    x = torch.arange(8, dtype=torch.float64)
    reverse_the_even(x)
    assert x.tolist() == [6, 4, 2, 0, 4, 5, 6, 7]


def test_constant_data_and_fields():
    @native(i64)
    def second_word(b):
        return b.data(bytes([1, 0, 0, 0, 2, 1, 0, 0])).field(4, i32)[0].to(i64)

    assert second_word() == 258


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_comparisons_with_nan(name):
    x, y = torch.cartesian_prod(*[torch.tensor([-1.0, 0.0, -0.0, math.nan])] * 2).T
    compare = getattr(operator, name)
    assert torch.equal(native_map(compare, x, y, dtype=torch.bool), compare(x, y))


def test_a_product_and_a_sum_are_not_contracted():
    third = 1 / 3
    assert native(f64, f64)(lambda b, x: x * 3 - 1)(third) == third * 3 - 1 == 0


def test_constants_keep_their_sign_and_round_as_torch_does():
    for number in (-0.0, 0.1, 1e-45, 1e39, -math.inf):
        found = native(f32)(lambda b, number=number: number)()
        assert repr(found) == repr(torch.tensor(number, dtype=torch.float64).float().item())


@pytest.mark.parametrize(
    "mistake", [lambda x, n: x + n, lambda x, n: n + 0.5, lambda x, n: x & x, lambda x, n: bool(n)]
)
def test_mistakes_are_type_errors(mistake):
    with pytest.raises(TypeError):
        native(void, f32, i64)(lambda b, x, n: mistake(x, n))

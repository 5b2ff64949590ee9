"""A number that is formatted into a local variable is pinned only if the variable is read."""

import sys

import pytest
import torch
from support.same import compare


def unread(x, n):
    message = "It failed."
    message += f" Step {n}, {n / 3:.2f} of the way, had {x.shape[0]} rows: {x.shape}."
    other = f"{n + 1}"
    assert x.dim() == 1, message + other
    return x * n


@pytest.mark.parametrize("sizes_change", [False, True])
def test_a_message_that_is_not_read_needs_one_compile(sizes_change):
    def scenario(wrap):
        f = wrap(unread)
        return [f(torch.randn(4 + n * sizes_change), n) for n in range(16)]

    (f,), messages = compare(scenario)
    assert (f.stats.compiles, messages) == (1, []) and f.stats.replays >= 10


def test_one_that_is_read_now_and_then_is_right():
    def fn(x, n):
        line = f"step {n:3d}: {x.sum().item():.1f}"
        return line if n % 6 == 5 else None

    (f,), _ = compare(lambda wrap: [f(torch.randn(2), n) for f in [wrap(fn)] for n in range(30)])
    assert f.stats.replays >= 15


class Length:
    def __add__(self, text):
        return len(text)

    __radd__ = __add__

    def __format__(self, spec):
        return spec


def callers_text():
    return sys._getframe(1).f_locals["text"]


BODIES = [
    "text = f'{n}'; return text",
    "text = f'a{n}b{(n, 1)}'; text += '.'; return text",
    "text = f'{n}'; return locals()['text']",
    "text = f'{n}'; return callers_text()",
    "text = f'{n}'; return (lambda: text)()",
    "text = other = f'{n}'; return other",
    "text, other = f'{n}', 1; return text",
    "other, text = 1, f'{n}'; return text",
    "text = (other := f'{n}'); return text",
    "text = f'{n}' if x.dim() else ''; return text",
    "log = []; text = log; text += f'{n}'; return log",
    "log = []; text = log.append(f'{n}'); return log",
    "text = Length() + f'{n}'; return text",
    "text = f'{n}' + Length(); return text",
    "text = f'{Length():{n}}'; return text",
    "text = f'{n:c}'; return text",
]


@pytest.mark.parametrize("is_size", [False, True])
@pytest.mark.parametrize("body", BODIES)
def test_a_text_that_gets_out_has_the_right_number(body, is_size):
    scope = {"Length": Length, "callers_text": callers_text, "__name__": __name__}
    head = "def fn(x): n = x.shape[0]; " if is_size else "def fn(x, n): "
    exec(compile(head + body, __file__, "exec"), scope)

    def scenario(wrap):
        f = wrap(scope["fn"])
        return [f(torch.ones(n)) if is_size else f(torch.ones(1), n) for n in range(4, 11)]

    compare(scenario)

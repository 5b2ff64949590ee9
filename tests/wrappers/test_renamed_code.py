"""A function whose code is a copy under another name, as libraries make per class, has regions."""

import types

import torch
from support.same import calls, compare


class Base:
    __gain = 2

    def step(self, x):
        y = (x * self.__gain).sin() + 1
        print(end="")
        return y.cos() * 3 + y, (lambda: None).__qualname__


def test_a_renamed_copy_replays_in_regions():
    code = Base.step.__code__.replace(co_name="Child.step", co_qualname="Child.step")
    step = types.MethodType(types.FunctionType(code, globals()), Base())
    (wrapper,), _ = compare(lambda wrap: calls(wrap(step), torch.Size([2]), times=12))
    assert wrapper.stats.region_replays

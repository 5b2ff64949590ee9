"""Calls that the recorder must leave alone: once refused, they run with none of its modes."""

import importlib
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from support.same import CALLS, calls, compare, runs_eagerly
from torch.overrides import has_torch_function
from torch.utils.flop_counter import FlopCounterMode

import ostinato


@runs_eagerly("such as torch.cond")
def test_cond(wrap):
    f = wrap(lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)))
    return calls(f, 3)


@runs_eagerly("starts torch.compile")
def test_a_function_that_must_compile_whole(wrap):
    compiled = torch.compile(lambda x: x.sin() + 1, backend="eager", fullgraph=True)
    return calls(wrap(lambda x: compiled(x * 2)), 3)


@runs_eagerly("print()")
def test_a_refusal_inside_inference_mode(wrap):
    def fn(x):
        with torch.inference_mode():
            print(end="")
            y = x + 1
        return x * y

    return calls(wrap(fn), 3)


@pytest.mark.filterwarnings("ignore::ostinato.EagerWarning")
def test_the_modes_come_off_from_beneath_the_users():
    def refused(x):
        with FlopCounterMode(display=False) as counter:
            print(end="")
            x @ x
        return counter.get_total_flops(), has_torch_function((x,))

    assert ostinato.jit(refused)(torch.ones(2, 2)) == (16, False)
    assert not has_torch_function((torch.ones(1),))


def test_a_refusal_between_a_changing_number_and_its_backward():
    def scenario(wrap):
        def step(x, scale):
            loss = (F.leaky_relu(x * scale, scale).add(x, alpha=scale) / scale).sum()
            if scale > CALLS:
                print(end="")
            return torch.autograd.grad(loss, x)

        f = wrap(step)
        return [f(torch.randn(3, requires_grad=True), n + 0.5) for n in range(CALLS + 3)]

    compare(scenario)


@pytest.mark.parametrize("register", ["register_prehook", "register_hook"])
def test_a_hook_put_on_an_accumulator_after_compiling(register):
    def scenario(wrap):
        weight, log = torch.ones(3, requires_grad=True), []

        def step(x):
            weight.grad = None
            (weight * x).sum().backward()

        f = wrap(step)
        calls(f, 3)
        node = torch.autograd.graph.get_gradient_edge(weight).node
        calls(f, 3, times=1)
        getattr(node, register)(lambda *_: log.append(1))
        calls(f, 3, times=2)
        del node
        calls(f, 3, times=3)
        return log, weight.grad

    (f,), (message,) = compare(scenario)
    assert "a hook that was put on a node" in message
    assert f.stats.replays >= 6


@pytest.mark.filterwarnings("ignore::ostinato.EagerWarning")
def test_a_module_that_the_call_imports_keeps_no_patch(tmp_path, monkeypatch):
    text = "from torch.overrides import has_torch_function\nfrom warnings import warn\n"
    (tmp_path / "imported_meanwhile.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    ostinato.jit(lambda: importlib.import_module("imported_meanwhile") and None)()
    module = sys.modules.pop("imported_meanwhile")
    assert module.has_torch_function is has_torch_function
    assert module.warn is warnings.warn


@runs_eagerly("swaps two tensors")
def test_swapping_tensors(wrap):
    def swapped(x):
        a, b = x + 1, x * 3
        torch.utils.swap_tensors(a, b)
        return a

    return calls(wrap(swapped), 3)


@runs_eagerly("makes the tensor subclass")
def test_constructing_a_subclass(wrap):
    class Tagged(torch.Tensor):
        pass

    return calls(wrap(lambda x: Tagged(x + 1).sum().item()), 3)

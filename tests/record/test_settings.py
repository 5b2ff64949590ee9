"""A recording holds only under the settings of torch that it was made under."""

import contextlib
import functools

import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import ostinato
from ostinato._torch import ambient
from ostinato.ir import recipe as r
from ostinato.runtime.guards import GuardedCall, shortcuts


@contextlib.contextmanager
def setting(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def switched(switch):
    switch(True)
    try:
        yield
    finally:
        switch(False)


def warmed(function, x, wrap=ostinato.jit):
    f = wrap(function)
    for _ in range(5):
        f(x)
    return f


def through_the_backend(function):
    return torch.compile(function, backend="ostinato")


@pytest.mark.parametrize("wrap", [ostinato.jit, through_the_backend])
@pytest.mark.parametrize("first", [False, True])
def test_flushing_denormals_is_followed_both_ways(first, wrap):
    def logarithm(p):
        return (p + 1e-40).log()

    f, p = wrap(logarithm), torch.tensor([0.0, 0.5])
    for flush in (first, not first):
        with switched(torch.set_flush_denormal) if flush else contextlib.nullcontext():
            for _ in range(5):
                torch.testing.assert_close(f(p), logarithm(p))


def test_code_compiled_while_flushing_is_not_run_without():
    def logarithm(p):
        return (p + 1e-40).log()

    p = torch.tensor([0.0, 0.5], requires_grad=True)
    traced = ostinato.trace(logarithm, (p.detach(),))
    f = warmed(lambda p: (p * 1e-40 * 1e30).sum(), p)
    loss = f(p)
    with switched(torch.set_flush_denormal):
        assert [traced(p.detach())[0] for _ in range(3)] == [-torch.inf] * 3
        loss.backward()
    torch.testing.assert_close(traced(p.detach()), logarithm(p.detach()))
    assert torch.autograd.grad(f(p), p)[0].all()


def test_an_operator_that_determinism_forbids_raises():
    f = warmed(lambda x: x.clone().put_(torch.tensor([0, 0]), x[:2]), torch.ones(3))
    assert f.stats.replays
    with switched(torch.use_deterministic_algorithms), pytest.raises(RuntimeError, match="determ"):
        f(torch.ones(3))


def product(x):
    return x @ x


def convolution(x):
    return F.conv2d(x, x)


def attention(x):
    return F.scaled_dot_product_attention(x, x, x)


onednn = torch.backends.mkldnn


@pytest.mark.parametrize(
    ("function", "change"),
    [
        (product, lambda: setting(onednn.matmul, "fp32_precision", "bf16")),
        (product, lambda: setting(onednn, "enabled", False)),
        (convolution, lambda: setting(onednn.conv, "fp32_precision", "bf16")),
        (convolution, lambda: torch.backends.nnpack.flags(enabled=False)),
        (attention, lambda: switched(torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp)),
    ],
)
def test_a_switch_is_guarded_only_where_an_operator_consults_it(function, change):
    x = torch.ones(1, 1, 4, 4)
    wrappers = warmed(function, x), warmed(torch.sin, x)
    before = [f.stats.replays for f in wrappers]
    with change():
        for f in wrappers:
            f(x)
    assert all(before) and [f.stats.replays for f in wrappers] == [before[0], before[1] + 1]


@pytest.mark.parametrize(
    "change",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("cpu"),
        lambda: FlopCounterMode(display=False),
        lambda: torch._functorch.vmap.vmap_increment_nesting(2, "error"),
        torch.autograd.forward_ad.dual_level,
        lambda: torch.autograd.set_detect_anomaly(True),
        torch.autograd.graph.save_on_cpu,
        lambda: switched(torch.set_flush_denormal),
        lambda: switched(lambda on: torch.set_default_dtype(torch.double if on else torch.float)),
        lambda: switched(torch.use_deterministic_algorithms),
        lambda: setting(onednn, "enabled", False),
        lambda: torch.backends.nnpack.flags(enabled=False),
        lambda: setting(torch.backends, "fp32_precision", "tf32"),
        lambda: setting(onednn.matmul, "fp32_precision", "bf16"),
        lambda: setting(onednn.conv, "fp32_precision", "bf16"),
        lambda: setting(onednn.rnn, "fp32_precision", "bf16"),
    ],
)
def test_each_shortcut_says_what_its_getter_does(change):
    assert all(map(shortcuts.find, ambient.WITNESSES))
    read = shortcut_reader()
    before = read()
    with change():
        assert read() == [probe() for probe in ambient.WITNESSES] != before
        read_from_inside = shortcut_reader()
    assert read_from_inside() == before


def test_a_shortcut_notices_torchscripts_tracer():
    read, seen = shortcut_reader(), []
    torch.jit.trace(lambda x: seen.append(read()) or x + 1, torch.ones(1), check_trace=False)
    at = list(ambient.WITNESSES).index(torch._C._is_tracing)
    assert (seen[0][at], read()[at]) == (True, False)


def shortcut_reader():
    slots = range(2, 2 + len(ambient.WITNESSES))
    steps = tuple(r.Apply(slot, probe, ()) for slot, probe in zip(slots, ambient.WITNESSES))
    recipe = r.Recipe(100, steps, (), (), (r.Pack(99, list, tuple(slots)),), 99)
    return functools.partial(GuardedCall(recipe, tuple).call, (), {})


def test_the_new_way_to_set_a_precision_does_not_stop_replay():
    with setting(torch.backends.cuda.matmul, "fp32_precision", "tf32"):
        assert warmed(product, torch.ones(4, 4)).stats.replays

"""Compares a function with eager at sizes that keep changing."""

import torch

import ostinato


def assert_native_at(fn, arguments, sizes, differentiate=0, compiles=1):
    """Check `fn(*arguments(*each))` for each of `sizes`, and that no ATen call is left in it.

    The gradients of the first `differentiate` arguments are taken within the call.
    """

    def call(*args):
        leaves = [each.detach().requires_grad_() for each in args[:differentiate]]
        with torch.set_grad_enabled(bool(leaves)):
            found = fn(*leaves, *args[differentiate:])
            grads = torch.autograd.grad(found.sin().sum(), leaves) if leaves else ()
        return found.detach(), *grads

    torch.manual_seed(0)
    wrapped = ostinato.jit(call)
    for each in [*sizes[:3], *sizes]:
        args = arguments(*each)
        got, expected = wrapped(*args), call(*args)
        torch.testing.assert_close(got, expected, atol=2e-5, rtol=1e-4, equal_nan=True)
        assert [x.stride() for x in got] == [x.stride() for x in expected]
    text = wrapped.explain()
    assert wrapped.stats.compiles + wrapped.stats.cache_hits == compiles, text
    assert wrapped.stats.replays >= len(sizes) - 1 and " 0 ATen calls" in text, text
    return wrapped

"""The rules with which `GradScaler` unscales gradients and updates its scale, against eager."""

import torch
from support.same import compare


def test_a_gradient_that_is_not_finite_skips_the_step():
    def scenario(wrap):
        weights = [torch.ones(size, requires_grad=True) for size in (3, 40)]
        optimizer, scaler = (
            torch.optim.SGD(weights, 0.1),
            torch.amp.GradScaler("cpu", growth_interval=3),
        )

        @wrap
        def step(x):
            optimizer.zero_grad()
            scaler.scale((weights[0] * x[:3]).sum() + weights[1] @ x[3:]).backward()
            scaler.step(optimizer)
            scaler.update()
            return [weight.grad for weight in weights]

        inputs = torch.randn(14, 43)
        inputs[6, 0], inputs[8, 42], inputs[10, 7], inputs[12, 1] = (
            torch.inf,
            torch.nan,
            -1e38,
            1e38,
        )
        return [step(x) for x in inputs], weights, scaler.get_scale()

    (f,), _ = compare(scenario)
    assert f.stats.replays >= 8 and "_amp_" not in f.explain(), f.explain()

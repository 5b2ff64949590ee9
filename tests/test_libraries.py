"""Other people's programs, unmodified, at tiny sizes and with random weights."""

import pytest
import torch
from support.same import CALLS, replays
from torch import nn


def tokens():
    mask = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    return {"input_ids": torch.randint(3, 50, (2, 6)), "attention_mask": mask}


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=50, **sizes, **heads))


@replays
def test_transformers_training_with_a_schedule_inside(wrap):
    from transformers import get_cosine_schedule_with_warmup

    model = llama()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = get_cosine_schedule_with_warmup(optimizer, 2, 20)

    def step(batch):
        loss = model(**batch, labels=batch["input_ids"]).loss
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        return loss.item()

    f = wrap(step)
    return [f(tokens()) for _ in range(CALLS)], dict(model.state_dict())


@replays
def test_transformers_generation_with_a_static_cache(wrap):
    model = llama().eval()
    model.forward = wrap(model.forward)
    options = {"max_new_tokens": 9, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(**tokens(), **options, cache_implementation="static")


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="Pyro needs TorchScript to import")
@replays
def test_pyro_inference(wrap):
    import pyro
    from pyro.distributions import Normal
    from pyro.infer import SVI, Trace_ELBO, autoguide

    def model(x, y):
        weight = pyro.sample("weight", Normal(torch.zeros(3), 1.0).to_event(1))
        with pyro.plate("data", len(x)):
            pyro.sample("y", Normal(x @ weight, 1.0), obs=y)

    pyro.clear_param_store()
    inference = SVI(model, autoguide.AutoNormal(model), pyro.optim.Adam({}), Trace_ELBO())
    f, data = wrap(inference.step), (torch.randn(5, 3), torch.randn(5))
    return [f(*data) for _ in range(CALLS)]


@replays
def test_torchdiffeq_adjoint(wrap):
    from torchdiffeq import odeint_adjoint

    class Field(nn.Linear):
        def forward(self, t, y):
            return super().forward(y).tanh() * t.cos()

    field, times = Field(2, 2), torch.tensor([0.0, 0.5, 1.0])
    f = wrap(lambda y: odeint_adjoint(field, y, times, method="euler").square().sum().backward())
    return [f(torch.randn(3, 2)) for _ in range(CALLS)], field.weight.grad


@replays
def test_stable_baselines_learning(wrap):
    from stable_baselines3 import PPO

    sizes = {"n_steps": 16, "batch_size": 8, "n_epochs": 4, "policy_kwargs": {"net_arch": [8]}}
    agent = PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu", **sizes)
    policy = agent.policy
    policy.forward, policy.evaluate_actions = wrap(policy.forward), wrap(policy.evaluate_actions)
    agent.learn(32)
    return dict(policy.state_dict())


@replays
def test_distributions_go_on_validating(wrap):
    from torch import distributions

    def sample(scale):
        normal = distributions.Normal(torch.zeros(3), scale, validate_args=True)
        squashed = distributions.TransformedDistribution(normal, [distributions.TanhTransform()])
        return squashed.rsample(), distributions.Categorical(logits=scale).sample()

    f, seen = wrap(sample), []
    for sign in [1] * CALLS + [-1, 1]:
        try:
            seen.append(f(sign * (torch.rand(3) + 0.5)))
        except ValueError as error:
            seen.append(str(error))
    return seen

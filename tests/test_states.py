"""After compiling, a change to any leaf of the state is noticed. `python -m states` runs more."""

import collections

import pytest
import torch
from states.checking import check
from states.leaves import check_leaves
from states.writer import write
from torch import nn


def test_generated_programs():
    verdicts = collections.Counter(check(write(seed)) for seed in range(120))
    assert verdicts["replayed"] >= 0.7 * verdicts.total(), verdicts


def tokens():
    mask = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    return {"input_ids": torch.randint(3, 50, (2, 6)), "attention_mask": mask}


def bert(training=False):
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(vocab_size=50, intermediate_size=8, initializer_range=0.5, **sizes)
    model = BertForSequenceClassification(config).train(training)
    batch = tokens() | {"labels": torch.tensor([0, 1])}

    def step():
        output = model(**batch)
        return (
            list(output.keys()),
            output.loss,
            torch.autograd.grad(output[0], model.classifier.bias),
        )

    return step, [model]


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_positions": 16, "n_embd": 8, "n_layer": 2, "n_head": 2, "initializer_range": 0.5}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, bos_token_id=0, eos_token_id=0, **sizes))
    model, batch = model.eval(), tokens()
    return torch.no_grad()(lambda: model(**batch).logits), [model]


def actor_critic():
    from gymnasium.spaces import Box
    from stable_baselines3.common.policies import ActorCriticPolicy

    policy = ActorCriticPolicy(Box(-5, 5, (4,)), Box(-1, 1, (2,)), lambda _: 3e-3, net_arch=[8])
    observations = torch.randn(3, 4)
    return torch.no_grad()(lambda: policy(observations)), [policy]


def pyro_loss():
    import pyro
    from pyro.distributions import Normal
    from pyro.infer import Trace_ELBO

    data, elbo = torch.randn(5), Trace_ELBO(num_particles=2)

    def model():
        mean = pyro.sample("mean", Normal(0.0, 1.0))
        with pyro.plate("data", 5):
            pyro.sample("y", Normal(mean, 1.0), obs=data)

    def guide():
        pyro.sample("mean", Normal(0.5, 0.5))

    return lambda: elbo.differentiable_loss(model, guide), [elbo]


def ode():
    from torchdiffeq import odeint

    net = nn.Sequential(nn.Linear(2, 4), nn.LeakyReLU(), nn.Linear(4, 2))
    start, times, options = torch.randn(3, 2), torch.tensor([0.0, 1.0]), {"step_size": 0.5}
    solve = torch.no_grad()(odeint)
    return lambda: solve(lambda t, y: net(y), start, times, method="rk4", options=options), [
        net,
        options,
    ]


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.Sequential(layer, nn.GroupNorm(1, 5), nn.Softmax(1)), torch.randn(2, 5, 8)
    return torch.no_grad()(lambda: model(x)), [model]


def optimizer_step():
    weight, gradient = nn.Parameter(torch.zeros(3)), torch.randn(3)
    optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.9, weight_decay=0.1)

    def step():
        weight.grad = gradient.clone()
        optimizer.step()
        return weight.detach().clone()

    return step, [optimizer]


def bert_in_training():
    return bert(training=True)


@pytest.mark.parametrize("build", [actor_critic, pyro_loss, ode, encoder, optimizer_step])
def test_each_leaf_of_a_real_model(build):
    changed, noticed = check_leaves(build)
    assert changed >= noticed > 0


@pytest.mark.parametrize("every", [7, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("build", [bert, bert_in_training, gpt2])
def test_leaves_of_a_transformer(build, every):
    changed, noticed = check_leaves(build, every)
    assert changed >= noticed > 0

"""Large models at sizes that no kernel was tuned on. Their weights are random."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.workloads.base import Field, Workload, mlp


def _configured(family, field, **sizes):
    import transformers

    config = transformers.AutoConfig.for_model(family, **sizes)
    return Field(transformers.AutoModel.from_config(config), field).eval()


def _transformer(family, width, depth, **sizes):
    sizes |= {"num_attention_heads": width // 64, "intermediate_size": 4 * width}
    return _configured(
        family, "last_hidden_state", hidden_size=width, num_hidden_layers=depth, **sizes
    )


def _encoder(width, depth, batch, length):
    mask = (torch.arange(length) < length - 5).long().repeat(batch, 1)
    model = _transformer("bert", width, depth, vocab_size=9000)
    return Workload(model, (torch.randint(9000, (batch, length)), mask))


def wide_encoder():
    return _encoder(width=896, depth=6, batch=1, length=112)


def narrow_encoder():
    return _encoder(width=320, depth=6, batch=3, length=72)


def vit_classify():
    model = _transformer("vit", width=448, depth=6, image_size=192)
    return Workload(model, (torch.randn(1, 3, 192, 192),))


def mobilenet_classify():
    model = _configured("mobilenet_v1", "pooler_output", image_size=192, initializer_range=0.2)
    return Workload(model, (torch.randn(1, 3, 192, 192),))


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(640, 1280, 1280, 1280, 40, act=nn.SiLU)

    def forward(self, x, y):
        return F.mse_loss(self.net(x), y)


def wide_mlp_train():
    return Workload(Regression(), (torch.randn(160, 640), torch.randn(160, 40)), torch.optim.Adam)

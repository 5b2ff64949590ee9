"""Programs whose eager time is mostly arithmetic or memory traffic."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.workloads.base import Field, Workload
from benchmarks.workloads.small import gpt


class RandChain(nn.Module):
    def forward(self, x):
        a = torch.rand_like(x) * x
        return torch.rand_like(x) * a


def rand_chain():
    return Workload(RandChain(), (torch.randn(1 << 20),))


def gpt_train():
    return gpt(width=192, depth=4, batch=8, length=128)


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        layers = []
        for a, b in ((3, 16), (16, 32), (32, 64)):
            layers += [nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2)]
        self.net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 10))

    def forward(self, images, labels):
        return F.cross_entropy(self.net(images), labels)


def cnn_train():
    def sgd(params, **options):
        return torch.optim.SGD(params, lr=0.01, momentum=0.9, **options)

    return Workload(ConvNet(), (torch.randn(32, 3, 32, 32), torch.randint(10, (32,))), sgd)


def _pretrained(name, field):
    import transformers

    return Field(transformers.AutoModel.from_pretrained(name), field)


def minilm_embed():
    model = _pretrained("sentence-transformers/all-MiniLM-L6-v2", "last_hidden_state")
    mask = (torch.arange(32) < 29).long()[None]
    return Workload(model.eval(), (torch.randint(1000, 9000, (1, 32)), mask))


def resnet50_classify():
    model = _pretrained("microsoft/resnet-50", "pooler_output")
    return Workload(model.eval(), (torch.randn(1, 3, 224, 224),))

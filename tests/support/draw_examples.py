"""Every form of a draw, as a function of one tensor of probabilities."""

import torch
import torch.nn.functional as F

aten = torch.ops.aten


def chances():
    return torch.linspace(0, 1, 30).view(2, 3, 5).permute(2, 0, 1)


DRAWS = {
    "rand": lambda x: torch.rand(3, 7),
    "rand scalar": lambda x: torch.rand(()),
    "rand empty": lambda x: torch.rand(0, 3),
    "rand float64": lambda x: torch.rand(5, dtype=torch.float64),
    "rand bfloat16": lambda x: torch.rand(5, dtype=torch.bfloat16),
    "rand out": lambda x: torch.rand(5, 2, 3, out=x),
    "rand resized out": lambda x: torch.rand(4, out=torch.empty(0, dtype=torch.float64)),
    "rand no generator": lambda x: torch.rand(4, generator=None),
    "rand_like": torch.rand_like,
    "rand_like contiguous": lambda x: torch.rand_like(x, memory_format=torch.contiguous_format),
    "randn": lambda x: torch.randn(17),
    "randn out": lambda x: torch.randn(5, 2, 3, out=x),
    "randn_like": lambda x: torch.randn_like(x, dtype=torch.float64),
    "randint": lambda x: torch.randint(7, (9,)),
    "randint low": lambda x: torch.randint(-3, 7, (9,), dtype=torch.int32),
    "randint wide": lambda x: torch.randint(-(2**50), 2**60, (9,)),
    "randint widest": lambda x: torch.randint(-(2**63), 2**63 - 1, (9,)),
    "randint out": lambda x: torch.randint(2, 7, (5, 2, 3), out=x),
    "randint_like": lambda x: torch.randint_like(x, 5),
    "randint_like low": lambda x: torch.randint_like(x, 2, 5, dtype=torch.int64),
    "randint_like tensor": lambda x: torch.randint_like(x, torch.tensor(5)),
    "uniform_": lambda x: x.uniform_(-2, 3.3),
    "uniform_ slice": lambda x: x[1:4, :, ::2].uniform_(),
    "normal_": lambda x: x.normal_(1, 0.3),
    "random_": lambda x: x.long().random_(),
    "random_ float": lambda x: x.random_(),
    "random_ bool": lambda x: x.bool().random_(),
    "random_ to": lambda x: x.random_(9),
    "random_ from": lambda x: x.long().random_(-4, None),
    "normal sized": lambda x: torch.normal(1, 2, (4,)),
    "normal mean": lambda x: torch.normal(x, 2),
    "normal std": lambda x: torch.normal(1, x),
    "normal both": lambda x: torch.normal(x[0], x),
    "normal mixed": lambda x: torch.normal(x.float(), x.double()),
    "normal out": lambda x: torch.normal(x, 2, out=torch.empty(5, 2, 3, dtype=x.dtype)),
    "bernoulli": torch.bernoulli,
    "bernoulli p": lambda x: torch.bernoulli(x, 0.3),
    "bernoulli out": lambda x: torch.bernoulli(x, out=torch.empty(5, 2, 3, dtype=torch.bool)),
    "bernoulli wider out": lambda x: torch.bernoulli(x, out=torch.empty(5, 2, 3).double()),
    "bernoulli_": lambda x: x.bernoulli_(0.3),
    "bernoulli_ rare": lambda x: x.bernoulli_(1e-9),
    "bernoulli_ tensor": lambda x: x.long().bernoulli_(x[0]),
    "bernoulli_ bool": lambda x: x.bool().bernoulli_(0.3),
    "dropout": lambda x: F.dropout(x, 0.3),
    "dropout in place": lambda x: F.dropout(x, 0.3, inplace=True),
    "dropout1d": lambda x: F.dropout1d(x, 0.3),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, training=True),
    "native_dropout": lambda x: aten.native_dropout(x, 0.3, True),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.3),
}

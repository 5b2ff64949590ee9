"""Seven programs that naive CUDA graphs skip or get wrong, for any `device`.

Each gives its function, what makes new arguments, and the positions of those on the host.
"""

import torch


def _made(where, *sizes, grad=False):
    return torch.randn(sizes).to(where).requires_grad_(grad)


def backward(device):
    def fn(x, y):
        z = (x + y) * y
        z.sum().backward()
        return z.detach(), x.grad, y.grad

    return fn, lambda: (_made(device, 3, grad=True), _made(device, 3, grad=True)), ()


def host_scalar(device):
    def fn(x, y):
        return x + y

    return fn, lambda: (_made("cpu"), _made(device, 3)), (0,)


def mutated_factory(device):
    def fn(y):
        x = torch.zeros(3, device=device)
        x.add_(3)
        return x * y

    return fn, lambda: (_made(device, 3),), ()


def mutated_literal(device):
    def fn(y):
        c = torch.tensor(1)
        c.add_(2)
        return y + c

    return fn, lambda: (_made(device, 3),), ()


def mutated_argument(device):
    def fn(x, y):
        y.add_(3)
        return x * y

    return fn, lambda: (_made(device, 3), _made(device, 3)), ()


def filled_with_empty_slice(device):
    def fn(x):
        x = x.clone()
        nothing = x[0:0]
        x.fill_(2)
        nothing.fill_(3)
        return x, nothing

    return fn, lambda: (_made(device, 20),), ()


def resized_clone(device):
    def fn(x):
        y = x.clone()
        y.resize_(20)
        y.fill_(2)
        return y

    return fn, lambda: (_made(device, 0),), ()


PROGRAMS = (
    backward,
    host_scalar,
    mutated_factory,
    mutated_literal,
    mutated_argument,
    filled_with_empty_slice,
    resized_clone,
)

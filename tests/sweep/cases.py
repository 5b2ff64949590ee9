"""Turns the entries of `op_db`, `module_db` and `optim_db` into functions of tensors.

Importing those changes global settings of torch, so only the sweep's own process imports this.
"""

import copy
import functools
import itertools
import math
import random
import sys

import numpy
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import (
    _get_optim_inputs_including_global_cliquey_kwargs,
    optim_db,
)
from torch.testing._internal.common_utils import noncontiguous_like
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_flatten, tree_unflatten

from sweep.judge import Case, gradients
from sweep.table import SHARES

DTYPES = tuple(getattr(torch, name) for name in SHARES)
# The sweep picks among this many of an entry's samples; a few entries have thousands.
_CONSIDERED = 300
_UNINITIALISED = ("empty", "resize_")


def entries():
    """For each kind and name, a function from a dtype and a number of samples to cases."""
    found = {("operator", op.full_name): functools.partial(_operator, op) for op in op_db}
    found |= {("module", info.name): functools.partial(_module, info) for info in module_db}
    found |= {("optimizer", info.name): functools.partial(_optimizer, info) for info in optim_db}
    return found


def leave_seeding_to_the_sweep():
    """Random operators come wrapped in a `manual_seed`; the sweep seeds outside the call."""
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.testing._internal") and hasattr(module, "wrapper_set_seed"):
            module.wrapper_set_seed = _call


def _call(op, *args, **kwargs):
    return op(*args, **kwargs)


def _twice(generate):
    """Each sample with another that has new values in its tensors."""
    rounds = []
    for seed in (0, 1):
        random.seed(0)
        numpy.random.seed(0)
        torch.manual_seed(seed)
        rounds.append(list(itertools.islice(generate(), _CONSIDERED)))
    return list(zip(*rounds))


def _chosen(items, count, dtype):
    """Each dtype takes other samples, so that together they cover more."""
    order = list(enumerate(items))
    random.Random(0).shuffle(order)
    start = DTYPES.index(dtype) * count
    return [order[(start + step) % len(order)] for step in range(min(count, len(order)))]


def _layout(tensor):
    return tensor.dtype, tensor.shape, tensor.layout == torch.strided and tensor.stride()


def _split(tree, other):
    """A function that rebuilds `tree` around tensors; its tensors; and new values for those."""
    flat, spec = tree_flatten(tree, is_leaf=lambda leaf: isinstance(leaf, torch.Size))
    places = [place for place, leaf in enumerate(flat) if isinstance(leaf, torch.Tensor)]
    first = [flat[place] for place in places]
    fresh = [leaf for leaf in tree_flatten(other)[0] if isinstance(leaf, torch.Tensor)]
    if list(map(_layout, first)) != list(map(_layout, fresh)):
        fresh = first
    if all(map(_same_values, first, fresh)):
        fresh = [_scaled(tensor) for tensor in first]
    return _rebuilder(tree_unflatten(_with_holes(flat, places), spec)), first, fresh


class _Hole(int):
    """The position, among a case's tensors, of the one that belongs here."""


def _with_holes(flat, places):
    return [_Hole(places.index(at)) if at in places else leaf for at, leaf in enumerate(flat)]


def _rebuilder(tree):
    if isinstance(tree, _Hole):
        position = int(tree)
        return lambda tensors: tensors[position]
    if isinstance(tree, dict):
        named = {name: _rebuilder(branch) for name, branch in tree.items()}
        return lambda tensors: {name: part(tensors) for name, part in named.items()}
    if isinstance(tree, list | tuple):
        kind, parts = type(tree), [_rebuilder(branch) for branch in tree]
        make = getattr(kind, "_make", kind)
        return lambda tensors: make([part(tensors) for part in parts])
    return lambda tensors: tree


def _same_values(a, b):
    return a.layout == torch.strided and torch.equal(a, b)


def _scaled(tensor):
    if not tensor.is_floating_point() or 0 in tensor.stride():
        return tensor
    scaled = tensor.new_empty_strided(tensor.shape, tensor.stride()).detach()
    return scaled.copy_(tensor.detach() * 0.75).requires_grad_(tensor.requires_grad)


def _spread(tensors):
    return [noncontiguous_like(t) if t.layout == torch.strided else t for t in tensors]


def _variants(turn, label, make, first, fresh, **options):
    """Samples take turns at being non-contiguous, and at where their gradients are taken."""
    if turn % 2:
        label, first, fresh = f"{label}, non-contiguous", _spread(first), _spread(fresh)
    return Case(label, make, first, fresh, **options)


def _without_grad(tensors):
    return [tensor.detach() for tensor in tensors]


def _operator(op, dtype, count):
    if dtype not in op.supported_dtypes("cpu"):
        return
    grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    grad = grad and (dtype.is_floating_point or dtype.is_complex)
    samples = _twice(lambda: op.sample_inputs_func(op, "cpu", dtype, grad))
    shift = DTYPES.index(dtype)
    has_values = not any(word in op.name for word in _UNINITIALISED)
    is_pointwise = isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo)
    for turn, (index, pair) in enumerate(_chosen(samples, count, dtype), shift):
        rebuild, first, fresh = _split(*[((s.input, *s.args), s.kwargs) for s in pair])
        label = f"sample {index}"
        case = functools.partial(_variants, turn, has_values=has_values, is_pointwise=is_pointwise)
        forward = _applying(op.op, rebuild)
        plain = _without_grad(first), _without_grad(fresh)
        if turn == shift or not grad:
            yield case(label, _stateless(forward), *plain)
        if turn == shift + 2:
            yield case(f"{label}, inference", _stateless(torch.inference_mode()(forward)), *plain)
        if turn == shift + 1 and op.inplace_variant and not pair[0].broadcasts_input:
            yield case(
                f"{label}, in place", _stateless(_applying(op.inplace_variant, rebuild)), *plain
            )
        forward = _followed_by(forward, pair[0].output_process_fn_grad)
        if grad and turn // 2 % 2:
            inside = _stateless(_differentiating(forward, ()))
            yield case(f"{label}, backward inside", inside, first, fresh, backward="inside")
        elif grad:
            outside = _stateless(forward)
            yield case(f"{label}, backward outside", outside, first, fresh, backward="outside")


def _applying(op, rebuild):
    def forward(*tensors):
        args, kwargs = rebuild(tensors)
        return op(*args, **kwargs)

    return forward


def _followed_by(forward, process):
    """A sample says which function of its results has a gradient: no eigenvector's phase does."""
    return lambda *tensors: process(forward(*tensors))


def _differentiating(forward, parameters):
    def both_ways(*tensors):
        outputs = forward(*tensors)
        return outputs, gradients(outputs, (*tensors, *parameters))

    return both_ways


def _stateless(function):
    return lambda: (function, list)


def _module(info, dtype, count):
    if not dtype.is_floating_point:
        return
    for training in (True, False):
        samples = _twice(lambda: info.module_inputs_func(info, "cpu", dtype, training, training))  # noqa: B023
        samples = [pair for pair in samples if pair[0].forward_input]
        shift = DTYPES.index(dtype) + training
        for turn, (index, pair) in enumerate(_chosen(samples, math.ceil(count / 2), dtype), shift):
            given = [(sample.forward_input.args, sample.forward_input.kwargs) for sample in pair]
            rebuild, first, fresh = _split(*given)
            backward = ("outside", "inside")[turn // 2 % 2] if training else None
            make = functools.partial(_build, info, pair[0], dtype, rebuild, first, backward)
            label = f"sample {index}, " + (f"backward {backward}" if training else "eval")
            yield _variants(turn, label, make, first, fresh, backward=backward)


def _build(info, sample, dtype, rebuild, tensors, backward):
    torch.manual_seed(0)
    given = sample.constructor_input
    args, kwargs = copy.deepcopy((given.args, given.kwargs))
    module = info.module_cls(*args, **kwargs).to(dtype).train(backward is not None)
    forward = _applying(module, rebuild)
    if info.is_lazy:
        forward(*tensors)
    if backward is None:
        forward = torch.no_grad()(forward)
    elif backward == "inside":
        forward = _differentiating(forward, tuple(module.parameters()))
    return forward, lambda: [*module.parameters(), *module.buffers()]


def _optimizer(info, dtype, count):
    if not dtype.is_floating_point:
        return
    settings = _get_optim_inputs_including_global_cliquey_kwargs(
        "cpu", dtype, info, skip=("differentiable",)
    )
    for turn, (index, setting) in enumerate(_chosen(settings, 2 * count, dtype)):
        torch.manual_seed(0)
        first, fresh = ([torch.randn(4, 3, dtype=dtype), torch.tensor([0, 2, 2, 1])] for _ in "ab")
        make = functools.partial(_train, info, setting.kwargs, dtype)
        label = f"setting {index} ({setting.desc})"
        yield _variants(turn, label, make, first, fresh, backward="inside", calls=7)


def _train(info, settings, dtype):
    torch.manual_seed(0)
    sparse = info.only_supports_sparse_grads
    table, weight = (torch.randn(3, size, dtype=dtype, requires_grad=True) for size in (3, 5))
    parameters = [table] if sparse else [table, weight]
    # L-BFGS would otherwise run thousands of operators in a step.
    limits = {"max_iter": 2} if info.step_requires_closure else {}
    optimizer = info.optim_cls(parameters, **limits | copy.deepcopy(settings))

    def step(x, rows):
        def closure():
            optimizer.zero_grad()
            hidden = x + torch.nn.functional.embedding(rows, table, sparse=sparse)
            loss = (hidden if sparse else hidden @ weight).square().mean()
            loss.backward()
            return loss.detach()

        if info.step_requires_closure:
            return optimizer.step(closure)
        loss = closure()
        optimizer.step()
        return loss

    return step, lambda: [parameters, [dict(state) for state in optimizer.state.values()]]

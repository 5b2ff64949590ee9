"""Runs two callables from the same state, and says how what they give and change differs."""

import contextlib
import inspect
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from ostinato.ir.graph import Type
from ostinato.ir.printer import show_type
from ostinato.record.state.restore import restoring
from ostinato.record.state.undo import Undo
from ostinato.tracing.state import named_tensors
from ostinato.wrappers import JitFunction, JitModule, jit

TOLERANCE = 1e-4
#: More calls than a function that can be replayed needs before it is.
PATIENCE = 12
#: Elements this large are taken for masks, and say nothing of the scale of the others.
_MASK = 1e8
_ROUNDINGS = 4
_LISTED = 5
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)

Observed = dict[str, Any]


def unwrapped(fn: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(fn, JitFunction | JitModule):
        fn = fn.__wrapped__
    return fn


def replay_problem(
    fn: Callable[..., Any], inputs: Sequence[Sequence[Any]], tolerance: float, must_replay: bool
) -> str:
    """What is wrong with `jit(fn)` on `inputs`, or "". Afterwards all is as it was before."""
    fn = unwrapped(fn)
    wrapper = jit(fn)
    with _put_back((fn, inputs)):
        for at, args in enumerate(inputs):
            enough = wrapper.stats.replays + 2
            for call in range(1, PATIENCE + 1):
                if found := difference(fn, wrapper, args, tolerance):
                    return f"With inputs[{at}], at call {call}, {found}"
                if wrapper.stats.replays == enough:
                    break
            if must_replay and wrapper.stats.replays < enough:
                return f"With inputs[{at}], calls are not replayed.\n{wrapper.explain()}"
    return ""


def difference(
    fn: Callable[..., Any], other: Callable[..., Any], args: Sequence[Any], tolerance: float
) -> str:
    """How `other(*args)` differs from `fn(*args)`, or "". Only the effects of `other` remain."""
    with _put_back((fn, args)) as tensors:
        expected = _observe(fn, args, tensors)
    with _put_back((fn, args)):
        repeated = _observe(fn, args, tensors)
    if lines := _differences(repeated, expected, tolerance):
        heading = "eager differs from itself, so it has state that cannot be put back:"
        return "\n  ".join([heading, *lines])
    lines = _differences(_observe(other, args, tensors), expected, tolerance)
    return "\n  ".join(["it differs from eager:", *lines]) if lines else ""


@contextlib.contextmanager
def _put_back(root: tuple[Any, Any]) -> Iterator[dict[str, Tensor]]:
    """Gives the tensors that a function and its arguments lead to, by name."""
    with restoring(root) as things:
        tensors = _named(things, root[1])
        grads = [(tensor, tensor.grad) for tensor in tensors.values() if tensor.is_leaf]
        held = [*tensors.values(), *(grad for _, grad in grads if grad is not None)]
        # An expanded tensor cannot be written, and is restored with whatever it is a view of.
        kept = [t for t in held if not Type.of(t).opaque and not _is_expanded(t)]
        undo = Undo(kept, (thing for thing in things if type(thing) is torch.Generator))
        states = random.getstate(), numpy.random.get_state()
        try:
            yield tensors
        finally:
            undo.restore()
            for tensor, grad in grads:
                tensor.grad = grad
            random.setstate(states[0])
            numpy.random.set_state(states[1])


def _is_expanded(tensor: Tensor) -> bool:
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride()))


def _named(things: Sequence[Any], args: Any) -> dict[str, Tensor]:
    names = {id(arg): f"args[{at}]" for at, arg in enumerate(args)}
    for module in (thing for thing in things if issubclass(type(thing), nn.Module)):
        for name, tensor in named_tensors(module).items():
            names.setdefault(id(tensor), f"{type(module).__name__}.{name}")
    found: dict[str, Tensor] = {}
    for tensor in (thing for thing in things if issubclass(type(thing), Tensor)):
        if not (nn.parameter.is_lazy(tensor) or tensor.is_meta):
            name = names.get(id(tensor)) or f"a tensor {show_type(Type.of(tensor))}"
            found[f"{name} (#{len(found)})" if name in found else name] = tensor
    return found


def _observe(fn: Callable[..., Any], args: Sequence[Any], tensors: dict[str, Tensor]) -> Observed:
    seen = dict(_parts(fn(*args), "the result", ()))
    seen |= _gradients(list(seen.values()), tensors)
    for name, tensor in tensors.items():
        seen[name] = tensor
        seen[f"{name}.grad"] = tensor.grad if tensor.is_leaf else None
    seen["the state of torch's generator"] = torch.get_rng_state()
    return {name: v.detach().clone() if isinstance(v, Tensor) else v for name, v in seen.items()}


def _parts(thing: Any, path: str, within: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    """The tensors and plain values in a result, and the types of what holds them."""
    if isinstance(thing, numpy.ndarray | numpy.generic) and thing.dtype.kind in "biufc":
        thing = torch.from_numpy(numpy.array(thing))
    if isinstance(thing, (Tensor, *_PLAIN)):
        yield path, thing
        return
    yield f"the type of {path}", type(thing).__qualname__
    if id(thing) in within or inspect.ismodule(thing) or isinstance(thing, type):
        return
    if isinstance(thing, Mapping | list | tuple):
        items = thing.items() if isinstance(thing, Mapping) else enumerate(thing)
        parts = [(f"[{key!r}]", part) for key, part in items]
    else:
        slots = (name for kind in type(thing).__mro__ for name in getattr(kind, "__slots__", ()))
        fields = {name: getattr(thing, name, None) for name in slots if not name.startswith("__")}
        parts = [(f".{k}", part) for k, part in (fields | getattr(thing, "__dict__", {})).items()]
    for step, part in parts:
        yield from _parts(part, path + step, (*within, id(thing)))


def _gradients(results: Sequence[Any], tensors: dict[str, Tensor]) -> Observed:
    """Of a fixed random mixture of the results that have a history. No `.grad` changes."""
    outputs = [part for part in results if isinstance(part, Tensor) and part.grad_fn]
    leaves = {name: t for name, t in tensors.items() if t.is_leaf and t.requires_grad}
    if not outputs or not leaves:
        return {}
    source = torch.Generator().manual_seed(0)
    weights = [torch.randn(part.shape, generator=source, device="cpu").to(part) for part in outputs]
    try:
        grads = torch.autograd.grad(
            outputs, list(leaves.values()), weights, retain_graph=True, allow_unused=True
        )
    except RuntimeError:  # As for a loss whose backward the function has already run.
        return {"whether the result can be differentiated": False}
    return {f"the gradient of {name}": grad for name, grad in zip(leaves, grads)}


def _differences(found: Observed, expected: Observed, tolerance: float) -> list[str]:
    whys = {
        name: _compare(found.get(name), expected.get(name), tolerance) for name in expected | found
    }
    lines = [f"{name}: {why}" for name, why in whys.items() if why]
    return lines[:_LISTED] + [f"and {len(lines) - _LISTED} more"] * (len(lines) > _LISTED)


def _compare(found: Any, expected: Any, tolerance: float) -> str:
    if type(found) is type(expected) and isinstance(expected, float | complex):
        found, expected = (torch.from_numpy(numpy.array(x)) for x in (found, expected))
    if not (isinstance(found, Tensor) and isinstance(expected, Tensor)):
        is_same = type(found) is type(expected) and found == expected
        return "" if is_same else f"{_brief(found)}, where eager has {_brief(expected)}"
    found, expected = _dense(found), _dense(expected)
    rtol = atol = 0.0
    if expected.is_floating_point() or expected.is_complex():
        # Sums are reordered, so an element's error goes by the largest, not by its own size.
        sizes = expected.abs().double()
        scale = float(torch.cat([sizes[sizes < _MASK], sizes.new_tensor([0.1])]).max())
        rtol = max(tolerance, _ROUNDINGS * torch.finfo(expected.dtype).eps)
        atol = rtol * scale
    try:
        torch.testing.assert_close(found, expected, rtol=rtol, atol=atol, equal_nan=True)
    except AssertionError as error:
        lines = str(error).splitlines()
        return "; ".join(lines[2:4] or lines)
    return ""


def _dense(tensor: Tensor) -> Tensor:
    if tensor.is_nested:
        return torch.nested.to_padded_tensor(tensor, 0)
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def _brief(thing: Any) -> str:
    return f"a tensor {show_type(Type.of(thing))}" if isinstance(thing, Tensor) else repr(thing)

"""Runs two callables from the same state, and says how what they give and change differs."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from ostinato._torch.modes import DispatchMode
from ostinato._torch.ops import OpOverload
from ostinato.ir.graph import HALF_DTYPES, Type, leaves
from ostinato.ir.printer import show_type
from ostinato.record.state.spelling import Spelling
from ostinato.record.state.whole import Saved
from ostinato.replay.compare import differences, scaled, weighted_gradients
from ostinato.tracing.state import named_tensors
from ostinato.wrappers import jit
from ostinato.wrappers.function import JitFunction
from ostinato.wrappers.module import JitModule

TOLERANCE = 1e-4
#: More calls than a function that can be replayed needs before it is.
MAX_CALLS = 12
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
    """Return what is wrong with `jit(fn)` on `inputs`, or "". All state is put back."""
    fn = unwrapped(fn)
    wrapper = jit(fn)
    with _restoring((fn, inputs)):
        for at, args in enumerate(inputs):
            enough = wrapper.stats.replays + 2
            for call in range(1, MAX_CALLS + 1):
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
    """Return how `other(*args)` differs from `fn(*args)`, or "". Only its effects remain."""
    with _restoring((fn, args)) as tensors:
        expected = _observe(fn, args, tensors)
    with _restoring((fn, args)):
        repeated = _observe(fn, args, tensors)
    if lines := _differences(repeated, expected, tolerance):
        heading = "eager differs from itself, so it has state that cannot be put back:"
        return "\n  ".join([heading, *lines])
    found = _observe(other, args, tensors)
    if lines := _differences(found, expected, tolerance):
        with _restoring((fn, args)), _Halves() as seen:
            fn(*args)
        lines = _differences(found, expected, tolerance, seen.dtypes)
    return "\n  ".join(["it differs from eager:", *lines]) if lines else ""


class _Halves(DispatchMode):
    """Notes the 16-bit floats that a call computes in, which its results need not show."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()

    def dispatch(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        self.dtypes |= HALF_DTYPES & {x.dtype for x in leaves(result) if isinstance(x, Tensor)}
        return result


@contextlib.contextmanager
def _restoring(root: tuple[Any, Any]) -> Iterator[dict[str, Tensor]]:
    """Yield by name the tensors that a function and its arguments reach, then restore all."""
    with Saved(root) as saved:
        yield _named(saved.things, *root)


def _named(things: Sequence[Any], fn: Any, args: Any) -> dict[str, Tensor]:
    spelling = Spelling.of(fn)
    names = {id(arg): spelling(f"args[{at}]") for at, arg in enumerate(args)}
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
    found = dict(_parts(fn(*args), "the result", ()))
    found |= _gradients(list(found.values()), tensors)
    for name, tensor in tensors.items():
        found[name] = tensor
        found[f"{name}.grad"] = tensor.grad if tensor.is_leaf else None
    found["the state of torch's generator"] = torch.get_rng_state()
    return {name: v.detach().clone() if isinstance(v, Tensor) else v for name, v in found.items()}


def _parts(thing: Any, path: str, within: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    """Yield the tensors and plain values in a result, and the types of what holds them."""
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
    leaves = {name: t for name, t in tensors.items() if t.is_leaf and t.requires_grad}
    try:
        grads = weighted_gradients(results, leaves)
    except RuntimeError:  # As for a loss whose backward the function has already run.
        return {"whether the result can be differentiated": False}
    return {f"the gradient of {name}": grad for name, grad in grads.items()}


def _differences(
    found: Observed, expected: Observed, tolerance: float, halves: Collection[torch.dtype] = ()
) -> list[str]:
    # In 16 bits, the noise in a gradient that should be zero is a share of the other gradients.
    grads = {name: x for name, x in expected.items() if halves and _is_gradient(name, x)}
    whys = differences(found, expected, scaled(tolerance, halves))
    beyond_noise = differences(found, grads, scaled(tolerance, halves, list(grads.values())))
    lines = [
        f"{name}: {'; '.join(why.splitlines()[1:3]) or why}"
        for name, why in whys.items()
        if name not in grads or name in beyond_noise
    ]
    return lines[:_LISTED] + [f"and {len(lines) - _LISTED} more"] * (len(lines) > _LISTED)


def _is_gradient(name: str, thing: Any) -> bool:
    return isinstance(thing, Tensor) and (name.startswith("the gradient") or name.endswith(".grad"))

"""Users' own decompositions, which the recorder checks and then records in an operator's place."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ostinato._torch.ops import OpOverload
from ostinato._torch.recording import unseen
from ostinato._torch.schemas import is_pure, overloads_named
from ostinato.diagnostics import Source, Unsupported
from ostinato.ir.graph import leaves, substitute
from ostinato.record.tape import Tape

F = TypeVar("F", bound=Callable[..., Any])

RULES: dict[OpOverload, tuple[Callable[..., Any], Source | None]] = {}

# Guards cover what watched code can name. Calling a rule by a name puts its closure among that.
_CALLER = compile("lambda *args, **kwargs: rule(*args, **kwargs)", "<rule>", "eval")


def decomposes(op: Any) -> Callable[[F], F]:
    """Register a function, written in ordinary PyTorch, that computes what `op` does.

    `op` is an overload, a packet (which stands for its overloads that write nothing), or what
    `torch.library.custom_op` returned. Recordings made from now on hold the function's operators
    in place of `op`, and so can fuse, save and export them. Each runs both and compares them. The
    function may call `op` itself for the arguments that it does not cover.
    """
    overloads = overloads_named(op)
    if not overloads:
        raise TypeError(f"decomposes() takes an operator, such as torch.ops.lib.name, not {op!r}")
    pure = [overload for overload in overloads if is_pure(overload)]
    if not pure:
        raise ValueError(
            f"{overloads[0]} cannot have a rule: it writes an operand, returns a view, "
            "draws random numbers or returns something other than tensors"
        )

    def register(function: F) -> F:
        if not callable(function):
            raise TypeError(f"the rule for {pure[0]} must be a function, not {function!r}")
        RULES.update(dict.fromkeys(pure, (eval(_CALLER, {"rule": function}), _line(function))))
        return function

    return register


class Expander:
    """Applies the rules within one recording, whose dispatch `mode` is off when this is called."""

    def __init__(self, tape: Tape, mode: Any) -> None:
        self._tape = tape
        self._mode: Callable[[], Any] = weakref.ref(mode)  # The mode holds this.
        self._inside: set[OpOverload] = set()

    def covers(self, op: OpOverload) -> bool:
        return bool(RULES) and op in RULES and op not in self._inside

    def expand(self, op: OpOverload, args: Any, kwargs: Any, expected: Any) -> Any:
        """Return the rule's results, laid out as `expected`, or refuse and return `expected`."""
        tape = self._tape
        with tape.working():
            state = torch.get_rng_state()
        try:
            found, problem = self._apply(op, args, kwargs), ""
        except Exception as error:
            found, problem = None, f"raises {error!r}"
        with tape.working(), unseen():
            if not torch.equal(state, torch.get_rng_state()):
                torch.set_rng_state(state)
                problem = "draws random numbers"
            if problem := problem or _difference(found, expected):
                reason = f"the rule for {op} {problem}"
                raise Unsupported(reason, RULES[op][1], "Correct the rule.")
        if not tape.open:
            return expected
        with self._mode():
            return _laid_out(iter(list(leaves(found))), expected)

    def expand_symbolic(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Record in a symbolic run what `expand` recorded, unless that changed a layout."""
        found = self._apply(op, args, kwargs)
        with self._mode():
            return _copied(found)

    def _apply(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Run the rule on copies, since it may work in place. The passes remove the copies."""
        rule, _ = RULES[op]
        self._inside.add(op)
        try:
            with self._mode():
                return rule(*_copied(args), **_copied(kwargs))
        finally:
            self._inside.remove(op)


def _copied(tree: Any) -> Any:
    plain = tuple(tree) if isinstance(tree, tuple) else tree  # A rule's results may be named.
    return substitute(plain, lambda tensor: tensor.clone(), Tensor)


def _difference(found: Any, expected: Any) -> str:
    ours, theirs = list(leaves(found)), list(leaves(expected))
    if len(ours) != len(theirs):
        return f"gives {len(ours)} results for {len(theirs)}"
    for a, b in zip(ours, theirs):
        if _described(a) != _described(b):
            return f"gives {_described(a)} for {_described(b)}"
        if b is not None and b.numel() and not _close(a, b):
            return "gives other values than the operator does"
    return ""


def _described(result: Any) -> str:
    if not isinstance(result, Tensor):
        return repr(result)
    return f"a {result.dtype} tensor of size {list(result.shape)} on {result.device}"


def _close(found: Tensor, expected: Tensor) -> bool:
    """Compare to half the digits of the largest element, as another formula rounds elsewhere."""
    if not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(found, expected)
    largest = expected.abs().nan_to_num(0, 0, 0).max().item()
    room = largest * torch.finfo(expected.dtype).eps ** 0.5
    return torch.allclose(found, expected, rtol=0, atol=room, equal_nan=True)


def _laid_out(supply: Any, model: Any) -> Any:
    if isinstance(model, list | tuple):
        return type(model)([_laid_out(supply, item) for item in model])
    found = next(supply)
    if model is None:
        return None
    if found.stride() == model.stride():
        return found.clone()  # Like the operator's, it shares memory with nothing.
    return found.new_empty_strided(model.shape, model.stride()).copy_(found)


def _line(rule: Callable[..., Any]) -> Source | None:
    code = getattr(rule, "__code__", None)
    return Source(code.co_filename, code.co_firstlineno) if code else None

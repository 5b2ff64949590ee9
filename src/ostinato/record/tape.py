"""The nodes of one recording as they arrive, and the first reason why it cannot be replayed."""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ostinato.diagnostics import Refusal, Source, Unsupported, refusal_for
from ostinato.interrupts import interrupt_in
from ostinato.ir import prims
from ostinato.ir.graph import Node, Type, Value
from ostinato.ir.prims import Prim
from ostinato.record.hooks import Unhooked
from ostinato.record.origins import Origins
from ostinato.record.sources import Owner, innermost_owner, user_line

MAX_OPERATORS = 200_000

_this_thread = functools.partial(threading.get_ident)  # Called so, it gives the hook no event.


@dataclass
class Meter:
    """How much the recording of one call may do, and how much it did."""

    max_operators: float = math.inf
    #: The most calls, returns and sites of Python.
    max_events: float = math.inf
    operators: int = 0
    events: int = 0
    #: How many objects its walk reached.
    objects: int = 0
    symbolic_runs: int = 0
    nodes: Sequence[Node] = ()


class Tape:
    """The nodes recorded so far. A refusal or a fault stops the tape, and the call goes on."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.origins = Origins()
        self.refusal: Refusal | None = None
        self.open = True
        #: True while the recorder's own code runs, which must not be taken for the user's.
        self.busy = False
        #: False before and after the call, when the stack shows only who called the function.
        self.is_running = True
        self.operators = 0
        self.meter = Meter()
        #: Whether the refusal is for the length of the call.
        self.is_too_long = False
        #: Number inputs whose exact value the program turned out to depend on, and where.
        self.pinned: dict[Value, Source | None] = {}
        self.number_inputs: set[Value] = set()
        #: The outcomes of comparing float inputs with constants, which are not yet guarded.
        self.comparisons: dict[tuple[Value, Callable[[float, float], bool], float], bool] = {}
        #: If set, it takes each comparison's value and outcome, and answers in place of a check.
        self.decide: Callable[[Value, bool], bool] | None = None
        #: For each result of `max` or `min`, the comparisons that chose it, with their outcomes.
        self.choices: dict[Value | None, tuple[tuple[Value, bool], ...]] = {}
        #: Integers that may be too large for arithmetic, which each use must check.
        self.unbounded: set[Value] = set()
        #: Every proxy made for this call, so that none outlives it.
        self.proxies: list[weakref.ref[Any]] = []
        #: Whether some of them stand for NumPy's integers, on which no arithmetic is recorded.
        self.has_numpy_integers = False
        #: Whether the C function now being entered may take its sizes as separate arguments.
        self.takes_loose_sizes = False
        #: Whether that function tries its integers before it hands them to the function mode.
        self.tries_integers = False
        #: Whether the refusal is for what the user's own code did, rather than a library's.
        self.refused_user = False
        self.when_stopped: list[Callable[[], Any]] = []
        #: The numbers that operators gave to Python, in order.
        self.answers: list[Any] = []
        #: Whether the call is a symbolic run, whose tensors hold nothing.
        self.is_symbolic = False
        self._thread = threading.get_ident()

    @property
    def live(self) -> bool:
        """Whether what this thread does now belongs on the tape."""
        return self.open and _this_thread() == self._thread

    def refuse(self, reason: str, advice: str = "") -> None:
        """Stop the tape, with a refusal at the user's present line."""
        self.stop(Refusal(reason, user_line(), advice))

    def working(self) -> "_Working":
        """Return a context for the recorder's own code, in which an error only stops the tape."""
        context = _Working()
        context.tape = self
        return context

    def absorbs(self, error: BaseException) -> bool:
        """Stop the tape for an error in the recorder's own code. Return whether that ends it."""
        if interrupt := interrupt_in(error):
            self.refuse("it was interrupted")
            if interrupt is not error:
                raise interrupt
            return False
        if isinstance(error, Exception):
            found = refusal_for(error, "the recorder")
            source = found.source or (user_line() if self.is_running else None)
            self.stop(Refusal(found.reason, source, found.advice))
        return isinstance(error, Exception)

    def count(self) -> None:
        """Count one operator. Raise `Unsupported` if that is one too many."""
        self.operators += 1
        if self.operators > MAX_OPERATORS or self.operators > self.meter.max_operators:
            self.is_too_long, limit = True, min(MAX_OPERATORS, self.meter.max_operators)
            raise Unsupported(
                f"it runs more than {limit:,} operators",
                advice="Wrap the body of its loop instead.",
            )

    def call(
        self,
        op: Any,
        args: Sequence[Any],
        results: Sequence[Value | None],
        kwargs: dict[str, Any] | None = None,
        writes: Sequence[Value] = (),
    ) -> None:
        self.count()
        source, grad = self.origins.of_operator(), torch.is_grad_enabled()
        node = Node(op, tuple(args), tuple(results), kwargs or {}, source, tuple(writes), grad)
        self.nodes.append(node)

    def prim(self, op: Prim, result: Type, *args: Any) -> Value:
        """Append a node that calls a primitive, and return its result."""
        value = Value(result)
        self.nodes.append(Node(op, args, (value,), source=self.origins.here()))
        return value

    def check(self, condition: Value, what: str) -> None:
        self.nodes.append(Node(prims.check, (condition, what), (), source=self.origins.here()))

    def stop(self, refusal: Refusal) -> None:
        """Close the tape. Only the first refusal is kept."""
        if self.open:
            self.refusal, self.open = refusal, False
            self.refused_user = innermost_owner() is Owner.USER
            for action in self.when_stopped:
                action()


class _Working(Unhooked):
    """The context of `Tape.working`. The hook would take `contextlib`'s frames for the user's."""

    __slots__ = ("tape", "was_busy")
    tape: Tape

    def __enter__(self) -> None:
        self.was_busy = self.tape.busy
        if not self.was_busy:
            Unhooked.__enter__(self)
            self.tape.busy = True

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:  # type: ignore[override]
        try:
            return error is not None and self.tape.absorbs(error)
        finally:
            self.tape.busy = self.was_busy
            if not self.was_busy:
                Unhooked.__exit__(self)

"""Decides which of the questions that a symbolic run asks about sizes become assumptions.

Every symbol is taken to be at least 2. What torch derives for those sizes is right for 0 and 1 too,
except where Python or one of the operators that cut a dimension up has looked at the size.
"""

import os
import traceback
from collections.abc import Collection, Iterable
from typing import Any

import torch

from ostinato import config
from ostinato._torch.ops import OpOverload
from ostinato._torch.recording import READ_SCALAR
from ostinato.diagnostics import Source, Unsupported
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.bounds import always
from ostinato.ir.expressions import UNDEFINED, apply, is_symbolic, kind_of
from ostinato.ir.sizes import Assumption, evaluate, symbols_of
from ostinato.ir.specialise import holds
from ostinato.ir.terms import Term
from ostinato.patches import Assigned
from ostinato.record.scalars.symbolic import SYMBOLS
from ostinato.record.sizes.arithmetic import Arithmetic
from ostinato.record.sizes.facts import is_open_ended, negated
from ostinato.record.sources import Owner, model_line, owner_of
from ostinato.record.tape import Tape

_LARGEST = {int: 2**63 - 1, float: torch.finfo(torch.float32).max}
_BACKWARD = os.path.join(config.PACKAGE_ROOT, "record", "backward", "")
_CUTS = tuple(
    f"aten::{name}" for name in ("squeeze", "slice.", "select.", "diagonal", "unfold", "reflection")
)
# These ask whether a tensor has two elements only to lay it out.
_LAYS_OUT = ("aten::view", "aten::_unsafe_view", "aten::clone", "aten::cat", "aten::convolution")


class SymbolicRunFailed(BaseException):
    """Ends a symbolic run, past any `except Exception` in the user's code."""

    def __init__(
        self, reason: str, source: Source | None = None, symbols: Iterable[str] = (), why: str = ""
    ) -> None:
        super().__init__(reason)
        self.error = Unsupported(reason, source or model_line())
        #: The symbols that cannot vary, if that is the cause, and the `why` of that assumption.
        self.symbols, self.why = set(symbols), why

    @staticmethod
    def by(error: Exception) -> "SymbolicRunFailed":
        """Return the failure for an error that the real call did not raise."""
        lines = [Source(f.f_code.co_filename, n) for f, n in traceback.walk_tb(error.__traceback__)]
        ours = [line for line in lines if owner_of(line.file) >= Owner.LIBRARY]
        message = str(error).partition("\n")[0]
        reason = f"with symbols for sizes it raises {type(error).__name__}: {message}"
        return SymbolicRunFailed(reason, ours[-1] if ours else None)


class Assumptions:
    """The symbols of one symbolic run, and the assumptions made about them so far."""

    def __init__(self, exact: bool) -> None:
        """`exact` also keeps what only decides whether torch copies a tensor or views it."""
        self.arithmetic = Arithmetic(self._judge, self._require)
        self._facts = self.arithmetic.facts
        self.tape: Tape | None = None
        #: The operator whose shape rule is running.
        self._operator: OpOverload | None = None
        #: The real call's size for each symbol.
        self.examples: dict[str, int] = {}
        #: Whether some symbol stands for another size than the real call's.
        self.pretends = False
        #: If not None, each size that depends on values gets a symbol, which is kept here.
        self.found: dict[str, torch.SymInt] | None = None
        #: If not None, such a size stays fixed at these operators and lines, and where it is small.
        self.steady: Collection[tuple[Any, Source | None]] | None = None
        #: The line that gave each of the `found` sizes.
        self.found_at: dict[str, Source | None] = {}
        self._exact, self._requiring, self._why = exact, False, ""
        #: The assumptions so far, by their conditions.
        self.kept: dict[Any, Assumption] = {}
        self._judged: set[Any] = set()
        self._values: dict[Any, Any] = {}

    def new(self, name: str, example: int, pretended: int, is_given: bool = True) -> torch.SymInt:
        """Return a symbol for a size that was `example`, and that torch takes to be `pretended`."""
        size = self.arithmetic.new(name, pretended, is_given)
        self.examples[name] = example
        self.pretends |= example != pretended
        return size

    def find(self, example: int, op: OpOverload) -> torch.SymInt | int:
        """Return a symbol for a size that is known only once `op` has run, unless it is steady."""
        if self.steady is not None and (example < 2 or (op, self._line()) in self.steady):
            return example
        if self.found is None or example < 2:
            raise ValueError("its result has a size that depends on values")
        name = f"found{len(self.found)}"
        self.found[name] = self.new(name, example, example, is_given=False)
        self.found_at[name] = self._line()
        return self.found[name]

    def _line(self) -> Source | None:
        return self.tape.origins.here() if self.tape else model_line()

    def tie(self, sizes: Iterable[Any], others: Iterable[Any]) -> None:
        """Assume that these sizes stay equal to the others, where they are equal now."""
        with self.deciding(torch.ops.aten.is_same_size.default, keeps_all=True):
            for size, other in zip(sizes, others):
                if self.example(size) == self.example(other):
                    bool(size == other)

    def fix(self, thing: Any) -> None:
        """Assume that a symbol keeps its value, or that a tensor keeps its sizes."""
        with self.deciding(READ_SCALAR):
            for size in thing.shape if isinstance(thing, torch.Tensor) else [thing]:
                if type(size) in SYMBOLS:
                    float(size) if type(size) is torch.SymFloat else int(size)

    def expression(self, thing: Any) -> Any:
        """Return a size or any other constant in terms of the symbols that are still free."""
        return self.arithmetic.expression(thing)

    def example(self, thing: Any) -> Any:
        """Return the value that `thing` had in the real call."""
        if not is_symbolic(expr := self.arithmetic.expression(thing)):
            return expr
        if expr not in self._values:
            self._values[expr] = evaluate(expr, self.examples)
        return self._values[expr]

    def asking(self, why: str) -> Assigned:
        """Return a context in which each assumption that Python causes has this reason."""
        return Assigned(self, _why=why)

    def deciding(self, op: OpOverload, keeps_all: bool = False) -> Assigned:
        """Return a context in which `op` asks. With `keeps_all`, it needs every comparison."""
        return Assigned(self, _operator=op, _requiring=keeps_all)

    def require_in_range(self, number: Any) -> None:
        """Assume that an operator's number fits an int64 or a float32, if sizes can make it not."""
        expr = self.arithmetic.expression(number)
        if not is_symbolic(expr) or kind_of(expr) is bool:
            return
        fits = Assumption(apply("le", apply("abs", expr), _LARGEST[kind_of(expr)]))
        ends = (self.examples | {name: size} for name in symbols_of(expr) for size in (2, 2**31))
        if holds(fits, self.examples) and any(_exceeds(fits, sizes) for sizes in ends):
            self._require(fits.condition)

    def _judge(self, expr: Term, value: Any, asker: str | None) -> None:
        op, is_truth, why = self._operator, type(value) is bool, ""
        is_ours = self.tape is None or self.tape.busy or (asker or "").startswith(_BACKWARD)
        if op is None and is_ours:
            if is_truth:
                return  # The recorder's own questions decide nothing for the program.
        elif op is None and asker:
            is_torch = owner_of(asker) is Owner.TORCH or (is_truth and not owner_of(asker))
            why = self._why or ("torch" if is_torch else "branch" if is_truth else "int")
        key = expr, why, op, self._requiring
        if key not in self._judged:
            fact = (expr if value else negated(expr)) if is_truth else apply("eq", expr, value + 0)
            if self._matters(fact, why, op):
                self._require(fact, why)
            self._judged.add(key)

    def _matters(self, fact: Term, why: str, op: OpOverload | None) -> bool:
        cuts = self._requiring or (op is not None and op.name().startswith(_CUTS))
        if not (why or cuts or (self._exact and op is None)):
            if _rules_out_a_coincidence(fact):
                return False
            if op is not None and torch.Tag.pointwise in op.tags and _is_an_order(fact):
                return False  # It sorts strides, and the result is laid out as recorded anyway.
            if (op is None or op.name().startswith(_LAYS_OUT)) and _rules_out_one(fact):
                return False
            if self._facts.follows(fact):
                return False
        return why not in ("", "torch") or not is_open_ended(fact)

    def _require(self, condition: Any, why: str = "") -> None:
        if condition not in self.kept and not always(condition):
            assumption = Assumption(condition, self._line(), why)
            if not holds(assumption, self.examples):
                raise SymbolicRunFailed(
                    "it needs a size of 0 or 1", None, symbols_of(condition), why
                )
            self.kept[condition] = assumption
            self._facts.add(condition)


def _exceeds(bound: Assumption, sizes: dict[str, int]) -> bool:
    try:
        return not evaluate(bound.condition, sizes)
    except UNDEFINED as error:
        reraise_interrupt(error)
        return type(error) is OverflowError


def _rules_out_a_coincidence(fact: Term) -> bool:
    """Return whether `fact` only says that sizes differ. Torch's general case then serves both."""
    if fact.name in ("and", "or"):
        return all(map(_rules_out_a_coincidence, fact.operands))
    return fact.name == "ne"


def _rules_out_one(fact: Term) -> bool:
    return (fact.name, fact.operands[-1]) in (("gt", 1), ("ge", 2))


def _is_an_order(fact: Term) -> bool:
    return fact.name in ("lt", "le", "gt", "ge")

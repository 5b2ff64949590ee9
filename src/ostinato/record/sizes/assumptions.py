"""Decides which of the questions that a symbolic run asks about sizes become assumptions.

Torch takes every symbol to be at least 2. What it derives for those sizes is right for 0 and 1 too,
except where Python or one of the operators that cut a dimension up has looked at the size.
"""

import os
import traceback
from collections.abc import Collection, Iterable
from typing import Any

import sympy
import torch

from ostinato import config
from ostinato._torch.ops import OpOverload
from ostinato.diagnostics import Source, Unsupported
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.expressions import UNDEFINED, always, apply, is_symbolic, kind_of
from ostinato.ir.sizes import Assumption, evaluate, symbols_of
from ostinato.ir.specialise import holds
from ostinato.patches import Assigned
from ostinato.record.sizes.arithmetic import Arithmetic
from ostinato.record.sources import Owner, model_line, owner_of
from ostinato.record.tape import Tape

# Torch writes an open end of a slice as the largest int64.
_UNBOUNDED = 2**62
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
        self.symbols = self.arithmetic.symbols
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
        self._verdicts: dict[Any, bool] = {}
        self._values: dict[Any, Any] = {}

    def new(self, name: str, example: int, pretended: int) -> torch.SymInt:
        """Return a symbol for a size that was `example`, and that torch takes to be `pretended`."""
        size = self.arithmetic.new(name, pretended)
        self.examples[name] = example
        self.pretends |= example != pretended
        return size

    def find(self, example: int, op: OpOverload) -> torch.SymInt | int:
        """Return a symbol for a size that is known only once `op` has run, unless it is steady."""
        if self.steady is not None and (example < 2 or (op, model_line()) in self.steady):
            return example
        if self.found is None or example < 2:
            raise ValueError("its result has a size that depends on values")
        name = f"found{len(self.found)}"
        self.found[name], self.found_at[name] = self.new(name, example, example), model_line()
        return self.found[name]

    def tie(self, sizes: Iterable[Any], others: Iterable[Any]) -> None:
        """Assume that these sizes stay equal to the others, where they are equal now."""
        with self.deciding(torch.ops.aten.is_same_size.default, keeps_all=True):
            for size, other in zip(sizes, others):
                if self.example(size) == self.example(other):
                    bool(size == other)

    def expression(self, thing: Any) -> Any:
        """Return a size or any other constant in terms of the symbols that are still free."""
        return self.arithmetic.solved(thing)

    def example(self, thing: Any) -> Any:
        """Return the value that `thing` had in the real call."""
        expr = self.arithmetic.expression(thing)
        if not is_symbolic(expr):
            return evaluate(expr, self.examples)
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

    def _judge(self, expr: Any, value: Any, asker: str | None) -> bool:
        op, is_truth, why = self._operator, type(value) is bool, ""
        is_ours = self.tape is None or self.tape.busy or (asker or "").startswith(_BACKWARD)
        if op is None and is_ours:
            if is_truth:
                return False  # The recorder's own questions decide nothing for the program.
        elif op is None and asker:
            is_torch = owner_of(asker) is Owner.TORCH or (is_truth and not owner_of(asker))
            why = self._why or ("torch" if is_torch else "branch" if is_truth else "int")
        key = expr, why, op, self._requiring
        if key not in self._verdicts:
            fact = (expr if value else ~expr) if is_truth else sympy.Eq(expr, value)
            self._verdicts[key] = self._weigh(fact, why, op)
        return self._verdicts[key]

    def _weigh(self, fact: Any, why: str, op: OpOverload | None) -> bool:
        cuts = self._requiring or (op is not None and op.name().startswith(_CUTS))
        if not (why or cuts or (self._exact and op is None)):
            if _rules_out_a_coincidence(fact):
                return False
            if op is not None and torch.Tag.pointwise in op.tags and _is_an_order(fact):
                return False  # It sorts strides, and the result is laid out as recorded anyway.
            if (op is None or op.name().startswith(_LAYS_OUT)) and _rules_out_one(fact):
                return False
            if self.symbols.follows(fact):
                return False
        if why in ("", "torch") and any(abs(n) > _UNBOUNDED for n in fact.atoms(sympy.Integer)):
            return False
        self._keep(fact, why)
        return True

    def _keep(self, fact: Any, why: str) -> None:
        expression = self.arithmetic.expression
        try:
            conditions = [expression(fact)]
        except ValueError as error:
            reraise_interrupt(error)
            examples = self.symbols.examples_in(fact)
            conditions = [apply("eq", expression(each), value) for each, value in examples]
        for condition in conditions:
            self._require(condition, why)

    def _require(self, condition: Any, why: str = "") -> None:
        if condition not in self.kept and not always(condition):
            assumption = Assumption(condition, model_line(), why)
            if not holds(assumption, self.examples):
                raise SymbolicRunFailed(
                    "it needs a size of 0 or 1", None, symbols_of(condition), why
                )
            self.kept[condition] = assumption


def _exceeds(bound: Assumption, sizes: dict[str, int]) -> bool:
    try:
        return not evaluate(bound.condition, sizes)
    except UNDEFINED as error:
        reraise_interrupt(error)
        return type(error) is OverflowError


def _rules_out_a_coincidence(fact: Any) -> bool:
    """Return whether `fact` only says that sizes differ. Torch's general case then serves both."""
    if isinstance(fact, sympy.Not):
        fact = sympy.to_nnf(fact, simplify=False)
    if isinstance(fact, sympy.And | sympy.Or):
        return all(map(_rules_out_a_coincidence, fact.args))
    return isinstance(fact, sympy.Ne)


def _rules_out_one(fact: Any) -> bool:
    if not _is_an_order(fact):
        return False
    return fact.lts == (1 if fact.rel_op in ("<", ">") else 2)


def _is_an_order(fact: Any) -> bool:
    return fact.is_Relational and fact.rel_op not in ("==", "!=")

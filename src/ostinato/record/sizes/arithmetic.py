"""Arithmetic on a symbolic run's symbols, done as Python does it."""

import importlib
import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch

from ostinato._torch.symbols import Node, asker, to_node, wrap_node
from ostinato.interrupts import reraise_interrupt
from ostinato.ir.expressions import (
    UNDEFINED,
    apply,
    can_hold,
    evaluate,
    is_symbolic,
    kind_of,
    parts,
)
from ostinato.ir.operations import COMPARISONS, OPERATIONS
from ostinato.ir.terms import MAX_DEGREE, Term
from ostinato.record.scalars.symbolic import SYMBOLS
from ostinato.record.sizes.facts import Facts, is_open_ended, simplified

if TYPE_CHECKING:
    from ostinato._torch.shape_rules import ShapeRules

T = TypeVar("T")

# A loop could build an expression of any length, or double it at each step.
_MAX_PARTS = 110
# Up to this power, no size overflows a float.
_SMALL_EXPONENT = 8
_TORCH_RULES = "ostinato._torch.shape_rules"

_IN_PYTHON: dict[str, Callable[..., Any]] = {
    **{name: operation.function for name, operation in OPERATIONS.items()},
    **{name: getattr(operator, name) for name in ("pow", "lshift", "rshift")},
}

#: Takes an expression that is being evaluated, its value, and the file whose Python asked, if any.
Judge = Callable[[Term, Any, str | None], None]


class NeedsTorchRules(BaseException):
    """Ends a symbolic run that needs an import, which it would take for an effect of the call."""


def with_torch_rules_on_demand(run: Callable[[], T]) -> T:
    """Return `run()`. If that needs torch's rules for shapes, import them and call it again."""
    try:
        return run()
    except NeedsTorchRules:
        pass
    for name in (_TORCH_RULES, "sympy.sets.setexpr", "sympy.physics.units"):
        importlib.import_module(name)  # Sympy imports the last two only when it needs them.
    rules = sys.modules[_TORCH_RULES].ShapeRules()  # The first call of a rule imports more.
    rules.symbol(3, 2, math.inf)
    rules.infer(torch.ops.aten.fill.Scalar, (rules.fake(torch.empty(3)), 1), {})
    return run()


def torch_rules() -> Any:
    """Return the module of torch's rules. Call it only inside `with_torch_rules_on_demand`."""
    if _TORCH_RULES not in sys.modules:
        raise NeedsTorchRules
    return sys.modules[_TORCH_RULES]


def pin(thing: Any) -> Any:
    """Return the value of a symbol, which becomes an assumption. Other things pass through."""
    return type(thing.node.hint)(thing) if type(thing) in SYMBOLS else thing


class Arithmetic:
    """The symbols of one symbolic run. It is the `Owner` of their nodes.

    `require` is told each condition without which an operation would raise or mean another thing.
    """

    def __init__(self, judge: Judge, require: Callable[[Any], None]) -> None:
        self.facts = Facts()
        self.solved = self.facts.solved
        self._judge, self._require = judge, require
        #: The value that each symbol has in this run.
        self._hints: dict[str, int] = {}
        self._nodes: dict[Any, Node] = {}
        self._results: dict[Any, Node] = {}
        self._rules: ShapeRules | None = None
        self._in_sympy: dict[Term, Any] = {}

    def new(self, name: str, example: int, is_given: bool) -> torch.SymInt:
        """Return a symbol for a size, which `is_given` by an input or else depends on values."""
        self._hints[name] = example
        return torch.SymInt(self._of(self.facts.new(name, is_given), example))

    def owns(self, symbol: Any) -> bool:
        """Return whether one of torch's symbols holds a term of this run."""
        node = vars(symbol).get("node")
        return type(node) is Node and node.owner is self

    def expression(self, thing: Any) -> Any:
        """Return what a symbol means, over the sizes that are still free. Others pass through.

        Raises ValueError if it has no exact form.
        """
        if type(thing) not in SYMBOLS:
            return self.solved(thing)
        if not self.owns(thing):
            raise ValueError(f"{thing.node} has no exact form as a size")
        return self.solved(thing.node.term)

    def size(self, thing: Any) -> Any:
        """Return a symbol in its simplest form, which may be an `int`. Others pass through."""
        if type(thing) is not torch.SymInt:
            return thing
        if not self.owns(thing):
            return thing if (fixed := thing.node.maybe_as_int()) is None else fixed
        return wrap_node(self._of(self.solved(thing.node.term), thing.node.hint))

    def node(self, number: Any) -> Node:
        key = number if type(number) is int else repr(number)
        if key not in self._nodes:
            self._nodes[key] = Node(self, number, number, is_constant=True)
        return self._nodes[key]

    def decide(self, node: Node) -> Any:
        if type(term := self.solved(node.term)) is Term:
            self._judge(term, node.hint, asker())
        return node.hint

    def is_evident(self, node: Node) -> bool:
        condition = self.solved(node.term)
        return bool(node.hint) and (is_open_ended(condition) or self.facts.follows(condition))

    def compute(self, name: str, *operands: Any) -> Any:
        """Return the result of a shift or one of the `OPERATIONS`, on symbols and numbers."""
        nodes: list[Any] = [to_node(self.node(0), operand) for operand in operands]
        if name in ("floordiv", "mod") and all(node.is_int() for node in nodes) and nodes[1].hint:
            self._require_sign(nodes[1], "gt")
        return wrap_node(self.operate(name, *nodes))

    def operate(self, name: str, *operands: Node) -> Node:
        """Return an operation's result. If no expression can stand for it, pin the operands."""
        if name == "max" and operands[1].term == 1 and self._is_for_a_stride(operands[0], asker()):
            return operands[0]
        key = name, self.facts.solutions, *operands
        if (found := self._results.get(key)) is None:
            try:
                found = self._results[key] = self._symbolic(name, *operands)
            except (*UNDEFINED, TypeError) as error:
                reraise_interrupt(error)
        return found or self.node(_IN_PYTHON[name](*(pin(wrap_node(n)) for n in operands)))

    def _is_for_a_stride(self, size: Node, asking: str | None) -> bool:
        """Return whether torch takes `max(size, 1)` only in case a tensor is empty."""
        is_torch = asking is None or asking.startswith(torch.__path__[0])
        return is_torch and size.is_int() and self.facts.bounds.of(self.solved(size.term))[0] >= 1

    def _symbolic(self, name: str, *operands: Node) -> Node:
        first, last = operands[0], operands[-1]
        if name in COMPARISONS and not all(can_hold(each.term) for each in operands):
            return self._compared_with_an_oddity(name, first, last)
        if first.is_int() and last.is_int():
            if name in ("lshift", "rshift"):
                if last.hint < 0:
                    raise ValueError("a shift is negative")
                scale = self._symbolic("pow", self.node(2), last)
                return self._symbolic("mul" if name == "lshift" else "floordiv", first, scale)
            if name == "round_to":
                return cast(Node, to_node(first, _rounded(wrap_node(first), pin(wrap_node(last)))))
            if name == "pow" and not (type(last.term) is int and 0 <= last.term <= MAX_DEGREE):
                self._require_sign(last, "ge")
                if last.hint < 0:  # A negative power of an integer is a float.
                    operands = self._symbolic("float", first), last
        example = OPERATIONS[name].function(*(each.hint for each in operands))
        given = [self.solved(each.term) for each in operands]
        term = self.solved(simplified(name, *given))
        if type(term) is Term and term.kind is not bool:
            if not can_hold(example or 0) or (term.length > _MAX_PARTS and not term.monomials):
                raise ValueError("it is not finite, or is too long")
            if term.name == name and not term.monomials:
                for condition in _domain(name, given, term):
                    self._require(condition)
        return self._of(term, example)

    def _compared_with_an_oddity(self, name: str, left: Node, right: Node) -> Node:
        """Compare with a NaN, an infinity or a negative zero, which no expression can hold."""
        left, right = (self.node(0.0) if each.term == 0 else each for each in (left, right))
        if can_hold(left.term) and can_hold(right.term):
            return self._symbolic(name, left, right)
        for term in (left.term, right.term):
            if is_symbolic(term) and kind_of(_unconverted(term)) is float:
                self._require(apply("isfinite", self.solved(term)))
        return self.node(OPERATIONS[name].function(left.hint, right.hint))

    def _require_sign(self, node: Node, positive: str) -> None:
        self._require(apply("lt" if node.hint < 0 else positive, self.solved(node.term), 0))

    def _of(self, term: Any, example: Any) -> Node:
        if type(term) is not Term:
            return self.node(term)
        if term not in self._nodes:
            self._nodes[term] = Node(self, term, example)
        return self._nodes[term]

    @property
    def rules(self) -> "ShapeRules":
        self._rules = self._rules or torch_rules().ShapeRules()
        return self._rules

    def in_sympy(self, term: Any) -> Any:
        """Return a term for torch's rules. Each atom is a symbol, lest sympy rewrite it."""
        if type(term := self.solved(term)) is not Term:
            return torch_rules().constant(term)
        if term not in self._in_sympy:
            exact = torch_rules().EXACT
            if term.monomials or (term.kind is bool and term.name in exact):
                made = exact[term.name](*map(self.in_sympy, term.operands))
            elif term.kind is bool:
                raise ValueError(f"torch has no form for {term}")
            else:
                bounds = self.facts.bounds.of(term) if term.kind is int else (-math.inf, math.inf)
                made = self.rules.symbol(evaluate(term, self._hints), *bounds)
            self._in_sympy[term] = made
        return self._in_sympy[term]


def _rounded(number: Any, digits: int) -> Any:
    """Return `round(number, digits)` for an integer: a tie goes to the even multiple."""
    if digits >= 0:
        return number
    step = 10**-digits
    return (number + step // 2 - 1 + number // step % 2) // step * step


def _domain(name: str, operands: list[Any], result: Any) -> Iterator[Any]:
    """Yield the conditions under which Python computes `result` and raises nothing."""
    first, last = _unconverted(operands[0]), _unconverted(operands[-1])
    if name in ("truediv", "floordiv", "mod") and kind_of(result) is float:
        yield apply("ne", last, 0)
    elif name in ("sqrt", "log2"):
        yield apply("ge" if name == "sqrt" else "gt", first, 0)
    elif name == "pow" and kind_of(first) is int and _is_small(last):
        if last % 1 or last < 0:
            yield apply("ne" if last % 1 == 0 else "gt" if last < 0 else "ge", first, 0)
    elif name in ("pow", "sinh", "cosh", "asin", "acos"):
        yield apply("isfinite", result)


def _is_small(exponent: Any) -> bool:
    return not is_symbolic(exponent) and abs(exponent) <= _SMALL_EXPONENT


def _unconverted(expr: Any) -> Any:
    name, operands = parts(expr) if is_symbolic(expr) else ("", ())
    return operands[0] if name == "float" else expr

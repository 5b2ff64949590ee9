"""The node inside a `torch.SymInt`, `SymFloat` or `SymBool` that stands for a symbolic size.

It leaves all arithmetic and every question to its owner, so torch needs no sympy for them.
"""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch.fx.experimental import sym_node
from torch.fx.experimental.sym_node import SymNode, to_node, wrap_node  # noqa: F401

_SHAPES = os.path.join(os.path.dirname(sym_node.__file__), "symbolic_shapes.py")
_RULES = os.path.join(os.path.dirname(__file__), "shape_rules.py")
#: The files whose code only passes a question about symbols on.
FILES = (sym_node.__file__, _SHAPES, _RULES, __file__)


class Owner(Protocol):
    """What gives meaning to the terms that nodes hold."""

    def node(self, number: Any) -> "Node":
        """Return the node for a plain number."""

    def operate(self, name: str, *operands: "Node") -> "Node":
        """Return the result of one of Python's operations."""

    def decide(self, node: "Node") -> Any:
        """Return a node's value, on which the program depends from now on."""

    def is_evident(self, node: "Node") -> bool:
        """Return whether a condition holds with no further assumption."""

    def solved(self, term: Any) -> Any:
        """Return a term in its simplest form, which may be a plain number."""

    def in_sympy(self, term: Any) -> Any:
        """Return a term as torch's own rules for shapes see it."""

    @property
    def rules(self) -> Any:
        """The `ShapeRules` that hold those symbols."""


class Node(SymNode):
    """A term of its `owner`, with the value that it has in this run."""

    fx_node = None
    hint: Any

    def __init__(self, owner: Owner, term: Any, example: Any, is_constant: bool = False) -> None:
        self.owner, self.term, self._hint, self.pytype = owner, term, example, type(example)
        # Python gets a constant in place of the node, but torch counts on floats to stay symbols.
        self.constant = example if is_constant and self.pytype is not float else None

    @property
    def expr(self) -> Any:
        return self.owner.in_sympy(self.term)

    _expr = expr

    @property
    def shape_env(self) -> Any:  # type: ignore[override]
        return self.owner.rules.environment

    def maybe_as_int(self) -> Any:
        term = self.owner.solved(self.term)
        return term if type(term) is int else None

    def is_nested_int(self) -> bool:
        return False

    def _wrap(self, number: Any) -> "Node":
        return self.owner.node(number)

    def evaluate(self, *_: Any, **__: Any) -> Any:
        return self.owner.decide(self)

    def statically_known_true(self, *_: Any) -> bool:
        return self.owner.is_evident(self)

    def round(self, ndigits: Any = None) -> "Node":
        if ndigits is None:
            return self.owner.operate("round", self)
        return self.owner.operate("round_to", self, self.owner.node(ndigits))

    def sym_sum(self, args: Sequence[Any]) -> Any:
        return functools.reduce(lambda total, each: total.add(each), args)

    def sym_ite(self, then_val: Any, else_val: Any) -> Any:
        chosen = then_val if self.evaluate() else else_val
        return Node(self.owner, chosen.term, chosen.hint) if type(chosen) is Node else chosen

    def is_integer(self) -> "Node":
        fraction = self.owner.operate("mod", self, self.owner.node(1))
        return self.owner.operate("eq", fraction, self.owner.node(0))

    def str(self) -> Any:
        return repr(self.owner.solved(self.term))

    __repr__ = str
    pos = SymNode.clone
    wrap_int = wrap_float = wrap_bool = _wrap  # type: ignore[assignment]
    guard_int = guard_float = guard_bool = int_ = bool_ = expect_true = evaluate
    guard_size_oblivious = guard_or_false = guard_or_true = evaluate


def _operation(method: str, name: str) -> Callable[..., Any]:
    def operate(node: Node, *others: Any) -> Any:
        for other in others:
            if type(other) is SymNode:  # Torch's rules made it, for a size that values decide.
                return getattr(SymNode, method)(node, other)
            if type(other) is not Node or other.owner is not node.owner:
                raise TypeError("a size meets a number that changes in another way")
        return node.owner.operate(name, node, *others)

    return operate


_OPERATIONS = {
    **{name: name for name in "add sub mul mod neg abs floor ceil trunc lshift rshift".split()},
    **{name: name for name in "eq ne lt le gt ge".split()},
    **{f"sym_{name}": name for name in "min max not and or float sqrt log2 sin cos tan".split()},
    **{f"sym_{name}": name for name in "sinh cosh tanh asin acos atan".split()},
    **{f"bitwise_{name}": name for name in ("and", "or", "xor")},
    **dict.fromkeys(("float_truediv", "int_truediv"), "truediv"),
    **dict.fromkeys(("float_pow", "pow_by_natural"), "pow"),
    **{"int_floordiv": "floordiv", "sym_int": "trunc", "and_": "and", "or_": "or"},
}
for _method, _name in _OPERATIONS.items():
    setattr(Node, _method, _operation(_method, _name))


def asker() -> str | None:
    """Return the file whose Python has called into a node's owner, or None if C++ has.

    `if size > 1` and `int(size)` come through the methods of `SymInt`, and C++ never does.
    """
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename in FILES:
        frame = frame.f_back
    if frame.f_code.co_filename != torch.__file__:
        return None
    while frame.f_back and frame.f_code.co_filename == torch.__file__:
        frame = frame.f_back
    return frame.f_code.co_filename

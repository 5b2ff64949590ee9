"""Prints expressions over sizes as Python, and parses that text without running it."""

import ast
import functools
import math
from collections.abc import Callable
from typing import Any

from ostinato.interrupts import reraise_interrupt
from ostinato.ir.expressions import apply, is_symbolic, kind_of, parts, symbol
from ostinato.ir.operations import ELEMENTARY
from ostinato.ir.terms import monomials_of

_MAX_TEXT = 10_000
_MAX_DEPTH = 96
_MAX_BITS = 256

# Python's precedence of operators, loosest first.
_OR, _AND, _NOT, _COMPARISON, _BIT_OR, _BIT_XOR, _BIT_AND, _SUM, _PRODUCT, _POWER, _ATOM = range(11)

_INFIX: dict[str, tuple[str, int, type]] = {
    "add": (" + ", _SUM, ast.Add),
    "sub": (" - ", _SUM, ast.Sub),
    "mul": ("*", _PRODUCT, ast.Mult),
    "truediv": ("/", _PRODUCT, ast.Div),
    "floordiv": ("//", _PRODUCT, ast.FloorDiv),
    "mod": (" % ", _PRODUCT, ast.Mod),
    "pow": ("**", _POWER, ast.Pow),
    "and": (" & ", _BIT_AND, ast.BitAnd),
    "or": (" | ", _BIT_OR, ast.BitOr),
    "xor": (" ^ ", _BIT_XOR, ast.BitXor),
    "eq": (" == ", _COMPARISON, ast.Eq),
    "ne": (" != ", _COMPARISON, ast.NotEq),
    "lt": (" < ", _COMPARISON, ast.Lt),
    "le": (" <= ", _COMPARISON, ast.LtE),
    "gt": (" > ", _COMPARISON, ast.Gt),
    "ge": (" >= ", _COMPARISON, ast.GtE),
}
_OF_NODE = {node: name for name, (_, _, node) in _INFIX.items()}
_FUNCTIONS = {
    **{name: name for name in ("max", "min", "abs", "float", "round")},
    **{name: f"math.{name}" for name in ("floor", "ceil", "isfinite", *ELEMENTARY)},
    "trunc": "int",
}
_OF_FUNCTION = {text: name for name, text in _FUNCTIONS.items()}


def show(expr: Any) -> str:
    """Return Python source for `expr`, which needs only `math` and builtins."""
    return _shown(expr)[0]


def _parenthesised(expr: Any, least: int) -> str:
    text, precedence = _shown(expr)
    return text if precedence >= least else f"({text})"


def _shown(expr: Any) -> tuple[str, int]:
    """Return the text of `expr`, and the precedence of its outermost operator."""
    if not is_symbolic(expr):
        return repr(expr), _SUM if repr(expr).startswith("-") else _ATOM
    name, operands = parts(expr)
    if not name:
        return operands[0], _ATOM
    if name == "add" and expr.monomials:
        leads = next((at for at, term in enumerate(operands) if not _is_negated(term)), 0)
        first, rest = operands[leads], operands[:leads] + operands[leads + 1 :]
        signed = [("-", -t) if _is_negated(t) else ("+", t) for t in rest]
        tail = "".join(f" {sign} {_parenthesised(term, _PRODUCT)}" for sign, term in signed)
        return _parenthesised(first, _SUM) + tail, _SUM
    if name == "neg" or _is_negated(expr):
        return f"-{_parenthesised(operands[0] if name == 'neg' else -expr, _POWER)}", _SUM
    if name == "mul" and expr.monomials:
        return "*".join(_parenthesised(arg, _POWER) for arg in operands), _PRODUCT
    if name == "not":
        return f"not {_parenthesised(operands[0], _COMPARISON)}", _NOT
    if name in ("and", "or") and kind_of(expr) is bool:
        precedence = _AND if name == "and" else _OR
        left, right = (
            _parenthesised(operands[0], precedence),
            _parenthesised(operands[1], precedence + 1),
        )
        return f"{left} {name} {right}", precedence
    if name == "bit_length":
        return f"{_parenthesised(operands[0], _ATOM)}.bit_length()", _ATOM
    if name in _INFIX:
        sign, precedence, _ = _INFIX[name]
        left = _parenthesised(operands[0], precedence + (precedence in (_POWER, _COMPARISON)))
        return f"{left}{sign}{_parenthesised(operands[1], precedence + 1)}", precedence
    return f"{_FUNCTIONS[name.removesuffix('_to')]}({', '.join(map(show, operands))})", _ATOM


def _is_negated(term: Any) -> bool:
    return kind_of(term) is int and all(factor < 0 for factor in monomials_of(term).values())


def parse(text: str) -> Any:
    """Parse what `show` wrote, without running it. Any other text raises ValueError."""
    try:
        if len(text) > _MAX_TEXT:
            raise ValueError("it is too long")
        return _read(ast.parse(text.strip(), mode="eval").body, 0)
    except (SyntaxError, TypeError, ValueError, ArithmeticError, RecursionError, MemoryError) as e:
        reraise_interrupt(e)
        raise ValueError(f"{text[:80]!r} is not an expression over sizes: {e}") from None


def _read(tree: ast.AST, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    found = _read_node(tree, lambda child: _read(child, depth + 1))
    if type(found) is float and not math.isfinite(found):
        raise ValueError("it is not finite")
    numbers = monomials_of(found).values() if kind_of(found) is int else ()
    if any(number.bit_length() > _MAX_BITS for number in numbers):
        raise ValueError("a number in it is too large")
    return found


def _read_node(tree: ast.AST, read: Callable[[ast.AST], Any]) -> Any:
    match tree:
        case ast.Name(id=name):
            return symbol(name)
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.UnaryOp(ast.USub() | ast.Not() as op, operand):
            return apply("neg" if isinstance(op, ast.USub) else "not", read(operand))
        case ast.BinOp(op=ast.Mult()):
            return _folded("mul", list(map(read, _factors(tree))))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OF_NODE:
            a, b = read(left), read(right)
            if isinstance(op, ast.Pow) and type(b) is int and b < 0:
                a = apply("float", a)
            return apply(_OF_NODE[type(op)], a, b)
        case ast.BoolOp(op, values):
            conditions = list(map(read, values))
            if len(values) <= _MAX_DEPTH and all(kind_of(each) is bool for each in conditions):
                return _folded("and" if isinstance(op, ast.And) else "or", conditions)
        case ast.Call(ast.Attribute(operand, "bit_length"), [], []):
            return apply("bit_length", read(operand))
        case ast.Call(ast.Name() | ast.Attribute(ast.Name()) as function, args, []) if args:
            name = _OF_FUNCTION.get(ast.unparse(function), "")
            if name in ("max", "min") and 2 <= len(args) <= 8:
                return _folded(name, list(map(read, args)))
            if name == "round" and len(args) == 2:
                number, digits = map(read, args)
                return apply("round_to", apply("float", number), digits)
            if name:
                return apply(name, *map(read, args))
    raise ValueError(f"it has a {type(tree).__name__} that sizes never need")


def _factors(tree: ast.AST) -> list[ast.AST]:
    factors = []
    while isinstance(tree, ast.BinOp) and isinstance(tree.op, ast.Mult):
        factors.append(tree.right)
        tree = tree.left
    if len(factors) > _MAX_DEPTH:
        raise ValueError("it has too many factors")
    return [tree, *reversed(factors)]


def _folded(name: str, operands: list[Any]) -> Any:
    return functools.reduce(functools.partial(apply, name), operands)

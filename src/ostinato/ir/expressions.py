"""Expressions over sizes: their values, their text, and their making from torch's.

They are sympy's, built of symbols, numbers, sums, products, powers, `floor`, `Mod`, `Max`, `Min`,
comparisons, `And`, `Or` and `Not`. One that sympy knows to be an integer is a Python `int`; any
other number is a `float`. Only the functions that make an expression import sympy.
"""

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

Bindings = Mapping[str, Any]

_MAX_TEXT = 10_000
_MAX_EXPONENT = 16
_MAX_BITS = 256
_MAX_DEPTH = 48

_RELATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_COMPARISONS = dict(zip((ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE), _RELATIONS))
_TORCH_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def is_symbolic(thing: Any) -> bool:
    return hasattr(type(thing), "free_symbols")


def symbol(name: str) -> Any:
    import sympy

    return sympy.Symbol(name, integer=True, nonnegative=True)


# Values


def evaluate(expr: Any, bindings: Bindings) -> Any:
    """An int, a float or a bool; or whatever else the arithmetic of the bindings gives."""
    return evaluator(expr)(bindings) if is_symbolic(expr) else expr


@functools.lru_cache(maxsize=4096, typed=True)
def evaluator(expr: Any) -> Callable[[Bindings], Any]:
    """`evaluate` for one expression, without the cost of sympy."""
    if expr.is_Symbol:
        return operator.itemgetter(expr.name)
    if not expr.args:
        constant = _constant(expr)
        return lambda _: constant
    function, args = _operation(expr)
    parts = [evaluator(arg) for arg in args]
    return lambda bindings: functools.reduce(function, [part(bindings) for part in parts])


def _constant(expr: Any) -> int | float | bool:
    if not expr.is_Number:
        return bool(expr)
    return int(expr) if expr.is_Integer else float(expr)


def _operation(expr: Any) -> tuple[Callable[[Any, Any], Any], tuple[Any, ...]]:
    """A function of two numbers, and the expressions over which to fold it."""
    if expr.is_Relational:
        return _RELATIONS[expr.rel_op], expr.args
    match type(expr).__name__:
        case "floor":
            top, bottom = _fraction(expr.args[0])
            if top.is_integer and bottom.is_integer:
                return operator.floordiv, (top, bottom)
            return (lambda x, _: math.floor(x)), expr.args * 2
        case "Add":
            return operator.add, expr.args
        case "Mul" | "Pow" if (parts := _fraction(expr))[1] != 1:
            return operator.truediv, parts
        case "Mul":
            return operator.mul, expr.args
        case "Pow" if expr.exp.is_Integer:
            return operator.mul, (expr.base,) * int(expr.exp)
        case "Pow":
            return operator.pow, expr.args
        case "Mod":
            return operator.mod, expr.args
        case "Max":
            return _extreme(torch.sym_max, max), expr.args
        case "Min":
            return _extreme(torch.sym_min, min), expr.args
        case "And":
            return operator.and_, expr.args
        case "Or":
            return operator.or_, expr.args
        case "Not":
            return (lambda x, _: torch.sym_not(x)), expr.args * 2
    raise ValueError(f"{expr} is not an expression over sizes")


def _extreme(unguarded: Any, plain: Any) -> Callable[[Any, Any], Any]:
    def function(a: Any, b: Any) -> Any:
        is_torch = isinstance(a, _TORCH_SYMBOLS) or isinstance(b, _TORCH_SYMBOLS)
        return unguarded(a, b) if is_torch else plain(a, b)

    return function


def _fraction(expr: Any) -> tuple[Any, Any]:
    # Sympy would move a float power into the divisor, which rounds differently.
    if expr.is_Pow and not expr.exp.is_Integer:
        return expr, expr.func(1, 1)
    return expr.as_numer_denom()


# Text

_SUM, _PRODUCT, _POWER, _ATOM = range(4, 8)


def show(expr: Any) -> str:
    """Python that computes it; of the built-ins it uses `max`, `min` and `int`."""
    return _shown(expr)[0] if is_symbolic(expr) else repr(expr)


def _within(expr: Any, least: int) -> str:
    text, strength = _shown(expr)
    return text if strength >= least else f"({text})"


def _shown(expr: Any) -> tuple[str, int]:
    """The text, and how tightly its outermost operator binds."""
    if expr.is_Symbol:
        return expr.name, _ATOM
    if expr.is_Rational and not expr.is_Integer:
        return f"{expr.p}/{expr.q}", _SUM
    if not expr.args:
        return repr(_constant(expr)), _SUM if _constant(expr) < 0 else _ATOM
    if expr.is_Relational:
        return f"{_within(expr.lhs, _SUM)} {expr.rel_op} {_within(expr.rhs, _SUM)}", 3
    function, args = _operation(expr)
    sign = {operator.floordiv: "//", operator.truediv: "/", operator.mod: " % "}.get(function)
    if sign:
        return f"{_within(args[0], _PRODUCT)}{sign}{_within(args[1], _POWER)}", _PRODUCT
    match name := type(expr).__name__:
        case "floor":
            return f"int({_within(args[0], _PRODUCT)}//1)", _ATOM
        case "Add":
            first, *rest = expr.as_ordered_terms()
            signed = [("-", -t) if t.could_extract_minus_sign() else ("+", t) for t in rest]
            tail = "".join(f" {sign} {_within(term, _PRODUCT)}" for sign, term in signed)
            return _within(first, _SUM) + tail, _SUM
        case "Mul" if expr.could_extract_minus_sign():
            return f"-{_within(-expr, _POWER)}", _SUM
        case "Mul":
            return "*".join(_within(arg, _POWER) for arg in expr.as_ordered_factors()), _PRODUCT
        case "Pow":
            return f"{_within(expr.base, _ATOM)}**{_within(expr.exp, _ATOM)}", _POWER
        case "Max" | "Min":
            return f"{name.lower()}({', '.join(map(show, args))})", _ATOM
        case "Not":
            return f"not {_within(args[0], 3)}", 2
    return f" {name.lower()} ".join(_within(arg, 2) for arg in args), 1


def parse(text: str) -> Any:
    """What `show` wrote. Nothing in the text is run; anything else raises ValueError."""
    try:
        if len(text) > _MAX_TEXT:
            raise ValueError("it is too long")
        return plain(_read(ast.parse(text.strip(), mode="eval").body, 0))
    except (SyntaxError, TypeError, ValueError, ArithmeticError, RecursionError, MemoryError) as e:
        raise ValueError(f"{text[:80]!r} is not an expression over sizes: {e}") from None


def _read(tree: ast.AST, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    found = _read_node(tree, lambda child: _read(child, depth + 1))
    for atom in found.atoms():
        if atom.is_number and not atom.is_finite:
            raise ValueError("it is not finite")
        if atom.is_Rational and max(atom.p.bit_length(), atom.q.bit_length()) > _MAX_BITS:
            raise ValueError("a number in it is too large")
    if found.is_Pow and not (found.exp.is_Number and abs(found.exp) <= _MAX_EXPONENT):
        raise ValueError("an exponent in it is too large")
    return found


def _read_node(tree: ast.AST, read: Callable[[ast.AST], Any]) -> Any:
    import sympy

    match tree:
        case ast.Name(id=name):
            return symbol(name)
        case ast.Constant(value=int() | float() as number):
            return sympy.sympify(number)
        case ast.UnaryOp(ast.USub(), operand):
            return -read(operand)
        case ast.UnaryOp(ast.Not(), operand):
            return sympy.Not(read(operand))
        case ast.BinOp(left, ast.Pow(), right):
            exponent = read(right)
            if exponent.is_Number and abs(exponent) <= _MAX_EXPONENT:
                return read(left) ** exponent
        case ast.BinOp(left, ast.FloorDiv(), right):
            return sympy.floor(read(left) / read(right))
        case ast.BinOp(left, op, right) if type(op) in _BINARY:
            return _BINARY[type(op)](read(left), read(right))
        case ast.BoolOp(op, values):
            return (sympy.And if isinstance(op, ast.And) else sympy.Or)(*map(read, values))
        case ast.Compare(left, [op], [right]) if type(op) in _COMPARISONS:
            return sympy.Rel(read(left), read(right), _COMPARISONS[type(op)])
        case ast.Call(ast.Name(id="max" | "min" as name), [_, _, *_] as args, []) if len(args) <= 8:
            return (sympy.Max if name == "max" else sympy.Min)(*map(read, args))
        case ast.Call(ast.Name(id="int"), [ast.BinOp(op=ast.FloorDiv()) as arg], []):
            return read(arg)
    raise ValueError(f"it has a {type(tree).__name__} that sizes never need")


_BINARY: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Mod: operator.mod,
}


def plain(expr: Any) -> Any:
    """A Python number if the expression has no symbols, else the expression."""
    return evaluate(expr, {}) if is_symbolic(expr) and not expr.free_symbols else expr


# From torch


def from_torch(thing: Any, names: Mapping[str, str] | None = None) -> Any:
    """The expression of a `SymInt`, `SymFloat`, `SymBool` or torch's sympy; others pass through.

    Symbols take their `names`. Raises ValueError if it has no exact form here.
    """
    expr = thing.node.expr if isinstance(thing, _TORCH_SYMBOLS) else thing
    if not is_symbolic(expr):
        return expr
    found = _translated(expr, tuple((names or {}).items()))
    if isinstance(thing, torch.SymFloat) and found.is_integer:
        found = found * 1.0
    return plain(found)


@functools.lru_cache(maxsize=1024, typed=True)
def _translated(expr: Any, names: tuple[tuple[str, str], ...]) -> Any:
    import sympy

    if expr.is_Symbol:
        return symbol(dict(names).get(expr.name, expr.name))
    if not expr.args:
        return expr
    args = [_translated(arg, names) for arg in expr.args]
    if expr.is_Relational:
        return sympy.Rel(*args, expr.rel_op)
    match name := type(expr).__name__:
        case "Add" | "Mul" | "Max" | "Min" | "Mod" | "And" | "Or" | "Not":
            return getattr(sympy, name)(*args)
        case "PythonMod":
            return sympy.Mod(*args)
        case "FloorDiv" | "CleanDiv":
            return sympy.floor(args[0] / args[1])
        case "Pow" | "PowByNatural" | "FloatPow" if args[1].is_Number:
            return args[0] ** args[1]
        case "OpaqueUnaryFn_sqrt":
            return args[0] ** 0.5
        case "IntTrueDiv" | "FloatTrueDiv":
            quotient = args[0] / args[1]
            return quotient * 1.0 if quotient.is_integer else quotient
        case "ToFloat" | "Identity":
            return args[0]
        case "FloorToInt" | "floor":
            return sympy.floor(_exact(args[0]))
        case "TruncToInt" if args[0].is_nonnegative:
            return sympy.floor(_exact(args[0]))
        case "CeilToInt" | "ceiling":
            top, bottom = _exact(args[0]).as_numer_denom()
            return sympy.floor((top + bottom - 1) / bottom)
    raise ValueError(f"{expr} has no exact form as a size")


def _exact(expr: Any) -> Any:
    """Floats as fractions, if they are so simple that Python's arithmetic would not round."""
    import sympy

    exact = {number: sympy.Rational(number) for number in expr.atoms(sympy.Float)}
    if any(fraction.q > 1024 for fraction in exact.values()):
        raise ValueError(f"rounding decides the integer part of {expr}")
    return expr.xreplace(exact)

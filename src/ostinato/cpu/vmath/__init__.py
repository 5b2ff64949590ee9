"""The pointwise primitives on builder values, scalars or vectors of any length.

An element's result depends neither on its lane nor on its neighbours.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass

from ostinato.cpu.builder import Builder, Operand, Value
from ostinato.cpu.shuffles import joined
from ostinato.cpu.vmath import exponential, logarithm, trigonometry
from ostinato.cpu.vmath.conversion import convert
from ostinato.cpu.vmath.floats import libm
from ostinato.ir import prims

__all__ = ["RULES", "convert", "emit"]

Rule = Callable[..., Value]


def emit(prim: prims.Prim, *operands: Operand, exact: bool = False) -> Value:
    """Emit any pointwise primitive but `convert` and `iota`. At least one operand is a `Value`.

    `exact` is for Python's numbers: it gives the bits that the `math` module gives.
    """
    b = next(operand.b for operand in operands if isinstance(operand, Value))
    if prim is prims.where:
        return b.select(b.value(operands[0]), *operands[1:])
    rule = RULES[prim]
    if exact and isinstance(rule, Elementary):
        rule = rule.exact
    return rule(*b.unify(*operands))


@dataclass(frozen=True, slots=True)
class Elementary:
    """An elementary function, such as `exp`, that takes many instructions.

    It is compiled once, for one register or two, and called: that keeps kernels quick to compile.
    Where it is `hot` and float32 vectors fill a register, it is written in line.
    """

    name: str
    formula: Rule
    hot: bool = False

    def __call__(self, *operands: Value) -> Value:
        b, type = operands[0].b, operands[0].type
        width = b.target.lanes(type.element)
        if self.hot and type.bits == 32 and type.lanes >= width:
            return self.formula(*operands)
        if type.lanes in (width, 2 * width):
            return b.routine(f"{self.name}.{type}", self._write, type, *operands)
        results = []
        for start in range(0, type.lanes, width):
            lanes = [min(lane, type.lanes - 1) for lane in range(start, start + width)]
            results.append(self(*(operand.shuffle(lanes) for operand in operands)))
        return joined(results).shuffle(range(type.lanes))

    def _write(self, b: Builder) -> None:
        b.ret(self.formula(*b.args))

    def exact(self, *operands: Value) -> Value:
        if self is sigmoid:
            return 1 / (1 + exp.exact(-operands[0]))
        return libm(self.name, *operands)


exp = Elementary("exp", exponential.exp, hot=True)
sigmoid = Elementary("sigmoid", exponential.sigmoid, hot=True)
log = Elementary("log", logarithm.log)


def _extreme(pick: Callable[[Value, Value], Value], x: Value, y: Value) -> Value:
    if not x.type.is_float:
        return pick(x, y)
    if y.is_constant:  # LLVM folds the test for NaN away, so `relu` is one instruction
        x, y = y, x
    return x.b.select(x != x, x, pick(x, y))


def _divmod(x: Value, y: Value) -> tuple[Value, Value]:
    b = x.b
    if x.type.is_unsigned:
        return x // b.max(y, 1), x % b.max(y, 1)
    # The processor traps on a divisor of 0, and of -1 under the smallest integer.
    divisor = b.select((y == 0) | (y == -1), 1, y)
    quotient = x // divisor
    remainder = x - quotient * divisor
    rounded_up = (remainder != 0) & ((remainder ^ divisor) < 0)
    quotient = b.select(y == -1, -x, b.select(rounded_up, quotient - 1, quotient))
    return quotient, b.select(rounded_up, remainder + divisor, remainder)


def _shifted_left(x: Value, count: Value) -> Value:
    return x.b.select(count.below(x.type.bits), x << count, 0)


def _shifted_right(x: Value, count: Value) -> Value:
    bits = x.type.bits
    return x.b.select(count.below(bits), x >> count, 0 if x.type.is_unsigned else x >> bits - 1)


def _rounding(intrinsic: str) -> Rule:
    return lambda x: x.b.intrinsic(intrinsic, x) if x.type.is_float else x


RULES: dict[prims.Prim, Rule] = {
    prims.neg: operator.neg,
    prims.absolute: abs,
    prims.sqrt: lambda x: x.b.intrinsic("sqrt", x),
    prims.exp: exp,
    prims.expm1: Elementary("expm1", exponential.expm1),
    prims.log: log,
    prims.log1p: Elementary("log1p", logarithm.log1p),
    prims.tanh: Elementary("tanh", exponential.tanh, hot=True),
    prims.sigmoid: sigmoid,
    prims.erf: Elementary("erf", exponential.erf, hot=True),
    prims.sin: Elementary("sin", trigonometry.sin),
    prims.cos: Elementary("cos", trigonometry.cos),
    prims.floor: _rounding("floor"),
    prims.ceil: _rounding("ceil"),
    prims.trunc: _rounding("trunc"),
    prims.nearest: _rounding("roundeven"),
    prims.invert: operator.invert,
    prims.add: lambda x, y: x | y if x.type.bits == 1 else x + y,
    prims.sub: operator.sub,
    prims.mul: operator.mul,
    prims.div: operator.truediv,
    prims.power: Elementary("pow", logarithm.power),
    prims.atan2: Elementary("atan2", trigonometry.atan2),
    prims.maximum: lambda x, y: _extreme(x.b.max, x, y),
    prims.minimum: lambda x, y: _extreme(x.b.min, x, y),
    prims.both: operator.and_,
    prims.either: operator.or_,
    prims.differ: operator.xor,
    prims.shift_left: _shifted_left,
    prims.shift_right: _shifted_right,
    prims.eq: operator.eq,
    prims.ne: operator.ne,
    prims.lt: operator.lt,
    prims.le: operator.le,
    prims.floordiv: lambda x, y: _divmod(x, y)[0],
    prims.mod: lambda x, y: _divmod(x, y)[1],
}

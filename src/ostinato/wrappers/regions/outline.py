"""Cuts statements or an expression out of their function, as the code of a function of their own.

That function has all the variables of the original as its closure, so whatever it assigns is
assigned, even if it then raises. It returns None, or the jump by which it left and a value.
"""

import ast
from dataclasses import dataclass
from types import CodeType
from typing import Any

from ostinato.wrappers.regions import source, syntax
from ostinato.wrappers.regions.gating import JUMPS, Jump
from ostinato.wrappers.regions.syntax import Block, Span, attribute, call, load, placed, span_of
from ostinato.wrappers.regions.variables import Variables, always_assigned, bound_in

_NAME = "<region>"
#: A region's last constant. Its names are its function's, since tracebacks show them.
_MARK = "\0ostinato's region"


@dataclass(frozen=True)
class Cut:
    """What a region holds: one expression, or consecutive statements of one block."""

    nodes: tuple[Any, ...]
    #: How many statements of the block come after them.
    remaining: int = 0
    #: Blocks inside that seldom run. They are left out, so that what they read needs no guard.
    rare: tuple[tuple[ast.stmt, ...], ...] = ()
    #: The subscripts and calls that turn a variable's NumPy array into a tensor.
    conversions: tuple[ast.expr, ...] = ()

    @property
    def span(self) -> Span:
        return span_of(self.nodes[0], self.nodes[-1])

    @property
    def is_expression(self) -> bool:
        return isinstance(self.nodes[0], ast.expr)

    @property
    def arrays(self) -> list[str]:
        """The variables that hold those arrays. The region is given a tensor for each."""
        return arrays_in(self.conversions)


def arrays_in(conversions: tuple[ast.expr, ...]) -> list[str]:
    """Return the variables that these subscripts and calls turn into tensors."""
    return sorted({name.id for node in conversions for name in converted_in(node)})


def converted_in(node: ast.expr) -> list[ast.Name]:
    """Return the variables that a subscript or a call could be turning into a tensor."""
    operands: list[ast.expr] = []
    if isinstance(node, ast.Subscript):
        operands = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        operands = [each for each in operands if not _is_constant(each)]
    elif isinstance(node, ast.Call) and all(k.arg in ("dtype", "device") for k in node.keywords):
        operands = node.args
    return [operands[0]] if len(operands) == 1 and isinstance(operands[0], ast.Name) else []


def _is_constant(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant | ast.Slice)


def is_region(code: CodeType) -> bool:
    return code.co_consts[-1:] == (_MARK,)


def outline(variables: Variables, cut: Cut, helpers: Any) -> CodeType:
    """Return the code of a region. `helpers` has the functions that it may call."""
    definition, first = variables.definition, cut.nodes[0]
    outliner = _Outliner(variables, cut)
    if cut.is_expression:
        body = [outliner.leaving(Jump.RETURN, outliner.part(first), first)]
    else:
        body = syntax.without_declarations(outliner.block(list(cut.nodes), in_loop=False))
    assigned = set() if definition.header else bound_in([*syntax.evaluated_here(cut.nodes)])
    body[:0] = syntax.declared(ast.Global, variables.globals | assigned)
    body[:0] = syntax.declared(ast.Nonlocal, variables.cells)
    region = syntax.function(_NAME, map(_parameter, cut.arrays), [placed(s, first) for s in body])
    # With its function's name and first line, the region has that function's key.
    nest: Block = [placed(region, ast.Pass(lineno=definition.code.co_firstlineno, col_offset=0))]
    nest += syntax.made_local(variables.own)
    (code,) = source.nested_in(definition.compile([placed(s, first) for s in nest], helpers))
    assert code.co_freevars == variables.cells
    code = source.mapped(code, _named_as_outside)
    name, qualname = definition.code.co_name, definition.code.co_qualname
    return code.replace(co_name=name, co_qualname=qualname, co_consts=(*code.co_consts, _MARK))


def _named_as_outside(code: CodeType) -> CodeType:
    return code.replace(co_qualname=code.co_qualname.replace(f"{_NAME}.<locals>.", ""))


def _parameter(array: str) -> str:
    return f".{array}"


class _Outliner:
    """Copies the nodes of a cut, with the changes that a frame of their own calls for."""

    def __init__(self, variables: Variables, cut: Cut) -> None:
        self._variables, self._cut = variables, cut
        self._rare = {block[0]: number for number, block in enumerate(cut.rare)}

    def leaving(self, jump: Jump, value: ast.expr | None, anchor: ast.AST) -> ast.stmt:
        result = ast.Tuple([ast.Constant(int(jump)), value or ast.Constant(None)], ast.Load())
        return placed(ast.Return(result), anchor)

    def block(self, block: Block, in_loop: bool) -> Block:
        if block[0] in self._rare:
            number = ast.Constant(self._rare[block[0]])
            steps: Block = [ast.Expr(call(_helper("run_rare"), number))]
            # These stores change nothing, but show that later reads do not see the old values.
            for name in sorted(always_assigned(block)):
                value = call(_helper("variable"), ast.Constant(name))
                steps.append(ast.Assign([ast.Name(name, ast.Store())], value))
            return [placed(step, block[0]) for step in steps]
        return [self._statement(statement, in_loop) for statement in block]

    def _statement(self, statement: ast.stmt, in_loop: bool) -> ast.stmt:
        if isinstance(statement, ast.Return):
            return self.leaving(
                Jump.RETURN, statement.value and self.part(statement.value), statement
            )
        if isinstance(statement, ast.Break | ast.Continue) and not in_loop:
            return self.leaving(JUMPS[type(statement)], None, statement)

        def block(inner: Block) -> Block:
            is_body = isinstance(statement, syntax.LOOPS) and inner is statement.body
            return self.block(inner, in_loop or is_body)

        def part(node: Any) -> Any:
            is_clause = isinstance(node, ast.ExceptHandler | ast.match_case)
            return syntax.rebuilt(node, self.part, block) if is_clause else self.part(node)

        return syntax.rebuilt(statement, part, block)

    def part(self, node: Any) -> Any:
        if isinstance(node, syntax.CLOSURES):
            return node
        if syntax.is_call_of(node, "super"):
            # It reads the first parameter of its frame, and a region's frame has none.
            finder = ast.Lambda(syntax.parameters([".self"]), node)
            return placed(call(finder, load(self._variables.first)), node)
        if node not in self._cut.conversions:
            return syntax.rebuilt(node, self.part)
        (array,) = converted_in(node)
        is_index = isinstance(node, ast.Subscript)
        helper = _helper("as_index" if is_index else "as_operand")
        tensor = placed(call(helper, ast.Constant(array.id), load(_parameter(array.id))), array)

        def swapped(part: Any) -> Any:
            if part is getattr(node, "slice", None) and isinstance(part, ast.Tuple):
                return syntax.rebuilt(part, swapped)
            return tensor if part is array else self.part(part)

        new = syntax.rebuilt(node, swapped)
        if is_index:
            new.value = placed(call(_helper("indexed"), new.value), node)
        else:
            new.func = placed(call(_helper("converter"), new.func), node)
        return new


def _helper(name: str) -> ast.expr:
    return attribute(ast.Constant(source.CONSTANT), name)

"""Rewrites a function or a module with gates, at which regions can later take over its work.

A running frame cannot be given new code, so every place where a region could start gets a gate
beforehand. The statements stay where they are, and run there unless a gate says that a region has
done their work. With `F` for the call's `Frame` and `G` for its `Gates`:

    statement    if F.skip or G.run3 and G.run3(F): F.skip -= 1
                 else: statement
    expression   F.take() if G.run4 and G.run4(F) else expression
    f(x)         G.enter5(f)(x)
    a block      G.due6() and G.wake(6); statements
    a loop body  if G.live7 and (G.due7() and G.wake(7) or G.on7): the gated block
                 else: the block as it was

A function's variables all become cells, which `F` holds and its regions share.
"""

import ast
import enum
import functools
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

from ostinato.wrappers.regions import syntax
from ostinato.wrappers.regions.source import CONSTANT
from ostinato.wrappers.regions.syntax import Block, attribute, call, changed, load, placed
from ostinato.wrappers.regions.variables import Variables

#: The variable that holds a function's `Frame`. No source can name it.
FRAME = ".frame"
#: The expressions that can be regions. Gating `and` or `not` would test a value twice.
GATED = (ast.Call, ast.BinOp, ast.Subscript, ast.Compare, *syntax.COMPREHENSIONS)
_CLOSED = (*syntax.CLOSURES, ast.pattern, getattr(ast, "TypeAlias", ast.pattern))


class Jump(enum.IntEnum):
    """How a region left its block."""

    BREAK = 1
    CONTINUE = 2
    RETURN = 3


JUMPS = {ast.Break: Jump.BREAK, ast.Continue: Jump.CONTINUE, ast.Return: Jump.RETURN}


def operands_of(node: ast.AST) -> Iterator[ast.expr]:
    """Yield the outermost expressions in `node` that have gates, but none in its blocks."""
    if not isinstance(node, (*_CLOSED, *syntax.COMPREHENSIONS)):
        for part in syntax.parts_of(node):
            if _is_open(node, part):
                yield from [part] if _has_gate(part) else operands_of(part)  # type: ignore[misc]


def _has_gate(node: ast.AST) -> bool:
    is_chain = isinstance(node, ast.Compare) and len(node.ops) > 1
    return isinstance(node, GATED) and not (is_chain or _is_target(node))


def _is_target(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)


def _is_open(node: ast.AST, part: ast.AST) -> bool:
    return not (_is_target(part) or part is getattr(node, "annotation", None))


class Gating:
    """The gated form of one definition, with the number of each of its gates."""

    def __init__(self, variables: Variables) -> None:
        self._variables, self._definition = variables, variables.definition
        #: The statements and expressions that have a `run` gate, and the calls with an `enter` one.
        self.runs: dict[ast.AST, int] = {}
        self.calls: dict[ast.AST, int] = {}
        #: Every block, by its number.
        self.blocks: list[Block] = []
        body = self._definition.body
        # These must stay first: a docstring, and a module's imports from `__future__`.
        count = next((at for at, s in enumerate(body) if not _must_lead(s, at)), len(body))
        self._head, self.body = body[:count], body[count:]
        self._gated = self._tidying(self._block(self.body)) if self.body else []

    def compile(self, constant: Any, is_shared: bool = False) -> CodeType:
        """Return the gated code. `constant` is a module's `Frame`, or what begins a function's.

        Code that `is_shared` replaces a function's own, where `torch.compile` may meet it.
        """
        variables, header = self._variables, self._definition.header
        declarations = syntax.declared(ast.Global, variables.globals)
        if not (header and self.body):
            body = [*declarations, *self._gated]
            return self._definition.compile([*self._head, *self._placed(body)], constant)
        declarations += syntax.declared(ast.Nonlocal, variables.free)
        closure = syntax.declared(ast.Nonlocal, variables.cells) or [ast.Pass()]
        begin: ast.expr = call(attribute(ast.Constant(CONSTANT), "begin"), load(FRAME))
        prologue: Block = [syntax.function(FRAME, (), closure), _assign(begin)]
        forget = ast.Delete([ast.Name(FRAME, ast.Del())])
        if is_shared:
            asks = ast.ImportFrom("torch.compiler", [ast.alias("is_compiling", FRAME)], 0)
            compiled = [_assign(ast.Constant(None))]
            if self._names_locals:  # Dynamo cannot load the constant that hides the gates.
                compiled = [forget, *syntax.without_declarations(self.body), ast.Return()]
            prologue = [asks, ast.If(call(load(FRAME)), compiled, prologue)]
        # A variable that only an annotation declares must stay a variable.
        prologue += syntax.made_local(variables.own)
        either = ast.If(load(FRAME), self._gated, [forget, *self._plain(self.body)])
        body = self._placed([*declarations, *prologue, either])
        return self._definition.compile([*self._head, *body], constant)

    def _placed(self, block: Block) -> Block:
        return [placed(statement, self.body[0]) for statement in block]

    def _frame(self, name: str = "") -> Any:
        frame = load(FRAME) if self._definition.header else ast.Constant(CONSTANT)
        return attribute(frame, name) if name else frame

    def _gate(self, name: str) -> ast.expr:
        return attribute(self._frame("gates"), name)

    def _run(self, node: ast.AST) -> ast.expr:
        name = f"run{self.runs.setdefault(node, len(self.runs))}"
        return ast.BoolOp(ast.And(), [self._gate(name), call(self._gate(name), self._frame())])

    def _plain(self, block: Block) -> Block:
        """Return a block with no gates, and with no declaration, since those must come first."""
        if not self._definition.header:
            return [self._without_globals(statement) for statement in block]
        return [self._hiding(statement) for statement in syntax.without_declarations(block)]

    def _without_globals(self, node: Any) -> Any:
        if isinstance(node, ast.Global):
            return ast.copy_location(ast.Pass(), node)
        is_leaf = isinstance(node, (ast.expr, *syntax.DEFINITIONS))
        return node if is_leaf else syntax.rebuilt(node, self._without_globals)

    def _hiding(self, node: Any) -> Any:
        if not self._names_locals or isinstance(node, _CLOSED):
            return node
        if syntax.is_call_of(node, "locals", "vars"):
            return placed(call(attribute(ast.Constant(CONSTANT), "hide"), node), node)
        return syntax.rebuilt(node, self._hiding)

    @functools.cached_property
    def _names_locals(self) -> bool:
        names = {"locals", "vars"}.intersection(self._definition.code.co_names)
        return bool(names and self._definition.header)

    def _block(self, block: Block, is_loop: bool = False) -> Block:
        number = len(self.blocks)
        self.blocks.append(block)
        wake = call(self._gate("wake"), ast.Constant(number))
        counted: ast.expr = ast.BoolOp(ast.And(), [call(self._gate(f"due{number}")), wake])
        gated = [self._statement(statement) for statement in block]
        if jumps := syntax.jumps_in(block):
            gated.append(placed(self._jumping(jumps), block[-1]))
        if not is_loop:
            return [placed(ast.Expr(counted), block[0]), *gated]
        is_on = ast.BoolOp(ast.Or(), [counted, self._gate(f"on{number}")])
        is_on = ast.BoolOp(ast.And(), [self._gate(f"live{number}"), is_on])
        return [placed(ast.If(is_on, gated, self._plain(block)), block[0])]

    def _jumping(self, jumps: Block) -> ast.stmt:
        """Return the statement that repeats the jump by which a region left the block."""
        has_value = any(getattr(jump, "value", None) for jump in jumps)
        stop = changed(self._frame("skip"), ctx=ast.Store())
        steps: Block = [ast.Assign([stop], ast.Constant(0))]
        for kind in dict.fromkeys(type(jump) for jump in jumps):
            is_it = ast.Compare(self._frame("jump"), [ast.Eq()], [ast.Constant(int(JUMPS[kind]))])
            gives = has_value and kind is ast.Return
            jump = ast.Return(call(self._frame("take"))) if gives else kind()
            steps.append(ast.If(is_it, [jump], []))
        return ast.If(self._frame("skip"), steps, [])

    def _tidying(self, block: Block) -> Block:
        """Wrap a block, so that an exception from a region has the traceback that it would have."""
        # Unlike a handler, `with` leaves the frame's `f_lineno` at the line that raised.
        return [placed(ast.With([ast.withitem(self._frame())], block), block[0])]

    def _statement(self, statement: ast.stmt) -> ast.stmt:
        def block(inner: Block) -> Block:
            is_body = inner is getattr(statement, "body", None)
            gated = self._block(inner, is_body and isinstance(statement, syntax.LOOPS))
            is_watched = getattr(statement, "finalbody", None) not in (None, [], inner)
            is_watched |= is_body and isinstance(statement, syntax.GUARDED)
            return self._tidying(gated) if is_watched else gated

        def part(node: Any) -> Any:
            if isinstance(node, ast.ExceptHandler | ast.match_case):
                return syntax.rebuilt(node, self._expression, block)
            return self._expression(node) if _is_open(statement, node) else self._hiding(node)

        test = ast.BoolOp(ast.Or(), [self._frame("skip"), self._run(statement)])
        gated = statement
        if not isinstance(statement, _CLOSED):
            gated = syntax.rebuilt(statement, part, block)
        if isinstance(gated, ast.Expr) and isinstance(either := gated.value, ast.IfExp):
            # Python would drop the value at no line, which a finaliser or a warning could see.
            ways = [changed(gated, value=value) for value in (either.body, either.orelse)]
            gated = ast.If(either.test, [ways[0]], [ways[1]])
        if isinstance(gated, ast.Global | ast.Nonlocal | ast.AnnAssign):
            header = self._definition.header
            gated = (
                syntax.without_declarations([gated])[0] if header else self._without_globals(gated)
            )
        count = ast.AugAssign(
            changed(self._frame("skip"), ctx=ast.Store()), ast.Sub(), ast.Constant(1)
        )
        return placed(ast.If(test, [count], [gated]), statement)

    def _expression(self, node: Any, has_gates: bool = True) -> Any:
        if (
            isinstance(node, _CLOSED)
            or _is_target(node)
            or syntax.is_call_of(node, "locals", "vars")
        ):
            return self._hiding(node)
        inside = has_gates and not isinstance(node, syntax.COMPREHENSIONS)
        new = syntax.rebuilt(node, functools.partial(self._expression, has_gates=inside))
        if isinstance(node, ast.Call) and not syntax.is_call_of(node, "super"):
            gate = self._gate(f"enter{self.calls.setdefault(node, len(self.calls))}")
            new.func = placed(call(gate, new.func), node)
            self._place_as_method(new, node)
        if has_gates and _has_gate(node):
            either = placed(ast.IfExp(self._run(node), call(self._frame("take")), new), node)
            # Python 3.11 gives this place to the gate's jumps, and later ones to a `for` or `with`.
            return ast.copy_location(either, node) if sys.version_info >= (3, 12) else either
        return new

    def _place_as_method(self, new: ast.Call, old: ast.Call) -> None:
        """Start a call where Python would: at the method's name, if that is on a later line."""
        method = old.func
        if not isinstance(method, ast.Attribute) or method.end_lineno == old.lineno:
            return
        is_unpacked = any(isinstance(arg, ast.Starred) for arg in old.args)
        is_unpacked |= any(keyword.arg is None for keyword in old.keywords)
        if not (is_unpacked or getattr(method.value, "id", None) in self._definition.imported):
            assert method.end_lineno and method.end_col_offset is not None
            new.lineno = method.end_lineno
            new.col_offset = max(method.end_col_offset - len(method.attr), 0)


def _assign(value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(FRAME, ast.Store())], value)


def _must_lead(statement: ast.stmt, at: int) -> bool:
    if isinstance(statement, ast.ImportFrom):
        return statement.module == "__future__"
    value = statement.value if isinstance(statement, ast.Expr) and at == 0 else None
    return isinstance(value, ast.Constant) and isinstance(value.value, str)

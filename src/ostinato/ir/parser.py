"""Parses the text that `printer` writes. Nothing is evaluated, so the text may be untrusted."""

import ast
import base64
import functools
import math
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from ostinato._torch.tracing import find_operator
from ostinato.diagnostics import BACKWARD_OF, Source
from ostinato.ir import generator, prims, sizes
from ostinato.ir.expressions import kind_of
from ostinato.ir.graph import CPU, NUMBER_DTYPES, Graph, Node, Shift, Type, Value, leaves
from ostinato.ir.printer import NO_SOURCE, show_dtype
from ostinato.ir.sizes import Assumption, Size, contiguous_strides, is_dense

T = TypeVar("T")

_MAX_DEPTH = 32
_MAX_RANK = 64
_ENUMS = {
    str(thing): thing
    for thing in vars(torch).values()
    if isinstance(thing, torch.dtype | torch.layout | torch.memory_format)
}
DTYPES = {show_dtype(thing): thing for thing in _ENUMS.values() if isinstance(thing, torch.dtype)}
_NUMBERS = {kind.__name__: Type(dtype, number=True) for kind, dtype in NUMBER_DTYPES.items()}
_WORDS = {"None": None, "True": True, "False": False, **_ENUMS}
_GENERATOR_CALLS = {call.name: call for call in generator.CALLS}

_VALUE = re.compile(r"%\w+", re.ASCII)
_WORD = re.compile(r"[A-Za-z_][\w.]*", re.ASCII)
_KEYWORD = re.compile(r"([A-Za-z_]\w*)=(?!=)", re.ASCII)
_OPERATOR = re.compile(r"[A-Za-z_][\w.]*(\([^()]*\)(?=\())?", re.ASCII)
_DEVICE = re.compile(r"[a-z]+(:\d{1,2})?", re.ASCII)
_STRING = re.compile(r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\"""")
_INTEGER = re.compile(r"-?\d{1,20}", re.ASCII)
_FLOAT = re.compile(r"-?(inf|nan|\d++(\.\d*+)?(e[-+]?\d++)?)", re.ASCII)
_BRACKET = re.compile(r"[,()\[\]{}]")
_WHY = re.compile(r"\((\w+)\) ", re.ASCII)
_SOURCE = re.compile(r"(.*?):(\d{1,9})(?:  (.*))?", re.ASCII)


class ParseError(ValueError):
    """The text is no graph; the message says where and why."""


@dataclass(frozen=True)
class Quoted(Source):
    """A source line that carries its own text, since its file may be on another machine."""

    text: str = ""

    @property
    def _name(self) -> str:
        return self.file


@dataclass(frozen=True, repr=False)
class Named:
    """A placeholder for a Python function or object, of which the text has only the name."""

    name: str

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(f"`{self.name}` was a Python function, which a graph's text cannot hold")


def parse(text: str) -> Graph:
    """Return the graph that prints as `text`. Raise `ParseError` for any other text."""
    reader = _Reader()
    for number, line in enumerate(text.split("\n"), 1):
        reader.line, reader.at = line.strip(), 0
        try:
            reader.statement()
        except (ValueError, ArithmeticError) as error:
            start = max(0, reader.at - 30)
            excerpt = reader.line[start : start + 70]
            raise ParseError(f"line {number}: {error}, in {excerpt!r}") from None
    if reader.inputs is None or reader.outputs is None:
        raise ParseError("a graph starts with `graph(...):` and ends with `return`")
    nodes, writes = tuple(reader.nodes), tuple(reader.writes)
    return Graph(reader.inputs, nodes, reader.outputs, writes, tuple(reader.assumptions))


def parse_source(text: str) -> Source | None:
    found, backward = (
        _SOURCE.fullmatch(text.removeprefix(BACKWARD_OF)),
        text.startswith(BACKWARD_OF),
    )
    return Quoted(found[1], int(found[2]), found[3] or "", backward=backward) if found else None


class _Reader:
    """A recursive-descent parser that takes one line at a time."""

    def __init__(self) -> None:
        self.line, self.at = "", 0
        self.inputs: tuple[Value, ...] | None = None
        self.outputs: tuple[Value, ...] | None = None
        self.nodes: list[Node] = []
        self.writes: list[tuple[Value, Value]] = []
        self.assumptions: list[Assumption] = []
        self._values: dict[str, Value] = {}
        self._declared: dict[str, Value] = {}
        self._source: Source | None = None
        self._grad = False

    def statement(self) -> None:
        if not self.line:
            return
        if self._accept("#"):
            comment = self.line[1:].strip()
            self._source = None if comment == NO_SOURCE else parse_source(comment) or self._source
            return
        if self.outputs is not None:
            raise ValueError("nothing may follow `return`")
        if self.inputs is None:
            self._expect("graph(")
            self.inputs = tuple(self._until(")", self._declaration))
            self._expect(":")
        elif self.line in ("grad on", "grad off"):
            self._grad, self.at = self.line == "grad on", len(self.line)
        elif self._accept("assume "):
            self.assumptions.append(self._assumption())
        elif self._accept("write "):
            target = self._value()
            self._expect("=")
            self.writes.append((target, self._value()))
        elif self.line == "return" or self.line.startswith("return "):
            self._expect("return")
            outputs = self._comma_separated(self._value) if self.line != "return" else []
            self.outputs = tuple(outputs)
        else:
            self.nodes.append(self._node())
        if self.at < len(self.line):
            raise ValueError("expected the end of the line")
        self._values |= self._declared
        self._declared.clear()

    def _assumption(self) -> Assumption:
        text, _, note = self.line[self.at :].partition("#")
        condition, self.at = _expression(text), len(self.line)
        why = _WHY.match(note := note.strip())
        source = parse_source(note[why.end() :] if why else note)
        return Assumption(condition, source, why[1] if why else "")

    def _node(self) -> Node:
        results: list[Value | None] = []
        if self.line.startswith(("%", "_,", "_ ")):
            results = self._comma_separated(
                lambda: None if self._accept("_") else self._declaration()
            )
            self._expect("=")
        op = _operator(self._match(_OPERATOR, "an operator"))
        self._expect("(")
        args, kwargs = (
            ((self._literal(results),), {}) if op is prims.constant else self._arguments()
        )
        writes = self._comma_separated(self._value) if self._accept("writes") else []
        grad = self._grad and not isinstance(op, prims.Prim)
        return Node(op, args, tuple(results), kwargs, self._source, tuple(writes), grad)

    def _arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args: list[Any] = []
        kwargs: dict[str, Any] = {}

        def one() -> None:
            if name := self._optional(_KEYWORD)[:-1]:
                if name in kwargs:
                    raise ValueError(f"`{name}` is given twice")
                kwargs[name] = self._argument()
            elif kwargs:
                raise ValueError("a positional argument follows a keyword")
            else:
                args.append(self._argument())

        self._until(")", one)
        return tuple(args), kwargs

    def _argument(self, depth: int = 0) -> Any:
        if self._peek("%"):
            return self._value()
        if self._peek("'") or self._peek('"'):
            return self._string()
        if self._accept("["):
            return self._nested("]", depth + 1)
        for opening, make in _CONSTRUCTORS.items():
            if self._accept(opening):
                return make(self._nested(")", depth + 1))
        text = self._item_text()
        if text in _WORDS:
            return _WORDS[text]
        if _INTEGER.fullmatch(text):
            return int(text)
        return float(text) if _FLOAT.fullmatch(text) else _expression(text)

    def _nested(self, closing: str, depth: int) -> list[Any]:
        if depth > _MAX_DEPTH:
            raise ValueError("brackets are nested too deeply")
        return self._until(closing, lambda: self._argument(depth))

    def _literal(self, results: list[Value | None]) -> torch.Tensor:
        self._expect("tensor(")
        data = self._argument()
        self._expect(")")
        self._expect(")")
        if len(results) != 1 or results[0] is None:
            raise ValueError("a constant has one result")
        return _tensor(data, results[0].type)

    def _declaration(self) -> Value:
        name = self._match(_VALUE, "a value, such as %0")
        if name in self._values or name in self._declared:
            raise ValueError(f"{name} is defined twice")
        self._expect(":")
        value = Value(self._type())
        if self._accept("in "):
            # One call may give both new memory and a view of it.
            value = replace(value, base=self._value(self._declared))
            while self._accept("+"):
                value = self._with_displacement(value)
        self._declared[name] = value
        return value

    def _with_displacement(self, value: Value) -> Value:
        if not self._peek("(%"):
            if value.offset != 0:
                raise ValueError("a view has one offset")
            return replace(value, offset=self._term())
        self._expect("(")
        index = self._value()
        self._expect("<")
        limit = self._term()
        self._expect(")")
        self._expect("*")
        return replace(value, shifts=(*value.shifts, Shift(index, self._term(), limit)))

    def _type(self) -> Type:
        name = self._match(_WORD, "a type, such as f32[2, 3]")
        if not self._accept("["):
            if name not in _NUMBERS:
                raise ValueError(f"`{name}` is not a type")
            return _NUMBERS[name]
        if name not in DTYPES:
            raise ValueError(f"`{name}` is not a dtype")
        opaque = self._accept("?]")
        shape = () if opaque else self._sizes("]")
        strides = self._sizes("}") if self._accept("{") else contiguous_strides(shape)
        if len(shape) != len(strides):
            raise ValueError("sizes and strides differ in number")
        device = _device([self._match(_DEVICE, "a device")]) if self._accept("on ") else CPU
        conj, neg = self._accept("conj"), self._accept("neg")
        return Type(DTYPES[name], shape, strides, device, opaque=opaque, conj=conj, neg=neg)

    def _sizes(self, closing: str) -> tuple[Size, ...]:
        found = self._until(closing, lambda: _size(self._item_text()))
        if len(found) > _MAX_RANK:
            raise ValueError(f"a tensor has at most {_MAX_RANK} dimensions")
        return tuple(found)

    def _term(self) -> Size:
        if not self._accept("("):
            return _size(self._optional(_INTEGER) or self._match(_WORD, "a size"))
        text = self._item_text()
        self._expect(")")
        return int(text) if _INTEGER.fullmatch(text) else _size(text)

    def _item_text(self) -> str:
        """Consume and return the text up to the next comma or closing bracket at this depth."""
        depth, start, end = 0, self.at, len(self.line)
        for bracket in _BRACKET.finditer(self.line, start):
            if depth == 0 and bracket[0] in ",)]}":
                end = bracket.start()
                break
            depth += (bracket[0] in "([{") - (bracket[0] in ")]}")
        self.at = end
        return self.line[start:end].strip()

    def _value(self, also: dict[str, Value] | None = None) -> Value:
        name = self._match(_VALUE, "a value, such as %0")
        found = self._values.get(name) or (also or {}).get(name)
        if found is None:
            raise ValueError(f"{name} is not defined")
        return found

    def _string(self) -> str:
        quoted = self._match(_STRING, "a string")
        if "\\" not in quoted:
            return quoted[1:-1]
        try:
            with warnings.catch_warnings(action="error"):
                return str(ast.literal_eval(quoted))
        except SyntaxError:
            raise ValueError("a string is malformed") from None

    def _comma_separated(self, read: Callable[[], T]) -> list[T]:
        found = [read()]
        while self._accept(","):
            found.append(read())
        return found

    def _until(self, closing: str, read: Callable[[], T]) -> list[T]:
        found = [] if self._peek(closing) else self._comma_separated(read)
        self._expect(closing)
        return found

    def _peek(self, text: str) -> bool:
        self._skip_spaces()
        return self.line.startswith(text, self.at)

    def _accept(self, text: str) -> bool:
        found = self._peek(text)
        self.at += len(text) * found
        return found

    def _expect(self, text: str) -> None:
        if not self._accept(text):
            raise ValueError(f"expected `{text}`")

    def _optional(self, pattern: re.Pattern[str]) -> str:
        self._skip_spaces()
        found = pattern.match(self.line, self.at)
        self.at = found.end() if found else self.at
        return found[0] if found else ""

    def _match(self, pattern: re.Pattern[str], what: str) -> str:
        if found := self._optional(pattern):
            return found
        raise ValueError(f"expected {what}")

    def _skip_spaces(self) -> None:
        while self.line.startswith(" ", self.at):
            self.at += 1


def _operator(name: str) -> Any:
    known = prims.PRIMS.get(name) or _GENERATOR_CALLS.get(name) or find_operator(name)
    if known is None and "." in name and "(" not in name:
        raise ValueError(f"there is no operator `{name}`; import the library that defines it")
    return known or Named(name)


@functools.lru_cache(maxsize=1024)
def _expression(text: str) -> Any:
    """Parse an expression, with a cache, since graphs repeat a few."""
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        return sizes.parse(text)


def _size(text: str) -> Size:
    size: Any = int(text) if _INTEGER.fullmatch(text) else _expression(text)
    if isinstance(size, int) and not 0 <= size < 2**63:
        raise ValueError(f"{size} is not a size")
    if kind_of(size) is not int:
        raise ValueError(f"`{text}` is not a size")
    return size


def _tensor(data: Any, type_: Type) -> torch.Tensor:
    """Build a constant. The text must list every element, so it cannot ask for much memory."""
    if type_.number or type_.opaque or any(type(n) is not int for n in type_.sizes + type_.strides):
        raise ValueError("a constant is a strided tensor of fixed size")
    if isinstance(data, str):
        raw = base64.b64decode(data, validate=True)
        elements, count = [], len(raw) / type_.dtype.itemsize
    else:
        raw, elements = b"", list(leaves(data))
        count = len(elements)
    if count != math.prod(type_.sizes):
        raise ValueError("a constant has too many or too few elements for its type")
    if any(type(element) not in (bool, int, float, complex) for element in elements):
        raise ValueError("a constant holds only numbers")
    if str(type_.dtype).startswith(("torch.q", "torch.bits")):
        raise ValueError(f"a constant cannot be of {type_.dtype}")
    try:
        if raw:
            flat = torch.frombuffer(bytearray(raw), dtype=type_.dtype)
        else:
            flat = torch.tensor(elements, dtype=type_.dtype, device=CPU)
        strides = type_.strides
        if not is_dense(type_.sizes, strides):
            strides = contiguous_strides(type_.sizes)
        return flat.new_empty_strided(type_.sizes, strides).copy_(flat.view(type_.sizes))
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"a constant does not fit its type ({error})") from None


def _require_types(parts: list[Any], *kinds: type) -> list[Any]:
    if tuple(map(type, parts)) != kinds:
        raise ValueError(f"expected {' and '.join(kind.__name__ for kind in kinds)}")
    return parts


def _device(parts: list[Any]) -> torch.device:
    (name,) = _require_types(parts, str)
    try:
        return torch.device(name)
    except RuntimeError:
        raise ValueError(f"{name!r} is not a device") from None


def _generator(parts: list[Any]) -> torch.Generator:
    (seed,) = _require_types(parts, int)
    if not 0 <= seed < 2**64:
        raise ValueError(f"{seed} is not a seed")
    return torch.Generator().manual_seed(seed)


_CONSTRUCTORS: dict[str, Callable[[list[Any]], Any]] = {
    "device(": _device,
    "generator(": _generator,
    "complex(": lambda parts: complex(*_require_types(parts, float, float)),
    "object(": lambda parts: Named(*_require_types(parts, str)),
}

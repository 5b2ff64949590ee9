"""Private names for symbolic sizes: torch's symbols, its shape rules, and tensors that carry them.

Importing this takes seconds, so only a program whose sizes change does.
"""

import contextlib
import functools
import logging
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import meta_table
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental import sym_node as nodes
from torch.fx.experimental import symbolic_shapes
from torch.utils._sympy.numbers import int_oo

from ostinato._torch.ops import OpOverload
from ostinato._torch.recording import unseen
from ostinato.patches import Assigned, patched

aten = torch.ops.aten

#: Takes an expression that is being evaluated, its value, and the file whose Python asked, if any.
#: Returns whether torch may rely on that value from now on.
Judge = Callable[[Any, Any, str | None], bool]
#: Takes the name of one of Python's operations, then symbols or numbers. Returns the result.
Compute = Callable[..., Any]

#: A context with torch's Python composites, since some of the C++ ones refuse symbols.
python_composites = enable_python_dispatcher
SYMBOLIC_FILES = (nodes.__file__, symbolic_shapes.__file__, __file__)
# Their fake kernels choose a backend by size, which would make a guard of each threshold.
_PLAIN_RULES = (aten.convolution.default, aten.convolution_backward.default)
_PACKED_LAYERS = ("quantized::linear_dynamic", "quantized::linear_relu_dynamic")
_UPSAMPLERS = (
    *(
        f"{kind}{rank}d"
        for kind in ("upsample_nearest", "_upsample_nearest_exact")
        for rank in (1, 2, 3)
    ),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
)
# Torch logs a traceback here for each shape rule that raises.
_RULE_LOG = logging.getLogger(FakeTensor.__module__)
_LACKS_SYMBOLS = re.compile("with symbolic sizes|only concrete integers|symbolic shapes")


class _Environment(symbolic_shapes.ShapeEnv):
    """A `ShapeEnv` that reports to `judge` each expression whose value is asked for."""

    judge: Judge
    compute: Compute
    #: The symbols that stand for results of `compute`.
    opaque: set[Any]
    #: What `remembered` has computed.
    results: dict[Any, Any]

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
        expr = sym_node.expr
        # A size that depends on values has no hint, and torch decides nothing about it.
        if not expr.free_symbols or sym_node.hint is None:
            return super().evaluate_sym_node(sym_node, *args, **kwargs)
        may_rely = self.judge(expr, sym_node.hint, _asker())
        if may_rely and all(each.is_integer for each in expr.free_symbols):
            super().evaluate_sym_node(sym_node, *args, **kwargs)
        return sym_node.hint

    def _set_replacement(self, a: Any, tgt: Any, *args: Any, **kwargs: Any) -> None:
        """Replace no symbol by an opaque one, which may have been computed from that symbol."""
        if self.opaque.isdisjoint(tgt.free_symbols):
            super()._set_replacement(a, tgt, *args, **kwargs)

    def _get_user_frame(self) -> None:
        """Skip torch's search for a line to log, which spends a second importing its compiler."""

    def create_symintnode(self, *args: Any, **kwargs: Any) -> Any:
        made = super().create_symintnode(*args, **kwargs)
        if isinstance(made, torch.SymInt):
            made.node.__class__ = _Node
        return made


class _Node(nodes.SymNode):
    """A symbol's arithmetic, which leaves to `compute` all that torch's would simplify wrongly."""

    _as_int: tuple[int, int | None] = (-1, None)

    def maybe_as_int(self) -> Any:
        """Answer C++, which asks all the time, without asking sympy again."""
        known = len(self.shape_env.replacements)  # type: ignore[union-attr]
        if self._as_int[0] != known:
            self._as_int = known, super().maybe_as_int()
        return self._as_int[1]

    def int_floordiv(self, other: Any) -> Any:
        if other.hint is not None and other.hint < 0:  # Torch's rules are for positive divisors.
            return self.neg().int_floordiv(other.neg())
        return _adopted(super().int_floordiv(other))

    def mod(self, other: Any) -> Any:
        if self.is_float() or other.is_float():
            return self._computed("mod", "mod", other)
        if other.hint is not None and other.hint < 0:
            return self.neg().mod(other.neg()).neg()
        return _adopted(super().mod(other))

    def round(self, ndigits: Any = None) -> Any:
        if ndigits is None:
            return self._computed("round", "round")
        return self._computed("round", "round_to", self.wrap_int(ndigits))

    def _computed(self, method: str, name: str, *others: Any) -> Any:
        operands = self, *others
        if any(each.hint is None or each.is_bool() for each in operands):
            return _adopted(getattr(super(), method)(*others))
        environment: Any = self.shape_env
        return nodes.to_node(self, environment.compute(name, *map(nodes.wrap_node, operands)))

    def str(self) -> Any:
        return _printed(self.expr)


_printed = functools.lru_cache(maxsize=1 << 12, typed=True)(str)


def remembered(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Return `function(first, *others)`, which must be arithmetic on symbols that asks nothing.

    A call has only a few distinct sizes, and sympy is slow. Operands may be symbols or their nodes.
    """
    key: list[Any] = [function]
    for operand in (first, *others):
        node = operand.node if type(operand) is torch.SymInt else operand
        if type(node) is int:
            key.append(node)
        elif type(node) is _Node and type(node._hint) is int:
            key += node._expr, node._hint
        else:
            return function(first, *others)
    environment = getattr(first, "node", first).shape_env
    known = len(environment.replacements), *key
    if (found := environment.results.get(known)) is None:
        found = environment.results[known] = function(first, *others)
    return found


def _adopted(node: Any) -> Any:
    node.__class__ = _Node
    return node


def _node_method(method: str, name: str | None, only_floats: bool) -> Callable[..., Any]:
    original = getattr(nodes.SymNode, method)

    def call(node: _Node, *others: Any) -> Any:
        if name and (not only_floats or any(each.is_float() for each in (node, *others))):
            return node._computed(method, name, *others)
        return _adopted(remembered(original, node, *others))

    return call


def _comparison(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda node, other: remembered(original, node, other)


_ON_FLOATS = {name: name.removeprefix("sym_") for name in "add sub mul neg sym_min sym_max".split()}
_ON_ALL = {
    **{name: name for name in ("abs", "floor", "ceil", "trunc", "lshift", "rshift")},
    **{f"sym_{name}": name for name in "float sqrt log2 sin cos tan".split()},
    **{f"sym_{name}": name for name in "sinh cosh tanh asin acos atan".split()},
    **{f"bitwise_{name}": name for name in ("and", "or", "xor")},
    **dict.fromkeys(("float_truediv", "int_truediv"), "truediv"),
    **dict.fromkeys(("float_pow", "pow_by_natural"), "pow"),
}
for _method in (*_ON_FLOATS, *_ON_ALL, "pos", "sym_sum", "wrap_int", "wrap_float"):
    _name = (_ON_FLOATS | _ON_ALL).get(_method)
    setattr(_Node, _method, _node_method(_method, _name, _method in _ON_FLOATS))
for _method in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_Node, _method, _comparison(getattr(nodes.SymNode, _method)))


def _asker() -> str | None:
    """Return the file whose Python asked for a symbol's value, or None if C++ asked.

    `if size > 1` and `int(size)` come through the methods of `SymInt`, and C++ never does.
    """
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename in SYMBOLIC_FILES:
        frame = frame.f_back
    if frame.f_code.co_filename != torch.__file__:
        return None
    while frame.f_back and frame.f_code.co_filename == torch.__file__:
        frame = frame.f_back
    return frame.f_code.co_filename


class Symbols:
    """Symbols for sizes of at least 2, and torch's rules for the sizes of operators' results."""

    def __init__(self, judge: Judge, compute: Compute) -> None:
        self._environment = _Environment(duck_shape=False)
        self._environment.judge, self._environment.compute = judge, compute
        self._environment.opaque, self._environment.results = set(), {}
        self._mode = FakeTensorMode(shape_env=self._environment, allow_fallback_kernels=False)
        self._mode.cache_enabled = False
        self._examples: dict[Any, Any] = {}

    def new(self, name: str, example: int) -> torch.SymInt:
        """Return a symbol for a size."""
        made = self._symbol(name, example)
        self._environment.constrain_symbol_range(made, 2, int_oo)
        return torch.SymInt(_Node(made, self._environment, int, example))

    def opaque(self, example: int | float) -> Any:
        """Return a symbol for a number of which torch knows nothing more."""
        made = self._symbol(f"computed{len(self._examples)}", example)
        self._environment.opaque.add(made)
        return nodes.wrap_node(_Node(made, self._environment, type(example), example))

    def _symbol(self, name: str, example: Any) -> Any:
        # Were it known to be positive, sympy would answer `size == 0` unasked.
        made = self._environment.create_symbol(
            example,
            ConstantSource(name),
            symbolic_shapes.DimDynamic.DYNAMIC,
            positive=None,
            do_not_specialize_zero_one=True,
        )
        self._examples[made] = example
        return made

    def owns(self, symbol: Any) -> bool:
        """Return whether `symbol` was made by this object, and has an example value."""
        node: Any = vars(symbol).get("node")
        return getattr(node, "shape_env", None) is self._environment and node._hint is not None

    def follows(self, condition: Any) -> bool:
        """Return whether torch can prove the condition from what it already relies on."""
        return bool(self._environment._maybe_evaluate_static(condition))

    def examples_in(self, expr: Any) -> list[tuple[Any, Any]]:
        """Return each symbol of an expression, with the number that it stands for now."""
        return [(each, self._examples[each]) for each in expr.free_symbols]

    def solved(self, size: Any) -> Any:
        """Return `size` in the simplest terms that torch has for it."""
        if not isinstance(size, torch.SymInt):
            return size
        expr = self._environment.simplify(size.node.expr)
        if not expr.free_symbols:
            return int(expr)
        return torch.SymInt(_Node(expr, self._environment, int, size.node.hint))

    def fake(self, tensor: Tensor) -> Tensor:
        sizes, strides, offset = tensor.shape, tensor.stride(), tensor.storage_offset()
        end = offset + 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides))
        with unseen():
            memory = torch.empty(
                end if example_of(end) > 0 else 0, dtype=tensor.dtype, device="meta"
            )
            meta = memory.as_strided(sizes, strides, offset)
            return FakeTensor(self._mode, meta, tensor.device)

    def infer(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Return the result of `op` on tensors that `fake` made."""
        if op.name() in _PACKED_LAYERS:  # Torch has no rule for them.
            with unseen():
                columns = torch.ops.quantized.linear_unpack(args[1])[0].shape[0]
            op, args, kwargs = aten.new_empty.default, (args[0], (*args[0].shape[:-1], columns)), {}
        with self._mode, enable_python_dispatcher(), Assigned(_RULE_LOG, disabled=True):
            return (meta_table[op] if op in _PLAIN_RULES else op)(*args, **kwargs)


def example_of(size: Any) -> Any:
    is_symbol = type(size) in (torch.SymInt, torch.SymFloat, torch.SymBool)
    return getattr(size.node, "hint", size) if is_symbol else size


class _Sized(Tensor):
    """The wrapper subclass through which `over` gives a tensor symbolic sizes."""

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


def over(
    memory: Tensor, dtype: torch.dtype, sizes: Sequence[Any], strides: Sequence[Any], offset: Any
) -> Tensor:
    """Return a tensor on the storage of `memory`. No kernel accepts one with a symbolic layout."""
    with in_mode_of(memory), unseen(), no_python_dispatcher():
        if all(type(each) is int for each in (*sizes, *strides, offset)):
            blank = torch.empty(0, dtype=dtype, device=memory.device)
            return blank.set_(memory.untyped_storage(), offset, sizes, strides)
        made: Any = Tensor._make_wrapper_subclass(
            _Sized, sizes, strides, offset, dtype=dtype, device=memory.device
        )
        torch._functionalize_unsafe_set(made, memory)
    made.__class__ = Tensor  # Libraries take other paths for any subclass.
    return made


def in_mode_of(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """Return a context whose new tensors are inference tensors just if `tensor` is one."""
    with unseen():
        is_inference = tensor.is_inference()
    if is_inference == torch.is_inference_mode_enabled():
        return contextlib.nullcontext()
    return torch._C._InferenceMode(is_inference)


def lay_out(tensor: Tensor, like: Tensor) -> None:
    """Give `tensor` the storage and the layout of `like`, unseen by autograd."""
    with unseen(), no_python_dispatcher(), torch._C._AutoDispatchBelowADInplaceOrView():
        with torch._C._PreserveDispatchKeyGuard():
            torch._C._set_meta_in_tls_dispatch_include(True)
            tensor.as_strided_(like.shape, like.stride(), like.storage_offset())
        torch._functionalize_unsafe_set(tensor, like)


@contextlib.contextmanager
def keeping(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Restore afterwards all that can change about `tensors` when no kernel runs."""
    tracked = [t for t in tensors if not t.is_inference()]
    with unseen():
        versions = [t._version for t in tracked]
        leaves = [(t, t.data, t.requires_grad, t.grad) for t in tracked if t.is_leaf]
    try:
        yield
    finally:
        with unseen():
            for tensor, data, requires_grad, grad in leaves:
                if tensor.layout == torch.strided and not tensor.is_set_to(data):
                    tensor.data = data
                if tensor.is_leaf:
                    tensor.requires_grad, tensor.grad = requires_grad, grad
        torch._C._autograd._unsafe_set_version_counter(tuple(tracked), tuple(versions))


@contextlib.contextmanager
def upsampling_symbolically() -> Iterator[None]:
    """Keep sizes symbolic in `interpolate`, whose C++ would ask for the value of each."""
    with contextlib.ExitStack() as stack:
        for name in _UPSAMPLERS:
            symbolic = functools.partial(_upsample, name, getattr(torch._C._nn, name))
            stack.enter_context(patched(torch._C._nn, name, symbolic))
        yield


def _upsample(name: str, original: Any, x: Tensor, sizes: Any, *rest: Any) -> Tensor:
    if not any(isinstance(size, torch.SymInt) for size in (*x.shape, *(sizes or ()))):
        return original(x, sizes, *rest)
    *corners, scales = rest
    if sizes is None:
        # Only a simple factor gives the same whole part in fractions as it does in floats.
        sizes = [
            size * int(scale * 64) // 64 if scale * 64 % 1 == 0 else math.trunc(size * scale)
            for size, scale in zip(x.shape[2:], scales)
        ]
    return getattr(aten, name).default(x, sizes, *corners, *(scales or ()))


def lacks_symbols(error: BaseException | None) -> bool:
    """Return whether `error` says that C++ which handles only integers met a symbol."""
    return isinstance(error, RuntimeError) and bool(_LACKS_SYMBOLS.search(str(error)))


class _Computed(torch.autograd.Function):
    """An identity that gives its result a history."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return over(leaf, leaf.dtype, leaf.shape, leaf.stride(), leaf.storage_offset())

    @staticmethod
    def backward(ctx: Any, *_: Any) -> None:
        return None


def with_history(leaf: Tensor) -> Tensor:
    """Return an alias of `leaf` that is no leaf, so that it may be written in place."""
    with torch.enable_grad():
        return _Computed.apply(leaf)


def returns(op: OpOverload) -> list[str]:
    """Return the result types in the schema of `op`, such as "Tensor" and "List[Tensor]"."""
    return [str(each.type) for each in op._schema.returns]

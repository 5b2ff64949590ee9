"""The function mode, which sees uses of tensors that reach no operator, and proxy arguments."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ostinato._torch import ambient, opaque
from ostinato._torch import recording as private
from ostinato._torch.stacks import Leavable
from ostinato._torch.tensor_abi import counter_of
from ostinato.diagnostics import Unsupported
from ostinato.ir.cells import CELLS
from ostinato.ir.graph import Value, leaves, substitute
from ostinato.patches import Assigned, patched
from ostinato.record import eager_formulas
from ostinato.record.hooks import Unhooked
from ostinato.record.operators import Operators
from ostinato.record.recurrent import Recurrent
from ostinato.record.scalars import constructors, formulas, numbers, passing, positions
from ostinato.record.scalars.symbolic import symbol_for

aten = torch.ops.aten

_READS_MEMORY = {
    "numpy": "Keep the computation in torch, or move the NumPy part outside the function.",
    "__array__": "Keep the computation in torch, or move the NumPy part outside the function.",
    "__repr__": "Return the tensor, and print it outside the function.",
    "__deepcopy__": "Use clone() instead.",
    **dict.fromkeys(("data_ptr", "untyped_storage", "storage", "__dlpack__", "__reduce_ex__"), ""),
    **dict.fromkeys(("_version.__get__", "_cdata.__get__", "share_memory_", "is_set_to"), ""),
}
# Their C++ reads the elements of an integer tensor directly.
_READS_INTEGERS = {"tensor_split", "ctc_loss", "hsplit", "vsplit", "dsplit"}
# What they say about a tensor that was given is guarded only if they are asked.
_ASKS_HISTORY = {
    *("is_leaf.__get__", "grad_fn.__get__", "retains_grad.__get__", "_base.__get__", "_is_view"),
    *("is_shared", "is_pinned", "requires_grad_", "requires_grad.__set__"),
}
_GRADS = {f"{name}.__{use}__" for name in ("grad", "_grad") for use in ("get", "set", "delete")}
_SIZES = ("size", "shape.__get__", "numel", "_nnz")
#: The other names at which `_observe` looks.
_OBSERVED = {*_READS_MEMORY, *_READS_INTEGERS, "storage_offset", "sparse_coo_tensor"}

# Python numbers reach these as tensors, which a symbol cannot be; their Scalar overloads can.
_ARITHMETIC = {
    f"{name}{suffix}": getattr(aten, f"{op}{suffix}")
    for op, names in {
        "add": ("add",),
        "sub": ("sub", "subtract"),
        "mul": ("mul", "multiply"),
        "div": ("div", "divide", "true_divide"),
    }.items()
    for name in names
    for suffix in ("", "_")
}
# Symbols pass through these, and through their derivatives, with no need of a value.
_TAKES_SYMBOLS = {
    *"rsub addcmul addcdiv lerp clamp clip clamp_min clamp_max fill masked_fill where".split(),
    *"eq ne lt le gt ge __eq__ __ne__ __lt__ __le__ __gt__ __ge__ scalar_tensor full_like".split(),
    *"leaky_relu softplus elu threshold hardtanh remainder fmod index_fill".split(),
    *"celu hardshrink softshrink _foreach_clamp_min _foreach_clamp_max".split(),
    *(f"_foreach_{op}" for op in ["add", "sub", "mul", "div", "addcmul", "addcdiv", "lerp", "pow"]),
}
_SCALED = ("add", "sub", "addcmul", "addcdiv", "_foreach_add")
_C_FUNCTIONS = (types.BuiltinFunctionType, types.MethodDescriptorType)
_IN_C = (*_C_FUNCTIONS, types.MethodWrapperType, types.WrapperDescriptorType)
_INDEXES = ("__getitem__", "__setitem__")
_TENSORS = {Tensor, torch.nn.Parameter}
_PLAIN = {Tensor, torch.nn.Parameter, int, float, bool, type(None), torch.dtype, torch.device}
_MAX_LISTED = 64


class Functions(Leavable, TorchFunctionMode):
    """Handles each call of a torch function before its operators reach the dispatch mode."""

    def __init__(self, operators: Operators) -> None:
        super().__init__()
        self.operators, self.memory, self.tape = operators, operators.memory, operators.tape
        #: Whether numbers that are read from tensors become proxies, rather than being pinned.
        self.follows_numbers = False
        self.recurrent = Recurrent()
        #: Ids of tensors whose `.grad` the code touched, and of those whose history it asked about.
        self.grads_touched: set[int] = set()
        self.histories_asked: set[int] = set()
        #: The version counters that the code has read, or None if they will not be guarded.
        self.counters_read: set[int] | None = None
        self._names: dict[Any, str] = {}
        #: C functions that are ordinary with any plain arguments, and whether each asks for sizes.
        self._direct: dict[Any, bool] = {}

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tape = kwargs or {}, self.tape
        tape.takes_loose_sizes = tape.tries_integers = False
        if type(func) in _IN_C and not tape.busy:
            # No line here calls anything that the profile hook would hear of.
            if func in self._direct and not kwargs and {*map(type, args)} <= _PLAIN:
                if not self._direct[func] or args[0].layout is torch.strided:
                    return func(*args)
            with Unhooked():
                is_ordinary = self._is_ordinary(func, kinds, args, kwargs)
                if is_ordinary and self._only_counts(func) and _runs_no_python(args, kwargs):
                    return self._only_count(func, args, kwargs)
            if is_ordinary:
                return func(*args, **kwargs)
        if tape.busy or not tape.live:
            return func(*numbers.pin_all(args), **numbers.pin_all(kwargs))
        name = name_of(func)
        if tape.has_numpy_integers:  # No symbol stands for one.
            args, kwargs = substitute((args, kwargs), _unless_numpys, numbers.Int)
        with tape.working():
            self._observe(name, kinds, args, kwargs)
        if not tape.open:
            return func(*numbers.pin_all(args), **numbers.pin_all(kwargs))
        if tape.is_symbolic and func is torch.max_pool1d:
            # Under a dispatch mode it does just this, after a check that would fix the sizes.
            args, kwargs = numbers.pin_all(args), numbers.pin_all(kwargs)
            return torch.max_pool1d_with_indices(*args, **kwargs)[0]
        if name in _SPECIAL:
            return _SPECIAL[name](self, func, *args, **kwargs)
        if getattr(func, "__code__", None) is sys._getframe(1).f_code:
            # A Python method has called the C method that it overrides, which reports as itself.
            return func(*numbers.pin_all(args), **numbers.pin_all(kwargs))
        if name in _INDEXES and self.follows_numbers:
            args = (args[0], self._read_positions(args[1]), *args[2:])
        if name.removesuffix("_") in _SCALED and self.follows_numbers:
            kwargs = {
                key: self._read_scale(arg) if key in ("alpha", "value") else arg
                for key, arg in kwargs.items()
            }
        is_operator = isinstance(func, private.OPERATOR_TYPES)
        if type(func) is not types.FunctionType and tape.proxies and _has_numbers(args, kwargs):
            return self._with_numbers(func, "" if is_operator else name, args, kwargs)
        run = functools.partial(self._call, func, kinds, args, kwargs)
        return self.operators.eager_formulas.call(func, name, args, kwargs, run)

    def _is_ordinary(self, func: Any, kinds: Any, args: Any, kwargs: Any) -> bool:
        """Return whether a call of a C function needs nothing but to be made, as most do."""
        tape = self.tape
        name = self._names.get(func) or self._names.setdefault(func, name_of(func))
        if name in _OBSERVED or name in _SPECIAL:
            return False
        if tape.is_symbolic or not (tape.live and _TENSORS.issuperset(kinds)):
            return False
        if name in _SIZES:
            if not (args and type(args[0]) in _TENSORS and args[0].layout is torch.strided):
                return False
            self._direct[func] = True
        elif name in _GRADS or name in _ASKS_HISTORY:
            self._observe(name, kinds, args, kwargs)
        elif name in _INDEXES:
            if self.follows_numbers and (len(args) < 2 or _may_hold_positions(args[1])):
                return False
        elif name in eager_formulas.TESTED:
            if not eager_formulas.surely_passes(name, args, kwargs):
                return False
        elif not self._only_counts(func):
            self._direct[func] = False
        if kwargs and Tensor in (type(kwargs.get("alpha")), type(kwargs.get("value"))):
            return False
        return not (tape.proxies and _has_numbers(args, kwargs))

    def _only_counts(self, func: Any) -> bool:
        return (
            not self.operators.records and type(func) in _C_FUNCTIONS and func not in self._direct
        )

    def _only_count(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Call `func` past the dispatch mode, which a call that is only watched does not need."""
        tape = self.tape
        tape.busy = True
        try:
            with private.without_dispatch_modes():
                result = func(*args, **kwargs)
            is_in_place = self._names[func].endswith("_")
            if type(result) is Tensor and (is_in_place or not args or result is not args[0]):
                tape.count()
        except Unsupported as error:
            tape.refuse(error.refusal.reason, error.refusal.advice)
        finally:
            tape.busy = False
        return result

    def _call(self, func: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
        if type(func) is types.FunctionType or isinstance(func, private.OPERATOR_TYPES):
            with self:
                return private.call_past_overrides(func, kinds, args, kwargs)
        return func(*args, **kwargs)

    def _observe(self, name: str, kinds: Any, args: Any, kwargs: Any) -> None:
        for kind in kinds:
            if kind not in (Tensor, torch.nn.Parameter, numbers.Float, numbers.Int):
                self.tape.refuse(f"it uses {kind.__name__}, which overrides torch's functions")
        if name == "_version.__get__" and self.counters_read is not None:
            with private.unseen():
                self.counters_read.add(counter_of(args[0]))
        elif name in _READS_MEMORY:
            what = name.removesuffix(".__get__")
            self.tape.refuse(f"it reads a tensor's memory through {what}", _READS_MEMORY[name])
        elif name in _GRADS:
            self.grads_touched.add(id(args[0]))
        elif name in _ASKS_HISTORY:
            self.histories_asked.add(id(args[0]))
        elif name == "storage_offset":
            self.operators.fix_place(self.memory.value_of(args[0]))
        elif name in _READS_INTEGERS:
            self._pin_integers(args[1 + (name == "ctc_loss") :], kwargs)
        elif name in _SIZES and args[0].layout != torch.strided:
            if not (self.memory.sparse and opaque.is_sparse(args[0])):
                self.tape.refuse("it asks for the size of a sparse tensor")
        elif name == "sparse_coo_tensor" and len(args) < 3 and kwargs.get("size") is None:
            if isinstance(indices := args[0] if args else kwargs.get("indices"), Tensor):
                self.operators.pin_contents(indices)  # C++ reads their maximum to find the size.

    def _pin_integers(self, args: Any, kwargs: Any) -> None:
        for leaf in leaves((args, tuple(kwargs.values()))):
            if isinstance(leaf, Tensor) and leaf.dtype in (torch.int64, torch.int32):
                self.operators.pin_contents(leaf)

    def _with_numbers(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        if private.transforms_are_active():
            return func(*numbers.pin_all(args), **numbers.pin_all(kwargs))
        if name in positions.HANDLED:
            return positions.HANDLED[name](self.memory, func, *args, **kwargs)
        if name in formulas.FORMULAS and formulas.applies(self.tape, func, name, args, kwargs):
            with self:
                if (result := formulas.FORMULAS[name](*args, **kwargs)) is not None:
                    return result
        if name.startswith("_fused_") and numbers.value_of(kwargs.get("lr")):
            rate = torch.zeros((), dtype=torch.float64).fill_(symbol_for(kwargs["lr"]))
            kwargs = kwargs | {"lr": rate} if args[0][0].is_cpu else kwargs
        if name in passing.HANDLED:
            return passing.call(self.operators, func, name, args, kwargs)
        tracks = torch.is_grad_enabled() and any(
            isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves(args)
        )
        if name in ("add", "mul") and len(args) == 2 and numbers.is_number(args[0]) and not kwargs:
            args = args[::-1]
        is_method = len(args) == 2 and isinstance(args[0], Tensor) and set(kwargs) <= {"alpha"}
        if name in _ARITHMETIC and is_method:
            func = func if isinstance(args[1], Tensor) else _ARITHMETIC[name].Scalar
        elif name in ("full", "new_full"):
            return constructors.filled(func, args, kwargs)
        elif name.removesuffix("_") not in _TAKES_SYMBOLS and name not in _TAKES_SYMBOLS:
            # The derivative of a power branches on the exponent in a way that no symbol supports.
            if name not in ("pow", "pow_") or tracks:
                return func(*numbers.pin_all(args), **numbers.pin_all(kwargs))
        args, kwargs = substitute((args, kwargs), symbol_for, numbers.ScalarProxy)
        return func(*args, **kwargs)

    def _read(self, func: Any, tensor: Tensor) -> Any:
        """Return the one element of `tensor` as a proxy, and the result of `func(tensor)`."""
        found: list[Any] = []
        with Assigned(self.operators, scalars_read=found):
            result = func(tensor)
        if not found and self.tape.open:  # Constructors call this with the dispatch mode off.
            with self.tape.working(), private.unseen():
                found.append(numbers.item(self.tape, self.memory.value_of(tensor), tensor.item()))
        return (found[-1] if found else result), result

    def _item(self, func: Any, tensor: Tensor) -> Any:
        number, _ = self._read(func, tensor)
        return number if self.follows_numbers else numbers.pin(number)

    def _read_positions(self, index: Any) -> Any:
        """Turn each 0-dim tensor in an index into a proxy, since C++ would pin its value."""
        if type(index) is tuple:
            return tuple(map(self._read_positions, index))
        is_position = type(index) is Tensor and index.dim() == 0 and index.dtype is torch.int64
        can_read = is_position and index.is_cpu and not private.transforms_are_active()
        return self._item(Tensor.item, index) if can_read else index

    def _read_scale(self, scale: Any) -> Any:
        """Turn a 0-dim `alpha` or `value`, such as a learning rate, into a proxy."""
        is_number = type(scale) is Tensor and scale.dim() == 0 and scale.is_floating_point()
        can_read = is_number and not (scale.requires_grad or private.transforms_are_active())
        return self._item(Tensor.item, scale) if can_read else scale

    def _truth(self, func: Any, tensor: Tensor) -> bool:
        return bool(self._read(func, tensor)[0])

    def _convert(self, func: Any, tensor: Tensor) -> Any:
        number, result = self._read(func, tensor)
        numbers.pin(number)
        return result

    def _tolist(self, func: Any, tensor: Tensor) -> Any:
        has_numbers = tensor.dtype is not torch.bool and not tensor.is_complex()
        if has_numbers and 0 < tensor.numel() <= _MAX_LISTED:
            if tensor.dim() == 0:
                return self._item(Tensor.item, tensor)
            return [self._tolist(func, row) for row in tensor.detach().unbind()]
        with self.tape.working():
            self.operators.pin_contents(tensor)
        with private.unseen():
            return func(tensor)

    def _recur(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        def dropout(x: Tensor, rate: Any) -> Any:
            return self._with_numbers(torch.dropout, "dropout", (x, rate, True), {})

        if not kwargs and (found := self.recurrent.packed(func.__name__, dropout, args)):
            return found
        with self.tape.working():
            self._pin_integers(args[func.__name__ != "_pad_packed_sequence" :], kwargs)
        if func.__name__ in CELLS:
            return self.recurrent(func, dropout, *args, **kwargs)
        if func.__name__ == "_pad_packed_sequence":
            return self._with_lengths(func, *args, **kwargs)
        return func(*numbers.pin_all(args), **numbers.pin_all(kwargs))

    def _from_data(self, /, *args: Any, **kwargs: Any) -> Any:
        return constructors.from_data(self.operators, *args, **kwargs)

    def _one_hot(self, /, *args: Any, **kwargs: Any) -> Any:
        return constructors.checked_one_hot(self.operators, *args, **kwargs)

    def _with_lengths(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        with Assigned(self.memory, fills_are_constant=True):
            result = func(*numbers.pin_all(args), **numbers.pin_all(kwargs))
            with self.tape.working():
                for tensor in leaves(result):
                    self.memory.value_of(tensor)
        return result

    def _set_data(self, func: Any, tensor: Tensor, data: Any) -> None:
        values: list[Value] = []
        if isinstance(data, Tensor):
            with self.tape.working():
                values = [self.memory.value_of(t) for t in (tensor, data)]
        func(tensor, data)
        if values:
            self.memory.bind(tensor, values[1])


#: By name, the method that takes a function's place.
_SPECIAL: dict[str, Callable[..., Any]] = {
    "item": Functions._item,
    "tolist": Functions._tolist,
    **dict.fromkeys(("__bool__", "is_nonzero"), Functions._truth),
    **dict.fromkeys(("__float__", "__int__", "__index__", "__complex__"), Functions._convert),
    **dict.fromkeys(constructors.TAKES_DATA, Functions._from_data),
    "one_hot": Functions._one_hot,
    "data.__set__": Functions._set_data,
    "ctc_loss": Functions._with_lengths,
    **dict.fromkeys((*CELLS, "_pack_padded_sequence", "_pad_packed_sequence"), Functions._recur),
}


def name_of(func: Any) -> str:
    """Return the name of a torch function, such as `add` or, for a property, `grad.__get__`."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        return f"{getattr(func.__self__, '__name__', '')}.{name}"
    return name


def _unless_numpys(number: numbers.Int) -> Any:
    return number if type(numbers.real(number)) is int else numbers.pin(number)


def _may_hold_positions(index: Any) -> bool:
    return any(map(_may_hold_positions, index)) if type(index) is tuple else type(index) is Tensor


def _runs_no_python(args: Any, kwargs: Any) -> bool:
    """Return whether a call can reach neither the user's objects, nor their modes and hooks."""
    is_alone = ambient.dispatch_mode_count() == 1 and ambient.saved_tensor_hooks() is None
    return is_alone and _are_plain(args) and (not kwargs or _are_plain(kwargs.values()))


def _are_plain(things: Any) -> bool:
    if {*map(type, things)} <= _PLAIN:
        return True
    others = (thing for thing in things if type(thing) not in _PLAIN)
    return all(type(thing) in (tuple, list, torch.Size) and _are_plain(thing) for thing in others)


def _has_numbers(args: Any, kwargs: Any) -> bool:
    return _holds_numbers(args) or (bool(kwargs) and _holds_numbers(kwargs.values()))


def _holds_numbers(things: Any) -> bool:
    for thing in things:
        if (kind := type(thing)) in _PLAIN:
            continue
        if kind is slice:
            if _holds_numbers((thing.start, thing.stop, thing.step)):
                return True
        elif _holds_numbers(thing) if issubclass(kind, (list, tuple)) else numbers.is_number(thing):
            return True
    return False


_has_torch_function = torch.overrides.has_torch_function


def _has_torch_function_but_ours(operands: Any) -> bool:
    modes = private.function_modes()
    if modes and all(type(mode) is Functions for mode in modes):
        plain = (Tensor, torch.nn.Parameter, type(None), numbers.Float, numbers.Int)
        return any(
            type(o) not in plain and hasattr(type(o), "__torch_function__") for o in operands
        )
    return _has_torch_function(operands)


def fused_paths_allowed() -> contextlib.AbstractContextManager[None]:
    """Keep `nn.Transformer` on its fused path, which it leaves under any function mode.

    The padded rows of the two paths differ.
    """
    return patched(torch.overrides, "has_torch_function", _has_torch_function_but_ours)

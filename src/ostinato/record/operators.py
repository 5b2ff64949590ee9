"""The dispatch mode, which turns each ATen call of a run into a node."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato._torch import opaque, profiling
from ostinato._torch import recording as private
from ostinato._torch.generator import address
from ostinato._torch.modes import (
    FUSED_LAYERS,
    OWN_NAMESPACES,
    DispatchMode,
    calls_other_operators,
    decomposed,
    is_composite,
    is_under_autocast,
)
from ostinato._torch.ops import OpOverload
from ostinato._torch.schemas import out_names
from ostinato.diagnostics import Unsupported
from ostinato.ir import prims
from ostinato.ir.graph import HALF_DTYPES, NUMBER_DTYPES, Type, Value, leaves, substitute
from ostinato.patches import Assigned
from ostinato.record.aliases import Memory
from ostinato.record.custom_ops import CustomOps
from ostinato.record.eager_formulas import EagerFormulas, written_into_zeros
from ostinato.record.hooks import Unhooked
from ostinato.record.scalars import numbers
from ostinato.record.scalars.symbolic import SYMBOLS, number_in
from ostinato.record.sparse import RequireShape
from ostinato.record.user_rules import Expander

aten = torch.ops.aten

# A symbol leads `mul_` to this overload. Unlike a real number's, it rounds the factor to 16 bits.
_MUL_BY_SCALAR = aten.mul_.Scalar
_LITERALS = (aten.lift_fresh.default, aten.lift_fresh_copy.default)
_RESIZES = ("aten::resize_", "aten::resize_as_", "aten::_resize_output_")
_EMPTIES = frozenset(
    f"aten::{name}"
    for name in (
        *("empty.memory_format", "empty_like", "empty_strided", "empty_permuted"),
        *("new_empty", "new_empty_strided"),
    )
)
_ABSOLUTE_OFFSETS = ("aten::as_strided", "aten::as_strided_", "aten::as_strided_copy")
_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd")
# Their answers follow from types, or from layouts that a replay is free to change.
_ASKS_ABOUT_LAYOUT = ("aten::is_same_size", "aten::_has_same_storage_numel")
_PRINTS = ("aten::_print",)
_UNFUSED = "Call torch.backends.mha.set_fastpath_enabled(False)."
_WITHOUT_AUTOCAST = "Call it in a block of torch.autocast(device, enabled=False)."
_WITH_A_RULE = "Give it a rule with torch.library.register_autocast, or turn autocast off for it."
_TENSORS = frozenset({Tensor, torch.nn.Parameter})
_CONSTANTS = frozenset(
    {int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout}
    | {torch.memory_format}
)
_WITHOUT_SYMBOLS = _TENSORS | _CONSTANTS

#: A node's arguments and keywords, the values of the tensors in those, and the tensors it writes.
_Operands = tuple[list[Any], dict[str, Any], list[Value], list[Tensor]]


class _Traits:
    """What the recorder needs to know of an operator, worked out once."""

    def __init__(self, op: OpOverload) -> None:
        name, space = op.name(), op.namespace
        #: Whether it is one of ATen's with a kernel of its own, and so leads to no other Python.
        self.is_leaf = space == "aten" and not is_composite(op) and op is not opaque.BAGS_BACKWARD
        self.is_custom = space not in OWN_NAMESPACES
        #: Whether it can be a reason to refuse the call, or to make a constant, before it runs.
        self.needs_inspection = calls_other_operators(op) or name in _PRINTS or op in _LITERALS
        #: Whether it is recorded as just the call that it is.
        self.is_one_node = not (
            op in (private.READ_SCALAR, private.ZERO_TENSOR, aten.lift_fresh.default)
            or name in (*_ASKS_ABOUT_LAYOUT, *_ABSOLUTE_OFFSETS, *_RESIZES, *_EMPTIES)
            or torch.Tag.inplace_view in op.tags
        )
        self.may_write = bool(private.declared_writes(op))
        self.outs = frozenset(out_names(op))


_TRAITS: dict[OpOverload, _Traits] = {}


class Operators(DispatchMode):
    """Runs each operator, and puts it on the tape with values in place of its tensors."""

    supports_higher_order_operators = True

    def __init__(self, memory: Memory) -> None:
        super().__init__()
        #: If false, operators are only counted, and their own Python is hidden from the hooks.
        self.records = True
        self.memory, self.tape = memory, memory.tape
        #: If this is a list, scalars read from tensors go into it. Otherwise each is pinned.
        self.scalars_read: list[Any] | None = None
        #: Proxies by their values, while a function hands those straight to its operator.
        self.passing: dict[float, Any] = {}
        #: Inputs whose place in their storage the program depends on.
        self.placed: set[Value] = set()
        self.generators: list[torch.Generator] = []
        #: The script objects that are guarded, and that operators may therefore be given.
        self.script_objects: dict[int, Any] = {}
        self.custom_ops = CustomOps(self.tape)
        self.eager_formulas = EagerFormulas(memory)
        self._rules = Expander(self.tape, self)

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with Unhooked():
            if isinstance(func, OpOverload) and self._traits_of(func).is_leaf:
                if not (self._rules.covers(func) or self.eager_formulas.has_mask):
                    return super().__torch_dispatch__(func, types, args, kwargs)
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _traits_of(self, op: OpOverload) -> _Traits:
        if (traits := _TRAITS.get(op)) is None:
            # A hook that cannot come off would take the Python that this runs for the call's.
            with Assigned(self.tape, busy=True):
                traits = _TRAITS[op] = _Traits(op)
        return traits

    def dispatch(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        tape = self.tape
        if func is _MUL_BY_SCALAR and type(args[1]) in SYMBOLS and args[0].dtype in HALF_DTYPES:
            func = aten.mul_.Tensor
        is_recorded = not tape.busy and tape.live
        if is_recorded and not isinstance(func, OpOverload):
            tape.refuse(f"it calls {func}, an operator that takes functions")
        if not (is_recorded and tape.open):
            return func(*_real(args), **_real(kwargs))
        traits = self._traits_of(func)
        if not traits.is_leaf:
            if func.namespace == "profiler":
                return self._mark_range(func, _real(args), _real(kwargs))
            if is_composite(func):
                with self:
                    return decomposed(func, args, kwargs)
            if self.memory.sparse and (inner := opaque.composite_inside(func, args)):
                with self:
                    return decomposed(*inner, {})
        if self.eager_formulas.is_masking(func, args):
            with private.unseen_by_function_modes(), self:
                return written_into_zeros(*args)
        by_rule = self._rules.covers(func)
        if by_rule and tape.is_symbolic:
            return self._rules.expand_symbolic(func, args, kwargs)
        if traits.is_leaf and not by_rule:  # The hooks are off already.
            return self._run_and_record(func, traits, args, kwargs, True)
        with Unhooked():
            returned = self._run_and_record(func, traits, args, kwargs, not by_rule)
        if by_rule and tape.open and self.records:
            return self._rules.expand(func, args, kwargs, returned)
        return returned

    def _mark_range(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        returned = func(*args, **kwargs)
        if func is profiling.ENTER_RANGE:
            self._work(self.tape.origins.enter_range, args[0], returned)
        elif func is profiling.EXIT_RANGE:
            self._work(self.tape.origins.exit_range, args[0])
        return returned

    def _run_and_record(
        self, func: OpOverload, traits: _Traits, args: Any, kwargs: Any, as_it_is: bool
    ) -> Any:
        operands = self._work(self._operands, func, traits, args, kwargs)
        returned = self._run(func, traits, args, kwargs)
        if operands and as_it_is and self.tape.open:
            record = self._call if traits.is_one_node else self._record_unusual
            self._work(record, func, traits, args, kwargs, operands, returned)
        return returned

    def _work(self, method: Callable[..., Any], *args: Any) -> Any:
        """Call `method` as if in `tape.working()`, which is slower, and past any function mode."""
        tape = self.tape
        tape.busy = True
        try:
            with private.unseen_by_function_modes():
                return method(*args)
        except BaseException as error:
            if not tape.absorbs(error):
                raise
        finally:
            tape.busy = False

    def _run(self, func: OpOverload, traits: _Traits, args: Any, kwargs: Any) -> Any:
        tape = self.tape
        if tape.proxies:
            args = tuple([x if type(x) in _WITHOUT_SYMBOLS else _real(x) for x in args])
            kwargs = kwargs and _real(kwargs)
        tape.busy = True
        try:
            if traits.is_custom:
                return self.custom_ops.run(func, args, kwargs)
            with private.unseen_by_function_modes():
                return func(*args, **kwargs)
        except Exception as error:
            tape.refuse(f"{func} raises {type(error).__name__} inside it")
            raise
        finally:
            tape.busy = False

    def _operands(
        self, func: OpOverload, traits: _Traits, args: Any, kwargs: Any
    ) -> _Operands | None:
        if not self.records and func.namespace not in _COLLECTIVES:
            self.tape.count()
            return None
        if traits.needs_inspection:
            self._inspect(func, args)
        tensors: list[Value] = []
        given = self._operands_in(args, tensors)
        options = dict(zip(kwargs, self._operands_in(kwargs.values(), tensors))) if kwargs else {}
        targets = []
        if traits.may_write:
            written = leaves(private.written_arguments(func, args, kwargs))
            targets = [target for target in written if target is not None]
            for target in targets:
                self.memory.expect_write(target)
        return given, options, tensors, targets

    def _inspect(self, func: OpOverload, args: Any) -> None:
        if func.namespace in _COLLECTIVES:
            raise Unsupported(
                "it calls a collective, which cannot be undone or repeated",
                advice="Wrap the model and the optimizer's step, and leave the collective outside.",
            )
        if calls_other_operators(func) and is_under_autocast():
            advice = _WITHOUT_AUTOCAST if func.namespace == "aten" else _WITH_A_RULE
            advice = _UNFUSED if func.name() in FUSED_LAYERS else advice
            raise Unsupported(f"autocast can act inside {func}", advice=advice)
        if func.name() in _PRINTS:
            raise Unsupported("it prints")
        if func in _LITERALS and not self.memory.knows(args[0]):
            self.memory.literal(args[0])

    def _operands_in(self, args: Iterable[Any], tensors: list[Value]) -> list[Any]:
        """Return what a node takes for `args`, and add the values of their tensors to `tensors`."""
        given = []
        for arg in args:
            if (kind := type(arg)) in _TENSORS:
                tensors.append(value := self.memory.value_of(arg))
                given.append(value)
            elif kind in _CONSTANTS and not self.passing:
                given.append(arg)
            else:
                given.append(self._operand(arg, tensors))
        return given

    def _operand(self, arg: Any, tensors: list[Value]) -> Any:
        if isinstance(arg, (list, tuple)):
            return self._operands_in(arg, tensors)
        if isinstance(arg, Tensor):
            if type(arg).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                raise Unsupported(f"it uses the tensor subclass {type(arg).__name__}")
            tensors.append(self.memory.value_of(arg))
            return tensors[-1]
        if _is_proxy(arg):
            return numbers.operand(number_in(arg))
        if type(arg) in (int, float) and arg in self.passing:
            return numbers.operand(self.passing[arg])
        if isinstance(arg, torch.Generator):
            if made := self.memory.generators.get(address(arg)):
                return made[1]
            self.generators.append(arg)
        elif opaque.is_script_object(arg) and opaque.script_identity(arg) in self.script_objects:
            return self.script_objects[opaque.script_identity(arg)]
        elif isinstance(arg, torch.ScriptObject | torch.UntypedStorage | torch.TypedStorage):
            raise Unsupported(f"it gives an operator a {type(arg).__name__}")
        return arg

    def _record_unusual(
        self, func: OpOverload, traits: _Traits, args: Any, kwargs: Any, given: Any, returned: Any
    ) -> None:
        if func is private.READ_SCALAR or func.name() in _ASKS_ABOUT_LAYOUT:
            if isinstance(returned, int | float):
                self.tape.answers.append(returned)
        if func is private.READ_SCALAR:
            number = numbers.item(self.tape, given[0][0], returned)
            if self.scalars_read is None:
                numbers.pin(number)
            else:
                self.scalars_read.append(number)
        elif func is private.ZERO_TENSOR:
            self.memory.bind(returned, self.memory.zeros(Type.of(returned)))
        elif func is not aten.lift_fresh.default and func.name() not in _ASKS_ABOUT_LAYOUT:
            if func.name() in _ABSOLUTE_OFFSETS:
                self.fix_place(given[0][0])
            if torch.Tag.inplace_view in func.tags or func.name() in _RESIZES:
                self._change_layout(func, args[0], given[0])
            else:
                self._call(func, traits, args, kwargs, given, returned)
            if func.name() in _EMPTIES:
                self.memory.note_blank(returned)
            elif func.name() in _RESIZES and private.fills_new_memory():
                raise Unsupported("it resizes a tensor while torch fills uninitialised memory")

    def _call(
        self, func: OpOverload, traits: _Traits, args: Any, kwargs: Any, found: Any, returned: Any
    ) -> None:
        memory, writes = self.memory, []
        given, options, operands, targets = found
        if traits.may_write:
            for name in traits.outs & kwargs.keys():
                options[name] = self._resized_outs(kwargs[name], options[name])
            writes = self._writes(func, args, targets)
            operands = writes + operands
        results: list[Value | None] = []
        scalars = []
        if type(returned) is Tensor:
            made: Iterable[Any] = (returned,)
        else:
            made = () if returned is None else leaves(returned)
            if isinstance(returned, int | float):
                self.tape.answers.append(returned)
        for leaf in made:
            if isinstance(leaf, Tensor):
                results.append(memory.result(leaf, operands))
            elif type(leaf) in NUMBER_DTYPES:
                results.append(number := Value(Type.of(leaf)))
                scalars.append((number, leaf))
            elif leaf is None:
                results.append(None)
            else:
                raise Unsupported(f"{func} returns a {type(leaf).__name__}")
        if memory.sparse and memory.sparse.is_used:
            self._call_with_sparse(func, given, options, results, writes, returned)
        else:
            self.tape.call(func, given, results, options, writes)
        for value, scalar in scalars:
            numbers.require_equal(self.tape, value, scalar)

    def _writes(self, func: OpOverload, args: Any, targets: list[Tensor]) -> list[Value]:
        """Note that a call has written to `targets`, and return their values."""
        writes = [self.memory.value_of(target) for target in targets]
        for target, value in zip(targets, writes):
            self.memory.note_write(value)
            if Type.of(target) != value.type:
                raise Unsupported(f"{func} resizes an operand")
        if writes and torch.is_grad_enabled() and _any_requires_grad(args):
            for value in writes:  # Autograd keeps the positions of written views as constants.
                self.pin_positions(value.root)
        return writes

    def _call_with_sparse(
        self, func: OpOverload, given: Any, options: Any, results: Any, writes: Any, returned: Any
    ) -> None:
        """Record a call, and see that a sparse result keeps its shape and its contents."""
        memory, sparse = self.memory, self.memory.sparse
        assert sparse
        made = [
            (value, tensor)
            for value, tensor in zip(results, leaves(returned))
            if value and value.type.opaque and opaque.is_sparse(tensor)
        ]

        def held(operand: Value) -> Value:
            stored = memory.storages.get(operand.root)
            is_held = stored and any(sparse.holds(value, stored.storage) for value, _ in made)
            return sparse.source(operand, stored.storage) if stored and is_held else operand

        operands = [x for x in leaves((given, tuple(options.values()))) if isinstance(x, Value)]
        owners = [memory.storages.get(x.root) for x in operands if not x.type.number]
        for _, tensor in made:
            sparse.sketch(tensor, [stored and stored.storage for stored in owners])
        given, options = substitute((given, options), held)
        self.tape.call(func, given, results, options, writes)
        sparse.note_call(func, results)
        is_derived = any(operand.type.opaque for operand in self.tape.nodes[-1].operands)
        for value, tensor in () if is_derived else made:
            self.tape.call(RequireShape(tensor.shape), [value], ())

    def _resized_outs(self, out: Any, value: Any) -> Any:
        if isinstance(out, list | tuple):
            return [self._resized_outs(*pair) for pair in zip(out, value)]
        if out is None or Type.of(out) == value.type:
            return value
        return self._grow(out, value, keep=False)

    def _change_layout(self, func: OpOverload, tensor: Tensor, given: Any) -> None:
        """Record `t_`, `resize_` or their kin, after which the tensor is another view."""
        memory, old = self.memory, given[0]
        if old.type.opaque:
            raise Unsupported("it reshapes a sparse or nested tensor in place")
        sources = [arg for arg in given if isinstance(arg, Value)]
        if func.name() in _RESIZES and not memory.fits(tensor, old.root):
            self._grow(tensor, old, keep=True)
        elif (new := memory.result(tensor, sources)).base:
            self.pin_positions(new.root)
            layout = (new.root, new.type.sizes, new.type.strides, new.offset)
            self.tape.call(aten.as_strided.default, layout, [new])
        else:
            memory.allocate(new)

    def _grow(self, tensor: Tensor, old: Value, keep: bool) -> Value:
        memory = self.memory
        if old.root in memory.inputs or old.offset or old.shifts:
            raise Unsupported("it resizes the memory of a tensor that it was given, or of a slice")
        memory.forget(old.root)
        new = memory.bind(tensor, memory.own(tensor, memory.allocate(Value(Type.of(tensor)))))
        if keep and (count := old.root.type.extent):
            flat = Type(old.type.dtype, (count,), (1,), old.type.device)
            target, source = Value(flat, new), Value(flat, old.root)
            for view in (target, source):
                self.tape.call(aten.as_strided.default, (view.root, [count], [1], 0), [view])
            self.tape.call(aten.copy_.default, (target, source), [Value(flat, new)], {}, [target])
        return new

    def fix_place(self, value: Value) -> None:
        """Note that the program has seen where `value` starts in its storage."""
        self.pin_positions(value.root)
        if value.root in self.memory.inputs:
            self.placed.add(value.root)

    def pin_positions(self, root: Value) -> None:
        """Make the recording depend on the present position of each run-time view of `root`."""
        stored = self.memory.storages.get(root)
        for index, position in stored.positions if stored else ():
            numbers.require_equal(self.tape, index, position)

    def pin_contents(self, tensor: Tensor) -> None:
        """Make the recording depend on every element of `tensor`."""
        value = self.memory.value_of(tensor)
        with private.unseen():
            contents = tensor.detach().contiguous().clone()
        expected = self.tape.prim(prims.constant, Type.of(contents), contents)
        same = Value(Type.of(True))
        self.tape.call(aten.equal.default, (value, expected), [same])
        self.tape.check(same, "the values of a tensor that Python reads")


def _any_requires_grad(args: Sequence[Any]) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves(args))


def _is_proxy(arg: Any) -> bool:
    """Return whether `arg` is a proxy's symbol. A symbolic run's sizes pass as constants do."""
    return type(arg) in SYMBOLS and hasattr(arg.node, "number")


def _real(tree: Any) -> Any:
    return substitute(tree, _real_number, SYMBOLS)


def _real_number(symbol: Any) -> Any:
    return numbers.real(number_in(symbol)) if _is_proxy(symbol) else symbol

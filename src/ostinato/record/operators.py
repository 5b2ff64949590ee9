"""The dispatch mode, which turns each ATen call of a run into a node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ostinato._torch import opaque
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
from ostinato.ir.graph import NUMBER_DTYPES, Type, Value, leaves, substitute
from ostinato.record.aliases import Memory
from ostinato.record.custom_ops import CustomOps
from ostinato.record.eager_formulas import EagerFormulas, written_into_zeros
from ostinato.record.hooks import Unhooked
from ostinato.record.scalars import numbers
from ostinato.record.scalars.symbolic import SYMBOLS, number_in
from ostinato.record.sparse import RequireShape
from ostinato.record.user_rules import Expander

aten = torch.ops.aten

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

    def dispatch(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        tape = self.tape
        if tape.live and not tape.busy and not isinstance(func, OpOverload):
            tape.refuse(f"it calls {func}, an operator that takes functions")
        if tape.busy or not tape.live or func.namespace == "profiler":
            return func(*_real(args), **_real(kwargs))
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
        with Unhooked():
            operands = None
            if self.records or func.namespace in _COLLECTIVES:
                with private.unseen_by_function_modes(), tape.working():
                    operands = self._operands(func, args, kwargs)
            else:
                with tape.working():
                    tape.count()
            returned = self._run(func, args, kwargs)
            if not (tape.open and self.records):
                return returned
            if not by_rule:
                with private.unseen_by_function_modes(), tape.working():
                    self._record(func, args, kwargs, operands, returned)
        return self._rules.expand(func, args, kwargs, returned) if by_rule else returned

    def _run(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        tape = self.tape
        if tape.proxies:
            args, kwargs = _real(args), _real(kwargs)
        tape.busy = True
        try:
            if func.namespace not in OWN_NAMESPACES:
                return self.custom_ops.run(func, args, kwargs)
            with private.unseen_by_function_modes():
                return func(*args, **kwargs)
        except Exception as error:
            tape.refuse(f"{func} raises {type(error).__name__} inside it")
            raise
        finally:
            tape.busy = False

    def _operands(self, func: OpOverload, args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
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
        given = self._operand(args), {name: self._operand(arg) for name, arg in kwargs.items()}
        for target in leaves(private.written_arguments(func, args, kwargs)):
            if target is not None:
                self.memory.expect_write(target)
        return given

    def _operand(self, arg: Any) -> Any:
        if isinstance(arg, Tensor):
            if type(arg).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                raise Unsupported(f"it uses the tensor subclass {type(arg).__name__}")
            return self.memory.value_of(arg)
        if isinstance(arg, list | tuple):
            return [self._operand(item) for item in arg]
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

    def _record(self, func: OpOverload, args: Any, kwargs: Any, given: Any, returned: Any) -> None:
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
                self._call(func, args, kwargs, given[0], given[1], returned)
            if func.name() in _EMPTIES:
                self.memory.note_blank(returned)
            elif func.name() in _RESIZES and private.fills_new_memory():
                raise Unsupported("it resizes a tensor while torch fills uninitialised memory")

    def _call(
        self, func: OpOverload, args: Any, kwargs: Any, given: Any, options: Any, returned: Any
    ) -> None:
        memory = self.memory
        for name in out_names(func) & kwargs.keys():
            options[name] = self._resized_outs(kwargs[name], options[name])
        targets = [
            t for t in leaves(private.written_arguments(func, args, kwargs)) if t is not None
        ]
        writes = [memory.value_of(target) for target in targets]
        for target, value in zip(targets, writes):
            memory.note_write(value)
            if Type.of(target) != value.type:
                raise Unsupported(f"{func} resizes an operand")
        if writes and torch.is_grad_enabled() and _any_requires_grad(args):
            for value in writes:  # Autograd keeps the positions of written views as constants.
                self.pin_positions(value.root)
        found = leaves((given, tuple(options.values())))
        operands = writes + [leaf for leaf in found if isinstance(leaf, Value)]
        results: list[Value | None] = []
        scalars = []
        for leaf in () if returned is None else leaves(returned):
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

"""Makes a derivative's `Step` of each autograd node that a backward could reach."""

import collections
import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ostinato._torch import autograd as private
from ostinato.diagnostics import Unsupported
from ostinato.ir.derivative import OUTSIDE, Custom, Edge, Formula, Recomputation, Step
from ostinato.ir.graph import Node, Type, Value, leaves
from ostinato.ir.recurrence import Recur
from ostinato.record.backward.applications import Applications
from ostinato.record.backward.attributes import Attributes
from ostinato.record.backward.formulas import Formulas, as_a_backward
from ostinato.record.backward.hoisting import free_roots
from ostinato.record.backward.nodes import Nodes
from ostinato.record.backward.places import Places
from ostinato.record.eager_formulas import rejection

# A node with several slots gets a formula for each set that can be filled, up to this many.
_MAX_SUBSETS = 16
# A differentiable formula this long is an unrolled recurrence: slow to record, and safe with zeros.
_LONG_FORMULA = 200
# The errors that every backward of every such call would raise.
_CERTAIN_FAILURES = ("through the graph a second time", "modified by an inplace operation")

Slots = frozenset[int]


class Steps:
    """Builds the steps, with a formula for each set of gradients that can arrive at one."""

    def __init__(
        self, nodes: Nodes, formulas: Formulas, places: Places, applications: Applications
    ) -> None:
        self._nodes, self._formulas, self._places = nodes, formulas, places
        self._applications, self._origins = applications, formulas.tape.origins
        self._steps = [
            Step(node.name(), _slots_of(node), edges)
            for node, edges in zip(nodes.order, nodes.edges)
        ]
        #: For each step and slot, a bit for each output whose gradient arrives there.
        self._senders: dict[int, dict[int, int]] = collections.defaultdict(dict)
        self._met_strays = False

    def make(self, entries: dict[int, Edge]) -> tuple[Step, ...] | None:
        """Return the steps, or None if strays turned up and the nodes must be sorted again."""
        for place, edge in entries.items():
            self._send(edge, 1 << place, self._places.values[place].type)
        with self._formulas.watching(self._applications):
            as_a_backward(self._first_pass)
            if self._met_strays:
                return None
            usual = [(i, frozenset(self._senders[i])) for i in self._with_formulas()]
            as_a_backward(functools.partial(self._record_each, usual, True))
            saved = self._histories()
            others = ([(i, subset) for subset in self._other_subsets(i, saved)] for i, _ in usual)
            for batch in itertools.zip_longest(*others):  # No node runs twice in one backward.
                for differentiable in (False, True):
                    subsets = [*filter(None, batch)]
                    as_a_backward(functools.partial(self._record_each, subsets, differentiable))
        if self._nodes.unassigned or any(e.step not in self._senders for e in self._histories()):
            raise Unsupported("its backward keeps a tensor whose own history cannot be followed")
        return self._past_failures()

    def _first_pass(self) -> None:
        for index, node in enumerate(self._nodes.order):
            if index not in self._senders:
                continue
            senders = functools.reduce(int.__or__, self._senders[index].values())
            try:
                if private.function_of(node) not in (None, Recur):
                    self._record_custom(index)
                else:
                    self._record(index, frozenset(self._senders[index]), False)
            except RuntimeError as error:
                if not any(words in str(error) for words in _CERTAIN_FAILURES):
                    raise self._failed(node, error) from None
                self._steps[index] = replace(self._steps[index], failure=str(error))
                continue
            step = self._steps[index]
            results = itertools.repeat(None) if step.custom else step.formulas[0].results
            for edge, result in zip(step.edges, results):
                self._send(edge, senders, result.type if result else None)
            for edge in self._nodes.stray_edges(node):
                self._send(edge, 0, None)
            self._met_strays |= self._nodes.assign_strays(node)

    def _send(self, edge: Edge | None, senders: int, type_: Type | None) -> None:
        """Note a gradient on `edge`. A slot takes its first one's layout, to spare a copy."""
        if edge is None or edge.step == OUTSIDE:
            return
        if type_ and type_.opaque:
            raise Unsupported("a sparse or nested gradient flows between two of its operators")
        known, step = self._senders[edge.step], self._steps[edge.step]
        if edge.slot not in known and type_ and type_.is_dense:
            slots = list(step.slots)
            slots[edge.slot] = replace(slots[edge.slot], strides=type_.strides)
            self._steps[edge.step] = replace(step, slots=tuple(slots))
        known[edge.slot] = known.get(edge.slot, 0) | senders

    def _with_formulas(self) -> list[int]:
        return [i for i, step in enumerate(self._steps) if step.formulas and not step.custom]

    def _histories(self) -> set[Edge]:
        return {edge for step in self._steps for edge in step.histories if edge.step != OUTSIDE}

    def _other_subsets(self, index: int, saved: set[Edge]) -> list[Slots]:
        """Return the other sets of a step's slots that a backward can fill.

        Zeros do not always do for an absent gradient: `eigh` would divide them by zero. They do
        for a split, which saves nothing and makes the same zeros itself.
        """
        step, senders = self._steps[index], self._senders[index]
        if len(step.slots) == 1 or (len(step.edges) == 1 and not step.saves):
            return []
        bits = range(max(senders.values()).bit_length())
        parts = {frozenset(slot for slot in senders if senders[slot] >> bit & 1) for bit in bits}
        # A second derivative also brings gradients for the results that were saved.
        parts.add(frozenset(slot for slot in range(len(step.slots)) if (index, slot) in saved))
        subsets: set[Slots] = {frozenset()}
        for part in parts:
            subsets |= {subset | part for subset in subsets}
            if len(subsets) > _MAX_SUBSETS:
                raise Unsupported(
                    f"it returns many results of one operator, whose backward is {step.name}",
                    self._origins.backward_of(self._nodes.order[index]),
                    "Apply that operator to each tensor by itself.",
                )
        return sorted(subsets - {frozenset(), frozenset(senders)}, key=sorted)

    def _record_each(self, subsets: Sequence[tuple[int, Slots]], differentiable: bool) -> None:
        for index, slots in subsets:
            known = self._steps[index].differentiable if differentiable else ()
            is_covered = known and all(known[0].grads[slot] for slot in slots)
            if is_covered and len(known[0].nodes) > _LONG_FORMULA:
                continue
            try:
                self._record(index, slots, differentiable)
            except RuntimeError as error:
                raise self._failed(self._nodes.order[index], error) from None

    def _record(self, index: int, present: Slots, differentiable: bool) -> None:
        node, step = self._nodes.order[index], self._steps[index]
        slots = [type_ if slot in present else None for slot, type_ in enumerate(step.slots)]

        def compute(*grads: Tensor | None) -> list[Tensor | None]:
            returned = leaves(self._formulas.operators.eager_formulas.call_node(node, *grads))
            return [self._fitted(grad, edge) for grad, edge in zip(returned, step.edges)]

        with self._origins.calling(node):
            formula = self._formulas.record(compute, slots, differentiable, rejection(step.name))
        saved, used = private.saved_by(node), self._formulas.used
        saves = step.saves or bool(saved or used) or private.wraps_another(node)
        shown = [tensor for tensor in saved if tensor is not None]  # Not every node shows them.
        if differentiable:
            added = {"differentiable": (*step.differentiable, formula)}
        else:
            formula = Formula(formula.grads, formula.nodes, formula.results)  # with no histories
            added = {"formulas": (*step.formulas, formula)}
        self._steps[index] = self._noting(step, formula, shown or used, saves=saves, **added)

    def _failed(self, node: Any, error: Exception) -> Unsupported:
        return Unsupported(
            f"its results require grad, and {node.name()} fails: {str(error).splitlines()[0]}",
            self._origins.backward_of(node),
            "If you need no gradients, call it under torch.no_grad().",
        )

    def _fitted(self, grad: Tensor | None, edge: Edge | None) -> Tensor | None:
        """Sum and convert a gradient to the type of its target, as the engine does."""
        if grad is None or edge is None:
            return None
        if edge.step == OUTSIDE:
            target = self._places.values[edge.slot].type
        else:
            target = self._steps[edge.step].slots[edge.slot]
        if grad.shape != target.sizes:
            grad = grad.sum_to_size(target.sizes)
        return grad.to(target.device, target.dtype)

    def _record_custom(self, index: int) -> None:
        node, applications = self._nodes.order[index], self._applications
        function, number = private.function_of(node), private.sequence_number(node)
        types, source = applications.outputs_of(node, self._steps[index].slots)
        if not types or function.clear_saved_tensors_on_access:
            raise Unsupported(f"the backward of {function.__name__} cannot be kept", source)
        attributes = Attributes(node, applications.keep, source)
        with self._origins.calling(node):
            formula = self._formulas.record(lambda: [*node.saved_tensors, *attributes.parts], ())
        blanks = (None,) * len(types) if number in applications.unmaterialised else types
        saved = len(formula.results) - len(attributes.parts)
        custom = Custom(function, tuple(node.needs_input_grad), blanks, saved, attributes.make)
        edges = iter(
            edge for edge, (to, _) in zip(self._nodes.edges[index], node.next_functions) if to
        )
        by_argument = tuple(next(edges) if needs else None for needs in custom.needs_input_grad)
        step = replace(self._steps[index], edges=by_argument, formulas=(formula,), custom=custom)
        self._steps[index] = self._noting(step, formula, private.saved_by(node), saves=True)

    def _noting(
        self, step: Step, formula: Formula, saved: Sequence[Tensor | None], **changes: Any
    ) -> Step:
        """Return the changed step, with what a formula of it reads and what its node saved."""
        recomputed, places = self._formulas.recomputed, self._places
        pending = self._used_by(formula.nodes, formula.results).difference(formula.grads)
        roots: set[Value] = set()
        blocks: set[Recomputation] = set()
        while pending:
            root = pending.pop()
            if root not in recomputed:
                roots.add(root)
            elif recomputed[root] not in blocks:
                blocks.add(recomputed[root])
                pending |= self._used_by(recomputed[root].nodes, recomputed[root].parts)
        for nodes in (formula.nodes, *(block.nodes for block in blocks)):
            places.note_whole(operand for node in nodes for operand in node.operands)
        places.note_whole(formula.results)
        arguments = [tensor for block in blocks for tensor in self._formulas.arguments[block]]
        return replace(
            step,
            reads=step.reads.union(places.keep(roots)),
            watches=step.watches.union(places.versioned_with(arguments if blocks else saved)),
            recomputations=step.recomputations | blocks,
            **changes,
        )

    def _used_by(self, nodes: Sequence[Node], results: Sequence[Value | None] = ()) -> set[Value]:
        """Return the older memory that `nodes` use, and the recomputed views, which may show it."""
        if not self._formulas.recomputed:
            return free_roots(nodes, results)
        used = {*filter(None, results), *(operand for node in nodes for operand in node.operands)}
        return free_roots(nodes, results) | (used & self._formulas.recomputed.keys())

    def _past_failures(self) -> tuple[Step, ...]:
        """Return the steps, with each failing one joined straight to the tensors below it."""
        steps = self._steps
        if not any(step.failure for step in steps):
            return tuple(steps)
        below = [0] * len(steps)
        for index in reversed(range(len(steps))):
            for edge in filter(None, steps[index].edges):
                below[index] |= 1 << edge.slot if edge.step == OUTSIDE else below[edge.step]
            if steps[index].failure:
                places = (p for p in range(below[index].bit_length()) if below[index] >> p & 1)
                steps[index] = replace(steps[index], edges=tuple(Edge(OUTSIDE, p) for p in places))
        return tuple(steps)


def _slots_of(node: Any) -> tuple[Type, ...]:
    slots = private.slots_of(node)
    if slots is None:
        raise Unsupported("gradients flow through a nested tensor")
    return tuple(Type.contiguous(*slot) for slot in slots)

"""Makes a plan from a functional graph: lower and fuse, share memory, then give values buffers."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from ostinato.ir.graph import NATIVE_DTYPES, Graph, Type, Value, substitute
from ostinato.ir.prims import Prim
from ostinato.plan import arena
from ostinato.plan.in_place import Shared, share_memory
from ostinato.plan.kernels import flatten
from ostinato.plan.lowering import lower
from ostinato.plan.pairs import in_pairs
from ostinato.plan.pending import Invocation, Nest, PendingStep
from ostinato.plan.steps import (
    Buffer,
    Call,
    Constant,
    Draw,
    Fresh,
    Input,
    Kernel,
    Loop,
    Plan,
    Product,
    Ref,
    Returned,
    Step,
)

_ELEMENTS = {dtype: Type(dtype) for dtype in NATIVE_DTYPES}


def make_plan(graph: Graph, pack: Callable[..., tuple[Any, int]] = arena.pack) -> Plan:
    """Return the plan of a functional graph. `pack` places its intermediates in the arena."""
    graph, declared = in_pairs(graph)
    lowered = lower(graph)
    shared = share_memory(graph, lowered)
    inputs = {v: Input(index, declared.get(v, v.type)) for index, v in enumerate(graph.inputs)}
    returned = {
        value: Returned(declared.get(value, value.type))
        for step in shared.steps
        if isinstance(step, Invocation) and not isinstance(step.node.op, Prim)
        for value in step.writes()
    }
    buffers: dict[Value, Buffer] = {**inputs, **returned}
    buffers.update((value, Constant(tensor)) for value, tensor in lowered.constants.items())
    for root in (value.root for value in graph.outputs):
        if root not in buffers and not root.type.number:
            buffers[root] = Fresh(declared.get(root, root.type))

    lives = _lifetimes(graph, shared)
    slices, arena_bytes = pack(
        {
            root: arena.Block(root.type.extent * root.type.dtype.itemsize, *life)
            for root, life in lives.items()
            if root not in buffers
        }
    )
    buffers.update(slices)
    releases = defaultdict(list)
    for value, buffer in returned.items():
        if lives[value][1] < len(shared.steps):
            releases[lives[value][1]].append(buffer)

    maker = _StepMaker(shared, buffers, returned)
    return Plan(
        inputs=tuple(inputs.values()),
        steps=tuple(map(maker.step, shared.steps)),
        outputs=tuple(map(maker.ref, graph.outputs)),
        arena_bytes=arena_bytes,
        written=tuple(inputs[old] for old, _ in graph.writes),
        releases=dict(releases),
        undo=tuple(
            (index, maker.loop(shared.undo[step]))
            for index, step in enumerate(shared.steps)
            if step in shared.undo
        ),
        last_exit=max((index for index, s in enumerate(shared.steps) if s.exits), default=-1),
    )


def _lifetimes(graph: Graph, shared: Shared) -> dict[Value, tuple[int, int]]:
    """Return the first and last step that needs each piece of memory. Outputs outlive all steps."""
    uses = [(*step.reads(), *step.writes()) for step in shared.steps]
    logs = [root for nest in shared.undo.values() for root in nest.reads()]
    uses.append((*logs, *(value.root for value in graph.outputs)))
    first: dict[Value, int] = {}
    lives = {}
    for index, roots in enumerate(uses):
        for root in map(shared.owner, roots):
            lives[root] = first.setdefault(root, index), index
    return lives


class _StepMaker:
    """Turns pending steps into steps, once each value has a buffer."""

    def __init__(
        self, shared: Shared, buffers: dict[Value, Buffer], returned: dict[Value, Returned]
    ) -> None:
        self._owner, self._buffers, self._returned = shared.owner, buffers, returned
        # Equal kernels are one object, which is hashed, stored and loaded once.
        self._kernels: dict[Kernel, Kernel] = {}

    def ref(self, value: Value) -> Ref:
        return Ref(self._buffers[self._owner(value.root)], value.type, value.offset)

    def step(self, step: PendingStep) -> Step:
        if isinstance(step, Nest):
            loop = self.loop(step)
            if not step.claim:
                return loop
            own = map(self.ref, (*step.claim.reads, *step.claim.fills))
            operands, reads = (*own, *loop.operands), len(step.claim.reads)
            return Product(step.claim.form, loop.kernel, operands, loop.sources, reads)
        assert isinstance(step, Invocation)
        node, sources = step.node, tuple(step.sources)
        args = substitute(node.args, self.ref)
        if isinstance(node.op, Prim):
            return Draw(node.op.name, args, self.ref(node.result), sources)
        kwargs = {name: substitute(arg, self.ref) for name, arg in node.kwargs.items()}
        results = tuple(self._returned[value] if value else None for value in node.results)
        return Call(node, args, kwargs, results, sources)

    def loop(self, nest: Nest) -> Loop:
        kernel, operands = flatten(nest, self._owner)
        buffers, owner = self._buffers, self._owner
        elements = [Ref(buffers[owner(v)], _ELEMENTS[v.type.dtype], at) for v, at in operands]
        kernel, lines = self._kernels.setdefault(kernel, kernel), nest.sources
        busiest = max(lines, key=lines.__getitem__, default=None)
        return Loop(kernel, tuple(elements), tuple(lines), busiest)

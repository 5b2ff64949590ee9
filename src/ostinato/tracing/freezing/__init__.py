"""`freeze`, which gives a trace weights of its own, and does once all the work on them alone."""

import copy
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ostinato._torch.ops import without_autocast
from ostinato._torch.tensor_abi import plainly
from ostinato._torch.tracing import alone
from ostinato.export.conditions import Situation, complaint, is_about
from ostinato.export.contents import Contents, method_of, variant_name
from ostinato.export.errors import TraceError
from ostinato.export.frozen import state_of, with_state
from ostinato.export.layouts import fit, with_exact_strides
from ostinato.export.traced_graph import TracedGraph
from ostinato.ir.evaluator import apart
from ostinato.ir.graph import Type
from ostinato.tracing.freezing.affine import fold_affine
from ostinato.tracing.freezing.constants import Known, Weights, may_write
from ostinato.tracing.module import TracedModule


def freeze(
    mod: TracedModule,
    preserved_attrs: Iterable[str] | None = None,
    optimize_numerics: bool = True,
) -> TracedModule:
    """Return a trace for inference that owns its weights. Later changes to `mod` do not reach it.

    Each of `preserved_attrs` names a parameter, a buffer or a submodule that stays changeable, in a
    copy. With `optimize_numerics`, batch norms and scales are folded into the layers before them,
    which changes the rounding.
    """
    if not isinstance(mod, TracedModule):
        raise TypeError(
            f"ostinato.freeze takes what ostinato.trace gives, not {type(mod).__name__}"
        )
    contents = mod._contents()
    preserved = _named_by(contents, preserved_attrs or ())
    with alone(), plainly(), torch.no_grad(), without_autocast():
        changeable = _changeable(mod, contents, preserved)
        tensors = _own_copies({name: contents.tensors[name] for name in changeable})
        weights, graphs = Weights(taken={*tensors, *contents.modules}), {}
        for method in dict.fromkeys(map(method_of, contents.traced_graphs)):
            for at, (traced, state) in enumerate(_variants(mod, contents, method, changeable)):
                graphs[variant_name(method, at)] = _frozen(
                    traced, state, changeable, weights, optimize_numerics
                )
        tensors |= {name: ("frozen", tensor) for name, tensor in weights.named.items()}
    frozen = Contents(contents.name, graphs, tensors, contents.modules, copy.copy(contents.rng))
    return TracedModule(frozen, example=mod._example)


def _named_by(contents: Contents, attributes: Iterable[str]) -> set[str]:
    if isinstance(attributes, str):
        raise TypeError(f"preserved_attrs is a list of names, such as [{attributes!r}]")
    found: set[str] = set()
    changeable = contents.tensors.keys() - contents.weights.keys()
    for name in attributes:
        if not any(name in each for each in (changeable, contents.modules)):
            if name not in contents.traced_graphs:
                raise ValueError(f"the trace has no tensor, submodule or method named `{name}`")
        found.update(path for path in changeable if f"{path}.".startswith(f"{name}."))
    return found


def _changeable(mod: TracedModule, contents: Contents, preserved: set[str]) -> list[str]:
    """Return the names of the tensors that stay parameters and buffers.

    Those are the ones that a call or the user may write, and any that share their memory.
    """
    written, used = set(preserved), set(preserved)
    for traced in contents.traced_graphs.values():
        graph, state = traced.graph, state_of(traced)
        marked = (graph.inputs[at] for at in traced.marked)
        written.update(state[v] for v in (*may_write(graph), *marked) if v in state)
        used.update(traced.state)
    tensors = {name: tensor for name, (_, tensor) in contents.tensors.items()}
    dense = {name for name, tensor in tensors.items() if _is_plain(tensor)}
    targets = [tensors[name] for name in written & dense]
    return [
        name
        for name, tensor in tensors.items()
        if name in written
        or (name in used and name not in dense)
        or (name in dense and targets and not apart([tensor], targets))
    ]


def _is_plain(tensor: Tensor) -> bool:
    type_ = Type.of(tensor)
    is_ours = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta
    return is_ours and not (type_.opaque or type_.conj or type_.neg)


def _own_copies(named: Mapping[str, tuple[str, Tensor]]) -> dict[str, tuple[str, Tensor]]:
    """Copy tensors with their ties and their shared memory, and without their histories."""
    tensors = {id(tensor): tensor for _, tensor in named.values()}
    # A parameter's own deep copy shares no memory.
    twins = copy.deepcopy([tensor.detach() for tensor in tensors.values()])
    copies = {}
    for (identity, tensor), twin in zip(tensors.items(), twins):
        if isinstance(tensor, torch.nn.Parameter):
            twin = torch.nn.Parameter(twin, requires_grad=False)
        vars(twin).update(vars(tensor))
        copies[identity] = twin.requires_grad_(tensor.requires_grad and tensor.is_leaf)
    return {name: (role, copies[id(tensor)]) for name, (role, tensor) in named.items()}


def _variants(
    mod: TracedModule, contents: Contents, method: str, changeable: Collection[str]
) -> list[tuple[TracedGraph, list[Tensor]]]:
    """Return a method's graphs and their state, in the cases that its weights now allow.

    Modules outside the trace are taken to stay in their present modes.
    """
    mod._require_modes(method)
    found, refusals = [], []
    for variant in (name for name in contents.traced_graphs if method_of(name) == method):
        traced, state = contents.traced_graphs[variant], mod._whole_state(variant)
        given = len(traced.graph.inputs) - len(traced.state)
        frozen = {given + at for at, name in enumerate(traced.state) if name not in changeable}
        arguments = [torch.empty(0, device="meta") for _ in range(given)]
        now = Situation([*arguments, *state], mod._all_readers())
        holding = []
        for case in traced.cases:
            outside = [c for c in case if is_about(c, contents.outsiders)]
            settled = (*outside, *(c for c in case if not frozen.isdisjoint(c.operands)))
            if all(each.found(now) == each.answer for each in settled):
                holding.append(tuple(each for each in case if each not in outside))
            else:
                refusals.append(complaint(settled, now, traced.input_names))
        found += [(replace(traced, cases=tuple(holding)), state)] if holding else []
    if not found:
        raise TraceError(f"`{method}` cannot be frozen, since {refusals[0]}")
    return found


def _frozen(
    traced: TracedGraph,
    state: list[Tensor],
    changeable: Collection[str],
    weights: Weights,
    optimize_numerics: bool,
) -> TracedGraph:
    names = state_of(traced)
    known = Known(traced.graph, weights)
    for (value, name), tensor in zip(names.items(), _fitted(traced, state)):
        if name not in changeable:
            known.borrow(value, name, tensor)
    graph = known.fold()
    if optimize_numerics:
        graph = fold_affine(graph, known)
    graph, held = known.finish(graph)
    return with_state(traced, graph, {v: n for v, n in names.items() if n in changeable} | held)


def _fitted(traced: TracedGraph, state: list[Tensor]) -> list[Tensor]:
    """Return the state in the graph's layout. Raise, as a call would, if it does not suit."""
    given = traced.graph.inputs[: len(traced.graph.inputs) - len(state)]
    own = replace(traced.graph, inputs=traced.graph.inputs[len(given) :], assumptions=())
    exact = frozenset(at - len(given) for at in traced.exact if at >= len(given))
    part = replace(traced, graph=own, arguments=(), philox=False, exact=exact)
    bindings = part.bind(state)
    return with_exact_strides(part, fit(part, state, bindings), bindings)

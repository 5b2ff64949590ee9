"""The steps by which a replay repeats a call's changes to Python's state and to its tensors."""

from typing import Any

import torch
from torch import Tensor

from ostinato._torch.recording import TENSOR_HOOKS, version_of
from ostinato.ir.graph import Type, Value
from ostinato.ir.recipe import ABSENT, Slot
from ostinato.record.state.changes import Append, Change, Clear, SetEntry, SetMember
from ostinato.record.state.kinds import Kind
from ostinato.record.state.rebuild import Rebuilder
from ostinato.record.state.tracked import TrackedObject, dict_base, list_base
from ostinato.record.state.walk import Walk

_SET_DATA: Any = Tensor.data.__set__  # type: ignore[attr-defined]


def repeat_changes(build: Rebuilder, walk: Walk, changes: list[Change]) -> None:
    """Add to `build` the steps that repeat each change."""
    for change in changes:
        holder = change.holder
        slot = build.guards.slots.get(holder)
        if slot is None or (isinstance(change, SetMember) and change.key in TENSOR_HOOKS):
            raise walk.refusal(holder, f"it changes {holder.path} in a way that cannot be repeated")
        match change:
            case SetEntry() if isinstance(holder.owner, type):
                place = build.known(holder.owner), build.known(change.key)
                if change.value is ABSENT:
                    build.apply(type.__delattr__, *place)
                else:
                    build.apply(type.__setattr__, *place, build.slot_for(change.value))
            case SetEntry() if change.value is ABSENT:
                key = build.slot_for(change.key)
                build.apply(dict_base(holder.thing).pop, slot, key, build.known(None))
            case SetEntry():
                build.set_entry(holder.thing, slot, change.key, change.value)
            case SetMember() if change.value is ABSENT:
                build.apply(change.key.__delete__, slot)
            case SetMember():
                build.apply(change.key.__set__, slot, build.slot_for(change.value))
            case Append():
                value = build.slot_for(change.value)
                slot = _latest(build, holder) or slot
                build.apply(list_base(holder.thing).append, slot, value)
            case Clear():
                base = dict_base if holder.kind is Kind.DICT else list_base
                build.apply(base(holder.thing).clear, slot)


def _latest(build: Rebuilder, log: TrackedObject) -> Slot | None:
    """Load again a list that is only appended to, since another thread may have swapped it."""
    guards, parent = build.guards, log.parent
    if log.whole or log.sized or log in guards.shared or parent is None:
        return None
    keys = [key for key, child in parent.children.items() if child is log]
    if parent.kind is not Kind.DICT or not keys or parent not in guards.slots:
        return None
    if dict.get(parent.thing, keys[0]) is not log.thing:  # The call itself has replaced it.
        return None
    return build.apply(dict.get, guards.slots[parent], build.slot_for(keys[0]), guards.slots[log])


def repeat_tensor_changes(build: Rebuilder, walk: Walk) -> list[Slot]:
    """Add steps for changes to tensors' metadata. Return a slot for each bump of a version."""
    memory = build.memory
    roots = {id(tensor): value for value, tensor in memory.inputs.items()}
    bumped = []
    for tracked in walk.with_tensors:
        tensor, before, slot = tracked.thing, tracked.tensor, build.guards.slots.get(tracked)
        if before is None or slot is None:
            continue
        root = roots.get(id(tensor))
        moved = _has_moved(tracked, root, memory.peek(tensor))
        if moved:
            with torch.no_grad():
                now = build.output(memory.value_of(tensor), tensor.detach())
            build.apply(_SET_DATA, slot, now)
        if before.grad_fn and not tensor.grad_fn:
            build.apply(Tensor.detach_, slot)
        if tensor.requires_grad != before.requires_grad:
            build.apply(Tensor.requires_grad_, slot, build.known(tensor.requires_grad))
        if moved or root in memory.written:
            bumped += [slot] * (version_of(tensor) - before.version)
    if memory.sparse:
        memory.sparse.require_separable([value for value, _, _ in build.outputs])
    return bumped


def _has_moved(tracked: TrackedObject, root: Value | None, now: Value | None) -> bool:
    """Return whether `t_`, `.data =` or their kin have made the tensor a view of something else."""
    assert tracked.tensor
    if Type.of(tracked.thing) != tracked.tensor.type:
        return True
    return now is not None and (now.root is not root or now.offset != 0)

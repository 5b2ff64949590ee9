"""Guards and effects for a call that reads tensors' version counters, as caches do."""

from torch import Tensor

from ostinato._torch.recording import version_of
from ostinato._torch.tensor_abi import bump_versions, counter_of
from ostinato.diagnostics import Unsupported
from ostinato.record.state.rebuild import Rebuilder
from ostinato.record.state.walk import Walk


def keep_versions(build: Rebuilder, walk: Walk, read: set[int], needs_gradients: bool) -> None:
    """Guard the counters in `read` that predate the call, and give its results eager's versions.

    The version of a tensor that the call makes depends only on the operators that ran.
    """
    memory, guards, older = build.memory, build.guards, set()
    for tracked, slot in list(guards.slots.items()):
        if tracked.tensor and (counter := counter_of(tracked.thing)) in read:
            if not memory.written.isdisjoint(memory.inputs):  # Any of them may share the counter.
                reason = f"it reads the version of {tracked.path}, and writes to older tensors"
                raise walk.refusal(tracked, reason)
            label = f"the version of {tracked.route}"
            guards.require(label, version_of, tracked.tensor.version, slot)
            older.add(counter)
    for _, slot, real in build.outputs:
        if isinstance(real, Tensor) and counter_of(real) in read - older and version_of(real):
            if needs_gradients:  # Autograd would take the new version for a write.
                raise Unsupported("it reads the version of a result that it has changed in place")
            build.apply(_raise_version, slot, build.known(version_of(real)))


def _raise_version(tensor: Tensor, version: int) -> None:
    bump_versions(*[tensor] * (version - version_of(tensor)))

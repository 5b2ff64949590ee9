"""Chooses the outputs that a run may write over the gradients that its call is about to replace.

Eager frees a step's old gradients before it makes the new ones. A replay cannot, since an exit must
leave them as they were. So the caller offers them as *donors*, and once nothing can exit any more,
the run takes each that only its parameter can reach. From then on it does not pause. The parameter
has no `.grad` meanwhile, as after `zero_grad`, so that no other thread can get a half-written one.
"""

from dataclasses import dataclass

from ostinato.cpu.sharing import cycles_of
from ostinato.plan.footprints import bytes_in
from ostinato.plan.steps import Buffer, Call, Fresh, Plan, Ref
from ostinato.runtime.plans.pauses import is_fixed

#: A smaller gradient is cheap to keep, and dear to allocate, so it is recycled for the next run.
LEAST_BYTES = 128 << 10
# In cycles, how much longer a donation may keep a signal waiting.
_LONGEST_DELAY = 1_000_000_000


@dataclass(frozen=True, slots=True)
class Donations:
    """The outputs, by their numbers, that can take over a donor before this `step`."""

    step: int
    outputs: dict[int, Fresh]


def large_outputs(plan: Plan) -> dict[int, Fresh]:
    """Return, by their numbers, the outputs of fixed size that are worth a donor."""
    return {
        number: ref.buffer
        for number, ref in enumerate(plan.outputs)
        if isinstance(ref.buffer, Fresh)
        and is_fixed(ref.buffer)
        and bytes_in(ref.buffer) > LEAST_BYTES
        and ref == Ref(ref.buffer, ref.buffer.type)
    }


def choose(plan: Plan, last_pause: int) -> Donations | None:
    """Return the donations that a run of the plan can take, if there are any."""
    if plan.last_exit is None or not (large := large_outputs(plan)):
        return None
    first_uses: dict[Buffer, int] = {}
    for index, step in reversed(list(enumerate(plan.steps))):
        first_uses.update((ref.buffer, index) for ref in step.refs)
    earliest, delay = max(last_pause, plan.last_exit + 1), 0.0
    while earliest > plan.last_exit + 1:
        step = plan.steps[earliest - 1]
        if isinstance(step, Call) or (delay := delay + cycles_of(step)) > _LONGEST_DELAY:
            break
        earliest -= 1
    late = {n: buffer for n, buffer in large.items() if first_uses.get(buffer, -1) >= earliest}
    return Donations(min(map(first_uses.__getitem__, late.values())), late) if late else None

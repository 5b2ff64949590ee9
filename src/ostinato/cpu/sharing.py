"""Whether a plan gains enough from other threads to depend on them.

Each launch that threads share waits for the slowest, which on a busy machine can take a thousand
times as long as a small plan does. So a plan that would share little shares nothing.
"""

import math
from collections.abc import Sequence

from ostinato.ir.polynomial import typical
from ostinato.plan.stages import weight_of
from ostinato.plan.steps import Draw, Kernel, Loop, Matmul, Product

# In cycles: work that is worth sharing in any plan. Less must be this part of the plan.
_AMPLE, _LEAST_PART = 1_000_000, 0.4
_OPERATIONS_PER_CYCLE = 16


def is_worth_threads(steps: Sequence[Loop | Product | Draw], spread: Sequence[bool]) -> bool:
    """`spread` says which steps have several tasks."""
    cycles = [cycles_of(step, shared) for step, shared in zip(steps, spread)]
    shared = sum(each for each, shared in zip(cycles, spread) if shared)
    return shared >= min(_AMPLE, _LEAST_PART * sum(cycles))


def cycles_of(step: Loop | Product | Draw, spread: bool = True) -> float:
    """Roughly how long a step takes one thread, at typical sizes."""
    match step:
        case Loop():
            return _kernel_cycles(step.kernel)
        case Product(form=Matmul(k=depth)):
            return _kernel_cycles(step.epilogue, typical(depth))
        case Product():
            return _AMPLE if spread else _kernel_cycles(step.epilogue)
        case Draw():
            return typical(step.out.type.numel)


def _kernel_cycles(kernel: Kernel, more_operations: int = 0) -> float:
    operations = more_operations + sum(weight_of(op.name) for op in kernel.ops)
    return math.prod(map(typical, kernel.sizes)) * operations / _OPERATIONS_PER_CYCLE

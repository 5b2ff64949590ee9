"""Native code for the steps of a plan.

Every kernel is `i32 kernel(ptr* operands, i64 begin, i64 end, ptr scratch)`. It runs the tasks in
`range(begin, end)` and returns nonzero if a check failed.
"""

from dataclasses import dataclass

from ostinato.plan.steps import Ref


@dataclass(frozen=True, slots=True)
class Launch:
    """One call of a kernel. Its tasks may run in any order, on any threads.

    `operands` may lie in `Constant` and `Workspace` buffers that the plan does not mention. Each
    thread needs `scratch` aligned bytes of its own.
    """

    address: int
    operands: tuple[Ref, ...]
    tasks: int = 1
    scratch: int = 0

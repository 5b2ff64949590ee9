"""Whether `torch.profiler` is running, and named ranges in its trace."""

from contextlib import AbstractContextManager
from typing import Any

import torch

#: `FLAGS[FLAG]` is True while a profiler runs. Native code can read that with no call of Python.
FLAGS, FLAG = vars(torch.autograd.profiler), "_is_profiler_enabled"
#: The operators behind `record_function`.
ENTER_RANGE = torch.ops.profiler._record_function_enter_new.default
EXIT_RANGE = torch.ops.profiler._record_function_exit._RecordFunction
#: Begins a range as `record_function` does, but with no Python. It lasts as long as the result.
begin_range = torch.autograd._record_function_with_args_enter


def is_on() -> bool:
    return FLAGS[FLAG]


def marked(name: str) -> AbstractContextManager[Any]:
    """Return a named profiler range. Unlike `record_function`, it calls no operator."""
    return torch._C._profiler._RecordFunctionFast(f"ostinato::{name}")

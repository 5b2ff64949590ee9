"""Whether `torch.profiler` is running, and named ranges in its trace."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.profiler import record_function

from ostinato.patches import patched

#: `FLAGS[FLAG]` is True while a profiler runs. Native code can read that with no call of Python.
FLAGS, FLAG = vars(torch.autograd.profiler), "_is_profiler_enabled"
#: The operators behind `record_function`.
ENTER_RANGE = torch.ops.profiler._record_function_enter_new.default
EXIT_RANGE = torch.ops.profiler._record_function_exit._RecordFunction
#: Begins a range as `record_function` does, but with no Python. It lasts as long as the result.
begin_range = torch.autograd._record_function_with_args_enter


def is_on() -> bool:
    return FLAGS[FLAG]


def decorators_unchanged() -> AbstractContextManager[None]:
    """Return a context in which `@record_function(...)` enters a copy of itself at each call.

    It would otherwise keep the handle of its latest range, which a replay cannot make.
    """
    return patched(record_function, "_recreate_cm", _copied)


def _copied(decorator: record_function) -> record_function:
    if type(decorator) is not record_function:  # A subclass may keep state that matters.
        return decorator
    copy = object.__new__(record_function)
    vars(copy).update(vars(decorator))
    return copy


def marked(name: str) -> AbstractContextManager[Any]:
    """Return a named profiler range. Unlike `record_function`, it calls no operator."""
    return torch._C._profiler._RecordFunctionFast(f"ostinato::{name}")

"""Whether `torch.profiler` is running, and named ranges in its trace."""

from contextlib import AbstractContextManager
from typing import Any

import torch

#: `FLAGS[FLAG]` is True while a profiler runs. Native code can read that with no call of Python.
FLAGS, FLAG = vars(torch.autograd.profiler), "_is_profiler_enabled"


def marked(name: str) -> AbstractContextManager[Any]:
    """Return a named profiler range. Unlike `record_function`, it calls no operator."""
    return torch._C._profiler._RecordFunctionFast(f"ostinato::{name}")

"""Takes modes off torch's stacks for the rest of a call, or only hides them from its C++.

Some of torch's C++ asks whether a dispatch mode is on, and then uses another formula or skips a
check. `hide` gives it the answer no, and still brings each operator to the modes, through a
fallback on a dispatch key that torch leaves unused.
"""

import ctypes
import functools
import sys
import traceback
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ostinato._torch.ops import OpOverload

_C: Any = torch._C
_KEY_NAME = "Fake"  # This key lies below autograd, next to the key of the modes.
_KEY = _C._parse_dispatch_key(_KEY_NAME)
# A key of torch's thread-local objects, which the engine restores after each node, like the stacks.
_HIDDEN = "ostinato.hidden_modes"
_incref = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))
_FIND_OPERATORS = tuple(
    kind.__getattr__.__code__
    for kind in (type(torch.ops), type(torch.ops.aten), type(torch.ops.aten.add))
)


class Stack:
    """One of this thread's two stacks of modes."""

    def __init__(self, size: Any, at: Any, push: Any, pop: Any) -> None:
        self.size, self.at, self.push, self.pop = size, at, push, pop

    def modes(self) -> list[Any]:
        """Return the modes on the stack, innermost last."""
        return [self.at(index) for index in range(self.size())]

    def remove(self, mode: Any) -> None:
        """Remove the innermost entry of `mode`, if it has one."""
        if (size := self.size()) and self.at(size - 1) is mode:
            self.pop()
        elif mode in self.modes():
            above = []
            while (top := self.pop()) is not mode:
                above.append(top)
            for other in reversed(above):
                self.push(other)


DISPATCH = Stack(
    _C._len_torch_dispatch_stack,
    _C._get_dispatch_stack_at,
    _C._push_on_torch_dispatch_stack,
    functools.partial(_C._pop_torch_dispatch_stack, None),
)
FUNCTION = Stack(
    _C._len_torch_function_stack,
    _C._get_function_stack_at,
    _C._push_on_torch_function_stack,
    _C._pop_torch_function_stack,
)


class Leavable:
    """A mode that `leave` may take off before its `with` block ends."""

    #: How many of its `with` blocks are open. A handler opens one to see the calls that it makes.
    depth = 0
    stack: Stack

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.stack = FUNCTION if issubclass(cls, TorchFunctionMode) else DISPATCH

    def __enter__(self) -> Any:
        self.stack.push(self)
        self.depth += 1
        return self

    def __exit__(self, *_: object) -> None:
        self.depth -= 1
        self.stack.remove(self)
        if not self.depth:
            _mend_keys()


def leave(*modes: Leavable) -> bool:
    """Take the modes off, if all are on. Return whether they will stay off.

    Torch puts a mode back after its handler, and after each node of a backward.
    """
    if not all(mode in mode.stack.modes() for mode in modes) or _is_finding_an_operator():
        return False
    for mode in modes:
        mode.stack.remove(mode)
    return all(mode.depth == 1 for mode in modes) and _C._current_graph_task_id() < 0


def _is_finding_an_operator() -> bool:
    """Return whether an operator is being looked up, perhaps by C++ that then expects a mode."""
    return any(
        frame.f_code in _FIND_OPERATORS for frame, _ in traceback.walk_stack(sys._getframe())
    )


class _MendsKeys:
    """Wraps a C++ context whose end would turn on again the dispatch keys of modes that left."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def __exit__(self, *error: object) -> None:
        self._context.__exit__(*error)
        _mend_keys()


def allow_leaving(block: torch.inference_mode) -> None:
    """Keep the end of an open block from turning on the keys of modes that have left."""
    manager: Any = block
    manager._inference_mode_context = _MendsKeys(manager._inference_mode_context)


def _mend_keys() -> None:
    if not DISPATCH.size():
        for key in (_C.DispatchKey.Python, _C.DispatchKey.PythonTLSSnapshot):
            _C._dispatch_tls_set_dispatch_key_included(key, False)


def hide() -> list[Any]:
    """Hide the dispatch modes until `reveal`, or until the running node of a backward ends.

    Return the hidden modes. None is hidden if one is the user's, since eager runs under that too.
    Hidden modes still see each operator if `can_hide()`, and otherwise see nothing.
    """
    modes = DISPATCH.modes()
    if not modes or not all(isinstance(mode, Leavable) for mode in modes):
        return []
    for _ in modes:
        DISPATCH.pop()
    if can_hide():
        _stash(modes)
        _C._dispatch_tls_set_dispatch_key_included(_KEY, True)
    return modes


def reveal(modes: list[Any]) -> None:
    """Undo the `hide` that returned `modes`."""
    if modes and can_hide():
        _C._dispatch_tls_set_dispatch_key_included(_KEY, False)
        _stash([])
    for mode in modes:
        DISPATCH.push(mode)


def _stash(modes: list[Any]) -> None:
    if _stash_steals():
        _incref(modes)
    _C._stash_obj_in_tls(_HIDDEN, modes)


@functools.cache
def _stash_steals() -> bool:
    """Return whether stashing takes over a reference and adds none of its own, as in torch 2.11."""
    _incref(probe := object())
    count = sys.getrefcount(probe)
    _C._stash_obj_in_tls(_HIDDEN, probe)
    return sys.getrefcount(probe) == count


def can_hide() -> bool:
    """Return whether the dispatch key is free, or already ours."""
    return _fallback() is not None


@functools.cache
def _fallback() -> torch.library.Library | None:
    if _C._dispatch_has_backend_fallback(_KEY):
        return None
    library = torch.library.Library("_", "IMPL")
    library.fallback(_through_hidden_modes, _KEY_NAME)
    return library


def _through_hidden_modes(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    reveal(_C._get_obj_in_tls(_HIDDEN))
    try:
        with _C._AutoDispatchBelowADInplaceOrView(), _C.DisableTorchFunction():
            return op(*args, **kwargs)
    finally:
        hide()

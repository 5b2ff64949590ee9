"""Finds whether a recording holds objects that should die with the wrapper that made it."""

import gc
import logging
import sys
import types
from typing import Any

import numpy
import torch

from ostinato._torch.ops import OpOverload
from ostinato.ir import prims
from ostinato.ir.graph import Graph, Node, Type, Value
from ostinato.record.recording import Recording
from ostinato.record.state.kinds import Sealed, Transparent
from ostinato.runtime.executable import Executable

_MAX_OBJECTS, _MAX_CONSTANT_BYTES = 200_000, 1 << 20
_PLAIN = frozenset({int, float, bool, str, types.NoneType, types.CodeType, Node, Value, Type})
# These last as long as the process, or are the compiler's own.
_LASTING = (types.ModuleType, logging.Logger, OpOverload, prims.Prim, Executable)
_OF_THE_PROGRAM = (
    *(torch.Tensor, torch.nn.Module, torch.Generator, torch.ScriptObject, numpy.ndarray),
    *(Sealed, Transparent),
)


def retains_objects(recording: Recording, callee: Any) -> bool:
    """Return whether the recording leads to `callee`, a tensor, a module or a finaliser.

    The search stops at what a loaded module defines, which would stay alive in any case.
    """
    seen = {id(sys.modules), id(torch.default_generator)}
    found: list[Any] = [recording.recipe, recording.graph, recording.generators]
    found += recording.derivative, recording.sizer, recording.prober
    while found:
        new = {id(each): each for each in found if type(each) not in _PLAIN}
        things = [new[address] for address in new.keys() - seen]
        seen.update(new)
        if len(seen) > _MAX_OBJECTS or id(callee) in new:
            return True
        kinds = set(map(type, things))
        if any(issubclass(kind, _OF_THE_PROGRAM) or hasattr(kind, "__del__") for kind in kinds):
            return True
        if any(_has_large_constants(each) for each in things if type(each) is Graph):
            return True
        ends = {kind for kind in kinds if issubclass(kind, (*_LASTING, Graph))}
        named = {kind for kind in kinds if issubclass(kind, type | dict | types.FunctionType)}
        things = [each for each in things if type(each) not in ends]
        found = gc.get_referents(*(x for x in things if not (type(x) in named and _is_global(x))))
    return False


def _has_large_constants(graph: Graph) -> bool:
    held = (node.args[0] for node in graph.nodes if node.op is prims.constant)
    return sum(each.nbytes for each in held if isinstance(each, torch.Tensor)) > _MAX_CONSTANT_BYTES


def _is_global(thing: Any) -> bool:
    """Return whether a dict is a loaded module's, or a class or a function is defined in one."""
    if type(thing) is types.FunctionType:
        return "<" not in thing.__code__.co_qualname and _is_global(thing.__globals__)
    if issubclass(type(thing), type):
        return "<" not in thing.__qualname__ and _module(thing.__module__) is not None
    module = _module(dict.get(thing, "__name__"))
    return module is not None and object.__getattribute__(module, "__dict__") is thing


def _module(name: Any) -> types.ModuleType | None:
    module = sys.modules.get(name) if type(name) is str else None
    return module if issubclass(type(module), types.ModuleType) else None

"""Finds the loads of globals and cells that cannot see a value from before the call."""

import dis
from types import CodeType

from ostinato.record.bytecode import opcodes
from ostinato.record.bytecode.instructions import JUMPS, handlers_in, instructions_in

_STORE_OF = {"LOAD_GLOBAL": "STORE_GLOBAL", "LOAD_DEREF": "STORE_DEREF"}

_Stored = frozenset[tuple[str, str]]


def loads_after_stores(code: CodeType) -> frozenset[int]:
    """Return the offsets of the loads that every path reaches through a store to the same name.

    What such a load gives has been stored during the call, and so has escaped.
    """
    present = code.co_code[::2]
    if not any(dis.opmap[a] in present and dis.opmap[b] in present for a, b in _STORE_OF.items()):
        return frozenset()
    steps = instructions_in(code)
    index = {step.offset: at for at, step in enumerate(steps)}
    handlers = handlers_in(code)
    before: dict[int, _Stored] = {}
    pending: list[tuple[int, _Stored]] = [(0, frozenset())]
    while pending:
        at, stored = pending.pop()
        if at == len(steps) or (at in before and before[at] <= stored):
            continue
        stored = before[at] = before.get(at, stored) & stored
        step = steps[at]
        pending += [(index[h.target], stored) for h in handlers if h.start <= step.offset < h.end]
        if step.opname in _STORE_OF.values():
            stored |= {(step.opname, step.argval)}
        elif step.opname == "DELETE_GLOBAL":  # The name then stands for a built-in.
            stored -= {("STORE_GLOBAL", step.argval)}
        if step.opcode in JUMPS:
            pending.append((index[step.argval], stored))
        if step.opname not in opcodes.ENDS_A_BLOCK:
            pending.append((at + 1, stored))
    loads = ((steps[at], stored) for at, stored in before.items() if steps[at].opname in _STORE_OF)
    return frozenset(s.offset for s, stored in loads if (_STORE_OF[s.opname], s.argval) in stored)

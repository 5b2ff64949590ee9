"""Guards the thread's decimal context, which arithmetic on a `Decimal` reads and marks unseen."""

import decimal

from ostinato.record.state.guards import Guards
from ostinato.record.state.walk import Walk


def guard_decimal_context(guards: Guards, walk: Walk) -> None:
    """Guard the context as the call has left it, so a replay finds the call's flags already set."""
    if id(decimal.Decimal) in walk.by_id or walk.instances_of(decimal.Decimal):
        guards.require("decimal.getcontext()", _context, _context())


def _context() -> str:
    return repr(decimal.getcontext())

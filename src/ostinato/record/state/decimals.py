"""Guards the thread's decimal context, which arithmetic on a `Decimal` reads and marks unseen."""

import decimal

from ostinato.record.state.guards import Guards
from ostinato.record.state.walk import Walk


def guard_decimal_context(guards: Guards, walk: Walk) -> None:
    """Guard the context as the call has left it, so a replay finds the call's flags already set."""
    things = (tracked.thing for tracked in walk.all)
    if any(thing is decimal.Decimal or type(thing) is decimal.Decimal for thing in things):
        guards.require("decimal.getcontext()", _context, _context())


def _context() -> str:
    return repr(decimal.getcontext())

"""Guards, effects and the choice of a recording, in native code."""

from ostinato.runtime.guards.dispatcher import Dispatcher
from ostinato.runtime.guards.guarded_call import EXITED, MISS, GuardedCall

__all__ = ["EXITED", "MISS", "Dispatcher", "GuardedCall"]

"""Guards, effects and the choice of a recording, in native code."""

from ostinato.replay.native.dispatcher import Dispatcher
from ostinato.replay.native.entry import EXITED, MISS, NativeEntry

__all__ = ["EXITED", "MISS", "Dispatcher", "NativeEntry"]

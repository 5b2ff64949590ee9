"""Programs for graphs with symbolic sizes. Only a program whose sizes change imports this."""

from ostinato.replay.general.program import GeneralProgram

__all__ = ["GeneralProgram"]

"""Generates code for an instruction set other than the host's best."""

import contextlib
from collections.abc import Iterator

import pytest

from ostinato.cpu import target


@contextlib.contextmanager
def using_isa(isa: str) -> Iterator[target.Target]:
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OSTINATO_ISA", isa)
        yield target.current()

"""Takes ostinato's frames out of the tracebacks of gated code."""

import itertools
import os
from types import TracebackType

from ostinato._torch.recording import is_plumbing
from ostinato.record.sources import Owner, owner_of

_FOLDER = os.path.dirname(__file__) + os.sep


def drop_recorder_frames(error: BaseException) -> None:
    """Leave what Python would show, below the entry of the frame that has caught `error`."""
    entries = []
    entry = error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    kept, below = entries[:1], None
    runs = [list(run) for _, run in itertools.groupby(entries[1:], _may_be_the_recorders)]
    for run, after in itertools.zip_longest(runs, runs[1:]):
        if not any(map(_is_ours, run)):
            kept += run
        elif after and after[0].tb_frame.f_code is kept[-1].tb_frame.f_code:
            kept.pop()  # A function of torch's has called itself again, through a mode.
    for each in reversed(kept):
        each.tb_next, below = below, each


def end_at_gate(entry: TracebackType | None) -> None:
    """Cut off the frames below a gate, which were replaying or compiling when Ctrl-C came."""
    while entry and entry.tb_next:
        if entry.tb_next.tb_frame.f_code.co_filename.startswith(_FOLDER):
            entry.tb_next = None
        entry = entry.tb_next


def _is_ours(entry: TracebackType) -> bool:
    return owner_of(entry.tb_frame.f_code.co_filename) is Owner.OSTINATO


def _may_be_the_recorders(entry: TracebackType) -> bool:
    return _is_ours(entry) or is_plumbing(entry.tb_frame.f_code.co_filename)

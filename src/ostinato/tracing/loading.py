"""`load`. The first one imports the compiler while another thread reads the file."""

import os
import sys
from collections.abc import MutableMapping
from typing import TYPE_CHECKING, Any

import torch

from ostinato.export.container import blaming, unsealed
from ostinato.export.files import Target
from ostinato.export.streams import begin
from ostinato.record.heap import preload

if TYPE_CHECKING:
    from ostinato.tracing.module import TracedModule

_COMPILER = "ostinato.tracing.module"


def load(
    f: Target,
    map_location: str | torch.device | None = None,
    _extra_files: MutableMapping[str, Any] | None = None,
) -> "TracedModule":
    """Read a trace from a path or a binary file, with all its tensors on `map_location` if given.

    Nothing in the file is unpickled or executed. Raises `ArchiveError` if it is not sound.
    """
    if not isinstance(map_location, str | torch.device | None):
        raise TypeError(f"map_location is a device, not {type(map_location).__name__}")
    device = None if map_location is None else torch.empty(0, device=map_location).device
    # The caller's own stream may be tied to the caller's thread.
    overlaps = isinstance(f, str | os.PathLike) and _COMPILER not in sys.modules
    # On two cores, a third thread would only hold the import up.
    has_spare_core = (os.cpu_count() or 1) > 1 + overlaps
    reading = begin(lambda: unsealed(f, has_spare_core), on_a_thread=overlaps)
    preload(_COMPILER)
    from ostinato.export.archive import read_archive
    from ostinato.tracing.module import TracedModule

    members = reading()
    with blaming(f):
        contents, extra = read_archive(members, device)
    if _extra_files is not None:
        _extra_files.update({name: extra[name] for name in _extra_files if name in extra})
    return TracedModule(contents, trusted=False)

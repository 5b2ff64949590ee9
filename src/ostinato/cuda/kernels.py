"""Loads generated Triton source, and launches it."""

import functools
import hashlib
import linecache
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ostinato.cuda.tiles import TritonSource
from ostinato.diagnostics import Unsupported

#: Eager keeps denormal numbers, which Triton's build of libdevice would flush to zero.
OPTIONS = {"enable_reflect_ftz": False}


@functools.cache
def load(text: str) -> dict[str, Any]:
    """Run a generated module and return its namespace. Triton compiles at the first launch."""
    name = f"ostinato_triton_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    file = f"<{name}>"
    # Triton reads a function's source back, and so do tracebacks.
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    namespace: dict[str, Any] = {"__name__": name}
    try:
        exec(compile(text, file, "exec"), namespace)
    except ImportError as error:
        raise Unsupported("CUDA kernels need Triton", advice="Install triton.") from error
    return namespace


def launch(source: TritonSource, operands: Sequence[Tensor]) -> None:
    """Launch a kernel on the current stream, with the address of each operand's first element."""
    load(source.text)["kernel"][(source.programs,)](*operands, **OPTIONS)

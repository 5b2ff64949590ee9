"""NumPy, if it is installed. Torch does without it, and so do recording and replay."""

from typing import Any

numpy: Any
try:
    import numpy
except ImportError:
    numpy = None


def numpy_types(*names: str) -> tuple[type, ...]:
    """These classes of NumPy's, for `isinstance`; none without it, when nothing can be one."""
    return tuple(getattr(numpy, name) for name in names) if numpy else ()


def error_state() -> tuple[str, ...]:
    """What NumPy does on a division by zero, an overflow and their kin."""
    return tuple(numpy.geterr().values())


ARRAYS = numpy_types("ndarray")

"""The package's environment variables, and where its own files lie."""

import os
from pathlib import Path

import platformdirs

#: The folder that holds the package's source.
PACKAGE_ROOT = Path(__file__).parent

#: Makes the compiler verify each pass, and raise its own faults where it would fall back.
#: The test suite sets it.
self_checks = False

_OFF = ("", "0", "false", "no", "off")


def is_disabled() -> bool:
    """Whether `OSTINATO_DISABLE` asks for every call to run eagerly."""
    return _flag("OSTINATO_DISABLE")


def verifies_replays() -> bool:
    """Whether `OSTINATO_VERIFY` asks for every replay to be compared with the interpreter."""
    return _flag("OSTINATO_VERIFY")


def checks_itself() -> bool:
    """Whether the compiler should verify each pass and raise its own faults."""
    return self_checks or verifies_replays()


def starts_unoptimised() -> bool:
    """Whether small programs may run unoptimised code while other threads optimise it."""
    return not _flag("OSTINATO_OPTIMISE_FIRST")


def isa() -> str | None:
    """The instruction set that `OSTINATO_ISA` names, if any."""
    return os.environ.get("OSTINATO_ISA") or None


def cache_folder() -> Path | None:
    """Where machine code and plans are kept between processes, or None if they are not."""
    chosen = os.environ.get("OSTINATO_CACHE_DIR")
    if chosen is not None:
        return Path(chosen) if chosen else None
    default = platformdirs.user_cache_path("ostinato", appauthor=False)
    return default if default.is_absolute() else None  # A user may have no home folder.


def variables() -> dict[str, str]:
    """The package's environment variables that are set."""
    return {name: value for name, value in os.environ.items() if name.startswith("OSTINATO_")}


def _flag(name: str) -> bool:
    return os.environ.get(name, "").strip().lower() not in _OFF

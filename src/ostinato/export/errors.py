"""The errors and the warning that tracing, saving and loading raise."""


class TracerWarning(UserWarning):
    """Something that might change between calls has been frozen into a trace."""


class TraceError(RuntimeError):
    """A program cannot be traced, or a trace cannot be saved or exported."""


class TraceInputError(TraceError, ValueError):
    """A trace is not valid for these inputs. The message names the assumption that they break."""


class ArchiveError(TraceError, ValueError):
    """A file is not an archive that this release can load."""

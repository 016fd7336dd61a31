"""The errors that shmloader raises itself. A user's own exception arrives as its own type."""


class LoaderError(Exception):
    """The base of every error below."""


class ConfigError(LoaderError, ValueError):
    """An option, a source or a saved state cannot work as given."""


class SampleError(LoaderError):
    """A sample cannot be sent, or cannot be batched with its neighbours."""


class ChunkError(LoaderError):
    """A data file is missing, damaged or not what it claims to be."""


class WorkerError(LoaderError):
    """A process died, and its work could not be done again."""


class LoaderTimeout(LoaderError, TimeoutError):
    """The caller waited too long for a batch, or the loader waited too long for the caller."""

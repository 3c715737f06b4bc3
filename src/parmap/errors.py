"""The errors that parmap raises itself. Each is also the built-in that a caller would catch."""


class ParmapError(Exception):
    """The base of all of parmap's own errors."""


class SerializationError(ParmapError, ValueError):
    """A function, something that it captured, or something that it gave back cannot travel between processes."""


class WorkerDiedError(ParmapError, RuntimeError):
    """A worker process ended while it had work."""


class TaskTimeoutError(ParmapError, TimeoutError):
    """One call of the function took longer than `timeout`."""


class SchemaError(ParmapError, ValueError, TypeError):
    """Values do not fit a column, or columns do not fit each other."""


class DataFileError(ParmapError, ValueError):
    """A data file cannot be read, is ambiguous, or changed while it was in use."""

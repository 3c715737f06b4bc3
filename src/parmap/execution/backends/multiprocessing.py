"""The standard library's processes. Its `Pool` is not used, since that hangs when a worker dies."""

from parmap.execution.backends.local import LocalExecutor


class MultiprocessingExecutor(LocalExecutor):
    _library = "multiprocessing"

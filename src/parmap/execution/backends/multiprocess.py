"""multiprocess, the fork of the standard library's package that pickles with dill."""

from parmap.execution.backends.multiprocessing import MultiprocessingExecutor


class MultiprocessExecutor(MultiprocessingExecutor, prefers_dill=True):
    _library = "multiprocess"

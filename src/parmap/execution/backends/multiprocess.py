"""multiprocess, the fork of the standard library's package that pickles with dill."""

from parmap.execution.backends.multiprocessing import MultiprocessingExecutor


class MultiprocessExecutor(MultiprocessingExecutor):
    _library = "multiprocess"
    _parmap_prefers_dill = True

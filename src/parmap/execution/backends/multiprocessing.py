"""The standard library's processes. Its `Pool` is not used, since that hangs when a worker dies."""

from importlib import import_module

from parmap.execution.backends import launching
from parmap.execution.backends.local import LocalExecutor, ProcessSlot, WorkerArguments, serve


class MultiprocessingExecutor(LocalExecutor):
    start_methods = ("fork", "forkserver", "spawn")

    def _launch(self, slot: ProcessSlot, arguments: WorkerArguments, method: str) -> None:
        name = f"parmap-{arguments.bootstrap.rank}"
        process = import_module(self._library).Process(target=serve, args=(arguments,), name=name)
        launching.start(process, self._library, method)
        slot.process = process

"""loky's processes: a fresh interpreter each, with nothing inherited.

Its executor is not used. That makes the interpreter wait at exit for a worker that is still there, and refuses new
workers to a thread that outlives the main one.
"""

from parmap.execution.backends import launching
from parmap.execution.backends.local import LocalExecutor, ProcessSlot, WorkerArguments, serve


class LokyExecutor(LocalExecutor):
    start_methods = ("spawn",)

    def _method(self, start_method: str | None) -> str:
        return "loky"

    def _launch(self, slot: ProcessSlot, arguments: WorkerArguments, method: str) -> None:
        from loky.backend import get_context

        process = get_context("loky").Process(
            target=serve, args=(arguments,), name=f"parmap-{arguments.bootstrap.rank}"
        )
        launching.start(process, self._library, method)
        slot.process = process

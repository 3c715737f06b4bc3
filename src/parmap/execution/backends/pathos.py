"""A pathos pool of one process for each worker.

The worker runs as the pool's initializer, and so never holds the lock of the pool's task queue. A kill at that
moment would hang `terminate()`.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from parmap.execution.backends.local import LocalExecutor, ProcessSlot, WorkerArguments, serve
from parmap.execution.interface.executor import require
from parmap.system import files, launching


@dataclass
class _ProcessProxy:
    """What the pool holds in place of its process, which to the pool never ends.

    Replacing a worker is the scheduler's business, and so is reading its exit code. A fork server sends that code only
    once, and a second reader, such as the pool's thread, would turn it into 255.
    """

    start: Callable[[], None]
    name: str = "Process"
    exitcode: None = None

    def join(self) -> None: ...


class _Context:
    """multiprocess's context, but its one process starts through `launching` and belongs to the slot."""

    def __init__(self, slot: ProcessSlot, start: Callable[[Any], None], method: str) -> None:
        import multiprocess

        self._slot = slot
        self._start = start
        self._real = multiprocess.get_context(method)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def Process(self, **keywords: Any) -> _ProcessProxy:
        import multiprocess

        process = multiprocess.Process(**keywords)

        def start() -> None:
            self._start(process)
            self._slot.process = process

        return _ProcessProxy(start)


class PathosExecutor(LocalExecutor, prefers_dill=True):
    _library = "multiprocess"

    def __init__(self) -> None:
        require("pathos")
        if not files.has_shared_memory():
            raise OSError("A pool of pathos needs semaphores, and /dev/shm is not writable. Use another backend.")

    def _launch(self, slot: ProcessSlot, arguments: WorkerArguments, method: str, fork: launching.Fork | None) -> None:
        from pathos.pools import ProcessPool

        # pathos shares a pool among all who use the same id.
        name = f"parmap-{os.urandom(8).hex()}"
        context = _Context(slot, lambda process: launching.start(process, self._library, method, fork), method)
        slot.pool = ProcessPool(1, id=name, context=context, initializer=serve, initargs=(arguments,))

    def _release(self, slot: ProcessSlot) -> None:
        if slot.pool is not None:
            slot.pool.terminate()
            slot.pool.clear()
            slot.pool = None
        super()._release(slot)

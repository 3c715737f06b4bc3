"""A pathos pool of one process for each worker.

The worker runs as the pool's initializer, and so never holds the lock of the pool's task queue. A kill at that
moment would hang `terminate()`.
"""

import os
from typing import Any

from parmap.execution.backends import launching
from parmap.execution.backends.local import LocalExecutor, Passage, Slot, serve
from parmap.execution.executor import require


class _NoProcess:
    """What the pool gets when it replaces a dead worker. Replacing workers is the scheduler's business."""

    name = "Process"
    exitcode = None

    def start(self) -> None: ...

    def join(self) -> None: ...


class _Context:
    """multiprocess's context, but its one process starts through `launching`."""

    def __init__(self, slot: Slot, method: str) -> None:
        import multiprocess

        self._slot: Slot | None = slot
        self._method = method
        self._real = multiprocess.get_context(method)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def Process(self, **keywords: Any) -> Any:
        import multiprocess

        slot, self._slot = self._slot, None
        if slot is None:
            return _NoProcess()
        process = multiprocess.Process(**keywords)

        def start() -> None:
            del process.start
            launching.start(process, "multiprocess", self._method)
            slot.process = process

        process.start = start
        return process


class PathosExecutor(LocalExecutor):
    start_methods = ("fork", "forkserver", "spawn")
    _library = "multiprocess"
    _parmap_prefers_dill = True

    def __init__(self) -> None:
        require("pathos")

    def _launch(self, slot: Slot, passage: Passage, method: str) -> None:
        from pathos.pools import ProcessPool

        # pathos shares a pool among all who use the same id.
        name = f"parmap-{os.urandom(8).hex()}"
        slot.pool = ProcessPool(1, id=name, context=_Context(slot, method), initializer=serve, initargs=(passage,))

    def _release(self, slot: Slot) -> None:
        if slot.pool is not None:
            slot.pool.terminate()
            slot.pool.clear()
            slot.pool = None
        super()._release(slot)

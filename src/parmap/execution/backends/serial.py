"""The caller's own process. Nothing is serialized: the bootstrap is the job, and messages are objects."""

import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from parmap.execution.interface.executor import Executor
from parmap.execution.interface.job import Job, Task, Worker, close_runner


class _Slot:
    def __init__(self, job: Job, remembered: dict[str, dict[str, Any]] | None) -> None:
        self.run = job.open(Worker(ask=job.answer, remembered=remembered))
        self.tasks: deque[Any] = deque()


class SerialExecutor(Executor):
    _parmap_in_process = True
    _setups: dict[str, dict[str, Any]] | None = None

    def start(self, bootstrap: Any, start_method: str | None) -> _Slot:
        job, warm = bootstrap
        if warm and self._setups is None:
            self._setups = {}
        return _Slot(job, self._setups)

    def send(self, slot: _Slot, message: Any) -> None:
        slot.tasks.append(message)

    def wait(self, slots: Sequence[_Slot], timeout: float) -> Iterable[tuple[_Slot, Any]]:
        news = []
        for slot in slots:
            if slot.tasks:
                _, *fields = slot.tasks.popleft()
                began = time.perf_counter()
                reached, result = slot.run(Task(*fields))
                news.append((slot, (reached, result, time.perf_counter() - began)))
        return news

    def kill(self, slot: _Slot) -> None:
        close_runner(vars(slot).pop("run"))

    def close(self) -> None:
        self._setups = None

    def __getstate__(self) -> dict[str, Any]:
        return {}

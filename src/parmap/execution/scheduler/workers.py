"""Workers as their parent knows them: the messages that they owe replies to, their end, and their wait between maps."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from parmap.execution.interface.executor import Executor, trait
from parmap.execution.protocol import messages
from parmap.execution.protocol.status_file import Position, StatusFile
from parmap.execution.scheduler.task_queue import Future
from parmap.execution.worker import logs

T = TypeVar("T")

CLOSE_SECONDS = 10.0
"""How long a worker gets to close its job, and what `setup` opened."""


@dataclass(eq=False)
class WorkerHandle:
    rank: int
    slot: Any
    status_file: StatusFile | None
    start_method: str | None
    reused: bool = False
    ready: bool = False
    shares_disk: bool = True
    job_version: int = 0
    """Which serialization of the job it was sent."""
    pending: int = 0
    """Replies that it has yet to give; -1 once it is dead."""
    assigned: deque[Future] = field(default_factory=deque)
    quiet_since: float = 0.0
    checked_at: float = 0.0
    last_position: tuple[Position | None, float] | None = None
    """Its position at the last check, and since when it has been there."""
    logged_early: set[bytes] = field(default_factory=set)
    """The log records that were read from its status file, and that its next reply will bring again."""

    def log(self, records: Iterable[bytes] | None, *, early: bool = False) -> None:
        """Pass on those of its log records that are new."""
        records = list(records or ())
        new = [record for record in records if record not in self.logged_early]
        (self.logged_early.update if early else self.logged_early.difference_update)(records)
        logs.replay(new)


class WorkerGroup:
    """Some workers of one executor, by slot."""

    def __init__(self, executor: Executor, workers: Iterable[WorkerHandle] = ()) -> None:
        self.executor = executor
        self.workers = {worker.slot: worker for worker in workers}

    def wait(self, timeout: float) -> Iterator[tuple[WorkerHandle, Any]]:
        """Return each worker that has news, with its reply or with its exit code (an int or None)."""
        for slot, news in self.executor.wait(list(self.workers), timeout):
            if (worker := self.workers.get(slot)) is None:
                continue
            worker.quiet_since, worker.last_position = time.monotonic(), None
            if news is None or isinstance(news, int):
                worker.pending = -1
            else:
                worker.pending -= 1
                if news[:1] == messages.LOGGED:
                    records, news = messages.decode(news)
                    worker.log(records)
            yield worker, news

    def read_status(self, worker: WorkerHandle, read: Callable[[StatusFile], T]) -> T | None:
        """Call a method of a worker's status file, on the worker's machine."""
        if worker.status_file is None:
            return None
        return self.executor.beside(worker.slot, partial(read, worker.status_file))

    def remove(self, worker: WorkerHandle) -> None:
        """Kill a worker, dead or alive."""
        del self.workers[worker.slot]
        try:
            self.executor.kill(worker.slot)
        finally:
            worker.log(self.read_status(worker, StatusFile.remove))

    def stop(self) -> None:
        """End the workers. Those that are idle first get to close what they hold."""
        try:
            self._remove_all(lambda worker: worker.pending != 0)
            self._ask_all(messages.STOP)
            if self.workers and not trait(self.executor, "is_local"):
                for worker in self.workers.values():
                    worker.status_file = None  # The worker has removed it.
        finally:
            self._remove_all()

    def _post(self, worker: WorkerHandle, message: Any) -> None:
        if not worker.pending:
            worker.quiet_since, worker.last_position = time.monotonic(), None
        worker.pending += 1
        self.executor.send(worker.slot, message)

    def _ask_all(self, message: bytes) -> None:
        for worker in self.workers.values():
            self._post(worker, message)
        self._drain(CLOSE_SECONDS)

    def _drain(self, seconds: float) -> None:
        """Wait for all replies and drop them. Kill the workers that take longer."""
        deadline = time.monotonic() + seconds
        while any(worker.pending for worker in self.workers.values()) and (left := deadline - time.monotonic()) > 0:
            for worker, _ in self.wait(min(left, 0.25)):
                if worker.pending < 0:
                    self.remove(worker)
        self._remove_all(lambda worker: worker.pending != 0)

    def _remove_all(self, which: Callable[[WorkerHandle], bool] = lambda worker: True) -> None:
        with contextlib.ExitStack() as each:
            for worker in filter(which, list(self.workers.values())):
                each.callback(self.remove, worker)


class WarmWorkers:
    """The workers that wait for the next map of an executor that the user holds. Several threads may take from it."""

    def __init__(self) -> None:
        self._idle: list[WorkerHandle] = []
        self.setups: dict[str, dict[str, Any]] = {}
        """What each `setup` returned, for a backend that runs in this process."""

    def __bool__(self) -> bool:
        return bool(self._idle)

    def put(self, worker: WorkerHandle) -> None:
        self._idle.append(WorkerHandle(worker.rank, worker.slot, worker.status_file, worker.start_method, reused=True))

    def take(self, fits: Callable[[WorkerHandle], bool] = lambda worker: True) -> WorkerHandle | None:
        for worker in filter(fits, self._idle[::-1]):
            with contextlib.suppress(ValueError):  # Another thread took it.
                self._idle.remove(worker)
                return worker
        return None

    def close(self, executor: Executor) -> None:
        self.setups = {}
        # A backend may have shut its connections before it called `super().close()`. The workers are killed either way.
        group = WorkerGroup(executor, iter(self.take, None))
        with contextlib.suppress(Exception):
            group.stop()

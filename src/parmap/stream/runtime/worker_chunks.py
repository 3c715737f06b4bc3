"""The consumer's side of a block that a worker reads. `job.py` has the worker's."""

from collections import deque
from collections.abc import Callable
from typing import Any

from parmap.execution.scheduler.queueing import Queue
from parmap.stream.core.cursor import MOST_ROWS
from parmap.stream.runtime.job import Read, Stretch
from parmap.stream.sources.source import Chunks, LocalChunks, Reader


class WorkerChunks(Chunks):
    """A block that is open in one worker, which reads one stretch ahead.

    `abandoned` lists the blocks that this worker still has open and should close. The next request takes it along.
    """

    def __init__(
        self,
        workers: Queue,
        wait_for: Callable[[int], None],
        rank: int,
        abandoned: list[int],
        reader: Reader,
        request: Read,
    ) -> None:
        self._workers, self._wait_for, self._rank, self._abandoned = workers, wait_for, rank, abandoned
        self._reader, self._request = reader, request
        self._chunks: deque[Any] = deque()
        self._local: LocalChunks | None = None
        self._error: BaseException | None = None
        self._ticket: int | None = self._ask()

    def _ask(self) -> int:
        abandoned = tuple(self._abandoned)
        self._abandoned.clear()
        return self._workers.submit(self._request._replace(abandoned=abandoned), self._rank)

    def next(self, want: int) -> Any:
        while not self._chunks and self._ticket is not None:
            self._wait_for(self._ticket)
            ticket, self._ticket, request = self._ticket, None, self._request
            stretch: Stretch | None = self._workers.result(ticket)
            if stretch is None:
                self._local = LocalChunks(self._reader, request.block, request.start, request.epoch)
                break
            self._chunks.extend(stretch.chunks)
            self._error = stretch.failure.rebuild() if stretch.failure else None
            if not stretch.is_last:
                start = request.start + sum(map(len, stretch.chunks))
                self._request = request._replace(start=start, want=min(2 * request.want, MOST_ROWS))
                self._ticket = self._ask()
        if self._chunks:
            return self._chunks.popleft()
        if self._error is not None:
            raise self._error
        return self._local and self._local.next(want)

    def close(self) -> None:
        if self._ticket is not None:
            self._workers.cancel(self._ticket)
            self._abandoned.append(self._request.handle)
            self._ticket = None
        if self._local is not None:
            self._local.close()

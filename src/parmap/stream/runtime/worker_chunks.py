"""The consumer's side of a block that a worker reads. `job.py` has the worker's."""

from collections import deque
from typing import Any

from parmap.execution import Future, Scheduler, Task
from parmap.stream.core.cursor import MOST_ROWS, Pause
from parmap.stream.runtime.job import ReadRequest, ReadResult
from parmap.stream.sources.source import Chunks, LocalChunks, Reader


class WorkerChunks(Chunks):
    """A block that is open in one worker, which reads one request ahead.

    `abandoned` lists the blocks that this worker still has open and should close. The next request takes it along.
    """

    def __init__(
        self, scheduler: Scheduler, rank: int, abandoned: list[int], reader: Reader, request: ReadRequest
    ) -> None:
        self._scheduler, self._rank, self._abandoned = scheduler, rank, abandoned
        self._reader, self._request = reader, request
        self._chunks: deque[Any] = deque()
        self._local: LocalChunks | None = None
        self._error: BaseException | None = None
        self._future: Future | None = self._ask()

    def _ask(self) -> Future:
        abandoned = tuple(self._abandoned)
        self._abandoned.clear()
        return self._scheduler.submit(Task(0, 1, [self._request._replace(abandoned=abandoned)]), self._rank)

    async def pull(self, want: int) -> Any:
        while not self._chunks and self._future is not None:
            while not self._future.done():
                await Pause.FOR_WORKERS
            future, self._future, request = self._future, None, self._request
            result: ReadResult | None = future.result().outputs
            if result is None:
                self._local = LocalChunks(self._reader, request.block, request.start, request.epoch)
                break
            self._chunks.extend(result.chunks)
            self._error = result.failure.rebuild() if result.failure else None
            if not result.is_last:
                start = request.start + sum(map(len, result.chunks))
                self._request = request._replace(start=start, want=min(2 * request.want, MOST_ROWS))
                self._future = self._ask()
        if self._chunks:
            return self._chunks.popleft()
        if self._error is not None:
            raise self._error
        return self._local and self._local.next(want)

    def close(self) -> None:
        if self._future is not None:
            self._scheduler.cancel(self._future)
            self._abandoned.append(self._request.handle)
            self._future = None
        if self._local is not None:
            self._local.close()

"""Calls of an `async` function: many at once, each blamed for its own crash, stall or exception."""

import asyncio
import math
import traceback
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count
from time import perf_counter
from typing import Any, TypeVar

from parmap.errors import TaskTimeoutError
from parmap.execution.interface.job import Worker
from parmap.execution.worker.pacing import Pacing

T = TypeVar("T")
_TIDY_SECONDS = 5.0


class EventLoop:
    """One loop for a whole job, since a client that the function keeps is tied to the loop that first used it."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        task = self._loop.create_task(coroutine)
        try:
            return self._finish(task)
        except KeyboardInterrupt:
            task.cancel()
            self._finish(asyncio.gather(task, return_exceptions=True))
            raise

    def close(self) -> None:
        try:
            self._finish(self._loop.create_task(_tidy_up()))
        finally:
            self._loop.close()

    def _finish(self, future: "asyncio.Future[T]") -> T:
        if not _loop_is_running():
            return self._loop.run_until_complete(future)
        # A notebook's own loop holds this thread, and a thread can run only one.
        with ThreadPoolExecutor(1, "parmap-async") as thread:
            try:
                return thread.submit(self._loop.run_until_complete, future).result()
            except KeyboardInterrupt:
                self._loop.call_soon_threadsafe(future.cancel)
                raise


async def _tidy_up() -> None:
    """Let the tasks and async generators that the function left behind run their `finally` blocks."""
    if left := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in left:
            task.cancel()
        await asyncio.wait(left, timeout=_TIDY_SECONDS)
    await asyncio.get_running_loop().shutdown_asyncgens()


def _is_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def _loop_is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


@types.coroutine
def _marked(coroutine: Coroutine[Any, Any, T], mark: Any, value: int) -> Generator[Any, Any, T]:
    """Await a coroutine, and set the worker's mark each time that it resumes."""
    steps = coroutine.__await__()
    resume: Callable[[Any], Any] = steps.send
    sent: Any = None
    while True:
        mark[0] = value
        try:
            waiting_for = resume(sent)
        except StopIteration as stop:
            result: T = stop.value
            return result
        try:
            resume, sent = steps.send, (yield waiting_for)
        except BaseException as error:
            resume, sent = steps.throw, error


@dataclass
class AsyncRun:
    """One run of calls, made by a fixed number of asyncio tasks. It can be paused with calls in flight."""

    function: Callable[..., Any]
    marks: Sequence[int]
    columns: list[Sequence[Any]]
    worker: Worker
    fail: Callable[[int, BaseException], bool]
    """Takes a call's offset and its error, and tells whether to go on."""
    describe: Callable[[int], str]
    timeout: float | None
    at_once: int
    deadline: float
    """No call but the first starts after it."""
    grace: float
    """The seconds that calls in flight get after `stop`."""
    pacing: Pacing | None
    renew: Callable[[int], None]
    ended: dict[int, Any] = field(default_factory=dict)
    """The output at each offset whose call has ended; None if it is skipped. Whoever takes them clears it."""
    error: BaseException | None = None
    _running: "dict[int, asyncio.Task[Any] | None]" = field(default_factory=dict)
    _tasks: "list[asyncio.Task[None]]" = field(default_factory=list)
    _all: "asyncio.Future[Any] | None" = None
    _turns: asyncio.Lock = field(default_factory=asyncio.Lock)
    _pause_at: float = math.inf

    async def advance(self, seconds: float | None) -> bool:
        """Go on until all calls have ended, or some have and `seconds` have passed. Return whether any are left."""
        if self._all is None:
            offsets = iter(range(len(self.marks)))
            self._tasks += [asyncio.create_task(self._call_each(offsets)) for _ in self.marks[: self.at_once]]
            self._all = asyncio.gather(*self._tasks, return_exceptions=True)
        try:
            while not (self._all.done() or self.ended):
                self._pause_at = math.inf if seconds is None else perf_counter() + seconds
                await asyncio.wait([self._all], timeout=seconds)
        except asyncio.CancelledError:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait([self._all])
            raise
        if self._all.done() and self.error is None:
            self.error = next((end for end in self._all.result() if end is not None), None)
        return not self._all.done()

    def stop(self, error: BaseException) -> None:
        """Start no more calls. Those in flight may have been paid for, so they get some time to finish."""
        if self.error is None:
            self.error, calling = error, set(self._running.values())
            for task in self._tasks:
                task.get_loop().call_later(self.grace, task.cancel) if self.grace and task in calling else task.cancel()

    async def _call_each(self, offsets: Iterator[int]) -> None:
        call = self._call if self.pacing is None else self._paced_call
        while True:
            # Calls that never wait would not let `advance` return.
            while (now := perf_counter()) > self._pause_at and self.ended:
                await asyncio.sleep(0)
            if self.error is not None or (offset := next(offsets, None)) is None or (offset and now > self.deadline):
                return
            try:
                self.ended[offset] = await call(offset)
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                if self.error is not None:
                    return
                # A call that awaits something cancelled fails like any other. Only a cancelled task ends with it.
                if isinstance(error, asyncio.CancelledError) and _is_cancelled():
                    raise
                if self.fail(offset, error):
                    self.ended[offset] = None
                else:
                    self.stop(error)

    async def _paced_call(self, offset: int) -> Any:
        assert self.pacing is not None
        for attempts in count(1):
            async with self._turns:
                while seconds := self.pacing.until_turn():
                    await self._sleep(seconds)
            self.pacing.repeats += attempts > 1
            self.worker.beat()
            try:
                return await self._call(offset)
            except Exception as error:
                if self.error is not None or (wait := self.pacing.until_retry(error, attempts)) is None:
                    raise
            await self._sleep(wait)
            self.renew(offset)

    async def _sleep(self, seconds: float) -> None:
        for second in range(math.ceil(seconds)):
            self.worker.beat()
            await asyncio.sleep(min(seconds - second, 1))

    async def _call(self, offset: int) -> Any:
        mark = self.worker.mark
        value = mark[0] = self.marks[offset]
        arguments = [column[offset] for column in self.columns]
        self._running[value] = asyncio.current_task() if self.grace else None
        try:
            call = _marked(self.function(*arguments), mark, value)
            return await (call if self.timeout is None else self._in_time(call, value))
        finally:
            del self._running[value]
            # While all calls wait, the mark must name one that has not ended.
            mark[0] = next(iter(self._running), -1)

    async def _in_time(self, call: Awaitable[Any], value: int) -> Any:
        try:
            async with asyncio.timeout(self.timeout) as limit:
                return await call
        except TimeoutError as error:
            if not limit.expired():
                raise
            stack = "".join(traceback.format_tb((error.__cause__ or error).__traceback__)[2:])
            raise TaskTimeoutError(
                f"The call at {self.describe(value)} took longer than timeout={self.timeout:g} s. It waited at:\n"
                f'{stack}Raise timeout, or pass on_error="skip" to drop the row.'
            ) from None

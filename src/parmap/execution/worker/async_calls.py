"""Calls of an `async` function: many at once, each blamed for its own crash, stall or exception."""

import asyncio
import gc
import traceback
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, TypeVar

from parmap.errors import TaskTimeoutError

T = TypeVar("T")
_UNFINISHED: Any = object()
_TIDY_SECONDS = 5.0
_YOUNG_OBJECTS = 100_000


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


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Spare the collector from searching a thousand waiting calls, again and again, for garbage that they lack."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, _YOUNG_OBJECTS), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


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
    """One run of calls. `fail(offset, error)` tells whether to go on after a failure."""

    function: Callable[..., Any]
    marks: Sequence[int]
    columns: list[Sequence[Any]]
    mark: Any
    fail: Callable[[int, BaseException], bool]
    describe: Callable[[int], str]
    timeout: float | None
    _running: dict[int, None] = field(default_factory=dict)
    _error: BaseException | None = None

    async def gather(self, finished: list[Any], at_once: int) -> None:
        """Add the outputs to `finished`; after an error, those before the first call that did not end."""
        outputs: list[Any] = [_UNFINISHED] * len(self.marks)
        offsets = iter(range(len(outputs)))
        tasks: list[asyncio.Task[None]] = []
        tasks += [asyncio.create_task(self._call_each(offsets, outputs, tasks)) for _ in outputs[:at_once]]
        ends = await asyncio.gather(*tasks, return_exceptions=True)
        finished += takewhile(lambda output: output is not _UNFINISHED, outputs)
        error = self._error if self._error is not None else next((end for end in ends if end is not None), None)
        if error is not None:
            raise error

    async def _call_each(self, offsets: Iterator[int], outputs: list[Any], tasks: "list[asyncio.Task[None]]") -> None:
        for offset in offsets:
            try:
                outputs[offset] = await self._call(offset)
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                if self._error is not None:
                    return
                # A call that awaits something cancelled fails like any other. Only a cancelled task ends with it.
                if isinstance(error, asyncio.CancelledError) and _is_cancelled():
                    raise
                if self.fail(offset, error):
                    outputs[offset] = None
                else:
                    self._error = error
                    for task in tasks:
                        task.cancel()
            if self._error is not None:
                return

    async def _call(self, offset: int) -> Any:
        value = self.mark[0] = self.marks[offset]
        arguments = [column[offset] for column in self.columns]
        self._running[value] = None
        try:
            call = _marked(self.function(*arguments), self.mark, value)
            return await (call if self.timeout is None else self._in_time(call, value))
        finally:
            del self._running[value]
            # While all calls wait, the mark must name one that has not ended.
            self.mark[0] = next(iter(self._running), -1)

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

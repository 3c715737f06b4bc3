"""The user's own pool. Each message is one of its tasks, and a slot has one task in the pool at a time.

No pool has a public way to tell its size or its processes, so a few private attributes are read, all in this file.
"""

import concurrent.futures as futures
import contextlib
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from parmap.errors import WorkerDiedError
from parmap.execution.guards import usable_cpus
from parmap.execution.interface.executor import Executor
from parmap.system import files
from parmap.system.processes import fate_of

_LIBRARIES = ("multiprocessing", "multiprocess")
# A process that has done its last task ends at once, and its result may still be on the way.
_LAST_RESULT_SECONDS = 3.0
_LOOK_SECONDS = 0.2
_NO_WORKERS_SECONDS = 60.0
_ADVICE = 'Make a new pool. A backend of parmap\'s own, such as "loky", replaces a worker that dies and names the row.'


@dataclass(eq=False)
class PoolSlot:
    bootstrap: Callable[[], Callable[[Any], Any]]
    messages: deque[Any] = field(default_factory=deque)
    future: "futures.Future[Any] | None" = None


class PoolExecutor(
    Executor,
    is_addressable=False,
    uses_threads=lambda self: self._has_threads,
    is_local=lambda self: self._is_local,
    capacity=lambda self: self._size(),
    notes=lambda self: [f"your own {self._name} does the work, and is left open"],
    why_waiting="The pool may be busy with other work, have no workers, or be stuck since one of them was killed.",
):
    """For a `concurrent.futures.Executor`."""

    def __init__(self, pool: Any) -> None:
        self._pool, self._name = pool, type(pool).__name__
        self._has_threads = isinstance(pool, futures.ThreadPoolExecutor)
        self._is_local = self._has_threads or any(cls.__name__ == "ProcessPoolExecutor" for cls in type(pool).__mro__)

    def start(self, bootstrap: Callable[[], Callable[[Any], Any]], start_method: str | None) -> PoolSlot:
        return PoolSlot(bootstrap)

    def send(self, slot: PoolSlot, message: Any) -> None:
        slot.messages.append(message)
        self._submit_next(slot)

    def wait(self, slots: Sequence[PoolSlot], timeout: float) -> Iterable[tuple[PoolSlot, Any]]:
        running = {slot.future: slot for slot in slots if slot.future is not None}
        futures.wait(running, timeout, futures.FIRST_COMPLETED)
        # `futures.wait` overlooks a future that was cancelled as its pool shut down.
        ended = {future: _failure_of(future) for future in running if future.done()}
        news = [(running[future], future.result()) for future, failure in ended.items() if failure is None]
        # The results that came before a failure are taken in first.
        if ended and not news:
            failure = next(iter(ended.values()))
            text = f"your {self._name} failed to run a task. {type(failure).__name__}: {failure}\n{_ADVICE}"
            raise WorkerDiedError(text) from failure
        for slot, _ in news:
            slot.future = None
            self._submit_next(slot)
        return news

    def kill(self, slot: PoolSlot) -> None:
        """The pool's workers are not ours to kill. A task that has begun runs to its end."""
        slot.messages.clear()
        if slot.future is not None:
            slot.future.cancel()

    def _submit_next(self, slot: PoolSlot) -> None:
        if slot.future is None and slot.messages:
            try:
                slot.future = self._submit(slot.bootstrap, slot.messages.popleft())
            except Exception as error:
                slot.future = futures.Future()
                slot.future.set_exception(error)

    def _submit(self, bootstrap: Any, message: Any) -> "futures.Future[Any]":
        # Dask takes two tasks with equal arguments for one.
        future: futures.Future[Any] = self._pool.submit(parmap_task, bootstrap, message, os.urandom(16))
        return future

    def _size(self) -> int:
        return getattr(self._pool, "_max_workers", None) or usable_cpus()


class DaskPoolExecutor(PoolExecutor):
    """For `client.get_executor()`, whose tasks would wait for ever on a cluster that has lost all its workers."""

    _seen_workers_at: float | None = None
    """Until there are any, the cluster may be waiting in a queue for its machines."""

    def wait(self, slots: Sequence[PoolSlot], timeout: float) -> Iterable[tuple[PoolSlot, Any]]:
        news, now = super().wait(slots, timeout), time.monotonic()
        is_quiet = self._seen_workers_at is not None and now > self._seen_workers_at + _NO_WORKERS_SECONDS / 10
        if news or (is_quiet and self._pool._client.nthreads()):
            self._seen_workers_at = now
        elif self._seen_workers_at is not None and now > self._seen_workers_at + _NO_WORKERS_SECONDS:
            raise WorkerDiedError(f"your Dask cluster has had no worker for {_NO_WORKERS_SECONDS:g} s.\n{_ADVICE}")
        return news

    def kill(self, slot: PoolSlot) -> None:
        """Its task is not cancelled: Dask logs an error if one that was cancelled ends at that moment."""

    def _size(self) -> int:
        return len(self._pool._client.nthreads()) or usable_cpus()


class AsyncPoolExecutor(PoolExecutor):
    """For a `Pool` of multiprocessing or multiprocess, which silently drops the task of a process that dies."""

    def __init__(self, pool: Any) -> None:
        self._pool, self._name, self._is_local = pool, type(pool).__name__, True
        self._has_threads = _is_of(pool, "ThreadPool")
        self._processes = set(pool._pool)
        self._tasks: dict[futures.Future[Any], _AsyncTask] = {}
        self._looked_at = time.monotonic()

    def wait(self, slots: Sequence[PoolSlot], timeout: float) -> Iterable[tuple[PoolSlot, Any]]:
        self._processes.update(self._pool._pool)
        if (now := time.monotonic()) > self._looked_at + _LOOK_SECONDS:
            self._looked_at = now
            waiting = [slot.future for slot in slots if slot.future is not None]
            if waiting and not any(future.done() for future in waiting) and (loss := self._loss(waiting, now)):
                raise WorkerDiedError(f"your {self._name} {loss}, so its tasks may never end.\n{_ADVICE}")
        return super().wait(slots, timeout)

    def kill(self, slot: PoolSlot) -> None:
        # The pool's `join` would wait for ever for a task that was lost.
        if slot.future is not None and (task := self._tasks.pop(slot.future, None)) is not None:
            with contextlib.suppress(KeyError):
                del self._pool._cache[task.job]
            task.end()

    def _submit(self, bootstrap: Any, message: Any) -> "futures.Future[Any]":
        future: futures.Future[Any] = futures.Future()
        # Only a pool that replaces its processes on purpose can lose one between two of our looks at it.
        task = _AsyncTask(has_file=self._pool._maxtasksperchild is not None)
        arguments = bootstrap, message, task.file
        try:
            result = self._pool.apply_async(_noted_task, arguments, {}, future.set_result, future.set_exception)
        except BaseException:
            task.end()
            raise
        task.job, self._tasks[future] = result._job, task
        future.add_done_callback(lambda done: self._tasks.pop(done, task).end())
        return future

    def _size(self) -> int:
        return int(self._pool._processes)

    def _loss(self, waiting: "list[futures.Future[Any]]", now: float) -> str | None:
        if self._pool._state == "TERMINATE":
            return "was terminated"
        for process in [] if self._has_threads else list(self._processes):
            # Not `exitcode`: a fork server tells the code only once, and the pool's own thread must be the one to ask.
            if (code := process._popen.returncode) is not None:
                self._processes.discard(process)
                if code or self._pool._maxtasksperchild is None:
                    return f"lost a process, which {fate_of(code)}"
        tasks = filter(None, map(self._tasks.get, waiting))
        return "lost a process in the middle of a task" if any(task.is_orphaned(now) for task in tasks) else None


class _AsyncTask:
    """A task of a `Pool`. The process that takes it writes its id to the file, if there is one."""

    job: int

    def __init__(self, *, has_file: bool) -> None:
        self.file = files.machine_temp_folder() / f"parmap-task-{os.urandom(12).hex()}" if has_file else None
        self._gone_since: float | None = None
        if self.file is not None:
            self.file.touch(0o600, exist_ok=False)

    def is_orphaned(self, now: float) -> bool:
        import psutil

        with contextlib.suppress(OSError, ValueError):
            if self.file is not None and not psutil.pid_exists(int(self.file.read_text())):
                self._gone_since = self._gone_since or now
        return self._gone_since is not None and now > self._gone_since + _LAST_RESULT_SECONDS

    def end(self) -> None:
        if self.file is not None:
            with contextlib.suppress(OSError):  # Windows refuses while the task's process writes to it.
                self.file.unlink()


def parmap_task(bootstrap: Callable[[], Callable[[Any], Any]], message: Any, unique: object) -> Any:
    """The pool's logs and dashboards show this name."""
    return bootstrap()(message)


def _noted_task(bootstrap: Callable[[], Callable[[Any], Any]], message: Any, file: Any) -> Any:
    if file is not None:
        with contextlib.suppress(FileNotFoundError), open(file, "r+") as note:
            note.write(str(os.getpid()))
    return bootstrap()(message)


def as_executor(backend: object) -> Executor:
    """Return the executor for a pool that was passed as `backend=`."""
    if isinstance(backend, futures.Executor):
        return (DaskPoolExecutor if type(backend).__module__ == "distributed.cfexecutor" else PoolExecutor)(backend)
    # A pool of pathos is a name for one of multiprocess.
    pool = backend._serve() if _is_of_pathos(backend) else backend  # type: ignore[attr-defined]
    if _is_of(pool, "Pool"):
        return AsyncPoolExecutor(pool)
    if isinstance(backend, type):
        raise TypeError(f"backend must be a name or an instance, not a class. Pass {backend.__name__}().")
    hint = " Pass client.get_executor()." if hasattr(backend, "get_executor") else ""
    raise TypeError(
        "backend must be a name, a parmap.Executor, a concurrent.futures.Executor, or a process or thread pool of "
        f"multiprocessing, multiprocess or pathos, not {type(backend).__name__}.{hint}"
    )


def _is_of_pathos(pool: object) -> bool:
    names = {(cls.__module__, cls.__name__) for cls in type(pool).__mro__}
    return not names.isdisjoint([("pathos.multiprocessing", "ProcessPool"), ("pathos.threading", "ThreadPool")])


def _is_of(pool: object, name: str) -> bool:
    """Tell whether it is of this class of either library, without importing one."""
    return any(isinstance(pool, getattr(sys.modules.get(f"{library}.pool"), name, ())) for library in _LIBRARIES)


def _failure_of(future: "futures.Future[Any]") -> BaseException | None:
    return futures.CancelledError("it was cancelled") if future.cancelled() else future.exception()

"""The worker's side of `protocol/messages.py`: one reply to each message, whatever the backend."""

import contextlib
import gc
import os
import pickle
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from types import FrameType
from typing import Any

from parmap.errors import SerializationError
from parmap.execution.guards import Repair, cuda
from parmap.execution.interface.job import NO_CALL, Job, Stopped, Task, Worker, close_runner
from parmap.execution.protocol.failures import Failure
from parmap.execution.protocol.messages import (
    ANSWER,
    DONE,
    FAILED,
    LOAD,
    LOGGED,
    QUESTION,
    READY,
    RELEASE,
    STOP,
    UNLOADABLE,
    decode,
    encode,
)
from parmap.execution.protocol.status_file import MARK, NO_TASK, TASK, StatusFile, StatusWriter
from parmap.execution.serialization import serializers
from parmap.execution.serialization.imports import Imports
from parmap.execution.worker.environment import Environment, apply_settings, read_settings
from parmap.execution.worker.logs import LogForwarding, LogSetup
from parmap.system import lifeline

_REUSED_BLOCK_BYTES = 1 << 24
_is_worker = False


def become_worker() -> None:
    global _is_worker
    _is_worker = True


def is_importing_in_worker() -> bool:
    """Tell whether this is a worker in the middle of an import.

    If a map at a module's top level started workers there, they could import that module in turn, without end.
    """
    return _is_worker and any(frame.f_code.co_name == "_find_and_load" for frame in _frames_of_this_job())


def _frames_of_this_job() -> Iterator[FrameType]:
    """A forked worker also has its parent's frames, below ours."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return takewhile(lambda frame: frame.f_code is not guarded.__code__, frames)


def load_message(job: bytes, paths: list[str], environment: Environment) -> bytes:
    """Return the message that brings a serialized job to a worker, with what a fork would inherit at this moment."""
    return LOAD + pickle.dumps((environment, LogSetup.here(), read_settings(), paths, job))


@dataclass(frozen=True)
class Bootstrap:
    """All that a worker is started with. Calling it there returns the function that handles messages."""

    rank: int
    repair: Repair
    status_file: StatusFile
    forked: bool
    warm: bool
    environment: Environment | None = None
    job: Job | None = None
    """The job itself, where it is inherited."""
    parent: int | None = None
    """The process to die with, where the backend does not see to that."""
    imports: Imports | None = None
    """What a backend may import ahead, for a worker that serves one job."""

    def __call__(self) -> "Handler":
        return Handler(self)


class Handler:
    """A worker's whole life: it is called with each message, and returns the reply."""

    def __init__(self, bootstrap: Bootstrap) -> None:
        become_worker()
        self._bootstrap = bootstrap
        self._environment = bootstrap.environment
        self._settings: dict[str, bytes] = {}
        self._status: StatusWriter | None = None
        self._logs: LogForwarding | None = None
        self._remembered: dict[str, dict[str, Any]] | None = {} if bootstrap.warm else None
        self._run: Callable[[Task], tuple[int, Any]] | None = None
        self._job_thread: _JobThread | None = None
        self._shares_disk = True

    def __call__(self, message: bytes) -> bytes:
        tag = message[:1]
        if tag == LOAD:
            reply = guarded(self._load, message)
        else:
            action = self._release if tag in (RELEASE, STOP) else self._run_task
            if self._shares_disk or self._job_thread is None:
                reply = guarded(action, message)
            elif tag == ANSWER:
                reply = self._job_thread.resume(message)
            else:
                reply = self._job_thread.begin(action, message)
        records = self._status.take_records() if self._status else None
        return encode(LOGGED, (records, reply)) if records else reply

    def _release(self, message: bytes) -> bytes:
        run, self._run = self._run, None
        if message == STOP:
            self._remembered = None  # What setup opened is dropped with the job, and so gets to flush and close.
            if self._status is not None:
                self._status.unlink()
        close_runner(run)
        del run
        if message == RELEASE and cuda.is_broken():
            os._exit(cuda.BROKEN_EXIT_CODE)  # It would fail each later map.
        return encode(READY)

    def _load(self, message: bytes) -> bytes:
        bootstrap = self._bootstrap
        if self._status is None:
            bootstrap.repair.apply(bootstrap.forked)
            # glibc hands large blocks back to the kernel, and so each row's pixels or tokens fault their pages in
            # anew, until it has seen a still larger block freed. This one is never touched.
            bytes(_REUSED_BLOCK_BYTES)
            if bootstrap.parent is not None:
                lifeline.follow(bootstrap.parent)
            self._status = bootstrap.status_file.writer()
            if bootstrap.parent != os.getpid():  # A backend may run its workers on the caller's own threads.
                self._logs = LogForwarding(self._status.add_record)
        if bootstrap.job is not None:
            if self._logs is not None:
                self._logs.keep_inherited()
            return self._open(bootstrap.job, {}, None)

        environment, log_setup, settings, paths, data = pickle.loads(memoryview(message)[1:])
        environment.enter(self._environment)
        self._environment = environment
        with contextlib.nullcontext() if self._logs is None else self._logs.loading(log_setup):
            try:
                job: Any = serializers.loads(data)
            except Exception as error:
                return encode(UNLOADABLE, Failure.of(error))
        bootstrap.repair.apply_after_load()
        if self._shares_disk != all(map(os.path.exists, paths)):
            # The job moves to another thread, and some settings are each thread's own.
            self._shares_disk, self._settings = not self._shares_disk, {}
        if self._shares_disk:
            return self._open(job, settings, None)
        self._status.show_all_threads()
        thread = self._job_thread = self._job_thread or _JobThread()
        return thread.begin(self._open, job, settings, thread.ask)

    def _open(self, job: Job, settings: dict[str, bytes], ask: Callable[[Any], Any] | None) -> bytes:
        assert self._status is not None
        apply_settings(settings, self._settings)
        self._settings = settings
        rank = self._bootstrap.rank
        worker = Worker(rank, self._status.cells, shares_disk=ask is None, ask=ask, remembered=self._remembered)
        self._run = job.open(worker)
        self._bootstrap.repair.apply_after_load()
        if not self._bootstrap.warm:
            gc.freeze()  # What is loaded by now stays, so collections need not visit it.
        return encode(READY, worker.shares_disk)

    def _run_task(self, message: bytes) -> bytes:
        assert self._status is not None and self._run is not None
        return run_task(self._run, self._status.cells, message)


def run_task(run: Callable[[Task], tuple[int, Any]], cells: memoryview, message: bytes) -> bytes:
    """Return the reply to RUN, and keep the position in `cells` meanwhile."""
    try:
        attempt_id, *fields = decode(message)
    except Exception as error:
        raise SerializationError(f"the input cannot be unpickled in a worker: {error!r}") from error
    cells[TASK] = attempt_id
    began = time.perf_counter()
    try:
        reached, result = run(Task(*fields))
    finally:
        cells[MARK] = NO_CALL
    if isinstance(result, Stopped):
        result = Stopped(result.result, Failure.of(result.error))
    try:
        reply = encode(DONE, (reached, result, time.perf_counter() - began))
    except Exception as error:
        raise SerializationError(f"a result cannot be sent from the worker: {error!r}") from error
    cells[TASK] = NO_TASK
    return reply


def guarded(action: Callable[..., bytes], *args: Any) -> bytes:
    """Return the action's reply, or its failure as a reply."""
    process = os.getpid()
    try:
        return action(*args)
    except BaseException as error:
        return encode(FAILED, Failure.of(error))
    finally:
        # The worker may be killed at any time after its reply, and what the function printed must not be lost.
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        if os.getpid() != process:
            # The function forked, and its child came back here. Two replies to one task would duplicate rows.
            os._exit(0)


class _JobThread:
    """Runs the job on a thread, so that it can wait for an answer while its question goes out as a reply."""

    def __init__(self) -> None:
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="parmap-job", daemon=True)
        self._thread.start()

    def begin(self, *call: Any) -> bytes:
        self._inbox.put(call)
        return self._replies.get()

    def resume(self, answer: bytes) -> bytes:
        self._inbox.put(answer)
        return self._replies.get()

    def ask(self, question: Any) -> Any:
        self._replies.put(encode(QUESTION, question))
        return decode(self._inbox.get())

    def _serve(self) -> None:
        while True:
            self._replies.put(guarded(*self._inbox.get()))

"""The worker's side: one reply to each message, whatever the backend.

    parent                          worker
    LOAD  the job                   READY  | UNLOADABLE (the serializer's fault) | FAILED (setup's fault)
    RUN   a run of units            DONE   | FAILED
    RELEASE                         READY  (it closes the job; only a warm worker stays)

A worker without the parent's disk may first reply QUESTION, any number of times, and gets an ANSWER to each.
"""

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
from parmap.execution.backends import lifeline
from parmap.execution.guards import Repair, cuda
from parmap.execution.interface.job import NO_CALL, Job, Stopped, Task, Worker, close_runner
from parmap.execution.protocol.failures import Failure
from parmap.execution.protocol.messages import (
    ANSWER,
    DONE,
    FAILED,
    LOAD,
    QUESTION,
    READY,
    RELEASE,
    UNLOADABLE,
    decode,
    encode,
)
from parmap.execution.protocol.status_file import MARK, NO_TASK, TASK, StatusFile
from parmap.execution.serialization import serializers
from parmap.execution.worker.surroundings import Surroundings

_is_worker = False


def is_importing_in_worker() -> bool:
    """Tell whether this is a worker in the middle of an import.

    If a map at a module's top level started workers there, they could import that module in turn, without end.
    """
    return _is_worker and any(frame.f_code.co_name == "_find_and_load" for frame in _frames_of_this_job())


def _frames_of_this_job() -> Iterator[FrameType]:
    """A forked worker also has its parent's frames, below ours."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return takewhile(lambda frame: frame.f_code is not _guarded.__code__, frames)


@dataclass(frozen=True)
class Bootstrap:
    """All that a worker is started with. Calling it there returns the function that handles messages."""

    rank: int
    repair: Repair
    beacon: StatusFile
    forked: bool
    warm: bool
    surroundings: Surroundings | None = None
    job: Job | None = None
    """The job itself, where it is inherited."""
    parent: int | None = None
    """The process to die with, where the backend does not see to that."""

    def __call__(self) -> "Handler":
        return Handler(self)


class Handler:
    def __init__(self, bootstrap: Bootstrap) -> None:
        global _is_worker
        _is_worker = True
        self._bootstrap = bootstrap
        self._surroundings = bootstrap.surroundings
        self._cells: memoryview | None = None
        self._remembered: dict[str, dict[str, Any]] | None = {} if bootstrap.warm else None
        self._run: Callable[[Task], tuple[int, Any]] | None = None
        self._dialogue: _Dialogue | None = None
        self._in_dialogue = False
        self._worker: Worker | None = None
        self._stopped = False

    def __call__(self, message: bytes) -> bytes:
        kind = message[:1]
        if kind == RELEASE:
            return (
                self._dialogue.begin(self._release) if self._dialogue and self._in_dialogue else _guarded(self._release)
            )
        if kind == LOAD:
            return _guarded(self._load, message)
        if self._dialogue is None or not self._in_dialogue:
            return _guarded(self._run_task, message)
        if kind == ANSWER:
            return self._dialogue.resume(message)
        return self._dialogue.begin(self._run_task, message)

    def end(self) -> bool:
        """Leave a process that may serve another handler. Tell whether the job ran with no setup and no error."""
        if self._dialogue is not None:
            self._dialogue.end()
        self._bootstrap.beacon.put_out()
        return self._worker is not None and not self._worker.ran_setup and not self._stopped

    def _release(self) -> bytes:
        run, self._run = self._run, None
        close_runner(run)
        if self._bootstrap.warm and cuda.is_broken():
            os._exit(cuda.BROKEN_EXIT_CODE)  # It would fail each later map.
        return encode(READY)

    def _prepare(self) -> memoryview:
        bootstrap = self._bootstrap
        bootstrap.repair.apply(bootstrap.forked)
        if bootstrap.parent is not None:
            lifeline.follow(bootstrap.parent)
        return bootstrap.beacon.light()

    def _load(self, message: bytes) -> bytes:
        if self._cells is None:
            self._cells = self._prepare()
        job: Any = self._bootstrap.job
        shares_disk = True
        if job is None:
            surroundings, paths, data = pickle.loads(memoryview(message)[1:])
            surroundings.enter(self._surroundings)
            self._surroundings = surroundings
            shares_disk = all(map(os.path.exists, paths))
            try:
                job = serializers.loads(data)
            except Exception as error:
                return encode(UNLOADABLE, Failure.of(error))
            self._bootstrap.repair.apply_after_load()
        self._in_dialogue = not shares_disk
        if shares_disk:
            return self._open(job, None)
        self._bootstrap.beacon.show_all_threads()
        dialogue = self._dialogue = self._dialogue or _Dialogue()
        return dialogue.begin(self._open, job, dialogue.ask)

    def _open(self, job: Job, ask: Callable[[Any], Any] | None) -> bytes:
        rank = self._bootstrap.rank
        worker = Worker(rank, self._cells, shares_disk=ask is None, ask=ask, remembered=self._remembered)
        self._worker = worker
        self._run = job.open(worker)
        self._bootstrap.repair.apply_after_load()
        if not self._bootstrap.warm:
            gc.freeze()  # What is loaded by now stays, so collections need not visit it.
        return encode(READY, worker.shares_disk)

    def _run_task(self, message: bytes) -> bytes:
        cells, run = self._cells, self._run
        assert cells is not None and run is not None
        try:
            serial, *fields = decode(message)
        except Exception as error:
            raise SerializationError(f"the input cannot be unpickled in a worker: {error!r}") from error
        cells[TASK] = serial
        began = time.perf_counter()
        try:
            reached, result = run(Task(*fields))
        finally:
            cells[MARK] = NO_CALL
        if isinstance(result, Stopped):
            result, self._stopped = Stopped(result.result, Failure.of(result.error)), True
        try:
            reply = encode(DONE, (reached, result, time.perf_counter() - began))
        except Exception as error:
            raise SerializationError(f"a result cannot be sent from the worker: {error!r}") from error
        cells[TASK] = NO_TASK
        return reply


def _guarded(action: Callable[..., bytes], *args: Any) -> bytes:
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


class _Dialogue:
    """Runs the job on a thread, so that it can wait for an answer while its question goes out as a reply."""

    def __init__(self) -> None:
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="parmap-job", daemon=True)
        self._thread.start()

    def end(self) -> None:
        self._inbox.put(None)
        self._thread.join()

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
        while call := self._inbox.get():
            self._replies.put(_guarded(*call))

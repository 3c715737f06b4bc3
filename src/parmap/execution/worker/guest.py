"""The worker's side in a process of the user's own pool, where any message can reach any process.

So each request names its job, and the process keeps the job from one request to the next. If it lacks something, it
says what, and the caller sends the request again with that. The process is the user's: what a request changes of its
folder, variables and settings is put back, and its signals, loggers and thread pools are left alone.
"""

import contextlib
import functools
import gc
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from parmap.execution.guards.seeding import reseed_from_entropy
from parmap.execution.interface.job import Job, Partial, Task, Worker, close_runner
from parmap.execution.protocol.failures import Failure
from parmap.execution.protocol.messages import DONE, READY, UNLOADABLE, encode
from parmap.execution.serialization import replicas, serializers
from parmap.execution.worker.environment import settings_swapped
from parmap.execution.worker.handler import guarded, run_task
from parmap.system.processes import release_after_fork, set_variables
from parmap.usage import steady_variables

# A job of a caller that was killed is dropped at the first request after it has been idle for this long.
_IDLE_SECONDS = 3600.0
# A process that has nothing to drop stays busy for a moment, so that the other requests reach other processes.
_ASIDE_SECONDS = 0.01
_LARGE_JOB_BYTES = 1 << 24

Need = Literal["job", "rank", "input"]


@dataclass(frozen=True)
class Request:
    caller: str
    open_jobs: frozenset[int]
    newest_job: int
    """The caller's jobs up to this number have ended, unless they are in `open_jobs`."""
    job: int | None = None
    """None: the request only tells which jobs have ended."""
    load: bytes | None = None
    ranks: dict[str, int] = field(default_factory=dict)
    spare_rank: int | None = None
    """For a process that is not in `ranks`."""
    processes: int = 1
    task: bytes | None = None
    input: bytes | None = None
    """What `Job.input_of` gave for the task, pickled."""


@dataclass
class Reply:
    process: str
    messages: list[bytes] = field(default_factory=list)
    """Replies of `protocol/messages.py`. A task that paused has several."""
    needs: Need | None = None


_lock = threading.RLock()
_visits: dict[tuple[str, int], "_Visit"] = {}
release_after_fork(_lock)


def process_name() -> str:
    """Return a name that no other process has, on any machine."""
    return _name_of(os.getpid())


@functools.cache
def _name_of(pid: int) -> str:
    return os.urandom(8).hex()


def guest() -> Callable[[bytes], bytes]:
    """The bootstrap. It costs nothing, so a backend may call it for each message."""
    return _handle


def _handle(message: bytes) -> bytes:
    request: Request = pickle.loads(message)
    # A process may have several threads for tasks, but only one set of generators, variables and globals.
    with _lock:
        reply = Reply(process_name())
        has_dropped = _drop_ended(request)
        if request.job is not None and (last := guarded(_serve, request, reply)):
            reply.messages.append(last)
    if request.job is None and not has_dropped:
        time.sleep(_ASIDE_SECONDS)
    return pickle.dumps(reply)


def _drop_ended(request: Request) -> bool:
    ended = [
        (caller, job)
        for (caller, job), visit in _visits.items()
        if (caller == request.caller and job <= request.newest_job and job not in request.open_jobs)
        or (caller != request.caller and time.monotonic() > visit.used_at + _IDLE_SECONDS)
    ]
    for key in ended:
        guarded(_visits.pop(key).close)
    if ended and not _visits:
        replicas.forget_replicas()
    return bool(ended)


def _serve(request: Request, reply: Reply) -> bytes:
    """Return the last message of the reply, or nothing once `reply.needs` is set."""
    assert request.job is not None
    if (visit := _visits.get((request.caller, request.job))) is None:
        if request.load is None:
            reply.needs = "job"
            return b""
        visit = _Visit(request.load)
        if failure := visit.load():
            return failure
        _visits[request.caller, request.job] = visit
    if visit.run is None:
        if (rank := request.ranks.get(reply.process, request.spare_rank)) is None:
            reply.needs = "rank"
            return b""
        # Forked processes, and modules that seed a generator as they are imported, would all draw the same numbers.
        if reply.process != request.caller:
            reseed_from_entropy()
        visit.open(rank, request.processes)
    if request.task is None:
        return encode(READY, False)  # As with a worker that lacks the disk, it must get one task at a time.
    if not visit.shares_disk and request.input is None:
        reply.needs = "input"
        return b""
    return visit.do(request.task, request.input, reply.messages)


class _Visit:
    """One job's stay in this process."""

    _job: Job
    _worker: Worker

    def __init__(self, load: bytes) -> None:
        environment, _, self._settings, paths, self._data = pickle.loads(memoryview(load)[1:])
        self._folder, theirs = environment.folder, environment.variables or {}
        replace(environment, folder=None).enter(None)
        # The pool's own variables stay, such as the GPU and the number of threads that it gave this process.
        self._variables = {name: theirs[name] for name in steady_variables(theirs) if os.getenv(name) != theirs[name]}
        self._input: Any = None
        self.shares_disk = all(map(os.path.exists, paths))
        self.run: Callable[[Task], tuple[int, Any]] | None = None
        self.used_at = time.monotonic()

    def load(self) -> bytes | None:
        """Load the job, or return the reply that says why that failed."""
        data, self._data = self._data, None
        with self._in_callers_place():
            try:
                job: Any = serializers.loads(data)
            except Exception as error:
                return encode(UNLOADABLE, Failure.of(error))
        self._job, self._holds_much = job, len(data) > _LARGE_JOB_BYTES or "setup" in job.roots()
        return None

    def open(self, rank: int, processes: int) -> None:
        worker = self._worker = Worker(rank, shares_disk=self.shares_disk, ask=self._ask)
        worker.owns_process, worker.idle_peers = False, processes - self._job.num_workers
        with self._in_callers_place(), settings_swapped(self._settings):
            self.run = self._job.open(worker)

    def do(self, message: bytes, input: bytes | None, earlier: list[bytes]) -> bytes:
        """Run a task to its end, since a request to go on with it might reach another process."""

        def run(task: Task) -> tuple[int, Any]:
            assert self.run is not None
            while isinstance((outcome := self.run(task))[1], Partial):
                earlier.append(encode(DONE, (*outcome, 0.0)))
            return outcome

        self._input = input and pickle.loads(input)
        try:
            with self._in_callers_place(), settings_swapped(self._settings):
                return run_task(run, self._worker.mark, message)
        finally:
            self._input, self.used_at = None, time.monotonic()

    def close(self) -> bytes:
        run, self.run = self.run, None
        with self._in_callers_place():
            close_runner(run)
            del run, self._job
            # The state watch holds a model in a cycle, and an idle process may not collect for a long time.
            if self._holds_much:
                gc.collect()
        return b""

    def _ask(self, question: Any) -> Any:
        return self._job.answer_from(self._input, question)

    @contextlib.contextmanager
    def _in_callers_place(self) -> Iterator[None]:
        """Take the caller's folder and variables for a while. What the job changes of them, it finds again."""
        variables, folder = {name: os.getenv(name) for name in self._variables}, None
        with contextlib.suppress(OSError):  # Either folder may be gone, or on another machine.
            folder = os.getcwd()
        with contextlib.suppress(OSError):
            os.chdir(self._folder or os.curdir)
        set_variables(self._variables)
        try:
            yield
        finally:
            self._variables = {name: os.getenv(name) for name in variables}
            set_variables(variables)
            with contextlib.suppress(OSError):
                self._folder = os.getcwd()
                os.chdir(folder or self._folder)

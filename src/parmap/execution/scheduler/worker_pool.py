"""The workers of one run: starting them, getting the job into them, and ending them."""

import contextlib
import os
import pickle
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from parmap.errors import SerializationError
from parmap.execution.guards import Repair, plan_repair
from parmap.execution.interface.executor import Executor
from parmap.execution.interface.job import Job
from parmap.execution.options import RunOptions
from parmap.execution.protocol import messages
from parmap.execution.protocol.status_file import Position, StatusFile
from parmap.execution.scheduler.planning import RunPlan, revise_plan
from parmap.execution.scheduler.task_queue import Future
from parmap.execution.serialization import serializers
from parmap.execution.serialization.replicas import ModulesDiffer
from parmap.execution.worker.handler import Bootstrap
from parmap.execution.worker.surroundings import Surroundings

T = TypeVar("T")

# How long a warm worker gets to finish a task that is no longer wanted, before it is killed with all it has loaded.
_DRAIN_SECONDS = 1.0
_RELEASE_SECONDS = 10.0
_FORKED_EARLIER = "warm workers that were forked while that was safe are used again"


@dataclass(eq=False)
class WorkerHandle:
    """A worker, as the parent knows it."""

    rank: int
    slot: Any
    status_file: StatusFile | None
    start_method: str | None
    reused: bool = False
    ready: bool = False
    shares_disk: bool = True
    attempt: int = 0
    """Which serialization of the job it was sent."""
    pending: int = 0
    """Replies that it has yet to give; -1 once it is dead."""
    assigned: deque[Future] = field(default_factory=deque)
    quiet_since: float = 0.0
    checked_at: float = 0.0
    last_position: tuple[Position | None, float] | None = None
    """Its position at the last look, and since when it has been there."""

    def kill(self, executor: Executor) -> None:
        try:
            executor.kill(self.slot)
        finally:
            if self.status_file is not None:
                executor.beside(self.slot, self.status_file.remove)


def probe_job(job: Job, options: RunOptions, plan: RunPlan) -> serializers.Probe:
    probe = serializers.probe(
        job.roots(),
        requested=options.setting("serializer").value,
        prefer_dill=plan.executor._parmap_prefers_dill,
        inherited=plan.inherited,
        findings=job.findings,
    )
    # A worker that imported such a module would reach this very map again.
    if not plan.inherited and (importing := list(filter(_is_importing, probe.findings.modules))):
        return probe.fall_back(ModulesDiffer(f"this map runs during the import of {', '.join(importing)}", importing))
    return probe


def _is_importing(module: str) -> bool:
    return getattr(getattr(sys.modules.get(module), "__spec__", None), "_initializing", False)


class WorkerPool:
    """Workers in other processes."""

    def __init__(self, job: Job, options: RunOptions, plan: RunPlan) -> None:
        self.executor = plan.executor
        self.workers: dict[Any, WorkerHandle] = {}
        self._job = job
        self._options = options
        self.plan = plan
        self._process = os.getpid()
        self._attempt = 0
        self._load = messages.LOAD
        self._surroundings: Surroundings | None = None
        self._probe: serializers.Probe | None = None
        self._repair: Repair | None = None
        if plan.workers:
            self._probe = probe_job(job, options, plan)
            self._repair = self._plan_repair()

    @property
    def serializer(self) -> str | None:
        return None if self._probe is None else self._probe.serializer

    @property
    def reasons(self) -> list[str]:
        return [reason for part in (self.plan, self._repair, self._probe) if part for reason in part.reasons]

    def doubt(self) -> str | None:
        return None if self._probe is None else self._probe.doubt()

    def why_waiting(self) -> str:
        """Return a sentence on what may keep a worker from starting."""
        return self.executor._parmap_why_waiting()

    def read_status(self, worker: WorkerHandle, read: Callable[[StatusFile], T]) -> T | None:
        """Call a method of a worker's status file, on the worker's machine."""
        return (
            None if worker.status_file is None else self.executor.beside(worker.slot, partial(read, worker.status_file))
        )

    def check_hazards(self) -> None:
        """Call it before workers start: since the plan was made, this process may have started CUDA or a thread."""
        self._repair = self._plan_repair()
        plan = revise_plan(self.plan)
        if self.plan.inherited and not plan.inherited:
            try:
                self._probe = probe_job(self._job, self._options, plan)
            except SerializationError:
                return  # Only a fork can carry this job, and most hazards harm only some functions.
        self.plan = plan

    def start_worker(self, rank: int) -> WorkerHandle:
        """Start a worker, or wake a warm one, and send it the job."""
        if not self.plan.inherited and self._surroundings is None:
            self._serialize()
        worker = self._warm_worker(rank) or self._new_worker(rank)
        if worker.start_method != self.plan.start_method and _FORKED_EARLIER not in self.plan.reasons:
            self.plan = replace(self.plan, reasons=(*self.plan.reasons, _FORKED_EARLIER))
        self.workers[worker.slot] = worker
        self._send_job(worker)
        return worker

    def make_room(self) -> None:
        """If no worker has come up, end a warm one that this run does not use: it may hold a cluster's last CPU."""
        idle = self.executor._parmap_idle()
        if idle and not any(
            worker.ready or self.read_status(worker, StatusFile.position) for worker in self.workers.values()
        ):
            with contextlib.suppress(IndexError):  # Another thread took it.
                idle.pop().kill(self.executor)

    def reload(self, worker: WorkerHandle, error: BaseException) -> None:
        """Send the job in another form to a worker that could not load it."""
        assert self._probe is not None
        if worker.attempt == self._attempt:
            self._probe = self._probe.fall_back(error)
            self._attempt += 1
            self._serialize()
        self._send_job(worker)

    def send(self, worker: WorkerHandle, kind: bytes, body: object) -> int:
        """Send a message, and return its size."""
        message = messages.encode(kind, body)
        self._post(worker, message)
        return len(message)

    def wait(self, timeout: float) -> Iterator[tuple[WorkerHandle, Any]]:
        """Return each worker with its reply, or with its exit code (an int or None)."""
        # In this process the function runs inside `wait`, and a generator would swallow its StopIteration.
        return self._note(self.executor.wait(list(self.workers), timeout))

    def _note(self, all_news: Iterable[tuple[Any, Any]]) -> Iterator[tuple[WorkerHandle, Any]]:
        for slot, news in all_news:
            if (worker := self.workers.get(slot)) is not None:
                worker.pending = -1 if news is None or isinstance(news, int) else worker.pending - 1
                worker.quiet_since, worker.last_position = time.monotonic(), None
                yield worker, news

    def decode(self, reply: Any) -> tuple[bytes, Any, int]:
        """Return the kind, body and size of a reply."""
        return reply[:1], messages.decode(reply), len(reply)

    def remove(self, worker: WorkerHandle) -> None:
        del self.workers[worker.slot]
        worker.kill(self.executor)

    def close(self, *, at_once: bool) -> None:
        """End the workers, or put them back if they are warm."""
        if os.getpid() != self._process:
            return
        with contextlib.ExitStack() as finish:
            if not self.plan.warm:
                finish.callback(self.executor.close)
            finish.callback(self._remove_all)
            if self.plan.warm and not at_once:
                self._keep_warm()
            self._remove_all(lambda worker: at_once or worker.pending != 0)
            self._release()
            self.executor._parmap_retire(list(self.workers))

    def _remove_all(self, which: Callable[[WorkerHandle], bool] = lambda worker: True) -> None:
        with contextlib.ExitStack() as each:
            for worker in filter(which, list(self.workers.values())):
                each.callback(self.remove, worker)

    def _keep_warm(self) -> None:
        self._remove_all(
            lambda worker: worker.pending < 0 or (worker.pending > 0 and not (worker.ready and worker.shares_disk))
        )
        self._drain(_DRAIN_SECONDS)
        self._release()
        while self.workers:
            _, worker = self.workers.popitem()
            self.executor._parmap_idle().append(
                WorkerHandle(worker.rank, worker.slot, worker.status_file, worker.start_method, reused=True)
            )

    def _release(self) -> None:
        for worker in self.workers.values():
            self._post(worker, messages.RELEASE)
        self._drain(_RELEASE_SECONDS)

    def _drain(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while any(worker.pending for worker in self.workers.values()) and (left := deadline - time.monotonic()) > 0:
            for worker, _ in self.wait(min(left, 0.25)):
                if worker.pending < 0:
                    self.remove(worker)
        self._remove_all(lambda worker: worker.pending != 0)

    def _plan_repair(self) -> Repair:
        return plan_repair(self.plan.workers) if self.executor._parmap_is_local() else Repair({})

    def _serialize(self) -> None:
        assert self._probe is not None
        job, findings = self._job, self._job.findings
        self._surroundings = Surroundings.here(with_environment=self.executor._parmap_is_local())
        if findings is not None:
            job.findings = None
        try:
            data = self._probe.dumps(job)
        finally:
            if findings is not None:
                job.findings = findings
        self._load = messages.LOAD + pickle.dumps((self._surroundings, list(map(os.fspath, job.paths())), data))

    def _send_job(self, worker: WorkerHandle) -> None:
        worker.attempt = self._attempt
        self._post(worker, self._load)

    def _post(self, worker: WorkerHandle, message: Any) -> None:
        if not worker.pending:
            worker.quiet_since, worker.last_position = time.monotonic(), None
        worker.pending += 1
        self.executor.send(worker.slot, message)

    def _warm_worker(self, rank: int) -> WorkerHandle | None:
        idle = self.executor._parmap_idle()
        # A hazard that rules out a new fork does no harm to a worker that was forked before it.
        methods = (self.plan.start_method, "fork") if self.plan.method_is_free else (self.plan.start_method,)
        for worker in list(idle):
            if worker.rank == rank and worker.start_method in methods:
                with contextlib.suppress(ValueError):  # Another thread took it.
                    idle.remove(worker)
                    found: WorkerHandle = worker
                    return found
        return None

    def _new_worker(self, rank: int) -> WorkerHandle:
        plan, status_file = self.plan, self.executor._parmap_new_beacon()
        assert self._repair is not None
        job = self._job if plan.inherited else None
        parent = self._process if self.executor._parmap_is_local() and not self.executor._parmap_ends_orphans else None
        forked = plan.start_method == "fork"
        bootstrap = Bootstrap(rank, self._repair, status_file, forked, plan.warm, self._surroundings, job, parent)
        try:
            with self._repair.starting():
                return WorkerHandle(
                    rank, self.executor.start(bootstrap, plan.start_method), status_file, plan.start_method
                )
        except BaseException:
            status_file.remove()
            raise


class InProcessPool(WorkerPool):
    """The caller's own process as the one worker. Messages stay objects, and exceptions rise as they are."""

    def check_hazards(self) -> None:
        pass

    def start_worker(self, rank: int) -> WorkerHandle:
        bootstrap: Any = self._job, self.plan.warm
        slot = self.executor.start(bootstrap, None)
        worker = self.workers[slot] = WorkerHandle(rank, slot, None, None, ready=True)
        return worker

    def send(self, worker: WorkerHandle, kind: bytes, body: object) -> int:
        self._post(worker, body)
        return 0

    def decode(self, reply: Any) -> tuple[bytes, Any, int]:
        return messages.DONE, reply, 0

    def close(self, *, at_once: bool) -> None:
        self._remove_all()

"""The workers of one run: starting them, getting the job into them, and ending them."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from parmap.errors import SerializationError
from parmap.execution.guards import Repair, plan_repair
from parmap.execution.interface.executor import kept_with, trait
from parmap.execution.interface.job import Job, Task, Worker, close_runner
from parmap.execution.options import RunOptions
from parmap.execution.protocol import messages
from parmap.execution.protocol.status_file import StatusFile
from parmap.execution.scheduler.planning import RunPlan, revise_plan
from parmap.execution.scheduler.workers import WarmWorkers, WorkerGroup, WorkerHandle
from parmap.execution.serialization import serializers
from parmap.execution.serialization.imports import Imports
from parmap.execution.serialization.replicas import ModulesDiffer
from parmap.execution.worker.environment import Environment
from parmap.execution.worker.handler import Bootstrap, load_message

# How long a warm worker gets to finish a task that is no longer wanted, before it is killed with all it has loaded.
_DRAIN_SECONDS = 1.0
# How often the log records of a long call are fetched from a worker on this machine.
_LOG_SECONDS = 0.5
_FORKED_EARLIER = "warm workers that were forked while that was safe are used again"


def probe_job(job: Job, options: RunOptions, plan: RunPlan) -> serializers.Probe:
    probe = serializers.probe(
        job.roots(),
        requested=options.setting("serializer").value,
        prefer_dill=trait(plan.executor, "prefers_dill"),
        inherited=plan.inherited,
        findings=job.findings,
    )
    # A worker that imported such a module would reach this very map again.
    if not plan.inherited and (importing := list(filter(_is_importing, probe.findings.modules))):
        return probe.fall_back(ModulesDiffer(f"this map runs during the import of {', '.join(importing)}", importing))
    return probe


def _is_importing(module: str) -> bool:
    return getattr(getattr(sys.modules.get(module), "__spec__", None), "_initializing", False)


class WorkerPool(WorkerGroup):
    """Workers in other processes."""

    def __init__(self, job: Job, options: RunOptions, plan: RunPlan) -> None:
        super().__init__(plan.executor)
        self._job = job
        self._options = options
        self.plan = plan
        self._warm = kept_with(plan.executor, WarmWorkers) if plan.warm else WarmWorkers()
        self._process = os.getpid()
        self._job_version = 0
        self._load = messages.LOAD
        self._logs_read_at = time.monotonic()
        self._environment: Environment | None = None
        self._probe: serializers.Probe | None = None
        self._repair: Repair | None = None
        self._imports: Imports | None = None
        if plan.workers:
            self._probe = probe_job(job, options, plan)
            self._repair = self._plan_repair()
            if plan.inherited and job.call_shortcut is not None:
                job.call_shortcut.before_fork()

    @property
    def serializer(self) -> str | None:
        return None if self._probe is None else self._probe.serializer

    @property
    def reasons(self) -> list[str]:
        parts = self.plan, self._imports, self._repair, self._probe
        return [reason for part in parts if part for reason in part.reasons]

    def serializer_warning(self) -> str | None:
        return None if self._probe is None else self._probe.warning()

    def why_waiting(self) -> str:
        """Return a sentence on what may keep a worker from starting."""
        return str(trait(self.executor, "why_waiting"))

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
        """Start a worker, or take a warm one, and send it the job."""
        plan = self.plan
        if not plan.inherited and self._environment is None:
            self._serialize()
        # A hazard that rules out a new fork does no harm to a worker that was forked before it.
        methods = (plan.start_method, "fork") if plan.method_is_free else (plan.start_method,)
        worker = self._warm.take(lambda idle: idle.rank == rank and idle.start_method in methods)
        worker = worker or self._new_worker(rank)
        if worker.start_method != plan.start_method and _FORKED_EARLIER not in plan.reasons:
            self.plan = replace(plan, reasons=(*plan.reasons, _FORKED_EARLIER))
        self.workers[worker.slot] = worker
        self._send_job(worker)
        return worker

    def make_room(self) -> None:
        """If no worker has come up, end a warm one that this run does not use: it may hold a cluster's last CPU."""
        is_up = (worker.ready or self.read_status(worker, StatusFile.position) for worker in self.workers.values())
        if self._warm and not any(is_up) and (idle := self._warm.take()) is not None:
            WorkerGroup(self.executor, [idle]).remove(idle)

    def reload(self, worker: WorkerHandle, error: BaseException) -> None:
        """Send the job in another form to a worker that could not load it."""
        assert self._probe is not None
        if worker.job_version == self._job_version:
            self._probe = self._probe.fall_back(error)
            self._job_version += 1
            self._serialize()
        self._send_job(worker)

    def send(self, worker: WorkerHandle, tag: bytes, body: Any) -> int:
        """Send a message, and return its size."""
        message = messages.encode(tag, body)
        self._post(worker, message)
        return len(message)

    def wait(self, timeout: float) -> Iterator[tuple[WorkerHandle, Any]]:
        yield from super().wait(timeout)
        if (now := time.monotonic()) > self._logs_read_at + _LOG_SECONDS:
            self._logs_read_at = now
            for worker in list(self.workers.values()) if trait(self.executor, "is_local") else ():
                if worker.pending > 0 and now > worker.quiet_since + _LOG_SECONDS:
                    worker.log(self.read_status(worker, StatusFile.records), early=True)

    def decode(self, reply: Any) -> tuple[bytes, Any, int]:
        """Return the tag, body and size of a reply."""
        return reply[:1], messages.decode(reply), len(reply)

    def close(self, *, at_once: bool) -> None:
        """End the workers, or put them back if they are warm."""
        if os.getpid() != self._process:
            return
        with contextlib.ExitStack() as finish:
            if not self.plan.warm:
                finish.callback(self.executor.close)
            finish.callback(self._remove_all)
            if not at_once:
                self._keep_warm() if self.plan.warm else self.stop()

    def _keep_warm(self) -> None:
        self._remove_all(lambda it: it.pending < 0 or (it.pending > 0 and not (it.ready and it.shares_disk)))
        self._drain(_DRAIN_SECONDS)
        self._ask_all(messages.RELEASE)
        while self.workers:
            self._warm.put(self.workers.popitem()[1])

    def _plan_repair(self) -> Repair:
        return plan_repair(self.plan.workers) if trait(self.executor, "is_local") else Repair({})

    def _serialize(self) -> None:
        assert self._probe is not None
        self._environment = Environment.here(with_variables=trait(self.executor, "is_local"))
        paths = list(map(os.fspath, self._job.paths()))
        self._load = load_message(self._probe.dumps(self._job), paths, self._environment)
        if self._imports is None and not self.plan.warm:
            self._imports = self._probe.imports()

    def _send_job(self, worker: WorkerHandle) -> None:
        worker.job_version = self._job_version
        self._post(worker, self._load)

    def _new_worker(self, rank: int) -> WorkerHandle:
        plan, executor, status_file = self.plan, self.executor, StatusFile()
        assert self._repair is not None
        job = self._job if plan.inherited else None
        parent = self._process if trait(executor, "is_local") and not trait(executor, "ends_with_parent") else None
        forked = plan.start_method == "fork"
        bootstrap = Bootstrap(
            rank, self._repair, status_file, forked, plan.warm, self._environment, job, parent, self._imports
        )
        try:
            with self._repair.starting():
                return WorkerHandle(rank, executor.start(bootstrap, plan.start_method), status_file, plan.start_method)
        except BaseException:
            status_file.remove()
            raise


class InProcessPool(WorkerPool):
    """One worker in the caller's own process. Messages and replies stay objects, and exceptions rise as they are."""

    _run: Callable[[Task], tuple[int, Any]] | None = None

    def check_hazards(self) -> None:
        pass

    def start_worker(self, rank: int) -> WorkerHandle:
        slot = self.executor.start(self._open, None)
        worker = self.workers[slot] = WorkerHandle(rank, slot, None, None, ready=True)
        return worker

    def _open(self) -> Any:
        setups = self._warm.setups if self.plan.warm else None
        self._run = self._job.open(Worker(ask=self._job.answer, remembered=setups))
        return self._run

    def send(self, worker: WorkerHandle, tag: bytes, body: Any) -> int:
        self._post(worker, Task(*body[1:]))
        return 0

    def wait(self, timeout: float) -> Iterator[tuple[WorkerHandle, Any]]:
        # The function runs inside this call, so it must be no generator: that would swallow a StopIteration.
        began, replies = time.perf_counter(), []
        news: Any = self.executor.wait(list(self.workers), timeout)
        for slot, (reached, result) in news:
            worker = self.workers[slot]
            worker.pending -= 1
            replies.append((worker, (reached, result, time.perf_counter() - began)))
        return iter(replies)

    def decode(self, reply: Any) -> tuple[bytes, Any, int]:
        return messages.DONE, reply, 0

    def close(self, *, at_once: bool) -> None:
        run, self._run = self._run, None
        with contextlib.ExitStack() as finish:
            if not self.plan.warm:
                finish.callback(self.executor.close)
            finish.callback(close_runner, run)
            self._remove_all()

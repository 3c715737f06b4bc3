"""The workers of one run, where any process of a pool may take any message. `worker/guest.py` is the other side.

A worker is then only a place for one request in the pool. To the scheduler it looks like any other worker, since a
request that met a process without the job, a rank or the input is sent again from here.
"""

import contextlib
import itertools
import os
import pickle
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from parmap.errors import WorkerDiedError
from parmap.execution.interface.executor import trait
from parmap.execution.interface.job import Job, Task
from parmap.execution.options import RunOptions
from parmap.execution.protocol import messages
from parmap.execution.scheduler.planning import RunPlan
from parmap.execution.scheduler.worker_pool import WorkerPool
from parmap.execution.scheduler.workers import WorkerHandle
from parmap.execution.worker.guest import Reply, Request, guest, process_name

# How long the end of a run waits for the processes to drop the job. One that misses it does so at a later run.
_RELEASE_SECONDS = 2.0
# A process that lacks the job may have ended, so requests carry the job for it only this many times round the pool.
_ROUNDS = 4

_numbers = itertools.count(1)
_open_jobs: set[int] = set()


@dataclass
class _Sent:
    attempt_id: int
    task: Task
    message: bytes


class PooledWorkers(WorkerPool):
    def __init__(self, job: Job, options: RunOptions, plan: RunPlan) -> None:
        super().__init__(job, options, plan)
        self._repair = None
        self._number = self._size = 0
        self._tasks: dict[int, _Sent] = {}
        self._ranks: dict[str, int] = {}
        self._holders: set[str] = set()
        self._lacking: dict[str, int] = {}
        """The processes that were met without the job, and how many more requests will carry it for each."""
        self._replaces_processes = self._lacks_disk = False

    def check_hazards(self) -> None:
        pass

    def start_worker(self, rank: int) -> WorkerHandle:
        if not self._number:
            self._serialize()
            self._size, self._number = max(int(trait(self.executor, "capacity")), self.plan.workers), next(_numbers)
            _open_jobs.add(self._number)
        worker = self._add_worker(rank)
        self._send_job(worker)
        return worker

    def send(self, worker: WorkerHandle, tag: bytes, body: Any) -> int:
        # The scheduler tells a paused task to go on, which this one has done already.
        if worker.rank in self._tasks and self._tasks[worker.rank].attempt_id == body[0]:
            return 0
        self._tasks[worker.rank] = _Sent(body[0], Task(*body[1:]), messages.encode(tag, body))
        return self._request(worker, with_job=False)

    def wait(self, timeout: float) -> Iterator[tuple[WorkerHandle, Any]]:
        for worker, reply in self._replies(timeout):
            self._learn(reply)
            if reply.needs:
                self._request(worker, with_job=reply.needs == "job" or self._replaces_processes)
            yield from ((worker, message) for message in reply.messages)

    def close(self, *, at_once: bool) -> None:
        if os.getpid() != self._process:
            return
        _open_jobs.discard(self._number)
        self._remove_all()
        with contextlib.ExitStack() as finish:
            if not self.plan.warm:
                finish.callback(self.executor.close)
            finish.callback(self._remove_all)
            # A pool that has broken has raised its error already.
            with contextlib.suppress(WorkerDiedError):
                if not at_once and not self._replaces_processes:
                    self._release()

    def _add_worker(self, rank: int) -> WorkerHandle:
        worker = WorkerHandle(rank, self.executor.start(guest, None), None, None)
        self.workers[worker.slot] = worker
        return worker

    def _send_job(self, worker: WorkerHandle) -> None:
        worker.job_version = self._job_version
        self._request(worker, with_job=True)

    def _request(self, worker: WorkerHandle, *, with_job: bool) -> int:
        """Send a worker's task, or before it has one, just the job. Return the bytes that the task accounts for."""
        sent = self._tasks.get(worker.rank)
        input = pickle.dumps(self._job.input_of(sent.task)) if sent and self._lacks_disk else None
        # Pools take turns among their processes, so sending just the refused request again may never reach that one.
        load = self._load if with_job or self._lacking else None
        self._lacking = {process: left - 1 for process, left in self._lacking.items() if left > 1}
        request = Request(
            *self._jobs(),
            job=self._number,
            load=load,
            ranks=self._ranks,
            spare_rank=worker.rank if self._replaces_processes else None,
            processes=self._size,
            task=sent.message if sent else None,
            input=input,
        )
        self._post(worker, pickle.dumps(request))
        return len(request.task or b"") + len(input or b"")

    def _jobs(self) -> tuple[str, frozenset[int], int]:
        open_jobs = frozenset(_open_jobs)
        return process_name(), open_jobs, max([self._number, *open_jobs])

    def _replies(self, timeout: float) -> Iterator[tuple[WorkerHandle, Reply]]:
        for worker, news in super().wait(timeout):
            if worker.pending < 0:
                raise WorkerDiedError("the pool lost a worker with its task.")
            yield worker, pickle.loads(news)

    def _learn(self, reply: Reply) -> None:
        if len(self._ranks) < self._size:
            self._ranks.setdefault(reply.process, len(self._ranks))
        # A process may get just one request in its life, so from now on a request must be enough for a new one.
        self._replaces_processes |= reply.process not in self._ranks
        self._lacks_disk |= reply.needs == "input"
        if reply.needs == "job":
            if reply.process not in self._holders:
                self._lacking[reply.process] = _ROUNDS * self._size
        else:
            self._holders.add(reply.process)
            self._lacking.pop(reply.process, None)

    def _release(self) -> None:
        """Keep the pool full of requests to drop the job, until each process that has it has taken one."""
        deadline = time.monotonic() + _RELEASE_SECONDS
        idle = [self._add_worker(rank) for rank in range(self._size if self._holders else 0)]
        while self._holders and (left := deadline - time.monotonic()) > 0:
            while idle:
                self._post(idle.pop(), pickle.dumps(Request(*self._jobs())))
            for worker, reply in self._replies(min(left, 0.25)):
                self._holders.discard(reply.process)
                idle.append(worker)

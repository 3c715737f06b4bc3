"""The workers of one run, where they are threads of this process."""

import contextlib
import contextvars
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from parmap.errors import WorkerDiedError
from parmap.execution.guards.tokenizers import tokenizers_take_turns
from parmap.execution.interface.job import Job
from parmap.execution.options import RunOptions
from parmap.execution.protocol import messages
from parmap.execution.protocol.status_file import StatusFile
from parmap.execution.scheduler.planning import RunPlan
from parmap.execution.scheduler.worker_pool import WorkerPool
from parmap.execution.scheduler.workers import WorkerHandle
from parmap.execution.worker.environment import read_settings
from parmap.execution.worker.thread_handler import SharedJob, ThreadHandler

T = TypeVar("T")

# After an error, calls that are running get this long to end, so that few go on behind the caller's back.
_FINISH_SECONDS = 1.0
# What an output counts for at least, since nobody looks inside it.
_LEAST_BYTES = 4096


class ThreadWorkers(WorkerPool):
    def __init__(self, job: Job, options: RunOptions, plan: RunPlan) -> None:
        super().__init__(job, options, replace(plan, workers=0))  # Nothing has to travel, and no process needs repair.
        reasons = ["the workers are threads of this process, so nothing is serialized"]
        if job.call_shortcut is not None:
            reasons.append("the tokenizer ran as it is: the faster engine does not serve threads")
        self.plan = replace(plan, reasons=(*plan.reasons, *reasons))
        job.call_shortcut, job.recorder = None, replace(job.recorder, among_threads=True)
        self._shared = SharedJob(job)
        self._exits = contextlib.ExitStack()

    def check_hazards(self) -> None:
        pass

    def start_worker(self, rank: int) -> WorkerHandle:
        if not self.workers:
            self._exits.enter_context(tokenizers_take_turns())
        if (worker := self._warm.take(lambda idle: idle.rank == rank)) is None:
            handler = ThreadHandler(rank, warm=self.plan.warm)
            worker = WorkerHandle(rank, self.executor.start(lambda: handler, None), handler, None)
        self.workers[worker.slot] = worker
        self.send(worker, messages.LOAD, (self._shared, contextvars.copy_context(), read_settings(of_thread=True)))
        return worker

    def read_status(self, worker: WorkerHandle, read: Callable[[StatusFile], T]) -> T | None:
        return None if worker.status_file is None else getattr(worker.status_file, read.__name__)()

    def send(self, worker: WorkerHandle, tag: bytes, body: Any) -> int:
        self._post(worker, (tag, body))
        return 0

    def decode(self, reply: Any) -> tuple[bytes, Any, int]:
        """The size is a guess, which bounds the results that wait behind a slow one."""
        tag, body = reply
        result = getattr(body[1], "result", body[1]) if tag == messages.DONE else None
        outputs = getattr(result, "outputs", None)
        return tag, body, sum(map(_size_of, outputs)) if type(outputs) is list else 0

    def close(self, *, at_once: bool) -> None:
        self._shared.is_over = True
        with self._exits, contextlib.ExitStack() as finish:
            finish.callback(super().close, at_once=at_once)
            if not at_once and not self.plan.warm:
                with contextlib.suppress(WorkerDiedError):  # A pool that was shut down has raised that already.
                    self._drain(_FINISH_SECONDS)


def _size_of(output: object) -> int:
    size = output.nbytes if hasattr(type(output), "nbytes") else sys.getsizeof(output, 0)  # type: ignore[attr-defined]
    return max(size if isinstance(size, int) else 0, _LEAST_BYTES)

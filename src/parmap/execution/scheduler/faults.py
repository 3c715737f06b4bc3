"""What follows when a worker dies or stalls: whom to blame, what to try again, and what to tell the user."""

import os
import re
from pathlib import Path

from parmap.alerts import warn
from parmap.errors import ParmapError, TaskTimeoutError, WorkerDiedError
from parmap.execution.guards import cuda
from parmap.execution.interface.executor import trait
from parmap.execution.interface.job import NO_CALL, Job
from parmap.execution.options import RunOptions
from parmap.execution.protocol.status_file import Position, StatusFile
from parmap.execution.scheduler.task_queue import Future, TaskQueue
from parmap.execution.scheduler.worker_pool import WorkerPool
from parmap.execution.scheduler.workers import WorkerHandle
from parmap.system.allocation import MemoryKill, MemoryWatch
from parmap.system.processes import fate_of, likely_cause, may_be_kill, signal_name

PATIENCE = 30.0
"""The seconds in one place after which a worker may be called stuck."""
_FAR_LONGER = 20
_SPLIT = 8
# As `faulthandler` writes it.
_PACKAGE = os.path.join(Path(__file__).parents[2], "").encode("ascii", "backslashreplace").decode()
_MORE_MEMORY = (
    "All workers and this process share that memory. Lower num_proc or batch_size, or ask for more, as with SLURM's "
    "--mem or Docker's --memory."
)


class Faults:
    """Each handler ends the worker if need be, queues its tasks again, and fails the one that is hopeless."""

    def __init__(self, job: Job, options: RunOptions, pool: WorkerPool, queue: TaskQueue) -> None:
        self._job = job
        self._options = options
        self._pool = pool
        self._queue = queue
        self._failed_starts: dict[int, int] = {}
        self._warned = self._warned_of_memory = False
        self._memory = MemoryWatch() if pool.plan.workers and trait(pool.executor, "is_local") else None
        self._usual_seconds: float | None = None
        self.retries = self.call_retries = 0
        self.interval = max(min(options.timeout or PATIENCE, PATIENCE) / 10, 0.01)
        """How long a worker may be quiet before its position is read."""

    def succeeded(self, worker: WorkerHandle, seconds: float) -> None:
        """Note that a worker finished a task at this many seconds a unit. Its failures to start were no pattern."""
        self._failed_starts.pop(worker.rank, None)
        self._usual_seconds = seconds if self._usual_seconds is None else 0.9 * self._usual_seconds + 0.1 * seconds

    def died(self, worker: WorkerHandle, code: int | None) -> None:
        kill = self._memory.take_kill() if self._memory and (code is None or signal_name(code) == "SIGKILL") else None
        hint = _hint(code, kill)
        self._replace(worker, code, hint, "" if kill is None else f"\n{_MORE_MEMORY}")
        # A second attempt may succeed, and the user would never learn why the map is slow.
        if kill is not None and not self._warned_of_memory:
            self._warned_of_memory = True
            warn(f"a worker {fate_of(code)}{hint}. {_MORE_MEMORY}", RuntimeWarning)

    def _replace(self, worker: WorkerHandle, code: int | None, hint: str, remedy: str) -> None:
        position = self._pool.read_status(worker, StatusFile.position)
        stack = _tidy(self._pool.read_status(worker, StatusFile.crash_stack))
        lost_work = bool(worker.assigned) or (not worker.ready and not worker.reused)
        future = self._take_back(worker, position)
        if future is None:
            if lost_work:
                self.retries += 1
                self._died_at_start(worker, code, hint, stack + remedy)
            return
        mark = position.mark if position is not None and _running(worker, position) is future else NO_CALL
        # With no mark to go by, the task is narrowed down until it is one unit.
        key = ("mark", mark) if mark >= 0 else ("unit", future.start)
        times = future.history.deaths[key] = future.history.deaths.get(key, 0) + 1
        retries = self._options.retries
        if times <= retries or (mark < 0 and future.units > 1 and retries):
            self.retries += 1
            self._retry(future)
            return
        repeated = f", {times} times" if times > 1 else ""
        if mark < 0:
            where = "in" if position is None else "outside the function, while it read or wrote"
            text = f"the worker {fate_of(code)} {where} {self._job.span(future.task())}{repeated}{hint}."
            advice = remedy or "\nLower num_proc or batch_size, or raise retries."
            self._queue.finish(future, error=WorkerDiedError(f"{text}{stack}{advice}"))
            return
        where = self._job.locate(future.task(), mark)
        text = f"the worker {fate_of(code)} at {where}{repeated}{hint}"
        advice = "\nLower num_proc, or pass" if signal_name(code) == "SIGKILL" else "\nPass"
        advice = f"{remedy} Or pass" if remedy else advice
        self._give_up(future, mark, WorkerDiedError, text, f"{stack}{advice} {_how_to_drop(where)}.")

    def check(self, worker: WorkerHandle, now: float) -> None:
        """Look at a quiet worker. A call is timed by how long its mark stays the same."""
        if self._warned and self._options.timeout is None:
            return
        # A worker that is not ready is in no call. On another machine, the look would cost a process and a wait for it.
        position = self._pool.read_status(worker, StatusFile.position) if worker.ready else None
        worker.checked_at = now
        if worker.last_position is None or worker.last_position[0] != position:
            worker.last_position = position, now
            return
        seconds, timeout = now - worker.last_position[1], self._options.timeout
        running = _running(worker, position)
        mark = position.mark if position is not None and running is not None else NO_CALL
        if timeout is not None and mark >= 0:
            if seconds >= timeout:
                self._timed_out(worker, position, mark)
        elif not self._warned and seconds >= max(PATIENCE, _FAR_LONGER * (self._usual_seconds or 0)):
            self._warn(worker, running, mark, seconds)

    def _timed_out(self, worker: WorkerHandle, position: Position | None, mark: int) -> None:
        skips = self._options.on_error == "skip"
        stack = "" if skips else _tidy(self._pool.read_status(worker, StatusFile.last_stack))
        future = self._take_back(worker, position)
        assert future is not None
        times = future.history.deaths["timeout", mark] = future.history.deaths.get(("timeout", mark), 0) + 1
        if issubclass(TaskTimeoutError, self._options.policy.retry_on) and times <= self._options.retries:
            self.call_retries += 1
            self._retry(future)
            return
        where = self._job.locate(future.task(), mark)
        text = f"the function took more than timeout={self._options.timeout:g} seconds at {where}"
        advice = f"Raise timeout, or pass {_how_to_drop(where)}."
        self._give_up(future, mark, TaskTimeoutError, text, f"{stack}\n{advice}")

    def _warn(self, worker: WorkerHandle, running: Future | None, mark: int, seconds: float) -> None:
        stack = _tidy(self._pool.read_status(worker, StatusFile.stack))
        if running is not None and mark >= 0:
            advice = "; pass timeout= to put a limit on one call" if trait(self._pool.executor, "can_kill") else ""
            text = (
                f"a worker has been at {self._job.locate(running.task(), mark)} for {seconds:.0f} s, far longer than "
                f"usual. The work goes on{advice}.{stack}"
            )
        elif worker.assigned and worker.status_file is None:
            span = self._job.span(worker.assigned[0].task())
            text = f"no result for {span} after {seconds:.0f} s. The map keeps waiting. {self._pool.why_waiting()}"
        elif running is not None:
            span = self._job.span(running.task())
            text = f"a worker has been reading or writing {span} for {seconds:.0f} s. The work goes on.{stack}"
        elif not worker.ready and not any(other.assigned for other in self._pool.workers.values()):
            why = stack or f" {self._pool.why_waiting()}".rstrip()
            some = any(other.ready for other in self._pool.workers.values())
            who = "a worker is not" if some else "no worker is"
            text = f"{who} ready after {seconds:.0f} s. The map keeps waiting.{why}"
        else:
            return
        self._warned = True
        warn(text, RuntimeWarning)

    def _take_back(self, worker: WorkerHandle, position: Position | None) -> Future | None:
        """End a worker and queue its tasks again, but for the one that it was running, which is returned."""
        self._pool.remove(worker)
        running = _running(worker, position)
        if running is None and worker.assigned and worker.ready:
            running = worker.assigned[0]
        for future in worker.assigned:
            if future is not running:
                self._queue.put(future)
        return running

    def _retry(self, future: Future) -> None:
        """Queue a task again. After its second failure it goes in parts, so that each further one costs less."""
        future.failed_attempts += 1
        step = future.units if future.failed_attempts == 1 else -(-future.units // _SPLIT)
        for start in reversed(range(future.start + step, future.stop, step)):
            self._queue.put(future.split(start))
        self._queue.put(future)

    def _give_up(self, future: Future, mark: int, error_type: type[ParmapError], text: str, advice: str) -> None:
        # A job that calls the function at a mark that it was told to skip would be retried for ever.
        if self._options.on_error != "skip" or mark in future.history.skip:
            self._queue.finish(future, error=error_type(f"{text}.{advice}"))
        else:
            future.history.skip[mark] = f"{error_type.__name__}: {text}"
            self._retry(future)

    def _died_at_start(self, worker: WorkerHandle, code: int | None, hint: str, stack: str) -> None:
        times = self._failed_starts[worker.rank] = self._failed_starts.get(worker.rank, 0) + 1
        # A kill comes from outside and may not come again. A crash or an exit would.
        if may_be_kill(code) and times <= self._options.retries:
            return
        repeated = f", {times} times" if times > 1 else ""
        raise WorkerDiedError(
            f"a worker {fate_of(code)} as it started{repeated}{hint}, before any call of the function.{stack}\n"
            "Look at setup and at what the function's modules do on import. The worker's own output may say more."
        )


def _running(worker: WorkerHandle, position: Position | None) -> Future | None:
    if position is None:
        return None
    return next((future for future in worker.assigned if future.attempt_id == position.task), None)


def _how_to_drop(where: str) -> str:
    unit = next((unit for unit in ("batch", "item") if unit in where), "row")
    return f'on_error="skip" to drop the {unit}'


def _hint(code: int | None, kill: MemoryKill | None) -> str:
    if kill is not None and kill.limit is not None:
        return f" (the cgroup reached its memory limit of {kill.limit >> 20:,} MiB)"
    if kill is not None:
        return " (the out-of-memory killer)"
    if code == cuda.BROKEN_EXIT_CODE:
        return " (as it does after an error that leaves CUDA unusable; its output has the error)"
    return f" ({cause})" if (cause := likely_cause(code)) else ""


def _tidy(dump: str | None) -> str:
    """Turn faulthandler's dump into the frames above parmap's own, in the order of a traceback."""
    # The newest thread comes first, and the main one last.
    threads = [thread for thread in (dump or "").split("\n\n") if "  File " in thread] or [""]
    job = next((thread for thread in threads if " in guarded\n" in thread and _PACKAGE in thread), threads[-1])
    frames = re.findall(r'^  File "(.*)", line (\d+) in (.*)$', job, re.MULTILINE)
    ours = next((index for index, frame in enumerate(frames) if frame[0].startswith(_PACKAGE)), len(frames))
    lines = [f'  File "{file}", line {line}, in {name}' for file, line, name in reversed(frames[:ours] or frames[:8])]
    return "\n".join(["\nThe worker's stack (most recent call last):", *lines]) if lines else ""

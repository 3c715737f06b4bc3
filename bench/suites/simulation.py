"""the real scheduler on a simulated executor of 1,000 slots

No worker exists: a slot answers each task when the wall clock says that a worker would have. What is measured is the
driver alone, with the simulation's own cost charged to it, and with no network.
"""

import heapq
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from bench.settings import Settings, Trial
from bench.trial import Bench
from parmap.execution import Executor, Job, RunOptions, Scheduler, Task, completed
from parmap.execution.protocol import messages

_SLOTS = 1000
_SECONDS = 5.0
# The seconds that a row costs, and the most rows in a task.
_CASES = {
    "rows of 1 ms": (0.001, 1_000_000),
    "rows of 100 ms": (0.1, 1_000_000),
    "rows of 1 ms, one a task: the driver's ceiling": (0.001, 1),
}


def trials(settings: Settings) -> Iterator[Trial]:
    for case, (cost, most) in _CASES.items():
        rows = settings.rows(100_000 if most == 1 else round(_SLOTS * _SECONDS / cost))
        yield Trial(case, f"{_SLOTS:,} simulated slots", run, {"rows": rows, "cost": cost, "most": most})


class SimulatedExecutor(Executor):
    def __init__(self, seconds_per_row: float) -> None:
        self.busy_seconds = 0.0
        self._seconds_per_row = seconds_per_row
        self._free_at: list[float] = []
        self._replies: list[tuple[float, int, int, bytes]] = []
        self._order = itertools.count()

    def start(self, bootstrap: Callable[[], Callable[[bytes], bytes]], start_method: str | None) -> int:
        self._free_at.append(0.0)
        return len(self._free_at) - 1

    def send(self, slot: int, message: bytes) -> None:
        seconds, reply = 0.0, None
        if message[:1] == messages.RUN:
            _, start, stop, *_ = messages.decode(message)
            seconds = (stop - start) * self._seconds_per_row
            reply = messages.encode(messages.DONE, (stop, None, seconds))
        self.busy_seconds += seconds
        due = self._free_at[slot] = max(self._free_at[slot], time.monotonic()) + seconds
        heapq.heappush(self._replies, (due, next(self._order), slot, reply or messages.encode(messages.READY, True)))

    def wait(self, slots: Sequence[int], timeout: float) -> list[tuple[int, bytes]]:
        pause = min(timeout, self._replies[0][0] - time.monotonic()) if self._replies else timeout
        if pause > 0:
            time.sleep(pause)
        news, now = [], time.monotonic()
        while self._replies and self._replies[0][0] <= now:
            news.append(heapq.heappop(self._replies)[2:])
        return news

    def kill(self, slot: int) -> None:
        self._free_at[slot] = 0.0


class _Rows(Job):
    def __init__(self, max_units: int) -> None:
        self.max_units = max_units

    def roots(self) -> Mapping[str, object]:
        return {}

    def open(self, worker: Any) -> Any:
        raise AssertionError("a simulated slot opens no job")

    def locate(self, task: Any, mark: int) -> str:
        return f"row {mark:,}"


def run(bench: Bench, rows: int, cost: float, most: int) -> None:
    with SimulatedExecutor(cost) as executor:
        began, cpu = time.perf_counter(), time.process_time()
        with Scheduler(_Rows(most), RunOptions(num_proc=_SLOTS, backend=executor), rows) as scheduler:
            done = [(task.start, task.stop) for task, _ in completed(scheduler, [Task(0, rows)])]
        seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    starts, stops = zip(*sorted(done), strict=True)
    if (*starts, rows) != (0, *stops):
        raise AssertionError("rows were lost or computed twice")
    notes = {
        "rows": f"{rows:,}",
        "tasks a second": f"{len(done) / seconds:,.0f}",
        "workers idle": f"{1 - executor.busy_seconds / (seconds * _SLOTS):.1%}",
        "driver busy": f"{cpu / seconds:.0%}",
    }
    bench.report([seconds], notes=notes)

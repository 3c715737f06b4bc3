"""The real scheduler on simulated workers: `python -m bench.simulation --slots 1000`.

A worker is a timer, so this shows what one driver can sustain. It leaves out the network, Ray and the result store.
"""

import argparse
import heapq
import itertools
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from parmap.execution import Executor, Job, RangeSource, Run, RunOptions, Task, Worker, worker


@dataclass(eq=False)
class Slot:
    free: float = 0.0
    busy: float = 0.0


class SimulatedExecutor(Executor):
    def __init__(self, unit_seconds: float) -> None:
        self.slots: list[Slot] = []
        self._unit_seconds = unit_seconds
        self._replies: list[tuple[float, int, Slot, bytes]] = []
        self._serials = itertools.count()

    def start(self, bootstrap: Callable[[], Callable[[bytes], bytes]], start_method: str | None) -> Slot:
        self.slots.append(Slot())
        return self.slots[-1]

    def send(self, slot: Slot, message: bytes) -> None:
        due = max(slot.free, time.monotonic())
        reply = worker.encode(worker.READY, True)
        if message[:1] == worker.RUN:
            task = Task(*worker.decode(message)[1:])
            seconds = (task.stop - task.start) * self._unit_seconds
            slot.busy += seconds
            due = slot.free = due + seconds
            reply = worker.encode(worker.DONE, (task.stop, None, seconds))
        heapq.heappush(self._replies, (due, next(self._serials), slot, reply))

    def wait(self, slots: Sequence[Slot], timeout: float) -> Iterable[tuple[Slot, bytes]]:
        time.sleep(max(0, min(timeout, self._replies[0][0] - time.monotonic())) if self._replies else timeout)
        now, news = time.monotonic(), []
        while self._replies and self._replies[0][0] <= now:
            news.append(heapq.heappop(self._replies)[2:])
        return news

    def kill(self, slot: Slot) -> None:
        pass

    def beside(self, slot: Slot, function: Callable[[], Any]) -> None:
        return None


class Nothing(Job):
    def roots(self) -> Mapping[str, object]:
        return {}

    def open(self, worker: Worker) -> Callable[[Task], tuple[int, Any]]:
        raise NotImplementedError("a simulated worker loads no job")

    def locate(self, task: Task, mark: int) -> str:
        return f"row {mark:,}"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.simulation", description=__doc__)
    parser.add_argument("--slots", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=10, help="the work for each slot (default: 10)")
    parser.add_argument("--row-seconds", type=float, default=0.001, help="the cost of a row (default: 0.001)")
    args = parser.parse_args(argv)

    rows = round(args.slots * args.seconds / args.row_seconds)
    with SimulatedExecutor(args.row_seconds) as executor:
        began, cpu = time.monotonic(), time.process_time()
        with Run(Nothing(), RangeSource([(0, rows)]), RunOptions(args.slots, executor)) as run:
            sizes = [task.stop - task.start for task, _ in run]
        seconds, cpu = time.monotonic() - began, time.process_time() - cpu
    idle = 1 - sum(slot.busy for slot in executor.slots) / (len(executor.slots) * seconds)
    print(f"simulation: {len(executor.slots):,} slots, {sum(sizes):,} rows, {len(sizes):,} tasks, {seconds:.1f} s")
    print(f"the driver ran {len(sizes) / seconds:,.0f} tasks a second, or {len(sizes) / cpu:,.0f} a second of its CPU")
    print(f"the workers were idle for {idle:.1%} of the time")
    return int(sum(sizes) != rows)


if __name__ == "__main__":
    sys.exit(main())

"""The future of a task, and the queue in which tasks wait for a worker."""

import math
from bisect import insort
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from parmap.execution.interface.job import Task


@dataclass
class FaultHistory:
    """What has gone wrong in a task. The parts into which it is split after its first attempt share this."""

    skip: dict[int, str] = field(default_factory=dict)
    deaths: dict[tuple[str, int], int] = field(default_factory=dict)
    """How often a worker died at each mark, or at each unit where no mark is known."""
    done: set[int] = field(default_factory=set)
    """The units that came in a `Partial`."""


@dataclass(eq=False, repr=False)
class Future:
    """The result of the units from `start` to `stop`. As in asyncio, it never waits: `Scheduler.wait` does.

    A task is split when it is too large for one worker, returns early or kills its worker. This future then shrinks
    to the first part, and `rest` is the future of what follows. A task of one unit is never split.
    """

    number: int
    """Which submitted task it is a part of."""
    start: int
    stop: int
    items: Sequence[Any] | None
    rank: int | None
    """The worker that must run it, if any."""
    rest: "Future | None" = None
    error: BaseException | None = None
    is_cancelled: bool = False
    history: FaultHistory = field(default_factory=FaultHistory)
    failed_attempts: int = 0
    attempt_id: int = 0
    """The number by which a worker's status file names its latest attempt; 0 before the first."""
    sent_bytes: int = 0
    nbytes: int = 0
    """The size of its items and replies so far."""
    seconds: float = 0.0
    is_partial: bool = False
    """It holds what a paused task has finished. That task's own future is still to come."""
    _result: Any = None
    _is_done: bool = False

    @property
    def units(self) -> int:
        return self.stop - self.start

    @property
    def order(self) -> tuple[int, int]:
        return self.number, self.start

    def task(self, budget: float = math.inf) -> Task:
        return Task(self.start, self.stop, self.items, dict(self.history.skip), budget, frozenset(self.history.done))

    def done(self) -> bool:
        return self._is_done

    def result(self) -> Any:
        """Return the task's result, or raise its error."""
        if not self._is_done:
            raise RuntimeError(f"the task for units {self.start} to {self.stop} has not finished")
        if self.error is not None:
            raise self.error
        return self._result

    def finish(self, result: Any, error: BaseException | None) -> None:
        self._result, self.error, self._is_done = result, error, True

    def split(self, at: int) -> "Future":
        """Keep the units before `at`, and return a future for the others."""
        history = self.history if self.attempt_id else FaultHistory()
        self.rest = replace(self, start=at, history=history, nbytes=0, seconds=0.0)
        if self.items is not None:
            self.items, self.rest.items = self.items[: at - self.start], self.items[at - self.start :]
        self.stop = at
        return self.rest


class TaskQueue:
    """The tasks that no worker holds: those that wait, earliest first, and those that have just finished."""

    def __init__(self) -> None:
        self.waiting: dict[int | None, list[Future]] = {}
        """By the rank that they are kept for, or None. No list is empty."""
        self.units = 0
        """The units that wait for any worker."""
        self.finished: list[Future] = []

    def put(self, future: Future, rank: int | None = None) -> None:
        """Queue a task, for the first time or again. `rank` keeps it for one worker, for this attempt only."""
        if not future.is_cancelled:
            rank = future.rank if rank is None else rank
            insort(self.waiting.setdefault(rank, []), future, key=lambda queued: queued.order)
            self.units += future.units if rank is None else 0

    def take(self, ranks: Iterable[int], most_units: int) -> Future | None:
        """Return the earliest task that is kept for one of these ranks or for none. The latter is cut to size."""
        if not (choices := [rank for rank in (*ranks, None) if rank in self.waiting]):
            return None
        rank = min(choices, key=lambda choice: self.waiting[choice][0].order)
        future = self.waiting[rank][0]
        self._remove(future, rank)
        if rank is None and future.units > most_units:
            self.put(future.split(future.start + most_units))
        return future

    def cancel(self, future: Future | None) -> None:
        """Never hand out this task again, nor the parts that follow it."""
        while future is not None:
            future.is_cancelled = True
            for rank in [rank for rank, futures in self.waiting.items() if future in futures]:
                self._remove(future, rank)
            future = future.rest

    def finish(self, future: Future, result: Any = None, *, error: BaseException | None = None) -> None:
        if not future.is_cancelled:
            future.finish(result, error)
            self.finished.append(future)

    def _remove(self, future: Future, rank: int | None) -> None:
        self.waiting[rank].remove(future)
        self.units -= future.units if rank is None else 0
        if not self.waiting[rank]:
            del self.waiting[rank]

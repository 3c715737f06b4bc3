"""A run whose caller hands in tasks one by one and asks for each result, as the steps of a stream do.

Unlike in a `Run`, a task may be tied to one worker, and a failure ends nothing, since it belongs to a result that may
never be asked for.
"""

import heapq
from collections import defaultdict
from types import TracebackType
from typing import Any, Self

from parmap.execution.interface.job import Job, Task
from parmap.execution.interface.report import Report
from parmap.execution.options import RunOptions
from parmap.execution.scheduler.planning import make_plan
from parmap.execution.scheduler.scheduler import Scheduler
from parmap.execution.scheduler.task_queue import Cut, Piece
from parmap.execution.scheduler.task_sizer import TaskSizer


class _Tickets:
    """The ledger of a queue. Each task is one unit, whose number is its ticket."""

    def __init__(self) -> None:
        self.ranks: dict[int, int | None] = {}
        """The tickets whose results are wanted and have not come, with the worker that each is tied to."""
        self.results: dict[int, tuple[Any, BaseException | None]] = {}
        self.waiting: defaultdict[int | None, list[tuple[int, Piece]]] = defaultdict(list)

    def give_back(self, piece: Piece) -> None:
        if piece.start in self.ranks:
            heapq.heappush(self.waiting[self.ranks[piece.start]], (piece.start, piece))

    def take_for(self, *ranks: int) -> Piece | None:
        while heaps := [heap for rank in (*ranks, None) if (heap := self.waiting[rank])]:
            ticket, piece = heapq.heappop(min(heaps, key=lambda heap: heap[0][0]))
            if ticket in self.ranks:
                return piece
        return None

    def complete(self, piece: Piece, reached: int, result: Any) -> None:
        self._settle(piece, result, None)

    def fail(self, piece: Piece, error: BaseException) -> None:
        self._settle(piece, None, error)

    def _settle(self, piece: Piece, result: Any, error: BaseException | None) -> None:
        if piece.start in self.ranks:
            del self.ranks[piece.start]
            self.results[piece.start] = result, error


class Queue:
    """Use it in a `with` block, with options that ask for one worker or more."""

    def __init__(self, job: Job, options: RunOptions) -> None:
        plan = make_plan(options)
        self._tickets = _Tickets()
        self._scheduler = Scheduler(job, options, plan, self._tickets, TaskSizer(job, workers=max(plan.workers, 1)))
        self._issued = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        self._scheduler.close(kind)

    def report(self) -> Report:
        return self._scheduler.report()

    def submit(self, item: object, rank: int | None = None) -> int:
        """Queue a task of one item, for any worker or for the one of this rank, and return its ticket."""
        ticket, self._issued = self._issued, self._issued + 1
        self._tickets.ranks[ticket] = rank
        self._tickets.give_back(Piece(Cut(ticket, Task(ticket, ticket + 1, [item]), ticket), ticket, ticket + 1))
        self._dispatch()
        return ticket

    def is_done(self, ticket: int) -> bool:
        return ticket in self._tickets.results

    def poll(self) -> None:
        """Take in the results that have come and hand out more work, without waiting."""
        self._step(block=False)
        self._dispatch()

    def wait(self) -> None:
        """Wait until something has happened, such as a result."""
        self._step()

    def result(self, ticket: int) -> Any:
        """Wait for a task, and return its result or raise its failure."""
        while not self.is_done(ticket):
            self._step()
        self._dispatch()
        result, error = self._tickets.results.pop(ticket)
        if error is not None:
            raise error
        return result

    def cancel(self, ticket: int) -> None:
        self._tickets.ranks.pop(ticket, None)
        self._tickets.results.pop(ticket, None)

    def _step(self, *, block: bool = True) -> None:
        self._dispatch()
        if self._tickets.ranks:
            self._scheduler.listen(block=block)

    def _dispatch(self) -> None:
        tickets, scheduler = self._tickets, self._scheduler
        absent = [hand for hand in scheduler.hands if not hand.ready]
        late = [hand.rank for hand in absent if scheduler.is_late(hand)]
        stands_in_for = self._stand_ins(late) if late else {}
        # A second task would wait behind a slow first one, while a worker that is still starting could take it.
        for hands in scheduler.hungry if len(late) == len(absent) else scheduler.hungry[:1]:
            for hand in list(hands):
                if piece := tickets.take_for(hand.rank, *stands_in_for.get(hand.rank, ())):
                    scheduler.assign(hand, piece)
        for rank in list(scheduler.vacant):
            if tickets.waiting[rank] or len(tickets.ranks) > len(scheduler.hands):
                scheduler.hire({rank: None})

    def _stand_ins(self, late: list[int]) -> dict[int, list[int]]:
        """Deal out the ranks of workers that may never start. Each stays with one worker, where its file is open."""
        ready = sorted(hand.rank for hand in self._scheduler.hands if hand.ready)
        return {own: [rank for rank in late if rank % len(ready) == index] for index, own in enumerate(ready)}

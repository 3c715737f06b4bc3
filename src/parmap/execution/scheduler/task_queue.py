"""The work that is not yet delivered: what to hand out next, and which results may leave."""

import heapq
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from parmap.execution.interface.job import Task
from parmap.execution.scheduler.sources import Source


@dataclass(eq=False)
class Cut:
    """One draw from the source. It may be run in several pieces, which share what is known of its faults."""

    number: int
    task: Task
    delivered: int
    """In order, the unit whose result leaves next."""
    results: dict[int, tuple[Task, Any]] = field(default_factory=dict)
    skip: dict[int, str] = field(default_factory=dict)
    deaths: dict[tuple[str, int], int] = field(default_factory=dict)


@dataclass(frozen=True)
class Piece:
    cut: Cut
    start: int
    stop: int
    deaths: int = 0

    @property
    def units(self) -> int:
        return self.stop - self.start

    @property
    def order(self) -> tuple[int, int]:
        return self.cut.number, self.start

    def task(self, budget: float = float("inf")) -> Task:
        whole = self.cut.task
        items = whole.items
        if items is not None and self.units < len(items):
            items = items[self.start - whole.start : self.stop - whole.start]
        return Task(self.start, self.stop, items, dict(self.cut.skip), budget)


class Ledger(Protocol):
    """Where the scheduler tells what came of a piece."""

    def complete(self, piece: Piece, reached: int, result: Any) -> None:
        """Take the result of the units before `reached`."""

    def fail(self, piece: Piece, error: BaseException) -> None:
        """Take an error that no retry would mend."""

    def give_back(self, piece: Piece) -> None:
        """Take back work that must be handed out again."""


class TaskQueue:
    """Cuts tasks on demand, takes back what was not done, and releases results in order if asked to."""

    def __init__(self, source: Source, *, ordered: bool, window: int) -> None:
        self._source = source
        self._ordered = ordered
        self._window = window
        self._cuts = 0
        self._open_cuts: deque[Cut] = deque()
        self._returned: list[tuple[tuple[int, int], Piece]] = []
        self._returned_units = 0
        self._unfinished_units = 0
        self._limit: tuple[int, int] | None = None
        self._failed: Piece | None = None
        self.error: BaseException | None = None
        """That of the earliest piece that failed."""
        self.exhausted = False
        self.source_error: Exception | None = None
        self.ready: deque[tuple[Task, Any]] = deque()

    @property
    def finished(self) -> bool:
        return self.exhausted and not self._unfinished_units

    @property
    def has_work(self) -> bool:
        """Tell whether anything may still be handed out."""
        return bool(self._returned) or not self.exhausted

    @property
    def remaining(self) -> int | None:
        """Return the units that no worker has, if that is known."""
        uncut = 0 if self.exhausted else self._source.remaining
        return None if uncut is None else uncut + self._returned_units

    def take(self, units: int) -> Piece | None:
        """Return the earliest work that no worker has, or None if there is none or the consumer is behind."""
        if self._returned:
            if self._limit is not None and self._returned[0][0] >= self._limit:
                return None
            _, piece = heapq.heappop(self._returned)
            self._returned_units -= piece.units
            if piece.units > units:
                self.give_back(replace(piece, start=piece.start + units))
                piece = replace(piece, stop=piece.start + units)
            return piece
        if self.exhausted or self._limit is not None or len(self._open_cuts) + len(self.ready) >= self._window:
            return None
        try:
            task = self._source.cut(units)
        except Exception as error:
            task, self.source_error = None, error
        if task is None:
            self.exhausted = True
            return None
        cut = Cut(self._cuts, task, task.start)
        self._cuts += 1
        self._unfinished_units += task.stop - task.start
        if self._ordered:
            self._open_cuts.append(cut)
        return Piece(cut, task.start, task.stop)

    def give_back(self, piece: Piece) -> None:
        heapq.heappush(self._returned, (piece.order, piece))
        self._returned_units += piece.units

    def complete(self, piece: Piece, reached: int, result: Any) -> None:
        if not piece.start < reached <= piece.stop:
            raise RuntimeError(f"a task for units {piece.start} to {piece.stop} claims to have reached {reached}")
        if reached < piece.stop:
            self.give_back(replace(piece, start=reached))
            piece = replace(piece, stop=reached)
        self._unfinished_units -= piece.units
        if not self._ordered:
            self.ready.append((piece.task(), result))
            return
        piece.cut.results[piece.start] = piece.task(), result
        while self._open_cuts and (head := self._open_cuts[0]).delivered in head.results:
            self.ready.append(head.results.pop(head.delivered))
            head.delivered = self.ready[-1][0].stop
            if head.delivered == head.task.stop:
                self._open_cuts.popleft()

    def fail(self, piece: Piece, error: BaseException) -> None:
        """Keep the earliest error, and hand out nothing more but what must come before it."""
        if self._failed is None or piece.order < self._failed.order:
            self._failed, self.error = piece, error
            self._limit = piece.order if self._ordered else (-1, 0)

    @property
    def error_is_next(self) -> bool:
        """Tell whether a piece has failed, and all the results that come before it have been released."""
        if (piece := self._failed) is None:
            return False
        return not self._ordered or (self._open_cuts[0] is piece.cut and piece.cut.delivered == piece.start)

"""Reads a list of parts (blocks, or whole streams) in order, one at a time or several in turns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from parmap.stream.core.cursor import Cursor, Span, State


@dataclass
class _Lane:
    place: int
    """Which part it reads, counted in the order in which parts are opened."""
    cursor: Cursor


class RoundRobinCursor(Cursor):
    """Each of `lanes` reads one part, `turn(part)` rows at a time, and takes the next unread part when that ends.

    `ahead` more parts are opened early, for cursors that start to fetch when they are made.
    """

    def __init__(
        self,
        order: Sequence[int],
        open_part: Callable[[int, State], Cursor],
        state: State,
        *,
        lanes: int = 1,
        turn: Callable[[int], int] | None = None,
        ahead: int = 0,
    ) -> None:
        super().__init__(state)
        self._order, self._open_part, self._turn, self._ahead = order, open_part, turn, ahead
        first = range(min(lanes, len(order)))
        self._unopened: list[tuple[int, State]] = state["open"] if state else [(place, None) for place in first]
        self._next: int = state["next"] if state else len(first)
        self._current: int = state["lane"] if state else 0
        self._used: int = state["used"] if state else 0
        self._lanes: list[_Lane] = []
        self._early: dict[int, Cursor] = {}

    async def _produce(self, want: int) -> Span | None:
        if self._unopened:
            self._lanes = [_Lane(place, self._open_part(self._order[place], state)) for place, state in self._unopened]
            self._unopened = []
            self._open_ahead()
        while self._lanes:
            lane = self._lanes[self._current]
            left = want if self._turn is None else self._turn(self._order[lane.place]) - self._used
            if left <= 0:
                self._current, self._used = (self._current + 1) % len(self._lanes), 0
            elif span := await lane.cursor.pull(min(want, left)):
                return self._labelled(span)
            else:
                self._replace(lane)
        return None

    def _open_ahead(self) -> None:
        for place in range(self._next, min(self._next + self._ahead, len(self._order))):
            if place not in self._early:
                self._early[place] = self._open_part(self._order[place], None)

    def _replace(self, lane: _Lane) -> None:
        lane.cursor.close()
        self._used = 0
        if self._next < len(self._order):
            lane.place, self._next = self._next, self._next + 1
            early = self._early.pop(lane.place, None)
            lane.cursor = early or self._open_part(self._order[lane.place], None)
            self._open_ahead()
        else:
            del self._lanes[self._current]
            self._current = self._current if self._current < len(self._lanes) else 0

    def _labelled(self, span: Span) -> Span:
        bookmarks = [(lane.place, lane.cursor.bookmark) for lane in self._lanes]
        current, used, upcoming, after = self._current, self._used, self._next, span.after
        self._used += len(span.rows)

        def state(count: int) -> State:
            opened = [[place, after(count) if i == current else mark()] for i, (place, mark) in enumerate(bookmarks)]
            return {"open": opened, "next": upcoming, "lane": current, "used": used + count}

        return Span(span.rows, state)

    def close(self) -> None:
        for cursor in [*(lane.cursor for lane in self._lanes), *self._early.values()]:
            cursor.close()

"""Reads a list of parts (blocks, or whole streams) in order, one at a time or several in turns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from parmap.stream.core.cursor import Cursor, RowRun, State


@dataclass
class _OpenPart:
    place: int
    """Which part it is, counted in the order in which parts are opened."""
    cursor: Cursor


class RoundRobinCursor(Cursor):
    """Reads `max_open` parts in turns, `turn(part)` rows at a time. The next unread part replaces one that ends.

    `ahead` more parts are opened early, for cursors that start to fetch when they are made.
    """

    def __init__(
        self,
        order: Sequence[int],
        open_part: Callable[[int, State], Cursor],
        state: State,
        *,
        max_open: int = 1,
        turn: Callable[[int], int] | None = None,
        ahead: int = 0,
    ) -> None:
        super().__init__(state)
        self._order, self._open_part, self._turn, self._ahead = order, open_part, turn, ahead
        first = range(min(max_open, len(order)))
        self._unopened: list[tuple[int, State]] = state["open"] if state else [(place, None) for place in first]
        self._next: int = state["next"] if state else len(first)
        self._current: int = state["lane"] if state else 0
        """Which of the open parts has its turn. Users store states, so the key cannot change."""
        self._used: int = state["used"] if state else 0
        self._open: list[_OpenPart] = []
        self._early: dict[int, Cursor] = {}

    async def _produce(self, want: int) -> RowRun | None:
        if self._unopened:
            self._open = [
                _OpenPart(place, self._open_part(self._order[place], state)) for place, state in self._unopened
            ]
            self._unopened = []
            self._open_ahead()
        while self._open:
            part = self._open[self._current]
            left = want if self._turn is None else self._turn(self._order[part.place]) - self._used
            if left <= 0:
                self._current, self._used = (self._current + 1) % len(self._open), 0
            elif run := await part.cursor.pull(min(want, left)):
                return self._labelled(run)
            else:
                self._replace(part)
        return None

    def _open_ahead(self) -> None:
        for place in range(self._next, min(self._next + self._ahead, len(self._order))):
            if place not in self._early:
                self._early[place] = self._open_part(self._order[place], None)

    def _replace(self, part: _OpenPart) -> None:
        part.cursor.close()
        self._used = 0
        if self._next < len(self._order):
            part.place, self._next = self._next, self._next + 1
            early = self._early.pop(part.place, None)
            part.cursor = early or self._open_part(self._order[part.place], None)
            self._open_ahead()
        else:
            del self._open[self._current]
            self._current = self._current if self._current < len(self._open) else 0

    def _labelled(self, run: RowRun) -> RowRun:
        bookmarks = [(part.place, part.cursor.bookmark) for part in self._open]
        current, used, upcoming, after = self._current, self._used, self._next, run.after
        self._used += len(run.rows)

        def state(count: int) -> State:
            opened = [[place, after(count) if i == current else mark()] for i, (place, mark) in enumerate(bookmarks)]
            return {"open": opened, "next": upcoming, "lane": current, "used": used + count}

        return RowRun(run.rows, state)

    def close(self) -> None:
        for cursor in [*(part.cursor for part in self._open), *self._early.values()]:
            cursor.close()

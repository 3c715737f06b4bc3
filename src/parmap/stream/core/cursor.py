"""The iterator of one step. It hands out runs of rows, and each run can tell the step's state after any of its rows.

A state is plain JSON, and None is the start. States are worked out only when asked for, so a run carries a function
and iteration pays nothing for being resumable. Those functions hold counters and other such functions, never rows.

A pull is a coroutine, so that a prefetch can be put off. The rows that it waits for may never come, as behind an
endless filter, and a later step may have rows to hand out meanwhile. There is no event loop: a cursor awaits a `Pause`,
and whoever called `resume` decides when it goes on.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Coroutine, Generator, Iterable, Sequence
from enum import Enum, auto
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

from parmap.errors import DataFileError
from parmap.stream.core.rows import Row, Rows, each_dict, joined

T = TypeVar("T")
State = Any
Bookmark = Callable[[], State]

MOST_ROWS = 1024
"""The longest run that a step asks of its input, unless one of its units is longer."""
TASK_SECONDS = 0.05
"""How long the work on one run should take."""


class Pause(Enum):
    """Why a pull has stopped for now."""

    FOR_WORKERS = auto()
    """It cannot go on before a task has finished."""
    NO_ROWS_YET = auto()
    """It can go on at once, but its last run of input gave no rows."""

    def __await__(self) -> Generator["Pause", None, None]:
        yield self


def resume(pull: Coroutine[Any, Any, T]) -> T | Pause:
    """Run a pull up to its result or its next pause."""
    try:
        pause: Pause = pull.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    return pause


class RowRun(NamedTuple):
    """One row or more."""

    rows: Rows
    after: Callable[[int], State]
    """The state once this many of the rows, one at least, are handed out."""


def fixed(state: State) -> Bookmark:
    return lambda: state


class Cursor(ABC):
    """A subclass makes runs of any length. This class cuts and joins them to what the next step asks for."""

    def __init__(self, state: State) -> None:
        self.bookmark = fixed(state)
        """The state after the last row that was handed out."""
        self._run: RowRun | None = None
        self._given = 0
        self._has_ended = False

    @abstractmethod
    async def _produce(self, want: int) -> RowRun | None:
        """Return the next rows, or None at the end. Work on more than `want` rows may be wasted."""

    @abstractmethod
    def close(self) -> None: ...

    def expect_at_most(self, count: int) -> None:  # noqa: B027
        """Learn, before the first pull, that no more rows than this will be asked for."""

    async def discard(self, count: int) -> int:
        """Pass over up to `count` rows before the first pull, and return how many: 0 only at the end."""
        run = await self.pull(min(count, MOST_ROWS))
        return len(run.rows) if run else 0

    async def pull(self, want: int, unit: int = 1) -> RowRun | None:
        """Return whole units: one at least, and up to `want` rows. Only the last run can end in a short unit."""
        want = max(want, unit)
        if not (ready := await self._fill(want)):
            return None
        if ready >= unit:
            run = self._cut(min(want, ready) // unit * unit)
        else:
            parts, missing = [], unit
            while missing and (ready := await self._fill(missing)):
                parts.append(self._cut(min(missing, ready)))
                missing -= len(parts[-1].rows)
            run = join_runs(parts)
        self.bookmark = partial(run.after, len(run.rows))
        return run

    async def pull_dicts(self, want: int) -> tuple[Iterable[Row], Callable[[int], State]] | None:
        """Like `pull`, for the last step of a plan, which may work on each row only when it is reached."""
        run = await self.pull(want)
        return run and (each_dict(run.rows), run.after)

    async def _fill(self, want: int) -> int:
        if self._run is None and not self._has_ended:
            self._run, self._given = await self._produce(min(want, MOST_ROWS)), 0
            self._has_ended = self._run is None
        return 0 if self._run is None else len(self._run.rows) - self._given

    def _cut(self, count: int) -> RowRun:
        assert self._run is not None
        run, start = self._run, self._given
        self._given += count
        if self._given == len(run.rows):
            self._run = None
            if not start:
                return run
        return RowRun(run.rows[start : start + count], shifted(run.after, start))


class OneInputCursor(Cursor):
    def __init__(self, source: Cursor, state: State) -> None:
        super().__init__(state)
        self._input = source

    def close(self) -> None:
        self._input.close()


def shifted(after: Callable[[int], State], offset: int) -> Callable[[int], State]:
    return (lambda count: after(offset + count)) if offset else after


def join_runs(parts: Sequence[RowRun]) -> RowRun:
    afters = [part.after for part in parts]
    edges = [0, *accumulate(len(part.rows) for part in parts)]

    def after(count: int) -> State:
        index = bisect_left(edges, count) - 1
        return afters[index](count - edges[index])

    return RowRun(joined([part.rows for part in parts]), after)


def shorter_than_before(what: str) -> DataFileError:
    return DataFileError(
        f"The stream cannot go on from where it was: {what} has fewer rows than before. Its data has changed, or a "
        "generator or function gives other rows at each run. Give a random map or filter a seed=."
    )

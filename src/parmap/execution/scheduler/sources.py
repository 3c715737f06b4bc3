"""What tasks are cut from."""

import contextlib
import time
from collections import deque
from collections.abc import Iterable, Sized
from typing import Any, Protocol

from parmap.execution.interface.job import Task

# A slow iterable must not hold back the items that it has already given.
_PULL_SECONDS = 0.02


class Source(Protocol):
    remaining: int | None
    """The units not yet cut, if that is known."""

    def cut(self, units: int) -> Task | None:
        """Return the next run of at most this many units, or None at the end."""


class RangeSource:
    """Units that a worker finds by their numbers. No task spans two ranges."""

    def __init__(self, ranges: Iterable[tuple[int, int]]) -> None:
        self._ranges = deque((start, stop) for start, stop in ranges if start < stop)
        self.remaining: int | None = sum(stop - start for start, stop in self._ranges)

    def cut(self, units: int) -> Task | None:
        if not self.remaining:
            return None
        start, end = self._ranges.popleft()
        stop = min(start + units, end)
        if stop < end:
            self._ranges.appendleft((stop, end))
        self.remaining -= stop - start
        return Task(start, stop)


class ItemSource:
    """Items that travel with their tasks, drawn from an iterable only as they are needed."""

    def __init__(self, iterable: Iterable[Any]) -> None:
        self.remaining: int | None = None
        with contextlib.suppress(TypeError, OverflowError):  # A torch loader has __len__ even where it has no length.
            self.remaining = len(iterable) if isinstance(iterable, Sized) else None
        self._iterator = iter(iterable)
        self._position = 0
        self._error: Exception | None = None

    def cut(self, units: int) -> Task | None:
        """Return the next items. If the iterable raises, the items before that come first."""
        items: list[Any] = []
        deadline = time.monotonic() + _PULL_SECONDS
        try:
            for item in self._iterator:
                items.append(item)
                if len(items) == units or time.monotonic() > deadline:
                    break
            else:
                self._iterator = iter(())
        except Exception as error:
            self._iterator, self._error = iter(()), error
        if not items:
            if self._error is not None:
                raise self._error
            return None
        if self.remaining is not None:
            self.remaining = max(self.remaining - len(items), 0)
        start = self._position
        self._position += len(items)
        return Task(start, self._position, items)

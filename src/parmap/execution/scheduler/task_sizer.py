"""How large the next task should be. Pure arithmetic on what earlier tasks cost."""

import math

# Below this a task's fixed cost starts to count, so the tail is cut no finer.
_LEAST_SECONDS = 0.005
_LEAST_BUDGET = 0.02
_MOST_BYTES = 8 << 20


class TaskSizer:
    """Starts at `first` units, grows to tasks of `seconds`, and shrinks again as the work runs out.

    A task is at most `growth` times as large as one that was measured. `min_units` is for calls that overlap; where
    the `total` is known, it yields to an even share for each of the `workers`. `least_seconds` is for workers whose
    tasks have a high fixed cost: no task is planned shorter.
    """

    def __init__(
        self,
        seconds: float = math.inf,
        *,
        max_units: int,
        min_units: int = 1,
        first: int = 1,
        growth: int = 8,
        workers: int = 1,
        total: int | None = None,
        least_seconds: float = 0.0,
    ) -> None:
        self._seconds, self._max_units = max(seconds, 2 * least_seconds), max_units
        self._least_seconds = max(least_seconds, _LEAST_SECONDS)
        self._least_budget = max(2 * least_seconds, _LEAST_BUDGET)
        self._first, self._growth, self._workers = min(first, max_units), growth, workers
        self._overlapping = min(min_units, max_units)
        # Calls that overlap take as long in a small task as in a full one, so the tail is not cut finer.
        self._round = _even_part(total, self._overlapping, workers) if total else self._overlapping
        self.floor = 1
        """The units that make a task's fixed cost worth paying. It yields to an even share of what remains."""
        self.reset()

    def reset(self) -> None:
        """Forget what was measured, and start small again."""
        self._cost: float | None = None
        self._bytes_per_unit = 0.0
        self._ceiling = 1.0

    def record(self, units: int, seconds: float, nbytes: int = 0) -> None:
        """Learn from a task that did this many units, and moved this many bytes."""
        self._cost = max(seconds, 1e-7) / units
        self._bytes_per_unit = nbytes / units
        # A short remainder says nothing against large tasks; only slow units lower the ceiling.
        self._ceiling = max(units * self._growth, min(self._ceiling, self._seconds / self._cost * self._growth))

    def units(self, remaining: int | None = None) -> int:
        """Return the size of the next task, given the units that no worker has yet."""
        floor = self.floor if self.floor > self._overlapping else 1
        if remaining is not None:
            floor = min(floor, -(-remaining // self._workers))
        return max(1, floor, self._round, self._units_by_cost(remaining))

    def _units_by_cost(self, remaining: int | None) -> int:
        if self._cost is None:
            return self._first if remaining is None else min(remaining // (2 * self._workers), self._first)
        units = min(self._seconds / self._cost, self._ceiling, self._max_units)
        if self._bytes_per_unit:
            units = min(units, _MOST_BYTES / self._bytes_per_unit)
        if remaining is not None and self._workers > 1:
            units = min(units, max(remaining / (2 * self._workers), self._least_seconds / self._cost))
        return int(units)

    def budget(self, units: int) -> float:
        """Return the seconds after which a task should give the rest of its units back, as they proved slow."""
        return min(max(2 * units * (self._cost or 0), self._least_budget), 2 * self._seconds)

    def worth_queueing(self, remaining: int | None) -> bool:
        """Tell whether a busy worker should get its next task now. Near the end, another may be free sooner.

        Behind a slow unit the task might wait long, to save a round trip that is nothing beside it.
        """
        if self._cost is None or self._cost > 2 * self._seconds:
            return False
        return remaining is None or self._workers == 1 or remaining >= 2 * self._workers * self.units(remaining)


def _even_part(total: int, most: int, workers: int) -> int:
    """Return the size, up to `most`, that gives each worker the same number of tasks, and as few as can be."""
    rounds = -(-total // (most * workers))
    return -(-total // (rounds * workers))

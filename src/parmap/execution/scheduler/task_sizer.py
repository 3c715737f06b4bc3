"""How large the next task should be. Pure arithmetic on what earlier tasks cost."""

from parmap.execution.interface.job import Job

_GROWTH = 8
_FIRST_UNITS = 32
# Below this a task's fixed cost starts to count, so the tail is cut no finer.
_LEAST_SECONDS = 0.005
_LEAST_BUDGET = 0.02
_MOST_BYTES = 8 << 20


class TaskSizer:
    """Starts small, grows to tasks of the job's `pace`, and shrinks again as the work runs out."""

    def __init__(self, job: Job, *, workers: int, eager: bool = False, total: int | None = None) -> None:
        """`eager` is for a consumer that waits for the first result, which should then be one unit."""
        self._pace = job.pace
        self._overlapping = min(job.min_units, job.max_units)
        # Calls that overlap take as long in a small task as in a full one, so the tail is not cut finer.
        self._round = _even_part(total, self._overlapping, workers) if total else self._overlapping
        self.min_units = 1
        """A floor that spreads a task's fixed cost. It yields to an even share of what remains."""
        self._max_units = job.max_units
        self._workers = workers
        self._eager = eager
        self._ceiling = 1
        self._bytes_per_unit = 0.0
        self.cost: float | None = None
        """Seconds for one unit, in the latest task."""

    def record(self, units: int, seconds: float, size: int) -> None:
        """Learn from a task that did this many units, and moved this many bytes."""
        self.cost = max(seconds, 1e-7) / units
        self._bytes_per_unit = size / units
        # A short remainder says nothing against large tasks; only slow units lower the ceiling.
        self._ceiling = max(units * _GROWTH, min(self._ceiling, int(self._pace / self.cost) * _GROWTH))

    def units(self, remaining: int | None) -> int:
        """Return the size of the next task, given the units that no worker has yet."""
        floor = self.min_units if self.min_units > self._overlapping else 1
        if remaining is not None:
            floor = min(floor, -(-remaining // self._workers))
        return max(floor, self._round, self._units_by_cost(remaining))

    def _units_by_cost(self, remaining: int | None) -> int:
        if self.cost is None:
            if self._eager or remaining is None:
                return 1
            return max(1, min(remaining // (2 * self._workers), _FIRST_UNITS, self._max_units))
        units = min(self._pace / self.cost, self._ceiling, self._max_units)
        if self._bytes_per_unit:
            units = min(units, _MOST_BYTES / self._bytes_per_unit)
        if remaining is not None and self._workers > 1:
            units = min(units, max(remaining / (2 * self._workers), _LEAST_SECONDS / self.cost))
        return max(1, int(units))

    def budget(self, units: int) -> float:
        """Return the seconds after which a task should give the rest of its units back, as they proved slow."""
        return min(max(2 * units * (self.cost or 0), _LEAST_BUDGET), 2 * self._pace)

    def worth_queueing(self, remaining: int | None) -> bool:
        """Tell whether a busy worker should get its next task now. Near the end, another may be free sooner.

        Behind a slow unit the task might wait long, to save a round trip that is nothing beside it.
        """
        if self.cost is None or self.cost > 2 * self._pace:
            return False
        return remaining is None or self._workers == 1 or remaining >= 2 * self._workers * self.units(remaining)


def _even_part(total: int, most: int, workers: int) -> int:
    """Return the size, up to `most`, that gives each worker the same number of tasks, and as few as can be."""
    rounds = -(-total // (most * workers))
    return -(-total // (rounds * workers))

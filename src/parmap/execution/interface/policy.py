"""The keywords for calls that cost money: which failures are tried again, and how many calls may run or start."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

RetryOn = type[Exception] | Iterable[type[Exception]] | None

# Of an async function in one worker, as in HF.
MAX_CONCURRENT_CALLS = 1000
_GRACE_SECONDS, _PAID_GRACE_SECONDS = 2.0, 30.0


@dataclass(frozen=True)
class CallPolicy:
    """The limits hold over all workers. Each worker keeps to a fixed share, so workers need no contact."""

    retry_on: tuple[type[Exception], ...] = ()
    max_concurrency: int | None = None
    rate_limit: float | None = None

    @classmethod
    def of(cls, retry_on: RetryOn, max_concurrency: int | None, rate_limit: float | None) -> "CallPolicy":
        """Check the user's keywords."""
        classes: Any = () if retry_on is None else tuple(retry_on) if isinstance(retry_on, Iterable) else (retry_on,)
        if not all(isinstance(it, type) and issubclass(it, Exception) for it in classes):
            raise TypeError(f"retry_on must be a subclass of Exception or a tuple of them, not {retry_on!r}")
        if not _is_limit(max_concurrency, Integral):
            raise ValueError(f"max_concurrency must be None or a whole number from 1 up, not {max_concurrency!r}")
        if not _is_limit(rate_limit, Real):
            raise ValueError(f"rate_limit must be None or a number of calls a second above 0, not {rate_limit!r}")
        return cls(classes, max_concurrency and int(max_concurrency), rate_limit and float(rate_limit))

    def __bool__(self) -> bool:
        """Whether any keyword was given, which tells that the calls go to a service."""
        return bool(self.retry_on or self.max_concurrency or self.rate_limit)

    @property
    def grace(self) -> float:
        """The seconds that calls in flight get to finish and be saved, once another has failed."""
        return _PAID_GRACE_SECONDS if self else _GRACE_SECONDS

    def for_loader_worker(self, index: int, count: int) -> "CallPolicy":
        """Return the part of the limits that falls to one process of a torch loader."""
        most, rate = self.max_concurrency, self.rate_limit
        if most is not None and most < count:
            raise ValueError(f"max_concurrency={most} cannot hold with {count} DataLoader workers. Lower num_workers.")
        return replace(self, max_concurrency=most and share(most, index, count), rate_limit=rate and rate / count)


def share(total: int, rank: int, workers: int) -> int:
    """Return one worker's part of a whole number."""
    return total // workers + (rank < total % workers)


def _is_limit(value: Any, number: type) -> bool:
    return value is None or (not isinstance(value, bool) and isinstance(value, number) and 0 < value < float("inf"))  # type: ignore[operator]

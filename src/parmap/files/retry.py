"""When a remote read is tried again, and how long it waits."""

import logging
import random
from collections.abc import Callable
from time import sleep
from typing import TypeVar

from parmap.errors import DataFileError

T = TypeVar("T")

WAITS = (0.05, 0.2, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0)
"""Seconds before each new try. A read that gains any bytes starts again from the first."""
LONGEST_RETRY_AFTER = 60.0

_logger = logging.getLogger(__name__)
# The global generator belongs to the user's function.
_jitter = random.SystemRandom()


class TransientError(Exception):
    """A failure that may pass. `tries` caps the tries for one that seldom does."""

    def __init__(self, cause: str, *, retry_after: float = 0.0, tries: int | None = None) -> None:
        super().__init__(cause)
        self.retry_after = retry_after
        self.tries = tries


class UnreachableError(DataFileError, ConnectionError):
    """A remote file could not be read, for a reason that says nothing about its content."""


def with_retries(attempt: Callable[[], T], name: str) -> T:
    """Call `attempt` until it raises no `TransientError`."""
    failures = 0
    while True:
        try:
            return attempt()
        except TransientError as error:
            failures += 1
            if failures > len(WAITS) or failures == error.tries:
                raise UnreachableError(f"{name} could not be read in {failures} tries. The last: {error}") from error
            wait = max(WAITS[failures - 1] * _jitter.uniform(0.75, 1.25), min(error.retry_after, LONGEST_RETRY_AFTER))
            level = logging.WARNING if wait > 1.5 else logging.INFO
            _logger.log(level, "Reading %s failed (%s). Trying again in %.1f s.", name, error, wait)
            sleep(wait)

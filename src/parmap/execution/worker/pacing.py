"""When a worker may start its next call: its share of `rate_limit`, and the waits between attempts."""

import math
import random
import time

from parmap.execution.interface.policy import CallPolicy, share
from parmap.execution.protocol.failures import add_note

# A call may start this many seconds after its turn. Turns are that much further apart, so no second gets too many.
_SLACK = 0.05
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 60.0
# The global generator may be seeded, and is watched.
_JITTER = random.SystemRandom()


class KnownFailureError(Exception):
    """The call crashed or timed out before, and is not made again."""


class RateShare:
    """One worker's turns to start a call. The turns of all workers come to at most `rate` in any second.

    Where each worker can have a whole number of starts in a second, it spaces them evenly. Else the workers go in
    the order of their ranks by the time of day, which is the one thing that all machines share.
    """

    def __init__(self, rate: float, rank: int, workers: int) -> None:
        self._takes_turns = workers > max(rate, 1)
        whole = math.floor(rate)
        own = rate / workers if self._takes_turns or not whole else share(whole, rank, workers) * rate / whole
        self._period = (1 + _SLACK) / own
        self._phase = self._period * rank / workers
        # The worker that this one replaces, or the last map, may have just started a call.
        self._next = time.monotonic() + (0 if self._takes_turns else min(self._period, 1))

    def take(self) -> float:
        """Take a turn and return 0, or return the seconds until the next one."""
        now = time.monotonic()
        if self._takes_turns:
            late = (time.time() - self._phase) % self._period
            if late > _SLACK or now < self._next:
                return self._period - late
            self._next = now + self._period / 2
        elif now < self._next:
            return self._next - now
        else:
            self._next = max(self._next, now - _SLACK) + self._period
        return 0


class Pacing:
    """One function's waits in one worker. It tells how long to wait; sync and async calls each do the waiting."""

    def __init__(self, policy: CallPolicy, retries: int, rank: int, workers: int) -> None:
        self._retry_on, self._retries = policy.retry_on, retries
        self._rate = None if policy.rate_limit is None else RateShare(policy.rate_limit, rank, workers)
        self.repeats = 0
        """How many calls were made again. Whoever reports them sets it back."""

    def until_turn(self) -> float:
        """Return 0 if a call may start now, and count it as started."""
        return 0 if self._rate is None else self._rate.take()

    def until_retry(self, error: Exception, attempts: int) -> float | None:
        """Return the wait after a call has failed this many times, or None if it is not tried again."""
        if not isinstance(error, self._retry_on) or isinstance(error, KnownFailureError):
            return None
        if attempts > self._retries:
            add_note(error, f"The call failed {attempts} times, with retries={self._retries}.")
            return None
        return min(_FIRST_WAIT * 2.0 ** min(attempts - 1, 32), _LONGEST_WAIT) * _JITTER.uniform(0.5, 1)

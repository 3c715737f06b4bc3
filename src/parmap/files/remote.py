"""A remote file that outlives its connections: after a break, or a fork, it goes on from the byte it had reached."""

import logging
import os
import random
from collections.abc import Callable
from time import sleep
from typing import NamedTuple, TypeVar

import xxhash

from parmap.alerts import warn
from parmap.errors import DataFileError
from parmap.files.datafile import DataFile, PositionedReader
from parmap.files.urls import redact

T = TypeVar("T")

WAITS = (0.05, 0.2, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0)
"""Seconds before each new try. A read that gains any bytes starts again from the first."""
LONGEST_RETRY_AFTER = 3600
_LONGEST_REQUEST = 64 << 20

_logger = logging.getLogger(__name__)
# The global generator belongs to the user's function.
_jitter = random.SystemRandom()


class TransientError(Exception):
    """A failure that may pass. `tries` caps the tries for one that seldom does."""

    def __init__(self, cause: str, *, tries: int | None = None) -> None:
        super().__init__(cause)
        self.tries = tries


class UnreachableError(DataFileError, ConnectionError):
    """A remote file could not be read, for a reason that says nothing about its content."""


def with_retries(attempt: Callable[[], T], name: str) -> T:
    """Call `attempt` until it raises no `TransientError`. urllib3 retries neither a body nor another protocol."""
    failures = 0
    while True:
        try:
            return attempt()
        except TransientError as error:
            cause, tries = str(error), error.tries
        failures += 1
        wait_to_retry(name, cause, failures, tries=tries)


def wait_to_retry(name: str, cause: str, failures: int, *, tries: int | None = None, asked: float = 0) -> None:
    """Wait longer after each failure, and at least as long as the server has asked. Raise when it is time to stop."""
    cause = redact(cause, name, {})
    if failures > len(WAITS) or (tries is not None and failures >= tries):
        raise UnreachableError(f"{name} could not be read in {failures} tries. The last: {cause}")
    if asked > LONGEST_RETRY_AFTER:
        raise UnreachableError(f"{name} could not be read: {cause}, and asks for a wait of over an hour.")
    wait = max(WAITS[failures - 1] * _jitter.uniform(0.75, 1.25), asked)
    level = logging.WARNING if wait > 1.5 else logging.INFO
    _logger.log(level, "Reading %s failed (%s). Trying again in %.1f s.", name, cause, wait)
    sleep(wait)


class Body(NamedTuple):
    """The answer to one request. `read` gives nothing at its end, and raises `TransientError` if it breaks."""

    read: Callable[[int], bytes]
    close: Callable[[], None]
    start: int
    stop: int | None
    size: int | None
    """That of the whole file, if this answer states it."""
    marks_end: bool = True
    """False where only the closing of the connection ends the body, so that a break looks the same."""


Request = Callable[[DataFile, int, int | None], Body]


class _Beginning:
    """The longest beginning of a file that any answer has given, as a digest.

    Where the server gives no version, only this shows that two answers are of one file and may be joined.
    """

    def __init__(self, file: DataFile) -> None:
        self._file = file
        self._length, self._digest = 0, xxhash.xxh3_64_digest(b"")
        self._given, self._hasher = 0, xxhash.xxh3_64()

    def add(self, offset: int, data: bytes) -> None:
        """Take the next bytes of an answer, and raise if they differ from an earlier answer's."""
        if not offset:
            self._given = 0
            self._hasher.reset()
        if offset != self._given:
            return
        again = max(0, self._length - offset)
        self._hasher.update(data[:again])
        self._given += len(data)
        if self._given >= self._length:
            if again and self._hasher.digest() != self._digest:
                raise self._file.changed(f"its first {self._length:,} bytes were others when they were sent again")
            self._hasher.update(data[again:])
            self._length, self._digest = self._given, self._hasher.digest()


class RemoteReader(PositionedReader):
    """Reads through `request(file, start, stop)`. `until` is where the caller expects to stop."""

    def __init__(self, file: DataFile, request: Request, until: int | None = None) -> None:
        super().__init__(file)
        self._request = request
        self._until = until
        self._body: Body | None = None
        self._body_position = 0
        self._run = 0
        """How many bytes were read since the last seek."""
        self._size = file.size
        self._furthest = 0
        self._seeming_end: int | None = None
        self._beginning = None if file.version else _Beginning(file)
        self._pid = os.getpid()

    def close(self) -> None:
        self._hang_up()
        super().close()

    def _hang_up(self) -> None:
        body, self._body = self._body, None
        if body is not None and self._pid == os.getpid():
            body.close()
        self._pid = os.getpid()

    def _read_some(self, size: int) -> bytes:
        if self._size is not None and self._position >= self._size:
            return b""
        try:
            return with_retries(lambda: self._attempt(size), self.file.name)
        except (DataFileError, OSError) as error:
            # The link may work only once, or make other content at each request. What came may well be whole.
            if self.file.version or self._position != self._seeming_end:
                raise
            self._size = self._position
            warn(
                f"{self.file.name} may be cut short after {self._position:,} bytes. Its server marks no end, and "
                f"asking again did not confirm this one: {error}"
            )
            return b""

    def _attempt(self, size: int) -> bytes:
        if self._position != self._body_position:
            self._run = 0
            if self.file.seekable or self._position < self._body_position:
                self._hang_up()
        if self._pid != os.getpid():
            self._hang_up()
        try:
            if self._body is None:
                self._body = self._request(self.file, self._position, self._stop_of_request(size))
                self._body_position = self._body.start
                if self._body.size is not None:
                    self._ends_at(self._body.size)
                    if self._position >= self._body.size:
                        return b""
            body = self._body
            # A server that ignores Range answers from the first byte.
            while self._body_position < self._position:
                if not self._take(body, min(self._position - self._body_position, 1 << 20)):
                    return b""
            data = self._take(body, size)
        except BaseException:
            self._hang_up()
            raise
        self._run += len(data)
        if self._body_position == body.stop:
            self._hang_up()
        return data

    def _take(self, body: Body, size: int) -> bytes:
        data = body.read(size if body.stop is None else min(size, body.stop - self._body_position))
        if not data:
            self._check_end(body)
        elif self._beginning is not None:
            self._beginning.add(self._body_position, data)
        self._body_position += len(data)
        self._furthest = max(self._furthest, self._body_position)
        return data

    def _check_end(self, body: Body) -> None:
        """Raise unless the end of this body is that of the file. One that is not marked is believed the second time."""
        end = self._body_position
        if body.stop is not None:
            raise TransientError(f"the connection ended at byte {end:,}")
        if not body.marks_end and (end != self._seeming_end or end < self._furthest):
            self._seeming_end = self._furthest
            tries = None if self.file.version else 4
            raise TransientError(f"the connection ended at byte {end:,} of a file of unknown size", tries=tries)
        self._ends_at(end)

    def _ends_at(self, size: int) -> None:
        if size < self._furthest:
            raise self.file.changed(f"it had at least {self._furthest:,} bytes and now has {size:,}")
        self._size = size

    def _stop_of_request(self, size: int) -> int | None:
        """Ask for more, the longer reading has gone straight on: a glance costs few bytes, a scan few requests."""
        if self.file.size is None:
            return None
        needed = self._position + size
        ahead = self._position + min(4 * self._run, _LONGEST_REQUEST)
        if self._until is not None:
            # Only a read from the first byte may be a glance.
            ahead = min(self._position + _LONGEST_REQUEST if self._position else 0, self._until)
        return min(max(needed, ahead), self.file.size)

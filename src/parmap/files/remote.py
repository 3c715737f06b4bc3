"""A remote file that outlives its connections: after a break, or a fork, it goes on from the byte it had reached."""

import io
import os
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from parmap.files.datafile import DataFile
from parmap.files.retry import TransientError, with_retries

_LONGEST_REQUEST = 64 << 20


class PositionedReader(io.RawIOBase):
    """A reader that keeps its own position, which a forked child therefore does not share."""

    def __init__(self, file: DataFile) -> None:
        self.file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self.file.size is not None

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.file.size or 0)[whence]
        if position < 0:
            raise OSError(f"cannot seek before the start of {self.file.name}")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        """Return `size` bytes, and fewer only at the end of the file."""
        wanted = None if size is None or size < 0 else self._position + size
        ends = [end for end in (wanted, self.file.size) if end is not None]
        parts = []
        while not ends or self._position < min(ends):
            part = self._read_some(min(ends) - self._position if ends else 1 << 20)
            if not part:
                break
            parts.append(part)
            self._position += len(part)
        return b"".join(parts)

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)

    @abstractmethod
    def _read_some(self, size: int) -> bytes:
        """Return at most `size` bytes from the position, and none only at the end."""


class Body(NamedTuple):
    """The answer to one request. `read` gives nothing at its end, and raises `TransientError` if it breaks."""

    read: Callable[[int], bytes]
    close: Callable[[], None]
    start: int
    stop: int | None
    marks_end: bool = True
    """False where only the closing of the connection ends the body, so that a break looks the same."""


Request = Callable[[DataFile, int, int | None], Body]


class RemoteReader(PositionedReader):
    """Reads through `request(file, start, stop)`. `until` is where the caller expects to stop."""

    def __init__(self, file: DataFile, request: Request, until: int | None = None) -> None:
        super().__init__(file)
        self._request = request
        self._until = until
        self._body: Body | None = None
        self._body_position = 0
        self._run = 0
        self._seeming_end = -1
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
        return with_retries(lambda: self._attempt(size), self.file.name)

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
        if not data and body.stop is not None:
            raise TransientError(f"the connection ended at byte {self._body_position:,}")
        # Such an end is believed the second time. Without a version, a second answer might be another file.
        if not data and not body.marks_end and self.file.version and self._body_position != self._seeming_end:
            self._seeming_end = max(self._seeming_end, self._body_position)
            raise TransientError(f"the connection ended at byte {self._body_position:,} of a file of unknown size")
        self._body_position += len(data)
        return data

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

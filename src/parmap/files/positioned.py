"""The base of the readers of local files, remote files and temporary copies."""

import io
import os
from abc import abstractmethod
from typing import Any

from parmap.files.datafile import DataFile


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

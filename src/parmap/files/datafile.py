"""One version of one file, and the base of its readers."""

import io
import os
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from parmap.errors import DataFileError
from parmap.files.urls import is_url, public_name

_REPLICAS = (
    " If several servers hold the same file and each labels it differently, pass "
    'storage_options={"check_version": False}. Only its size is then checked, and the load is not cached.'
)


@dataclass(frozen=True)
class DataFile:
    """Where a file is, and what it was like when it was listed. Reading it fails once it is no longer like that."""

    url: str = field(repr=False)
    """An absolute path, or a URL."""
    size: int | None
    """None if the server does not say."""
    version: str = ""
    """The times of the last write and change, or the ETag, or Last-Modified. Empty if the server gives none."""
    inode: int = 0
    member: str | None = None
    """The name inside the zip archive at `url`, which the other fields describe."""
    seekable: bool = field(default=True, compare=False)
    """False where a read from the middle costs all the bytes before it, as on a server that ignores Range."""
    storage_options: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    listing: bytes = field(default=b"", repr=False)
    """Sets each listing of a file without a version apart, so that what was learnt of one does not serve the next."""
    codings: tuple[str, ...] = field(default=(), compare=False)
    """The server's Content-Encoding. The size and all offsets count the encoded bytes."""
    sample: str = ""
    """A digest of the first bytes, where keys leave out a token in the URL that might select the content."""
    pinned_url: str = field(default="", compare=False, repr=False)
    """For a file on the Hub, the URL of its bytes at the commit that was listed."""

    def __post_init__(self) -> None:
        if not self.version and not self.listing:
            object.__setattr__(self, "listing", os.urandom(8))

    @property
    def is_local(self) -> bool:
        return not is_url(self.url)

    @property
    def name(self) -> str:
        """How messages call the file."""
        return public_name(self.url) if self.member is None else f"{self.member} in {public_name(self.url)}"

    def to_json(self) -> dict[str, Any]:
        """The file's identity, without credentials."""
        return {"name": self.name, "size": self.size, "version": self.version, "inode": self.inode}

    def check(self, size: int | None, version: str = "") -> None:
        """Refuse what a later look found, if it differs. Two kinds of version, as ETag and time, do not compare."""
        if version != self.version and version.partition(" ")[0] == self.version.partition(" ")[0]:
            raise self.changed(f"it had {self.version} and now has {version}", _REPLICAS * (size in (None, self.size)))
        if None not in (size, self.size) and size != self.size:
            raise self.changed(f"it had {self.size:,} bytes and now has {size:,}")

    def changed(self, how: str, advice: str = "") -> DataFileError:
        return DataFileError(
            f"{self.name} changed while it was in use: {how}. Call load_dataset again to read it as it is now.{advice}"
        )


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

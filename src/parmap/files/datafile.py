"""One version of one file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from parmap.errors import DataFileError


@dataclass(frozen=True)
class DataFile:
    """Where a file is, and what it was like when it was listed. Reading it fails once it is no longer like that."""

    url: str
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
            raise self.changed(f"it had {self.version} and now has {version}")
        if None not in (size, self.size) and size != self.size:
            raise self.changed(f"it had {self.size:,} bytes and now has {size:,}")

    def changed(self, how: str) -> DataFileError:
        return DataFileError(
            f"{self.name} changed while it was in use: {how}. Call load_dataset again to read it as it is now."
        )


def is_url(location: str) -> bool:
    return "://" in location and not location.startswith("/")


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def public_name(url: str) -> str:
    """Leave out a URL's password and query, which may be a signature."""
    if not is_url(url):
        return url
    scheme, _, rest = url.partition("://")
    if scheme in ("http", "https"):
        rest = rest.partition("?")[0]
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"

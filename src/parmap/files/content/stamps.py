"""A *stamp* is a text that says what a local file was like: its identity, and a digest of its bytes if one was taken.

A file with the same identity is not read. One with another identity is still the same if its digest is.
"""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from parmap import config
from parmap.files.content.digests import content_digest, is_settled
from parmap.system.files import open_descriptor
from parmap.system.identity import Identity, file_identity

MISSING = "missing"
_NO_DIGEST = "-"
# Reading such a file again costs about as much as remembering its digest.
_SMALL_BYTES = 1 << 18
_BYTES_PER_SECOND = 100_000_000


def read_stamped(identity: Identity, read: Callable[[], bytes]) -> tuple[bytes, str]:
    """Return what `read` gives, and its stamp. The identity was taken before."""
    is_certain, data = is_settled(identity), read()
    return data, _stamp(identity, xxhash.xxh3_128_hexdigest(data), is_certain=is_certain)


def _stamp(identity: Identity, digest: str | None, *, is_certain: bool) -> str:
    size, modified, changed, inode = identity
    # A second write within the same tick of the clock would leave the same identity, so this one must fit no file.
    return f"{size} {modified} {changed if is_certain or digest is None else 0} {inode} {digest or _NO_DIGEST}"


def lacks_digest(stamp: str) -> bool:
    return stamp.endswith(_NO_DIGEST)


def holds(path: str, stamp: str, cache: Path | None = None) -> bool:
    """Tell whether a file is as it was when it was stamped."""
    try:
        identity = file_identity(path)
        size, modified, changed, inode = identity
        if stamp.startswith(f"{size} {modified} {changed} {inode} "):
            return True
        may_be_same = stamp.startswith(f"{size} ") and not lacks_digest(stamp)
        return may_be_same and content_digest(path, identity, cache) == stamp.rpartition(" ")[2]
    except OSError:
        return stamp == MISSING


@dataclass
class Stamper:
    """Stamps files. Hashing large ones has a limit, since a function may read only a few bytes of each."""

    allowance: int
    """The bytes that it may hash at once. It earns more as time passes."""
    largest: float = float("inf")
    cache: Path = field(default_factory=config.cache_dir)
    _began: float = field(default_factory=time.monotonic)

    def __call__(self, path: str) -> str | None:
        """Return None for a folder, a pipe or a device."""
        try:
            identity = file_identity(path)
        except OSError:
            return MISSING
        # A pipe or a device has no size.
        if not 0 < (size := identity[0]) <= _SMALL_BYTES and not os.path.isfile(path):
            return None
        try:
            if size <= _SMALL_BYTES:
                descriptor = open_descriptor(path)
                try:
                    return read_stamped(identity, lambda: os.read(descriptor, size + 1))[1]
                finally:
                    os.close(descriptor)
            if size <= min(self.largest, self.allowance + (time.monotonic() - self._began) * _BYTES_PER_SECOND):
                self.allowance -= size
                is_certain = is_settled(identity)
                return _stamp(identity, content_digest(path, identity, self.cache), is_certain=is_certain)
        except OSError:
            if os.path.isdir(path):
                return None
        return _stamp(identity, None, is_certain=False)

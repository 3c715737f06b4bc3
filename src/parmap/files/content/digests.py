"""Knows a local file by its content, and reads it for that only if it was touched since it was last read.

The cache has one log for each folder whose files were read. A record is 32 bytes: a hash of the file's name, the
digest, and a checksum of the path, the identity and the digest. So a record that is torn, altered or about an earlier
version of the file fits nothing, and costs only a read. That is why processes can append without a lock.
"""

import contextlib
import functools
import os
import time
from collections.abc import Collection, Mapping
from pathlib import Path

import xxhash

from parmap import config
from parmap.files.scratch import drafting
from parmap.files.threads import concurrently
from parmap.system.identity import Identity, file_identity

FOLDER = "digests"
_SUFFIX = ".v1"
_NAME_BYTES, _DIGEST_BYTES, _RECORD_BYTES = 8, 16, 32
_READ_BYTES = 1 << 18
# A larger file is digested in pieces, on threads. Changing this changes digests.
_PIECE_BYTES = 32 << 20
_FOLDERS_IN_MEMORY = 1 << 14
# Two writes within one tick of the file system's clock leave the same times. FAT and HFS+ count whole seconds.
_FINE_TICK_NS, _COARSE_TICK_NS, _SECOND_NS = 20_000_000, 2_000_000_000, 1_000_000_000
# Looking at a record costs about as much as reading this many bytes of a file.
_BYTES_LIKE_A_RECORD = 4096


def content_digest(path: str, identity: Identity | None = None, cache: Path | None = None) -> str | None:
    """Return 128 bits, in hex, that stand for a file's bytes as they were when it had `identity`, by default now.

    It is None if that cannot be known: the file has been touched since, changes while it is read, or is no regular
    file. A file that cannot be read raises `OSError`.
    """
    path, identity = os.path.abspath(path), identity or file_identity(path)
    log = _log_of(cache or config.cache_dir(), os.path.dirname(path))
    digest = log.find(path, identity)
    if digest is None and identity[0] > _BYTES_LIKE_A_RECORD * len(log.records):
        log.load()  # Another process may have read the file by now.
        digest = log.find(path, identity)
    if digest is None:
        can_remember = _settle(identity)
        if (digest := _read(path, identity)) is None:
            return None
        if can_remember:
            log.add(path, identity, digest)
    return digest.hex()


def content_digests(files: Mapping[str, Identity], cache: Path) -> dict[str, str | None]:
    """Digest many files, those of middling size side by side. One that cannot be read has None."""

    def digest(path: str) -> str | None:
        with contextlib.suppress(OSError):
            return content_digest(path, files[path], cache)
        return None

    middling = [path for path, identity in files.items() if _READ_BYTES < identity[0] <= _PIECE_BYTES]
    found = dict(zip(middling, concurrently(digest, middling), strict=True))
    return {path: found.get(path) or digest(path) for path in files}


def forget_digests(cache: Path, unused_for: float, but: Collection[Path]) -> None:
    """Remove the logs that no process has opened for this many seconds."""
    for path in (cache / FOLDER).glob("*"):
        with contextlib.suppress(OSError):
            if path not in but and time.time() - path.stat().st_mtime >= unused_for:
                path.unlink()


def is_settled(identity: Identity) -> bool:
    """Tell whether any further write would change the identity."""
    return not _until_settled(identity)


def _until_settled(identity: Identity) -> int:
    changed = identity[2]
    tick, age = _FINE_TICK_NS if changed % _SECOND_NS else _COARSE_TICK_NS, time.time_ns() - changed
    return 0 if abs(age) >= tick else tick - age


def _settle(identity: Identity) -> bool:
    """Wait until the identity is settled, if a second read would take longer. A byte takes about a nanosecond."""
    left = _until_settled(identity)
    if is_worth_waiting := 0 < left < identity[0]:
        time.sleep(left / _SECOND_NS)
    return is_worth_waiting or not left


def _read(path: str, identity: Identity) -> bytes | None:
    if not os.path.isfile(path):
        return None  # Opening a pipe would wait for a writer, and reading it would take the user's data.
    pieces = concurrently(functools.partial(_read_piece, path, identity), range(0, identity[0] or 1, _PIECE_BYTES))
    if not all(pieces):
        return None
    return pieces[0] if len(pieces) == 1 else xxhash.xxh3_128_digest(b"".join(pieces), seed=1)


def _read_piece(path: str, identity: Identity, start: int) -> bytes:
    """Return nothing if the file is not as `identity` says."""
    hasher, left = xxhash.xxh3_128(), min(identity[0] - start, _PIECE_BYTES)
    with open(path, "rb", buffering=0) as file:
        file.seek(start)
        while left and (data := file.read(min(left, _READ_BYTES))):
            hasher.update(data)
            left -= len(data)
        # The files of /proc claim to be empty.
        is_whole = not left and (identity[0] > 0 or not file.read(1))
        return hasher.digest() if is_whole and file_identity(file.fileno()) == identity else b""


class _DigestLog:
    """The digests of one folder's files. If the cache cannot be written, they last as long as this process."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.records: dict[bytes, bytes] = {}
        self.load()

    def find(self, path: str, identity: Identity) -> bytes | None:
        record = self.records.get(_name(path), b"")
        digest = record[_NAME_BYTES : _NAME_BYTES + _DIGEST_BYTES]
        return digest if record == _record(path, identity, digest) else None

    def add(self, path: str, identity: Identity, digest: bytes) -> None:
        record = self.records[_name(path)] = _record(path, identity, digest)
        with contextlib.suppress(OSError):
            try:
                self._append(record)
            except FileNotFoundError:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._append(record)

    def load(self) -> None:
        """Read the log, and shorten it if most of it is about earlier versions."""
        with contextlib.suppress(OSError):
            data = self._path.read_bytes()
            starts = range(0, len(data) - _RECORD_BYTES + 1, _RECORD_BYTES)
            latest = {data[at : at + _NAME_BYTES]: data[at : at + _RECORD_BYTES] for at in starts}
            self.records |= latest
            if len(data) % _RECORD_BYTES or len(starts) > 2 * len(latest):
                with drafting(self._path) as draft:
                    draft.write_bytes(b"".join(latest.values()))
            os.utime(self._path)

    def _append(self, record: bytes) -> None:
        with open(self._path, "ab", buffering=0) as file:
            file.write(record)


@functools.lru_cache(_FOLDERS_IN_MEMORY)
def _log_of(cache: Path, folder: str) -> _DigestLog:
    return _DigestLog(cache / FOLDER / f"{_name(folder).hex()}{_SUFFIX}")


def _name(path: str) -> bytes:
    return xxhash.xxh3_64_digest(os.fsencode(path))


def _record(path: str, identity: Identity, digest: bytes) -> bytes:
    return _name(path) + digest + xxhash.xxh3_64_digest(os.fsencode(f"{path}{identity}") + digest)

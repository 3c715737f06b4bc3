"""Drafts of files; and temporary folders and leases on cache entries, which end with the process that owns them.

Each process has one home under `<cache>/tmp`, and holds a lock on a file in it for as long as it lives. So a home
whose lock is free belongs to a dead process, and any later process may remove it.
"""

import contextlib
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from parmap import config
from parmap.contexts import contextmanager
from parmap.system.files import create_locked, is_locked, is_own, user_id

_LOCK = "owner.lock"
_LEASE = "lease-"
_UNCLAIMED_SECONDS = 3600


def unique_name() -> str:
    return os.urandom(8).hex()


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Yield a path to write to. If the block ends well, that file takes the place of `path` in one step.

    The old file is never written to, so a dataset that has it open keeps its rows.
    """
    draft = path.with_name(f".{unique_name()}.draft")
    try:
        yield draft
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, text: str) -> None:
    with drafting(path) as draft:
        draft.write_text(text, encoding="utf-8")


def _remove(path: Path, owner: int, descriptor: int | None = None) -> None:
    # A forked child inherits the finalizers, but owns nothing.
    if os.getpid() != owner:
        return
    if descriptor is not None:
        os.close(descriptor)
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            path.unlink()


def _is_alive(home: Path) -> bool:
    try:
        return is_locked(home / _LOCK)
    except FileNotFoundError:
        with contextlib.suppress(OSError):
            return time.time() - home.stat().st_mtime < _UNCLAIMED_SECONDS
    return False


def _homes(root: Path) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        yield from list(root.iterdir())


def sweep(root: Path) -> None:
    """Remove what dead processes left in a folder of homes."""
    for home in _homes(root):
        if not _is_alive(home):
            shutil.rmtree(home, ignore_errors=True)


class _Home:
    def __init__(self, root: Path) -> None:
        sweep(root)
        self.path = root / f"{os.getpid()}-{unique_name()}"
        self.path.mkdir(parents=True)
        weakref.finalize(self, _remove, self.path, os.getpid(), create_locked(self.path / _LOCK))


_latest: list[_Home] = []
_open_homes: "weakref.WeakValueDictionary[tuple[int, Path], _Home]" = weakref.WeakValueDictionary()


def _home(root: Path) -> _Home:
    home = _open_homes.get((os.getpid(), root))
    if home is None or not home.path.is_dir():
        home = _open_homes[os.getpid(), root] = _Home(root)
    _latest[:] = [home]
    return home


def _system_root() -> Path:
    root = Path(tempfile.gettempdir(), f"parmap-{user_id()}")
    root.mkdir(mode=0o700, exist_ok=True)
    if not is_own(root):
        raise PermissionError(f"The cache folder is not writable, and {root} is another user's. Set PARMAP_CACHE_DIR.")
    return root


class Scratch:
    """A temporary folder. It goes when it is dropped, at exit, or after a kill when a later process looks.

    It lies in the cache, since the system's temporary folder is often small or held in memory.
    """

    def __init__(self) -> None:
        try:
            self._make(config.cache_dir() / "tmp")
        except OSError:
            self._make(_system_root())
        self.remove = weakref.finalize(self, _remove, self.path, os.getpid())

    def _make(self, root: Path) -> None:
        self._home = _home(root)
        self.path = self._home.path / unique_name()
        self.path.mkdir()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy in another process owns nothing.
        return type(None), ()


class Lease:
    """Tells every process that a cache entry is in use, for as long as this object and its process live."""

    def __init__(self, cache: Path, entry_id: str) -> None:
        self._arguments = cache, entry_id
        # A cache that we cannot write to is one that we cannot announce ourselves in. It still serves hits.
        with contextlib.suppress(OSError):
            self._home = _home(cache / "tmp")
            marker = self._home.path / f"{_LEASE}{entry_id}.{unique_name()}"
            os.close(os.open(marker, os.O_WRONLY | os.O_CREAT, 0o666))
            self._release = weakref.finalize(self, _remove, marker, os.getpid())

    def release(self) -> None:
        if hasattr(self, "_release"):
            self._release()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lease, self._arguments


def leased_entries(cache: Path) -> set[str]:
    """Return the ids of the entries that living processes use."""
    return {
        marker.stem.removeprefix(_LEASE)
        for home in _homes(cache / "tmp")
        if _is_alive(home)
        for marker in home.glob(f"{_LEASE}*")
    }

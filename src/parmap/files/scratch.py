"""Drafts of files; and temporary folders and leases on cache entries, which end with the process that owns them.

Each process has one home under `<cache>/tmp`, an `OwnedFolder`. A later process removes the homes of those that are
known to have ended.
"""

import contextlib
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from parmap import config
from parmap.contexts import contextmanager
from parmap.files.owners import Life, OwnedFolder, Owner, idle_seconds, life_of, remove_owned
from parmap.system.files import is_own, user_id
from parmap.system.locks import Reach
from parmap.system.paths import reachable
from parmap.system.removing import may_be_in_use, remove_folder, replace

_LEASE = "lease-"
# The cache may be a folder that has a `tmp` already, with other programs' files in it.
_HOME = re.compile(r"\d+-[0-9a-f]{16}")


def unique_name() -> str:
    return os.urandom(8).hex()


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Yield a path to write to. If the block ends well, that file takes the place of `path` in one step.

    The old file is never written to, so a dataset that has it open keeps its rows.
    """
    draft = Path(reachable(path.with_name(f".{unique_name()}.draft")))
    try:
        yield draft
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        with naming_use(path):
            replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.chmod(0o600)  # It may have the mode of a read-only file, and Windows deletes no such file.
        draft.unlink(missing_ok=True)
        raise


@contextmanager
def naming_use(path: Path) -> Iterator[None]:
    """Say what to do where Windows refuses to replace a file."""
    try:
        yield
    except PermissionError as error:
        if not may_be_in_use(error):
            raise
        raise PermissionError(
            error.errno,
            f"Cannot replace {path}: Windows refuses while a program or a dataset has it open, or if it is read-only. "
            "It is unchanged. Close what uses it, or write to another place.",
        ) from None


def write_atomically(path: Path, text: str) -> None:
    with drafting(path) as draft:
        draft.write_bytes(text.encode())


# A folder is dropped a moment before the mappings of its files, which on Windows keep it.
_undeleted: set[Path] = set()


def _remove(path: Path, owner: int) -> None:
    # A forked child inherits the finalizers, but owns nothing.
    if os.getpid() != owner:
        return
    if not path.is_dir():
        with contextlib.suppress(OSError):
            path.unlink()
    elif not remove_folder(path):
        _undeleted.add(path)


def _homes(root: Path) -> list[Path]:
    try:
        return [path for path in root.iterdir() if _HOME.fullmatch(path.name)]
    except OSError:
        return []


def _viewer(root: Path) -> Owner | None:
    """Return this process as it sees a folder of homes, or None if it cannot write there."""
    with contextlib.suppress(OSError):
        home = _open_homes.get((os.getpid(), root))
        return Owner.here(root) if home is None else home.owner
    return None


def _with_life(root: Path, life: Life) -> list[Path]:
    homes = _homes(root)
    viewer = _viewer(root) if homes else None
    return [home for home in homes if life_of(home, viewer) is life]


def sweep(root: Path) -> None:
    """Remove what ended processes left in a folder of homes."""
    for home in _with_life(root, Life.ENDED):
        remove_owned(home)


def unknown_homes(cache: Path, idle_for: float = 0) -> list[Path]:
    """List the homes whose processes may still run on another machine, and have not written there for so long."""
    return [home for home in _with_life(cache / "tmp", Life.UNKNOWN) if idle_seconds(home) >= idle_for]


_latest: list[OwnedFolder] = []
_open_homes: "weakref.WeakValueDictionary[tuple[int, Path], OwnedFolder]" = weakref.WeakValueDictionary()


def _home(root: Path) -> OwnedFolder:
    home = _open_homes.get((os.getpid(), root))
    if home is None or not home.path.is_dir():
        sweep(root)
        home = _open_homes[os.getpid(), root] = OwnedFolder(root / f"{os.getpid()}-{unique_name()}")
    _latest[:] = [home]
    return home


def has_locks(cache: Path) -> bool:
    """Raises `OSError` if the cache cannot be written."""
    return _home(cache / "tmp").owner.reach != Reach.NONE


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
        _undeleted.difference_update([path for path in list(_undeleted) if remove_folder(path)])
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
        self._name = f"{_LEASE}{entry_id}.{unique_name()}"
        # A cache that we cannot write to is one that we cannot announce ourselves in. It still serves hits.
        with contextlib.suppress(OSError):
            self._home = _home(cache / "tmp")
            marker = self._home.path / self._name
            os.close(os.open(marker, os.O_WRONLY | os.O_CREAT, 0o666))
            self._release = weakref.finalize(self, _remove, marker, os.getpid())

    def is_alone(self) -> bool:
        """Tell whether this is the entry's only lease. Of two that are taken at once, at least one sees the other."""
        cache, entry_id = self._arguments
        return [marker.name for marker in _markers(cache, f"{entry_id}.*")] == [self._name]

    def release(self) -> None:
        if hasattr(self, "_release"):
            self._release()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lease, self._arguments


def leased_entries(cache: Path, ended: Collection[Path] = ()) -> set[str]:
    """Return the ids of the entries that processes may be using, apart from those whose homes count as `ended`."""
    return {marker.stem.removeprefix(_LEASE) for marker in _markers(cache, "*") if marker.parent not in ended}


def _markers(cache: Path, pattern: str) -> Iterator[Path]:
    viewer = _viewer(cache / "tmp")
    for home in _homes(cache / "tmp"):
        markers = []
        with contextlib.suppress(FileNotFoundError):
            markers = list(home.glob(_LEASE + pattern))
        if markers and life_of(home, viewer) is not Life.ENDED:
            yield from markers

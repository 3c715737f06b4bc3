"""Folders that belong to one process, and how others tell whether that process has ended.

The owner holds a lock on a file in its folder for as long as it lives, and notes beside it where it runs. A free lock
proves nothing on a machine that the lock may not reach, so there the owner is `UNKNOWN`, and its folder stays.
"""

import contextlib
import json
import os
import socket
import time
import weakref
from dataclasses import asdict, dataclass
from enum import Enum, auto
from pathlib import Path

from parmap.system.files import boot_id, create_locked, is_locked
from parmap.system.locks import Reach, locks_in
from parmap.system.processes import pid_namespace
from parmap.system.removing import remove_folder

_LOCK, _NOTE = "owner.lock", "owner.json"
_QUIET_SECONDS = 3600


class Life(Enum):
    RUNNING = auto()
    ENDED = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class Owner:
    """A process, and how it sees the folder. Machines can share a name, and clones of one can share a boot id."""

    host: str
    boot: str
    namespace: int
    """A process id means something only in its own container."""
    pid: int
    device: int
    """Two mounts of one share on one machine do not see each other's local locks."""
    reach: str
    file_system: str

    @classmethod
    def here(cls, folder: Path, descriptor: int | None = None) -> "Owner":
        locks = locks_in(folder, descriptor)
        return cls(socket.gethostname(), boot_id(), pid_namespace(), os.getpid(), folder.stat().st_dev, *locks)

    @classmethod
    def of(cls, folder: Path) -> "Owner | None":
        """It is None for a folder that is just being made, or that another release made."""
        try:
            return cls(**json.loads((folder / _NOTE).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def shares_locks(self, other: "Owner") -> bool:
        if Reach.NONE in (self.reach, other.reach):
            return False
        if self.reach == other.reach == Reach.CLUSTER:
            return self.file_system == other.file_system
        return (self.host, self.boot, self.device) == (other.host, other.boot, other.device)

    def shares_processes(self, other: "Owner") -> bool:
        return (self.host, self.boot, self.namespace) == (other.host, other.boot, other.namespace)


class OwnedFolder:
    """A new folder that is this process's until the object is dropped, and is then removed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.mkdir(parents=True)
        descriptor = create_locked(path / _LOCK)
        self._release = weakref.finalize(self, _release, path, os.getpid(), descriptor)
        self._descriptor = descriptor
        self.owner = Owner.here(path, descriptor)
        (path / _NOTE).write_text(json.dumps(asdict(self.owner)), encoding="utf-8")

    def remove(self) -> None:
        self._release()

    def keep(self) -> None:
        """Give the folder up, and leave what is in it."""
        if self._release.detach():
            os.close(self._descriptor)


def _release(path: Path, pid: int, descriptor: int) -> None:
    # A forked child inherits the finalizers, but owns nothing.
    if os.getpid() == pid:
        os.close(descriptor)
        remove_owned(path)


def remove_owned(folder: Path) -> None:
    """What cannot be deleted now stays with the owner's note, so that a later process may try again."""
    remove_folder(folder, last=(_NOTE, _LOCK))


def life_of(folder: Path, viewer: Owner | None) -> Life:
    """Judge a folder's owner, as seen by this process. Without a `viewer`, only a held lock tells anything."""
    owner, has_lock = Owner.of(folder), True
    try:
        if (owner is None or owner.reach != Reach.NONE) and is_locked(folder / _LOCK):
            return Life.RUNNING
    except FileNotFoundError:
        has_lock = False
    if viewer is None:
        return Life.UNKNOWN
    if owner is None:
        is_believed = not has_lock or viewer.reach in (Reach.DISK, Reach.CLUSTER)
    elif owner.shares_locks(viewer):
        return Life.ENDED
    elif owner.shares_processes(viewer):
        import psutil

        return Life.RUNNING if psutil.pid_exists(owner.pid) else Life.ENDED
    else:
        # One disk under two names: another container, or this machine before it restarted.
        is_believed = owner.reach == viewer.reach == Reach.DISK
    return Life.ENDED if is_believed and idle_seconds(folder) > _QUIET_SECONDS else Life.UNKNOWN


def idle_seconds(folder: Path) -> float:
    """Return the time since anything in a folder was written."""
    with contextlib.suppress(OSError):
        return max(0, time.time() - max(path.stat().st_mtime for path in [folder, *folder.rglob("*")]))
    return 0

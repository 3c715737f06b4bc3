"""How far the locks of a file system reach. That decides whether a free lock proves that its holder has ended."""

import contextlib
import errno
import os
import re
import sys
import tempfile
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

if sys.platform != "win32":
    import fcntl

NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP)
"""The errors of a file system that has no locks."""

_DISKS = {"apfs", "btrfs", "exfat", "ext2", "ext3", "ext4", "f2fs", "hfs", "overlay", "tmpfs", "vfat", "xfs", "zfs"}
# With one of these options, the server keeps the locks. NFS shows `nolock` as local_lock=all.
_NFS = {"local_lock=none", "local_lock=posix"}
_SERVER_LOCKS = {"nfs": _NFS, "nfs4": _NFS, "lustre": {"flock"}}


class Reach(StrEnum):
    NONE = "none"
    """The file system has no locks."""
    MACHINE = "machine"
    """Other machines may have the same files, and are not known to see this one's locks."""
    DISK = "disk"
    """The files are on a disk of this machine."""
    CLUSTER = "cluster"
    """Each machine that mounts the files in the same way sees the locks."""


class Locks(NamedTuple):
    reach: Reach
    file_system: str


def locks_in(folder: Path, descriptor: int | None = None) -> Locks:
    """Try a lock in a folder, on `descriptor` or on a file of its own. Raises `OSError` if it cannot make that."""
    if sys.platform == "win32":
        return Locks(Reach.CLUSTER, "windows")  # The server of a share knows which of its files are open.
    file_system, options = _mount_of(folder)
    with contextlib.ExitStack() as stack:
        if descriptor is None:
            descriptor = stack.enter_context(tempfile.TemporaryFile(dir=folder)).fileno()
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return Locks(Reach.NONE, file_system)
    return Locks(reach_of(file_system, options), file_system)


def reach_of(file_system: str, options: str) -> Reach:
    """Judge a mount by its type and its options, as `mount` shows them."""
    if file_system in _DISKS:
        return Reach.DISK
    is_served = _SERVER_LOCKS.get(file_system, set()) & set(options.split(","))
    return Reach.CLUSTER if is_served else Reach.MACHINE


def _mount_of(folder: Path) -> tuple[str, str]:
    path = os.path.join(os.path.realpath(folder), "")
    above = [mount for mount in _mounts() if path.startswith(os.path.join(mount[0], ""))]
    # Of two mounts in one place, the later hides the earlier.
    return max(reversed(above), key=lambda mount: len(mount[0]), default=("", "unknown", ""))[1:]


def _mounts() -> list[tuple[str, str, str]]:
    """List the place, the type and the options of each mount. Linux is spared the import of psutil."""
    with contextlib.suppress(OSError):
        if sys.platform == "linux":
            lines = [line.split(" ") for line in os.fsdecode(Path("/proc/self/mounts").read_bytes()).split("\n")[:-1]]
            return [(re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), it[1]), it[2], it[3]) for it in lines]
        import psutil

        return [(mount.mountpoint, mount.fstype, mount.opts) for mount in psutil.disk_partitions(all=True)]
    return []

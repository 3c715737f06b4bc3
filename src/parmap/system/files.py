"""Reading, locking and swapping files, and the facts that tell whose a file is and whether it is still the same."""

import contextlib
import ctypes
import errno
import getpass
import os
import sys
import tempfile
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator
from pathlib import Path

if sys.platform == "win32":
    from parmap.system import windows_files
else:
    import fcntl

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
# Without this flag, Windows changes line ends and takes the byte 26 for the end of the file.
_BINARY: int = getattr(os, "O_BINARY", 0)
_seeking = threading.Lock()


def open_descriptor(path: str | os.PathLike[str], flags: int = os.O_RDONLY, mode: int = 0o666) -> int:
    """Like `os.open`, for bytes."""
    return os.open(path, flags | _BINARY, mode)


def status_of(file: int | str | os.PathLike[str]) -> os.stat_result:
    """Like `os.stat`, but `st_ctime_ns` is the time of the last change on every system, for paths and descriptors."""
    if sys.platform == "win32":
        return windows_files.status_of(file)
    return os.stat(file)


def read_at(descriptor: int, size: int, position: int) -> bytes:
    """Read up to `size` bytes without moving the file's position, which a forked process may share.

    Windows has no such call. There the position moves and comes back, so each process must open the file itself.
    """
    if hasattr(os, "pread"):
        return os.pread(descriptor, size, position)
    with _moved_to(descriptor, position):
        return os.read(descriptor, size)


def write_at(descriptor: int, data: bytes, position: int) -> None:
    """Write without moving the file's position."""
    if hasattr(os, "pwrite"):
        os.pwrite(descriptor, data, position)
        return
    with _moved_to(descriptor, position):
        os.write(descriptor, data)


@contextlib.contextmanager
def _moved_to(descriptor: int, position: int) -> Iterator[None]:
    with _seeking:
        before = os.lseek(descriptor, 0, os.SEEK_CUR)
        os.lseek(descriptor, position, os.SEEK_SET)
        try:
            yield
        finally:
            os.lseek(descriptor, before, os.SEEK_SET)


def read_kernel_file(path: str) -> bytes:
    """Return the start of a file under /proc or /sys, or nothing if it cannot be read."""
    if sys.platform != "linux":
        return b""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        return os.read(descriptor, 16384)
    except OSError:
        return b""
    finally:
        os.close(descriptor)


def create_locked(path: Path, mode: int = 0o666) -> int:
    """Create a file that `is_locked` until the returned descriptor is closed, as it is when this process dies."""
    if sys.platform == "win32":
        return open_descriptor(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
    # The file gets its name only once it is locked, or another process could take it for a dead one's.
    unlocked = path.with_name(f".{path.name}.new")
    descriptor = os.open(unlocked, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
    # Where the file system has no locks, `is_locked` cannot take one either, and so answers True.
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    unlocked.rename(path)
    return descriptor


def is_locked(path: Path) -> bool:
    """Tell whether a process may still hold a file from `create_locked`. A missing file raises `FileNotFoundError`."""
    try:
        if sys.platform == "win32":
            os.rename(path, path)  # Windows refuses to rename a file that is open.
        else:
            with open(path, "r+b", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except FileNotFoundError:
        raise
    except OSError:
        return True
    return False


def flush_to_disk(path: Path) -> None:
    """Wait until a file's bytes would survive a power cut."""
    with path.open("r+b") as file:
        if sys.platform != "win32" and hasattr(fcntl, "F_FULLFSYNC"):
            # On macOS `fsync` leaves them in the drive's own cache. Not every file system has the stronger call.
            with contextlib.suppress(OSError):
                fcntl.fcntl(file, fcntl.F_FULLFSYNC)
        os.fsync(file.fileno())


def exchange(one: Path, other: Path) -> bool:
    """Swap two files or folders in one step. Return False if the system or the file system cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return rename is not None and rename(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE) == 0


def anonymous_file(label: str) -> int:
    """Open a new file that has no name, so that nothing is left of it after any kill."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(label)
    with tempfile.TemporaryFile(prefix=label) as file:
        return os.dup(file.fileno())


def machine_temp_folder() -> Path:
    """Return a temporary folder that all processes of this machine agree on. TMPDIR is only the fallback."""
    return Path("/dev/shm" if sys.platform == "linux" and has_shared_memory() else tempfile.gettempdir())


def has_shared_memory() -> bool:
    """Tell whether semaphores and shared memory can be made. Linux keeps them in /dev/shm, which may be read-only."""
    return sys.platform != "linux" or os.access("/dev/shm", os.W_OK)


def is_read_only(folder: Path) -> bool:
    """Tell whether this user cannot make files in a folder, or where it would be made."""
    nearest = next((path for path in (folder, *folder.parents) if os.path.exists(path)), folder)
    # `os.access` knows nothing of Windows' access lists, nor of what a server will refuse.
    probe = nearest / f".parmap-{os.urandom(8).hex()}"
    try:
        probe.touch(exist_ok=False)
        probe.unlink()
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)
    return False


def user_id() -> str:
    """Return a word that tells this user from the machine's others."""
    return getpass.getuser() if sys.platform == "win32" else str(os.getuid())


def is_own(path: Path) -> bool:
    """Tell whether this user owns a file. On Windows each user has a temporary folder, so the answer is yes."""
    return sys.platform == "win32" or path.lstat().st_uid == os.getuid()


def boot_id() -> str:
    """Return an id that changes when the machine restarts. Outside Linux it may also change when the clock is set."""
    if known := read_kernel_file("/proc/sys/kernel/random/boot_id").decode().strip():
        return known
    import psutil

    return str(round(psutil.boot_time()))


def _mappings() -> list[bytes]:
    """Return a line for each mapping of this process, in the order of their addresses, if the system tells."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
            return maps.read().split(b"\n")[:-1]
    return []


def files_by_address() -> Callable[[int], bytes | None]:
    """Return a function that names the file which is mapped at an address now, by its device, inode and path."""
    lines = _mappings()

    def file_at(address: int) -> bytes | None:
        if not (after := bisect_right(lines, address, key=lambda line: int(line.partition(b"-")[0], 16))):
            return None
        span, _, _, file = lines[after - 1].split(b" ", 3)
        return file if b"/" in file and address < int(span.partition(b"-")[2], 16) else None

    return file_at


def mapped_libraries(name: str) -> list[ctypes.CDLL]:
    """Open the native libraries of this name, such as "libcuda", that are loaded already. It loads none."""
    libraries = []
    for path in {"/" + os.fsdecode(path) for path in {line.partition(b"/")[2] for line in _mappings()}}:
        if f"/{name}." in path:
            with contextlib.suppress(OSError):  # The file was replaced after it was loaded.
                libraries.append(ctypes.CDLL(path, mode=os.RTLD_NOLOAD))
    return libraries

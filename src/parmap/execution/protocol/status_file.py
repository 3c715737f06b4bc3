"""A small file that a worker shares with its parent, and that outlives the worker's death.

    the header    the row and the task that the worker is at. It is written through a memory map, in nanoseconds
    the rest      the log records since the worker's last reply, and the stacks that `faulthandler` writes

`faulthandler` writes from a signal handler, so that works even while C code holds the GIL. Records that
a reply has taken are overwritten with spaces, since Windows cannot shorten a file that is mapped.
"""

import base64
import contextlib
import mmap
import os
import re
import struct
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from parmap.system import files, processes

MARK, TASK, PID, BEAT = range(4)
NO_CALL = NO_TASK = -1

_HEADER = struct.Struct("4q")
_EMPTY = _HEADER.pack(NO_CALL, NO_TASK, 0, 0)
_RECORD = re.compile(rb"\0([A-Za-z0-9+/=]+)\n")
_CRASH = re.compile("Fatal Python error|Windows fatal exception")
_PREFIX = "parmap-status-"
_STACK_SECONDS = 2.0
_STALE_SECONDS = 60


class Position(NamedTuple):
    mark: int
    task: int
    """The `attempt_id` of the task that is running."""
    pid: int
    beat: int = 0
    """It rises while a worker waits on purpose, and with each attempt at a call, so neither is taken for a stall."""


class StatusFile:
    """The worker makes it on its own machine, under a name that the parent chose, unless `open_unnamed` came first."""

    def __init__(self) -> None:
        self._name = _PREFIX + os.urandom(12).hex()
        self.descriptor: int | None = None

    def open_unnamed(self) -> int:
        """In the parent, make the file for a worker that inherits descriptors. No kill can leave it behind."""
        self.descriptor = files.anonymous_file("parmap-worker-")
        os.write(self.descriptor, _EMPTY)
        return self.descriptor

    def writer(self) -> "StatusWriter":
        """In the worker, begin to write the file."""
        if self.descriptor is not None:
            return StatusWriter(self.descriptor, None)
        # A worker holds a lock on its file for life, so an old file with no lock is one that a killed parent left.
        for other in self._path.parent.glob(_PREFIX + "*"):
            with contextlib.suppress(OSError):
                if time.time() - other.stat().st_mtime > _STALE_SECONDS and not files.is_locked(other):
                    other.unlink()
        descriptor = files.create_locked(self._path, 0o600)
        os.write(descriptor, _EMPTY)
        return StatusWriter(descriptor, self._path)

    # The methods below run in another process on the worker's machine.

    def position(self) -> Position | None:
        # Windows does not promise that a plain read sees what was written through a map.
        with (
            contextlib.suppress(OSError, ValueError),
            self._opened() as descriptor,
            mmap.mmap(descriptor, _HEADER.size, access=mmap.ACCESS_READ) as header,
        ):
            return Position(*_HEADER.unpack(header))
        return None

    def stack(self, *, may_kill: bool = False) -> str:
        """Ask a living worker for its stack."""
        position = self.position()
        if position is None or not position.pid:
            return ""
        with contextlib.suppress(OSError), self._opened() as descriptor:
            start, stack = _HEADER.size + len(_read_from(descriptor, _HEADER.size)), ""
            processes.request_stack(position.pid, may_kill=may_kill)
            deadline = time.monotonic() + _STACK_SECONDS
            while time.monotonic() < deadline:
                time.sleep(0.01)
                earlier, stack = stack, _without_records(_read_from(descriptor, start))
                if stack and stack == earlier:
                    break
            return stack
        return ""

    def last_stack(self) -> str:
        """Ask a worker that is about to be killed for its stack."""
        return self.stack(may_kill=True)

    def crash_stack(self) -> str:
        """Return the stack that a crash left, if any."""
        # On Windows, an exception of native code leaves one even if it is then handled.
        _, *stacks = _CRASH.split(_without_records(self._rest()))
        return stacks[-1] if stacks else ""

    def records(self) -> list[bytes]:
        """Return the log records that no reply holds yet."""
        return _records_in(self._rest())

    def remove(self) -> list[bytes]:
        """Remove the file of a worker that has ended, and return its last `records`."""
        records = self.records()
        if self.descriptor is None:
            _unlink(self._path)
        elif self.descriptor >= 0:
            descriptor, self.descriptor = self.descriptor, -1
            os.close(descriptor)
        return records

    @property
    def _path(self) -> Path:
        return files.machine_temp_folder() / self._name

    def _rest(self) -> bytes:
        with contextlib.suppress(OSError), self._opened() as descriptor:
            return _read_from(descriptor, _HEADER.size)
        return b""

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        if self.descriptor is not None:
            yield self.descriptor
        else:
            with open(self._path, "rb", buffering=0) as file:
                yield file.fileno()


class StatusWriter:
    """The worker's side of its status file."""

    def __init__(self, descriptor: int, path: Path | None) -> None:
        self._descriptor = descriptor
        self._path = path
        self._lock = threading.RLock()
        self.cells = memoryview(mmap.mmap(descriptor, _HEADER.size)).cast("q")
        """The position, by the indices MARK and TASK."""
        os.lseek(descriptor, _HEADER.size, os.SEEK_SET)
        processes.after_fork(self._renew_lock)
        processes.write_stacks_to(descriptor)
        self.cells[PID] = os.getpid()  # Set last: before the handler is there, a request would kill the worker.

    def show_all_threads(self) -> None:
        """For a job outside the main thread. It is not the default: a running thread can derail the dump."""
        processes.show_all_threads(self._descriptor)

    def add_record(self, record: bytes) -> None:
        with self._lock:
            os.write(self._descriptor, b"\0" + base64.b64encode(record) + b"\n")

    def take_records(self) -> list[bytes]:
        """Return the records and empty the file, for a reply that carries them."""
        with self._lock:
            size = os.lseek(self._descriptor, 0, os.SEEK_CUR) - _HEADER.size
            if not size or not (records := _records_in(files.read_at(self._descriptor, size, _HEADER.size))):
                return []
            files.write_at(self._descriptor, b" " * size, _HEADER.size)
            os.lseek(self._descriptor, _HEADER.size, os.SEEK_SET)
        return records

    def unlink(self) -> None:
        """Remove the file's name, which spares the parent a call on this machine."""
        if self._path is not None:
            _unlink(self._path)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()


def _unlink(path: Path) -> None:
    with contextlib.suppress(OSError):  # Windows refuses while the file is open. A later worker removes it then.
        path.unlink()


def _read_from(descriptor: int, start: int) -> bytes:
    size = os.fstat(descriptor).st_size - start
    return files.read_at(descriptor, size, start).rstrip(b" ") if size > 0 else b""


def _records_in(data: bytes) -> list[bytes]:
    return [base64.b64decode(record) for record in _RECORD.findall(data)]


def _without_records(data: bytes) -> str:
    return _RECORD.sub(b"", data).decode(errors="replace")

"""Where a worker is: a small shared file that holds its row, and takes its stack.

The worker writes its position through a memory map, which costs a few nanoseconds and survives its death.
`faulthandler` appends stacks from a signal handler, so that works even while C code holds the GIL.
"""

import contextlib
import faulthandler
import mmap
import os
import signal
import struct
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

MARK, TASK, PID = range(3)
NO_CALL = NO_TASK = -1

_HEADER = struct.Struct("3q")
_EMPTY = _HEADER.pack(NO_CALL, NO_TASK, 0)
_PREFIX = "parmap-beacon-"
_STACK_SECONDS = 2.0
_STALE_SECONDS = 60


class Position(NamedTuple):
    mark: int
    task: int
    """The serial number of the task that is running."""
    pid: int


def _stack_signal() -> int | None:
    # Programs that use the user signals are common, and those that use the real-time ones are rare.
    return signal.SIGRTMIN + 5 if hasattr(signal, "SIGRTMIN") else getattr(signal, "SIGUSR2", None)


class StatusFile(ABC):
    """It is lit in the worker, and read in another process on the worker's machine."""

    @abstractmethod
    def _create(self) -> int: ...

    @abstractmethod
    def _opened(self) -> contextlib.AbstractContextManager[int]: ...

    @abstractmethod
    def remove(self) -> None: ...

    def light(self) -> memoryview:
        """Return the cells to write the position into, and start to answer requests for the stack."""
        descriptor = self._lit = self._create()
        cells = memoryview(mmap.mmap(descriptor, _HEADER.size)).cast("q")
        faulthandler.enable(descriptor, all_threads=False)
        if (number := _stack_signal()) is not None:
            faulthandler.register(number, descriptor, all_threads=False)
            # Set last: before the handler is there, the signal would kill the worker.
            cells[PID] = os.getpid()
        return cells

    def put_out(self) -> None:
        """In the worker, undo `light`."""
        faulthandler.disable()
        if (number := _stack_signal()) is not None:
            faulthandler.unregister(number)
        os.close(self._lit)

    def show_all_threads(self) -> None:
        """In the worker, for a job outside the main thread. It is not the default: a running thread can derail it."""
        if (number := _stack_signal()) is not None:
            faulthandler.register(number, self._lit, all_threads=True)

    def position(self) -> Position | None:
        with contextlib.suppress(OSError, struct.error), self._opened() as descriptor:
            return Position(*_HEADER.unpack(os.pread(descriptor, _HEADER.size, 0)))
        return None

    def stack(self) -> str:
        """Ask a living worker for its stack."""
        position, number = self.position(), _stack_signal()
        if position is None or not position.pid or number is None:
            return ""
        with contextlib.suppress(OSError), self._opened() as descriptor:
            start = size = os.fstat(descriptor).st_size
            os.kill(position.pid, number)
            deadline = time.monotonic() + _STACK_SECONDS
            while time.monotonic() < deadline:
                time.sleep(0.01)
                earlier, size = size, os.fstat(descriptor).st_size
                if start < size == earlier:
                    break
            return os.pread(descriptor, size - start, start).decode(errors="replace")
        return ""

    def crash_stack(self) -> str:
        """Return the stack that a crash left, if any."""
        with contextlib.suppress(OSError), self._opened() as descriptor:
            text = os.pread(descriptor, os.fstat(descriptor).st_size, _HEADER.size).decode(errors="replace")
            return text.partition("Fatal Python error")[2]
        return ""


class InheritedStatusFile(StatusFile):
    """A file with no name, which the parent opens and hands down. Nothing is left of it after any kill."""

    def __init__(self, descriptor: int | None = None) -> None:
        if descriptor is None:
            if hasattr(os, "memfd_create"):
                descriptor = os.memfd_create(_PREFIX)
            else:
                descriptor, path = tempfile.mkstemp(prefix=_PREFIX)
                os.unlink(path)
            os.write(descriptor, _EMPTY)
        self.descriptor = descriptor

    def _create(self) -> int:
        return self.descriptor

    def _opened(self) -> contextlib.AbstractContextManager[int]:
        return contextlib.nullcontext(self.descriptor)

    def remove(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


class NamedStatusFile(StatusFile):
    """A file that the worker makes on its own machine, under a name that the parent chose."""

    def __init__(self) -> None:
        self._name = _PREFIX + os.urandom(12).hex()

    @property
    def _path(self) -> Path:
        # Not TMPDIR where it can be helped: the worker and its reader may have different ones.
        return Path("/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir(), self._name)

    def _create(self) -> int:
        import fcntl

        # A worker holds a lock on its file for life, so an old file with no lock is one that a killed parent left.
        for other in self._path.parent.glob(_PREFIX + "*"):
            with contextlib.suppress(OSError), open(os.open(other, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if time.time() - other.stat().st_mtime > _STALE_SECONDS:
                    other.unlink()
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        os.write(descriptor, _EMPTY)
        return descriptor

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        with open(self._path, "rb", buffering=0) as file:
            yield file.fileno()

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)

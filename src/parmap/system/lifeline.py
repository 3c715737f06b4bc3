"""No worker outlives its parent, and none keeps another alive.

Each worker holds the read end of a pipe whose write end only the parent holds. When that end closes, the kernel
sends a signal that ends the worker without the GIL: SIGKILL on Linux, and SIGIO on macOS. On Windows `link.py` uses a
job object instead.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from functools import cache
from typing import Protocol

from parmap.system.processes import after_fork


class _Closable(Protocol):
    def close(self) -> None: ...


_private: set[_Closable] = set()
_lock = threading.RLock()


def launch_lock() -> threading.RLock:
    """Hold it from making a worker's descriptors until they are private or closed, so that no fork copies them."""
    return _lock


def keep_private(*files: _Closable) -> None:
    """Close these in every child that this process forks, whoever forks it."""
    _watch_forks()
    _private.update(files)


def close_private(*files: _Closable) -> None:
    for file in files:
        file.close()
        _private.discard(file)


def die_with_parent(descriptor: int) -> None:
    """In a worker, tie its life to the pipe."""
    import fcntl

    fcntl.fcntl(descriptor, fcntl.F_SETOWN, os.getpid())
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
        try:
            os.read(descriptor, 1)
        except BlockingIOError:
            return
        os._exit(1)  # The parent died before the signal was set up.
    # macOS ignores SIGIO by default, and a handler in Python would wait for the GIL. So C's `_exit` is the handler.
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGIO, libc._exit)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)
    # For a parent that died before this, and a function that takes the signal for itself.
    threading.Thread(target=_exit_at_end, args=(descriptor,), name="parmap-lifeline", daemon=True).start()


def follow(pid: int) -> None:
    """Exit soon after another process does. It is the weaker way, as C code can keep the GIL from its thread."""
    import psutil

    def watch(parent: psutil.Process) -> None:
        with contextlib.suppress(psutil.Error):
            if sys.platform == "win32":
                parent.wait()  # Each look at a status would list all of the machine's processes.
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(1)

    with contextlib.suppress(psutil.Error):
        threading.Thread(target=watch, args=(psutil.Process(pid),), name="parmap-lifeline", daemon=True).start()


def _exit_at_end(descriptor: int) -> None:
    os.read(descriptor, 1)
    os._exit(1)


@cache
def _watch_forks() -> None:
    after_fork(_after_fork)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    close_private(*_private)

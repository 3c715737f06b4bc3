"""Helpers that workers import too, so this module imports little."""

import contextlib
import ctypes
import os
import resource
import signal
import time
from pathlib import Path

LOCAL = [
    *(
        f"{library}-{method}"
        for library in ("multiprocessing", "multiprocess", "pathos")
        for method in ("fork", "forkserver", "spawn")
    ),
    "loky",
    "subprocess",  # The example in docs/backends.md, installed with an entry point.
]
WITH_WORKERS = [*LOCAL, "ray"]


def keywords(name, **more):
    backend, _, method = name.partition("-")
    return {"backend": backend, "start_method": method or None, "num_proc": 2, **more}


def log(path, value):
    with open(path, "a") as file:
        file.write(f"{value}\n")


def logged(path):
    return [int(line) for line in Path(path).read_text().split()] if os.path.exists(path) else []


def first_time(path):
    with contextlib.suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL))
        return True
    return False


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_until_gone(pids):
    assert pids
    wait_for(lambda: not any(map(is_alive, pids)), 30)


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def stall_in_c():
    """Hold the GIL, and run no signal handler of Python's."""
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)


class TwoPartError(Exception):
    def __init__(self, code, detail):
        super().__init__(f"{code}: {detail}")
        self.code = code


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


def result_of(scheduler, future):
    while not future.done():
        scheduler.wait()
    return future.result()

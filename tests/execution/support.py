"""Helpers that workers import too, so this module imports little."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import subprocess
import sys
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
ON_WINDOWS = sys.platform == "win32"
QUICKEST_START = "fork" if sys.platform == "linux" else "spawn"
# What an error says of a worker after `kill` and after `segfault`.
KILLED = "exited with code 15" if ON_WINDOWS else "was killed by SIGKILL"
CRASHED = "exited with code 0xC0000005" if ON_WINDOWS else "was killed by SIGSEGV"


def keywords(name, **more):
    backend, _, method = name.partition("-")
    return {"backend": backend, "start_method": method or None, "num_proc": 2, **more}


def importable():
    """Return the variables with which a script can import this module."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.getenv("PYTHONPATH")]))}


def log(path, value):
    with open(path, "ab", buffering=0) as file:
        if ON_WINDOWS:
            _lock(file)  # Appending is a seek and then a write there, so two processes could overwrite each other.
        file.write(f"{value}\n".encode())


def _lock(file):
    """Lock a byte far past the end, which keeps no reader out, until the file is closed."""
    import msvcrt

    file.seek(1 << 30)
    while True:
        with contextlib.suppress(PermissionError):
            return msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        time.sleep(0.001)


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
    import psutil

    try:
        return psutil.pid_exists(pid) if ON_WINDOWS else psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until_gone(pids):
    assert pids
    wait_for(lambda: not any(map(is_alive, pids)), 30)


def kill(pid):
    os.kill(pid, signal.SIGTERM if ON_WINDOWS else signal.SIGKILL)  # Neither can be caught.


def kill_self():
    kill(os.getpid())


def start_in_terminal(command, **keywords):
    """Start a program that takes `press_ctrl_c`, even if this process ignores that."""
    if ON_WINDOWS:
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
        return subprocess.Popen(command, creationflags=subprocess.CREATE_NO_WINDOW, **keywords)
    return subprocess.Popen(
        command, start_new_session=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **keywords
    )


def press_ctrl_c(program):
    """It reaches the program's children too."""
    if not ON_WINDOWS:
        os.killpg(program.pid, signal.SIGINT)
        return
    # Only a process that is attached to the program's console can do it.
    source = f"""if True:
        from ctypes import windll
        windll.kernel32.FreeConsole()
        assert windll.kernel32.AttachConsole({program.pid})
        windll.kernel32.SetConsoleCtrlHandler(None, True)
        assert windll.kernel32.GenerateConsoleCtrlEvent(0, 0)
    """
    subprocess.run([sys.executable, "-S", "-c", source], check=True)


def segfault():
    if ON_WINDOWS:
        faulthandler._read_null()  # ctypes would turn the crash into an exception.
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def stall_in_c():
    """Hold the GIL, and run no signal handler of Python's."""
    if ON_WINDOWS:
        ctypes.PyDLL("kernel32").Sleep(-1)
    mutex = ctypes.create_string_buffer(64)
    ctypes.PyDLL(None).pthread_mutex_init(mutex, None)  # On macOS, zeros are no mutex.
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

"""Forking, signalling and killing processes, and what their exit codes say."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

if sys.platform == "win32":
    from parmap.system import windows_processes

PLATFORM = sys.platform
START_METHODS = ("spawn",) if sys.platform == "win32" else ("fork", "forkserver", "spawn")

_PR_SET_CHILD_SUBREAPER = 36
_KILL = getattr(signal, "SIGKILL", signal.SIGTERM)  # On Windows, `os.kill` ends a process with either.
_NO_FORK = {
    "linux": None,
    "darwin": "macOS system libraries crash in a forked child",
    "win32": "Windows has no fork",
}

_CRASH = "a crash in native code"
_GAVE_UP = "native code gave up"
_CAUSES = {
    "SIGKILL": "often the out-of-memory killer",
    "SIGSEGV": _CRASH,
    "SIGABRT": _GAVE_UP,
    "SIGBUS": "often a mapped file that shrank, or a full disk",
}
# Windows has no signals. A crash there exits with one of its status codes.
_STATUSES = {
    0xC0000005: f"an access violation: {_CRASH}",
    0xC0000006: "a mapped file could not be read",
    0xC0000017: "out of memory",
    0xC000001D: "an instruction that this CPU lacks",
    0xC00000FD: "a stack overflow",
    0xC000012D: "out of memory",
    0xC000013A: "Ctrl-Break, or its console was closed",
    0xC0000374: f"a corrupted heap: {_CRASH}",
    0xC0000409: _GAVE_UP,
}
# Whoever kills a process there picks its code. psutil's is 15, and PowerShell's -1.
_KILLED = "as it does when another program kills it"
_KILLS = {1: "an error in Python, or a kill by Task Manager or taskkill", 15: _KILLED, 0xFFFFFFFF: _KILLED}
_KILLERS_CODES: dict[int | None, str] = dict(_KILLS.items()) if sys.platform == "win32" else {}


def why_no_fork(platform: str) -> str | None:
    """Return why workers are never forked on a platform, or None if they may be."""
    return _NO_FORK.get(platform, f"the guards cannot inspect a process on {platform}")


def check_ray() -> None:
    """Raise where parmap cannot promise with Ray what it promises with other backends."""
    if sys.platform == "win32":
        raise NotImplementedError(
            'the backend "ray" does not work on Windows. Leave backend unset for local workers, or use WSL.'
        )


def after_fork(function: Callable[[], object]) -> None:
    """Call a function in every child that this process forks from now on."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def release_after_fork(lock: Any) -> None:
    """Free a lock in every forked child, which lacks the thread that may hold it."""
    after_fork(lambda: lock._at_fork_reinit())  # A system without fork lacks the method too.


def pid_namespace() -> int:
    """Return a number that differs between containers, in which one process id means different processes."""
    return os.stat("/proc/self/ns/pid").st_ino if sys.platform == "linux" and os.path.exists("/proc/self/ns/pid") else 0


def kill(pid: int, *, with_descendants: bool) -> None:
    """End a process at once, and if asked those that it started, such as a command that hangs."""
    for each in (pid, *(_descendants(pid) if with_descendants else ())):
        with contextlib.suppress(OSError):  # It has ended, or is another user's.
            os.kill(each, _KILL)


def _descendants(pid: int) -> list[int]:
    # psutil reads every process of the machine for this, so it is only the fallback.
    if sys.platform == "linux" and os.path.exists(f"/proc/{pid}/task/{pid}/children"):
        children: list[int] = []
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                with open(f"/proc/{pid}/task/{thread}/children") as file:
                    children += map(int, file.read().split())
        return [*children, *(other for child in children for other in _descendants(child))]
    import psutil

    try:
        return [child.pid for child in psutil.Process(pid).children(recursive=True)]
    except psutil.Error:
        return []


@contextlib.contextmanager
def process_tree(command: list[str]) -> Iterator[None]:
    """Run a command as a child. At the end of the block, kill all descendants of this process.

    On Linux this process adopts those whose parent has ended, so that none escapes.
    """
    import psutil

    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.posix_spawn(command[0], command, os.environ)
    try:
        yield
    finally:
        while descendants := psutil.Process().children(recursive=True):
            for process in descendants:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            with contextlib.suppress(ChildProcessError):
                os.wait()
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass


def remove_openmp_file(pid: int) -> None:
    """Remove the file that LLVM OpenMP leaves for each process that ends without its exit handlers."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}")


@contextlib.contextmanager
def ctrl_c_blocked() -> Iterator[None]:
    """Hold Ctrl-C back in this thread. A child that starts in the block inherits that, until `ignore_ctrl_c`."""
    if sys.platform == "win32":
        yield  # There `launching.start` keeps Ctrl-C from the child, for good.
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def ignore_ctrl_c() -> None:
    """In a worker: Ctrl-C reaches the whole process group, and the parent alone reports it."""
    signal.signal(signal.SIGINT, lambda *_: None)  # SIG_IGN would pass to the function's subprocesses.
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})


def reset_signals(*, forked: bool) -> None:
    """In a worker, drop the parent's signal settings that would keep it from stopping."""
    if threading.current_thread() is not threading.main_thread():
        return
    # An ignored or blocked signal stays so even through exec.
    if forked or signal.getsignal(signal.SIGTERM) == signal.SIG_IGN:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    if forked:
        # The parent's event loop would take this worker's signals for its own.
        signal.set_wakeup_fd(-1)
        # Other handlers stay: a function may count on the parent's SIGALRM handler.
        for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGCHLD):
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)


def write_stacks_to(descriptor: int) -> None:
    """Write this process's stack to a file when it crashes, and at each `request_stack`."""
    if sys.platform == "win32":
        faulthandler.enable(descriptor, all_threads=True)  # A request is answered by another thread.
        windows_processes.crash_without_a_window()
        # In one write. `faulthandler` makes many, and its reader could not tell a pause from the end.
        windows_processes.answer_stack_requests(
            lambda: os.write(descriptor, "\n".join(map(stack_text, sys._current_frames().values())).encode())
        )
    else:
        faulthandler.enable(descriptor, all_threads=False)
        faulthandler.register(_stack_signal(), descriptor, all_threads=False)


def stack_text(top: FrameType) -> str:
    """Return a thread's stack as `faulthandler` would write it."""
    frames = traceback.walk_stack(top)
    text = "".join(f'  File "{it.f_code.co_filename}", line {line} in {it.f_code.co_name}\n' for it, line in frames)
    return text.encode("ascii", "backslashreplace").decode()


def show_all_threads(descriptor: int) -> None:
    """Answer `request_stack` with the stacks of all threads, as Windows always does."""
    if sys.platform != "win32":
        faulthandler.register(_stack_signal(), descriptor, all_threads=True)


def request_stack(pid: int, *, may_kill: bool) -> None:
    """Make a process write its stack. It must have called `write_stacks_to`, or this kills it.

    On Windows, a process in which C code holds the GIL answers only if it `may_kill`, and then ends.
    """
    if sys.platform == "win32":
        windows_processes.request_stack(pid, may_kill=may_kill)
    else:
        os.kill(pid, _stack_signal())


def _stack_signal() -> int:
    # Programs that use the user signals are common, and those that use the real-time ones are rare.
    return signal.SIGRTMIN + 5 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2


def set_variables(variables: Mapping[str, str | None]) -> None:
    """Change this process's environment. None unsets a variable."""
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if "TZ" in variables and hasattr(time, "tzset"):
        time.tzset()


def signal_name(code: int | None) -> str | None:
    """A negative exit code is a signal, and None is a code that nobody told."""
    if code is None or code >= 0:
        return None
    try:
        return signal.Signals(-code).name
    except ValueError:
        return f"signal {-code}"


def fate_of(code: int | None) -> str:
    """Say how a process with this exit code ended."""
    if code is None:
        return "died"
    if code < 0:
        return f"was killed by {signal_name(code)}"
    return f"exited with code 0x{code:X}" if code >= 1 << 31 else f"exited with code {code}"


def likely_cause(code: int | None) -> str | None:
    return _KILLERS_CODES.get(code) or _STATUSES.get(code or 0) or _CAUSES.get(signal_name(code) or "")


def may_be_kill(code: int | None) -> bool:
    """Tell whether the end may have come from outside the process."""
    return code is None or code in _KILLERS_CODES or signal_name(code) in ("SIGKILL", "SIGTERM")

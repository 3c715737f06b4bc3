"""What stands in for signals and inherited descriptors on Windows."""

import _winapi
import ctypes
import msvcrt
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from ctypes import wintypes
from types import SimpleNamespace
from typing import Any

assert sys.platform == "win32"

_TERMINATE, _SET_QUOTA, _SET_EVENT = 0x1, 0x100, 0x2
_EXTENDED_LIMITS, _BREAKAWAY_OK, _KILL_ON_CLOSE = 9, 0x800, 0x2000
_NO_ERROR_WINDOWS = 0x3
_SHARE_ALL = 7
_ONLY_ONCE = 0x8
_PIPE_BYTES = 1 << 18
_ABORT_MILLISECONDS = 10_000

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
for _name in ("CreateJobObjectW", "CreateEventW", "OpenEventW", "OpenProcess", "ReOpenFile"):
    getattr(_kernel, _name).restype = wintypes.HANDLE


def _create_process(program: str, command: str, *arguments: Any) -> Any:
    process_security, thread_security, inherits, flags, *rest = arguments
    flags |= subprocess.CREATE_NEW_PROCESS_GROUP
    return _winapi.CreateProcess(program, command, process_security, thread_security, inherits, flags, *rest)


def _create_pipe(security: Any, size: int) -> tuple[int, int]:
    return _winapi.CreatePipe(security, _PIPE_BYTES)


WINAPI_FOR_WORKERS = SimpleNamespace(**{**vars(_winapi), "CreateProcess": _create_process, "CreatePipe": _create_pipe})
"""`_winapi` for the code of a library that starts a worker.

A process in a group of its own ignores Ctrl-C from its first moment. And with room in the pipe for the worker's
arguments, the parent neither waits until each worker has booted, nor for ever if one dies before that.
"""


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set", ctypes.c_size_t * 2),
        ("processes", wintypes.DWORD),
        ("affinity", ctypes.c_size_t),
        ("priorities", wintypes.DWORD * 2),
        ("transfers", ctypes.c_uint64 * 6),
        ("memory", ctypes.c_size_t * 4),
    )


class JobObject:
    """Processes, with all that they start, which Windows kills once this is closed or its owner has died."""

    def __init__(self) -> None:
        self._handle = _kernel.CreateJobObjectW(None, None)
        if not self._handle or not self._limit(_BREAKAWAY_OK | _KILL_ON_CLOSE):
            raise ctypes.WinError(ctypes.get_last_error())

    def add(self, pid: int) -> None:
        """It fails for a process that has ended, which its parent will notice."""
        if process := _kernel.OpenProcess(_TERMINATE | _SET_QUOTA, False, pid):
            _kernel.AssignProcessToJobObject(wintypes.HANDLE(self._handle), wintypes.HANDLE(process))
            _winapi.CloseHandle(process)

    def spare(self) -> None:
        """Let the processes live on."""
        self._limit(_BREAKAWAY_OK)

    def close(self) -> None:
        handle, self._handle = self._handle, None
        if handle:
            _winapi.CloseHandle(handle)

    def _limit(self, flags: int) -> bool:
        limits, job = _JobLimits(flags=flags), wintypes.HANDLE(self._handle)
        return bool(_kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits)))


def reopen(handle: int) -> int:
    """Trade a file's handle from another process for a descriptor that has its own position in the file."""
    access = wintypes.DWORD(_winapi.GENERIC_READ | _winapi.GENERIC_WRITE)
    own = _kernel.ReOpenFile(wintypes.HANDLE(handle), access, _SHARE_ALL, 0)
    if own == wintypes.HANDLE(-1).value:
        raise ctypes.WinError(ctypes.get_last_error())
    _winapi.CloseHandle(handle)
    return msvcrt.open_osfhandle(own, os.O_RDWR | os.O_NOINHERIT)


def crash_without_a_window() -> None:
    """A crashed process would else live on until someone answers Windows' error report."""
    _kernel.SetErrorMode(_kernel.GetErrorMode() | _NO_ERROR_WINDOWS)


def answer_stack_requests(answer: Callable[[], object]) -> None:
    """Wait for two named events, in place of a signal.

    At the first a Python thread calls `answer`, and so needs the GIL. At the second a thread of Windows calls C's
    `raise(SIGABRT)`, whereupon `faulthandler` writes the stacks without the GIL, and the process ends.
    """
    gentle, fatal = (_kernel.CreateEventW(None, False, False, _event(os.getpid(), kill)) for kill in (False, True))
    abort, wait = getattr(ctypes.CDLL("ucrtbase"), "raise"), ctypes.byref(wintypes.HANDLE())
    number = ctypes.c_void_p(signal.SIGABRT)
    _kernel.RegisterWaitForSingleObject(wait, wintypes.HANDLE(fatal), abort, number, _winapi.INFINITE, _ONLY_ONCE)

    def serve() -> None:
        while _winapi.WaitForSingleObject(gentle, _winapi.INFINITE) == _winapi.WAIT_OBJECT_0:
            answer()

    threading.Thread(target=serve, name="parmap-stacks", daemon=True).start()


def request_stack(pid: int, *, may_kill: bool) -> None:
    if not (event := _kernel.OpenEventW(_SET_EVENT, False, _event(pid, may_kill))):
        return
    process = _kernel.OpenProcess(_winapi.SYNCHRONIZE, False, pid) if may_kill else None
    _kernel.SetEvent(wintypes.HANDLE(event))
    _winapi.CloseHandle(event)
    if process:
        _winapi.WaitForSingleObject(process, _ABORT_MILLISECONDS)
        _winapi.CloseHandle(process)


def _event(pid: int, kills: bool) -> str:
    return f"Local\\parmap-{'last-' if kills else ''}stack-{pid}"

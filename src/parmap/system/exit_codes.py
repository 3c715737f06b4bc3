"""What the exit code of a process says. A negative code is a signal, and None is a code that nobody told."""

import signal
import sys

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


def signal_name(code: int | None) -> str | None:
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

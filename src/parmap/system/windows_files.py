"""The calls of Windows that Python's `os` does not offer."""

import ctypes
import msvcrt
import os
import sys
from ctypes import wintypes

assert sys.platform == "win32"

_READ_ATTRIBUTES, _SHARE_ALL, _OPEN_EXISTING, _FOLDERS_TOO = 0x80, 7, 3, 0x02000000
_INVALID_HANDLE = wintypes.HANDLE(-1).value
# FILE_BASIC_INFO holds four times, in steps of 100 ns since 1601, and then the attributes.
_BASIC_INFO, _CHANGE_TIME, _STEPS_BEFORE_1970 = 0, 3, 116_444_736 * 10**9

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateFileW.restype = wintypes.HANDLE


def status_of(file: int | str | os.PathLike[str]) -> os.stat_result:
    """Python gives the time of creation as `st_ctime_ns`, or for a descriptor in some versions that of the change."""
    status = os.stat(file)
    if isinstance(file, int):
        changed = _change_time(msvcrt.get_osfhandle(file))
    else:
        # A handle without the right to read or write keeps no other program from the file.
        handle = _kernel.CreateFileW(
            os.fspath(file), _READ_ATTRIBUTES, _SHARE_ALL, None, _OPEN_EXISTING, _FOLDERS_TOO, None
        )
        changed = _change_time(handle)
        if handle != _INVALID_HANDLE:
            _kernel.CloseHandle(wintypes.HANDLE(handle))
    fields = {name: getattr(status, name) for name in dir(status) if name.endswith("_ns")}
    return os.stat_result(status, {**fields, "st_ctime_ns": changed or status.st_mtime_ns})


def _change_time(handle: int) -> int | None:
    """Return None where the file system keeps no such time, as FAT does."""
    info = (ctypes.c_int64 * 5)()
    _kernel.GetFileInformationByHandleEx(wintypes.HANDLE(handle), _BASIC_INFO, info, ctypes.sizeof(info))
    return (info[_CHANGE_TIME] - _STEPS_BEFORE_1970) * 100 if info[_CHANGE_TIME] else None

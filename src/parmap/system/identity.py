"""The facts that tell, without reading a file, whether it has been touched."""

import os
import sys

Identity = tuple[int, int, int, int]


def file_identity(file: str | os.PathLike[str] | int) -> Identity:
    """Size, modification time, change time and inode. A program can set the second, but not the third.

    `file` is a path or a descriptor, and the times are in nanoseconds.
    """
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns, _change_time(file, status), status.st_ino


if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes import wintypes

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateFileW.restype = wintypes.HANDLE
    _READ_ATTRIBUTES, _SHARE_ALL, _OPEN_EXISTING, _FOLDERS_TOO, _BASIC_INFO = 0x80, 7, 3, 0x02000000, 0
    _TICKS_BEFORE_1970 = 116_444_736_000_000_000

    def _change_time(file: str | os.PathLike[str] | int, status: os.stat_result) -> int:
        """Here `st_ctime` is when the file was made. NTFS keeps a change time too, which FAT gives as 0."""
        if isinstance(file, int):
            return _change_time_of(msvcrt.get_osfhandle(file)) or status.st_mtime_ns
        path = os.fspath(file)
        handle = _kernel.CreateFileW(path, _READ_ATTRIBUTES, _SHARE_ALL, None, _OPEN_EXISTING, _FOLDERS_TOO, None)
        if handle == wintypes.HANDLE(-1).value:
            return status.st_mtime_ns
        try:
            return _change_time_of(handle) or status.st_mtime_ns
        finally:
            _kernel.CloseHandle(wintypes.HANDLE(handle))

    def _change_time_of(handle: int) -> int:
        # The times of creation, access, write and change, in ticks of 100 nanoseconds, and then the attributes.
        info = (ctypes.c_int64 * 5)()
        _kernel.GetFileInformationByHandleEx(wintypes.HANDLE(handle), _BASIC_INFO, info, ctypes.sizeof(info))
        return int(info[3] and (info[3] - _TICKS_BEFORE_1970) * 100)

else:

    def _change_time(file: str | os.PathLike[str] | int, status: os.stat_result) -> int:
        return status.st_ctime_ns

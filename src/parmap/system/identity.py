"""The facts that tell, without reading a file, whether it has been touched."""

import os

from parmap.system.files import status_of

Identity = tuple[int, int, int, int]


def file_identity(file: str | os.PathLike[str] | int) -> Identity:
    """Size, modification time, change time and inode. A program can set the second, but not the third.

    `file` is a path or a descriptor, and the times are in nanoseconds.
    """
    status = status_of(file)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino

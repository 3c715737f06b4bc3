"""Files on this machine."""

import os
import stat

from parmap.errors import DataFileError
from parmap.files.datafile import DataFile, PositionedReader
from parmap.system.files import open_descriptor, read_at, status_of
from parmap.system.identity import Identity


def describe(path: str) -> DataFile:
    status = status_of(path)
    if not stat.S_ISREG(status.st_mode):
        raise DataFileError(f"{path} is a pipe or a device, which cannot be read twice. Save its content to a file.")
    return DataFile(path, status.st_size, _version(status), status.st_ino)


def identity_of(file: DataFile) -> Identity:
    _, written, _, changed = file.version.split()
    return file.size or 0, int(written), int(changed), file.inode


def check_unchanged(file: DataFile, descriptor_or_path: int | str) -> None:
    status = status_of(descriptor_or_path)
    file.check(status.st_size)
    if _version(status) != file.version:
        raise file.changed("it was written to, replaced, or given other attributes")


def _version(status: os.stat_result) -> str:
    # A program can set the time of the last write back, but not that of the last change.
    return f"mtime {status.st_mtime_ns} ctime {status.st_ctime_ns}"


class LocalReader(PositionedReader):
    """Holds no descriptor between reads, so any number of files can be half read at once."""

    def _read_some(self, size: int) -> bytes:
        descriptor = open_descriptor(self.file.url)
        try:
            data = read_at(descriptor, size, self._position)
            check_unchanged(self.file, descriptor)
        finally:
            os.close(descriptor)
        return data

"""Arrow files that are mapped into memory, and the runs of bytes in them that hold tables."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pyarrow as pa

from parmap.errors import DataFileError
from parmap.files.content.aliases import first_name, own_name
from parmap.system.identity import file_identity

_for_workers: ContextVar[bool] = ContextVar("for_workers", default=False)


@contextmanager
def pickling_for_workers() -> Iterator[None]:
    """Within this block, pickles are for processes that end before this one drops the data."""
    token = _for_workers.set(True)
    try:
        yield
    finally:
        _for_workers.reset(token)


def is_pickling_for_workers() -> bool:
    from multiprocessing.context import get_spawning_popen

    return _for_workers.get() or get_spawning_popen() is not None


class MappedFile:
    """A file as it was when we first saw it. It holds no descriptor, and its mapping outlives its name."""

    def __init__(self, path: str, token: str | None = None, keeper: object = None, stands_for_memory: bool = False):
        self.path = os.path.abspath(path)
        self.identity = file_identity(self.path)
        self.keeper = keeper
        """Keeps the file on disk while this object lives."""
        self.stands_for_memory = stands_for_memory
        """The user has no file in mind, so an ordinary pickle must carry the bytes."""
        self._buffer: Any = None
        if token is None:
            self._own_name = own_name(self.path, self.identity)
        else:
            self.token = token

    @cached_property
    def token(self) -> str:
        """What stands for the content in a fingerprint. For a file of the user's, a `touch` leaves it as it is."""
        return first_name(self.path, self.identity, self._own_name) if self.keeper is None else self._own_name

    def map(self) -> Any:
        """Return the file's bytes as an Arrow buffer."""
        if self._buffer is None:
            try:
                with pa.memory_map(self.path) as mapping:
                    buffer = mapping.read_buffer()
                # A rename, a link or a chmod moves only the change time, but so does a disguised rewrite.
                unchanged = file_identity(self.path) == self.identity
            except FileNotFoundError:
                raise DataFileError(f"{self.path} holds rows of this dataset, and no longer exists.") from None
            if not unchanged:
                raise DataFileError(f"{self.path} has changed since this dataset was opened. Open it again.")
            self._buffer = buffer
        return self._buffer

    def is_current(self) -> bool:
        """Tell whether another process would find this same file under its name."""
        try:
            return file_identity(self.path) == self.identity
        except OSError:
            return False

    def __getstate__(self) -> dict[str, Any]:
        for_workers = is_pickling_for_workers()
        state = {**self.__dict__, "_buffer": None, "keeper": None if for_workers else self.keeper}
        if (self.stands_for_memory and not for_workers) or (self._buffer is not None and not self.is_current()):
            state["_buffer"] = self.map()
        return state


@dataclass(eq=False)
class Region:
    """One table in Arrow's IPC form, inside a mapped file. It is parsed at first use."""

    file: MappedFile
    offset: int = 0
    length: int | None = None
    _table: Any = field(default=None, init=False, repr=False)

    @property
    def table(self) -> Any:
        if self._table is None:
            buffer = self.file.map()
            try:
                self._table = read_ipc(buffer.slice(self.offset, self.length))
            except (pa.ArrowException, OSError, IndexError) as error:
                raise DataFileError(f"{self.file.path} is not a whole Arrow file: {error}") from None
        return self._table

    def __reduce__(self) -> tuple[Any, ...]:
        return Region, (self.file, self.offset, self.length)


def read_ipc(data: Any) -> Any:
    """Read a table in Arrow's stream or file form, without a copy."""
    buffer = data if isinstance(data, pa.Buffer) else pa.py_buffer(data)
    opener = pa.ipc.open_file if buffer[:6].to_pybytes() == b"ARROW1" else pa.ipc.open_stream
    return opener(buffer, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()


def write_ipc(table: Any) -> Any:
    """Return a table in Arrow's stream form. Unlike a pickle, it holds only the rows that a slice shows."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()

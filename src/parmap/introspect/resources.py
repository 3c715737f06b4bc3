"""Open files, sockets and connections: what two processes cannot share."""

import contextlib
import functools
import io
import sys
from typing import Any

from parmap.introspect.findings import type_name

# Classes by name, so that none of their modules has to be imported.
_KINDS = {
    "_io._IOBase": "file",
    "_socket.socket": "socket",
    "sqlite3.Connection": "connection",
    "sqlite3.Cursor": "cursor",
    "multiprocessing.connection._ConnectionBase": "connection",
    "multiprocess.connection._ConnectionBase": "connection",
    "pyarrow.lib.NativeFile": "file",
    "pyarrow._parquet.ParquetReader": "file",
    "h5py._hl.base.HLObject": "file",
    "soundfile.SoundFile": "file",
    "_dbm.dbm": "file",
    "_gdbm.gdbm": "file",
    "posix.ScandirIterator": "folder",
    "_duckdb.DuckDBPyConnection": "connection",
    "duckdb.duckdb.DuckDBPyConnection": "connection",
    "psycopg.Connection": "connection",
    "psycopg2.extensions.connection": "connection",
    "psycopg2.extensions.cursor": "cursor",
    "_mysql.connection": "connection",
    "pyodbc.Connection": "connection",
    "zmq.sugar.socket.Socket": "socket",
}
_STREAMS = ("stdin", "stdout", "stderr")


@functools.lru_cache(maxsize=4096)
def resource_kind(kind: type) -> str | None:
    """Return "file", "socket" and so on for a class of resources, else None."""
    if issubclass(kind, io.StringIO | io.BytesIO):
        return None
    for base in type.mro(kind):
        if found := _KINDS.get(f"{base.__module__}.{base.__name__}"):
            return found
    return None


def standard_stream(value: object) -> str | None:
    """Return the name under `sys` of a standard stream, such as "stdout" or "stdout.buffer", else None."""
    for name in _STREAMS:
        for stream in (getattr(sys, name, None), getattr(sys, f"__{name}__", None)):
            if value is stream:
                return name
            if value is getattr(stream, "buffer", stream):
                return f"{name}.buffer"
    return None


def is_closed(resource: Any) -> bool:
    """Tell whether a resource says that it is closed."""
    with contextlib.suppress(Exception):
        return resource.closed is True
    with contextlib.suppress(Exception):
        return bool(resource._closed is True)
    return False


def describe(resource: Any) -> str:
    """Say what a resource is: "an open file ('log.txt')"."""
    kind: type = type(resource)
    detail = type_name(kind)
    with contextlib.suppress(Exception):
        if isinstance(resource.name, str):
            detail = repr(resource.name)
    return f"{'a closed' if is_closed(resource) else 'an open'} {resource_kind(kind)} ({detail})"

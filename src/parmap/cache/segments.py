"""Writes outputs to a segment: a file of Arrow IPC streams, end to end, that one process appends to.

Bytes count only once a commit names them, so whatever a crash or a full disk leaves at the end is never read.
"""

import contextlib
import errno
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import xxhash

from parmap.cache.records import Blob, StoredChunk
from parmap.files.scratch import unique_name
from parmap.table.arrow.arrays import numpy_to_arrow
from parmap.table.arrow.mapped import write_ipc
from parmap.table.convert.type_stats import NO_STATS, merge_stats
from parmap.table.output import Output
from parmap.table.storage.stores import Rows, as_positions

SUFFIX = ".segment"
# Smaller outputs are joined before they are written, since each array costs its readers a fixed time.
_BATCH_BYTES = 1 << 17
_BATCH_TABLES = 512
_TASK_BYTES = 1 << 28
_TASK_BYTES_IN_MEMORY = 1 << 24
_ALIGNMENT = 64
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class Destination:
    folder: Path | None
    """None: all bytes travel back with their commit."""
    is_entry: bool = False
    """An entry's blobs are all in files, and have checksums."""
    inline_bytes: int = 0
    """So many bytes of small blobs may travel back from each writer, which spares a small job any file."""


@contextlib.contextmanager
def naming_folder(folder: Path | None) -> Iterator[None]:
    """Say which disk a failed write was on."""
    try:
        yield
    except OSError as error:
        if folder is None or error.errno is None or "Cannot write the result" in str(error):
            raise
        if error.errno == errno.ENOENT:
            raise FileNotFoundError(
                errno.ENOENT,
                f"Cannot write the result to {folder}, which was deleted while in use. Run this step again.",
            ) from None
        room = "Make room there (`parmap cache clean` removes old results), or set" if error.errno in _FULL else "Set"
        raise type(error)(
            error.errno,
            f"Cannot write the result to {folder}: {error.strerror}. {room} PARMAP_CACHE_DIR to a folder on another "
            "disk.",
        ) from None


class _BlobSink:
    """The file-like object that Arrow writes one stream to."""

    closed = False

    def __init__(self, file: IO[bytes] | None, checksum: bool) -> None:
        self.file, self.length = file, 0
        self.parts: list[bytes] = []
        self.hasher = xxhash.xxh3_64() if checksum else None

    def write(self, data: Any) -> None:
        self.length += len(data)
        if self.hasher is not None:
            self.hasher.update(data)
        if self.file is None:
            self.parts.append(bytes(data))
        else:
            self.file.write(data)


def _copied(table: Any) -> Any:
    columns = [pa.concat_arrays(column.chunks) if column.num_chunks else column for column in table.columns]
    return pa.Table.from_arrays(columns, schema=table.schema)


class Segment:
    """Writes one blob at a time: `write` any number of tables of one schema, then `finish`."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._inline_left = destination.inline_bytes
        self._name = unique_name() + SUFFIX
        self._file: IO[bytes] | None = None
        self._waiting: list[Any] = []
        self._waiting_bytes = 0
        self._stream: tuple[Any, _BlobSink, Blob] | None = None

    def write(self, table: Any) -> int:
        size = int(table.nbytes)
        if size >= _BATCH_BYTES:
            self._drain()
        else:
            # Arrow shares the memory of NumPy arrays and tensors, which the function may fill again meanwhile.
            table = _copied(table)
        self._waiting.append(table)
        self._waiting_bytes += size
        if self._waiting_bytes >= _BATCH_BYTES or len(self._waiting) >= _BATCH_TABLES:
            self._drain()
        return size

    def finish(self) -> Blob:
        self._drain(whole=self._stream is None)
        assert self._stream is not None
        (writer, sink, blob), self._stream = self._stream, None
        with naming_folder(self._destination.folder):
            writer.close()
        blob.length = sink.length
        blob.checksum = "" if sink.hasher is None else sink.hasher.hexdigest()
        if sink.file is None:
            blob.data = b"".join(sink.parts)
            self._inline_left -= blob.length
        return blob

    def adopt(self, blob: Blob) -> None:
        """Move the bytes that a blob brought along into this segment."""
        data = blob.data if isinstance(blob.data, bytes) else write_ipc(blob.data)
        with naming_folder(self._destination.folder):
            self._append(blob).write(data)
        blob.length, blob.checksum, blob.data = len(data), xxhash.xxh3_64_hexdigest(data), None

    def flush(self) -> None:
        if self._file is not None:
            with naming_folder(self._destination.folder):
                self._file.flush()

    def close(self) -> None:
        self._stream, self._waiting = None, []
        if self._file is not None:
            # All that counts has been flushed. On a full disk, the rest fails once more here.
            with contextlib.suppress(OSError):
                self._file.close()

    def _append(self, blob: Blob) -> IO[bytes]:
        if self._file is None:
            assert self._destination.folder is not None
            self._file = (self._destination.folder / self._name).open("xb", buffering=1 << 16)
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        blob.file, blob.offset = self._name, self._file.tell()
        return self._file

    def _drain(self, whole: bool = False) -> None:
        if not self._waiting:
            return
        table = self._waiting[0] if len(self._waiting) == 1 else pa.concat_tables(self._waiting).combine_chunks()
        inline = self._destination.folder is None or (whole and self._waiting_bytes < self._inline_left)
        self._waiting, self._waiting_bytes = [], 0
        with naming_folder(self._destination.folder):
            if self._stream is None:
                blob = Blob(table.column_names)
                sink = _BlobSink(None if inline else self._append(blob), self._destination.is_entry)
                self._stream = pa.ipc.new_stream(pa.PythonFile(sink, mode="w"), table.schema), sink, blob
            self._stream[0].write_table(table)


class HeldSegment:
    """Stands in for a segment where the tables stay in this process."""

    def __init__(self) -> None:
        self._tables: list[Any] = []
        self._bytes = 0

    def write(self, table: Any) -> int:
        # Values may still lie in the input's file, which a result without the input's columns must not depend on.
        table = _copied(table)
        size = int(table.get_total_buffer_size())
        self._tables.append(table)
        self._bytes += size
        return size

    def finish(self) -> Blob:
        table = self._tables[0] if len(self._tables) == 1 else pa.concat_tables(self._tables)
        blob = Blob(table.column_names, length=self._bytes, data=table)
        self._tables, self._bytes = [], 0
        return blob

    def flush(self) -> None:
        pass

    close = flush


class ChunkWriter:
    """Joins like outputs that follow each other into chunks."""

    def __init__(self, destination: Destination, segment: HeldSegment | None = None) -> None:
        self._destination = destination
        self._segment = segment or Segment(destination)
        self._limit = _TASK_BYTES_IN_MEMORY if destination.folder is None else _TASK_BYTES
        self._chunks: list[StoredChunk] = []
        self._open: StoredChunk | None = None
        self._shape: object = None
        self._rows: list[Rows] = []
        self._has_gaps = self._has_places = False
        self._bytes = 0

    def add(self, output: Output) -> bool:
        """Store an output, and tell whether the task has room for more."""
        forms = [(name, column.stats.form_keys, column.array.type) for name, column in output.columns.items()]
        shape = (output.returned, output.dropped, forms)
        chunk = self._open
        rows = range(output.start, output.stop) if output.rows is None else output.rows
        # Rows that are computed later may belong in a gap, so a chunk has gaps only if it knows each row's place.
        has_gaps = chunk is not None and (self._has_gaps or output.start > chunk.stop)
        has_places = self._has_places and output.count == len(rows)
        if chunk is None or shape != self._shape or output.start < chunk.stop or (has_gaps and not has_places):
            self._end_chunk()
            has_gaps, has_places = False, output.count == len(rows)
            chunk = self._open = StoredChunk(output.start, output.stop, 0, output.returned, output.dropped, {})
            self._shape = shape
        for name, column in output.columns.items():
            chunk.type_stats[name] = merge_stats(chunk.type_stats.get(name, NO_STATS), column.stats)
        chunk.stop, chunk.count = output.stop, chunk.count + output.count
        self._rows.append(rows)
        self._has_gaps, self._has_places = has_gaps, has_places
        if output.columns:
            arrays = [column.array for column in output.columns.values()]
            self._bytes += self._segment.write(pa.Table.from_arrays(arrays, list(output.columns)))
        return self._bytes < self._limit

    def commit(self) -> list[StoredChunk]:
        """Return the chunks since the last commit, once all their bytes have left this process."""
        self._end_chunk()
        self._segment.flush()
        chunks, self._chunks, self._bytes = self._chunks, [], 0
        return chunks

    def close(self) -> None:
        self._segment.close()

    def restarted(self) -> "ChunkWriter":
        """Give up all that is not committed, and return a writer to go on with."""
        self.close()
        return ChunkWriter(self._destination)

    def _end_chunk(self) -> None:
        chunk, rows, self._open, self._rows = self._open, self._rows, None, []
        if chunk is None:
            return
        if chunk.type_stats:
            chunk.blobs.append(self._segment.finish())
        if chunk.count == sum(map(len, rows)) < chunk.stop - chunk.start:
            positions = np.concatenate([as_positions(part) for part in rows])
            self._segment.write(pa.Table.from_arrays([numpy_to_arrow(positions)], ["rows"]))
            chunk.rows = self._segment.finish()
        self._chunks.append(chunk)

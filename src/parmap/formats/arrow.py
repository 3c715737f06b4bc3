"""Arrow's IPC stream and file formats, of which Feather is one. A block is a whole file."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa

from parmap.alerts import warn
from parmap.errors import DataFileError
from parmap.files import DataFile
from parmap.files.opening import Content, open_content
from parmap.formats.base import Block, Columns, FileFormat
from parmap.formats.typed import batch_pieces, declared_features, is_direct, naming_damage, no_rows, open_seekable
from parmap.keywords import accept_defaults
from parmap.table.features import Features

_FILE_MARK = b"ARROW1"
_STREAM_MARK = b"\xff\xff\xff\xff"


class ArrowFormat(FileFormat):
    reads_empty_markers = False

    def __init__(self, features: Features | None, **others: object) -> None:
        accept_defaults("load_dataset", others, {})
        super().__init__(features, ())

    def blocks(self, files: Sequence[DataFile]) -> Sequence[Block]:
        return [Block(file) for file in files]

    def stored_features(self, files: Sequence[DataFile]) -> Features | None:
        if self.features is not None or not files:
            return self.features
        with _open(files[0]) as (schema, _):
            return declared_features(files[0], schema)

    def read(self, block: Block, first_row: int = 0) -> Generator[Columns, None, None]:
        with _open(block.file) as (schema, batches):
            own = declared_features(block.file, schema)
            row = 0
            for batch in batches:
                # Offsets in a damaged file would otherwise point outside its buffers.
                batch.validate(full=True)
                yield batch_pieces(batch, own, self.features, block.file, row, first_row + row)
                row += batch.num_rows
            if not row:
                yield batch_pieces(no_rows(schema), own, self.features, block.file, 0, first_row)


@contextmanager
def _open(file: DataFile) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    one_thread = pa.ipc.IpcReadOptions(use_threads=False)
    with naming_damage(file, "an Arrow", (_FILE_MARK, _STREAM_MARK)):
        with open_content(file) as content:
            mark = content.peek(len(_FILE_MARK))
            if mark.startswith(_STREAM_MARK):
                stream = pa.ipc.open_stream(pa.PythonFile(content, mode="r"), options=one_thread)
                yield stream.schema, _to_the_end(stream, content, file)
                return
        with open_seekable(file, is_direct(file)) as source:
            reader = pa.ipc.open_file(source, options=one_thread)
            yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))


def _to_the_end(stream: pa.RecordBatchReader, content: Content, file: DataFile) -> Iterator[pa.RecordBatch]:
    """Arrow stops without a word at the first end mark, and between two batches where there is none."""
    yield from stream
    if content.ran_out:
        warn(f"{file.name} has no end mark. If its writer was stopped, rows are missing.")
    elif content.peek(64).strip(b"\0"):
        raise DataFileError(f"{file.name} goes on after the end of its Arrow stream. Keep each stream in its own file.")

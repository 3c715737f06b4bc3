"""Rows from a `Dataset`'s table, cut into blocks of near-equal length."""

import os
from collections.abc import Callable, Generator
from typing import Any, ClassVar

from parmap.stream.core.cursor import MOST_ROWS
from parmap.stream.core.media import local_files
from parmap.stream.core.reader import BlockReader
from parmap.stream.core.rows import Stored
from parmap.stream.core.signature import digest
from parmap.table.convert.decode import to_python
from parmap.table.features import Features
from parmap.table.storage.stores import even_part
from parmap.table.table import Table

_SAMPLED_ROWS = 32
_CHUNK_BYTES = 1 << 23


class TableReader(BlockReader):
    # A slice of a table costs nothing here, and a copy if a worker sends it.
    runs_on_workers: ClassVar[bool] = False

    def __init__(self, table: Table, num_blocks: int) -> None:
        self._table, self._num_blocks = table, num_blocks

    @property
    def num_blocks(self) -> int:
        return self._num_blocks

    def describe(self) -> str:
        return f"dataset({self._table.num_rows} rows, {self._num_blocks} shards)"

    def identity(self) -> dict[str, str]:
        # Not the fingerprint: a result that is computed again in a new process gets a new one, with the same rows.
        table, size = self._table, self._table.num_rows
        rows = sorted({index * (size - 1) // (_SAMPLED_ROWS - 1) for index in range(_SAMPLED_ROWS)}) if size else []
        columns = table.features.items()
        sample = [digest(to_python(table.read(n, range(row, row + 1)), f)) for row in rows for n, f in columns]
        return {"the dataset's columns": digest(table.column_names), "the dataset's rows": digest(sample)}

    def features(self, peek: bool) -> Features:
        return self._table.features

    def size(self) -> float:
        table, rows = self._table, range(min(_SAMPLED_ROWS, self._table.num_rows))
        return len(rows) and sum(table.read(name, rows).nbytes for name in table.features) * table.num_rows / len(rows)

    def paths(self) -> list[str]:
        table = self._table
        if not (table.num_rows and self.has_media):
            return []
        first = [to_python(table.read(name, range(1)), feature) for name, feature in table.features.items()]
        return [os.path.abspath(media["path"]) for media in local_files(first)]

    def read(self, block: int, start: int, epoch: int, want: Callable[[], int]) -> Generator[Any, None, None]:
        rows = even_part(self._table.num_rows, self._num_blocks, block)[start:]
        size = 1
        while rows:
            chunk = self._table.to_arrow(rows[:size])
            rows = rows[size:]
            size = max(1, min(size * 4, MOST_ROWS, size * _CHUNK_BYTES // max(1, chunk.nbytes)))
            yield Stored(chunk, self._table.features)

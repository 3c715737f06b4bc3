"""Rows from data files.

Where the files declare no types, the first chunk of the first block gives the columns and their features, and each
later chunk takes them where its values fit. A state carries them, so that a resume need not read that chunk.
"""

import json
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from parmap.files import DataFile
from parmap.formats import Block, FileFormat
from parmap.stream.core.cursor import shorter_than_before
from parmap.stream.core.reader import BlockReader, ChunkConverter
from parmap.stream.core.rows import Rows, Stored
from parmap.stream.core.signature import digest
from parmap.stream.sources.identity import commit_of, identify, identify_queries
from parmap.table.arrow.mapped import read_ipc, write_ipc
from parmap.table.convert.encode import infer
from parmap.table.convert.rules import fits
from parmap.table.convert.type_stats import TypeStats
from parmap.table.convert.unify import TypedArray, conform, resolve
from parmap.table.features import Features, arrow_type

_MOST_PATHS = 16


@dataclass(frozen=True)
class _UntypedChunk:
    """Columns whose features are not chosen yet."""

    table: Any
    type_stats: Mapping[str, TypeStats] | None
    """None where the Arrow types say all."""
    passed: int
    """The rows before a resume. They are cut off last, so that the others get the types that they had before."""

    def __len__(self) -> int:
        return int(self.table.num_rows) - self.passed

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_chunk, (write_ipc(self.table), self.type_stats, self.passed)

    def column(self, name: str) -> TypedArray:
        array = self.table.column(name)
        return (
            infer(array, column=name, token_widths=False)
            if self.type_stats is None
            else TypedArray(array, self.type_stats[name])
        )


def _load_chunk(data: Any, type_stats: Mapping[str, TypeStats] | None, passed: int) -> _UntypedChunk:
    return _UntypedChunk(read_ipc(data), type_stats, passed)


class FileReader(BlockReader):
    def __init__(self, format: FileFormat, files: Sequence[DataFile]) -> None:
        self._format, self._files = format, list(files)
        self._first_features: Features | None = None
        if commit := commit_of(files):
            self.commit = commit

    @cached_property
    def _blocks(self) -> Sequence[Block]:
        return self._format.blocks(self._files)

    @cached_property
    def _declared(self) -> Features | None:
        return self._format.stored_features(self._files)

    @property
    def num_blocks(self) -> int:
        return len(self._blocks)

    def describe(self) -> str:
        return f"files({type(self._format).__name__.removesuffix('Format').lower()})"

    def identity(self) -> dict[str, str]:
        return self._identity

    @cached_property
    def _identity(self) -> dict[str, str]:
        return {
            "the reader's keywords": self._format.fingerprint[:10],
            **identify(self._files),
            "the number of blocks (which depends on whether a server honours Range)": digest(self.num_blocks),
            # Last, because the states of release 0.1 lack it.
            **identify_queries(self._files),
        }

    def features(self, peek: bool) -> Features | None:
        return self._declared or (self.first_features() if peek else None) or None

    def block_lengths(self) -> Sequence[int] | None:
        if not (self._format.counts_rows and all(file.pinned_url for file in self._files)):
            return None
        lengths = [block.num_rows for block in self._blocks if block.num_rows is not None]
        return lengths if len(lengths) == self.num_blocks else None

    def needs_disk(self, block: int) -> bool:
        return self._blocks[block].file.is_local

    def size(self) -> float:
        return sum(file.size or 0 for file in self._files)

    def paths(self) -> list[str]:
        local = [file.url for file in self._files if file.is_local]
        return local[:: len(local) // _MOST_PATHS + 1]

    def read(self, block: int, start: int, epoch: int, want: Callable[[], int]) -> Generator[Any, None, None]:
        for part in self._pieces(self._blocks[block]):
            if start and part.num_rows is not None and start >= part.num_rows:
                start -= part.num_rows
                continue
            with closing(self._format.read_tables(part)) as chunks:
                for columns in chunks:
                    if isinstance(columns, pa.Table):
                        chunk = _UntypedChunk(columns, None, start)
                    else:
                        table = pa.Table.from_arrays([column.array for column in columns.values()], list(columns))
                        chunk = _UntypedChunk(table, {name: column.stats for name, column in columns.items()}, start)
                    if start < chunk.table.num_rows:
                        yield chunk
                    start = max(0, start - chunk.table.num_rows)
        if start:
            raise shorter_than_before(self._blocks[block].file.name)

    def _pieces(self, block: Block) -> Sequence[Block]:
        """Cut a block into runs of rows that a resume can pass over unread."""
        return [block]

    def first_features(self, first: _UntypedChunk | None = None) -> Features:
        """Return those of the stream's first chunk, which is read unless the caller has it."""
        if self._first_features is None:
            for block in range(self.num_blocks):
                if first is not None:
                    break
                with closing(self.read(block, 0, 0, lambda: 1)) as chunks:
                    first = next(chunks, None)
            self._first_features = Features() if first is None else self.typed(first, Features()).features
        return self._first_features

    def typed(self, chunk: _UntypedChunk, usual: Features) -> Stored:
        """Give a chunk the `usual` columns, with those features where its values fit."""
        features, columns = Features(usual), {}
        for name in chunk.table.column_names:
            column = chunk.column(name)
            stats = column.stats
            if name not in usual or not (stats.declared == (usual[name],) or fits(stats.node, usual[name])):
                mixed = self._format.on_mixed_types
                features[name] = resolve(stats, column=name, on_mixed_types=mixed, token_widths=False)
            columns[name] = conform(column, features[name])
        size = chunk.table.num_rows
        arrays = [columns[n] if n in columns else pa.nulls(size, arrow_type(f)) for n, f in features.items()]
        return Stored(pa.Table.from_arrays(arrays, list(features)).slice(chunk.passed), features)

    def converter(self, saved: Any) -> ChunkConverter:
        return _FileChunkConverter(self, saved)


class _FileChunkConverter(ChunkConverter):
    def __init__(self, reader: FileReader, saved: Any) -> None:
        self._reader, self._saved = reader, saved
        # Saved as text, because the order of the columns must survive a JSON writer that sorts keys.
        self._usual = None if saved is None else Features.from_dict(json.loads(saved))
        self._usual_schema: Any = None

    def rows(self, chunk: _UntypedChunk, is_first: bool) -> Rows:
        if self._usual is None:
            self._usual = self._reader.features(False)
            if self._usual is None:
                self._usual = self._reader.first_features(chunk if is_first else None)
                self._saved = json.dumps(self._usual.to_dict(), separators=(",", ":"))
        if chunk.type_stats is None and self._is_usual(chunk.table.schema, self._usual):
            return Stored(chunk.table.slice(chunk.passed), self._usual)
        return self._reader.typed(chunk, self._usual)

    def _is_usual(self, schema: Any, usual: Features) -> bool:
        if self._usual_schema is None or not schema.equals(self._usual_schema):
            if list(Features.from_arrow_schema(schema).items()) != list(usual.items()):
                return False
            self._usual_schema = schema
        return True

    def saved(self) -> Any:
        return self._saved

"""Parquet. A block is a row group."""

import copy
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import accumulate
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from parmap.alerts import warn
from parmap.errors import DataFileError
from parmap.files import DataFile
from parmap.files.local import check_unchanged
from parmap.files.patterns import is_marker
from parmap.files.threads import concurrently
from parmap.formats.base import BLOCK_BYTES, PART_BYTES, Block, Columns, FileFormat, check_choice
from parmap.formats.parquet_ranges import Prefetched, footer, is_plain, matching_groups
from parmap.formats.partitions import folders_of, partition_features, partition_of, partition_row
from parmap.formats.typed import (
    BadFileError,
    batch_pieces,
    declared_features,
    naming_damage,
    no_rows,
    open_seekable,
)
from parmap.keywords import accept_defaults
from parmap.table.features import Features, arrow_type

_FIRST_BATCH = 64
_LARGEST_BATCH = 1 << 17
_UNSTATED = "unstated"
# The Hub limits the number of requests.
_HUB_REQUEST_BYTES = 16 << 20

_Runs = Callable[[range, list[str] | None], Iterable[Sequence[int]]]
"""Gives those of some row groups that the filter leaves, in runs that are ready for a read of some columns."""


class ParquetFormat(FileFormat):
    counts_rows = True
    _partitioning: str | None = None
    _partitions = Features()
    """The columns that folders give."""

    def __init__(
        self,
        features: Features | None,
        *,
        columns: Sequence[str] | None = None,
        filters: Any = None,
        on_bad_files: str = "error",
        batch_size: int | None = None,
        partitioning: str | None = _UNSTATED,
        **others: object,
    ) -> None:
        accept_defaults("load_dataset", others, {"fragment_scan_options": None})
        check_choice("on_bad_files", on_bad_files, ("error", "warn", "skip"))
        if partitioning != _UNSTATED:
            check_choice("partitioning", partitioning, ("hive", None))
        self._partitioning, self.reads_empty_markers = partitioning, on_bad_files != "error"
        self._columns = None if columns is None else [columns] if isinstance(columns, str) else list(columns)
        if features is not None and self._columns is not None:
            if missing := [name for name in self._columns if name not in features]:
                raise ValueError(f"columns= names {missing}, but features= has only {list(features)}")
            if len(features) > len(self._columns):
                features = Features({name: features[name] for name in self._columns})
        self._filter = pq.filters_to_expression(_in_order(filters)) if isinstance(filters, list | tuple) else filters
        self._on_bad_files, self._batch_size = on_bad_files, batch_size
        # An expression's text leaves out the middle of a long list of values.
        expression = None if self._filter is None else self._filter.__reduce__()[1][0].to_pybytes()
        super().__init__(features, (self._columns, expression, on_bad_files, batch_size))
        self.skips_much = columns is not None or filters is not None
        self._of_keywords = self.fingerprint

    @property
    def file_fingerprint(self) -> str:
        return f"{self._of_keywords} {self._partitions}"

    def for_files(self, files: Sequence[DataFile]) -> Self:
        files = [file for file in files if not is_marker(file)]
        partitions = [partition_of(file) for file in files] if self._partitioning else []
        if not any(partitions):
            return self
        if self._partitioning == _UNSTATED:
            self._warn_of_partitions(files, partitions)
            return self
        bound = copy.copy(self)
        bound._partitions = partition_features(files, self.features)
        # A stream's state knows its files only by their last names.
        bound.fingerprint = xxhash.xxh3_128_hexdigest(f"{self.fingerprint} {partitions}".encode())
        return bound

    def _warn_of_partitions(self, files: Sequence[DataFile], partitions: list[dict[str, str | None]]) -> None:
        file, partition = next(pair for pair in zip(files, partitions, strict=True) if pair[1])
        names = [name for name in partition if self._columns is None or name in self._columns]
        # One such folder far above all files is hardly a column.
        if not names or ("=" not in folders_of(file)[-1] and all(other == partition for other in partitions)):
            return
        with (
            suppress(BadFileError),
            naming_damage(file, "a Parquet", (b"PAR1",)),
            self._open(Block(file)) as (parquet, _),
        ):
            names = [name for name in names if name not in parquet.schema_arrow.names]
        if names:
            warn(
                f"The folders of {file.name} give values of {names}, which the file lacks. Pass "
                'partitioning="hive" to get them as columns, or partitioning=None to leave them out.'
            )

    def blocks(self, files: Sequence[DataFile]) -> Sequence[Block]:
        return self._cut(files, 0)

    def parts(self, files: Sequence[DataFile]) -> Sequence[Block]:
        return self._cut(files, 2 * PART_BYTES)

    def _cut(self, files: Sequence[DataFile], least_bytes: int) -> list[Block]:
        found = concurrently(
            lambda file: self._blocks_of(file, least_bytes), files, when=not all(file.is_local for file in files)
        )
        return [block for blocks in found for block in blocks]

    def _blocks_of(self, file: DataFile, least_bytes: int) -> list[Block]:
        """Join row groups until they have `least_bytes`. A block's context says that it is part of a load."""
        loading = least_bytes > 0
        if (file.size or 0) < least_bytes or not is_plain(file):
            return [Block(file, context=loading)]
        blocks, start, rows, size = [], 0, 0, 0
        # A bad file is one block, and reading that applies on_bad_files.
        with suppress(BadFileError), naming_damage(file, "a Parquet", (b"PAR1",)):
            metadata = footer(file)
            for index in range(metadata.num_row_groups):
                group = metadata.row_group(index)
                rows, size = rows + group.num_rows, size + group.total_byte_size
                if (rows and size >= least_bytes) or index + 1 == metadata.num_row_groups:
                    known = self._filter is None and self._on_bad_files == "error"
                    blocks.append(Block(file, start, index + 1, rows if known else None, loading))
                    start, rows, size = index + 1, 0, 0
            return blocks or [Block(file, 0, 0, 0, loading)]
        return [Block(file, context=loading)]

    def stored_features(self, files: Sequence[DataFile]) -> Features | None:
        for file in files if self.features is None else ():
            with self._minding_bad_files(file), self._open(Block(file)) as (parquet, _):
                return self._features(file, parquet.schema_arrow)
        return self.features

    def read(self, block: Block, first_row: int = 0) -> Generator[Columns, None, None]:
        file = block.file
        with self._minding_bad_files(file), self._open(block) as (parquet, runs):
            schema = parquet.schema_arrow
            own, columns = self._features(file, schema), self._columns_to_read(schema)
            groups = range(parquet.metadata.num_row_groups)[block.start : block.stop]
            # Some writers keep a partition's column in the files as well.
            absent = {name: feature for name, feature in self._partitions.items() if name not in schema.names}
            constants = partition_row(file, Features(absent))
            groups = range(0) if constants and self._rules_out(constants) else groups
            first, count = _rows_before(file)[block.start] if block.start else 0, 0
            for run in runs(groups, columns):
                for batch in self._batches(parquet, run, columns, loading=bool(block.context)):
                    # Arrow does not check that a damaged file's text is UTF-8.
                    batch.validate(full=True)
                    batch = _with_constants(batch, constants)
                    kept = batch if self._filter is None else self._filtered(batch, file)
                    yield batch_pieces(kept, own, self.features, file, first + count, first_row + count)
                    count += batch.num_rows
            if not count:
                yield batch_pieces(_with_constants(no_rows(schema), constants), own, self.features, file, 0, first_row)

    def _rules_out(self, constants: dict[str, pa.Scalar]) -> bool:
        """Tell whether a file's folders alone fail the filter. One that names other columns does not apply to them."""
        row = pa.table({name: pa.repeat(value, 1) for name, value in constants.items()})
        with suppress(pa.ArrowException):
            return self._filter is not None and not len(row.filter(self._filter))
        return False

    def _batches(
        self, parquet: pq.ParquetFile, groups: Sequence[int], columns: list[str] | None, loading: bool
    ) -> Iterator[pa.RecordBatch]:
        """Size each batch by the last. Repeated values take no room in the file, so its sizes say little."""
        size, goal = self._batch_size or _FIRST_BATCH, 2 * PART_BYTES if loading else BLOCK_BYTES
        for batch in parquet.iter_batches(size, groups, columns, use_threads=loading) if groups else ():
            if self._batch_size is None:
                size = min(goal * batch.num_rows // (batch.nbytes + 1) + 1, 16 * size, _LARGEST_BATCH)
                parquet.reader.set_batch_size(size)
            yield batch

    def _columns_to_read(self, schema: pa.Schema) -> list[str] | None:
        if self._columns is None:
            return None
        mentioned, wanted = "" if self._filter is None else str(self._filter), set(self._columns)
        return [name for name in schema.names if name in wanted or name in mentioned]

    def _filtered(self, batch: pa.RecordBatch, file: DataFile) -> pa.Table:
        try:
            return pa.Table.from_batches([batch]).filter(self._filter)
        except pa.ArrowException as error:
            cause = str(error).splitlines()[0]
            raise DataFileError(f"filters= does not apply to {file.name}: {cause}") from None

    def _features(self, file: DataFile, schema: pa.Schema) -> Features:
        for name, feature in self._partitions.items():
            if name not in schema.names:
                schema = schema.append(pa.field(name, arrow_type(feature)))
        if missing := [name for name in self._columns or () if not schema.get_all_field_indices(name)]:
            raise DataFileError(f"{file.name} lacks {missing}, which columns= names. It has {schema.names}.")
        kept = [field for field in schema if self._columns is None or field.name in self._columns]
        return declared_features(file, pa.schema(kept, schema.metadata))

    @contextmanager
    def _open(self, block: Block) -> Iterator[tuple[pq.ParquetFile, _Runs]]:
        file = block.file
        direct = block.stop is not None or is_plain(file)
        metadata = footer(file) if direct else None
        # Arrow's own file spares a load's threads the GIL. A stream must notice a change before it yields a row.
        native = direct and file.is_local and block.context
        groups = range(metadata.num_row_groups)[block.start : block.stop] if native and metadata else ()
        small = native and all(footer(file).row_group(index).total_byte_size < 16 * PART_BYTES for index in groups)
        step = _HUB_REQUEST_BYTES if file.pinned_url else BLOCK_BYTES
        with pa.OSFile(file.url) if native else open_seekable(file, direct) as source:
            remote = Prefetched(file, step) if direct and not file.is_local else None

            def runs(groups: range, columns: list[str] | None) -> Iterable[Sequence[int]]:
                kept = matching_groups(file, groups, self._filter) if direct and self._filter is not None else groups
                return remote.fetching(kept, columns) if remote else [kept]

            try:
                # Without pre_buffer no thread of Arrow's is left reading when the caller stops early.
                parquet = pq.ParquetFile(
                    remote or source,
                    metadata=metadata,
                    buffer_size=0 if small else step,
                    pre_buffer=False,
                    page_checksum_verification=True,
                )
                yield parquet, runs
            finally:
                if native:
                    check_unchanged(file, file.url)

    @contextmanager
    def _minding_bad_files(self, file: DataFile) -> Iterator[None]:
        advice = ' To leave such files out, pass on_bad_files="warn".' if self._on_bad_files == "error" else ""
        try:
            with naming_damage(file, "a Parquet", (b"PAR1",), advice):
                yield
        except BadFileError as error:
            if self._on_bad_files == "error":
                raise
            if self._on_bad_files == "warn" and not is_marker(file):
                warn(f"Skipped: {error}")


def _with_constants(batch: Any, constants: dict[str, pa.Scalar]) -> Any:
    for name, value in constants.items():
        batch = batch.append_column(name, pa.repeat(value, batch.num_rows))
    return batch


def _in_order(filters: Any) -> Any:
    """Sort the sets among the filters, whose order would make the fingerprint differ in each process."""
    if isinstance(filters, set | frozenset):
        return sorted(filters, key=repr)
    return type(filters)(map(_in_order, filters)) if type(filters) in (list, tuple) else filters


@lru_cache(maxsize=32)
def _rows_before(file: DataFile) -> list[int]:
    metadata = footer(file)
    return [0, *accumulate(metadata.row_group(index).num_rows for index in range(metadata.num_row_groups))]

"""The methods of `Dataset` that hand its rows to files and other libraries. They ignore the format, as in HF."""

import os
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from parmap.dataset.base import DatasetBase
from parmap.dataset.io.csv_export import write_csv
from parmap.dataset.io.exporting import ExportFile, Target, write_json, write_parquet
from parmap.dataset.io.saving import save_dataset
from parmap.dataset.ops.batching import check_batch_size
from parmap.hf.convert import to_hf_dataset
from parmap.table.convert.decode import each_row, to_python
from parmap.table.formatting import to_frame, to_polars, with_hf_schema

if TYPE_CHECKING:
    from parmap.stream import IterableDataset

_BATCH_ROWS = 1000


class ExchangeMethods(DatasetBase):
    def to_dict(self, batch_size: int | None = None, batched: bool = False) -> Any:
        """Return a dict of lists, or with `batched` an iterator of them. Media stay as `{"bytes", "path"}`.

        >>> ds.to_dict()["text"]
        """
        if batched:
            return map(self._as_dict, self._batches(batch_size))
        columns: dict[str, list[Any]] = {name: [] for name in self._table.column_names}
        for batch in self._table.batches():
            for name, values in self._as_dict(batch).items():
                columns[name] += values
        return columns

    def to_list(self) -> list[dict[str, Any]]:
        """Return a list of rows. Media stay as `{"bytes", "path"}`.

        >>> ds.to_list()[0]
        """
        return list(each_row(self.to_dict()))

    def to_pandas(self, batch_size: int | None = None, batched: bool = False) -> Any:
        """Return a `pandas.DataFrame`, or with `batched` an iterator of them.

        >>> ds.to_pandas().describe()
        """
        table = self._table
        if batched:
            return (to_frame(batch, table.features) for batch in self._batches(batch_size))
        return to_frame(table.to_arrow(), table.features)

    def to_polars(
        self, batch_size: int | None = None, batched: bool = False, schema_overrides: Any = None, rechunk: bool = True
    ) -> Any:
        """Return a `polars.DataFrame`, or with `batched` an iterator of them: `ds.to_polars().describe()`."""
        convert = partial(to_polars, schema_overrides=schema_overrides, rechunk=rechunk)
        return map(convert, self._batches(batch_size)) if batched else convert(self._table.to_arrow())

    def to_parquet(
        self,
        path_or_buf: Target,
        batch_size: int | None = None,
        storage_options: dict[str, Any] | None = None,
        *,
        num_proc: int | None = None,
        **parquet_writer_kwargs: Any,
    ) -> int:
        """Write Parquet that keeps the features, and return the rows' size in memory. `batch_size` is a row group's.

        >>> ds.to_parquet("train.parquet", compression="zstd")
        """
        file = ExportFile(path_or_buf, batch_size, num_proc, storage_options)
        return write_parquet(self._table, file, parquet_writer_kwargs)

    def to_json(
        self,
        path_or_buf: Target,
        batch_size: int | None = None,
        num_proc: int | None = None,
        storage_options: dict[str, Any] | None = None,
        **to_json_kwargs: Any,
    ) -> int:
        """Write JSON Lines, or with `lines=False` one array, and return the bytes written before compression.

        A name such as `.jsonl.gz` compresses. Keywords but `lines`, `force_ascii` and `compression` go to pandas.

        >>> ds.to_json("train.jsonl", force_ascii=False)
        """
        file = ExportFile(path_or_buf, batch_size, num_proc, storage_options)
        return write_json(self._table, file, to_json_kwargs)

    def to_csv(
        self,
        path_or_buf: Target,
        batch_size: int | None = None,
        num_proc: int | None = None,
        storage_options: dict[str, Any] | None = None,
        *,
        for_spreadsheet: bool = False,
        **to_csv_kwargs: Any,
    ) -> int:
        """Write CSV, with lists and dicts as JSON, and return the bytes written before compression.

        A name such as `.csv.gz` compresses. Keywords but `sep`, `header`, `encoding` and `compression` go to pandas.
        `for_spreadsheet` puts an apostrophe before text that a spreadsheet would run as a formula, such as `=1+1`.

        >>> ds.to_csv("train.tsv", sep="\\t")
        """
        file = ExportFile(path_or_buf, batch_size, num_proc, storage_options)
        return write_csv(self._table, file, to_csv_kwargs, for_spreadsheet)

    def save_to_disk(
        self,
        dataset_path: str | os.PathLike[str],
        max_shard_size: int | str | None = None,
        num_shards: int | None = None,
        num_proc: int | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        """Save in a folder that parmap's and HF's `load_from_disk` both open.

        A save that fails leaves the folder as it was, and the folder may be the one that this dataset came from.

        >>> ds.save_to_disk("prepared", max_shard_size="1GB")
        """
        save_dataset(self, dataset_path, max_shard_size, num_shards, num_proc, storage_options)

    def to_iterable_dataset(self, num_shards: int = 1) -> "IterableDataset":
        """Return a stream of these rows, in the same format. Shards are what a shuffle permutes and workers share.

        >>> stream = ds.to_iterable_dataset(num_shards=64).shuffle(seed=42)
        """
        from parmap.stream import stream_from_table

        if not 1 <= num_shards <= max(len(self), 1):
            raise ValueError(f"Unable to shard a dataset of size {len(self)} into {num_shards} shards.")
        return stream_from_table(self._table, num_shards, self._format, info=self._info, split=self._split)

    def to_hf(self) -> Any:
        """Return a `datasets.Dataset` over the same memory and files, with this one's features, order and format.

        >>> ds.to_hf().cache_files
        """
        return to_hf_dataset(self._table, self._info, self._split, self._format)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        table = self._table

        def batches() -> Iterator[pa.RecordBatch]:
            for batch in table.batches():
                yield from with_hf_schema(batch, table.features).to_batches()

        reader = pa.RecordBatchReader.from_batches(table.features.arrow_schema, batches())
        return reader.__arrow_c_stream__(requested_schema)

    def _batches(self, size: int | None) -> Iterator[pa.Table]:
        check_batch_size(size or _BATCH_ROWS)
        return self._table.batches(size or _BATCH_ROWS)

    def _as_dict(self, batch: pa.Table) -> dict[str, list[Any]]:
        return {name: to_python(batch.column(name), feature) for name, feature in self._table.features.items()}

"""A stream's `from_*` and `to_*`. Each goes through the method of `Dataset` that has its name."""

import os
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import count
from typing import Any

import pyarrow as pa

from parmap.hf.from_files import FromFiles, load_files
from parmap.hf.handover import parmap
from parmap.keywords import whole_number
from parmap.stream.base import StreamBase
from parmap.stream.core.media import Encoded
from parmap.stream.core.rows import Rows, Stored, as_columns
from parmap.table.convert.encode import infer, stored
from parmap.table.convert.unify import TypedArray, conform, resolve
from parmap.table.features import Features
from parmap.table.formatting import with_hf_schema

_BATCH_ROWS = 1000


class StreamExchangeMethods(StreamBase, FromFiles):
    @staticmethod
    def _read(
        format: str, paths: Any, split: Any = None, features: Any = None, keep_in_memory: bool = False, **keywords: Any
    ) -> Any:
        return load_files(format, paths, split, features=features, streaming=True, **keywords)

    @staticmethod
    def from_file(filename: str | os.PathLike[str]) -> Any:
        """Stream an Arrow file, as in `IterableDataset.from_file("prepared/data-00000-of-00001.arrow")`."""
        return parmap.Dataset.from_file(filename).to_iterable_dataset()

    @staticmethod
    def from_dict(mapping: Any, features: Any = None, info: Any = None, split: Any = None, num_shards: int = 1) -> Any:
        """Stream columns that are in memory, as in `IterableDataset.from_dict({"text": ["good", "bad"]})`."""
        return parmap.Dataset.from_dict(mapping, features, info, split).to_iterable_dataset(num_shards)

    @staticmethod
    def from_list(mapping: Any, features: Any = None, info: Any = None, split: Any = None, num_shards: int = 1) -> Any:
        """Stream rows that are in memory, as in `IterableDataset.from_list([{"text": "good"}])`."""
        return parmap.Dataset.from_list(mapping, features, info, split).to_iterable_dataset(num_shards)

    @staticmethod
    def from_pandas(
        df: Any,
        features: Any = None,
        info: Any = None,
        split: Any = None,
        preserve_index: bool | None = None,
        num_shards: int = 1,
    ) -> Any:
        """Stream a `pandas.DataFrame`, as in `IterableDataset.from_pandas(frame, num_shards=8)`."""
        return parmap.Dataset.from_pandas(df, features, info, split, preserve_index).to_iterable_dataset(num_shards)

    @staticmethod
    def from_polars(df: Any, features: Any = None, info: Any = None, split: Any = None) -> Any:
        """Stream a polars frame, as in `IterableDataset.from_polars(frame)`. A `LazyFrame` is run in batches."""
        if not hasattr(df, "collect_batches"):
            return parmap.Dataset.from_polars(df, features, info, split).to_iterable_dataset()
        empty = parmap.Dataset.from_polars(df.clear(), features, info)
        stream = parmap.IterableDataset.from_generator(partial(_lazy_rows, df), empty.features, split=split)
        return stream._derive(info=empty.info)

    def to_dict(self, batch_size: int | None = None, batched: bool = False) -> Any:
        """Return all rows as a dict of lists, or with `batched` an iterator of them: `stream.take(9).to_dict()`."""
        return self._converted("to_dict", batch_size, batched)

    def to_list(self) -> Any:
        """Return all rows as a list, as in `stream.take(9).to_list()`."""
        return self._collected().to_list()

    def to_pandas(self, batch_size: int | None = None, batched: bool = False) -> Any:
        """Return a `pandas.DataFrame`, or with `batched` an iterator of them: `stream.take(9).to_pandas()`."""
        return self._converted("to_pandas", batch_size, batched)

    def to_polars(self, batch_size: int | None = None, batched: bool = False, **keywords: Any) -> Any:
        """Return a `polars.DataFrame`, or with `batched` an iterator of them: `stream.take(9).to_polars()`."""
        return self._converted("to_polars", batch_size, batched, **keywords)

    def to_csv(self, path_or_buf: Any, batch_size: int | None = None, storage_options: Any = None, **more: Any) -> Any:
        """Write all rows as `Dataset.to_csv` does, as in `stream.to_csv("train.csv")`."""
        return self._collected().to_csv(path_or_buf, batch_size, storage_options=storage_options, **more)

    def to_json(self, path_or_buf: Any, batch_size: int | None = None, storage_options: Any = None, **more: Any) -> Any:
        """Write all rows as `Dataset.to_json` does, as in `stream.to_json("train.jsonl")`."""
        return self._collected().to_json(path_or_buf, batch_size, storage_options=storage_options, **more)

    def to_parquet(self, path_or_buf: Any, *arguments: Any, **keywords: Any) -> Any:
        """Write all rows as `Dataset.to_parquet` does, as in `stream.to_parquet("train.parquet")`."""
        return self._collected().to_parquet(path_or_buf, *arguments, **keywords)

    def to_sql(self, name: str, con: Any, batch_size: int | None = None, **keywords: Any) -> Any:
        """Write all rows through Hugging Face `datasets`, as in `stream.to_sql("reviews", connection)`."""
        return self._collected().to_sql(name, con, batch_size, **keywords)

    def _converted(self, method: str, batch_size: int | None, batched: bool, **keywords: Any) -> Any:
        if not batched:
            return getattr(self._collected(), method)(**keywords)
        chunks = self._chunks(whole_number("batch_size", batch_size or _BATCH_ROWS, least=1))
        return (getattr(parmap.Dataset(_as_table(chunk)), method)(**keywords) for chunk in chunks)

    def _collected(self) -> Any:
        """Store the epoch in temporary files. A column's type is then known from all rows, in bounded memory."""
        dataset = parmap.Dataset._from_chunks(self._chunks(_BATCH_ROWS))
        return dataset if len(dataset) else parmap.Dataset.from_dict({}, self.features)

    def _chunks(self, size: int) -> Iterator[pa.Table | dict[str, TypedArray]]:
        """Iterate over the whole epoch, in no format and with media as they are stored."""
        known, firsts = self._recipe.plan.features(peek=False) or Features(), count(0, size)
        return self._whole_epoch().batches(size, False, lambda rows: _chunk(rows, next(firsts), known), decodes=False)


def _chunk(rows: Rows, first: int, known: Mapping[str, Any]) -> pa.Table | dict[str, TypedArray]:
    if isinstance(rows, Stored):
        return with_hf_schema(rows.table, rows.features)
    columns = {}
    for name, cells in as_columns(rows).items():
        previous = known.get(name) or next((cell.feature for cell in cells if type(cell) is Encoded), None)
        values = [cell.stored if type(cell) is Encoded else cell for cell in cells]
        typed = columns[name] = infer(values, column=name, row_of=first.__add__, previous=previous)
        # Any other column waits for all rows: an int that this chunk had made a float could not become an int again.
        if previous is not None:
            feature = resolve(typed.stats, column=name, previous=previous)
            columns[name] = stored(conform(typed, feature), feature, column=name, row_of=first.__add__)
    return columns


def _as_table(chunk: pa.Table | dict[str, TypedArray]) -> pa.Table:
    if isinstance(chunk, pa.Table):
        return chunk
    features = Features({name: resolve(typed.stats, column=name) for name, typed in chunk.items()})
    return with_hf_schema(pa.table({name: conform(typed, features[name]) for name, typed in chunk.items()}), features)


def _lazy_rows(frame: Any) -> Iterator[dict[str, Any]]:
    for batch in frame.collect_batches():
        yield from batch.iter_rows(named=True)

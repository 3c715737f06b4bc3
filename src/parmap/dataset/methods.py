"""The methods of `Dataset` that describe and read it, joined with those of the `*_methods` modules beside this."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import pyarrow as pa

from parmap.dataset.access.reading import TableRowReader, as_index, position, positions
from parmap.dataset.base import DatasetBase
from parmap.dataset.column import Column
from parmap.dataset.column_methods import ColumnMethods
from parmap.dataset.exchange_methods import ExchangeMethods
from parmap.dataset.format_methods import FormatMethods
from parmap.dataset.map_methods import MapMethods
from parmap.dataset.notebook import dataset_html
from parmap.dataset.ops.batching import check_batch_size
from parmap.dataset.row_methods import RowMethods
from parmap.hf.info import DatasetInfo
from parmap.table.convert.decode import each_row
from parmap.table.features import Features
from parmap.table.formatting import with_hf_schema
from parmap.table.storage.stores import digest_of


class DatasetMethods(RowMethods, ColumnMethods, FormatMethods, ExchangeMethods, MapMethods):
    @property
    def features(self) -> Features:
        """A copy of the columns' types, as in `ds.features["label"].names`. `cast` changes them."""
        return self._features().copy()

    @property
    def column_names(self) -> list[str]:
        """The names of the columns, as in `ds.map(f, remove_columns=ds.column_names)`."""
        return self._names()

    @property
    def num_rows(self) -> int:
        """The number of rows: `ds.num_rows == len(ds)`."""
        return len(self)

    @property
    def num_columns(self) -> int:
        """The number of columns: `ds.num_columns == len(ds.column_names)`."""
        return len(self._names())

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns: `rows, columns = ds.shape`."""
        return self.num_rows, self.num_columns

    @property
    def info(self) -> DatasetInfo:
        """What is saved beside the rows, as in `ds.info.description = "Reviews, without duplicates"`."""
        self._info.features = self.features
        return self._info

    @property
    def split(self) -> str | None:
        """The name of the split that the rows were loaded as, as in `ds.split == "train"`."""
        return self._split

    @property
    def data(self) -> pa.Table:
        """The rows as a `pyarrow.Table`, as in `ds.data.nbytes`. After a shuffle or filter this is a copy."""
        return with_hf_schema(self._table.to_arrow(), self._table.features)

    @property
    def format(self) -> dict[str, Any]:
        """The present format, as keywords for `set_format`.

        >>> other.set_format(**ds.format)
        """
        keywords = self._format.as_keywords()
        return {**keywords, "columns": self._names() if keywords["columns"] is None else keywords["columns"]}

    def __getitem__(self, key: Any) -> Any:
        """Return a row for an index, a batch for a slice or a list of indices, and a lazy column for a name."""
        if type(key) is int:
            reader = self._reader()
            return reader.row(key if 0 <= key < reader.size else position(key, reader.size))
        if isinstance(key, str):
            return self._column(key)
        if (index := as_index(key)) is not None:
            return self._reader().row(position(index, len(self)))
        return self._reader().batch(positions(key, len(self)))

    def __getitems__(self, keys: Iterable[int]) -> list[Any]:
        """Return a list of rows in one read and one call of the transform. torch's `DataLoader` uses this."""
        if self._format.is_table:
            return [self[key] for key in keys]
        reader = self._reader()
        if isinstance(reader, TableRowReader) and self._format.is_plain:
            return reader.plain_rows(keys)
        batch = self[keys]
        if self._format.transform is None:
            # Iterating over a tensor costs less than indexing it for each row.
            return list(each_row(batch))
        columns = list(batch.items())
        count = len(columns[0][1]) if columns else 0
        return [{name: values[index] for name, values in columns} for index in range(count)]

    def __iter__(self) -> Iterator[Any]:
        return self._reader().rows()

    def iter(self, batch_size: int, drop_last_batch: bool = False) -> Iterator[Any]:
        """Yield batches of `batch_size` rows, in the dataset's format.

        >>> for batch in ds.iter(batch_size=32):
        ...     print(batch["text"])
        """
        check_batch_size(batch_size)
        reader, size = self._reader(), len(self)
        starts = range(0, size - size % batch_size if drop_last_batch else size, batch_size)
        return (reader.batch(range(start, min(start + batch_size, size))) for start in starts)

    def __repr__(self) -> str:
        return f"Dataset({{\n    features: {self._names()},\n    num_rows: {len(self)}\n}})"

    def _repr_html_(self) -> str:
        return dataset_html(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Do nothing: a dataset holds no open file."""

    def _for_each(self, change: Callable[[DatasetBase], object]) -> None:
        change(self)

    def _column(self, name: str) -> Any:
        if name not in self._names():
            error = KeyError if self._format.is_table else ValueError
            raise error(f"Column {name!r} doesn't exist. Current columns in the dataset: {self._names()}")
        if not self._format.is_table:
            return Column(self, name)
        table = self._columns([name])
        return self._format.column(table.to_arrow(columns=[name]), table.features)

    def _as_hf(self) -> Any:
        # It is kept, since a program may search an index for each of a million rows.
        last = self._last_twin
        if last is None or last[0] is not self._format or last[1] != self.info:
            last = self._last_twin = (self._format, self.info.copy(), self.to_hf())
        last[2]._indexes = vars(self).setdefault("_indexes", {})
        return last[2]

    @property
    def _fingerprint(self) -> str:
        """What HF's users read to see whether two datasets are the same."""
        return self._parmap_fingerprint_()[:16]

    def _parmap_fingerprint_(self) -> str:
        """Stand for this dataset in the cache key of a function that captured it."""
        return digest_of([self._table.fingerprint, self._format_digest()])

    def _format_digest(self) -> str:
        if self._indexes:  # They decide what a search returns.
            return digest_or_unique([self._format.as_keywords(), self._indexes])
        if self._format.transform is None:
            return repr(self._format)
        return digest_or_unique(self._format.as_keywords())


def digest_or_unique(value: object) -> str:
    """Return a digest of a user's object, or else a string that equals no other, so that nothing stale is reused."""
    from parmap.introspect import walk

    return walk({"dataset": value}, digest=True).digest or os.urandom(16).hex()

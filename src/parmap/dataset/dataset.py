"""`Dataset`: how one is made and read. Its other methods are in the `*_methods` modules beside this one."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import pyarrow as pa

from parmap.dataset.access.column import Column
from parmap.dataset.access.reading import TableRowReader, as_index, position, positions
from parmap.dataset.base import only_none
from parmap.dataset.column_methods import ColumnMethods
from parmap.dataset.exchange_methods import ExchangeMethods
from parmap.dataset.format_methods import FormatMethods
from parmap.dataset.map_methods import MapMethods
from parmap.dataset.ops.batching import check_batch_size
from parmap.dataset.ops.casting import cast_table
from parmap.dataset.ops.construction import (
    columns_of_rows,
    declared_features,
    table_from_arrow,
    table_from_columns,
    table_from_frame,
)
from parmap.dataset.ops.rewriting import Storing
from parmap.dataset.row_methods import RowMethods
from parmap.hf.convert import from_hf_dataset
from parmap.hf.info import DatasetInfo
from parmap.keywords import accept_defaults
from parmap.table.convert.decode import each_row
from parmap.table.features import Features
from parmap.table.formatting import with_hf_schema
from parmap.table.storage.stores import digest_of
from parmap.table.table import Table


class Dataset(RowMethods, ColumnMethods, FormatMethods, ExchangeMethods, MapMethods):
    """Rows by position, in Arrow columns that are usually mapped from files. Operations return a new dataset.

    The constructor takes a `pyarrow.Table`, or anything with the Arrow C stream interface.

    >>> ds = Dataset(duckdb.sql("SELECT text, label FROM 'reviews.parquet'"))
    >>> ds[0], ds[:3], ds["text"], len(ds)
    """

    def __init__(
        self,
        arrow_table: Any,
        info: Any = None,
        split: Any = None,
        indices_table: None = None,
        fingerprint: None = None,
    ) -> None:
        only_none("Dataset", indices_table=indices_table, fingerprint=fingerprint)
        self._table = table_from_arrow(arrow_table, declared_features(None, info))
        self._describe(info, split)

    @classmethod
    def from_dict(
        cls,
        mapping: Mapping[str, Any],
        features: Any = None,
        info: Any = None,
        split: Any = None,
        on_mixed_types: str | None = None,
    ) -> Self:
        """Make a dataset in memory from columns. `on_mixed_types="use_json"` stores values of mixed kinds as `Json`.

        >>> Dataset.from_dict({"text": ["good", "bad"], "label": [1, 0]})
        """
        return cls._from_table(
            table_from_columns(mapping, declared_features(features, info), on_mixed_types), info, split
        )

    @classmethod
    def from_list(
        cls,
        mapping: Iterable[Mapping[str, Any]],
        features: Any = None,
        info: Any = None,
        split: Any = None,
        on_mixed_types: str | None = None,
    ) -> Self:
        """Make a dataset in memory from rows. A key that only some rows have is None in the others.

        >>> Dataset.from_list([{"text": "good", "label": 1}, {"text": "bad", "label": 0}])
        """
        return cls.from_dict(columns_of_rows(mapping), features, info, split, on_mixed_types)

    @classmethod
    def from_pandas(
        cls, df: Any, features: Any = None, info: Any = None, split: Any = None, preserve_index: bool | None = None
    ) -> Self:
        """Make a dataset in memory from a `pandas.DataFrame`. By default an index that is not a range is a column.

        >>> Dataset.from_pandas(pandas.read_csv("train.csv"))
        """
        return cls._from_table(table_from_frame(df, declared_features(features, info), preserve_index), info, split)

    @classmethod
    def from_file(
        cls,
        filename: str | os.PathLike[str],
        info: Any = None,
        split: Any = None,
        indices_filename: None = None,
        in_memory: bool = False,
    ) -> Self:
        """Map an Arrow file, in stream or file form, such as a shard of a saved dataset.

        >>> Dataset.from_file("prepared/data-00000-of-00001.arrow")
        """
        only_none("from_file", indices_filename=indices_filename)
        table = Table.from_files([filename])
        if (features := declared_features(None, info)) is not None:
            table = cast_table(table, features, Storing())
        return cls._from_table(table.in_memory() if in_memory else table, info, split)

    @staticmethod
    def from_generator(
        generator: Callable[..., Iterable[Mapping[str, Any]]],
        features: Any = None,
        cache_dir: str | None = None,
        keep_in_memory: bool = False,
        gen_kwargs: Mapping[str, Any] | None = None,
        num_proc: int | None = None,
        split: Any = "train",
        fingerprint: str | None = None,
        **kwargs: Any,
    ) -> "Dataset":
        """Write the rows that a generator function yields to disk, in bounded memory.

        Lists in `gen_kwargs` are shards: the function is called with one item of each, on `num_proc` workers.
        The result is cached by the function, what it captures, `gen_kwargs` and the files that they name. If it reads
        anything else that can change, pass a `fingerprint` that changes with it.

        >>> Dataset.from_generator(read_articles, gen_kwargs={"paths": paths}, num_proc=4)
        """
        from parmap.dataset.compute.generating import generate_table

        kwargs.pop("writer_batch_size", None)
        accept_defaults("from_generator", kwargs, {"streaming": False, "info": None})
        table = generate_table(
            generator,
            gen_kwargs or {},
            declared_features(features, None),
            num_proc=num_proc,
            fingerprint=fingerprint,
            cache_dir=cache_dir,
        )
        return Dataset._from_table(table.in_memory() if keep_in_memory else table, None, split)

    @staticmethod
    def from_indexable(obj: Any) -> "Dataset":
        """Wrap anything with `__len__` and `__getitem__`, such as a torch dataset, without reading it.

        An item that is a dict is a row, a tuple gives the columns `"0"`, `"1"`, ..., and anything else the column
        `"item"`. Selecting, shuffling, splitting and renaming stay lazy. `map` and `filter` read it in the workers.

        >>> Dataset.from_indexable(speech).shuffle(seed=42).map(extract_features, num_proc=8)
        """
        from parmap.dataset.indexable import IndexedDataset

        return IndexedDataset(obj)

    @classmethod
    def from_hf(cls, dataset: Any) -> Self:
        """Take over a `datasets.Dataset` without a copy, with its features, row order and format.

        >>> Dataset.from_hf(datasets.Dataset.from_csv("train.csv"))
        """
        if issubclass(type(dataset), cls):
            same: Self = dataset._copy()
            return same
        table, format = from_hf_dataset(dataset)
        result = cls._from_table(table, dataset.info, dataset.split)
        result._format = format
        return result

    @staticmethod
    def load_from_disk(
        dataset_path: str | os.PathLike[str],
        keep_in_memory: bool | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> "Dataset":
        """Open a folder that parmap's or HF's `Dataset.save_to_disk` wrote.

        >>> Dataset.load_from_disk("prepared")
        """
        from parmap.dataset.io.disk import load_saved

        return load_saved(dataset_path, keep_in_memory, storage_options, Dataset)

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
        from parmap.dataset.notebook import dataset_html

        return dataset_html(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Do nothing: a dataset holds no open file."""

    def _column(self, name: str) -> Any:
        if name not in self._names():
            error = KeyError if self._format.is_table else ValueError
            raise error(f"Column {name!r} doesn't exist. Current columns in the dataset: {self._names()}")
        if not self._format.is_table:
            return Column(self, name)
        table = self._columns([name])
        return self._format.column(table.to_arrow(columns=[name]), table.features)

    @property
    def _fingerprint(self) -> str:
        """What HF's users read to see whether two datasets are the same."""
        return self._parmap_fingerprint_()[:16]

    def _parmap_fingerprint_(self) -> str:
        """Stand for this dataset in the cache key of a function that captured it."""
        return digest_of([self._table.fingerprint, self._format_digest()])

    def _format_digest(self) -> str:
        if self._format.transform is None:
            return repr(self._format)
        return digest_or_unique(self._format.as_keywords())


def digest_or_unique(value: object) -> str:
    """Return a digest of a user's object, or else a string that equals no other, so that nothing stale is reused."""
    from parmap.introspect import walk

    return walk({"dataset": value}, digest=True).digest or os.urandom(16).hex()

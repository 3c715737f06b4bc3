"""`Dataset` and `DatasetDict`, with the methods that make one of either. The rest are in the `*methods` modules."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypeVar

import numpy as np

from parmap.dataset.base import only_none
from parmap.dataset.indexable_methods import IndexableMethods
from parmap.dataset.io.layout import SavePath, Storage
from parmap.dataset.io.loading import load_saved
from parmap.dataset.methods import DatasetMethods
from parmap.dataset.ops.casting import cast_table
from parmap.dataset.ops.columns import existing
from parmap.dataset.ops.construction import declared_features, table_from_arrow, table_from_columns, table_from_frame
from parmap.dataset.ops.ordering import choose_generator
from parmap.dataset.ops.rewriting import Storing
from parmap.dataset.ops.splitting import random_split, split_sizes, stratified_split
from parmap.dataset.split_methods import SplitMethods
from parmap.hf.convert import from_hf_dataset
from parmap.hf.from_files import FromFiles, load_files
from parmap.keywords import accept_defaults
from parmap.table.codecs.plain import is_instance
from parmap.table.convert.encode import columns_of_rows
from parmap.table.storage.stores import Rows
from parmap.table.table import Table

T = TypeVar("T")


class Dataset(DatasetMethods, FromFiles):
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
        """Make a dataset in memory from columns. `on_mixed_types="use_json"` stores values of mixed types as `Json`.

        >>> Dataset.from_dict({"text": ["good", "bad"], "label": [1, 0]})
        """
        table = table_from_columns(mapping, declared_features(features, info), on_mixed_types=on_mixed_types)
        return cls._from_table(table, info, split)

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
    def from_polars(cls, df: Any, features: Any = None, info: Any = None, split: Any = None) -> Self:
        """Make a dataset in memory from a polars `DataFrame` or `LazyFrame`, as in `Dataset.from_polars(frame)`."""
        if not is_instance(df, "polars", "DataFrame", "LazyFrame"):
            raise TypeError(f"from_polars() takes a polars.DataFrame or LazyFrame, not {type(df).__name__}.")
        frame = df.collect() if is_instance(df, "polars", "LazyFrame") else df
        return cls._from_table(table_from_arrow(frame.to_arrow(), declared_features(features, info)), info, split)

    @staticmethod
    def _read(
        format: str,
        paths: Any,
        split: Any = None,
        features: Any = None,
        cache_dir: str | None = None,
        keep_in_memory: bool = False,
        **keywords: Any,
    ) -> Any:
        keywords.update(features=features, cache_dir=cache_dir, keep_in_memory=keep_in_memory)
        return load_files(format, paths, split, **keywords)

    @classmethod
    def _from_chunks(cls, chunks: Iterable[Any]) -> Self:
        """Store runs of rows, whose types may differ, in temporary files."""
        from parmap.dataset.compute.building import build_table

        return cls._from_table(build_table([chunks], iter, key=None, name="the stream"))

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
        return _load_as(Dataset, dataset_path, keep_in_memory, storage_options)

    def train_test_split(
        self,
        test_size: float | None = None,
        train_size: float | None = None,
        shuffle: bool = True,
        stratify_by_column: str | None = None,
        seed: int | None = None,
        generator: np.random.Generator | None = None,
        keep_in_memory: bool = False,
        load_from_cache_file: bool | None = None,
        train_indices_cache_file_name: None = None,
        test_indices_cache_file_name: None = None,
        writer_batch_size: int | None = 1000,
        train_new_fingerprint: None = None,
        test_new_fingerprint: None = None,
    ) -> "DatasetDict":
        """Split into `"train"` and `"test"`. A size is a count or a fraction; by default test gets a quarter.

        `stratify_by_column` names a `ClassLabel` column whose classes both splits keep in proportion.

        >>> splits = ds.train_test_split(test_size=0.1, seed=42)
        """
        only_none(
            "train_test_split",
            train_indices_cache_file_name=train_indices_cache_file_name,
            test_indices_cache_file_name=test_indices_cache_file_name,
            train_new_fingerprint=train_new_fingerprint,
            test_new_fingerprint=test_new_fingerprint,
        )
        if stratify_by_column is not None and not shuffle:
            raise ValueError("Stratified train/test split is not implemented for `shuffle=False`")
        train, test = split_sizes(len(self), train_size, test_size) if len(self) else (0, 0)
        rows: tuple[Rows, Rows]
        if not shuffle or not len(self):
            rows = range(train), range(train, train + test)
        elif stratify_by_column is None:
            rows = random_split(len(self), train, test, choose_generator(seed, generator))
        else:
            labels = self._columns(existing([stratify_by_column], self._names()))
            rows = stratified_split(labels, stratify_by_column, train, test, choose_generator(seed, generator))
        return DatasetDict(train=self._pick(rows[0]), test=self._pick(rows[1]))


class IndexedDataset(IndexableMethods, Dataset):
    """What `Dataset.from_indexable` returns. An operation that stores its rows gives an ordinary dataset."""

    @classmethod
    def _from_table(cls, table: Table, info: Any = None, split: Any = None) -> Any:
        return Dataset._from_table(table, info, split)


class DatasetDict(SplitMethods[Dataset], FromFiles):
    """A dict from the names of splits to datasets. Keywords that a method does not list go to `Dataset`'s.

    >>> splits = DatasetDict({"train": train, "test": test}).map(tokenize, batched=True, num_proc=4)
    >>> splits["train"][0]
    """

    _hf_name = "DatasetDict"
    _split_class = Dataset

    @classmethod
    def from_hf(cls, dataset_dict: Any) -> "DatasetDict":
        """Take over a `datasets.DatasetDict` without a copy, as in `DatasetDict.from_hf(splits)`."""
        if not isinstance(dataset_dict, Mapping):
            raise TypeError(f"DatasetDict.from_hf() takes a datasets.DatasetDict, not {type(dataset_dict).__name__}.")
        return cls({str(name): Dataset.from_hf(dataset) for name, dataset in dataset_dict.items()})

    @staticmethod
    def load_from_disk(
        dataset_dict_path: str | os.PathLike[str],
        keep_in_memory: bool | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> "DatasetDict":
        """Open a folder of splits that parmap or HF saved, as in `DatasetDict.load_from_disk("prepared")`."""
        return _load_as(DatasetDict, dataset_dict_path, keep_in_memory, storage_options)

    @staticmethod
    def _read(format: str, paths: Any, *arguments: Any, **keywords: Any) -> Any:
        return Dataset._read(format, paths, None, *arguments, **keywords)

    def _empty(self) -> "DatasetDict":
        return DatasetDict()


def load_from_disk(dataset_path: SavePath, keep_in_memory: bool | None = None, storage_options: Storage = None) -> Any:
    """Open the `Dataset` or `DatasetDict` that parmap's or HF's `save_to_disk` wrote. Its files are mapped, not read.

    >>> splits = load_from_disk("prepared")
    """
    loaded = load_saved(dataset_path, keep_in_memory, storage_options, Dataset)
    return DatasetDict(loaded) if isinstance(loaded, dict) else loaded


def _load_as(expected: type[T], path: SavePath, keep_in_memory: bool | None, storage: Storage) -> T:
    loaded = load_from_disk(path, keep_in_memory, storage)
    if not isinstance(loaded, expected):
        raise FileNotFoundError(
            f"{path} holds a {type(loaded).__name__}, not a {expected.__name__}. load_from_disk() opens either."
        )
    return loaded

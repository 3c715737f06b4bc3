"""The methods of `DatasetDict`. Each does to every split what `Dataset`'s of that name does."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, Self, TypeVar

from parmap.dataset.base import DatasetBase
from parmap.dataset.format_methods import FormatMethods
from parmap.dataset.io.saving import save_splits
from parmap.dataset.methods import DatasetMethods
from parmap.dataset.notebook import dataset_html
from parmap.hf.splits import SplitsBase

D = TypeVar("D", bound=DatasetMethods)


class SplitMethods(SplitsBase[D], FormatMethods):
    def __getitem__(self, k: Any) -> D:
        # HF's `Split.TRAIN` hashes and compares like the string.
        if self and not isinstance(k, str) and (isinstance(k, int | slice | list | range) or k not in self):
            raise KeyError(
                f"Invalid key: {k}. Please first select a split, as in splits[{next(iter(self))!r}][{k}]. "
                f"Available splits: {list(self)}"
            )
        return dict.__getitem__(self, k) if self else self.__missing__(k)

    def _repr_html_(self) -> str | None:
        return "".join(dataset_html(dataset, str(name)) for name, dataset in self._splits().items()) or None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Do nothing: a dataset holds no open file."""

    def save_to_disk(
        self,
        dataset_dict_path: str | os.PathLike[str],
        max_shard_size: int | str | None = None,
        num_shards: Mapping[str, int] | None = None,
        num_proc: int | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        """Save all splits or none, as in `splits.save_to_disk("prepared", num_shards={"train": 8})`."""
        save_splits(self._splits(), dataset_dict_path, max_shard_size, num_shards, num_proc, storage_options)

    @property
    def data(self) -> dict[str, Any]:
        """Each split's Arrow table, as in `splits.data["train"]`."""
        return self._each(attrgetter("data"))

    @property
    def cache_files(self) -> dict[str, Any]:
        """Each split's files, as in `splits.cache_files["train"]`."""
        return self._each(attrgetter("cache_files"))

    @property
    def num_rows(self) -> dict[str, int]:
        """Each split's number of rows, as in `splits.num_rows["train"]`."""
        return self._each(len)

    @property
    def shape(self) -> dict[str, tuple[int, int]]:
        """Each split's numbers of rows and columns, as in `splits.shape["train"]`."""
        return self._each(attrgetter("shape"))

    def unique(self, column: str) -> dict[str, list[Any]]:
        """Return each split's distinct values, as in `splits.unique("label")["test"]`."""
        return self._each(lambda dataset: dataset.unique(column))

    def cleanup_cache_files(self) -> dict[str, int]:
        """Remove each split's unused cached results, as in `splits.cleanup_cache_files()`."""
        return self._each(lambda dataset: dataset.cleanup_cache_files())

    def map(
        self,
        function: Callable[..., Any] | None = None,
        with_indices: bool = False,
        with_rank: bool = False,
        with_split: bool = False,
        input_columns: str | Sequence[str] | None = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        *,
        cache_file_names: Mapping[str, str | None] | None = None,
        on_mixed_types: str | None = None,
        **keywords: Any,
    ) -> Self:
        """Map each split. `with_split` passes its name as the function's last positional argument.

        >>> splits.map(tokenize, batched=True, remove_columns=["text"], num_proc=4)
        """
        files = self._by_split("cache_file_names", cache_file_names)
        keywords.update(input_columns=input_columns, batched=batched, batch_size=batch_size)
        keywords.update(with_indices=with_indices, with_rank=with_rank, on_mixed_types=on_mixed_types)
        return self._named(
            lambda name, dataset: dataset.map(
                _WithSplit(function, name) if with_split and function else function,
                cache_file_name=files[name],
                **keywords,
            )
        )

    def filter(
        self,
        function: Callable[..., Any] | None = None,
        with_indices: bool = False,
        with_rank: bool = False,
        input_columns: str | Sequence[str] | None = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        *,
        cache_file_names: Mapping[str, str | None] | None = None,
        **keywords: Any,
    ) -> Self:
        """Filter each split, as in `splits.filter(lambda row: row["text"], num_proc=4)`."""
        files = self._by_split("cache_file_names", cache_file_names)
        keywords.update(input_columns=input_columns, batched=batched, batch_size=batch_size)
        keywords.update(with_indices=with_indices, with_rank=with_rank)
        return self._named(lambda name, dataset: dataset.filter(function, cache_file_name=files[name], **keywords))

    def shuffle(
        self,
        seeds: int | Mapping[str, int | None] | None = None,
        seed: int | None = None,
        generators: Mapping[str, Any] | None = None,
        *,
        indices_cache_file_names: None = None,
        **keywords: Any,
    ) -> Self:
        """Shuffle each split, with one seed or one for each, as in `splits.shuffle(seed=42)`."""
        if seed is not None and seeds is not None:
            raise ValueError("Please specify seed or seeds, but not both")
        given = seeds if seed is None else seed
        each = self._by_split("seeds", given if isinstance(given, Mapping) else dict.fromkeys(self, given))
        randoms = self._by_split("generators", generators)
        keywords["indices_cache_file_name"] = indices_cache_file_names
        return self._named(lambda name, dataset: dataset.shuffle(each[name], randoms[name], **keywords))

    def sort(
        self,
        column_names: str | Sequence[str],
        reverse: bool | Sequence[bool] = False,
        null_placement: str = "at_end",
        *,
        indices_cache_file_names: None = None,
        **keywords: Any,
    ) -> Self:
        """Sort each split, as in `splits.sort("length")`."""
        keywords["indices_cache_file_name"] = indices_cache_file_names
        return self._all("sort", column_names, reverse, null_placement, **keywords)

    def select(self, indices: Iterable[int], **keywords: Any) -> Self:
        """Keep the same rows of each split, as in `splits.select(range(10))`."""
        return self._all("select", list(indices) if isinstance(indices, Iterator) else indices, **keywords)

    def take(self, n: int) -> Self:
        """Keep the first rows of each split, as in `splits.take(100)`."""
        return self._all("take", n)

    def skip(self, n: int) -> Self:
        """Drop the first rows of each split, as in `splits.skip(100)`."""
        return self._all("skip", n)

    def shard(self, num_shards: int, index: int, contiguous: bool = True, **keywords: Any) -> Self:
        """Keep one part of each split, as in `splits.shard(num_shards=8, index=0)`."""
        return self._all("shard", num_shards, index, contiguous, **keywords)

    def batch(self, batch_size: int | None = None, **keywords: Any) -> Self:
        """Group the rows of each split, as in `splits.batch(32)`."""
        return self._all("batch", batch_size, **keywords)

    def flatten_indices(self, keep_in_memory: bool = False, cache_file_names: None = None, **keywords: Any) -> Self:
        """Store each split in its present order, as in `splits.shuffle(seed=42).flatten_indices()`."""
        return self._all("flatten_indices", keep_in_memory, cache_file_names, **keywords)

    def flatten(self, max_depth: int = 16) -> Self:
        """Replace columns of dicts by their fields, as in `splits.flatten()`."""
        return self._all("flatten", max_depth=max_depth)

    def class_encode_column(self, column: str, include_nulls: bool = False) -> Self:
        """Make a column a `ClassLabel` of each split's own values, as in `splits.class_encode_column("genre")`."""
        return self._all("class_encode_column", column, include_nulls)

    def _copy(self) -> Self:
        return self._all("_copy")

    def _for_each(self, change: Callable[[DatasetBase], object]) -> None:
        self._named(lambda _, dataset: change(dataset))

    def _by_split(self, keyword: str, values: Mapping[str, Any] | None) -> Mapping[str, Any]:
        if values is None:
            return dict.fromkeys(self)
        if not isinstance(values, Mapping) or any(name not in values for name in self):
            raise ValueError(f"{keyword} must be a dict with an entry for each of the splits {list(self)}.")
        return values


class _WithSplit(partial[Any]):
    """Puts its argument last. As a `partial`, it is seen to be `async` if the function is."""

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self.func(*arguments, *self.args, **keywords)

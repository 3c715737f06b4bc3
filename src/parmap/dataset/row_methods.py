"""The methods of `Dataset` that choose, order and group rows.

A row order lives in memory and is worked out afresh each time, so `keep_in_memory`, `load_from_cache_file` and
`writer_batch_size` are met at any value by the methods that only make one.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from parmap.dataset.base import DatasetBase, only_none
from parmap.dataset.ops.batching import batched
from parmap.dataset.ops.casting import cast_table
from parmap.dataset.ops.columns import existing
from parmap.dataset.ops.ordering import selected_rows, shard_rows, shuffled_rows, sorted_rows
from parmap.dataset.ops.rewriting import Storing, flattened_rows
from parmap.keywords import accept_defaults
from parmap.table.features import as_features


class RowMethods(DatasetBase):
    def select(
        self,
        indices: Iterable[int],
        keep_in_memory: bool = False,
        indices_cache_file_name: None = None,
        writer_batch_size: int | None = 1000,
        new_fingerprint: None = None,
    ) -> Self:
        """Return the rows at these indices, in this order. No data is copied.

        >>> ds.select(range(100)), ds.select([3, 1, 1])
        """
        only_none("select", indices_cache_file_name=indices_cache_file_name, new_fingerprint=new_fingerprint)
        return self._pick(selected_rows(indices, len(self)) if len(self) else range(0))

    def take(self, n: int) -> Self:
        """Return the first `n` rows, or all if there are fewer.

        >>> sample = ds.take(100)
        """
        return self._pick(range(min(_count(n), len(self))))

    def skip(self, n: int) -> Self:
        """Return all rows but the first `n`.

        >>> rest = ds.skip(100)
        """
        return self._pick(range(min(_count(n), len(self)), len(self)))

    def shard(
        self,
        num_shards: int,
        index: int,
        contiguous: bool = True,
        keep_in_memory: bool = False,
        indices_cache_file_name: None = None,
        writer_batch_size: int | None = 1000,
    ) -> Self:
        """Return one of `num_shards` parts: a run of rows, or with `contiguous=False` every `num_shards`-th row.

        >>> first_half = ds.shard(num_shards=2, index=0)
        """
        only_none("shard", indices_cache_file_name=indices_cache_file_name)
        return self._pick(selected_rows(shard_rows(len(self), num_shards, index, contiguous), len(self)))

    def shuffle(
        self,
        seed: int | None = None,
        generator: np.random.Generator | None = None,
        keep_in_memory: bool = False,
        load_from_cache_file: bool | None = None,
        indices_cache_file_name: None = None,
        writer_batch_size: int | None = 1000,
        new_fingerprint: None = None,
    ) -> Self:
        """Return the rows in a random order. Without a seed or generator, NumPy's global state decides.

        >>> shuffled = ds.shuffle(seed=42)
        """
        only_none("shuffle", indices_cache_file_name=indices_cache_file_name, new_fingerprint=new_fingerprint)
        return self._pick(shuffled_rows(len(self), seed, generator))

    def sort(
        self,
        column_names: str | Sequence[str],
        reverse: bool | Sequence[bool] = False,
        null_placement: str = "at_end",
        keep_in_memory: bool = False,
        load_from_cache_file: bool | None = None,
        indices_cache_file_name: None = None,
        writer_batch_size: int | None = 1000,
        new_fingerprint: None = None,
    ) -> Self:
        """Sort by one column or several. Rows that tie keep their order.

        >>> ds.sort(["label", "length"], reverse=[False, True])
        """
        only_none("sort", indices_cache_file_name=indices_cache_file_name, new_fingerprint=new_fingerprint)
        names = existing(column_names, self._names())
        return self._pick(sorted_rows(self._columns(names), names, reverse, null_placement))

    def flatten_indices(
        self,
        keep_in_memory: bool = False,
        cache_file_name: None = None,
        writer_batch_size: int | None = 1000,
        features: Any = None,
        disable_nullable: bool = False,
        num_proc: int | None = None,
        new_fingerprint: None = None,
    ) -> Self:
        """Store the rows in their present order, which makes reading them in turn faster after a shuffle.

        >>> ds = ds.shuffle(seed=42).flatten_indices()
        """
        only_none("flatten_indices", cache_file_name=cache_file_name, new_fingerprint=new_fingerprint)
        accept_defaults("flatten_indices", {"disable_nullable": disable_nullable}, {"disable_nullable": False})
        storing = Storing(num_proc, keep_in_memory)
        table = flattened_rows(self._table, storing)
        return self._derive(table if features is None else cast_table(table, as_features(features), storing))

    def batch(
        self,
        batch_size: int | None = None,
        by_column: str | Sequence[str] | None = None,
        drop_last_batch: bool = False,
        num_proc: int | None = None,
        new_fingerprint: None = None,
    ) -> Self:
        """Return a dataset with a row for each `batch_size` rows, or for each run of rows equal in `by_column`.

        >>> ds.batch(32)[0]["text"]  # a list of 32 texts
        """
        only_none("batch", new_fingerprint=new_fingerprint)
        keys = [] if by_column is None else existing(by_column, self._names())
        return self._derive(batched(self._table, batch_size, keys, drop_last_batch, Storing(num_proc)))


def _count(n: int) -> int:
    if n < 0:
        raise ValueError(f"n must not be negative, but is {n}.")
    return n

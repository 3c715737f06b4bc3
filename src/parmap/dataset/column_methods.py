"""The methods of `Dataset` that add, drop, rename and retype columns. Other columns are shared, not copied."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

from parmap.dataset.base import DatasetBase, only_none
from parmap.dataset.ops.casting import cast_table, class_encoded
from parmap.dataset.ops.columns import check_distinct, check_renaming, existing, flattened, unique_values
from parmap.dataset.ops.construction import table_from_columns
from parmap.dataset.ops.rewriting import Storing
from parmap.errors import SchemaError
from parmap.table.features import as_features


class ColumnMethods(DatasetBase):
    def add_column(self, name: str, column: Any, new_fingerprint: None = None, feature: Any = None) -> Self:
        """Add a column with a value for each row: a list, a NumPy or Arrow array, or another dataset's column.

        >>> ds = ds.add_column("id", range(len(ds)))
        """
        only_none("add_column", new_fingerprint=new_fingerprint)
        check_distinct([*self._names(), name])
        features = None if feature is None else as_features({name: feature})
        # As in HF, this method gives a tokenizer's columns no narrower types.
        added = table_from_columns({name: column}, features, on_mixed_types=None, token_widths=False)
        if self._names() and len(added) != len(self):
            raise SchemaError(f"Column {name!r} has {len(added):,} values, but the dataset has {len(self):,} rows.")
        return self._derive(self._table.with_columns(added))

    def remove_columns(self, column_names: str | Iterable[str], new_fingerprint: None = None) -> Self:
        """Drop one column or several.

        >>> ds = ds.remove_columns(["title", "url"])
        """
        only_none("remove_columns", new_fingerprint=new_fingerprint)
        return self._drop(existing(column_names, self._names()))

    def select_columns(self, column_names: str | Iterable[str], new_fingerprint: None = None) -> Self:
        """Keep only these columns, in this order.

        >>> ds = ds.select_columns(["text", "label"])
        """
        only_none("select_columns", new_fingerprint=new_fingerprint)
        names = existing(column_names, self._names())
        check_distinct(names)
        return self._project(names)

    def rename_column(self, original_column_name: str, new_column_name: str, new_fingerprint: None = None) -> Self:
        """Give a column a name that no column has yet.

        >>> ds = ds.rename_column("label", "labels")
        """
        if new_column_name in self._names():
            raise ValueError(f"New column name {new_column_name!r} already in the dataset: {self._names()}")
        return self.rename_columns({original_column_name: new_column_name}, new_fingerprint)

    def rename_columns(self, column_mapping: Mapping[str, str], new_fingerprint: None = None) -> Self:
        """Rename several columns at once. Two may swap names.

        >>> ds = ds.rename_columns({"sentence": "text", "label": "labels"})
        """
        only_none("rename_columns", new_fingerprint=new_fingerprint)
        check_renaming(column_mapping, self._names())
        return self._rename(column_mapping)

    def cast(
        self,
        features: Any,
        batch_size: int | None = 1000,
        keep_in_memory: bool = False,
        load_from_cache_file: bool | None = None,
        cache_file_name: None = None,
        writer_batch_size: int | None = 1000,
        num_proc: int | None = None,
    ) -> Self:
        """Convert all columns to `features`. A value that does not fit is a `SchemaError` that names its row.

        >>> ds = ds.cast(Features({"text": Value("string"), "label": ClassLabel(names=["bad", "good"])}))
        """
        only_none("cast", cache_file_name=cache_file_name)
        storing = Storing(num_proc, keep_in_memory, load_from_cache_file)
        return self._derive(cast_table(self._table, as_features(features), storing))

    def cast_column(self, column: str, feature: Any, new_fingerprint: None = None) -> Self:
        """Convert one column to `feature`. A cast to `Audio` or `Image` fetches nothing.

        >>> ds = ds.cast_column("audio", Audio(sampling_rate=16000))
        """
        only_none("cast_column", new_fingerprint=new_fingerprint)
        existing([column], self._names())
        return self.cast({**self._table.features, column: feature})

    def class_encode_column(self, column: str, include_nulls: bool = False) -> Self:
        """Turn a column into a `ClassLabel`, with its values as sorted names. `include_nulls` makes None a class.

        >>> ds.class_encode_column("genre").features["genre"].names
        """
        existing([column], self._names())
        return self._derive(class_encoded(self._table, column, include_nulls))

    def flatten(self, new_fingerprint: None = None, max_depth: int = 16) -> Self:
        """Replace each column of dicts by one column for each field.

        >>> ds.flatten().column_names  # ["id", "answers.text", "answers.start"]
        """
        only_none("flatten", new_fingerprint=new_fingerprint)
        return self._derive(flattened(self._table, max_depth))

    def unique(self, column: str) -> list[Any]:
        """Return the distinct values of a column.

        >>> ds.unique("label")
        """
        return unique_values(self._columns(existing([column], self._names())), column)

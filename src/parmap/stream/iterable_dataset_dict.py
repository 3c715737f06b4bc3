"""`IterableDatasetDict`: named streams. Each method does to every split what `IterableDataset`'s of that name does."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from parmap.execution.worker.calls import is_async
from parmap.hf.convert import import_hf
from parmap.hf.disguise import Disguised
from parmap.stream.iterable_dataset import IterableDataset, stream_from_hf
from parmap.table.features import Feature


class IterableDatasetDict(Disguised, dict[str, IterableDataset]):
    """A dict from the names of splits to streams. Keywords that a method does not list go to `IterableDataset`'s.

    >>> splits = load_dataset("json", data_files={"train": "a.jsonl", "test": "b.jsonl"}, streaming=True)
    >>> next(iter(splits.map(tokenize)["train"]))
    """

    _hf_name = "IterableDatasetDict"

    def __missing__(self, name: object) -> IterableDataset:
        raise KeyError(f"There is no split {name!r}. Available splits: {list(self)}")

    def __repr__(self) -> str:
        body = "\n".join(f"{name}: {stream}" for name, stream in self.items())
        return f"IterableDatasetDict({{\n{textwrap.indent(body, '    ') or '    '}\n}})"

    def _streams(self) -> dict[str, IterableDataset]:
        for name, stream in self.items():
            if not issubclass(type(stream), IterableDataset):
                raise TypeError(f"The split {name!r} must be parmap's IterableDataset, not {type(stream).__name__}.")
        return self

    def _each(self, method: str, *args: Any, **keywords: Any) -> "IterableDatasetDict":
        streams = self._streams().items()
        return IterableDatasetDict({name: getattr(stream, method)(*args, **keywords) for name, stream in streams})

    @classmethod
    def from_hf(cls, dataset_dict: Mapping[str, Any]) -> "IterableDatasetDict":
        """Take over a `datasets.IterableDatasetDict`, as in `IterableDatasetDict.from_hf(splits)`."""
        return cls({str(name): stream_from_hf(stream) for name, stream in dataset_dict.items()})

    def to_hf(self) -> Any:
        """Return a `datasets.IterableDatasetDict` of these streams, as in `splits.to_hf().push_to_hub(name)`."""
        return import_hf().IterableDatasetDict({name: stream.to_hf() for name, stream in self._streams().items()})

    @property
    def column_names(self) -> dict[str, list[str] | None]:
        """Each split's columns, as in `splits.column_names["train"]`."""
        return {name: stream.column_names for name, stream in self._streams().items()}

    @property
    def num_columns(self) -> dict[str, int | None]:
        """Each split's number of columns, as in `splits.num_columns["train"]`."""
        return {name: stream.num_columns for name, stream in self._streams().items()}

    def map(
        self,
        function: Callable[..., Any] | None = None,
        with_indices: bool = False,
        with_split: bool = False,
        *args: Any,
        **keywords: Any,
    ) -> "IterableDatasetDict":
        """Map each split. With `with_split`, the split's name is the function's last positional argument.

        >>> splits = splits.map(lambda row, split: {"origin": split}, with_split=True)
        """
        if not with_split or function is None:
            return self._each("map", function, with_indices, *args, **keywords)
        wrapper = _await_with_split if is_async(function) else _call_with_split
        return IterableDatasetDict(
            {
                name: stream.map(partial(wrapper, function, name), with_indices, *args, **keywords)
                for name, stream in self._streams().items()
            }
        )

    def filter(self, function: Callable[..., Any] | None = None, *args: Any, **keywords: Any) -> "IterableDatasetDict":
        """Filter each split, as in `splits.filter(lambda row: row["text"])`."""
        return self._each("filter", function, *args, **keywords)

    def with_workers(self, *args: Any, **keywords: Any) -> "IterableDatasetDict":
        """Give each split workers while it is iterated over, as in `splits.with_workers(4)`."""
        return self._each("with_workers", *args, **keywords)

    def with_format(self, type: str | None = None) -> "IterableDatasetDict":
        """Format each split, as in `splits.with_format("torch")`."""
        return self._each("with_format", type)

    def shuffle(self, *args: Any, **keywords: Any) -> "IterableDatasetDict":
        """Shuffle each split, as in `splits.shuffle(seed=42, buffer_size=10_000)`."""
        return self._each("shuffle", *args, **keywords)

    def rename_column(self, original_column_name: str, new_column_name: str) -> "IterableDatasetDict":
        """Rename a column in each split, as in `splits.rename_column("label", "labels")`."""
        return self._each("rename_column", original_column_name, new_column_name)

    def rename_columns(self, column_mapping: Mapping[str, str]) -> "IterableDatasetDict":
        """Rename columns in each split, as in `splits.rename_columns({"q": "question"})`."""
        return self._each("rename_columns", column_mapping)

    def remove_columns(self, column_names: str | Sequence[str]) -> "IterableDatasetDict":
        """Drop columns from each split, as in `splits.remove_columns("url")`."""
        return self._each("remove_columns", column_names)

    def select_columns(self, column_names: str | Sequence[str]) -> "IterableDatasetDict":
        """Keep only these columns in each split, as in `splits.select_columns("text")`."""
        return self._each("select_columns", column_names)

    def cast_column(self, column: str, feature: Feature) -> "IterableDatasetDict":
        """Cast a column in each split, as in `splits.cast_column("image", Image())`."""
        return self._each("cast_column", column, feature)

    def cast(self, features: Mapping[str, Any]) -> "IterableDatasetDict":
        """Cast each split, as in `splits.cast(features)`."""
        return self._each("cast", features)


# States hold the names and the code of these two.
def _call_with_split(function: Callable[..., Any], split: str, /, *args: Any, **keywords: Any) -> Any:
    return function(*args, split, **keywords)


async def _await_with_split(function: Callable[..., Any], split: str, /, *args: Any, **keywords: Any) -> Any:
    return await function(*args, split, **keywords)

"""`IterableDatasetDict`: named streams. Each method does to every split what `IterableDataset`'s of that name does."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from parmap.execution.worker.calls import is_async
from parmap.hf.splits import SplitsBase
from parmap.stream.iterable_dataset import IterableDataset, stream_from_hf


class IterableDatasetDict(SplitsBase[IterableDataset]):
    """A dict from the names of splits to streams. Keywords that a method does not list go to `IterableDataset`'s.

    >>> splits = load_dataset("json", data_files={"train": "a.jsonl", "test": "b.jsonl"}, streaming=True)
    >>> next(iter(splits.map(tokenize)["train"]))
    """

    _hf_name = "IterableDatasetDict"
    _split_class = IterableDataset

    def _empty(self) -> "IterableDatasetDict":
        return IterableDatasetDict()

    @classmethod
    def from_hf(cls, dataset_dict: Mapping[str, Any]) -> "IterableDatasetDict":
        """Take over a `datasets.IterableDatasetDict`, as in `IterableDatasetDict.from_hf(splits)`."""
        return cls({str(name): stream_from_hf(stream) for name, stream in dataset_dict.items()})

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
            return self._all("map", function, with_indices, *args, **keywords)
        wrapper = _await_with_split if is_async(function) else _call_with_split
        return self._named(
            lambda name, stream: stream.map(partial(wrapper, function, name), with_indices, *args, **keywords)
        )

    def filter(self, function: Callable[..., Any] | None = None, *args: Any, **keywords: Any) -> "IterableDatasetDict":
        """Filter each split, as in `splits.filter(lambda row: row["text"])`."""
        return self._all("filter", function, *args, **keywords)

    def with_workers(self, *args: Any, **keywords: Any) -> "IterableDatasetDict":
        """Give each split workers while it is iterated over, as in `splits.with_workers(4)`."""
        return self._all("with_workers", *args, **keywords)

    def with_format(self, type: str | None = None) -> "IterableDatasetDict":
        """Format each split, as in `splits.with_format("torch")`."""
        return self._all("with_format", type)

    def shuffle(self, *args: Any, **keywords: Any) -> "IterableDatasetDict":
        """Shuffle each split, as in `splits.shuffle(seed=42, buffer_size=10_000)`."""
        return self._all("shuffle", *args, **keywords)


# States hold the names and the code of these two.
def _call_with_split(function: Callable[..., Any], split: str, /, *args: Any, **keywords: Any) -> Any:
    return function(*args, split, **keywords)


async def _await_with_split(function: Callable[..., Any], split: str, /, *args: Any, **keywords: Any) -> Any:
    return await function(*args, split, **keywords)

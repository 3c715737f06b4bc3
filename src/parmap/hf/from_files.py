"""`from_csv` and its kin, which are short forms of `load_dataset`."""

from collections.abc import Callable, Mapping
from typing import Any

from parmap.hf.handover import parmap


class FromFiles:
    """A class gives `_read`, whose parameters after the format are those of HF's methods on that class."""

    _read: Callable[..., Any]

    @classmethod
    def from_csv(cls, path_or_paths: Any, *arguments: Any, **keywords: Any) -> Any:
        """Read CSV files, with the keywords of `load_dataset`, as in `Dataset.from_csv("train.csv", sep=";")`."""
        return cls._read("csv", path_or_paths, *arguments, **keywords)

    @classmethod
    def from_json(cls, path_or_paths: Any, *arguments: Any, **keywords: Any) -> Any:
        """Read JSON or JSON Lines, as in `DatasetDict.from_json({"train": "a.jsonl", "test": "b.jsonl"})`."""
        return cls._read("json", path_or_paths, *arguments, **keywords)

    @classmethod
    def from_parquet(cls, path_or_paths: Any, *arguments: Any, **keywords: Any) -> Any:
        """Read Parquet files, as in `IterableDataset.from_parquet("train-*.parquet", columns=["text"])`."""
        return cls._read("parquet", path_or_paths, *arguments, **keywords)

    @classmethod
    def from_text(cls, path_or_paths: Any, *arguments: Any, **keywords: Any) -> Any:
        """Read text files, as in `Dataset.from_text("book.txt", sample_by="paragraph")`."""
        return cls._read("text", path_or_paths, *arguments, **keywords)


def load_files(format: str, paths: Any, split: Any, **keywords: Any) -> Any:
    """Load files by split, or else as the one split `split`."""
    if not isinstance(paths, Mapping):
        split = str(split or "train")
        paths = {split: paths}
    return parmap.load_dataset(format, data_files=paths, split=split, **keywords)

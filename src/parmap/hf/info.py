"""What a dataset says about itself, with the fields of HF's `DatasetInfo` and its `dataset_info.json`."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from parmap.table.features import Features, as_features, portable_dict

_TEXTS = ("description", "citation", "homepage", "license")


class Split(str):
    """The usual names of splits, which are plain strings.

    >>> Split.TRAIN
    'train'
    """

    TRAIN = "train"
    VALIDATION = "validation"
    TEST = "test"
    ALL = "all"


class SplitInfo(dict[str, Any]):
    """What is known of one split, read as in HF: `ds.info.splits["train"].num_examples`."""

    def __getattr__(self, name: str) -> Any:
        if name in self or name in ("num_bytes", "shard_lengths", "dataset_name"):
            return self.get(name)
        raise AttributeError(f"'SplitInfo' object has no attribute {name!r}")


@dataclass(repr=False)
class DatasetInfo:
    """A dataset's description and origin. But for `features`, the fields are JSON values that parmap only keeps."""

    description: str = ""
    citation: str = ""
    homepage: str = ""
    license: str = ""
    features: Features | None = None
    post_processed: Any = None
    supervised_keys: Any = None
    builder_name: str | None = None
    dataset_name: str | None = None
    config_name: str | None = None
    version: Any = None
    splits: Any = None
    download_checksums: Any = None
    download_size: int | None = None
    post_processing_size: int | None = None
    dataset_size: int | None = None
    size_in_bytes: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.splits, Mapping):
            splits = {str(name): _plain(split) for name, split in self.splits.items()}
            self.splits = {name: SplitInfo(it) if isinstance(it, Mapping) else it for name, it in splits.items()}

    def copy(self) -> "DatasetInfo":
        """Return an independent copy, as in `info = ds.info.copy()`."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        parts = {name: value for name, value in values.items() if not isinstance(value, str | int | None)}
        return dataclasses.replace(self, **copy.deepcopy(parts))

    def _as_hf(self) -> Any:
        import datasets

        theirs = datasets.DatasetInfo.from_dict(info_to_json(dataclasses.replace(self, features=None)))
        theirs.features = None if self.features is None else as_features(self.features)._as_hf()
        return theirs

    def __repr__(self) -> str:
        return f"DatasetInfo({', '.join(f'{name}={value!r}' for name, value in vars(self).items() if value)})"


def as_info(info: Any) -> DatasetInfo:
    """Return a new `DatasetInfo` that says what `info` does: ours, HF's, or None."""
    if info is None:
        return DatasetInfo()
    if isinstance(info, DatasetInfo):
        return info.copy()
    if not dataclasses.is_dataclass(info) or not hasattr(info, "features"):
        raise TypeError(f"info must be a dataset's .info, not {type(info).__name__}.")
    result = info_from_json({name: _plain(value) for name, value in vars(info).items() if name != "features"})
    result.features = None if info.features is None else as_features(info.features)
    return result


def info_from_json(fields: Mapping[str, Any]) -> DatasetInfo:
    """Read the content of a `dataset_info.json`."""
    known = {field.name for field in dataclasses.fields(DatasetInfo)}
    info = DatasetInfo(**{name: value for name, value in fields.items() if name in known and name != "features"})
    if fields.get("features") is not None:
        info.features = Features.from_dict(fields["features"])
    return info


def info_to_json(info: DatasetInfo) -> dict[str, Any]:
    """Return the content of a `dataset_info.json`."""
    fields = {name: _plain(value) for name, value in vars(info).items() if name != "features" and value is not None}
    if info.features is not None:
        fields["features"] = portable_dict(as_features(info.features))
    if isinstance(info.splits, Mapping):  # Older versions of HF refuse the fields that later ones added.
        for name, split in fields["splits"].items():
            if isinstance(split, Mapping):
                fields["splits"][name] = {key: it for key, it in split.items() if it is not None}
    return dict(sorted(fields.items()))


def merge_infos(infos: Sequence[DatasetInfo]) -> DatasetInfo:
    """Return the info of several datasets put together: their common one, or else each distinct text once."""
    if all(info == infos[0] for info in infos):
        return infos[0].copy()
    merged = DatasetInfo()
    for name in _TEXTS:
        setattr(merged, name, "\n\n".join(dict.fromkeys(getattr(info, name) or "" for info in infos)).strip())
    return merged


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value) if field.init}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value

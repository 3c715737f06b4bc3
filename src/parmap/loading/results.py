"""From the files of each split to what `split=` asks for."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from parmap.dataset.dataset import Dataset, DatasetDict
from parmap.files import DataFile
from parmap.formats import FileFormat
from parmap.formats.base import check_choice
from parmap.hf.info import DatasetInfo, SplitInfo
from parmap.loading.splits import parse_split, select_split
from parmap.loading.tables import load_tables

_REUSE = "reuse_dataset_if_exists"
_DOWNLOAD_MODES = (_REUSE, "reuse_cache_if_exists", "force_redownload")


def check_request(split: Any, names: Sequence[str], download_mode: Any) -> None:
    """Refuse a mistake before any rows are read."""
    check_choice("download_mode", _mode(download_mode), _DOWNLOAD_MODES)
    shaped(split, names, lambda spec: parse_split(str(spec), names), dict)


def _mode(download_mode: Any) -> object:
    return getattr(download_mode, "value", download_mode) or _REUSE


def load_datasets(
    format: FileFormat,
    files: Mapping[str, Sequence[DataFile]],
    info: DatasetInfo,
    *,
    split: Any,
    num_proc: int | None,
    cache_dir: str | os.PathLike[str] | None,
    download_mode: Any,
    keep_in_memory: bool | None,
) -> Any:
    check_request(split, list(files), download_mode)
    tables = load_tables(format, files, num_proc=num_proc, cache_dir=cache_dir, reuse=_mode(download_mode) == _REUSE)
    stated = info.splits or {}
    splits = {key: SplitInfo(stated.get(key, {}), name=key, num_examples=len(table)) for key, table in tables.items()}

    def dataset(spec: object) -> Dataset:
        table = select_split(str(spec), tables)
        return Dataset._from_table(table.in_memory() if keep_in_memory else table, replace(info, splits=splits), spec)

    return shaped(split, list(files), dataset, DatasetDict)


def shaped(split: Any, names: Sequence[str], load: Any, dict_class: Any) -> Any:
    """Give one result for one split, a list for a list, and else a dict."""
    if isinstance(split, list | tuple):
        return type(split)(map(load, split))
    if split is None or isinstance(split, Mapping):
        return dict_class({key: load(spec) for key, spec in (split or {name: name for name in names}).items()})
    return load(split)


def whole_splits(spec: object, names: Sequence[str]) -> list[str]:
    """Return the splits that a stream joins."""
    slices = parse_split(str(spec), names)
    if not all(part.is_whole for part in slices):
        raise ValueError(f"A stream has no length, so it cannot be sliced as {str(spec)!r}. Use .take() and .skip().")
    return [part.name for part in slices]

"""The public function, which checks its arguments and chooses among files, streams and the Hub."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from parmap.dataset.dataset import Dataset, DatasetDict
from parmap.execution import RunOptions
from parmap.files import DataFile
from parmap.files.patterns import is_marker
from parmap.formats import FORMAT_NAMES, FileFormat, get_format
from parmap.formats.base import check_choice
from parmap.hf.info import DatasetInfo, SplitInfo
from parmap.keywords import accept_defaults
from parmap.loading.data_files import find_files, patterns_by_split
from parmap.loading.hub import load_through_hf
from parmap.loading.splits import parse_split, select_split
from parmap.loading.tables import load_tables
from parmap.table.features import as_features

_REUSE = "reuse_dataset_if_exists"
_DOWNLOAD_MODES = (_REUSE, "reuse_cache_if_exists", "force_redownload")


def load_dataset(
    path: str | os.PathLike[str],
    name: str | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    data_files: Any = None,
    split: Any = None,
    cache_dir: str | os.PathLike[str] | None = None,
    features: Any = None,
    download_config: Any = None,
    download_mode: Any = None,
    verification_mode: Any = None,
    keep_in_memory: bool | None = None,
    save_infos: bool = False,
    revision: Any = None,
    token: bool | str | None = None,
    streaming: bool = False,
    num_proc: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **config_kwargs: Any,
) -> Any:
    """Load files as a `DatasetDict`, or with `split` as a `Dataset`. With `streaming=True` they are streams.

    `path` is "json", "csv", "text", "parquet" or "arrow". Any other, such as a name on the Hub, is loaded by
    Hugging Face `datasets`. `data_files` is a path, glob or URL, a list of them, or a dict of those by split. Further
    keywords go to the format, as `field` for JSON and `sep` for CSV. A file that is ambiguous or damaged raises a
    `DataFileError`.

    >>> load_dataset("json", data_files="train-*.jsonl.gz", split="train[:10%]")
    >>> load_dataset("csv", data_files={"train": "train.csv", "test": "test.csv"}, sep=";")
    >>> load_dataset("parquet", data_files="https://example.org/train.parquet", split="train", streaming=True)
    """
    path = os.fspath(path)
    if path not in FORMAT_NAMES:
        arguments = {key: value for key, value in locals().items() if key not in ("path", "config_kwargs")}
        return load_through_hf(path, arguments | config_kwargs)
    accept_defaults("load_dataset", {"save_infos": save_infos}, {"save_infos": False})
    accept_defaults("load_dataset", {"download_config": download_config}, {"download_config": None})
    config_kwargs.pop("trust_remote_code", None)
    mode = getattr(download_mode, "value", download_mode) or _REUSE
    check_choice("download_mode", mode, _DOWNLOAD_MODES)
    RunOptions(num_proc)  # Refuses a bad value before any file is listed.
    format = get_format(path, None if features is None else as_features(features), **config_kwargs)
    base = "" if data_dir is None else os.fspath(data_dir)
    patterns = patterns_by_split(data_files, base, storage_options or {}, token)
    for spec in _specs(split):
        parse_split(spec, list(patterns))

    def files_of(split_name: str) -> list[DataFile]:
        found = find_files(patterns[split_name], base, storage_options or {}, token)
        data = [file for file in found if not is_marker(file) or (file.size == 0 and format.reads_empty_markers)]
        return data or found

    info = DatasetInfo(builder_name=path, dataset_name=path, config_name=name or "default")
    if streaming:
        return _streams(format, files_of, list(patterns), split, num_proc, info)
    files = {split_name: files_of(split_name) for split_name in patterns}
    reader = format.for_files([file for found in files.values() for file in found])
    tables = load_tables(reader, files, num_proc=num_proc, cache_dir=cache_dir, reuse=mode == _REUSE)
    info.splits = {key: SplitInfo(name=key, num_examples=len(table)) for key, table in tables.items()}

    def dataset(spec: object) -> Dataset:
        table = select_split(str(spec), tables)
        return Dataset._from_table(table.in_memory() if keep_in_memory else table, info, spec)

    return _shaped(split, list(patterns), dataset, DatasetDict)


def _specs(split: Any) -> list[str]:
    specs = split.values() if isinstance(split, Mapping) else split if isinstance(split, list | tuple) else [split]
    return [str(spec) for spec in specs if spec is not None]


def _shaped(split: Any, names: Sequence[str], load: Any, dict_class: Any) -> Any:
    """Give one result for one split, a list for a list, and else a dict."""
    if isinstance(split, list | tuple):
        return type(split)(map(load, split))
    if split is None or isinstance(split, Mapping):
        return dict_class({key: load(spec) for key, spec in (split or {name: name for name in names}).items()})
    return load(split)


def _streams(
    format: FileFormat, files_of: Any, names: Sequence[str], split: Any, num_proc: int | None, info: DatasetInfo
) -> Any:
    from parmap.stream import IterableDatasetDict, stream_from_files

    def stream(spec: object) -> Any:
        slices = parse_split(str(spec), names)
        if not all(part.is_whole for part in slices):
            raise ValueError(
                f"A stream has no length, so it cannot be sliced as {str(spec)!r}. Use .take() and .skip()."
            )
        files = [file for part in slices for file in files_of(part.name)]
        rows = stream_from_files(format.for_files(files), files, features=format.features, split=str(spec), info=info)
        return rows.with_workers(num_proc) if num_proc else rows

    return _shaped(split, names, stream, IterableDatasetDict)

"""The public function, which checks its arguments and chooses among files, streams and the Hub."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from parmap.execution import RunOptions
from parmap.files import DataFile
from parmap.files.patterns import Finder, is_marker
from parmap.formats import FORMAT_NAMES, FileFormat, get_format
from parmap.hf.info import DatasetInfo
from parmap.keywords import accept_defaults
from parmap.loading.data_files import find_files, folder_of, patterns_by_split
from parmap.loading.results import check_request, load_datasets, shaped, whole_splits
from parmap.loading.through_hf import load_through_hf
from parmap.table.features import as_features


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

    `path` is "json", "csv", "text", "parquet" or "arrow". Any other, such as a name on the Hub, is looked up by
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
    RunOptions(num_proc)  # Refuses a bad value before any file is listed.
    format = get_format(path, None if features is None else as_features(features), **config_kwargs)
    base = folder_of(data_dir)
    finder = Finder(storage_options, token)
    patterns = patterns_by_split(data_files, base, finder)
    check_request(split, list(patterns), download_mode)

    def files_of(split_name: str) -> list[DataFile]:
        found = find_files(patterns[split_name], base, finder)
        data = [file for file in found if not is_marker(file) or (file.size == 0 and format.reads_empty_markers)]
        return data or found

    info = DatasetInfo(builder_name=path, dataset_name=path, config_name=name or "default")
    if streaming:
        return _streams(format, files_of, list(patterns), split, num_proc, info)
    files = {split_name: files_of(split_name) for split_name in patterns}
    reader = format.for_files([file for found in files.values() for file in found])
    return load_datasets(
        reader,
        files,
        info,
        split=split,
        num_proc=num_proc,
        cache_dir=cache_dir,
        download_mode=download_mode,
        keep_in_memory=keep_in_memory,
    )


def _streams(
    format: FileFormat, files_of: Any, names: Sequence[str], split: Any, num_proc: int | None, info: DatasetInfo
) -> Any:
    from parmap.stream import IterableDatasetDict, stream_from_files

    def stream(spec: object) -> Any:
        files = [file for name in whole_splits(spec, names) for file in files_of(name)]
        rows = stream_from_files(format.for_files(files), files, features=format.features, split=str(spec), info=info)
        return rows.with_workers(num_proc) if num_proc else rows

    return shaped(split, names, stream, IterableDatasetDict)

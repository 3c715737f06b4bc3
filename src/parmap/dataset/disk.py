"""`save_to_disk` and `load_from_disk`, in HF's layout.

A dataset's folder holds Arrow shards, `dataset_info.json`, and `state.json`, which names the shards. A folder of splits
holds one such folder for each, and `dataset_dict.json`, which names them.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import pyarrow as pa

from parmap.dataset.base import DatasetBase
from parmap.dataset.casting import cast_table
from parmap.dataset.dataset import Dataset
from parmap.dataset.dataset_dict import DatasetDict
from parmap.dataset.ordering import shard_rows
from parmap.dataset.replacing import replacing
from parmap.dataset.rewriting import Storing
from parmap.errors import DataFileError
from parmap.files.scratch import Scratch
from parmap.hf.info import info_from_json, info_to_json
from parmap.progress import Progress
from parmap.table.features import contains, is_file
from parmap.table.formatting import Format, with_hf_schema
from parmap.table.mapped import file_identity
from parmap.table.media import embed_media
from parmap.table.table import Table

FORMAT_VERSION = 1

Location: TypeAlias = str | os.PathLike[str]
Storage: TypeAlias = dict[str, Any] | None
Saved = TypeVar("Saved", bound=Dataset | DatasetDict)

_STATE, _INFO, _SPLITS = "state.json", "dataset_info.json", "dataset_dict.json"
_VERSION_KEY = "_parmap_format_version"
_SHARD_BYTES = 500 * 10**6
_SAMPLE_ROWS = 256
# A row's size does not show before its files are read, so few are read at a time.
_MEDIA_ROWS = 32
_ATTEMPTS = 50


def load_from_disk(dataset_path: Location, keep_in_memory: bool | None = None, storage_options: Storage = None) -> Any:
    """Open the `Dataset` or `DatasetDict` that parmap's or HF's `save_to_disk` wrote. Its files are mapped, not read.

    >>> splits = load_from_disk("prepared")
    """
    return _load(dataset_path, keep_in_memory, storage_options)


def load_saved(location: Location, keep_in_memory: bool | None, storage: Storage, expected: type[Saved]) -> Saved:
    loaded = _load(location, keep_in_memory, storage)
    if not isinstance(loaded, expected):
        raise FileNotFoundError(
            f"{location} holds a {type(loaded).__name__}, not a {expected.__name__}. load_from_disk() opens either."
        )
    return loaded


def save_dataset(
    dataset: DatasetBase, location: Location, max_shard_size: int | str | None, num_shards: int | None, storage: Storage
) -> None:
    with _destination(location, storage) as folder:
        _write_dataset(dataset, folder, max_shard_size, num_shards)


def save_splits(
    splits: Mapping[str, DatasetBase],
    location: Location,
    max_shard_size: int | str | None,
    num_shards: Mapping[str, int] | None,
    storage: Storage,
) -> None:
    if num_shards is not None and not isinstance(num_shards, Mapping):
        raise ValueError("Please provide one `num_shards` per split, such as {'train': 128, 'test': 4}.")
    for name in map(str, splits):
        if not _is_inside(name) or name == _SPLITS:
            raise ValueError(f"The split {name!r} cannot be saved: its name must be fit to name a folder.")
    with _destination(location, storage) as folder:
        for name, dataset in splits.items():
            _write_dataset(dataset, folder / str(name), max_shard_size, (num_shards or {}).get(name))
        _write_json(folder / _SPLITS, {"splits": list(map(str, splits)), _VERSION_KEY: FORMAT_VERSION})


@contextmanager
def _destination(location: Location, storage: Storage) -> Iterator[Path]:
    system, path = _locate(location, storage)
    if system is None:
        with replacing(Path(path), _saved_files) as folder:
            yield folder
        return
    scratch = Scratch()
    try:
        yield scratch.path
        # An object store cannot rename. The files that name the others go first and come back last.
        for name in (_SPLITS, _STATE):
            if system.exists(f"{path}/{name}"):
                system.rm_file(f"{path}/{name}")
        for name in _saved_files(scratch.path):
            system.makedirs(f"{path}/{name}".rpartition("/")[0], exist_ok=True)
            system.put_file(str(scratch.path / name), f"{path}/{name}")
    finally:
        scratch.remove()


def _locate(location: Location, storage: Storage) -> tuple[Any, str]:
    """Return the fsspec file system, or None for the local one, and the path in it."""
    name = os.fspath(location)
    if not name:
        raise ValueError('The path of a saved dataset must not be empty. The current folder is ".".')
    if "://" not in name:
        return None, os.path.expanduser(name)
    from fsspec.core import url_to_fs

    system, path = url_to_fs(name, **(storage or {}))
    return None if "file" in system.protocol else system, path.rstrip("/")


def _write_dataset(
    dataset: DatasetBase, folder: Path, max_shard_size: int | str | None, num_shards: int | None
) -> None:
    state = _state(dataset)
    table = dataset._table
    count = _shard_count(table, max_shard_size, num_shards)
    names = [f"data-{index:05d}-of-{count:05d}.arrow" for index in range(count)]
    folder.mkdir(parents=True, exist_ok=True)
    with Progress(len(table), "Saving") as progress:
        for index, name in enumerate(names):
            shard = table.select(shard_rows(len(table), count, index, contiguous=True))
            with pa.OSFile(str(folder / name), "wb") as file:
                with pa.ipc.new_stream(file, table.features.arrow_schema) as writer:
                    for batch in _with_local_files(shard):
                        writer.write_table(with_hf_schema(batch, table.features))
                        progress.update(batch.num_rows)
                os.fsync(file.fileno())
    _write_json(folder / _INFO, info_to_json(replace(dataset._info, features=table.features)))
    _write_json(folder / _STATE, {"_data_files": [{"filename": name} for name in names], **state})


def _with_local_files(table: Table) -> Iterator[pa.Table]:
    """Yield the rows with the bytes of each local image or sound, so that the save does not depend on those files."""
    media = any(contains(feature, is_file) for feature in table.features.values())
    for batch in table.batches(_MEDIA_ROWS if media else None):
        yield pa.table({name: embed_media(batch[name], feature) for name, feature in table.features.items()})


def _state(dataset: DatasetBase) -> dict[str, Any]:
    format = dataset._format.as_keywords()
    for name, value in format["format_kwargs"].items():
        try:
            json.dumps(value)
        except TypeError:
            raise TypeError(
                f"The format is saved as JSON, and its {name!r} cannot be. Save ds.with_format(None) instead."
            ) from None
    return {
        # HF names its cached maps of this folder after the fingerprint, so each save needs a new one.
        "_fingerprint": os.urandom(8).hex(),
        "_format_columns": format["columns"],
        "_format_kwargs": format["format_kwargs"],
        "_format_type": format["type"],
        "_output_all_columns": format["output_all_columns"],
        "_split": dataset._split,
        _VERSION_KEY: FORMAT_VERSION,
    }


def _shard_count(table: Table, max_shard_size: int | str | None, num_shards: int | None) -> int:
    if num_shards is not None:
        if max_shard_size is not None:
            raise ValueError("Please specify either max_shard_size or num_shards, but not both.")
        if num_shards < 1:
            raise ValueError(f"num_shards must be at least 1, not {num_shards}.")
        return num_shards
    limit = _SHARD_BYTES if max_shard_size is None else _byte_count(max_shard_size)
    sample = table.select(range(0, len(table), max(1, len(table) // _SAMPLE_ROWS)))
    size = sum(batch.nbytes for batch in _with_local_files(sample)) * len(table) // max(len(sample), 1)
    return max(1, min(len(table), int(size // limit) + 1))


def _byte_count(size: int | str) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgtp])(i?))?(b?)", str(size), re.IGNORECASE)
    if found is None or not float(found[1]):
        raise ValueError(f"max_shard_size must be a number of bytes or a size such as '500MB', not {size!r}.")
    number, prefix, binary, unit = found.groups()
    power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
    return float(number) * float(1024 if binary else 1000) ** power / (8 if unit == "b" and not binary else 1)


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    with path.open("w", encoding="utf-8") as file:
        json.dump(content, file, indent=2)
        file.flush()
        os.fsync(file.fileno())


def _saved_files(folder: Path) -> list[str]:
    """List the files of the save in a folder, each before the one that names it."""
    names = []
    for index, key in ((_STATE, "_data_files"), (_SPLITS, "splits")):
        try:
            listed = json.loads((folder / index).read_bytes())[key]
            if index == _STATE:
                names += [*filter(_is_inside, (entry["filename"] for entry in listed)), _INFO, _STATE]
            else:
                names += [
                    f"{split}/{name}" for split in filter(_is_inside, listed) for name in _saved_files(folder / split)
                ]
                names.append(_SPLITS)
        except (OSError, ValueError, KeyError, TypeError):
            continue
    return names


def _is_inside(name: str) -> bool:
    path = Path(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def _load(location: Location, keep_in_memory: bool | None, storage: Storage) -> Dataset | DatasetDict:
    system, path = _locate(location, storage)
    if system is not None:
        scratch = Scratch()
        if system.isdir(path):
            system.get(f"{path}/", f"{scratch.path}/", recursive=True)
        return _read(scratch.path, str(location), bool(keep_in_memory), scratch)
    folder = Path(path)
    # Another process may replace the save while we open it, and we must not get some files of each.
    for _ in range(_ATTEMPTS):
        before = _indexes(folder)
        try:
            loaded = _read(folder, path, bool(keep_in_memory), None)
        except (OSError, ValueError):
            if _indexes(folder) == before:
                raise
        else:
            if _indexes(folder) == before:
                return loaded
    raise DataFileError(f"{folder} was saved anew each time that it was being opened.")


def _indexes(folder: Path) -> list[tuple[int, ...]]:
    return [file_identity(folder / name) for name in (_STATE, _SPLITS) if (folder / name).is_file()]


def _read(folder: Path, shown: str, in_memory: bool, scratch: Scratch | None) -> Dataset | DatasetDict:
    if (folder / _STATE).is_file():
        return _read_dataset(folder, in_memory, scratch)
    if (folder / _SPLITS).is_file():
        names = _read_json(folder / _SPLITS, "splits")["splits"]
        return DatasetDict({name: _read_dataset(folder / name, in_memory, scratch) for name in names})
    if not folder.exists():
        raise FileNotFoundError(f"Directory {shown} not found")
    raise FileNotFoundError(
        f"{shown} was not written by save_to_disk(): it has neither {_STATE} nor {_SPLITS}. "
        "For data files, use load_dataset()."
    )


def _read_dataset(folder: Path, in_memory: bool, scratch: Scratch | None) -> Dataset:
    state = _read_json(folder / _STATE, "_data_files")
    info = info_from_json(_read_json(folder / _INFO))
    paths = [folder / entry["filename"] for entry in state["_data_files"]]
    table = Table.from_files(paths) if paths else Table.from_files([], info.features)
    for file in table.mapped_files if scratch else ():
        file.keeper, file.stands_for_memory = scratch, True
    if info.features is not None:
        # As in HF, the shards give the order of the columns, and the info their features.
        if set(info.features) != set(table.column_names):
            raise DataFileError(
                f"{folder / _INFO} names the columns {list(info.features)}, but the shards have {table.column_names}."
            )
        table = cast_table(table, info.features, Storing()).project(table.column_names)
    dataset = Dataset._from_table(table.in_memory() if in_memory else table, info, state.get("_split"))
    dataset._format = Format.from_hf(
        state.get("_format_type"),
        state.get("_format_columns"),
        state.get("_output_all_columns", False),
        state.get("_format_kwargs") or {},
    )
    return dataset


def _read_json(path: Path, *required: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise DataFileError(f"{path} is damaged: {error}") from None
    if not isinstance(content, dict) or any(key not in content for key in required):
        raise DataFileError(f"{path} was not written by save_to_disk().")
    if content.get(_VERSION_KEY, FORMAT_VERSION) != FORMAT_VERSION:
        raise DataFileError(
            f"{path} has format version {content[_VERSION_KEY]}, and this parmap reads {FORMAT_VERSION}. "
            "Upgrade parmap."
        )
    return content

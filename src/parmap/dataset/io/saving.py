"""`save_to_disk`. A save is written apart, and then takes the place of the one before."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from threading import Event
from typing import Any
from unicodedata import normalize

import pyarrow as pa

from parmap.contexts import contextmanager
from parmap.dataset.base import DatasetBase
from parmap.dataset.io.exporting import writer_count
from parmap.dataset.io.layout import (
    FORMAT_VERSION,
    INFO,
    SPLITS,
    STATE,
    VERSION_KEY,
    SavePath,
    Storage,
    is_inside,
    locate,
    saved_files,
    write_json,
)
from parmap.dataset.io.replacing import replacing
from parmap.dataset.ops.ordering import shard_rows
from parmap.files.scratch import Scratch
from parmap.files.threads import concurrently
from parmap.files.urls import keeping_secrets
from parmap.hf.info import info_to_json
from parmap.progress import Progress
from parmap.system.paths import is_fit_name, resolved
from parmap.table.convert.encode import embed_media
from parmap.table.features import contains, is_file
from parmap.table.formatting import with_hf_schema
from parmap.table.table import Table, concat_tables

_SHARD_BYTES = 500 * 10**6
_SAMPLE_RUNS, _SAMPLE_RUN = 16, 16
# A row's size does not show before its files are read, so few are read at a time.
_MEDIA_ROWS = 32


def save_dataset(
    dataset: DatasetBase,
    location: SavePath,
    max_shard_size: int | str | None,
    num_shards: int | None,
    num_proc: int | None,
    storage: Storage,
) -> None:
    threads = writer_count(num_proc)
    with _destination(location, storage) as folder:
        _write_dataset(dataset, folder, max_shard_size, num_shards, threads)


def save_splits(
    splits: Mapping[str, DatasetBase],
    location: SavePath,
    max_shard_size: int | str | None,
    num_shards: Mapping[str, int] | None,
    num_proc: int | None,
    storage: Storage,
) -> None:
    threads = writer_count(num_proc)
    if num_shards is not None and not isinstance(num_shards, Mapping):
        raise ValueError("Please provide one `num_shards` per split, such as {'train': 128, 'test': 4}.")
    system, path = locate(location, storage)
    _check_split_names(list(map(str, splits)), Path(path) if system is None else None)
    with _destination(location, storage) as folder:
        for name, dataset in splits.items():
            _write_dataset(dataset, folder / str(name), max_shard_size, (num_shards or {}).get(name), threads)
        write_json(folder / SPLITS, {"splits": list(map(str, splits)), VERSION_KEY: FORMAT_VERSION})


def _check_split_names(names: list[str], local_folder: Path | None) -> None:
    """Give each split a folder of its own, also on a file system that ignores letter case and Unicode forms."""
    folders = []
    for name in names:
        is_fit = is_inside(name) and all(map(is_fit_name, Path(name).parts))
        if not is_fit or _folded(Path(name))[0] in (SPLITS, STATE, INFO):
            raise ValueError(
                f"The split {name!r} cannot be saved: its name must be fit to name a folder inside the dataset's, "
                f"and differ from {SPLITS}, {STATE} and {INFO}. Nothing was written."
            )
        # A link that is in the folder already may lead two names to one place.
        folders.append((_folded(Path(name) if local_folder is None else resolved(local_folder / name)), name))
    # Sorted, a folder comes just before those inside it.
    for (outer, first), (inner, second) in pairwise(sorted(folders)):
        if inner[: len(outer)] == outer:
            raise ValueError(
                f"The splits {first!a} and {second!a} cannot both be saved: they would share a folder, on this or "
                "another file system. Rename one of them. Nothing was written."
            )


def _folded(path: Path) -> tuple[str, ...]:
    return tuple(normalize("NFD", normalize("NFD", part).casefold()) for part in path.parts)


@contextmanager
def _destination(location: SavePath, storage: Storage) -> Iterator[Path]:
    system, path = locate(location, storage)
    if system is None:
        with replacing(Path(path), saved_files) as folder:
            yield folder
        return
    scratch = Scratch()
    try:
        yield scratch.path
        # An object store cannot rename. The files that name the others go first and come back last.
        with keeping_secrets(os.fspath(location), storage or {}):
            for name in (SPLITS, STATE):
                if system.exists(f"{path}/{name}"):
                    system.rm_file(f"{path}/{name}")
            for name in saved_files(scratch.path):
                system.makedirs(f"{path}/{name}".rpartition("/")[0], exist_ok=True)
                system.put_file(str(scratch.path / name), f"{path}/{name}")
    finally:
        scratch.remove()


def _write_dataset(
    dataset: DatasetBase, folder: Path, max_shard_size: int | str | None, num_shards: int | None, threads: int
) -> None:
    state = _state(dataset)
    table = dataset._table
    count = _shard_count(table, max_shard_size, num_shards)
    names = [f"data-{index:05d}-of-{count:05d}.arrow" for index in range(count)]
    folder.mkdir(parents=True, exist_ok=True)
    schema, stopped = table.features.arrow_schema, Event()

    def write_shards(first: int) -> None:
        for index in range(first, count, threads):
            shard = table.select(shard_rows(len(table), count, index, contiguous=True))
            with pa.OSFile(str(folder / names[index]), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
                for batch in _with_local_files(shard):
                    if stopped.is_set():
                        return
                    writer.write_table(with_hf_schema(batch, table.features))
                    progress.update(batch.num_rows)

    with Progress(len(table), "Saving") as progress:
        try:
            # Arrow gathers and writes rows without the GIL, so threads do as well as processes.
            concurrently(write_shards, range(min(threads, count)))
        finally:
            stopped.set()
    write_json(folder / INFO, info_to_json(replace(dataset._info, features=table.features)))
    write_json(folder / STATE, {"_data_files": [{"filename": name} for name in names], **state})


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
        VERSION_KEY: FORMAT_VERSION,
    }


def _shard_count(table: Table, max_shard_size: int | str | None, num_shards: int | None) -> int:
    if num_shards is not None:
        if max_shard_size is not None:
            raise ValueError("Please specify either max_shard_size or num_shards, but not both.")
        if num_shards < 1:
            raise ValueError(f"num_shards must be at least 1, not {num_shards}.")
        return num_shards
    limit = _SHARD_BYTES if max_shard_size is None else _byte_count(max_shard_size)
    # Runs of rows are read without a copy, where scattered rows are not.
    step = max(_SAMPLE_RUN, len(table) // _SAMPLE_RUNS)
    runs = [table.select(range(at, min(at + _SAMPLE_RUN, len(table)))) for at in range(0, len(table), step)]
    sample = concat_tables(runs or [table])
    size = sum(batch.nbytes for batch in _with_local_files(sample)) * len(table) // max(len(sample), 1)
    return max(1, min(len(table), int(size // limit) + 1))


def _byte_count(size: int | str) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgtp])(i?))?(b?)", str(size), re.IGNORECASE)
    if found is None or not float(found[1]):
        raise ValueError(f"max_shard_size must be a number of bytes or a size such as '500MB', not {size!r}.")
    number, prefix, binary, unit = found.groups()
    power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
    return float(number) * float(1024 if binary else 1000) ** power / (8 if unit == "b" and not binary else 1)

"""`load_from_disk`: opening a folder that parmap or HF saved."""

import os
from pathlib import Path
from typing import TypeVar

from parmap.alerts import warn
from parmap.dataset.base import DatasetBase
from parmap.dataset.io.layout import INFO, SPLITS, STATE, VERSION_KEY, SavePath, Storage, locate, read_json
from parmap.dataset.ops.casting import cast_table
from parmap.dataset.ops.rewriting import Storing
from parmap.errors import DataFileError
from parmap.files.scratch import Scratch
from parmap.files.urls import keeping_secrets, public_name
from parmap.hf.info import info_from_json
from parmap.system.identity import file_identity
from parmap.table.formatting import Format
from parmap.table.table import Table

D = TypeVar("D", bound=DatasetBase)

_ATTEMPTS = 50
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def load_saved(location: SavePath, keep_in_memory: bool | None, storage: Storage, cls: type[D]) -> D | dict[str, D]:
    """Open a dataset, or one for each split."""
    with keeping_secrets(os.fspath(location), storage or {}):
        system, path = locate(location, storage)
        if system is not None:
            scratch = Scratch()
            if system.isdir(path):
                system.get(f"{path}/", f"{scratch.path}/", recursive=True)
            return _read(cls, scratch.path, public_name(os.fspath(location)), bool(keep_in_memory), scratch)
    folder = Path(path)
    # Another process may replace the save while we open it, and we must not get some files of each.
    for _ in range(_ATTEMPTS):
        before = _indexes(folder)
        try:
            loaded = _read(cls, folder, path, bool(keep_in_memory), None)
        except (OSError, ValueError):
            if _indexes(folder) == before:
                raise
        else:
            if _indexes(folder) == before:
                return loaded
    raise DataFileError(f"{folder} was saved anew each time that it was being opened.")


def _indexes(folder: Path) -> list[tuple[int, ...]]:
    return [file_identity(folder / name) for name in (STATE, SPLITS) if (folder / name).is_file()]


def _read(cls: type[D], folder: Path, shown: str, in_memory: bool, scratch: Scratch | None) -> D | dict[str, D]:
    if (folder / STATE).is_file():
        return _read_dataset(cls, folder, in_memory, scratch)
    if (folder / SPLITS).is_file():
        names = read_json(folder / SPLITS, "splits")["splits"]
        if len(set(map(Path, names))) < len(names):
            warn(f"Some of the splits {names} were saved in one folder of {shown}, so all have the rows of the last.")
        return {name: _read_dataset(cls, folder / name, in_memory, scratch) for name in names}
    if not folder.exists():
        raise FileNotFoundError(f"Directory {shown} not found")
    raise FileNotFoundError(
        f"{shown} was not written by save_to_disk(): it has neither {STATE} nor {SPLITS}. "
        "For data files, use load_dataset()."
    )


def _read_dataset(cls: type[D], folder: Path, in_memory: bool, scratch: Scratch | None) -> D:
    state = read_json(folder / STATE, "_data_files")
    info = info_from_json(read_json(folder / INFO))
    paths = [folder / entry["filename"] for entry in state["_data_files"]]
    table = Table.from_files(paths) if paths else Table.from_files([], info.features)
    # Arrow takes a stream that is cut between two batches for a whole one.
    for file in table.mapped_files if VERSION_KEY in state else ():
        if file.map()[-len(_END_OF_STREAM) :].to_pybytes() != _END_OF_STREAM:
            raise DataFileError(f"{file.path} is not a whole Arrow file: its end is missing. Save or copy it again.")
    for file in table.mapped_files if scratch else ():
        file.keeper, file.stands_for_memory = scratch, True
    if info.features is not None:
        # As in HF, the shards give the order of the columns, and the info their features.
        if set(info.features) != set(table.column_names):
            raise DataFileError(
                f"{folder / INFO} names the columns {list(info.features)}, but the shards have {table.column_names}."
            )
        table = cast_table(table, info.features, Storing()).project(table.column_names)
    dataset = cls._from_table(table.in_memory() if in_memory else table, info, state.get("_split"))
    dataset._format = Format.from_hf(
        state.get("_format_type"),
        state.get("_format_columns"),
        state.get("_output_all_columns", False),
        state.get("_format_kwargs") or {},
    )
    return dataset

"""Where a saved dataset is, and which files it has. The layout is HF's.

A dataset's folder holds Arrow shards, `dataset_info.json`, and `state.json`, which names the shards. A folder of splits
holds one such folder for each, and `dataset_dict.json`, which names them.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from parmap.errors import DataFileError
from parmap.files.urls import is_url, keeping_secrets
from parmap.system.paths import from_file_url, roomy

FORMAT_VERSION = 1
VERSION_KEY = "_parmap_format_version"
STATE, INFO, SPLITS = "state.json", "dataset_info.json", "dataset_dict.json"

SavePath: TypeAlias = str | os.PathLike[str]
Storage: TypeAlias = dict[str, Any] | None


def locate(location: SavePath, storage: Storage) -> tuple[Any, str]:
    """Return the fsspec file system, or None for the local one, and the path in it."""
    name = os.fspath(location)
    if not name:
        raise ValueError('The path of a saved dataset must not be empty. The current folder is ".".')
    if not is_url(name := from_file_url(name)):
        return None, str(roomy(name))
    from fsspec.core import url_to_fs
    from fsspec.implementations.local import LocalFileSystem

    with keeping_secrets(name, storage or {}):
        system, path = url_to_fs(name, **(storage or {}))
    return None if isinstance(system, LocalFileSystem) else system, path.rstrip("/")


def read_json(path: Path, *required: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise DataFileError(f"{path} is damaged: {error}") from None
    if not isinstance(content, dict) or any(key not in content for key in required):
        raise DataFileError(f"{path} was not written by save_to_disk().")
    if content.get(VERSION_KEY, FORMAT_VERSION) != FORMAT_VERSION:
        raise DataFileError(
            f"{path} has format version {content[VERSION_KEY]}, and this parmap reads {FORMAT_VERSION}. Upgrade parmap."
        )
    return content


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        json.dump(content, file, indent=2)


def saved_files(folder: Path) -> list[str]:
    """List the files of the save in a folder, each before the one that names it."""
    names = []
    for index, key in ((STATE, "_data_files"), (SPLITS, "splits")):
        try:
            listed = json.loads((folder / index).read_bytes())[key]
            if index == STATE:
                names += [*filter(is_inside, (entry["filename"] for entry in listed)), INFO, STATE]
            else:
                for split in filter(is_inside, listed):
                    names += [Path(split, name).as_posix() for name in saved_files(folder / split)]
                names.append(SPLITS)
        except (OSError, ValueError, KeyError, TypeError):
            continue
    return names


def is_inside(name: str) -> bool:
    path = Path(name)
    return bool(path.parts) and not path.anchor and ".." not in path.parts

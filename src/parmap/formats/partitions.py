"""Hive's partitions: folders such as `lang=de`, which hold a column's value in place of the files."""

import re
from collections.abc import Sequence
from urllib.parse import unquote

import pyarrow as pa

from parmap.files import DataFile
from parmap.files.urls import is_http, public_name
from parmap.system.paths import with_slashes
from parmap.table.convert.encode import encode
from parmap.table.features import Features, Value

_NULL = "__HIVE_DEFAULT_PARTITION__"
# A code such as 007 stays text, and 18 digits always fit.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def folders_of(file: DataFile) -> list[str]:
    path = file.member or (with_slashes(file.url) if file.is_local else public_name(file.url).partition("::")[0])
    return [unquote(name) if is_http(path) else name for name in path.split("/")[:-1]]


def partition_of(file: DataFile) -> dict[str, str | None]:
    """Return the values in the last run of such folders. One further up, as `runs/lr=0.1/out`, is not the data's."""
    found: list[tuple[str, str | None]] = []
    for folder in reversed(folders_of(file)):
        name, equals, value = folder.partition("=")
        if name and equals:
            found.append((unquote(name), None if value == _NULL else unquote(value)))
        elif found:
            break
    return dict(reversed(found))


def partition_features(files: Sequence[DataFile], declared: Features | None) -> Features:
    """Type each column by its values in all files. Text keeps its spelling, from which it is cast to any feature."""
    features, declared = Features(), declared or Features()
    for partition in map(partition_of, files):
        for name, value in partition.items():
            wants_text = "string" in getattr(declared.get(name), "dtype", "")
            if wants_text or (value is not None and not _INTEGER.fullmatch(value)):
                features[name] = Value("string")
            elif name not in features:
                features[name] = Value("int64")
    return features


def partition_row(file: DataFile, features: Features) -> dict[str, pa.Scalar]:
    partition = partition_of(file)
    return {name: encode([partition.get(name)], feature, column=name)[0] for name, feature in features.items()}

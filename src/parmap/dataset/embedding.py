"""Makes a saved dataset independent of local image and sound files, as HF does. URLs stay URLs, and are not fetched."""

import os
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from parmap.files.fetch import fetch_many
from parmap.table.decode import to_python
from parmap.table.encode import encode
from parmap.table.features import Feature, LargeList, List, contains, is_file
from parmap.table.table import Table

# A row's size does not show before its files are read, so few are read at a time.
_ROWS = 32


def with_local_files(table: Table) -> Iterator[pa.Table]:
    """Yield the rows, with the bytes of each local file in place of its path."""
    media = {name: feature for name, feature in table.features.items() if contains(feature, is_file)}
    for batch in table.batches(_ROWS if media else None):
        for name, feature in media.items():
            values = to_python(batch[name], feature)
            files = [file for file in _files(values, feature) if _is_local(file)]
            if files:
                for file, data in zip(files, fetch_many([file["path"] for file in files]), strict=True):
                    file.update(bytes=data, path=os.path.basename(file["path"]))
                batch = batch.set_column(batch.column_names.index(name), name, encode(values, feature, column=name))
        yield batch


def _is_local(file: dict[str, Any]) -> bool:
    return file["bytes"] is None and file["path"] is not None and "://" not in file["path"]


def _files(values: list[Any], feature: Feature) -> Iterator[dict[str, Any]]:
    present = [value for value in values if value is not None]
    if is_file(feature):
        yield from present
    elif isinstance(feature, List | LargeList):
        yield from _files([item for value in present for item in value], feature.feature)
    elif isinstance(feature, dict):
        for name, inner in feature.items():
            yield from _files([value[name] for value in present], inner)

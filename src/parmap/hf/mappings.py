"""Tells whether the memory under one of HF's tables still shows the files that HF names for it.

HF keeps only a name, which may since have passed to another file. Linux lists what a process has mapped. Where that
list is missing or leaves a doubt, the bytes of HF's mapping are compared with the file's.
"""

import os
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from parmap.table.arrow.mapped import MappedFile
from parmap.table.table import Table

_compared: "WeakValueDictionary[tuple[int, tuple[int, ...]], Any]" = WeakValueDictionary()
"""By a mapping's address and its file's identity: an Arrow table on it. While that lives, the address is not reused."""


def shows(rows: Any, files: Sequence[MappedFile], listed: set[str]) -> bool:
    """Tell whether an Arrow table comes from these files as they are now. `listed` is from `mapped_files`."""
    for file in files:
        file.map()
    paths = ((file, os.path.realpath(file.path)) for file in files)
    doubtful = [file for file, path in paths if path not in listed or f"{path} (deleted)" in listed]
    mappings = _whole_buffers(rows) if doubtful else []
    for file in doubtful:
        same = (it for it in mappings if (it.address, file.identity) in _compared or it.equals(file.map()))
        if (mapping := next(same, None)) is None:
            return False
        _compared[mapping.address, file.identity] = rows
    return True


def note_own(rows: Any, table: Table) -> None:
    """Spare a chain of maps from comparing at each step: `rows` are made of `table`, whose mappings we know."""
    if _compared:
        own = {file._buffer.address: file.identity for file in table.mapped_files if file._buffer is not None}
        _compared.update({(it.address, own[it.address]): rows for it in _whole_buffers(rows) if it.address in own})


def _whole_buffers(rows: Any) -> list[Any]:
    """Return the buffers that a table's own are slices of. For a mapped file that is all of it."""
    found = {}
    for buffer in (it for column in rows.columns for chunk in column.chunks for it in chunk.buffers() if it):
        while (parent := buffer.parent) is not None:
            buffer = parent
        found[buffer.address] = buffer
    return list(found.values())

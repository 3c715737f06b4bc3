"""Tells whether the memory under one of HF's tables still shows the files that HF names for it.

HF keeps only a name, which may since have passed to another file. So we map the file of that name too. Linux tells
whether the two mappings are of one file. Elsewhere, or if they are not, their bytes are compared.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any
from weakref import WeakValueDictionary

from parmap.system.files import files_by_address
from parmap.table.arrow.mapped import MappedFile
from parmap.table.table import Table

Claim = tuple[Any, Sequence[MappedFile]]
"""An Arrow table, and the files that it is said to come from."""

_compared: "WeakValueDictionary[tuple[int, tuple[int, ...]], Any]" = WeakValueDictionary()
"""By a mapping's address and its file's identity: an Arrow table on it. While that lives, the address is not reused."""


def all_hold(claims: Sequence[Claim]) -> bool:
    """Tell whether each table comes from its files as they are now."""
    addresses = {file: file.map().address for _, files in claims for file in files}
    file_at = files_by_address() if addresses else lambda _: None
    return all(_holds(rows, {file: file_at(addresses[file]) for file in files}, file_at) for rows, files in claims)


def _holds(rows: Any, files: dict[MappedFile, bytes | None], file_at: Callable[[int], bytes | None]) -> bool:
    """A slice may have nothing of some files. Then all that it has must lie in the others."""
    unseen, is_all_in_files = set(files), True
    for buffer in _whole_buffers(rows):
        theirs = file_at(buffer.address)
        same = [file for file, ours in files.items() if ours and ours == theirs]
        same = same or [file for file in files if _has_bytes_of(file, buffer, rows)]
        unseen.difference_update(same)
        if not unseen:
            return True
        is_all_in_files &= bool(same)
    return is_all_in_files


def _has_bytes_of(file: MappedFile, buffer: Any, rows: Any) -> bool:
    if is_same := (buffer.address, file.identity) in _compared or buffer.equals(file.map()):
        _compared[buffer.address, file.identity] = rows
    return bool(is_same)


def note_own(rows: Any, table: Table) -> None:
    """Spare a chain of maps from comparing at each step: `rows` are made of `table`, whose mappings we know."""
    if _compared:
        own = {file._buffer.address: file.identity for file in table.mapped_files if file._buffer is not None}
        _compared.update({(it.address, own[it.address]): rows for it in _whole_buffers(rows) if it.address in own})


def _whole_buffers(rows: Any) -> Iterator[Any]:
    """Yield the buffers that a table's own are slices of. For a mapped file that is all of it."""
    seen = set()
    for buffer in (it for column in rows.columns for chunk in column.iterchunks() for it in chunk.buffers() if it):
        while (parent := buffer.parent) is not None:
            buffer = parent
        if buffer.address not in seen:
            seen.add(buffer.address)
            yield buffer

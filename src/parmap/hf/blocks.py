"""Makes one of HF's file-backed tables from ours. Its pickle is small, and opens where parmap is not installed.

HF maps the first Arrow stream of a file. So a stretch of rows reaches it in one of three ways:

    as it is       all columns lie in one such stream: HF's own files, and saved datasets
    by a recipe    the columns lie in several files, or further inside one, as in the cache's segments
    as a copy      a column lies in memory, in temporary files or in another form, or its rows are out of order

Each block has all the columns. HF can also put blocks side by side, but then its pickles and `concatenate_datasets`
undo the order of a `select_columns`, and fail once the first block has no column left.
"""

import contextlib
import os
import pickle
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial, reduce
from itertools import groupby
from operator import getitem, iadd, methodcaller
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import xxhash

from parmap import config
from parmap.cache.entry import About, Entry
from parmap.cache.exports import Export
from parmap.cache.lookup import KeyFolder
from parmap.cache.records import Result
from parmap.files.scratch import Lease, Scratch
from parmap.hf.reading import ReplayedRegion, is_recipe
from parmap.table.arrow.mapped import MappedFile, Region, write_ipc
from parmap.table.features import Features
from parmap.table.storage.stores import Chain, InFile, Picked, Store, digest_of
from parmap.table.table import TEMPORARY, Table

# HF maps a file once for each block that shows a part of it, and a process may have some 65,000 mappings.
_MOST_STRETCHES = 4096
_HASHED_ROWS = 1000

_leases: dict[str, object] = {}
"""HF passes a file's name from table to table, so we cannot tell when it is done with one before the process ends."""


class _Piece(NamedTuple):
    """Successive rows of one column of a region."""

    region: Region
    column: int
    rows: range


def stable_digest(table: Table) -> str:
    """Return a digest of the rows and features that is the same in each process that has computed them alike."""
    # The tokens of temporary values are random, and their chunks depend on timing.
    unnamed = [name for name, store in table.stores.items() if table.is_temporary and not _all_last(store.files())]
    hasher = xxhash.xxh3_128(table.features.arrow_schema.serialize())
    for batch in table.batches(_HASHED_ROWS, unnamed) if unnamed else ():
        hasher.update(write_ipc(pa.table([pa.concat_arrays(it.chunks) for it in batch.columns], unnamed)))
    return digest_of([hasher.hexdigest(), *("" if name in unnamed else it.token for name, it in table.stores.items())])


def to_hf_table(table: Table, digest: str, *, flat: bool) -> Any:
    """Return HF's table of these rows, whose `stable_digest` is given.

    If it is `flat` and no column lies as HF would have written it, all go into one file, which opens by itself.
    """
    from datasets.table import ConcatenationTable

    schema, ours = table.features.arrow_schema, os.path.join(os.path.abspath(config.cache_dir()), "entries", "")
    lasting = {name: it for name, store in table.stores.items() if (it := _lasting_pieces(store, schema.field(name)))}
    if flat and not any(all(piece.region.offset == 0 for piece in pieces) for pieces in lasting.values()):
        lasting = {}

    def outside(piece: _Piece) -> str | None:
        file = piece.region.file
        # HF writes files of its own beside the first one of a dataset, and so into our entries too.
        is_ours = file.path.startswith(ours) and not os.path.basename(file.path).startswith("cache-")
        return None if is_ours or file.keeper is not None else file.path

    # HF takes care not to delete or overwrite the one file that a block names. Only the cache's may go unnamed.
    lead = next((pieces for pieces in lasting.values() if any(map(outside, pieces))), [])
    stretches = [(path, sum(len(piece.rows) for piece in pieces)) for path, pieces in groupby(lead, outside)]
    if not 0 < len(stretches) <= _MOST_STRETCHES:
        stretches = [(None, len(table))]
    blocks, start, copies = [], 0, _Copies(digest, table)
    for named, count in stretches:
        rows, start = range(start, start + count), start + count
        found = {name: list(_pieces(table.stores[name], rows)) for name in lasting}
        shared = {name: it for name, it in found.items() if all(outside(piece) in (None, named) for piece in it)}
        if len(shared) < len(schema) or not _is_one_stream(shared):
            shared = {name: it for name, it in shared.items() if not any(_holds_a_recipe(piece) for piece in it)}
        if missing := [name for name in table.column_names if name not in shared]:
            copy = Region(MappedFile(copies.write(missing, rows)))
            shared |= {name: [_Piece(copy, column, range(count))] for column, name in enumerate(missing)}
        blocks.append(_block({name: shared[name] for name in table.column_names}, schema, named))
    return blocks[0] if len(blocks) == 1 else ConcatenationTable.from_blocks(blocks)


def _pieces(store: Store, rows: range) -> Iterator[_Piece]:
    """Yield where the rows lie. Raises `LookupError` if they are not in order in files."""
    if isinstance(store, InFile):
        yield _Piece(store._region, store._column, rows)
    elif isinstance(store, Picked) and isinstance(store.order.rows, range) and store.order.rows.step == 1:
        yield from _pieces(store.store, store.order.rows[rows.start : rows.stop])
    elif isinstance(store, Chain):
        for index in range(bisect_right(store.starts, rows.start) - 1, bisect_right(store.starts, rows.stop - 1)):
            part, start = store.stores[index], store.starts[index]
            yield from _pieces(part, range(max(rows.start - start, 0), min(rows.stop - start, part.length)))
    else:
        raise LookupError


def _lasting_pieces(store: Store, field: Any) -> list[_Piece]:
    """Return the pieces of a column that HF can use as they are stored, or none."""
    try:
        pieces = list(_pieces(store, range(store.length)))
    except LookupError:
        return []
    fields = (piece.region.table.field(piece.column) for piece in pieces)
    fits = all(stored.type == field.type and stored.nullable for stored in fields)
    regions = {piece.region for piece in pieces}
    return pieces if fits and _all_last(it.file for it in regions) and not any(map(_has_file_form, regions)) else []


def _all_last(files: Iterable[MappedFile]) -> bool:
    """Tell that there are files, and that none is temporary or has been replaced."""
    files = set(files)
    is_temporary = any(isinstance(it.keeper, Scratch) or str(it.token).startswith(TEMPORARY) for it in files)
    return bool(files) and not is_temporary and all(file.is_current() for file in files)


def _has_file_form(region: Region) -> bool:
    return bool(region.file.map().slice(region.offset, 6).to_pybytes() == b"ARROW1")


def _is_one_stream(columns: dict[str, list[_Piece]]) -> bool:
    places = {(piece.region, piece.rows) for pieces in columns.values() for piece in pieces}
    return all(len(pieces) == 1 for pieces in columns.values()) and [it.offset for it, _ in places] == [0]


def _replays(region: Region) -> list[Any]:
    return region.replays if isinstance(region, ReplayedRegion) else []


def _holds_a_recipe(piece: _Piece) -> bool:
    """A recipe inside a recipe would double the pickle at each step of a chain."""
    return is_recipe(_replays(piece.region))


def _block(columns: dict[str, list[_Piece]], schema: Any, named: str | None) -> Any:
    from datasets.table import MemoryMappedTable

    pieces = [piece for pieces in columns.values() for piece in pieces]
    _leases.update({it.region.file.path: it.region.file.keeper for it in pieces if it.region.file.keeper is not None})
    replays: list[Any]
    if _is_one_stream(columns):
        region, _, rows = pieces[0]
        # Positions would do, but names are what `reading` follows. A file that has a name twice is never opened.
        names = [region.table.field(piece.column).name for piece in pieces]
        replays = [*_replays(region), ("select", (names,), {}), ("slice", (rows.start, len(rows)), {})]
    else:
        replays = _recipe(columns, schema)
    replays += [("rename_columns", (list(columns),), {}), ("replace_schema_metadata", (schema.metadata,), {})]
    arrays = [
        pa.chunked_array([chunk for it, n, rows in each for chunk in it.table[n][rows.start : rows.stop].chunks])
        for each in columns.values()
    ]
    path = next((it.region.file.path for it in pieces if it.region.file.path == named), pieces[0].region.file.path)
    return MemoryMappedTable(pa.Table.from_arrays(arrays, schema=schema), path, replays)


class _Lazy:
    """Unpickles as what the call returns."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _recipe(columns: dict[str, list[_Piece]], schema: Any) -> list[Any]:
    """Return replays that hold a pickle of the calls that map the files and put the columns together."""
    from datasets.table import MemoryMappedTable

    @cache
    def mapped(path: str) -> _Lazy:
        return _Lazy(methodcaller("read_buffer"), _Lazy(pa.memory_map, path))

    @cache
    def opened(region: Region) -> _Lazy:
        data = _Lazy(methodcaller("slice", region.offset, region.length), mapped(region.file.path))
        table = _Lazy(methodcaller("read_all"), _Lazy(pa.ipc.open_stream, data))
        return _Lazy(MemoryMappedTable._apply_replays, table, _replays(region)) if _replays(region) else table

    def read(piece: _Piece) -> _Lazy:
        column = _Lazy(getitem, opened(piece.region), piece.column)
        return _Lazy(getattr, _Lazy(getitem, column, slice(piece.rows.start, piece.rows.stop)), "chunks")

    arrays = {name: _Lazy(pa.chunked_array, _Lazy(reduce, iadd, [*map(read, it)])) for name, it in columns.items()}
    load = partial(pickle.loads, pickle.dumps(_Lazy(pa.table, arrays)))
    # A replay can only call a method of what the last one gave. These go from any table to `{}.get(key, load)()`.
    # Any key will do, so it carries the places of the columns, for `reading`.
    places = [
        [(it.file.path, it.offset, it.length, _replays(it), len(it.table), n, rows) for it, n, rows in pieces]
        for pieces in columns.values()
    ]
    calls: Any = ("select", ([],)), ("to_pydict", ()), ("get", (pickle.dumps((schema, places)), load)), ("__call__", ())
    return [(*call, {}) for call in calls]


@dataclass
class _Copies:
    """The files that are written for one table. They lie in a cache entry of their own, so each is written once."""

    digest: str
    table: Table
    _own: Path | None = None

    def write(self, names: list[str], rows: range) -> str:
        from datasets.fingerprint import get_temporary_cache_files_directory

        part, name = self.table.project(names).select(rows), f"rows-{digest_of([self.digest, rows, *names])}.arrow"
        if config.is_caching_enabled():
            with contextlib.suppress(OSError):
                return self._in_cache(part, name)
        folder = Path(get_temporary_cache_files_directory())
        return Export(str(folder / name)).write(part, 1, folder)[0]

    def _in_cache(self, part: Table, name: str) -> str:
        """The lock may not reach other machines, so only an entry's maker writes in it, and replaces no mapped file."""
        folder = KeyFolder(config.cache_dir(), digest_of(["to_hf", self.digest]))
        with folder.locked("a file for Hugging Face datasets"):
            for entry in folder.entries():
                lease = Lease(folder.cache, entry.id)
                if entry.state == "whole" and Export(path := str(entry.path / name)).is_written(1, entry.path):
                    entry.touch()
                    _leases[str(entry.path)] = lease
                    return path
            if self._own is None:
                lease = Lease(folder.cache, entry_id := Entry.new_id())
                about = About("for HF", "copy", origins=sorted(self.table.lineage.origins))
                entry = Entry.create(folder.path, entry_id, about)
                entry.finish(Result(Features(), []), has_record=False)
                self._own, _leases[str(entry.path)] = entry.path, lease
            return Export(str(self._own / name)).write(part, 1, self._own)[0]

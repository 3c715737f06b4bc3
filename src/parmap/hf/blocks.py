"""Makes one of HF's file-backed tables from ours. Its pickle is small, and opens where parmap is not installed.

HF maps the first Arrow stream of a file. So each column reaches it in one of three ways:

    as it is       the column lies in such streams: HF's own files, and saved datasets
    by a recipe    it lies further inside lasting files, as in the cache's segments
    as a copy      it lies in memory, in temporary files or in another form, or its rows are out of order
"""

import contextlib
import pickle
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate, groupby, pairwise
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
from parmap.hf.reading import ReplayedRegion
from parmap.table.arrow.mapped import MappedFile, Region, write_ipc
from parmap.table.features import Features
from parmap.table.formatting import with_hf_schema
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


def to_hf_table(table: Table, digest: str, *, recipes: bool) -> Any:
    """Return HF's table of these rows, whose `stable_digest` is given. Without `recipes` those columns are copied."""
    from datasets.table import ConcatenationTable

    schema = table.features.arrow_schema
    pieces = {name: _lasting_pieces(store, schema.field(name)) for name, store in table.stores.items()}
    plain = {name: found for name, found in pieces.items() if found and all(map(_starts_a_stream, found))}
    starts = {name: [0, *accumulate(len(piece.rows) for piece in found)] for name, found in plain.items()}
    edges = sorted({0, len(table)}.union(*starts.values()))
    if len(edges) > _MOST_STRETCHES:
        plain, edges = {}, [0, len(table)]
    by_recipe = {name for name, found in pieces.items() if recipes and _suit_a_recipe(found)}
    copies = _Copies(digest, table)

    def source(name: str, rows: range) -> tuple[Region, range] | str:
        if name in plain:
            index = bisect_right(starts[name], rows.start) - 1
            piece = plain[name][index]
            return piece.region, piece.rows[rows.start - starts[name][index] :][: len(rows)]
        return "recipe" if name in by_recipe else "copy"

    def blocks(rows: range) -> Iterator[Any]:
        # Only neighbours share a block, since HF's pickle keeps no other order of columns than that of the blocks.
        for way, names in groupby(table.column_names, partial(source, rows=rows)):
            part = table.project(names).select(rows)
            if way == "copy":
                yield copies.block(part, rows)
            else:
                yield _recipe_block(part) if way == "recipe" else _plain_block(part)

    grid = [list(blocks(range(start, stop))) for start, stop in pairwise(edges)]
    return grid[0][0] if len(grid) == len(grid[0]) == 1 else ConcatenationTable.from_blocks(grid)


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
    return pieces if fits and _all_last(piece.region.file for piece in pieces) else []


def _all_last(files: Iterable[MappedFile]) -> bool:
    """Tell that there are files, and that none is temporary or has been replaced."""
    files = set(files)
    is_temporary = any(isinstance(it.keeper, Scratch) or str(it.token).startswith(TEMPORARY) for it in files)
    return bool(files) and not is_temporary and all(file.is_current() for file in files)


def _starts_a_stream(piece: _Piece) -> bool:
    return piece.region.offset == 0 and not _has_file_form(piece.region)


def _has_file_form(region: Region) -> bool:
    return bool(region.file.map().slice(region.offset, 6).to_pybytes() == b"ARROW1")


def _suit_a_recipe(pieces: list[_Piece]) -> bool:
    """Even under a recipe HF opens a file, which must begin with a stream."""
    regions = {piece.region for piece in pieces}
    return bool(regions) and not any(isinstance(it, ReplayedRegion) or _has_file_form(it) for it in regions)


def _block(table: Table, file: MappedFile, replays: list[Any]) -> Any:
    from datasets.table import MemoryMappedTable

    _leases.update({file.path: file.keeper for file in table.mapped_files if file.keeper is not None})
    rows = with_hf_schema(table.to_arrow(), table.features)
    replays += [("rename_columns", (table.column_names,), {}), ("replace_schema_metadata", (rows.schema.metadata,), {})]
    return MemoryMappedTable(rows, file.path, replays)


def _plain_block(table: Table) -> Any:
    pieces = [next(_pieces(store, range(len(table)))) for store in table.stores.values()]
    region, _, rows = pieces[0]
    # Positions would do, but names are what `reading` follows. A file that has a name twice is never opened.
    names = [region.table.column_names[piece.column] for piece in pieces]
    earlier = region.replays if isinstance(region, ReplayedRegion) else []
    return _block(table, region.file, [*earlier, ("select", (names,), {}), ("slice", (rows.start, len(rows)), {})])


class _Call:
    """Unpickles as what the call returns."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _recipe_block(table: Table) -> Any:
    """A recipe is a pickle of the pyarrow calls that map the files and put the columns together."""
    maps = {file: _Call(methodcaller("read_buffer"), _Call(pa.memory_map, file.path)) for file in table.mapped_files}
    tables: dict[Region, _Call] = {}

    def read(piece: _Piece) -> _Call:
        region = piece.region
        if region not in tables:
            data = _Call(methodcaller("slice", region.offset, region.length), maps[region.file])
            tables[region] = _Call(methodcaller("read_all"), _Call(pa.ipc.open_stream, data))
        column = _Call(getitem, tables[region], piece.column)
        return _Call(getattr, _Call(getitem, column, slice(piece.rows.start, piece.rows.stop)), "chunks")

    columns = {name: list(_pieces(store, range(len(table)))) for name, store in table.stores.items()}
    arrays = {name: _Call(pa.chunked_array, _Call(reduce, iadd, [*map(read, it)])) for name, it in columns.items()}
    load = partial(pickle.loads, pickle.dumps(_Call(pa.table, arrays)))
    # A replay can only call a method of what the last one gave. These four go from any table to `{}.get(0, load)()`.
    calls: Any = ("select", ([],)), ("to_pydict", ()), ("get", (0, load)), ("__call__", ())
    return _block(table, next(iter(columns.values()))[0].region.file, [(*call, {}) for call in calls])


@dataclass
class _Copies:
    """The files that are written for one table. They lie in a cache entry of their own, so each is written once."""

    digest: str
    table: Table

    def block(self, part: Table, rows: range) -> Any:
        from datasets.fingerprint import get_temporary_cache_files_directory
        from datasets.table import MemoryMappedTable

        name = f"rows-{digest_of([self.digest, rows, *part.column_names])}.arrow"
        if config.is_caching_enabled():
            with contextlib.suppress(OSError), self._entry() as folder:
                return MemoryMappedTable.from_file(*Export(str(folder / name)).write(part, 1, folder))
        folder = Path(get_temporary_cache_files_directory())
        return MemoryMappedTable.from_file(*Export(str(folder / name)).write(part, 1, folder))

    @contextlib.contextmanager
    def _entry(self) -> Iterator[Path]:
        folder = KeyFolder(config.cache_dir(), digest_of(["to_hf", self.digest]))
        with folder.locked("a file for Hugging Face datasets"):
            entry = next((entry for entry in folder.entries() if entry.state == "whole"), None)
            if entry is None:
                about = About("for HF", "copy", origins=sorted(self.table.lineage.origins))
                entry = Entry.create(folder.path, Entry.new_id(), about)
                entry.finish(Result(Features(), []), has_record=False)
            entry.touch()
            _leases[str(entry.path)] = Lease(folder.cache, entry.id)
            yield entry.path

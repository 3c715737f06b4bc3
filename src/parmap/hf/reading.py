"""Describes one of HF's tables by its files, so that ours caches its maps and pickles by reference.

HF keeps a file's name with the "replays": the calls that turn the file's table into its own. A larger table is rows and
columns of such blocks.
"""

import pickle
from dataclasses import dataclass, field
from functools import cache, reduce
from typing import Any

from parmap.errors import DataFileError, SchemaError
from parmap.hf.mappings import Claim, all_hold
from parmap.table.arrow.mapped import MappedFile, Region, read_ipc
from parmap.table.features import Features, arrow_type
from parmap.table.storage.stores import Chain, InFile, Picked, RowOrder, Store
from parmap.table.table import Lineage, Table, concat_tables

_FOLLOWED = ("replace_schema_metadata", "slice", "drop", "select", "rename_columns")


@dataclass(eq=False)
class ReplayedRegion(Region):
    """A file after replays that only HF can do, such as a cast."""

    replays: list[Any] = field(default_factory=list)

    @property
    def table(self) -> Any:
        if self._table is None:
            from datasets.table import MemoryMappedTable

            self._table = MemoryMappedTable._apply_replays(read_ipc(self.file.map()), self.replays)
        return self._table

    def __reduce__(self) -> tuple[Any, ...]:
        return ReplayedRegion, (self.file, 0, None, self.replays)


def read_hf_table(theirs: Any, features: Features) -> Table:
    """Return the same rows without a copy: by their files where those are known to hold them, else by their memory."""
    table = Table.from_arrow(theirs.table, features)
    claims: list[Claim] = []
    try:
        if (mapped := _in_files(theirs, claims)) is None or not all_hold(claims):
            return table
    except (DataFileError, SchemaError, OSError, LookupError, ValueError):  # A replaced file may hold anything.
        return table
    if len(mapped) != len(table) or _types(mapped) != _types(table):
        return table
    return mapped.with_features(features)


def is_recipe(replays: list[Any]) -> bool:
    """Tell whether a block was made by `blocks._recipe`."""
    return [step for step, _, _ in replays[:4]] == ["select", "to_pydict", "get", "__call__"]


def _in_files(theirs: Any, claims: list[Claim]) -> Table | None:
    """Return the table that its files hold now. Whether that is HF's own is left to a check of the `claims`."""
    if hasattr(theirs, "blocks"):
        # A block that has lost all its rows or columns stays in the table, though its file may be mapped no more.
        rows = [[_in_files(it, claims) for it in row if it.num_columns] for row in theirs.blocks if len(row[0])]
        if not (rows and all(rows)) or any(block is None for row in rows for block in row):
            return None
        tables = [reduce(Table.with_columns, (block for block in row if block is not None)) for row in rows]
        return concat_tables(tables) if all(_types(table) == _types(tables[0]) for table in tables) else None
    if not hasattr(theirs, "replays"):
        return Table.from_arrow(theirs.table)
    table = _followed(theirs.path, theirs.replays) or _replayed(theirs)
    claims.append((theirs.table, table.mapped_files))
    return table


def _followed(path: str, replays: list[Any]) -> Table | None:
    """Do the replays ourselves, if they only pick rows and columns. Workers then have no need to import HF."""
    recipe, replays = (replays[2][1][0], replays[4:]) if is_recipe(replays) else (None, replays)
    if any(step not in _FOLLOWED or keywords for step, _, keywords in replays):
        return None
    table = Table.from_files([path]) if recipe is None else _from_places(*pickle.loads(recipe))
    for step, arguments, _ in replays:
        if step == "replace_schema_metadata":
            continue
        if step == "slice":
            start, count = arguments
            table = table.select(range(len(table))[start : None if count is None else start + count])
        elif not all(isinstance(name, str) for name in arguments[0]):
            return None
        elif step == "rename_columns":
            table = table.rename(dict(zip(table.column_names, arguments[0], strict=True)))
        else:
            kept = arguments[0] if step == "select" else [n for n in table.column_names if n not in arguments[0]]
            table = table.project(kept)
    return table


def _from_places(schema: Any, places: list[list[tuple[Any, ...]]]) -> Table:
    open_file = cache(MappedFile)
    regions: dict[object, Region] = {}

    def piece(storage: Any, path: str, offset: int, length: int | None, replays: Any, *place: Any) -> Store:
        count, column, rows = place
        if (key := (path, offset, id(replays) if replays else None)) not in regions:
            regions[key] = _replayed_region(path, replays) if replays else Region(open_file(path), offset, length)
        store = InFile(regions[key], column, count, storage)
        return store if len(rows) == count else Picked(store, RowOrder(rows))

    features = Features.from_arrow_schema(schema)
    stores = {
        name: Chain(piece(arrow_type(features[name]), *place) for place in column)
        for name, column in zip(features, places, strict=True)
    }
    return Table(stores, features, Lineage(origins=frozenset(region.file.path for region in regions.values())))


def _replayed_region(path: str, replays: list[Any]) -> ReplayedRegion:
    from datasets.fingerprint import Hasher

    file = MappedFile(path)
    file.token = f"{file.token}{Hasher.hash(replays)}"
    return ReplayedRegion(file, replays=replays)


def _replayed(theirs: Any) -> Table:
    region = _replayed_region(theirs.path, theirs.replays)
    region._table = theirs.table
    features = Features.from_arrow_schema(theirs.table.schema)
    stores = {name: InFile(region, i, len(theirs), arrow_type(features[name])) for i, name in enumerate(features)}
    return Table(stores, features, Lineage(origins=frozenset([region.file.path])))


def _types(table: Table) -> dict[str, Any]:
    return {name: arrow_type(feature) for name, feature in table.features.items()}

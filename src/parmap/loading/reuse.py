"""Takes the rows of unchanged files from earlier loads, so that only the other files are parsed.

A load's entry holds a note on each part: what its file was, and the rows and type stats of each chunk that it gave.
An entry keeps its chunks as they were before the types were joined, so a later load gets just what parsing would give,
and joins the types anew. To be found, an entry leaves a pointer under `<cache>/loads` for each of its largest files.
"""

import contextlib
import functools
import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass, replace
from heapq import nlargest
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from parmap.alerts import listener, warn
from parmap.cache.cleaning import POINTERS
from parmap.cache.entry import DamagedEntryError, Entry, NewerFormatError
from parmap.cache.records import REVISION
from parmap.files import DataFile
from parmap.files.scratch import Lease, write_atomically
from parmap.formats import Block, FileFormat
from parmap.formats.base import Columns, Facts
from parmap.table.arrow.mapped import MappedFile, Region
from parmap.table.convert.type_stats import Node, TypeStats
from parmap.table.convert.unify import TypedArray
from parmap.table.features import Features, arrow_type
from parmap.table.output import declared_array
from parmap.table.storage.stores import digest_of

# A row's place in the table is not known while it is read, so it is numbered by its part and its place in that.
ROWS_FOR_A_PART = 1 << 40
_MOST_POINTERS = 16


class PartNote(NamedTuple):
    """What parsing a part gave, but for the values. It is stored as JSON."""

    facts: Facts
    warnings: list[str]
    chunks: list[tuple[int, dict[str, Any]]]
    """The number of rows, and each column's type stats unless `features=` has settled them."""


@dataclass
class KnownPart:
    """A part that an earlier load has read."""

    note: PartNote
    places: list[tuple[Region, int] | None]
    """For each chunk that has rows, the table that holds them and where they start."""

    def chunks(self, number: int, declared: Features | None) -> Iterator[Columns]:
        """Yield what parsing would, for the part that now has this number."""
        for message in self.note.warnings:
            warn(message)
        for (count, described), place in zip(self.note.chunks, self.places, strict=True):
            columns = {name: declared_array(None, feature).stats for name, feature in (declared or {}).items()}
            columns |= {name: _stats_in_part(stats, number) for name, stats in described.items()}
            rows: Any = place and place[0].table.slice(place[1], count)
            yield {
                name: TypedArray(rows[name] if place else pa.nulls(0, arrow_type(stats.forms[0])), stats)
                for name, stats in columns.items()
            }


def parse(format: FileFormat, block: Block, number: int, note: PartNote) -> Iterator[Columns]:
    """Yield a part's chunks, and fill in its note."""
    context = copy_context()
    context.run(listener.set, note.warnings)
    with contextlib.closing(format.read_part(block, number * ROWS_FOR_A_PART, note.facts)) as chunks:
        while (columns := context.run(next, chunks, None)) is not None:
            stats = {} if format.features else {name: column.stats.to_json() for name, column in columns.items()}
            note.chunks.append((next((len(column.array) for column in columns.values()), 0), stats))
            yield columns


class EarlierLoads:
    """Finds the parts of one load in the cache. `versions` says what each file is, in the words of the load's key."""

    def __init__(self, cache: Path, format: FileFormat, versions: Mapping[DataFile, str], *, reuse: bool) -> None:
        self._cache, self._format, self._versions, self._reuse = cache, format, versions, reuse

    def facts(self, block: Block) -> Facts | None:
        part = self._known.get(self._name(block))
        return None if part is None else part.note.facts

    def repeating(self, blocks: Sequence[Block]) -> dict[int, KnownPart]:
        """Return, by their numbers, the parts that need no parsing."""
        found = ((number, self._known.get(self._name(block))) for number, block in enumerate(blocks))
        return {n: part for n, part in found if part and self._format.would_repeat(blocks[n], part.note.facts)}

    def record(self, entry: Entry, blocks: Sequence[Block], notes: Iterable[PartNote]) -> None:
        """Let later loads find the parts of this one."""
        named = [[self._name(block), *note] for block, note in zip(blocks, notes, strict=True)]
        with contextlib.suppress(OSError):
            entry.write_parts(named)
            (self._cache / POINTERS).mkdir(exist_ok=True)
            for file in nlargest(_MOST_POINTERS, self._versions, key=lambda file: file.size or 0):
                write_atomically(self._cache / POINTERS / self._pointer(file), f"{entry.path.parent.name}/{entry.id}")

    def _name(self, block: Block) -> str:
        return f"{self._versions[block.file]} {block.start} {block.stop}"

    def _pointer(self, file: DataFile) -> str:
        return digest_of([self._format.file_fingerprint, self._versions[file]])

    @functools.cached_property
    def _known(self) -> dict[str, KnownPart]:
        pointed: dict[Path, list[str]] = {}
        for file in self._versions if self._reuse else ():
            with (
                contextlib.suppress(OSError, ValueError),
                open(os.path.join(self._cache, POINTERS, self._pointer(file)), encoding="ascii") as pointer,
            ):
                pointed.setdefault(self._cache / "entries" / pointer.read(), []).append(self._versions[file])
        known: dict[str, KnownPart] = {}
        found: set[str] = set()
        # The latest load most likely has all that the others have, and those are then not opened.
        for path in sorted(pointed, key=lambda path: path.name, reverse=True):
            if not found.issuperset(pointed[path]):
                with contextlib.suppress(OSError, DamagedEntryError, NewerFormatError):
                    known = _parts_of(self._cache, Entry(path)) | known
                found = {name.partition(" ")[0] for name in known}
        return known


def _parts_of(cache: Path, entry: Entry) -> dict[str, KnownPart]:
    lease = Lease(cache, entry.id)
    result, opened = entry.result(), functools.cache(lambda name: MappedFile(str(entry.path / name), keeper=lease))
    if result.revision != REVISION:
        return {}
    chunks = [chunk for chunk in result.chunks if chunk.count]
    blobs = [chunk.blobs[0] for chunk in chunks]
    regions = [Region(opened(blob.file), blob.offset, blob.length) for blob in blobs]
    starts = [0, *accumulate(chunk.count for chunk in chunks)]
    parts, row = {}, 0
    for name, *fields in entry.parts():
        parts[name] = part = KnownPart(PartNote(*fields), [])
        for count, _ in part.note.chunks:
            index = bisect_right(starts, row) - 1
            part.places.append((regions[index], row - starts[index]) if count else None)
            row += count
    return parts


def _stats_in_part(described: dict[str, Any], number: int) -> TypeStats:
    """The first row of each value type decides the order of a dict's keys, and messages name it."""
    stats = TypeStats.from_json(described)
    return replace(stats, node=_moved(stats.node, lambda row: number * ROWS_FOR_A_PART + row % ROWS_FOR_A_PART))


def _moved(node: Node, move: Callable[[int], int]) -> Node:
    return node._replace(
        by_type={name: stats._replace(row=move(stats.row)) for name, stats in node.by_type.items()},
        item=node.item and _moved(node.item, move),
        fields=node.fields and {name: _moved(inner, move) for name, inner in node.fields.items()},
        opaque=node.opaque and (move(node.opaque[0]), node.opaque[1]),
    )

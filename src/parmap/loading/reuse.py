"""Takes the rows of unchanged files from earlier loads, so that only the other files are parsed.

A load's entry holds a note on each part: what its file was, and the size and type stats of each batch that it gave.
An entry keeps its chunks as they were before the types were joined, so a later load gets just what parsing would give,
and joins the types anew. It borrows the chunks that it needs whole, and copies its rows out of the others.
To be found, an entry leaves a pointer under `<cache>/loads` for each of its largest files.
"""

import contextlib
import functools
import os
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass, replace
from heapq import nlargest
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from parmap.alerts import listener
from parmap.cache.cleaning import POINTERS
from parmap.cache.entry import DamagedEntryError, Entry, NewerFormatError
from parmap.cache.records import REVISION, Blob
from parmap.files import DataFile
from parmap.files.scratch import Lease, write_atomically
from parmap.formats import Block, FileFormat
from parmap.formats.base import Columns, Facts
from parmap.table.arrow.mapped import MappedFile, Region
from parmap.table.convert.type_stats import NO_STATS, Node, TypeStats, merge_stats
from parmap.table.convert.unify import TypedArray
from parmap.table.features import Features, arrow_type
from parmap.table.output import declared_array
from parmap.table.storage.stores import digest_of

# A row's place in the table is not known while it is read, so it is numbered by its part and its place in that.
ROWS_FOR_A_PART = 1 << 40
_MOST_POINTERS = 16
# Smaller shares of a segment are copied, or each reload would leave the next one more files to open.
_LEAST_BORROWED_BYTES, _MOST_SEGMENTS = 1 << 20, 256


class PartNote(NamedTuple):
    """What parsing a part gave, but for the values. It is stored as JSON."""

    split: int | None
    """What marks its rows, if the load has several splits."""
    facts: Facts
    warnings: list[str]
    batches: list[tuple[int, dict[str, Any]]]
    """The number of rows, and each column's type stats unless `features=` has settled them."""


@dataclass(eq=False)
class _EarlierChunk:
    region: Region
    blob: Blob
    count: int


@dataclass(eq=False)
class KnownRows:
    """One batch that an earlier load has read, or all the batches of one of its chunks."""

    chunk: _EarlierChunk | None
    """None if there are no rows."""
    start: int
    count: int
    stats: list[tuple[int, dict[str, Any]]]
    """Those of each batch, with the number that its part has now."""
    borrowed: Blob | None = None

    def columns(self, declared: Features | None) -> Columns:
        """Return what parsing would."""
        columns = {name: declared_array(None, feature).stats for name, feature in (declared or {}).items()}
        for number, described in self.stats:
            for name, stats in described.items():
                columns[name] = merge_stats(columns.get(name, NO_STATS), _stats_in_part(stats, number))
        if self.chunk is None:
            return {name: TypedArray(pa.nulls(0, arrow_type(it.forms[0])), it) for name, it in columns.items()}
        rows = self.chunk.region.table.slice(self.start, self.count)
        return {name: TypedArray(rows[name], stats) for name, stats in columns.items()}


class KnownPart(NamedTuple):
    note: PartNote
    rows: list[KnownRows]


def parse(format: FileFormat, block: Block, number: int, note: PartNote) -> Iterator[Columns]:
    """Yield a part's batches, and fill in its note."""
    context = copy_context()
    context.run(listener.set, note.warnings)
    with contextlib.closing(format.read_part(block, number * ROWS_FOR_A_PART, note.facts)) as batches:
        while (columns := context.run(next, batches, None)) is not None:
            stats = {} if format.features else {name: column.stats.to_json() for name, column in columns.items()}
            note.batches.append((next((len(column.array) for column in columns.values()), 0), stats))
            yield columns


class EarlierLoads:
    """Finds the parts of one load in the cache. `versions` says what each file is, in the words of the load's key."""

    def __init__(self, cache: Path, format: FileFormat, versions: Mapping[DataFile, str], *, reuse: bool) -> None:
        self._cache, self._format, self._versions, self._reuse = cache, format, versions, reuse

    def facts(self, block: Block) -> Facts | None:
        part = self._known.get(self._name(block))
        return None if part is None else part.note.facts

    def repeating(self, blocks: Sequence[Block], split_of: Callable[[int], int | None]) -> dict[int, KnownPart]:
        """Return, by their numbers, the parts that need no parsing. A borrowed chunk comes with its first part."""
        parts: dict[int, KnownPart] = {}
        # A None parts a chunk: new rows come between its batches, or they now belong to another split.
        batches: list[KnownRows | None] = []
        for number, block in enumerate(blocks) if self._known else ():
            part, split = self._known.get(self._name(block)), split_of(number)
            if part is None or not self._format.would_repeat(block, part.note.facts):
                batches.append(None)
                continue
            rows = [replace(it, stats=[(number, it.stats[0][1])]) for it in part.rows]
            parts[number] = KnownPart(part.note._replace(split=split), rows)
            batches += [it if split == part.note.split else None for it in rows if it.count]
        joined: set[KnownRows] = set()
        for chunk, (first, *others) in _worth_borrowing(list(_whole_chunks(batches))):
            first.count, first.borrowed = chunk.count, chunk.blob
            first.stats += [stats for it in others for stats in it.stats]
            joined.update(others)
        return {n: part._replace(rows=[it for it in part.rows if it not in joined]) for n, part in parts.items()}

    def record(self, entry: Entry, blocks: Sequence[Block], notes: Iterable[PartNote]) -> None:
        """Let later loads find the parts of this one."""
        named = [[self._name(block), *note] for block, note in zip(blocks, notes, strict=True)]
        with contextlib.suppress(OSError):
            entry.write_parts(named)
            (self._cache / POINTERS).mkdir(exist_ok=True)
            for file in nlargest(_MOST_POINTERS, self._versions, key=lambda file: file.size or 0):
                write_atomically(Path(self._pointer(file)), f"{entry.path.parent.name}/{entry.id}")

    def _name(self, block: Block) -> str:
        return f"{self._versions[block.file]} {block.start} {block.stop}"

    def _pointer(self, file: DataFile) -> str:
        return os.path.join(self._cache, POINTERS, digest_of([self._format.file_fingerprint, self._versions[file]]))

    @functools.cached_property
    def _known(self) -> dict[str, KnownPart]:
        pointed: dict[Path, list[str]] = {}
        for file in self._versions if self._reuse else ():
            with contextlib.suppress(OSError, ValueError), open(self._pointer(file), encoding="ascii") as pointer:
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
    blobs = [(chunk.blobs[0], chunk.count) for chunk in result.chunks if chunk.count]
    chunks = [_EarlierChunk(Region(opened(it.file), it.offset, it.length), entry.share(it), n) for it, n in blobs]
    starts = [0, *accumulate(chunk.count for chunk in chunks)]
    parts, row = {}, 0
    for name, *fields in entry.parts():
        parts[name] = part = KnownPart(PartNote(*fields), [])
        for count, stats in part.note.batches:
            index = bisect_right(starts, row) - 1
            part.rows.append(KnownRows(chunks[index] if count else None, row - starts[index], count, [(0, stats)]))
            row += count
    return parts


def _whole_chunks(batches: Iterable[KnownRows | None]) -> Iterator[tuple[_EarlierChunk, list[KnownRows]]]:
    """Yield the chunks whose batches all come as they were stored."""
    for chunk, group in groupby(batches, lambda rows: None if rows is None else rows.chunk):
        run = list(filter(None, group))
        if chunk and [*(it.start for it in run), chunk.count] == [0, *accumulate(it.count for it in run)]:
            yield chunk, run


def _worth_borrowing(whole: list[tuple[_EarlierChunk, list[KnownRows]]]) -> list[tuple[_EarlierChunk, list[KnownRows]]]:
    """A segment stays on the disk whole for as long as any of it is borrowed, so most of it must be of use."""
    used: Counter[MappedFile] = Counter()
    for chunk, _ in whole:
        used[chunk.region.file] += chunk.blob.length
    least = max(_LEAST_BORROWED_BYTES, used.total() // _MOST_SEGMENTS)
    good = {file for file, size in used.items() if size >= max(least, file.identity[0] // 2)}
    return [(chunk, run) for chunk, run in whole if chunk.region.file in good]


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
